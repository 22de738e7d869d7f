//! Files of games and of positions.

pub mod ggf;
pub mod obf;
mod pgn;
mod record;
#[cfg(test)]
mod tests;
mod transcript;
mod wthor;

use std::fs::File;
use std::io::Read;
use std::path::Path;

pub use self::record::Record;
use crate::{Error, Result};

const MAX_BYTES: u64 = 256 << 20;
/// Each takes 3 KB of memory. All tournament games since 1977 are about 140,000.
const MAX_GAMES: usize = 1_000_000;

/// The games of a file in any of the formats, of which there is one at least.
pub fn read_games(path: &Path) -> Result<Vec<Record>> {
    parse_games(&read(path)?, path).map_err(|cause| Error::file(path, cause))
}

/// The format follows from the content, since people name their files anything.
pub fn parse_games(bytes: &[u8], path: &Path) -> Result<Vec<Record>, String> {
    if wthor::is_in(bytes, path) {
        return wthor::parse(bytes, &wthor::Names::beside(path));
    }
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let records = if ggf::is_in(&text) {
        ggf::parse(&text)
    } else if pgn::is_in(&text) {
        pgn::parse(&text)
    } else {
        transcript::parse(&text)
    }?;
    if records.is_empty() {
        return Err(
            "it holds no game in GGF, PGN or WTHOR, and no transcript such as `f5d6c3`".into()
        );
    }
    Ok(records)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Error::file(path, cause))? as u64 > MAX_BYTES {
        return Err(Error::file(path, "it is larger than 256 MB; split it"));
    }
    Ok(bytes)
}

fn add_game(records: &mut Vec<Record>, record: Record) -> Result<(), String> {
    if records.len() == MAX_GAMES {
        return Err("it has over a million games; split it".into());
    }
    records.push(record);
    Ok(())
}

/// The lines of `text`, whichever system has ended them.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split("\r\n").flat_map(|part| part.split(['\r', '\n']))
}

/// The number of the line of `text` in which `rest`, which is its end, begins.
fn line_of(text: &str, rest: &str) -> usize {
    lines(&text[..text.len() - rest.len()]).count()
}

//! Files of games and of positions.

pub mod ggf;
pub mod obf;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

/// About a quarter of a million games.
const MAX_BYTES: u64 = 256 << 20;

/// Reads the text at `path`, and puts its name before any fault that `parse` finds.
fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<T> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Error::file(path, cause))? as u64 > MAX_BYTES {
        return Err(Error::file(path, "it is larger than 256 MB; split it"));
    }
    parse(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|cause| Error::file(path, cause))
}

/// The lines of `text`, whichever system has ended them.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split("\r\n").flat_map(|part| part.split(['\r', '\n']))
}

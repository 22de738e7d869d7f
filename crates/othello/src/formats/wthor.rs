//! WTHOR, the French Othello federation's archive of tournament games.
//!
//! Every file has a header of 16 bytes. A game then takes 68: the numbers of its tournament and its
//! players as little-endian `u16`s, Black's discs as played and with best play, and 60 moves as
//! 10 × row + column. The names are in two more files, as Latin-1 of a fixed width.

use std::fs;
use std::path::Path;

use super::{Record, add_game};
use crate::rules::Square;

const HEADER: usize = 16;
const GAME: usize = 68;

/// Players and tournaments, by their numbers.
#[derive(Default)]
pub struct Names {
    players: Vec<String>,
    tournaments: Vec<String>,
}

impl Names {
    /// Those in the folder of the games at `path`, if they are there.
    pub fn beside(path: &Path) -> Self {
        let folder = path.with_file_name(".");
        let list = |name: &str, width: usize| {
            let mut files = fs::read_dir(&folder).ok()?.flatten();
            let file = files.find(|it| it.file_name().eq_ignore_ascii_case(name))?;
            let bytes = super::read(&file.path()).ok()?;
            let name = |field: &[u8]| {
                let name = field.split(|&it| it == 0).next().unwrap_or_default();
                encoding_rs::mem::decode_latin1(name).trim().into()
            };
            Some(bytes.get(HEADER..)?.chunks_exact(width).map(name).collect())
        };
        Self {
            players: list("WTHOR.JOU", 20).unwrap_or_default(),
            tournaments: list("WTHOR.TRN", 26).unwrap_or_default(),
        }
    }
}

fn stated_games(bytes: &[u8]) -> Option<u64> {
    Some(u32::from_le_bytes(*bytes.get(4..HEADER)?.first_chunk()?).into())
}

pub fn is_in(bytes: &[u8], path: &Path) -> bool {
    let length = stated_games(bytes).map(|games| HEADER as u64 + games * GAME as u64);
    length == Some(bytes.len() as u64)
        || path.extension().is_some_and(|it| it.eq_ignore_ascii_case("wtb"))
}

pub fn parse(bytes: &[u8], names: &Names) -> Result<Vec<Record>, String> {
    let stated = stated_games(bytes).ok_or("it is too short for a WTHOR file's header")?;
    let (header, body) = bytes.split_at(HEADER);
    if header[12] == 10 {
        return Err("its games are on a board of 10×10, and a board's side is 4, 6 or 8".into());
    } else if header[13] == 1 {
        return Err("it holds WTHOR's puzzles, not games".into());
    } else if body.len() as u64 != stated * GAME as u64 {
        let (found, more) = (body.len() / GAME, body.len() % GAME);
        return Err(format!(
            "its WTHOR header says {stated} games, but it holds {found} and {more} bytes; it may be cut off"
        ));
    } else if stated == 0 {
        return Err("it holds no game".into());
    }
    let (year, mut records) = (u16::from_le_bytes([header[10], header[11]]), Vec::new());
    for (number, game) in (1..).zip(body.chunks(GAME)) {
        let record = parse_game(game, year, names);
        add_game(&mut records, record.map_err(|cause| format!("game {number}: {cause}"))?)?;
    }
    Ok(records)
}

fn parse_game(bytes: &[u8], year: u16, names: &Names) -> Result<Record, String> {
    let square = |(number, &code): (usize, &u8)| match (code / 10, code % 10) {
        (row @ 1..=8, column @ 1..=8) => {
            Ok(Square::at(usize::from(row) - 1, usize::from(column) - 1))
        }
        _ => Err(format!("move {number}: {code} is no square")),
    };
    // A game that ends early is filled up with zeros.
    let squares = (1..).zip(&bytes[8..]).filter(|it| *it.1 != 0).map(square);
    let mut record = Record::of_squares(None, &squares.collect::<Result<Vec<_>, _>>()?)?;
    for (at, key, names, kind) in [
        (0, "PC", &names.tournaments, "tournament"),
        (2, "PB", &names.players, "player"),
        (4, "PW", &names.players, "player"),
    ] {
        let number = usize::from(u16::from_le_bytes([bytes[at], bytes[at + 1]]));
        record
            .add_tag(key, names.get(number).cloned().unwrap_or_else(|| format!("{kind} {number}")));
    }
    record.add_tag("DT", year);
    record.add_result(2 * i32::from(bytes[6]) - 64, "");
    Ok(record)
}

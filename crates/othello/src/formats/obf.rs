//! OBF: on each line the squares and the side to move, and then anything.

use std::path::Path;

use crate::rules::Position;
use crate::{Error, Result};

/// The positions, each with its line's number.
pub fn read(path: &Path) -> Result<Vec<(usize, Position)>> {
    parse(&encoding_rs::UTF_8.decode(&super::read(path)?).0)
        .map_err(|cause| Error::file(path, cause))
}

pub fn parse(text: &str) -> Result<Vec<(usize, Position)>, String> {
    let mut positions = Vec::new();
    for (number, line) in (1..).zip(super::lines(text)) {
        let line = line.split(['%', '#']).next().unwrap_or_default().replace('"', " ");
        // A scored move, such as `G8:+18`, ends the position even with no semicolon before it.
        let moves_at = line.find(':').and_then(|colon| line[..colon].rfind([' ', ';']));
        let line = &line[..moves_at.unwrap_or(line.len())];
        let mut fields = line.split([';', ',', '\t', '|']).filter(|it| !it.trim().is_empty());
        let Some(first) = fields.next() else { continue };
        // The side to move may be a column of its own.
        let with_next = [first, fields.next().unwrap_or_default()].concat();
        match Position::parse(first).or_else(|cause| Position::parse(&with_next).or(Err(cause))) {
            Ok(position) => positions.push((number, position)),
            Err(_) if positions.is_empty() && is_title(first) => {}
            Err(cause) => return Err(format!("line {number}: {cause}")),
        }
    }
    if positions.is_empty() {
        return Err(
            "it holds no position: a line of 64 squares (X, O or -) and the side to move".into()
        );
    }
    Ok(positions)
}

/// Whether it is too unlike squares to be a position with mistakes in it.
fn is_title(text: &str) -> bool {
    let marks = text.matches(['X', 'O', 'x', 'o', '*', '-', '.']).count();
    let length = text.chars().filter(|it| !it.is_whitespace()).count();
    length < 15 || 3 * marks < length || !text.contains(['X', 'O', 'x', 'o'])
}

#[cfg(test)]
mod tests {
    use super::*;

    const SQUARES: &str = "--XO-OX--XO-----";

    #[test]
    fn files_as_people_save_them_give_the_same_position() {
        let clean = Position::parse(&format!("{SQUARES} O")).unwrap();
        assert_eq!((clean.board.own, clean.board.other), (0x04_0208, 0x02_0404));
        for text in [
            format!("{SQUARES} O; A1:+2; B1:-4;"),
            format!("Note: hard\n{SQUARES} O A1:+2"),
            format!("My problems\r\n-----------------\r\n\r\n% hard\r\n{SQUARES} O % first\r\n"),
            format!("board,side\r\"{SQUARES}\",\"O\"\r,\r"),
            format!("{}\to", SQUARES.to_lowercase()),
            "..*O .O*. .*O. .... O".into(),
        ] {
            let positions: Vec<_> = parse(&text).unwrap().iter().map(|it| it.1).collect();
            assert_eq!(positions, [clean], "{text:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (text, cause) in [
            (format!("\n{SQUARES};"), "line 2: the side to move"),
            (format!("{SQUARES}-- X"), "line 1: a position is 64, 36 or 16 squares"),
            (format!("{SQUARES} X\n?{} X", &SQUARES[1..]), "line 2: A1 holds '?'"),
            (format!("{} X\n{SQUARES} X", SQUARES.replace('O', "0")), "line 1: D1 holds '0'"),
            ("nothing here".into(), "no position"),
        ] {
            let found = parse(&text).unwrap_err();
            assert!(found.contains(cause), "{found}");
        }
    }
}

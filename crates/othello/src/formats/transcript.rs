//! Plain transcripts: a game on each line, as its squares end to end, such as `f5d6c3`.
//!
//! The squares may be set apart, and other columns may come before or after them.

use super::{Record, add_game, lines};
use crate::rules::{Move, Square};

pub fn parse(text: &str) -> Result<Vec<Record>, String> {
    let mut records = Vec::new();
    for (number, line) in (1..).zip(lines(text)) {
        let record = parse_line(line).map_err(|cause| format!("line {number}: {cause}"))?;
        record.map_or(Ok(()), |record| add_game(&mut records, record))?;
    }
    Ok(records)
}

/// None if the line holds no game.
fn parse_line(line: &str) -> Result<Option<Record>, String> {
    if line.trim_start().starts_with(['#', '%']) {
        return Ok(None);
    }
    let (mut squares, mut other, mut has_prose) = (Vec::new(), None, false);
    for word in words(part_with_moves(line)) {
        if !is_meant_as_moves(word) {
            let is_pass = word.parse() == Ok(Move::Pass);
            other = other.or(Some(word).filter(|_| !is_pass && !squares.is_empty()));
            has_prose |= !is_pass;
            continue;
        }
        // What stands between moves must be one too.
        squares.extend(squares_of(other.unwrap_or(word))?);
        if squares.len() > 64 {
            break;
        }
    }
    // A title may name a square.
    let is_a_game = squares.len() > usize::from(has_prose);
    is_a_game.then(|| Record::of_squares(None, &squares)).transpose()
}

/// Without the numbers, which are those of moves or games, or scores.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric())
        .filter(|it| !it.chars().all(|it| it.is_ascii_digit()))
}

/// The line up to a comment after its moves. If just one column has squares end to end, it is only
/// that column, as the others may hold labels such as `R1`.
fn part_with_moves(line: &str) -> &str {
    let lengths = |text| words(text).filter(|it| is_meant_as_moves(it)).map(str::len);
    // Before the moves, these signs belong to a number.
    let parts = || line.split(['#', '%']);
    let part =
        parts().find(|it| lengths(it).sum::<usize>() >= 4).or(parts().next()).unwrap_or(line);
    let mut columns = part.split([',', ';', '\t', '|']).filter(|it| lengths(it).any(|it| it >= 6));
    columns.next().filter(|_| columns.next().is_none()).unwrap_or(part)
}

/// Whether most of it is letters and digits by turns, so that a slip is an error and not a title.
fn is_meant_as_moves(word: &str) -> bool {
    let is_square_like = |it: &&[u8]| it[0].is_ascii_alphabetic() && it[1].is_ascii_digit();
    3 * word.as_bytes().windows(2).filter(is_square_like).count() >= word.len()
}

/// The squares that are written end to end in `word`. Passes are left out.
pub fn squares_of(mut word: &str) -> Result<Vec<Square>, String> {
    let mut squares = Vec::new();
    while !word.is_empty() && squares.len() <= 64 {
        let is_long = word.get(..4).is_some_and(|it| it.eq_ignore_ascii_case("pass"));
        let (first, rest) =
            word.split_at_checked(if is_long { 4 } else { 2 }).unwrap_or((word, ""));
        if !["--", "@@"].contains(&first)
            && let Move::Place(square) = first.parse()?
        {
            squares.push(square);
        }
        word = rest;
    }
    Ok(squares)
}

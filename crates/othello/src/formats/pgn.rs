//! PGN, the chess players' format, as Othello's programs and archives use it: tags such as
//! `[Black "Name"]`, and then numbered moves.

use super::transcript::squares_of;
use super::{Record, add_game, line_of, lines};
use crate::error::excerpt;
use crate::rules::{Move, Position, Square};

/// PGN's tags, with their names in GGF. Other tags keep their own.
const TAGS: [(&str, &str); 6] = [
    ("BLACK", "PB"),
    ("WHITE", "PW"),
    ("BLACKELO", "RB"),
    ("WHITEELO", "RW"),
    ("EVENT", "PC"),
    ("DATE", "DT"),
];

/// Whether a line starts with a tag, or with the number 1 and no more than a move of each side. More
/// would be a transcript in a numbered list.
pub fn is_in(text: &str) -> bool {
    let starts_the_moves = |after: &str| {
        let words = after.split_whitespace().take(3);
        (1..3).contains(
            &words.take_while(|it| it.trim_end_matches(['!', '?']).parse::<Move>().is_ok()).count(),
        )
    };
    lines(text).map(str::trim_start).any(|line| {
        line.strip_prefix("1.").is_some_and(starts_the_moves)
            || line.starts_with('[') && line.contains('"')
    })
}

#[derive(Default)]
struct Draft {
    tags: Vec<(String, String)>,
    squares: Vec<Square>,
    /// Whether its first move or that move's number has come.
    has_begun: bool,
    /// Whether its result has come after the moves.
    has_ended: bool,
}

pub fn parse(text: &str) -> Result<Vec<Record>, String> {
    let (mut records, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let (start, number) = (rest, records.len() + 1);
        let at =
            |place: &str, cause| format!("line {}, game {number}: {cause}", line_of(text, place));
        let draft = read_game(&mut rest).map_err(|cause| at(rest, cause))?;
        if !draft.squares.is_empty() || !draft.tags.is_empty() {
            add_game(&mut records, draft.finish().map_err(|cause| at(start, cause))?)?;
        }
    }
    Ok(records)
}

/// Leaves `rest` at the next game, or at a fault.
fn read_game(rest: &mut &str) -> Result<Draft, String> {
    let mut draft = Draft::default();
    loop {
        *rest = rest.trim_start();
        let line_end = |text: &str| text.find(['\r', '\n']).unwrap_or(text.len());
        let length = match rest.chars().next() {
            None => return Ok(draft),
            Some(';' | '%' | '#') => line_end(rest),
            Some('{' | '(') => aside(rest)?,
            Some(_) if draft.has_ended => return Ok(draft),
            Some('[') => {
                let (name, value, length) = tag(rest)?;
                if !draft.squares.is_empty() || draft.tags.iter().any(|it| it.0 == name) {
                    return Ok(draft);
                } else if draft.tags.len() == 256 {
                    return Err("it has over 256 tags".into());
                }
                draft.tags.push((name, value));
                length
            }
            Some(_) => {
                let word = rest.split(|it: char| it.is_whitespace() || "[{(;".contains(it)).next();
                let word = word.unwrap_or_default();
                if !draft.squares.is_empty() && word.starts_with("1.") && !word.starts_with("1..") {
                    return Ok(draft);
                }
                match draft.take(word) {
                    Ok(()) => word.len(),
                    // A title, or other text between games.
                    Err(_) if !draft.has_begun && draft.tags.is_empty() => line_end(rest),
                    Err(cause) => return Err(cause),
                }
            }
        };
        *rest = &rest[length..];
    }
}

/// The length of the comment or the variation that `text` starts with.
fn aside(text: &str) -> Result<usize, String> {
    let (mut depth, mut is_comment) = (0, false);
    for (at, mark) in text.match_indices(['{', '}', '(', ')']) {
        match mark {
            "{" | "}" => is_comment = mark == "{",
            _ if is_comment => {}
            _ => depth += if mark == "(" { 1 } else { -1 },
        }
        if depth == 0 && !is_comment {
            return Ok(at + 1);
        }
    }
    Err(format!("{} is never closed", excerpt(text)))
}

/// The name in capitals, the value and the length of the tag that `text` starts with.
fn tag(text: &str) -> Result<(String, String, usize), String> {
    let fault = || format!("{} is not a tag such as `[Black \"Name\"]`", excerpt(text));
    let (name, after) = text[1..].split_once('"').ok_or_else(fault)?;
    let (name, mut value, mut characters) = (name.trim(), String::new(), after.chars());
    if !name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_') {
        return Err(fault());
    }
    loop {
        match characters.next().filter(|it| !"\r\n".contains(*it)).ok_or_else(fault)? {
            '\\' if characters.as_str().starts_with(['"', '\\']) => value.extend(characters.next()),
            // A name's own quotes are often not escaped.
            '"' if characters.as_str().trim_start_matches(' ').starts_with(']') => break,
            other => value.push(other),
        }
    }
    let rest = &characters.as_str().trim_start_matches(' ')[1..];
    Ok((name.replace('_', "").to_ascii_uppercase(), value, text.len() - rest.len()))
}

/// The two sides' points in a result such as `33-31`, `1-0` or `1/2-1/2`.
fn points(word: &str) -> Option<[i32; 2]> {
    let (first, second) = word.split_once(['-', ':', '–'])?;
    let number = |it: &str| it.trim().parse::<u8>().ok().map(i32::from);
    let is_drawn = ["1/2", "½"].contains(&first) && first == second;
    if is_drawn { Some([0, 0]) } else { Some([number(first)?, number(second)?]) }
}

impl Draft {
    /// A move, a move's number, a mark of its worth or the result.
    fn take(&mut self, word: &str) -> Result<(), String> {
        if word == "*" || points(word).is_some() {
            if word != "*"
                && self.tags.iter().all(|it| it.0 != "RESULT")
                && !self.squares.is_empty()
            {
                self.tags.push(("RESULT".into(), word.into()));
            }
            self.has_ended = true;
            return Ok(());
        }
        self.has_begun |= word.starts_with("1.");
        let moves = word.trim_start_matches(|it: char| it.is_ascii_digit() || ".$".contains(it));
        self.squares.extend(squares_of(moves.trim_end_matches(['!', '?', ',']))?);
        self.has_begun |= !self.squares.is_empty();
        if self.squares.len() > 64 {
            return Err("it has more moves than the board has squares".into());
        }
        Ok(())
    }

    fn finish(self) -> Result<Record, String> {
        let start = self.tags.iter().find(|it| it.0 == "FEN").map(|it| position(&it.1));
        let start = start.transpose().map_err(|cause| format!("FEN: {cause}"))?;
        let mut record = Record::of_squares(start, &self.squares)?;
        for (name, value) in self.tags {
            match (name.as_str(), record.game.result(), points(&value)) {
                ("FEN" | "SETUP", ..) => {}
                ("RESULT", _, Some([black, white])) if black + white > 1 => {
                    record.add_result(black - white, "")
                }
                ("RESULT", Some(lead), _) => record.add_result(lead, ""),
                // Programs differ in whose point comes first, so it stays a word.
                ("RESULT", _, Some(_)) => record.add_tag("RE", value),
                ("RESULT", ..) => {}
                // GGF's own have one or two letters.
                _ if name.len() <= 2 => {}
                _ => record
                    .add_tag(TAGS.iter().find(|it| it.0 == name).map_or(&name, |it| it.1), value),
            }
        }
        Ok(record)
    }
}

/// As in chess, the rows go from 8 to 1, a digit is a run of empty squares, and capitals are White's.
fn position(fen: &str) -> Result<Position, String> {
    let mut fields = fen.split_whitespace();
    let mark = |it: char| match it {
        '1'..='8' => "-".repeat(it as usize - '0' as usize),
        'p' => "X".into(),
        'P' => "O".into(),
        _ => "?".into(),
    };
    let squares: String =
        fields.next().unwrap_or_default().rsplit('/').flat_map(str::chars).map(mark).collect();
    Position::parse(&(squares + fields.next().unwrap_or_default()))
}

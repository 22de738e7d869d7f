//! GGF, the game records of the GGS server and of NBoard.

use std::fmt;

use super::{Record, add_game, line_of};
use crate::error::excerpt;
use crate::rules::{Colour, Game, Move, Position, Size};

impl Record {
    fn take(&mut self, key: &str, value: &str) -> Result<(), String> {
        match key {
            "B" | "W" => {
                let colour = if key == "B" { Colour::Black } else { Colour::White };
                let (played, note) = value.split_at(value.find('/').unwrap_or(value.len()));
                let number = self.game.moves().len() + 1;
                let made = played.parse().and_then(|played| match played {
                    // Some programs close a game with passes.
                    Move::Pass if self.game.result().is_some() => Ok(()),
                    _ => self.play(colour, played, note),
                });
                made.map_err(|cause| format!("move {number}: {cause}"))?;
            }
            "BO" if !self.notes.is_empty() => return Err("BO must come before the moves".into()),
            "BO" => {
                self.game = Game::new(parse_board(value).map_err(|cause| format!("BO: {cause}"))?)
            }
            "GM" if !["othello", "reversi"].contains(&value.trim().to_lowercase().as_str()) => {
                return Err(format!("it is a game of {}, not of Othello", excerpt(value)));
            }
            _ => self.add_tag(key, value),
        }
        Ok(())
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let escaped = |text: &str| text.replace('\\', "\\\\").replace(']', "\\]");
        f.write_str("(;")?;
        for (key, value) in &self.tags {
            write!(f, "{key}[{}]", escaped(value))?;
        }
        let start = self.game.positions()[0];
        let rows: Vec<_> = start.rows(['*', 'O', '-']).collect();
        let turn = if start.turn == Colour::Black { '*' } else { 'O' };
        write!(f, "BO[{} {} {turn}]", self.game.size(), rows.join(" "))?;
        for ((played, before), note) in
            self.game.moves().iter().zip(self.game.positions()).zip(&self.notes)
        {
            let key = if before.turn == Colour::Black { 'B' } else { 'W' };
            write!(f, "{key}[{played}{}]", escaped(note))?;
        }
        f.write_str(";)")
    }
}

/// Whether a game starts or ends in `text`. PGN has `(;` only in its comments.
pub fn is_in(text: &str) -> bool {
    let starts_a_tag = |after: &str| {
        let key = after.trim_start().trim_start_matches(|it: char| it.is_ascii_alphanumeric());
        key.starts_with('[') || key.starts_with(";)")
    };
    text.split("(;").skip(1).any(starts_a_tag) || text.contains("];)")
}

/// Every game in `text`, of which there is one at least. Whatever lies between them is skipped.
pub fn parse(text: &str) -> Result<Vec<Record>, String> {
    let (mut records, mut rest) = (Vec::new(), text);
    loop {
        let (between, after) = rest.split_once("(;").unwrap_or((rest, ""));
        let parsed = match between.find(";)") {
            Some(at) => {
                rest = &rest[at..];
                Err("it ends here, but its start, `(;`, is missing".into())
            }
            None if between.len() == rest.len() => break,
            None => {
                rest = after;
                parse_game(&mut rest)
            }
        };
        let number = records.len() + 1;
        let placed = |cause| format!("line {}, game {number}: {cause}", line_of(text, rest));
        add_game(&mut records, parsed.map_err(placed)?)?;
    }
    if records.is_empty() {
        return Err("it holds no game; one starts with `(;GM[Othello]`".into());
    }
    Ok(records)
}

/// Reads from after a game's `(;`. It leaves `rest` after the game, or at its fault.
fn parse_game(rest: &mut &str) -> Result<Record, String> {
    const CUT_OFF: &str = "it is cut off before its `;)`";
    let mut record =
        Record { tags: Vec::new(), ..Record::new(Game::new(Position::start(Size::EIGHT))) };
    loop {
        if rest.trim_start().is_empty() || rest.trim_start().starts_with("(;") {
            return Err(CUT_OFF.into());
        }
        *rest = rest.trim_start();
        if let Some(after) = rest.strip_prefix(";)") {
            *rest = after;
            return Ok(record);
        }
        let (key, after) =
            rest.split_at(rest.find(|it: char| !it.is_ascii_alphanumeric()).ok_or(CUT_OFF)?);
        let Some(after) = after.strip_prefix('[').filter(|_| !key.is_empty()) else {
            return Err(format!("{} is not a tag such as `B[D3]`", excerpt(rest)));
        };
        let (mut value, mut characters) = (String::new(), after.chars());
        loop {
            match characters.next().ok_or(CUT_OFF)? {
                ']' => break,
                '\\' if characters.as_str().starts_with([']', '\\']) => {
                    value.extend(characters.next())
                }
                other => value.push(other),
            }
        }
        record.take(&key.to_ascii_uppercase(), &value)?;
        *rest = characters.as_str();
    }
}

fn parse_board(value: &str) -> Result<Position, String> {
    let squares = value.trim_start().trim_start_matches(|it: char| it.is_ascii_digit());
    let size: Size = value[..value.len() - squares.len()].trim().parse()?;
    let position = Position::parse(squares)?;
    if position.board.size != size {
        return Err(format!("the squares do not make a board of {size}×{size}"));
    }
    Ok(position)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMALL: &str =
        "(;GM[Othello]PB[a]RE[?]BO[4 ---- -O*- -*O- ---- *]B[B1]W[A1/1.5/2]B[A2]W[C1]B[D4]W[A3];)";

    fn random_record(rng: &mut fastrand::Rng) -> Record {
        let size = Size::try_from(2 * rng.usize(2..5)).unwrap();
        let start = Game::random(size, rng.usize(..6), rng).now();
        let mut game = Game::new(start);
        while let Some(square) =
            rng.choice(crate::rules::squares(game.now().board.moves()).collect::<Vec<_>>())
        {
            game.play(Move::Place(square)).unwrap();
            game.pass_if_forced();
        }
        let mut record = Record::new(game);
        record.add_tag("PB", r"a]b\;)(; é\");
        record
    }

    #[test]
    fn random_games_come_back_the_same_even_without_their_passes() {
        let mut rng = fastrand::Rng::with_seed(5);
        let records: Vec<_> = (0..200).map(|_| random_record(&mut rng)).collect();
        let text: String = records.iter().map(|it| format!("{it}\n")).collect();
        assert!(text.contains("[PA]"));
        assert_eq!(parse(&text).unwrap(), records);
        assert_eq!(parse(&text.replace("[PA]", "[pass]")).unwrap(), records);
        assert_eq!(parse(&text.replace("B[PA]", "").replace("W[PA]", "")).unwrap(), records);
    }

    #[test]
    fn spelling_and_layout_do_not_matter() {
        let clean = parse(SMALL).unwrap().remove(0);
        assert_eq!((clean.game.moves().len(), clean.notes[1].as_str()), (6, "/1.5/2"));
        for text in [
            format!("My games\r\n\r\n1 {SMALL}\r\n"),
            SMALL.to_lowercase(),
            SMALL.replace(']', "]\n "),
            SMALL.replace(' ', ""),
        ] {
            assert_eq!(parse(&text).unwrap()[0].game, clean.game, "{text}");
        }
    }

    #[test]
    fn a_fault_is_named_with_its_place() {
        for (from, to, cause) in [
            ("B[A2]", "B[D1]", "line 2, game 2: move 3: black may not play D1"),
            ("B[A2]", "W[A2]", "move 3: it is not white's turn"),
            ("B[A2]", "B[PA]", "may not pass"),
            ("B[A2]", "B[Z9]", "`Z9` is not a move"),
            ("BO[4", "BO[10", "4, 6 or 8, not 10"),
            ("BO[4", "BO[6", "do not make a board of 6×6"),
            ("Othello", "Go", "a game of `Go`"),
            (";)", "", "cut off"),
            ("(;", "", "its start, `(;`, is missing"),
        ] {
            let found = parse(&format!("{SMALL}\n{}", SMALL.replace(from, to))).unwrap_err();
            assert!(found.contains(cause), "{found}");
        }
    }

    #[test]
    fn a_damaged_record_is_refused_or_survives_a_round_trip() {
        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..5000 {
            let mut text: Vec<_> = SMALL.chars().collect();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..text.len());
                text[at] = rng.choice("[]\\/;() BW4a*é\n".chars().collect::<Vec<_>>()).unwrap();
            }
            for record in parse(&String::from_iter(text)).unwrap_or_default() {
                assert_eq!(parse(&record.to_string()).unwrap(), [record]);
            }
        }
    }
}

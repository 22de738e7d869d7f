//! A game with all that its file says of it. The tags are GGF's, whatever the file's format.

use std::time::Duration;

use crate::clock::Clock;
use crate::rules::{Colour, Game, Move, Position, Size, Square, Symmetry};

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    /// All but the board and the moves, in their order.
    pub tags: Vec<(String, String)>,
    pub game: Game,
    /// What follows each move, such as `/2.39/0.01` for its evaluation and its seconds.
    pub notes: Vec<String>,
}

impl Record {
    pub fn new(game: Game) -> Self {
        let tags = vec![("GM".into(), "Othello".into()), ("TY".into(), game.size().to_string())];
        Self { tags, notes: vec![String::new(); game.moves().len()], game }
    }

    /// A game that has only its squares, with no colours or passes. Without a `start` it begins as
    /// usual, or mirrored if only that allows its first move.
    pub fn of_squares(start: Option<Position>, squares: &[Square]) -> Result<Self, String> {
        let usual = Position::start(Size::EIGHT);
        let images = Symmetry::all().map(|it| Position { board: it.board(usual.board), ..usual });
        let mut fitting = images
            .filter(|it| squares.first().is_none_or(|first| it.board.moves() & first.bit() != 0));
        let mut game = Game::new(start.or_else(|| fitting.next()).unwrap_or(usual));
        for (number, &square) in (1..).zip(squares) {
            game.pass_if_forced();
            game.play(Move::Place(square)).map_err(|cause| format!("move {number}: {cause}"))?;
        }
        Ok(Self::new(game))
    }

    pub fn tag(&self, key: &str) -> Option<&str> {
        self.tags.iter().find(|it| it.0 == key).map(|it| it.1.as_str())
    }

    pub fn add_tag(&mut self, key: &str, value: impl ToString) {
        self.tags.push((key.into(), value.to_string()));
    }

    /// Says that Black has ended `lead` discs ahead.
    pub fn add_result(&mut self, lead: i32, ending: &str) {
        self.add_tag("RE", format!("{lead:+}.000{ending}"));
    }

    /// Plays for `colour`, after the other side's pass if that went unsaid.
    pub fn play(&mut self, colour: Colour, played: Move, note: &str) -> Result<(), String> {
        self.game.play_as(colour, played)?;
        self.notes.resize(self.game.moves().len() - 1, String::new());
        self.notes.push(note.into());
        Ok(())
    }

    /// The time that a move's note gives it.
    pub fn time_in(note: &str) -> Option<Duration> {
        duration(note.split('/').nth(2)?)
    }

    /// What the side to move has left, if the game has a clock.
    ///
    /// One is written as `TIME/INCREMENT/OVERTIME`. Overtime is not counted, as a player that needs
    /// it can no longer win.
    pub fn clock(&self) -> Option<Clock> {
        let turn = self.game.now().turn;
        let of_tag = |tag: &str| {
            let mut parts = self.tag(tag)?.split('/').map(duration);
            let (time, increment) = (parts.next()??, parts.next().flatten().unwrap_or_default());
            // NBoard writes 0 for a game without one.
            [time, increment].into_iter().find(|it| !it.is_zero()).map(|it| (it, increment))
        };
        let own = of_tag(if turn == Colour::Black { "TB" } else { "TW" });
        let (mut left, increment) = own.or_else(|| of_tag("TI"))?;
        let moves = self.game.positions().iter().zip(&self.notes);
        // A move with no time, such as one of a given opening, has earned no increment either.
        for taken in moves.filter(|it| it.0.turn == turn).filter_map(|it| Self::time_in(it.1)) {
            left = left.saturating_sub(taken).saturating_add(increment);
        }
        Some(Clock { left, moves: 0, increment })
    }
}

/// Reads `[[HOURS:]MINUTES:]SECONDS`. The GGS server may add its own rules after a comma.
fn duration(text: &str) -> Option<Duration> {
    let mut parts = text.split(',').next()?.split(':');
    let seconds =
        parts.try_fold(0.0, |sum, it| Some(60.0 * sum + it.trim().parse::<f64>().ok()?))?;
    Duration::try_from_secs_f64(seconds).ok().map(|it| it.min(Duration::from_secs(u32::MAX.into())))
}

#[cfg(test)]
mod tests {
    use crate::formats::ggf;

    #[test]
    fn a_clock_is_the_movers_own_less_its_moves_times() {
        for (tags, left) in [
            ("", None),
            ("TI[0]", None),
            ("TI[soon]", None),
            ("TI[15:00//02:00]", Some(837.25)),
            ("TI[1:00:00]TW[5]", Some(3537.25)),
            ("TI[5]TB[2:00]", Some(57.25)),
            ("TB[2:00,N0/10/2:00]", Some(77.25)),
            ("TI[2:00]TB[0]", Some(57.25)),
            ("TI[0:00/1:00]", Some(117.25)),
            ("TI[30]", Some(0.0)),
        ] {
            let text = format!("(;{tags}B[f5//1.5]W[d6/2/99]B[c3/-1.00/1:01.25]W[d3];)");
            let clock = ggf::parse(&text).unwrap()[0].clock();
            assert_eq!(clock.map(|it| it.left.as_secs_f64()), left, "{tags}");
        }
    }
}

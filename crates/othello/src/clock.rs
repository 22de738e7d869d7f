//! A player's time, and how much of it a move gets.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::rules::Board;

/// Is held back, as the system may stall a process at any moment.
const RESERVE: Duration = Duration::from_millis(150);
/// What a referee may charge for a move beyond the thinking.
pub const OVERHEAD: Duration = Duration::from_millis(10);

/// When to give up.
#[derive(Clone, Copy, Default)]
pub struct Stop<'a> {
    pub flag: Option<&'a AtomicBool>,
    pub deadline: Option<Instant>,
}

impl Stop<'_> {
    pub fn is_due(self) -> bool {
        self.flag.is_some_and(|flag| flag.load(Ordering::Relaxed))
            || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// With half of the time that is left.
    pub fn halfway(self) -> Self {
        let halfway = |end: Instant| end - end.saturating_duration_since(Instant::now()) / 2;
        Self { deadline: self.deadline.map(halfway), ..self }
    }

    /// Also by `deadline`.
    pub fn by(self, deadline: Instant) -> Self {
        Self { deadline: Some(self.deadline.map_or(deadline, |it| it.min(deadline))), ..self }
    }
}

/// What a player has on its clock.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Clock {
    pub left: Duration,
    /// The moves that this must last for, or 0 for the rest of the game.
    pub moves: u32,
    /// Is added after each move.
    pub increment: Duration,
}

/// The time for one move.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub began: Instant,
    /// What it should take on average.
    pub aim: Duration,
    /// What it may take when the choice is hard.
    pub most: Duration,
}

impl Clock {
    pub fn for_the_game(left: Duration) -> Self {
        Self { left, ..Self::default() }
    }

    /// The share of a move that begins now. It goes to the middle game: once the end can be solved,
    /// the later moves are known.
    pub fn pace(self, board: Board) -> Pace {
        let to_play = if self.moves > 0 { self.moves } else { board.empties().div_ceil(2) };
        let kept = RESERVE + OVERHEAD * to_play.min(32);
        let usable = self.left.saturating_sub(kept).max(self.left / 16);
        let solvable = 19.0 + 0.75 * usable.as_secs_f64().max(0.01).log2();
        let to_think = 2.0 + (f64::from(board.empties()) - solvable).max(0.0) / 2.0;
        let shares = if self.moves > 0 { f64::from(self.moves).min(to_think) } else { to_think };
        let most = usable.div_f64(shares.min(2.0));
        let aim = (usable.div_f64(shares).saturating_add(self.increment)).min(most);
        Pace { began: Instant::now(), aim, most: aim.saturating_mul(3).min(most) }
    }
}

impl Pace {
    /// Whether to begin no further iteration, when the last `steady` ones have agreed. The next would
    /// take about as long as all before it.
    pub fn is_spent(self, steady: u32) -> bool {
        let share = match steady {
            0 => 1.2,
            1..3 => 0.8,
            3..7 => 0.55,
            _ => 0.4,
        };
        self.began.elapsed() >= self.aim.mul_f64(share)
    }
}

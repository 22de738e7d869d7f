//! GTP's clocks: a main time, and then periods of so long for so many moves.

use std::time::Duration;

use crate::clock::{Clock, OVERHEAD};
use crate::rules::Colour;

#[derive(Clone, Copy, Default)]
pub struct TimeControl {
    /// What each colour starts with.
    first: Option<Clock>,
    period: Option<Clock>,
    clocks: [Option<Clock>; 2],
    /// The last `time_left` less the moves since, which no earlier lag can have eaten into.
    assured: [Duration; 2],
}

impl TimeControl {
    /// As `time_settings` gives it.
    pub fn new(main: Duration, period: Duration, moves: u32) -> Self {
        // A period with no moves in it is the protocol's way to lift all limits.
        if moves == 0 && !period.is_zero() || (main + period).is_zero() {
            return Self::default();
        }
        let period =
            Some(Clock { left: period, moves, ..Clock::default() }).filter(|it| !it.left.is_zero());
        let first = if main.is_zero() { period } else { Some(Clock::for_the_game(main)) };
        Self { first, period, clocks: [first; 2], assured: [main; 2] }
    }

    pub fn restart(&mut self) {
        self.clocks = [self.first; 2];
        self.assured = [self.first.unwrap_or_default().left; 2];
    }

    /// As `time_left` gives it. That is rounded down to seconds, so the fraction that this has counted
    /// stays if it agrees. If not, the referee charges more lag than this has allowed for.
    pub fn correct(&mut self, colour: Colour, left: Duration, moves: u32) {
        const SECOND: Duration = Duration::from_secs(1);
        let clock = &mut self.clocks[colour as usize];
        let assured = std::mem::replace(&mut self.assured[colour as usize], left);
        let own = clock.filter(|it| it.moves == moves && left.subsec_nanos() == 0);
        let fraction = match own.and_then(|it| it.left.checked_sub(left)) {
            Some(over) if over < SECOND => over,
            Some(_) => assured.checked_sub(left).filter(|&it| it <= SECOND).unwrap_or_default() / 2,
            None => Duration::ZERO,
        };
        *clock = Some(Clock { left: left + fraction, moves, ..Clock::default() });
    }

    /// What `colour` may count on. In the main time, the periods to come are as good as an increment.
    pub fn clock(&self, colour: Colour) -> Option<Clock> {
        let clock = self.clocks[colour as usize]?;
        let period = self.period.filter(|_| clock.moves == 0);
        let increment = period.map_or(Duration::ZERO, |it| it.left / it.moves);
        Some(Clock { left: clock.left + increment, increment, ..clock })
    }

    /// Counts a move that `colour` has thought about for so long.
    pub fn charge(&mut self, colour: Colour, thinking: Duration) {
        let (Some(clock), mut taken) = (&mut self.clocks[colour as usize], thinking + OVERHEAD)
        else {
            return;
        };
        self.assured[colour as usize] = self.assured[colour as usize].saturating_sub(taken);
        if let Some(period) = self.period.filter(|_| clock.moves == 0 && taken >= clock.left) {
            (taken, *clock) = (taken - clock.left, period);
        }
        *clock = match (clock.moves, self.period) {
            (1, Some(period)) => period,
            (moves, _) => Clock {
                left: clock.left.saturating_sub(taken),
                moves: moves.saturating_sub(1),
                ..*clock
            },
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{Game, Size};

    /// A referee's own count of Canadian overtime, against a player that takes the most that it may.
    #[test]
    fn the_longest_moves_never_overstep_with_or_without_time_left() {
        let game = Game::random(Size::EIGHT, 60, &mut fastrand::Rng::with_seed(1));
        for (main, period, moves) in
            [(1, 0, 0), (300, 0, 0), (0, 1, 1), (0, 10, 7), (3, 5, 10), (60, 2, 1)]
        {
            for is_told in [false, true] {
                let [main, period] = [main, period].map(Duration::from_secs);
                let (mut control, mut used) =
                    (TimeControl::new(main, period, moves), Duration::ZERO);
                let (mut left, mut stones) =
                    if main.is_zero() { (period, moves) } else { (main, 0) };
                for position in game.positions().iter().step_by(2) {
                    if is_told {
                        control.correct(Colour::Black, Duration::from_secs(left.as_secs()), stones);
                    }
                    let thinking = control.clock(Colour::Black).unwrap().pace(position.board).most;
                    control.charge(Colour::Black, thinking);
                    let mut taken = thinking + OVERHEAD;
                    used += taken;
                    if stones == 0 && moves > 0 && taken >= left {
                        (taken, left, stones) = (taken - left, period, moves);
                    }
                    left = left.checked_sub(taken).expect("it has overstepped");
                    (left, stones) = if stones == 1 {
                        (period, moves)
                    } else {
                        (left, stones.saturating_sub(1))
                    };
                }
                assert!(used > (main + period) * 3 / 4, "{used:?} of {main:?} and {period:?}");
            }
        }
    }

    #[test]
    fn a_referee_that_charges_lag_neither_flags_it_nor_leaves_it_without_time() {
        let game = Game::random(Size::EIGHT, 60, &mut fastrand::Rng::with_seed(1));
        for (seconds, lag) in [(1, 0), (1, 12), (2, 15), (3, 20), (10, 20), (60, 40)] {
            let (mut left, lag) = (Duration::from_secs(seconds), Duration::from_millis(lag));
            let mut control = TimeControl::new(left, Duration::ZERO, 0);
            for position in game.positions().iter().step_by(2) {
                control.correct(Colour::Black, Duration::from_secs(left.as_secs()), 0);
                // A short endgame is solved at once.
                let is_open = position.board.empties() > 14;
                let aim = control.clock(Colour::Black).unwrap().pace(position.board).aim;
                assert!(!is_open || aim >= Duration::from_millis(3), "{aim:?} of {left:?}");
                let thinking = if is_open { aim } else { Duration::ZERO };
                control.charge(Colour::Black, thinking);
                assert!(left > thinking + lag, "{seconds} s with a lag of {lag:?}");
                left -= thinking + lag;
            }
        }
    }

    #[test]
    fn a_rounded_time_left_keeps_what_is_known_of_the_fraction() {
        for (told, millis) in [(3, 3000), (2, 2500), (1, 1000)] {
            let mut control = TimeControl::new(Duration::from_secs(3), Duration::ZERO, 0);
            control.correct(Colour::White, Duration::from_secs(told), 0);
            assert_eq!(control.clock(Colour::White).unwrap().left.as_millis(), millis);
            control.charge(Colour::White, Duration::from_millis(100) - OVERHEAD);
            control.correct(Colour::White, Duration::from_secs((millis as u64 - 100) / 1000), 0);
            assert_eq!(control.clock(Colour::White).unwrap().left.as_millis(), millis - 100);
        }
    }
}

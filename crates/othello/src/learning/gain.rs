//! How much stronger a run's best net has become.

use serde::Serialize;

use super::Round;
use crate::Elo;

/// The sum of each promoted net's lead over the one that it replaced.
///
/// A trial's own margin will not do. Of equal nets the luckier is promoted, so those margins would
/// add up for ever. Each lead comes from the round's rated games instead.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Gain {
    /// The sum, with its interval.
    #[serde(flatten)]
    pub elo: Elo,
    /// The round whose best net has 0. That is the untrained net of round 0, unless a later one was
    /// promoted with no rated games.
    #[serde(rename = "elo_since_round")]
    pub since_round: u64,
}

impl Gain {
    pub(super) fn of(rounds: &[Round]) -> Self {
        let (mut elo, mut squared_reach, mut since_round) = (0.0, 0.0, 0);
        for round in rounds.iter().filter(|it| it.promoted) {
            match round.rated.map(|it| it.elo(0.0)) {
                Some(lead) => {
                    elo += lead.elo;
                    squared_reach += ((lead.elo_high - lead.elo_low) / 2.0).powi(2);
                }
                None => (elo, squared_reach, since_round) = (0.0, 0.0, round.round),
            }
        }
        Self { elo: Elo::around(elo, f64::sqrt(squared_reach)), since_round }
    }

    /// The net that has 0, in words.
    pub fn baseline(&self) -> String {
        match self.since_round {
            0 => "the untrained net".into(),
            round => format!("the net of round {round}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Score;

    #[test]
    fn the_interval_holds_the_true_gain_however_lucky_the_trials() {
        let mut rng = fastrand::Rng::with_seed(7);
        for lead in [0.0, 60.0] {
            let chance = 1.0 / (1.0 + 10f64.powf(-lead / 400.0));
            let mut play = || {
                let wins = (0..32).filter(|_| rng.f64() < chance).count() as u64;
                Score { wins, draws: 0, losses: 32 - wins }
            };
            let mut round = || {
                let (trial, rated) = (play(), Some(play()));
                Round { trial, rated, promoted: trial.wins > trial.losses, ..Round::default() }
            };
            let covers = |_: &u32| {
                let rounds: Vec<_> = (0..40).map(|_| round()).collect();
                let truth = lead * rounds.iter().filter(|it| it.promoted).count() as f64;
                let found = Gain::of(&rounds).elo;
                (found.elo_low..found.elo_high).contains(&truth)
            };
            let covered = (0..1000).filter(covers).count();
            assert!((920..975).contains(&covered), "{covered} at a lead of {lead}");
        }
    }
}

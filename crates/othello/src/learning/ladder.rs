//! How much stronger a run's best net has become.
//!
//! A trial's own margin will not do: of equal nets the luckier is promoted, so those margins would
//! add up for ever. Instead a run saves its best net each time that its games have doubled, and holds
//! a league of those nets and the best one. No result of that league decides anything, not even which
//! of its games are played.
//!
//! A net is known by the round that promoted it, and the untrained one is 0.

use serde::{Deserialize, Serialize};

use super::Round;
use crate::rating::Ratings;
use crate::{Elo, Score};

/// A saved net meets those up to this many places from it. Further apart, games say next to nothing.
const REACH: usize = 2;

/// Some of the league's games.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rated {
    /// The later net, by the round that promoted it.
    pub net: u64,
    /// The earlier one.
    pub opponent: u64,
    /// Of the later net.
    #[serde(flatten)]
    pub score: Score,
}

/// The best net's rating.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Gain {
    /// Its lead over the first net that was saved.
    #[serde(flatten)]
    pub elo: Elo,
    /// That net's round. It is 0, the untrained net, unless the run began without saving any.
    #[serde(rename = "elo_since_round")]
    pub since_round: u64,
}

impl Gain {
    /// The net that has 0, in words.
    pub fn baseline(&self) -> String {
        match self.since_round {
            0 => "the untrained net".into(),
            round => format!("the net of round {round}"),
        }
    }
}

/// The league after some rounds.
pub(super) struct Ladder {
    /// The saved nets, from the first.
    pub saved: Vec<u64>,
    pub best: u64,
    rated: Vec<Rated>,
}

impl Ladder {
    pub fn after(rounds: &[Round]) -> Self {
        let (mut saved, mut best, mut games_then) = (vec![0], 0, 0);
        for round in rounds {
            best = if round.promoted { round.round } else { best };
            if round.league.is_none() {
                (saved, games_then) = (vec![best], round.games);
            } else if round.promoted && round.games >= 2 * games_then {
                saved.push(best);
                games_then = round.games;
            }
        }
        let rated = rounds.iter().flat_map(|it| it.league.iter().flatten()).copied().collect();
        Self { saved, best, rated }
    }

    pub fn saves_the_best(&self) -> bool {
        self.saved.last() == Some(&self.best)
    }

    pub fn score(&self, net: u64, opponent: u64) -> Score {
        let mut score = Score::default();
        let games = self.rated.iter().filter(|it| (it.net, it.opponent) == (net, opponent));
        games.for_each(|it| score += it.score);
        score
    }

    /// Who plays next, the later net first: the best one, and the saved ones that have met least.
    /// A user may have deleted some, so only those that it `has` play.
    pub fn pairings(&self, has: impl Fn(&u64) -> bool) -> Vec<[u64; 2]> {
        let saved: Vec<_> = self.saved.iter().copied().filter(has).collect();
        let before_best = saved.iter().rfind(|&&it| it != self.best);
        let of_best = before_best.map(|&it| [self.best, it]);
        let apart = |places| saved.windows(places + 1).map(move |it| [it[places], it[0]]);
        // Neighbours say more for each game, so they get twice as many.
        let pairs = (1..=REACH).flat_map(|places| apart(places).map(move |it| (places as u64, it)));
        let neediest =
            pairs.filter(|it| Some(it.1) != of_best).min_by_key(|&(places, [net, opponent])| {
                places * (self.score(net, opponent).games() + 1)
            });
        of_best.into_iter().chain(neediest.map(|it| it.1)).collect()
    }

    /// The best net has had few games, and in a league its starting rating would drag it towards the
    /// mean. So its lead over its opponent is added to that one's rating among the earlier nets.
    pub fn gain(&self) -> Gain {
        let (nets, since_round) =
            (&self.saved[..self.saved.partition_point(|&it| it < self.best)], self.saved[0]);
        let Some(opponent) =
            (0..nets.len()).max_by_key(|&it| self.score(self.best, nets[it]).games())
        else {
            return Gain { elo: Elo::default(), since_round };
        };
        let score =
            |a: u64, b: u64| if a > b { self.score(a, b) } else { self.score(b, a).reversed() };
        let table: Vec<_> =
            nets.iter().map(|&a| nets.iter().map(|&b| score(a, b)).collect()).collect();
        let earlier = Ratings::fit(&table, &vec![0.0; nets.len()]).lead(opponent, 0);
        Gain { elo: earlier.plus(self.score(self.best, nets[opponent]).elo(0.0)), since_round }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run in which round `r` trains a net of the rating `truth(r)`. Gives the best net's too.
    fn simulate(truth: impl Fn(u64) -> f64, rng: &mut fastrand::Rng) -> (Gain, f64) {
        let mut play = |net: u64, opponent: u64, games: u64| {
            let chance = 1.0 / (1.0 + 10f64.powf((truth(opponent) - truth(net)) / 400.0));
            let wins = (0..games).filter(|_| rng.f64() < chance).count() as u64;
            Score { wins, draws: 0, losses: games - wins }
        };
        let mut rounds = Vec::new();
        for round in 1..=40 {
            let trial = play(round, Ladder::after(&rounds).best, 32);
            let (promoted, league) = (trial.wins > trial.losses, Some(Vec::new()));
            rounds.push(Round { round, games: 500 * round, promoted, league, ..Round::default() });
            let rated =
                |[net, opponent]: [u64; 2]| Rated { net, opponent, score: play(net, opponent, 60) };
            let league = Ladder::after(&rounds).pairings(|_| true).into_iter().map(rated).collect();
            rounds.last_mut().unwrap().league = Some(league);
        }
        let ladder = Ladder::after(&rounds);
        (ladder.gain(), truth(ladder.best))
    }

    #[test]
    fn the_interval_holds_the_true_gain_however_lucky_the_trials() {
        let mut rng = fastrand::Rng::with_seed(7);
        for for_each_doubling in [0.0, 150.0] {
            let covers = |_: &u32| {
                let (Gain { elo, since_round }, truth) =
                    simulate(|round| for_each_doubling * (1.0 + round as f64).log2(), &mut rng);
                assert!(since_round == 0 && elo.elo_high - elo.elo_low < 400.0);
                (elo.elo_low..=elo.elo_high).contains(&truth)
            };
            let covered = (0..500).filter(covers).count();
            assert!((455..490).contains(&covered), "{covered} at {for_each_doubling}");
        }
    }
}

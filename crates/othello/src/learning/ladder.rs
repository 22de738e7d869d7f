//! How much stronger a run's best net has become.
//!
//! A trial's own margin will not do: of equal nets the luckier is promoted, so those margins would
//! add up for ever. Instead a run saves its best net each time that its games have doubled, and holds
//! a league of those nets and the best one. No result of that league decides anything, not even which
//! of its games are played.
//!
//! The saved nets all meet equally often, as in any league. Games between neighbours would say more, but
//! their leads add up to too much: a weak net upsets a far stronger one more often than Elo's curve has it.
//! The best net changes too often for that, so it is rated against the latest saved one alone, until the
//! run's *closing games* make the league whole.
//!
//! A net is known by the round that promoted it, and the untrained one is 0.

use serde::{Deserialize, Serialize};

use super::Round;
use crate::rating::Ratings;
use crate::{Elo, Score};

/// The most pairs of saved nets that meet in a round. Each plays on its own, and few games make poor batches.
const MOST_PAIRINGS: usize = 8;
/// After the closing games, the league has one game for so many of the run's.
const GAMES_PER_RATED: usize = 5;
/// They give no pair more openings than this.
const MOST_CLOSING_OPENINGS: usize = 200;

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
    /// The run's games so far.
    games: u64,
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
        Self { saved, best, games: rounds.last().map_or(0, |it| it.games), rated }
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

    /// The openings that two nets have played, each with both colours.
    pub fn played(&self, [net, opponent]: [u64; 2]) -> usize {
        self.score(net, opponent).games() as usize / 2
    }

    /// The saved nets before the best one, and then that.
    fn nets(&self) -> Vec<u64> {
        self.saved.iter().copied().filter(|&it| it < self.best).chain([self.best]).collect()
    }

    /// Who plays how many of a round's `openings`, the later net first. The best net has a third, and the rest
    /// go to the saved ones that have met least. A user may have deleted some, so only those that it `has` play.
    pub fn pairings(
        &self,
        openings: usize,
        workers: usize,
        has: impl Fn(&u64) -> bool,
    ) -> Vec<([u64; 2], usize)> {
        let saved: Vec<_> = self.saved.iter().copied().filter(has).collect();
        let Some(&before_best) = saved.iter().rfind(|&&it| it != self.best) else {
            return Vec::new();
        };
        let of_best = [self.best, before_best];
        // Among equals the nearest come first, as they place a new net soonest.
        let apart = |places| saved.windows(places + 1).map(move |it| [it[places], it[0]]);
        let pairs = (1..saved.len()).flat_map(apart).filter(|&it| it != of_best);
        let mut neediest: Vec<_> = pairs.map(|it| (it, self.played(it), 0)).collect();
        neediest.sort_by_key(|it| it.1);
        // The workers share each pair's openings, and one that gets none would wait.
        neediest.truncate(((openings - openings.div_ceil(3)) / workers).clamp(1, MOST_PAIRINGS));
        let for_best = if neediest.is_empty() { openings } else { openings.div_ceil(3) };
        for _ in for_best..openings {
            let next = neediest.iter_mut().min_by_key(|(_, played, given)| played + given);
            next.expect("there are some").2 += 1;
        }
        let others = neediest.into_iter().map(|(pair, _, given)| (pair, given));
        [(of_best, for_best)].into_iter().chain(others).filter(|it| it.1 > 0).collect()
    }

    /// The openings that each pair lacks in a league where all meet equally often, the best net too.
    pub fn closing_pairings(&self, has: impl Fn(&u64) -> bool) -> Vec<([u64; 2], usize)> {
        let mut nets = self.nets();
        nets.retain(|it| *it == self.best || has(it));
        let with_earlier = |at: usize| nets[..at].iter().map(move |&it| (at, it));
        let pairs: Vec<_> =
            (0..nets.len()).flat_map(with_earlier).map(|(at, it)| [nets[at], it]).collect();
        let openings = self.games as usize / GAMES_PER_RATED / 2;
        let each = (openings / pairs.len().max(1)).min(MOST_CLOSING_OPENINGS);
        let lacking = pairs.into_iter().map(|it| (it, each.saturating_sub(self.played(it))));
        lacking.filter(|it| it.1 > 0).collect()
    }

    /// The closing games that a new best net would call for.
    pub fn closing_games(self, has: impl Fn(&u64) -> bool) -> usize {
        games_of(&Self { best: u64::MAX, ..self }.closing_pairings(has))
    }

    pub fn gain(&self) -> Gain {
        let (nets, since_round) = (self.nets(), self.saved[0]);
        let score =
            |a: u64, b: u64| if a > b { self.score(a, b) } else { self.score(b, a).reversed() };
        let lead_among = |nets: &[u64], of: usize| {
            let table: Vec<_> =
                nets.iter().map(|&a| nets.iter().map(|&b| score(a, b)).collect()).collect();
            Ratings::fit(&table, &vec![0.0; nets.len()]).lead(of, 0)
        };
        let earlier = &nets[..nets.len() - 1];
        let has_met = |net: &u64| self.played([self.best, *net]) > 0;
        let elo = match earlier.iter().rposition(has_met) {
            None => Elo::default(),
            Some(1..) if self.closing_pairings(has_met).is_empty() => {
                lead_among(&nets, earlier.len())
            }
            // With so few games, its starting rating would drag it towards the league's mean.
            Some(latest) => {
                lead_among(earlier, latest).plus(score(self.best, earlier[latest]).elo(0.0))
            }
        };
        Gain { elo, since_round }
    }
}

/// Each opening is played with both colours.
pub(super) fn games_of(pairings: &[([u64; 2], usize)]) -> usize {
    2 * pairings.iter().map(|(_, openings)| openings).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Games between the nets of some rounds, of which one in `upsets` is won by the toss of a coin.
    struct World {
        for_each_doubling: f64,
        upsets: f64,
        /// Whether runs play their closing games.
        is_finished: bool,
        rng: fastrand::Rng,
    }

    impl World {
        fn truth(&self, round: u64) -> f64 {
            self.for_each_doubling * (1.0 + round as f64).log2()
        }

        fn chance(&self, net: u64, opponent: u64) -> f64 {
            let by_elo = 1.0 / (1.0 + 10f64.powf((self.truth(opponent) - self.truth(net)) / 400.0));
            by_elo + (0.5 - by_elo) / self.upsets
        }

        fn play(&mut self, net: u64, opponent: u64, games: u64) -> Score {
            let chance = self.chance(net, opponent);
            let wins = (0..games).filter(|_| self.rng.f64() < chance).count() as u64;
            Score { wins, draws: 0, losses: games - wins }
        }

        fn run(&mut self) -> Ladder {
            let mut rounds = Vec::new();
            for round in 1..=40 {
                let trial = self.play(round, Ladder::after(&rounds).best, 32);
                let (promoted, league) = (trial.wins > trial.losses, Some(Vec::new()));
                rounds.push(Round {
                    round,
                    games: 500 * round,
                    promoted,
                    league,
                    ..Round::default()
                });
                // 20 is a twelfth of the games, as in a real run. Without closing games, that says too little.
                let openings = if self.is_finished { 20 } else { 60 };
                self.rate(Ladder::after(&rounds).pairings(openings, 1, |_| true), &mut rounds);
            }
            if self.is_finished {
                self.rate(Ladder::after(&rounds).closing_pairings(|_| true), &mut rounds);
            }
            Ladder::after(&rounds)
        }

        fn rate(&mut self, pairings: Vec<([u64; 2], usize)>, rounds: &mut [Round]) {
            let league = rounds.last_mut().unwrap().league.as_mut().unwrap();
            for ([net, opponent], openings) in pairings {
                let score = self.play(net, opponent, 2 * openings as u64);
                league.push(Rated { net, opponent, score });
            }
        }

        /// Of 200 runs, those whose interval holds what `expected` gives.
        fn covered(&mut self, expected: impl Fn(&Self, &Ladder) -> f64) -> usize {
            let covers = |_: &u32| {
                let ladder = self.run();
                let Gain { elo, since_round } = ladder.gain();
                assert!(since_round == 0 && elo.elo_high - elo.elo_low < 400.0);
                (elo.elo_low..=elo.elo_high).contains(&expected(self, &ladder))
            };
            (0..200).filter(covers).count()
        }
    }

    #[test]
    fn the_interval_holds_the_true_gain_however_lucky_the_trials() {
        for (for_each_doubling, is_finished) in [(0.0, false), (150.0, false), (150.0, true)] {
            let rng = fastrand::Rng::with_seed(7);
            let covered = World { for_each_doubling, upsets: f64::INFINITY, is_finished, rng }
                .covered(|world, ladder| world.truth(ladder.best));
            assert!((182..=197).contains(&covered), "{covered} at {for_each_doubling}");
        }
    }

    #[test]
    fn the_gain_is_a_whole_leagues_where_upsets_are_common() {
        let in_a_league = |world: &World, ladder: &Ladder| {
            let nets = ladder.nets();
            let score = |a: u64, b: u64| {
                let wins = (1e5 * world.chance(a, b)).round() as u64;
                Score { wins, draws: 0, losses: 100_000 - wins }
            };
            let table: Vec<_> =
                nets.iter().map(|&a| nets.iter().map(|&b| score(a, b)).collect()).collect();
            Ratings::fit(&table, &vec![0.0; nets.len()]).lead(nets.len() - 1, 0).elo
        };
        let rng = fastrand::Rng::with_seed(7);
        let mut world = World { for_each_doubling: 300.0, upsets: 50.0, is_finished: true, rng };
        let covered = world.covered(in_a_league);
        assert!(covered >= 180, "{covered}");
        let error = |_| {
            let ladder = world.run();
            ladder.gain().elo.elo - in_a_league(&world, &ladder)
        };
        let bias = (0..200).map(error).sum::<f64>() / 200.0;
        assert!(bias.abs() < 15.0, "{bias}");

        let rng = fastrand::Rng::with_seed(7);
        let stopped = World { is_finished: false, rng, ..world }.covered(in_a_league);
        assert!(stopped >= 170, "{stopped}");
    }

    #[test]
    fn closing_games_leave_out_deleted_nets_and_are_played_once() {
        let rng = fastrand::Rng::with_seed(7);
        let mut world = World { for_each_doubling: 150.0, upsets: 50.0, is_finished: false, rng };
        let ladder = world.run();
        let (deleted, nets) = (ladder.saved[1], ladder.nets().len());
        let pairings = ladder.closing_pairings(|&it| it != deleted);
        assert!(pairings.iter().all(|(pair, _)| !pair.contains(&deleted)));
        assert!(pairings.iter().filter(|(pair, _)| pair[0] == ladder.best).count() >= nets - 3);
        world.is_finished = true;
        assert_eq!(world.run().closing_pairings(|_| true), []);
    }
}

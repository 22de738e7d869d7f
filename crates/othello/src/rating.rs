//! Elo ratings with confidence intervals, from the results of games.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// Elo points for a unit of log-odds.
const POINTS: f64 = 400.0 / std::f64::consts::LN_10;
/// Standard deviations either side of a 95% interval's middle.
const Z: f64 = 1.959_964;

/// One player's games against another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Score {
    /// Games won.
    pub wins: u64,
    /// Games drawn.
    pub draws: u64,
    /// Games lost.
    pub losses: u64,
}

/// A rating with its 95% confidence interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Elo {
    /// The estimate.
    pub elo: f64,
    /// The interval's lower end.
    pub elo_low: f64,
    /// Its upper end.
    pub elo_high: f64,
}

impl Elo {
    /// With the interval of only the `share` of its games that differ. A repeated game is no news.
    pub(crate) fn of_distinct(self, share: f64) -> Self {
        let widened = |bound: f64| self.elo + (bound - self.elo) / share.sqrt();
        Self { elo_low: widened(self.elo_low), elo_high: widened(self.elo_high), ..self }
    }

    /// The sum with a lead that other games have measured.
    pub(crate) fn plus(self, other: Self) -> Self {
        let elo = self.elo + other.elo;
        let below = (self.elo - self.elo_low).hypot(other.elo - other.elo_low);
        let above = (self.elo_high - self.elo).hypot(other.elo_high - other.elo);
        Self { elo, elo_low: elo - below, elo_high: elo + above }
    }

    pub(crate) fn above(self, base: f64) -> Self {
        Self { elo: base + self.elo, elo_low: base + self.elo_low, elo_high: base + self.elo_high }
    }
}

impl Score {
    /// Counts a game that ended with this player `lead` discs ahead.
    pub(crate) fn add(&mut self, lead: i32) {
        *match lead {
            1.. => &mut self.wins,
            0 => &mut self.draws,
            ..0 => &mut self.losses,
        } += 1;
    }

    /// All games.
    pub fn games(self) -> u64 {
        self.wins + self.draws + self.losses
    }

    /// The part of the points won, where a draw is half a win.
    pub fn share(self) -> f64 {
        self.points() / self.games() as f64
    }

    /// The opponent's.
    pub(crate) fn reversed(self) -> Self {
        Self { wins: self.losses, losses: self.wins, ..self }
    }

    fn points(self) -> f64 {
        self.wins as f64 + self.draws as f64 / 2.0
    }

    /// The points and games with `more` games, which go as the starting ratings, `ahead` apart,
    /// predict. That keeps the rating of a clean sweep finite.
    fn tempered(self, ahead: f64, more: f64) -> (f64, f64) {
        let expected = 1.0 / (1.0 + (-ahead / POINTS).exp());
        (self.points() + more * expected.clamp(0.01, 0.99), self.games() as f64 + more)
    }

    /// The lead over the opponent of one who started `ahead` of it, with Wilson's interval.
    pub(crate) fn elo(self, ahead: f64) -> Elo {
        let (points, games) = self.tempered(ahead, 1.0);
        let reach = Z * (points * (games - points) / games + Z * Z / 4.0).sqrt();
        let bound = |reach: f64| (points + Z * Z / 2.0 + reach) / (games + Z * Z);
        let [elo, elo_low, elo_high] =
            [points / games, bound(-reach), bound(reach)].map(|it| POINTS * (it / (1.0 - it)).ln());
        Elo { elo, elo_low, elo_high }
    }
}

impl AddAssign for Score {
    fn add_assign(&mut self, other: Self) {
        self.wins += other.wins;
        self.draws += other.draws;
        self.losses += other.losses;
    }
}

/// The likeliest ratings of a league's players, in log-odds, and their covariance.
pub(crate) struct Ratings {
    ratings: Vec<f64>,
    covariance: Vec<Vec<f64>>,
}

impl Ratings {
    /// `table[a][b]` is the score of `a` against `b`. The mean stays that of the `starting` ratings.
    pub fn fit(table: &[Vec<Score>], starting: &[f64]) -> Self {
        // Each player has one more game in all. One for each pair would pull a wide league together.
        let more = 1.0 / (table.len() - 1) as f64;
        let mut ratings = vec![0.0; table.len()];
        // The points that a player has over those expected, and the variance of the expected ones.
        let against = |player: usize, other: usize, ratings: &[f64]| {
            let (points, games) =
                table[player][other].tempered(starting[player] - starting[other], more);
            let chance = 1.0 / (1.0 + (ratings[other] - ratings[player]).exp());
            (points - games * chance, games * chance * (1.0 - chance))
        };
        let surplus = |player: usize, ratings: &[f64]| {
            let others = (0..table.len()).filter(|&other| other != player);
            let each = others.map(|other| against(player, other, ratings));
            each.fold((0.0, 0.0), |sum, it| (sum.0 + it.0, sum.1 + it.1))
        };
        for _ in 0..10_000 {
            let mut largest = 0.0f64;
            for player in (0..table.len()).filter(|_| table.len() > 1) {
                let (surplus, variance) = surplus(player, &ratings);
                let step = (surplus / variance).clamp(-1.0, 1.0);
                ratings[player] += step;
                largest = largest.max(step.abs());
            }
            if largest < 1e-9 {
                break;
            }
        }
        let mean = (ratings.iter().sum::<f64>() - starting.iter().sum::<f64>() / POINTS)
            / ratings.len() as f64;
        // The covariance is the pseudo-inverse of the Fisher information. Games say nothing of the mean,
        // so a constant makes that invertible, and is taken off again.
        let (players, constant) = (0..table.len(), 1.0 / table.len() as f64);
        let information = |a: usize, b: usize| {
            constant + if a == b { surplus(a, &ratings).1 } else { -against(a, b, &ratings).1 }
        };
        let row = |a| players.clone().map(|b| information(a, b)).collect();
        let mut covariance = inverse(players.clone().map(row).collect());
        covariance.iter_mut().flatten().for_each(|it| *it -= constant);
        Self { ratings: ratings.iter().map(|it| it - mean).collect(), covariance }
    }

    pub fn of(&self, player: usize) -> Elo {
        Self::elo(self.ratings[player], self.covariance[player][player])
    }

    /// How far `player` is ahead of `other`.
    pub fn lead(&self, player: usize, other: usize) -> Elo {
        let Self { ratings, covariance: of } = self;
        let variance = of[player][player] + of[other][other] - 2.0 * of[player][other];
        Self::elo(ratings[player] - ratings[other], variance)
    }

    fn elo(odds: f64, variance: f64) -> Elo {
        let (elo, reach) = (POINTS * odds, POINTS * Z * variance.sqrt());
        Elo { elo, elo_low: elo - reach, elo_high: elo + reach }
    }
}

/// Gauss-Jordan elimination in place. A positive definite matrix needs no pivoting.
fn inverse(mut matrix: Vec<Vec<f64>>) -> Vec<Vec<f64>> {
    for at in 0..matrix.len() {
        let mut pivot_row = std::mem::take(&mut matrix[at]);
        let pivot = std::mem::replace(&mut pivot_row[at], 1.0);
        pivot_row.iter_mut().for_each(|it| *it /= pivot);
        for row in matrix.iter_mut().filter(|row| !row.is_empty()) {
            let factor = std::mem::take(&mut row[at]);
            row.iter_mut().zip(&pivot_row).for_each(|(it, above)| *it -= factor * above);
        }
        matrix[at] = pivot_row;
    }
    matrix
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(wins: u64, draws: u64, losses: u64) -> Score {
        Score { wins, draws, losses }
    }

    #[test]
    fn three_points_in_four_are_191_elo_and_a_sweep_is_finite() {
        assert!((score(7000, 1000, 2000).elo(0.0).elo - 190.85).abs() < 0.1);
        assert_eq!(score(0, 10, 0).elo(0.0).elo, 0.0);
        let (sweep, swept) = (score(10, 0, 0).elo(0.0), score(0, 0, 10).elo(0.0));
        assert!(0.0 < sweep.elo_low && sweep.elo_low < sweep.elo && sweep.elo_high.is_finite());
        assert!((sweep.elo_low + swept.elo_high).abs() < 1e-6);
    }

    #[test]
    fn the_interval_holds_the_truth_in_about_19_matches_of_20() {
        let (mut rng, truth) = (fastrand::Rng::with_seed(4), 147.19);
        let covers = |_: &u32| {
            let wins = (0..100).filter(|_| rng.f64() < 0.7).count() as u64;
            let found = score(wins, 0, 100 - wins).elo(0.0);
            (found.elo_low..found.elo_high).contains(&truth)
        };
        let covered = (0..2000).filter(covers).count();
        assert!((1850..1950).contains(&covered), "{covered}");
    }

    /// Two weak and two strong players: each pair's own games say nothing of the gap between them.
    #[test]
    fn a_leagues_intervals_hold_the_truth_in_about_19_of_20() {
        let (mut rng, truth) = (fastrand::Rng::with_seed(5), [-300.0, -280.0, 280.0, 300.0]);
        let covers = |_: &u32| {
            let mut table = vec![vec![Score::default(); 4]; 4];
            for (a, b) in [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)] {
                let chance = 1.0 / (1.0 + 10f64.powf((truth[b] - truth[a]) / 400.0));
                let wins = (0..400).filter(|_| rng.f64() < chance).count() as u64;
                (table[a][b], table[b][a]) =
                    (score(wins, 0, 400 - wins), score(400 - wins, 0, wins));
            }
            let found = Ratings::fit(&table, &[0.0; 4]).of(3);
            (found.elo_low..found.elo_high).contains(&truth[3])
        };
        let covered = (0..1000).filter(covers).count();
        assert!((920..975).contains(&covered), "{covered}");
    }

    #[test]
    fn a_league_recovers_the_ratings_that_made_its_scores() {
        let truth = [-300.0, -50.0, 100.0, 250.0];
        let against = |a: f64, b: f64| {
            let wins = (1e5 / (1.0 + 10f64.powf((b - a) / 400.0))).round() as u64;
            score(wins, 0, 100_000 - wins)
        };
        let table: Vec<_> = truth.iter().map(|&a| truth.map(|b| against(a, b)).to_vec()).collect();
        let ratings = Ratings::fit(&table, &[1500.0; 4]);
        for (found, truth) in (0..4).map(|it| ratings.of(it)).zip(truth) {
            assert!(
                (found.elo - 1500.0 - truth).abs() < 0.1 && found.elo_high - found.elo_low < 10.0
            );
        }
    }
}

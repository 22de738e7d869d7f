//! The results of a match or a league.

use serde::Serialize;

use crate::rating::{Elo, Ratings, Score};

/// The games that have ended.
#[derive(Clone, Debug)]
pub struct Standings {
    pub(super) names: Vec<String>,
    pub(super) starting: Vec<f64>,
    /// The score of each player against each.
    pub(super) table: Vec<Vec<Score>>,
    /// The games that repeat no other between the same players with the same colours.
    pub distinct_games: usize,
    /// Why the contest ended early, if it did.
    pub fault: Option<String>,
}

/// A player's result.
#[derive(Clone, Debug, Serialize)]
pub struct Rating {
    /// Its name.
    pub player: String,
    /// Its games.
    #[serde(flatten)]
    pub score: Score,
    /// Its rating.
    #[serde(flatten)]
    pub elo: Elo,
}

/// The first player's result against the second, whose rating stays its starting one.
#[derive(Clone, Debug, Serialize)]
pub struct MatchResult {
    /// The first player's.
    #[serde(flatten)]
    pub rating: Rating,
    /// The second player's name.
    pub opponent: String,
    /// The games that differ.
    pub distinct_games: usize,
}

/// Everyone's result. The mean rating stays that of the starting ones.
#[derive(Clone, Debug, Serialize)]
pub struct LeagueResult {
    /// From the best.
    pub ratings: Vec<Rating>,
    /// The games that differ.
    pub distinct_games: usize,
}

impl Standings {
    /// How many have ended.
    pub fn games(&self) -> usize {
        self.table.iter().flatten().map(|it| it.games() as usize).sum::<usize>() / 2
    }

    fn distinct_share(&self) -> f64 {
        self.distinct_games.max(1) as f64 / self.games().max(1) as f64
    }

    /// As a match.
    pub fn of_match(&self) -> MatchResult {
        let (score, [first, second]) = (self.table[0][1], [self.starting[0], self.starting[1]]);
        let rating = Rating {
            player: self.names[0].clone(),
            score,
            elo: score.elo(first - second).above(second).of_distinct(self.distinct_share()),
        };
        MatchResult { rating, opponent: self.names[1].clone(), distinct_games: self.distinct_games }
    }

    /// As a league.
    pub fn of_league(&self) -> LeagueResult {
        let fitted = Ratings::fit(&self.table, &self.starting);
        let rating = |index: usize| {
            let mut score = Score::default();
            self.table[index].iter().for_each(|&it| score += it);
            let elo = fitted.of(index).of_distinct(self.distinct_share());
            Rating { player: self.names[index].clone(), score, elo }
        };
        let mut ratings: Vec<_> = (0..self.names.len()).map(rating).collect();
        ratings.sort_by(|a, b| b.elo.elo.total_cmp(&a.elo.elo));
        LeagueResult { ratings, distinct_games: self.distinct_games }
    }
}

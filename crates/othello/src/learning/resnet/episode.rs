//! One game of self-play, which advances whenever it is given an evaluation.

use super::sample::Sample;
use crate::alpha_beta::{Limits, Searcher};
use crate::learning::Settings;
use crate::learning::selfplay::{Fixture, Purpose};
use crate::mcts::{Conclusion, Gumbel, softmax};
use crate::model::utility;
use crate::resnet::{Cache, Evaluation};
use crate::rules::{Board, Colour, Move, Position, Square, squares};

/// How much of a value's target comes from later in the game, and not from its own search. The
/// result alone is noisy, as every move explores.
const LATER_SHARE: f32 = 0.9;
/// The logits of a solved move's utility and of each disc. A win comes first, and then its size.
const SOLVED_SCALES: (f32, f32) = (20.0, 0.25);

pub struct Episode {
    /// The first net's colour.
    first: Colour,
    purpose: Purpose,
    now: Position,
    search: Option<Gumbel>,
    taught: Vec<(Colour, Sample)>,
}

impl Episode {
    pub fn new(Fixture { start, first }: Fixture, purpose: Purpose) -> Self {
        Self { first, purpose, now: start, search: None, taught: Vec::new() }
    }

    /// Which of the two nets is to move. It is 0 throughout where a net plays itself.
    pub fn net_index(&self) -> usize {
        usize::from(self.now.turn != self.first && self.purpose != Purpose::Practice)
    }

    /// Plays on until the net that is to move must be run on a board that is not in that net's one of
    /// `caches`, or else to the end.
    pub fn question(
        &mut self,
        settings: &Settings,
        caches: &[Cache; 2],
        solver: &mut Searcher,
        rng: &mut fastrand::Rng,
    ) -> Option<Board> {
        loop {
            let board = self.now.board;
            let conclusion = if board.moves() == 0 {
                self.now = self.now.after(Move::Pass).ok()?;
                continue;
            } else if self.purpose == Purpose::Playoff {
                return Some(board);
            } else if board.empties() <= settings.exact {
                solved(board, solver, rng)
            } else {
                let cache = &caches[self.net_index()];
                let search = self.search.get_or_insert_with(|| {
                    Gumbel::new(board, settings.simulations, settings.exact)
                });
                while let Some(leaf) = search.question(solver, rng) {
                    match cache.recall(leaf) {
                        Some(evaluation) => search.answer(&evaluation),
                        None => return Some(leaf),
                    }
                }
                search.conclusion()
            };
            self.taught.push((self.now.turn, Sample::new(board, &conclusion)));
            self.now =
                self.now.after(Move::Place(conclusion.square)).expect("a search plays legally");
            self.search = None;
        }
    }

    pub fn answer(&mut self, evaluation: &Evaluation) {
        if let Some(search) = &mut self.search {
            return search.answer(evaluation);
        }
        let logit = |square: &Square| evaluation.logits[square.index()];
        let choice = squares(self.now.board.moves()).max_by(|a, b| logit(a).total_cmp(&logit(b)));
        self.now = self.now.after(choice.map_or(Move::Pass, Move::Place)).expect("it is legal");
    }

    /// A finished game's samples, and the first net's lead.
    pub fn finish(&self, settings: &Settings) -> (Vec<Sample>, i32) {
        let mut samples = Vec::new();
        let lead = self.now.board.score() * self.now.turn.sign();
        // Both are Black's, so that a pass needs no thought.
        let (mut value, mut margin) = (utility(lead as f32, 0.0, settings.size), lead as f32);
        for &(colour, sample) in self.taught.iter().rev() {
            let sign = colour.sign() as f32;
            let is_exact = sample.board(settings.size).empties() <= settings.exact;
            let later = if is_exact { 0.0 } else { LATER_SHARE };
            value = later * value + (1.0 - later) * sign * sample.value;
            margin = later * margin + (1.0 - later) * sign * sample.margin;
            let final_discs = [colour, colour.opponent()].map(|it| self.now.discs(it));
            samples.push(Sample {
                value: sign * value,
                margin: sign * margin,
                final_discs,
                ..sample
            });
        }
        (samples, lead * self.first.sign())
    }
}

fn solved(board: Board, solver: &mut Searcher, rng: &mut fastrand::Rng) -> Conclusion {
    let mut moves = solver.search(board, usize::MAX, Limits::none()).moves;
    moves.sort_by_key(|it| it.square.index());
    let logit =
        |lead: f32| SOLVED_SCALES.0 * utility(lead, 0.0, board.size) + SOLVED_SCALES.1 * lead;
    let policy = softmax(moves.iter().map(|it| logit(it.discs()))).collect();
    rng.shuffle(&mut moves);
    let best = moves.into_iter().max_by_key(|it| it.score).expect("it has a move");
    let (square, margin) = (best.square, best.discs());
    Conclusion { square, policy, value: utility(margin, 0.0, board.size), margin }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{Game, Size};
    use crate::{Architecture, Shape};

    #[test]
    fn targets_and_the_winner_are_right_for_both_colours_through_passes_and_draws() {
        let size = Size::try_from(4).unwrap();
        let settings =
            Settings { size, exact: 12, ..Settings::new(Architecture::Resnet(Shape::USUAL)) };
        let (mut rng, mut solver) = (fastrand::Rng::with_seed(10), Searcher::solver());
        let (mut draws, mut passes, caches) = (0, 0, [2, 2].map(Cache::new));
        for first in [Colour::Black, Colour::White].repeat(300) {
            let start = Game::random(size, rng.usize(2..11), &mut rng).now();
            let mut episode = Episode::new(Fixture { start, first }, Purpose::Trial);
            assert_eq!(episode.question(&settings, &caches, &mut solver, &mut rng), None);
            let (samples, lead) = episode.finish(&settings);

            let truth = solver.solve(start.board).0;
            assert_eq!(lead, if start.turn == first { truth } else { -truth });
            for sample in samples {
                let score = solver.solve(sample.board(size)).0;
                let [own, other] = sample.final_discs;
                assert_eq!(
                    (sample.margin, Board { own, other, size }.score()),
                    (score as f32, score)
                );
                assert_eq!(sample.value.partial_cmp(&0.0), Some(score.cmp(&0)));
            }
            draws += u32::from(lead == 0);
            passes += episode.taught.windows(2).filter(|it| it[0].0 == it[1].0).count();
        }
        assert!(draws > 0 && passes > 0);
    }
}

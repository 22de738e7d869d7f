//! An NNUE's games of self-play, and what their positions teach.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytemuck::{Pod, Zeroable};

use super::recipe::Recipe;
use super::selfplay::{Fixture, Harvest, Purpose, SelfPlay};
use crate::alpha_beta::{Depth, Limits, Searcher};
use crate::clock::Stop;
use crate::mcts::gumbel_noise;
use crate::nnue::{Batch, DISC, Nnue};
use crate::rules::{Board, Colour, Move, Size, Square, Symmetry};
use crate::thinker::Strength;

pub const RECIPE: Recipe = Recipe {
    sample_bytes: size_of::<Sample>(),
    batch: 4096,
    least_share: 2048,
    reuse: 5,
    peak_rate: 4e-3,
    rate_steps: 4000.0,
    weight_decay: 0.2,
    // Its tables have three million weights, and learn a small buffer by heart.
    window: |seen| (0.6 * seen).clamp(20_000.0, 32_000_000.0),
    longest_opening: 10,
    games_per_thread: 4096,
};

/// How much of a target comes from the game's later positions, and not from its own search. They
/// have seen further, and in the end exactly, but each mistake on the way adds noise.
const LATER_SHARE: f32 = 0.8;
/// How often a move of practice is drawn by chance. A search must judge the boards after worse moves too.
const EXPLORATION: f32 = 0.1;
/// A move that looks this many discs worse is drawn e times less often.
const TEMPERATURE: f32 = 4.0;

/// A board and its final lead, both as the side to move sees them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Sample {
    pub discs: [u64; 2],
    /// In 128ths of a disc.
    pub score: i16,
}

pub fn push(batch: &mut Batch, sample: &[u8], size: Size, symmetry: Symmetry) {
    let Sample { discs: [own, other], score } = bytemuck::pod_read_unaligned(sample);
    batch.push(symmetry.board(Board { own, other, size }), f32::from(score) / DISC as f32);
}

/// A position of a game, with its search's score.
struct Step {
    board: Board,
    turn: Colour,
    score: f32,
    /// Whether the game's later positions can improve on that score. They cannot if it is exact, or
    /// if the move was not the search's.
    learns_from_later: bool,
}

pub fn play(
    play: &SelfPlay<'_>,
    nets: [&Arc<Nnue>; 2],
    fixtures: &[Fixture],
    stop: &AtomicBool,
    mut rng: fastrand::Rng,
) -> Harvest {
    let strength = match play.purpose {
        Purpose::Playoff => Strength::new(0, 0),
        _ => Strength::new(play.settings.simulations as u32, play.settings.exact),
    };
    let limits = Limits { stop: Stop { flag: Some(stop), deadline: None }, ..strength.limits() };
    let is_practice = play.purpose == Purpose::Practice;
    let (mut searchers, mut harvest) =
        (nets.map(|it| Searcher::new(it.clone())), Harvest::default());
    for &Fixture { start: mut now, first } in fixtures.iter().take_while(|_| !limits.stop.is_due())
    {
        let mut steps = Vec::new();
        while !now.board.is_over() {
            let (board, turn, mut played) = (now.board, now.turn, Move::Pass);
            if board.moves() != 0 {
                let searcher = &mut searchers[usize::from(turn != first && !is_practice)];
                let found = searcher.search(board, 1, limits);
                let (best, mut square) = (found.moves[0], found.moves[0].square);
                if is_practice && rng.f32() < EXPLORATION {
                    square = plausible_move(searcher, board, &mut rng);
                }
                let learns_from_later = square == best.square && found.depth != Depth::EXACT;
                steps.push(Step { board, turn, score: best.score as f32, learns_from_later });
                played = Move::Place(square);
            }
            now = now.after(played).expect("a search plays legally");
        }
        let lead = now.board.score() * now.turn.sign();
        harvest.score.add(lead * first.sign());
        harvest.samples.extend(bytemuck::cast_slice(&samples(&steps, lead)));
    }
    harvest.evaluations = searchers.iter().map(|it| it.evaluations).sum();
    harvest
}

/// Any move, with chances that are a softmax of the net's first impressions.
fn plausible_move(searcher: &mut Searcher, board: Board, rng: &mut fastrand::Rng) -> Square {
    let moves = searcher.search(board, usize::MAX, Strength::new(0, 0).limits()).moves;
    let drawn = moves.iter().map(|it| (it.discs() / TEMPERATURE + gumbel_noise(rng), it.square));
    drawn.max_by(|a, b| a.0.total_cmp(&b.0)).expect("it has a move").1
}

/// The targets of TD(λ), for a game that Black has ended `lead` discs ahead.
fn samples(steps: &[Step], lead: i32) -> Vec<Sample> {
    // It is Black's, so that a pass needs no thought.
    let mut target = (lead * DISC) as f32;
    let sample = |step: &Step| {
        let sign = step.turn.sign() as f32;
        let later = if step.learns_from_later { LATER_SHARE } else { 0.0 };
        target = later * target + (1.0 - later) * sign * step.score;
        Sample { discs: [step.board.own, step.board.other], score: (sign * target).round() as i16 }
    };
    steps.iter().rev().map(sample).collect()
}

//! The NNUE in integers, as it plays. Every instruction set gives the same numbers.

use std::array::from_fn;
use std::hint::black_box;

use bytemuck::{Zeroable, cast, cast_slice};
use memmap2::MmapMut;

use super::patterns::{FIRST_ROWS, INDEXER, Indexer, PATTERNS, VIEWS};
use super::{HIDDEN, MOST_MOVES, OUTPUT_UNIT, STAGES, WIDTH};
use crate::pages;
use crate::rules::{Board, bitboards};
use crate::simd::{LANES, Simd};

/// A disc, in the units of an [`Estimate`].
pub const DISC: i32 = 128;

// What stands for 1 at each point.
pub(super) const ROW_ONE: i16 = 128;
const ACTIVATION_ONE: i32 = 4096;
const WEIGHT_ONE: i32 = 1024;
const HIDDEN_ONE: i32 = ACTIVATION_ONE * WEIGHT_ONE;

const HIDDEN_VECTORS: usize = 2 * HIDDEN / LANES;

/// What the net makes of a board, for the side to move.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// The final lead.
    pub score: i32,
    /// How far off that is on average, in positions like this one.
    pub spread: i32,
    /// The legal moves, which it had to find anyway.
    pub moves: u64,
}

#[repr(C, align(64))]
struct Stage {
    bias: [i16; WIDTH],
    hidden: [i32; HIDDEN],
    output: [[i32; HIDDEN]; 2],
}

#[repr(C, align(64))]
struct Dense {
    stages: [Stage; STAGES],
    /// For each pair of inputs, their two weights for each unit.
    hidden: [[[i16; 2]; HIDDEN]; WIDTH / 2],
    /// For the side to move, and for the other.
    moves: [[[i32; HIDDEN]; MOST_MOVES + 1]; 2],
}

pub struct Integers {
    /// The patterns' tables, one after the other.
    pub(super) tables: MmapMut,
    dense: Box<Dense>,
    indexer: &'static Indexer,
}

impl Integers {
    /// `tensor` gives each parameter of [`forward`](super::forward) but the patterns' tables.
    pub(super) fn new<'a>(bytes: &[u8], tensor: impl Fn(&str) -> &'a [f32]) -> Self {
        fn scaled<const N: usize>(tensor: &[f32], row: usize, one: i32) -> [i32; N] {
            from_fn(|at| (tensor[row * N + at] * one as f32).round() as i32)
        }
        let narrow = |wide: i32| wide.clamp(i16::MIN.into(), i16::MAX.into()) as i16;
        let stage = |stage: usize| Stage {
            bias: scaled(tensor("stage.bias"), stage, ROW_ONE.into()).map(narrow),
            hidden: scaled(tensor("stage.hidden"), stage, HIDDEN_ONE),
            output: from_fn(|head| {
                let own: [_; HIDDEN] = scaled(tensor("stage.output"), 2 * stage + head, WEIGHT_ONE);
                let shared: [_; HIDDEN] = scaled(tensor("output.weight"), head, WEIGHT_ONE);
                from_fn(|unit| own[unit].saturating_add(shared[unit]))
            }),
        };
        let pair = |pair: usize| {
            let of_input =
                |at| scaled::<HIDDEN>(tensor("hidden.weight"), 2 * pair + at, WEIGHT_ONE);
            let [first, second] = [0, 1].map(of_input);
            from_fn(|unit| [first[unit], second[unit]].map(narrow))
        };
        let moves = ["moves", "replies"].map(|it| from_fn(|at| scaled(tensor(it), at, HIDDEN_ONE)));
        let length = FIRST_ROWS[PATTERNS.len()] * WIDTH;
        let mut tables = pages::zeroed(length).expect("out of memory");
        tables[..length].copy_from_slice(bytes);
        Self {
            tables,
            dense: Box::new(Dense { stages: from_fn(stage), hidden: from_fn(pair), moves }),
            indexer: &INDEXER,
        }
    }

    /// Exact where the game is over.
    #[inline(always)]
    pub fn estimate<S: Simd>(&self, s: S, board: Board) -> Estimate {
        let Board { own, other, .. } = board;
        let moves = bitboards::moves(s, own, other, board.empty());
        let replies = bitboards::moves(s, other, own, board.empty());
        if moves | replies == 0 {
            return Estimate { score: board.score() * DISC, spread: 0, moves };
        }
        // The net knows only boards with a move.
        let (board, mobility, sign) = match moves {
            0 => (board.passed(), [replies, moves], -1),
            _ => (board, [moves, replies], 1),
        };
        let [lead, spread] = self.outputs(s, board, mobility);
        let area = board.size.area() as i32;
        let unit = (WEIGHT_ONE * WEIGHT_ONE) as f32 / (OUTPUT_UNIT * DISC as f32);
        let in_discs = |output: i32| (i64::from(output) * i64::from(area) / unit as i64) as i32;
        // Only the end of a game is worth every disc.
        let most = area * DISC - 1;
        let (score, spread) = (in_discs(lead).max(-most).min(most), in_discs(spread));
        Estimate { score: sign * score, spread: spread.clamp(DISC / 2, 64 * DISC), moves }
    }

    #[inline(always)]
    fn outputs<S: Simd>(&self, s: S, board: Board, mobility: [u64; 2]) -> [i32; 2] {
        // From memory a number is read or broadcast for free, but from a vector it takes a shuffle.
        let indices = self.indexer.indices(s, board);
        let indices = &black_box(&indices).0;
        let rows: &[[i8; WIDTH]] = cast_slice::<u8, i8>(&self.tables).as_chunks().0;
        let stage = &self.dense.stages[(board.empties() as usize).min(STAGES - 1)];

        let mut pooled = S::Vector::zeroed();
        for view in 0..VIEWS {
            let mut sum = cast(stage.bias);
            for pattern in 0..PATTERNS.len() {
                let at = FIRST_ROWS[pattern] + usize::from(indices[pattern * VIEWS + view]);
                // SAFETY: an index has a digit below 3 for each square of its pattern, and the
                // pattern's table has a row for every such number.
                sum = s.add(sum, s.widen(unsafe { rows.get_unchecked(at) }));
            }
            // 128 · 64 times 128 · 128, over 2¹⁵, is the activation's 4,096.
            let mut active = s.clamp(sum, 0, ROW_ONE);
            for _ in 0..6 {
                active = s.add(active, active);
            }
            pooled = s.add(pooled, s.multiply_high(active, s.add(active, active)));
        }

        let bias = |side: usize| {
            &self.dense.moves[side][(mobility[side].count_ones() as usize).min(MOST_MOVES)]
        };
        let (moves, replies, mut biases) = (bias(0), bias(1), stage.hidden);
        for unit in 0..HIDDEN {
            biases[unit] = biases[unit].wrapping_add(moves[unit]).wrapping_add(replies[unit]);
        }
        let mut sums: [S::Vector; HIDDEN_VECTORS] = cast(biases);
        let pairs: &[i32; WIDTH / 2] = &cast(pooled);
        for (&pair, weights) in black_box(pairs).iter().zip(&self.dense.hidden) {
            let weights: [S::Vector; HIDDEN_VECTORS] = cast(*weights);
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum = s.add_pair_products(*sum, cast([pair; LANES / 2]), weights);
            }
        }

        let (hidden, mut outputs): ([i32; HIDDEN], [i32; 2]) = (cast(sums), [0; 2]);
        for (output, weights) in outputs.iter_mut().zip(&stage.output) {
            for (unit, weight) in hidden.iter().zip(weights) {
                let active = (*unit).max(0) / ACTIVATION_ONE;
                *output = output.wrapping_add(active.wrapping_mul(*weight));
            }
        }
        outputs
    }
}

//! The speed of a micro-kernel alone, with its operands in the nearest cache.

use std::hint::black_box;
use std::time::{Duration, Instant};

use super::Multiplier;
use super::amx::{self, Operand, Product};
use super::tile::{Ahead, Tile};
use crate::epilogue::TILE_ROWS;
use crate::simd::{MAX_LANES, MatrixUnit, SIDE, Simd};
use crate::threads::Pool;

const DEPTH: usize = 64;
const WIDTH: usize = 4 * MAX_LANES;
const RUNS_PER_TASK: usize = 250;

/// A and B are the first `DEPTH` rows, and C is the rest.
#[derive(Clone)]
#[repr(align(64))]
struct Operands([f32; (DEPTH + amx::WIDTH) * WIDTH]);

/// The best speed over a tenth of a second.
pub(crate) fn measure_peak_gflops<S: Simd>(s: S, multiplier: Multiplier, pool: &mut Pool) -> f64 {
    let (pairs, tasks) = (multiplier.takes_pairs(), 16 * pool.threads());
    let products = match multiplier {
        Multiplier::Matrices(_) => amx::WIDTH * amx::WIDTH * SIDE * DEPTH,
        _ => TILE_ROWS * S::TILE_VECTORS * S::LANES * DEPTH,
    };
    // Values with many bits set, since zeros draw less power and so run at a faster clock.
    let operands = Operands(std::array::from_fn(|i| (i % 97) as f32 / 97.0 - 0.4975));
    let (began, mut best) = (Instant::now(), f64::INFINITY);
    while began.elapsed() < Duration::from_millis(100) {
        let start = pool.now();
        pool.run(tasks, &|_, _| {
            let mut operands = operands.clone();
            match multiplier {
                Multiplier::Matrices(unit) => run_products(unit, &mut operands),
                _ => run_tiles(s, pairs, &mut operands),
            }
        });
        best = best.min((pool.now() - start).as_secs_f64());
    }
    (tasks * RUNS_PER_TASK * 2 * products * (1 + usize::from(pairs))) as f64 / best / 1e9
}

fn run_tiles<S: Simd>(s: S, pairs: bool, operands: &mut Operands) {
    let b = operands.0.as_mut_ptr();
    let tile = Tile {
        a: std::array::from_fn(|r| b.wrapping_add(r * WIDTH).cast_const()),
        // Long enough for the tile's start and end to count for nothing.
        runs: &[0; RUNS_PER_TASK],
        run_length: DEPTH,
        a_step: 1,
        b,
        b_pitch: 0,
        c: b.wrapping_add(DEPTH * WIDTH),
        c_pitch: WIDTH,
        accumulate: false,
        rows: TILE_ROWS,
        vectors: S::TILE_VECTORS,
        pairs,
    };
    // SAFETY: A and B are in the first `DEPTH` rows of `operands`, and C in the rows behind them.
    unsafe { black_box(&tile).run(s, Ahead::Nothing) };
}

fn run_products(unit: MatrixUnit, operands: &mut Operands) {
    let first = operands.0.as_mut_ptr();
    let (a, c) =
        (Operand::new(first, [0, SIDE * SIDE], true, SIDE), first.wrapping_add(DEPTH * WIDTH));
    let steps = &[[0; 2]; DEPTH];
    let product = Product { a, b: a, steps, keeps_a: true, c, c_pitch: WIDTH, accumulate: true };
    // SAFETY: A and B are in the first `DEPTH` rows of `operands`, and C in the rows behind them.
    // No kernel is running on this thread, so it holds no other `Shaped`.
    unsafe {
        let unit = unit.shape(SIDE);
        (0..RUNS_PER_TASK).for_each(|_| product.run(&unit, || {}));
    }
}

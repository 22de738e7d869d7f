use std::time::{Duration, Instant};

use shardwise_graph::Precision;

use super::tile::{Ahead, Tile};
use crate::epilogue::TILE_ROWS;
use crate::simd::{MAX_LANES, Simd};
use crate::threads::Pool;

const DEPTH: usize = 64;
const WIDTH: usize = 4 * MAX_LANES;
const TILES_PER_TASK: usize = 250;

#[repr(align(64))]
struct Operands([f32; (DEPTH + TILE_ROWS) * WIDTH]);

/// The best speed of the widest tile over a tenth of a second.
pub(crate) fn measure_peak_gflops<S: Simd>(s: S, precision: Precision, pool: &mut Pool) -> f64 {
    let (pairs, tasks) = (super::uses_pairs::<S>(precision), 16 * pool.threads());
    let flops = 2 * TILE_ROWS * S::TILE_VECTORS * S::LANES * DEPTH * (1 + usize::from(pairs));
    let (began, mut best) = (Instant::now(), f64::INFINITY);
    while began.elapsed() < Duration::from_millis(100) {
        let start = Instant::now();
        pool.run(tasks, &|_, _| {
            // Values with many bits set, since zeros draw less power and so run at a faster clock.
            let mut operands = Operands(std::array::from_fn(|i| (i % 97) as f32 / 97.0 - 0.4975));
            let b = operands.0.as_mut_ptr();
            let tile = Tile {
                a: std::array::from_fn(|r| b.wrapping_add(r * WIDTH).cast_const()),
                runs: &[0],
                run_length: DEPTH,
                a_step: 1,
                b,
                b_pitch: WIDTH,
                c: b.wrapping_add(DEPTH * WIDTH),
                c_pitch: WIDTH,
                accumulate: true,
                rows: TILE_ROWS,
                vectors: S::TILE_VECTORS,
                pairs,
            };
            // SAFETY: A and B are the first rows of `operands`, and C is the rest.
            (0..TILES_PER_TASK)
                .for_each(|_| unsafe { std::hint::black_box(&tile).run(s, Ahead::Nothing) });
        });
        best = best.min(start.elapsed().as_secs_f64());
    }
    (tasks * TILES_PER_TASK * flops) as f64 / best / 1e9
}

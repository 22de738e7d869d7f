//! The register tile: one vector of channels, for eight outputs of a line and one row of the kernel.
//!
//! Each pixel under them is loaded once, and used by every pair of an output and a tap that meets on it.
//! Eight outputs, seven taps and the pixel are the 16 registers of AVX2.

use std::ops::Range;

use super::geometry::{Geometry, Run};
use crate::contract::lookahead::Requests;
use crate::simd::Simd;
use crate::work::chunks;

/// The outputs of a tile. So many sums keep two multipliers busy through a latency of four cycles.
pub(super) const WIDTH: usize = 8;

/// A row of the kernel, with the row of the input that it lies on.
#[derive(Clone, Copy)]
pub(super) struct KernelRow {
    pub pixels: *const f32,
    pub first_tap: usize,
}

/// What the tiles of one line have in common.
pub(super) struct Tile<'a> {
    pub geometry: &'a Geometry,
    pub rows: &'a [KernelRow],
    /// Words from one pixel of the input to the next.
    pub pitch: usize,
    /// The weights or their gradient, as `[vector][tap][lane]`.
    pub weights: *mut f32,
    pub vectors: usize,
}

impl Tile<'_> {
    /// Writes the outputs of `rounds`, which lie `pitch` apart from `outputs` on. For the weight's
    /// `GRADIENT` it reads them, and adds to the weights. The `requests` are made along the way.
    ///
    /// # Safety
    /// The rows have the [`sources`](Geometry::sources) of `rounds`. They, the outputs and the weights all
    /// have `vectors` whole vectors of channels.
    pub unsafe fn run<S: Simd, const GRADIENT: bool>(
        &self,
        s: S,
        rounds: Range<usize>,
        outputs: *mut f32,
        pitch: usize,
        requests: &mut Requests,
    ) {
        let Geometry { runs, period, .. } = self.geometry;
        requests.spread(runs.len() * rounds.len().div_ceil(WIDTH) * self.vectors);
        for run in runs {
            let rounds = rounds.start..rounds.end.min(run.rounds);
            let (outputs, pitch) = (outputs.wrapping_add(run.place * pitch), period * pitch);
            macro_rules! choose {
                ($(($taps:literal, $stride:literal)),*) => {
                    match (run.taps.len().max(1), run.stride) {
                        // SAFETY: the run's outputs are among those of `rounds`.
                        $(($taps, $stride) => s.enable(#[inline(always)] || unsafe {
                            self.slide::<S, $taps, $stride, GRADIENT>(s, run, rounds, outputs, pitch, requests)
                        }),)*
                        _ => unreachable!("the geometry makes no other runs"),
                    }
                };
            }
            choose!((1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (6, 1), (7, 1), (3, 2), (5, 2), (7, 2));
        }
        requests.finish();
    }

    #[inline(always)]
    unsafe fn slide<S: Simd, const TAPS: usize, const STRIDE: usize, const GRADIENT: bool>(
        &self,
        s: S,
        run: &Run,
        rounds: Range<usize>,
        outputs: *mut f32,
        output_pitch: usize,
        requests: &mut Requests,
    ) {
        // The outputs of a run without taps are zero.
        let rows = if run.taps.is_empty() { &[] } else { self.rows };
        let (step, taps) = (run.step * self.pitch, self.geometry.taps());
        let loads_outputs = GRADIENT || run.continues;
        for some in chunks(rounds.clone(), WIDTH) {
            let (count, first_column) = (some.len(), some.start * STRIDE);
            // A bit for each of the tile's columns that is in the image and under one of its outputs.
            let below = |column: usize| {
                (1u32 << column.saturating_sub(first_column).min((count - 1) * STRIDE + TAPS)) - 1
            };
            let inside = below(run.inside.end) & !below(run.inside.start);
            let start = (run.origin + (first_column * run.step) as isize) * self.pitch as isize;
            let outputs = outputs.wrapping_add((some.start - rounds.start) * output_pitch);
            for vector in 0..self.vectors {
                requests.ask();
                let outputs = outputs.wrapping_add(vector * S::LANES);
                let weights =
                    self.weights.wrapping_add((vector * taps + run.taps.start) * S::LANES);
                let mut y = [s.zero(); WIDTH];
                // SAFETY: only the first `count` outputs are touched, and only the columns `inside`.
                unsafe {
                    if loads_outputs {
                        unroll!(wide t < WIDTH => if t < count { y[t] = s.load(outputs.add(t * output_pitch), S::LANES) });
                    }
                    for row in rows {
                        let (weights, mut w) =
                            (weights.add(row.first_tap * S::LANES), [s.zero(); TAPS]);
                        unroll!(wide j < TAPS => w[j] = s.load(weights.add(j * S::LANES), S::LANES));
                        let mut pixel =
                            row.pixels.wrapping_offset(start).wrapping_add(vector * S::LANES);
                        unroll!(wide i < WIDTH + (TAPS - 1) / STRIDE => unroll!(phase < STRIDE => {
                            if inside & 1 << (i * STRIDE + phase) != 0 {
                                let x = s.load(pixel, S::LANES);
                                meet::<S, TAPS, STRIDE, GRADIENT>(s, i * STRIDE + phase, x, &mut w, &mut y);
                            }
                            pixel = pixel.wrapping_add(step);
                        }));
                        let _ = pixel;
                        if GRADIENT {
                            unroll!(wide j < TAPS => s.store(weights.add(j * S::LANES), w[j], S::LANES));
                        }
                    }
                    if !GRADIENT {
                        unroll!(wide t < WIDTH => if t < count { s.store(outputs.add(t * output_pitch), y[t], S::LANES) });
                    }
                }
            }
        }
    }
}

/// Every product of the pixel `x` in `column` of a tile. That is a constant, so no test here is left.
#[inline(always)]
fn meet<S: Simd, const TAPS: usize, const STRIDE: usize, const GRADIENT: bool>(
    s: S,
    column: usize,
    x: S::Vector,
    w: &mut [S::Vector; TAPS],
    y: &mut [S::Vector; WIDTH],
) {
    for (tap, w) in w.iter_mut().enumerate() {
        let start = column.wrapping_sub(tap);
        match y.get_mut(start / STRIDE).filter(|_| start.is_multiple_of(STRIDE)) {
            Some(y) if GRADIENT => *w = s.mul_add(x, *y, *w),
            Some(y) => *y = s.mul_add(x, *w, *y),
            None => {}
        }
    }
}

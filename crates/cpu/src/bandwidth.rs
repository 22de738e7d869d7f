//! How fast memory can be read when nothing else is done with it.

use std::hint::black_box;
use std::time::Instant;

use crate::simd::{MAX_LANES, Simd, prefetch};
use crate::threads::Pool;
use crate::vector_math::total;

/// The elements of a task.
const PIECE: usize = 1 << 18;
/// For a single run, how many elements further on memory is asked for.
const AHEAD: usize = 1024;
const ROUNDS: usize = 5;

/// The time in which all threads read `tensors` once. How many runs a core best reads side by side
/// differs between CPUs, so the fastest of several ways counts, each by its median.
pub(crate) fn measure_read_seconds<S: Simd>(s: S, tensors: &[&[f32]], pool: &mut Pool) -> f64 {
    let pieces: Vec<_> = tensors.iter().flat_map(|tensor| tensor.chunks(PIECE)).collect();
    let ways = [sum::<S, 1>, sum::<S, 4>, sum::<S, 8>];
    // The ways take turns, so that a short lull among other users of the memory moves no median.
    let rounds = [(); ROUNDS].map(|()| {
        ways.map(|sum| {
            let start = Instant::now();
            pool.run(pieces.len(), &|index, _| _ = black_box(sum(s, pieces[index])));
            start.elapsed()
        })
    });
    let medians = (0..ways.len()).map(|way| {
        let mut times = rounds.map(|round| round[way]);
        times.sort_unstable();
        times[ROUNDS / 2].as_secs_f64()
    });
    medians.fold(f64::INFINITY, f64::min)
}

fn sum<S: Simd, const RUNS: usize>(s: S, values: &[f32]) -> f32 {
    let run = values.len() / (RUNS * MAX_LANES) * MAX_LANES;
    s.enable(
        #[inline(always)]
        || {
            let mut sums = [s.zero(); RUNS];
            for at in (0..run).step_by(S::LANES) {
                for (i, sum) in sums.iter_mut().enumerate() {
                    let place = values.as_ptr().wrapping_add(i * run + at);
                    if RUNS == 1 {
                        prefetch(place.wrapping_add(AHEAD).cast());
                    }
                    // SAFETY: the runs are whole vectors within `values`.
                    *sum = s.add(*sum, unsafe { s.load(place, S::LANES) });
                }
            }
            let rest: f32 = values[RUNS * run..].iter().sum();
            sums.into_iter().fold(rest, |all, sum| all + total(s, sum))
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Isa;
    use crate::isa::with_simd;

    #[test]
    fn every_element_is_read() {
        fn sums<S: Simd>(s: S, values: &[f32]) -> [f32; 3] {
            [sum::<S, 1>, sum::<S, 4>, sum::<S, 8>].map(|sum| sum(s, values))
        }
        let values: Vec<_> = (1..=1000).map(|it| it as f32).collect();
        for isa in Isa::available() {
            assert_eq!(with_simd!(isa, |s| sums(s, &values)), Some([500_500.0; 3]));
        }
    }
}

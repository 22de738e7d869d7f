//! Chooses among the algorithms that a library proposes for one call.

use std::collections::BTreeSet;

use super::stream::Stream;
use crate::{CudaError, Result, Tuning, cache};

/// A library's best guesses are timed, up to this many.
const MAX_TIMED: usize = 8;
/// Below this, launching costs more than any algorithm does, and the first guess is taken.
const MIN_TIMED_FLOPS: f64 = 5e7;
const REPEATS: usize = 5;

pub(super) struct Chooser<'a> {
    pub gpu: &'a str,
    pub stream: &'a Stream,
    pub tuning: &'a mut Tuning,
}

/// One call, and the algorithms for it, best guess first.
pub(super) trait Proposals {
    type Algorithm;

    fn count(&self) -> usize;

    /// The algorithm of this rank, or why it cannot be used.
    fn build(&self, rank: usize) -> Result<Self::Algorithm>;

    /// Queues the call. That changes nothing of value.
    fn queue(&self, algorithm: &Self::Algorithm, stream: &Stream) -> Result<()>;
}

impl Chooser<'_> {
    /// The algorithm that the run or this machine has chosen before, or else the fastest. It has
    /// run once, so that the library has loaded it before a capture. `call` describes all that the
    /// proposals depend on.
    pub fn choose<P: Proposals>(
        &mut self,
        call: &str,
        flops: f64,
        proposals: &P,
    ) -> Result<P::Algorithm> {
        let (key, stream) = (format!("{}: {call}", self.gpu), self.stream);
        let tried = |rank: usize| {
            let algorithm = proposals.build(rank)?;
            proposals.queue(&algorithm, stream).map(|()| algorithm)
        };
        let cached = || String::from_utf8(cache::get(&key)?).ok()?.parse().ok();
        let known = self.tuning.get(&key).copied().or_else(cached);
        if let Some(rank) = known.filter(|&rank| rank < proposals.count())
            && let Ok(algorithm) = tried(rank)
        {
            self.tuning.insert(key, rank);
            return Ok(algorithm);
        }

        let mut failures = BTreeSet::new();
        let usable = (0..proposals.count()).filter_map(|rank| {
            let noted = |cause: &CudaError| _ = failures.insert(format!("; {cause}"));
            Some((rank, tried(rank).inspect_err(noted).ok()?))
        });
        let is_timed = flops >= MIN_TIMED_FLOPS;
        let mut usable: Vec<_> = usable.take(if is_timed { MAX_TIMED } else { 1 }).collect();
        if usable.is_empty() {
            let causes = String::from_iter(failures);
            return Err(CudaError::Unsupported(format!("no algorithm on {key}{causes}")));
        } else if !is_timed {
            return Ok(usable.swap_remove(0).1);
        }
        // In turns, so that a change of the clock meets all alike.
        let count = usable.len();
        let queue = |turn: usize| proposals.queue(&usable[turn % count].1, stream);
        let times = stream.time(REPEATS * count, queue, || stream.wait())?;
        let least =
            |index: usize| times[index..].iter().step_by(count).copied().fold(f64::MAX, f64::min);
        let fastest = (0..count).min_by(|&a, &b| least(a).total_cmp(&least(b))).unwrap_or(0);
        let (rank, algorithm) = usable.swap_remove(fastest);
        cache::put(&key, rank.to_string().as_bytes());
        self.tuning.insert(key, rank);
        Ok(algorithm)
    }
}

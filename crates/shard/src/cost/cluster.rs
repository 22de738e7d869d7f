//! The workers and what joins them.

use std::iter::Sum;

/// The most that the communicator sums in log n rounds.
const SMALL_BYTES: f64 = 8192.0;
/// A worker pays this for each message, whatever the link.
const MESSAGE_SECONDS: f64 = 1e-6;

/// A way from one worker to others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// What one worker can send in a second, while it receives as much.
    pub bytes_per_second: f64,
    /// The time for a short message to arrive.
    pub latency: f64,
    /// The share of a transfer's time that the worker's own cores spend on it.
    pub busy_share: f64,
}

/// Workers on equal machines, in the order of their ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cluster {
    /// The number of workers.
    pub workers: usize,
    /// How many share a machine.
    pub per_node: usize,
    /// The link within a machine.
    pub within: Link,
    /// The link between machines.
    pub between: Link,
    /// What each worker may take for a plan.
    pub memory_bytes: u64,
}

/// The time of a transfer on one worker.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TransferTime {
    pub seconds: f64,
    /// The part of it in which the worker cannot compute.
    pub busy: f64,
}

impl Cluster {
    /// Sending `bytes` to each of some peers, and receiving as much, in so many `rounds`.
    pub(crate) fn exchange(
        &self,
        rank: usize,
        rounds: usize,
        messages: impl Iterator<Item = (usize, f64)>,
    ) -> TransferTime {
        let (mut time, mut latency) = (TransferTime::default(), 0.0);
        for (peer, bytes) in messages.filter(|&(peer, _)| peer != rank) {
            let link = if peer / self.per_node == rank / self.per_node {
                self.within
            } else {
                self.between
            };
            let (moving, posting) =
                (bytes / link.bytes_per_second, rounds as f64 * MESSAGE_SECONDS);
            time.seconds += moving + posting;
            time.busy += moving * link.busy_share + posting;
            latency = link.latency.max(latency);
        }
        TransferTime { seconds: time.seconds + rounds as f64 * latency, ..time }
    }

    /// The workers agree on the call in log n rounds, and a small sum takes as many again. For a large one each sums a
    /// part and they share the parts: first those of a machine, and then those that have the same part.
    pub(crate) fn all_reduce(&self, rank: usize, bytes: f64) -> TransferTime {
        let rounds = self.workers.next_power_of_two().ilog2() as usize;
        let doubling = |each: f64| {
            let peers = (0..rounds).map(|round| (rank + (1 << round)) % self.workers);
            peers.map(move |peer| self.exchange(rank, 1, [(peer, each)].into_iter()))
        };
        if bytes <= SMALL_BYTES {
            return doubling(0.0).chain(doubling(bytes)).sum();
        }
        let (near, far) = (self.per_node, self.workers.div_ceil(self.per_node));
        let within = (0..near).map(|it| (rank / near * near + it, 2.0 * bytes / near as f64));
        let across =
            (0..far).map(|it| (it * near + rank % near, 2.0 * bytes / (near * far) as f64));
        doubling(0.0).chain([self.exchange(rank, 2, within), self.exchange(rank, 2, across)]).sum()
    }
}

impl Sum for TransferTime {
    fn sum<I: Iterator<Item = Self>>(times: I) -> Self {
        times.fold(Self::default(), |sum, it| Self {
            seconds: sum.seconds + it.seconds,
            busy: sum.busy + it.busy,
        })
    }
}

//! The workers and what joins them.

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

    /// The workers agree on the call, each sums a part, and they share the parts.
    pub(crate) fn all_reduce(&self, rank: usize, bytes: f64) -> TransferTime {
        let each = 2.0 * bytes / self.workers as f64;
        self.exchange(rank, 3, (0..self.workers).map(|peer| (peer, each)))
    }
}

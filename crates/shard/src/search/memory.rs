//! Ways to save memory that leave each layer where it is: sharded states and micro-batches. What is still too much
//! is recomputed by each worker's own plan, and the simulation counts that.

use shardwise_graph::GraphError;

use super::{Candidate, Search};
use crate::split::{Shard, Strategy};

/// Recomputing seldom brings activations down by more than this factor.
const MOST_SAVED: usize = 8;

impl Search<'_> {
    /// Whether a step fits in memory with nothing recomputed.
    pub(super) fn is_roomy(&self, Candidate { simulation, .. }: &Candidate) -> bool {
        simulation.memory_bytes <= self.simulator.cluster.memory_bytes
            && simulation.repeated_seconds == 0.0
    }

    /// The fastest step that fits in memory with the placements of `start`, or else the smallest.
    pub fn fit(&mut self, start: Candidate) -> Result<Candidate, GraphError> {
        if self.is_roomy(&start) {
            return Ok(start);
        }
        let (cluster, first) = (self.simulator.cluster, start.strategy.clone());
        let sharers = match first.placements.values().map(|it| it.parts[0]).max() {
            _ if self.split.keeps_states_whole => 1,
            Some(most) => most,
            None => cluster.workers,
        };
        let most = match self.prepared.can_stream() {
            true => Strategy::MOST_MICRO_BATCHES
                .min(self.prepared.batch_size() * first.stages() / cluster.workers),
            false => 1,
        };
        let shards = [Shard::Nothing, Shard::Optimizer, Shard::Weights];
        let mut best = start.clone();
        for shard in
            shards.into_iter().filter(|&it| it == first.shard || (it > first.shard && sharers > 1))
        {
            let strategy = Strategy { shard, ..first.clone() };
            let mut last = if shard == first.shard { start.clone() } else { self.price(strategy)? };
            loop {
                let next = self.more_micro_batches(&last, most);
                let next = next.map(|micro_batches| {
                    self.price(Strategy { micro_batches, ..last.strategy.clone() })
                });
                let is_better = |next: &Candidate| self.score(next) < self.score(&last);
                let Some(next) = next.transpose()?.filter(is_better) else { break };
                last = next;
            }
            // Sharding more only adds transfers.
            let is_enough =
                self.is_roomy(&last) && last.strategy.micro_batches == first.micro_batches;
            best = self.better(best, last);
            if is_enough {
                break;
            }
        }
        Ok(best)
    }

    /// The next number of micro-batches that is worth a try, up to `most`.
    fn more_micro_batches(&self, last: &Candidate, most: usize) -> Option<usize> {
        let (count, step) = (last.strategy.micro_batches, &last.simulation);
        let room = self
            .simulator
            .cluster
            .memory_bytes
            .checked_sub(step.state_bytes)
            .filter(|&it| it > 0)?;
        let excess = ((step.memory_bytes - step.state_bytes) / room) as usize;
        let is_hopeless = excess.saturating_mul(count) / MOST_SAVED > most;
        (count < most && !is_hopeless && !self.is_roomy(last))
            .then(|| most.min(count * excess.next_power_of_two().max(2)))
    }
}

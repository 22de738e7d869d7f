//! Keeps a learner's plans within its memory.

use shardwise_graph::Graph;
use shardwise_runtime::Plan;

use super::plans::Key;
use super::{Learner, Pass};
use crate::Result;

impl<S: Copy + PartialEq> Learner<S> {
    /// Changes [`LearnerOptions::memory`](super::LearnerOptions::memory). Plans heed it from now on, but
    /// the strategy stays as it is, and memory that has been taken is not given back.
    pub fn set_memory(&mut self, bytes: u64) {
        self.memory = bytes;
        let plans = std::mem::take(&mut self.plans);
        let stay = plans
            .into_iter()
            .filter(|it| !it.plan.recomputes() && it.plan.working_bytes() as u64 <= self.room());
        self.plans = stay.collect();
    }

    /// Whether a step on `shape`, whose gradients are accumulated if it has several `parts`, fits in this worker's
    /// memory, and whether it does with nothing recomputed.
    #[doc(hidden)]
    pub fn fits(&mut self, shape: S, parts: usize) -> Result<[bool; 2]> {
        self.prepare(Pass::Step(shape), None)?;
        let gradients = self.trainable().filter(|_| parts > 1).map(|it| self.own_bytes(it));
        let plan = &self.plans[0].plan;
        let fits = plan.working_bytes() as u64 + gradients.sum::<u64>() <= self.room();
        Ok([fits, fits && !plan.recomputes()])
    }

    /// Compiles `graph`, and again with some of it recomputed if that is too large.
    pub(super) fn compile_to_fit(&mut self, graph: &Graph, key: &Key<S>) -> Result<Plan> {
        let plan = self.compile_as_it_is(graph, key)?;
        self.state_bytes
            .extend(plan.state_sizes().map(|(name, bytes)| (name.into(), bytes as u64)));
        let Some(limit) = plan.arena_limit_for(self.room()) else { return Ok(plan) };
        self.engine.limit_arena(Some(limit));
        let smaller = self.compile_as_it_is(graph, key);
        self.engine.limit_arena(None);
        smaller
    }

    /// The memory that all states leave: also those that only a later plan will name.
    fn room(&self) -> u64 {
        let to_come = self.moments.iter().filter(|it| !self.state_bytes.contains_key(&it.name));
        let states = self.state_bytes.values().copied().chain(to_come.map(|it| self.own_bytes(it)));
        states.fold(self.memory, u64::saturating_sub)
    }
}

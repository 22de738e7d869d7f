//! Keeps a learner's plans within its memory.

use shardwise_graph::Graph;
use shardwise_runtime::Plan;

use super::plans::Key;
use super::states::gradient_name;
use super::{Learner, Pass};
use crate::{Error, Result, units};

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
        let kept = self.trainable().filter(|_| parts > 1);
        let kept: Vec<_> = kept.map(|it| (gradient_name(&it.name), self.own_bytes(it))).collect();
        self.state_bytes.extend(kept);
        self.set_memory(self.memory);
        self.prepare(Pass::Step(shape), None)?;
        let plan = &self.plans[0].plan;
        let fits = plan.working_bytes() as u64 <= self.room();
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

    /// Refuses a plan that needs more than the memory that the user has given.
    pub(super) fn check_memory(&self, plan: &Plan) -> Result<()> {
        if self.options.memory.is_none() || plan.working_bytes() as u64 <= self.room() {
            return Ok(());
        }
        let states = self.state_bytes.values().sum::<u64>();
        let [needed, memory] =
            [states + plan.working_bytes() as u64, self.memory].map(units::bytes);
        Err(Error::Usage(format!(
            "this call needs {needed}, and no way of saving fits it in the learner's {memory} of memory"
        )))
    }

    /// The memory that all states leave: also those that only a later plan will name.
    fn room(&self) -> u64 {
        let to_come = self.moments.iter().filter(|it| !self.state_bytes.contains_key(&it.name));
        let states = self.state_bytes.values().copied().chain(to_come.map(|it| self.own_bytes(it)));
        states.fold(self.memory, u64::saturating_sub)
    }
}

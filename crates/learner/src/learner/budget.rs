//! Keeps a learner's plans within its memory.

use shardwise_runtime::Plan;

use super::states::gradient_name;
use super::{Learner, Pass};
use crate::{Error, Result, units};

/// Whether a step fits in a worker's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit {
    /// It does, with nothing recomputed.
    AsItIs,
    /// It does, as some activations are computed again.
    ByRecomputing,
    /// Recomputing is not enough.
    TooLarge,
}

impl<S: Copy + PartialEq> Learner<S> {
    /// Changes [`LearnerOptions::memory`](super::LearnerOptions::memory). Plans heed it from now on, but
    /// the strategy stays as it is, and memory that has been taken is not given back.
    pub fn set_memory(&mut self, bytes: u64) {
        if std::mem::replace(&mut self.memory, bytes) != bytes {
            self.plans.retain(|it| !it.plan.recomputes());
        }
        self.drop_plans_without_room();
    }

    fn drop_plans_without_room(&mut self) {
        let room = self.room();
        self.plans.retain(|it| it.plan.working_bytes() as u64 <= room);
    }

    /// Whether a step on `shape`, whose gradients are accumulated if it has several `parts`, fits in this worker's
    /// memory.
    #[doc(hidden)]
    pub fn fits(&mut self, shape: S, parts: usize) -> Result<Fit> {
        let kept = self.trainable().filter(|_| parts > 1);
        let kept: Vec<_> = kept.map(|it| (gradient_name(&it.name), self.own_bytes(it))).collect();
        self.state_bytes.extend(kept);
        self.drop_plans_without_room();
        self.prepare(Pass::Step(shape), None)?;
        let plan = &self.plans[0].plan;
        Ok(match plan.recomputes() {
            _ if plan.working_bytes() as u64 > self.room() => Fit::TooLarge,
            true => Fit::ByRecomputing,
            false => Fit::AsItIs,
        })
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
    pub(super) fn room(&self) -> u64 {
        let to_come = self.moments.iter().filter(|it| !self.state_bytes.contains_key(&it.name));
        let states = self.state_bytes.values().copied().chain(to_come.map(|it| self.own_bytes(it)));
        states.fold(self.memory, u64::saturating_sub)
    }
}

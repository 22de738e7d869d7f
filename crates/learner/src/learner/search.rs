//! A learner's step, for choosing its strategy.

use super::Learner;
use crate::strategy::{ClusterOptions, Explanation, Step};
use crate::team::agree;
use crate::{Parallelism, Result};

impl<S: Copy + PartialEq> Learner<S> {
    /// Predicts the costs of a step on `shape`, under the strategy of `parallelism` and under data
    /// parallelism. For [`Auto`](crate::strategy::StrategyChoice::Auto) it searches for the fastest that fits.
    ///
    /// The workers of `cluster` need not exist. Those of this learner's team all call this and take
    /// the measurements, and worker 0 gets the result.
    pub fn explain(
        &mut self,
        shape: S,
        parallelism: &Parallelism,
        cluster: &ClusterOptions,
    ) -> Result<Option<Explanation>> {
        self.step_to_split(shape, parallelism)?.explain(cluster)
    }

    /// All workers call this.
    pub(super) fn step_to_split<'a>(
        &'a mut self,
        shape: S,
        parallelism: &'a Parallelism,
    ) -> Result<Step<'a>> {
        let team = self.team().clone();
        let samples = agree(&team, self.count_samples(shape, &parallelism.per_sample))?;
        Ok(Step {
            program: agree(&team, self.step_program(shape, parallelism.compression))?,
            samples,
            keeps_states_whole: false,
            memory: self.memory,
            parallelism,
            precision: self.options.precision,
            engine: &self.engine,
            options: &self.options.engine,
        })
    }
}

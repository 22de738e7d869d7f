//! Validating on batches that each worker loads for itself, however many it has.

use shardwise_runtime::{Input, Outputs};

use super::{Learner, Pass};
use crate::team::gather_one;
use crate::{Error, Result};

impl Learner {
    /// As [`infer`](Self::infer), on a batch of `samples` that this worker has to itself. Workers may
    /// have any number of such batches, and each then calls [`finish_own`](Self::finish_own).
    ///
    /// Where every worker has all the weights, none waits for another. Where they are
    /// [sharded](Self::is_sharded), the workers' batches run together, and an output that is not per
    /// sample is of them all.
    pub fn infer_own(
        &mut self,
        samples: usize,
        inputs: &[(&str, Input<'_>)],
    ) -> Result<Outputs<'_>> {
        self.run_own(Pass::InferOwn, samples, inputs)
    }

    /// As [`infer_own`](Self::infer_own), with the loss. If that is a mean, it is right whatever the
    /// strategy to weight it by `samples` and sum over all batches and workers.
    pub fn evaluate_own(
        &mut self,
        samples: usize,
        inputs: &[(&str, Input<'_>)],
    ) -> Result<Outputs<'_>> {
        self.run_own(Pass::EvaluateOwn, samples, inputs)
    }

    /// Lends this worker's shards to those that still have batches of their own, until all have
    /// called this. `inputs` are those of the others' calls that are not per sample.
    pub fn finish_own(&mut self, inputs: &[(&str, Input<'_>)]) -> Result<()> {
        while self.is_sharded() {
            let Some((pass, shares)) = self.pool_batches(Pass::InferOwn, 0)? else { break };
            self.run_shared(pass, &shares, inputs)?;
        }
        Ok(())
    }

    fn run_own(
        &mut self,
        pass: fn(usize) -> Pass,
        samples: usize,
        inputs: &[(&str, Input<'_>)],
    ) -> Result<Outputs<'_>> {
        // A graph of no samples is refused, before any other worker has heard of it.
        if !self.is_sharded() || samples == 0 {
            return self.run(pass(samples), inputs);
        }
        let (pass, shares) = self.pool_batches(pass, samples)?.expect("this worker has samples");
        self.run_shared(pass, &shares, inputs)
    }

    /// The pass over all the workers' batches as one, and each one's samples, unless none has any.
    fn pool_batches(
        &self,
        pass: fn(usize) -> Pass,
        samples: usize,
    ) -> Result<Option<(Pass, Vec<usize>)>> {
        let with_loss = usize::from(matches!(pass(samples), Pass::EvaluateOwn(_)));
        let all = gather_one(self.team(), [samples, with_loss])?;
        let shares: Vec<_> = all.iter().map(|[samples, _]| *samples).collect();
        let asks =
            |wanted| all.iter().any(|&[samples, with_loss]| samples > 0 && with_loss == wanted);
        let pass = match (asks(0), asks(1)) {
            (false, false) => return Ok(None),
            (true, false) => Pass::Infer,
            (false, true) => Pass::Evaluate,
            (true, true) => {
                let cause = "one worker calls `infer_own` while another calls `evaluate_own`";
                return Err(Error::Usage(cause.into()));
            }
        };
        Ok(Some((pass(shares.iter().sum()), shares)))
    }
}

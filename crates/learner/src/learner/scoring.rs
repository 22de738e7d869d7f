//! Validating on batches that each worker loads for itself, however many it has.

use shardwise_runtime::{Input, Outputs};

use super::{Learner, Pass};
use crate::team::gather_one;
use crate::{BatchShape, Error, Result};

impl<S: BatchShape> Learner<S> {
    /// As [`infer`](Self::infer), on a batch of `shape` that this worker has to itself. Workers may
    /// have any number of such batches, and each then calls [`finish_own`](Self::finish_own).
    ///
    /// Where every worker has all the weights, none waits for another. Where they are
    /// [sharded](Self::is_sharded), the workers' batches run together, so their samples have one
    /// length, and an output that is not per sample is of them all.
    pub fn infer_own(&mut self, shape: S, inputs: &[(&str, Input<'_>)]) -> Result<Outputs<'_>> {
        self.run_own(Pass::InferOwn, shape, inputs)
    }

    /// As [`infer_own`](Self::infer_own), with the loss. If that is a mean, it is right whatever the
    /// strategy to weight it by its terms in this batch, and sum over all batches and workers.
    pub fn evaluate_own(&mut self, shape: S, inputs: &[(&str, Input<'_>)]) -> Result<Outputs<'_>> {
        self.run_own(Pass::EvaluateOwn, shape, inputs)
    }

    /// Lends this worker's shards to those that still have batches of their own, until all have
    /// called this. `inputs` are those of the others' calls that are not per sample.
    pub fn finish_own(&mut self, inputs: &[(&str, Input<'_>)]) -> Result<()> {
        while self.is_sharded() {
            let Some((pass, shares)) = self.pool_batches(Pass::InferOwn, S::new(0, 0))? else {
                break;
            };
            self.run_shared(pass, &shares, inputs)?;
        }
        Ok(())
    }

    fn run_own(
        &mut self,
        pass: fn(S) -> Pass<S>,
        shape: S,
        inputs: &[(&str, Input<'_>)],
    ) -> Result<Outputs<'_>> {
        // A graph of no samples is refused, before any other worker has heard of it.
        if !self.is_sharded() || shape.sizes()[0] == 0 {
            return self.run(pass(shape), inputs);
        }
        let (pass, shares) = self.pool_batches(pass, shape)?.expect("this worker has samples");
        self.run_shared(pass, &shares, inputs)
    }

    /// The pass over all the workers' batches as one, and each one's samples, unless none has any.
    fn pool_batches(
        &self,
        pass: fn(S) -> Pass<S>,
        shape: S,
    ) -> Result<Option<(Pass<S>, Vec<usize>)>> {
        let ([samples, length], with_loss) =
            (shape.sizes(), matches!(pass(shape), Pass::EvaluateOwn(_)));
        let all = gather_one(self.team(), [samples, length, usize::from(with_loss)])?;
        let shares: Vec<_> = all.iter().map(|[samples, ..]| *samples).collect();
        let mut calls = all.iter().filter(|[samples, ..]| *samples > 0);
        let Some(&[_, length, with_loss]) = calls.next() else { return Ok(None) };
        let cause = match calls.find(|[_, other @ ..]| *other != [length, with_loss]) {
            None => {
                let pass = if with_loss == 1 { Pass::Evaluate } else { Pass::Infer };
                return Ok(Some((pass(S::new(shares.iter().sum(), length)), shares)));
            }
            Some(&[_, other, _]) if other != length => {
                format!("one worker's samples have a length of {length}, and another's of {other}")
            }
            Some(_) => "one worker calls `infer_own` while another calls `evaluate_own`".into(),
        };
        Err(Error::Usage(cause))
    }
}

//! What follows for any model from the tensors and the target that its [`Task`] declares.

use std::slice::ChunksExact;

use shardwise_graph::{CrossEntropyOptions, Expr};
use shardwise_learner::Pass;
use shardwise_nn::Net;
use shardwise_runtime::Plan;

use super::batch::RandomBatches;
use super::{Batch, Batches, Model, Objective};
use crate::{Learner, LearnerOptions, Result, Shape};

/// What a model predicts. It decides how that is scored, and which figures are reported.
#[derive(Clone, Copy)]
pub(crate) enum Target<'a> {
    /// One of these classes, in the order of the logits.
    Class(&'a [String]),
    /// The number `name`, which was divided by `spread` for training.
    Number { name: &'a str, spread: f64 },
    /// The token after each of the `per_sample` tokens of a sample. If that `is_packed`, it is a row of
    /// several texts, and only some of its tokens count.
    NextToken { per_sample: usize, is_packed: bool },
}

impl Target<'_> {
    /// The mean loss of a model's values or logits.
    pub fn loss(
        self,
        net: &Net,
        result: &Expr,
        targets: &Expr,
        options: CrossEntropyOptions,
    ) -> Expr {
        net.layer("loss", |_| match self {
            Self::Number { .. } => result.squared_distance(targets).mean(),
            _ => result.cross_entropy_with(targets, options),
        })
    }
}

impl Model {
    /// A learner that has no weights yet. Its inputs are the task's tensors, and its output is `logits`
    /// unless it [`scores_with_loss`](Self::scores_with_loss).
    pub fn learner(&self, options: LearnerOptions, objective: &Objective) -> Result<Learner> {
        let model = self.clone();
        let forward = move |net: &Net, shape: Shape| {
            let result = model.forward(net, &|name| model.input(net, name, shape));
            if !model.scores_with_loss() {
                net.graph().output("logits", &model.logits(&result));
            }
            (result, shape)
        };
        let (model, objective) = (self.clone(), objective.clone());
        let loss = move |net: &Net, (result, shape): (Expr, Shape)| {
            model.loss(
                net,
                &result,
                &|name| model.input(net, name, shape),
                objective.cross_entropy(net),
            )
        };
        // Batch norm may refuse one sample.
        Learner::lazy(forward, loss, self.shape(2), options)
    }

    /// The largest that a batch of so many `samples` has.
    pub fn shape(&self, samples: usize) -> Shape {
        [samples, self.longest()]
    }

    pub(super) fn input(&self, net: &Net, name: &str, shape: Shape) -> Expr {
        let spec = self.tensors().into_iter().find(|spec| spec.name == name);
        spec.expect("a task reads only the tensors that it declares").input(net.graph(), shape)
    }

    /// The logits, or the scaled number, of each sample of `batch`, which has at least one.
    pub fn infer<'a>(
        &self,
        learner: &'a mut Learner,
        batch: Batch,
    ) -> Result<ChunksExact<'a, f32>> {
        let logits = learner.infer_own([batch.len, batch.length], batch.inputs())?.get("logits")?;
        Ok(logits.chunks_exact(self.classes().unwrap_or(1)))
    }

    /// Whether scoring takes the loss from the graph, as the logits would be too large.
    pub fn scores_with_loss(&self) -> bool {
        matches!(self.target(), Target::NextToken { .. })
    }

    /// The plan that scores a batch, for its sizes.
    pub fn scoring_plan<'a>(&self, learner: &'a mut Learner, batch: usize) -> Result<&'a Plan> {
        if self.scores_with_loss() {
            learner.plan(Pass::EvaluateOwn(self.shape(batch)))
        } else {
            learner.plan(Pass::InferOwn(self.shape(batch)))
        }
    }

    /// A classifier's classes, in the order of its outputs.
    pub fn class_names(&self) -> &[String] {
        if let Target::Class(names) = self.target() { names } else { &[] }
    }

    /// The width of a classifier's output `logits`.
    pub fn classes(&self) -> Option<usize> {
        if let Target::Class(names) = self.target() { Some(names.len()) } else { None }
    }

    pub fn tokens_per_sample(&self) -> Option<usize> {
        if let Target::NextToken { per_sample, .. } = self.target() {
            Some(per_sample)
        } else {
            None
        }
    }

    /// A regression's root mean squared error in the target's own units, from its `loss`.
    pub fn rmse(&self, loss: f64) -> Option<f64> {
        let Target::Number { spread, .. } = self.target() else { return None };
        Some(loss.sqrt() * spread)
    }

    /// The memory of one batch outside the engine. Reals and integers both take four bytes.
    pub fn batch_bytes(&self, batch_size: usize) -> u64 {
        let elements = self.tensors().into_iter().map(|spec| spec.elements(batch_size) as u64);
        elements.fold(0, u64::saturating_add).saturating_mul(size_of::<f32>() as u64)
    }

    /// One batch of random samples, again and again.
    pub fn random_batches(&self, batch_size: usize, seed: u64) -> Box<dyn Batches> {
        Box::new(RandomBatches::new(&self.tensors(), self.shape(batch_size), seed))
    }
}

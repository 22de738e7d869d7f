//! Makes a learner one of several workers: checks that all have the same model, settles the strategy,
//! and finds where each weight lies.

use serde_json::json;
use shardwise_graph::Program;
use shardwise_graph::ops::{Op, Source};
use shardwise_nn::{OptimizerKind, Parameter};
use shardwise_runtime::split::Split;

use super::states::gradient_name;
use super::teamwork::{Teamwork, check_compression};
use super::{Fit, Learner, Pass};
use crate::strategy::{Strategy, StrategyChoice, usual_shard};
use crate::team::{agree, broadcast, check_alike, even_shares, gather_one};
use crate::{Coupling, Error, Parallelism, Result};

impl<S: Copy + PartialEq> Learner<S> {
    /// What [`LearnerOptions::parallelism`](super::LearnerOptions::parallelism) does, for a learner
    /// that is still [`lazy`](Self::lazy). All workers of the engine's team call it, and all fail if
    /// one does or if they differ in their models or options. A step on `shape` settles where each
    /// weight lies, and worker 0 reads or finds the strategy.
    pub fn split(&mut self, shape: S, parallelism: Parallelism) -> Result<()> {
        let team = &self.team().clone();
        let samples = agree(team, self.check_splittable(shape, &parallelism))?;
        if team.size() > 1 {
            check_alike(team, self.for_comparing(samples, &parallelism))?;
        }
        let Parallelism { strategy, coupling, .. } = &parallelism;
        let is_exact = *coupling == Coupling::Exact;
        let is_searched = *strategy == StrategyChoice::Auto && is_exact && team.size() > 1;
        let is_plain =
            !is_searched && matches!(strategy, StrategyChoice::Data | StrategyChoice::Auto);
        let is_plain = broadcast(team, Some(is_plain))?;
        if !is_plain {
            (self.strategy, self.explanation) =
                self.step_to_split(shape, &parallelism)?.choose()?;
        } else if is_exact {
            let has_two_moments = self.options.optimizer.kind != OptimizerKind::Sgd;
            let weights = self.trainable().filter(|_| has_two_moments);
            let largest = weights.map(Parameter::elements).max().unwrap_or(0);
            let sharers =
                if team.transport(self.engine.device()) == "shm" { team.size() } else { 1 };
            self.strategy.shard = usual_shard(&self.engine, &parallelism, largest, sharers);
        }
        if !is_exact && self.strategy != Strategy::default() {
            return Err(Error::Usage(format!(
                "under `Coupling::{coupling:?}` each worker has the whole model, so no strategy can \
                 split its layers"
            )));
        }
        agree(team, self.join(shape, samples, &parallelism))?;
        if is_exact && !is_searched {
            // A strategy that was given stays for as long as it can, as a resumed run's bytes depend on it.
            let fit = agree(team, self.fits(shape, parallelism.accumulated))?;
            let fits = fit == Fit::AsItIs || (fit == Fit::ByRecomputing && !is_plain);
            if gather_one(team, u8::from(fits))?.contains(&0) {
                let start = self.strategy.clone();
                self.strategy = self.step_to_split(shape, &parallelism)?.fit(start)?;
                agree(team, self.join(shape, samples, &parallelism))?;
            }
        }
        self.options.parallelism = Some(parallelism);
        Ok(())
    }

    /// Returns the samples of a batch of `shape`.
    fn check_splittable(&mut self, shape: S, parallelism: &Parallelism) -> Result<usize> {
        if self.has_weights() || self.options.parallelism.is_some() {
            let cause =
                "a learner is split once, before it has weights; make it with `Learner::lazy`";
            return Err(Error::Usage(cause.into()));
        }
        check_compression(parallelism.compression)?;
        self.count_samples(shape, &parallelism.per_sample)
    }

    /// The samples of a batch of `shape`. A name in `per_sample` that the model lacks is refused.
    pub(super) fn count_samples(&mut self, shape: S, per_sample: &[String]) -> Result<usize> {
        let names_in = |program: &Program| -> Vec<String> {
            let outputs = program.outputs.iter().map(|(name, _)| name);
            inputs_of(program).map(|(name, _)| name).chain(outputs).cloned().collect()
        };
        let step = self.record(Pass::Step(shape))?.finish()?;
        let mut known = names_in(&step);
        if per_sample.iter().any(|name| !known.contains(name)) {
            // A model may have outputs that only inference gives.
            let inference = names_in(&self.record(Pass::Evaluate(shape))?.finish()?);
            known.retain(|name| per_sample.contains(name));
            if let Some(name) =
                per_sample.iter().find(|it| !known.contains(it) && !inference.contains(it))
            {
                return Err(Error::Usage(format!(
                    "`{name}` is named as per sample, but the model's inputs and outputs are \
                     {inference:?}"
                )));
            }
        }
        samples_in(&step, per_sample)
    }

    /// All that must be the same on every worker, for their copies of a weight to stay equal.
    fn for_comparing(&self, samples: usize, parallelism: &Parallelism) -> serde_json::Value {
        let parameters: Vec<_> = self.parameters.iter().map(|it| (&it.name, &it.shape)).collect();
        json!({
            "parameters": parameters,
            "samples": samples,
            "per_sample": parallelism.per_sample,
            "strategy is auto": parallelism.strategy == StrategyChoice::Auto,
            "coupling": format!("{:?}", parallelism.coupling),
            "compression": parallelism.compression.to_string(),
            "optimizer": self.options.optimizer,
            "steps": self.options.steps,
            "seed": self.options.seed,
            "adaptation": format!("{:?}", self.options.adaptation),
            "precision": format!("{:?}", self.options.precision),
            "isa": self.engine.isa().to_string(),
            "threads": self.engine.threads(),
        })
    }

    /// Takes on its strategy, unless that changes nothing for a worker that is alone.
    fn join(&mut self, shape: S, samples: usize, parallelism: &Parallelism) -> Result<()> {
        let (workers, coupling) = (self.team().size(), parallelism.coupling);
        if workers == 1 && self.strategy.micro_batches == 1 {
            return Ok(());
        }
        let names = self.parameters.iter().map(|it| (gradient_name(&it.name), it.name.clone()));
        let split = Split {
            shares: even_shares(samples, workers),
            by_sample: parallelism.per_sample.clone(),
            strategy: self.strategy.clone(),
            unsummed: names.collect(),
            ..Split::default()
        };
        let mut teamwork = Teamwork::new(coupling, split, parallelism.compression);
        if coupling == Coupling::Gradients {
            let norm = self.smallest_batch_norm_at(shape);
            teamwork.fewest = if norm.is_some_and(|(_, values)| values <= samples) { 2 } else { 1 };
        }
        self.plans.clear();
        self.state_bytes.clear();
        self.teamwork = Some(teamwork);
        if coupling == Coupling::Exact {
            self.prepare(Pass::Step(shape), None)?;
            let is_sharded = self.parameters.iter().any(|it| self.sharding_of(it).is_some());
            self.teamwork.iter_mut().for_each(|it| it.is_sharded = is_sharded);
        }
        Ok(())
    }
}

/// The name and the shape of each input of `program`.
fn inputs_of(program: &Program) -> impl Iterator<Item = (&String, &[usize])> {
    program.nodes.iter().filter_map(|node| match &node.op {
        Op::Source(Source::Input { name, .. }) => {
            Some((name, &program.ty(node.outputs[0]).shape[..]))
        }
        _ => None,
    })
}

/// The samples in the batch of `program`: the first axis of its inputs that are `per_sample`.
pub(super) fn samples_in(program: &Program, per_sample: &[String]) -> Result<usize> {
    let mut inputs = inputs_of(program).filter(|(name, _)| per_sample.contains(name));
    let cause = match inputs.next() {
        None => "no input is named as per sample, so the workers have nothing to divide".into(),
        Some((name, [])) => format!("`{name}` is one number, so it cannot be per sample"),
        Some((name, shape)) => match inputs.find(|(_, other)| other.first() != shape.first()) {
            None => return Ok(shape[0]),
            Some((other, its)) => format!(
                "`{name}` is {shape:?} and `{other}` is {its:?}, but inputs that are per sample have \
                 the same first axis"
            ),
        },
    };
    Err(Error::Usage(cause))
}

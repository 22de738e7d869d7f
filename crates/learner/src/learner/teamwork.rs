//! A learner as one of several workers.

use std::collections::HashMap;

use shardwise_comm::Compression;
use shardwise_graph::ops::{Op, Share};
use shardwise_graph::{Expr, Graph, GraphError, Program};
use shardwise_nn::{Init, Layout, Mode, Net, Parameter};
use shardwise_runtime::split::{Split, Strategy};
use shardwise_runtime::{Input, Team};

use super::Learner;
use super::plans::Pass;
use super::states::gradient_name;
use crate::team::{even_shares, gather_one};
use crate::{Error, Profile, Result};

/// The input with this worker's weight in a mean over all workers.
pub(super) const WORKER_WEIGHT: &str = "worker_weight";
/// Smaller tensors are sent whole. They are few of the bytes, and every value of a bias matters.
const LEAST_COMPRESSED: usize = 1024;

/// How closely the workers' steps are tied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coupling {
    /// They compute one graph between them, with the result that one worker would get.
    Exact,
    /// Each runs the model on its own samples, and they sum their gradients.
    Gradients,
    /// Each takes steps of its own, and they [`average`](Learner::average) now and then.
    Weights,
}

pub(super) struct Teamwork {
    pub coupling: Coupling,
    /// Its shares are those of the next plan to run.
    pub split: Split,
    pub compression: Compression,
    /// Whether some worker lacks some of a weight, so that none can run the model alone.
    pub is_sharded: bool,
    /// The fewest samples that a step takes.
    fewest: usize,
}

impl Teamwork {
    /// How the graph of `pass` is split, unless each worker runs its own.
    pub fn split_for<S>(&self, pass: &Pass<S>) -> Option<Split> {
        let alone = || Split { shares: vec![0; self.split.shares.len()], ..Split::default() };
        match (pass, self.coupling) {
            (Pass::Evaluate(_) | Pass::Infer(_), _) => self.is_sharded.then(|| self.split.clone()),
            (Pass::Average, _) | (_, Coupling::Gradients) => Some(alone()),
            (_, Coupling::Exact) => Some(self.split.clone()),
            (_, Coupling::Weights) => None,
        }
    }

    /// What tells apart two plans of `pass`.
    pub fn key<S>(&self, pass: &Pass<S>) -> (&[usize], Compression) {
        let has_samples = !matches!(pass, Pass::Apply { .. } | Pass::Average);
        let depends = self.coupling == Coupling::Exact && has_samples;
        (if depends { &self.split.shares } else { &[] }, self.compression)
    }

    /// Whether gradients need a word on their way to the update.
    pub fn marks_gradients(&self) -> bool {
        match self.coupling {
            Coupling::Exact => self.compression != Compression::None,
            Coupling::Gradients => true,
            Coupling::Weights => false,
        }
    }

    /// `value`, which is of `parameter`, once it has reached all workers.
    pub fn shared(&self, parameter: &Parameter, value: &Expr) -> Expr {
        let feedback = self.compresses(parameter).then(|| feedback_of(parameter).name);
        value.share(Share { sums: self.coupling != Coupling::Exact, feedback })
    }

    /// Has each running statistic become its mean over the workers.
    pub fn average_buffers<'p>(&self, graph: &Graph, buffers: impl Iterator<Item = &'p Parameter>) {
        let weight = graph.input(WORKER_WEIGHT, []);
        for buffer in buffers.filter(|it| it.layout != Layout::Counter) {
            let mean = |own: Expr| (own * &weight).share(Share { sums: true, feedback: None });
            graph.reassign(&buffer.state(graph), mean);
        }
    }

    /// Has each parameter become its mean over the workers. What is compressed is the change since
    /// the last mean.
    pub fn average(&self, graph: &Graph, parameters: &[Parameter]) {
        let (changes, whole): (Vec<_>, Vec<_>) =
            parameters.iter().partition(|it| self.compresses(it));
        self.average_buffers(graph, whole.into_iter());
        for parameter in changes {
            let [own, last] = [parameter, &anchor_of(parameter)].map(|it| it.state(graph));
            let change = self.shared(parameter, &((&own - &last) * graph.input(WORKER_WEIGHT, [])));
            graph.assign(&own, &(&last + &change));
            graph.assign(&last, &(&last + &change));
        }
    }

    fn compresses(&self, parameter: &Parameter) -> bool {
        let is_large = parameter.trainable && parameter.elements() >= LEAST_COMPRESSED;
        is_large && self.compression != Compression::None
    }
}

fn companion(parameter: &Parameter, suffix: &str) -> Parameter {
    let mut companion = parameter.clone();
    companion.name = format!("{}.{suffix}", parameter.name);
    (companion.init, companion.trainable) = (Init::ZEROS, false);
    companion
}

/// What compression has left out so far.
pub(super) fn feedback_of(parameter: &Parameter) -> Parameter {
    companion(parameter, "feedback")
}

/// The last mean of the workers' weights.
pub(super) fn anchor_of(parameter: &Parameter) -> Parameter {
    companion(parameter, "last_mean")
}

impl Learner {
    /// The first of the batch norms that get the fewest values in a channel from one sample, and how
    /// many those are.
    pub fn smallest_batch_norm(&self) -> Option<(String, usize)> {
        let graph = Graph::new();
        Net::build(&graph, Mode::Training, |net| (self.model)(net, 2, false));
        let program = graph.finish().ok()?;
        let norms = program.nodes.iter().filter(|node| matches!(node.op, Op::Moments(_)));
        let sizes = norms.map(|node| {
            let input = program.ty(node.inputs[0]);
            (node.origin.layer.to_string(), input.elements() / input.columns() / 2)
        });
        sizes.min_by_key(|(_, values)| *values)
    }

    /// The fewest samples that a step takes.
    pub fn fewest_samples(&self) -> usize {
        if matches!(self.smallest_batch_norm(), Some((_, 1))) { 2 } else { 1 }
    }

    /// Joins the engine's team, unless that is of one, before the learner has any weights. The
    /// inputs and outputs `by_sample` are each worker's own, and a step has up to `samples`.
    pub fn join_team(
        &mut self,
        coupling: Coupling,
        strategy: Strategy,
        by_sample: &[&str],
        samples: usize,
    ) -> Result<()> {
        let workers = self.engine.team().size();
        if workers == 1 {
            return Ok(());
        }
        let names = self.parameters.iter().map(|it| (gradient_name(&it.name), it.name.clone()));
        let split = Split {
            shares: even_shares(samples, workers),
            by_sample: by_sample.iter().map(|&name| name.into()).collect(),
            strategy,
            states: HashMap::new(),
            unsummed: names.collect(),
        };
        let (compression, fewest) = (Compression::None, self.fewest_samples());
        self.teamwork = Some(Teamwork { coupling, split, compression, is_sharded: false, fewest });
        if coupling == Coupling::Exact {
            // The step's plan settles where each state lies.
            self.prepare(Pass::Step(samples))?;
            let is_sharded = self.parameters.iter().any(|it| self.layout_of(it).is_some());
            self.teamwork.iter_mut().for_each(|it| it.is_sharded = is_sharded);
        }
        Ok(())
    }

    /// The whole step on `samples`, as it would be recorded for a team with this strategy.
    pub fn step_program(
        &mut self,
        samples: usize,
        strategy: &Strategy,
        compression: Compression,
    ) -> Result<Program, GraphError> {
        let split = Split { strategy: strategy.clone(), ..Split::default() };
        let own = self.teamwork.replace(Teamwork {
            coupling: Coupling::Exact,
            split,
            compression,
            is_sharded: false,
            fewest: 1,
        });
        let recorded = self.record(Pass::Step(samples));
        self.teamwork = own;
        match recorded {
            Ok(graph) => graph.finish(),
            Err(Error::Graph(mistake)) => Err(mistake),
            Err(other) => unreachable!("only a mistake in its graph fails a step: {other}"),
        }
    }

    /// Notes each worker's samples in the next step, and returns its shape on this one. Under
    /// [`Coupling::Gradients`] a worker with none must give the
    /// [fewest](Self::fewest_samples) that it can, which count for nothing.
    pub fn deal(&mut self, shares: &[usize]) -> usize {
        let (all, own) = (shares.iter().sum(), shares[self.team().rank()]);
        let Some(teamwork) = &mut self.teamwork else { return all };
        shares.clone_into(&mut teamwork.split.shares);
        match teamwork.coupling {
            Coupling::Exact => all,
            Coupling::Gradients => own.max(teamwork.fewest),
            Coupling::Weights => own,
        }
    }

    /// As [`start_profile`](Self::start_profile), for a batch that the workers share evenly.
    pub fn start_profile_of_batch(&mut self, samples: usize) -> Result<()> {
        let shape = self.deal_evenly(samples);
        self.start_profile(shape)
    }

    /// The timings of this worker's part of such a batch.
    pub fn profile_of_batch(&mut self, samples: usize) -> Option<Profile> {
        let shape = self.deal_evenly(samples);
        self.profile(shape)
    }

    /// [`deal`](Self::deal)s as the loaders do, for a plan's sizes or timings.
    pub fn deal_evenly(&mut self, samples: usize) -> usize {
        self.deal(&even_shares(samples, self.team().size())).max(1)
    }

    /// Gives every worker the mean of all their weights, where each has seen `samples` since the last.
    pub fn average(&mut self, samples: &[u64]) -> Result<()> {
        let all: u64 = samples.iter().sum();
        if all > 0 {
            let weight = (samples[self.team().rank()] as f64 / all as f64) as f32;
            self.run(Pass::Average, &[(WORKER_WEIGHT, Input::F32(&[weight]))])?;
        }
        Ok(())
    }

    /// Sets how the next steps' sums travel, and returns whether that is new. The weights must be the
    /// same on all workers, or have been loaded with their private states.
    pub fn compress(&mut self, compression: Compression) -> Result<bool> {
        let Some(teamwork) = self.teamwork.as_mut().filter(|it| it.compression != compression)
        else {
            return Ok(false);
        };
        teamwork.compression = compression;
        let is_anchored =
            |it: &&Parameter| teamwork.coupling == Coupling::Weights && teamwork.compresses(it);
        for parameter in self.parameters.iter().filter(is_anchored) {
            let anchor = anchor_of(parameter);
            if !self.engine.has_state(&anchor.name) {
                let values = self.engine.state(&parameter.name)?.to_vec();
                self.engine.set_state(&anchor.name, &anchor.shape, &values)?;
            }
        }
        Ok(true)
    }

    /// The shape in which to score `own` samples. Where weights are sharded, that takes all workers,
    /// each with its own samples.
    pub fn scoring_shape(&mut self, own: usize) -> Result<usize> {
        if !self.is_sharded() {
            return Ok(own);
        }
        let shares = gather_one(self.team(), own)?;
        Ok(self.deal(&shares))
    }

    /// Lends this worker's weights to those that are still scoring, until all have ended.
    pub fn help_scoring(&mut self, with_loss: bool) -> Result<()> {
        while let shape @ 1.. = self.scoring_shape(0)? {
            self.run(if with_loss { Pass::Evaluate(shape) } else { Pass::Infer(shape) }, &[])?;
        }
        Ok(())
    }
}

impl<S> Learner<S> {
    /// The workers that it is one of.
    pub fn team(&self) -> &Team {
        self.engine.team()
    }

    /// How closely their steps are tied.
    pub fn coupling(&self) -> Coupling {
        self.teamwork.as_ref().map_or(Coupling::Exact, |it| it.coupling)
    }

    /// Whether some worker lacks some of a weight, so that none can run the model alone.
    pub fn is_sharded(&self) -> bool {
        self.teamwork.as_ref().is_some_and(|it| it.is_sharded)
    }
}

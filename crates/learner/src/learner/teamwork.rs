//! A learner as one of several workers: how its graphs are split, and what the workers sum.

use shardwise_comm::Compression;
use shardwise_graph::ops::{Moments, Share};
use shardwise_graph::{Expr, Graph, Program};
use shardwise_nn::{Init, Layout, Mode, Net, Parameter};
use shardwise_runtime::split::{Sharding, Split};
use shardwise_runtime::{Input, Team};

use super::Learner;
use super::plans::Pass;
use super::split::samples_in;
use super::states::gradient_name;
use crate::strategy::{Explanation, Strategy};
use crate::team::even_shares;
use crate::{BatchShape, Coupling, Error, Result};

/// The input with this worker's weight in a mean over all workers.
pub(super) const WORKER_WEIGHT: &str = "worker_weight";
/// Smaller tensors are sent whole. They are few of the bytes, and every value of a bias matters.
const LEAST_COMPRESSED: usize = 1024;

pub(super) struct Teamwork {
    pub coupling: Coupling,
    /// Its shares are those of the step that settled where the states lie.
    pub split: Split,
    /// Each worker's samples in the next calls, or nothing if they share them evenly.
    pub shares: Vec<usize>,
    pub compression: Compression,
    /// Whether some worker lacks some of a weight, so that none can run the model alone.
    pub is_sharded: bool,
    /// Whether worker 0 is at work alone, while the others wait to send it their states.
    pub is_serving: bool,
    /// The fewest samples that a step takes.
    pub fewest: usize,
}

impl Teamwork {
    pub fn new(coupling: Coupling, split: Split, compression: Compression) -> Self {
        let shares = Vec::new();
        Self {
            coupling,
            split,
            shares,
            compression,
            is_sharded: false,
            is_serving: false,
            fewest: 1,
        }
    }

    /// Whether the graph of `pass` is of a whole batch, whose samples the workers divide.
    pub fn divides<S>(&self, pass: &Pass<S>) -> bool {
        let is_own = matches!(pass, Pass::EvaluateOwn(_) | Pass::InferOwn(_));
        let has_samples = !matches!(pass, Pass::ApplyGradients | Pass::AverageWeights);
        self.coupling == Coupling::Exact && has_samples && !is_own
    }

    /// How `graph`, which is of `pass`, is split, unless each worker runs its own. With no `shares`,
    /// the samples are divided evenly.
    pub fn split_for<S>(
        &self,
        pass: &Pass<S>,
        shares: &[usize],
        graph: &Graph,
    ) -> Result<Option<Split>> {
        let workers = self.split.shares.len();
        if self.divides(pass) {
            let shares = match shares {
                [] => even_shares(samples_in(&graph.finish()?, &self.split.by_sample)?, workers),
                given => given.into(),
            };
            return Ok(Some(Split { shares, ..self.split.clone() }));
        }
        let Split { by_sample, strategy, .. } = &self.split;
        if matches!(pass, Pass::EvaluateOwn(_) | Pass::InferOwn(_)) && strategy.micro_batches > 1 {
            let mut alone = Split { by_sample: by_sample.clone(), ..Split::default() };
            alone.shares = vec![samples_in(&graph.finish()?, by_sample)?];
            alone.strategy.micro_batches = strategy.micro_batches;
            return Ok(Some(alone));
        }
        // Every worker has the whole graph, and only what it marks as shared is summed.
        let replicated = || Split { shares: vec![0; workers], ..Split::default() };
        Ok(match (pass, self.coupling) {
            (Pass::Evaluate(_) | Pass::Infer(_) | Pass::EvaluateOwn(_) | Pass::InferOwn(_), _) => {
                None
            }
            (Pass::AverageWeights, _) | (_, Coupling::Gradients) => Some(replicated()),
            (_, Coupling::Exact) => Some(self.split.clone()),
            (_, Coupling::Weights) => None,
        })
    }

    /// Has every worker keep all of any of `parameters` that no plan has placed. Such a one may have been
    /// drawn or loaded already, so a later plan cannot choose where it lies.
    pub fn replicate_unplaced(&mut self, parameters: &[Parameter]) {
        let Split { shares, states, unsummed, .. } = &mut self.split;
        for Parameter { name, shape, .. } in parameters {
            if !states.contains_key(name) {
                states.insert(name.clone(), Sharding::replicated(shape, shares.len()));
                unsummed.insert(gradient_name(name), name.clone());
            }
        }
    }

    /// This worker's weight in a mean over the samples of all.
    pub fn weight(&self, team: &Team) -> f32 {
        match self.shares.get(team.rank()) {
            Some(&own) => own as f32 / self.shares.iter().sum::<usize>() as f32,
            None => 1.0 / team.size() as f32,
        }
    }

    /// Whether gradients are marked as [`shared`](Self::shared) on their way to the update.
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
        for buffer in buffers.filter(|it| it.layout != Layout::Counter && !it.is_frozen()) {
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

/// What compression has left out so far, which joins the next gradient: the error feedback of Seide
/// et al., "1-Bit Stochastic Gradient Descent" (2014).
pub(super) fn feedback_of(parameter: &Parameter) -> Parameter {
    companion(parameter, "feedback")
}

/// The last mean of the workers' weights.
pub(super) fn anchor_of(parameter: &Parameter) -> Parameter {
    companion(parameter, "last_mean")
}

impl<S: BatchShape> Learner<S> {
    /// The first of the batch norms that get the fewest values in a channel from one sample, and how
    /// many those are. A batch must give it two values, and with under four its gradients explode.
    pub fn smallest_batch_norm(&self) -> Option<(String, usize)> {
        let pair = S::new(2, self.shape.sizes()[1]);
        self.smallest_batch_norm_at(pair).map(|(layer, values)| (layer, values / 2))
    }

    /// The fewest samples that a step takes.
    pub fn fewest_samples(&self) -> usize {
        if matches!(self.smallest_batch_norm(), Some((_, 1))) { 2 } else { 1 }
    }
}

impl<S: Copy + PartialEq> Learner<S> {
    /// The first of the batch norms that get the fewest values in a channel, and how many those are.
    pub(super) fn smallest_batch_norm_at(&self, shape: S) -> Option<(String, usize)> {
        let graph = Graph::new();
        Net::build(&graph, Mode::Training, |net| (self.model)(net, shape, false));
        let program = graph.finish().ok()?;
        let norms = program.nodes.iter().filter(|node| node.op.is::<Moments>());
        let sizes = norms.map(|node| {
            let input = program.ty(node.inputs[0]);
            (node.origin.layer.to_string(), input.elements() / input.columns())
        });
        sizes.min_by_key(|(_, values)| *values)
    }

    /// The whole step on `shape`, as it would be recorded for a team.
    pub(super) fn step_program(&mut self, shape: S, compression: Compression) -> Result<Program> {
        let teamwork = Teamwork::new(Coupling::Exact, Split::default(), compression);
        let own = self.teamwork.replace(teamwork);
        let recorded = self.record(Pass::Step(shape));
        self.teamwork = own;
        Ok(recorded?.finish()?)
    }

    /// Gives each worker so many of the samples in the calls from now on, in the order of ranks and in
    /// place of an even [`share`](Self::share). Some may have none. An empty list evens them again.
    ///
    /// Returns the samples that this worker's shape must then have: all of them, or its own unless the
    /// [`Coupling`] is exact. Under [`Coupling::Gradients`] a worker with none still runs the
    /// model, on the [fewest](Learner::fewest_samples) that it can, which count for nothing.
    pub fn set_shares(&mut self, shares: &[usize]) -> Result<usize> {
        let (workers, all) = (self.team().size(), shares.iter().sum());
        if !shares.is_empty() && shares.len() != workers {
            return Err(Error::Usage(format!(
                "{shares:?} are not the shares of {workers} workers"
            )));
        }
        let own = shares.get(self.team().rank()).copied().unwrap_or(0);
        let Some(teamwork) = &mut self.teamwork else { return Ok(all) };
        shares.clone_into(&mut teamwork.shares);
        Ok(match teamwork.coupling {
            Coupling::Exact => all,
            Coupling::Gradients => own.max(teamwork.fewest),
            Coupling::Weights => own,
        })
    }

    /// Under [`Coupling::Weights`], gives every worker the mean of all their weights. Each counts by
    /// the `samples` that it has trained on since the last mean, in the order of ranks.
    pub fn average_weights(&mut self, samples: &[u64]) -> Result<()> {
        let (workers, all) = (self.team().size(), samples.iter().sum::<u64>());
        if samples.len() != workers {
            return Err(Error::Usage(format!(
                "{samples:?} are not the samples of {workers} workers"
            )));
        }
        // Under any other coupling the weights are the same already.
        if all > 0 && self.coupling() == Coupling::Weights {
            let weight = (samples[self.team().rank()] as f64 / all as f64) as f32;
            self.run(Pass::AverageWeights, &[(WORKER_WEIGHT, Input::F32(&[weight]))])?;
        }
        Ok(())
    }

    /// Changes how the sums of the next steps travel, as for a warm-up, and returns the setting
    /// before. Under [`Coupling::Weights`], turn it on only while all have the same weights.
    pub fn set_compression(&mut self, compression: Compression) -> Result<Compression> {
        let Some(teamwork) = &mut self.teamwork else { return Ok(compression) };
        if teamwork.compression == compression {
            return Ok(compression);
        }
        check_compression(compression)?;
        let before = std::mem::replace(&mut teamwork.compression, compression);
        self.anchor_weights().map(|()| before)
    }

    /// Compressed averaging sends the change since the last mean, so it needs a first one.
    pub(super) fn anchor_weights(&mut self) -> Result<()> {
        let Some(teamwork) = self.teamwork.as_ref().filter(|it| it.coupling == Coupling::Weights)
        else {
            return Ok(());
        };
        for parameter in self.parameters.iter().filter(|it| teamwork.compresses(it)) {
            let anchor = anchor_of(parameter);
            if self.engine.has_state(&parameter.name) && !self.engine.has_state(&anchor.name) {
                let values = self.engine.state(&parameter.name)?.to_vec();
                self.engine.set_state(&anchor.name, &anchor.shape, &values)?;
            }
        }
        Ok(())
    }
}

pub(super) fn check_compression(compression: Compression) -> Result<()> {
    let parsed = compression.to_string().parse::<Compression>();
    parsed.map(drop).map_err(|cause| Error::Usage(cause.to_string()))
}

impl<S> Learner<S> {
    /// The workers of its engine.
    pub fn team(&self) -> &Team {
        self.engine.team()
    }

    /// This worker's even share of every batch: for a loader's options, or to cut a batch by hand. It
    /// is the whole, unless the learner is split over several.
    pub fn share(&self) -> shardwise_data::Share {
        match self.teamwork {
            Some(_) => {
                shardwise_data::Share { rank: self.team().rank(), workers: self.team().size() }
            }
            None => shardwise_data::Share::WHOLE,
        }
    }

    /// How its layers are split. That is what the search chose, if there was one.
    pub fn strategy(&self) -> &Strategy {
        &self.strategy
    }

    /// On worker 0, the predicted costs by which a search chose the [`strategy`](Self::strategy).
    pub fn explanation(&self) -> Option<&Explanation> {
        self.explanation.as_ref()
    }

    /// How closely the workers' steps are tied.
    pub fn coupling(&self) -> Coupling {
        self.teamwork.as_ref().map_or(Coupling::Exact, |it| it.coupling)
    }

    /// Whether some worker lacks some of a weight, so that none can run the model alone.
    pub fn is_sharded(&self) -> bool {
        self.teamwork.as_ref().is_some_and(|it| it.is_sharded)
    }
}

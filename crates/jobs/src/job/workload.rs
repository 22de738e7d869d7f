//! All that a worker holds in memory while it trains.

use shardwise_comm::Compression;
use shardwise_data::Split;
use shardwise_learner::{Coupling, Pass};

use super::recorder::MOST_PARAMETERS_GATHERED;
use crate::memory::{BatchSizes, Footprint, Job, Loading, Needs};
use crate::run::WorkerSettings;
use crate::task::{BatchDivider, Model, Parts, TaskData};
use crate::team::even_shares;
use crate::{Learner, Result};

/// The data that a run goes through.
#[derive(Clone, Copy)]
pub(super) struct Epochs<'a> {
    pub task: &'a dyn TaskData,
    pub loaders: usize,
}

pub(super) struct Workload<'a> {
    pub model: &'a Model,
    pub parts: Parts,
    pub teamwork: &'a WorkerSettings,
    pub epochs: Option<Epochs<'a>>,
}

pub(super) struct Demand {
    pub needs: Needs,
    pub loader_bytes: u64,
}

impl Workload<'_> {
    /// The memory that is left for the plans of `learner`, which has yet to join its team.
    pub fn plan_bytes(&self, learner: &mut Learner) -> u64 {
        self.with_job(BatchSizes::up_to(self.parts.batch_size), |job| job.plan_bytes(learner))
    }

    /// Refuses a batch size that does not fit. `learner` has joined its team.
    pub fn check(&self, learner: &mut Learner) -> Result<Demand> {
        let Parts { batch_size, most } = self.parts;
        // Workers that share the weights may be more than the samples.
        let multiple = most * if learner.is_sharded() { 1 } else { self.teamwork.workers };
        let least = match learner.fewest_samples() {
            1 => 1,
            fewest => fewest * most * self.teamwork.normalising_groups(),
        };
        let needs = self.with_job(BatchSizes { wanted: batch_size, multiple, least }, |job| {
            job.check(learner)
        })?;
        Ok(Demand { needs, loader_bytes: self.loader_bytes(self.parts) })
    }

    fn with_job<T>(&self, sizes: BatchSizes, work: impl FnOnce(Job) -> T) -> T {
        let parts = |batch_size| Parts { batch_size, ..self.parts };
        work(Job {
            model: self.model,
            sizes,
            limit: self.teamwork.memory.map(|gigabytes| (gigabytes * 1e9) as u64),
            saves: self.epochs.is_some(),
            loaders: &|size| self.loader_bytes(parts(size)),
            plans: &|learner, size| self.plans(learner, parts(size)),
        })
    }

    /// The samples that a worker validates together.
    fn scoring_batch(&self, parts: Parts, task: &dyn TaskData) -> usize {
        parts.size().div_ceil(self.teamwork.workers).min(task.len(Split::Validation))
    }

    fn loader_bytes(&self, parts: Parts) -> u64 {
        let shares = parts.shares(parts.batch_size, self.teamwork.workers);
        let own = shares.into_iter().max().unwrap_or(0);
        let Some(Epochs { task, loaders }) = self.epochs else {
            return self.model.batch_bytes(own);
        };
        let training = Loading { threads: loaders, decoding_bytes: task.decoding_bytes() };
        // The training loader keeps its memory while another validates.
        let scored = self.scoring_batch(parts, task);
        let threads = loaders.min(task.len(Split::Validation).div_ceil(scored.max(1)));
        let validation = Loading { threads, ..training };
        // This thread decodes the report's pictures, and the allocator keeps what others have freed.
        let pictures = if threads > 0 { training.decoding_bytes } else { 0 };
        let others = validation.bytes(self.model, scored) + pictures;
        training.bytes(self.model, own).saturating_add(others)
    }

    fn plans(&self, learner: &mut Learner, parts: Parts) -> Result<Footprint> {
        let (divider, workers) = (BatchDivider::new(parts, learner), self.teamwork.workers);
        let last = self.epochs.map(|it| it.task.len(Split::Train) % parts.batch_size);
        let divided = |len| {
            let mut shares = parts.shares(len, workers);
            divider.skip_too_few(&mut shares);
            divider.divide(&shares)
        };
        let mut footprint = Footprint::default();
        for len in [parts.batch_size].into_iter().chain(last) {
            add_step(learner, self.model, &divided(len), parts.count() > 1, &mut footprint)?;
        }
        footprint.beside_bytes += self.sparse_bytes(learner);
        if let Some(Epochs { task, .. }) = self.epochs {
            if let scored @ 1.. = self.scoring_batch(parts, task) {
                let all = share_evenly(learner, scored * workers)?;
                let shape = if learner.is_sharded() { all } else { scored };
                footprint.add(self.model.scoring_plan(learner, shape)?);
            }
            self.add_examples(learner, &mut footprint)?;
        }
        Ok(footprint)
    }

    /// What the report's examples take. Where weights are sharded, a second engine makes them.
    fn add_examples(&self, learner: &Learner, footprint: &mut Footprint) -> Result<()> {
        if !self.model.kind().has_examples {
            return Ok(());
        }
        let decoding = self.model.example_plan(learner)?;
        let parameters: u64 = learner.parameters().iter().map(|it| it.elements() as u64).sum();
        if !learner.is_sharded() {
            decoding.iter().for_each(|plan| footprint.add(plan));
        } else if parameters <= MOST_PARAMETERS_GATHERED {
            let weights = parameters * size_of::<f32>() as u64;
            footprint.beside_bytes += decoding.map_or(weights, |plan| plan.memory_bytes() as u64);
        }
        Ok(())
    }

    /// A sparse sum ranks a tensor's values, and gathers an index and a value for each one that any
    /// worker sends.
    fn sparse_bytes(&self, learner: &Learner) -> u64 {
        let WorkerSettings { workers, compress, .. } = *self.teamwork;
        // A warm-up sends the most.
        let warm_up = [0, 1].map(|step| self.teamwork.compression_at(step, 40));
        let share = |compression| match compression {
            Compression::Threshold(_) => 1.0,
            Compression::TopK(fraction) => fraction,
            _ => 0.0,
        };
        let sent = warm_up.into_iter().chain([compress]).map(share).fold(0.0, f64::max);
        let largest = learner.trainable().map(|it| it.elements()).max().unwrap_or(0) as f64;
        if workers > 1 && sent > 0.0 {
            (largest * (4.0 + 8.0 * sent * workers as f64)) as u64
        } else {
            0
        }
    }
}

/// Adds the plans of a step, given the workers' shares of each of its `parts`. The learner keeps them
/// for the steps to come.
fn add_step(
    learner: &mut Learner,
    model: &Model,
    parts: &[Vec<usize>],
    accumulates: bool,
    footprint: &mut Footprint,
) -> Result<()> {
    let mut parts: Vec<_> = parts.iter().filter(|it| it.iter().any(|&own| own > 0)).collect();
    parts.dedup();
    for (index, shares) in parts.into_iter().enumerate() {
        let samples @ 1.. = learner.set_shares(shares)? else { continue };
        let shape = model.shape(samples);
        let pass = if accumulates { Pass::AccumulateGradients } else { Pass::Step };
        footprint.add(learner.plan(pass(shape))?);
        if accumulates && index == 0 {
            footprint.add(learner.plan(Pass::ComputeGradients(shape))?);
        }
    }
    if accumulates {
        footprint.add(learner.plan(Pass::ApplyGradients)?);
    }
    if learner.coupling() == Coupling::Weights {
        footprint.add(learner.plan(Pass::AverageWeights)?);
    }
    Ok(())
}

/// Divides `samples` as the loaders do, and returns those of this worker's shape, for a plan's sizes or timings.
pub(super) fn share_evenly(learner: &mut Learner, samples: usize) -> Result<usize> {
    Ok(learner.set_shares(&even_shares(samples, learner.team().size()))?.max(1))
}

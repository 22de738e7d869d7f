//! Fits the net to the replay buffer.

use std::sync::Arc;

use super::Settings;
use super::replay::Replay;
use super::sample::Batch;
use crate::library::{Learner, LearnerOptions, Optimizer, Parameter, Precision, Team, agree};
use crate::net::{Compute, Model, forward, loss};
use crate::rules::Symmetry;
use crate::{Error, Result};

/// Samples in a step, over all workers, unless that leaves each fewer than [`LEAST_SHARE`].
const BATCH: usize = 256;
/// Batch norm takes its statistics from a worker's own samples.
const LEAST_SHARE: usize = 32;
/// How often a sample is drawn, on average.
const REUSE: usize = 3;
const PEAK_RATE: f64 = 3e-3;
const WARM_UP_STEPS: f64 = 30.0;

/// A net that has been trained, with the mean losses of its policy and its value.
pub struct Candidate {
    pub model: Arc<Model>,
    pub losses: [f32; 2],
}

pub struct Trainer {
    pub learner: Learner,
    settings: Settings,
    parameters: Vec<Parameter>,
    /// Each worker's samples in a step.
    share: usize,
}

impl Trainer {
    pub fn new(settings: &Settings, compute: &Compute, precision: Precision) -> Result<Self> {
        let mut optimizer = Optimizer::adamw(PEAK_RATE);
        optimizer.weight_decay = 0.05;
        let mut options = LearnerOptions::new(optimizer, 0);
        (options.seed, options.precision) = (settings.seed, precision);
        options.engine = compute.engine(compute.threads());
        let (shape, size) = (settings.net, settings.size);
        let share = BATCH.div_ceil(compute.team.size()).max(LEAST_SHARE);
        let learner = Learner::new(
            move |net, boards| forward(net, shape, size, boards),
            loss,
            share,
            options,
        )?;
        Ok(Self {
            learner,
            settings: settings.clone(),
            parameters: Model::parameters(shape),
            share,
        })
    }

    /// The net as it stands.
    pub fn model(&self) -> Result<Arc<Model>> {
        Ok(self.model_of(&self.weights()?))
    }

    /// Trains in proportion to `fresh` new samples, when `progress` of the run has gone by. The
    /// candidate is the mean of the later steps' weights, which plays better than the last step's.
    /// None if any worker says `should_stop`.
    pub fn train(
        &mut self,
        replay: &Replay,
        (fresh, progress): (usize, f64),
        team: &Team,
        rng: &mut fastrand::Rng,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<Option<Candidate>> {
        let steps = (fresh * REUSE).div_ceil(self.share * team.size()).max(1);
        let (mut mean, mut losses) = (self.share_weights(team)?, [0.0; 2]);
        for step in 0..steps {
            if team.gather(&[u8::from(should_stop())])?.concat().contains(&1) {
                return Ok(None);
            }
            let mut batch = Batch::default();
            for _ in 0..self.share {
                batch.push(replay.draw(rng), self.settings.size, Symmetry::random(rng));
            }
            self.learner.set_learning_rate(learning_rate(self.learner.steps(), progress));
            let own = self.step(&batch, team)?;
            losses = [0, 1].map(|it| losses[it] + own[it] / steps as f32);
            if let Some(earlier) = step.checked_sub(steps / 3) {
                let weight = 1.0 / (earlier + 1) as f32;
                mean.iter_mut()
                    .zip(self.weights()?)
                    .for_each(|(mean, it)| *mean += weight * (it - *mean));
            }
        }
        team.broadcast(&mut mean)?;
        if mean.iter().any(|it| !it.is_finite()) {
            return agree(
                team,
                Err(Error::Failed("training diverged; try --precision f32".into())),
            );
        }
        Ok(Some(Candidate { model: self.model_of(&mean), losses }))
    }

    /// Only worker 0 has the optimiser's state, so it updates for all.
    fn step(&mut self, batch: &Batch, team: &Team) -> Result<[f32; 2]> {
        let outputs = match team.size() {
            1 => self.learner.step(self.share, &batch.inputs())?,
            _ => self.learner.compute_gradients(self.share, &batch.inputs())?,
        };
        let read = |name| outputs.get(name).map(|it| it[0]);
        let losses = [read("policy_loss")?, read("value_loss")?];
        if team.size() > 1 {
            let trained = || self.parameters.iter().filter(|it| it.trainable);
            let mut gradients = Vec::new();
            for parameter in trained() {
                gradients.extend(
                    self.learner
                        .gradient(&parameter.name)?
                        .iter()
                        .map(|it| it / team.size() as f32),
                );
            }
            team.sum(&mut gradients)?;
            if team.rank() == 0 {
                for (parameter, values) in cut(trained(), &gradients) {
                    self.learner.set_gradient(&parameter.name, values)?;
                }
                self.learner.apply_gradients()?;
            }
            self.share_weights(team)?;
        }
        Ok(losses)
    }

    /// Gives every worker the weights of worker 0, and returns them.
    fn share_weights(&mut self, team: &Team) -> Result<Vec<f32>> {
        let mut weights = self.weights()?;
        team.broadcast(&mut weights)?;
        if team.rank() > 0 {
            for (parameter, values) in cut(self.parameters.iter(), &weights) {
                self.learner.set_parameter(&parameter.name, values)?;
            }
        }
        Ok(weights)
    }

    fn weights(&self) -> Result<Vec<f32>> {
        let tensors = self.parameters.iter().map(|it| self.learner.parameter(&it.name));
        Ok(tensors.collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// The net whose tensors lie one after the other in `weights`.
    pub fn model_of(&self, weights: &[f32]) -> Arc<Model> {
        let tensors = cut(self.parameters.iter(), weights).map(|(_, values)| values.into());
        Model::new(self.settings.net, tensors.collect())
    }
}

/// It falls with the steps, however long the run, and once more towards the run's end.
fn learning_rate(steps: u64, progress: f64) -> f64 {
    let warmth = ((steps + 1) as f64 / WARM_UP_STEPS).min(1.0);
    let ending = ((1.0 - progress) / 0.3).clamp(0.15, 1.0);
    PEAK_RATE * warmth * ending / (1.0 + steps as f64 / 2000.0).sqrt()
}

fn cut<'a>(
    parameters: impl Iterator<Item = &'a Parameter>,
    mut values: &'a [f32],
) -> impl Iterator<Item = (&'a Parameter, &'a [f32])> {
    parameters
        .map(move |it| (it, values.split_off(..it.elements()).expect("they hold every tensor")))
}

//! Fits the net to the replay buffer.

use super::recipe::Recipe;
use super::replay::Replay;
use super::{Settings, nnue, resnet};
use crate::compute::Compute;
use crate::library::{
    Engine, Input, Learner, LearnerOptions, Optimizer, Parameter, Precision, Team, agree,
};
use crate::model::{Architecture, Model};
use crate::rules::Symmetry;
use crate::{Error, Result};

/// A candidate is the mean of the weights after about this many steps, evenly spaced.
const AVERAGED: usize = 24;

/// A net that has been trained, with its mean losses.
pub struct Candidate {
    pub model: Model,
    pub policy_loss: Option<f32>,
    pub value_loss: f32,
}

pub struct Trainer {
    pub learner: Learner,
    pub precision: Precision,
    settings: Settings,
    recipe: &'static Recipe,
    parameters: Vec<Parameter>,
    /// Each worker's samples in a step.
    share: usize,
}

impl Trainer {
    pub fn new(settings: &Settings, compute: &Compute) -> Result<Self> {
        let recipe = Recipe::of(settings.net);
        let mut optimizer = Optimizer::adamw(recipe.peak_rate);
        optimizer.weight_decay = recipe.weight_decay;
        let precision = match settings.net {
            // It has next to no products, which are all that bf16 makes faster.
            Architecture::Nnue => compute.precision.unwrap_or(Precision::F32),
            Architecture::Resnet(_) => compute.precision_on(&Engine::new(compute.engine(1))?),
        };
        let mut options = LearnerOptions::new(optimizer, 0);
        (options.seed, options.precision) = (settings.seed, precision);
        options.engine = compute.engine(compute.threads());
        let share = recipe.batch.div_ceil(compute.team.size()).max(recipe.least_share);
        let learner = match *settings {
            Settings { net: Architecture::Nnue, .. } => {
                Learner::new(crate::nnue::forward, crate::nnue::loss, share, options)
            }
            Settings { net: Architecture::Resnet(shape), size, .. } => Learner::new(
                move |net, boards| crate::resnet::forward(net, shape, size, boards),
                crate::resnet::loss,
                share,
                options,
            ),
        }?;
        let (settings, parameters) = (settings.clone(), settings.net.parameters());
        Ok(Self { learner, precision, settings, recipe, parameters, share })
    }

    /// The net as it stands.
    pub fn model(&self) -> Result<Model> {
        Ok(self.model_of(&self.weights()?))
    }

    /// Trains in proportion to `fresh` new samples, when `progress` of the run has gone by. The
    /// candidate is the mean of the later steps' weights, which plays better than the last step's.
    /// It is interrupted if any worker says `should_stop`.
    pub fn train(
        &mut self,
        replay: &Replay,
        (fresh, progress): (usize, f64),
        team: &Team,
        rng: &mut fastrand::Rng,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<Candidate> {
        let steps = (fresh * self.recipe.reuse).div_ceil(self.share * team.size()).max(1);
        let (later, mut averaged) = (steps / 3..steps, 0.0);
        let stride = later.len().div_ceil(AVERAGED);
        let (mut mean, mut losses) = (self.share_weights(team)?, [0.0; 2]);
        for step in 0..steps {
            if team.gather(&[u8::from(should_stop())])?.concat().contains(&1) {
                return Err(Error::Interrupted);
            }
            self.learner
                .set_learning_rate(self.recipe.learning_rate(self.learner.steps(), progress));
            // All are drawn first, so that the waits for memory overlap.
            let drawn: Vec<_> = (0..self.share).map(|_| replay.draw(rng)).collect();
            let (drawn, size) = (drawn.concat(), self.settings.size);
            let samples =
                drawn.chunks(self.recipe.sample_bytes).map(|it| (it, Symmetry::random(rng)));
            let own = if self.settings.net == Architecture::Nnue {
                let mut batch = crate::nnue::Batch::default();
                samples.for_each(|(it, symmetry)| nnue::push(&mut batch, it, size, symmetry));
                self.step(&batch.inputs(), team)?
            } else {
                let mut batch = resnet::Batch::default();
                samples.for_each(|(it, symmetry)| batch.push(it, size, symmetry));
                self.step(&batch.inputs(), team)?
            };
            losses = [0, 1].map(|it| losses[it] + own[it] / steps as f32);
            if later.contains(&step) && (steps - 1 - step).is_multiple_of(stride) {
                averaged += 1.0;
                mean.iter_mut()
                    .zip(self.weights()?)
                    .for_each(|(mean, it)| *mean += (it - *mean) / averaged);
            }
        }
        team.broadcast(&mut mean)?;
        if mean.iter().any(|it| !it.is_finite()) {
            return agree(
                team,
                Err(Error::Failed("training diverged; try --precision f32".into())),
            );
        }
        let policy_loss = (self.settings.net != Architecture::Nnue).then_some(losses[0]);
        Ok(Candidate { model: self.model_of(&mean), policy_loss, value_loss: losses[1] })
    }

    /// Only worker 0 has the optimiser's state, so it updates for all.
    fn step(&mut self, inputs: &[(&str, Input<'_>)], team: &Team) -> Result<[f32; 2]> {
        let outputs = match team.size() {
            1 => self.learner.step(self.share, inputs)?,
            _ => self.learner.compute_gradients(self.share, inputs)?,
        };
        let read = |name| outputs.get(name).map(|it| it[0]);
        let losses = [read("policy_loss").unwrap_or(0.0), read("value_loss")?];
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
    fn model_of(&self, weights: &[f32]) -> Model {
        let tensors = cut(self.parameters.iter(), weights).map(|(_, values)| values.into());
        Model::new(self.settings.net, tensors.collect())
    }
}

fn cut<'a>(
    parameters: impl Iterator<Item = &'a Parameter>,
    mut values: &'a [f32],
) -> impl Iterator<Item = (&'a Parameter, &'a [f32])> {
    parameters
        .map(move |it| (it, values.split_off(..it.elements()).expect("they hold every tensor")))
}

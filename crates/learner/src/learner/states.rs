//! Reading and setting what a learner has learnt.

use shardwise_nn::Parameter;

use super::Learner;
use super::shards::select;
use crate::{Coupling, Error, Result};

pub(super) fn gradient_name(parameter: &str) -> String {
    format!("{parameter}.grad")
}

impl<S: Copy + PartialEq> Learner<S> {
    /// The model's parameters and buffers, in the order of their first use.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The values of a parameter or buffer, in the graph's layout. One that a strategy has split, or
    /// that is kept in 16 bits, must be [gathered](Self::gather_parameter) instead.
    pub fn parameter(&self, name: &str) -> Result<&[f32]> {
        if self.is_sharded() && self.find(name).is_ok_and(|it| self.sharding_of(it).is_some()) {
            let cause =
                format!("`{name}` is split over the workers; have all call `gather_parameter`");
            return Err(Error::Usage(cause));
        }
        self.check_has_weights()?;
        if self.engine.has_state(name) { Ok(self.engine.state(name)?) } else { Err(unknown(name)) }
    }

    /// The whole of a parameter or buffer, under any strategy. All workers call this, and all get it.
    pub fn gather_parameter(&self, name: &str) -> Result<Vec<f32>> {
        self.check_has_weights()?;
        self.gather(name, self.find(name)?, false)
    }

    /// Replaces the values of a parameter or buffer. On a team, every worker gives the whole.
    pub fn set_parameter(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let parameter = self.find(name)?.clone();
        self.initialise()?;
        self.keep_own(name, &parameter, values, false)
    }

    /// A parameter's gradient from the last [`compute_gradients`](Self::compute_gradients), in
    /// the parameter's layout. A [`step`](Self::step) keeps none. Where workers sum their gradients,
    /// it must be [gathered](Self::gather_gradient) instead.
    pub fn gradient(&self, name: &str) -> Result<&[f32]> {
        self.check_has_gradient(name)?;
        if self.has_partial_gradients() {
            let cause = format!(
                "each worker has a part of the gradient of `{name}`; have all call `gather_gradient`"
            );
            return Err(Error::Usage(cause));
        }
        Ok(self.engine.state(&gradient_name(name))?)
    }

    /// The whole of a gradient, under any strategy. All workers call this, and all get it.
    pub fn gather_gradient(&self, name: &str) -> Result<Vec<f32>> {
        self.check_has_gradient(name)?;
        self.gather(&gradient_name(name), self.find(name)?, self.has_partial_gradients())
    }

    /// Replaces the gradient that [`apply_gradients`](Self::apply_gradients) will use. On a team,
    /// every worker gives the whole.
    pub fn set_gradient(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let (parameter, state) = (self.find(name)?.clone(), gradient_name(name));
        self.initialise()?;
        self.keep_own(&state, &parameter, values, self.has_partial_gradients())?;
        // A worker that holds none of it must know of it too.
        if let Some(layout) = self.sharding_of(&parameter).cloned()
            && let Some(teamwork) = &mut self.teamwork
        {
            teamwork.split.states.entry(state).or_insert(layout);
        }
        Ok(())
    }

    /// Whether kept gradients are partial sums, which meet only in the update.
    fn has_partial_gradients(&self) -> bool {
        self.share().workers > 1 && self.coupling() != Coupling::Weights
    }

    pub(super) fn has_gradient(&self, name: &str) -> bool {
        self.exists(&gradient_name(name))
    }

    fn check_has_gradient(&self, name: &str) -> Result<()> {
        let cause = || format!("`{name}` has no gradient: none was computed or set for it");
        if self.has_gradient(name) { Ok(()) } else { Err(Error::Usage(cause())) }
    }

    pub(super) fn has_weights(&self) -> bool {
        self.initialised > 0
    }

    pub(super) fn check_has_weights(&self) -> Result<()> {
        if self.has_weights() || self.parameters.is_empty() {
            return Ok(());
        }
        Err(Error::Usage("the learner has no weights yet; load them, or call `initialise`".into()))
    }

    /// Stops training the parameter `name`, or every parameter within the layer `name`. Running
    /// statistics still move.
    pub fn freeze(&mut self, name: &str) -> Result<()> {
        let within = self.parameters.iter_mut().filter(|it| it.name == name || it.is_in(name));
        if within.map(|parameter| parameter.trainable = false).count() == 0 {
            return Err(unknown(name));
        }
        self.plans.clear();
        Ok(())
    }

    /// The name of a tensor of the model or the optimiser that holds an infinity or a NaN, in what
    /// this worker has of it.
    pub fn first_non_finite(&self) -> Option<&str> {
        // A fold, unlike `all`, vectorises.
        let finite =
            |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
        let mut names = self.parameters.iter().chain(&self.moments).map(|it| &it.name[..]);
        names.find(|name| !self.engine.state(name).ok().is_none_or(finite))
    }

    /// Draws the parameters that have no values yet, which in a [`lazy`](Self::lazy) learner is all.
    pub fn initialise(&mut self) -> Result<()> {
        self.draw(|_| true)
    }

    /// Every worker draws the same tensors, whatever it keeps of them.
    pub(super) fn draw(&mut self, is_wanted: impl Fn(&Parameter) -> bool) -> Result<()> {
        if self.initialised == self.parameters.len() {
            return Ok(());
        }
        for index in self.initialised..self.parameters.len() {
            let parameter = self.parameters[index].clone();
            if is_wanted(&parameter) && !self.engine.has_state(&parameter.name) {
                let values = parameter.initial_values(&mut self.generator);
                self.set_own(&parameter, |runs| Ok(select(values, runs)))?;
            }
        }
        self.initialised = self.parameters.len();
        self.anchor_weights()
    }

    pub(super) fn find(&self, name: &str) -> Result<&Parameter> {
        self.parameters.iter().find(|parameter| parameter.name == name).ok_or_else(|| unknown(name))
    }
}

fn unknown(name: &str) -> Error {
    Error::Usage(format!("the model has no `{name}`; `parameters` lists what it has"))
}

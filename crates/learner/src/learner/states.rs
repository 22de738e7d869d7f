//! Reading, setting, saving and loading what a learner has learnt.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use shardwise_nn::{Parameter, WeightFile, stream_weights};

use super::Learner;
use super::shards::select;
use crate::{Coupling, Error, Result, files};

pub(super) fn gradient_name(parameter: &str) -> String {
    format!("{parameter}.grad")
}

impl<S: Copy + PartialEq> Learner<S> {
    /// The model's parameters and buffers, in the order of their first use.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The values of a parameter or buffer, in the graph's layout. One that a strategy has split must
    /// be [gathered](Self::gather_parameter) instead.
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
        self.teamwork.is_some() && self.coupling() != Coupling::Weights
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

    fn check_has_weights(&self) -> Result<()> {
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

    /// Writes the parameters and buffers as a safetensors file that PyTorch loads. An earlier
    /// file is replaced only once the new one is whole.
    ///
    /// On a team all workers call this, and worker 0 writes whole tensors. So any number of workers
    /// can load the file, under any strategy.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save(path.as_ref(), &self.parameters)
    }

    /// What [`save_weights`](Self::save_weights) saves, for `run::Folder::write`. On a team only
    /// worker 0's `writer` gets it.
    pub fn write_weights(&self, writer: &mut dyn Write) -> io::Result<()> {
        self.write_for_all(writer, &self.parameters, None)
    }

    /// Loads a safetensors file that holds exactly this model's tensors, apart from those in
    /// `except_layer`, which keep or get their first values. On a team, each worker reads its own
    /// part.
    pub fn load_weights(
        &mut self,
        path: impl AsRef<Path>,
        except_layer: Option<&str>,
    ) -> Result<()> {
        self.load(&WeightFile::open(path)?, &self.parameters.clone(), except_layer)
    }

    /// As [`load_weights`](Self::load_weights), of a file that is open.
    pub fn load_weight_file(&mut self, file: &WeightFile) -> Result<()> {
        self.load(file, &self.parameters.clone(), None)
    }

    /// As [`save_weights`](Self::save_weights), with the optimiser's state too. That and
    /// [`steps`](Self::steps) are all that it takes to go on exactly, unless workers have
    /// [private states](Self::has_private_state).
    pub fn save_state(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save(path.as_ref(), &self.whole_state())
    }

    /// What [`save_state`](Self::save_state) saves, for `run::Folder::write`. On a team only
    /// worker 0's `writer` gets it.
    pub fn write_state(&self, writer: &mut dyn Write) -> io::Result<()> {
        self.write_for_all(writer, &self.whole_state(), None)
    }

    /// Loads what [`save_state`](Self::save_state) wrote after `steps` steps.
    pub fn load_state(&mut self, path: impl AsRef<Path>, steps: u64) -> Result<()> {
        let file = WeightFile::open(&path)?;
        // A moment that no step has touched yet is not in the file, and is zero.
        let (saved, untouched): (Vec<_>, Vec<_>) =
            self.moments.iter().cloned().partition(|it| file.shape(&it.name).is_some());
        self.load(&file, &[&self.parameters[..], &saved].concat(), None)?;
        for moment in untouched {
            self.set_own(&moment, |runs| Ok(vec![0.0; runs.iter().map(Range::len).sum()]))?;
        }
        (self.steps, self.accumulated) = (steps, 0);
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
    fn draw(&mut self, is_wanted: impl Fn(&Parameter) -> bool) -> Result<()> {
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

    fn find(&self, name: &str) -> Result<&Parameter> {
        self.parameters.iter().find(|parameter| parameter.name == name).ok_or_else(|| unknown(name))
    }

    /// The parameters, and the moments that some step has touched.
    fn whole_state(&self) -> Vec<Parameter> {
        let started = self.moments.iter().filter(|it| self.exists(&it.name));
        self.parameters.iter().chain(started).cloned().collect()
    }

    fn save(&self, path: &Path, tensors: &[Parameter]) -> Result<()> {
        self.write_together(|| files::replace(path, |writer| self.write(writer, tensors, None)))
    }

    /// As [`write`](Self::write), in a call that all workers make.
    pub(super) fn write_for_all(
        &self,
        writer: &mut dyn Write,
        tensors: &[Parameter],
        worker: Option<usize>,
    ) -> io::Result<()> {
        let mut own = Ok(());
        let agreed = self.write_together(|| {
            own = self.write(writer, tensors, worker);
            own.as_ref().copied().map_err(|cause| Error::Failed(cause.to_string()))
        });
        own.and(agreed.map_err(io::Error::other))
    }

    /// Writes `tensors`: those of `worker`, or else the ones that all share.
    fn write(
        &self,
        writer: &mut dyn Write,
        tensors: &[Parameter],
        worker: Option<usize>,
    ) -> io::Result<()> {
        self.check_has_weights().map_err(io::Error::other)?;
        stream_weights(writer, tensors, |tensor, range| {
            self.elements(tensor, range, worker).map_err(io::Error::other)
        })
    }

    fn load(
        &mut self,
        file: &WeightFile,
        tensors: &[Parameter],
        except_layer: Option<&str>,
    ) -> Result<()> {
        file.check(tensors, except_layer)?;
        let is_left_out = |it: &Parameter| except_layer.is_some_and(|layer| it.is_in(layer));
        for tensor in tensors.iter().filter(|it| !is_left_out(it)) {
            self.set_own(tensor, |runs| Ok(file.read_runs(tensor, runs)?))?;
        }
        self.draw(is_left_out)
    }
}

fn unknown(name: &str) -> Error {
    Error::Usage(format!("the model has no `{name}`; `parameters` lists what it has"))
}

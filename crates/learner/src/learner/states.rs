//! Reading, setting, saving and loading what a learner has learnt.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use shardwise_nn::{Parameter, WeightFile, stream_weights};

use super::Learner;
use super::shards::select;
use crate::{Error, Result, files};

pub(super) fn gradient_name(parameter: &str) -> String {
    format!("{parameter}.grad")
}

impl<S: Copy + PartialEq> Learner<S> {
    /// The model's parameters and buffers, in the order of their first use.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The values of a parameter or buffer, in the graph's layout.
    pub fn parameter(&self, name: &str) -> Result<&[f32]> {
        if self.engine.has_state(name) { Ok(self.engine.state(name)?) } else { Err(unknown(name)) }
    }

    /// Replaces the values of a parameter or buffer.
    pub fn set_parameter(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let shape = self.shape_of(name)?;
        self.initialise()?;
        Ok(self.engine.set_state(name, &shape, values)?)
    }

    /// A parameter's gradient from the last [`compute_gradients`](Self::compute_gradients), in
    /// the parameter's layout. A [`step`](Self::step) keeps none.
    pub fn gradient(&self, name: &str) -> Result<&[f32]> {
        if !self.has_gradient(name) {
            let cause = format!("`{name}` has no gradient: none was computed or set for it");
            return Err(Error::Usage(cause));
        }
        Ok(self.engine.state(&gradient_name(name))?)
    }

    pub(super) fn has_gradient(&self, name: &str) -> bool {
        self.exists(&gradient_name(name))
    }

    /// Replaces the gradient that [`apply_gradients`](Self::apply_gradients) will use.
    pub fn set_gradient(&mut self, name: &str, values: &[f32]) -> Result<()> {
        let shape = self.shape_of(name)?;
        Ok(self.engine.set_state(&gradient_name(name), &shape, values)?)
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
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        files::replace(path.as_ref(), |writer| self.write_weights(writer))
    }

    /// What [`save_weights`](Self::save_weights) saves, for `run::Folder::write`.
    pub fn write_weights(&self, writer: &mut dyn Write) -> io::Result<()> {
        self.write(writer, &self.parameters, None)
    }

    /// Loads a safetensors file that holds exactly this model's tensors, apart from those in
    /// `except_layer`, which keep or get their first values.
    pub fn load_weights(
        &mut self,
        path: impl AsRef<Path>,
        except_layer: Option<&str>,
    ) -> Result<()> {
        self.load(&WeightFile::open(path)?, &self.parameters.clone(), except_layer)
    }

    /// As [`load_weights`](Self::load_weights), of a file that is open.
    pub fn load_file(&mut self, file: &WeightFile) -> Result<()> {
        self.load(file, &self.parameters.clone(), None)
    }

    /// As [`save_weights`](Self::save_weights), with the optimiser's state too. That and
    /// [`steps`](Self::steps) are all that it takes to go on exactly.
    pub fn save_state(&self, path: impl AsRef<Path>) -> Result<()> {
        files::replace(path.as_ref(), |writer| self.write_state(writer))
    }

    /// What [`save_state`](Self::save_state) saves, for `run::Folder::write`.
    pub fn write_state(&self, writer: &mut dyn Write) -> io::Result<()> {
        let started = self.moments.iter().filter(|it| self.exists(&it.name));
        let tensors: Vec<_> = self.parameters.iter().chain(started).cloned().collect();
        self.write(writer, &tensors, None)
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

    /// The name of a tensor of the model or the optimiser that holds an infinity or a NaN.
    pub fn first_non_finite(&self) -> Option<&str> {
        // A fold, unlike `all`, vectorises.
        let finite =
            |values: &[f32]| values.iter().fold(true, |all, value| all & value.is_finite());
        let mut names = self.parameters.iter().chain(&self.moments).map(|it| &it.name[..]);
        names.find(|name| !self.engine.state(name).ok().is_none_or(finite))
    }

    /// Draws the parameters that have no values yet.
    pub fn initialise(&mut self) -> Result<()> {
        self.draw(|_| true)
    }

    /// Every worker draws the same tensors, whatever it keeps of them.
    fn draw(&mut self, is_wanted: impl Fn(&Parameter) -> bool) -> Result<()> {
        for index in self.initialised..self.parameters.len() {
            let parameter = self.parameters[index].clone();
            if is_wanted(&parameter) && !self.engine.has_state(&parameter.name) {
                let values = parameter.initial_values(&mut self.generator);
                self.set_own(&parameter, |runs| Ok(select(values, runs)))?;
            }
        }
        self.initialised = self.parameters.len();
        Ok(())
    }

    fn shape_of(&self, name: &str) -> Result<Vec<usize>> {
        let found = self.parameters.iter().find(|parameter| parameter.name == name);
        found.map(|parameter| parameter.shape.clone()).ok_or_else(|| unknown(name))
    }

    /// Writes `tensors`: those of `worker`, or else the ones that all share.
    pub(super) fn write(
        &self,
        writer: &mut dyn Write,
        tensors: &[Parameter],
        worker: Option<usize>,
    ) -> io::Result<()> {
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

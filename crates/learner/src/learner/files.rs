//! Saving and loading what a learner has learnt.
//!
//! A file of *weights* is the whole model, as other libraries know it: any adapters are merged into it. A
//! file of what is *trained*, and one of the *state*, leave out what an adaptation has frozen.

use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use shardwise_nn::{Parameter, WeightFile, stream_weights};

use super::Learner;
use crate::{Error, Result, files};

impl<S: Copy + PartialEq> Learner<S> {
    /// Writes the parameters and buffers as a safetensors file that PyTorch loads, with any adapters merged
    /// into their weights. An earlier file is replaced only once the new one is whole.
    ///
    /// On a team all workers call this, and worker 0 writes whole tensors. So any number of workers
    /// can load the file, under any strategy.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write_together(|| files::replace(path.as_ref(), |to| self.write_merged(to, None)))
    }

    /// What [`save_weights`](Self::save_weights) saves, for `run::Folder::write`. On a team only
    /// worker 0's `writer` gets it.
    pub fn write_weights(&self, writer: &mut dyn Write) -> io::Result<()> {
        self.write_weights_as_of(writer, None)
    }

    /// As [`write_weights`](Self::write_weights), with what trains taken from an `earlier` file of
    /// [`write_trained`](Self::write_trained) or [`write_state`](Self::write_state).
    pub fn write_weights_as_of(
        &self,
        writer: &mut dyn Write,
        earlier: Option<&WeightFile>,
    ) -> io::Result<()> {
        self.for_all(|| self.write_merged(writer, earlier))
    }

    /// Writes the parameters and buffers that are not frozen, and any adapters as they are.
    pub fn write_trained(&self, writer: &mut dyn Write) -> io::Result<()> {
        self.write_for_all(writer, &self.unfrozen(), None)
    }

    /// Writes the parameters that train and all of the head, now or as of an `earlier` file, each with
    /// `prefix` before its name. That is how PEFT stores an adapter.
    pub fn write_adapter(
        &self,
        writer: &mut dyn Write,
        prefix: &str,
        earlier: Option<&WeightFile>,
    ) -> io::Result<()> {
        let head = &self.options().adaptation.head;
        let belongs = |it: &&Parameter| it.trainable || head.iter().any(|layer| it.is_in(layer));
        let mut renamed: Vec<_> = self.parameters.iter().filter(belongs).cloned().collect();
        renamed.iter_mut().for_each(|it| it.name.insert_str(0, prefix));
        self.for_all(|| {
            stream_weights(writer, &renamed, |tensor, range| {
                let own = self.find(&tensor.name[prefix.len()..]);
                own.and_then(|it| self.elements_as_of(it, range, earlier)).map_err(io::Error::other)
            })
        })
    }

    /// Loads a safetensors file that holds exactly this model's tensors, apart from adapters and those
    /// in `except_layer`, which keep or get their first values. On a team, each worker reads its own
    /// part.
    pub fn load_weights(
        &mut self,
        path: impl AsRef<Path>,
        except_layer: Option<&str>,
    ) -> Result<()> {
        self.load_whole(&WeightFile::open(path)?, except_layer)
    }

    /// As [`load_weights`](Self::load_weights), of a file that is open.
    pub fn load_weight_file(&mut self, file: &WeightFile) -> Result<()> {
        self.load_whole(file, None)
    }

    /// Loads what [`write_trained`](Self::write_trained) wrote. Any frozen weights are loaded first.
    pub fn load_trained(&mut self, file: &WeightFile) -> Result<()> {
        self.load_unfrozen(file, &[])
    }

    /// Saves what is not frozen, with the optimiser's state. That and [`steps`](Self::steps) are all that
    /// it takes to go on exactly, unless workers have [private states](Self::has_private_state).
    pub fn save_state(&self, path: impl AsRef<Path>) -> Result<()> {
        let state = self.whole_state();
        self.write_together(|| files::replace(path.as_ref(), |to| self.write(to, &state, None)))
    }

    /// What [`save_state`](Self::save_state) saves, for `run::Folder::write`. On a team only
    /// worker 0's `writer` gets it.
    pub fn write_state(&self, writer: &mut dyn Write) -> io::Result<()> {
        self.write_for_all(writer, &self.whole_state(), None)
    }

    /// Loads what [`save_state`](Self::save_state) wrote after `steps` steps. Any frozen weights are
    /// loaded first.
    pub fn load_state(&mut self, path: impl AsRef<Path>, steps: u64) -> Result<()> {
        let file = WeightFile::open(&path)?;
        // A moment that no step has touched yet is not in the file, and is zero.
        let (saved, untouched): (Vec<_>, Vec<_>) =
            self.moments.iter().cloned().partition(|it| file.shape(&it.name).is_some());
        self.load_unfrozen(&file, &saved)?;
        for moment in untouched {
            self.set_own(&moment, |runs| Ok(vec![0.0; runs.iter().map(Range::len).sum()]))?;
        }
        (self.steps, self.accumulated) = (steps, 0);
        Ok(())
    }

    fn unfrozen(&self) -> Vec<Parameter> {
        self.parameters.iter().filter(|it| !it.is_frozen()).cloned().collect()
    }

    /// Those, and the moments that some step has touched.
    fn whole_state(&self) -> Vec<Parameter> {
        let started = self.moments.iter().filter(|it| self.exists(&it.name));
        self.unfrozen().into_iter().chain(started.cloned()).collect()
    }

    /// As [`write`](Self::write), in a call that all workers make.
    pub(super) fn write_for_all(
        &self,
        writer: &mut dyn Write,
        tensors: &[Parameter],
        worker: Option<usize>,
    ) -> io::Result<()> {
        self.for_all(|| self.write(writer, tensors, worker))
    }

    /// Has worker 0 `write`, in a call that all workers make.
    fn for_all(&self, write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut own = Ok(());
        let agreed = self.write_together(|| {
            own = write();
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

    fn write_merged(&self, writer: &mut dyn Write, earlier: Option<&WeightFile>) -> io::Result<()> {
        self.check_has_weights().map_err(io::Error::other)?;
        let merged = |tensor: &Parameter, range: Range<usize>| -> Result<_> {
            let mut values = self.elements_as_of(tensor, range.clone(), earlier)?;
            if let Some([a, b]) = tensor.adapter() {
                let whole = |name: &str| {
                    self.find(name)
                        .and_then(|it| self.elements_as_of(it, 0..it.elements(), earlier))
                };
                tensor.merge([&whole(&a)?, &whole(&b)?], range, values.to_mut());
            }
            Ok(values)
        };
        let own: Vec<_> = self.parameters.iter().filter(|it| !it.is_adapter()).cloned().collect();
        stream_weights(writer, &own, |it, range| merged(it, range).map_err(io::Error::other))
    }

    fn elements_as_of(
        &self,
        tensor: &Parameter,
        range: Range<usize>,
        earlier: Option<&WeightFile>,
    ) -> Result<Cow<'_, [f32]>> {
        match earlier.filter(|_| !tensor.is_frozen()) {
            Some(file) => Ok(file.read_runs(tensor, &[range])?.into()),
            None => self.elements(tensor, range, None),
        }
    }

    fn load_whole(&mut self, file: &WeightFile, except_layer: Option<&str>) -> Result<()> {
        let is_fresh = |it: &Parameter| {
            it.is_adapter()
                || except_layer.is_some_and(|layer| it.is_in(layer) || file.lacks_below_head(it))
        };
        if let Some(Parameter { name, .. }) =
            self.parameters.iter().find(|it| it.is_frozen() && is_fresh(it))
        {
            return Err(Error::Usage(format!(
                "`{name}` starts from random values, so it must not be frozen"
            )));
        }
        let held: Vec<_> = self.parameters.iter().filter(|it| !is_fresh(it)).cloned().collect();
        file.check(&held, except_layer)?;
        held.iter().try_for_each(|tensor| self.read_own(tensor, file))?;
        self.draw(is_fresh)
    }

    fn load_unfrozen(&mut self, file: &WeightFile, moments: &[Parameter]) -> Result<()> {
        if self.parameters.iter().any(Parameter::is_frozen) {
            self.check_has_weights()?;
        }
        let tensors = [&self.unfrozen()[..], moments].concat();
        file.check(&tensors, None)?;
        tensors.iter().try_for_each(|tensor| self.read_own(tensor, file))?;
        self.draw(|_| false)
    }
}

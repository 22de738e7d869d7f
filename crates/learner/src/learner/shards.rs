//! Files hold whole tensors, and worker 0 writes them. This fetches what only others have, a piece
//! at a time, and keeps each worker's own part of what is read.

use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use shardwise_nn::{Parameter, WeightFile};
use shardwise_runtime::split::Layout;

use super::teamwork::{anchor_of, feedback_of};
use super::{Coupling, Learner};
use crate::Result;
use crate::team::agree;

/// A request's tensor when there are no more, and its worker when any holder will do.
const NONE: usize = usize::MAX;

impl<S: Copy + PartialEq> Learner<S> {
    /// Where `tensor` lies, unless every worker has all of it.
    pub(super) fn layout_of(&self, tensor: &Parameter) -> Option<&Layout> {
        let layout = self.teamwork.as_ref()?.split.states.get(&tensor.name)?;
        Some(layout).filter(|layout| !layout.is_everywhere(&tensor.shape))
    }

    /// Whether any worker has the state `name`.
    pub(super) fn exists(&self, name: &str) -> bool {
        let placed = self.teamwork.as_ref().and_then(|it| it.split.states.get(name));
        self.engine.has_state(name)
            || placed.is_some_and(|it| it.region(self.team().rank()).is_none())
    }

    /// Sets this worker's part of `tensor`. `read` gives the elements in some runs of the whole.
    pub(super) fn set_own(
        &mut self,
        tensor: &Parameter,
        read: impl FnOnce(&[Range<usize>]) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let (rank, all) = (self.team().rank(), 0..tensor.elements());
        let (shape, runs) = match self.layout_of(tensor) {
            None => (Some(tensor.shape.clone()), vec![all]),
            Some(layout) => (layout.local_shape(rank), layout.runs(rank, &tensor.shape)),
        };
        let values = read(&runs)?;
        shape.map_or(Ok(()), |shape| Ok(self.engine.set_state(&tensor.name, &shape, &values)?))
    }

    /// Runs `write` on worker 0, which may save any state meanwhile, and agrees on how it went.
    pub fn lend_states<T>(
        &mut self,
        write: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let team = self.team().clone();
        if team.rank() > 0 {
            while self.answer(self.request([NONE; 4])?)? {}
            return agree(&team, Ok(None));
        }
        let written = write(self);
        self.request([NONE; 4])?;
        agree(&team, written.map(Some))
    }

    /// The elements `range` of `tensor`: those of `worker`, or else of whoever has them.
    pub(super) fn elements(
        &self,
        tensor: &Parameter,
        range: Range<usize>,
        worker: Option<usize>,
    ) -> Result<Cow<'_, [f32]>> {
        let layout = self.layout_of(tensor);
        if layout.is_none() && worker.is_none_or(|it| it == self.team().rank()) {
            return self.stored(tensor, range);
        }
        let index = self.all_states().position(|it| it.name == tensor.name).expect("it is one");
        self.request([index, range.start, range.end, worker.unwrap_or(NONE)])?;
        let mut whole = vec![0.0; range.len()];
        for (holder, runs, stored) in self.holders(tensor, &range, worker) {
            let mut values = vec![0.0; stored.len()];
            match self.team().world().filter(|_| holder > 0) {
                Some(mut world) => world.receive(&mut values, holder)?,
                None => values.copy_from_slice(&self.stored(tensor, stored)?),
            }
            let mut values = &values[..];
            for run in runs {
                let part = values.split_off(..run.len()).expect("it has all its runs");
                whole[run.start - range.start..][..run.len()].copy_from_slice(part);
            }
        }
        Ok(whole.into())
    }

    /// The states that differ from worker to worker.
    pub fn private_states(&self) -> Vec<Parameter> {
        // Worker 0 may have had no samples yet, and so lack moments that others have.
        let own = self.parameters.iter().chain(&self.moments);
        let apart = own.clone().filter(|_| self.coupling() == Coupling::Weights).cloned();
        let others = self.all_states().skip(own.count());
        apart.chain(others.filter(|it| self.engine.has_state(&it.name))).collect()
    }

    /// Loads the private states that each worker of an earlier team saved. Another number of workers
    /// all start from their mean, and share what compression had left out.
    pub fn load_private(&mut self, files: &[PathBuf]) -> Result<()> {
        let (rank, workers) = (self.team().rank(), self.team().size());
        let own = if files.len() == workers { &files[rank..=rank] } else { files };
        let open = own.iter().map(WeightFile::open).collect::<Result<Vec<_>, _>>()?;
        let saved =
            |it: &Parameter| open.first().is_some_and(|file| file.shape(&it.name).is_some());
        let summed: Vec<_> = self.parameters.iter().map(|it| feedback_of(it).name).collect();
        // The mean is then also the last that the workers have shared.
        let anchors = self.parameters.iter().map(|it| anchor_of(it).name);
        let outdated: Vec<_> = anchors.filter(|_| files.len() != workers).collect();
        let wanted = self.all_states().filter(saved).filter(|it| !outdated.contains(&it.name));
        for tensor in wanted.collect::<Vec<_>>() {
            let mut values = open[0].read(&tensor)?;
            for file in &open[1..] {
                values.iter_mut().zip(file.read(&tensor)?).for_each(|(sum, term)| *sum += term);
            }
            if files.len() != workers {
                let count = if summed.contains(&tensor.name) { workers } else { files.len() };
                values.iter_mut().for_each(|value| *value /= count as f32);
            }
            self.engine.set_state(&tensor.name, &tensor.shape, &values)?;
        }
        Ok(())
    }

    /// Writes the [`private_states`](Self::private_states) of `worker`.
    pub fn write_private(&self, writer: &mut dyn Write, worker: usize) -> io::Result<()> {
        self.write(writer, &self.private_states(), Some(worker))
    }

    /// Every state that may be saved, in an order that all workers share.
    fn all_states(&self) -> impl Iterator<Item = Parameter> {
        let own = self.parameters.iter().chain(&self.moments).cloned();
        own.chain(self.parameters.iter().flat_map(|it| [feedback_of(it), anchor_of(it)]))
    }

    /// Worker 0's request: a tensor's index, a range of its elements, and a worker.
    fn request(&self, mut request: [usize; 4]) -> Result<[usize; 4]> {
        self.team().broadcast(&mut request)?;
        Ok(request)
    }

    /// Sends what this worker has of a request, and returns whether more may follow.
    fn answer(&self, [index, start, end, worker]: [usize; 4]) -> Result<bool> {
        let Some(tensor) = self.all_states().nth(index) else { return Ok(false) };
        let holders = self.holders(&tensor, &(start..end), Some(worker).filter(|&it| it != NONE));
        for (_, _, stored) in holders.into_iter().filter(|it| it.0 == self.team().rank()) {
            let values = self.stored(&tensor, stored)?;
            self.team().world().map(|mut world| world.send(&values, 0)).transpose()?;
        }
        Ok(true)
    }

    /// Who gives which runs of `range`, and where it stores them.
    fn holders(
        &self,
        tensor: &Parameter,
        range: &Range<usize>,
        worker: Option<usize>,
    ) -> Vec<(usize, Vec<Range<usize>>, Range<usize>)> {
        let Some(layout) = self.layout_of(tensor) else {
            return vec![(worker.unwrap_or(0), vec![range.clone()], range.clone())];
        };
        let part = |holder: usize| {
            let all = layout.runs(holder, &tensor.shape);
            let before = |edge: usize| {
                all.iter().map(|run| run.start..run.end.min(edge)).map(|it| it.len()).sum()
            };
            let within = all.iter().map(|run| run.start.max(range.start)..run.end.min(range.end));
            (
                holder,
                within.filter(|run| !run.is_empty()).collect(),
                before(range.start)..before(range.end),
            )
        };
        layout.first_holders().map(part).filter(|(_, _, stored)| !stored.is_empty()).collect()
    }

    /// A moment that no step has touched yet is zero.
    fn stored(&self, tensor: &Parameter, places: Range<usize>) -> Result<Cow<'_, [f32]>> {
        Ok(match self.engine.has_state(&tensor.name) {
            true => self.engine.state(&tensor.name)?[places].into(),
            false => vec![0.0; places.len()].into(),
        })
    }
}

/// The elements of `whole` in `runs`.
pub(super) fn select(whole: Vec<f32>, runs: &[Range<usize>]) -> Vec<f32> {
    match runs {
        [all] if all.len() == whole.len() => whole,
        _ => runs.iter().flat_map(|run| &whole[run.clone()]).copied().collect(),
    }
}

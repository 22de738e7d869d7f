//! Files hold whole tensors, and worker 0 writes them. This fetches what only others have, a piece
//! at a time, and keeps each worker's own part of what is read.

use std::borrow::Cow;
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use shardwise_graph::DType;
use shardwise_nn::{Parameter, WeightFile};
use shardwise_runtime::split::Sharding;

use super::Learner;
use super::teamwork::{Teamwork, anchor_of, feedback_of};
use crate::team::agree;
use crate::{Coupling, Error, Result};

/// A request's tensor when there are no more, and its worker when any holder will do.
const NONE: usize = usize::MAX;
/// The elements of a 16-bit weight that are read at a time.
const STRETCH: usize = 1 << 20;

impl<S: Copy + PartialEq> Learner<S> {
    /// Where `tensor` lies, unless every worker has all of it.
    pub(super) fn sharding_of(&self, tensor: &Parameter) -> Option<&Sharding> {
        let layout = self.teamwork.as_ref()?.split.states.get(&tensor.name)?;
        Some(layout).filter(|layout| !layout.is_replicated(&tensor.shape))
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
        let values = read(&self.own_runs(tensor))?;
        self.set_own_like(&tensor.name, tensor, &values)
    }

    /// Sets this worker's part of `tensor` from `file`.
    pub(super) fn read_own(&mut self, tensor: &Parameter, file: &WeightFile) -> Result<()> {
        let Some(shape) = self.own_shape(tensor).filter(|_| tensor.dtype != DType::F32) else {
            return self.set_own(tensor, |runs| Ok(file.read_runs(tensor, runs)?));
        };
        // A piece at a time, as the whole in f32 would take twice the memory that it keeps.
        let pieces = self.own_runs(tensor).into_iter().flat_map(|run| {
            run.clone().step_by(STRETCH).map(move |start| start..run.end.min(start + STRETCH))
        });
        let mut bits = self.engine.typed_state_mut(&tensor.name, &shape, tensor.dtype)?;
        for piece in pieces {
            let own = bits.split_off_mut(..piece.len()).expect("the state has all its runs");
            tensor.narrow(&file.read_runs(tensor, &[piece])?, own);
        }
        Ok(())
    }

    /// That of this worker's part of `tensor`, if it has one.
    fn own_shape(&self, tensor: &Parameter) -> Option<Vec<usize>> {
        let layout = self.sharding_of(tensor);
        layout.map_or(Some(tensor.shape.clone()), |it| it.local_shape(self.team().rank()))
    }

    pub(super) fn own_bytes(&self, tensor: &Parameter) -> u64 {
        self.own_shape(tensor).map_or(0, |it| it.iter().product::<usize>() * tensor.dtype.size())
            as u64
    }

    /// Sets this worker's part of the state `name`, which lies as `like` does.
    fn set_own_like(&mut self, name: &str, like: &Parameter, values: &[f32]) -> Result<()> {
        match (self.own_shape(like), like.dtype) {
            (None, _) => {}
            (Some(shape), DType::F32) => self.engine.set_state(name, &shape, values)?,
            (Some(shape), dtype) => {
                like.narrow(values, self.engine.typed_state_mut(name, &shape, dtype)?)
            }
        }
        Ok(())
    }

    /// Keeps this worker's part of `whole` as the state `name`, which lies as `like` does. If that
    /// `is_partial`, one holder of each part keeps it, and the others zeros.
    pub(super) fn keep_own(
        &mut self,
        name: &str,
        like: &Parameter,
        whole: &[f32],
        is_partial: bool,
    ) -> Result<()> {
        // The engine refuses values of the wrong length.
        if whole.len() != like.elements() || (self.teamwork.is_none() && like.dtype == DType::F32) {
            return Ok(self.engine.set_state(name, &like.shape, whole)?);
        }
        let mut own = select(whole.into(), &self.own_runs(like));
        if is_partial && !self.is_first_holder(like) {
            own.fill(0.0);
        }
        self.set_own_like(name, like, &own)
    }

    /// Has worker 0 alone do `work`, and gives it the result. All workers call this, and they
    /// [`agree`] on a failure.
    ///
    /// Meanwhile the others send it whatever it asks for. So `work` can call the methods that save and
    /// write, as for a run's folder that only worker 0 holds. It cannot take a step.
    pub fn on_worker_zero<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        if self.team().rank() > 0 {
            return self.serve().map(|()| None);
        }
        self.teamwork.iter_mut().for_each(|it| it.is_serving = true);
        let done = work(self);
        self.teamwork.iter_mut().for_each(|it| it.is_serving = false);
        self.dismiss(done).map(Some)
    }

    /// Has worker 0 `write` while the others serve it, unless it is alone or they already do.
    pub(super) fn write_together(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        match &self.teamwork {
            None | Some(Teamwork { is_serving: true, .. }) => write(),
            Some(_) if self.team().rank() > 0 => self.serve(),
            Some(_) => self.dismiss(write()),
        }
    }

    /// Answers worker 0's requests until it has no more.
    fn serve(&self) -> Result<()> {
        while self.answer(self.request([NONE; 4])?)? {}
        agree(self.team(), Ok(()))
    }

    /// Tells the others that worker 0 has no more requests, and how its work has gone.
    fn dismiss<T>(&self, done: Result<T>) -> Result<T> {
        self.request([NONE; 4])?;
        agree(self.team(), done)
    }

    /// The whole of the state `name`, which lies as `like` does, on every worker. It is the sum of what
    /// all its holders have if it `is_partial`.
    pub(super) fn gather(
        &self,
        name: &str,
        like: &Parameter,
        is_partial: bool,
    ) -> Result<Vec<f32>> {
        let mut whole = vec![0.0; like.elements()];
        let runs = self.own_runs(like);
        if !runs.is_empty() && (is_partial || self.is_first_holder(like)) {
            let own = 0..runs.iter().map(Range::len).sum();
            scatter(&self.widened(name, like, own)?, &runs, &mut whole);
        }
        if self.teamwork.is_some() {
            self.team().sum(&mut whole)?;
        }
        Ok(whole)
    }

    /// Whether no worker of a lower rank has the same part of `tensor`.
    pub(super) fn is_first_holder(&self, tensor: &Parameter) -> bool {
        let rank = self.share().rank;
        self.sharding_of(tensor).map_or(rank == 0, |it| it.first_holders().any(|it| it == rank))
    }

    /// The runs of the whole of `tensor` that this worker has.
    fn own_runs(&self, tensor: &Parameter) -> Vec<Range<usize>> {
        let all = 0..tensor.elements();
        self.sharding_of(tensor).map_or(vec![all], |it| it.runs(self.team().rank(), &tensor.shape))
    }

    /// The most memory that the host takes beside the states, while it draws, loads or saves one.
    pub fn staging_bytes(&self) -> u64 {
        let elements = |it: &Parameter| match (it.layout, self.sharding_of(it)) {
            // Files have its axes in another order.
            (shardwise_nn::Layout::Convolution, _) => 3 * it.elements(),
            _ if it.dtype != DType::F32 => it.elements().min(STRETCH),
            // It is drawn whole, and then cut.
            (_, Some(_)) => 2 * it.elements(),
            _ => it.elements(),
        };
        (self.parameters.iter().map(elements).max().unwrap_or(0) * size_of::<f32>()) as u64
    }

    /// The elements `range` of `tensor`: those of `worker`, or else of whoever has them.
    pub(super) fn elements(
        &self,
        tensor: &Parameter,
        range: Range<usize>,
        worker: Option<usize>,
    ) -> Result<Cow<'_, [f32]>> {
        let layout = self.sharding_of(tensor);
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
            let within = runs.iter().map(|run| run.start - range.start..run.end - range.start);
            scatter(&values, &within.collect::<Vec<_>>(), &mut whole);
        }
        Ok(whole.into())
    }

    /// Whether each worker has states of its own, which [`save_state`](Self::save_state) leaves out:
    /// what compression has yet to send, or its own weights between two averagings.
    pub fn has_private_state(&self) -> bool {
        !self.private_states().is_empty()
    }

    fn private_states(&self) -> Vec<Parameter> {
        // Worker 0 may have had no samples yet, and so lack moments that others have.
        let own = self.parameters.iter().chain(&self.moments);
        let apart = own
            .clone()
            .filter(|it| self.coupling() == Coupling::Weights && !it.is_frozen())
            .cloned();
        let others = self.all_states().skip(own.count());
        apart.chain(others.filter(|it| self.engine.has_state(&it.name))).collect()
    }

    /// After [`load_state`](Self::load_state), loads the private state of each worker of an earlier
    /// team. Another number of workers all start from their mean, and share what compression had
    /// left out.
    pub fn load_private_states(&mut self, files: &[PathBuf]) -> Result<()> {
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
            let anchor = anchor_of(&tensor);
            if outdated.contains(&anchor.name) && self.engine.has_state(&anchor.name) {
                self.engine.set_state(&anchor.name, &anchor.shape, &values)?;
            }
        }
        Ok(())
    }

    /// As [`write_state`](Self::write_state), of the [private state](Self::has_private_state) of
    /// `worker`.
    pub fn write_private_state(&self, writer: &mut dyn Write, worker: usize) -> io::Result<()> {
        if worker >= self.share().workers {
            return Err(io::Error::other(Error::Usage(format!("there is no worker {worker}"))));
        }
        self.write_for_all(writer, &self.private_states(), Some(worker))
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
        let Some(layout) = self.sharding_of(tensor) else {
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
            true => self.widened(&tensor.name, tensor, places)?,
            false => vec![0.0; places.len()].into(),
        })
    }

    /// Some `places` of this worker's state `name`, which has the type of `like`.
    fn widened(
        &self,
        name: &str,
        like: &Parameter,
        places: Range<usize>,
    ) -> Result<Cow<'_, [f32]>> {
        Ok(match like.dtype {
            DType::F32 => self.engine.state(name)?[places].into(),
            _ => like.widen(&self.engine.typed_state(name)?[places]).into(),
        })
    }
}

/// Puts `values` in the `runs` of `whole`, one after the other.
fn scatter(mut values: &[f32], runs: &[Range<usize>], whole: &mut [f32]) {
    for run in runs {
        whole[run.clone()]
            .copy_from_slice(values.split_off(..run.len()).expect("it has all its runs"));
    }
}

/// The elements of `whole` in `runs`.
pub(super) fn select(whole: Vec<f32>, runs: &[Range<usize>]) -> Vec<f32> {
    match runs {
        [all] if all.len() == whole.len() => whole,
        _ => runs.iter().flat_map(|run| &whole[run.clone()]).copied().collect(),
    }
}

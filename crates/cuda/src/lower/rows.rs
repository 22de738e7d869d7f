//! Passes over rows of channels: how the threads are laid out, and the launches that join sums.

use shardwise_graph::DType;
use shardwise_graph::fused::Stage;

use super::copies::Form;
use super::stages::tensors_of;
use super::{Lowering, THREADS, lanes};
use crate::launch::{Instance, Tensor};

/// The most threads side by side, unless the rows are too few to fill a block.
const MAX_ACROSS: usize = 32;
/// The `MIN_BLOCKS` of `Rows`. A pass has this many blocks for each multiprocessor.
const RESIDENT_BLOCKS: usize = 2;
/// With this many bytes under way from each thread, the memory's latency is hidden.
const BYTES_IN_FLIGHT: usize = 128;
/// Each row in flight is a copy of the code. Long formulas hide the latency by their own work.
const MAX_UNROLLED_TERMS: usize = 128;

/// A pass whose links are being made.
pub(super) struct Pass {
    pub lanes: usize,
    /// The rows that a thread fetches before it uses the first.
    pub in_flight: usize,
    rows: usize,
    columns: usize,
    across: usize,
    grid: [usize; 2],
    /// The kernels that join the blocks' sums.
    joins: Vec<Instance>,
    /// Each tensor that is also written in another form.
    pub copies: Vec<(Tensor, Form, Tensor)>,
}

impl Lowering {
    /// Takes `from` through `stages`.
    pub(super) fn epilogue(&mut self, from: &Tensor, stages: &[Stage<Tensor>]) {
        if !stages.is_empty() {
            let pass = self.pass(&from.shape, &[from], stages);
            let head = Instance::new(format!("Load<{}, {}>", pass.lanes, from.element()));
            self.run_pass(pass, head.reads_rows(from), stages);
        }
    }

    /// Lays out a pass over `shape`, whose head moves whole vectors of the tensors `of_head`.
    pub(super) fn pass(
        &self,
        shape: &[usize],
        of_head: &[&Tensor],
        stages: &[Stage<Tensor>],
    ) -> Pass {
        let columns = shape.last().copied().unwrap_or(1);
        let rows = shape.iter().product::<usize>() / columns;
        let (mut read, mut written) = (of_head.to_vec(), Vec::new());
        stages.iter().for_each(|stage| tensors_of(stage, &mut read, &mut written));
        let lanes = lanes(columns, &[&read[..], &written].concat());

        let vectors = columns / lanes;
        let tiles = vectors.div_ceil(MAX_ACROSS.max(THREADS / rows));
        let across = vectors.div_ceil(tiles);
        let blocks = RESIDENT_BLOCKS * self.target.multiprocessors;
        let pieces = (blocks / tiles).clamp(1, rows.div_ceil(THREADS / across));
        // What all rows share is loaded once.
        read.retain(|tensor| tensor.rows() > 1);
        let fetched: usize = read.iter().map(|tensor| lanes * tensor.dtype.size()).sum();
        let in_flight = (BYTES_IN_FLIGHT / fetched.max(16)).max(1);
        let terms = stages.iter().map(|stage| match stage {
            Stage::Formula { formula, .. } => formula.terms.len(),
            _ => 0,
        });
        let in_flight = in_flight.min(MAX_UNROLLED_TERMS / terms.sum::<usize>().max(1)).max(1);
        // Fewer instances, where the rows would not fill the longer loop anyway.
        let in_flight =
            if rows < 2 * pieces * (THREADS / across) { 1 } else { 1 << in_flight.ilog2() };
        let (joins, copies) = (Vec::new(), Vec::new());
        Pass { lanes, in_flight, rows, columns, across, grid: [tiles, pieces], joins, copies }
    }

    /// Without a `head`, the first stage must be a formula that has no running value.
    pub(super) fn run_pass(
        &mut self,
        mut pass: Pass,
        head: impl Into<Option<Instance>>,
        stages: &[Stage<Tensor>],
    ) {
        let mut links = Vec::from_iter(head.into());
        stages.iter().for_each(|stage| self.link(&mut pass, stage, &mut links));
        let Pass { lanes, in_flight, rows, columns, across, grid, joins, copies } = pass;
        let backwards = self.turn_around(rows * columns);
        let ty = format!("Rows<{lanes}, {in_flight}, {}>", Instance::types(&links));
        let instance = Instance::new(ty).integers([rows, columns, across, backwards.into()]);
        self.kernel("epilogue.cuh", instance.holding(&links), grid);
        for (source, form, copy) in copies {
            self.copies.remember(&source, form, &copy);
        }
        for join in joins {
            self.kernel("sums.cuh", join, [columns.div_ceil(THREADS / 32), 1]);
        }
    }

    /// The `Parts` in which the blocks of `pass` leave their share of the sums `results`.
    pub(super) fn parts_of_sums(&mut self, pass: &mut Pass, results: &[Tensor]) -> Tensor {
        self.parts(pass, &format!("JoinSums<{}>", results.len()), results.len(), results)
    }

    /// The same for a mean and a variance.
    pub(super) fn parts_of_moments(&mut self, pass: &mut Pass, results: &[Tensor; 2]) -> Tensor {
        self.parts(pass, "JoinMoments", 3, results)
    }

    fn parts(&mut self, pass: &mut Pass, join: &str, count: usize, results: &[Tensor]) -> Tensor {
        let parts = self.temporary(DType::F32, &[pass.grid[1], count, pass.columns]);
        let join = Instance::new(join).reads(&parts).integers([pass.grid[1], pass.columns]);
        pass.joins.push(results.iter().fold(join, Instance::writes));
        parts
    }
}

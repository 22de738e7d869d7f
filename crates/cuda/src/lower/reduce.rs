//! Sums, maxima and running totals along neighbouring axes.

use std::ops::Range;

use shardwise_graph::DType;
use shardwise_graph::ops::{Reduce, ReduceKind, Scan};

use super::{Lowering, THREADS};
use crate::launch::{Instance, Tensor};

/// The loads that a thread has under way.
const IN_FLIGHT: usize = 4;
const BLOCKS_PER_MULTIPROCESSOR: usize = 8;

/// How threads divide a tensor `[outer, length, inner]`: the kernels' `AlongAxis`.
struct Teams {
    /// `outer · inner`
    lines: usize,
    length: usize,
    inner: usize,
    /// The threads that share a line.
    members: usize,
    /// The parts into which each line is cut.
    pieces: usize,
}

/// The kernels' function that combines two values.
pub(super) fn combiner(kind: ReduceKind) -> &'static str {
    match kind {
        ReduceKind::Sum => "Add",
        ReduceKind::Max => "Max",
    }
}

impl Lowering {
    pub(super) fn reduce(
        &mut self,
        &Reduce { kind, ref axes }: &Reduce,
        from: &Tensor,
        to: &Tensor,
    ) {
        let teams = self.teams(from, axes);
        if teams.pieces == 1 {
            return self.reduce_pieces(kind, &teams, from, to);
        }
        let parts = self.temporary(DType::F32, &[teams.pieces, teams.lines]);
        self.reduce_pieces(kind, &teams, from, &parts);
        self.reduce(&Reduce { kind, axes: 0..1 }, &parts, to);
    }

    pub(super) fn scan(&mut self, &Scan { axis, reverse }: &Scan, from: &Tensor, to: &Tensor) {
        let teams = self.teams(from, &(axis..axis + 1));
        let mut instance = teams.instance(format!("Scan<{}>", from.element()), from, to);
        if teams.pieces == 1 {
            instance = instance.integers([0]);
        } else {
            let totals = self.temporary(DType::F32, &[teams.pieces, teams.lines]);
            self.reduce_pieces(ReduceKind::Sum, &teams, from, &totals);
            instance = instance.reads(&totals);
        }
        self.kernel("scan.cuh", instance.integers([reverse.into()]), teams.grid());
    }

    fn reduce_pieces(&mut self, kind: ReduceKind, teams: &Teams, from: &Tensor, to: &Tensor) {
        let ty = format!("Reduce<{}, {}>", combiner(kind), from.element());
        self.kernel("reduce.cuh", teams.instance(ty, from, to), teams.grid());
    }

    fn teams(&self, from: &Tensor, axes: &Range<usize>) -> Teams {
        let length: usize = from.shape[axes.clone()].iter().product();
        let (lines, inner) =
            (from.elements() / length, from.shape[axes.end..].iter().product::<usize>());
        let side_by_side = inner.next_power_of_two().min(32);
        let members = length.div_ceil(IN_FLIGHT).next_power_of_two().min(THREADS / side_by_side);
        // Few long lines would leave most of the GPU idle.
        let blocks = lines.div_ceil(THREADS / members);
        let wanted = BLOCKS_PER_MULTIPROCESSOR * self.target.multiprocessors / blocks;
        let pieces = wanted.min(length / (4 * IN_FLIGHT * members)).max(1);
        Teams { lines, length, inner, members, pieces }
    }
}

impl Teams {
    fn grid(&self) -> [usize; 2] {
        [self.lines.div_ceil(THREADS / self.members), self.pieces]
    }

    fn instance(&self, ty: String, from: &Tensor, to: &Tensor) -> Instance {
        let Self { lines, length, inner, members, pieces } = *self;
        (Instance::new(ty).reads_rows(from).integers([from.columns()])).writes_rows(to).integers([
            to.columns(),
            lines,
            length,
            inner,
            members,
            length.div_ceil(pieces),
        ])
    }
}

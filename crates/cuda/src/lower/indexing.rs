//! Gathers, and the sums that reverse them.

use shardwise_graph::DType;
use shardwise_graph::fused::{Fused, Stage};
use shardwise_graph::ops::{Gather, ScatterAdd};

use super::{Lowering, THREADS};
use crate::launch::{Instance, Kernel, Launch, Tensor};

const HEADER: &str = "scatter_add.cuh";
/// The rows of a table that a block of `ScatterByRow` owns.
const OWNED_ROWS: usize = 32;
/// The ids that such a block looks through at once.
const IDS_PER_BATCH: usize = 8 * THREADS;
/// The rows that it loads at once.
const IN_FLIGHT: usize = 8;
/// The `MIN_BLOCKS` of both kernels.
const RESIDENT_BLOCKS: usize = 4;
/// The most blocks along a grid's second and third axes.
const MAX_BLOCKS: usize = 65_535;

impl Lowering {
    pub(super) fn gather(&mut self, gather: &Gather, work: &Fused<Tensor>) {
        let (tables, ids) = (&work.inputs[0], &work.inputs[1]);
        let rows = tables.shape[tables.shape.len() - 2];
        let stages = [Stage::Store(work.outputs[0].clone())];
        let pass = self.pass(&work.shape, &[tables], &stages);
        let head = Instance::new(format!("Gather<{}, {}>", pass.lanes, tables.element()))
            .reads_rows(tables)
            .reads(ids)
            .integers([gather.first, rows, ids.elements() / (tables.rows() / rows)]);
        self.run_pass(pass, head, &stages);
    }

    pub(super) fn scatter_add(
        &mut self,
        &ScatterAdd { rows, first, .. }: &ScatterAdd,
        work: &Fused<Tensor>,
    ) {
        let (added, ids) = (&work.inputs[0], &work.inputs[1]);
        let (sums, stages) = match &work.stages[..] {
            [Stage::Store(sums)] => (sums.clone(), &[][..]),
            stages => (self.temporary(DType::F32, &work.shape), stages),
        };
        let (tables, columns) = (sums.rows() / rows, sums.columns());
        let count = ids.elements() / tables;
        let instance = |name: &str| {
            Instance::new(format!("{name}<{}>", added.element()))
                .reads_rows(added)
                .reads(ids)
                .writes_rows(&sums)
                .integers([tables, count, rows, columns, first])
        };

        // Both kernels mostly wait for memory. A block's waits in a row, times the waves of blocks,
        // say which is done sooner.
        let waves = |blocks: usize| blocks.div_ceil(RESIDENT_BLOCKS * self.target.multiprocessors);
        let blocks = (tables * columns).div_ceil(THREADS);
        let grid =
            [rows.div_ceil(OWNED_ROWS).next_power_of_two(), columns.div_ceil(THREADS), tables];
        let waits = 1 + count.div_ceil(IDS_PER_BATCH) + count.div_ceil(grid[0] * IN_FLIGHT);
        let is_sooner = waves(grid.iter().product()) * waits < waves(blocks) * count;
        if is_sooner && grid[1].max(grid[2]) <= MAX_BLOCKS {
            let instance = instance("ScatterByRow");
            self.push(Launch::Kernel(Kernel {
                header: HEADER,
                instance,
                grid,
                threads: THREADS,
                shared_bytes: 0,
            }));
        } else {
            self.fill(&sums, 0.0);
            self.kernel(HEADER, instance("ScatterByColumn"), [blocks, 1]);
        }
        self.epilogue(&sums, stages);
    }
}

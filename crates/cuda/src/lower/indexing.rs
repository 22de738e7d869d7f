//! Gathers, and the sums that reverse them.

use shardwise_graph::DType;
use shardwise_graph::fused::{Fused, Stage};

use super::{Lowering, THREADS};
use crate::launch::{Instance, Tensor};

/// The rows of a table that a block of `LookupGradient` owns.
const OWNED_ROWS: usize = 32;

impl Lowering {
    pub(super) fn lookup(&mut self, first: usize, work: &Fused<Tensor>) {
        let (table, stages) = (&work.inputs[0], [Stage::Store(work.outputs[0].clone())]);
        let pass = self.pass(&work.shape, &[table], &stages);
        let head = Instance::new(format!("Lookup<{}, {}>", pass.lanes, table.element()));
        self.run_pass(
            pass,
            head.reads_rows(table).reads(&work.inputs[1]).integers([first, table.rows()]),
            &stages,
        );
    }

    pub(super) fn lookup_gradient(&mut self, first: usize, work: &Fused<Tensor>) {
        let dy = &work.inputs[0];
        let (table, stages) = match &work.stages[..] {
            [Stage::Store(table)] => (table.clone(), None),
            stages => (self.temporary(DType::F32, &work.shape), Some(stages)),
        };
        let instance = Instance::new(format!("LookupGradient<{}>", dy.element()))
            .reads_rows(dy)
            .reads(&work.inputs[1])
            .writes_rows(&table)
            .integers([dy.rows(), table.rows(), table.columns(), first]);
        let grid = [
            table.rows().div_ceil(OWNED_ROWS).next_power_of_two(),
            table.columns().div_ceil(THREADS),
        ];
        self.kernel("lookup_gradient.cuh", instance, grid);
        if let Some(stages) = stages {
            self.epilogue(&table, stages);
        }
    }
}

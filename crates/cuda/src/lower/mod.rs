//! Turns each step of a plan into launches.

mod attention;
mod composites;
mod compression;
mod conv;
mod copies;
mod formula;
mod indexing;
mod layer_norm;
mod movement;
mod output_loss;
mod pool;
mod product;
mod reduce;
mod rows;
mod stages;
mod transfer;
mod view;

use shardwise_comm::Compression;
use shardwise_graph::fused::{Fused, Head, Stage, Support};
use shardwise_graph::ops::Op;
use shardwise_graph::{DType, Precision, TensorType};
use shardwise_plan::Plan;

use self::copies::Copies;
use crate::Target;
use crate::launch::{Instance, Kernel, Launch, Memory, Region, Tensor};

/// The block of the project's kernels, unless one says otherwise.
const THREADS: usize = 256;
/// Below this, a tensor stays in the cache whichever way a pass goes.
const LARGE_BYTES: usize = 1 << 16;

/// As [`Backend::kernel`](shardwise_plan::Backend::kernel).
pub(crate) fn kernel(op: &Op, operands: &[&TensorType]) -> Option<Support> {
    match op {
        Op::Composite(_) => composites::find(op)?.support(operands),
        Op::MatMul(_) | Op::ScatterAdd(_) => Some(Support::EPILOGUE),
        _ => Some(Support::ALONE),
    }
}

pub(crate) struct Lowering {
    pub launches: Vec<Launch>,
    /// The plan's step that each launch belongs to.
    pub steps: Vec<usize>,
    /// The size of each [`Memory::Temporary`].
    pub temporaries: Vec<usize>,
    pub target: Target,
    pub compression: Compression,
    /// What the libraries multiply.
    operand_type: DType,
    step: usize,
    copies: Copies,
    /// Whether the last large pass ended at its tensors' first rows.
    went_backwards: bool,
}

impl Lowering {
    pub fn new(precision: Precision, target: Target) -> Self {
        Self {
            launches: Vec::new(),
            steps: Vec::new(),
            temporaries: Vec::new(),
            target,
            compression: Compression::None,
            operand_type: precision.dtype(),
            step: 0,
            copies: Copies::default(),
            went_backwards: false,
        }
    }

    pub fn plan(&mut self, plan: &Plan) {
        let steps: Vec<_> =
            plan.steps.iter().map(|step| step.work.map(|slot, _| Tensor::from(slot))).collect();
        for (index, work) in steps.iter().enumerate() {
            self.step = index;
            self.copies.expect(&steps[index + 1..]);
            self.lower(work);
        }
    }

    fn lower(&mut self, work: &Fused<Tensor>) {
        let op = match &work.head {
            Head::Read => return self.epilogue(&work.inputs[0], &work.stages),
            Head::Formula(formula) => return self.formula(formula, work),
            Head::Op(op) => op,
        };
        // With an epilogue, the first result is not among the outputs.
        let (first, result) = (&work.inputs[0], || &work.outputs[0]);
        match op {
            Op::Composite(_) => {
                composites::find(op).expect("other composites are decomposed").lower(self, work)
            }
            Op::MatMul(form) => self.matmul(*form, work),
            Op::Reduce(reduce) => self.reduce(reduce, first, result()),
            Op::Uniform(uniform) => {
                self.uniform([uniform.stream, uniform.first], Some(first), result())
            }
            Op::Scan(scan) => self.scan(scan, first, result()),
            Op::Reshape(_) => self.reshape(first, result()),
            Op::Permute(permute) => self.permute(permute, first, result()),
            Op::Slice(slice) => self.slice(slice, first, result()),
            Op::Pad(pad) => self.pad(pad, first, result()),
            Op::Concat(concat) => self.concat(concat, &work.inputs, result()),
            Op::Gather(gather) => self.gather(gather, work),
            Op::ScatterAdd(scatter) => self.scatter_add(scatter, work),
            Op::Transfer(transfer) => self.transfer(transfer, work),
            Op::Source(_)
            | Op::Function(_)
            | Op::Broadcast(_)
            | Op::Gradient(_)
            | Op::CheckIndex(_)
            | Op::Share(_) => unreachable!("{} is never the head of a unit", op.name()),
        }
    }

    /// Fills `to` with a stream's numbers, from its `first` on.
    fn uniform(&mut self, [stream, first]: [u64; 2], counter: Option<&Tensor>, to: &Tensor) {
        let stages = [Stage::Store(to.clone())];
        let pass = self.pass(&to.shape, &[], &stages);
        let head = Instance::new(format!("Uniform<{}>", pass.lanes));
        let head = match counter {
            Some(counter) => head.reads(counter).integers([counter.elements()]),
            None => head.integers([0, 0]),
        };
        self.run_pass(
            pass,
            head.integers([to.columns(), stream as usize, first as usize]),
            &stages,
        );
    }

    fn push(&mut self, launch: Launch) {
        let written = launch.accesses().into_iter().filter(|(_, writes)| *writes);
        written.for_each(|(region, _)| self.copies.forget(&region));
        self.launches.push(launch);
        self.steps.push(self.step);
    }

    /// Adds a kernel with blocks of [`THREADS`] and no dynamic shared memory.
    fn kernel(&mut self, header: &'static str, instance: Instance, [x, y]: [usize; 2]) {
        let grid = [x, y, 1];
        self.push(Launch::Kernel(Kernel {
            header,
            instance,
            grid,
            threads: THREADS,
            shared_bytes: 0,
        }));
    }

    /// Whether a pass over this many elements should start at the last row.
    fn turn_around(&mut self, elements: usize) -> bool {
        let is_large =
            elements * self.operand_type.size() >= LARGE_BYTES * self.target.multiprocessors;
        self.went_backwards ^= is_large;
        is_large && self.went_backwards
    }

    fn scratch(&mut self, bytes: usize) -> Region {
        self.temporaries.push(bytes);
        Region { memory: Memory::Temporary(self.temporaries.len() - 1), offset: 0, bytes }
    }

    /// A new dense tensor.
    fn temporary(&mut self, dtype: DType, shape: &[usize]) -> Tensor {
        self.pitched_temporary(dtype, shape, 1)
    }

    /// A new tensor whose pitch is a multiple of `lanes`.
    fn pitched_temporary(&mut self, dtype: DType, shape: &[usize], lanes: usize) -> Tensor {
        let pitch = shape.last().unwrap_or(&1).next_multiple_of(lanes);
        let tensor = Tensor { memory: Memory::Arena, offset: 0, dtype, shape: shape.into(), pitch };
        Tensor { memory: self.scratch(tensor.rows() * pitch * dtype.size()).memory, ..tensor }
    }
}

/// How many of `columns` a thread can take at once from each of `tensors`: 16 bytes of the
/// narrowest, where they allow it.
fn lanes(columns: usize, tensors: &[&Tensor]) -> usize {
    let widest = if tensors.iter().any(|tensor| tensor.dtype.size() == 2) { 8 } else { 4 };
    let fits = |&lanes: &usize| {
        columns.is_multiple_of(lanes) && tensors.iter().all(|tensor| tensor.is_aligned(lanes))
    };
    [widest, 4].into_iter().find(fits).unwrap_or(1)
}

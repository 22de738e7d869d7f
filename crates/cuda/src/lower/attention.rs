//! Causal attention: which core multiplies its tiles, and how large those are.

use shardwise_graph::fused::{Fused, Support};
use shardwise_graph::ops::{Attention, AttentionGradient, CachedAttention};
use shardwise_graph::{DType, TensorType};

use super::composites::Lower;
use super::copies::TENSOR_CORE_LANES;
use super::{Lowering, THREADS};
use crate::launch::{Instance, Kernel, Launch, Tensor};

/// The heads whose blocks start together, longest first. Their keys and values stay in the L2 cache.
const GROUP: usize = 24;
/// The most blocks along a grid's last axis.
const MAX_GROUPS: usize = 65_535;
/// The new tokens that a block of `ExtendCache` stores.
const APPENDED_ROWS: usize = 8;
/// The block of `AttendOnce`.
const ONCE_THREADS: usize = 512;

/// The most channels in one head.
const MAX_WIDTH: usize = 256;

/// The kernels take packed, causal attention with as many heads of keys as of queries, and nothing else.
fn support(op: &Attention, qkv: &TensorType) -> Option<Support> {
    let is_plain = op.packed && op.causal && op.group() == 1 && !op.biased && op.dropout.is_none();
    // They find the largest score before they scale it.
    (is_plain && op.scale > 0.0 && qkv.columns() / 3 / op.heads <= MAX_WIDTH)
        .then_some(Support::ALONE)
}

impl Lower for Attention {
    fn support(&self, operands: &[&TensorType]) -> Option<Support> {
        support(self, operands[0])
    }

    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        let heads = Heads::of(&work.inputs[0], self);
        let core = gpu.core_for(heads.width);
        let (qkv, y) = (gpu.input_of(core, &work.inputs[0]), gpu.result_of(core, &work.outputs[0]));
        let tiling = Tiling::new(core, Role::Forward, heads.width);
        let instance = tiling.instance("Attention", &[&qkv, &y]).reads_rows(&qkv).writes_rows(&y);
        gpu.push(tiling.launch("attention.cuh", instance.writes(&work.outputs[1]), heads));
        gpu.deliver(&y, &work.outputs[0]);
    }
}

impl Lower for AttentionGradient {
    fn support(&self, operands: &[&TensorType]) -> Option<Support> {
        support(&self.forward, operands[1])
    }

    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        let heads = Heads::of(&work.inputs[1], &self.forward);
        let core = gpu.core_for(heads.width);
        let [dy, qkv, y] = [0, 1, 2].map(|input| gpu.input_of(core, &work.inputs[input]));
        let dqkv = gpu.result_of(core, &work.outputs[0]);
        let notes = gpu.temporary(DType::F32, &[heads.sequences, heads.count, 2, heads.length]);

        let tiling = Tiling::new(core, Role::QueryGradient, heads.width);
        let instance = (tiling.instance("QueryGradient", &[&dy, &qkv, &y, &dqkv]))
            .reads_rows(&dy)
            .reads_rows(&qkv)
            .reads_rows(&y)
            .reads(&work.inputs[3])
            .writes_rows(&dqkv)
            .writes(&notes);
        gpu.push(tiling.launch("attention_gradient.cuh", instance, heads));

        let tiling = Tiling::new(core, Role::KeyGradient, heads.width);
        let instance = (tiling.instance("KeyGradient", &[&dy, &qkv, &dqkv]))
            .reads_rows(&dy)
            .reads_rows(&qkv)
            .reads(&notes)
            .writes_rows(&dqkv);
        gpu.push(tiling.launch("attention_gradient.cuh", instance, heads));
        gpu.deliver(&dqkv, &work.outputs[0]);
    }
}

impl Lower for CachedAttention {
    fn support(&self, operands: &[&TensorType]) -> Option<Support> {
        support(&self.0, operands[0])
    }

    fn lower(&self, gpu: &mut Lowering, work: &Fused<Tensor>) {
        const HEADER: &str = "attention_cached.cuh";
        let (qkv, y, cache) =
            (&work.inputs[0], &work.outputs[0], &work.outputs[CachedAttention::CACHE]);
        gpu.deliver(&work.inputs[CachedAttention::CACHE], cache);
        let heads = Heads::of(qkv, &self.0);
        let start = |instance: Instance| {
            instance
                .reads_rows(qkv)
                .writes_rows(cache)
                .integers([cache.shape[1]])
                .reads(&work.inputs[2])
        };
        let (width, element) = (heads.width, qkv.element());
        if heads.length == 1 {
            let instance =
                Instance::new(format!("AttendOnce<{width}, {element}, {}>", y.element()));
            let kernel = heads.kernel(HEADER, start(instance).writes_rows(y), 1);
            return gpu.push(Launch::Kernel(Kernel { threads: ONCE_THREADS, ..kernel }));
        }
        let instance = Instance::new(format!("ExtendCache<{width}, {APPENDED_ROWS}, {element}>"));
        gpu.push(Launch::Kernel(heads.kernel(HEADER, start(instance), APPENDED_ROWS)));
        let tiling = Tiling::new(Core::Float, Role::Forward, width);
        let instance = start(tiling.instance("AttendToCache", &[qkv, y])).writes_rows(y);
        gpu.push(tiling.launch(HEADER, instance, heads));
    }
}

impl Lowering {
    fn core_for(&self, width: usize) -> Core {
        if self.operand_type == DType::F32 || !width.is_multiple_of(16) || width > 128 {
            Core::Float
        } else if self.target.capability == 90 && width.is_multiple_of(64) {
            Core::Group
        } else {
            Core::Warp
        }
    }

    /// `tensor` as `core` reads it.
    fn input_of(&mut self, core: Core, tensor: &Tensor) -> Tensor {
        if core == Core::Float { tensor.clone() } else { self.operand(tensor) }
    }

    /// Where `core` writes what belongs in `tensor`.
    fn result_of(&mut self, core: Core, tensor: &Tensor) -> Tensor {
        let is_operand = tensor.dtype == self.operand_type && tensor.is_aligned(TENSOR_CORE_LANES);
        match core == Core::Float || is_operand {
            true => tensor.clone(),
            false => self.temporary(self.operand_type, &tensor.shape),
        }
    }
}

#[derive(Clone, Copy)]
struct Heads {
    sequences: usize,
    /// In each sequence.
    count: usize,
    length: usize,
    width: usize,
    scale: f32,
}

impl Heads {
    fn of(qkv: &Tensor, &Attention { heads: count, scale, .. }: &Attention) -> Self {
        Self {
            sequences: qkv.shape[0],
            count,
            length: qkv.shape[1],
            width: qkv.columns() / 3 / count,
            scale,
        }
    }

    /// A kernel that has `Heads` as its last field, and a block for `rows` tokens of a head.
    fn kernel(self, header: &'static str, instance: Instance, rows: usize) -> Kernel {
        let all = self.sequences * self.count;
        let groups = all.div_ceil(GROUP).min(MAX_GROUPS);
        let grid = [all.div_ceil(groups), self.length.div_ceil(rows), groups];
        let instance =
            instance.integers([self.sequences, self.count, self.length]).real(self.scale);
        Kernel { header, instance, grid, threads: THREADS, shared_bytes: 0 }
    }
}

/// What multiplies the tiles.
#[derive(Clone, Copy, PartialEq)]
enum Core {
    Float,
    /// A warp's tensor cores.
    Warp,
    /// A warpgroup's, which only Hopper has.
    Group,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Forward,
    QueryGradient,
    KeyGradient,
}

/// The arguments of the kernels' `Tiling`.
struct Tiling {
    core: Core,
    role: Role,
    width: usize,
    warps: usize,
    warp_rows: usize,
    /// Whether a warp keeps its own rows in registers.
    holds: bool,
    step: usize,
    stages: usize,
    blocks: usize,
}

impl Tiling {
    /// None spills registers, and each fits in the 99 KiB of shared memory that every GPU allows.
    fn new(core: Core, role: Role, width: usize) -> Self {
        let (warps, warp_rows, holds, step, stages, blocks) = match (core, role, width) {
            (Core::Float, _, ..=64) => (4, 16, false, 32, 2, 3),
            (Core::Float, _, ..=128) => (4, 8, false, 16, 2, 3),
            (Core::Float, ..) => (2, 8, false, 16, 2, 2),
            (Core::Warp, Role::Forward, ..=64) => (4, 32, true, 64, 2, 2),
            (Core::Warp, Role::Forward, _) => (4, 16, true, 64, 2, 2),
            (Core::Warp, Role::QueryGradient, ..=64) => (4, 16, true, 64, 2, 3),
            (Core::Warp, Role::KeyGradient, ..=64) => (4, 32, false, 32, 2, 2),
            (Core::Warp, ..) => (4, 16, false, 32, 2, 2),
            (Core::Group, Role::KeyGradient, 64) => (4, 16, false, 64, 3, 3),
            (Core::Group, Role::Forward, 64) => (8, 16, false, 64, 3, 2),
            (Core::Group, Role::QueryGradient, 64) => (4, 16, false, 64, 2, 4),
            (Core::Group, Role::Forward, _) => (8, 16, false, 64, 2, 2),
            (Core::Group, ..) => (4, 16, false, 64, 2, 2),
        };
        Self { core, role, width, warps, warp_rows, holds, step, stages, blocks }
    }

    /// The kernel `name`, for the element types of `tensors`.
    fn instance(&self, name: &str, tensors: &[&Tensor]) -> Instance {
        let Self { core, width, warps, warp_rows, holds, step, stages, blocks, .. } = *self;
        let elements: Vec<_> = tensors.iter().map(|tensor| tensor.element()).collect();
        let core = match core {
            Core::Float => format!("FloatCore<{width}, {}>", warp_rows / 4),
            Core::Warp => {
                format!("WarpCore<{}, {width}, {}, {holds}>", elements[0], warp_rows / 16)
            }
            Core::Group => format!("GroupCore<{}, {width}>", elements[0]),
        };
        let tiling = format!("Tiling<{core}, {warps}, {step}, {stages}, {blocks}>");
        Instance::new(format!("{name}<{tiling}, {}>", elements.join(", ")))
    }

    fn launch(&self, header: &'static str, instance: Instance, heads: Heads) -> Launch {
        let (rows, streamed) = (self.warps * self.warp_rows, 2 * self.stages * self.step);
        let row_bytes = match self.core {
            Core::Float => 4 * self.width.next_multiple_of(32) + 16,
            Core::Warp | Core::Group => 2 * self.width,
        };
        let shared_bytes = match self.role {
            Role::Forward => (rows + streamed) * row_bytes,
            Role::QueryGradient => (2 * rows + streamed) * row_bytes,
            Role::KeyGradient => (2 * rows + streamed) * row_bytes + 4 * streamed,
        };
        let kernel = heads.kernel(header, instance, rows);
        Launch::Kernel(Kernel { threads: 32 * self.warps, shared_bytes, ..kernel })
    }
}

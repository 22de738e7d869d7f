//! Which kernel runs each op.

use shardwise_graph::TensorType;
use shardwise_graph::fused::{Fused, Head, Support};
use shardwise_graph::ops::{self, Composite, Op};

use crate::contract::Multiplier;
use crate::simd::Simd;
use crate::work::Work;
use crate::{Tensor, contract, epilogue, formula, gather, random, reduce, scan};

/// What a kernel is prepared for, besides its tensors.
#[derive(Clone, Copy)]
pub(crate) struct Target<S> {
    pub s: S,
    pub multiplier: Multiplier,
    pub threads: usize,
}

/// A composite that has a kernel. It is implemented beside that kernel.
pub(crate) trait HasKernel: Composite {
    /// What the kernel can take on, or `None` to have this form of the op decomposed. The answer must not
    /// change where f32 is stored in 16 bits.
    fn support(&self, inputs: &[&TensorType]) -> Option<Support>;

    fn prepare<S: Simd>(&self, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work>;
}

macro_rules! composites_with_kernels {
    ($($name:ident,)*) => {
        fn composite_support(op: &Op, inputs: &[&TensorType]) -> Option<Support> {
            $(if let Some(op) = op.get::<ops::$name>() {
                return op.support(inputs);
            })*
            None
        }

        fn prepare_composite<S: Simd>(op: &Op, target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
            $(if let Some(op) = op.get::<ops::$name>() {
                return op.prepare(target, work);
            })*
            unreachable!("{} has no kernel, and so is decomposed", op.name())
        }
    };
}

composites_with_kernels! {
    Attention,
    AttentionGradient,
    CachedAttention,
    Conv,
    LayerNorm,
    LayerNormGradient,
    OutputLoss,
    Pool,
    PoolGradient,
    Rotary,
}

/// What the CPU's kernel for `op` on operands of these types can take on, if it has one.
pub fn support(op: &Op, inputs: &[&TensorType]) -> Option<Support> {
    match op {
        Op::Composite(_) => composite_support(op, inputs),
        Op::MatMul(_) | Op::ScatterAdd(_) => Some(Support::EPILOGUE),
        _ => Some(Support::ALONE),
    }
}

pub(crate) fn prepare<S: Simd>(target: Target<S>, work: &Fused<Tensor>) -> Box<dyn Work> {
    let Target { s, multiplier, threads } = target;
    let op = match &work.head {
        Head::Read => return epilogue::standalone(s, work, threads),
        Head::Formula(terms) => return formula::evaluate(s, terms, work, threads),
        Head::Op(op) => op,
    };
    match op {
        Op::MatMul(form) => contract::matmul(s, *form, work, multiplier, threads),
        Op::Reduce(op) => reduce::prepare(s, op, work, threads),
        Op::Scan(op) => scan::prepare(op, work, threads),
        Op::Uniform(op) => random::prepare(s, op, work, threads),
        Op::Reshape(_) | Op::Permute(_) | Op::Slice(_) | Op::Pad(_) | Op::Concat(_) => {
            formula::rearrange(s, op, work, threads)
        }
        Op::Gather(op) => gather::gather(s, op.first, work, threads),
        Op::ScatterAdd(op) => gather::scatter_add(s, op.first, work, threads),
        Op::Composite(_) => prepare_composite(op, target, work),
        Op::Function(_) | Op::Broadcast(_) => unreachable!("{} is part of a formula", op.name()),
        Op::Source(_) | Op::Gradient(_) | Op::CheckIndex(_) | Op::Share(_) | Op::Transfer(_) => {
            unreachable!("{} is no kernel", op.name())
        }
    }
}

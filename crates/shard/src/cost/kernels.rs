//! The time of one step of a plan, interpolated between measured ones.

use shardwise_graph::fused::{Access, Head, Stage};
use shardwise_graph::ops::{
    Attention, AttentionGradient, CachedAttention, Conv, LayerNorm, LayerNormGradient, MatMul, Op,
    OutputLoss, Pass, Pool, PoolGradient, Window,
};
use shardwise_plan::{Slot, Step};

/// What an empty step takes.
const STEP_SECONDS: f64 = 0.5e-6;

/// Contractions that run alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Matrix products, and convolutions of single pixels.
    Product,
    /// Small square windows at stride 1, where Winograd's way saves multiplications.
    Square,
    /// Any other convolution.
    Window,
}

impl Kind {
    pub fn of(Window { kernel, stride, .. }: Window) -> Self {
        match (kernel, stride) {
            ([1, 1], _) => Self::Product,
            ([3, 3] | [5, 5], [1, 1]) => Self::Square,
            _ => Self::Window,
        }
    }
}

/// What decides the rate of a contraction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Contraction {
    pub kind: Kind,
    /// The pixels or tokens.
    pub rows: usize,
    /// The channels in and out.
    pub channels: [usize; 2],
    pub is_backward: bool,
}

/// Points `(x, y)` by rising `x`, joined by straight lines on logarithmic scales, and level beyond.
#[derive(Clone, Debug, Default)]
pub(super) struct Curve(pub Vec<(f64, f64)>);

impl Curve {
    fn at(&self, x: f64) -> f64 {
        between(&self.0, x, |&y| y)
    }
}

fn between<T>(points: &[(f64, T)], x: f64, value: impl Fn(&T) -> f64) -> f64 {
    let after = points.partition_point(|point| point.0 < x);
    match (after.checked_sub(1).map(|it| &points[it]), points.get(after)) {
        (Some((x0, y0)), Some((x1, y1))) => {
            value(y0) * (value(y1) / value(y0)).powf((x / x0).ln() / (x1 / x0).ln())
        }
        (Some((_, y)), None) | (None, Some((_, y))) => value(y),
        (None, None) => unreachable!("everything has been measured"),
    }
}

/// How fast one worker's kernels are. A [`Probe`](super::Probe) makes it.
#[derive(Clone, Debug, Default)]
pub struct Kernels {
    /// For each kind and pass, and for each number of channels, the seconds per operation by rows.
    pub(super) contractions: [[Vec<(f64, Curve)>; 2]; 3],
    /// For each pass, the seconds per operation by the sequence's length.
    pub(super) attention: [Curve; 2],
    /// Seconds per byte touched, by the bytes.
    pub(super) stream: Curve,
    pub(super) update: Curve,
    pub(super) pool: Curve,
    pub(super) layer_norm: Curve,
}

impl Kernels {
    pub(crate) fn contraction(&self, contraction: Contraction, flops: f64) -> f64 {
        let Contraction { kind, rows, channels: [from, to], is_backward } = contraction;
        let curves = &self.contractions[kind as usize][usize::from(is_backward)];
        flops * between(curves, (from as f64 * to as f64).sqrt(), |curve| curve.at(rows as f64))
    }

    pub(crate) fn attention(&self, length: usize, is_backward: bool, flops: f64) -> f64 {
        flops * self.attention[usize::from(is_backward)].at(length as f64)
    }

    pub(crate) fn stream(&self, bytes: f64) -> f64 {
        bytes * self.stream.at(bytes)
    }

    pub(crate) fn update(&self, bytes: f64) -> f64 {
        bytes * self.update.at(bytes)
    }

    /// The seconds of a step that is no transfer.
    pub(super) fn seconds(&self, Step { work, origin, flops }: &Step<Slot>) -> f64 {
        let (flops, is_backward) = (*flops as f64, origin.mirror.is_some());
        let bytes = |slots: &[Slot]| slots.iter().map(|it| it.ty.bytes() as f64).sum::<f64>();
        let shape = |operand: usize| &work.inputs[operand].ty;
        let contract = |kind, rows, channels| {
            self.contraction(Contraction { kind, rows, channels, is_backward }, flops)
        };
        let (mut updated, mut stored) = (0.0, 0.0);
        for stage in &work.stages {
            match stage {
                Stage::Update { states, next, .. } => updated += bytes(states) + bytes(next),
                Stage::Store(slot) if stored == 0.0 => stored = slot.ty.bytes() as f64,
                _ => {}
            }
        }
        let mut touched = -updated;
        work.map(|slot, _: Access| touched += slot.ty.bytes() as f64);
        // What a head was measured with.
        let own = bytes(&work.inputs) + bytes(&work.outputs) + stored;
        let (rows, columns) =
            (work.shape.iter().rev().skip(1).product(), *work.shape.last().unwrap_or(&1));
        let head = match &work.head {
            Head::Op(op) if op.is::<Conv>() => {
                let conv = op.get::<Conv>().expect("it is one");
                let rows = match conv.pass {
                    Pass::Forward => rows,
                    Pass::InputGradient { .. } => shape(0).rows(),
                    Pass::WeightGradient => shape(1).rows(),
                };
                contract(Kind::of(conv.window), rows, [shape(0).columns(), columns])
            }
            Head::Op(Op::MatMul(MatMul::LeftTransposed)) => {
                contract(Kind::Product, shape(0).rows(), [rows, columns])
            }
            Head::Op(Op::MatMul(_)) => contract(Kind::Product, rows, [shape(0).columns(), columns]),
            Head::Op(op) if op.is::<OutputLoss>() => {
                let softmax = self.stream((shape(0).rows() * shape(1).rows() * 12) as f64);
                contract(Kind::Product, shape(0).rows(), [shape(1).rows(), shape(1).columns()])
                    + softmax
            }
            Head::Op(op)
                if op.is::<Attention>()
                    || op.is::<AttentionGradient>()
                    || op.is::<CachedAttention>() =>
            {
                self.attention(shape(0).shape[1], is_backward, flops)
            }
            Head::Op(op) if op.is::<Pool>() || op.is::<PoolGradient>() => own * self.pool.at(own),
            Head::Op(op) if op.is::<LayerNorm>() || op.is::<LayerNormGradient>() => {
                own * self.layer_norm.at(own)
            }
            _ if updated > 0.0 => return STEP_SECONDS + self.update(touched + updated),
            _ => return STEP_SECONDS + self.stream(touched),
        };
        // A fused update takes the place of storing the gradient, which the head was measured with.
        let updating = self.update((updated - 4.0 * (rows * columns) as f64).max(0.0));
        STEP_SECONDS + head + updating + self.stream((touched - own).max(0.0))
    }
}

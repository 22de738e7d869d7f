//! The time of one step of a plan, interpolated between measured ones.

use shardwise_graph::TensorType;
use shardwise_graph::fused::{Access, Head, Stage};
use shardwise_graph::ops::{Contraction, Role};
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
    /// Each channel by itself, which memory bounds.
    Depthwise,
    /// Any other convolution.
    Window,
}

impl Kind {
    /// The kind of an op that contracts, and the sizes that decide its rate.
    pub fn of(role: Role) -> Option<(Self, Contraction)> {
        let all = role.contraction()?;
        let Role::Convolution { groups, kernel, stride, .. } = role else {
            return Some((Self::Product, all));
        };
        let group = Contraction { channels: all.channels.map(|it| it / groups), ..all };
        Some(match (kernel, stride) {
            _ if groups > 1 && group.channels == [1, 1] => (Self::Depthwise, all),
            ([1, 1], _) => (Self::Product, group),
            ([3, 3] | [5, 5], [1, 1]) => (Self::Square, group),
            _ => {
                // The probe's windows have nine taps. A larger one over few channels sums as deeply.
                let [from, to] = group.channels;
                let deep = (from * kernel[0] * kernel[1] / 9).min(to).max(from);
                (Self::Window, Contraction { channels: [deep, to], ..group })
            }
        })
    }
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
    pub(super) contractions: [[Vec<(f64, Curve)>; 2]; 4],
    /// For each pass, the seconds per operation by the sequence's length.
    pub(super) attention: [Curve; 2],
    /// Seconds per byte touched, by the bytes.
    pub(super) stream: Curve,
    pub(super) update: Curve,
    pub(super) pool: Curve,
    pub(super) layer_norm: Curve,
}

impl Kernels {
    /// The rates of a usual CPU with so many threads. They need no measuring, and so always lead to the same choice.
    pub fn nominal(threads: usize) -> Self {
        let [operation, byte] = [1e-11, 1e-10].map(|seconds| seconds / threads as f64);
        // Reading a weight takes about as long as its products with so many rows.
        let by_rows = Curve(
            [1.0, 16.0, 256.0, 4096.0].map(|rows| (rows, operation * (1.0 + 16.0 / rows))).into(),
        );
        let [product, stream] = [operation, byte].map(|seconds| Curve(vec![(1.0, seconds)]));
        Self {
            contractions: std::array::from_fn(|_| {
                std::array::from_fn(|_| vec![(1.0, by_rows.clone())])
            }),
            attention: [product.clone(), product],
            update: stream.clone(),
            pool: stream.clone(),
            layer_norm: stream.clone(),
            stream,
        }
    }

    pub(crate) fn contraction(
        &self,
        kind: Kind,
        Contraction { rows, channels: [from, to] }: Contraction,
        is_backward: bool,
        flops: f64,
    ) -> f64 {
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
    pub(super) fn seconds(&self, Step { work, origin, flops, .. }: &Step<Slot>) -> f64 {
        use Role::*;
        let (flops, is_backward) = (*flops as f64, origin.mirror.is_some());
        let bytes = |slots: &[Slot]| slots.iter().map(|it| it.ty.bytes() as f64).sum::<f64>();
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
        // The probe timed each head with its own operands and one stored result, so only the bytes
        // beyond those cost extra.
        let own = bytes(&work.inputs) + bytes(&work.outputs) + stored;
        let result = TensorType::f32(&work.shape[..]);
        let role = match &work.head {
            Head::Op(op) => {
                op.rules().role(&work.inputs.iter().map(|it| &it.ty).collect::<Vec<_>>(), &result)
            }
            Head::Read | Head::Formula(_) => Role::Plain,
        };
        let contracting = Kind::of(role)
            .map_or(0.0, |(kind, sizes)| self.contraction(kind, sizes, is_backward, flops));
        let head = match role {
            Product(_) | Convolution { .. } => contracting,
            // Its softmax passes over the logits three times.
            OutputLayer(it) => {
                contracting + self.stream(3.0 * 4.0 * it.rows as f64 * it.channels[1] as f64)
            }
            Attention { length } => self.attention(length, is_backward, flops),
            Pool => own * self.pool.at(own),
            SampleNorm => own * self.layer_norm.at(own),
            Elementwise(_)
            | Reshape
            | View
            | Reorder
            | Join
            | Plain
            | Lookup
            | Statistics
            | ChannelNorm
            | Update { .. } => {
                let curve = if updated > 0.0 { &self.update } else { &self.stream };
                return STEP_SECONDS + (touched + updated) * curve.at(touched + updated);
            }
        };
        // A fused update takes the place of storing the gradient, which the probe timed.
        let updating = self.update((updated - result.bytes() as f64).max(0.0));
        STEP_SECONDS + head + updating + self.stream((touched - own).max(0.0))
    }
}

//! How far a correct engine may be from the twin.
//!
//! A fixed tolerance is either too tight for a chain of batch norms or too loose for one product.
//! So the twin runs again with these errors added at random, which shows what each result's
//! conditioning makes of them:
//!
//! | Error | f32 | bf16 |
//! | --- | --- | --- |
//! | Arithmetic, relative to the result | 2⁻²² | the same; 2⁻⁸ for what is stored in 16 bits |
//! | A sum, relative to the root of its terms' squares | 2⁻¹⁹ | the same |
//! | A matrix product or convolution, likewise | 2⁻¹⁹, more past 1,000 terms; 2⁻¹⁶ for Winograd's shapes | the same, and 2⁻⁸ of each operand; 5/3 of that for 3×3 at stride 1 |
//! | Attention and an output loss, relative to each operand | 2⁻¹⁹ | 2⁻⁸ |
//! | Layer norm and a scatter, likewise | 2⁻¹⁹ | the same |
//!
//! The errors are added to the program as the passes leave it, which says what is stored in 16 bits. The
//! exact result that the engine is held to owes nothing to the passes.
//!
//! f16 is as bf16, with 2⁻¹¹ for 2⁻⁸, and with an absolute error of up to 2⁻²⁵ for its subnormals.
//!
//! Each ReLU, comparison and max pool whose choice such errors could change also chooses the other way. The
//! engine may be [`SLACK`] times as far from the exact result as that, both in its worst element
//! and in the mean square.

use std::collections::HashMap;

use shardwise_graph::ops::{
    Attention, AttentionGradient, CachedAttention, CenteredSums, Conv, Function, LayerNorm,
    LayerNormGradient, Moments, Normalize, Op, OutputLoss, Pool, PoolGradient, PoolKind,
    ReduceKind, Rounding, Window,
};
use shardwise_graph::{DType, Node, Precision, Program};

use super::case::{Data, Random};
use super::device::results;
use super::twin::{self, Values};

const SLACK: f64 = 3.0;
const F32: f64 = 1.0 / (1 << 22) as f64;
const F32_SUM: f64 = 1.0 / (1 << 19) as f64;
const F32_WINOGRAD: f64 = 1.0 / (1 << 16) as f64;
const BF16: f64 = 1.0 / (1 << 8) as f64;
const F16: f64 = 1.0 / (1 << 11) as f64;
const F16_SUBNORMAL: f64 = 1.0 / (1 << 25) as f64;

/// How far two tensors are apart.
#[derive(Clone, Copy, Debug, Default)]
pub struct Distance {
    pub worst: f64,
    pub worst_index: usize,
    pub root_mean_square: f64,
}

impl Distance {
    /// NaN and infinities are at no distance from themselves, and infinitely far from the rest.
    pub fn between(found: impl IntoIterator<Item = f64>, exact: &[f64]) -> Self {
        let mut distance = Self::default();
        for (index, (a, &b)) in found.into_iter().zip(exact).enumerate() {
            let same = a == b || (a.is_nan() && b.is_nan());
            let gap = if same { 0.0 } else { (a - b).abs().min(f64::INFINITY) };
            if gap > distance.worst {
                (distance.worst, distance.worst_index) = (gap, index);
            }
            distance.root_mean_square += gap * gap / exact.len() as f64;
        }
        Self { root_mean_square: distance.root_mean_square.sqrt(), ..distance }
    }

    pub fn is_within(&self, allowed: &Self) -> bool {
        self.worst <= allowed.worst && self.root_mean_square <= allowed.root_mean_square
    }
}

/// The distance that is allowed for each of the [`results`] of a lowered `program`, whose values are `exact`.
pub fn allowances(
    program: &Program,
    data: &Data,
    exact: &Values,
    precision: Precision,
) -> HashMap<String, Distance> {
    // One draw of errors can be small by chance where a result has few elements.
    let fewest = program.results().map(|id| exact[id.0].len()).min().unwrap();
    let draws = if fewest > 40 { 1 } else { 5 };
    let mut allowed = HashMap::<_, Distance>::new();
    for seed in 1..=draws {
        let rough = Rough { program, data, exact, precision, seed, random: Random::new(seed) };
        let values = twin::walk(program, |node, x| rough.evaluate(node, x));
        for (name, id) in results(program) {
            let seen = Distance::between(values[id.0].iter().copied(), &exact[id.0]);
            assert!(seen.worst.is_finite(), "the case is too ill-conditioned to judge");
            let allowed = allowed.entry(name).or_default();
            allowed.worst = allowed.worst.max(SLACK * seen.worst);
            allowed.root_mean_square = allowed.root_mean_square.max(SLACK * seen.root_mean_square);
        }
    }
    allowed
}

/// The twin, with errors.
struct Rough<'a> {
    program: &'a Program,
    data: &'a Data,
    exact: &'a Values,
    precision: Precision,
    /// The number of this draw of errors, from 1.
    seed: u64,
    random: Random,
}

impl Rough<'_> {
    fn evaluate(&self, node: &Node, x: Vec<&[f64]>) -> Values {
        let mut results = self.with_rough_operands(node, &x);
        let (relative, absolute) = (self.relative_error(node), self.absolute_error(node, &x));
        for (result, &id) in results.iter_mut().zip(&node.outputs) {
            let dtype = self.program.ty(id).dtype;
            // What is only moved from one 16-bit tensor to another stays exact.
            let is_moved = |&input| relative == 0.0 && self.program.ty(input).dtype == dtype;
            let stored = narrow_error(dtype).filter(|_| !node.inputs.iter().all(is_moved));
            for value in result.iter_mut().filter(|value| value.is_finite() && dtype.is_real()) {
                *value = self.rounded(*value, stored.unwrap_or(relative)) + absolute * self.error();
            }
        }
        results
    }

    fn rounded(&self, x: f64, relative: f64) -> f64 {
        let is_f16 = self.precision == Precision::F16 && relative >= F16;
        let least = if is_f16 { F16_SUBNORMAL.min(x.abs()) } else { 0.0 };
        let error = (relative * x.abs()).max(least).copysign(x) * self.error();
        if x.is_finite() { x + error } else { x }
    }

    /// Evaluates `node` with this relative error in its first `count` operands.
    fn with_errors(&self, node: &Node, x: &[&[f64]], count: usize, relative: f64) -> Values {
        let rough = |x: &&[f64]| x.iter().map(|&x| self.rounded(x, relative)).collect();
        let rough: Values = x[..count].iter().map(rough).collect();
        let operands: Vec<_> =
            rough.iter().map(Vec::as_slice).chain(x[count..].iter().copied()).collect();
        twin::evaluate(self.program, self.data, node, &operands)
    }

    /// Never near zero, so that a single element is sure to move.
    fn error(&self) -> f64 {
        let draw = f64::from(self.random.between(-0.5, 0.5));
        draw + 0.5f64.copysign(draw)
    }

    /// How far each channel of `x`, the first operand of `node`, may be from its exact values. A norm
    /// scales some channels' errors to several times those of the whole tensor.
    fn doubts(&self, node: &Node, x: &[f64]) -> Vec<f64> {
        let (exact, channels) =
            (&self.exact[node.inputs[0].0], self.program.ty(node.inputs[0]).columns());
        let of_all = Distance::between(x.iter().copied(), exact).root_mean_square;
        let doubt = |channel: usize| {
            let own =
                |all: &[f64]| all[channel..].iter().step_by(channels).copied().collect::<Vec<_>>();
            2.0 * Distance::between(own(x), &own(exact)).root_mean_square.max(of_all)
        };
        (0..channels).map(doubt).collect()
    }

    /// Evaluates a comparison or a gate, which turns the other way wherever errors could make it.
    fn with_doubtful_comparisons(&self, function: Function, node: &Node, x: &[&[f64]]) -> Values {
        let exact: Vec<_> = node.inputs.iter().map(|id| &self.exact[id.0][..]).collect();
        let doubt =
            |i: usize| 2.0 * Distance::between(x[i].iter().copied(), exact[i]).root_mean_square;
        let with_shift = |shift: f64| {
            let moved: Vec<_> = exact[1].iter().map(|value| value + shift).collect();
            let first = if function == Function::Gate { x[0] } else { exact[0] };
            twin::evaluate(self.program, self.data, node, &[first, &moved]).remove(0)
        };
        let doubt = if function == Function::Gate { doubt(1) } else { doubt(0) + doubt(1) };
        let mut result = twin::evaluate(self.program, self.data, node, x);
        // A ReLU has made this choice already, and its zeros are exact.
        if self.program.producer(node.inputs[1]).op != Function::Relu.into() {
            let [below, own, above] = [-doubt, 0.0, doubt].map(with_shift);
            for (at, value) in result[0].iter_mut().enumerate() {
                let differs = |other: &f64| other.to_bits() != own[at].to_bits();
                *value = [below[at], above[at]].into_iter().find(differs).unwrap_or(*value);
            }
        }
        result
    }

    fn with_rough_operands(&self, node: &Node, x: &[&[f64]]) -> Values {
        let exact = node.inputs.first().map_or(&[][..], |id| &self.exact[id.0]);
        let multiplied = narrow_error(self.precision.dtype()).unwrap_or(F32_SUM);
        match &node.op {
            Op::Function(Function::Relu) => {
                let doubts = self.doubts(node, x[0]);
                // Two flips can cancel in a sum, so each later draw makes only some.
                let choices = Random::new(!self.seed);
                let flips = |doubt, exact: f64| {
                    exact.abs() < doubt && (self.seed == 1 || choices.below(2) == 0)
                };
                let flipped =
                    |((&a, &b), &doubt): ((_, &f64), _)| if flips(doubt, b) { -b } else { a };
                let moved: Vec<_> =
                    x[0].iter().zip(exact).zip(doubts.iter().cycle()).map(flipped).collect();
                twin::evaluate(self.program, self.data, node, &[&moved])
            }
            Op::Function(function @ (Function::Greater | Function::Gate)) => {
                self.with_doubtful_comparisons(*function, node, x)
            }
            op if pool_kind(op) == Some(PoolKind::Max) => {
                let doubts = self.doubts(node, x[0]);
                let pick = |candidates: &[usize]| {
                    let winner = twin::first_largest(exact, candidates);
                    let doubt = doubts[winner % doubts.len()];
                    let gap = |at: usize| exact[winner] - exact[at];
                    let rival =
                        candidates.iter().find(|&&at| gap(at) > 0.0 && gap(at) < 2.0 * doubt);
                    rival.copied().unwrap_or_else(|| twin::first_largest(x[0], candidates))
                };
                let [input, output] =
                    [node.inputs[0], node.outputs[0]].map(|id| &self.program.ty(id).shape);
                twin::pool(op.get().unwrap(), x[0], input, output, pick)
            }
            op if is_contraction(op) && self.precision != Precision::F32 => {
                // F(2×2, 3×3) sums terms whose variances total 25, where the direct way's total 9.
                let growth = if winograd_size(op) == Some(3) { 5.0 / 3.0 } else { 1.0 };
                self.with_errors(node, x, 2, growth * multiplied)
            }
            op if op.is::<Attention>() || op.is::<AttentionGradient>() => {
                let rounded = (0..x.len()).filter(|&it| op.rules().rounding().tolerates(it));
                self.with_errors(node, x, rounded.count(), multiplied)
            }
            op if op.is::<CachedAttention>() || op.is::<OutputLoss>() => {
                self.with_errors(node, x, 2, multiplied)
            }
            op if op.is::<LayerNorm>() || matches!(op, Op::ScatterAdd(_)) => {
                self.with_errors(node, x, 1, F32_SUM)
            }
            op if op.is::<LayerNormGradient>() => self.with_errors(node, x, 2, F32_SUM),
            _ => twin::evaluate(self.program, self.data, node, x),
        }
    }

    /// The error of its arithmetic.
    fn relative_error(&self, node: &Node) -> f64 {
        use Function::{Abs, Cast, Detach, Floor, Gate, Max, Min, Neg, Relu, Select};
        let is_i32 = || self.program.ty(node.inputs[0]).dtype == DType::I32;
        match &node.op {
            // These only select, so they are exact.
            Op::Source(_) | Op::Uniform(_) | Op::Gather(_) | Op::Broadcast(_) => 0.0,
            Op::Permute(_) | Op::Pad(_) | Op::Concat(_) => 0.0,
            op if op.rules().rounding() == Rounding::View => 0.0,
            Op::Function(Detach | Neg | Abs | Floor | Relu | Max | Min | Gate | Select) => 0.0,
            // An integer of up to 24 bits is exact.
            Op::Function(Cast(_)) if !is_i32() || size(&self.exact[node.inputs[0].0]) < 1e5 => 0.0,
            Op::Reduce(reduce) if reduce.kind == ReduceKind::Max => 0.0,
            op if pool_kind(op) == Some(PoolKind::Max) => 0.0,
            Op::Reduce(_) | Op::Scan(_) => F32_SUM,
            // cuDNN's result has the type of its operands, however the plan then stores it.
            op if op.is::<Conv>() && !super::is_on_cpu() => {
                narrow_error(self.precision.dtype()).unwrap_or(F32_SUM)
            }
            op if is_contraction(op) || op.is::<OutputLoss>() => F32_SUM,
            op if op.is::<Moments>() || op.is::<CenteredSums>() => F32_SUM,
            _ => F32,
        }
    }

    /// The error of a result whose terms may cancel.
    fn absolute_error(&self, node: &Node, x: &[&[f64]]) -> f64 {
        let results = self.program.ty(node.outputs[0]).elements() as f64;
        let terms = || (x[0].len() as f64 / results).sqrt();
        let products = || {
            let depth = self.program.flops(node) as f64 / 2.0 / results;
            size(x[0]) * size(x[1]) * depth.sqrt() * (depth / 1000.0).sqrt().max(1.0)
        };
        match &node.op {
            op if winograd_size(op).is_some() => F32_WINOGRAD * products(),
            op if is_contraction(op) => F32_SUM * products(),
            Op::Reduce(reduce) if reduce.kind == ReduceKind::Sum => F32_SUM * size(x[0]) * terms(),
            Op::Scan(_) => F32_SUM * size(x[0]),
            op if op.is::<CenteredSums>() => F32_SUM * size(x[0]) * size(x[1]).max(1.0) * terms(),
            op if op.is::<Moments>() || op.is::<PoolGradient>() => F32 * size(x[0]),
            op if pool_kind(op) == Some(PoolKind::Average) => F32 * size(x[0]),
            Op::Function(Function::Gelu | Function::GeluGradient) => F32 * size(x[0]),
            op if op.is::<LayerNormGradient>() || op.is::<Normalize>() => {
                F32 * size(x[0]) * size(x[2])
            }
            _ => 0.0,
        }
    }
}

/// The relative error of a 16-bit type.
fn narrow_error(dtype: DType) -> Option<f64> {
    match dtype {
        DType::BF16 => Some(BF16),
        DType::F16 => Some(F16),
        _ => None,
    }
}

fn is_contraction(op: &Op) -> bool {
    matches!(op, Op::MatMul(_)) || op.is::<Conv>()
}

/// The side of a convolution's kernel, if it may run in Winograd's way.
fn winograd_size(op: &Op) -> Option<usize> {
    match op.get::<Conv>()?.window {
        Window { kernel: kernel @ ([3, 3] | [5, 5]), stride: [1, 1], .. } => Some(kernel[0]),
        _ => None,
    }
}

fn pool_kind(op: &Op) -> Option<PoolKind> {
    op.get::<Pool>().map(|pool| pool.kind)
}

/// The root mean square of the finite values.
pub fn size(values: &[f64]) -> f64 {
    let squares = values.iter().filter(|value| value.is_finite()).map(|value| value * value);
    (squares.sum::<f64>() / values.len() as f64).sqrt()
}

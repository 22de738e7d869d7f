//! Causal multi-head attention.
//!
//! Queries, keys and values come side by side as `[n, t, 3c]`, and each of the three is `heads`
//! runs of `c / heads` channels. A score is a query times a key, over the root of that width.

use crate::autodiff::pull_back;
use crate::axes::{Axes, Dim, Part};
use crate::ops::{
    Backward, Composite, Gradients, Inferred, Op, Role, Rounding, Rules, no_gradient, require_f32,
};
use crate::{DType, Expr, TensorType};

/// From `qkv`, the result `[n, t, c]` and the natural logarithm of each query's sum of
/// exponentiated scores, `[n, heads, t]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    /// The number of heads.
    pub heads: usize,
}

/// From `dy`, `qkv` and both results of an [`Attention`], the gradient for `qkv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionGradient {
    /// The number of heads.
    pub heads: usize,
}

/// Attention of new tokens to themselves and to those before them.
///
/// The operands are `qkv`, a cache `[n, capacity, 2c]` of keys beside values, and the number of
/// tokens that it holds. The results are `[n, t, c]`, and the cache with the new keys and values
/// from that position on. The next cache has the old one's memory, unless a later step still reads
/// the old one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CachedAttention {
    /// The number of heads.
    pub heads: usize,
}

impl Attention {
    /// The most channels in one head.
    pub const MAX_WIDTH: usize = 256;
}

impl CachedAttention {
    /// The index of the cache among the operands, and of the next cache among the results.
    pub const CACHE: usize = 1;
}

/// `[n, t, c]`
fn sequence_axes(qkv: &TensorType, heads: usize) -> Result<[usize; 3], String> {
    require_f32(&[qkv])?;
    let [n, t, channels] = qkv.shape[..] else {
        return Err(format!("needs sequences [n, t, 3c], not the shape {:?}", qkv.shape));
    };
    if channels % 3 != 0 || heads == 0 || (channels / 3) % heads != 0 {
        return Err(format!(
            "{channels} channels are not queries, keys and values of {heads} equal heads"
        ));
    }
    match channels / 3 / heads {
        width @ 0..=Attention::MAX_WIDTH => Ok([n, t, heads * width]),
        width => Err(format!("a head has at most {} channels, not {width}", Attention::MAX_WIDTH)),
    }
}

/// `c` is the heads. `Q` stands for their queries, keys and values, and `Y` for their results.
fn by_head(axes: Axes, qkv: &TensorType, heads: usize) -> Axes {
    let width = qkv.columns() / 3 / heads;
    let factored = |repeats| Dim::Factored { axis: 'c', repeats, width };
    axes.with('Q', factored(3)).with('Y', factored(1))
}

/// Two products for each query and each key up to it.
fn causal_flops(qkv: &TensorType) -> u64 {
    (qkv.elements() as u64 / 3).saturating_mul(2 * (qkv.shape[1] as u64 + 1))
}

impl Rules for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [n, t, c] = sequence_axes(inputs[0], self.heads)?;
        Ok(vec![TensorType::f32([n, t, c]), TensorType::f32([n, self.heads, t])])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let inputs = [node.dy(), &node.inputs[0], &node.outputs[0], &node.outputs[1]];
        Ok(vec![Some(node.dy().graph.apply(AttentionGradient { heads: self.heads }, &inputs))])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Product(1)
    }

    fn role(&self, inputs: &[&TensorType], _: &TensorType) -> Role {
        Role::Attention { length: inputs[0].shape[1] }
    }

    fn flops(&self, inputs: &[&TensorType], _: &TensorType) -> u64 {
        causal_flops(inputs[0])
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        Some(by_head(Axes::new(["n.Q"], ["n.Y", "nc."]), inputs[0], self.heads))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(Self { heads: part.of('c')?.len() }.into())
    }
}

impl Rules for AttentionGradient {
    fn name(&self) -> &'static str {
        "attention gradient"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        Ok(vec![inputs[1].clone()])
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        no_gradient()
    }

    fn rounding(&self) -> Rounding {
        Rounding::Product(3)
    }

    fn role(&self, inputs: &[&TensorType], _: &TensorType) -> Role {
        Role::Attention { length: inputs[0].shape[1] }
    }

    fn flops(&self, inputs: &[&TensorType], _: &TensorType) -> u64 {
        causal_flops(inputs[1]).saturating_mul(2)
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        Some(by_head(Axes::new(["n.Y", "n.Q", "n.Y", "nc."], ["n.Q"]), inputs[1], self.heads))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(Self { heads: part.of('c')?.len() }.into())
    }
}

impl Rules for CachedAttention {
    fn name(&self) -> &'static str {
        "cached attention"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [n, t, c] = sequence_axes(inputs[0], self.heads)?;
        let (cache, position) = (inputs[Self::CACHE], inputs[2]);
        require_f32(&[cache])?;
        if !matches!(cache.shape[..], [rows, room, both] if rows == n && room >= t && both == 2 * c)
        {
            return Err(format!("needs a cache [{n}, {t} or more, {}], not {cache}", 2 * c));
        }
        if position.elements() != 1 || position.dtype != DType::I32 {
            return Err(format!("needs one integer as the position, not {position}"));
        }
        Ok(vec![TensorType::f32([n, t, c]), cache.clone()])
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        Err("it has no gradient: train with `causal_attention`".into())
    }

    fn rounding(&self) -> Rounding {
        Rounding::Product(1)
    }

    fn role(&self, inputs: &[&TensorType], _: &TensorType) -> Role {
        Role::Attention { length: inputs[0].shape[1] }
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        None
    }

    fn may_overwrite(&self, input: usize) -> bool {
        input == Self::CACHE
    }

    /// As for an empty cache, since only a run knows the position.
    fn flops(&self, inputs: &[&TensorType], _: &TensorType) -> u64 {
        causal_flops(inputs[0])
    }
}

/// Queries `[n, t, c]` against keys beside values `[n, s, 2c]`. Each query sees the keys up to its own
/// position, which `positions` gives as `[t]`. The results are those of an [`Attention`].
fn attend(heads: usize, queries: &Expr, memory: &Expr, positions: &Expr) -> Vec<Expr> {
    let (graph, shape, c) = (queries.graph(), queries.shape(), queries.channels());
    let by_head = |x: &Expr| x.reshape([shape[0], x.shape()[1], heads, c / heads]).swap_axes(1, 2);
    let [keys, values] = [0, c].map(|start| by_head(&memory.slice(2, start..start + c)));
    let scores = by_head(queries).matmul(&keys.transpose()) / ((c / heads) as f32).sqrt();
    let is_ahead = graph.arange(memory.shape()[1]).greater(&positions.unsqueeze(1));
    let scores = is_ahead.select(&graph.scalar(f32::NEG_INFINITY), &scores);
    let largest = scores.detach().max_over(&[3]);
    let weights = (scores - largest.unsqueeze_last()).exp();
    let total = weights.sum_last();
    let mixed = (weights / total.unsqueeze_last()).matmul(&values);
    vec![mixed.swap_axes(1, 2).reshape(shape), largest + total.log()]
}

impl Composite for Attention {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (qkv, c) = (&inputs[0], inputs[0].channels() / 3);
        let positions = qkv.graph.arange(qkv.shape()[1]);
        attend(self.heads, &qkv.slice(2, 0..c), &qkv.slice(2, c..3 * c), &positions)
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Composite for AttentionGradient {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        pull_back(&Attention { heads: self.heads }, &inputs[1..2], &[Some(inputs[0].clone())])
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Composite for CachedAttention {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (qkv, cache, c) = (&inputs[0], &inputs[Self::CACHE], inputs[0].channels() / 3);
        let new = qkv.slice(2, c..3 * c);
        let positions = qkv.graph.arange(qkv.shape()[1]) + inputs[2].reshape([]);
        let next = cache.scatter(1, &positions.unsqueeze(1).broadcast_to(new.shape()), &new);
        vec![attend(self.heads, &qkv.slice(2, 0..c), &next, &positions).remove(0), next]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Expr {
    /// Multi-head attention of each position to itself and those before it. This expression is
    /// `[n, t, 3c]`: queries, keys and values side by side. The result is `[n, t, c]`. A head has at
    /// most 256 channels.
    pub fn causal_attention(&self, heads: usize) -> Expr {
        self.graph.apply_real(Attention { heads }, &[self])
    }

    /// As [`causal_attention`](Self::causal_attention), for tokens that follow those whose keys and
    /// values are in the state `cache`, `[n, capacity, 2c]`. The integer input `position` says how
    /// many it holds, and the new ones are stored behind them. A run refuses a position that leaves
    /// no room for them.
    pub fn cached_attention(&self, heads: usize, cache: &Expr, position: &Expr) -> Expr {
        let length = |x: &Expr| x.shape().get(1).copied().unwrap_or(0);
        let starts = length(cache).saturating_sub(length(self)) + 1;
        let inputs = [&self.real(), cache, &position.checked("cached attention", starts)];
        let [y, next] = self.graph.apply_many(CachedAttention { heads }, &inputs);
        if y.id.is_some() {
            self.graph.assign(cache, &next);
        }
        y
    }
}

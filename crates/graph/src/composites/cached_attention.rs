//! Attention for generating text, which keeps the keys and values of earlier tokens.

use crate::axes::Axes;
use crate::ops::{
    Attention, AttentionOptions, AttentionSizes, Backward, Composite, Gradients, Inferred, Role,
    Rounding, Rules, require_f32,
};
use crate::{DType, Expr, TensorType};

/// An [`Attention`] of new tokens to themselves and to those before them. It is packed and causal, and has
/// neither bias nor dropout.
///
/// The operands are `qkv`, a cache `[n, capacity, 2 · key_heads · width]` of keys beside values, and the number
/// of tokens that it holds. The results are `[n, t, heads · width]`, and the cache with the new keys and values
/// from that position on. The next cache has the old one's memory, unless a later step still reads the old one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CachedAttention(pub Attention);

impl CachedAttention {
    /// The index of the cache among the operands, and of the next cache among the results.
    pub const CACHE: usize = 1;
}

impl Rules for CachedAttention {
    fn name(&self) -> &'static str {
        "cached attention"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let y = self.0.infer(&inputs[..1])?.remove(0);
        let AttentionSizes { samples: n, queries: t, width, .. } = self.0.sizes(inputs)?;
        let (cache, position, both) =
            (inputs[Self::CACHE], inputs[2], 2 * self.0.key_heads * width);
        require_f32(&[cache])?;
        if !matches!(cache.shape[..], [rows, room, c] if rows == n && room >= t && c == both) {
            return Err(format!("needs a cache [{n}, {t} or more, {both}], not {cache}"));
        }
        if position.elements() != 1 || position.dtype != DType::I32 {
            return Err(format!("needs one integer as the position, not {position}"));
        }
        Ok(vec![y, cache.clone()])
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        Err("it has no gradient: train with `causal_attention`".into())
    }

    fn rounding(&self) -> Rounding {
        Rounding::Product(1)
    }

    fn role(&self, inputs: &[&TensorType], result: &TensorType) -> Role {
        self.0.role(inputs, result)
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        None
    }

    fn may_overwrite(&self, input: usize) -> bool {
        input == Self::CACHE
    }

    /// As for an empty cache, since only a run knows the position.
    fn flops(&self, inputs: &[&TensorType], result: &TensorType) -> u64 {
        self.0.flops(inputs, result)
    }
}

impl Composite for CachedAttention {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (qkv, cache, [queries, ..]) = (&inputs[0], &inputs[Self::CACHE], self.0.unpack(inputs));
        let (new, half) = (qkv.slice(2, queries.channels()..qkv.channels()), cache.channels() / 2);
        let positions = qkv.graph.arange(qkv.shape()[1]) + inputs[2].reshape([]);
        let next = cache.scatter(1, &positions.unsqueeze(1).broadcast_to(new.shape()), &new);
        let sequences = [queries, next.slice(2, 0..half), next.slice(2, half..2 * half)];
        vec![self.0.attend(&sequences, &[], Some(positions)).remove(0), next]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Expr {
    /// As [`causal_attention`](Self::causal_attention), for tokens that follow those whose keys and
    /// values are in the state `cache`, `[n, capacity, 2c]`. The integer input `position` says how
    /// many it holds, and the new ones are stored behind them. A run refuses a position that leaves
    /// no room for them.
    pub fn cached_attention(&self, heads: usize, cache: &Expr, position: &Expr) -> Expr {
        self.real().extend_cache(Attention::packed_causal(heads, self.channels()), cache, position)
    }

    /// As [`cached_attention`](Self::cached_attention), for the operands of [`attention`](Self::attention).
    /// The cache has the channels of `keys` beside those of `values`, and the two have one shape. The
    /// `options` are causal, with neither mask nor dropout.
    pub fn attention_with_cache(
        &self,
        keys: &Expr,
        values: &Expr,
        options: AttentionOptions,
        cache: &Expr,
        position: &Expr,
    ) -> Expr {
        let (op, parts) = (options.op(self), [self, keys, values].map(Expr::real));
        let cause =
            match op.sizes(&parts.each_ref().map(|it| TensorType::f32(it.shape())).each_ref()) {
                Err(cause) => cause,
                Ok(_) if !op.causal || op.biased || op.dropout.is_some() => {
                    "it must be causal, and takes neither a mask nor dropout".into()
                }
                Ok(it) if (it.queries, it.width) != (it.keys, it.value_width) => {
                    format!("needs a key and a value as wide for each query, not {parts:?}")
                }
                Ok(_) => {
                    let packed = Attention { packed: true, ..op };
                    return self.graph.concat(&parts, 2).extend_cache(packed, cache, position);
                }
            };
        self.graph.fail("cached attention", cause)
    }

    fn extend_cache(&self, attention: Attention, cache: &Expr, position: &Expr) -> Expr {
        let length = |x: &Expr| x.shape().get(1).copied().unwrap_or(0);
        let starts = length(cache).saturating_sub(length(self)) + 1;
        let inputs = [self, cache, &position.checked("cached attention", starts)];
        let [y, next] = self.graph.apply_many(CachedAttention(attention), &inputs);
        if y.id.is_some() {
            self.graph.assign(cache, &next);
        }
        y
    }
}

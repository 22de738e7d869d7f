//! Multi-head attention: Vaswani et al., "Attention Is All You Need" (2017).
//!
//! Queries are `[n, t, heads · width]`. Keys and values are `[n, s, key_heads · width]`, where the values
//! may have a width of their own. Each run of `heads / key_heads` query heads shares one head of keys and
//! values: Ainslie et al., "GQA" (2023). A *score* is a query times a key, times the scale, plus any bias.

use crate::autodiff::pull_back;
use crate::axes::{Axes, Dim, Part};
use crate::ops::{
    Backward, Composite, Gradients, Inferred, Op, Role, Rounding, Rules, Uniform, no_gradient,
    require_f32,
};
use crate::{DType, Expr, TensorType};

/// The values, averaged for each query by the softmax of its scores.
///
/// The operands are the queries, keys and values, then any bias, then any dropout's counter. The results are
/// `[n, t, heads · value_width]` and, for the gradient, the logarithm of each query's sum of exponentiated
/// scores, as `[n, key_heads, group · t]`.
///
/// A bias can be so large that this logarithm would lose the sum to rounding. So with a bias, a third result
/// holds each query's largest score, and the second is of the scores less that. A query whose scores are
/// all −∞ gets zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// The heads of the queries.
    pub heads: usize,
    /// The heads of the keys and values.
    pub key_heads: usize,
    /// Whether queries, keys and values lie side by side in one operand. One product then makes them, and one
    /// tensor is their gradient, under any cut by heads and in any precision.
    pub packed: bool,
    /// What multiplies each product of a query and a key.
    pub scale: f32,
    /// Whether query `i` sees only the keys up to `i`.
    pub causal: bool,
    /// Whether it has a bias `[n, heads, t, s]`, of which each axis but the last may have size 1.
    pub biased: bool,
    /// The dropout of the softmax's weights.
    pub dropout: Option<AttentionDropout>,
}

/// Drops weights as [`Expr::dropout`] would from the tensor `[n, heads, t, s]` of all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionDropout {
    /// The share that is dropped.
    pub probability: f32,
    /// As in [`Uniform`].
    pub stream: u64,
    /// The heads of the whole attention, of which this may be a part.
    pub all_heads: usize,
    /// The part's first sample.
    pub first_sample: usize,
    /// The part's first head.
    pub first_head: usize,
}

/// The sizes that an [`Attention`] takes from its operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionSizes {
    /// `n`
    pub samples: usize,
    /// `t`
    pub queries: usize,
    /// `s`
    pub keys: usize,
    /// The channels of one head's queries and keys.
    pub width: usize,
    /// The channels of one head's values.
    pub value_width: usize,
}

/// The gradients for the queries, keys and values of an [`Attention`], packed if those are.
///
/// The operands are `dy`, the queries, keys and values, all forward results, and the other forward operands.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionGradient {
    /// The forward op.
    pub forward: Attention,
    /// Whether a last result holds the gradient for the scores, `[n, heads, t, s]`, as a bias needs.
    pub for_scores: bool,
}

impl AttentionDropout {
    /// The numbers for all heads of this part's samples. A weight is kept if its number exceeds the probability.
    pub fn numbers(
        &self,
        AttentionSizes { samples, queries, keys, .. }: AttentionSizes,
    ) -> Uniform {
        let first = (self.first_sample * self.all_heads * queries * keys) as u64;
        Uniform { shape: vec![samples, self.all_heads, queries, keys], stream: self.stream, first }
    }
}

impl Attention {
    /// GPT-2's form, for an operand with this many channels.
    pub(super) fn packed_causal(heads: usize, channels: usize) -> Self {
        let scale = default_scale(channels / 3, heads);
        let (packed, causal) = (true, true);
        Self { heads, key_heads: heads, packed, scale, causal, biased: false, dropout: None }
    }

    /// How many operands hold the queries, keys and values.
    pub fn sequence_operands(&self) -> usize {
        if self.packed { 1 } else { 3 }
    }

    /// How many results it has.
    pub fn results(&self) -> usize {
        2 + usize::from(self.biased)
    }

    /// How many query heads share a head of keys and values.
    pub fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    /// Its sizes, from operands that start with the queries, keys and values.
    pub fn sizes(&self, inputs: &[&TensorType]) -> Result<AttentionSizes, String> {
        let Self { heads, key_heads, .. } = *self;
        let shapes: Vec<_> =
            inputs[..self.sequence_operands()].iter().map(|it| &it.shape[..]).collect();
        let width = |channels: usize, count: usize, what: &str, heads: usize| {
            let cause = || format!("{channels} channels are not {what} of {heads} equal heads");
            channels.is_multiple_of(count).then(|| channels / count).ok_or_else(cause)
        };
        let sizes = match shapes[..] {
            [&[samples, queries, all]] => {
                let count = heads.saturating_add(key_heads.saturating_mul(2));
                let width = width(all, count, "queries, keys and values", heads)?;
                AttentionSizes { samples, queries, keys: queries, width, value_width: width }
            }
            [shape] => return Err(format!("needs sequences [n, t, 3c], not the shape {shape:?}")),
            [&[samples, queries, q], &[n, keys, k], &[m, s, v]]
                if [n, m, s] == [samples, samples, keys] =>
            {
                let value_width = width(v, key_heads, "values", key_heads)?;
                let width = width(q, heads, "queries", heads)?;
                if key_heads * width != k {
                    return Err(format!(
                        "{k} channels are not keys of {key_heads} heads as wide as the queries' {width}"
                    ));
                }
                AttentionSizes { samples, queries, keys, width, value_width }
            }
            _ => {
                return Err(format!(
                    "needs queries [n, t, _], keys [n, s, _] and values [n, s, _], not {shapes:?}"
                ));
            }
        };
        match heads.is_multiple_of(key_heads) {
            true => Ok(sizes),
            false => Err(format!("{heads} heads cannot share {key_heads} heads of keys equally")),
        }
    }

    /// The queries, keys and values among `inputs`.
    pub(super) fn unpack(&self, inputs: &[Expr]) -> [Expr; 3] {
        if !self.packed {
            return std::array::from_fn(|index| inputs[index].clone());
        }
        let width = inputs[0].channels() / (self.heads + 2 * self.key_heads);
        let edges = [0, self.heads, self.heads + self.key_heads, self.heads + 2 * self.key_heads];
        std::array::from_fn(|part| inputs[0].slice(2, edges[part] * width..edges[part + 1] * width))
    }

    /// Records the results from primitives. `rest` are the operands behind the values. With `positions`, which
    /// is `[t]`, each query sees only the keys up to its own position.
    pub(super) fn attend(
        &self,
        [q, k, v]: &[Expr; 3],
        rest: &[Expr],
        positions: Option<Expr>,
    ) -> Vec<Expr> {
        let (graph, Self { heads, key_heads, .. }) = (q.graph(), *self);
        let (n, t, s) = (q.shape()[0], q.shape()[1], k.shape()[1]);
        let (width, value_width) = (q.channels() / heads, v.channels() / key_heads);
        let by_head = |x: &Expr, heads: usize| {
            x.reshape([n, x.shape()[1], heads, x.channels() / heads]).swap_axes(1, 2)
        };
        // The queries of a group lie one below the other, so that no key is repeated.
        let by_group = |x: &Expr| x.reshape([n, key_heads, self.group() * t, x.channels()]);
        let products = by_group(&by_head(q, heads)).matmul(&by_head(k, key_heads).transpose());
        let mut scores = products.reshape([n, heads, t, s]) * self.scale;
        if self.biased {
            scores = scores + &rest[0];
        }
        if let Some(positions) = positions {
            let is_ahead = graph.arange(s).greater(&positions.unsqueeze(1));
            scores = is_ahead.select(&graph.scalar(f32::NEG_INFINITY), &scores);
        }
        // Where all scores are −∞, the largest is finite and the total is 1, which gives zeros and no NaN.
        let largest = scores.detach().max_over(&[3]).maximum(&graph.scalar(f32::MIN));
        let exponentials = (scores - largest.unsqueeze_last()).exp();
        let total = exponentials.sum_last();
        let total = &total + !&total;
        let mut weights = exponentials / total.unsqueeze_last();
        if let Some((dropout, counter)) = self.dropout.zip(rest.last()) {
            let sizes = AttentionSizes { samples: n, queries: t, keys: s, width, value_width };
            let own = dropout.first_head..dropout.first_head + heads;
            let numbers = graph.apply(dropout.numbers(sizes), &[counter]).slice(1, own);
            weights = weights.dropout_by(&numbers, dropout.probability);
        }
        let mixed = by_group(&weights).matmul(&by_head(v, key_heads));
        let y = mixed.reshape([n, heads, t, value_width]).swap_axes(1, 2).reshape([
            n,
            t,
            heads * value_width,
        ]);
        let figures =
            if self.biased { vec![total.log(), largest] } else { vec![largest + total.log()] };
        [y].into_iter()
            .chain(figures.iter().map(|it| it.reshape([n, key_heads, self.group() * t])))
            .collect()
    }

    /// The dimensions of the queries, keys and values, of the other operands, and of the results. `c` is the heads
    /// of the keys, each with its group of query heads.
    fn dims(&self, sizes: AttentionSizes, rest: &[&TensorType]) -> [Vec<Vec<Dim>>; 3] {
        // Dropout finds its numbers from a tile's first sample and head.
        let [n, c] = ['n', 'c'].map(if self.dropout.is_some() { Dim::Run } else { Dim::Axis });
        let (group, AttentionSizes { width, value_width, .. }) = (self.group(), sizes);
        let factored = |repeats, width| Dim::Factored { axis: 'c', repeats, width };
        let sequence = |repeats, width| vec![n, Dim::Whole, factored(repeats, width)];
        let sequences = match self.packed {
            true => vec![sequence(3, width)],
            false => [group * width, width, value_width].map(|width| sequence(1, width)).into(),
        };
        let mut others: Vec<_> = rest.iter().map(|ty| vec![Dim::Whole; ty.shape.len()]).collect();
        if self.biased {
            for (axis, size, dim) in [(0, sizes.samples, n), (1, self.heads, factored(1, group))] {
                if rest[0].shape[axis] == size {
                    others[0][axis] = dim;
                }
            }
        }
        let mut results = vec![vec![n, c, Dim::Whole]; self.results()];
        results[0] = sequence(1, group * value_width);
        [sequences, others, results]
    }

    fn part(&self, part: Part) -> Self {
        let own = part.of('c').unwrap_or(0..self.key_heads);
        let dropout = self.dropout.map(|dropout| AttentionDropout {
            first_sample: dropout.first_sample + part.of('n').map_or(0, |samples| samples.start),
            first_head: dropout.first_head + own.start * self.group(),
            ..dropout
        });
        Self { heads: own.len() * self.group(), key_heads: own.len(), dropout, ..*self }
    }
}

/// One over the root of a head's width.
pub(super) fn default_scale(channels: usize, heads: usize) -> f32 {
    (heads as f64 / channels as f64).sqrt() as f32
}

impl Rules for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let AttentionSizes { samples: n, queries: t, keys: s, value_width, .. } =
            self.sizes(inputs)?;
        let (reals, counter) = inputs.split_at(self.sequence_operands() + usize::from(self.biased));
        require_f32(reals)?;
        if let Some(counter) = counter.iter().find(|ty| ty.dtype != DType::I32) {
            return Err(format!("dropout needs an integer counter, not {counter}"));
        }
        if !self.scale.is_finite() {
            return Err(format!("the scale must be finite, not {}", self.scale));
        }
        let (scores, bias) = ([n, self.heads, t, s], &reals[reals.len() - 1].shape);
        let stretches = |(&own, all): (&usize, usize)| own == all || own == 1;
        if self.biased
            && !(bias.len() == 4 && bias[3] == s && bias.iter().zip(scores).all(stretches))
        {
            return Err(format!(
                "the mask {bias:?} does not broadcast to [n, heads, queries, keys], which is {scores:?}"
            ));
        }
        let mut results =
            vec![TensorType::f32([n, self.key_heads, self.group() * t]); self.results()];
        results[0] = TensorType::f32([n, t, self.heads * value_width]);
        Ok(results)
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (sequences, rest) = node.inputs.split_at(self.sequence_operands());
        let operands: Vec<_> =
            [node.dy()].into_iter().chain(sequences).chain(&node.outputs).chain(rest).collect();
        let op = AttentionGradient {
            forward: *self,
            for_scores: self.biased && node.wants(sequences.len()),
        };
        let found = node.dy().graph.record_node(op.into(), &operands);
        let inputs = node.inputs.iter().zip(found).enumerate();
        Ok(inputs
            .map(|(index, (input, found))| node.input(index, || found.sum_to(&input.shape())))
            .collect())
    }

    fn rounding(&self) -> Rounding {
        Rounding::Product(self.sequence_operands())
    }

    fn role(&self, inputs: &[&TensorType], _: &TensorType) -> Role {
        Role::Attention { length: inputs[self.sequence_operands() - 1].shape[1] }
    }

    /// Two products for each query and each key that it may see.
    fn flops(&self, inputs: &[&TensorType], _: &TensorType) -> u64 {
        let Ok(sizes) = self.sizes(inputs) else { return 0 };
        let [queries, keys] = [sizes.queries, sizes.keys].map(|size| size as u128);
        let short = if self.causal { queries.min(keys) } else { 0 };
        let pairs = short * (short + 1) / 2 + (queries - short) * keys;
        let channels = sizes.samples * self.heads * (sizes.width + sizes.value_width);
        u64::try_from(2 * pairs * channels as u128).unwrap_or(u64::MAX)
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let [sequences, rest, results] =
            self.dims(self.sizes(inputs).ok()?, &inputs[self.sequence_operands()..]);
        Some(Axes::of_dims([sequences, rest].concat(), results))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(self.part(part).into())
    }
}

impl Composite for Attention {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let positions = self.causal.then(|| inputs[0].graph.arange(inputs[0].shape()[1]));
        self.attend(&self.unpack(inputs), &inputs[self.sequence_operands()..], positions)
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl AttentionGradient {
    /// Its operands behind `dy`: the queries, keys and values, the forward results, and the rest.
    pub fn operands<'a, T>(&self, inputs: &'a [T]) -> [&'a [T]; 3] {
        let (sequences, others) = inputs[1..].split_at(self.forward.sequence_operands());
        let (results, rest) = others.split_at(self.forward.results());
        [sequences, results, rest]
    }
}

impl Rules for AttentionGradient {
    fn name(&self) -> &'static str {
        "attention gradient"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let [sequences, ..] = self.operands(inputs);
        let AttentionSizes { samples, queries, keys, .. } = self.forward.sizes(sequences)?;
        let scores =
            self.for_scores.then(|| TensorType::f32([samples, self.forward.heads, queries, keys]));
        Ok(sequences.iter().copied().cloned().chain(scores).collect())
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        no_gradient()
    }

    fn rounding(&self) -> Rounding {
        Rounding::Product(self.forward.sequence_operands() + 2)
    }

    fn role(&self, inputs: &[&TensorType], result: &TensorType) -> Role {
        self.forward.role(&inputs[1..], result)
    }

    fn flops(&self, inputs: &[&TensorType], result: &TensorType) -> u64 {
        self.forward.flops(&inputs[1..], result).saturating_mul(2)
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let [sequences, _, rest] = self.operands(inputs);
        let [sequences, rest, results] =
            self.forward.dims(self.forward.sizes(sequences).ok()?, rest);
        let heads = Dim::Factored { axis: 'c', repeats: 1, width: self.forward.group() };
        let scores = self.for_scores.then(|| vec![sequences[0][0], heads, Dim::Whole, Dim::Whole]);
        let inputs = [&results[..1], &sequences, &results, &rest].concat();
        Some(Axes::of_dims(inputs, sequences.into_iter().chain(scores).collect()))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(Self { forward: self.forward.part(part), ..*self }.into())
    }
}

impl Composite for AttentionGradient {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let [sequences, _, rest] = self.operands(inputs);
        let mut operands = [sequences, rest].concat();
        if self.for_scores {
            let (bias, shape) = (&mut operands[sequences.len()], inputs[0].shape());
            *bias = bias.broadcast_to([shape[0], self.forward.heads, shape[1], bias.channels()]);
        }
        let mut gradients = pull_back(&self.forward, &operands, &[Some(inputs[0].clone())]);
        gradients.truncate(sequences.len() + usize::from(self.for_scores));
        gradients
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

/// The settings of [`Expr::attention`], which also takes a plain number of heads. The defaults are those of
/// PyTorch's `scaled_dot_product_attention`.
#[derive(Clone, Debug)]
#[must_use]
pub struct AttentionOptions {
    heads: usize,
    key_heads: usize,
    scale: Option<f32>,
    causal: bool,
    mask: Option<Expr>,
    dropout: Option<(f32, Expr)>,
}

impl AttentionOptions {
    /// Attention with this many heads, in which each query sees all keys.
    pub fn new(heads: usize) -> Self {
        Self { heads, key_heads: heads, scale: None, causal: false, mask: None, dropout: None }
    }

    /// Gives the keys and values fewer heads, each of which serves a run of the queries' heads.
    pub fn key_heads(self, key_heads: usize) -> Self {
        Self { key_heads, ..self }
    }

    /// Sets what multiplies each product of a query and a key. The default is one over the root of their width.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Lets query `i` see only the keys up to `i`, whatever the two lengths are. A mask may hide more.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Sets a mask that broadcasts to `[n, heads, queries, keys]`. Booleans say which keys a query sees. Real
    /// numbers are added to the scores, and have a gradient. A query that sees no key gets zeros.
    pub fn mask(self, mask: &Expr) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Applies [`Expr::dropout`] to the softmax's weights.
    pub fn dropout(self, probability: f32, counter: &Expr) -> Self {
        Self { dropout: (probability != 0.0).then(|| (probability, counter.clone())), ..self }
    }

    /// The op on separate operands, for queries with this many channels. Dropout takes a stream of `queries`' graph.
    pub(super) fn op(&self, queries: &Expr) -> Attention {
        let Self { heads, key_heads, causal, .. } = *self;
        let scale = self.scale.unwrap_or_else(|| default_scale(queries.channels(), heads));
        let dropout = self.dropout.as_ref().map(|&(probability, _)| AttentionDropout {
            probability,
            stream: queries.graph.new_stream(),
            all_heads: heads,
            first_sample: 0,
            first_head: 0,
        });
        Attention {
            heads,
            key_heads,
            packed: false,
            scale,
            causal,
            biased: self.mask.is_some(),
            dropout,
        }
    }
}

impl From<usize> for AttentionOptions {
    fn from(heads: usize) -> Self {
        Self::new(heads)
    }
}

/// A mask as the bias of an [`Attention`] to this many keys.
fn as_bias(mask: &Expr, keys: usize) -> Expr {
    let graph = mask.graph();
    let bias = match mask.dtype() {
        DType::Bool => mask.select(&graph.scalar(0.0), &graph.scalar(f32::NEG_INFINITY)),
        dtype if dtype.is_real() => mask.real(),
        // Adding ones and zeros would hide nothing.
        _ => {
            return graph
                .fail("attention", "a mask is boolean or real; cast integers to `DType::Bool`");
        }
    };
    let shape = [vec![1; 4usize.saturating_sub(mask.shape().len())], mask.shape()].concat();
    match shape[..] {
        [n, heads, t, 1] => bias.reshape(shape).broadcast_to([n, heads, t, keys]),
        _ => bias.reshape(shape),
    }
}

impl Expr {
    /// Multi-head attention of these queries `[n, t, heads · width]` to `keys` `[n, s, key_heads · width]` and
    /// `values` `[n, s, key_heads · value_width]`. The result is `[n, t, heads · value_width]`.
    pub fn attention(
        &self,
        keys: &Expr,
        values: &Expr,
        options: impl Into<AttentionOptions>,
    ) -> Expr {
        let options = options.into();
        if let Some((probability, _)) =
            options.dropout.as_ref().filter(|it| !(0.0..1.0).contains(&it.0))
        {
            return self
                .graph
                .fail("attention", format!("a dropout of {probability} is not in [0, 1)"));
        }
        let mut operands = vec![self.real(), keys.real(), values.real()];
        operands.extend(
            options
                .mask
                .iter()
                .map(|mask| as_bias(mask, keys.shape().get(1).copied().unwrap_or(1))),
        );
        operands.extend(options.dropout.iter().map(|(_, counter)| counter.clone()));
        self.graph.apply(options.op(self), &operands.iter().collect::<Vec<_>>())
    }

    /// Multi-head attention of each position to itself and those before it. This expression is
    /// `[n, t, 3c]`: queries, keys and values side by side. The result is `[n, t, c]`.
    pub fn causal_attention(&self, heads: usize) -> Expr {
        self.graph.apply_real(Attention::packed_causal(heads, self.channels()), &[self])
    }
}

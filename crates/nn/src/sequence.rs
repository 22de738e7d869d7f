//! The layers of transformers, on sequences `[n, t, c]`. GELU and the fused output loss have no
//! parameters of their own, and are methods of [`Expr`].

use shardwise_graph::{AttentionOptions, Expr};

use crate::{Init, Linear, Mode, Net, StepInputs};

/// The settings of [`Net::embedding`]. The default start is that of PyTorch's `Embedding`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Embedding {
    shape: [usize; 2],
    weight: Init,
}

impl Embedding {
    /// A table of `count` rows of `width` numbers.
    pub fn new(count: usize, width: usize) -> Self {
        Self { shape: [count, width], weight: Init::Normal { mean: 0.0, std: 1.0 } }
    }

    /// Sets how the table starts.
    pub fn init(self, weight: Init) -> Self {
        Self { weight, ..self }
    }
}

/// The settings of [`Net::causal_attention`], which also takes a plain number of heads.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Attention {
    heads: usize,
    input: Init,
    output: Init,
}

impl Attention {
    /// Attention with this many heads, whose weights start with a deviation of 0.02.
    pub fn new(heads: usize) -> Self {
        let weight = Init::Normal { mean: 0.0, std: 0.02 };
        Self { heads, input: weight, output: weight }
    }

    /// Sets how the weights before and after the heads start.
    pub fn init(self, input: Init, output: Init) -> Self {
        Self { input, output, ..self }
    }
}

impl From<usize> for Attention {
    fn from(heads: usize) -> Self {
        Self::new(heads)
    }
}

/// Where [`Net::cached_attention`] keeps the keys and values of earlier tokens: in a state for each
/// layer, which is no parameter and is never saved.
#[derive(Clone, Debug)]
pub struct KeyValueCache {
    capacity: usize,
    start: Expr,
}

impl KeyValueCache {
    /// Room for `capacity` tokens. The integer input `start` says how many came before this run's.
    pub fn new(capacity: usize, start: &Expr) -> Self {
        Self { capacity, start: start.clone() }
    }

    /// The state of the scope `net`, for the sequences of `tokens`.
    fn state(&self, net: &Net, tokens: &Expr, channels: usize) -> Expr {
        let sequences = tokens.shape().first().copied().unwrap_or(1);
        net.graph().state(&net.full_name("cache"), [sequences, self.capacity, channels])
    }
}

impl Net<'_> {
    /// The row of a table for each of the integers `ids`, along a new last axis.
    pub fn embedding(&self, name: impl AsRef<str>, ids: &Expr, embedding: Embedding) -> Expr {
        self.layer(&name, |_| self.embedding_table(&name, embedding).lookup(ids))
    }

    /// The whole table of the [`embedding`](Self::embedding) `name`: to tie an output layer to
    /// it, or to take its first rows as positions.
    pub fn embedding_table(&self, name: impl AsRef<str>, embedding: Embedding) -> Expr {
        self.scope(name).parameter("weight", embedding.shape, embedding.weight)
    }

    /// [`Expr::attention`] as a layer that a strategy can cut by heads. It has no parameters. In training it
    /// drops this share of the softmax's weights, as [`dropout`](Self::dropout) would.
    pub fn attention(
        &self,
        name: impl AsRef<str>,
        [queries, keys, values]: [&Expr; 3],
        options: impl Into<AttentionOptions>,
        dropout: f32,
    ) -> Expr {
        let mut options = options.into();
        if dropout != 0.0 && self.mode() == Mode::Training {
            options = options.dropout(dropout, &StepInputs::random_counter(self.graph()));
        }
        self.layer(name, |_| queries.attention(keys, values, options))
    }

    /// Causal [`attention`](Self::attention) for tokens that follow those in `cache`, to which it adds them. It
    /// has no gradient.
    pub fn attention_with_cache(
        &self,
        name: impl AsRef<str>,
        [queries, keys, values]: [&Expr; 3],
        options: AttentionOptions,
        cache: &KeyValueCache,
    ) -> Expr {
        self.layer(name, |net| {
            let state = cache.state(net, keys, 2 * keys.channels());
            queries.attention_with_cache(keys, values, options, &state, &cache.start)
        })
    }

    /// Causal [`attention`](Self::attention) for both training and generating, which has a `cache`. With a
    /// `window`, each token sees only so many, itself included. The `options` are neither causal nor masked.
    pub fn decoder_attention(
        &self,
        name: impl AsRef<str>,
        operands @ [queries, keys, values]: [&Expr; 3],
        options: AttentionOptions,
        dropout: f32,
        window: Option<usize>,
        cache: Option<&KeyValueCache>,
    ) -> Expr {
        let (graph, length) = (self.graph(), queries.shape().get(1).copied().unwrap_or(1));
        let reach = cache.map_or(length, |cache| cache.capacity);
        let Some(window) = window.filter(|&window| window < reach) else {
            return match cache {
                None => self.attention(name, operands, options.causal(), dropout),
                Some(cache) => self.attention_with_cache(name, operands, options.causal(), cache),
            };
        };
        let mask = |positions: &Expr| {
            let distances = positions.unsqueeze(1) - graph.arange(reach);
            let is_near = distances.less(&graph.integer(window as i32));
            distances.greater_equal(&graph.integer(0)) & is_near
        };
        let Some(cache) = cache else {
            let options = options.causal().mask(&mask(&graph.arange(length)));
            return self.attention(name, operands, options, dropout);
        };
        self.layer(name, |net| {
            let (positions, half) = (graph.arange(length) + &cache.start, keys.channels());
            let new = graph.concat(&[keys.clone(), values.clone()], 2);
            let state = cache.state(net, keys, 2 * half);
            let all = state.scatter(1, &positions.unsqueeze(1).broadcast_to(new.shape()), &new);
            graph.assign(&state, &all);
            let [keys, values] = [0, half].map(|first| all.slice(2, first..first + half));
            queries.attention(&keys, &values, options.mask(&mask(&positions)))
        })
    }

    /// Multi-head self-attention in which each position sees itself and those before it. Its
    /// projections are `c_attn`, which makes queries, keys and values at once, and `c_proj`.
    pub fn causal_attention(
        &self,
        name: impl AsRef<str>,
        x: &Expr,
        attention: impl Into<Attention>,
    ) -> Expr {
        let attention = attention.into();
        self.project(name, x, attention, |net, qkv| net.attend(qkv, attention.heads, None))
    }

    /// [`causal_attention`](Self::causal_attention) for tokens that follow those in `cache`, to
    /// which it adds them. It has the same parameters, and no gradient.
    pub fn cached_attention(
        &self,
        name: impl AsRef<str>,
        x: &Expr,
        attention: impl Into<Attention>,
        cache: &KeyValueCache,
    ) -> Expr {
        let attention = attention.into();
        self.project(name, x, attention, |net, qkv| net.attend(qkv, attention.heads, Some(cache)))
    }

    /// Causal attention without projections, for a model that has its own. `qkv` is `[n, t, 3c]`:
    /// queries, keys and values side by side. The result is `[n, t, c]`. A `cache` is kept under
    /// the name of this scope.
    pub fn attend(&self, qkv: &Expr, heads: usize, cache: Option<&KeyValueCache>) -> Expr {
        let Some(cache) = cache else { return qkv.causal_attention(heads) };
        qkv.cached_attention(heads, &cache.state(self, qkv, qkv.channels() / 3 * 2), &cache.start)
    }

    fn project(
        &self,
        name: impl AsRef<str>,
        x: &Expr,
        Attention { input, output, .. }: Attention,
        attend: impl FnOnce(&Net, &Expr) -> Expr,
    ) -> Expr {
        let linear = |outputs, weight| Linear::new(outputs).inputs_first(weight).bias(Init::ZEROS);
        self.layer(name, |net| {
            let qkv = net.linear("c_attn", x, linear(3 * x.channels(), input));
            net.linear("c_proj", &attend(net, &qkv), linear(x.channels(), output))
        })
    }
}

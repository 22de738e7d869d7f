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
    padding: Option<i32>,
}

impl Embedding {
    /// A table of `count` rows of `width` numbers.
    pub fn new(count: usize, width: usize) -> Self {
        Self { shape: [count, width], weight: Init::Normal { mean: 0.0, std: 1.0 }, padding: None }
    }

    /// Sets how the table starts.
    pub fn init(self, weight: Init) -> Self {
        Self { weight, ..self }
    }

    /// The row that does not learn from being read: PyTorch's `padding_idx`.
    pub fn padding(self, padding: Option<i32>) -> Self {
        Self { padding, ..self }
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

/// Where a causal model finds the tokens that came before each of those `[n, t]` that it is given.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Past<'a> {
    /// In its row, which is one text.
    Row,
    /// In its row, which has several texts end to end. These integers `[n, t]` are each token's position in
    /// its own text, and it sees no other.
    Packed(&'a Expr),
    /// Also in a cache, as in generating. These integers `[t]` are the tokens' positions.
    Cached(&'a Expr, &'a KeyValueCache),
}

impl<'a> Past<'a> {
    /// The positions of the tokens, unless they count from 0 along each row.
    pub fn positions(self) -> Option<&'a Expr> {
        match self {
            Self::Row => None,
            Self::Packed(positions) | Self::Cached(positions, _) => Some(positions),
        }
    }
}

impl Net<'_> {
    /// The row of a table for each of the integers `ids`, along a new last axis.
    pub fn embedding(&self, name: impl AsRef<str>, ids: &Expr, embedding: Embedding) -> Expr {
        self.layer(&name, |_| {
            let table = self.embedding_table(&name, embedding);
            embedding
                .padding
                .map_or_else(|| table.lookup(ids), |row| table.lookup_with_padding(ids, row))
        })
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

    /// Causal [`attention`](Self::attention) to the `past`, for both training and generating. With a `window`,
    /// each token sees only so many, itself included. The `options` are neither causal nor masked.
    pub fn decoder_attention(
        &self,
        name: impl AsRef<str>,
        operands @ [queries, keys, values]: [&Expr; 3],
        options: AttentionOptions,
        dropout: f32,
        window: Option<usize>,
        past: Past,
    ) -> Expr {
        let (graph, length) = (self.graph(), queries.shape().get(1).copied().unwrap_or(1));
        let Past::Cached(_, cache) = past else {
            let mask = self.layer(&name, |net| net.mask_within_rows(length, window, past));
            let options = mask.iter().fold(options.causal(), AttentionOptions::mask);
            return self.attention(name, operands, options, dropout);
        };
        let Some(window) = window.filter(|&window| window < cache.capacity) else {
            return self.attention_with_cache(name, operands, options.causal(), cache);
        };
        self.layer(name, |net| {
            let (positions, half) = (graph.arange(length) + &cache.start, keys.channels());
            let new = graph.concat(&[keys.clone(), values.clone()], 2);
            let state = cache.state(net, keys, 2 * half);
            let all = state.scatter(1, &positions.unsqueeze(1).broadcast_to(new.shape()), &new);
            graph.assign(&state, &all);
            let [keys, values] = [0, half].map(|first| all.slice(2, first..first + half));
            let distances = positions.unsqueeze(1) - graph.arange(cache.capacity);
            let is_near = distances.less(&graph.integer(window as i32));
            let mask = distances.greater_equal(&graph.integer(0)) & is_near;
            queries.attention(&keys, &values, options.mask(&mask))
        })
    }

    /// Which earlier keys a query may see, unless that is all of its row.
    fn mask_within_rows(&self, length: usize, window: Option<usize>, past: Past) -> Option<Expr> {
        let graph = self.graph();
        let window = window.filter(|&it| it < length).map(|it| graph.integer(it as i32 - 1));
        let start_of_text = past.positions().map(|it| it.unsqueeze(1).unsqueeze(3));
        let furthest = window.into_iter().chain(start_of_text).reduce(|a, b| a.minimum(&b))?;
        Some((graph.arange(length).unsqueeze(1) - graph.arange(length)).less_equal(&furthest))
    }

    /// Multi-head self-attention in which each position sees itself and those before it. Its
    /// projections are `c_attn`, which makes queries, keys and values at once, and `c_proj`.
    pub fn causal_attention(
        &self,
        name: impl AsRef<str>,
        x: &Expr,
        attention: impl Into<Attention>,
    ) -> Expr {
        self.self_attention(name, x, attention, Past::Row)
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
        // Attention itself reads no positions.
        self.self_attention(name, x, attention, Past::Cached(&cache.start, cache))
    }

    /// [`causal_attention`](Self::causal_attention) to any `past`.
    pub fn self_attention(
        &self,
        name: impl AsRef<str>,
        x: &Expr,
        attention: impl Into<Attention>,
        past: Past,
    ) -> Expr {
        let Attention { heads, input, output } = attention.into();
        let linear = |outputs, weight| Linear::new(outputs).inputs_first(weight).bias(Init::ZEROS);
        self.layer(name, |net| {
            let qkv = net.linear("c_attn", x, linear(3 * x.channels(), input));
            net.linear("c_proj", &net.attend(&qkv, heads, past), linear(x.channels(), output))
        })
    }

    /// Causal attention without projections, for a model that has its own. `qkv` is `[n, t, 3c]`:
    /// queries, keys and values side by side. The result is `[n, t, c]`. A cache is kept under
    /// the name of this scope.
    pub fn attend(&self, qkv: &Expr, heads: usize, past: Past) -> Expr {
        if let Past::Cached(_, cache) = past {
            let state = cache.state(self, qkv, qkv.channels() / 3 * 2);
            return qkv.cached_attention(heads, &state, &cache.start);
        }
        let length = qkv.shape().get(1).copied().unwrap_or(1);
        let Some(mask) = self.mask_within_rows(length, None, past) else {
            return qkv.causal_attention(heads);
        };
        let [queries, keys, values] = qkv.chunk(2);
        queries.attention(&keys, &values, AttentionOptions::new(heads).causal().mask(&mask))
    }
}

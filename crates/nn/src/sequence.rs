//! The layers of transformers, on sequences `[n, t, c]`. GELU and the fused output loss have no
//! parameters of their own, and are methods of [`Expr`].

use shardwise_graph::Expr;

use crate::{Init, Linear, Net};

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

    /// Normalises each row over the last axis, with PyTorch's epsilon of 1e-5.
    pub fn layer_norm(&self, name: impl AsRef<str>, x: &Expr) -> Expr {
        self.layer_norm_with(name, x, 1e-5)
    }

    /// [`layer_norm`](Self::layer_norm) that adds another `epsilon` to the variance.
    pub fn layer_norm_with(&self, name: impl AsRef<str>, x: &Expr, epsilon: f32) -> Expr {
        self.layer(name, |net| {
            let weight = net.parameter("weight", [x.channels()], Init::ONES);
            let bias = net.parameter("bias", [x.channels()], Init::ZEROS);
            x.layer_norm(&weight, &bias, epsilon)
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
        let Some(KeyValueCache { capacity, start }) = cache else {
            return qkv.causal_attention(heads);
        };
        let sequences = qkv.shape().first().copied().unwrap_or(1);
        let shape = [sequences, *capacity, qkv.channels() / 3 * 2];
        qkv.cached_attention(heads, &self.graph().state(&self.full_name("cache"), shape), start)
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

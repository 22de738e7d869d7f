use serde::{Deserialize, Serialize};
use shardwise_graph::{Expr, Reduction};
use shardwise_nn::{Attention, Embedding, Init, KeyValueCache, Linear, Net};

const DEVIATION: f32 = 0.02;
const WEIGHT: Init = Init::Normal { mean: 0.0, std: DEVIATION };
const MAX_LAYERS: usize = 1024;
const MAX_SIZE: usize = 1 << 24;

/// A GPT-2 of any size, with the names and shapes of transformers' `GPT2LMHeadModel`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gpt2 {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The number of positions.
    pub context: usize,
    /// The channels of a position.
    pub width: usize,
    /// The channels within each block's feed-forward part.
    pub inner_width: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The attention heads of a block.
    pub heads: usize,
    /// What layer norm adds to the variance.
    pub epsilon: f32,
    /// The dropout probability of the embeddings and of each residual branch.
    pub dropout: f32,
    /// The dropout probability of the embeddings, where it is another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub embedding_dropout: Option<f32>,
    /// Whether the output layer's weight is the embedding of the tokens.
    pub tied: bool,
    /// The token that ends a text, if any does.
    pub end_of_text: Option<u32>,
}

impl Gpt2 {
    /// `gpt2`: the model of 124M parameters, without dropout.
    pub const SMALL: Self = Self {
        vocabulary: 50_257,
        context: 1024,
        width: 768,
        inner_width: 3072,
        layers: 12,
        heads: 12,
        epsilon: 1e-5,
        dropout: 0.0,
        embedding_dropout: None,
        tied: true,
        end_of_text: Some(50_256),
    };

    /// `gpt2-tiny`: 4 layers, 4 heads, a width of 128, and bytes as its tokens.
    pub const TINY: Self = Self {
        vocabulary: 256,
        context: 256,
        width: 128,
        inner_width: 512,
        layers: 4,
        heads: 4,
        end_of_text: None,
        ..Self::SMALL
    };

    /// The models that the command line knows by name.
    #[doc(hidden)]
    pub const NAMED: &[(&str, Self)] = &[("gpt2", Self::SMALL), ("gpt2-tiny", Self::TINY)];

    /// What the model makes of `tokens`, which are integers `[n, t]`: features `[n, t, width]`
    /// for [`loss`](Self::loss) or [`logits`](Self::logits).
    pub fn forward(&self, net: &Net, tokens: &Expr) -> Expr {
        let length = match (self.mistake(), &tokens.shape()[..]) {
            (Some(cause), _) => return net.graph().fail("gpt2", cause),
            (None, &[_, length]) if length <= self.context => length,
            (None, shape) => {
                let cause =
                    format!("needs tokens [n, t] with t up to {}, not {shape:?}", self.context);
                return net.graph().fail("gpt2", cause);
            }
        };
        self.blocks(
            net,
            tokens,
            |table| table.slice(0, 0..length),
            |block, x| block.causal_attention("attn", x, self.attention()),
        )
    }

    /// [`forward`](Self::forward) for `tokens` that follow those in `cache`, for generating text.
    /// `positions` are the integers `[t]` from the cache's start on.
    pub fn forward_cached(
        &self,
        net: &Net,
        tokens: &Expr,
        positions: &Expr,
        cache: &KeyValueCache,
    ) -> Expr {
        if let Some(cause) = self.mistake() {
            return net.graph().fail("gpt2", cause);
        }
        self.blocks(
            net,
            tokens,
            |table| table.lookup(positions),
            |block, x| block.cached_attention("attn", x, self.attention(), cache),
        )
    }

    /// The cross-entropy of the tokens `targets` after `features`. It never holds all the logits.
    pub fn loss(&self, net: &Net, features: &Expr, targets: &Expr, reduction: Reduction) -> Expr {
        net.layer("lm_head", |_| features.output_loss(&self.output_weight(net), targets, reduction))
    }

    /// The logits of the next token, along the last axis of `features`.
    pub fn logits(&self, net: &Net, features: &Expr) -> Expr {
        net.layer("lm_head", |_| features.matmul(&self.output_weight(net).transpose()))
    }

    /// What is wrong with these sizes, if anything.
    #[doc(hidden)]
    pub fn mistake(&self) -> Option<String> {
        let sizes = [
            ("the vocabulary", self.vocabulary, MAX_SIZE),
            ("the context", self.context, MAX_SIZE),
            ("the width", self.width, MAX_SIZE),
            ("the inner width", self.inner_width, MAX_SIZE),
            ("the number of layers", self.layers, MAX_LAYERS),
            ("the number of heads", self.heads, MAX_SIZE),
        ];
        let outside = sizes.into_iter().find(|&(_, size, most)| !(1..=most).contains(&size));
        if let Some((name, size, most)) = outside {
            Some(format!("{name} must be from 1 to {most}, not {size}"))
        } else if !self.width.is_multiple_of(self.heads) {
            Some(format!("{} heads do not divide the width of {}", self.heads, self.width))
        } else if !(self.epsilon > 0.0 && self.epsilon.is_finite()) {
            Some(format!("layer norm's epsilon must be positive, not {}", self.epsilon))
        } else {
            let mut dropouts = [self.dropout].into_iter().chain(self.embedding_dropout);
            let outside = dropouts.find(|dropout| !(0.0..1.0).contains(dropout))?;
            Some(format!("dropout must be at least 0 and below 1, not {outside}"))
        }
    }

    fn blocks(
        &self,
        net: &Net,
        tokens: &Expr,
        positions_in: impl FnOnce(Expr) -> Expr,
        attend: impl Fn(&Net, &Expr) -> Expr,
    ) -> Expr {
        let net = net.scope("transformer");
        let norm = |net: &Net, name, x: &Expr| net.layer_norm_with(name, x, self.epsilon);
        let linear = |outputs, weight| Linear::new(outputs).inputs_first(weight).bias(Init::ZEROS);
        let words = net.embedding("wte", tokens, self.table(self.vocabulary));
        let mut x = net.layer("wpe", |_| {
            let positions = positions_in(net.embedding_table("wpe", self.table(self.context)));
            net.dropout(&(words + positions), self.embedding_dropout.unwrap_or(self.dropout))
        });
        for index in 0..self.layers {
            x = net.layer(format!("h.{index}"), |block| {
                let x = &x + block.dropout(&attend(block, &norm(block, "ln_1", &x)), self.dropout);
                let normed = norm(block, "ln_2", &x);
                let branch = block.layer("mlp", |mlp| {
                    let inner =
                        mlp.linear("c_fc", &normed, linear(self.inner_width, WEIGHT)).gelu();
                    mlp.linear("c_proj", &inner, linear(self.width, self.residual_weight()))
                });
                x + block.dropout(&branch, self.dropout)
            });
        }
        norm(&net, "ln_f", &x)
    }

    fn attention(&self) -> Attention {
        Attention::new(self.heads).init(WEIGHT, self.residual_weight())
    }

    /// Smaller with depth, so that the sum of all branches starts at the same size.
    fn residual_weight(&self) -> Init {
        Init::Normal { mean: 0.0, std: DEVIATION / (2.0 * self.layers as f32).sqrt() }
    }

    fn table(&self, rows: usize) -> Embedding {
        Embedding::new(rows, self.width).init(WEIGHT)
    }

    fn output_weight(&self, net: &Net) -> Expr {
        let name = if self.tied { "transformer.wte" } else { "lm_head" };
        net.embedding_table(name, self.table(self.vocabulary))
    }
}

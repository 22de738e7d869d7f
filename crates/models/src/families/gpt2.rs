//! Radford et al., "Language models are unsupervised multitask learners" (2019): a transformer
//! decoder with learned positions, and layer norm before each branch.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwise_graph::{CrossEntropyOptions, Expr, Reduction};
use shardwise_nn::{Attention, CheckpointNames, Embedding, Init, KeyValueCache, Linear, Net, Past};

use crate::language::{Family, validate_dropout};
use crate::pretrained::{decimal, end_of_text, field, require};
use crate::{LanguageFamily, LanguageSizes, NamedSize, PretrainedLanguageModel};

pub(super) const FAMILY: Family<Gpt2> = Family {
    sizes: &[
        NamedSize { name: "gpt2", model: Gpt2::SMALL, tokenizer: Some("openai-community/gpt2") },
        NamedSize { name: "gpt2-tiny", model: Gpt2::TINY, tokenizer: None },
    ],
    model_types: &["gpt2"],
    classes: &["GPT2LMHeadModel", "GPT2Model"],
    parse,
    follows: &[],
    other_dropout: &[("attn_pdrop", USUAL_DROPOUT)],
    checkpoint_names: &CheckpointNames::EXACT
        .optional_prefix("transformer.")
        // Older files hold the causal masks.
        .ignoring(&[".attn.bias", ".attn.masked_bias"])
        .tying("transformer.wte.weight", "lm_head.weight"),
};

const DEVIATION: f32 = 0.02;
const WEIGHT: Init = Init::Normal { mean: 0.0, std: DEVIATION };
const USUAL_DROPOUT: f32 = 0.1;
/// transformers' names for GELU's approximation by tanh.
const ACTIVATIONS: [&str; 5] =
    ["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"];

/// A trained GPT-2 from Hugging Face, or from a folder of the same form.
pub type PretrainedGpt2 = PretrainedLanguageModel<Gpt2>;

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

    /// What the model makes of `tokens`, which are integers `[n, t]`: features `[n, t, width]`
    /// for [`loss`](Self::loss) or [`logits`](Self::logits).
    pub fn forward(&self, net: &Net, tokens: &Expr) -> Expr {
        self.features(net, tokens, Past::Row)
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
        self.features(net, tokens, Past::Cached(positions, cache))
    }

    /// The cross-entropy of the tokens `targets` after `features`. It never holds all the logits.
    pub fn loss(&self, net: &Net, features: &Expr, targets: &Expr, reduction: Reduction) -> Expr {
        let options = CrossEntropyOptions::default().reduction(reduction).ignore(None);
        LanguageFamily::loss(self, net, features, targets, options)
    }

    /// The logits of the next token, along the last axis of `features`.
    pub fn logits(&self, net: &Net, features: &Expr) -> Expr {
        LanguageFamily::logits(self, net, features)
    }

    /// `x` is `[n, t, width]`, and each of the two branches adds to it.
    fn block(&self, net: &Net, x: &Expr, past: Past) -> Expr {
        // Smaller with depth, so that the sum of all branches starts at the same size.
        let last = Init::Normal { mean: 0.0, std: DEVIATION / (2.0 * self.layers as f32).sqrt() };
        let attention = Attention::new(self.heads).init(WEIGHT, last);
        let normed = net.layer_norm_with("ln_1", x, self.epsilon);
        let attended = net.self_attention("attn", &normed, attention, past);
        let x = x + net.dropout(&attended, self.dropout);

        let linear = |outputs, weight| Linear::new(outputs).inputs_first(weight).bias(Init::ZEROS);
        let normed = net.layer_norm_with("ln_2", &x, self.epsilon);
        let branch = net.layer("mlp", |mlp| {
            let inner = mlp.linear("c_fc", &normed, linear(self.inner_width, WEIGHT)).gelu();
            mlp.linear("c_proj", &inner, linear(self.width, last))
        });
        x + net.dropout(&branch, self.dropout)
    }

    fn table(&self, rows: usize) -> Embedding {
        Embedding::new(rows, self.width).init(WEIGHT)
    }
}

impl LanguageFamily for Gpt2 {
    fn sizes(&self) -> LanguageSizes {
        let Self { vocabulary, context, width, inner_width, layers, heads, .. } = *self;
        LanguageSizes { vocabulary, context, width, inner_width, layers, heads }
    }

    fn validate(&self) -> Result<(), String> {
        self.sizes().validate()?;
        if !(self.epsilon > 0.0 && self.epsilon.is_finite()) {
            return Err(format!("layer norm's epsilon must be positive, not {}", self.epsilon));
        }
        [self.dropout].into_iter().chain(self.embedding_dropout).try_for_each(validate_dropout)
    }

    fn decode(&self, net: &Net, tokens: &Expr, past: Past) -> Expr {
        net.checkpoint_names(FAMILY.checkpoint_names);
        let net = net.scope("transformer");
        let words = net.embedding("wte", tokens, self.table(self.vocabulary));
        let mut x = net.layer("wpe", |_| {
            let table = net.embedding_table("wpe", self.table(self.context));
            let places = match past.positions() {
                None => table.slice(0, 0..tokens.shape()[1]),
                Some(positions) => table.lookup(positions),
            };
            net.dropout(&(words + places), self.embedding_dropout.unwrap_or(self.dropout))
        });
        for index in 0..self.layers {
            x = net.layer(format!("h.{index}"), |net| self.block(net, &x, past));
        }
        net.layer_norm_with("ln_f", &x, self.epsilon)
    }

    fn output_weight(&self, net: &Net) -> Expr {
        let name = if self.tied { "transformer.wte" } else { "lm_head" };
        net.embedding_table(name, self.table(self.vocabulary))
    }

    fn lookup_tables(&self) -> &'static [&'static str] {
        if self.tied { &["transformer.wpe"] } else { &["transformer.wpe", "transformer.wte"] }
    }

    fn end_of_text(&self) -> Option<u32> {
        self.end_of_text
    }

    fn dropout(&self) -> f32 {
        self.dropout
    }

    fn set_dropout(&mut self, probability: f32) {
        (self.dropout, self.embedding_dropout) = (probability, None);
    }

    fn model_type(&self) -> &'static str {
        FAMILY.model_types[0]
    }

    fn transformers_config(&self) -> Value {
        json!({
            "architectures": [FAMILY.classes[0]],
            "model_type": self.model_type(),
            "activation_function": ACTIVATIONS[0],
            "vocab_size": self.vocabulary,
            "n_positions": self.context,
            "n_embd": self.width,
            "n_inner": self.inner_width,
            "n_layer": self.layers,
            "n_head": self.heads,
            "layer_norm_epsilon": decimal(self.epsilon),
            "embd_pdrop": decimal(self.embedding_dropout.unwrap_or(self.dropout)),
            "resid_pdrop": decimal(self.dropout),
            "attn_pdrop": 0.0,
            "tie_word_embeddings": self.tied,
            "bos_token_id": self.end_of_text,
            "eos_token_id": self.end_of_text,
        })
    }
}

/// What the config leaves out has transformers' default.
fn parse(config: &Value) -> Result<Gpt2, String> {
    let activation = field(config, "activation_function")?.unwrap_or(ACTIVATIONS[0]);
    if !ACTIVATIONS.contains(&activation) {
        return Err(format!(
            "`activation_function` is {activation:?}, and only \"gelu_new\" is supported"
        ));
    }
    require(config, "scale_attn_weights", true)?;
    require(config, "scale_attn_by_inverse_layer_idx", false)?;

    let usual = Gpt2::SMALL;
    // Where a size has both its names, the common one wins.
    let size = |key, common, usual: usize| {
        Ok::<_, String>(field(config, common)?.or(field(config, key)?).unwrap_or(usual))
    };
    let width = size("n_embd", "hidden_size", usual.width)?;
    let vocabulary = field(config, "vocab_size")?.unwrap_or(usual.vocabulary);
    let dropout = field(config, "resid_pdrop")?.unwrap_or(USUAL_DROPOUT);
    let embedding_dropout = field(config, "embd_pdrop")?.unwrap_or(USUAL_DROPOUT);
    Ok(Gpt2 {
        vocabulary,
        context: size("n_positions", "max_position_embeddings", usual.context)?,
        width,
        inner_width: field(config, "n_inner")?.unwrap_or(width.saturating_mul(4)),
        layers: size("n_layer", "num_hidden_layers", usual.layers)?,
        heads: size("n_head", "num_attention_heads", usual.heads)?,
        epsilon: field(config, "layer_norm_epsilon")?.unwrap_or(usual.epsilon),
        dropout,
        embedding_dropout: Some(embedding_dropout).filter(|&it| it != dropout),
        tied: field(config, "tie_word_embeddings")?.unwrap_or(true),
        end_of_text: end_of_text(config, usual.end_of_text, vocabulary)?,
    })
}

//! What the families of causal language models have in common.
//!
//! A family's file has its config, a struct that implements [`LanguageFamily`], and a [`Family`]
//! that says where such configs come from.

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value};
use shardwise_graph::{CrossEntropyOptions, Expr};
use shardwise_nn::{CheckpointNames, Net, Past};

use crate::{LanguageModel, LearningRates};

const MAX_LAYERS: usize = 1024;
const MAX_SIZE: usize = 1 << 24;

/// A family's named sizes, and how transformers stores its checkpoints.
pub(crate) struct Family<Config: 'static> {
    pub sizes: &'static [NamedSize<Config>],
    /// As in `config.json`. One family may serve several that differ little.
    pub model_types: &'static [&'static str],
    /// The classes of transformers whose weights fit. The first is that of the first model type.
    pub classes: &'static [&'static str],
    /// Reads `config.json`, and refuses by name each key of the family's own that it cannot follow.
    /// It heeds transformers' common names, such as `num_hidden_layers`, before any other.
    pub parse: fn(&Value) -> Result<Config, String>,
    /// The keys that `parse` follows among those that are refused for any other family, such as
    /// `sliding_window`.
    pub follows: &'static [&'static str],
    /// The keys for kinds of dropout that training leaves out, each with transformers' default.
    pub other_dropout: &'static [(&'static str, f32)],
    pub checkpoint_names: &'static CheckpointNames,
}

/// A model that `--model` knows by name, and trains from fresh weights.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct NamedSize<Config> {
    pub name: &'static str,
    pub model: Config,
    /// The Hugging Face id of its tokenizer. With none, each byte is a token.
    pub tokenizer: Option<&'static str>,
}

impl<Config: Clone> NamedSize<Config> {
    pub(crate) fn map<T>(&self, convert: impl FnOnce(Config) -> T) -> NamedSize<T> {
        NamedSize { name: self.name, model: convert(self.model.clone()), tokenizer: self.tokenizer }
    }
}

/// The config of a model that predicts each token from those before it.
pub trait LanguageFamily {
    /// Its sizes.
    fn sizes(&self) -> LanguageSizes;

    /// Says what is wrong with a config from a file or from a user.
    fn validate(&self) -> Result<(), String>;

    /// The features `[n, t, width]` of the integers `tokens`, which are `[n, t]`. The config is
    /// valid, and the tokens fit in its context.
    fn decode(&self, net: &Net, tokens: &Expr, past: Past) -> Expr;

    /// The output layer's weight, `[vocabulary, width]`.
    fn output_weight(&self, net: &Net) -> Expr;

    /// The layers of which a token reads one row, and not the whole weight.
    #[doc(hidden)]
    fn lookup_tables(&self) -> &'static [&'static str];

    /// The token that ends a text, if any does.
    fn end_of_text(&self) -> Option<u32>;

    /// The probability of its dropout.
    fn dropout(&self) -> f32;

    /// Gives every dropout of the model this probability.
    fn set_dropout(&mut self, probability: f32);

    /// How to train it, from fresh weights or from trained ones.
    #[doc(hidden)]
    fn recipe(&self, is_trained: bool) -> LanguageRecipe {
        LanguageRecipe::for_width(self.sizes().width, is_trained)
    }

    /// The tokens of a window in scoring a checkpoint, where the user leaves that open.
    #[doc(hidden)]
    fn scoring_length(&self) -> usize {
        self.sizes().context
    }

    /// What transformers calls its design.
    #[doc(hidden)]
    fn model_type(&self) -> &'static str;

    /// The `config.json` with which transformers loads this model's weights.
    #[doc(hidden)]
    fn transformers_config(&self) -> Value;

    /// [`decode`](Self::decode), for any config and any tokens. The graph keeps a refusal.
    fn features(&self, net: &Net, tokens: &Expr, past: Past) -> Expr {
        let context = self.sizes().context;
        let cause = match (self.validate(), &tokens.shape()[..]) {
            (Err(cause), _) => cause,
            (Ok(()), &[_, length]) if length <= context => return self.decode(net, tokens, past),
            (Ok(()), shape) => format!("needs tokens [n, t] with t up to {context}, not {shape:?}"),
        };
        net.graph().fail("language model", cause)
    }

    /// The cross-entropy of the tokens `targets` after `features`. It never holds all the logits.
    fn loss(
        &self,
        net: &Net,
        features: &Expr,
        targets: &Expr,
        options: CrossEntropyOptions,
    ) -> Expr {
        let logits = self.logits(net, features);
        net.layer("lm_head", |_| logits.cross_entropy_with(targets, options))
    }

    /// The logits of the next token, along the last axis of `features`.
    fn logits(&self, net: &Net, features: &Expr) -> Expr {
        net.layer("lm_head", |_| features.matmul(&self.output_weight(net).transpose()))
    }
}

/// The sizes that every transformer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LanguageSizes {
    /// The number of different tokens.
    pub vocabulary: usize,
    /// The number of positions.
    pub context: usize,
    /// The channels of a position.
    pub width: usize,
    /// The channels within a block's feed-forward part.
    pub inner_width: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The number of heads of attention.
    pub heads: usize,
}

impl LanguageSizes {
    /// Refuses sizes past any real model's, and heads that cannot share the width evenly.
    pub(crate) fn validate(self) -> Result<(), String> {
        let sizes = [
            ("the vocabulary", self.vocabulary, MAX_SIZE),
            ("the context", self.context, MAX_SIZE),
            ("the width", self.width, MAX_SIZE),
            ("the inner width", self.inner_width, MAX_SIZE),
            ("the number of layers", self.layers, MAX_LAYERS),
            ("the number of heads", self.heads, MAX_SIZE),
        ];
        match sizes.into_iter().find(|&(_, size, most)| !(1..=most).contains(&size)) {
            Some((name, size, most)) => Err(format!("{name} must be from 1 to {most}, not {size}")),
            None if self.width.is_multiple_of(self.heads) => Ok(()),
            None => Err(format!("{} heads do not divide the width of {}", self.heads, self.width)),
        }
    }
}

pub(crate) fn validate_dropout(probability: f32) -> Result<(), String> {
    match probability {
        0.0..1.0 => Ok(()),
        _ => Err(format!("dropout must be at least 0 and below 1, not {probability}")),
    }
}

/// The settings that train a language model well, where the user leaves them open.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct LanguageRecipe {
    pub seq_len: usize,
    pub epochs: u64,
    pub rates: LearningRates,
    /// Adam's decay of its second moment.
    pub beta2: f64,
}

impl LanguageRecipe {
    /// After Brown et al., "Language models are few-shot learners" (2020): their rate and beta at a
    /// width of 768, and a rate in inverse proportion to the width elsewhere.
    pub(crate) fn for_width(width: usize, is_trained: bool) -> Self {
        let is_small = width <= 256;
        let slowing = if is_trained { 6.0 } else { 1.0 };
        let adam = (6e-4 * 768.0 / width as f64).min(3e-3);
        Self {
            seq_len: if is_small { 64 } else { 256 },
            epochs: if is_small && !is_trained { 3 } else { 1 },
            rates: LearningRates { sgd: 0.1 / slowing, adam: adam / slowing },
            beta2: if is_small { 0.99 } else { 0.95 },
        }
    }
}

impl LanguageModel {
    /// That of the named size which it matches, or else that of its family.
    pub fn name(&self) -> &'static str {
        let key = |model: &Self| {
            let LanguageSizes { vocabulary, width, layers, heads, .. } = model.sizes();
            (model.model_type(), [vocabulary, width, layers, heads])
        };
        let named = Self::named().into_iter().find(|named| key(&named.model) == key(self));
        named.map_or(self.model_type(), |named| named.name)
    }

    /// The same model with this many positions.
    pub fn with_context(&self, positions: usize) -> Self {
        self.resized("max_position_embeddings", positions)
    }

    /// The same model with this many blocks.
    pub fn with_layers(&self, layers: usize) -> Self {
        self.resized("num_hidden_layers", layers)
    }

    fn resized(&self, key: &str, size: usize) -> Self {
        let mut config = self.transformers_config();
        config[key] = size.into();
        self.sibling(&config).expect("a family reads the configs that it writes")
    }

    /// Deserialises it from a run's config. The first runs had one family, and did not name it.
    pub fn from_run<'de, D: Deserializer<'de>>(stored: D) -> Result<Self, D::Error> {
        let mut config = Map::deserialize(stored)?;
        config.entry("family").or_insert(Self::MODEL_TYPES[0][0].into());
        Self::deserialize(Value::Object(config)).map_err(de::Error::custom)
    }
}

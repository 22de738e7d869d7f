//! Devlin et al., "BERT: pre-training of deep bidirectional transformers for language understanding"
//! (2019): a transformer encoder with learned positions, and layer norm after each branch. RoBERTa and
//! DistilBERT differ from it in their heads, in the names of their layers, and in small ways of embedding.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwise_graph::{AttentionOptions, Expr};
use shardwise_nn::{CheckpointNames, Embedding, Net};

use crate::initial::{WEIGHT, linear};
use crate::language::validate_dropout;
use crate::pretrained::{decimal, field, require};
use crate::{EncoderFamily, LanguageSizes};

pub(super) const MODEL_TYPES: &[&str] = &["bert", "distilbert", "roberta"];

const USUAL_DROPOUT: f32 = 0.1;
const MOST_TOKEN_TYPES: usize = 1 << 16;

/// Published checkpoints hold the heads of other tasks, and the first ones have TensorFlow's names.
const FILES: CheckpointNames = CheckpointNames::EXACT
    .ignoring(&["embeddings.position_ids", "embeddings.token_type_ids"])
    .ignoring_layers(&[
        "cls",
        "lm_head",
        "qa_outputs",
        "roberta.pooler",
        "vocab_layer_norm",
        "vocab_projector",
        "vocab_transform",
    ])
    .below_head(&["bert.pooler", "pre_classifier", "classifier.dense"])
    .older_endings(&[
        ["LayerNorm.weight", "LayerNorm.gamma"],
        ["LayerNorm.bias", "LayerNorm.beta"],
    ]);

/// In the order of the family's model types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Design {
    Bert,
    DistilBert,
    Roberta,
}

/// What a design calls its layers, and the keys of its config.
struct Names {
    class: &'static str,
    files: &'static CheckpointNames,
    blocks: &'static str,
    /// The attention, with its queries, keys and values.
    attention: [&'static str; 4],
    /// The attention's output layer and the norm after it.
    mixing: [&'static str; 2],
    /// The two layers of the feed-forward part, and the norm after them.
    feed_forward: [&'static str; 3],
    head: &'static [&'static str; 2],
    /// The width, the inner width, the layers and the heads.
    size_keys: [&'static str; 4],
    /// Of the branches, of attention's weights, and of the head.
    dropout_keys: [&'static str; 3],
    activation_key: &'static str,
}

const BERT: Names = Names {
    class: "Bert",
    files: &FILES.optional_prefix("bert."),
    blocks: "encoder.layer",
    attention: ["attention.self", "query", "key", "value"],
    mixing: ["attention.output.dense", "attention.output.LayerNorm"],
    feed_forward: ["intermediate.dense", "output.dense", "output.LayerNorm"],
    head: &["bert.pooler.dense", "classifier"],
    size_keys: ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"],
    dropout_keys: ["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"],
    activation_key: "hidden_act",
};

const ROBERTA: Names = Names {
    class: "Roberta",
    // With a head for tokens or for choices, its classifier is a single layer.
    files: &FILES.optional_prefix("roberta.").ignoring(&[
        "embeddings.position_ids",
        "embeddings.token_type_ids",
        "classifier.weight",
        "classifier.bias",
    ]),
    head: &["classifier.dense", "classifier.out_proj"],
    ..BERT
};

const DISTILBERT: Names = Names {
    class: "DistilBert",
    files: &FILES.optional_prefix("distilbert."),
    blocks: "transformer.layer",
    attention: ["attention", "q_lin", "k_lin", "v_lin"],
    mixing: ["attention.out_lin", "sa_layer_norm"],
    feed_forward: ["ffn.lin1", "ffn.lin2", "output_layer_norm"],
    head: &["pre_classifier", "classifier"],
    size_keys: ["dim", "hidden_dim", "n_layers", "n_heads"],
    dropout_keys: ["dropout", "attention_dropout", "seq_classif_dropout"],
    activation_key: "activation",
};

impl Design {
    fn names(self) -> &'static Names {
        [&BERT, &DISTILBERT, &ROBERTA][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activation {
    Gelu,
    /// GELU's approximation by tanh.
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluNew,
    Relu,
}

/// A BERT, a DistilBERT or a RoBERTa of any size, with the names and shapes of transformers' classifiers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bert {
    design: Design,
    #[serde(flatten)]
    sizes: LanguageSizes,
    /// Each text of a pair has a type. A single text has the first.
    token_types: usize,
    padding: u16,
    activation: Activation,
    epsilon: f32,
    dropout: f32,
    attention_dropout: f32,
    head_dropout: f32,
}

impl Bert {
    /// RoBERTa's table of positions starts with rows that only padding reads.
    fn first_position(&self) -> usize {
        if self.design == Design::Roberta { usize::from(self.padding) + 1 } else { 0 }
    }

    fn embed(&self, net: &Net, tokens: &Expr) -> Expr {
        let table = |rows| Embedding::new(rows, self.sizes.width).init(WEIGHT);
        let (first, length) = (self.first_position(), tokens.shape()[1]);
        let words = net.embedding(
            "word_embeddings",
            tokens,
            table(self.sizes.vocabulary).padding(Some(self.padding.into())),
        );
        let positions =
            net.embedding_table("position_embeddings", table(first + self.sizes.context));
        let mut places = positions.slice(0, first..first + length);
        if self.design != Design::DistilBert {
            let types = net.embedding_table("token_type_embeddings", table(self.token_types));
            places = places + types.slice(0, 0..1);
        }
        net.dropout(
            &net.layer_norm_with("LayerNorm", &(words + places), self.epsilon),
            self.dropout,
        )
    }

    /// The next features of the tokens `x`, which attend to all those of their `text` that `mask` shows.
    fn block(&self, net: &Net, x: &Expr, text: &Expr, mask: &Expr) -> Expr {
        let Names { attention: [name, query, key, value], mixing, feed_forward, .. } =
            *self.design.names();
        let LanguageSizes { width, inner_width, heads, .. } = self.sizes;
        let [queries, keys, values] = [(query, x), (key, text), (value, text)]
            .map(|(part, from)| net.scope(name).linear(part, from, linear(width)));
        let options = AttentionOptions::new(heads).mask(mask);
        let attended =
            net.attention(name, [&queries, &keys, &values], options, self.attention_dropout);
        let mixed = net.linear(mixing[0], &attended, linear(width));
        let dropout = if self.design == Design::DistilBert { 0.0 } else { self.dropout };
        let x = net.layer_norm_with(mixing[1], &(net.dropout(&mixed, dropout) + x), self.epsilon);

        let inner = net.linear(feed_forward[0], &x, linear(inner_width));
        let inner = match self.activation {
            Activation::Gelu => inner.gelu_erf(),
            Activation::GeluNew => inner.gelu(),
            Activation::Relu => inner.relu(),
        };
        let branch = net.dropout(&net.linear(feed_forward[1], &inner, linear(width)), self.dropout);
        net.layer_norm_with(feed_forward[2], &(branch + x), self.epsilon)
    }

    /// From the features `[n, width]` of each text's first token.
    fn logits(&self, net: &Net, first: &Expr, classes: usize) -> Expr {
        let ([hidden, last], width) = (self.design.names().head, linear(self.sizes.width));
        let pooled = match self.design {
            Design::Bert => net.linear(hidden, first, width).tanh(),
            Design::DistilBert => net.linear(hidden, first, width).relu(),
            Design::Roberta => {
                net.linear(hidden, &net.dropout(first, self.head_dropout), width).tanh()
            }
        };
        net.linear(last, &net.dropout(&pooled, self.head_dropout), linear(classes))
    }
}

impl EncoderFamily for Bert {
    fn sizes(&self) -> LanguageSizes {
        self.sizes
    }

    fn validate(&self) -> Result<(), String> {
        self.sizes.validate()?;
        if !(1..=MOST_TOKEN_TYPES).contains(&self.token_types) {
            return Err(format!("`type_vocab_size` must be from 1 to {MOST_TOKEN_TYPES}"));
        } else if !(self.epsilon > 0.0 && self.epsilon.is_finite()) {
            return Err(format!("layer norm's epsilon must be positive, not {}", self.epsilon));
        }
        [self.dropout, self.attention_dropout, self.head_dropout]
            .into_iter()
            .try_for_each(validate_dropout)
    }

    fn classify(&self, net: &Net, tokens: &Expr, is_text: &Expr, classes: usize) -> Expr {
        let (names, encoder) = (self.design.names(), net.scope(self.names()[0]));
        net.checkpoint_names(names.files);
        // It is the same for all heads and all queries.
        let mask = is_text.unsqueeze(1).unsqueeze(1);
        let mut x = encoder.layer("embeddings", |net| self.embed(net, tokens));
        for index in 0..self.sizes.layers {
            x = encoder.layer(format!("{}.{index}", names.blocks), |net| {
                // The head reads only the first token, so the last block computes no other.
                let is_last = index + 1 == self.sizes.layers;
                self.block(net, &if is_last { x.slice(1, 0..1) } else { x.clone() }, &x, &mask)
            });
        }
        self.logits(net, &x.flatten(), classes)
    }

    fn head(&self) -> &'static [&'static str] {
        self.design.names().head
    }

    fn dropout(&self) -> f32 {
        self.dropout
    }

    fn set_dropout(&mut self, probability: f32) {
        [self.dropout, self.attention_dropout, self.head_dropout] = [probability; 3];
    }

    fn names(&self) -> [&'static str; 2] {
        [MODEL_TYPES[self.design as usize], self.design.names().class]
    }

    fn own_config(&self) -> Value {
        let (names, LanguageSizes { width, inner_width, layers, heads, .. }) =
            (self.design.names(), self.sizes);
        let mut config = json!({
            "vocab_size": self.sizes.vocabulary,
            "max_position_embeddings": self.first_position() + self.sizes.context,
            "pad_token_id": self.padding,
            names.activation_key: self.activation,
        });
        if self.design != Design::DistilBert {
            config["type_vocab_size"] = self.token_types.into();
            config["layer_norm_eps"] = decimal(self.epsilon).into();
        }
        for (key, size) in names.size_keys.into_iter().zip([width, inner_width, layers, heads]) {
            config[key] = size.into();
        }
        let dropouts = [self.dropout, self.attention_dropout, self.head_dropout];
        for (key, probability) in names.dropout_keys.into_iter().zip(dropouts) {
            config[key] = decimal(probability).into();
        }
        config
    }
}

/// What the config leaves out has transformers' default.
pub(super) fn parse(config: &Value) -> Result<Bert, String> {
    let design = field(config, "model_type")?.unwrap_or(Design::Bert);
    let (names, is_distilled) = (design.names(), design == Design::DistilBert);
    require(config, "position_embedding_type", "absolute")?;
    require(config, "sinusoidal_pos_embds", false)?;
    let size = |key, usual: usize| Ok::<_, String>(field(config, key)?.unwrap_or(usual));
    // DistilBERT's sizes may have BERT's names too, which then win.
    let own_size = |at: usize, usual| size(BERT.size_keys[at], size(names.size_keys[at], usual)?);
    let dropout = |at: usize, usual: f32| {
        Ok::<_, String>(field(config, names.dropout_keys[at])?.unwrap_or(usual))
    };
    let of_branches = dropout(0, USUAL_DROPOUT)?;
    let mut model = Bert {
        design,
        sizes: LanguageSizes {
            vocabulary: size(
                "vocab_size",
                if design == Design::Roberta { 50_265 } else { 30_522 },
            )?,
            context: size("max_position_embeddings", 512)?,
            width: own_size(0, 768)?,
            inner_width: size(names.size_keys[1], 3072)?,
            layers: own_size(2, if is_distilled { 6 } else { 12 })?,
            heads: own_size(3, 12)?,
        },
        token_types: size("type_vocab_size", 2)?,
        padding: field(config, "pad_token_id")?.unwrap_or(u16::from(design == Design::Roberta)),
        activation: field(config, names.activation_key)?.unwrap_or(Activation::Gelu),
        epsilon: field(config, "layer_norm_eps")?.filter(|_| !is_distilled).unwrap_or(1e-12),
        dropout: of_branches,
        attention_dropout: dropout(1, USUAL_DROPOUT)?,
        head_dropout: dropout(2, if is_distilled { 0.2 } else { of_branches })?,
    };
    model.sizes.context = model.sizes.context.saturating_sub(model.first_position());
    Ok(model)
}

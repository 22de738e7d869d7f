//! Zhang et al., "OPT: open pre-trained transformer language models" (2022): a transformer decoder
//! with learned positions, layer norm before each branch, and ReLU.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwise_graph::Expr;
use shardwise_nn::{CheckpointNames, Embedding, Init, Linear, Net, Past};

use crate::initial::WEIGHT;
use crate::language::{Family, validate_dropout};
use crate::pretrained::{decimal, end_of_text, field, require};
use crate::{LanguageFamily, LanguageSizes, NamedSize};

pub(super) const FAMILY: Family<Opt> = Family {
    sizes: &[NamedSize {
        name: "opt-125m",
        model: Opt::SMALL,
        tokenizer: Some("facebook/opt-125m"),
    }],
    model_types: &["opt"],
    classes: &["OPTForCausalLM", "OPTModel"],
    parse,
    follows: &[],
    other_dropout: &[("attention_dropout", 0.0), ("layerdrop", 0.0)],
    checkpoint_names: &CheckpointNames::EXACT
        .optional_prefix("model.")
        .tying("model.decoder.embed_tokens.weight", "lm_head.weight"),
};

const TOKENS: &str = "model.decoder.embed_tokens";
const POSITIONS: &str = "model.decoder.embed_positions";
/// The table of positions starts with rows that only padding reads.
const FIRST_POSITION: usize = 2;

/// An OPT of any size, with the names and shapes of transformers' `OPTForCausalLM`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opt {
    #[serde(flatten)]
    sizes: LanguageSizes,
    /// That of each residual branch.
    dropout: f32,
    /// Whether the output layer's weight is the embedding of the tokens.
    tied: bool,
    end_of_text: Option<u32>,
}

impl Opt {
    /// The model of 125M parameters, whose sizes are also transformers' defaults.
    const SMALL: Self = Self {
        sizes: LanguageSizes {
            vocabulary: 50_272,
            context: 2048,
            width: 768,
            inner_width: 3072,
            layers: 12,
            heads: 12,
        },
        dropout: 0.0,
        tied: true,
        end_of_text: Some(2),
    };

    /// `x` is `[n, t, width]`, and each of the two branches adds to it.
    fn block(&self, net: &Net, x: &Expr, past: Past) -> Expr {
        let LanguageSizes { width, inner_width, heads, .. } = self.sizes;
        let linear = |outputs| Linear::new(outputs).init(WEIGHT).bias(Init::ZEROS);
        let normed = net.layer_norm("self_attn_layer_norm", x);
        let attended = net.layer("self_attn", |net| {
            let qkv =
                ["q_proj", "k_proj", "v_proj"].map(|it| net.linear(it, &normed, linear(width)));
            let mixed = net.attend(&net.graph().concat(&qkv, 2), heads, past);
            net.linear("out_proj", &mixed, linear(width))
        });
        let x = x + net.dropout(&attended, self.dropout);

        let normed = net.layer_norm("final_layer_norm", &x);
        let inner = net.linear("fc1", &normed, linear(inner_width)).relu();
        x + net.dropout(&net.linear("fc2", &inner, linear(width)), self.dropout)
    }

    fn table(&self, rows: usize) -> Embedding {
        Embedding::new(rows, self.sizes.width).init(WEIGHT)
    }
}

impl LanguageFamily for Opt {
    fn sizes(&self) -> LanguageSizes {
        self.sizes
    }

    fn validate(&self) -> Result<(), String> {
        self.sizes.validate().and(validate_dropout(self.dropout))
    }

    fn decode(&self, net: &Net, tokens: &Expr, past: Past) -> Expr {
        net.checkpoint_names(FAMILY.checkpoint_names);
        let words = net.embedding(TOKENS, tokens, self.table(self.sizes.vocabulary));
        let mut x = net.layer(POSITIONS, |_| {
            let rows = FIRST_POSITION + self.sizes.context;
            let table = net.embedding_table(POSITIONS, self.table(rows));
            let places = match past.positions() {
                None => table.slice(0, FIRST_POSITION..FIRST_POSITION + tokens.shape()[1]),
                Some(positions) => table.slice(0, FIRST_POSITION..rows).lookup(positions),
            };
            words + places
        });
        let net = net.scope("model.decoder");
        for index in 0..self.sizes.layers {
            x = net.layer(format!("layers.{index}"), |net| self.block(net, &x, past));
        }
        net.layer_norm("final_layer_norm", &x)
    }

    fn output_weight(&self, net: &Net) -> Expr {
        let name = if self.tied { TOKENS } else { "lm_head" };
        net.embedding_table(name, self.table(self.sizes.vocabulary))
    }

    fn lookup_tables(&self) -> &'static [&'static str] {
        if self.tied { &[POSITIONS] } else { &[POSITIONS, TOKENS] }
    }

    fn end_of_text(&self) -> Option<u32> {
        self.end_of_text
    }

    fn dropout(&self) -> f32 {
        self.dropout
    }

    fn set_dropout(&mut self, probability: f32) {
        self.dropout = probability;
    }

    fn model_type(&self) -> &'static str {
        FAMILY.model_types[0]
    }

    fn transformers_config(&self) -> Value {
        json!({
            "architectures": [FAMILY.classes[0]],
            "model_type": self.model_type(),
            "vocab_size": self.sizes.vocabulary,
            "max_position_embeddings": self.sizes.context,
            "hidden_size": self.sizes.width,
            "ffn_dim": self.sizes.inner_width,
            "num_hidden_layers": self.sizes.layers,
            "num_attention_heads": self.sizes.heads,
            "dropout": decimal(self.dropout),
            "tie_word_embeddings": self.tied,
            "bos_token_id": self.end_of_text,
            "eos_token_id": self.end_of_text,
        })
    }
}

/// What the config leaves out has transformers' default.
fn parse(config: &Value) -> Result<Opt, String> {
    let usual = Opt::SMALL.sizes;
    let size = |key, usual: usize| Ok::<_, String>(field(config, key)?.unwrap_or(usual));
    let sizes = LanguageSizes {
        vocabulary: size("vocab_size", usual.vocabulary)?,
        context: size("max_position_embeddings", usual.context)?,
        width: size("hidden_size", usual.width)?,
        inner_width: size("ffn_dim", usual.inner_width)?,
        layers: size("num_hidden_layers", usual.layers)?,
        heads: size("num_attention_heads", usual.heads)?,
    };
    // Of the published sizes, only that of 350M parameters differs, in these two.
    require(config, "do_layer_norm_before", true)?;
    require(config, "word_embed_proj_dim", sizes.width)?;
    require(config, "activation_function", "relu")?;
    require(config, "enable_bias", true)?;
    require(config, "layer_norm_elementwise_affine", true)?;
    require(config, "_remove_final_layer_norm", false)?;
    Ok(Opt {
        sizes,
        dropout: field(config, "dropout")?.unwrap_or(0.1),
        tied: field(config, "tie_word_embeddings")?.unwrap_or(true),
        end_of_text: end_of_text(config, Opt::SMALL.end_of_text, sizes.vocabulary)?,
    })
}

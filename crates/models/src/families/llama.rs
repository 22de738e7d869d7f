//! Touvron et al., "LLaMA: open and efficient foundation language models" (2023): a transformer decoder
//! with rotary positions, grouped heads, RMS norm and SwiGLU. Mistral, Qwen2 and Qwen3 differ from it only
//! in their biases, in windows of attention, and in a norm of each head.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwise_graph::{AttentionOptions, Expr};
use shardwise_nn::{CheckpointNames, Embedding, Init, Linear, Net, Past};

use crate::initial::WEIGHT;
use crate::language::{Family, validate_dropout};
use crate::pretrained::{decimal, end_of_text, field, optional, require};
use crate::rotary::Rotary;
use crate::{LanguageFamily, LanguageSizes, NamedSize};

pub(super) const FAMILY: Family<Llama> = Family {
    sizes: &[NamedSize {
        name: "smollm2",
        model: Llama::SMOL,
        tokenizer: Some("HuggingFaceTB/SmolLM2-135M"),
    }],
    model_types: &["llama", "mistral", "qwen2", "qwen3"],
    classes: &[
        "LlamaForCausalLM",
        "MistralForCausalLM",
        "Qwen2ForCausalLM",
        "Qwen3ForCausalLM",
        "LlamaModel",
        "MistralModel",
        "Qwen2Model",
        "Qwen3Model",
    ],
    parse,
    follows: &["layer_types", "sliding_window"],
    other_dropout: &[],
    checkpoint_names: &CheckpointNames::EXACT
        .optional_prefix("model.")
        // Older files hold the rotary frequencies.
        .ignoring(&[".rotary_emb.inv_freq"])
        .tying("model.embed_tokens.weight", "lm_head.weight"),
};

const TOKENS: &str = "model.embed_tokens";
const WIDEST_HEAD: usize = 256;
const LAYER_TYPES: [&str; 2] = ["full_attention", "sliding_attention"];

/// In the order of the family's model types, and of its classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Design {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// A Llama, a Mistral, a Qwen2 or a Qwen3 of any size, with the names and shapes of transformers' own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Llama {
    design: Design,
    #[serde(flatten)]
    sizes: LanguageSizes,
    key_heads: usize,
    head_width: usize,
    epsilon: f32,
    rotary: Rotary,
    window: Option<Window>,
    attention_bias: bool,
    feed_forward_bias: bool,
    /// That of attention's weights. There is no other.
    dropout: f32,
    /// Whether the output layer's weight is the embedding of the tokens.
    tied: bool,
    start_of_text: Option<i32>,
    end_of_text: Option<u32>,
    /// The token whose embedding does not learn from being read. A negative one counts from the end.
    padding: Option<i32>,
}

/// How many tokens one sees, itself included, in some of the layers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Window {
    tokens: usize,
    layers: Vec<usize>,
}

/// What all blocks need to know of the tokens' places.
struct Places<'a> {
    angles: Expr,
    past: Past<'a>,
}

impl Llama {
    /// The sizes of SmolLM2-135M (Allal et al., 2025).
    const SMOL: Self = Self {
        design: Design::Llama,
        sizes: LanguageSizes {
            vocabulary: 49_152,
            context: 8192,
            width: 576,
            inner_width: 1536,
            layers: 30,
            heads: 9,
        },
        key_heads: 3,
        head_width: 64,
        epsilon: 1e-5,
        rotary: Rotary::unscaled(1e5),
        window: None,
        attention_bias: false,
        feed_forward_bias: false,
        dropout: 0.0,
        tied: true,
        start_of_text: Some(0),
        end_of_text: Some(0),
        padding: None,
    };

    /// `x` is `[n, t, width]`, and each of the two branches adds to it.
    fn block(&self, net: &Net, x: &Expr, places: &Places, window: Option<usize>) -> Expr {
        let normed = net.rms_norm_with("input_layernorm", x, self.epsilon);
        let x = x + self.attention(net, &normed, places, window);

        let normed = net.rms_norm_with("post_attention_layernorm", &x, self.epsilon);
        x + net.layer("mlp", |net| {
            let inner = linear(self.sizes.inner_width, self.feed_forward_bias);
            let [gate, value] = ["gate_proj", "up_proj"].map(|it| net.linear(it, &normed, inner));
            let down = linear(self.sizes.width, self.feed_forward_bias);
            net.linear("down_proj", &gate.swiglu(&value), down)
        })
    }

    fn attention(&self, net: &Net, x: &Expr, places: &Places, window: Option<usize>) -> Expr {
        let Self { sizes: LanguageSizes { width, heads, .. }, key_heads, head_width, .. } = *self;
        let [queries, keys, values] = net.layer("self_attn", |net| {
            let bias = self.attention_bias || self.design == Design::Qwen2;
            let project = |name, heads| net.linear(name, x, linear(heads * head_width, bias));
            let turned = |[name, norm]: [&str; 2], heads| {
                let mut y = project(name.to_owned(), heads);
                if self.design == Design::Qwen3 {
                    let each = y.reshape([&x.shape()[..2], &[heads, head_width]].concat());
                    y = net.rms_norm_with(norm, &each, self.epsilon).reshape(y.shape());
                }
                y.rotary(head_width, &places.angles)
            };
            let queries = turned(["q_proj", "q_norm"], heads);
            [queries, turned(["k_proj", "k_norm"], key_heads), project("v_proj".into(), key_heads)]
        });
        let scale = self.rotary.score_factor() / (head_width as f64).sqrt();
        let options = AttentionOptions::new(heads).key_heads(key_heads).scale(scale as f32);
        let operands = [&queries, &keys, &values];
        let mixed = net.decoder_attention(
            "self_attn",
            operands,
            options,
            self.dropout,
            window,
            places.past,
        );
        net.linear("self_attn.o_proj", &mixed, linear(width, self.attention_bias))
    }

    fn table(&self) -> Embedding {
        let padding = self.padding.map(|it| it.rem_euclid(self.sizes.vocabulary as i32));
        Embedding::new(self.sizes.vocabulary, self.sizes.width).init(WEIGHT).padding(padding)
    }

    fn window_of(&self, layer: usize) -> Option<usize> {
        self.window.as_ref().filter(|it| it.layers.contains(&layer)).map(|it| it.tokens)
    }
}

fn linear(outputs: usize, has_bias: bool) -> Linear {
    let linear = Linear::new(outputs).init(WEIGHT);
    if has_bias { linear.bias(Init::ZEROS) } else { linear.no_bias() }
}

impl LanguageFamily for Llama {
    fn sizes(&self) -> LanguageSizes {
        self.sizes
    }

    fn validate(&self) -> Result<(), String> {
        let Self { sizes: LanguageSizes { heads, .. }, key_heads, head_width, epsilon, .. } = *self;
        self.sizes.validate()?;
        let vocabulary = self.sizes.vocabulary as i32;
        if !heads.is_multiple_of(key_heads) {
            Err(format!("{key_heads} heads of keys do not divide the {heads} of queries"))
        } else if !(2..=WIDEST_HEAD).contains(&head_width) || head_width % 2 != 0 {
            Err(format!(
                "a head's width must be even and from 2 to {WIDEST_HEAD}, not {head_width}"
            ))
        } else if !(epsilon > 0.0 && epsilon.is_finite()) {
            Err(format!("RMS norm's epsilon must be positive, not {epsilon}"))
        } else if let Some(id) = self.padding.filter(|it| !(-vocabulary..vocabulary).contains(it)) {
            Err(format!("`pad_token_id` is {id}, and the vocabulary has {vocabulary} tokens"))
        } else if self.window.as_ref().is_some_and(|it| it.tokens == 0) {
            Err("`sliding_window` must be positive".into())
        } else {
            self.rotary.validate(head_width).and(validate_dropout(self.dropout))
        }
    }

    fn decode(&self, net: &Net, tokens: &Expr, past: Past) -> Expr {
        net.checkpoint_names(FAMILY.checkpoint_names);
        let mut x = net.embedding(TOKENS, tokens, self.table());
        let net = net.scope("model");
        let angles = net.layer("rotary_emb", |net| {
            let from_zero = || net.graph().arange(tokens.shape()[1]);
            self.rotary
                .angles(&past.positions().cloned().unwrap_or_else(from_zero), self.head_width)
        });
        let places = Places { angles, past };
        for index in 0..self.sizes.layers {
            let window = self.window_of(index);
            x = net.layer(format!("layers.{index}"), |net| self.block(net, &x, &places, window));
        }
        net.rms_norm_with("norm", &x, self.epsilon)
    }

    fn output_weight(&self, net: &Net) -> Expr {
        net.embedding_table(if self.tied { TOKENS } else { "lm_head" }, self.table())
    }

    fn lookup_tables(&self) -> &'static [&'static str] {
        if self.tied { &[] } else { &[TOKENS] }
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

    /// A context may have 100,000 positions, which few texts fill.
    fn scoring_length(&self) -> usize {
        self.sizes.context.min(1024)
    }

    fn model_type(&self) -> &'static str {
        FAMILY.model_types[self.design as usize]
    }

    fn transformers_config(&self) -> Value {
        let mut config = json!({
            "architectures": [FAMILY.classes[self.design as usize]],
            "model_type": self.model_type(),
            "vocab_size": self.sizes.vocabulary,
            "max_position_embeddings": self.sizes.context,
            "hidden_size": self.sizes.width,
            "intermediate_size": self.sizes.inner_width,
            "num_hidden_layers": self.sizes.layers,
            "num_attention_heads": self.sizes.heads,
            "num_key_value_heads": self.key_heads,
            "head_dim": self.head_width,
            "rms_norm_eps": decimal(self.epsilon),
            "sliding_window": self.window.as_ref().map(|it| it.tokens),
            "attention_bias": self.attention_bias,
            "mlp_bias": self.feed_forward_bias,
            "attention_dropout": decimal(self.dropout),
            "tie_word_embeddings": self.tied,
            "bos_token_id": self.start_of_text,
            "eos_token_id": self.end_of_text,
            "pad_token_id": self.padding,
        });
        self.rotary.write(&mut config);
        if self.window.is_some() && self.design != Design::Mistral {
            let kind = |layer| LAYER_TYPES[usize::from(self.window_of(layer).is_some())];
            config["use_sliding_window"] = true.into();
            config["layer_types"] = (0..self.sizes.layers).map(kind).collect();
        }
        config
    }
}

/// What the config leaves out has transformers' default.
fn parse(config: &Value) -> Result<Llama, String> {
    let design = field(config, "model_type")?.unwrap_or(Design::Llama);
    let (vocabulary, context, inner_width, key_heads) = match design {
        Design::Llama => (32_000, 2048, 11_008, None),
        Design::Mistral => (32_000, 131_072, 14_336, Some(8)),
        Design::Qwen2 | Design::Qwen3 => (151_936, 32_768, 22_016, Some(32)),
    };
    let size = |key, usual: usize| Ok::<_, String>(field(config, key)?.unwrap_or(usual));
    let sizes = LanguageSizes {
        vocabulary: size("vocab_size", vocabulary)?,
        context: size("max_position_embeddings", context)?,
        width: size("hidden_size", 4096)?,
        inner_width: size("intermediate_size", inner_width)?,
        layers: size("num_hidden_layers", 32)?,
        heads: size("num_attention_heads", 32)?,
    };
    sizes.validate()?;
    require(config, "hidden_act", "swish").or_else(|_| require(config, "hidden_act", "silu"))?;
    let flag = |key| Ok::<_, String>(field(config, key)?.unwrap_or(false));
    let head_width = if design == Design::Qwen3 { 128 } else { sizes.width / sizes.heads };
    let [start, end] = match design {
        Design::Llama | Design::Mistral => [Some(1), Some(2)],
        Design::Qwen2 | Design::Qwen3 => [None; 2],
    };
    Ok(Llama {
        design,
        sizes,
        key_heads: optional(config, "num_key_value_heads", key_heads)?.unwrap_or(sizes.heads),
        head_width: size("head_dim", head_width)?,
        epsilon: field(config, "rms_norm_eps")?.unwrap_or(1e-6),
        rotary: Rotary::parse(config, sizes.context)?,
        window: parse_window(config, design, sizes.layers)?,
        attention_bias: matches!(design, Design::Llama | Design::Qwen3) && flag("attention_bias")?,
        feed_forward_bias: design == Design::Llama && flag("mlp_bias")?,
        dropout: field(config, "attention_dropout")?.unwrap_or(0.0),
        tied: flag("tie_word_embeddings")?,
        start_of_text: optional(config, "bos_token_id", start)?,
        end_of_text: end_of_text(config, end.map(i32::unsigned_abs), sizes.vocabulary)?,
        padding: field(config, "pad_token_id")?,
    })
}

fn parse_window(config: &Value, design: Design, layers: usize) -> Result<Option<Window>, String> {
    let mut tokens = optional(config, "sliding_window", Some(4096))?;
    let layers: Vec<_> = match design {
        Design::Llama => {
            require(config, "layer_types", Value::Null)?;
            return require(config, "sliding_window", Value::Null).map(|()| None);
        }
        Design::Mistral => {
            require(config, "layer_types", Value::Null).map(|()| (0..layers).collect())?
        }
        Design::Qwen2 | Design::Qwen3 => {
            let is_used = field(config, "use_sliding_window")?.unwrap_or(false);
            tokens = tokens.filter(|_| is_used);
            let known = &LAYER_TYPES[..1 + usize::from(tokens.is_some())];
            match field::<Vec<&str>>(config, "layer_types")? {
                None => (field(config, "max_window_layers")?.unwrap_or(28)..layers).collect(),
                Some(kinds)
                    if kinds.len() == layers && kinds.iter().all(|it| known.contains(it)) =>
                {
                    (0..layers).filter(|&layer| kinds[layer] == LAYER_TYPES[1]).collect()
                }
                Some(_) => {
                    return Err(format!("`layer_types` must have one of {known:?} for each layer"));
                }
            }
        }
    };
    Ok(tokens.filter(|_| !layers.is_empty()).map(|tokens| Window { tokens, layers }))
}

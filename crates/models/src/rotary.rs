//! Rotary positions, as the configs of transformers describe them.
//!
//! Each pair of a head's channels turns at a frequency of its own as the position grows (Su et al.,
//! "RoFormer", 2021). A scaling slows some of them, so that a model reaches past the length that it was
//! first trained on.

use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use shardwise_graph::Expr;

use crate::pretrained::{field, is_set, require};

/// It is stored with the keys of transformers' `rope_parameters`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rotary {
    /// The frequencies fall from 1 towards the inverse of this.
    #[serde(rename = "rope_theta")]
    base: f64,
    #[serde(flatten)]
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Scaling {
    Default,
    /// Slows all pairs alike.
    Linear {
        factor: f64,
    },
    /// Begins only past the model's context, which no sequence here exceeds.
    Dynamic {
        factor: f64,
    },
    /// Keeps the pairs that turn often within the first context, and slows those that turn seldom.
    Llama3 {
        factor: f64,
        #[serde(rename = "original_max_position_embeddings")]
        first_context: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    /// Does so too, and sharpens attention (Peng et al., "YaRN", 2023).
    Yarn {
        factor: f64,
        #[serde(rename = "original_max_position_embeddings")]
        first_context: f64,
        beta_fast: Option<f64>,
        beta_slow: Option<f64>,
        attention_factor: Option<f64>,
        truncate: Option<bool>,
    },
}

const FIRST_CONTEXT: &str = "original_max_position_embeddings";

impl Rotary {
    pub const fn unscaled(base: f64) -> Self {
        Self { base, scaling: Scaling::Default }
    }

    /// Reads the keys of transformers 4 or 5, for a model with this `context`.
    pub fn parse(config: &Value, context: usize) -> Result<Self, String> {
        let key = if is_set(&config["rope_scaling"]) { "rope_scaling" } else { "rope_parameters" };
        let mut own = Value::Object(field::<Map<_, _>>(config, key)?.unwrap_or_default());
        if own.as_object().is_some_and(|it| it.values().any(Value::is_object)) {
            return Err(format!("`{key}` differs between layers, which is not supported"));
        }
        for part in [config, &own] {
            if field::<f64>(part, "partial_rotary_factor")?.is_some_and(|it| it != 1.0) {
                return Err("`partial_rotary_factor` is not 1, which is not supported".into());
            }
        }
        require(&own, "mscale_all_dim", 0)?;
        for (name, places, usual) in [
            ("rope_type", [own["rope_type"].clone(), own["type"].clone()], json!("default")),
            ("rope_theta", [own["rope_theta"].clone(), config["rope_theta"].clone()], json!(1e4)),
            (FIRST_CONTEXT, [config, &own].map(|it| it[FIRST_CONTEXT].clone()), json!(context)),
        ] {
            own[name] = places.into_iter().find(|it| !it.is_null()).unwrap_or(usual);
        }
        Self::deserialize(own).map_err(|error| format!("`{key}`: {error}"))
    }

    /// Adds its keys to `config`, as both transformers 4 and 5 read them.
    pub fn write(&self, config: &mut Value) {
        config["rope_theta"] = self.base.into();
        if let (Value::Object(mut keys), true) = (json!(self.scaling), self.is_scaled()) {
            keys.retain(|_, value| !value.is_null());
            if let Some(length) = keys.get_mut(FIRST_CONTEXT) {
                *length = json!(length.as_f64().map(|it| it as u64));
            }
            config["rope_scaling"] = keys.into();
        }
    }

    fn is_scaled(&self) -> bool {
        self.scaling != Scaling::Default
    }

    /// For heads of this `width`.
    pub fn validate(&self, width: usize) -> Result<(), String> {
        let mut numbers = self.frequencies(width).chain([self.score_factor()]);
        match self.base > 1.0 && numbers.all(|it| it > 0.0 && it.is_finite()) {
            true => Ok(()),
            false => Err("`rope_theta` must be above 1, and a scaling's numbers positive".into()),
        }
    }

    /// The angles `[.., width / 2]` of the integer `positions`, for [`Expr::rotary`].
    pub fn angles(&self, positions: &Expr, width: usize) -> Expr {
        let frequencies: Vec<_> = self.frequencies(width).map(|it| it as f32).collect();
        positions.unsqueeze(positions.shape().len())
            * positions.graph().constant([width / 2], &frequencies)
    }

    /// What multiplies attention's scores, besides their usual scale.
    pub fn score_factor(&self) -> f64 {
        match self.scaling {
            Scaling::Yarn { factor, attention_factor, .. } => {
                attention_factor.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln()).powi(2)
            }
            _ => 1.0,
        }
    }

    /// In radians for each position.
    fn frequencies(&self, width: usize) -> impl Iterator<Item = f64> {
        let (Self { base, scaling }, pairs) = (*self, (width / 2) as f64);
        (0..width / 2).map(move |pair| {
            let frequency = base.powf(-(pair as f64) / pairs);
            // The factor, and the share of the frequency that it divides.
            let (factor, slowed) = match scaling {
                Scaling::Default | Scaling::Dynamic { .. } => (1.0, 0.0),
                Scaling::Linear { factor } => (factor, 1.0),
                Scaling::Llama3 { factor, first_context, low_freq_factor, high_freq_factor } => {
                    let turns = first_context * frequency / TAU;
                    (factor, (high_freq_factor - turns) / (high_freq_factor - low_freq_factor))
                }
                Scaling::Yarn { factor, first_context, beta_fast, beta_slow, truncate, .. } => {
                    let pair_that_makes =
                        |turns: f64| pairs * (first_context / TAU / turns).log(base);
                    let mut first = pair_that_makes(beta_fast.unwrap_or(32.0));
                    let mut last = pair_that_makes(beta_slow.unwrap_or(1.0));
                    if truncate != Some(false) {
                        (first, last) = (first.floor(), last.ceil());
                    }
                    let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
                    let span = if last == first { 1e-3 } else { last - first };
                    (factor, (pair as f64 - first) / span)
                }
            };
            let slowed = slowed.clamp(0.0, 1.0);
            frequency * (1.0 - slowed + slowed / factor)
        })
    }
}

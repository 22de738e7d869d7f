//! transformers' `generation_config.json`, whose keys an older model has in `config.json`.

use std::path::PathBuf;

use serde_json::Value;

use super::files::{field, is_set};
use super::{CONFIG, Files};

const GENERATION_CONFIG: &str = "generation_config.json";
/// Keys that change the logits, the search or where a text ends, and do nothing at 1.
const FACTORS: [&str; 3] = ["encoder_repetition_penalty", "guidance_scale", "num_beams"];
/// Keys of the same kind that do nothing when they are 0 or empty.
const RULES: [&str; 17] = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "constraints",
    "dola_layers",
    "encoder_no_repeat_ngram_size",
    "exponential_decay_length_penalty",
    "force_words_ids",
    "forced_decoder_ids",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "penalty_alpha",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
    "token_healing",
    "watermarking_config",
];
/// Keys of the same kind that name a token, which may be 0.
const FORCED_TOKENS: [&str; 2] = ["forced_bos_token_id", "forced_eos_token_id"];
/// Keys that say how tokens are drawn, and how many, each with transformers' default.
const SAMPLING: [(&str, f64); 10] = [
    ("temperature", 1.0),
    ("top_k", 50.0),
    ("top_p", 1.0),
    ("top_h", 0.0),
    ("min_p", 0.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("max_length", 20.0),
    ("max_new_tokens", 0.0),
];

/// How a language model asks for text to be generated.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GenerationConfig {
    /// The file that says so.
    pub path: PathBuf,
    /// The token that a text without a prompt starts from.
    pub start_token: Option<u32>,
    /// The tokens that end a text.
    pub end_tokens: Vec<u32>,
    /// What divides the positive logits of the tokens that a text has already, and multiplies the negative.
    pub repetition_penalty: Option<f32>,
    /// The keys that it sets for how tokens are drawn, and how many, such as `top_p`.
    pub sampling_keys: Vec<&'static str>,
    /// The keys that it sets for what shardwise does not do, such as `num_beams`.
    pub unsupported_keys: Vec<&'static str>,
}

impl GenerationConfig {
    pub(super) fn read(files: &Files, config: &Value, vocabulary: usize) -> Result<Self, String> {
        let own =
            files.find(GENERATION_CONFIG)?.map(|_| files.json(GENERATION_CONFIG)).transpose()?;
        let (file, config) = own.as_ref().map_or((CONFIG, config), |own| (GENERATION_CONFIG, own));
        let tokens =
            |key| token_ids(config, key, vocabulary).map_err(|cause| files.in_file(file, cause));
        let differs = |key: &str, usual| config[key].as_f64().is_some_and(|value| value != usual);
        let sampling = SAMPLING.into_iter().filter(|&(key, usual)| differs(key, usual));
        let unsupported = (FACTORS.into_iter().filter(|key| differs(key, 1.0)))
            .chain(RULES.into_iter().filter(|&key| is_set(&config[key])))
            .chain(FORCED_TOKENS.into_iter().filter(|&key| !config[key].is_null()));
        let penalty = field::<f32>(config, "repetition_penalty").and_then(|found| match found {
            Some(..=0.0) => Err("`repetition_penalty` must be positive".into()),
            _ => Ok(found.filter(|&it| it != 1.0)),
        });
        Ok(Self {
            repetition_penalty: penalty.map_err(|cause| files.in_file(file, cause))?,
            path: files.folder().join(file),
            start_token: tokens("bos_token_id")?.first().copied(),
            end_tokens: tokens("eos_token_id")?,
            sampling_keys: sampling.map(|(key, _)| key).collect(),
            unsupported_keys: unsupported.collect(),
        })
    }
}

/// The token or the list of tokens in `key`, without those that the model can never produce.
pub(super) fn token_ids(config: &Value, key: &str, vocabulary: usize) -> Result<Vec<u32>, String> {
    let ids: Vec<i64> = match config[key].is_array() {
        true => field(config, key)?.unwrap_or_default(),
        false => field::<i64>(config, key)?.into_iter().collect(),
    };
    let ids = ids.into_iter().filter_map(|id| u32::try_from(id).ok());
    Ok(ids.filter(|&id| (id as usize) < vocabulary).collect())
}

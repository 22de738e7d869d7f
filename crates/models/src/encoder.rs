//! What the families of text encoders have in common. An encoder reads a whole text at once, and a head
//! on its first token gives the text's class.
//!
//! A family's file has its config, which implements [`EncoderFamily`], the `MODEL_TYPES` by which
//! transformers knows it, and a `parse` of their `config.json`.

use serde_json::{Map, Value};
use shardwise_graph::Expr;
use shardwise_nn::Net;

use crate::{Encoder, LanguageSizes};

/// How the names of transformers' classes for this task end.
pub(crate) const CLASSIFIER_ENDING: &str = "ForSequenceClassification";

/// The config of a model that classifies texts.
pub trait EncoderFamily {
    /// Its sizes. The context counts the tokens that frame a text too.
    fn sizes(&self) -> LanguageSizes;

    /// Says what is wrong with a config from a file or from a user.
    fn validate(&self) -> Result<(), String>;

    /// The logits `[n, classes]` of the integers `tokens`, which are `[n, t]` and fit in its context. The
    /// booleans `is_text` of the same shape are false for the padding, which comes last.
    fn classify(&self, net: &Net, tokens: &Expr, is_text: &Expr, classes: usize) -> Expr;

    /// The layers between the encoder and the logits. Only the last depends on the classes.
    fn head(&self) -> &'static [&'static str];

    /// The probability of the dropout of its residual branches.
    fn dropout(&self) -> f32;

    /// Gives every dropout of the model this probability.
    fn set_dropout(&mut self, probability: f32);

    /// What transformers calls its design, and how the names of its classes start.
    #[doc(hidden)]
    fn names(&self) -> [&'static str; 2];

    /// Its own keys of transformers' `config.json`.
    #[doc(hidden)]
    fn own_config(&self) -> Value;
}

impl Encoder {
    /// What transformers calls its design.
    pub fn name(&self) -> &'static str {
        self.names()[0]
    }

    /// The `config.json` with which transformers loads this model's weights as a classifier.
    #[doc(hidden)]
    pub fn transformers_config(&self, class_names: &[String]) -> Value {
        let ([model_type, class], mut config) = (self.names(), self.own_config());
        config["model_type"] = model_type.into();
        config["architectures"] = [format!("{class}{CLASSIFIER_ENDING}")].into();
        config["problem_type"] = "single_label_classification".into();
        let classes = || class_names.iter().cloned().enumerate();
        config["id2label"] =
            Map::from_iter(classes().map(|it| (it.0.to_string(), it.1.into()))).into();
        config["label2id"] = Map::from_iter(classes().map(|it| (it.1, it.0.into()))).into();
        config
    }
}

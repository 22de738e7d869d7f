//! Continuing a text with a trained model.

use std::path::Path;

use serde::Serialize;

use crate::task::Trained;
use crate::{GenerateOptions, Monitor, Result};

/// What a model wrote.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Generation {
    /// The text, without the prompt.
    pub text: String,
    /// Its tokens.
    pub tokens: usize,
    /// Whether the model ended the text itself.
    pub reached_end: bool,
    /// The speed after the first token, whose time is that of reading the prompt.
    pub tokens_per_second: f64,
    /// On a CPU, how often in a second the weights that each token needs can be read from memory,
    /// measured after the text.
    pub peak_tokens_per_second: Option<f64>,
}

/// Continues `prompt` with `run`, a run's folder or a Hugging Face id. The monitor gets the text
/// as it is made, in whole characters.
///
/// An empty prompt stands for the model's start or end-of-text token or, where there is none, a
/// new line. With [`chat`](GenerateOptions::chat) the text is the reply to the prompt, and a
/// [`Chat`](crate::Chat) holds a longer conversation.
pub fn generate(
    run: impl AsRef<Path>,
    prompt: &str,
    options: &GenerateOptions,
    monitor: &mut dyn Monitor,
) -> Result<Generation> {
    options.check()?;
    let trained = Trained::open(run.as_ref())?;
    trained.model.generate(&trained, prompt, options, monitor)
}

//! Continuing a text with a trained model.

use std::path::Path;

use serde::Serialize;
use shardwise_data::spelling::{MAX_TOKENS, TEMPERATURE, TOP_K, TOP_P};
use shardwise_models::{GenerationConfig, PretrainedModel};
use shardwise_nn::Optimizer;

use super::inference::overflowed;
use super::overview::note_slow_precision;
use crate::task::{Model, Trained};
use crate::text::{Decoder, Writer, find_tokenizer};
use crate::{Error, Event, GenerateOptions, LearnerOptions, Monitor, Result, memory};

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
/// new line.
pub fn generate(
    run: impl AsRef<Path>,
    prompt: &str,
    options: &GenerateOptions,
    monitor: &mut dyn Monitor,
) -> Result<Generation> {
    options.check()?;
    let trained = Trained::open(run.as_ref())?;
    let refuse = |cause: &str| Error::file(run.as_ref(), cause);
    let Model::Text(model) = &trained.model else {
        return Err(refuse("it is not a model of text; use `predict` with it"));
    };
    let config = match &trained.pretrained {
        Some(PretrainedModel::Gpt2(pretrained)) => pretrained.generation.clone(),
        _ => GenerationConfig::default(),
    };
    check_config(&config, monitor)?;
    let tokenizer = find_tokenizer(trained.folder(), &model.gpt2, monitor)?.ok_or_else(|| {
        refuse("it has no tokenizer to turn tokens into text; put a tokenizer.json in its folder")
    })?;
    let [before, after] = tokenizer.frame();
    let prompt = match (prompt, config.start_token.or(model.gpt2.end_of_text)) {
        ("", Some(token)) => vec![token as i32],
        ("", None) => tokenizer.encode("\n")?,
        _ => [before, &tokenizer.encode(prompt)?, after].concat(),
    };
    if prompt.is_empty() || prompt.iter().any(|&token| token as usize >= model.gpt2.vocabulary) {
        return Err(refuse("its vocabulary cannot spell the prompt"));
    }
    if prompt.len() > model.trained_context {
        let (tokens, seen) = (prompt.len(), model.trained_context);
        let note = format!("the prompt has {tokens} tokens, and the model sees the last {seen}");
        monitor.observe(Event::Notice(&note));
    }

    let mut setting = LearnerOptions::new(Optimizer::sgd(0.0), 0);
    setting.precision = options.precision;
    (setting.engine.device, setting.engine.threads) = (options.device, options.threads);
    let mut learner = model.learner(setting)?;
    let decoder = Decoder::new(model, options.precision);
    let job = memory::Job {
        model: &trained.model,
        sizes: memory::BatchSizes::up_to(1),
        saves: false,
        loaders: &|_| 0,
        plans: &|learner, _| Ok(memory::Footprint::of(&decoder.largest_plan(learner.engine())?)),
    };
    job.check(&mut learner)?;
    learner.load_weights(&trained.weights, None)?;
    note_slow_precision(&learner, monitor);
    let mut writer =
        Writer { model, tokenizer: &tokenizer, decoder, other_ends: &config.end_tokens };
    let made = writer.write(learner.engine_mut(), &prompt, options, monitor)?;
    let mut made = made.ok_or_else(|| overflowed(&trained))?;
    made.peak_tokens_per_second = model.measure_peak_tokens_per_second(&mut learner);
    Ok(made)
}

/// Refuses a checkpoint whose text would not be the one that transformers gives.
fn check_config(config: &GenerationConfig, monitor: &mut dyn Monitor) -> Result<()> {
    if !config.unsupported_keys.is_empty() {
        let cause = format!(
            "it sets `{}`, which is not supported; to generate without, delete that in a copy of \
             the model's folder",
            config.unsupported_keys.join("`, `")
        );
        return Err(Error::file(&config.path, cause));
    }
    if !config.sampling_keys.is_empty() {
        monitor.observe(Event::Notice(&format!(
            "{MAX_TOKENS}, {TEMPERATURE}, {TOP_K} and {TOP_P} take the place of the model's own `{}`",
            config.sampling_keys.join("`, `")
        )));
    }
    Ok(())
}

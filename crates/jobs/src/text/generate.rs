//! From a trained language model and a prompt to a text.

use shardwise_data::spelling::{MAX_TOKENS, TEMPERATURE, TOP_K, TOP_P};
use shardwise_models::GenerationConfig;
use shardwise_nn::{Optimizer, Parameter};

use super::setup::{find_tokenizer, tokenizer_source};
use super::{Decoder, TextGenerator, TextModel};
use crate::job::{note_slow_precision, overflowed};
use crate::task::Trained;
use crate::{
    Error, Event, GenerateOptions, Generation, Learner, LearnerOptions, Monitor, Result, memory,
};

pub(super) fn generate(
    trained: &Trained,
    model: &TextModel,
    prompt: &str,
    options: &GenerateOptions,
    monitor: &mut dyn Monitor,
) -> Result<Generation> {
    let refuse = |cause: &str| Error::file(&trained.name, cause);
    let checkpoint = trained.pretrained.as_ref().and_then(|it| it.language_model());
    let (config, network) =
        (checkpoint.map(|it| it.generation).unwrap_or_default(), &model.network);
    check_config(&config, monitor)?;
    let tokenizer =
        find_tokenizer(&tokenizer_source(trained), network, monitor)?.ok_or_else(|| {
            refuse(
                "it has no tokenizer to turn tokens into text; put a tokenizer.json in its folder",
            )
        })?;
    let [before, after] = tokenizer.frame();
    let prompt = match (prompt, config.start_token.or(network.end_of_text())) {
        ("", Some(token)) => vec![token as i32],
        ("", None) => tokenizer.encode("\n")?,
        _ => [before, &tokenizer.encode(prompt)?, after].concat(),
    };
    if prompt.is_empty() || prompt.iter().any(|&token| token as usize >= network.sizes().vocabulary)
    {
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
    let mut learner = trained.model.learner(setting)?;
    let decoder =
        Decoder::new(model, options.precision, prompt.len().saturating_add(options.max_tokens));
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
    let mut generator =
        TextGenerator { model, tokenizer: &tokenizer, decoder, other_ends: &config.end_tokens };
    let made = generator.generate(learner.engine_mut(), &prompt, options, monitor)?;
    let mut made = made.ok_or_else(|| overflowed(trained))?;
    made.peak_tokens_per_second = measure_peak_tokens_per_second(model, &mut learner);
    Ok(made)
}

/// What reading the weights limits generation to. Of a lookup table a token reads only one row.
fn measure_peak_tokens_per_second(model: &TextModel, learner: &mut Learner) -> Option<f64> {
    let tables = model.network.lookup_tables();
    let is_read = |it: &&Parameter| !tables.iter().any(|table| it.is_in(table));
    let parameters = learner.parameters().to_vec();
    let names: Vec<_> = parameters.iter().filter(is_read).map(|it| &it.name[..]).collect();
    learner.engine_mut().measure_read_seconds(&names).map(|seconds| 1.0 / seconds.max(1e-9))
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

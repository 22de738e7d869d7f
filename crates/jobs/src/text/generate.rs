//! From a trained language model and a prompt to a text.

use shardwise_data::spelling::{CHAT, MAX_TOKENS, SYSTEM, TEMPERATURE, TOP_K, TOP_P};
use shardwise_data::text::Tokenizer;
use shardwise_models::GenerationConfig;
use shardwise_nn::{Adaptation, Optimizer, Parameter, WeightFile};

use super::setup::{find_tokenizer, tokenizer_source};
use super::{Chat, Decoder, TextGenerator, TextModel};
use crate::job::{note_slow_precision, overflowed};
use crate::task::{Objective, Trained};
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
    let (mut writer, mut made) = if options.chat {
        let mut chat = Chat::of(trained, model, Some(prompt), options, monitor)?;
        let reply = chat.send(prompt, monitor)?;
        (chat.writer, reply)
    } else if options.system.is_some() {
        return Err(Error::Usage(format!("{SYSTEM} belongs to {CHAT}")));
    } else {
        let (tokenizer, config) = open_tokenizer(trained, model, monitor)?;
        let [before, after] = tokenizer.frame();
        let prompt = match (prompt, config.start_token.or(model.network.end_of_text())) {
            ("", Some(token)) => vec![token as i32],
            ("", None) => tokenizer.encode("\n")?,
            _ => [before, &tokenizer.encode(prompt)?, after].concat(),
        };
        let tokens = prompt.len().saturating_add(options.max_tokens);
        let mut writer = Writer::new((trained, model), &tokenizer, tokens, options, monitor)?;
        let made = writer.write(&prompt, monitor)?;
        (writer, made)
    };
    made.peak_tokens_per_second = measure_peak_tokens_per_second(model, &mut writer.learner);
    Ok(made)
}

/// The tokenizer of `trained`, and how it asks for text to be generated.
pub(super) fn open_tokenizer(
    trained: &Trained,
    model: &TextModel,
    monitor: &mut dyn Monitor,
) -> Result<(Tokenizer, GenerationConfig)> {
    let checkpoint = trained.pretrained.as_ref().and_then(|it| it.language_model());
    let config = checkpoint.map(|it| it.generation).unwrap_or_default();
    check_config(&config, monitor)?;
    let cause = "it has no tokenizer to turn tokens into text; put a tokenizer.json in its folder";
    let tokenizer = find_tokenizer(&tokenizer_source(trained), &model.network, monitor)?;
    Ok((tokenizer.ok_or_else(|| Error::file(&trained.name, cause))?, config))
}

/// A model with its weights in memory, in the type that their file has.
pub(super) struct Writer {
    trained: Trained,
    vocabulary: usize,
    learner: Learner,
    pub generator: TextGenerator,
}

impl Writer {
    /// For texts of up to so many `tokens`, with their prompts.
    pub fn new(
        (trained, model): (&Trained, &TextModel),
        tokenizer: &Tokenizer,
        tokens: usize,
        options: &GenerateOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let (mut setting, weights) =
            (LearnerOptions::new(Optimizer::sgd(0.0), 0), WeightFile::open(&trained.weights)?);
        (setting.precision, setting.adaptation) =
            (options.precision, Adaptation::all_frozen(weights.matrix_type()));
        (setting.engine.device, setting.engine.threads) = (options.device, options.threads);
        let decoder = Decoder::new(model, &setting, tokens.max(1));
        let mut learner = trained.model.learner(setting, &Objective::default())?;
        let job = memory::Job {
            model: &trained.model,
            sizes: memory::BatchSizes::up_to(1),
            limit: None,
            saves: false,
            loaders: &|_| 0,
            plans: &|learner, _| {
                Ok(memory::Footprint::of(&decoder.largest_plan(learner.engine())?))
            },
        };
        job.check(&mut learner)?;
        learner.load_weight_file(&weights)?;
        note_slow_precision(&learner, monitor);
        let (generator, vocabulary) = (
            TextGenerator::new(model, tokenizer, decoder, options),
            model.network.sizes().vocabulary,
        );
        Ok(Self { trained: trained.clone(), vocabulary, learner, generator })
    }

    pub fn write(&mut self, prompt: &[i32], monitor: &mut dyn Monitor) -> Result<Generation> {
        if prompt.is_empty() || prompt.iter().any(|&token| token as usize >= self.vocabulary) {
            return Err(Error::file(&self.trained.name, "its vocabulary cannot spell the prompt"));
        }
        let (tokens, seen) = (prompt.len(), self.generator.decoder.capacity());
        if tokens > seen {
            let note =
                format!("the prompt has {tokens} tokens, and the model sees the last {seen}");
            monitor.observe(Event::Notice(&note));
        }
        let made = self.generator.generate(self.learner.engine_mut(), prompt, monitor)?;
        made.ok_or_else(|| overflowed(&self.trained))
    }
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

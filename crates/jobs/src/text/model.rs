//! A language model with all that using it takes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwise_data::Split;
use shardwise_data::spelling::SEQ_LEN;
use shardwise_data::text::{IGNORED, Tokenizer};
use shardwise_data::unseen::Ledger;
use shardwise_graph::{CrossEntropyOptions, Expr};
use shardwise_models::{GenerationConfig, LanguageModel};
use shardwise_nn::{Net, Past};
use shardwise_runtime::Plan;

use super::export::export;
use super::generate::generate;
use super::packed::{SampleReader, has_samples};
use super::setup::{TextReader, find_tokenizer, tokenizer_source};
use super::{Decoder, TextData, examples};
use crate::run::{Config, RunFolder};
use crate::task::{
    DataSource, Exporter, INPUTS, POSITIONS, TARGETS, Target, Task, TaskData, TensorSpec, Trained,
    history, split,
};
use crate::{
    Error, Event, GenerateOptions, Generation, InferenceOptions, Learner, Monitor, Result, units,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TextModel {
    #[serde(flatten, deserialize_with = "LanguageModel::from_run")]
    pub network: LanguageModel,
    /// The tokens of a window or a row in training and scoring.
    pub seq_len: usize,
    /// Whether its data is samples that are packed into rows, and not one text that is cut into windows.
    #[serde(default)]
    pub is_packed: bool,
    /// The positions that have been trained. The others would turn generated text into noise.
    pub trained_context: usize,
    /// The tokens that end a text, besides the network's own.
    #[serde(default)]
    pub end_tokens: Vec<u32>,
    pub repetition_penalty: Option<f32>,
}

impl TextModel {
    pub fn of_checkpoint(network: LanguageModel, generation: &GenerationConfig) -> Self {
        let others = generation.end_tokens.iter().filter(|&&it| Some(it) != network.end_of_text());
        Self {
            seq_len: network.scoring_length(),
            is_packed: false,
            trained_context: network.sizes().context,
            end_tokens: others.copied().collect(),
            repetition_penalty: generation.repetition_penalty,
            network,
        }
    }

    /// All tokens that end a text.
    pub(super) fn ends(&self) -> Vec<u32> {
        self.network.end_of_text().into_iter().chain(self.end_tokens.iter().copied()).collect()
    }

    /// Those at which generating stops. A completion is trained to end with the tokenizer's.
    pub(super) fn ends_with(&self, tokenizer: Option<&Tokenizer>) -> Vec<i32> {
        let mut ends: Vec<_> = self.ends().into_iter().map(|token| token as i32).collect();
        let counts = |end: &i32| {
            (self.is_packed || self.network.end_of_text().is_none()) && !ends.contains(end)
        };
        ends.extend(tokenizer.and_then(Tokenizer::end_of_text).filter(counts));
        ends
    }

    /// The files that it needs beside its config and weights.
    pub(super) fn companions(&self, tokenizer: Option<&Tokenizer>) -> Vec<(&'static str, String)> {
        let mut files = tokenizer.map(Tokenizer::files).unwrap_or_default();
        if !self.end_tokens.is_empty() || self.repetition_penalty.is_some() {
            let config = json!({
                "bos_token_id": self.network.transformers_config()["bos_token_id"],
                "eos_token_id": self.ends(),
                "repetition_penalty": self.repetition_penalty.unwrap_or(1.0),
            });
            files.push(("generation_config.json", format!("{config:#}\n")));
        }
        files
    }

    /// Rows for the report's table of settings.
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let sizes = self.network.sizes();
        vec![
            ("Layers, heads, width", format!("{}, {}, {}", sizes.layers, sizes.heads, sizes.width)),
            ("Vocabulary", units::count(sizes.vocabulary as u64)),
        ]
    }

    /// `name` is the folder or the id that it comes from.
    fn sample_reader(&self, name: &Path, monitor: &mut dyn Monitor) -> Result<SampleReader> {
        SampleReader::new(self, find_tokenizer(name, &self.network, monitor)?)
    }
}

impl Task for TextModel {
    fn name(&self) -> &'static str {
        self.network.name()
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        let vocabulary = self.network.sizes().vocabulary;
        let tokens = |name| TensorSpec::indices(name, &[self.seq_len], vocabulary);
        let positions = self.is_packed.then(|| TensorSpec::positions(self.seq_len));
        [tokens(INPUTS)].into_iter().chain(positions).chain([tokens(TARGETS)]).collect()
    }

    fn target(&self) -> Target<'_> {
        Target::NextToken { per_sample: self.seq_len, is_packed: self.is_packed }
    }

    /// The features before the output layer, which is fused with the loss.
    fn forward(&self, net: &Net, tensor: &dyn Fn(&str) -> Expr) -> Expr {
        let positions = self.is_packed.then(|| tensor(POSITIONS));
        self.network.features(
            net,
            &tensor(INPUTS),
            positions.as_ref().map_or(Past::Row, Past::Packed),
        )
    }

    fn loss(
        &self,
        net: &Net,
        features: &Expr,
        tensor: &dyn Fn(&str) -> Expr,
        options: CrossEntropyOptions,
    ) -> Expr {
        self.network.loss(
            net,
            features,
            &tensor(TARGETS),
            options.ignore(self.is_packed.then_some(IGNORED)),
        )
    }

    fn dropout(&self) -> f32 {
        self.network.dropout()
    }

    fn describe_samples(&self) -> String {
        let shape = if self.is_packed { "packed in rows" } else { "windows" };
        format!("{shape} of {}, a vocabulary of {}", self.seq_len, self.network.sizes().vocabulary)
    }

    /// About a thousand tokens.
    fn usual_batch_size(&self, _: usize) -> usize {
        match self.is_packed {
            true => (1024 / self.seq_len).clamp(1, 64),
            false => 1024usize.div_ceil(self.seq_len).min(64),
        }
    }

    fn foreign_config(&self) -> Option<Value> {
        Some(self.network.transformers_config())
    }

    fn check(&self) -> Result<()> {
        let Self { seq_len, trained_context, .. } = *self;
        let context = self.network.sizes().context;
        let cause = if !(1..=context).contains(&seq_len) {
            format!("{SEQ_LEN} must be from 1 to the model's context of {context}, not {seq_len}")
        } else if !(1..=context).contains(&trained_context) {
            format!("{trained_context} of its {context} positions cannot have been trained")
        } else {
            return self.network.validate().map_err(Error::Usage);
        };
        Err(Error::Usage(cause))
    }

    fn reopen(
        &self,
        run: &RunFolder,
        config: &Config,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Box<dyn TaskData>>> {
        if self.is_packed {
            let reader = self.sample_reader(&run.0, monitor)?;
            let Some(samples) = split::reopen(&reader, run, config, monitor)? else {
                return Ok(None);
            };
            return Ok(Some(Box::new(reader.packed(samples, self.seq_len, monitor)?)));
        }
        let reader = TextReader::of(self, &run.0, monitor)?;
        let corpus = split::reopen(&reader, run, config, monitor)?;
        Ok(corpus.map(|it| Box::new(TextData::new(reader, it).with_short_validation(monitor)) as _))
    }

    fn open_for_scoring(
        &self,
        trained: &Trained,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn TaskData>> {
        if has_samples(source) {
            let reader = self.sample_reader(&tokenizer_source(trained), monitor)?;
            return Ok(Box::new(reader.for_scoring(trained, source, options, monitor)?));
        }
        let usual =
            if self.is_packed { self.seq_len.min(self.trained_context) } else { self.seq_len };
        let model =
            Self { seq_len: options.seq_len.unwrap_or(usual), is_packed: false, ..self.clone() };
        // The run's own windows decide how its data was divided.
        let reader = TextReader::of(self, &tokenizer_source(trained), monitor)?;
        model.check()?;
        let corpus = split::for_scoring(&reader, trained, source, options.all, monitor)?;
        corpus.check_length(Split::Validation, model.seq_len)?;
        if model.seq_len > model.trained_context {
            monitor.observe(Event::Notice(&format!(
                "the model was trained on windows of {}, and does badly past that position",
                model.trained_context
            )));
        }
        Ok(Box::new(TextData { model, ..TextData::new(reader, corpus) }))
    }

    fn rebuild_record(
        &self,
        run: &Path,
        config: &Config,
        nearby: &DataSource,
        ledger: &mut Ledger,
    ) -> Result<history::Found> {
        match self.is_packed {
            true => history::rebuild(self.sample_reader(run, &mut ())?, config, nearby, ledger),
            false => history::rebuild(TextReader::of(self, run, &mut ())?, config, nearby, ledger),
        }
    }

    fn generate(
        &self,
        trained: &Trained,
        prompt: &str,
        options: &GenerateOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Generation> {
        generate(trained, self, prompt, options, monitor)
    }

    fn export(&self, file: &mut Exporter, monitor: &mut dyn Monitor) -> Result<()> {
        export(self, file, monitor)
    }

    fn example_plan(&self, learner: &Learner) -> Result<Option<Plan>> {
        Decoder::new(self, learner.options(), examples::LONGEST)
            .largest_plan(learner.engine())
            .map(Some)
    }
}

//! A language model with all that using it takes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwise_data::Split;
use shardwise_data::spelling::SEQ_LEN;
use shardwise_data::unseen::Ledger;
use shardwise_graph::{Expr, Reduction};
use shardwise_models::LanguageModel;
use shardwise_nn::Net;
use shardwise_runtime::Plan;

use super::data::LONGEST_SAMPLE;
use super::generate::generate;
use super::setup::{TextReader, tokenizer_source};
use super::{Decoder, TextData};
use crate::run::{Config, RunFolder};
use crate::task::{
    DataSource, INPUTS, TARGETS, Target, Task, TaskData, TensorSpec, Trained, history, split,
};
use crate::{
    Error, Event, GenerateOptions, Generation, InferenceOptions, Learner, Monitor, Result,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TextModel {
    #[serde(flatten, deserialize_with = "LanguageModel::from_run")]
    pub network: LanguageModel,
    /// The tokens of a window in training and scoring.
    pub seq_len: usize,
    /// The positions that have been trained. The others would turn generated text into noise.
    pub trained_context: usize,
}

impl TextModel {
    pub fn of_checkpoint(network: LanguageModel) -> Self {
        let (seq_len, trained_context) = (network.scoring_length(), network.sizes().context);
        Self { network, seq_len, trained_context }
    }
}

impl Task for TextModel {
    fn name(&self) -> &'static str {
        self.network.name()
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        let vocabulary = self.network.sizes().vocabulary;
        [INPUTS, TARGETS].map(|name| TensorSpec::indices(name, &[self.seq_len], vocabulary)).into()
    }

    fn target(&self) -> Target<'_> {
        Target::NextToken { per_sample: self.seq_len }
    }

    /// The features before the output layer, which is fused with the loss.
    fn forward(&self, net: &Net, tensor: &dyn Fn(&str) -> Expr) -> Expr {
        self.network.features(net, &tensor(INPUTS), None)
    }

    fn loss(&self, net: &Net, features: &Expr, tensor: &dyn Fn(&str) -> Expr) -> Expr {
        self.network.loss(net, features, &tensor(TARGETS), Reduction::Mean)
    }

    fn dropout(&self) -> f32 {
        self.network.dropout()
    }

    fn describe_samples(&self) -> String {
        format!("windows of {}, a vocabulary of {}", self.seq_len, self.network.sizes().vocabulary)
    }

    /// About a thousand tokens.
    fn usual_batch_size(&self, _: usize) -> usize {
        1024usize.div_ceil(self.seq_len).min(64)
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
        let model = Self { seq_len: options.seq_len.unwrap_or(self.seq_len), ..self.clone() };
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
        history::rebuild(TextReader::of(self, run, &mut ())?, config, nearby, ledger)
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

    fn example_plan(&self, learner: &Learner) -> Result<Option<Plan>> {
        Decoder::new(self, learner.options().precision, LONGEST_SAMPLE)
            .largest_plan(learner.engine())
            .map(Some)
    }
}

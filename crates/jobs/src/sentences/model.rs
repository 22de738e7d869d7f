//! A classifier of texts with all that using it takes.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use shardwise_data::Source;
use shardwise_data::inputs::Inputs;
use shardwise_data::spelling::SEQ_LEN;
use shardwise_data::text::TextColumns;
use shardwise_data::unseen::Ledger;
use shardwise_graph::Expr;
use shardwise_models::{Encoder, PretrainedModel};
use shardwise_nn::Net;

use super::SentenceData;
use super::export::export;
use super::predict::predict;
use super::setup::{SentenceReader, tokenizer_folder};
use crate::run::{Config, RunFolder};
use crate::task::{
    DataSource, Exporter, INPUTS, Model, POSITIONS, TARGETS, Target, Task, TaskData, TensorSpec,
    Trained, history, split,
};
use crate::{Error, InferenceOptions, Monitor, Predictions, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SentenceModel {
    #[serde(flatten)]
    pub encoder: Encoder,
    /// Empty for a checkpoint that has yet to get a head.
    pub class_names: Vec<String>,
    /// Absent unless it was trained here, on a table.
    pub columns: Option<TextColumns>,
    /// The most tokens that a text keeps.
    pub seq_len: usize,
    /// The most that any text of its data has.
    pub longest: usize,
}

pub(super) fn of_checkpoint(checkpoint: &PretrainedModel) -> Option<Model> {
    let PretrainedModel::Encoder(checkpoint) = checkpoint else { return None };
    let (encoder, class_names) = (checkpoint.model.clone(), checkpoint.class_names.clone());
    let seq_len = encoder.sizes().context;
    Some(Model::Sentences(SentenceModel {
        encoder,
        class_names,
        columns: None,
        seq_len,
        longest: seq_len,
    }))
}

impl SentenceModel {
    /// A reader for this model of `trained`, with the length that `options` ask for.
    pub(super) fn reader(
        &self,
        trained: &Trained,
        options: &InferenceOptions,
    ) -> Result<SentenceReader> {
        trained.check_has_classes("a table")?;
        let seq_len = options.seq_len.unwrap_or(self.seq_len);
        SentenceReader::new(
            Self { seq_len, longest: seq_len, ..self.clone() },
            tokenizer_folder(trained),
        )
    }
}

impl Task for SentenceModel {
    fn name(&self) -> &'static str {
        self.encoder.name()
    }

    fn tensors(&self) -> Vec<TensorSpec> {
        vec![
            TensorSpec::indices(INPUTS, &[self.longest], self.encoder.sizes().vocabulary),
            TensorSpec::positions(self.longest),
            TensorSpec::indices(TARGETS, &[], self.class_names.len()),
        ]
    }

    fn longest(&self) -> usize {
        self.longest
    }

    fn target(&self) -> Target<'_> {
        Target::Class(&self.class_names)
    }

    fn forward(&self, net: &Net, tensor: &dyn Fn(&str) -> Expr) -> Expr {
        let is_text = tensor(POSITIONS).greater_equal(&net.graph().integer(0));
        self.encoder.classify(net, &tensor(INPUTS), &is_text, self.class_names.len())
    }

    fn head(&self) -> Vec<&'static str> {
        self.encoder.head().into()
    }

    fn dropout(&self) -> f32 {
        self.encoder.dropout()
    }

    fn describe_samples(&self) -> String {
        let (classes, texts) = (self.class_names.len(), format!("up to {} tokens", self.longest));
        match &self.columns {
            Some(TextColumns { text, target }) => {
                format!("column `{target}` ({classes} classes) from `{text}` ({texts})")
            }
            None => format!("{classes} classes, {texts}"),
        }
    }

    /// Up to 32, and fewer where texts are long, or so few that an epoch would be over in a few steps.
    fn usual_batch_size(&self, samples: usize) -> usize {
        let for_length = (4096 / self.longest.next_power_of_two()).clamp(8, 32);
        for_length.min(if samples < 2000 { 16 } else { 32 })
    }

    fn foreign_config(&self) -> Option<Value> {
        Some(self.encoder.transformers_config(&self.class_names))
    }

    fn check(&self) -> Result<()> {
        let (seq_len, context) = (self.seq_len, self.encoder.sizes().context);
        self.encoder.validate().map_err(Error::Usage)?;
        match (1..=context).contains(&seq_len) && (1..=seq_len).contains(&self.longest) {
            true => Ok(()),
            false => Err(Error::Usage(format!(
                "{SEQ_LEN} must be from 1 to the model's context of {context}, not {seq_len}"
            ))),
        }
    }

    fn reopen(
        &self,
        run: &RunFolder,
        config: &Config,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Box<dyn TaskData>>> {
        let reader = SentenceReader::new(self.clone(), &run.0)?;
        let samples = split::reopen(&reader, run, config, monitor)?;
        Ok(samples.map(|it| Box::new(SentenceData::new(reader, it)) as _))
    }

    fn open_for_scoring(
        &self,
        trained: &Trained,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn TaskData>> {
        let reader = self.reader(trained, options)?;
        let samples = split::for_scoring(&reader, trained, source, options.all, monitor)?;
        Ok(Box::new(SentenceData::new(reader, samples)))
    }

    fn rebuild_record(
        &self,
        run: &Path,
        config: &Config,
        nearby: &DataSource,
        ledger: &mut Ledger,
    ) -> Result<history::Found> {
        history::rebuild(SentenceReader::new(self.clone(), run)?, config, nearby, ledger)
    }

    fn export(&self, file: &mut Exporter, _: &mut dyn Monitor) -> Result<()> {
        export(self, file)
    }

    fn inputs(&self) -> Option<Inputs> {
        Some(Inputs::Texts)
    }

    fn predict(
        &self,
        trained: &Trained,
        files: &[Source],
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Predictions> {
        predict(trained, self.reader(trained, options)?, files, options, monitor)
    }
}

//! A table of texts, as the jobs see it. A sample is a text, and a batch has texts of like length.

use std::sync::Arc;

use shardwise_data::images::Augmentation;
use shardwise_data::text::{GroupedLoader, Samples, Tokenizer};
use shardwise_data::{LoaderOptions, Split};
use shardwise_models::LearningRates;
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::SentenceModel;
use super::setup::SentenceReader;
use crate::report::{Confusion, Findings, Table};
use crate::run::Origin;
use crate::task::{
    Batch, Batches, Defaults, INPUTS, Model, POSITIONS, Score, TARGETS, Task, TaskData,
};
use crate::text::transformer_optimizer;
use crate::{Keep, Result, TrainOptions, units};

/// Fine-tuning on few texts is unstable if it is short: Mosbach et al., "On the stability of fine-tuning BERT" (2021).
const LEAST_STEPS: usize = 200;
/// The tokens of a mistaken text that the report shows.
const SHOWN_TOKENS: usize = 64;

pub(super) struct SentenceData {
    model: SentenceModel,
    tokenizer: Tokenizer,
    samples: Arc<Samples>,
}

impl SentenceData {
    pub fn new(SentenceReader { model, tokenizer }: SentenceReader, samples: Samples) -> Self {
        let model = SentenceModel { longest: samples.longest().max(1), ..model };
        Self { model, tokenizer, samples: samples.into() }
    }

    fn mistakes(&self, score: &Score) -> Option<Table> {
        let (names, [before, after]) = (&self.model.class_names, self.tokenizer.frame());
        let rows = score.mistakes.iter().filter_map(|it| {
            let tokens = self.samples.tokens(Split::Validation, it.sample);
            let tokens = tokens.strip_prefix(before)?.strip_suffix(after)?;
            let mut text = self.tokenizer.decode(&tokens[..tokens.len().min(SHOWN_TOKENS)]).ok()?;
            text.extend((tokens.len() > SHOWN_TOKENS).then_some('…'));
            let line = self.samples.line(Split::Validation, it.sample).to_string();
            Some(vec![
                text,
                line,
                names[it.truth].clone(),
                names[it.class].clone(),
                units::percent(it.probability),
            ])
        });
        let mut table = Table::new(
            "Worst mistakes",
            &["Text", "Line", "Class", "Predicted", "Probability"],
            rows.collect(),
        );
        table.note = "Each text is spelled as the model reads it.".into();
        (!table.rows.is_empty()).then_some(table)
    }
}

impl TaskData for SentenceData {
    fn model(&self) -> Model {
        Model::Sentences(self.model.clone())
    }

    fn len(&self, split: Split) -> usize {
        self.samples.len(split)
    }

    fn labels(&self, split: Split) -> Vec<i32> {
        (0..self.len(split)).map(|index| self.samples.label(split, index)).collect()
    }

    fn is_held_out(&self) -> bool {
        self.samples.is_held_out()
    }

    fn fingerprint(&self) -> String {
        self.samples.fingerprint()
    }

    fn defaults(&self, _: Option<&Origin>, _: Option<u64>, _: usize) -> Defaults {
        let texts = self.len(Split::Train);
        let batch_size = self.model.usual_batch_size(texts);
        let epochs = (LEAST_STEPS * batch_size).div_ceil(texts.max(1)).clamp(2, 10) as u64;
        Defaults { batch_size, epochs, loaders: 0, augment: Augmentation::None, keep: Keep::Best }
    }

    /// At the rates that BERT's authors found best for its two sizes.
    fn optimizer(
        &self,
        options: &TrainOptions,
        _: Option<&Origin>,
        steps: u64,
    ) -> Result<Optimizer> {
        let adam = if self.model.encoder.sizes().width > 768 { 2e-5 } else { 5e-5 };
        Ok(transformer_optimizer(options, LearningRates { sgd: 1e-2, adam }, 0.999, steps))
    }

    fn batches(&self, options: &LoaderOptions, _: Augmentation) -> Result<Box<dyn Batches>> {
        Ok(Box::new(GroupedLoader::new(&self.samples, options)?))
    }

    fn findings(&self, score: Option<&Score>) -> Findings<'_> {
        let (model, sizes) = (&self.model, self.model.encoder.sizes());
        let columns = model.columns.iter().flat_map(|it| {
            [("Text column", it.text.clone()), ("Target column", it.target.clone())]
        });
        let facts = columns.chain([
            ("Layers, heads, width", format!("{}, {}, {}", sizes.layers, sizes.heads, sizes.width)),
            ("Classes", units::count(model.class_names.len() as u64)),
            ("Tokens of the longest text", units::count(model.longest as u64)),
            ("Training texts", self.count(Split::Train)),
            ("Validation texts", self.count(Split::Validation)),
        ]);
        Findings {
            facts: facts.collect(),
            confusion: score.map(|score| Confusion::new(&score.confusion, &model.class_names)),
            tables: score.and_then(|score| self.mistakes(score)).into_iter().collect(),
            ..Findings::default()
        }
    }

    fn companions(&self) -> Vec<(&'static str, String)> {
        self.tokenizer.files()
    }
}

impl Batches for GroupedLoader {
    fn advance(&mut self) -> Result<bool> {
        Ok(self.next_batch().is_some())
    }

    fn current(&self) -> Batch<'_> {
        let batch = self.batch();
        let tensors =
            [(INPUTS, &batch.tokens), (POSITIONS, &batch.positions), (TARGETS, &batch.labels)];
        let mut current =
            Batch::new(batch.labels.len(), tensors.map(|(name, it)| (name, Input::I32(it))));
        (current.length, current.indices) = (batch.length, &batch.indices);
        current
    }
}

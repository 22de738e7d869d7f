//! A corpus, as the jobs see it. A sample is a window of tokens.

use shardwise_data::images::Augmentation;
use shardwise_data::text::{Corpus, Loader, Tokenizer};
use shardwise_data::{LoaderOptions, Split};
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::{Decoder, TextGenerator, TextModel, defaults};
use crate::report::Findings;
use crate::run::Origin;
use crate::task::{Batch, Batches, Defaults, INPUTS, Model, Score, TARGETS, Task, TaskData};
use crate::{Event, GenerateOptions, Keep, Learner, Monitor, Result, TrainOptions, units};

/// The tokens of a report's sample, with its prompt.
pub(super) const LONGEST_SAMPLE: usize = 280;

pub(super) struct TextData {
    pub(super) model: TextModel,
    pub(super) corpus: Corpus,
    pub(super) tokenizer: Option<Tokenizer>,
    /// The latest prompts of the report, each with what the model made of it.
    pub(super) samples: Vec<[String; 2]>,
}

impl TextData {
    /// Continues two passages of the data, unseen ones where there are any.
    fn write_samples(&self, learner: &mut Learner) -> Result<Vec<[String; 2]>> {
        let Self { model, corpus, tokenizer: Some(tokenizer), .. } = self else {
            return Ok(Vec::new());
        };
        let split = if self.len(Split::Validation) > 0 { Split::Validation } else { Split::Train };
        // A word is four or five bytes, and about one token of a large vocabulary.
        let max_tokens = if tokenizer.vocabulary() < 1000 { LONGEST_SAMPLE / 7 * 6 } else { 48 };
        let options = GenerateOptions { max_tokens, ..GenerateOptions::default() };
        let decoder = Decoder::new(model, learner.options().precision, LONGEST_SAMPLE);
        let mut generator = TextGenerator { model, tokenizer, decoder, other_ends: &[] };
        let mut samples = Vec::new();
        for start in [0, corpus.tokens(split) / 2] {
            let mut prompt = vec![0; (max_tokens / 6).min(corpus.tokens(split) - start)];
            corpus.read(split, start, &mut prompt)?;
            if let Some(made) =
                generator.generate(learner.engine_mut(), &prompt, &options, &mut ())?
            {
                samples.push([tokenizer.decode(&prompt)?, made.text]);
            }
        }
        Ok(samples)
    }
}

impl TaskData for TextData {
    fn model(&self) -> Model {
        Model::Text(self.model.clone())
    }

    fn len(&self, split: Split) -> usize {
        self.corpus.windows(split, self.model.seq_len)
    }

    fn fingerprint(&self) -> String {
        self.corpus.fingerprint()
    }

    fn size(&self, split: Split) -> usize {
        self.corpus.tokens(split)
    }

    fn is_held_out(&self) -> bool {
        self.corpus.is_held_out()
    }

    fn defaults(&self, origin: Option<&Origin>, _: Option<u64>, _: usize) -> Defaults {
        Defaults {
            batch_size: self.model.usual_batch_size(self.len(Split::Train)),
            epochs: self.model.network.recipe(origin.is_some()).epochs,
            loaders: 1,
            augment: Augmentation::None,
            keep: Keep::Best,
        }
    }

    fn optimizer(
        &self,
        options: &TrainOptions,
        origin: Option<&Origin>,
        steps: u64,
    ) -> Result<Optimizer> {
        Ok(defaults::optimizer(options, self.model.network.recipe(origin.is_some()), steps))
    }

    fn batches(&self, options: &LoaderOptions, _: Augmentation) -> Result<Box<dyn Batches>> {
        Ok(Box::new(Loader::new(&self.corpus, self.model.seq_len, options)?))
    }

    fn illustrate(&mut self, learner: &mut Learner, monitor: &mut dyn Monitor) {
        match self.write_samples(learner) {
            Ok(samples) => self.samples = samples,
            // That is no reason to lose a run.
            Err(cause) => {
                monitor.observe(Event::Notice(&format!("the report gets no new samples: {cause}")));
            }
        }
    }

    fn findings(&self, _: Option<&Score>) -> Findings<'_> {
        let (sizes, seq_len) = (self.model.network.sizes(), self.model.seq_len);
        let facts = vec![
            ("Layers, heads, width", format!("{}, {}, {}", sizes.layers, sizes.heads, sizes.width)),
            ("Vocabulary", units::count(sizes.vocabulary as u64)),
            ("Tokens in a window", units::count(seq_len as u64)),
            ("Training tokens", self.count(Split::Train)),
            ("Validation tokens", self.count(Split::Validation)),
        ];
        Findings { facts, samples: &self.samples, ..Findings::default() }
    }

    fn companions(&self) -> Vec<(&'static str, String)> {
        self.tokenizer.iter().flat_map(Tokenizer::files).collect()
    }
}

impl Batches for Loader {
    fn advance(&mut self) -> Result<bool> {
        Ok(self.next_batch()?.is_some())
    }

    fn current(&self) -> Batch<'_> {
        let batch = self.batch();
        let tensors = [(INPUTS, Input::I32(&batch.tokens)), (TARGETS, Input::I32(&batch.targets))];
        Batch::new(batch.windows, tensors)
    }
}

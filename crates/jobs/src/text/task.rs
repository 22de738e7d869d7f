//! Predicting the next token, as the jobs see it. A sample is a window of tokens.

use shardwise_data::images::Augmentation;
use shardwise_data::text::{self, Corpus, Loader, Tokenizer};
use shardwise_data::{LoaderOptions, Skipped, Split};
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::{Decoder, TextModel, Writer, defaults};
use crate::report::Findings;
use crate::run::Origin;
use crate::task::{Batch, Batches, Defaults, INPUTS, Model, Score, Scorer, TARGETS, Task};
use crate::{Event, GenerateOptions, Keep, Learner, Monitor, Result, TrainOptions, units};

pub(crate) struct TextTask {
    pub(super) model: TextModel,
    pub(super) corpus: Corpus,
    pub(super) tokenizer: Option<Tokenizer>,
    /// The latest prompts of the report, each with what the model made of it.
    pub(super) samples: Vec<[String; 2]>,
}

impl TextTask {
    fn count_tokens(&self, split: Split) -> String {
        units::count(self.corpus.tokens(split) as u64)
    }

    /// Continues two passages of the data, unseen ones where there are any.
    fn write_samples(&self, learner: &mut Learner) -> Result<Vec<[String; 2]>> {
        let Self { model, corpus, tokenizer: Some(tokenizer), .. } = self else {
            return Ok(Vec::new());
        };
        let split = if self.len(Split::Validation) > 0 { Split::Validation } else { Split::Train };
        // A word is four or five bytes, and about one token of a large vocabulary.
        let max_tokens = if tokenizer.vocabulary() < 1000 { 240 } else { 48 };
        let options = GenerateOptions { max_tokens, ..GenerateOptions::default() };
        let decoder = Decoder::new(model, learner.options().precision);
        let mut writer = Writer { model, tokenizer, decoder, other_ends: &[] };
        let mut samples = Vec::new();
        for start in [0, corpus.tokens(split) / 2] {
            let mut prompt = vec![0; (max_tokens / 6).min(corpus.tokens(split) - start)];
            corpus.read(split, start, &mut prompt)?;
            if let Some(made) = writer.write(learner.engine_mut(), &prompt, &options, &mut ())? {
                samples.push([tokenizer.decode(&prompt)?, made.text]);
            }
        }
        Ok(samples)
    }
}

impl Task for TextTask {
    fn model(&self) -> Model {
        Model::Text(self.model)
    }

    fn len(&self, split: Split) -> usize {
        self.corpus.windows(split, self.model.seq_len)
    }

    fn fingerprint(&self) -> String {
        self.corpus.fingerprint()
    }

    fn describe_parts(&self) -> String {
        let [train, validation] = [Split::Train, Split::Validation].map(|it| self.count_tokens(it));
        let kind = if self.corpus.is_held_out() { "held-out" } else { "validation" };
        format!("{train} training and {validation} {kind} tokens")
    }

    fn defaults(&self, origin: Option<&Origin>, _: Option<u64>, _: usize) -> Defaults {
        Defaults {
            batch_size: defaults::batch_size(&self.model),
            epochs: defaults::epochs(&self.model.gpt2, origin.is_some()),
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
        Ok(defaults::optimizer(options, &self.model.gpt2, origin.is_some(), steps))
    }

    fn batches(&self, options: &LoaderOptions, _: Augmentation) -> Result<Box<dyn Batches>> {
        Ok(Box::new(Loader::new(&self.corpus, self.model.seq_len, options)?))
    }

    fn score(
        &self,
        learner: &mut Learner,
        options: &LoaderOptions,
        score: &mut Scorer,
        after_batch: &mut dyn FnMut(&[Skipped]) -> Result<()>,
    ) -> Result<()> {
        let mut loader = Loader::new(&self.corpus, self.model.seq_len, options)?;
        while let Some(text::Batch { tokens, targets, windows, .. }) = loader.next_batch()? {
            let inputs = [(INPUTS, Input::I32(tokens)), (TARGETS, Input::I32(targets))];
            let shape = learner.scoring_shape(*windows)?;
            let loss = f64::from(learner.evaluate(shape, &inputs)?.get("loss")?[0]);
            score.start_batch();
            score.predict_tokens(*windows as u64, targets, loss);
            after_batch(&[])?;
        }
        Ok(())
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
        let TextModel { gpt2, seq_len, .. } = self.model;
        let facts = vec![
            ("Layers, heads, width", format!("{}, {}, {}", gpt2.layers, gpt2.heads, gpt2.width)),
            ("Vocabulary", units::count(gpt2.vocabulary as u64)),
            ("Tokens in a window", units::count(seq_len as u64)),
            ("Training tokens", self.count_tokens(Split::Train)),
            ("Validation tokens", self.count_tokens(Split::Validation)),
        ];
        Findings { facts, samples: &self.samples, ..Findings::default() }
    }

    fn companions(&self) -> Vec<(&'static str, String)> {
        self.tokenizer.iter().flat_map(Tokenizer::files).collect()
    }
}

impl Batches for Loader {
    fn advance(&mut self) -> Result<()> {
        self.next_batch()?.expect("the training loader has no last epoch");
        Ok(())
    }

    fn current(&self) -> Batch<'_> {
        self.batch().current()
    }
}

/// One batch, again and again.
impl Batches for text::Batch {
    fn advance(&mut self) -> Result<()> {
        Ok(())
    }

    fn current(&self) -> Batch<'_> {
        let inputs = Input::I32(&self.tokens);
        Batch { len: self.windows, inputs, targets: Input::I32(&self.targets), skipped: &[] }
    }
}

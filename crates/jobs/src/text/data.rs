//! A corpus, as the jobs see it. A sample is a window of tokens.

use shardwise_data::images::Augmentation;
use shardwise_data::text::{Corpus, Loader, Tokenizer};
use shardwise_data::{LoaderOptions, Split};
use shardwise_nn::Optimizer;
use shardwise_runtime::Input;

use super::examples::Examples;
use super::{TextModel, defaults};
use crate::report::Findings;
use crate::run::Origin;
use crate::task::{Batch, Batches, Defaults, INPUTS, Model, Score, TARGETS, TaskData};
use crate::{Learner, Monitor, Result, TrainOptions, units};

pub(super) struct TextData {
    pub(super) model: TextModel,
    pub(super) corpus: Corpus,
    pub(super) tokenizer: Option<Tokenizer>,
    pub(super) examples: Examples,
}

impl TextData {
    /// Two passages of the data, unseen ones where there are any.
    fn passages(&self, length: usize) -> Result<Vec<Vec<i32>>> {
        let split = if self.len(Split::Validation) > 0 { Split::Validation } else { Split::Train };
        let tokens = self.corpus.tokens(split);
        let read = |start: usize| {
            let mut passage = vec![0; length.min(tokens - start)];
            self.corpus.read(split, start, &mut passage)?;
            Ok(passage)
        };
        [0, tokens / 2].into_iter().map(read).collect()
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
        defaults::of_run(&self.model, origin.is_some())
    }

    fn optimizer(
        &self,
        options: &TrainOptions,
        origin: Option<&Origin>,
        steps: u64,
    ) -> Result<Optimizer> {
        Ok(defaults::optimizer(options, &self.model, origin.is_some(), steps))
    }

    fn batches(&self, options: &LoaderOptions, _: Augmentation) -> Result<Box<dyn Batches>> {
        Ok(Box::new(Loader::new(&self.corpus, self.model.seq_len, options)?))
    }

    fn illustrate(&mut self, learner: &mut Learner, monitor: &mut dyn Monitor) {
        let Some(tokenizer) = &self.tokenizer else { return };
        let prompts = self.passages(Examples::length(tokenizer) / 6);
        self.examples.write((&self.model, tokenizer), prompts, learner, monitor);
    }

    fn findings(&self, _: Option<&Score>) -> Findings<'_> {
        let mut facts = self.model.facts();
        facts.extend([
            ("Tokens in a window", units::count(self.model.seq_len as u64)),
            ("Training tokens", self.count(Split::Train)),
            ("Validation tokens", self.count(Split::Validation)),
        ]);
        Findings { facts, samples: &self.examples.0, ..Findings::default() }
    }

    fn companions(&self) -> Vec<(&'static str, String)> {
        self.model.companions(self.tokenizer.as_ref())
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

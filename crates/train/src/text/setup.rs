//! From a language model and the name of a data set to a task.

use std::path::Path;

use shardwise_data::Split;
use shardwise_data::images::Augmentation;
use shardwise_data::text::{Corpus, Tokenizer};
use shardwise_nn::{Gpt2, PretrainedGpt2};

use super::{TextModel, TextTask, defaults};
use crate::task::{DataSource, Purpose};
use crate::{Error, Event, Monitor, Result, TrainOptions, units};

/// Where the fresh `gpt2` gets its tokenizer.
const GPT2_ID: &str = "openai-community/gpt2";
/// A tenth of a large corpus would take longer to score than most runs take to train.
const MAX_VALIDATION_TOKENS: usize = 1 << 20;

impl TextTask {
    pub fn fresh(
        mut gpt2: Gpt2,
        source: &DataSource,
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        check_flags(options, source)?;
        let tokenizer = match source {
            _ if gpt2 == Gpt2::TINY => Some(Tokenizer::bytes()),
            DataSource::Path(_) => find_tokenizer(Path::new(GPT2_ID), &gpt2, monitor)?,
            _ => None,
        };
        let seq_len = options.seq_len.unwrap_or(defaults::seq_len(&gpt2));
        gpt2.context = gpt2.context.max(seq_len);
        let trained_context = if options.init.is_some() { gpt2.context } else { seq_len };
        let model = TextModel { gpt2, seq_len, trained_context };
        Self::for_training(model, tokenizer, source, options, purpose, monitor)
    }

    /// `name` is the folder or the id that `model` comes from.
    pub fn fine_tuned(
        mut model: TextModel,
        name: &Path,
        source: &DataSource,
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        check_flags(options, source)?;
        let usual = defaults::seq_len(&model.gpt2).min(model.trained_context);
        model.seq_len = options.seq_len.unwrap_or(usual);
        model.trained_context = model.trained_context.max(model.seq_len);
        let tokenizer = find_tokenizer(name, &model.gpt2, monitor)?;
        Self::for_training(model, tokenizer, source, options, purpose, monitor)
    }

    /// The task of the run in the folder `run`.
    pub fn reopen(
        model: TextModel,
        run: &Path,
        source: &DataSource,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let tokenizer = find_tokenizer(run, &model.gpt2, monitor)?;
        Ok(Self::new(model, tokenizer, source, monitor)?.with_short_validation(monitor))
    }

    pub fn scoring(
        mut model: TextModel,
        name: &Path,
        source: &DataSource,
        seq_len: Option<usize>,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        model.seq_len = seq_len.unwrap_or(model.seq_len);
        let task = Self::new(model, find_tokenizer(name, &model.gpt2, monitor)?, source, monitor)?;
        task.corpus.check_length(Split::Validation, model.seq_len)?;
        if model.seq_len > model.trained_context {
            monitor.observe(Event::Notice(&format!(
                "the model was trained on windows of {}, and does badly past that position",
                model.trained_context
            )));
        }
        Ok(task)
    }

    fn for_training(
        mut model: TextModel,
        tokenizer: Option<Tokenizer>,
        source: &DataSource,
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let usual_dropout = if purpose == Purpose::Timing { 0.0 } else { model.gpt2.dropout };
        model.gpt2.dropout = options.dropout.unwrap_or(usual_dropout);
        if options.dropout.is_some() || purpose == Purpose::Timing {
            model.gpt2.embedding_dropout = None;
        }
        let task = Self::new(model, tokenizer, source, monitor)?;
        if purpose == Purpose::Timing {
            return Ok(task);
        }
        task.corpus.check_length(Split::Train, model.seq_len)?;
        if task.corpus.windows(Split::Validation, model.seq_len) == 0 {
            let note = "the validation part is shorter than one window, so nothing is validated";
            monitor.observe(Event::Notice(note));
        }
        Ok(task.with_short_validation(monitor))
    }

    fn new(
        model: TextModel,
        tokenizer: Option<Tokenizer>,
        source: &DataSource,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        model.check()?;
        let corpus = match source {
            DataSource::Path(path) => {
                Corpus::open(path, model.gpt2.vocabulary, tokenizer.as_ref())?
            }
            _ => Corpus::synthetic(model.gpt2.vocabulary),
        };
        corpus.skipped().iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
        Ok(Self { model, corpus, tokenizer, samples: Vec::new() })
    }

    fn with_short_validation(mut self, monitor: &mut dyn Monitor) -> Self {
        let limit = MAX_VALIDATION_TOKENS.max(self.model.seq_len) + 1;
        let tokens = self.corpus.tokens(Split::Validation);
        if tokens > limit {
            monitor.observe(Event::Notice(&format!(
                "the run scores the first {} of the {} validation tokens, and `eval` all of them",
                units::count(limit as u64),
                units::count(tokens as u64)
            )));
            self.corpus = self.corpus.with_validation_limit(limit);
        }
        self
    }
}

fn check_flags(options: &TrainOptions, source: &DataSource) -> Result<()> {
    let mistake = if *source == DataSource::Embedded {
        "a model of text needs --dataset: a text file, a token file, a folder of either, or `synthetic`"
    } else if options.image_size.is_some() {
        "--image-size belongs to models of images; a model of text takes --seq-len"
    } else if options.augment.is_some_and(|it| it != Augmentation::None) {
        "--augment belongs to models of images"
    } else {
        return Ok(());
    };
    Err(Error::Usage(mistake.into()))
}

/// The tokenizer of the folder or Hugging Face id `name`. Token files need none, so one that
/// cannot be downloaded is only worth a note here.
pub(crate) fn find_tokenizer(
    name: &Path,
    gpt2: &Gpt2,
    monitor: &mut dyn Monitor,
) -> Result<Option<Tokenizer>> {
    let tokenizer = match PretrainedGpt2::tokenizer_folder(name) {
        Ok(folder) => Tokenizer::open(folder)?,
        Err(failure) => {
            monitor.observe(Event::Notice(&format!("there is no tokenizer: {}", failure.cause)));
            None
        }
    };
    if let Some(tokens) = tokenizer.as_ref().map(Tokenizer::vocabulary)
        && tokens > gpt2.vocabulary
    {
        monitor.observe(Event::Notice(&format!(
            "the tokenizer has {tokens} tokens, of which the model knows only {}",
            gpt2.vocabulary
        )));
    }
    Ok(tokenizer)
}

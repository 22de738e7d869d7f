//! From a language model and the name of a data set to a task.

use std::path::Path;

use shardwise_data::images::Augmentation;
use shardwise_data::spelling::{AUGMENT, DATASET, IMAGE_SIZE, SEQ_LEN};
use shardwise_data::text::{Corpus, Tokenizer};
use shardwise_data::{Source, Split};
use shardwise_models::{Gpt2, PretrainedGpt2};

use super::{TextModel, TextTask, defaults};
use crate::run::{Config, RunFolder};
use crate::task::{DataSource, Purpose, Reader, Request, Trained, split};
use crate::{Error, Event, InferenceOptions, Monitor, Result, TrainOptions, units};

/// Where the fresh `gpt2` gets its tokenizer.
const GPT2_ID: &str = "openai-community/gpt2";
/// A tenth of a large corpus would take longer to score than most runs take to train.
const MAX_VALIDATION_TOKENS: usize = 1 << 20;

impl TextTask {
    pub fn fresh(mut gpt2: Gpt2, request: Request) -> Result<Self> {
        let Request { source, options, .. } = request;
        check_flags(options, source)?;
        let tokenizer = match source {
            _ if gpt2 == Gpt2::TINY => Some(Tokenizer::bytes()),
            own if own.is_users() => find_tokenizer(Path::new(GPT2_ID), &gpt2, request.monitor)?,
            _ => None,
        };
        let seq_len = options.seq_len.unwrap_or(defaults::seq_len(&gpt2));
        gpt2.context = gpt2.context.max(seq_len);
        let trained_context = if options.init.is_some() { gpt2.context } else { seq_len };
        let model = TextModel { gpt2, seq_len, trained_context };
        Self::for_training(model, tokenizer, request)
    }

    /// `name` is the folder or the id that `model` comes from.
    pub fn fine_tuned(mut model: TextModel, name: &Path, request: Request) -> Result<Self> {
        check_flags(request.options, request.source)?;
        let usual = match request.parent {
            Some(_) => model.seq_len,
            None => defaults::seq_len(&model.gpt2).min(model.trained_context),
        };
        model.seq_len = request.options.seq_len.unwrap_or(usual);
        model.trained_context = model.trained_context.max(model.seq_len);
        let tokenizer = find_tokenizer(name, &model.gpt2, request.monitor)?;
        Self::for_training(model, tokenizer, request)
    }

    /// The task of a run that has begun. `None` if its data has changed.
    pub fn reopen(
        model: TextModel,
        run: &RunFolder,
        config: &Config,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Self>> {
        let reader = TextReader::of(&model, &run.0, monitor)?;
        let corpus = split::reopen(&reader, run, config, monitor)?;
        Ok(corpus.map(|corpus| Self::new(reader, corpus).with_short_validation(monitor)))
    }

    pub fn scoring(
        mut model: TextModel,
        trained: &Trained,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let reader = TextReader::of(&model, trained.folder(), monitor)?;
        model.seq_len = options.seq_len.unwrap_or(model.seq_len);
        model.check()?;
        let corpus = split::for_scoring(&reader, trained, source, options.all, monitor)?;
        corpus.check_length(Split::Validation, model.seq_len)?;
        if model.seq_len > model.trained_context {
            monitor.observe(Event::Notice(&format!(
                "the model was trained on windows of {}, and does badly past that position",
                model.trained_context
            )));
        }
        Ok(Self::new(TextReader { model, ..reader }, corpus))
    }

    fn for_training(
        mut model: TextModel,
        tokenizer: Option<Tokenizer>,
        request: Request,
    ) -> Result<Self> {
        let Request { source, options, purpose, splitter, monitor, .. } = request;
        let usual_dropout = if purpose == Purpose::Timing { 0.0 } else { model.gpt2.dropout };
        model.gpt2.dropout = options.dropout.unwrap_or(usual_dropout);
        if options.dropout.is_some() || purpose == Purpose::Timing {
            model.gpt2.embedding_dropout = None;
        }
        model.check()?;
        let reader = TextReader { model, tokenizer };
        let mut corpus = reader.open(source, monitor)?;
        if purpose == Purpose::Timing {
            return Ok(Self::new(reader, corpus));
        }
        splitter.divide(&reader, &mut corpus, monitor)?;
        corpus.check_length(Split::Train, model.seq_len)?;
        if (1..=model.seq_len).contains(&corpus.tokens(Split::Validation)) {
            monitor.observe(Event::Notice("the validation part is shorter than one window"));
        }
        Ok(Self::new(reader, corpus).with_short_validation(monitor))
    }

    fn new(TextReader { model, tokenizer }: TextReader, corpus: Corpus) -> Self {
        Self { model, corpus, tokenizer, samples: Vec::new() }
    }

    fn with_short_validation(mut self, monitor: &mut dyn Monitor) -> Self {
        let limit = validation_limit(&self.model);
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

fn validation_limit(model: &TextModel) -> usize {
    MAX_VALIDATION_TOKENS.max(model.seq_len) + 1
}

pub(crate) struct TextReader {
    model: TextModel,
    tokenizer: Option<Tokenizer>,
}

impl TextReader {
    /// `name` is the folder or the id that `model` comes from.
    pub fn of(model: &TextModel, name: &Path, monitor: &mut dyn Monitor) -> Result<Self> {
        Ok(Self { model: *model, tokenizer: find_tokenizer(name, &model.gpt2, monitor)? })
    }

    fn read(
        &self,
        source: &DataSource,
        open: impl FnOnce(Source, usize, Option<&Tokenizer>) -> shardwise_data::Result<Corpus>,
        monitor: &mut dyn Monitor,
    ) -> Result<Corpus> {
        let vocabulary = self.model.gpt2.vocabulary;
        let corpus = match source {
            own if own.is_users() => open(own.to_read()?, vocabulary, self.tokenizer.as_ref())?,
            _ => Corpus::synthetic(vocabulary),
        };
        corpus.skipped().iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
        corpus.notes().iter().for_each(|note| monitor.observe(Event::Notice(note)));
        Ok(corpus)
    }
}

impl Reader for TextReader {
    type Data = Corpus;
    const UNIT: &'static str = "tokens";

    fn open(&self, source: &DataSource, monitor: &mut dyn Monitor) -> Result<Corpus> {
        self.read(source, |it, size, tokenizer| Corpus::open(it, size, tokenizer), monitor)
    }

    fn open_as_version_1(
        &self,
        source: &DataSource,
        _: u64,
        monitor: &mut dyn Monitor,
    ) -> Result<Corpus> {
        self.read(
            source,
            |it, size, tokenizer| Corpus::open_as_version_1(it, size, tokenizer),
            monitor,
        )
    }

    fn least(&self) -> usize {
        self.model.seq_len + 1
    }

    fn fingerprint(&self, corpus: &Corpus) -> String {
        corpus.with_validation_limit(validation_limit(&self.model)).fingerprint()
    }
}

fn check_flags(options: &TrainOptions, source: &DataSource) -> Result<()> {
    let mistake = if *source == DataSource::Embedded {
        format!(
            "a model of text needs {DATASET}: a text file, a token file, a folder of either, or `synthetic`"
        )
    } else if options.image_size.is_some() {
        format!("{IMAGE_SIZE} belongs to models of images; a model of text takes {SEQ_LEN}")
    } else if options.augment.is_some_and(|it| it != Augmentation::None) {
        format!("{AUGMENT} belongs to models of images")
    } else {
        return Ok(());
    };
    Err(Error::Usage(mistake))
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

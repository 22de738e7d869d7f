//! From a language model and the name of a data set to a task.

use std::path::{Path, PathBuf};

use shardwise_data::spelling::DATASET;
use shardwise_data::text::{Corpus, Tokenizer};
use shardwise_data::{Source, Split};
use shardwise_models::{LanguageModel, NamedSize, PretrainedLanguageModel};

use super::packed::{SampleReader, has_samples};
use super::{KIND, TextData, TextModel, defaults};
use crate::task::{
    DataSource, Model, Purpose, Reader, Request, Start, Task, TaskData, Trained, has_extension,
};
use crate::{Error, Event, Monitor, Result, units};

/// A tenth of a large corpus would take longer to score than most runs take to train.
const MAX_VALIDATION_TOKENS: usize = 1 << 20;

pub(super) fn start(start: Start, mut request: Request) -> Result<Option<Box<dyn TaskData>>> {
    let (mut model, tokenizer) = match start {
        Start::Named(name) => match LanguageModel::named().into_iter().find(|it| it.name == name) {
            Some(named) => fresh(named, &mut request)?,
            None => return Ok(None),
        },
        Start::Trained(trained @ Trained { model: Model::Text(model), .. }) => {
            fine_tuned(model.clone(), &tokenizer_source(trained), &mut request)?
        }
        Start::Trained(_) => return Ok(None),
    };
    if let Some(dropout) =
        request.options.dropout.or((request.purpose == Purpose::Timing).then_some(0.0))
    {
        model.network.set_dropout(dropout);
    }
    Ok(Some(match has_samples(request.source) {
        true => Box::new(SampleReader::new(&model, tokenizer)?.for_training(request)?),
        false => Box::new(TextData::for_training(model, tokenizer, request)?),
    }))
}

fn fresh(
    named: NamedSize<LanguageModel>,
    request: &mut Request,
) -> Result<(TextModel, Option<Tokenizer>)> {
    check_request(request)?;
    let Request { source, options, .. } = *request;
    let tokenizer = match (named.tokenizer, source) {
        (None, _) => Some(Tokenizer::bytes()),
        (Some(id), own) if own.is_users() => {
            find_tokenizer(Path::new(id), &named.model, request.monitor)?
        }
        _ => None,
    };
    let seq_len = options.seq_len.unwrap_or(defaults::seq_len(&named.model, false));
    let context = named.model.sizes().context.max(seq_len);
    let model = TextModel::of_checkpoint(named.model.with_context(context), &Default::default());
    let trained_context = if options.init.is_some() { context } else { 0 };
    Ok((TextModel { seq_len, trained_context, ..model }, tokenizer))
}

/// `name` is the folder or the id that `model` comes from.
fn fine_tuned(
    mut model: TextModel,
    name: &Path,
    request: &mut Request,
) -> Result<(TextModel, Option<Tokenizer>)> {
    check_request(request)?;
    let usual = match request.parent {
        Some(_) if !model.is_packed => model.seq_len,
        _ => defaults::seq_len(&model.network, true).min(model.trained_context),
    };
    (model.seq_len, model.is_packed) = (request.options.seq_len.unwrap_or(usual), false);
    let tokenizer = find_tokenizer(name, &model.network, request.monitor)?;
    Ok((model, tokenizer))
}

impl TextData {
    fn for_training(
        mut model: TextModel,
        tokenizer: Option<Tokenizer>,
        request: Request,
    ) -> Result<Self> {
        let Request { source, purpose, splitter, monitor, .. } = request;
        let seq_len = model.seq_len;
        model.trained_context = model.trained_context.max(seq_len);
        model.check()?;
        let reader = TextReader { model, tokenizer };
        let mut corpus = reader.open(source, monitor)?;
        if purpose == Purpose::Timing {
            return Ok(Self::new(reader, corpus));
        }
        splitter.divide(&reader, &mut corpus, monitor)?;
        corpus.check_length(Split::Train, seq_len)?;
        if (1..=seq_len).contains(&corpus.tokens(Split::Validation)) {
            monitor.observe(Event::Notice("the validation part is shorter than one window"));
        }
        Ok(Self::new(reader, corpus).with_short_validation(monitor))
    }

    pub(super) fn new(TextReader { model, tokenizer }: TextReader, corpus: Corpus) -> Self {
        Self { model, corpus, tokenizer, examples: Default::default() }
    }

    pub(super) fn with_short_validation(mut self, monitor: &mut dyn Monitor) -> Self {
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

pub(super) struct TextReader {
    model: TextModel,
    tokenizer: Option<Tokenizer>,
}

impl TextReader {
    /// `name` is the folder or the id that `model` comes from.
    pub fn of(model: &TextModel, name: &Path, monitor: &mut dyn Monitor) -> Result<Self> {
        Ok(Self { tokenizer: find_tokenizer(name, &model.network, monitor)?, model: model.clone() })
    }

    fn read(
        &self,
        source: &DataSource,
        open: impl FnOnce(Source, usize, Option<&Tokenizer>) -> shardwise_data::Result<Corpus>,
        monitor: &mut dyn Monitor,
    ) -> Result<Corpus> {
        let vocabulary = self.model.network.sizes().vocabulary;
        let corpus = match source {
            DataSource::Path(path) if has_samples(source) => {
                return Err(Error::file(
                    path,
                    "it has samples, and the other data is one long text",
                ));
            }
            own if own.is_users() => open(own.to_read()?, vocabulary, self.tokenizer.as_ref())?,
            _ => Corpus::synthetic(vocabulary),
        };
        if matches!(source, DataSource::Path(path) if has_extension(path, &["csv", "tsv"])) {
            monitor.observe(Event::Notice(&format!(
                "{source} is read as one long text; for separate samples, save it as .jsonl"
            )));
        }
        corpus.skipped().iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
        corpus.notes().iter().for_each(|note| monitor.observe(Event::Notice(note)));
        Ok(corpus)
    }
}

impl Reader for TextReader {
    type Data = Corpus;
    const UNIT: &'static str = KIND.unit;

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

fn check_request(request: &Request) -> Result<()> {
    request.check_flags(&KIND)?;
    let cause = format!(
        "a model of text needs {DATASET}: a text file, a token file, a folder of either, a .jsonl file, or `synthetic`"
    );
    if *request.source == DataSource::Embedded { Err(Error::Usage(cause)) } else { Ok(()) }
}

/// The folder that holds the tokenizer of `trained`, from the same commit as its weights.
pub(super) fn tokenizer_source(trained: &Trained) -> PathBuf {
    let checkpoint = trained.pretrained.as_ref().and_then(|it| it.language_model());
    checkpoint.map_or_else(|| trained.name.clone(), |it| it.folder)
}

/// The tokenizer of the folder or Hugging Face id `name`. Token files need none, so one that
/// cannot be downloaded is only worth a note here.
pub(super) fn find_tokenizer(
    name: &Path,
    network: &LanguageModel,
    monitor: &mut dyn Monitor,
) -> Result<Option<Tokenizer>> {
    let tokenizer = match PretrainedLanguageModel::<LanguageModel>::tokenizer_folder(name) {
        Ok(folder) => Tokenizer::open(folder)?,
        Err(failure) => {
            monitor.observe(Event::Notice(&format!("there is no tokenizer: {}", failure.cause)));
            None
        }
    };
    let known = network.sizes().vocabulary;
    if let Some(tokens) = tokenizer.as_ref().map(Tokenizer::vocabulary)
        && tokens > known
    {
        monitor.observe(Event::Notice(&format!(
            "the tokenizer has {tokens} tokens, of which the model knows only {known}"
        )));
    }
    Ok(tokenizer)
}

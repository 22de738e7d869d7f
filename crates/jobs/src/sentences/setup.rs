//! From a trained encoder and the name of a table to a task.

use std::path::Path;

use shardwise_data::spelling::{DATASET, TASK};
use shardwise_data::tables::{Choices, TaskKind};
use shardwise_data::text::{Samples, TextTable, Tokenizer};
use shardwise_models::PretrainedModel;

use super::{KIND, SentenceData, SentenceModel};
use crate::task::{DataSource, Model, Purpose, Reader, Request, Start, Task, TaskData, Trained};
use crate::{Error, Event, Monitor, Result};

/// The tokens of a synthetic text, unless the user says otherwise.
const SYNTHETIC_LENGTH: usize = 128;

pub(super) fn start(start: Start, request: Request) -> Result<Option<Box<dyn TaskData>>> {
    let Start::Trained(trained @ Trained { model: Model::Sentences(model), .. }) = start else {
        return Ok(None);
    };
    request.check_flags(&KIND)?;
    let Request { source, options, purpose, origin, splitter, monitor, .. } = request;
    if options.task == Some(TaskKind::Regress) {
        return Err(Error::Usage(format!(
            "a model of sentences only classifies, so it takes no {TASK:#}regress"
        )));
    }
    let mut model = model.clone();
    let usual = if source.is_users() { model.seq_len } else { model.seq_len.min(SYNTHETIC_LENGTH) };
    [model.seq_len, model.longest] = [options.seq_len.unwrap_or(usual); 2];
    if let Some(dropout) = options.dropout.or((purpose == Purpose::Timing).then_some(0.0)) {
        model.encoder.set_dropout(dropout);
    }
    let mut reader = SentenceReader::new(model, tokenizer_folder(trained))?;
    let new_head = &mut origin.expect("trained weights are an origin").new_head;
    let mut samples = if source.is_users() {
        let mut table = TextTable::open(
            source.to_read()?,
            &options.column_choices(),
            reader.model.columns.as_ref(),
        )?;
        reader.model.columns = Some(table.columns().clone());
        *new_head = !adopt_classes(&mut reader.model.class_names, table.classes()?);
        reader.tokenised(&table, source, monitor)?
    } else {
        *new_head = reader.model.class_names.is_empty();
        if *new_head {
            reader.model.class_names = vec!["0".into(), "1".into()];
        }
        reader.open(source, monitor)?
    };
    if purpose == Purpose::Training {
        splitter.divide(&reader, &mut samples, monitor)?;
    }
    Ok(Some(Box::new(SentenceData::new(reader, samples))))
}

/// Gives a model the `classes` of its data, and returns whether its head still fits them.
fn adopt_classes(own: &mut Vec<String>, classes: Vec<String>) -> bool {
    let lowered = |names: &[String]| {
        let mut names: Vec<_> = names.iter().map(|it| it.to_lowercase()).collect();
        names.sort_unstable();
        names
    };
    if lowered(own) == lowered(&classes) {
        return true;
    }
    // Numbers may be those of its classes. They may mean something else too, so they do not get its names.
    let are_places = classes.iter().eq(&Vec::from_iter((0..own.len()).map(|it| it.to_string())));
    *own = classes;
    are_places
}

/// The folder that holds the tokenizer of `trained`.
pub(super) fn tokenizer_folder(trained: &Trained) -> &Path {
    if let Some(PretrainedModel::Encoder(it)) = &trained.pretrained {
        &it.folder
    } else {
        &trained.name
    }
}

pub(super) struct SentenceReader {
    pub model: SentenceModel,
    pub tokenizer: Tokenizer,
}

impl SentenceReader {
    /// `folder` holds the tokenizer.
    pub fn new(model: SentenceModel, folder: &Path) -> Result<Self> {
        model.check()?;
        let tokenizer = Tokenizer::open(folder)?
            .ok_or_else(|| Error::file(folder, "it has no tokenizer.json"))?;
        let (tokens, known) = (tokenizer.vocabulary(), model.encoder.sizes().vocabulary);
        let cause = if tokens > known {
            format!("its tokenizer has {tokens} tokens, of which the model knows only {known}")
        } else if tokenizer.frame()[0].is_empty() {
            "its tokenizer puts no token before a text, and that is where the class is read".into()
        } else {
            return Ok(Self { model, tokenizer });
        };
        Err(Error::file(folder, cause))
    }

    fn tokenised(
        &self,
        table: &TextTable,
        source: &DataSource,
        monitor: &mut dyn Monitor,
    ) -> Result<Samples> {
        let samples =
            table.samples(&self.tokenizer, self.model.seq_len, &self.model.class_names)?;
        samples
            .notes()
            .iter()
            .for_each(|note| monitor.observe(Event::Notice(&format!("{source}: {note}"))));
        Ok(samples)
    }
}

impl Reader for SentenceReader {
    type Data = Samples;
    const UNIT: &'static str = KIND.unit;

    fn open(&self, source: &DataSource, monitor: &mut dyn Monitor) -> Result<Samples> {
        let SentenceModel { encoder, class_names, columns, seq_len, .. } = &self.model;
        match source {
            DataSource::Synthetic => {
                Ok(Samples::synthetic(encoder.sizes().vocabulary, *seq_len, class_names.len()))
            }
            DataSource::Embedded => Err(Error::Usage(format!(
                "a model of sentences needs {DATASET}: a CSV or TSV file with a column of texts and one of classes"
            ))),
            own => self.tokenised(
                &TextTable::open(own.to_read()?, &Choices::default(), columns.as_ref())?,
                source,
                monitor,
            ),
        }
    }

    fn fingerprint(&self, samples: &Samples) -> String {
        samples.fingerprint()
    }
}

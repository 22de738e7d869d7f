//! What a trained classifier makes of the texts in tables, or on the lines of plain files.

use std::sync::Arc;

use shardwise_data::text::{GroupedLoader, TextTable};
use shardwise_data::{LoaderOptions, Source, Split};

use super::SentenceModel;
use super::setup::SentenceReader;
use crate::job::{Sink, load, overflowed};
use crate::memory::Loading;
use crate::task::{Batches, Model, Trained};
use crate::{Error, Event, InferenceOptions, Monitor, Prediction, Predictions, Result};

pub(super) fn predict(
    trained: &Trained,
    SentenceReader { model, tokenizer }: SentenceReader,
    files: &[Source],
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Predictions> {
    let (mut result, mut readable) = (Predictions::default(), Vec::new());
    for &file in files {
        let table = TextTable::open_texts(file, model.columns.as_ref());
        match table.and_then(|it| Ok((it.samples(&tokenizer, model.seq_len, &[])?, it.into_ids())))
        {
            Ok((samples, ids)) => readable.push((file, Arc::new(samples), ids)),
            Err(failure) => result.failures.push(failure.into()),
        }
    }
    if files.iter().any(|it| matches!(it, Source::Path(path) if !path.exists())) {
        monitor
            .observe(Event::Notice("texts are given in files: a table, or one text on each line"));
    }
    result.id_column = readable.iter().find_map(|(_, _, ids)| Some(ids.as_ref()?.name().into()));
    let mut sink = Sink::new(result, trained, files, options)?;
    let total = readable.iter().map(|(_, it, _)| it.len(Split::Validation)).sum();
    let longest = readable.iter().map(|(_, it, _)| it.longest()).max().unwrap_or(1);
    let model = Model::Sentences(SentenceModel { longest, ..model });
    let (mut learner, batch_size) =
        load(trained, &model, total, |_| Loading::default(), options, monitor)?;
    let mut done = 0;
    for (source, samples, ids) in readable {
        let (file, is_file) = (source.name(), matches!(source, Source::Path(_)));
        for note in samples.notes() {
            monitor.observe(Event::Notice(&format!("{}: {note}", file.display())));
        }
        // The texts come longest first, and each prediction goes to its own place.
        let mut predictions = vec![Prediction::default(); samples.len(Split::Validation)];
        let mut loader = GroupedLoader::new(&samples, &LoaderOptions::validation(batch_size))?;
        while loader.advance()? {
            if monitor.should_stop() {
                return Err(Error::Interrupted);
            }
            let batch = loader.current();
            for (logits, &index) in model.infer(&mut learner, batch)?.zip(batch.indices) {
                let prediction = Prediction::of_logits(file, logits, model.class_names(), options);
                predictions[index] = Prediction {
                    line: is_file.then(|| samples.line(Split::Validation, index)),
                    index: (!is_file).then_some(index),
                    id: ids.as_ref().map(|it| it.get(index).into()),
                    ..prediction.ok_or_else(|| overflowed(trained))?
                };
            }
            done += batch.len;
            monitor.observe(Event::Scored { done, total });
        }
        predictions.into_iter().try_for_each(|prediction| sink.push(prediction))?;
    }
    sink.finish()
}

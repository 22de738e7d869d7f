//! What a trained model makes of the rows of tables.

use shardwise_data::tables::{Dataset, Loader, Table};
use shardwise_data::{LoaderOptions, Source, Split};

use super::TableModel;
use crate::job::{Sink, load};
use crate::memory::Loading;
use crate::task::{Batches, Trained};
use crate::{Error, Event, InferenceOptions, Monitor, Prediction, Predictions, Result};

pub(super) fn predict(
    trained: &Trained,
    model: &TableModel,
    files: &[Source],
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Predictions> {
    let (mut result, mut readable) = (Predictions::default(), Vec::new());
    for &file in files {
        match Table::open_inputs(file, &model.schema) {
            Ok(table) => readable.push((file, table)),
            Err(failure) => result.failures.push(failure.into()),
        }
    }
    result.id_column = readable.iter().find_map(|(_, table)| Some(table.ids()?.name().into()));
    let mut sink = Sink::new(result, trained, files, options)?;
    let total = readable.iter().map(|(_, table)| table.rows(Split::Validation).len()).sum();
    let (mut learner, batch_size) =
        load(trained, &trained.model, total, |_| Loading::default(), options, monitor)?;
    let mut loading = LoaderOptions::validation(batch_size);
    loading.threads = 0;
    for (source, table) in readable {
        let (file, is_file) = (source.name(), matches!(source, Source::Path(_)));
        for note in
            table.notes().iter().chain(&model.scaling.features().note_new_categories(&table))
        {
            monitor.observe(Event::Notice(&format!("{}: {note}", file.display())));
        }
        let mut loader = Loader::new(&Dataset::new(&table, &model.scaling), &loading)?;
        let mut rows = table.rows(Split::Validation).iter();
        while loader.advance()? {
            if monitor.should_stop() {
                return Err(Error::Interrupted);
            }
            for (outputs, &row) in
                trained.model.infer(&mut learner, loader.current())?.zip(&mut rows)
            {
                let (line, id) = (table.line(row), table.ids().map(|it| it.get(row).into()));
                let prediction = match model.scaling.target() {
                    Some(scale) => Prediction::of_value(file, scale.undo(outputs[0].into())),
                    None => Prediction::of_logits(file, outputs, &model.schema.classes, options),
                };
                let prediction = prediction.ok_or_else(|| {
                    let unit = if is_file { "line" } else { "row" };
                    Error::file(
                        file,
                        format!("{unit} {line} is too far from the training rows to predict"),
                    )
                })?;
                let (line, index) = (is_file.then_some(line), (!is_file).then_some(line as usize));
                sink.push(Prediction { line, index, id, ..prediction })?;
            }
            monitor.observe(Event::Scored { done: sink.count(), total });
        }
    }
    sink.finish()
}

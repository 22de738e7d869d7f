//! From a model of a table and the name of a data set to a task.

use std::path::Path;

use shardwise_data::spelling::{DATASET, IGNORE, INPUTS, MODEL, OptionName, TARGET, TASK};
use shardwise_data::tables::{Choices, Dataset, Schema, Table};
use shardwise_data::{Split, excerpt};
use shardwise_models::Tabular;

use super::columns::Columns;
use super::{KIND, TableData, TableModel, defaults};
use crate::run::Config;
use crate::task::{DataSource, Model, Reader, Request, Start, TaskData, Trained};
use crate::{Error, Event, Monitor, Result, TrainOptions};

/// Two to train on, and one to hold out.
const MIN_ROWS: usize = 3;

pub(super) fn start(start: Start, request: Request) -> Result<Option<Box<dyn TaskData>>> {
    let data = match start {
        Start::Named(name) => {
            let architecture = Tabular::ALL.iter().find(|known| known.name() == name);
            architecture.map(|&it| TableData::fresh(it, request))
        }
        Start::Trained(Trained { model: Model::Table(model), .. }) => {
            Some(TableData::fine_tuned(model.clone(), request))
        }
        Start::Trained(_) => None,
    };
    Ok(data.transpose()?.map(|data| Box::new(data) as _))
}

impl TableData {
    fn fresh(architecture: Tabular, mut request: Request) -> Result<Self> {
        let Request { source, options, .. } = request;
        request.check_flags(&KIND)?;
        let mut table = match source {
            DataSource::Synthetic => match options.column_flag() {
                None => Table::synthetic(),
                Some(flag) => return Err(Error::Usage(format!("{flag} needs a table's file"))),
            },
            DataSource::Embedded => return Err(needs_a_table()),
            own => Table::open_with(own.to_read()?, &options.column_choices())?,
        };
        tell_notes(&table, request.monitor);
        let is_held_out = divide(&mut table, &mut request)?;
        let schema = table.schema().clone();
        let (architecture, scaling) = defaults::fitted(architecture, &table);
        if scaling.target().is_some_and(|scale| scale.spread == 0.0) {
            let cause = format!(
                "the target, column `{}`, is the same in every training row; choose another {TARGET}",
                schema.target
            );
            return Err(Error::file(Path::new(&source.to_string()), cause));
        }
        if let Some(note) = giveaway_note(&table, options) {
            request.monitor.observe(Event::Notice(&note));
        }
        let dropout = options
            .dropout
            .unwrap_or(defaults::dropout(architecture, table.rows(Split::Train).len()));
        Ok(Self::new(TableModel { architecture, dropout, schema, scaling }, &table, is_held_out))
    }

    /// The weights only make sense with the model's own columns and scaling, so those stay.
    fn fine_tuned(mut model: TableModel, mut request: Request) -> Result<Self> {
        let options = request.options;
        request.check_flags(&KIND)?;
        options
            .column_choices()
            .check_against(&model.schema)
            .map_err(|it| Error::Usage(it.to_string()))?;
        model.dropout = options.dropout.unwrap_or(model.dropout);
        let mut table = TableReader(&model.schema).open(request.source, request.monitor)?;
        if options.inputs.is_empty()
            && let Some(finding) = unchosen_id(&model.schema, request.parent, request.source)?
        {
            return Err(Error::Usage(format!(
                "{finding}. Start from {MODEL:#}linear or mlp, which leave it out, or name all of \
                 its inputs with {INPUTS} to go on with it"
            )));
        }
        let is_held_out = divide(&mut table, &mut request)?;
        Ok(Self::new(model, &table, is_held_out))
    }

    pub(super) fn new(model: TableModel, table: &Table, is_held_out: bool) -> Self {
        let lines = table.rows(Split::Validation).iter().map(|&it| table.line(it) as u32);
        Self {
            dataset: Dataset::new(table, &model.scaling),
            columns: Columns::new(&model, table),
            fingerprint: table.fingerprint(),
            held_out_lines: is_held_out.then(|| lines.collect()),
            fit: None,
            model,
        }
    }
}

impl TrainOptions {
    /// The first that is given of the flags for a table's columns.
    pub(crate) fn column_flag(&self) -> Option<OptionName<'static>> {
        let flags = [
            (TARGET, self.target.is_some()),
            (TASK, self.task.is_some()),
            (INPUTS, !self.inputs.is_empty()),
            (IGNORE, !self.ignore.is_empty()),
        ];
        flags.into_iter().find(|it| it.1).map(|it| it.0)
    }

    /// What those flags say.
    pub(crate) fn column_choices(&self) -> Choices {
        let mut choices = Choices::default();
        (choices.target, choices.task) = (self.target.clone(), self.task);
        (choices.inputs, choices.ignore) = (self.inputs.clone(), self.ignore.clone());
        choices
    }
}

/// Names an id among the inputs of a `run` of version 1, which took every column for one. A later
/// run has an id only where `--inputs` asked for it.
pub(super) fn unchosen_id(
    schema: &Schema,
    run: Option<&Config>,
    source: &DataSource,
) -> Result<Option<String>> {
    if !source.is_users() || run.is_none_or(|it| it.validation.is_some()) {
        return Ok(None);
    }
    Ok(Table::ids_among_inputs(source.to_read()?, schema)?.first().map(|name| {
        format!(
            "this model takes column `{name}`, an id or a row counter, so its scores may come \
             from the order of the rows and not hold for new ones"
        )
    }))
}

/// Such a column may be a true cause, so only the user can tell whether it is to be left out.
fn giveaway_note(table: &Table, options: &TrainOptions) -> Option<String> {
    let (names, Schema { inputs, target, .. }) = (table.giveaways(), table.schema());
    // An only input cannot be left out.
    let (first, others) = names.split_first().filter(|_| inputs.len() > 1)?;
    let others = match others {
        [] => String::new(),
        _ => format!(", like {}", excerpt(others)),
    };
    let remedy = match options.inputs.is_empty() {
        true => format!("leave it out with {IGNORE}"),
        false => format!("take it out of {INPUTS}"),
    };
    Some(format!(
        "column `{first}` alone tells `{target}` in every training row{others}. If it is not known \
         before the target is, the scores will be too good to be true: {remedy}"
    ))
}

fn needs_a_table() -> Error {
    Error::Usage(format!("a model of a table needs {DATASET}: a CSV, TSV, Parquet or .xlsx file"))
}

pub(super) struct TableReader<'a>(pub &'a Schema);

impl Reader for TableReader<'_> {
    type Data = Table;
    const UNIT: &'static str = KIND.unit;

    fn open(&self, source: &DataSource, monitor: &mut dyn Monitor) -> Result<Table> {
        let table = match source {
            DataSource::Synthetic => Some(Table::synthetic())
                .filter(|it| it.schema() == self.0)
                .ok_or_else(needs_a_table)?,
            DataSource::Embedded => return Err(needs_a_table()),
            own => Table::open_like(own.to_read()?, self.0)?,
        };
        tell_notes(&table, monitor);
        Ok(table)
    }

    fn open_as_version_1(
        &self,
        source: &DataSource,
        seed: u64,
        monitor: &mut dyn Monitor,
    ) -> Result<Table> {
        Ok(self.open(source, monitor)?.hold_out(seed))
    }

    fn fingerprint(&self, table: &Table) -> String {
        table.fingerprint()
    }
}

fn tell_notes(table: &Table, monitor: &mut dyn Monitor) {
    table.notes().iter().for_each(|note| monitor.observe(Event::Notice(note)));
}

/// Returns whether the validation rows are held out of the table itself.
fn divide(
    table: &mut Table,
    Request { source, splitter, monitor, .. }: &mut Request,
) -> Result<bool> {
    if let rows @ ..MIN_ROWS = table.targets().len() {
        let cause = format!("training needs at least {MIN_ROWS} rows, and it has {rows}");
        return Err(Error::file(Path::new(&source.to_string()), cause));
    }
    splitter.divide(&TableReader(&table.schema().clone()), table, *monitor)?;
    Ok(splitter.holdout.dataset.is_none())
}

//! From a model of a table and the name of a data set to a task.

use std::path::Path;

use shardwise_data::Split;
use shardwise_data::images::Augmentation;
use shardwise_data::tables::{Choices, Dataset, Scaling, Schema, Table};
use shardwise_nn::Tabular;

use super::{TableModel, TableTask, defaults};
use crate::images::ImageTask;
use crate::run::Config;
use crate::task::DataSource;
use crate::{Error, Event, Monitor, Result, TrainOptions};

/// Two to train on, and one to hold out.
const MIN_ROWS: usize = 3;

impl TableTask {
    pub fn fresh(
        architecture: Tabular,
        source: &DataSource,
        options: &TrainOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        check_flags(options)?;
        let table = match source {
            DataSource::Path(path) => Table::open_with(path, &choices(options))?,
            DataSource::Synthetic => match options.column_flag() {
                None => Table::synthetic(),
                Some(flag) => return Err(Error::Usage(format!("{flag} needs a table's file"))),
            },
            DataSource::Embedded => return Err(needs_a_table()),
        };
        tell_notes(&table, monitor);
        let table = for_training(table, source, options.seed)?;
        let schema = table.schema().clone();
        let decorrelates = architecture == Tabular::Linear
            && schema.classes.is_empty()
            && schema.inputs.len() <= defaults::MAX_DECORRELATED_INPUTS;
        let scaling = match decorrelates {
            true => Scaling::decorrelating(&table),
            false => Scaling::standardising(&table),
        };
        if scaling.target().is_some_and(|scale| scale.spread == 0.0) {
            let cause = format!(
                "the target, column `{}`, is the same in every training row; choose another --target",
                schema.target
            );
            return Err(Error::file(Path::new(&source.to_string()), cause));
        }
        let dropout = options.dropout.unwrap_or(0.0);
        Ok(Self::new(TableModel { architecture, dropout, schema, scaling }, &table))
    }

    /// The weights only make sense with the model's own columns and scaling, so those stay.
    pub fn fine_tuned(
        mut model: TableModel,
        source: &DataSource,
        options: &TrainOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        check_flags(options)?;
        choices(options).check_against(&model.schema).map_err(|it| Error::Usage(it.to_string()))?;
        model.dropout = options.dropout.unwrap_or(model.dropout);
        Self::reopen(model, source, options.seed, monitor)
    }

    pub fn reopen(
        model: TableModel,
        source: &DataSource,
        seed: u64,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let table = for_training(open_like(&model.schema, source, monitor)?, source, seed)?;
        Ok(Self::new(model, &table))
    }

    /// A table is scored whole, unless the run of `config` trained on it.
    pub fn scoring(
        model: TableModel,
        config: Option<&Config>,
        source: &DataSource,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let mut table = open_like(&model.schema, source, monitor)?;
        match config {
            Some(config) if config.data_fingerprint == table.fingerprint() => {
                table = table.hold_out(config.settings.seed);
            }
            Some(config) if config.dataset == *source => monitor.observe(Event::Notice(
                "the table has changed since the run, so all of it is scored, with any rows that were trained on",
            )),
            _ => monitor.observe(Event::Notice("this is not the run's table, so all of it is scored")),
        }
        Ok(Self::new(model, &table))
    }

    fn new(model: TableModel, table: &Table) -> Self {
        Self {
            dataset: Dataset::new(table, &model.scaling),
            fingerprint: table.fingerprint(),
            validation_lines: table
                .rows(Split::Validation)
                .iter()
                .map(|&it| table.line(it))
                .collect(),
            fit: None,
            model,
        }
    }
}

impl TrainOptions {
    /// The first that is given of the flags for a table's columns.
    pub(crate) fn column_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--target", self.target.is_some()),
            ("--task", self.task.is_some()),
            ("--inputs", !self.inputs.is_empty()),
            ("--ignore", !self.ignore.is_empty()),
        ];
        flags.into_iter().find(|it| it.1).map(|it| it.0)
    }
}

fn choices(options: &TrainOptions) -> Choices {
    let mut choices = Choices::default();
    (choices.target, choices.task) = (options.target.clone(), options.task);
    (choices.inputs, choices.ignore) = (options.inputs.clone(), options.ignore.clone());
    choices
}

fn check_flags(options: &TrainOptions) -> Result<()> {
    if options.image_size.is_some() || options.augment.is_some_and(|it| it != Augmentation::None) {
        return Err(Error::Usage("--image-size and --augment belong to models of images".into()));
    }
    ImageTask::check_flags(options.seq_len)
}

fn needs_a_table() -> Error {
    Error::Usage("a model of a table needs --dataset: a CSV or TSV file".into())
}

fn open_like(schema: &Schema, source: &DataSource, monitor: &mut dyn Monitor) -> Result<Table> {
    let table = match source {
        DataSource::Path(path) => Table::open_like(path, schema)?,
        DataSource::Synthetic => {
            Some(Table::synthetic()).filter(|it| it.schema() == schema).ok_or_else(needs_a_table)?
        }
        DataSource::Embedded => return Err(needs_a_table()),
    };
    tell_notes(&table, monitor);
    Ok(table)
}

fn tell_notes(table: &Table, monitor: &mut dyn Monitor) {
    table.notes().iter().for_each(|note| monitor.observe(Event::Notice(note)));
}

fn for_training(table: Table, source: &DataSource, seed: u64) -> Result<Table> {
    match table.targets().len() {
        MIN_ROWS.. => Ok(table.hold_out(seed)),
        rows => Err(Error::file(
            Path::new(&source.to_string()),
            format!("training needs at least {MIN_ROWS} rows, and it has {rows}"),
        )),
    }
}

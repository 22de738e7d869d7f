//! A table's values, in the units of its file.

use std::path::Path;

use super::cells::{Numbers, find_classes, note_lookalikes, read_class};
use super::number::Mark;
use super::schema::Selection;
use super::sheet::Sheet;
use super::{Choices, Schema};
use crate::error::{Cause, fail};
use crate::order::hold_out;
use crate::random::{Digest, Purpose, Random};
use crate::{Error, Result, Split};

/// The rows of a file. They are all for validation until some are [held out](Self::hold_out).
#[derive(Clone, Debug)]
pub struct Table {
    pub(super) schema: Schema,
    /// `[rows, inputs]`.
    pub(super) inputs: Vec<f64>,
    /// Numbers, or places among the classes. Empty if only the inputs were read.
    pub(super) targets: Vec<f64>,
    pub(super) lines: Vec<u64>,
    pub(super) train: Vec<usize>,
    pub(super) validation: Vec<usize>,
    pub(super) notes: Vec<String>,
}

impl Table {
    /// Reads a table to train on. `target` is a column's name or its number from 1, and by
    /// default the last column.
    pub fn open(path: impl AsRef<Path>, target: Option<&str>) -> Result<Self> {
        Self::open_with(path, &Choices { target: target.map(String::from), ..Choices::default() })
    }

    /// Reads a table to train on, whose columns have the roles that `choices` gives them.
    pub fn open_with(path: impl AsRef<Path>, choices: &Choices) -> Result<Self> {
        let target = choices.target.as_deref();
        let attempt = || {
            let sheet = Sheet::open(path.as_ref(), None)?;
            let mut schema = Schema::of(&sheet, target)?;
            let mut inputs = Vec::from_iter(&sheet.columns);
            let target = inputs.remove(schema.target_place);
            schema.classes = find_classes(&sheet, target)?;
            let mut table = Self::read(&sheet, schema, Selection { inputs, target: Some(target) })?;
            table.notes.extend(note_lookalikes(&table.schema.classes));
            Ok(table)
        };
        attempt().map_err(|cause: Cause| Error::file(&path, cause))
    }

    /// Reads the inputs and the target of `schema` from another table.
    pub fn open_like(path: impl AsRef<Path>, schema: &Schema) -> Result<Self> {
        let attempt = || {
            let sheet = Sheet::open(path.as_ref(), Some(schema))?;
            let selection = schema.select(&sheet)?;
            if selection.target.is_none() {
                fail!("it lacks the target, column `{}`", schema.target);
            }
            Self::read(&sheet, schema.clone(), selection)
        };
        attempt().map_err(|cause| Error::file(&path, cause))
    }

    /// Reads only the inputs of `schema`, from a table with or without the target.
    pub fn open_inputs(path: impl AsRef<Path>, schema: &Schema) -> Result<Self> {
        let attempt = || {
            let sheet = Sheet::open(path.as_ref(), Some(schema))?;
            Self::read(&sheet, schema.clone(), Selection { target: None, ..schema.select(&sheet)? })
        };
        attempt().map_err(|cause| Error::file(&path, cause))
    }

    /// 4,096 rows of 16 random inputs, whose target is their sum with some noise.
    pub fn synthetic() -> Self {
        const WIDTH: usize = 16;
        let mut table = Self::empty(Schema {
            inputs: (1..=WIDTH).map(|place| format!("x{place}")).collect(),
            target: "y".into(),
            classes: Vec::new(),
            target_place: WIDTH,
            has_header: true,
            decimal_comma: false,
        });
        let mut random = Random::new(Purpose::Noise, &[]);
        for row in 0..4096 {
            let inputs = [(); WIDTH].map(|()| random.between(-1.0, 1.0));
            table.inputs.extend(inputs);
            table.targets.push(inputs.iter().sum::<f64>() + random.between(-0.5, 0.5));
            table.lines.push(row as u64 + 1);
            table.validation.push(row);
        }
        table
    }

    /// Keeps a tenth of the rows, or of each class, for validation, and the rest for training.
    #[must_use]
    pub fn hold_out(mut self, seed: u64) -> Self {
        let labels: Vec<_> = match self.schema.classes.len() {
            0 => vec![0; self.lines.len()],
            _ => self.targets.iter().map(|&class| class as i32).collect(),
        };
        (self.train, self.validation) = hold_out(&labels, seed);
        self
    }

    /// Its columns.
    pub fn schema(&self) -> &Schema {
        &self.schema
    }

    /// The rows of a part, from 0 and in file order.
    pub fn rows(&self, split: Split) -> &[usize] {
        if split == Split::Train { &self.train } else { &self.validation }
    }

    /// The inputs of a row, in the schema's order.
    pub fn inputs(&self, row: usize) -> &[f64] {
        let width = self.schema.inputs.len();
        &self.inputs[row * width..][..width]
    }

    /// Each row's target: a number, or a place among the classes. Empty if none was read.
    pub fn targets(&self) -> &[f64] {
        &self.targets
    }

    /// The line of the file that holds a row, from 1.
    pub fn line(&self, row: usize) -> u64 {
        self.lines[row]
    }

    /// What was left out of the file, apart from comments and empty rows, and classes in doubt.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Text that changes when the values do, but not with their spelling.
    pub fn fingerprint(&self) -> String {
        let values = self.inputs.iter().chain(&self.targets).map(|value| value.to_bits());
        format!("table:{}:{:016x}", self.lines.len(), Digest::default().numbers(values).0)
    }

    fn empty(schema: Schema) -> Self {
        let (inputs, targets, lines, train, validation, notes) = Default::default();
        Self { schema, inputs, targets, lines, train, validation, notes }
    }

    fn read(sheet: &Sheet, schema: Schema, selection: Selection) -> Result<Self, Cause> {
        let Selection { inputs, target } = selection;
        let numeric_target = target.filter(|_| schema.classes.is_empty());
        let numbers = Numbers::survey(sheet, &[&inputs, numeric_target.as_slice()].concat())?;
        let mut table =
            Self::empty(Schema { decimal_comma: numbers.mark == Mark::Comma, ..schema });
        for row in sheet.rows() {
            let row = row?;
            for column in &inputs {
                table.inputs.push(numbers.read(&row, column)?);
            }
            if let Some(column) = target {
                table.targets.push(match &table.schema.classes[..] {
                    [] => numbers.read(&row, column)?,
                    classes => read_class(sheet, &row, column, classes)? as f64,
                });
            }
            table.validation.push(table.lines.len());
            table.lines.push(row.line);
        }
        table.notes.clone_from(&sheet.notes);
        if sheet.has_header && !table.schema.has_header && inputs.len() > 1 {
            table.notes.push("the model's table had no header, so columns go by order".into());
        }
        Ok(table)
    }
}

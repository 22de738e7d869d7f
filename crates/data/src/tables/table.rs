//! A table's values, in the units of its file.

use super::cells::Numbers;
use super::ids::find_ids;
use super::number::Mark;
use super::schema::Selection;
use super::sheet::{Column, Sheet};
use super::target::{Target, Targets, codes_of};
use super::{Choices, Schema};
use crate::error::{Cause, fail};
use crate::order::hold_out;
use crate::random::{Digest, Purpose, Random};
use crate::{AsSource, Error, InMemory, Result, Source, Split};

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
    /// Reads a table to train on, from a file or [from memory](InMemory::Table). `target` is a
    /// column's name or its number from 1, and by default the last column.
    pub fn open(source: impl AsSource, target: Option<&str>) -> Result<Self> {
        Self::open_with(source, &Choices { target: target.map(String::from), ..Choices::default() })
    }

    /// Reads a table to train on, whose columns have the roles that `choices` gives them.
    pub fn open_with(source: impl AsSource, choices: &Choices) -> Result<Self> {
        with_sheet(source.as_source(), None, |sheet| {
            let (mut roles, mut notes) = (choices.roles(sheet)?, Vec::new());
            let task = choices.task.or(sheet.frame().and_then(|it| it.task));
            let survey = Target::survey(sheet, roles.target_column(), task)?;
            if choices.inputs.is_empty() {
                notes.extend(roles.leave_out_ids(survey.rows)?);
            }
            let (inputs, target) = (roles.input_columns(), Some(roles.target_column()));
            let numbers = Numbers::survey(sheet, &inputs, target.filter(|_| survey.is_numeric))?;
            let schema = Schema::of(&roles, survey.classes(numbers.mark, &mut notes)?);
            let selection = Selection { inputs, target, ignores_names: false };
            let mut table = Self::read(&numbers, &schema, selection)?;
            table.notes.extend(notes);
            Ok(table)
        })
    }

    /// Reads the inputs and the target of `schema` from another table.
    pub fn open_like(source: impl AsSource, schema: &Schema) -> Result<Self> {
        with_sheet(source.as_source(), Some(schema), |sheet| {
            let selection = schema.select(sheet, true)?;
            if selection.target.is_none() {
                fail!("it lacks the target, column `{}`", schema.target);
            }
            Self::read_like(sheet, schema, selection)
        })
    }

    /// Reads only the inputs of `schema`, from a table with or without the target.
    pub fn open_inputs(source: impl AsSource, schema: &Schema) -> Result<Self> {
        with_sheet(source.as_source(), Some(schema), |sheet| {
            Self::read_like(sheet, schema, schema.select(sheet, false)?)
        })
    }

    /// The names of those inputs of `schema` that are ids or row counters in another table.
    pub fn ids_among_inputs(source: impl AsSource, schema: &Schema) -> Result<Vec<String>> {
        with_sheet(source.as_source(), Some(schema), |sheet| {
            let Selection { inputs, target, .. } = schema.select(sheet, true)?;
            let Some(target) = target else { return Ok(Vec::new()) };
            // The file may have no header, so the names are the model's.
            let named = inputs.iter().zip(&schema.inputs);
            let named: Vec<_> =
                named.map(|(it, name)| Column { place: it.place, name: name.clone() }).collect();
            let ids = find_ids(sheet, &Vec::from_iter(&named), target, sheet.rows().count())?;
            Ok(named.into_iter().filter(|it| ids.contains(&it.place)).map(|it| it.name).collect())
        })
    }

    /// 4,096 rows of 16 random inputs, whose target is their sum with some noise.
    pub fn synthetic() -> Self {
        const WIDTH: usize = 16;
        let mut table = Self::empty(Schema {
            inputs: (1..=WIDTH).map(|place| format!("x{place}")).collect(),
            target: "y".into(),
            classes: Vec::new(),
            left_out: Vec::new(),
            places: Vec::new(),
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

    /// The line of the file that holds a row, from 1, or its place in a [`Frame`](super::Frame).
    pub fn line(&self, row: usize) -> u64 {
        self.lines[row]
    }

    /// What was left out of the file, apart from comments and empty rows, and what was in doubt.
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

    fn read_like(sheet: &Sheet, schema: &Schema, selection: Selection) -> Result<Self, Cause> {
        let numeric_target = selection.target.filter(|_| codes_of(&schema.classes).is_some());
        Self::read(&Numbers::survey(sheet, &selection.inputs, numeric_target)?, schema, selection)
    }

    fn read(numbers: &Numbers, schema: &Schema, selection: Selection) -> Result<Self, Cause> {
        let (sheet, Selection { inputs, target, ignores_names }) = (numbers.sheet, selection);
        let mut targets = target.map(|column| Targets::new(column, &schema.classes));
        let mut table =
            Self::empty(Schema { decimal_comma: numbers.mark == Mark::Comma, ..schema.clone() });
        for row in sheet.rows() {
            let row = row?;
            let target = targets.as_mut().map(|it| it.read(numbers, &row)).transpose();
            if matches!(target, Ok(Some(None))) {
                continue;
            }
            for column in &inputs {
                table.inputs.push(numbers.read(&row, column)?);
            }
            table.targets.extend(target?.flatten());
            table.validation.push(table.lines.len());
            table.lines.push(row.line());
        }
        if target.is_some() && table.lines.is_empty() {
            fail!("no row has a class in column `{}`", schema.target);
        }
        table.notes.clone_from(&sheet.notes);
        table.notes.extend(targets.and_then(|it| it.note()));
        if ignores_names && inputs.len() > 1 {
            table.notes.push("the model's table had no header, so columns go by order".into());
        }
        Ok(table)
    }
}

/// Has `read` read the table at `source`, whose name is added to any failure.
fn with_sheet<T>(
    source: Source,
    like: Option<&Schema>,
    read: impl FnOnce(&Sheet) -> Result<T, Cause>,
) -> Result<T> {
    let sheet = match source {
        Source::Path(path) => Sheet::open(path, like),
        Source::Memory(InMemory::Table(frame), _) => Ok(Sheet::of_frame(frame)),
        Source::Memory(other, name) => return Err(other.is_not("a table", name)),
    };
    sheet.and_then(|sheet| read(&sheet)).map_err(|cause| Error::file(source.name(), cause))
}

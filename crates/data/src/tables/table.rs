//! A table's values, in the units of its file.

use std::sync::Arc;

use super::ids::find_ids;
use super::reading::{read_like, read_new};
use super::schema::Selection;
use super::sheet::{Column, Sheet};
use super::values::Values;
use super::{Choices, Schema};
use crate::error::{Cause, fail};
use crate::order::hold_out;
use crate::random::{Digest, Purpose, Random};
use crate::{AsSource, Error, InMemory, Result, Source, Split};

/// The rows of a file. They are all for validation until some are [held out](Self::hold_out).
#[derive(Clone, Debug)]
pub struct Table {
    pub(super) schema: Schema,
    pub(super) inputs: Arc<Vec<Values>>,
    /// Numbers, or places among the classes. Empty if only the inputs were read.
    pub(super) targets: Vec<f64>,
    pub(super) lines: Vec<u32>,
    pub(super) ids: Option<Ids>,
    pub(super) train: Vec<usize>,
    pub(super) validation: Vec<usize>,
    pub(super) notes: Vec<String>,
}

/// The cells of the column that tells a table's rows apart.
#[derive(Clone, Debug)]
pub struct Ids {
    name: String,
    text: String,
    ends: Vec<usize>,
}

impl Ids {
    pub(crate) fn new(name: &str) -> Self {
        Self { name: name.into(), text: String::new(), ends: vec![0] }
    }

    pub(crate) fn push(&mut self, id: &str) {
        self.text.push_str(id);
        self.ends.push(self.text.len());
    }

    /// The column's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The id of a row, as it is written.
    pub fn get(&self, row: usize) -> &str {
        &self.text[self.ends[row]..self.ends[row + 1]]
    }
}

impl Table {
    /// Reads a table to train on, from a file or [from memory](InMemory::Table). `target` is a
    /// column's name or its number from 1, and by default the last column.
    pub fn open(source: impl AsSource, target: Option<&str>) -> Result<Self> {
        Self::open_with(source, &Choices { target: target.map(String::from), ..Choices::default() })
    }

    /// Reads a table to train on, whose columns have the roles that `choices` gives them.
    pub fn open_with(source: impl AsSource, choices: &Choices) -> Result<Self> {
        with_sheet(source.as_source(), None, |sheet| read_new(sheet, choices))
    }

    /// Reads the inputs and the target of `schema` from another table.
    pub fn open_like(source: impl AsSource, schema: &Schema) -> Result<Self> {
        with_sheet(source.as_source(), Some(schema), |sheet| {
            let selection = schema.select(sheet, true)?;
            if selection.target.is_none() {
                fail!("it lacks the target, column `{}`", schema.target);
            }
            read_like(sheet, schema, &selection)
        })
    }

    /// Reads only the inputs of `schema`, from a table with or without the target.
    pub fn open_inputs(source: impl AsSource, schema: &Schema) -> Result<Self> {
        with_sheet(source.as_source(), Some(schema), |sheet| {
            read_like(sheet, schema, &schema.select(sheet, false)?)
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
            let mut rows = 0;
            sheet.each_row(|_| {
                rows += 1;
                Ok(())
            })?;
            let ids = find_ids(sheet, &Vec::from_iter(&named), target, rows)?;
            Ok(named.into_iter().filter(|it| ids.contains(&it.place)).map(|it| it.name).collect())
        })
    }

    /// 4,096 rows of 16 random inputs, whose target is their sum with some noise.
    pub fn synthetic() -> Self {
        const WIDTH: usize = 16;
        let schema = Schema {
            inputs: (1..=WIDTH).map(|place| format!("x{place}")).collect(),
            target: "y".into(),
            classes: Vec::new(),
            formats: Vec::new(),
            unfit: Vec::new(),
            left_out: Vec::new(),
            places: Vec::new(),
            target_place: WIDTH,
            has_header: true,
            decimal_comma: false,
            has_points_and_semicolons: false,
        };
        let mut random = Random::new(Purpose::Noise, &[]);
        let (mut inputs, mut targets) = (vec![Values::default(); WIDTH], Vec::new());
        for _ in 0..4096 {
            let row = [(); WIDTH].map(|()| random.between(-1.0, 1.0));
            inputs.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
            targets.push(row.iter().sum::<f64>() + random.between(-0.5, 0.5));
        }
        Self::new(schema, inputs, targets, (1..=4096).collect())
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

    /// The inputs of a row, in the schema's order. A gap is NaN, a boolean 0 or 1, a date the seconds since
    /// 1970, and a category a number that depends only on its name.
    pub fn inputs(&self, row: usize) -> Vec<f64> {
        self.keys(row).collect()
    }

    pub(super) fn keys(&self, row: usize) -> impl Iterator<Item = f64> {
        self.inputs.iter().map(move |column| column.key(row))
    }

    /// The training rows that have a gap in an input.
    pub fn gaps(&self, input: usize) -> usize {
        self.train.iter().filter(|&&row| self.inputs[input].get(row).is_nan()).count()
    }

    /// The column that tells the rows apart, if there is one and only the inputs were read.
    pub fn ids(&self) -> Option<&Ids> {
        self.ids.as_ref()
    }

    /// Each row's target: a number, or a place among the classes. Empty if none was read.
    pub fn targets(&self) -> &[f64] {
        &self.targets
    }

    /// The line or the row of the file that holds a row, from 1, or its place in a [`Frame`](super::Frame).
    pub fn line(&self, row: usize) -> u64 {
        self.lines[row].into()
    }

    /// What was left out of the file, apart from comments and empty rows, and what was in doubt.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Text that changes when the values do, but not with their spelling.
    pub fn fingerprint(&self) -> String {
        let values = (0..self.lines.len()).flat_map(|row| self.keys(row));
        let values = values.chain(self.targets.iter().copied()).map(f64::to_bits);
        format!("table:{}:{:016x}", self.lines.len(), Digest::default().numbers(values).0)
    }

    pub(super) fn new(
        schema: Schema,
        inputs: Vec<Values>,
        targets: Vec<f64>,
        lines: Vec<u32>,
    ) -> Self {
        let (inputs, validation) = (inputs.into(), (0..lines.len()).collect());
        let (ids, train, notes) = Default::default();
        Self { schema, inputs, targets, lines, ids, train, validation, notes }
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
        Source::Memory(InMemory::Table(frame), _) => Sheet::of_frame(frame),
        Source::Memory(other, name) => return Err(other.is_not("a table", name)),
    };
    sheet.and_then(|sheet| read(&sheet)).map_err(|cause| Error::file(source.name(), cause))
}

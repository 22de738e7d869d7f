//! A table whose columns are in memory.

use std::collections::HashSet;
use std::sync::Arc;

use super::TaskKind;
use super::dates::moment_text;
use super::limits::check_shape;
use super::record::{Record, Visit, normalised};
use crate::error::Cause;
use crate::{Array, Error, Result};

/// The cells of one column.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Series {
    /// One axis of numbers, in which NaN is a gap.
    Numbers(Array),
    /// Texts, which are read as a file's cells are. An empty one is a gap.
    Texts(Vec<String>),
    /// Texts that recur: one axis of places among the different ones. Any other number is a gap.
    Coded(Array, Vec<String>),
    /// One axis of seconds since 1970 in UTC, in which NaN is a gap.
    Dates(Array),
}

/// Columns of one length. Their roles are worked out as for a file, and rows count from 0.
#[derive(Clone, Debug)]
pub struct Frame {
    pub(super) columns: Vec<(String, Arc<Series>)>,
    pub(super) rows: usize,
    /// Whether a model's columns are found by name, and not by order.
    pub(super) is_named: bool,
    /// Whether the last column came apart from the others, and so is the target.
    pub(super) has_target: bool,
    pub(super) task: Option<TaskKind>,
}

impl Frame {
    /// Columns with their names.
    pub fn new(columns: impl IntoIterator<Item = (impl Into<String>, Series)>) -> Result<Self> {
        let mut frame =
            Self { columns: Vec::new(), rows: 0, is_named: true, has_target: false, task: None };
        columns.into_iter().try_for_each(|(name, cells)| frame.push(name.into(), cells))?;
        frame.checked()
    }

    /// Columns that go by order. They are called `x0`, `x1` and so on.
    pub fn unnamed(columns: impl IntoIterator<Item = Series>) -> Result<Self> {
        let named = columns.into_iter().enumerate().map(|(at, cells)| (numbered(at), cells));
        Ok(Self { is_named: false, ..Self::new(named)? })
    }

    /// The same for the columns of a matrix `[rows, columns]`.
    pub fn of_rows(rows: &Array) -> Result<Self> {
        let &[_, width] = rows.shape() else {
            let cause = format!("a table has the shape [rows, columns], not {:?}", rows.shape());
            return Err(Error::Setting(cause));
        };
        Self::unnamed((0..width).map(|at| Series::Numbers(rows.column(at))))
    }

    /// Adds the column to predict. `task` is what a new model makes of it, unless told otherwise.
    pub fn with_target(
        mut self,
        name: &str,
        cells: Series,
        task: Option<TaskKind>,
    ) -> Result<Self> {
        if self.has_target {
            return Err(Error::Setting("a table has one target".into()));
        }
        self.push(name.into(), cells)?;
        Self { has_target: true, task, ..self }.checked()
    }

    /// The names of its columns, and that of the target if it was given apart.
    pub(crate) fn names(&self) -> (Vec<String>, Option<String>) {
        let names: Vec<_> = self.columns.iter().map(|it| it.0.clone()).collect();
        let target = names.last().filter(|_| self.has_target).cloned();
        (names, target)
    }

    pub(crate) fn each(&self, visit: Visit) -> Result<(), Cause> {
        let mut record = Record::default();
        for row in 0..self.rows {
            record.start(row as u64);
            for (_, series) in &self.columns {
                match &**series {
                    Series::Numbers(numbers) => record.push_number(numbers.get(row)),
                    Series::Texts(texts) => record.push(&texts[row]),
                    Series::Coded(codes, texts) => {
                        let code = Some(codes.get(row)).filter(|&it| it >= 0.0);
                        record.push(code.and_then(|it| texts.get(it as usize)).map_or("", |it| it));
                    }
                    Series::Dates(seconds) => record.push(&moment_text(seconds.get(row))),
                }
            }
            if !visit(&record)? {
                break;
            }
        }
        Ok(())
    }

    fn push(&mut self, name: String, cells: Series) -> Result<()> {
        let shape = match &cells {
            Series::Numbers(array) | Series::Coded(array, _) | Series::Dates(array) => {
                array.shape.clone()
            }
            Series::Texts(texts) => vec![texts.len()],
        };
        if self.columns.is_empty() {
            self.rows = shape[0];
        }
        if shape != [self.rows] {
            let cause = format!("column `{name}` has the shape {shape:?}, not [{}]", self.rows);
            return Err(Error::Setting(cause));
        }
        self.columns.push((normalised(&name).trim().into(), cells.into()));
        Ok(())
    }

    fn checked(self) -> Result<Self> {
        let (rows, width, mut names) = (self.rows, self.columns.len(), HashSet::new());
        let cause = if let Some((twin, _)) = self.columns.iter().find(|it| !names.insert(&it.0)) {
            format!("two columns are named `{twin}`; rename one")
        } else if rows == 0 {
            "a table needs a row, and this one has none".into()
        } else if let Err(cause) = check_shape(rows as u64, width) {
            format!("the table is too large: {cause}")
        } else {
            return Ok(self);
        };
        Err(Error::Setting(cause))
    }
}

/// The name of a column that has only its place.
pub(super) fn numbered(place: usize) -> String {
    format!("x{place}")
}

//! A table whose columns are in memory.

use std::collections::HashSet;
use std::sync::Arc;

use super::TaskKind;
use super::cells::MAX_CELLS;
use super::records::normalised;
use super::row::Row;
use super::sheet::MAX_COLUMNS;
use crate::{Array, Error, Result};

/// The cells of one column.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Series {
    /// One axis of numbers, in which NaN is a gap.
    Numbers(Array),
    /// Texts, which are read as a file's cells are. An empty one is a gap.
    Texts(Vec<String>),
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

    /// Each row's cells as text.
    pub(crate) fn cells(&self) -> impl Iterator<Item = Vec<String>> {
        let cells = move |row| {
            (0..self.columns.len()).map(move |it| Row::Memory(self, row).cell(it).into())
        };
        (0..self.rows).map(move |row| cells(row).collect())
    }

    fn push(&mut self, name: String, mut cells: Series) -> Result<()> {
        let tidy = |text: String| normalised(text).trim().to_owned();
        let shape = match &mut cells {
            Series::Numbers(array) => array.shape.clone(),
            Series::Texts(texts) => {
                texts.iter_mut().for_each(|text| *text = tidy(std::mem::take(text)));
                vec![texts.len()]
            }
        };
        if self.columns.is_empty() {
            self.rows = shape[0];
        }
        if shape != [self.rows] {
            let cause = format!("column `{name}` has the shape {shape:?}, not [{}]", self.rows);
            return Err(Error::Setting(cause));
        }
        self.columns.push((tidy(name), cells.into()));
        Ok(())
    }

    fn checked(self) -> Result<Self> {
        let (rows, width, mut names) = (self.rows, self.columns.len(), HashSet::new());
        let cause = if let Some((twin, _)) = self.columns.iter().find(|it| !names.insert(&it.0)) {
            format!("two columns are named `{twin}`; rename one")
        } else if rows == 0 || width > MAX_COLUMNS || rows.saturating_mul(width) > MAX_CELLS {
            format!(
                "a table has 1 to {MAX_CELLS} cells in up to {MAX_COLUMNS} columns, and this one \
                 has {rows} rows of {width}"
            )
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

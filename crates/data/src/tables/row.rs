//! One row of a table, be it a line of a file or a place in columns in memory.

use std::borrow::Cow;
use std::fmt;

use super::records::Record;
use super::{Frame, Series};

#[derive(Clone)]
pub(super) enum Row<'a> {
    Line(Record),
    Memory(&'a Frame, usize),
}

impl Row<'_> {
    /// A file's line from 1, or a frame's row from 0.
    pub fn line(&self) -> u64 {
        match self {
            Self::Line(record) => record.line,
            Self::Memory(_, row) => *row as u64,
        }
    }

    /// A cell as text, which is how the roles of columns are told.
    pub fn cell(&self, place: usize) -> Cow<'_, str> {
        match self {
            Self::Line(record) => record.cell(place).into(),
            Self::Memory(frame, row) => match &*frame.columns[place].1 {
                Series::Numbers(numbers) => numbers.get(*row).to_string().into(),
                Series::Texts(texts) => texts[*row].as_str().into(),
            },
        }
    }

    /// A cell that needs no parsing.
    pub fn number(&self, place: usize) -> Option<f64> {
        let Self::Memory(frame, row) = self else { return None };
        let Series::Numbers(numbers) = &*frame.columns[place].1 else { return None };
        Some(numbers.get(*row))
    }
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = if matches!(self, Self::Line(_)) { "line" } else { "row" };
        write!(f, "{unit} {}", self.line())
    }
}

//! One row of cells, from any kind of table.

use std::borrow::Cow;

use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use crate::error::Cause;

/// The rows from which a table's form is told.
pub(super) const SAMPLED_ROWS: usize = 200;
/// A zero-width space, and a byte order mark.
const INVISIBLE: [char; 2] = ['\u{200b}', '\u{feff}'];

/// Takes each record in turn, and says whether to go on.
pub(crate) type Visit<'a> = &'a mut dyn FnMut(&Record) -> Result<bool, Cause>;

/// A reader fills the same record again and again, so a row allocates nothing.
#[derive(Clone, Default)]
pub(crate) struct Record {
    /// Its first line or its row, from 1. A frame's rows count from 0.
    pub line: u64,
    text: String,
    /// Where each cell ends in `text`.
    ends: Vec<usize>,
    /// Up to the last cell that its format stores as a number. A text file has none.
    numbers: Vec<Option<f64>>,
}

impl Record {
    /// A cell's text. It is empty past the record's end, and for a number that came without any.
    pub fn cell(&self, place: usize) -> &str {
        let start = place.checked_sub(1).and_then(|it| self.ends.get(it)).map_or(0, |&it| it);
        self.ends.get(place).map_or("", |&end| &self.text[start..end])
    }

    /// A cell that needs no parsing.
    pub fn number(&self, place: usize) -> Option<f64> {
        *self.numbers.get(place)?
    }

    /// Any cell, as it would be typed.
    pub fn shown(&self, place: usize) -> Cow<'_, str> {
        match (self.cell(place), self.number(place)) {
            ("", Some(number)) => number.to_string().into(),
            (text, _) => text.into(),
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        (0..self.len()).map(|place| self.cell(place))
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// The cells up to the last one that has text.
    pub fn width(&self) -> usize {
        (0..self.len()).rfind(|&place| !self.cell(place).is_empty()).map_or(0, |last| last + 1)
    }

    /// The cells that have text.
    pub(super) fn filled(&self) -> usize {
        self.cells().filter(|cell| !cell.is_empty()).count()
    }

    pub(super) fn bytes(&self) -> usize {
        self.text.len()
    }

    pub(super) fn has_cells_of(&self, other: &Self) -> bool {
        self.text == other.text && self.cells().zip(other.cells()).all(|(a, b)| a == b)
    }

    pub(super) fn start(&mut self, line: u64) {
        self.line = line;
        self.text.clear();
        self.ends.clear();
        self.numbers.clear();
    }

    pub(super) fn push(&mut self, text: &str) {
        self.push_both(normalised(text).trim(), None);
    }

    /// NaN and infinity are gaps.
    pub(super) fn push_number(&mut self, number: f64) {
        self.push_both("", Some(number).filter(|it| it.is_finite()));
    }

    /// For text that is tidy already.
    pub(super) fn push_both(&mut self, text: &str, number: Option<f64>) {
        if number.is_some() {
            self.numbers.resize(self.len(), None);
            self.numbers.push(number);
        }
        self.text.push_str(text);
        self.ends.push(self.text.len());
    }

    /// Adds empty cells until it has `len`.
    pub(super) fn pad(&mut self, len: usize) {
        self.ends.resize(len.max(self.len()), self.text.len());
    }
}

/// Names and classes that look the same must be the same.
pub(super) fn normalised(text: &str) -> Cow<'_, str> {
    let is_odd_space = |it: char| it.is_whitespace() && !it.is_ascii();
    let is_plain = || {
        !text.contains(|it| is_odd_space(it) || INVISIBLE.contains(&it))
            && is_nfc_quick(text.chars()) == IsNormalized::Yes
    };
    if text.is_ascii() || is_plain() {
        return text.into();
    }
    let visible = text.nfc().filter(|it| !INVISIBLE.contains(it));
    visible.map(|it| if is_odd_space(it) { ' ' } else { it }).collect()
}

/// The start of a cell, for a message.
pub(super) fn brief(cell: &str) -> String {
    let start = cell.char_indices().nth(40).map(|(end, _)| format!("{}...", &cell[..end]));
    start.as_deref().unwrap_or(cell).replace('\n', " ")
}

//! Which row of a table of texts is its header, and which columns are the text and the class.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::dialect::{Cells, Record, TOP_ROWS};
use crate::error::{Cause, excerpt, fail};
use crate::spelling::{IGNORE, INPUTS, OptionName, TARGET};
use crate::tables::Choices;
use crate::tables::number::is_number;

const TEXT_NAMES: [&str; 12] = [
    "text",
    "texts",
    "sentence",
    "review",
    "comment",
    "content",
    "message",
    "tweet",
    "body",
    "question",
    "title",
    "description",
];
const CLASS_NAMES: [&str; 8] =
    ["label", "labels", "target", "class", "category", "sentiment", "intent", "topic"];
/// The rows by which a column's kind is told.
const SAMPLED_ROWS: usize = 1000;
const MOST_WORDS_OF_A_NAME: usize = 4;

/// The columns that a model reads: their names or, without a header, their places from 1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TextColumns {
    /// That of the texts.
    pub text: String,
    /// That of their classes.
    pub target: String,
}

/// A table's columns, and its rows below any title and header.
pub(super) struct Layout<'a> {
    pub names: Vec<String>,
    has_header: bool,
    pub titles: &'a [Record],
    pub rows: &'a [Record],
}

impl<'a> Layout<'a> {
    /// Any of the `expected` names shows a header.
    pub fn of_file(cells: &'a Cells, expected: &[&str]) -> Self {
        let (records, width) = (&cells.records[..], cells.width);
        let is_full = |row: &Record| row.cells.len() >= width && (width == 1 || row.filled() > 1);
        let could_be_header = |at: usize| {
            let (row, below) = (&records[at], &records[at + 1..]);
            let is_name = |place: usize| match row.cell(place) {
                "" => true,
                cell => {
                    !is_number(cell)
                        && cell.split_whitespace().count() <= MOST_WORDS_OF_A_NAME
                        && below.iter().all(|it| it.cell(place) != cell)
                }
            };
            is_full(row) && row.filled() <= width && (0..width).all(is_name)
        };
        let is_known = |cell: &str| {
            expected
                .iter()
                .chain(&TEXT_NAMES)
                .chain(&CLASS_NAMES)
                .any(|it| it.eq_ignore_ascii_case(cell.trim()))
        };
        let top = 0..records.len().min(TOP_ROWS);
        let first_full = top.clone().find(|&at| is_full(&records[at])).unwrap_or(0);
        // With names of its own, it is told from a row by standing over classes or numbers.
        let heads_values = |&at: &usize| {
            let is_of_values =
                |place| recurs(&records[at + 1..], place) || is_numeric(&records[at + 1..], place);
            at < records.len() && could_be_header(at) && (0..width).any(is_of_values)
        };
        let named =
            top.clone().find(|&at| records[at].cells.iter().any(is_known) && could_be_header(at));
        let header = named.or(Some(first_full).filter(heads_values));
        let name = |place: usize| match header.map(|at| records[at].cell(place)) {
            None | Some("") => (place + 1).to_string(),
            Some(name) => name.into(),
        };
        Self {
            names: (0..width).map(name).collect(),
            has_header: header.is_some(),
            titles: &records[..header.unwrap_or(first_full)],
            rows: &records[header.map_or(first_full, |at| at + 1)..],
        }
    }

    pub fn of_frame(names: Vec<String>, rows: &'a [Record]) -> Self {
        Self { names, has_header: true, titles: &[], rows }
    }

    /// The places of the text and, if it is `wanted`, of the class. What `choices` leave open goes by the names
    /// of a model's `own` columns, and else by the cells.
    pub fn find(
        &self,
        choices: &Choices,
        own: Option<&TextColumns>,
        wanted: bool,
    ) -> Result<(usize, Option<usize>), Cause> {
        let ignored: HashSet<_> =
            choices.ignore.iter().map(|it| self.chosen(IGNORE, it)).collect::<Result<_, _>>()?;
        let text = match &choices.inputs[..] {
            [] => own
                .and_then(|own| self.like(&own.text))
                .filter(|&it| self.has_header || is_prose(self.rows, it)),
            [name] => Some(self.chosen(INPUTS, name)?),
            parts => match self.place_of(&parts.join(",")) {
                None => {
                    fail!("{INPUTS} names {} columns, and the model reads one text", parts.len())
                }
                place => place,
            },
        };
        let is_filled = |place: usize| self.rows.iter().any(|row| !row.cell(place).is_empty());
        let open = (0..self.names.len())
            .filter(|it| !ignored.contains(it) && Some(*it) != text && is_filled(*it));
        let mut open: Vec<_> = open.collect();
        let target = match &choices.target {
            Some(name) => Some(self.chosen(TARGET, name)?),
            None if !wanted => None,
            None if open.len() + usize::from(text.is_some()) < 2 => {
                fail!(
                    "it needs a column of texts and one of classes, with tabs, commas or semicolons between them"
                )
            }
            None => (own.and_then(|own| self.like(&own.target)))
                .filter(|it| open.contains(it) && (self.has_header || !is_prose(self.rows, *it)))
                .or_else(|| self.likely_target(&open)),
        };
        if text.is_some() && text == target {
            fail!("{INPUTS} and {TARGET} name the same column");
        }
        open.retain(|&place| Some(place) != target);
        Ok((text.map_or_else(|| self.likely_text(open), Ok)?, target))
    }

    fn likely_target(&self, open: &[usize]) -> Option<usize> {
        let last = |fits: &dyn Fn(usize) -> bool| open.iter().copied().rfind(|&it| fits(it));
        (CLASS_NAMES
            .iter()
            .find_map(|name| last(&|place| self.names[place].eq_ignore_ascii_case(name))))
        .or_else(|| last(&|place| recurs(self.rows, place) && !is_prose(self.rows, place)))
        .or_else(|| last(&|place| !is_prose(self.rows, place)))
        .or(open.last().copied())
    }

    fn likely_text(&self, mut open: Vec<usize>) -> Result<usize, Cause> {
        open.retain(|&place| !is_numeric(self.rows, place));
        let prose: Vec<_> =
            open.iter().copied().filter(|&place| is_prose(self.rows, place)).collect();
        match (&open[..], &prose[..]) {
            ([], _) => fail!("it has no column of texts, only {}", excerpt(&self.names)),
            (&[only], _) | (_, &[only]) => Ok(only),
            (several, []) | (_, several) => {
                let names: Vec<_> = several.iter().map(|&it| &self.names[it]).collect();
                fail!(
                    "any of {} could be the text; name one with {INPUTS} in training, or remove the others",
                    excerpt(&names)
                )
            }
        }
    }

    /// The column that a model knows as `name`. Places count only among tables that have no names.
    fn like(&self, name: &str) -> Option<usize> {
        self.place_of(name).filter(|_| is_number(name) != self.has_header)
    }

    fn chosen(&self, flag: OptionName, name: &str) -> Result<usize, Cause> {
        self.place_of(name).ok_or_else(|| {
            Cause(format!(
                "it has no column `{name}`; give {flag} one of {}, or a number from 1",
                excerpt(&self.names)
            ))
        })
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        let (name, names) = (name.trim(), || self.names.iter());
        let by_number =
            || name.parse::<usize>().ok()?.checked_sub(1).filter(|&it| it < self.names.len());
        (names().position(|it| it == name))
            .or_else(|| names().position(|it| it.to_lowercase() == name.to_lowercase()))
            .or_else(by_number)
    }
}

/// The cells that are not empty of rows from all over the table, which may be sorted by class.
fn sampled(rows: &[Record], place: usize) -> Vec<&str> {
    let spread = rows.iter().step_by(rows.len().div_ceil(SAMPLED_ROWS).max(1));
    spread.map(|row| row.cell(place)).filter(|cell| !cell.is_empty()).collect()
}

fn recurs(rows: &[Record], place: usize) -> bool {
    let cells = sampled(rows, place);
    !cells.is_empty() && 2 * cells.iter().collect::<HashSet<_>>().len() <= cells.len()
}

fn is_numeric(rows: &[Record], place: usize) -> bool {
    let cells = sampled(rows, place);
    !cells.is_empty() && cells.into_iter().all(is_number)
}

/// Whether most of a column's cells are longer than names, dates and ids are. Some scripts have no spaces.
fn is_prose(rows: &[Record], place: usize) -> bool {
    let cells = sampled(rows, place);
    let is_long =
        |cell: &&&str| cell.split_whitespace().count() > 2 || (!cell.is_ascii() && cell.len() > 24);
    2 * cells.iter().filter(is_long).count() > cells.len()
}

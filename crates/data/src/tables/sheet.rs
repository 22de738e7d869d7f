//! A table's columns and rows. In a file they are below any title and header, and empty columns are
//! left out.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use super::number::{is_missing, is_number, is_quantity};
use super::records::{Record, Records, SAMPLED_ROWS};
use super::row::Row;
use super::{Frame, Schema};
use crate::error::{Cause, fail};

pub(super) const MAX_COLUMNS: usize = 100_000;

pub(super) struct Column {
    /// Its place in a record, from 0.
    pub place: usize,
    /// From the header, or else its place from 1.
    pub name: String,
}

pub(super) struct Sheet {
    pub content: Content,
    pub columns: Vec<Column>,
    pub has_header: bool,
    /// What was left out that the user might miss.
    pub notes: Vec<String>,
}

pub(super) enum Content {
    File {
        records: Records,
        /// The records above the first row.
        skipped: usize,
        width: usize,
    },
    Memory(Frame),
}

impl Sheet {
    pub fn of_frame(frame: &Frame) -> Self {
        let names = frame.columns.iter().map(|it| it.0.clone()).enumerate();
        let columns = names.map(|(place, name)| Column { place, name }).collect();
        Self {
            content: Content::Memory(frame.clone()),
            columns,
            has_header: true,
            notes: Vec::new(),
        }
    }

    pub fn open(path: &Path, like: Option<&Schema>) -> Result<Self, Cause> {
        let records = Records::open(path, like)?;
        let sample: Vec<_> = records.iter().take(SAMPLED_ROWS).collect();
        let Some(row_width) = usual_width(&sample) else {
            fail!("no row of numbers was found; a table has one sample in each line")
        };
        if row_width > MAX_COLUMNS {
            fail!("it has {row_width} columns, and the limit is {MAX_COLUMNS}");
        }
        let skipped = first_row(&sample, row_width, like);
        let (above, rows) = sample.split_at(skipped);
        // A title has one cell.
        let header = above.iter().rfind(|it| it.cells().filter(|it| !it.is_empty()).count() > 1);
        let header = header.or(above.last().filter(|it| it.width() == row_width));
        let comment = records.top_comment.as_ref().filter(|it| is_header(it, row_width, like));
        let comment = comment.filter(|_| above.is_empty());
        let header = header.or(comment);
        let width = header.map_or(row_width, Record::width);
        if let Some(Record { line, .. }) = header
            && !(row_width..=rows[0].len().max(row_width)).contains(&width)
        {
            fail!(
                "line {line} names {width} columns, but the rows have {row_width}; name each \
                 column or, if that line is a title, start it with #"
            );
        }

        let titles = above.iter().filter(|it| header.is_none_or(|header| header.line != it.line));
        let titles: Vec<_> = titles.map(|it| it.line.to_string()).collect();
        let mut notes = match &titles[..] {
            [] => Vec::new(),
            [line] => vec![format!("line {line} is taken for a title")],
            lines => vec![format!("lines {} are taken for a title", lines.join(", "))],
        };
        notes.extend(comment.map(|it| format!("line {} is taken for the header", it.line)));
        let mut columns = Vec::new();
        for place in 0..width {
            let is_empty = || rows.iter().all(|row| row.cell(place).is_empty());
            match header.map(|header| header.cell(place)) {
                None | Some("") if is_empty() => {}
                Some("") if place == 0 => {
                    notes.push("column 1 has no name, so it is taken for an index".into());
                }
                None | Some("") => columns.push(Column { place, name: (place + 1).to_string() }),
                Some(name) => columns.push(Column { place, name: name.into() }),
            }
        }
        let mut names = HashSet::new();
        if let Some(twin) = columns.iter().find(|column| !names.insert(&column.name)) {
            fail!("two columns are named `{}`; rename one", twin.name);
        }
        let has_header = header.is_some();
        Ok(Self { content: Content::File { records, skipped, width }, columns, has_header, notes })
    }

    pub fn frame(&self) -> Option<&Frame> {
        if let Content::Memory(frame) = &self.content { Some(frame) } else { None }
    }

    /// The columns, apart from a target that was given by itself, and that one.
    pub fn split_target(&self) -> (&[Column], Option<&Column>) {
        match (self.columns.split_last(), self.frame()) {
            (Some((last, others)), Some(frame)) if frame.has_target => (others, Some(last)),
            _ => (&self.columns, None),
        }
    }

    /// The rows, each with a cell for every column.
    pub fn rows(&self) -> Box<dyn Iterator<Item = Result<Row<'_>, Cause>> + '_> {
        match &self.content {
            Content::File { records, skipped, width } => {
                Box::new(records.iter().skip(*skipped).map(|it| checked(it, *width).map(Row::Line)))
            }
            Content::Memory(frame) => {
                Box::new((0..frame.rows).map(|it| Ok(Row::Memory(frame, it))))
            }
        }
    }

    /// The start of a message about a cell.
    pub fn locate(&self, row: &Row, Column { place, name }: &Column) -> String {
        match (row, self.has_header) {
            (Row::Memory(..), _) => format!("{row}, column `{name}`"),
            (_, true) => format!("{row}, column {} (`{name}`)", place + 1),
            (_, false) => format!("{row}, column {}", place + 1),
        }
    }

    /// Whether `row` could be a header that was not taken for one.
    pub fn starts_with(&self, row: &Row) -> bool {
        !self.has_header && self.rows().flatten().next().is_some_and(|it| it.line() == row.line())
    }
}

fn checked(row: Record, width: usize) -> Result<Record, Cause> {
    let line = row.line;
    if let Some(place) = row.cells().position(|cell| cell.contains('\n')) {
        fail!("line {line}, column {}: a quote is not closed on its line", place + 1);
    }
    let (column, cause) = match row.width() {
        more if more > width => (more, "has a cell too many"),
        _ if row.len() < width => (row.len() + 1, "ends before this column"),
        _ => return Ok(row),
    };
    fail!(
        "line {line}, column {column}: the row {cause}, as the table has {width} columns; mend it \
         or, if it is a remark, start it with #"
    )
}

/// Whether a comment names each of `width` columns, and among them a model's if there is one.
fn is_header(comment: &Record, width: usize, like: Option<&Schema>) -> bool {
    let cells = comment.cells().filter(|cell| !cell.is_empty() && !is_number(cell));
    let names: HashSet<_> = cells.map(str::to_lowercase).collect();
    let knows = |like: &Schema| like.inputs.iter().any(|it| names.contains(&it.to_lowercase()));
    comment.width() == width && names.len() == width && like.is_none_or(knows)
}

/// The commonest width of the records that hold a number.
fn usual_width(sample: &[Record]) -> Option<usize> {
    let mut counts = BTreeMap::<usize, usize>::new();
    for record in sample.iter().filter(|record| record.cells().any(is_number)) {
        *counts.entry(record.width()).or_default() += 1;
    }
    counts.into_iter().max_by_key(|&(_, count)| count).map(|(width, _)| width)
}

/// The place of the first row of data. Faulty rows count, so that they are named and not lost.
fn first_row(sample: &[Record], width: usize, like: Option<&Schema>) -> usize {
    let numbers = |row: &Record| row.cells().filter(|cell| is_number(cell)).count();
    let full = sample.iter().filter(|row| row.width() == width && numbers(row) > 0);
    let mut counts: Vec<_> = full.map(numbers).collect();
    counts.sort_unstable();
    let is_sound = |row: &Record| row.width() == width && numbers(row) >= counts[counts.len() / 2];
    let sound = sample.iter().position(is_sound).expect("the median is the count of some row");
    let is_header = |&at: &usize| numbers_the_columns(&sample[at], &sample[at + 1..], like);
    if let Some(header) = (sound.saturating_sub(1)..=sound).find(is_header) {
        return header + 1;
    }
    let is_data = |&at: &usize| {
        let row = &sample[at];
        let recurs = |place| sample[sound..].iter().any(|it| it.cell(place) == row.cell(place));
        let is_no_name = |place| match row.cell(place) {
            "" => false,
            cell => is_missing(cell) || cell.starts_with(['(', '[']) || recurs(place),
        };
        let may_follow_header = at > 0 && sample[at - 1].width() == width;
        row.cells().any(is_quantity)
            || row.cells().all(is_missing)
            || may_follow_header && (0..width).any(is_no_name)
    };
    sound - (0..sound).rev().take_while(is_data).count()
}

/// Whether `row` is the header `0, 1, 2, ...` that pandas gives to columns without names. An index
/// may come before those, and columns that were added by name after them.
fn numbers_the_columns(row: &Record, below: &[Record], like: Option<&Schema>) -> bool {
    let Some(next) = below.first() else { return false };
    let has_index = row.cell(0).is_empty();
    let first = usize::from(has_index);
    let count = (0..row.width()).take_while(|at| row.cell(first + at) == at.to_string()).count();
    let is_name = |place: usize| {
        let cell = row.cell(place);
        !(is_quantity(cell) || is_missing(cell))
            && below.iter().all(|it| it.cell(place) != cell)
            && like.is_none_or(|it| it.classes.iter().all(|class| class != cell))
    };
    let is_unlike_the_rows = match has_index {
        true => count > 1 && below.iter().all(|it| !it.cell(0).is_empty()),
        false => {
            let is_text_over_number = |place| is_number(next.cell(place));
            count > 2 && next.cells().take(2).all(|cell| cell.contains(['.', ',']))
                || count > 1 && (count..row.width()).any(is_text_over_number)
        }
    };
    is_unlike_the_rows && (first + count..row.width()).all(is_name)
}

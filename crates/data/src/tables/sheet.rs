//! A table's columns and rows, in any format. In a file they are below any title and header, and empty
//! columns are left out.

use std::collections::HashSet;
use std::path::Path;

use super::files::FileFormat;
use super::files::delimited::Delimited;
use super::files::parquet::Parquet;
use super::files::workbook::Workbook;
use super::header::Top;
use super::limits::{check_bytes, check_shape};
use super::number::Mark;
use super::record::{Record, SAMPLED_ROWS, Visit, normalised};
use super::{Frame, Schema};
use crate::error::{Cause, fail};

/// Up to this, a cell's text does not count as inflated, though its file may store it only once.
const BYTES_OF_A_CELL: usize = 256;

pub(super) struct Column {
    /// Its place in a record, from 0.
    pub place: usize,
    /// From the header, or else its place from 1.
    pub name: String,
}

pub(super) struct Sheet {
    content: Content,
    pub columns: Vec<Column>,
    pub has_header: bool,
    /// Its first rows.
    pub sample: Vec<Record>,
    /// What was left out that the user might miss.
    pub notes: Vec<String>,
    header: Option<Record>,
    width: usize,
    /// The places that have no name, and no cell in the sample.
    blanks: Vec<usize>,
    /// The size of its file.
    stored: u64,
}

enum Content {
    Text(Box<Delimited>),
    Workbook(Workbook),
    Parquet(Parquet),
    Memory(Frame),
}

impl Sheet {
    pub fn of_frame(frame: &Frame) -> Result<Self, Cause> {
        Self::named(Content::Memory(frame.clone()), &frame.names().0, u64::MAX)
    }

    pub fn open(path: &Path, like: Option<&Schema>) -> Result<Self, Cause> {
        let (format, stored) = (FileFormat::of(path)?, path.metadata()?.len());
        match format {
            FileFormat::Text | FileFormat::Gzip => {
                let text = Delimited::open(path, like)?;
                let sample = Vec::from_iter(text.head.iter().take(SAMPLED_ROWS));
                let (comment, lines) = (text.head.top_comment.clone(), text.lines);
                if sample.len() < 2 {
                    // A quote that is not closed may have taken the rest.
                    text.each(0, &mut |_| Ok(true))?;
                }
                sample.iter().try_for_each(|it| check_shape(1, it.width()))?;
                let top = Top::find(&sample, comment.as_ref(), like)?;
                check_shape(lines, top.width)?;
                Self::below(Content::Text(text.into()), &top, like, stored)
            }
            FileFormat::Workbook => {
                let book = Workbook::open(path)?;
                let (sample, note) = (book.head.clone(), book.note.clone());
                let top = Top::find(&sample, None, like)?;
                Ok(Self::below(Content::Workbook(book), &top, like, stored)?.noting(note))
            }
            FileFormat::Parquet => {
                let file = Parquet::open(path)?;
                let (names, note) = (file.names.clone(), file.note.clone());
                Ok(Self::named(Content::Parquet(file), &names, stored)?.noting(note))
            }
        }
    }

    fn new(content: Content, columns: Vec<Column>, stored: u64) -> Result<Self, Cause> {
        let mut names = HashSet::new();
        if let Some(twin) = columns.iter().find(|column| !names.insert(&column.name)) {
            fail!("two columns are named `{}`; rename one", twin.name);
        }
        let (sample, notes, header, blanks) = Default::default();
        let width = columns.len();
        Ok(Self {
            content,
            columns,
            has_header: true,
            sample,
            notes,
            header,
            width,
            blanks,
            stored,
        })
    }

    fn noting(mut self, note: Option<String>) -> Self {
        self.notes.extend(note);
        self
    }

    /// For a format that stores the names apart from the rows.
    fn named(content: Content, names: &[String], stored: u64) -> Result<Self, Cause> {
        let columns = names.iter().enumerate().map(|(place, name)| Column::new(place, name));
        let (sheet, mut sample) = (Self::new(content, columns.collect(), stored)?, Vec::new());
        sheet.each_record(&mut |record| {
            sample.push(record.clone());
            Ok(sample.len() < SAMPLED_ROWS)
        })?;
        if sample.is_empty() {
            fail!("it has no rows");
        }
        Ok(Self { sample, ..sheet })
    }

    fn below(
        content: Content,
        top: &Top,
        like: Option<&Schema>,
        stored: u64,
    ) -> Result<Self, Cause> {
        let titles = Vec::from_iter(top.titles.iter().map(u64::to_string));
        let unit = content.unit();
        let mut notes = match &titles[..] {
            [] => Vec::new(),
            [line] => vec![format!("{unit} {line} is taken for a title")],
            lines => vec![format!("{unit}s {} are taken for a title", lines.join(", "))],
        };
        let comment = top.header.filter(|_| top.is_commented);
        notes.extend(comment.map(|it| format!("line {} is taken for the header", it.line)));
        notes.extend(top.doubt.map(|(line, what)| format!("{unit} {line} {what}")));
        // Where columns go by order, an empty one may be a model's input that has only gaps here.
        let by_order = like.filter(|_| top.header.is_none());
        let with_gaps = by_order
            .and_then(|it| [top.width, top.len].into_iter().find(|&n| it.takes_by_order(n)));
        let width = with_gaps.unwrap_or(top.width);
        let (mut columns, mut blanks) = (Vec::new(), Vec::new());
        for place in 0..width {
            let is_blank =
                || with_gaps.is_none() && top.rows.iter().all(|it| it.cell(place).is_empty());
            match top.name(place) {
                None | Some("") if is_blank() => blanks.push(place),
                Some("") if place == 0 => {
                    notes.push("column 1 has no name, so it is taken for an index".into());
                }
                name => columns.push(Column::new(place, name.unwrap_or_default())),
            }
        }
        Ok(Self {
            has_header: top.header.is_some(),
            header: top.header.cloned(),
            sample: top.rows.into(),
            notes,
            width,
            blanks,
            ..Self::new(content, columns, stored)?
        })
    }

    pub fn frame(&self) -> Option<&Frame> {
        if let Content::Memory(frame) = &self.content { Some(frame) } else { None }
    }

    /// The decimal mark that its delimiter suggests.
    pub fn usual_mark(&self) -> Mark {
        match &self.content {
            Content::Text(text) if text.head.delimiter == b';' => Mark::Comma,
            _ => Mark::Point,
        }
    }

    /// The columns, apart from a target that was given by itself, and that one.
    pub fn split_target(&self) -> (&[Column], Option<&Column>) {
        match (self.columns.split_last(), self.frame()) {
            (Some((last, others)), Some(frame)) if frame.has_target => (others, Some(last)),
            _ => (&self.columns, None),
        }
    }

    /// Reads the rows from their start, each with a cell for every column. Returns notes on what is left out.
    pub fn each_row(
        &self,
        mut visit: impl FnMut(&Record) -> Result<(), Cause>,
    ) -> Result<Vec<String>, Cause> {
        let (mut rows, mut inflated, mut repeats) = (0, 0, Vec::new());
        let comments = self.each_record(&mut |record| {
            if record.line < self.sample[0].line {
                return Ok(true);
            }
            if self.header.as_ref().is_some_and(|it| it.has_cells_of(record)) {
                repeats.push(record.line);
            } else {
                rows += 1;
                inflated += record.bytes().saturating_sub(BYTES_OF_A_CELL * record.len()) as u64;
                check_shape(rows, self.width).and_then(|()| check_bytes(inflated, self.stored))?;
                self.check(record).and_then(|()| visit(record))?;
            }
            Ok(true)
        })?;
        let findings = [
            ("left out for repeating the header", repeats),
            (
                "left out as comments, for starting with #; put quotes around a cell that does",
                comments,
            ),
        ];
        let note = |(what, lines): (&str, Vec<u64>)| {
            let more = if lines.len() > 1 {
                format!(" and {} more", lines.len() - 1)
            } else {
                String::new()
            };
            Some(format!("{}{more}: {what}", self.name_row(*lines.first()?)))
        };
        Ok(findings.into_iter().filter_map(note).collect())
    }

    fn each_record(&self, visit: Visit) -> Result<Vec<u64>, Cause> {
        match &self.content {
            Content::Text(text) => return text.each(self.width, visit),
            Content::Workbook(book) => book.each(visit)?,
            Content::Parquet(file) => file.each(visit)?,
            Content::Memory(frame) => frame.each(visit)?,
        }
        Ok(Vec::new())
    }

    fn check(&self, row: &Record) -> Result<(), Cause> {
        let (width, is_text) = (self.width, matches!(self.content, Content::Text(_)));
        let (column, cause) = if row.len() > width && row.width() > width {
            (row.width(), "has a cell too many")
        } else if row.len() < width && is_text {
            (row.len() + 1, "ends before this column")
        } else if let Some(place) = self.blanks.iter().find(|&&it| !row.cell(it).is_empty()) {
            let at = self.name_row(row.line);
            fail!(
                "{at}, column {}: the column is empty at the top, and has no name; give it one",
                place + 1
            );
        } else {
            return Ok(());
        };
        fail!(
            "{}, column {column}: the row {cause}, as the table has {width} columns; mend it or, if it \
             is a remark, start it with #",
            self.name_row(row.line)
        )
    }

    /// What messages call the row at `line`.
    pub fn name_row(&self, line: u64) -> String {
        format!("{} {line}", self.content.unit())
    }

    /// The start of a message about a cell.
    pub fn locate(&self, line: u64, Column { place, name }: &Column) -> String {
        let row = self.name_row(line);
        match (&self.content, self.has_header) {
            (Content::Memory(_) | Content::Parquet(_), _) => format!("{row}, column `{name}`"),
            (_, true) => format!("{row}, column {} (`{name}`)", place + 1),
            (_, false) => format!("{row}, column {}", place + 1),
        }
    }

    /// Whether `row` could be a header that was not taken for one.
    pub fn starts_with(&self, row: &Record) -> bool {
        !self.has_header && self.sample[0].line == row.line
    }
}

impl Content {
    fn unit(&self) -> &'static str {
        if matches!(self, Self::Text(_)) { "line" } else { "row" }
    }
}

impl Column {
    fn new(place: usize, name: &str) -> Self {
        let name = match normalised(name).trim() {
            "" => (place + 1).to_string(),
            name => Vec::from_iter(name.lines().map(str::trim)).join(" "),
        };
        Self { place, name }
    }
}

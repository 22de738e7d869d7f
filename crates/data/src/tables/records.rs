//! A table's text as rows of cells, without its comments and empty rows.

use std::path::Path;

use csv::{ReaderBuilder, StringRecord};
use unicode_normalization::UnicodeNormalization;

use super::Schema;
use super::number::{FORMULA_ERRORS, is_number};
use crate::error::{Cause, fail};
use crate::storage::check_file;
use crate::text::read_text;

const MAX_BYTES: u64 = 1 << 30;
/// The rows from which a table's form is told.
pub(super) const SAMPLED_ROWS: usize = 200;
/// The first that fits is taken, as each may well occur in the cells of those before it.
const DELIMITERS: [u8; 6] = [b'\t', b';', b'|', b',', b' ', NO_DELIMITER];
/// For a single column. No text holds this byte.
const NO_DELIMITER: u8 = 0;
/// A zero-width space, and a byte order mark.
const INVISIBLE: [char; 2] = ['\u{200b}', '\u{feff}'];
const DOS_END_OF_FILE: char = '\u{1a}';

#[derive(Clone)]
pub(crate) struct Record {
    /// From 1.
    pub line: u64,
    cells: StringRecord,
}

impl Record {
    /// Empty past the record's end.
    pub fn cell(&self, column: usize) -> &str {
        unpadded(self.cells.get(column).unwrap_or_default())
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(unpadded)
    }

    pub fn len(&self) -> usize {
        self.cells.len()
    }

    /// The cells up to the last one that is not empty.
    pub fn width(&self) -> usize {
        (0..self.len()).rfind(|&column| !self.cell(column).is_empty()).map_or(0, |last| last + 1)
    }
}

/// A quote that follows a space is part of the cell to `csv`.
fn unpadded(cell: &str) -> &str {
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell)
}

pub(crate) struct Records {
    /// Comments are blanked, so that their quotes count for nothing and lines keep their numbers.
    text: String,
    pub delimiter: u8,
    /// The last comment above all else, split as a row is. NumPy writes a header that way.
    pub top_comment: Option<Record>,
}

impl Records {
    /// `like` tells a lone column with decimal commas from two columns.
    pub fn open(path: &Path, like: Option<&Schema>) -> Result<Self, Cause> {
        if check_file(path)? > MAX_BYTES {
            fail!("a table may have up to {} GB, and this one has more", MAX_BYTES >> 30);
        }
        let extension = path.extension().unwrap_or_default();
        if ["xlsx", "xls", "ods"].iter().any(|it| extension.eq_ignore_ascii_case(it)) {
            fail!("it is a workbook; save its sheet as CSV in UTF-8");
        }
        let whole = normalised(read_text(path)?);
        let mut text = String::with_capacity(whole.len() + 1);
        let lines = || whole.lines().map(|line| line.trim_matches([' ', DOS_END_OF_FILE]));
        for line in lines() {
            text.extend([without_comment(line), "\n"]);
        }
        let delimiter = find_delimiter(&text, like);
        let top = lines().zip(1..).take_while(|(it, _)| without_comment(it).trim().is_empty());
        let top_comment =
            top.filter(|(it, _)| it.starts_with('#')).last().and_then(|(it, line)| {
                Some(Record { line, ..split(it.trim_start_matches(['#', ' ']), delimiter).next()? })
            });
        Ok(Self { text, delimiter, top_comment })
    }

    pub fn iter(&self) -> impl Iterator<Item = Record> {
        split(&self.text, self.delimiter)
    }
}

/// Names and classes that look the same must be the same.
pub(super) fn normalised(text: String) -> String {
    if text.is_ascii() {
        return text;
    }
    let plain_space = |it: char| if it.is_whitespace() && !it.is_ascii() { ' ' } else { it };
    text.nfc().filter(|it| !INVISIBLE.contains(it)).map(plain_space).collect()
}

/// After a row, a comment must follow a number, as names and classes may well hold a `#`.
fn without_comment(line: &str) -> &str {
    let ends_row = |row: &&str| {
        let cells = row.trim_end();
        let is_quoted = cells.matches('"').count() % 2 == 1;
        cells.len() < row.len() && cells.ends_with(|it: char| it.is_ascii_digit()) && !is_quoted
    };
    match line.split_once("# ").map(|(row, _)| row).filter(ends_row) {
        _ if is_comment(line.trim_start()) => "",
        Some(row) => row.trim_end(),
        None => line,
    }
}

fn is_comment(line: &str) -> bool {
    let is_formula_error = || FORMULA_ERRORS.iter().any(|error| line.starts_with(error));
    // A spreadsheet quotes a comment that holds the delimiter.
    line.starts_with("\"# ") || (line.starts_with('#') && !is_formula_error())
}

fn split(text: &str, delimiter: u8) -> impl Iterator<Item = Record> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter);
    let records = builder.from_reader(text.as_bytes()).into_records().map(move |cells| {
        let mut cells = cells.expect("any text is some CSV");
        // A record's position is that of the empty lines before it.
        let start = cells.position().expect("a reader gives positions");
        let rest = &text.as_bytes()[start.byte() as usize..];
        let line = start.line() + rest.iter().take_while(|&&byte| byte == b'\n').count() as u64;
        if delimiter == b' ' {
            cells = cells.iter().filter(|cell| !cell.is_empty()).collect();
        }
        Record { line, cells }
    });
    records.filter(|record| record.width() > 0)
}

/// The first delimiter that sets a number apart in about as many rows as any does.
fn find_delimiter(text: &str, like: Option<&Schema>) -> u8 {
    let sample = |delimiter| split(text, delimiter).take(SAMPLED_ROWS);
    // A title may be the name too, but then a header follows it.
    let heads_numbers = |name: &str| {
        let below = sample(NO_DELIMITER).skip_while(|row| row.cell(0) != name).nth(1);
        below.is_some_and(|row| !row.cell(0).contains(name) || is_number(row.cell(0)))
    };
    if let Some(Schema { inputs, decimal_comma, .. }) = like
        && let [name] = &inputs[..]
        && (!is_number(name) && heads_numbers(name)
            || *decimal_comma && sample(NO_DELIMITER).all(|row| is_number(row.cell(0))))
    {
        return NO_DELIMITER;
    }
    let scores = DELIMITERS.map(|delimiter| {
        let is_parted = |row: &Record| row.len() > 1 || delimiter == NO_DELIMITER;
        sample(delimiter).filter(|row| is_parted(row) && row.cells().any(is_number)).count()
    });
    let best = scores.into_iter().max().unwrap_or(0);
    let fitting = DELIMITERS.into_iter().zip(scores).find(|(_, score)| 2 * score > best);
    fitting.map_or(b',', |(delimiter, _)| delimiter)
}

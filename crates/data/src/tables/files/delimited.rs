//! A table's text as records, without its comments and empty rows.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use csv_core::{ReadRecordResult, ReaderBuilder};

use super::lines;
use crate::error::Cause;
use crate::tables::Schema;
use crate::tables::limits::MAX_ROW_BYTES;
use crate::tables::number::{FORMULA_ERRORS, is_number};
use crate::tables::record::{Record, SAMPLED_ROWS, Visit, normalised};

/// The first that fits is taken, as each may well occur in the cells of those before it.
const DELIMITERS: [u8; 6] = [b'\t', b';', b'|', b',', b' ', NO_DELIMITER];
/// For a single column. No text holds this byte.
const NO_DELIMITER: u8 = 0;
const DOS_END_OF_FILE: char = '\u{1a}';
/// The start of a file, from which its form is told.
const HEAD_BYTES: usize = 2 * MAX_ROW_BYTES;
const HEAD_LINES: usize = 10 * SAMPLED_ROWS;
/// A text that is held whole.
const MAX_WHOLE_BYTES: usize = 1 << 30;

/// Text in memory: all of a small table, or the start of any.
pub(crate) struct Records {
    text: String,
    pub delimiter: u8,
    /// Whether the rows start with `#`, as colours and the numbers of orders do.
    rows_have_hashes: bool,
    /// The last comment above all else, split as a row is. NumPy writes a header that way.
    pub top_comment: Option<Record>,
}

impl Records {
    pub fn open(path: &Path) -> Result<Self, Cause> {
        Ok(Self::new(lines::read(path, MAX_WHOLE_BYTES)?, None))
    }

    fn new(text: String, like: Option<&Schema>) -> Self {
        let filled = text.lines().map(str::trim).filter(|it| !it.is_empty() && !is_remark(it));
        let (hashed, others): (Vec<_>, Vec<_>) =
            filled.take(SAMPLED_ROWS).partition(|it| it.starts_with('#'));
        let rows_have_hashes = hashed.len() > 2 * others.len().max(1) && others.len() <= 3;
        let mut records = Self { text, delimiter: b',', rows_have_hashes, top_comment: None };
        records.delimiter = records.find_delimiter(like);

        let mut splitter = records.splitter(records.delimiter);
        let lines = records.text.lines().map(str::trim).zip(1..);
        let top = lines.take_while(|(it, _)| it.is_empty() || splitter.is_comment(it));
        if let Some((comment, line)) = top.filter(|(it, _)| it.starts_with('#')).last() {
            let names = splitter.feed(comment.trim_start_matches(['#', ' ']), line);
            records.top_comment = names.ok().flatten().cloned();
        }
        records
    }

    /// The records, but for those with a quote that is not closed.
    pub fn iter(&self) -> impl Iterator<Item = Record> {
        self.split(self.delimiter)
    }

    fn splitter(&self, delimiter: u8) -> Splitter {
        Splitter {
            parser: ReaderBuilder::new().delimiter(delimiter).build(),
            delimiter,
            rows_have_hashes: self.rows_have_hashes,
            source: String::new(),
            bytes: Vec::new(),
            ends: Vec::new(),
            written: [0, 0],
            record: Record::default(),
        }
    }

    fn split(&self, delimiter: u8) -> impl Iterator<Item = Record> {
        let mut splitter = self.splitter(delimiter);
        let lines = self.text.lines().zip(1..);
        lines.filter_map(move |(text, line)| splitter.feed(text, line).ok().flatten().cloned())
    }

    /// The first delimiter that gives about as many rows one width as any does.
    fn find_delimiter(&self, like: Option<&Schema>) -> u8 {
        let sample = |delimiter| self.split(delimiter).take(SAMPLED_ROWS);
        // A title may be the name too, but then a header follows it.
        let heads_one_column = |name: &str| {
            let below = sample(NO_DELIMITER).skip_while(|row| row.cell(0) != name).nth(1);
            below.is_some_and(|row| !row.cell(0).contains(name) || is_number(row.cell(0)))
        };
        if let Some(Schema { inputs, decimal_comma, .. }) = like
            && let [name] = &inputs[..]
            && (!is_number(name) && heads_one_column(name)
                || *decimal_comma && sample(NO_DELIMITER).all(|row| is_number(row.cell(0))))
        {
            return NO_DELIMITER;
        }
        let fits = DELIMITERS.map(|it| Fit::new(it, &Vec::from_iter(sample(it))));
        let best = fits.iter().map(|it| it.rows).max().unwrap_or(0);
        let mut fitting = fits.iter().filter(|it| 2 * it.rows > best);
        let Some(first) = fitting.next() else { return b',' };
        // What parts every row but not their header is in the cells, as `|` is in a list of tags.
        let parts_header = |it: &&Fit| it.is_unbroken && it.first_line < first.first_line;
        fitting.find(parts_header).unwrap_or(first).delimiter
    }
}

/// How well a delimiter parts some records.
struct Fit {
    delimiter: u8,
    /// Those that have the commonest number of cells.
    rows: usize,
    first_line: u64,
    /// Whether all from the first of them on have it.
    is_unbroken: bool,
}

impl Fit {
    fn new(delimiter: u8, sample: &[Record]) -> Self {
        // Any sentence has spaces.
        let may_part = delimiter != b' ' || sample.iter().any(|it| it.cells().any(is_number));
        let counts = |row: &&Record| match delimiter {
            NO_DELIMITER => is_number(row.cell(0)),
            _ => row.len() > 1 && may_part,
        };
        let (len, rows) =
            commonest(sample.iter().filter(counts).map(Record::len)).unwrap_or((0, 0));
        let first = sample.iter().filter(counts).find(|it| it.len() == len);
        let first_line = first.map_or(0, |it| it.line);
        let is_unbroken = rows == sample.iter().filter(|it| it.line >= first_line).count();
        Self { delimiter, rows, first_line, is_unbroken }
    }
}

/// The commonest of `values`, or the largest of such, with its count.
pub(crate) fn commonest(values: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(_, count)| count)
}

/// A text file of any size.
pub(in crate::tables) struct Delimited {
    path: PathBuf,
    pub head: Records,
    pub lines: u64,
}

impl Delimited {
    /// `like` tells a lone column with decimal commas from two columns.
    pub fn open(path: &Path, like: Option<&Schema>) -> Result<Self, Cause> {
        let (mut text, mut rows) = (String::new(), 0);
        lines::each(path, |_, line| {
            text.extend([line, "\n"]);
            rows += usize::from(!line.trim().is_empty() && !is_remark(line));
            Ok(rows < HEAD_LINES && text.len() < HEAD_BYTES)
        })?;
        Ok(Self { path: path.into(), lines: lines::count(path)?, head: Records::new(text, like) })
    }

    /// Returns the lines that are comments, but could be rows of `width` cells.
    pub fn each(&self, width: usize, visit: Visit) -> Result<Vec<u64>, Cause> {
        let (mut splitter, mut doubtful) = (self.head.splitter(self.head.delimiter), Vec::new());
        let (mut has_rows, mut is_wanted) = (false, true);
        lines::each(&self.path, |line, text| {
            let is_doubtful = has_rows
                && splitter.is_comment(text)
                && !is_remark(text)
                && text.split(char::from(splitter.delimiter)).count() == width;
            doubtful.extend(is_doubtful.then_some(line));
            if let Some(record) = splitter.feed(text, line)? {
                (has_rows, is_wanted) = (true, visit(record)?);
            }
            Ok(is_wanted)
        })?;
        if splitter.is_in_quotes() {
            Err(splitter.unclosed(splitter.written[1]))
        } else {
            Ok(doubtful)
        }
    }
}

/// Makes records of lines.
struct Splitter {
    parser: csv_core::Reader,
    delimiter: u8,
    rows_have_hashes: bool,
    /// The lines of the record that is being read.
    source: String,
    /// Its cells without their quotes, where each ends, and how much there is of both.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    written: [usize; 2],
    record: Record,
}

impl Splitter {
    fn is_in_quotes(&self) -> bool {
        !self.source.is_empty()
    }

    fn is_comment(&self, line: &str) -> bool {
        let line = line.trim_start();
        let is_cell =
            || self.rows_have_hashes || FORMULA_ERRORS.iter().any(|it| line.starts_with(it));
        !self.is_in_quotes() && (is_remark(line) || line.starts_with('#') && !is_cell())
    }

    /// Gives the record that this line ends, unless it is empty.
    fn feed(&mut self, text: &str, line: u64) -> Result<Option<&Record>, Cause> {
        let (text, start) = (normalised(text), self.source.len());
        if self.is_in_quotes() {
            self.source.push_str(&text);
        } else {
            let text = self.without_trailing_comment(text.trim_matches([' ', DOS_END_OF_FILE]));
            if text.is_empty() || self.is_comment(text) {
                return Ok(None);
            }
            self.record.start(line);
            self.source.push_str(text);
        }
        self.source.push('\n');
        if self.source.len() > MAX_ROW_BYTES + 1 {
            return Err(self.unclosed(self.written[1]));
        }
        let (input, [bytes, cells]) = (&self.source.as_bytes()[start..], self.written);
        let delimiters = input.iter().filter(|&&it| it == self.delimiter).count();
        // The parser stops when a buffer is full, so each has a place to spare.
        self.bytes.resize(self.bytes.len().max(self.source.len() + 1), 0);
        self.ends.resize(self.ends.len().max(cells + delimiters + 2), 0);
        let (result, _, more_bytes, more_cells) =
            self.parser.read_record(input, &mut self.bytes[bytes..], &mut self.ends[cells..]);
        self.written = [bytes + more_bytes, cells + more_cells];
        if result != ReadRecordResult::Record {
            return Ok(None);
        }
        let finished = self.finish(start > 0);
        self.written = [0, 0];
        self.source.clear();
        finished.map(|()| Some(&self.record).filter(|it| it.width() > 0))
    }

    fn finish(&mut self, spans_lines: bool) -> Result<(), Cause> {
        let text = str::from_utf8(&self.bytes[..self.written[0]])?;
        let mut start = 0;
        for (place, &end) in self.ends[..self.written[1]].iter().enumerate() {
            let cell = &text[std::mem::replace(&mut start, end)..end];
            // The parser is lenient, and would let a stray quote swallow the rows up to the next one.
            let is_quoted = || self.source.contains(&format!("\"{}\"", cell.replace('"', "\"\"")));
            if spans_lines && cell.trim_end().contains('\n') && !is_quoted() {
                return Err(self.unclosed(place));
            } else if self.delimiter != b' ' || !cell.is_empty() {
                self.record.push_both(unpadded(cell), None);
            }
        }
        Ok(())
    }

    fn unclosed(&self, place: usize) -> Cause {
        Cause(format!(
            "line {}, column {}: a cell starts with a quote and does not end with one; write a quote \
             within a cell twice",
            self.record.line,
            place + 1
        ))
    }

    /// After a row, a comment must follow a number, as names and classes may well hold a `#`.
    fn without_trailing_comment<'a>(&self, line: &'a str) -> &'a str {
        let row = line.contains('#').then(|| line.split_once("# ")).flatten().map(|it| it.0);
        let ends_in_number = |row: &&str| {
            let last = row.trim_end().rsplit(char::from(self.delimiter)).next().unwrap_or_default();
            row.ends_with(char::is_whitespace)
                && is_number(last.trim())
                && row.matches('"').count().is_multiple_of(2)
        };
        row.filter(ends_in_number).map_or(line, str::trim_end)
    }
}

/// Whether `line` is a comment in any table. A spreadsheet quotes one that holds the delimiter.
fn is_remark(line: &str) -> bool {
    let rest = line.strip_prefix("\"#").or_else(|| line.strip_prefix('#'));
    rest.is_some_and(|it| it.starts_with(' '))
}

/// A quote that follows a space is part of the cell to the parser.
fn unpadded(cell: &str) -> &str {
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell)
}

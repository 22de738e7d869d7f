//! Splits a table of texts into cells.
//!
//! A table of numbers is told by its numbers, and can have comments. Here a cell may hold anything, a `#` or a
//! line's end too, so the delimiter is told only by giving the rows the same width.

use csv::{ReaderBuilder, StringRecord};

use crate::error::{Cause, fail};
use crate::tables::files::delimited::commonest;

/// Of those that fit as well, the first is taken, as each may well occur in the cells of those before it.
const DELIMITERS: [u8; 4] = [b'\t', b';', b'|', b','];
/// For a single column. No text holds this byte.
const NO_DELIMITER: u8 = 0;
const SAMPLED_ROWS: usize = 200;
/// The rows at the top that may be a title or a header.
pub(super) const TOP_ROWS: usize = 10;

pub(super) struct Record {
    /// From 1.
    pub line: u64,
    pub cells: StringRecord,
}

impl Record {
    /// Empty past the record's end.
    pub fn cell(&self, place: usize) -> &str {
        self.cells.get(place).unwrap_or_default().trim()
    }

    /// The cells up to the last one that is not empty.
    pub fn filled(&self) -> usize {
        (0..self.cells.len()).rfind(|&it| !self.cell(it).is_empty()).map_or(0, |last| last + 1)
    }

    /// Whether its cells count from 0, as pandas heads columns that have no names.
    pub fn only_counts(&self) -> bool {
        let numbers = Vec::from_iter(self.cells.iter().skip_while(|it| it.is_empty()));
        numbers.len() > 1 && numbers.iter().zip(0u32..).all(|(cell, at)| cell.parse() == Ok(at))
    }
}

#[derive(Clone, Copy)]
struct Dialect {
    delimiter: u8,
    quotes: bool,
}

/// A table's records that are not empty.
pub(super) struct Cells {
    pub records: Vec<Record>,
    /// The cells that most of them have.
    pub width: usize,
    /// The first line with a quote that starts a cell and does not end it, if there is one.
    stray_quote: Option<u64>,
}

impl Cells {
    /// If the table `may_be_one_column`, that is taken unless a delimiter fits nearly all rows.
    pub fn new(text: &str, may_be_one_column: bool) -> Result<Self, Cause> {
        let dialects = DELIMITERS
            .into_iter()
            .flat_map(|it| [true, false].map(|quotes| Dialect { delimiter: it, quotes }));
        let fit = |dialect: &Dialect| {
            let sample: Vec<_> = dialect.split(text).take(SAMPLED_ROWS).collect();
            let (width, count) = usual_width(&sample);
            if width > 1 { 1000 * count / sample.len() } else { 0 }
        };
        let best = dialects
            .rev()
            .max_by_key(fit)
            .filter(|it| fit(it) > if may_be_one_column { 800 } else { 0 });
        let delimiter = best.map_or(NO_DELIMITER, |it| it.delimiter);

        let split = |quotes| Vec::from_iter(Dialect { delimiter, quotes }.split(text));
        let stray_quote = find_stray_quote(text, if best.is_some() { delimiter } else { b',' });
        let mut records = split(stray_quote.is_none());
        if let Some(line) = stray_quote {
            // Either quotes mean nothing here, or one cell is faulty among others that are quoted.
            let is_quoted =
                |cell: &str| cell.len() > 1 && cell.starts_with('"') && cell.ends_with('"');
            let quoted = records.iter().filter(|it| it.cells.iter().any(is_quoted)).count();
            if quoted > 1 && 10 * quoted > records.len() {
                return Err(unclosed(line));
            }
        } else if delimiter == b'\t' && records.iter().any(|it| it.cells.as_slice().contains('\n'))
        {
            // Between tabs quotes often mean nothing, and one text may start with one and a later one end with one.
            let (plain, width) = (split(false), usual_width(&records).0);
            let misfits =
                |rows: &[Record]| rows.iter().filter(|it| it.cells.len() != width).count();
            if misfits(&plain) <= misfits(&records) {
                records = plain;
            }
        }
        Ok(Self { width: usual_width(&records).0, records, stray_quote })
    }

    /// Those of a workbook, whose rows end with their last filled cell.
    pub fn of_rows(mut records: Vec<Record>) -> Self {
        let width = records.iter().map(|it| it.cells.len()).max().unwrap_or(0);
        records
            .iter_mut()
            .for_each(|it| (it.cells.len()..width).for_each(|_| it.cells.push_field("")));
        Self { records, width, stray_quote: None }
    }

    /// Each line is a text.
    pub fn of_lines(text: &str) -> Self {
        let records = Dialect { delimiter: NO_DELIMITER, quotes: false }.split(text).collect();
        Self { records, width: 1, stray_quote: None }
    }

    /// Refuses a row whose cells cannot be those of the columns.
    pub fn check(&self, row: &Record) -> Result<(), Cause> {
        let (width, line) = (self.width, row.line);
        let count = if row.cells.len() < width { row.cells.len() } else { row.filled().max(width) };
        match self.stray_quote {
            _ if count == width => Ok(()),
            Some(line) => Err(unclosed(line)),
            None if count < width => fail!(
                "line {line} has only {count} of the table's {width} cells; add the others, or put quotes \
                 around a text that spans lines"
            ),
            None => fail!(
                "line {line} has {count} cells, and the table has {width} columns; put quotes around a text \
                 that has a separator, with no space before them"
            ),
        }
    }
}

fn unclosed(line: u64) -> Cause {
    Cause(format!(
        "line {line}: a cell starts with a quote and does not end with one; write a quote within a cell twice"
    ))
}

impl Dialect {
    fn split(self, text: &str) -> impl Iterator<Item = Record> {
        let mut builder = ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(self.delimiter).quoting(self.quotes);
        let records = builder.from_reader(text.as_bytes()).into_records().map(|cells| {
            let cells = cells.expect("any text is some CSV");
            // A record's position is that of the empty lines before it.
            let start = cells.position().expect("a reader gives positions");
            let rest = &text.as_bytes()[start.byte() as usize..];
            Record {
                line: start.line() + rest.iter().take_while(|&&it| it == b'\n').count() as u64,
                cells,
            }
        });
        records.filter(|record| record.filled() > 0)
    }
}

/// The commonest number of cells, and how many records have it.
fn usual_width(records: &[Record]) -> (usize, usize) {
    commonest(records.iter().map(|record| record.cells.len())).unwrap_or((0, 0))
}

/// The line of the first cell that starts with a quote, and is not quoted as CSV has it.
fn find_stray_quote(text: &str, delimiter: u8) -> Option<u64> {
    let (bytes, mut at) = (text.as_bytes(), 0);
    let ends_cell = |at: usize| bytes.get(at).is_none_or(|&it| it == delimiter || it == b'\n');
    let next_quote = |from: usize| memchr::memchr(b'"', &bytes[from..]).map(|it| from + it);
    while let Some(start) = next_quote(at) {
        at = start + 1;
        if start > 0 && !ends_cell(start - 1) {
            continue;
        }
        let mut closing = next_quote(at);
        while let Some(doubled) = closing.filter(|&it| bytes.get(it + 1) == Some(&b'"')) {
            closing = next_quote(doubled + 2);
        }
        match closing.filter(|&it| ends_cell(it + 1)) {
            Some(closing) => at = closing + 1,
            None => return Some(1 + text[..start].matches('\n').count() as u64),
        }
    }
    None
}

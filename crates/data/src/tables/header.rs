//! Which of a file's first records are its title, its header and its rows.

use std::collections::{HashMap, HashSet};

use super::files::delimited::commonest;
use super::number::{either_number, is_gap, is_missing, is_number, is_quantity};
use super::record::Record;
use super::{Schema, dates};
use crate::error::{Cause, fail};

const YEARS: std::ops::RangeInclusive<f64> = 1800.0..=2200.0;

/// The top of a table.
pub(super) struct Top<'a> {
    pub titles: Vec<u64>,
    pub header: Option<&'a Record>,
    /// Whether the header is a comment.
    pub is_commented: bool,
    /// Whether the header has no cell for the first column, as R writes it.
    pub is_short: bool,
    /// A line that could be the header as well as a row, and what it is taken for.
    pub doubt: Option<(u64, &'static str)>,
    pub rows: &'a [Record],
    /// The table's columns, and the cells of a row, which may end in empty ones.
    pub width: usize,
    pub len: usize,
}

impl<'a> Top<'a> {
    /// `comment` is the last one above all of `sample`.
    pub fn find(
        sample: &'a [Record],
        comment: Option<&'a Record>,
        like: Option<&Schema>,
    ) -> Result<Self, Cause> {
        let evidence = Evidence::new(sample);
        let (above, rows) = sample.split_at(evidence.first_row(like));
        let Some((len, _)) = commonest(rows.iter().map(Record::len)) else {
            fail!("it has no rows; a table has one sample in each line")
        };
        let widths = || rows.iter().filter(|it| it.len() == len).map(Record::width);
        let (usual, widest) =
            (commonest(widths()).map_or(0, |it| it.0), widths().max().unwrap_or(0));
        // A title has one cell.
        let header = above.iter().rfind(|it| it.filled() > 1);
        let header = header.or(above.last().filter(|it| it.width() == widest));
        let comment = comment.filter(|it| above.is_empty() && names_columns(it, widest, like));
        let header = header.or(comment);

        let named = header.map_or(widest, Record::width);
        let is_short =
            named + 1 == widest && header.is_some_and(|it| it.len() < len) && has_row_names(rows);
        if let Some(Record { line, .. }) = header
            && !is_short
            && !(usual..=len).contains(&named)
        {
            fail!(
                "line {line} names {named} columns, but the rows have {usual}; name each column or, \
                 if that line is a title, start it with #"
            );
        }
        let titles =
            above.iter().map(|it| it.line).filter(|&it| header.is_none_or(|own| own.line != it));
        let doubt = match header {
            _ if like.is_some() => None,
            Some(it) if evidence.recurring(it) > 0 => {
                Some((it.line, "is taken for the header, though rows have some of its texts"))
            }
            None if evidence.values(&rows[0]) == 0 => Some((
                rows[0].line,
                "is taken for a row, and not for a header, as other rows have its texts",
            )),
            _ => None,
        };
        Ok(Self {
            doubt,
            titles: titles.collect(),
            header,
            is_commented: comment.is_some(),
            is_short,
            rows,
            width: named + usize::from(is_short),
            len,
        })
    }

    /// The header's cell above a column.
    pub fn name(&self, place: usize) -> Option<&'a str> {
        let header = self.header?;
        Some(place.checked_sub(usize::from(self.is_short)).map_or("", |at| header.cell(at)))
    }
}

/// Whether each row starts with a text or a whole number of its own.
fn has_row_names(rows: &[Record]) -> bool {
    let mut names = HashSet::new();
    let is_name =
        |cell: &str| !cell.is_empty() && either_number(cell).is_none_or(|it| it.fract() == 0.0);
    rows.iter().map(|it| it.cell(0)).all(|cell| is_name(cell) && names.insert(cell))
}

/// Whether a comment names each of `width` columns, and among them a model's if there is one. In `#,name`, the
/// `#` is that of an index.
fn names_columns(comment: &Record, width: usize, like: Option<&Schema>) -> bool {
    let cells = comment.cells().filter(|cell| !cell.is_empty() && !is_number(cell));
    let names: HashSet<_> = cells.map(str::to_lowercase).collect();
    let knows = |like: &Schema| like.inputs.iter().any(|it| names.contains(&it.to_lowercase()));
    comment.width() == width
        && names.len() + usize::from(comment.cell(0).is_empty()) == width
        && like.is_none_or(knows)
}

/// What tells a row from a header: numbers, and dates and texts like those of other rows in the same column.
struct Evidence<'a> {
    sample: &'a [Record],
    /// For each column, its dates. A lone one may be a name.
    dates: Vec<usize>,
    /// The number of different records that have a text, by its column.
    texts: HashMap<(usize, &'a str), usize>,
    /// For each column, whether it holds numbers or dates, and not texts.
    has_values: Vec<bool>,
}

impl<'a> Evidence<'a> {
    fn new(sample: &'a [Record]) -> Self {
        let widest = sample.iter().map(Record::len).max().unwrap_or(0);
        // Files that were joined have their header again.
        let is_new =
            |&(at, row): &(usize, &Record)| !sample[..at].iter().any(|it| it.has_cells_of(row));
        let different = Vec::from_iter(sample.iter().enumerate().filter(is_new).map(|it| it.1));
        let cells = || {
            different.iter().flat_map(|&row| row.cells().enumerate()).filter(|it| !it.1.is_empty())
        };
        let mut evidence =
            Self { sample, dates: vec![0; widest], texts: HashMap::new(), has_values: Vec::new() };
        cells().filter(|it| dates::parse(it.1).is_some()).for_each(|it| evidence.dates[it.0] += 1);
        let mut surplus = vec![0; widest];
        for (place, cell) in cells() {
            if evidence.is_value(place, cell) {
                surplus[place] += 1;
            } else {
                *evidence.texts.entry((place, cell)).or_default() += 1;
                surplus[place] -= isize::from(!is_gap(cell));
            }
        }
        // In a short table, the title and the header may outnumber the values.
        let ends_in_value =
            |place| sample.last().is_some_and(|it| evidence.is_value(place, it.cell(place)));
        evidence.has_values =
            (0..widest).map(|place| surplus[place] >= 0 || ends_in_value(place)).collect();
        evidence
    }

    fn is_value(&self, place: usize, cell: &str) -> bool {
        is_quantity(cell) || self.dates.get(place) > Some(&1) && dates::parse(cell).is_some()
    }

    fn values(&self, row: &Record) -> usize {
        row.cells().enumerate().filter(|&(place, cell)| self.is_value(place, cell)).count()
    }

    fn recurring(&self, row: &Record) -> usize {
        row.cells()
            .enumerate()
            .filter(|it| self.texts.get(it).is_some_and(|&count| count > 1))
            .count()
    }

    /// The texts of `row` in columns of values.
    fn names(&self, row: &Record) -> usize {
        let texts =
            row.cells().enumerate().filter(|it| self.texts.contains_key(it) && !is_gap(it.1));
        texts.filter(|it| self.has_values[it.0]).count()
    }

    /// The place of the first row of data. Faulty rows count, so that they are named and not lost.
    fn first_row(&self, like: Option<&Schema>) -> usize {
        let Some(typical) = self.first_typical_row() else { return self.first_row_of_texts(like) };
        let is_header = |&at: &usize| {
            let (row, below) = (&self.sample[at], &self.sample[at + 1..]);
            numbers_the_columns(row, below, like)
                || like.is_none_or(|it| it.has_header) && names_years(row, below)
        };
        match (0..typical)
            .rev()
            .take_while(|at| !is_header(at) && self.is_data(*at, typical))
            .count()
        {
            0 => typical + usize::from(is_header(&typical)),
            above => typical - above,
        }
    }

    /// The first with the usual number of cells, and with as much evidence as most have.
    fn first_typical_row(&self) -> Option<usize> {
        let signs =
            Vec::from_iter(self.sample.iter().map(|it| self.values(it) + self.recurring(it)));
        let likely = || (0..signs.len()).filter(|&at| signs[at] > 0);
        let (len, _) = commonest(likely().map(|at| self.sample[at].len()))?;
        let whole = || likely().filter(|&at| self.sample[at].len() == len);
        let mut ranks = Vec::from_iter(whole().map(|at| (signs[at], self.sample[at].filled())));
        ranks.sort_unstable();
        let (usual_signs, usual_filled) = ranks[ranks.len() / 2];
        whole().find(|&at| signs[at] >= usual_signs && self.sample[at].filled() >= usual_filled)
    }

    /// With no evidence, the first full record is the header. A lone one is a row to predict, unless it names an input.
    fn first_row_of_texts(&self, like: Option<&Schema>) -> usize {
        let most = self.sample.iter().map(Record::filled).max();
        let Some(first) = self.sample.iter().position(|it| Some(it.filled()) == most) else {
            return 0;
        };
        let names_input = |like: &Schema| {
            self.sample[0]
                .cells()
                .any(|cell| like.inputs.iter().any(|it| it.eq_ignore_ascii_case(cell)))
        };
        first
            + usize::from(
                like.is_none_or(|it| it.has_header && (self.sample.len() > 1 || names_input(it))),
            )
    }

    /// Whether the record `at`, which lies above the `typical` row, is a row too.
    fn is_data(&self, at: usize, typical: usize) -> bool {
        let (row, typical) = (&self.sample[at], &self.sample[typical]);
        let (values, names, recurring) = (self.values(row), self.names(row), self.recurring(row));
        let has_gap_word = row.cells().any(|cell| !cell.is_empty() && is_missing(cell));
        let could_be_header = |it: &Record| {
            it.width() == typical.len()
                || it.filled() + 1 >= typical.width().max(3) && self.values(it) == 0
        };
        if at > 0 && could_be_header(&self.sample[at - 1]) {
            let has_units = row.cells().any(|cell| cell.starts_with(['(', '[']));
            has_gap_word
                || has_units
                || recurring + values > 0
                || names == 0 && row.len() == typical.len()
        } else if values > 0 {
            names <= values
        } else {
            names == 0 && (has_gap_word || 2 * recurring > row.filled().max(2))
        }
    }
}

/// Whether the values of `row` are rising years, and those below are not.
fn names_years(row: &Record, below: &[Record]) -> bool {
    let has_years = |row: &Record| {
        let years = Vec::from_iter(row.cells().filter_map(either_number));
        years.len() > 2
            && years.is_sorted_by(|a, b| a < b)
            && years.iter().all(|it| it.fract() == 0.0 && YEARS.contains(it))
    };
    has_years(row) && !below.is_empty() && !below.iter().any(has_years)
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

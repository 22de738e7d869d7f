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
        let (above, rows) = sample.split_at(first_row(sample, like));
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
        Ok(Self {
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

/// Whether `cell` is a number or a date.
fn is_value(cell: &str) -> bool {
    is_quantity(cell) || dates::parse(cell).is_some()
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

/// What tells a row from a header: values, and texts that other rows have in the same column.
struct Evidence<'a> {
    /// The number of different records that have a text, by its column.
    texts: HashMap<(usize, &'a str), usize>,
    /// For each column, whether it holds values and not texts.
    has_values: Vec<bool>,
}

impl<'a> Evidence<'a> {
    fn new(sample: &'a [Record]) -> Self {
        let widest = sample.iter().map(Record::len).max().unwrap_or(0);
        let (mut texts, mut surplus) = (HashMap::new(), vec![0; widest]);
        for (at, record) in sample.iter().enumerate() {
            // Files that were joined have their header again.
            if sample[..at].iter().any(|it| it.has_cells_of(record)) {
                continue;
            }
            for (place, cell) in record.cells().enumerate().filter(|it| !it.1.is_empty()) {
                if is_value(cell) {
                    surplus[place] += 1;
                } else {
                    *texts.entry((place, cell)).or_default() += 1;
                    surplus[place] -= isize::from(!is_gap(cell));
                }
            }
        }
        // In a short table, the title and the header may outnumber the values.
        let ends_in_value = |place| sample.last().is_some_and(|it| is_value(it.cell(place)));
        let has_values =
            (0..widest).map(|place| surplus[place] >= 0 || ends_in_value(place)).collect();
        Self { texts, has_values }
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
}

fn values(row: &Record) -> usize {
    row.cells().filter(|cell| is_value(cell)).count()
}

/// The place of the first row of data. Faulty rows count, so that they are named and not lost.
fn first_row(sample: &[Record], like: Option<&Schema>) -> usize {
    let evidence = Evidence::new(sample);
    let signs = Vec::from_iter(sample.iter().map(|it| values(it) + evidence.recurring(it)));
    let likely = || sample.iter().zip(&signs).filter(|it| *it.1 > 0);
    let may_have_names = like.is_none_or(|it| it.has_header);
    let Some((len, _)) = commonest(likely().map(|it| it.0.len())) else {
        let most = sample.iter().map(Record::filled).max();
        let first = sample.iter().position(|it| Some(it.filled()) == most);
        // A lone record is a row to predict, unless it names an input.
        let names_input =
            |like: &Schema| sample[0].cells().any(|cell| like.inputs.iter().any(|it| it == cell));
        let has_names = may_have_names && (sample.len() != 1 || like.is_none_or(names_input));
        return first.map_or(0, |at| at + usize::from(has_names));
    };
    let rank = |(row, &signs): (&Record, &usize)| (row.len() == len).then(|| (signs, row.filled()));
    let mut ranks = Vec::from_iter(likely().filter_map(rank));
    ranks.sort_unstable();
    let (usual_signs, usual_filled) = ranks[ranks.len() / 2];
    let is_sound = |it| rank(it).is_some_and(|it| it.0 >= usual_signs && it.1 >= usual_filled);
    let sound =
        sample.iter().zip(&signs).position(is_sound).expect("the median is that of some row");
    let width = sample[sound..].iter().filter(|it| it.len() == len).map(Record::width).max();

    let is_header = |&at: &usize| {
        let (row, below) = (&sample[at], &sample[at + 1..]);
        numbers_the_columns(row, below, like) || may_have_names && names_years(row, below)
    };
    let is_data = |&at: &usize| {
        let row = &sample[at];
        let is_full = |it: &Record| {
            it.filled() > 1 && it.filled() + 1 >= width.unwrap_or(0) && values(it) == 0
        };
        let may_follow_header =
            at > 0 && (is_full(&sample[at - 1]) || sample[at - 1].width() == len);
        let is_no_name =
            |cell: &str| !cell.is_empty() && (is_missing(cell) || cell.starts_with(['(', '[']));
        let (names, recurring) = (evidence.names(row), evidence.recurring(row));
        match may_follow_header {
            true if row.cells().any(is_no_name) || recurring > 0 => true,
            true => values(row) > 0 || names == 0 && row.len() == len,
            false if values(row) > 0 => names <= values(row),
            false => {
                row.cells().all(is_missing) || names == 0 && 2 * recurring >= row.filled().max(2)
            }
        }
    };
    let first = sound - (0..sound).rev().take_while(|it| !is_header(it) && is_data(it)).count();
    first + usize::from(first == sound && is_header(&sound))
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

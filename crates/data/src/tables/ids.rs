//! Finds the columns that only tell rows apart.
//!
//! Files are often sorted by their target. A model then reads the answer from a row's number, and
//! validates well without having learnt anything that holds for a new row.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use xxhash_rust::xxh3::xxh3_64;

use super::dates;
use super::names::Name;
use super::number::{either_number, is_missing, names_no_class};
use super::record::Record;
use super::sheet::{Column, Sheet};
use crate::error::Cause;

/// Fewer values may count up, or all differ, by chance.
const LEAST_ROWS: usize = 10;
/// The same for a count with gaps, which rows that were removed have left.
const LEAST_ROWS_WITH_GAPS: usize = 30;
const YEARS: RangeInclusive<f64> = 1500.0..=2200.0;
/// The t statistic from which a slope is no chance.
const CLEAR_TREND: f64 = 4.0;

/// Why a column may be an id. All of its cells then settle it.
#[derive(Clone, Copy, PartialEq)]
enum Sign {
    /// Its name says so.
    Id,
    /// Its name says so, unless its values recur.
    Numbering,
    /// Its name says nothing, and it has texts such as `P0017`.
    Keys,
    /// Its name says nothing, and it has whole numbers that lie close together.
    Counter,
}

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Number(f64),
    /// By its hash.
    Text(u64),
    Missing,
}

impl Value {
    fn of(row: &Record, place: usize) -> Self {
        let cell = row.cell(place);
        match row.number(place).or_else(|| either_number(cell)) {
            Some(number) => Self::Number(number),
            None if names_no_class(cell) => Self::Missing,
            None => Self::Text(xxh3_64(cell.as_bytes())),
        }
    }

    fn number(self) -> Option<f64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    fn bits(self) -> Option<u64> {
        match self {
            Self::Number(number) => Some(number.to_bits()),
            Self::Text(hash) => Some(hash),
            Self::Missing => None,
        }
    }
}

/// Those of `columns` that are ids or row counters, by their places. The sheet has `rows` rows.
pub(super) fn find_ids(
    sheet: &Sheet,
    columns: &[&Column],
    target: &Column,
    rows: usize,
) -> Result<HashSet<usize>, Cause> {
    // A row with no target may be one of totals or units, which has no id.
    let sample = Vec::from_iter(
        sheet.sample.iter().filter(|it| Value::of(it, target.place) != Value::Missing),
    );
    let suspect = |column: &&Column| Some((column.place, sign(column, &sample, rows)?, Vec::new()));
    let mut suspects: Vec<_> = columns.iter().filter_map(suspect).collect();
    if suspects.is_empty() {
        return Ok(HashSet::new());
    }
    let mut targets = Vec::with_capacity(rows);
    sheet.each_row(|row| {
        targets.push(Value::of(row, target.place));
        suspects.iter_mut().for_each(|(place, _, values)| values.push(Value::of(row, *place)));
        Ok(())
    })?;
    let known = targets.iter().filter(|&&target| target != Value::Missing).count();
    suspects.retain(|(_, sign, values)| match sign {
        _ if values.iter().filter_map(|it| it.number()).any(|it| it.fract() != 0.0) => false,
        // `has_id` is a flag.
        Sign::Id => distinct(values) > 2,
        Sign::Numbering => 10 * distinct(values) >= 9 * known || mostly_counts_up(values),
        Sign::Keys => distinct(values) >= known,
        Sign::Counter => is_counter(values, &targets),
    });
    // What a table gives as the only cause of its target is meant as a quantity.
    if suspects.len() == columns.len() {
        suspects.retain(|(_, sign, _)| *sign != Sign::Counter);
    }
    Ok(suspects.into_iter().map(|(place, ..)| place).collect())
}

/// Whether `column` has an id's name, and another whole number or text in each of its first rows.
pub(super) fn is_plainly_an_id(sheet: &Sheet, column: &Column) -> bool {
    let values = Vec::from_iter(sheet.sample.iter().map(|row| Value::of(row, column.place)));
    let name = Name::new(&column.name);
    (name.is_of_an_id() && !name.is_of_a_measure())
        && (values.len() >= LEAST_ROWS && distinct(&values) == values.len())
        && values.iter().filter_map(|it| it.number()).all(|it| it.fract() == 0.0)
}

/// Whether the first rows of `column` are whole numbers that rise, or texts. In memory, where a few
/// chosen rows are usual, any whole numbers will do.
pub(super) fn may_hold_ids(sheet: &Sheet, column: &Column) -> bool {
    let values = Vec::from_iter(sheet.sample.iter().map(|row| Value::of(row, column.place)));
    values.iter().all(|it| matches!(it, Value::Text(_)))
        || values.len() > 2 && mostly_counts_up(&values)
        || sheet.frame().is_some()
            && values.iter().filter_map(|it| it.number()).all(|it| it.fract() == 0.0)
}

fn sign(column: &Column, sample: &[&Record], rows: usize) -> Option<Sign> {
    let (name, cells) =
        (Name::new(&column.name), || sample.iter().map(|it| it.shown(column.place)));
    if name.is_of_a_measure() || name.is_of_a_variable() {
        None
    } else if name.is_of_an_id() {
        Some(Sign::Id)
    } else if name.is_of_a_numbering() {
        Some(Sign::Numbering)
    } else if sample.len() < LEAST_ROWS {
        None
    } else if cells().all(|it| is_key(&it)) {
        Some(Sign::Keys)
    } else {
        let (first, mut seen) = (either_number(&cells().next()?)?, HashSet::new());
        let is_new_and_near = |it: f64| {
            it.fract() == 0.0 && (it - first).abs() < longest_count(rows) && seen.insert(it as i64)
        };
        cells()
            .map(|it| either_number(&it).unwrap_or(f64::NAN))
            .all(is_new_and_near)
            .then_some(Sign::Counter)
    }
}

/// Whether `cell` is like `P0017` or a hash, and so neither a word, a date nor a number with a unit.
fn is_key(cell: &str) -> bool {
    let is_hash = cell.len() >= 20 && cell.bytes().all(|it| it.is_ascii_hexdigit() || it == b'-');
    let is_tagged = cell.starts_with(char::is_alphabetic)
        && cell.contains(|it: char| it.is_ascii_digit())
        && cell.chars().all(|it| it.is_alphanumeric() || "-_".contains(it));
    (is_hash || is_tagged) && !is_missing(cell) && dates::parse(cell).is_none()
}

fn distinct(values: &[Value]) -> usize {
    let mut all: Vec<_> = values.iter().filter_map(|it| it.bits()).collect();
    all.sort_unstable();
    all.dedup();
    all.len()
}

/// True also of an index that starts again where two tables were joined.
fn mostly_counts_up(values: &[Value]) -> bool {
    let is_step = |pair: &&[Value]| {
        pair[0].number().zip(pair[1].number()).is_some_and(|(it, next)| next == it + 1.0)
    };
    10 * values.windows(2).filter(is_step).count() >= 9 * values.len().saturating_sub(1)
}

/// The most numbers that the counter of so many rows may span.
fn longest_count(rows: usize) -> f64 {
    (if rows < LEAST_ROWS_WITH_GAPS { rows } else { rows + rows / 2 }) as f64
}

/// Whether whole numbers count the rows, in any order, and are no quantity.
fn is_counter(values: &[Value], targets: &[Value]) -> bool {
    let all =
        || values.iter().zip(targets).filter_map(|(it, &target)| Some((it.number()?, target)));
    let Some((some, _)) = all().find(|row| row.1 != Value::Missing) else { return false };
    let is_total = |row: &(f64, Value)| {
        row.1 == Value::Missing && (row.0 - some).abs() >= longest_count(values.len())
    };
    let mut rows: Vec<_> = all().filter(|row| !is_total(row)).collect();
    rows.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    let (first, last) = (rows[0].0, rows[rows.len() - 1].0);
    let span = last - first + 1.0;
    if span > longest_count(rows.len())
        || !rows.is_sorted_by(|a, b| a.0 < b.0)
        || YEARS.contains(&first) && YEARS.contains(&last)
    {
        return false;
    }
    // The first few rows may be among those that were removed.
    let starts_at_one = (0.0..=1.0 + (span - rows.len() as f64).min(8.0)).contains(&first);
    rows.retain(|(_, target)| *target != Value::Missing);
    let in_order: Vec<_> = rows.iter().map(|it| it.1).collect();
    let (kinds, stretches) = (distinct(&in_order), in_order.chunk_by(|a, b| a == b).count());
    let points = rows.iter().map(|&(count, target)| Some([count - first, target.number()?]));
    match points.collect::<Option<Vec<_>>>().filter(|_| kinds > LEAST_ROWS) {
        Some(points) => {
            points.is_sorted_by(|a, b| a[1] <= b[1])
                || points.is_sorted_by(|a, b| a[1] >= b[1])
                || starts_at_one && !has_trend(&points)
        }
        // Two sorted tables, one below the other, have two stretches of each class.
        None => starts_at_one || stretches <= 2 * kinds && 3 * stretches <= rows.len(),
    }
}

/// Whether the line of least squares clearly has a slope, as that of a series over time does.
fn has_trend(points: &[[f64; 2]]) -> bool {
    let count = points.len() as f64;
    let means = [0, 1].map(|axis| points.iter().map(|it| it[axis]).sum::<f64>() / count);
    let moment = |a: usize, b: usize| -> f64 {
        points.iter().map(|it| (it[a] - means[a]) * (it[b] - means[b])).sum()
    };
    let explained = moment(0, 1).powi(2) / (moment(0, 0) * moment(1, 1));
    explained * (count - 2.0) > CLEAR_TREND.powi(2) * (1.0 - explained)
}

//! The numbers that a model sees of a row's categories, dates and gaps. All is learnt from the training rows.

use std::collections::HashMap;
use std::f64::consts::TAU;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::dates::DAY;
use super::values::Values;
use super::{Format, Schema, Table};
use crate::Split;

/// The commonest categories of a column that get a feature each, where none is embedded.
const MOST_INDICATORS: usize = 256;
/// A column with more categories is embedded, where a model can do that.
const FEW_CATEGORIES: usize = 32;
const MOST_EMBEDDED: usize = 50_000;
/// Rarer categories are taken for new ones, and so teach the model what to make of those.
const LEAST_ROWS_OF_AN_EMBEDDING: usize = 3;
const YEAR: f64 = 365.2425 * DAY;
const WEEKDAYS: [&str; 7] =
    ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];
/// The value of a category that the training rows lack.
const NEW: f64 = -1.0;

/// What is made of a column's value. Any but [`Gap`](Self::Gap) is unknown for a gap, and then takes its usual value.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Term {
    /// The value itself.
    Value,
    /// Whether it is a gap.
    Gap,
    /// Whether it is the category of this place. That is unknown for a new one.
    Is(usize),
    /// Whether the days since 1970 leave this remainder of 7.
    Weekday(usize),
    /// The sine of a date's angle in a period of so many seconds.
    Sine(f64),
    /// Its cosine.
    Cosine(f64),
    /// The seconds since the date in another column.
    Since(usize),
}

impl Term {
    pub(super) fn is_indicator(self) -> bool {
        matches!(self, Self::Gap | Self::Is(_) | Self::Weekday(_))
    }

    /// `value` gives that of any column.
    pub(super) fn of(self, column: usize, value: impl Fn(usize) -> f64) -> f64 {
        let own = value(column);
        let angle = |period: f64| TAU * (own / period - (own / period).floor());
        match self {
            Self::Gap => own.is_nan().into(),
            _ if own.is_nan() => own,
            Self::Value => own,
            Self::Is(_) if own == NEW => f64::NAN,
            Self::Is(place) => (own == place as f64).into(),
            Self::Weekday(day) => ((own / DAY).floor().rem_euclid(7.0) == day as f64).into(),
            Self::Sine(period) => angle(period).sin(),
            Self::Cosine(period) => angle(period).cos(),
            Self::Since(other) => own - value(other),
        }
    }
}

/// The features of a table's rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Features {
    /// Each one's column among the inputs, and its term. Empty if they are just the inputs' values.
    terms: Vec<(usize, Term)>,
    /// For each input, the categories that the model knows, in order. Empty if no input has any.
    pub categories: Vec<Vec<String>>,
    /// The inputs whose categories are looked up in a table of embeddings.
    pub embedded: Vec<usize>,
}

impl Features {
    /// Columns of many categories are embedded if the model `embeds`.
    pub(super) fn learn(table: &Table, embeds: bool) -> Self {
        let (rows, mut features, mut last_date) = (table.rows(Split::Train), Self::default(), None);
        for (column, values) in table.inputs.iter().enumerate() {
            let known = || rows.iter().map(|&row| values.get(row)).filter(|it| !it.is_nan());
            let (mut terms, mut categories) = (vec![Term::Value], Vec::new());
            let mut flags_gaps = known().count() < rows.len();
            match table.schema.format(column) {
                Format::Number { .. } | Format::Boolean => {}
                Format::Date { .. } => {
                    terms.extend(seasons(known()));
                    terms.extend(last_date.replace(column).map(Term::Since));
                }
                Format::Category { .. } => {
                    let mut counts =
                        Vec::from_iter(values.categories().iter().map(|name| (0, name)));
                    known().for_each(|code| counts[code as usize].0 += 1);
                    counts.retain(|it| it.0 > 0);
                    let is_embedded = embeds && counts.len() > FEW_CATEGORIES;
                    counts.retain(|it| !is_embedded || it.0 >= LEAST_ROWS_OF_AN_EMBEDDING);
                    counts.sort_unstable_by(|a, b| b.0.cmp(&a.0).then(a.1.cmp(b.1)));
                    counts.truncate(if is_embedded { MOST_EMBEDDED } else { MOST_INDICATORS });
                    categories.extend(counts.into_iter().map(|it| it.1.clone()));
                    categories.sort_unstable();
                    terms = (0..categories.len()).filter(|_| !is_embedded).map(Term::Is).collect();
                    features.embedded.extend(is_embedded.then_some(column));
                    // So there is always a feature.
                    flags_gaps |= terms.is_empty();
                }
            }
            terms.extend(flags_gaps.then_some(Term::Gap));
            features.terms.extend(terms.into_iter().map(|term| (column, term)));
            features.categories.push(categories);
        }
        let is_plain = features.terms.iter().all(|it| it.1 == Term::Value);
        if is_plain { Self::default() } else { features }
    }

    /// The column and the term of each feature, for rows of so many `inputs`.
    pub fn terms(&self, inputs: usize) -> impl Iterator<Item = (usize, Term)> {
        let plain = if self.terms.is_empty() { inputs } else { 0 };
        (0..plain).map(|column| (column, Term::Value)).chain(self.terms.iter().copied())
    }

    /// What people call each feature, such as `age`, `sex=male` or `age is missing`.
    pub fn names(&self, schema: &Schema) -> Vec<String> {
        let name = |(column, term): (usize, Term)| {
            let (name, period) =
                (&schema.inputs[column], |it| if it == DAY { "day" } else { "year" });
            match term {
                Term::Value => name.clone(),
                Term::Gap => format!("{name} is missing"),
                Term::Is(place) => format!("{name}={}", self.categories[column][place]),
                Term::Weekday(day) => format!("{name}={}", WEEKDAYS[day]),
                Term::Sine(it) => format!("sine of {name} in its {}", period(it)),
                Term::Cosine(it) => format!("cosine of {name} in its {}", period(it)),
                Term::Since(other) => format!("{name} - {}", schema.inputs[other]),
            }
        };
        self.terms(schema.inputs.len()).map(name).collect()
    }

    /// Where each [`embedded`](Self::embedded) column starts in the table of embeddings, and then that table's
    /// size. A column has a row for gaps, one for new categories, and then one for each of its own.
    pub fn first_ids(&self) -> impl Iterator<Item = usize> {
        let ends = self.embedded.iter().scan(0, |end, &column| {
            *end += 2 + self.categories[column].len();
            Some(*end)
        });
        std::iter::once(0).chain(ends)
    }

    /// The rows in that table of a row of [coded](Coder) values.
    pub(super) fn ids(&self, row: &[f64]) -> impl Iterator<Item = i32> {
        let id = |(&column, first): (&usize, usize)| match row[column] {
            gap if gap.is_nan() => first as i32,
            place => first as i32 + 2 + place as i32,
        };
        self.embedded.iter().zip(self.first_ids()).map(id)
    }

    /// Notes on the columns of another `table` that mostly hold categories which the training rows lacked.
    pub fn note_new_categories(&self, table: &Table) -> Vec<String> {
        const LEAST_ROWS: usize = 10;
        let (coder, rows) = (Coder::new(table, self), table.lines.len());
        let note = |(column, name)| {
            let new = (0..rows).filter(|&row| coder.is_new(row, column)).count();
            (new >= LEAST_ROWS && 2 * new > rows)
                .then(|| format!("in {new} of {rows} rows, column `{name}` has a category that the model does not know"))
        };
        table.schema.inputs.iter().enumerate().filter_map(note).collect()
    }

    /// Whether it is made for the inputs of `schema`, as one from a file that was edited may not be.
    pub(super) fn fits(&self, schema: &Schema) -> bool {
        let inputs = schema.inputs.len();
        let has_categories = |it| matches!(schema.format(it), Format::Category { .. });
        let fits = |&(column, term): &(usize, Term)| match term {
            _ if column >= inputs => false,
            Term::Is(place) => place < self.categories[column].len(),
            Term::Weekday(day) => day < WEEKDAYS.len(),
            Term::Since(other) => other < inputs,
            _ => true,
        };
        self.categories.len() == if self.terms.is_empty() { 0 } else { inputs }
            && self.embedded.iter().all(|&it| it < self.categories.len() && has_categories(it))
            && self.terms.iter().all(fits)
    }
}

/// The periods in which some dates differ, and come round again.
fn seasons(dates: impl Iterator<Item = f64>) -> Vec<Term> {
    let (mut first, mut last, mut times, mut weekdays) =
        (f64::MAX, f64::MIN, [f64::MAX, f64::MIN], [false; 7]);
    for date in dates {
        let time = date.rem_euclid(DAY);
        (first, last, times) =
            (first.min(date), last.max(date), [times[0].min(time), times[1].max(time)]);
        weekdays[(date / DAY).floor().rem_euclid(7.0) as usize % 7] = true;
    }
    let circle = |period| [Term::Sine(period), Term::Cosine(period)];
    let mut terms = Vec::new();
    if times[0] < times[1] {
        terms.extend(circle(DAY));
    }
    if last - first >= 7.0 * DAY && weekdays.iter().filter(|&&it| it).count() > 1 {
        terms.extend((0..7).filter(|&it| weekdays[it]).map(Term::Weekday));
    }
    if last - first >= 0.9 * YEAR {
        terms.extend(circle(YEAR));
    }
    terms
}

/// Gives the values of a table's rows, with each category as its place among a model's.
#[derive(Clone, Debug)]
pub(super) struct Coder {
    inputs: Arc<Vec<Values>>,
    /// For each input, that place for each of the table's own categories.
    places: Vec<Vec<f64>>,
}

impl Coder {
    pub fn new(table: &Table, features: &Features) -> Self {
        let places = table.inputs.iter().enumerate().map(|(column, values)| {
            let known = features.categories.get(column).into_iter().flatten();
            let known: HashMap<_, _> = known.zip(0u32..).collect();
            values
                .categories()
                .iter()
                .map(|it| known.get(it).map_or(NEW, |&it| it.into()))
                .collect()
        });
        Self { places: places.collect(), inputs: table.inputs.clone() }
    }

    pub fn value(&self, row: usize, column: usize) -> f64 {
        self.coded(column, self.inputs[column].get(row))
    }

    fn is_new(&self, row: usize, column: usize) -> bool {
        !self.places[column].is_empty() && self.value(row, column) == NEW
    }

    /// Replaces the content of `values` by `[rows, inputs]`. The rows of a batch lie far apart, and going
    /// through one column at a time lets the processor wait for many of them at once.
    pub fn rows(&self, rows: &[usize], values: &mut Vec<f64>) {
        let width = self.inputs.len();
        values.resize(rows.len() * width, 0.0);
        for (column, (stored, places)) in self.inputs.iter().zip(&self.places).enumerate() {
            values[column..]
                .iter_mut()
                .step_by(width)
                .zip(rows)
                .for_each(|(value, &row)| *value = stored.get(row));
            if !places.is_empty() {
                values[column..]
                    .iter_mut()
                    .step_by(width)
                    .for_each(|value| *value = self.coded(column, *value));
            }
        }
    }

    fn coded(&self, column: usize, value: f64) -> f64 {
        self.places[column].get(value as usize).filter(|_| !value.is_nan()).map_or(value, |&it| it)
    }
}

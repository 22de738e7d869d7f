//! Reads the cells of a column as the values of its [`Format`].

use std::collections::HashMap;

use super::dates;
use super::number::{Mark, Quantity, is_currency, is_gap, is_number, is_quantity, truth};
use super::record::{Record, brief};
use super::schema::Format;
use super::sheet::{Column, Sheet};
use super::survey::{MAX_CATEGORIES, Survey, category};
use crate::error::{Cause, fail};
use crate::spelling::{IGNORE, TASK};

/// Sums of squares of such numbers stay finite.
const MAX_MAGNITUDE: f64 = 1e100;

/// How a whole table spells its numbers and dates.
#[derive(Clone, Copy)]
pub(super) struct Conventions {
    pub mark: Mark,
    /// Whether some cell can be read only with that mark.
    is_proven: bool,
    /// Whether days come before months, if all columns that show it agree.
    day_first: Option<bool>,
}

impl Conventions {
    /// `usual` is the mark unless more cells prove the other.
    pub fn of<'a>(usual: Mark, columns: impl Iterator<Item = (&'a Survey, &'a Format)>) -> Self {
        let (mut for_usual, mut for_other, mut by_day, mut by_month) = (0, 0, false, false);
        for (survey, format) in columns {
            match format {
                Format::Number { .. } | Format::Boolean => {
                    for_usual += survey.evidence(usual).proofs;
                    for_other += survey.evidence(usual.other()).proofs;
                }
                Format::Date { .. } => {
                    by_day |= survey.day_first.is_some();
                    by_month |= survey.month_first.is_some();
                }
                Format::Category { .. } => {}
            }
        }
        Self {
            mark: if for_other > for_usual { usual.other() } else { usual },
            is_proven: for_usual + for_other > 0,
            day_first: (by_day != by_month).then_some(by_day),
        }
    }
}

pub(super) struct CellReader<'a> {
    pub sheet: &'a Sheet,
    pub column: &'a Column,
    /// With the order of dates that this table shows.
    pub format: Format,
    mark: Mark,
    /// Whether the other mark could come before decimals too.
    doubts_mark: bool,
    is_target: bool,
    /// The place of each category, in the order in which they were met.
    codes: HashMap<String, usize>,
}

impl<'a> CellReader<'a> {
    pub fn new(
        sheet: &'a Sheet,
        column: &'a Column,
        (survey, format): (&Survey, &Format),
        conventions: Conventions,
    ) -> Result<Self, Cause> {
        let (mut format, Conventions { mark, is_proven, .. }) = (format.clone(), conventions);
        if let Format::Date { day_first, .. } = &mut format {
            *day_first = match [&survey.day_first, &survey.month_first] {
                [Some((line, cell)), Some((other_line, other))] => fail!(
                    "{}: `{cell}` has its day first, and `{other}` in {} its month; write dates as \
                     year-month-day",
                    sheet.locate(*line, column),
                    sheet.name_row(*other_line)
                ),
                [None, None] => conventions.day_first.or(*day_first),
                [day, _] => Some(day.is_some()),
            };
        }
        let evidence = survey.evidence(mark);
        let doubts_mark = !is_proven || evidence.is_seen && !evidence.parts_thousands;
        Ok(Self {
            sheet,
            column,
            format,
            mark,
            doubts_mark,
            is_target: false,
            codes: HashMap::new(),
        })
    }

    pub fn of_target(self) -> Self {
        Self { is_target: true, ..self }
    }

    /// A number, 0 or 1, the seconds since 1970, or a place among the [`categories`](Self::categories). NaN is a gap.
    pub fn read(&mut self, row: &Record) -> Result<f64, Cause> {
        let (cell, stored) = (row.cell(self.column.place), row.number(self.column.place));
        let (value, words_are_gaps) = match &self.format {
            &Format::Category { has_case } => {
                return Ok(self.code(&row.shown(self.column.place), has_case));
            }
            Format::Number { unit, words_are_gaps } => {
                (self.number(cell, stored, unit), *words_are_gaps)
            }
            // Any other word is as a category that is new.
            Format::Boolean => match truth(cell) {
                Some(truth) => return Ok(truth.into()),
                None => (self.number(cell, stored, ""), true),
            },
            &Format::Date { day_first, words_are_gaps } => {
                (date(cell, stored, day_first), words_are_gaps)
            }
        };
        let cause = match value {
            Ok(Some(value)) if value.abs() <= MAX_MAGNITUDE => return Ok(value),
            Ok(Some(value)) => format!("{value:e} is past the limit of {MAX_MAGNITUDE:e}"),
            Ok(None) if words_are_gaps || stored.is_none() && is_gap(cell) => return Ok(f64::NAN),
            Ok(None) => self.why_not(row),
            Err(cause) => cause,
        };
        fail!("{}: {cause}", self.sheet.locate(row.line, self.column))
    }

    /// The names of the categories that were read.
    pub fn categories(self) -> Vec<String> {
        let mut names = Vec::from_iter(self.codes);
        names.sort_unstable_by_key(|it| it.1);
        names.into_iter().map(|it| it.0).collect()
    }

    fn code(&mut self, cell: &str, has_case: bool) -> f64 {
        if is_gap(cell) {
            return f64::NAN;
        }
        let (name, next) = (category(cell, has_case), self.codes.len());
        match self.codes.get(&*name) {
            Some(&code) => code as f64,
            None if next > MAX_CATEGORIES => f64::NAN,
            None => *self.codes.entry(name.into()).or_insert(next) as f64,
        }
    }

    /// `None` for a cell that is no number in this `unit`, and an error for one that could be two.
    fn number(&self, cell: &str, stored: Option<f64>, unit: &str) -> Result<Option<f64>, String> {
        if stored.is_some() {
            return Ok(stored);
        }
        let (quantity, other) = (Quantity::of(cell), self.mark.other());
        let fits = |value: &f64| match (quantity.unit, unit) {
            // A bare 12 could be 12% or 1200%.
            ("", "%") => value.abs() <= 1.0,
            (own, "") => own.is_empty() || is_currency(own),
            (own, _) => own.is_empty() || own == unit,
        };
        let with_other =
            || quantity.digits.contains(other.character()).then(|| quantity.value(other))?;
        match quantity.value(self.mark) {
            Some(large) if self.doubts_mark && with_other().is_some() => Err(format!(
                "`{cell}` could be {large} or {}; write thousands without a separator, and decimals with `{}`",
                with_other().unwrap_or_default(),
                self.mark.character()
            )),
            None if is_number(quantity.digits) => Err(format!(
                "`{}` is not a number; the table's other numbers have `{}` before their decimals",
                brief(cell),
                self.mark.character()
            )),
            value => Ok(value.filter(fits)),
        }
    }

    fn why_not(&self, row: &Record) -> String {
        let cell = &*row.shown(self.column.place);
        let has_number = is_quantity(cell) || is_number(Quantity::of(cell).digits);
        let advice = match &self.format {
            Format::Number { unit, .. } if has_number && unit.is_empty() => {
                "the column's other numbers have no unit or sign, so write it as in -12 or 345"
                    .into()
            }
            Format::Number { unit, .. } if has_number => {
                format!("the column's unit is `{unit}`")
            }
            _ if self.sheet.starts_with(row) => {
                "if that line is a header, name its columns with words".into()
            }
            _ if self.is_target => {
                format!("mend it or, if the column holds classes, train with {TASK:#}classify")
            }
            _ => format!("mend it, leave the cell empty, or {IGNORE} the column in training"),
        };
        let kind = if matches!(self.format, Format::Date { .. }) { "date" } else { "number" };
        format!("`{}` is not a {kind}; {advice}", brief(cell))
    }
}

/// As [`CellReader::number`], for a date.
fn date(cell: &str, stored: Option<f64>, day_first: Option<bool>) -> Result<Option<f64>, String> {
    let Some([by_day, by_month]) = dates::parse(cell).filter(|_| stored.is_none()) else {
        return Ok(stored.or_else(|| cell.parse().ok()).and_then(dates::compact));
    };
    match day_first {
        Some(true) => Ok(by_day),
        Some(false) => Ok(by_month),
        None if by_day == by_month => Ok(by_day),
        None => Err(format!(
            "`{cell}` could have its day or its month first, and no other date settles it; write dates \
             as year-month-day or, if these are none, {IGNORE} the column"
        )),
    }
}

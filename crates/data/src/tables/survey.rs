//! What kind of values a column holds. That depends on all its cells, so they are surveyed before any is read.

use std::borrow::Cow;
use std::collections::HashSet;

use xxhash_rust::xxh3::xxh3_64;

use super::dates;
use super::number::{Mark, Quantity, is_currency, is_gap, truth};
use super::record::{Record, brief};
use super::schema::{Format, Unfit};

pub(super) const MARKS: [Mark; 2] = [Mark::Point, Mark::Comma];
/// More different texts than these are no categories.
pub(super) const MAX_CATEGORIES: usize = 1 << 20;
/// So few different values may be codes, even if most are numbers or dates.
const FEW: usize = 12;
/// Up to one in so many cells that are unlike the others are slips, and past that they are meant.
const CELLS_PER_SLIP: usize = 100;
/// A word that recurs so often among numbers stands for a gap.
const LEAST_GAP_WORDS: usize = 3;

/// A cell with its line.
pub(super) type Example = Option<(u64, String)>;

/// The counts of one column's cells.
#[derive(Default)]
pub(super) struct Survey {
    /// Those that are no gaps.
    known: usize,
    /// Numbers with no unit, and those of them that are 0 or 1, or that spell a date.
    bare: usize,
    bits: usize,
    compact_dates: usize,
    /// The first unit that was met, and the numbers that have it.
    unit: String,
    with_unit: usize,
    has_fractions: bool,
    dates: usize,
    /// The words for no and for yes, and the single letters among them.
    truths: [usize; 2],
    letters: HashSet<u8>,
    /// The hashes of different numbers and dates, and of different texts as categories.
    values: HashSet<u64>,
    texts: HashSet<u64>,
    /// The first cell that is neither a number nor a date, and the cells that equal it.
    pub first_text: Example,
    first_texts: usize,
    /// For each of [`MARKS`], the cells that can be read only with it, and whether any number has it.
    pub proofs: [usize; 2],
    pub has_mark: [bool; 2],
    /// The first date that can only be day-first, and the first that can only be month-first.
    pub orders: [Example; 2],
}

impl Survey {
    pub fn observe(&mut self, row: &Record, place: usize) {
        let cell = row.cell(place);
        let example = || Some((row.line, brief(cell)));
        if let Some(number) = row.number(place) {
            self.observe_number(number, "");
        } else if let Some((number, unit)) = self.read_number(cell) {
            self.observe_number(number, unit);
            if !unit.is_empty() {
                self.observe_text(cell);
            }
        } else if is_gap(cell) {
            return;
        } else if let Some(readings) = dates::parse(cell) {
            self.dates += 1;
            self.observe_value(xxh3_64(cell.as_bytes()));
            if let Some(other) = readings.iter().position(Option::is_none) {
                self.orders[1 - other] = self.orders[1 - other].take().or_else(example);
            }
        } else {
            if let Some(truth) = truth(cell) {
                self.truths[usize::from(truth)] += 1;
                self.letters.extend(
                    cell.bytes().filter(|_| cell.len() == 1).map(|it| it.to_ascii_lowercase()),
                );
            }
            self.observe_text(cell);
            self.first_text = self.first_text.take().or_else(example);
            self.first_texts +=
                usize::from(self.first_text.as_ref().is_some_and(|it| it.1 == cell));
        }
        self.known += 1;
    }

    fn read_number<'a>(&mut self, cell: &'a str) -> Option<(f64, &'a str)> {
        let quantity = Quantity::of(cell);
        let has_mark = MARKS.map(|mark| quantity.digits.contains(mark.character()));
        let with_point = quantity.value(Mark::Point);
        let with_comma =
            if has_mark == [false; 2] { with_point } else { quantity.value(Mark::Comma) };
        let number = with_point.or(with_comma)?;
        // Where dollars and pounds are written first, a point comes before decimals.
        let is_english = cell.starts_with(['$', '£']) && with_point.is_some();
        self.proofs[0] += usize::from(with_comma.is_none() || is_english);
        self.proofs[1] += usize::from(with_point.is_none());
        self.has_mark = [0, 1].map(|at| self.has_mark[at] || has_mark[at]);
        Some((number, quantity.unit))
    }

    fn observe_number(&mut self, number: f64, unit: &str) {
        if unit.is_empty() {
            // Each count stops at the first number that settles the question.
            let is_date = self.compact_dates == self.bare && dates::compact(number).is_some();
            self.compact_dates += usize::from(is_date);
            self.bits += usize::from(number == 0.0 || number == 1.0);
            self.bare += 1;
        } else if self.with_unit == 0 || unit == self.unit {
            unit.clone_into(&mut self.unit);
            self.with_unit += 1;
        }
        self.has_fractions |= number.fract() != 0.0;
        self.observe_value(number.to_bits());
    }

    fn observe_value(&mut self, hash: u64) {
        // Among texts, each different number is a category too.
        let most = if self.texts.is_empty() || self.unit_counts() { FEW } else { MAX_CATEGORIES };
        if self.values.len() <= most {
            self.values.insert(hash);
        }
    }

    fn observe_text(&mut self, cell: &str) {
        if self.texts.len()
            <= if self.unit_counts() && self.first_text.is_none() { FEW } else { MAX_CATEGORIES }
        {
            self.texts.insert(xxh3_64(category(cell, false).as_bytes()));
        }
    }

    /// Whether its numbers have a unit, and are not codes such as `12A` or `4WD`.
    fn unit_counts(&self) -> bool {
        let is_sign = self.unit == "%" || is_currency(&self.unit);
        self.with_unit > self.bare && (is_sign || self.values.len() > FEW)
            || is_currency(&self.unit)
    }

    /// The format of a column that is known to hold numbers.
    pub fn as_numbers(&self) -> Format {
        let unit = if self.unit_counts() { self.unit.clone() } else { String::new() };
        Format::Number { unit, words_are_gaps: false }
    }

    /// Whether most cells are numbers or dates, so that the others could be a surprise.
    pub fn is_mostly_values(&self) -> bool {
        2 * self.numbers().max(self.dates) > self.known
    }

    fn numbers(&self) -> usize {
        self.bare + if self.unit_counts() { self.with_unit } else { 0 }
    }

    /// What the column holds, or why it is no input.
    pub fn format(&self) -> Result<Format, Unfit> {
        let (known, numbers, is_varied) = (self.known, self.numbers(), self.values.len() > FEW);
        let words = self.truths[0] + self.truths[1];
        let is_pair = |pair: &[u8; 2]| self.letters.iter().all(|it| pair.contains(it));
        let has_both = self.texts.len() + self.values.len() > 1 && !self.truths.contains(&0);
        let others = known - numbers.max(self.dates);
        let distinct =
            self.texts.len() + if self.with_unit > self.bare { 0 } else { self.values.len() };
        let hardly_recur = distinct > MAX_CATEGORIES || distinct > FEW && 2 * distinct > known;
        let are_gaps = others == self.first_texts && others >= LEAST_GAP_WORDS;
        let are_slips = others <= (known / CELLS_PER_SLIP).max(1);
        let values = |words_are_gaps| match self.as_numbers() {
            Format::Number { unit, .. } if numbers >= self.dates => {
                Format::Number { unit, words_are_gaps }
            }
            _ => Format::Date { day_first: None, words_are_gaps },
        };
        let is_quantity = is_varied || self.has_fractions || self.dates > numbers && others <= 1;
        Ok(match () {
            _ if known == 0 => return Err(Unfit::Empty),
            _ if self.bits == known => Format::Boolean,
            _ if self.bits + words == known && has_both && (is_pair(b"yn") || is_pair(b"tf")) => {
                Format::Boolean
            }
            _ if self.compact_dates == known && is_varied => {
                Format::Date { day_first: None, words_are_gaps: false }
            }
            _ if others == 0 => values(false),
            _ if is_varied && are_gaps => values(true),
            _ if is_quantity && are_slips && self.is_mostly_values() => values(false),
            _ if is_varied
                && self.is_mostly_values()
                && (self.dates > numbers || hardly_recur && self.has_fractions) =>
            {
                values(true)
            }
            _ if hardly_recur => return Err(Unfit::Text),
            // In `AA`, `Aa` and `aa`, nothing else tells the categories apart.
            _ => Format::Category {
                has_case: distinct == 1 && self.first_texts < known && self.values.is_empty(),
            },
        })
    }
}

/// The name of a cell's category, whatever its letter case and spaces.
pub(super) fn category(cell: &str, has_case: bool) -> Cow<'_, str> {
    // A column of whole numbers with a gap in it is saved as floats.
    let whole = cell.strip_suffix(".0").filter(|it| it.bytes().all(|it| it.is_ascii_digit()));
    let cell = whole.unwrap_or(cell);
    if cell.bytes().all(|it| it.is_ascii_graphic() && !it.is_ascii_uppercase()) {
        return cell.into();
    }
    let mut name = String::with_capacity(cell.len());
    for word in cell.split_whitespace() {
        name.extend([if name.is_empty() { "" } else { " " }, word]);
    }
    if has_case { name.into() } else { name.to_lowercase().into() }
}

//! What kind of values a column holds. That depends on all its cells, so they are surveyed before any is read.
//! No count depends on the order of the rows.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::dates;
use super::number::{Mark, Quantity, is_currency, is_gap, truth};
use super::record::{Record, brief};
use super::schema::{Format, Unfit};

/// More different texts than these are no categories.
pub(super) const MAX_CATEGORIES: usize = 1 << 20;
/// So few different values may be codes, even if most are numbers or dates.
const FEW: usize = 12;
/// Different numbers and dates are counted up to here. More are surely no codes.
const MANY: usize = 2000;
/// Up to one in so many cells that are unlike the others are slips, and past that they are meant.
const CELLS_PER_SLIP: usize = 100;
/// Words among numbers stand for gaps if they occur so often, on average.
const LEAST_CELLS_OF_A_GAP_WORD: usize = 3;
const MOST_UNITS: usize = 64;

/// A cell with its line.
pub(super) type Example = Option<(u64, String)>;

/// What a column's numbers say for one decimal mark.
#[derive(Clone, Copy, Default)]
pub(super) struct MarkEvidence {
    /// The cells that can be read only with it.
    pub proofs: usize,
    /// Whether any number has it.
    pub is_seen: bool,
    /// Whether one of the proofs has the other mark between its thousands.
    pub parts_thousands: bool,
}

/// The counts of one column's cells.
#[derive(Default)]
pub(super) struct Survey {
    /// Those that are no gaps.
    known: usize,
    /// Numbers with no unit, and those of them that are 0 or 1, or that spell a date.
    bare: usize,
    bits: usize,
    compact_dates: usize,
    /// The numbers with each unit, and the first of them.
    units: BTreeMap<String, (usize, Example)>,
    has_fractions: bool,
    dates: usize,
    /// The cells that are neither numbers nor dates, and the first of them.
    words: usize,
    first_word: Example,
    /// The words for no and for yes.
    truths: [usize; 2],
    /// The words of one or two letters as they are spelt, and their cells.
    short_words: HashSet<[u8; 2]>,
    short_cells: usize,
    /// The hashes of different numbers and dates, and of different words as categories.
    values: HashSet<u64>,
    texts: HashSet<u64>,
    point: MarkEvidence,
    comma: MarkEvidence,
    /// The first date that can only be day-first, and the first that can only be month-first.
    pub day_first: Example,
    pub month_first: Example,
}

impl Survey {
    pub fn observe(&mut self, row: &Record, place: usize) {
        let cell = row.cell(place);
        let example = || Some((row.line, brief(cell)));
        if let Some((number, unit)) =
            row.number(place).map(|it| (it, "")).or_else(|| self.read_number(cell))
        {
            self.observe_number(number, unit, example);
        } else if is_gap(cell) {
            return;
        } else if let Some([by_day, by_month]) = dates::parse(cell) {
            self.dates += 1;
            self.observe_value(|| xxh3_64(cell.as_bytes()));
            self.day_first = self.day_first.take().or_else(|| by_month.is_none().then(example)?);
            self.month_first =
                self.month_first.take().or_else(|| by_day.is_none().then(example)?);
        } else {
            self.observe_word(cell);
            self.first_word = self.first_word.take().or_else(example);
        }
        self.known += 1;
    }

    fn read_number<'a>(&mut self, cell: &'a str) -> Option<(f64, &'a str)> {
        let quantity = Quantity::of(cell);
        let (has_point, has_comma) = (quantity.digits.contains('.'), quantity.digits.contains(','));
        let with_point = quantity.value(Mark::Point);
        let with_comma =
            if has_point || has_comma { quantity.value(Mark::Comma) } else { with_point };
        let number = with_point.or(with_comma)?;
        // Where dollars and pounds are written first, a point comes before decimals.
        let is_english = cell.starts_with(['$', '£']) && with_point.is_some();
        for (evidence, is_proof, has_own, has_other) in [
            (&mut self.point, with_comma.is_none() || is_english, has_point, has_comma),
            (&mut self.comma, with_point.is_none(), has_comma, has_point),
        ] {
            evidence.proofs += usize::from(is_proof);
            evidence.is_seen |= has_own;
            evidence.parts_thousands |= is_proof && has_other;
        }
        Some((number, quantity.unit))
    }

    fn observe_number(&mut self, number: f64, unit: &str, example: impl FnOnce() -> Example) {
        if unit.is_empty() {
            // The first number that is no date settles that question.
            let is_date = self.compact_dates == self.bare && dates::compact(number).is_some();
            self.compact_dates += usize::from(is_date);
            self.bits += usize::from(number == 0.0 || number == 1.0);
            self.bare += 1;
        } else if let Some((count, _)) = self.units.get_mut(unit) {
            *count += 1;
        } else if self.units.len() < MOST_UNITS {
            self.units.insert(unit.into(), (1, example()));
        }
        self.has_fractions |= number.fract() != 0.0;
        self.observe_value(|| xxh3_64_with_seed(unit.as_bytes(), number.to_bits()));
    }

    fn observe_value(&mut self, hash: impl FnOnce() -> u64) {
        if self.values.len() <= MANY {
            self.values.insert(hash());
        }
    }

    fn observe_word(&mut self, cell: &str) {
        self.words += 1;
        if let Some(truth) = truth(cell) {
            self.truths[usize::from(truth)] += 1;
        }
        if let &[first, ref rest @ ..] = cell.as_bytes()
            && rest.len() < 2
        {
            self.short_words.insert([first, rest.first().copied().unwrap_or(0)]);
            self.short_cells += 1;
        }
        if self.texts.len() <= MAX_CATEGORIES {
            self.texts.insert(xxh3_64(category(cell, false).as_bytes()));
        }
    }

    pub fn evidence(&self, mark: Mark) -> MarkEvidence {
        if mark == Mark::Point { self.point } else { self.comma }
    }

    /// The unit that most numbers have, with their count. A currency may be left off any.
    fn unit(&self) -> Option<(&str, usize)> {
        let (unit, &(count, _)) = self.units.iter().max_by_key(|it| it.1.0)?;
        (count > self.bare || is_currency(unit)).then_some((unit, count))
    }

    /// The cells that are numbers. A few different ones with letters, such as `4WD`, are codes.
    pub fn numbers(&self) -> usize {
        let is_sign = |unit: &str| unit == "%" || is_currency(unit);
        self.bare + self.unit().filter(|it| is_sign(it.0) || self.is_varied()).map_or(0, |it| it.1)
    }

    fn is_varied(&self) -> bool {
        self.values.len() > FEW
    }

    /// The format of a column that is known to hold numbers.
    pub fn as_numbers(&self, words_are_gaps: bool) -> Format {
        Format::Number { unit: self.unit().map_or("", |it| it.0).into(), words_are_gaps }
    }

    /// A cell that is unlike the others, if those are mostly numbers or dates.
    pub fn stranger(&self) -> Option<&(u64, String)> {
        let own = self.unit().map(|it| it.0);
        let of_other_unit =
            self.units.iter().find(|it| Some(&it.0[..]) != own).and_then(|it| it.1.1.as_ref());
        self.first_word.as_ref().or(of_other_unit)
    }

    pub fn is_mostly_values(&self) -> bool {
        2 * self.numbers().max(self.dates) > self.known
    }

    /// What the column holds, or why it is no input.
    pub fn format(&self) -> Result<Format, Unfit> {
        if self.known == 0 {
            Err(Unfit::Empty)
        } else if self.is_boolean() {
            Ok(Format::Boolean)
        } else if self.compact_dates == self.known && self.is_varied() {
            Ok(Format::Date { day_first: None, words_are_gaps: false })
        } else if let Some(words_are_gaps) = self.words_among_values() {
            let date = Format::Date { day_first: None, words_are_gaps };
            Ok(if self.numbers() >= self.dates { self.as_numbers(words_are_gaps) } else { date })
        } else if self.hardly_recur() {
            Err(Unfit::Text)
        } else {
            Ok(Format::Category { has_case: self.has_case() })
        }
    }

    fn is_boolean(&self) -> bool {
        let letters =
            || self.short_words.iter().filter(|it| it[1] == 0).map(|it| it[0].to_ascii_lowercase());
        // `T`, `N` and `F` together are three categories.
        let are_a_pair = [b"yn", b"tf"].iter().any(|pair| letters().all(|it| pair.contains(&it)));
        let [no, yes] = self.truths;
        self.bits == self.known
            || self.bits + no + yes == self.known && no > 0 && yes > 0 && are_a_pair
    }

    /// For a column of numbers or dates, whether its other cells are gaps. If not, any are slips.
    fn words_among_values(&self) -> Option<bool> {
        let values = self.numbers().max(self.dates);
        let (others, are_dates) = (self.known - values, self.dates > self.numbers());
        let are_spread =
            self.values.len() > MANY || self.is_varied() && 2 * self.values.len() > values;
        let has_gap_words = others == self.words
            && self.words >= LEAST_CELLS_OF_A_GAP_WORD * self.texts.len()
            && (self.texts.len() == 1 && self.is_varied() || self.texts.len() <= FEW && are_spread);
        let could_be_slips = others <= (self.known / CELLS_PER_SLIP).max(1)
            && (self.is_varied() || self.has_fractions || are_dates);
        let are_measurements = are_dates && self.is_varied() || are_spread && self.has_fractions;
        match others {
            0 => Some(false),
            _ if has_gap_words => Some(true),
            _ if !self.is_mostly_values() => None,
            _ if could_be_slips => Some(false),
            _ => are_measurements.then_some(true),
        }
    }

    fn hardly_recur(&self) -> bool {
        let values =
            if self.values.len() > MANY { self.known - self.words } else { self.values.len() };
        let distinct = self.texts.len() + values;
        distinct > MAX_CATEGORIES || distinct > FEW && 2 * distinct > self.known
    }

    /// Whether letter case is what tells its words apart, as in `a` and `A`, or `AA`, `Aa` and `aa`.
    fn has_case(&self) -> bool {
        let (spellings, words) = (self.short_words.len(), self.texts.len());
        self.short_cells == self.known && (spellings >= 3 * words || words == 1 && spellings > 1)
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

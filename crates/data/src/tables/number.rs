//! What a cell spells: a number with a decimal point or comma and perhaps a unit, a truth, or a gap.

use std::sync::LazyLock;

/// What spreadsheets write where a formula has failed. They start like comments.
pub(super) const FORMULA_ERRORS: [&str; 7] =
    ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"];
const MISSING: [&str; 10] = ["", "na", "n/a", "nan", "null", "none", "inf", "-inf", "?", "-"];
/// The gaps of pandas, R, SQL and statistics packages. `none`, `inf` and `-` can be classes.
const NO_CLASS: [&str; 14] =
    ["", "na", "n/a", "n.a.", "<na>", "nan", "null", "(null)", "\\N", "?", "??", "???", ".", "--"];

/// Further gaps of an input. Taking a category for a gap loses little, as a model sees gaps too.
const NO_VALUE: &str = "+inf|infinity|-infinity|nat|<null>|nil|missing|unknown|undefined|not available|\
                        not applicable|n.a|n/d|n.d.|#na|..|...|---|–|—|(blank)|(missing)|#spill!|#calc!";
/// No and yes, with the words of spreadsheets in some other languages.
const TRUTHS: [&str; 2] =
    ["false|no|f|n|falsch|faux|falso", "true|yes|t|y|wahr|vrai|verdadero|vero"];
const CURRENCIES: [char; 7] = ['$', '€', '£', '¥', '₹', '₩', '₽'];
const MAGNITUDES: [(&str, f64); 4] = [("k", 1e3), ("K", 1e3), ("M", 1e6), ("B", 1e9)];
const LONGEST_UNIT: usize = 12;

/// What comes before a number's decimals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    Point,
    Comma,
}

impl Mark {
    pub fn character(self) -> char {
        if self == Self::Point { '.' } else { ',' }
    }

    pub fn other(self) -> Self {
        if self == Self::Point { Self::Comma } else { Self::Point }
    }

    /// The finite number in `cell`. The other mark, a space or an apostrophe may part thousands.
    pub fn parse(self, cell: &str) -> Option<f64> {
        let plain =
            (self == Self::Point || !cell.contains('.')).then(|| cell.parse().ok()).flatten();
        plain.or_else(|| self.parse_formatted(cell)).filter(|value: &f64| value.is_finite())
    }

    fn parse_formatted(self, cell: &str) -> Option<f64> {
        let (sign, unsigned) = match cell.strip_prefix(['-', '−']) {
            Some(rest) => ("-", rest),
            None => ("+", cell.strip_prefix('+').unwrap_or(cell)),
        };
        if !unsigned.starts_with(|it: char| it.is_ascii_digit() || it == self.character()) {
            return None;
        }
        let (whole, decimals) = match unsigned.split_once(self.character()) {
            Some((whole, decimals)) => (whole, Some(decimals)),
            None => (unsigned, None),
        };
        let separators = [self.other().character(), ' ', '\'', '’'];
        let is_group = |(place, group): (usize, &str)| {
            let fits = match place {
                0 => (1..=3).contains(&group.len()) && !group.starts_with('0'),
                _ => group.len() == 3,
            };
            fits && group.bytes().all(|byte| byte.is_ascii_digit())
        };
        if whole.contains(separators) && !whole.split(separators).enumerate().all(is_group) {
            return None;
        }
        let mut plain = String::with_capacity(cell.len() + 1);
        plain.extend([sign].into_iter().chain(whole.split(separators)));
        plain.extend(decimals.into_iter().flat_map(|decimals| [".", decimals]));
        plain.parse().ok()
    }
}

/// A cell such as `-$1,200`, `12 %`, `70kg`, or an accountant's `(3.50)`.
#[derive(Clone, Copy)]
pub(super) struct Quantity<'a> {
    pub digits: &'a str,
    /// Empty for a bare number.
    pub unit: &'a str,
    is_negative: bool,
    /// That of a `K`, `M` or `B` right after the digits, or else 1.
    factor: f64,
}

impl<'a> Quantity<'a> {
    /// Sets any unit apart. The digits may yet be no number.
    pub fn of(cell: &'a str) -> Self {
        let mut quantity = Self { digits: cell, unit: "", is_negative: false, factor: 1.0 };
        let is_digit = |it: char| it.is_ascii_digit();
        if cell.starts_with(is_digit) && cell.ends_with(is_digit) {
            return quantity;
        }
        quantity.take_brackets();
        let before = quantity.digits.trim_end_matches(|it| !is_digit(it));
        let magnitude = MAGNITUDES.iter().find(|it| it.0 == &quantity.digits[before.len()..]);
        if let Some(&(_, factor)) = magnitude {
            (quantity.digits, quantity.factor) = (before, factor);
        }
        let unsigned = quantity.digits.trim_start_matches(['-', '−']);
        let after = quantity.digits[before.len()..].trim();
        let is_of_a_unit =
            |it: char| it.is_alphanumeric() || "%°/".contains(it) || CURRENCIES.contains(&it);
        if let Some(rest) = unsigned.strip_prefix(CURRENCIES) {
            quantity.is_negative |= unsigned.len() < quantity.digits.len();
            (quantity.unit, quantity.digits) =
                (&unsigned[..unsigned.len() - rest.len()], rest.trim());
            quantity.take_brackets();
        } else if after.len() <= LONGEST_UNIT && after.chars().all(is_of_a_unit) {
            // `1 year` and `2 years` have one unit.
            let singular = after.strip_suffix('s').filter(|it| it.len() > 1 && !it.contains('/'));
            (quantity.unit, quantity.digits) = (singular.unwrap_or(after), before);
        }
        quantity
    }

    fn take_brackets(&mut self) {
        if let Some(inner) = self.digits.strip_prefix('(').and_then(|it| it.strip_suffix(')')) {
            (self.digits, self.is_negative) = (inner.trim(), true);
        }
    }

    /// A percentage is a fraction, as in a spreadsheet.
    pub fn value(self, mark: Mark) -> Option<f64> {
        let value =
            mark.parse(self.digits)? * self.factor / if self.unit == "%" { 100.0 } else { 1.0 };
        Some(if self.is_negative { -value } else { value })
    }
}

pub(super) fn is_currency(unit: &str) -> bool {
    unit.strip_prefix(CURRENCIES) == Some("")
}

/// The number in `cell`, with a point if that gives one and else with a comma.
pub(super) fn either_number(cell: &str) -> Option<f64> {
    Mark::Point.parse(cell).or_else(|| Mark::Comma.parse(cell))
}

/// Whether `cell` is a number with either mark.
pub(crate) fn is_number(cell: &str) -> bool {
    either_number(cell).is_some()
}

/// Whether `cell` stands for a class that is not known. `Na` is sodium.
pub(crate) fn names_no_class(cell: &str) -> bool {
    cell != "Na" && NO_CLASS.iter().chain(&FORMULA_ERRORS).any(|it| it.eq_ignore_ascii_case(cell))
}

/// Whether `cell` stands for a value that is not known.
pub(crate) fn is_missing(cell: &str) -> bool {
    MISSING.iter().chain(&FORMULA_ERRORS).any(|it| it.eq_ignore_ascii_case(cell))
}

/// Whether an input's `cell` has no value, in any spelling.
pub(super) fn is_gap(cell: &str) -> bool {
    static GAPS: LazyLock<Words> = LazyLock::new(|| {
        Words::new(
            MISSING.into_iter().chain(NO_CLASS).chain(FORMULA_ERRORS).chain(NO_VALUE.split('|')),
        )
    });
    cell != "Na" && GAPS.has(cell)
}

/// What a word for yes or no says.
pub(super) fn truth(cell: &str) -> Option<bool> {
    static WORDS: LazyLock<[Words; 2]> =
        LazyLock::new(|| TRUTHS.map(|it| Words::new(it.split('|'))));
    WORDS.iter().position(|words| words.has(cell)).map(|it| it == 1)
}

/// Words in any letter case, by their length, as every cell of a large table is looked up.
struct Words(Vec<Vec<&'static str>>);

impl Words {
    fn new(words: impl Iterator<Item = &'static str>) -> Self {
        let mut by_length = Vec::new();
        for word in words {
            by_length.resize(by_length.len().max(word.len() + 1), Vec::new());
            by_length[word.len()].push(word);
        }
        Self(by_length)
    }

    fn has(&self, cell: &str) -> bool {
        self.0
            .get(cell.len())
            .is_some_and(|words| words.iter().any(|it| it.eq_ignore_ascii_case(cell)))
    }
}

/// Whether `cell` is meant as a number, if perhaps with a sign such as `$` or `%`, or a unit.
pub(super) fn is_quantity(cell: &str) -> bool {
    let bare = cell.trim_matches(|it: char| !it.is_alphanumeric());
    let has_decimals_and_unit = || {
        let digits = bare.trim_end_matches(|it: char| !it.is_ascii_digit());
        digits.contains(['.', ',']) && is_number(digits)
    };
    is_number(bare) || has_decimals_and_unit()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_set_apart_from_its_number() {
        for (cell, value, unit) in [
            ("-$1,200.5", Some(-1200.5), "$"),
            ("$ (3.50)", Some(-3.5), "$"),
            ("(3.50)", Some(-3.5), ""),
            ("-7 €", Some(-7.0), "€"),
            ("12.5%", Some(0.125), "%"),
            ("70km/h", Some(70.0), "km/h"),
            ("$1.5M", Some(1.5e6), "$"),
            ("2 years", Some(2.0), "year"),
            ("5.", Some(5.0), ""),
            ("3+", None, ""),
            ("P17", None, ""),
        ] {
            let quantity = Quantity::of(cell);
            assert_eq!((quantity.value(Mark::Point), quantity.unit), (value, unit), "{cell}");
        }
    }

    #[test]
    fn each_mark_reads_only_its_own_spellings() {
        for (cell, point, comma) in [
            ("-12", Some(-12.0), Some(-12.0)),
            ("1.5e3", Some(1500.0), None),
            ("−1,5E-1", None, Some(-0.15)),
            (",5", None, Some(0.5)),
            ("1,234", Some(1234.0), Some(1.234)),
            ("0.234", Some(0.234), None),
            ("1,234,567.5", Some(1_234_567.5), None),
            ("1 234,5", None, Some(1234.5)),
            ("1.2.3", None, None),
            ("1,23.4", None, None),
            ("--1", None, None),
            ("1e999", None, None),
            ("NaN", None, None),
            (",", None, None),
        ] {
            assert_eq!(
                [Mark::Point.parse(cell), Mark::Comma.parse(cell)],
                [point, comma],
                "{cell}"
            );
        }
    }
}

//! Numbers with a decimal point or a decimal comma.

/// What spreadsheets write where a formula has failed. They start like comments.
pub(super) const FORMULA_ERRORS: [&str; 7] =
    ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"];
const MISSING: [&str; 10] = ["", "na", "n/a", "nan", "null", "none", "inf", "-inf", "?", "-"];
/// The gaps of pandas, R, SQL and statistics packages. `none`, `inf` and `-` can be classes.
const NO_CLASS: [&str; 14] =
    ["", "na", "n/a", "n.a.", "<na>", "nan", "null", "(null)", "\\N", "?", "??", "???", ".", "--"];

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
        let plain = cell.parse().ok().filter(|_| self == Self::Point || !cell.contains('.'));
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

//! What a sheet's cells mean. That depends on whole columns, so they are surveyed first.

use std::collections::{BTreeSet, HashMap};

use unicode_normalization::UnicodeNormalization;

use super::number::{Mark, is_missing, is_number, is_quantity};
use super::records::Record;
use super::sheet::{Column, Sheet};
use crate::error::{Cause, fail};

const MAX_CELLS: usize = 100_000_000;
const MAX_CLASSES: usize = 10_000;
/// Sums of squares of such numbers stay finite.
const MAX_MAGNITUDE: f64 = 1e100;

/// Reads the numbers of a sheet with the decimal mark that its cells show.
pub(super) struct Numbers<'a> {
    sheet: &'a Sheet,
    pub mark: Mark,
    /// Whether some cell can be read only with that mark.
    is_proven: bool,
    /// For each place in a record, whether a cell there has the mark.
    has_decimals: Vec<bool>,
}

impl<'a> Numbers<'a> {
    pub fn survey(sheet: &'a Sheet, columns: &[&Column]) -> Result<Self, Cause> {
        const MARKS: [Mark; 2] = [Mark::Point, Mark::Comma];
        let places = sheet.columns.last().map_or(0, |last| last.place + 1);
        let (mut proofs, mut seen) = ([0usize; 2], [vec![false; places], vec![false; places]]);
        for (rows, row) in (1..).zip(sheet.rows()) {
            let row = row?;
            if rows * sheet.columns.len() > MAX_CELLS {
                fail!("by line {} it has over {MAX_CELLS} cells, which is the limit", row.line);
            }
            for column in columns {
                let cell = row.cell(column.place);
                for (at, mark) in MARKS.into_iter().enumerate() {
                    seen[at][column.place] |= cell.contains(mark.character());
                }
                match MARKS.map(|mark| mark.parse(cell).is_some()) {
                    [true, false] => proofs[0] += 1,
                    [false, true] => proofs[1] += 1,
                    _ => {}
                }
            }
        }
        let usual = usize::from(sheet.records.delimiter == b';');
        let at = if proofs[1 - usual] > proofs[usual] { 1 - usual } else { usual };
        let has_decimals = std::mem::take(&mut seen[at]);
        Ok(Self { sheet, mark: MARKS[at], is_proven: proofs[at] > 0, has_decimals })
    }

    pub fn read(&self, row: &Record, column: &Column) -> Result<f64, Cause> {
        let (cell, other) = (row.cell(column.place), self.mark.other());
        let in_doubt = cell.contains(other.character())
            && (!self.is_proven || self.has_decimals[column.place]);
        let cause = match (self.mark.parse(cell), in_doubt.then(|| other.parse(cell)).flatten()) {
            (Some(large), Some(small)) => format!(
                "`{cell}` could be {large} or {small}; write thousands without a separator, and \
                 decimals with `{}`",
                self.mark.character()
            ),
            (Some(value), _) if value.abs() <= MAX_MAGNITUDE => return Ok(value),
            (Some(_), _) => format!("`{}` is past the limit of {MAX_MAGNITUDE:e}", brief(cell)),
            _ => self.why_not(row, cell),
        };
        fail!("{}: {cause}", self.sheet.locate(row, column))
    }

    fn why_not(&self, row: &Record, cell: &str) -> String {
        let (shown, mark) = (brief(cell), self.mark.character());
        let advice = if cell.is_empty() {
            return "the cell is empty; fill it in, or remove the row".into();
        } else if is_missing(cell) {
            "fill in a value, or remove the row"
        } else if is_number(cell) {
            &format!("the table's other numbers have `{mark}` before their decimals")
        } else if is_quantity(cell) {
            "write it as in -12 or 345, with no unit, brackets, % or $"
        } else if self.sheet.starts_with(row) {
            "only the --target may be text, and a header must have no number for a name"
        } else {
            "only the --target may be text, and then in most of its rows"
        };
        format!("`{shown}` is not a number; {advice}")
    }
}

/// The texts in the column `target`, or none if most of its cells are numbers.
pub(super) fn find_classes(sheet: &Sheet, target: &Column) -> Result<Vec<String>, Cause> {
    let (mut classes, mut numbers, mut texts, mut rows) = (BTreeSet::new(), 0, 0, 0);
    for row in sheet.rows() {
        let row = row?;
        let cell = row.cell(target.place);
        let is_numeric = is_quantity(cell);
        numbers += usize::from(is_numeric);
        texts += usize::from(!is_numeric && !is_missing(cell));
        rows += 1;
        if classes.len() <= MAX_CLASSES && !cell.is_empty() && !classes.contains(cell) {
            classes.insert(cell.to_owned());
        }
    }
    let name = &target.name;
    match classes.len() {
        _ if texts <= numbers => Ok(Vec::new()),
        1 => fail!("the target, column `{name}`, has only one class; choose another --target"),
        count if count > MAX_CLASSES => {
            fail!("the target, column `{name}`, has over {MAX_CLASSES} classes, which is the limit")
        }
        count if count > 5 && 2 * count > rows => fail!(
            "the target, column `{name}`, has {count} different texts in {rows} rows, so they \
             are no classes; write it as plain numbers, or choose another --target"
        ),
        _ => Ok(classes.into_iter().collect()),
    }
}

/// A note on classes that may be one, typed in two ways. They stay apart, as `a` and `A` can be two.
pub(super) fn note_lookalikes(classes: &[String]) -> Option<String> {
    let mut firsts = HashMap::new();
    let mut pairs = classes.iter().filter_map(|class| {
        let plain = class.nfkc().flat_map(char::to_lowercase);
        let plain: String = plain.filter(|&it| !it.is_whitespace() && it != '.').collect();
        Some((firsts.insert(plain, class)?, class))
    });
    let (first, second) = pairs.next()?;
    let more = match pairs.count() {
        0 => String::new(),
        count => format!(", as are {count} more that look alike"),
    };
    Some(format!(
        "`{}` and `{}` are taken for two classes{more}; if they are one, spell them the same",
        brief(first),
        brief(second)
    ))
}

/// The place of a cell's text among the sorted `classes`.
pub(super) fn read_class(
    sheet: &Sheet,
    row: &Record,
    column: &Column,
    classes: &[String],
) -> Result<usize, Cause> {
    let cell = row.cell(column.place);
    classes.binary_search_by(|class| class.as_str().cmp(cell)).map_err(|_| {
        let cause = match cell {
            "" => "the cell is empty; fill it in, or remove the row".into(),
            _ => format!("the model has no class `{}`", brief(cell)),
        };
        Cause(format!("{}: {cause}", sheet.locate(row, column)))
    })
}

fn brief(cell: &str) -> String {
    cell.char_indices().nth(40).map_or(cell.into(), |(end, _)| format!("{}...", &cell[..end]))
}

//! What numbers a sheet's cells hold. That depends on whole columns, so they are surveyed first.

use super::number::{Mark, is_missing, is_number, is_quantity};
use super::row::Row;
use super::sheet::{Column, Content, Sheet};
use crate::error::{Cause, fail};
use crate::spelling::{IGNORE, TARGET, TASK};

pub(super) const MAX_CELLS: usize = 100_000_000;
/// Sums of squares of such numbers stay finite.
const MAX_MAGNITUDE: f64 = 1e100;

/// Reads the numbers of a sheet with the decimal mark that its cells show.
pub(super) struct Numbers<'a> {
    pub sheet: &'a Sheet,
    /// The place of the target in a record, if it is among the columns.
    target: Option<usize>,
    pub mark: Mark,
    /// Whether some cell can be read only with that mark.
    is_proven: bool,
    /// For each place in a record, whether a cell there has the mark.
    has_decimals: Vec<bool>,
}

impl<'a> Numbers<'a> {
    pub fn survey(
        sheet: &'a Sheet,
        inputs: &[&Column],
        target: Option<&Column>,
    ) -> Result<Self, Cause> {
        const MARKS: [Mark; 2] = [Mark::Point, Mark::Comma];
        let target_place = target.map(|column| column.place);
        let Content::File { records, .. } = &sheet.content else {
            // Numbers in memory have no mark, and a text among them is read as code would write it.
            let (mark, has_decimals) = (Mark::Point, Vec::new());
            return Ok(Self { sheet, target: target_place, mark, is_proven: false, has_decimals });
        };
        let places = sheet.columns.last().map_or(0, |last| last.place + 1);
        let (mut proofs, mut seen) = ([0usize; 2], [vec![false; places], vec![false; places]]);
        for (rows, row) in (1..).zip(sheet.rows()) {
            let row = row?;
            if rows * sheet.columns.len() > MAX_CELLS {
                fail!("by {row} it has over {MAX_CELLS} cells, which is the limit");
            }
            for column in inputs.iter().chain(&target) {
                let cell = &*row.cell(column.place);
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
        let usual = usize::from(records.delimiter == b';');
        let at = if proofs[1 - usual] > proofs[usual] { 1 - usual } else { usual };
        let has_decimals = std::mem::take(&mut seen[at]);
        Ok(Self {
            sheet,
            target: target_place,
            mark: MARKS[at],
            is_proven: proofs[at] > 0,
            has_decimals,
        })
    }

    pub fn read(&self, row: &Row, column: &Column) -> Result<f64, Cause> {
        if let Some(value) = row.number(column.place).filter(|it| it.abs() <= MAX_MAGNITUDE) {
            return Ok(value);
        }
        let (cell, other) = (&*row.cell(column.place), self.mark.other());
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
            _ => self.why_not(row, column),
        };
        fail!("{}: {cause}", self.sheet.locate(row, column))
    }

    fn why_not(&self, row: &Row, column: &Column) -> String {
        let cell = &*row.cell(column.place);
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
            &format!("only the {TARGET} may be text, and a header must have no number for a name")
        } else if self.target == Some(column.place) {
            &format!("mend it or, if the column holds classes, train with {TASK:#}classify")
        } else {
            &format!(
                "only the {TARGET} may be text, so mend it, or {IGNORE} the column in training"
            )
        };
        format!("`{shown}` is not a number; {advice}")
    }
}

pub(super) fn brief(cell: &str) -> String {
    cell.char_indices().nth(40).map_or(cell.into(), |(end, _)| format!("{}...", &cell[..end]))
}

//! Recognises the rows of a table that was saved again with fewer digits.
//!
//! Rows lie in the cells of a grid, and rounding moves one at most just over a cell's wall. A table
//! is recorded in a grid so fine that few of its rows have another so close.

use super::Table;
use crate::unseen::{Ledger, Mark};

/// The coarsest grid has about two to this many cells, over no more columns than that.
const BITS: usize = 40;
const MOST_BITS_OF_A_COLUMN: usize = 6;
/// Each level halves the cells' widths.
const LEVELS: u32 = 20;
/// Evenly spaced rows are far from each other, but not from new ones between them. So the grid that
/// is used is this many levels finer than one that tells them apart.
const MARGIN: u32 = 2;
/// Only the nearest walls are looked behind.
const MOST_WALLS: usize = 6;
/// The share of a table's rows that may find another.
pub(super) const MOST_BY_CHANCE: f64 = 0.01;
/// The rows that are tried for that share, and for the columns' scales.
const TRIALS: usize = 2000;
/// Puts the walls between round numbers.
const OFFSET: f64 = 0.381_966;

struct Grid<'a> {
    table: &'a Table,
    /// Those of level 0, for the inputs and then the target. Zero for a column that is left out.
    widths: &'a [f64],
    level: u32,
}

/// Adds the cells of `rows` to `ledger`, whose widths are those of the first table in it.
pub(super) fn record(table: &Table, rows: &[usize], ledger: &mut Ledger) {
    if rows.is_empty() {
        return;
    }
    if !fits(ledger, table) {
        ledger.grid = widths(table, rows);
    }
    let grid = |level| Grid { table, widths: &ledger.grid, level };
    let mut level = 0;
    while level + MARGIN < LEVELS {
        // Each try goes through all rows, so a grid that is far too coarse skips a level.
        match grid(level).crowded_share(rows) {
            0.5.. => level += 2,
            crowded if crowded > MOST_BY_CHANCE => level += 1,
            _ => break,
        }
    }
    let (widths, level) = (ledger.grid.clone(), LEVELS.min(level + MARGIN));
    let grid = Grid { table, widths: &widths, level };
    ledger.add(rows.iter().map(|&row| grid.cell(row)).chain([Mark::Level.of([level.into()])]));
}

/// Those of `rows` that may be rounded forms of rows in `ledger`, by their places in `rows`.
pub(super) fn near(table: &Table, rows: &[usize], ledger: &Ledger) -> Vec<usize> {
    let levels =
        (0..=LEVELS).filter(|&it| fits(ledger, table) && ledger.has(Mark::Level.of([it.into()])));
    let grids: Vec<_> = levels.map(|level| Grid { table, widths: &ledger.grid, level }).collect();
    let is_near = |row| grids.iter().flat_map(|it| it.around(row)).any(|cell| ledger.has(cell));
    (0..rows.len()).filter(|&at| is_near(rows[at])).collect()
}

fn fits(ledger: &Ledger, table: &Table) -> bool {
    ledger.grid.len() == table.schema.inputs.len() + 1
}

/// That of an input or, past those, of the target. Any place will do for a gap, which rounding does not move.
fn value(table: &Table, row: usize, column: usize) -> f64 {
    let value = table.inputs.get(column).map_or_else(|| table.targets[row], |it| it.key(row));
    if value.is_nan() { 0.0 } else { value }
}

impl Grid<'_> {
    /// The share of `rows` that have a different one around them.
    fn crowded_share(&self, rows: &[usize]) -> f64 {
        let mut cells: Vec<_> = rows.iter().map(|&row| (self.cell(row), row)).collect();
        cells.sort_unstable();
        let has_other = |cell: u64, row: usize| {
            let within = cells[cells.partition_point(|it| it.0 < cell)..].iter();
            // A few are enough, and a row may have very many equals.
            let mut within = within.take_while(|it| it.0 == cell).take(16);
            within.any(|it| self.places(it.1).ne(self.places(row)))
        };
        let tried = cells.iter().step_by(cells.len().div_ceil(TRIALS));
        let crowded =
            tried.clone().filter(|it| self.around(it.1).any(|cell| has_other(cell, it.1)));
        crowded.count() as f64 / tried.count() as f64
    }

    /// Each column that counts, with the row's place along it in cells.
    fn places(&self, row: usize) -> impl Iterator<Item = (u64, f64)> {
        let counted = self.widths.iter().enumerate().filter(|it| *it.1 > 0.0);
        let scale = f64::from(1 << self.level);
        counted.map(move |(at, width)| {
            (at as u64, value(self.table, row, at) * scale / width + OFFSET)
        })
    }

    fn term(&self, column: u64, place: f64) -> u64 {
        Mark::Cell.of([self.level.into(), column, place.floor() as i64 as u64])
    }

    /// A sum over the columns, so that a step over one wall changes one term.
    fn cell(&self, row: usize) -> u64 {
        let terms = self.places(row).map(|(column, place)| self.term(column, place));
        terms.fold(0, u64::wrapping_add)
    }

    /// The row's cell, and those that rounding may have moved it from.
    fn around(&self, row: usize) -> impl Iterator<Item = u64> + use<> {
        let wall = |(column, place): (u64, f64)| {
            let (wall, own) = (place.round(), self.term(column, place));
            let behind = self.term(column, if place < wall { wall } else { wall - 1.0 });
            ((place - wall).abs(), behind.wrapping_sub(own))
        };
        let mut walls: Vec<_> = self.places(row).map(wall).collect();
        walls.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut cells = vec![self.cell(row)];
        for (_, step) in walls.into_iter().take(MOST_WALLS) {
            cells.extend(Vec::from_iter(cells.iter().map(|cell| cell.wrapping_add(step))));
        }
        cells.into_iter()
    }
}

/// Quartiles give each column's scale, as a few outliers would crowd all other rows together.
fn widths(table: &Table, rows: &[usize]) -> Vec<f64> {
    let tried: Vec<_> = rows.iter().step_by(rows.len().div_ceil(TRIALS)).collect();
    let mut used = 0;
    let span = |column: usize| {
        if used == BITS {
            return 0.0;
        }
        let cell = |&&row: &&usize| value(table, row, column);
        let mut cells: Vec<_> = tried.iter().map(cell).collect();
        cells.sort_by(f64::total_cmp);
        let between = |skipped: usize| cells[cells.len() - 1 - skipped] - cells[skipped];
        let span =
            Some(3.0 * between(cells.len() / 4)).filter(|&it| it > 0.0).unwrap_or(between(0));
        used += usize::from(span > 0.0);
        span
    };
    let spans: Vec<_> = (0..=table.schema.inputs.len()).map(span).collect();
    let cells = 1 << BITS.div_ceil(used.max(1)).clamp(2, MOST_BITS_OF_A_COLUMN);
    spans.iter().map(|span| span / f64::from(cells)).collect()
}

//! Recognises the rows of a table that was saved again with fewer digits.
//!
//! Rows lie in the cells of a coarse grid, and rounding moves one at most just over a cell's wall.
//! That tells rows apart only where few have a neighbour so close, so a crowded table records none.

use super::Table;
use crate::unseen::{Ledger, Mark};

/// The grid has about two to this many cells, over no more columns than that.
const BITS: usize = 40;
const MOST_BITS_OF_A_COLUMN: usize = 7;
/// How far rounding may move a value, in cells.
const REACH: f64 = 0.125;
/// Of the walls within reach, only the nearest are looked behind.
const MOST_WALLS: usize = 6;
/// A table is crowded if more than this share of its rows find another.
const MOST_BY_CHANCE: f64 = 0.01;
/// A table that is not the run's own was rounded if at least this share of its unknown rows do.
const LEAST_IF_ROUNDED: f64 = 0.05;
/// The rows that are tried to see whether a table is crowded.
const TRIALS: usize = 2000;
/// Puts the walls between round numbers.
const OFFSET: f64 = 0.381_966;

pub(super) struct Grid<'a> {
    table: &'a Table,
    /// Zero for a column that is left out.
    widths: &'a [f64],
}

impl<'a> Grid<'a> {
    pub fn of_ledger(ledger: &'a Ledger, table: &'a Table) -> Option<Self> {
        let widths = &ledger.grid;
        (widths.len() == table.schema.inputs.len()).then_some(Self { table, widths })
    }

    /// Adds the cells of `rows` to `ledger`, whose grid is that of the first table in it.
    pub fn record(table: &Table, rows: &[usize], ledger: &mut Ledger) {
        if rows.is_empty() {
            return;
        }
        let known = Grid::of_ledger(ledger, table).map(|it| it.widths.to_vec());
        let widths = known.unwrap_or_else(|| widths(table, rows));
        let grid = Grid { table, widths: &widths };
        let mut cells: Vec<_> = rows.iter().map(|&row| (grid.cell(row), row)).collect();
        cells.sort_unstable();
        let has_other = |cell: u64, row: usize| {
            let within = cells[cells.partition_point(|it| it.0 < cell)..].iter();
            // A few are enough, and a row may have very many copies.
            let mut within = within.take_while(|it| it.0 == cell).take(16);
            within.any(|it| table.inputs(it.1) != table.inputs(row))
        };
        let tried = cells.iter().step_by(cells.len().div_ceil(TRIALS).max(1));
        let crowded = tried.clone().filter(|it| grid.near(it.1).any(|cell| has_other(cell, it.1)));
        if crowded.count() as f64 <= MOST_BY_CHANCE * tried.count() as f64 {
            ledger.add(cells.iter().map(|it| it.0));
            ledger.grid = widths;
        }
    }

    /// Sets `trained` for those of `rows` that are rounded forms of rows in `ledger`.
    pub fn find_rounded(
        &self,
        rows: &[usize],
        ledger: &Ledger,
        is_own: bool,
        trained: &mut [bool],
    ) {
        let unknown: Vec<_> = (0..rows.len()).filter(|&at| !trained[at]).collect();
        let is_near = |&&at: &&usize| self.near(rows[at]).any(|cell| ledger.has(cell));
        let found: Vec<_> = unknown.iter().filter(is_near).collect();
        if is_own || found.len() as f64 >= LEAST_IF_ROUNDED * unknown.len() as f64 {
            found.into_iter().for_each(|&at| trained[at] = true);
        }
    }

    /// Each column that counts, with the row's place along it in cells.
    fn places(&self, row: usize) -> impl Iterator<Item = (u64, f64)> {
        let columns = (0..).zip(self.table.inputs(row).iter().zip(self.widths));
        let counted = columns.filter(|(_, (_, width))| **width > 0.0);
        counted.map(|(column, (value, width))| (column, value / width + OFFSET))
    }

    /// A sum over the columns, so that a step over one wall changes one term.
    fn cell(&self, row: usize) -> u64 {
        self.places(row).fold(0, |sum, (column, place)| sum.wrapping_add(term(column, place)))
    }

    /// The row's cell, and those that rounding may have moved it from.
    fn near(&self, row: usize) -> impl Iterator<Item = u64> {
        let wall = |(column, place): (u64, f64)| {
            let (wall, own) = (place.round(), term(column, place));
            let behind = term(column, if place < wall { wall } else { wall - 1.0 });
            ((place - wall).abs(), behind.wrapping_sub(own))
        };
        let mut walls: Vec<_> = self.places(row).map(wall).filter(|it| it.0 < REACH).collect();
        walls.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut cells = vec![self.cell(row)];
        for (_, step) in walls.into_iter().take(MOST_WALLS) {
            cells.extend(Vec::from_iter(cells.iter().map(|cell| cell.wrapping_add(step))));
        }
        cells.into_iter()
    }
}

fn term(column: u64, place: f64) -> u64 {
    Mark::Cell.of([column, place.floor() as i64 as u64])
}

/// Quartiles give each column's scale, as a few outliers would crowd all other rows together.
fn widths(table: &Table, rows: &[usize]) -> Vec<f64> {
    let tried: Vec<_> = rows.iter().step_by(rows.len().div_ceil(TRIALS).max(1)).collect();
    let mut used = 0;
    let span = |column: usize| {
        if used == BITS {
            return 0.0;
        }
        let mut values: Vec<_> = tried.iter().map(|&&row| table.inputs(row)[column]).collect();
        values.sort_by(f64::total_cmp);
        let between = |skipped: usize| values[values.len() - 1 - skipped] - values[skipped];
        let span =
            Some(3.0 * between(values.len() / 4)).filter(|&it| it > 0.0).unwrap_or(between(0));
        used += usize::from(span > 0.0);
        span
    };
    let spans: Vec<_> = (0..table.schema.inputs.len()).map(span).collect();
    let cells = 1 << BITS.div_ceil(used.max(1)).clamp(2, MOST_BITS_OF_A_COLUMN);
    spans.iter().map(|span| span / f64::from(cells)).collect()
}

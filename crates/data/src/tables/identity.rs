//! Tells whether two equal rows are one sample or two.
//!
//! In a table of measurements they are copies. In one of a few yes-or-no columns, different people
//! give the same answers by chance, and keeping them all in one part would be the mistake. So a
//! row is *rare* if no other would equal it by chance, going by how common its cells are.

use std::collections::HashMap;

use super::Table;
use crate::unseen::{Ledger, Mark, mark};

/// A row is rare if fewer than this many others are expected to equal it.
const MOST_BY_CHANCE: f64 = 0.1;

struct Identity {
    inputs: u64,
    /// The inputs and the target.
    row: u64,
    /// The same, and how many equal rows come before it.
    numbered: u64,
    /// What it is known by: the first of those three that is rare, or else the last.
    own: u64,
}

/// Those of some rows of a table.
pub(super) struct Identities {
    rows: Vec<Identity>,
    /// The same for these rows in any order.
    whole: u64,
}

/// A model sees no more digits than these. Adding zero makes -0 the same as 0.
fn bits(value: f64) -> u32 {
    (value as f32 + 0.0).to_bits()
}

impl Identities {
    pub fn new(table: &Table, rows: &[usize]) -> Self {
        // Classes go by name, as another table may number them otherwise.
        let names = table.schema.classes.iter().map(|it| mark(Mark::Row, it.as_bytes()));
        let names: Vec<_> = names.collect();
        let target = |row: usize| {
            let value = table.targets[row];
            names.get(value as usize).copied().unwrap_or(bits(value).into())
        };
        let mut by_chance = vec![rows.len() as f64; rows.len()];
        for column in 0..table.schema.inputs.len() {
            narrow(&mut by_chance, rows.iter().map(|&row| bits(table.inputs(row)[column]).into()));
        }
        let has_rare_inputs: Vec<_> = by_chance.iter().map(|&it| it < MOST_BY_CHANCE).collect();
        narrow(&mut by_chance, rows.iter().map(|&row| target(row)));

        let (mut before, mut bytes) = (HashMap::<u64, u64>::new(), Vec::new());
        let identify = |(at, &row): (usize, &usize)| {
            bytes.clear();
            bytes.extend(table.inputs(row).iter().map(|&value| bits(value).to_le_bytes()));
            let inputs = mark(Mark::Inputs, bytes.as_flattened());
            let row = Mark::Row.of([inputs, target(row)]);
            let is_rare = by_chance[at] < MOST_BY_CHANCE;
            let number =
                if is_rare { 0 } else { *before.entry(row).and_modify(|it| *it += 1).or_default() };
            let numbered = Mark::NumberedRow.of([row, number]);
            let own = if has_rare_inputs[at] {
                inputs
            } else if is_rare {
                row
            } else {
                numbered
            };
            Identity { inputs, row, numbered, own }
        };
        let rows: Vec<_> = rows.iter().enumerate().map(identify).collect();
        let sum = rows.iter().fold(0, |sum: u64, it| sum.wrapping_add(it.row));
        Self { rows, whole: Mark::WholeTable.of([sum]) }
    }

    /// What a row shares with its copies.
    pub fn group(&self, at: usize) -> u64 {
        self.rows[at].own
    }

    pub fn has_rare_inputs(&self, at: usize) -> bool {
        self.rows[at].own == self.rows[at].inputs
    }

    /// Whether a run in `ledger` had exactly these rows.
    pub fn is_same_table(&self, ledger: &Ledger) -> bool {
        ledger.has(self.whole)
    }

    /// The marks to record once these rows are trained on.
    pub fn marks(&self, trained: &[usize]) -> impl Iterator<Item = u64> {
        trained.iter().map(|&at| self.rows[at].own).chain([self.whole])
    }

    /// Whether `ledger` knows each row. A common row of another table is another sample.
    pub fn trained(&self, ledger: &Ledger, is_own: bool) -> Vec<bool> {
        let is_known = |it: &Identity| {
            ledger.has(it.inputs) || ledger.has(it.row) || is_own && ledger.has(it.numbered)
        };
        self.rows.iter().map(is_known).collect()
    }
}

/// Multiplies each row's number of `equals` by the share of the others that have its cell.
fn narrow(equals: &mut [f64], cells: impl Iterator<Item = u64>) {
    if equals.iter().all(|&it| it < MOST_BY_CHANCE) {
        return;
    }
    let others = equals.len().saturating_sub(1).max(1) as f64;
    let mut cells: Vec<_> = cells.zip(0..).collect();
    cells.sort_unstable();
    for same in cells.chunk_by(|a, b| a.0 == b.0) {
        same.iter()
            .for_each(|&(_, row): &(u64, usize)| equals[row] *= (same.len() - 1) as f64 / others);
    }
}

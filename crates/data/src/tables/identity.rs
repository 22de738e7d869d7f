//! Tells whether two equal rows are one sample or two.
//!
//! In a table of measurements they are copies. In one of a few yes-or-no columns, different people
//! give the same answers by chance, and keeping them all in one part would be the mistake. So each
//! row gets the number of others that would equal it by chance, going by how common its cells are.

use std::collections::HashMap;

use super::Table;
use crate::unseen::{Ledger, Mark, mark};

/// Below this number a row is *rare*, and goes with its equals. A mistake there costs little.
const RARE: f64 = 0.1;
/// Below this one an equal row is surely a copy, even though columns depend on each other.
const UNIQUE: f64 = 1e-8;

struct Identity {
    inputs: u64,
    /// The inputs and the target.
    row: u64,
    /// The same, and how many equal rows come before it.
    numbered: u64,
    has_rare_inputs: bool,
    by_chance: f64,
}

impl Identity {
    /// The `numbered` of the first of its equals.
    fn first(&self) -> u64 {
        Mark::NumberedRow.of([self.row, 0])
    }
}

/// Those of some rows of a table.
pub(super) struct Identities {
    rows: Vec<Identity>,
    /// The same for these rows in any order.
    whole: u64,
    /// The share of the rows that have an equal.
    twins: f64,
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
        let has_rare_inputs: Vec<_> = by_chance.iter().map(|&it| it < RARE).collect();
        narrow(&mut by_chance, rows.iter().map(|&row| target(row)));

        let (mut counts, mut bytes) = (HashMap::<u64, u64>::new(), Vec::new());
        let identify = |(at, &row): (usize, &usize)| {
            bytes.clear();
            bytes.extend(table.inputs(row).iter().map(|&value| bits(value).to_le_bytes()));
            let inputs = mark(Mark::Inputs, bytes.as_flattened());
            let row = Mark::Row.of([inputs, target(row)]);
            let before = *counts.entry(row).and_modify(|it| *it += 1).or_default();
            let numbered = Mark::NumberedRow.of([row, before]);
            Identity {
                inputs,
                row,
                numbered,
                has_rare_inputs: has_rare_inputs[at],
                by_chance: by_chance[at],
            }
        };
        let rows: Vec<_> = rows.iter().enumerate().map(identify).collect();
        let sum = rows.iter().fold(0, |sum: u64, it| sum.wrapping_add(it.row));
        let twins = rows.iter().filter(|it| counts[&it.row] > 0).count();
        Self {
            whole: Mark::WholeTable.of([sum]),
            twins: twins as f64 / rows.len().max(1) as f64,
            rows,
        }
    }

    /// What a row shares with those that go to the same part.
    pub fn group(&self, at: usize) -> u64 {
        match &self.rows[at] {
            it if it.has_rare_inputs => it.inputs,
            it if it.by_chance < RARE => it.row,
            it => it.numbered,
        }
    }

    /// Adds the rows at `trained` to `ledger`.
    pub fn enter(&self, trained: &[usize], ledger: &mut Ledger) {
        let rows = trained.iter().map(|&at| &self.rows[at]);
        let inputs = rows.clone().filter(|it| it.has_rare_inputs).map(|it| it.inputs);
        ledger.add(rows.map(|it| it.numbered).chain(inputs).chain([self.whole]));
        ledger.twins = ledger.twins.max(self.twins);
    }

    /// Whether a run in `ledger` had exactly these rows.
    pub fn is_same_table(&self, ledger: &Ledger) -> bool {
        ledger.has(self.whole)
    }

    /// Whether each row equals one in `ledger`.
    pub fn equal(&self, ledger: &Ledger) -> Vec<bool> {
        self.rows.iter().map(|it| ledger.has(it.first())).collect()
    }

    /// Whether `ledger` knows each row of a table that descends from its own, perhaps with corrected
    /// targets.
    pub fn trained_of_own(&self, ledger: &Ledger) -> Vec<bool> {
        let is_known = |it: &Identity| {
            ledger.has(it.inputs)
                || ledger.has(it.numbered)
                || it.by_chance < RARE && ledger.has(it.first())
        };
        self.rows.iter().map(is_known).collect()
    }

    /// The same of another table. Some of its rows equal trained ones just as those equal each other.
    pub fn trained_of_other(&self, ledger: &Ledger) -> Vec<bool> {
        let equal = self.equal(ledger);
        if exceeds_chance(equal.iter().filter(|&&it| it).count(), equal.len(), ledger.twins) {
            return equal;
        }
        self.rows.iter().zip(equal).map(|(it, equal)| equal && it.by_chance < UNIQUE).collect()
    }
}

/// Whether `found` of `tried` is clearly more than a share of `by_chance`: by four standard
/// deviations, and a margin for the error of that share itself.
pub(super) fn exceeds_chance(found: usize, tried: usize, by_chance: f64) -> bool {
    let (variance, tried) = (by_chance * (1.0 - by_chance), tried as f64);
    found as f64 > tried * (by_chance + variance / 2.0) + 4.0 * (variance * tried).sqrt()
}

/// Multiplies each row's number of `equals` by the share of the rows that have its cell.
fn narrow(equals: &mut [f64], cells: impl Iterator<Item = u64>) {
    if equals.iter().all(|&it| it < UNIQUE) {
        return;
    }
    let mut cells: Vec<(u64, usize)> = cells.zip(0..).collect();
    cells.sort_unstable();
    for same in cells.chunk_by(|a, b| a.0 == b.0) {
        let share = same.len() as f64 / cells.len() as f64;
        same.iter().for_each(|&(_, row)| equals[row] *= share);
    }
}

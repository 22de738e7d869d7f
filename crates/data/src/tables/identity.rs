//! Tells whether two equal rows are one sample or two.
//!
//! In a table of measurements they are copies. In one of a few yes-or-no columns, different people
//! give the same answers by chance, and keeping them all in one part would be the mistake. So each
//! row gets the number of others that would equal it by chance, going by how common its cells are.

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
    /// How many equal rows come before it.
    before: u32,
    has_rare_inputs: bool,
    is_rare: bool,
    is_unique: bool,
}

impl Identity {
    /// The mark of the first of its equals.
    fn first(&self) -> u64 {
        Mark::NumberedRow.of([self.row, 0])
    }

    fn numbered(&self) -> u64 {
        Mark::NumberedRow.of([self.row, self.before.into()])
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
    if value.is_nan() { u32::MAX } else { (value as f32 + 0.0).to_bits() }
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
            narrow(
                &mut by_chance,
                rows.iter().map(|&row| bits(table.inputs[column].key(row)).into()),
            );
        }
        let has_rare_inputs: Vec<_> = by_chance.iter().map(|&it| it < RARE).collect();
        narrow(&mut by_chance, rows.iter().map(|&row| target(row)));

        let mut bytes = Vec::new();
        let identify = |((&row, by_chance), has_rare_inputs): ((&usize, f64), bool)| {
            bytes.clear();
            bytes.extend(table.keys(row).map(|value| bits(value).to_le_bytes()));
            let inputs = mark(Mark::Inputs, bytes.as_flattened());
            let (is_rare, is_unique) = (by_chance < RARE, by_chance < UNIQUE);
            let row = Mark::Row.of([inputs, target(row)]);
            Identity { inputs, row, before: 0, has_rare_inputs, is_rare, is_unique }
        };
        let mut rows: Vec<_> =
            rows.iter().zip(by_chance).zip(has_rare_inputs).map(identify).collect();
        let mut sorted: Vec<(u64, usize)> = rows.iter().map(|it| it.row).zip(0..).collect();
        sorted.sort_unstable();
        let mut twins = 0;
        for equals in sorted.chunk_by(|a, b| a.0 == b.0).filter(|it| it.len() > 1) {
            equals.iter().zip(0..).for_each(|(&(_, at), before)| rows[at].before = before);
            twins += equals.len();
        }
        let sum = rows.iter().fold(0, |sum: u64, it| sum.wrapping_add(it.row));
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
            it if it.is_rare => it.row,
            it => it.numbered(),
        }
    }

    /// Adds the rows that are not `held` out to `ledger`.
    pub fn enter(self, held: &[bool], ledger: &mut Ledger) {
        let rows = self.rows.iter().zip(held).filter(|it| !it.1).map(|it| it.0);
        let inputs = rows.clone().filter(|it| it.has_rare_inputs).map(|it| it.inputs);
        ledger.add(rows.map(Identity::numbered).chain(inputs).chain([self.whole]));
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
                || ledger.has(it.numbered())
                || it.is_rare && ledger.has(it.first())
        };
        self.rows.iter().map(is_known).collect()
    }

    /// The same of another table. Some of its rows equal trained ones just as those equal each other.
    pub fn trained_of_other(&self, ledger: &Ledger) -> Vec<bool> {
        let equal = self.equal(ledger);
        if exceeds_chance(equal.iter().filter(|&&it| it).count(), equal.len(), ledger.twins) {
            return equal;
        }
        self.rows.iter().zip(equal).map(|(it, equal)| equal && it.is_unique).collect()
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

//! Keeps the rows that were trained on out of a table's validation part.

use std::sync::Arc;

use super::identity::{Identities, exceeds_chance};
use super::{Table, grid};
use crate::unseen::{Candidate, Divisible, Division, Ledger, Record, hold_out};
use crate::{Result, Split};

impl Table {
    /// The rows of its own file.
    fn pool(&self) -> &[usize] {
        if self.train.is_empty() { &self.validation } else { &self.train }
    }

    /// Whether `ledger` knows each of `rows`.
    fn trained(
        &self,
        rows: &[usize],
        known: &Identities,
        ledger: &Ledger,
        is_own: bool,
    ) -> Vec<bool> {
        if ledger.is_empty() || known.is_same_table(ledger) {
            return known.trained_of_own(ledger);
        }
        let mut trained =
            if is_own { known.trained_of_own(ledger) } else { known.trained_of_other(ledger) };
        let equal = known.equal(ledger);
        let open: Vec<_> = (0..rows.len()).filter(|&at| !trained[at] && !equal[at]).collect();
        let near = grid::near(self, &Vec::from_iter(open.iter().map(|&at| rows[at])), ledger);
        let by_chance = (ledger.twins + grid::MOST_BY_CHANCE).min(1.0);
        if is_own || exceeds_chance(near.len(), open.len(), by_chance) {
            near.into_iter().for_each(|it| trained[open[it]] = true);
        }
        trained
    }

    /// Adds those of `rows` that are not `held` out to `ledger`.
    fn enter(&self, rows: &[usize], known: Identities, held: &[bool], ledger: &mut Ledger) {
        known.enter(held, ledger);
        let trained = rows.iter().zip(held).filter(|it| !it.1).map(|it| *it.0);
        grid::record(self, &Vec::from_iter(trained), ledger);
    }
}

impl Divisible for Table {
    fn size(&self, split: Split) -> usize {
        self.rows(split).len()
    }

    fn has_validation_part(&self) -> bool {
        !self.train.is_empty()
    }

    fn validate_on(&mut self, other: Self) -> Result<()> {
        let own = self.lines.len();
        let columns = Arc::make_mut(&mut self.inputs).iter_mut().zip(&*other.inputs);
        columns.for_each(|(own, other)| own.extend(other));
        self.targets.extend(other.targets);
        self.lines.extend(other.lines);
        (self.train, self.validation) = ((0..own).collect(), (own..self.lines.len()).collect());
        Ok(())
    }

    fn divide(&mut self, fraction: Option<f64>, inherited: &Record) -> Result<Record> {
        let (pool, mut ledger) = (self.pool(), inherited.ledger.clone());
        let known = Identities::new(self, pool);
        let division = if let Some(fraction) = fraction {
            let trained = self.trained(pool, &known, &ledger, true);
            let candidate = |(at, &row): (usize, &usize)| Candidate {
                group: known.group(at),
                label: if self.schema.classes.is_empty() { 0 } else { self.targets[row] as i32 },
                is_trained: trained[at],
            };
            let held = hold_out(&Vec::from_iter(pool.iter().enumerate().map(candidate)), fraction);
            self.enter(pool, known, &held, &mut ledger);
            Division::holding_out(&held)
        } else {
            self.enter(pool, known, &vec![false; pool.len()], &mut ledger);
            let rows = &self.validation;
            let trained = self.trained(rows, &Identities::new(self, rows), &ledger, false);
            Division::dropping(pool.len(), &trained)
        };
        self.divide_as(&division);
        Ok(Record { division, ledger })
    }

    fn divide_as(&mut self, division: &Division) -> bool {
        let parts = division.select(self.pool(), &self.validation);
        parts.map(|parts| [self.train, self.validation] = parts).is_some()
    }

    fn record(&self, split: Split, ledger: &mut Ledger) -> Result<()> {
        let rows: Vec<_> = (0..self.lines.len()).collect();
        let held: Vec<_> =
            rows.iter().map(|it| self.rows(split).binary_search(it).is_err()).collect();
        self.enter(&rows, Identities::new(self, &rows), &held, ledger);
        Ok(())
    }

    fn select_for_scoring(&mut self) {
        (self.train, self.validation) = (Vec::new(), (0..self.lines.len()).collect());
    }

    fn drop_trained(&mut self, ledger: &Ledger, is_own: bool) -> Result<()> {
        let rows = &self.validation;
        let mut trained =
            self.trained(rows, &Identities::new(self, rows), ledger, is_own).into_iter();
        self.validation.retain(|_| trained.next() == Some(false));
        Ok(())
    }
}

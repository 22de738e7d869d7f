//! Keeps the texts that were trained on, and their copies, out of the validation part.

use super::{Sample, Samples};
use crate::unseen::{Candidate, Divisible, Division, Ledger, Record, hold_out};
use crate::{Result, Split};

impl Samples {
    /// Those of its own file.
    fn pool(&self) -> &[usize] {
        if self.train.is_empty() { &self.validation } else { &self.train }
    }
}

impl Divisible for Samples {
    fn size(&self, split: Split) -> usize {
        self.len(split)
    }

    fn has_validation_part(&self) -> bool {
        !self.train.is_empty()
    }

    fn validate_on(&mut self, other: Self) -> Result<()> {
        let (own, first) = (self.all.len(), self.tokens.len());
        let moved =
            |it: Sample| Sample { tokens: first + it.tokens.start..first + it.tokens.end, ..it };
        self.all.extend(other.all.into_iter().map(moved));
        self.tokens.extend(other.tokens);
        self.is_scored.extend(other.is_scored);
        (self.train, self.validation) = ((0..own).collect(), (own..self.all.len()).collect());
        Ok(())
    }

    fn divide(&mut self, fraction: Option<f64>, inherited: &Record) -> Result<Record> {
        let (pool, mut ledger) = (self.pool(), inherited.ledger.clone());
        let division = if let Some(fraction) = fraction {
            let candidate = |&at: &usize| {
                let Sample { mark, label, .. } = self.all[at];
                Candidate { group: mark, label, is_trained: ledger.has(mark) }
            };
            Division::holding_out(&hold_out(&Vec::from_iter(pool.iter().map(candidate)), fraction))
        } else {
            ledger.add(pool.iter().map(|&at| self.all[at].mark));
            let is_trained = self.validation.iter().map(|&at| ledger.has(self.all[at].mark));
            Division::dropping(pool.len(), &Vec::from_iter(is_trained))
        };
        self.divide_as(&division);
        self.record(Split::Train, &mut ledger)?;
        Ok(Record { division, ledger })
    }

    fn divide_as(&mut self, division: &Division) -> bool {
        let Some(parts) = division.select(self.pool(), &self.validation) else { return false };
        ([self.train, self.validation], self.is_held_out) = (parts, division.is_held_out);
        true
    }

    fn record(&self, split: Split, ledger: &mut Ledger) -> Result<()> {
        ledger.add(self.part(split).iter().map(|&at| self.all[at].mark));
        Ok(())
    }

    fn select_for_scoring(&mut self) {
        (self.train, self.validation) = (Vec::new(), (0..self.all.len()).collect());
    }

    fn drop_trained(&mut self, ledger: &Ledger, _: bool) -> Result<()> {
        self.validation.retain(|&at| !ledger.has(self.all[at].mark));
        Ok(())
    }
}

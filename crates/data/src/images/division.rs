//! Keeps the images that were trained on out of a data set's validation part.

use std::sync::Arc;

use super::Dataset;
use super::dataset::{Part, Sample};
use super::identity::{Identity, identify};
use crate::unseen::{Candidate, Divisible, Division, Ledger, Record, hold_out};
use crate::{Result, Split};

impl Dataset {
    /// The training part, and what opening held out of it.
    fn pool(&self) -> Part {
        let mut samples = self.train.samples.to_vec();
        if self.held_out {
            samples.extend(self.validation.samples.iter());
            samples.sort_by_key(|sample| sample.image);
        }
        Part { source: Arc::clone(&self.train.source), samples: samples.into() }
    }

    /// Whether `ledger` knows each sample of the validation part.
    fn trained(&self, ledger: &Ledger, by_name_too: bool) -> Result<Vec<bool>> {
        let known = identify(&self.validation, self.traits().size)?;
        Ok(known.iter().map(|it| it.is_in(ledger, by_name_too)).collect())
    }
}

impl Divisible for Dataset {
    fn size(&self, split: Split) -> usize {
        self.len(split)
    }

    fn has_validation_part(&self) -> bool {
        !self.held_out
    }

    fn validate_on(&mut self, other: Self) -> Result<()> {
        let mut other = other.with_classes(self.classes())?;
        other.select_for_scoring();
        (self.train, self.validation, self.held_out) = (self.pool(), other.validation, false);
        Ok(())
    }

    fn divide(&mut self, fraction: Option<f64>, inherited: &Record) -> Result<Record> {
        let (pool, mut ledger) = (self.pool(), inherited.ledger.clone());
        let known = identify(&pool, self.traits().size)?;
        let division = if let Some(fraction) = fraction {
            let candidate = |(identity, sample): (&Identity, &Sample)| Candidate {
                group: identity.group(),
                label: sample.label,
                is_trained: identity.is_in(&ledger, true),
            };
            let candidates: Vec<_> = known.iter().zip(&*pool.samples).map(candidate).collect();
            let held = hold_out(&candidates, fraction);
            ledger.add(known.iter().zip(&held).filter(|it| !it.1).flat_map(|it| it.0.marks()));
            Division::holding_out(&held)
        } else {
            ledger.add(known.iter().flat_map(Identity::marks));
            Division::dropping(known.len(), &self.trained(&ledger, false)?)
        };
        self.divide_as(&division);
        Ok(Record { division, ledger })
    }

    fn divide_as(&mut self, division: &Division) -> bool {
        let pool = self.pool();
        let parts = division.select(&pool.samples, &self.validation.samples);
        let Some([train, validation]) = parts else { return false };
        if division.is_held_out {
            self.validation.source = pool.source;
        }
        (self.train.samples, self.validation.samples) = (train.into(), validation.into());
        self.held_out = division.is_held_out;
        true
    }

    fn record(&self, split: Split, ledger: &mut Ledger) -> Result<()> {
        ledger
            .add(identify(self.part(split), self.traits().size)?.iter().flat_map(Identity::marks));
        Ok(())
    }

    fn select_for_scoring(&mut self) {
        *self = self.clone().all_for_validation();
    }

    fn drop_trained(&mut self, ledger: &Ledger, is_own: bool) -> Result<()> {
        let samples = self.validation.samples.iter().zip(self.trained(ledger, is_own)?);
        self.validation.samples = samples.filter(|it| !it.1).map(|it| *it.0).collect();
        Ok(())
    }
}

//! Validation on what the weights have never been trained on.
//!
//! A sample is known by hashes of its content, its *marks*, so it is recognised wherever it lies.
//! A [`Ledger`] holds the marks of all that some weights were trained on, over a chain of runs.

mod choice;
mod ledger;
mod record;

pub(crate) use choice::{Candidate, hold_out};
pub use ledger::Ledger;
pub(crate) use ledger::{Mark, mark};
pub use record::{Division, Record};

use crate::{Result, Split};

/// The share that is held out of data with no validation part.
pub const USUAL_FRACTION: f64 = 0.1;

/// A data set that can keep trained samples out of its validation part.
///
/// Its *pool* is the training part that its files name, or else all of it.
pub trait Divisible: Sized {
    /// The samples in a part, or the tokens.
    fn size(&self, split: Split) -> usize;

    /// Whether the files name a validation part.
    fn has_validation_part(&self) -> bool;

    /// Makes the validation part what [`select_for_scoring`](Self::select_for_scoring) would give
    /// of `other`.
    fn validate_on(&mut self, other: Self) -> Result<()>;

    /// Holds out `fraction` of the pool, or with `None` keeps the validation part. Either way,
    /// nothing is validated on that is trained on now or that `inherited` knows.
    fn divide(&mut self, fraction: Option<f64>, inherited: &Record) -> Result<Record>;

    /// Repeats what [`divide`](Self::divide) did. `false` if the data has another size now.
    fn divide_as(&mut self, division: &Division) -> bool;

    /// Adds a part, as it is divided now, to `ledger`.
    fn record(&self, split: Split, ledger: &mut Ledger) -> Result<()>;

    /// Leaves only a validation part: the one that the files name, or else everything.
    fn select_for_scoring(&mut self);

    /// Drops the samples of the validation part that `ledger` knows. Where the data `is_own` by its
    /// place, a mere likeness is enough.
    fn drop_trained(&mut self, ledger: &Ledger, is_own: bool) -> Result<()>;
}

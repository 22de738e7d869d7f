//! A model and its optimiser, on one worker or many.
//!
//! A [`Learner`] holds a model, its parameters and its optimiser, for a loop of your own. The
//! [`Error`] here is also that of the crates above, so that a program meets only one.

mod error;
pub mod files;
mod learner;
pub mod memory;
mod parallelism;
mod profile;
mod shape;
pub mod strategy;
pub mod team;
pub mod units;

pub use error::{Error, Result, memory_name};
pub use learner::{Fit, Learner, LearnerOptions, Pass};
pub use parallelism::{Coupling, Parallelism};
pub use profile::{Profile, ProfileRow};
pub use shape::BatchShape;
pub use team::{agree, decide};

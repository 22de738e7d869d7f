//! How a program that was written for one worker runs on many.
//!
//! [`split`] gives each worker an ordinary program of its own, as a strategy says. [`cost`] predicts
//! how long the step then takes, and [`search`] looks for the strategy that makes it shortest.
//! [`strategy`] reads and writes its files. All are pure: measurements and files come in as data.

pub mod cost;
pub mod search;
pub mod split;
pub mod strategy;

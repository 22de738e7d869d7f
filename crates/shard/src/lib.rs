//! How a program that was written for one worker runs on many.
//!
//! [`split`] gives each worker an ordinary program of its own, as a strategy says. [`cost`] predicts
//! how long the step then takes, and [`search`] looks for the strategy that makes it shortest. All
//! three are pure: measurements come in as data.

pub mod cost;
pub mod search;
pub mod split;

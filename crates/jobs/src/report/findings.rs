//! The parts of a report that depend on the kind of data.

use serde::Serialize;

use super::Table;
use super::confusion::Confusion;

#[derive(Default)]
pub(crate) struct Findings<'a> {
    /// Rows for the table of settings.
    pub facts: Vec<(&'static str, String)>,
    pub confusion: Option<Confusion<'a>>,
    pub mistakes: Vec<Picture<'a>>,
    pub tables: Vec<Table>,
    /// Prompts, each with its continuation.
    pub samples: &'a [[String; 2]],
    /// The terms of a linear regression.
    pub coefficients: Vec<(&'a str, String)>,
}

/// An image that was classified wrongly.
#[derive(Serialize)]
pub(crate) struct Picture<'a> {
    pub base64: String,
    /// Whether it is shown larger than it is.
    pub coarse: bool,
    pub source: String,
    pub truth: &'a str,
    pub predicted: &'a str,
    pub probability: f64,
}

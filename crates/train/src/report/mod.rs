//! `report.html`: one page that needs no other file, no script and no network.

mod chart;
mod confusion;
mod findings;
mod job;
pub(crate) mod timeline;

use minijinja::{Environment, Value, context};
use serde::Serialize;

pub use self::chart::{Chart, Scale, Series};
pub(crate) use self::confusion::Confusion;
pub(crate) use self::findings::Findings;
pub(crate) use self::job::JobReport;
use crate::units;

/// A page like the one that a training job writes. All its text is shown as text.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The heading.
    pub title: String,
    /// The line below it.
    pub subtitle: String,
    /// The labels and values at the top.
    pub figures: Vec<(String, String)>,
    /// The charts below them.
    pub charts: Vec<Chart>,
    /// The labels and values at the end.
    pub settings: Vec<(String, String)>,
}

impl Report {
    /// A page with nothing else on it yet.
    pub fn new(title: impl Into<String>, subtitle: impl Into<String>) -> Self {
        let (title, subtitle) = (title.into(), subtitle.into());
        Self { title, subtitle, figures: Vec::new(), charts: Vec::new(), settings: Vec::new() }
    }

    /// The whole page.
    pub fn html(&self) -> String {
        self.html_with(context! {})
    }

    fn html_with(&self, findings: Value) -> String {
        let mut templates = Environment::new();
        templates.set_trim_blocks(true);
        templates.add_filter("percent", units::percent);
        let page = context! { ..findings, ..Value::from_serialize(self) };
        // The name's ending turns escaping on.
        let html = templates.render_named_str("report.html", include_str!("report.html"), page);
        html.expect("the template suits its values")
    }
}

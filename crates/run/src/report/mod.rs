//! `report.html`: one page that needs no other file, no script and no network.

mod axis;
mod chart;

use minijinja::{Environment, Value, context};
use serde::Serialize;

pub use self::axis::{Axis, Tick};
pub use self::chart::{Chart, Scale, Series};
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
    /// The tables below those.
    pub tables: Vec<Table>,
    /// The labels and values at the end.
    pub settings: Vec<(String, String)>,
}

/// Rows of text in a [`Report`]. The first column names each row, and the others hold its figures.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Table {
    /// The heading.
    pub title: String,
    /// A line below it, or nothing.
    pub note: String,
    /// The columns' names.
    pub columns: Vec<String>,
    /// Each row's cells.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// A table with no note.
    pub fn new(title: &str, columns: &[&str], rows: Vec<Vec<String>>) -> Self {
        let columns = columns.iter().map(|&name| name.into()).collect();
        Self { title: title.into(), note: String::new(), columns, rows }
    }
}

impl Report {
    /// A page with nothing else on it yet.
    pub fn new(title: impl Into<String>, subtitle: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            subtitle: subtitle.into(),
            figures: Vec::new(),
            charts: Vec::new(),
            tables: Vec::new(),
            settings: Vec::new(),
        }
    }

    /// The whole page.
    pub fn html(&self) -> String {
        self.html_with(&context! {})
    }

    /// The page with the sections that only the jobs have, which `report.html` names.
    #[doc(hidden)]
    pub fn html_with(&self, findings: &impl Serialize) -> String {
        let mut templates = Environment::new();
        templates.set_trim_blocks(true);
        templates.add_filter("percent", units::percent);
        let page = context! { ..Value::from_serialize(findings), ..Value::from_serialize(self) };
        // The name's ending turns escaping on.
        let html = templates.render_named_str("report.html", include_str!("report.html"), page);
        html.expect("the template suits its values")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_legend_gives_the_marked_values_and_all_text_stays_text() {
        let series = vec![("<training>", vec![(1.0, 0.9)]), ("<validation>", vec![(2.0, 0.25)])];
        let chart = Chart::new("<title>", "<step>", Scale::Loss, series).unwrap();
        let mut report = Report::new("", "");
        report.charts = vec![chart.mark(2.0, "<kept>").baseline(0.5, "<guess>")];
        report.tables = vec![Table::new("<table>", &["<column>"], vec![vec!["<cell>".into()]])];
        let html = report.html();
        for text in [
            "&lt;kept&gt;, &lt;step&gt; 2: &lt;validation&gt; <b>0.2500</b>",
            "&lt;guess&gt; <b>0.5000</b>",
            "&lt;table&gt;",
            "&lt;column&gt;",
            "&lt;cell&gt;",
        ] {
            assert!(html.contains(text), "{text} is not in {html}");
        }
    }
}

//! How each column of a table was taken, for the start of a run and for its report.

use std::collections::HashMap;

use shardwise_data::tables::{Format, Table, Unfit};

use super::TableModel;
use crate::{report, units};

/// A line names no more columns than these, and the report has no more rows than those.
const NAMES_IN_A_LINE: usize = 12;
const REPORTED_COLUMNS: usize = 500;
const NAMED_CATEGORIES: usize = 6;
const KINDS: [&str; 5] = ["numbers", "booleans", "categories", "dates", "left out"];

struct Column {
    name: String,
    /// One of [`KINDS`].
    kind: &'static str,
    /// Its unit, its number of categories, the order of its dates, or why it is left out.
    detail: String,
    /// Some of its categories.
    examples: String,
    /// The training rows that have none of its values.
    gaps: usize,
}

pub(super) struct Columns(Vec<Column>);

impl Columns {
    pub fn new(model: &TableModel, table: &Table) -> Self {
        let (schema, [numbers, booleans, categories, dates, left_out]) = (&model.schema, KINDS);
        let input = |(at, name): (usize, &String)| {
            let known = model.scaling.features().categories.get(at).map_or(&[][..], |it| it);
            let (kind, detail) = match table.schema().format(at) {
                Format::Boolean => (booleans, String::new()),
                Format::Category { .. } => (categories, units::count(known.len() as u64)),
                Format::Date { day_first: None, .. } => (dates, String::new()),
                Format::Date { day_first: Some(true), .. } => (dates, "day first".into()),
                Format::Date { .. } => (dates, "month first".into()),
                Format::Number { unit, .. } if !unit.is_empty() => (numbers, format!("in {unit}")),
                _ => (numbers, String::new()),
            };
            let examples = listed(known.iter().cloned(), NAMED_CATEGORIES);
            Column { name: name.clone(), kind, detail, examples, gaps: table.gaps(at) }
        };
        let unfit: HashMap<_, _> = schema.unfit.iter().map(|it| (&it.0, it.1)).collect();
        let other = |name: &String| {
            let why = match unfit.get(name) {
                Some(Unfit::Id) => "an id",
                Some(Unfit::Text) => "free text",
                Some(_) => "empty",
                None => "not chosen",
            };
            Column {
                name: name.clone(),
                kind: left_out,
                detail: why.into(),
                examples: String::new(),
                gaps: 0,
            }
        };
        Self(
            schema
                .inputs
                .iter()
                .enumerate()
                .map(input)
                .chain(schema.left_out.iter().map(other))
                .collect(),
        )
    }

    /// One for each kind that the table has.
    pub fn lines(&self) -> Vec<(&'static str, String)> {
        let described = |it: &Column| {
            let gaps = match it.gaps {
                0 => String::new(),
                1 => "1 gap".into(),
                gaps => format!("{} gaps", units::count(gaps as u64)),
            };
            match Vec::from_iter([&it.detail[..], &gaps].into_iter().filter(|it| !it.is_empty()))
                .join(", ")
            {
                details if details.is_empty() => it.name.clone(),
                details => format!("{} ({details})", it.name),
            }
        };
        let line = |kind| {
            (
                kind,
                listed(self.0.iter().filter(|it| it.kind == kind).map(described), NAMES_IN_A_LINE),
            )
        };
        KINDS.into_iter().map(line).filter(|it| !it.1.is_empty()).collect()
    }

    pub fn table(&self) -> report::Table {
        let row = |it: &Column| {
            let details = if it.examples.is_empty() {
                it.detail.clone()
            } else {
                format!("{}: {}", it.detail, it.examples)
            };
            let gaps = if it.gaps > 0 { units::count(it.gaps as u64) } else { String::new() };
            vec![it.name.clone(), it.kind.into(), details, gaps]
        };
        let rows = self.0.iter().take(REPORTED_COLUMNS).map(row).collect();
        let mut table = report::Table::new(
            "Columns",
            &["Column", "Taken as", "Details", "Gaps in training rows"],
            rows,
        );
        if self.0.len() > REPORTED_COLUMNS {
            table.note = format!("The first {REPORTED_COLUMNS}. config.json has them all.");
        }
        table
    }
}

fn listed(mut items: impl Iterator<Item = String>, most: usize) -> String {
    let shown = Vec::from_iter(items.by_ref().take(most)).join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {} more", units::count(more as u64)),
    }
}

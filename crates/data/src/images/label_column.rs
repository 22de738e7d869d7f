//! Which column of a table of image files holds their labels, and which their parts.

use std::collections::HashSet;

use super::names::Name;
use crate::error::{Cause, excerpt, fail};
use crate::role::Role;
use crate::tables::number::{is_number, names_no_class};
use crate::tables::record::Record;

/// Without case or punctuation. The first that a table has is used.
const LABEL_HEADERS: [&str; 16] = [
    "label",
    "labels",
    "labelname",
    "class",
    "classname",
    "category",
    "categoryname",
    "target",
    "y",
    "labelid",
    "classid",
    "categoryid",
    "species",
    "breed",
    "diagnosis",
    "dx",
];
/// In fewer rows than this, even labels may all differ.
const FEW_ROWS: usize = 20;

pub(super) struct Labels {
    /// One for each row.
    pub values: Vec<Option<String>>,
    /// The column or columns, for messages.
    pub source: String,
    /// Whether the header says that these are labels.
    pub is_named: bool,
}

type ReadRole = fn(&str) -> Option<Role>;

/// The column that puts each row in a part, and how to read it.
pub(super) fn part_column(
    header: &[String],
    rows: &[Record],
    files: usize,
) -> Option<(usize, ReadRole)> {
    let by_name: ReadRole = |cell| Name::new(cell).plain_role();
    let marks_validation: ReadRole =
        |cell| flag(cell).map(|it| if it { Role::Validation(0) } else { Role::Train });
    let marks_training: ReadRole =
        |cell| flag(cell).map(|it| if it { Role::Train } else { Role::Validation(0) });
    let label = named_column(header, &[Some(files)]);
    (0..header.len()).filter(|&it| it != files && Some(it) != label).find_map(|column| {
        let name = Name::new(&header[column]);
        let read = match name.role {
            // fastai's `is_valid`, and the like.
            Some(Role::Validation(_)) if name.has_any(&["is"]) => marks_validation,
            Some(Role::Train) if name.has_any(&["is"]) => marks_training,
            _ => by_name,
        };
        let mut cells =
            rows.iter().map(|row| row.cell(column)).filter(|it| !it.is_empty()).peekable();
        (cells.peek().is_some() && cells.all(|cell| read(cell).is_some())).then_some((column, read))
    })
}

fn flag(cell: &str) -> Option<bool> {
    match cell.to_ascii_lowercase().as_str() {
        "1" | "1.0" | "true" | "yes" => Some(true),
        "0" | "0.0" | "false" | "no" => Some(false),
        _ => None,
    }
}

/// The column whose name says that it holds labels.
pub(super) fn named_column(header: &[String], taken: &[Option<usize>]) -> Option<usize> {
    let plain = |name: &str| name.to_lowercase().replace(|it: char| !it.is_alphanumeric(), "");
    LABEL_HEADERS.iter().find_map(|wanted| {
        (0..header.len()).find(|&it| !taken.contains(&Some(it)) && plain(&header[it]) == *wanted)
    })
}

/// The labels in `rows`. `None` if no column but those that are `taken` could hold any.
pub(super) fn labels(
    header: &[String],
    rows: &[&Record],
    taken: &[Option<usize>],
) -> Option<Result<Labels, Cause>> {
    let describe = |column: usize| match header[column].as_str() {
        "" => format!("column {}", column + 1),
        name => format!("column `{name}`"),
    };
    let read = |column: usize, is_named| {
        let values = rows.iter().map(|row| label(row, column)).collect::<Result<_, _>>();
        Some(values.map(|values| Labels { values, source: describe(column), is_named }))
    };
    if let Some(column) = named_column(header, taken) {
        return read(column, true);
    }

    let mut columns: Vec<_> = (0..header.len()).filter(|&it| !taken.contains(&Some(it))).collect();
    let cells = |column: usize| rows.iter().map(move |row| row.cell(column));
    // Counters and captions hardly ever repeat.
    let distinct = |column: usize| cells(column).collect::<HashSet<_>>().len();
    if rows.len() >= FEW_ROWS {
        columns.retain(|&it| 2 * distinct(it) <= rows.len());
    }
    prefer(&mut columns, |it| distinct(it) < rows.len());
    if let Some(labels) = one_hot(header, rows, &columns) {
        return Some(Ok(labels));
    }
    prefer(&mut columns, |it| distinct(it) > 1);
    if header.iter().all(String::is_empty) {
        prefer(&mut columns, |it| !cells(it).all(is_number));
    }
    match columns[..] {
        [] => None,
        [column] => read(column, false),
        _ => {
            let name = |&it: &usize| match header[it].as_str() {
                "" => (it + 1).to_string(),
                name => name.to_owned(),
            };
            let names = excerpt(&Vec::from_iter(columns.iter().map(name)));
            let cause =
                format!("any of the columns {names} could hold the labels; name one `label`");
            Some(Err(Cause(cause)))
        }
    }
}

/// Labels that have a column each, with a 1 in the rows of that class.
fn one_hot(header: &[String], rows: &[&Record], columns: &[usize]) -> Option<Labels> {
    if columns.len() < 2 || columns.iter().any(|&it| header[it].is_empty()) {
        return None;
    }
    let class = |row: &&Record| {
        let flags = columns.iter().map(|&it| flag(row.cell(it))).collect::<Option<Vec<_>>>()?;
        let mut set = columns.iter().zip(flags).filter(|(_, is_set)| *is_set);
        match (set.next(), set.next()) {
            (Some((&column, _)), None) => Some(Some(header[column].clone())),
            _ => None,
        }
    };
    let values = rows.iter().map(class).collect::<Option<_>>()?;
    let source =
        format!("columns {}", excerpt(&Vec::from_iter(columns.iter().map(|&it| &header[it]))));
    Some(Labels { values, source, is_named: true })
}

fn label(row: &Record, column: usize) -> Result<Option<String>, Cause> {
    let cell = row.cell(column);
    if names_no_class(cell) {
        return Ok(None);
    }
    // A column of integers with a gap in it is saved as floats.
    match cell.split_once(['.', ',']).filter(|_| is_number(cell)) {
        Some((whole, decimals)) if decimals.bytes().all(|it| it == b'0') => Ok(Some(whole.into())),
        Some(_) => fail!(
            "the label in line {} is {cell}, but images can only be classified, so a label must \
             be a name or a whole number",
            row.line
        ),
        None => Ok(Some(cell.into())),
    }
}

/// Keeps the candidates that are `wanted`, if there is a choice and any are.
pub(super) fn prefer(candidates: &mut Vec<usize>, wanted: impl Fn(usize) -> bool) {
    if candidates.len() > 1 && candidates.iter().any(|&it| wanted(it)) {
        candidates.retain(|&it| wanted(it));
    }
}

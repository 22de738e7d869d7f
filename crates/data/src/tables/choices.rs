//! What a user may say of a table's columns. Whatever they leave open is inferred from its cells.

use std::collections::HashSet;

use super::Schema;
use super::ids::is_plainly_an_id;
use super::schema::finder;
use super::sheet::{Column, Sheet};
use crate::error::{Cause, excerpt, fail};
use crate::spelling::{IGNORE, INPUTS, MODEL, OptionName, TARGET, TASK};
use crate::{Error, Result};

/// The most parts into which commas may have cut one column's name.
const MAX_NAME_PARTS: usize = 8;

/// What a model makes of a table's target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum TaskKind {
    /// Each different value is a class.
    Classify,
    /// The values are quantities.
    Regress,
}

/// The roles of a table's columns. A column is given by its name, or by its number from 1.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Choices {
    /// The column to predict. By default, the last that is not ignored.
    pub target: Option<String>,
    /// What to make of it. By default, what its cells suggest.
    pub task: Option<TaskKind>,
    /// The inputs. If there are none, they are all other columns but ids and free text.
    pub inputs: Vec<String>,
    /// Columns that are no inputs.
    pub ignore: Vec<String>,
}

impl Choices {
    /// Refuses whatever differs from the `schema` of a trained model, whose weights fit no other.
    pub fn check_against(&self, schema: &Schema) -> Result<()> {
        let columns = schema.columns();
        let find = lookup(&columns);
        let places = |names| {
            let found = rejoined(names, &find).into_iter().map(Result::ok);
            found.map(|at| Some(columns[at?].place)).collect::<HashSet<_>>()
        };
        let own_inputs: HashSet<_> = schema.input_places().into_iter().map(Some).collect();
        let (task, word) = match schema.classes.len() {
            0 => (TaskKind::Regress, "regress"),
            _ => (TaskKind::Classify, "classify"),
        };
        let is_other =
            |name: &String| find(name).is_none_or(|at| columns[at].name != schema.target);
        let own = if self.target.as_ref().is_some_and(is_other) {
            format!("{TARGET} is `{}`", schema.target)
        } else if self.task.is_some_and(|it| it != task) {
            format!("{TASK} is {word}")
        } else if !self.inputs.is_empty() && places(&self.inputs) != own_inputs
            || !places(&self.ignore).is_disjoint(&own_inputs)
        {
            format!("choice of {INPUTS} is {}", excerpt(&schema.inputs))
        } else {
            return Ok(());
        };
        Err(Error::Setting(format!(
            "this model's {own}, and stays so; for another, start from {MODEL:#}tabm, linear or mlp"
        )))
    }

    /// Finds the columns that are named, and the target if it is not.
    pub(super) fn roles<'a>(&self, sheet: &'a Sheet) -> Result<Roles<'a>, Cause> {
        let (columns, find) = (&sheet.columns, lookup(&sheet.columns));
        let given = sheet.split_target().1.map(|it| it.place);
        if columns.len() < 2 && sheet.frame().is_some() {
            fail!("it has one column, and training needs inputs and a target");
        } else if columns.len() < 2 {
            fail!(
                "it has one column, and training needs inputs and a target, with tabs, commas \
                 or semicolons between them"
            );
        }
        let all = |flag: OptionName, names: &[String]| -> Result<Vec<usize>, Cause> {
            rejoined(names, &find).into_iter().collect::<Result<_, _>>().map_err(|name| {
                let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
                Cause(format!(
                    "it has no column `{name}`; give {flag} one of {}, or a number from 1",
                    excerpt(&names)
                ))
            })
        };
        let ignored: HashSet<_> = all(IGNORE, &self.ignore)?.into_iter().collect();
        let others = || (0..columns.len()).filter(|at| !ignored.contains(at));
        let chosen = all(TARGET, self.target.as_slice())?.pop().or(given);
        if given.is_some() && chosen != given {
            fail!("its target is given apart from its columns, so {TARGET} cannot name another");
        }
        let Some(target) = chosen.or(others().next_back()) else {
            fail!("{IGNORE} leaves no column")
        };
        let name = &columns[target].name;
        if ignored.contains(&target) {
            fail!("column `{name}` is the {TARGET}, so {IGNORE} cannot name it");
        }
        if chosen.is_none() && is_plainly_an_id(sheet, &columns[target]) {
            fail!("the last column, `{name}`, is an id; name the column to predict with {TARGET}");
        }
        let (mut inputs, mut seen) = (all(INPUTS, &self.inputs)?, HashSet::new());
        for &at in &inputs {
            let name = &columns[at].name;
            if at == target {
                fail!(
                    "column `{name}` is the target; take it from {INPUTS}, or give another {TARGET}"
                );
            } else if ignored.contains(&at) {
                fail!("both {INPUTS} and {IGNORE} name column `{name}`");
            } else if !seen.insert(at) {
                fail!("{INPUTS} names column `{name}` twice");
            }
        }
        if self.inputs.is_empty() {
            inputs.extend(others().filter(|&at| at != target));
        }
        if inputs.is_empty() {
            fail!("{IGNORE} leaves no input");
        }
        Ok(Roles { sheet, inputs, target })
    }
}

/// The inputs and the target, by their places among a sheet's columns.
pub(super) struct Roles<'a> {
    pub sheet: &'a Sheet,
    pub inputs: Vec<usize>,
    pub target: usize,
}

impl<'a> Roles<'a> {
    pub fn input_columns(&self) -> Vec<&'a Column> {
        self.inputs.iter().map(|&at| &self.sheet.columns[at]).collect()
    }

    pub fn target_column(&self) -> &'a Column {
        &self.sheet.columns[self.target]
    }
}

/// Finds a column by its name, or else by its number from 1.
fn lookup(columns: &[Column]) -> impl Fn(&str) -> Option<usize> {
    let by_name = finder(columns);
    move |name| {
        let by_number = || {
            let place = name.trim().parse::<usize>().ok()?.checked_sub(1)?;
            columns.binary_search_by_key(&place, |column| column.place).ok()
        };
        by_name(name.trim()).or_else(by_number)
    }
}

/// The column of each name, or the name if it has none. A command line cuts its lists at commas, so
/// neighbours that together spell a column's name are that column.
fn rejoined<'a>(
    mut names: &'a [String],
    find: &impl Fn(&str) -> Option<usize>,
) -> Vec<Result<usize, &'a str>> {
    let mut columns = Vec::new();
    while let [first, ..] = names {
        let mut lengths = (1..=names.len().min(MAX_NAME_PARTS)).rev();
        let found = lengths.find_map(|parts| Some((parts, find(&names[..parts].join(","))?)));
        columns.push(found.map(|it| it.1).ok_or(first.as_str()));
        names = &names[found.map_or(1, |it| it.0)..];
    }
    columns
}

//! Which columns a model takes and predicts, and where a file has them.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::sheet::{Column, Sheet};
use crate::error::{Cause, excerpt, fail};

/// The columns of the table that a model was trained on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schema {
    /// The names of the input columns or, without a header, their places from 1.
    pub inputs: Vec<String>,
    /// The same for the column that is predicted.
    pub target: String,
    /// The texts in that column, sorted. There are none if it holds numbers.
    pub classes: Vec<String>,
    /// The number of inputs to the left of the target.
    pub(super) target_place: usize,
    pub(super) has_header: bool,
    pub(super) decimal_comma: bool,
}

/// The columns of a sheet that are read.
pub(super) struct Selection<'a> {
    pub inputs: Vec<&'a Column>,
    pub target: Option<&'a Column>,
}

impl Schema {
    /// The columns of `sheet`, of which `target` names one. The cells have yet to give the rest.
    pub(super) fn of(sheet: &Sheet, target: Option<&str>) -> Result<Self, Cause> {
        let mut inputs: Vec<_> = sheet.columns.iter().map(|it| it.name.clone()).collect();
        if inputs.len() < 2 {
            fail!(
                "it has one column, and training needs inputs and a target, with tabs, commas \
                 or semicolons between them"
            );
        }
        let target_place = target.map_or(Ok(inputs.len() - 1), |name| {
            let at = |it: &Column| name.parse() == Ok(it.place + 1);
            finder(sheet)(name).or_else(|| sheet.columns.iter().position(at)).ok_or_else(|| {
                Cause(format!(
                    "it has no column `{name}`; give --target one of {}, or a number from 1",
                    excerpt(&inputs)
                ))
            })
        })?;
        let (target, has_header) = (inputs.remove(target_place), sheet.has_header);
        let classes = Vec::new();
        Ok(Self { inputs, target, classes, target_place, has_header, decimal_comma: false })
    }

    /// Goes by name where both tables have a header, and else by place.
    pub(super) fn select<'a>(&self, sheet: &'a Sheet) -> Result<Selection<'a>, Cause> {
        let columns = &sheet.columns;
        if self.has_header && sheet.has_header {
            let find = finder(sheet);
            let named = |name: &String| find(name).map(|at| &columns[at]);
            if let Some(lacking) = self.inputs.iter().find(|name| named(name).is_none()) {
                let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
                fail!("the model takes a column `{lacking}`, and it has only {}", excerpt(&names));
            }
            let inputs = self.inputs.iter().filter_map(named).collect();
            return Ok(Selection { inputs, target: named(&self.target) });
        }
        let (mut inputs, wanted) = (Vec::from_iter(columns), self.inputs.len());
        let target = match columns.len().checked_sub(wanted) {
            Some(0) => None,
            Some(1) => Some(inputs.remove(self.target_place.min(wanted))),
            _ => fail!(
                "it has {} columns, and the model takes {wanted}, or {} with the target",
                columns.len(),
                wanted + 1
            ),
        };
        Ok(Selection { inputs, target })
    }
}

/// Finds the column of a name, if need be the first that has it in another case.
fn finder(sheet: &Sheet) -> impl Fn(&str) -> Option<usize> {
    let names = || sheet.columns.iter().map(|column| column.name.as_str()).enumerate().rev();
    let exact: HashMap<_, _> = names().map(|(at, name)| (name, at)).collect();
    let lowered: HashMap<_, _> = names().map(|(at, name)| (name.to_lowercase(), at)).collect();
    move |name| exact.get(name).or_else(|| lowered.get(&name.to_lowercase())).copied()
}

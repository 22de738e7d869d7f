//! Which columns a model takes and predicts, and where a file has them.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::choices::Roles;
use super::ids::may_hold_ids;
use super::sheet::{Column, Sheet};
use super::target::codes_of;
use crate::error::{Cause, excerpt, fail};

/// The columns of the table that a model was trained on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Schema {
    /// The names of the input columns or, without a header, their places from 1.
    pub inputs: Vec<String>,
    /// The same for the column that is predicted.
    pub target: String,
    /// The classes in that column: texts in order, or numbers by value. Quantities have none.
    pub classes: Vec<String>,
    /// The table's other columns: ids, and those that were not chosen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// The number of columns to the left of each input. Empty if all are inputs, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) places: Vec<usize>,
    /// The number of columns to the left of the target.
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
    /// The columns that have `roles`. The cells have yet to give the decimal mark.
    pub(super) fn of(roles: &Roles, classes: Vec<String>) -> Self {
        let (columns, has_header) = (&roles.sheet.columns, roles.sheet.has_header);
        let name = |at: usize| columns[at].name.clone();
        let used: HashSet<_> = roles.inputs.iter().chain([&roles.target]).collect();
        let left_out: Vec<_> =
            (0..columns.len()).filter(|at| !used.contains(at)).map(name).collect();
        let is_plain = left_out.is_empty() && roles.inputs.is_sorted();
        Self {
            inputs: roles.inputs.iter().map(|&at| name(at)).collect(),
            target: name(roles.target),
            classes,
            left_out,
            places: if is_plain { Vec::new() } else { roles.inputs.clone() },
            target_place: roles.target,
            has_header,
            decimal_comma: false,
        }
    }

    /// Whether its parts agree, as those of a file that was edited may not.
    pub fn is_consistent(&self) -> bool {
        let places: HashSet<_> =
            self.input_places().into_iter().chain([self.target_place]).collect();
        let is_ordered = match codes_of(&self.classes) {
            Some(codes) => codes.is_sorted(),
            None => self.classes.is_sorted(),
        };
        !self.inputs.is_empty()
            && is_ordered
            && [0, self.inputs.len()].contains(&self.places.len())
            && places.len() == self.inputs.len() + 1
            && places.iter().all(|&place| place < self.width())
    }

    /// The number of columns in the model's table.
    fn width(&self) -> usize {
        self.inputs.len() + 1 + self.left_out.len()
    }

    pub(super) fn input_places(&self) -> Vec<usize> {
        match self.places.len() {
            0 => (0..=self.inputs.len()).filter(|&place| place != self.target_place).collect(),
            _ => self.places.clone(),
        }
    }

    /// The inputs and the target, as the model's table had them.
    pub(super) fn columns(&self) -> Vec<Column> {
        let places = self.input_places().into_iter().chain([self.target_place]);
        let names = self.inputs.iter().chain([&self.target]).cloned();
        let mut columns: Vec<_> =
            places.zip(names).map(|(place, name)| Column { place, name }).collect();
        columns.sort_by_key(|column| column.place);
        columns
    }

    /// Goes by name where both tables have a header, and else by place.
    pub(super) fn select<'a>(&self, sheet: &'a Sheet) -> Result<Selection<'a>, Cause> {
        if !self.is_consistent() {
            fail!("the model's record of its columns is damaged");
        }
        let columns = &sheet.columns;
        if self.has_header && sheet.has_header {
            let find = finder(columns);
            // `T` is no other spelling of `t` if the model's table had both.
            let own: HashSet<_> =
                self.inputs.iter().chain(&self.left_out).chain([&self.target]).collect();
            let named = |name: &String| {
                let found = find(name).map(|at| &columns[at]);
                found.filter(|it| it.name == *name || !own.contains(&it.name))
            };
            if let Some(lacking) = self.inputs.iter().find(|name| named(name).is_none()) {
                let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
                fail!("the model takes a column `{lacking}`, and it has only {}", excerpt(&names));
            }
            let inputs = self.inputs.iter().filter_map(named).collect();
            return Ok(Selection { inputs, target: named(&self.target) });
        }
        let (count, wanted, width) = (columns.len(), self.inputs.len(), self.width());
        let places = self.input_places();
        let without_target =
            |place: usize| &columns[place - usize::from(place > self.target_place)];
        let inputs = if count == width {
            places.iter().map(|&place| &columns[place]).collect()
        } else if count + 1 == width {
            // With one column left out, as many remain if it is that one which a file lacks.
            if let [name] = &self.left_out[..]
                && let Some(place) =
                    (0..width).find(|place| *place != self.target_place && !places.contains(place))
                && !may_hold_ids(sheet, without_target(place))
            {
                fail!(
                    "its {count} columns go by order, and could lack either the target or column \
                     `{name}`; give it all {width}, or only the {wanted} inputs"
                );
            }
            places.iter().map(|&place| without_target(place)).collect()
        } else if count == wanted {
            columns.iter().collect()
        } else {
            let all = if width > wanted + 1 { "all of its own table" } else { "the target" };
            fail!("it has {count} columns, and the model takes {wanted}, or {width} with {all}")
        };
        Ok(Selection { inputs, target: (count == width).then(|| &columns[self.target_place]) })
    }
}

/// Finds the column of a name, if need be the first that has it in another case.
pub(super) fn finder(columns: &[Column]) -> impl Fn(&str) -> Option<usize> {
    let names = || columns.iter().map(|column| column.name.as_str()).enumerate().rev();
    let exact: HashMap<_, _> = names().map(|(at, name)| (name, at)).collect();
    let lowered: HashMap<_, _> = names().map(|(at, name)| (name.to_lowercase(), at)).collect();
    move |name| exact.get(name).or_else(|| lowered.get(&name.to_lowercase())).copied()
}

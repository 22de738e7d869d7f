//! Which columns a model takes and predicts, and where a file has them.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::choices::Roles;
use super::frame::numbered;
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
    /// How each input is read. Empty if all are plain numbers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) formats: Vec<Format>,
    /// Those of the other columns that their own cells ruled out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unfit: Vec<(String, Unfit)>,
    /// The table's other columns: the unfit, and those that were not chosen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// The number of columns to the left of each input. Empty if all are inputs, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) places: Vec<usize>,
    /// The number of columns to the left of the target.
    pub(super) target_place: usize,
    pub(super) has_header: bool,
    pub(super) decimal_comma: bool,
    /// Semicolons mostly come with decimal commas, so a few new rows may not show that these do not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_points_and_semicolons: bool,
}

/// What an input's cells hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
#[non_exhaustive]
pub enum Format {
    /// Numbers.
    Number {
        /// Such as `$`, `%` or `kg`, or nothing.
        unit: String,
        /// Whether a cell that is no number is a gap, and not an error.
        words_are_gaps: bool,
    },
    /// Words for yes and no, or 1 and 0.
    Boolean,
    /// Texts that recur.
    Category {
        /// Whether letter case tells them apart.
        has_case: bool,
    },
    /// Dates, times or both.
    Date {
        /// Whether days come before months in `01/02/2020`, if any cell has shown it.
        day_first: Option<bool>,
        /// Whether a cell that is no date is a gap, and not an error.
        words_are_gaps: bool,
    },
}

static PLAIN_NUMBER: Format = Format::Number { unit: String::new(), words_are_gaps: false };

impl Default for Format {
    fn default() -> Self {
        PLAIN_NUMBER.clone()
    }
}

/// Why a column is no input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Unfit {
    /// It only tells the rows apart.
    Id,
    /// Its texts hardly recur.
    Text,
    /// It has only gaps.
    Empty,
}

/// The columns of a sheet that are read.
pub(super) struct Selection<'a> {
    pub inputs: Vec<&'a Column>,
    pub target: Option<&'a Column>,
    /// Whether they have names, and go by order even so.
    pub ignores_names: bool,
}

impl Schema {
    /// The columns that have `roles`. The cells have yet to give their formats.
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
            formats: Vec::new(),
            unfit: Vec::new(),
            left_out,
            places: if is_plain { Vec::new() } else { roles.inputs.clone() },
            target_place: roles.target,
            has_header,
            decimal_comma: false,
            has_points_and_semicolons: false,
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
            && [0, self.inputs.len()].contains(&self.formats.len())
            && [0, self.inputs.len()].contains(&self.places.len())
            && places.len() == self.inputs.len() + 1
            && places.iter().all(|&place| place < self.width())
    }

    /// How the input at this place among the inputs is read.
    pub fn format(&self, input: usize) -> &Format {
        self.formats.get(input).unwrap_or(&PLAIN_NUMBER)
    }

    /// Whether a table of so many cells in a row, and with no header, may have a model's column in each.
    pub(super) fn takes_by_order(&self, cells: usize) -> bool {
        // The names of its own table's columns are their places, which skip any that were empty.
        let names = self.inputs.iter().chain(&self.left_out).chain([&self.target]);
        let had_blanks =
            !self.has_header && names.flat_map(|it| it.parse()).max() > Some(self.width());
        !had_blanks && [self.width(), self.width() - 1, self.inputs.len()].contains(&cells)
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

    /// Goes by name where both tables have names, and else by place.
    pub(super) fn select<'a>(
        &self,
        sheet: &'a Sheet,
        wants_target: bool,
    ) -> Result<Selection<'a>, Cause> {
        if !self.is_consistent() {
            fail!("the model's record of its columns is damaged");
        }
        let (columns, given) = sheet.split_target();
        let find = finder(columns);
        // `T` is no other spelling of `t` if the model's table had both.
        let own: HashSet<_> =
            self.inputs.iter().chain(&self.left_out).chain([&self.target]).collect();
        let named = |name: &String| {
            let found = find(name).map(|at| &columns[at]);
            found.filter(|it| it.name == *name || !own.contains(&it.name))
        };
        let inputs: Vec<_> = self.inputs.iter().filter_map(named).collect();
        let lacking = self.inputs.iter().find(|name| named(name).is_none());

        // In memory, `x0, x1, ...` stand in for names, and count only where they fit.
        let (has_names, had_names) = match sheet.frame() {
            None => (sheet.has_header, self.has_header),
            Some(frame) => {
                let are_places = columns.iter().all(|it| it.name == numbered(it.place));
                let places = self.input_places().into_iter().map(numbered);
                let were_places = places.eq(self.inputs.iter().map(String::as_str));
                (
                    frame.is_named && (!are_places || lacking.is_none()),
                    self.has_header && !(were_places && inputs.is_empty()),
                )
            }
        };
        if !(has_names && had_names) {
            let (inputs, target) = self.by_place(sheet, wants_target)?;
            return Ok(Selection { inputs, target, ignores_names: has_names });
        } else if let Some(lacking) = lacking {
            let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
            fail!("the model takes a column `{lacking}`, and it has only {}", excerpt(&names));
        }
        let target = given.or(named(&self.target)).filter(|_| wants_target);
        Ok(Selection { inputs, target, ignores_names: false })
    }

    /// The inputs and the target.
    fn by_place<'a>(
        &self,
        sheet: &'a Sheet,
        wants_target: bool,
    ) -> Result<(Vec<&'a Column>, Option<&'a Column>), Cause> {
        let (columns, given) = sheet.split_target();
        let (count, wanted, width) = (columns.len(), self.inputs.len(), self.width());
        // One file may serve both `eval` and `predict`. In an array, a column too many is a mistake.
        let may_have_target = sheet.frame().is_none() || wants_target && given.is_none();
        let has_target = may_have_target && count == width;
        let places = self.input_places();
        let without_target =
            |place: usize| &columns[place - usize::from(place > self.target_place)];
        let inputs = if has_target {
            places.iter().map(|&place| &columns[place]).collect()
        } else if count + 1 == width {
            // With one column left out, as many remain if it is that one which a file lacks.
            if let [name] = &self.left_out[..]
                && let Some(place) =
                    (0..width).find(|place| *place != self.target_place && !places.contains(place))
                && !may_hold_ids(sheet, without_target(place))
            {
                let all = if may_have_target { format!("all {width}, or ") } else { String::new() };
                fail!(
                    "its {count} columns go by order, and could lack either the target or column \
                     `{name}`; give it {all}only the {wanted} inputs"
                );
            }
            places.iter().map(|&place| without_target(place)).collect()
        } else if count == wanted {
            columns.iter().collect()
        } else if !may_have_target {
            fail!("it has {count} columns, and the model takes {}", excerpt(&self.inputs))
        } else {
            let all = if width > wanted + 1 { "all of its own table" } else { "the target" };
            fail!("it has {count} columns, and the model takes {wanted}, or {width} with {all}")
        };
        Ok((
            inputs,
            given.or(has_target.then(|| &columns[self.target_place])).filter(|_| wants_target),
        ))
    }
}

/// Finds the column of a name, if need be the first that has it in another case.
pub(super) fn finder(columns: &[Column]) -> impl Fn(&str) -> Option<usize> {
    let names = || columns.iter().map(|column| column.name.as_str()).enumerate().rev();
    let exact: HashMap<_, _> = names().map(|(at, name)| (name, at)).collect();
    let lowered: HashMap<_, _> = names().map(|(at, name)| (name.to_lowercase(), at)).collect();
    move |name| exact.get(name).or_else(|| lowered.get(&name.to_lowercase())).copied()
}

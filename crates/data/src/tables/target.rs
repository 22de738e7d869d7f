//! Whether a table's target holds quantities or classes, and which.

use std::collections::{BTreeSet, HashMap};

use unicode_normalization::UnicodeNormalization;

use super::TaskKind;
use super::cells::{Numbers, brief};
use super::names::Name;
use super::number::{Mark, either_number, is_missing, is_quantity, names_no_class};
use super::row::Row;
use super::sheet::{Column, Sheet};
use crate::error::{Cause, excerpt, fail};
use crate::spelling::{TARGET, TASK};

const MAX_CLASSES: usize = 10_000;
/// More whole numbers than these are a quantity, unless the column's name says otherwise.
const FEW_CODES: usize = 10;
/// Up to so many, a note says that they could be codes.
const POSSIBLE_CODES: usize = 100;
/// Codes recur, while each value of a short table of quantities may well be whole.
const LEAST_ROWS_PER_CODE: usize = 3;
/// From 2^53 on, an f64 takes neighbouring whole numbers for one.
const MAX_CODE: f64 = 9e15;
/// Each is a class in one table, as beside `mild` and `severe`, and a gap in another.
const DOUBTFUL_CLASSES: [&str; 3] = ["none", "unknown", "missing"];

/// What the cells of a target's column hold.
pub(super) struct Target<'a> {
    column: &'a Column,
    task: Option<TaskKind>,
    /// The different cells that are not gaps, up to one past the limit of classes.
    cells: BTreeSet<String>,
    /// The rows that have such a cell.
    known: usize,
    pub rows: usize,
    /// Whether the cells are read as numbers, be they quantities or codes.
    pub is_numeric: bool,
}

impl<'a> Target<'a> {
    pub fn survey(
        sheet: &Sheet,
        column: &'a Column,
        task: Option<TaskKind>,
    ) -> Result<Self, Cause> {
        let (mut cells, mut numbers, mut texts) = (BTreeSet::new(), 0, 0);
        let (mut rows, mut gaps) = (0, 0);
        for row in sheet.rows() {
            let row = row?;
            let cell = &*row.cell(column.place);
            rows += 1;
            if is_quantity(cell) {
                numbers += 1;
            } else if names_no_class(cell) {
                gaps += 1;
                continue;
            } else {
                texts += usize::from(!is_missing(cell));
            }
            if cells.len() <= MAX_CLASSES && !cells.contains(cell) {
                cells.insert(cell.to_owned());
            }
        }
        let is_code = |cell: &str| either_number(cell).is_some_and(|it| it.abs() < MAX_CODE);
        let is_numeric = match task {
            Some(TaskKind::Regress) => true,
            Some(TaskKind::Classify) => cells.iter().all(|it| is_code(it) || is_missing(it)),
            None => texts <= numbers,
        };
        if is_numeric {
            cells.retain(|cell| !is_missing(cell));
        } else if !cells.contains("+") {
            cells.remove("-");
        }
        Ok(Self { column, task, cells, known: rows - gaps, rows, is_numeric })
    }

    /// The classes in order, or none for quantities. `notes` gets what was in doubt.
    pub fn classes(&self, mark: Mark, notes: &mut Vec<String>) -> Result<Vec<String>, Cause> {
        let name = &self.column.name;
        let classes = match (self.is_numeric, self.task) {
            (false, _) => self.cells.iter().cloned().collect(),
            (true, Some(TaskKind::Regress)) => return Ok(Vec::new()),
            (true, Some(TaskKind::Classify)) => {
                self.codes(mark).into_iter().map(|it| it.1).collect()
            }
            (true, None) => match self.likely_codes(mark, notes) {
                Some(codes) => codes,
                None => return Ok(Vec::new()),
            },
        };
        match (classes.len(), self.known) {
            (0, _) => fail!("the target, column `{name}`, has only gaps; choose another {TARGET}"),
            (1, known) if known < self.rows => fail!(
                "the target, column `{name}`, has only one class, as an empty cell, NA and the \
                 like are none; name the other class, or choose another {TARGET}"
            ),
            (1, _) => {
                fail!("the target, column `{name}`, has only one class; choose another {TARGET}")
            }
            _ if self.cells.len() > MAX_CLASSES => fail!(
                "the target, column `{name}`, has over {MAX_CLASSES} classes, which is the limit"
            ),
            (count, rows) if count > 5 && 2 * count > rows && self.task.is_none() => fail!(
                "the target, column `{name}`, has {count} different texts in {rows} rows, so they \
                 are no classes; write it as plain numbers, choose another {TARGET}, or give \
                 {TASK:#}classify"
            ),
            _ => {}
        }
        notes.extend(note_doubtful(&classes));
        notes.extend(note_lookalikes(&classes).filter(|_| !self.is_numeric));
        Ok(classes)
    }

    /// The different numbers in rising order, each with its name as a class.
    fn codes(&self, mark: Mark) -> Vec<(f64, String)> {
        let code = |cell: &String| {
            // Adding 0 turns -0 into 0.
            let value = mark.parse(cell)? + 0.0;
            // A postcode keeps its leading zeros.
            let is_plain = cell.bytes().all(|byte| byte.is_ascii_digit());
            Some((value, if is_plain { cell.clone() } else { value.to_string() }))
        };
        let mut codes: Vec<_> = self.cells.iter().filter_map(code).collect();
        codes.sort_by(|a, b| a.0.total_cmp(&b.0));
        codes.dedup_by_key(|code| code.0);
        codes
    }

    /// The names of the numbers, if they are likelier to be codes than quantities.
    fn likely_codes(&self, mark: Mark, notes: &mut Vec<String>) -> Option<Vec<String>> {
        let (values, codes): (Vec<_>, Vec<_>) = self.codes(mark).into_iter().unzip();
        let (column, name, count) = (&self.column.name, Name::new(&self.column.name), codes.len());
        let could_be = (2..=MAX_CLASSES).contains(&count)
            && values.iter().all(|value| value.fract() == 0.0 && value.abs() < MAX_CODE)
            && (LEAST_ROWS_PER_CODE * count <= self.known || values == [0.0, 1.0]);
        let is_few = count <= FEW_CODES && !name.is_of_a_measure();
        if could_be && (is_few || values == [0.0, 1.0] || name.is_of_a_class()) {
            notes.push(format!(
                "the target, column `{column}`, holds only {}, which are taken for classes; \
                 {TASK:#}regress takes them for quantities",
                excerpt(&codes)
            ));
            return Some(codes);
        }
        if could_be && count <= POSSIBLE_CODES {
            notes.push(format!(
                "the target, column `{column}`, holds {count} different whole numbers, which are \
                 taken for quantities; {TASK:#}classify takes them for classes"
            ));
        }
        None
    }
}

fn note_doubtful(classes: &[String]) -> Option<String> {
    let is_doubtful =
        |it: &&String| DOUBTFUL_CLASSES.iter().any(|one| one.eq_ignore_ascii_case(it));
    let class = classes.iter().find(is_doubtful)?;
    Some(format!("`{class}` is taken for a class; where the class is not known, write NA"))
}

/// A note on classes that may be one, typed in two ways. They stay apart, as `a` and `A` can be two.
pub(crate) fn note_lookalikes(classes: &[String]) -> Option<String> {
    let mut firsts = HashMap::new();
    let mut pairs = classes.iter().filter_map(|class| {
        let plain = class.nfkc().flat_map(char::to_lowercase);
        let plain: String = plain.filter(|&it| !it.is_whitespace() && it != '.').collect();
        Some((firsts.insert(plain, class)?, class))
    });
    let (first, second) = pairs.next()?;
    let more = match pairs.count() {
        0 => String::new(),
        count => format!(", as are {count} more that look alike"),
    };
    Some(format!(
        "`{}` and `{}` are taken for two classes{more}; if they are one, spell them the same",
        brief(first),
        brief(second)
    ))
}

/// The values of classes that are all numbers. `1` and `1.0` then name the same one.
pub(super) fn codes_of(classes: &[String]) -> Option<Vec<f64>> {
    let code = |class: &String| class.parse().ok().filter(|it: &f64| it.abs() < MAX_CODE);
    classes.iter().map(code).collect()
}

/// Reads targets as a model has them.
pub(super) struct Targets<'a> {
    column: &'a Column,
    classes: &'a [String],
    codes: Option<Vec<f64>>,
    /// The number of rows that have no class, and the first of them.
    gaps: Option<(usize, Row<'a>)>,
}

impl<'a> Targets<'a> {
    pub fn new(column: &'a Column, classes: &'a [String]) -> Self {
        Self { column, classes, codes: codes_of(classes), gaps: None }
    }

    /// A quantity, or a place among the classes. `None` if the row has no class.
    pub fn read(&mut self, numbers: &Numbers, row: &Row<'a>) -> Result<Option<f64>, Cause> {
        let cell = &*row.cell(self.column.place);
        let (place, is_gap) = match &self.codes {
            _ if self.classes.is_empty() => return numbers.read(row, self.column).map(Some),
            Some(_) if is_missing(cell) || names_no_class(cell) => (None, true),
            Some(codes) => {
                let value = numbers.read(row, self.column)? + 0.0;
                (codes.binary_search_by(|code| code.total_cmp(&value)).ok(), false)
            }
            // A model's own classes come first, whatever they are called.
            None => (
                self.classes.binary_search_by(|class| class.as_str().cmp(cell)).ok(),
                cell == "-" || names_no_class(cell),
            ),
        };
        if place.is_none() && !is_gap {
            let at = numbers.sheet.locate(row, self.column);
            fail!("{at}: the model has no class `{}`", brief(cell));
        } else if place.is_none() {
            self.gaps.get_or_insert_with(|| (0, row.clone())).0 += 1;
        }
        Ok(place.map(|place| place as f64))
    }

    /// Says which rows were left out.
    pub fn note(&self) -> Option<String> {
        let (count, first) = self.gaps.as_ref()?;
        let cell = match &*first.cell(self.column.place) {
            "" => "an empty cell".into(),
            cell => format!("`{cell}`"),
        };
        let name = &self.column.name;
        Some(match count {
            1 => format!("{first} is left out, as {cell} in column `{name}` is no class"),
            _ => format!(
                "{count} rows are left out, as they have no class in column `{name}`; the first \
                 is {first}, with {cell}"
            ),
        })
    }
}

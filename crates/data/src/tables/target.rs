//! Whether a table's target holds quantities or classes, and which.

use std::collections::{BTreeSet, HashMap};

use unicode_normalization::UnicodeNormalization;

use super::TaskKind;
use super::cells::CellReader;
use super::names::Name;
use super::number::{
    Mark, Quantity, either_number, is_gap, is_missing, is_number, is_quantity, names_no_class,
    truth,
};
use super::record::{Record, brief};
use super::sheet::Column;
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
    /// The rows that have such a cell, and those of them that have a number or a text.
    known: usize,
    numbers: usize,
    texts: usize,
    rows: usize,
    /// Whether the cells are read as numbers, be they quantities or codes.
    pub is_numeric: bool,
}

impl<'a> Target<'a> {
    pub fn new(column: &'a Column, task: Option<TaskKind>) -> Self {
        let [known, numbers, texts, rows] = [0; 4];
        Self {
            column,
            task,
            cells: BTreeSet::new(),
            known,
            numbers,
            texts,
            rows,
            is_numeric: false,
        }
    }

    pub fn observe(&mut self, row: &Record) {
        let (place, cell) = (self.column.place, row.cell(self.column.place));
        self.rows += 1;
        if row.number(place).is_some() || is_quantity(cell) {
            self.numbers += 1;
        } else if names_no_class(cell) {
            return;
        } else {
            self.texts += usize::from(!is_gap(cell));
        }
        self.known += 1;
        if self.cells.len() <= MAX_CLASSES && !self.cells.contains(&*row.shown(place)) {
            self.cells.insert(row.shown(place).into());
        }
    }

    /// Decides whether the cells are numbers, once all were observed. So many are `quantities`, with any one unit.
    pub fn settle(&mut self, quantities: usize) {
        let cells = &mut self.cells;
        let is_code = |cell: &str| either_number(cell).is_some_and(|it| it.abs() < MAX_CODE);
        // `<30` and `3+` are classes, and so is a word that recurs among a few codes.
        let is_range = |cell: &String| is_quantity(cell) && !is_number(Quantity::of(cell).digits);
        let are_labels = cells.len() <= FEW_CODES
            && (cells.iter().any(is_range) || self.texts >= LEAST_ROWS_PER_CODE);
        self.is_numeric = match self.task {
            Some(TaskKind::Regress) => true,
            Some(TaskKind::Classify) => cells.iter().all(|it| is_code(it) || is_missing(it)),
            None if are_labels => false,
            None if 2 * quantities > self.known => true,
            None => self.texts <= self.numbers && (self.numbers > 0 || cells.len() < 2),
        };
        if self.is_numeric {
            cells.retain(|cell| !is_gap(cell));
        } else if !cells.contains("+") {
            cells.remove("-");
        }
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
    note_alike(classes, "classes")
}

/// The same for any `kind` of names.
pub(super) fn note_alike(names: &[String], kind: &str) -> Option<String> {
    let mut firsts = HashMap::new();
    let mut pairs = names.iter().filter_map(|class| {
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
        "`{}` and `{}` are taken for two {kind}{more}; if they are one, spell them the same",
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
    cells: CellReader<'a>,
    classes: &'a [String],
    codes: Option<Vec<f64>>,
    /// The number of rows that have no target, and the first of them.
    gaps: Option<(usize, Record)>,
}

impl<'a> Targets<'a> {
    pub fn new(cells: CellReader<'a>, classes: &'a [String]) -> Self {
        Self { cells, classes, codes: codes_of(classes), gaps: None }
    }

    /// A quantity, or a place among the classes. `None` if the row has neither.
    pub fn read(&mut self, row: &Record) -> Result<Option<f64>, Cause> {
        let (target, is_gap) = match &self.codes {
            _ if self.classes.is_empty() => {
                (Some(self.cells.read(row)?).filter(|it| !it.is_nan()), true)
            }
            Some(codes) => {
                let word =
                    truth(row.cell(self.cells.column.place)).filter(|_| codes[..] == [0.0, 1.0]);
                let value = word.map_or_else(|| self.cells.read(row), |it| Ok(it.into()))? + 0.0;
                let place = codes.binary_search_by(|code| code.total_cmp(&value));
                (place.ok().map(|it| it as f64), value.is_nan())
            }
            // A model's own classes come first, whatever they are called.
            None => {
                let cell = &*row.shown(self.cells.column.place);
                let is_gap = || cell == "-" || names_no_class(cell);
                let exact = self.classes.binary_search_by(|class| class.as_str().cmp(cell)).ok();
                let place = exact.or_else(|| self.respelt(cell).filter(|_| !is_gap()));
                (place.map(|it| it as f64), place.is_none() && is_gap())
            }
        };
        if target.is_none() && !is_gap {
            let CellReader { sheet, column, .. } = self.cells;
            let class = brief(&row.shown(column.place));
            fail!("{}: the model has no class `{class}`", sheet.locate(row.line, column));
        } else if target.is_none() {
            self.gaps.get_or_insert_with(|| (0, row.clone())).0 += 1;
        }
        Ok(target)
    }

    /// The one class that `cell` spells in another letter case, or as another word for yes or no.
    fn respelt(&self, cell: &str) -> Option<usize> {
        let says = |it: &str| truth(it).or_else(|| ["0", "1"].contains(&it).then_some(it == "1"));
        let is_boolean =
            self.classes.len() == 2 && self.classes.iter().all(|it| says(it).is_some());
        let is_alike = |it: &str| {
            it.to_lowercase() == cell.to_lowercase() || is_boolean && says(it) == says(cell)
        };
        let mut alike = (0..self.classes.len()).filter(|&at| is_alike(&self.classes[at]));
        alike.next().filter(|_| alike.next().is_none())
    }

    /// Says which rows were left out.
    pub fn note(&self) -> Option<String> {
        let ((count, first), CellReader { sheet, column, .. }) = (self.gaps.as_ref()?, &self.cells);
        let cell = match first.cell(column.place) {
            "" => "an empty cell".into(),
            cell => format!("`{cell}`"),
        };
        let (first, name) = (sheet.name_row(first.line), &column.name);
        let kind = if self.classes.is_empty() { "value" } else { "class" };
        Some(match count {
            1 => format!("{first} is left out, as {cell} in column `{name}` is no {kind}"),
            _ => format!(
                "{count} rows are left out, as they have no {kind} in column `{name}`; the first \
                 is {first}, with {cell}"
            ),
        })
    }
}

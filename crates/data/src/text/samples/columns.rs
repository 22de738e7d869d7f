//! Which row of a table of texts is its header, and which columns are the text and the class.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::dialect::{Cells, Record, TOP_ROWS};
use crate::error::{Cause, excerpt, fail};
use crate::spelling::{IGNORE, INPUTS, OptionName, TARGET};
use crate::tables::Choices;
use crate::tables::number::{is_number, names_no_class};

const SURE_TEXT_NAMES: usize = 3;
/// The first few leave no doubt which column is the text.
const TEXT_NAMES: [&str; 12] = [
    "text",
    "texts",
    "sentence",
    "review",
    "comment",
    "content",
    "message",
    "tweet",
    "body",
    "question",
    "title",
    "description",
];
const CLASS_NAMES: [&str; 8] =
    ["label", "labels", "target", "class", "category", "sentiment", "intent", "topic"];
/// The rows by which a column's kind is told.
const ROWS_OF_A_KIND: usize = 1000;
const MOST_WORDS_OF_A_NAME: usize = 4;

/// The columns that a model reads: their names or, without a header, their places from 1.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TextColumns {
    /// That of the texts.
    pub text: String,
    /// That of their classes.
    pub target: String,
}

/// A table's columns, and its rows below any title and header.
pub(super) struct Layout<'a> {
    pub names: Vec<String>,
    has_names: bool,
    header: Option<&'a Record>,
    pub titles: &'a [Record],
    pub rows: &'a [Record],
}

/// The places of a table's text and class.
pub(super) struct Found {
    pub text: usize,
    pub target: Option<usize>,
    /// Where another column could have been taken as well.
    pub doubts: Vec<String>,
}

impl<'a> Layout<'a> {
    /// Any of the `expected` names shows a header.
    pub fn of_file(cells: &'a Cells, expected: &[&str]) -> Self {
        let (records, width) = (&cells.records[..], cells.width);
        let is_full = |row: &Record| {
            row.cells.len() >= width && (width == 1 || row.filled() > 1) && !row.only_counts()
        };
        // Files that were joined have their header again.
        let is_alone = |at: usize, place: usize| {
            let (row, below) = (&records[at], &records[at + 1..]);
            below.iter().all(|it| it.cell(place) != row.cell(place) || it.cells == row.cells)
        };
        let has_names = |at: usize| {
            let is_name = |place: usize| match records[at].cell(place) {
                "" => true,
                cell => {
                    !is_number(cell)
                        && cell.split_whitespace().count() <= MOST_WORDS_OF_A_NAME
                        && is_alone(at, place)
                }
            };
            is_full(&records[at]) && records[at].filled() <= width && (0..width).all(is_name)
        };
        let is_known = |cell: &str| {
            let mut known = expected.iter().chain(&TEXT_NAMES).chain(&CLASS_NAMES);
            known.any(|name| {
                cell.trim().split('_').chain([cell.trim()]).any(|it| it.eq_ignore_ascii_case(name))
            })
        };
        let top = 0..records.len().min(if width == 1 { 2 } else { TOP_ROWS });
        let first_full = top.clone().find(|&at| is_full(&records[at])).unwrap_or(0);
        // With names of its own, it is told from a row by standing over classes or numbers.
        let heads_values = |&at: &usize| {
            let (row, below) = (&records[at], &records[at + 1..]);
            let classes = Vec::from_iter((0..width).filter(|&place| recurs(below, place)));
            let is_no_class = |&place: &usize| {
                let cell = row.cell(place);
                !is_number(cell) && !names_no_class(cell) && is_alone(at, place)
            };
            (!classes.is_empty() && classes.iter().all(is_no_class))
                || (has_names(at) && (0..width).any(|place| is_numeric(below, place)))
        };
        let named = top.clone().find(|&at| records[at].cells.iter().any(is_known) && has_names(at));
        let header = named.or(Some(first_full).filter(|at| width > 1 && heads_values(at)));
        let name = |place: usize| match header.map(|at| records[at].cell(place)) {
            None | Some("") => (place + 1).to_string(),
            Some(name) => name.into(),
        };
        Self {
            names: (0..width).map(name).collect(),
            has_names: header.is_some(),
            header: header.map(|at| &records[at]),
            titles: &records[..header.unwrap_or(first_full)],
            rows: &records[header.map_or(first_full, |at| at + 1)..],
        }
    }

    pub fn of_frame(names: Vec<String>, rows: &'a [Record]) -> Self {
        Self { names, has_names: true, header: None, titles: &[], rows }
    }

    /// The header, if it might also be a row whose class no other has.
    pub fn doubtful_header(&self) -> Option<&Record> {
        let is_long = |cell: &str| cell.split_whitespace().count() > MOST_WORDS_OF_A_NAME;
        self.header.filter(|it| it.cells.iter().any(is_long))
    }

    pub fn repeats_header(&self, row: &Record) -> bool {
        self.header.is_some_and(|it| it.cells == row.cells)
    }

    /// Whether its separators are only the commas of sentences, each with a space after it.
    pub fn is_punctuation(&self) -> bool {
        let is_of_values = |place| recurs(self.rows, place) || is_numeric(self.rows, place);
        let has_spaces = |row: &Record| row.cells.iter().skip(1).all(|it| it.starts_with(' '));
        (self.names.len() > 1 && !self.has_names)
            && self.rows.iter().all(has_spaces)
            && !(0..self.names.len()).any(is_of_values)
    }

    /// The text and, if it is `wanted`, the class. What `choices` leave open goes by the names of a model's `own`
    /// columns, and else by the cells.
    pub fn find(
        &self,
        choices: &Choices,
        own: Option<&TextColumns>,
        wanted: bool,
    ) -> Result<Found, Cause> {
        let ignored: HashSet<_> =
            choices.ignore.iter().map(|it| self.chosen(IGNORE, it)).collect::<Result<_, _>>()?;
        let [own_text, own_target] = own.map(|it| self.places_of(it)).unwrap_or_default();
        let text = match &choices.inputs[..] {
            [] => own_text,
            [name] => Some(self.chosen(INPUTS, name)?),
            parts => match self.place_of(&parts.join(",")) {
                None => {
                    fail!("{INPUTS} names {} columns, and the model reads one text", parts.len())
                }
                place => place,
            },
        };
        let is_filled = |place: usize| self.rows.iter().any(|row| !row.cell(place).is_empty());
        let open = (0..self.names.len())
            .filter(|it| !ignored.contains(it) && Some(*it) != text && is_filled(*it));
        let (mut open, mut doubts) = (Vec::from_iter(open), Vec::new());
        let target = match &choices.target {
            Some(name) => Some(self.chosen(TARGET, name)?),
            None if !wanted => None,
            None if open.len() + usize::from(text.is_some()) < 2 => {
                fail!(
                    "it needs a column of texts and one of classes, with tabs, commas or semicolons between them"
                )
            }
            None => (own_target.filter(|it| open.contains(it)))
                .or_else(|| self.likely_target(&open, &mut doubts)),
        };
        if text.is_some() && text == target {
            fail!("{INPUTS} and {TARGET} name the same column");
        }
        open.retain(|&place| Some(place) != target);
        let text = text.map_or_else(|| self.likely_text(open, &mut doubts), Ok)?;
        Ok(Found { text, target, doubts })
    }

    /// Those of a model's text and class. Without names, the cells must bear them out.
    fn places_of(&self, own: &TextColumns) -> [Option<usize>; 2] {
        let places @ [text, target] = [&own.text, &own.target].map(|name| self.like(name));
        let is_class = |place| recurs(self.rows, place) || !is_prose(self.rows, place);
        let variety = |place| distinct(&sampled(self.rows, place));
        match text.zip(target) {
            _ if self.has_names => places,
            Some((text, target)) if is_class(target) && variety(target) <= variety(text) => places,
            _ => [text.filter(|&it| is_prose(self.rows, it)), None],
        }
    }

    fn likely_target(&self, open: &[usize], doubts: &mut Vec<String>) -> Option<usize> {
        let those = |fits: &dyn Fn(usize) -> bool| -> Vec<usize> {
            open.iter().copied().filter(|&it| fits(it)).collect()
        };
        let named = |name| those(&|place| self.names[place].eq_ignore_ascii_case(name)).pop();
        if let Some(place) = CLASS_NAMES.into_iter().find_map(named) {
            return Some(place);
        }
        let short = those(&|place| !is_prose(self.rows, place));
        let classes = those(&|place| short.contains(&place) && recurs(self.rows, place));
        if let [others @ .., last] = &classes[..] {
            doubts.extend(self.doubt("class", *last, others, TARGET));
        }
        [&classes[..], &short, open].into_iter().find_map(|places| places.last().copied())
    }

    fn likely_text(&self, mut open: Vec<usize>, doubts: &mut Vec<String>) -> Result<usize, Cause> {
        open.retain(|&place| {
            !is_numeric(self.rows, place) && sampled(self.rows, place).into_iter().any(has_letters)
        });
        let is_sure = |&&place: &&usize| {
            let mut names = TEXT_NAMES[..SURE_TEXT_NAMES].iter();
            names.any(|it| it.eq_ignore_ascii_case(&self.names[place]))
        };
        if let [&only] = open.iter().filter(is_sure).collect::<Vec<_>>()[..] {
            return Ok(only);
        }
        let (prose, mut short): (Vec<_>, Vec<_>) =
            open.iter().partition(|&&place| is_prose(self.rows, place));
        match (&open[..], &prose[..]) {
            ([], _) => fail!("it has no column of texts, only {}", excerpt(&self.names)),
            (&[only], _) => Ok(only),
            (_, &[only]) => {
                short.retain(|&place| !recurs(self.rows, place));
                doubts.extend(self.doubt("text", only, &short, INPUTS));
                Ok(only)
            }
            (several, []) | (_, several) => fail!(
                "any of {} could be the text; name one with {INPUTS} in training, or remove the others",
                self.listed(several)
            ),
        }
    }

    fn doubt(
        &self,
        role: &str,
        taken: usize,
        others: &[usize],
        flag: OptionName,
    ) -> Option<String> {
        let (taken, listed) = (&self.names[taken], self.listed(others));
        (!others.is_empty()).then(|| {
            format!("column `{taken}` is taken for the {role}, and not {listed}; in training, {flag} chooses")
        })
    }

    fn listed(&self, places: &[usize]) -> String {
        excerpt(&Vec::from_iter(places.iter().map(|&it| &self.names[it])))
    }

    /// The column that a model knows as `name`. Places count only among tables that have no names.
    fn like(&self, name: &str) -> Option<usize> {
        self.place_of(name).filter(|_| is_number(name) != self.has_names)
    }

    fn chosen(&self, flag: OptionName, name: &str) -> Result<usize, Cause> {
        self.place_of(name).ok_or_else(|| {
            Cause(format!(
                "it has no column `{name}`; give {flag} one of {}, or a number from 1",
                excerpt(&self.names)
            ))
        })
    }

    fn place_of(&self, name: &str) -> Option<usize> {
        let (name, names) = (name.trim(), || self.names.iter());
        let by_number =
            || name.parse::<usize>().ok()?.checked_sub(1).filter(|&it| it < self.names.len());
        (names().position(|it| it == name))
            .or_else(|| names().position(|it| it.to_lowercase() == name.to_lowercase()))
            .or_else(by_number)
    }
}

/// The cells that are not empty of rows from all over the table, which may be sorted by class.
fn sampled(rows: &[Record], place: usize) -> Vec<&str> {
    let spread = rows.iter().step_by(rows.len().div_ceil(ROWS_OF_A_KIND).max(1));
    spread.map(|row| row.cell(place)).filter(|cell| !cell.is_empty()).collect()
}

fn recurs(rows: &[Record], place: usize) -> bool {
    let cells = sampled(rows, place);
    !cells.is_empty() && 2 * distinct(&cells) <= cells.len()
}

fn distinct(cells: &[&str]) -> usize {
    cells.iter().collect::<HashSet<_>>().len()
}

fn is_numeric(rows: &[Record], place: usize) -> bool {
    let cells = sampled(rows, place);
    !cells.is_empty() && cells.into_iter().all(is_number)
}

fn has_letters(text: &str) -> bool {
    text.contains(char::is_alphabetic)
}

/// Whether most of a column's cells are longer than names, dates and ids are. Some scripts have no spaces.
fn is_prose(rows: &[Record], place: usize) -> bool {
    let cells = sampled(rows, place);
    let is_long = |cell: &&&str| {
        cell.split_whitespace().filter(|it| has_letters(it)).count() > 2
            || (!cell.is_ascii() && cell.len() > 24)
    };
    2 * cells.iter().filter(is_long).count() > cells.len()
}

//! A table with a column of texts, and perhaps one of their classes.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use csv::StringRecord;

use super::columns::{Found, Layout, TextColumns};
use super::dialect::{Cells, Record};
use super::{Samples, places};
use crate::error::{Cause, excerpt, fail};
use crate::random::{Purpose, Random};
use crate::spelling::TARGET;
use crate::tables::files::parquet::Parquet;
use crate::tables::files::workbook::Workbook;
use crate::tables::files::{FileFormat, lines};
use crate::tables::number::names_no_class;
use crate::tables::record::Visit;
use crate::tables::{Choices, Ids, Name, note_lookalikes};
use crate::text::{Tokenizer, read_text};
use crate::unseen::{Mark, mark};
use crate::{AsSource, Error, InMemory, Result, Source};

const MAX_BYTES: usize = 1 << 30;
const MAX_CLASSES: usize = 10_000;
const TEXTS_AT_ONCE: usize = 256;
/// No token is as long, so of a huge text only a start has to be tokenised.
const MOST_BYTES_OF_A_TOKEN: usize = 128;

/// The texts of a table's file, or of a [frame](InMemory::Table).
#[derive(Clone, Debug)]
pub struct TextTable {
    name: PathBuf,
    /// What its messages call a row's place.
    unit: &'static str,
    columns: TextColumns,
    rows: Vec<Row>,
    ids: Option<Ids>,
    notes: Vec<String>,
}

#[derive(Clone, Debug)]
struct Row {
    line: u64,
    text: String,
    label: String,
}

impl TextTable {
    /// Reads texts with their classes. Columns that `choices` leave open go by the names of a model's `own`, and
    /// else by their cells.
    pub fn open(
        source: impl AsSource,
        choices: &Choices,
        own: Option<&TextColumns>,
    ) -> Result<Self> {
        Self::read(source.as_source(), choices, own, true)
    }

    /// Reads only the texts. They may be the lines of a `.txt` file too.
    pub fn open_texts(source: impl AsSource, own: Option<&TextColumns>) -> Result<Self> {
        Self::read(source.as_source(), &Choices::default(), own, false)
    }

    fn read(
        source: Source,
        choices: &Choices,
        own: Option<&TextColumns>,
        labelled: bool,
    ) -> Result<Self> {
        let read = || match source {
            Source::Path(path) => {
                let has_extension =
                    |it: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(it));
                if ["json", "jsonl", "ndjson"].into_iter().any(has_extension) {
                    fail!("it is JSON, and the model takes a table; save it as CSV or TSV");
                }
                let format = FileFormat::of(path)?;
                let text = match format {
                    FileFormat::Parquet => {
                        let file = Parquet::open(path)?;
                        let rows = records(|visit| file.each(visit))?;
                        let layout = Layout::of_frame(file.names, &rows);
                        return Self::new(source, &layout, choices, own, labelled);
                    }
                    FileFormat::Workbook => String::new(),
                    FileFormat::Gzip => lines::read(path, MAX_BYTES)?,
                    FileFormat::Text => read_text(path)?,
                };
                if labelled || !has_extension("txt") {
                    let cells = match format {
                        FileFormat::Workbook => {
                            Cells::of_rows(records(|visit| Workbook::open(path)?.each(visit))?)
                        }
                        _ => Cells::new(&text, !labelled)?,
                    };
                    let of_model = own.into_iter().flat_map(|it| [&it.text, &it.target]);
                    let expected = choices.inputs.iter().chain(&choices.target).chain(of_model);
                    let layout =
                        Layout::of_file(&cells, &Vec::from_iter(expected.map(|it| &it[..])));
                    if labelled || !layout.is_punctuation() {
                        layout.rows.iter().try_for_each(|row| cells.check(row))?;
                        return Self::new(source, &layout, choices, own, labelled);
                    }
                }
                let lines = Cells::of_lines(&text).records;
                Self::new(
                    source,
                    &Layout::of_frame(vec!["text".into()], &lines),
                    choices,
                    own,
                    false,
                )
            }
            Source::Memory(InMemory::Table(frame), _) => {
                let (names, target) = frame.names();
                let rows = records(|visit| frame.each(visit))?;
                let choices =
                    Choices { target: target.or(choices.target.clone()), ..choices.clone() };
                Self::new(source, &Layout::of_frame(names, &rows), &choices, own, labelled)
            }
            Source::Memory(..) => fail!("it is no table, and the model takes one of texts"),
        };
        read().map_err(|cause| Error::file(source.name(), cause))
    }

    fn new(
        source: Source,
        layout: &Layout,
        choices: &Choices,
        own: Option<&TextColumns>,
        labelled: bool,
    ) -> Result<Self, Cause> {
        if layout.rows.is_empty() {
            fail!("it has no rows");
        }
        let Found { text, target, doubts } = layout.find(choices, own, labelled)?;
        let name = |place: usize| layout.names[place].clone();
        let columns =
            TextColumns { text: name(text), target: target.map(name).unwrap_or_default() };
        let unit = if matches!(source, Source::Path(_)) { "line" } else { "row" };
        let (mut rows, [mut repeats, mut no_class, mut no_text]) =
            <(Vec<_>, [Vec<_>; 3])>::default();
        let is_id = |&place: &usize| {
            !labelled && place != text && Name::new(&layout.names[place]).is_of_an_id()
        };
        let mut id =
            (0..layout.names.len()).find(is_id).map(|it| (it, Ids::new(&layout.names[it])));
        for row in layout.rows {
            match target.map(|place| row.cell(place)) {
                _ if layout.repeats_header(row) => repeats.push(row.line),
                Some(label) if names_no_class(label) => no_class.push(row.line),
                Some(_) if row.cell(text).is_empty() => no_text.push(row.line),
                label => {
                    id.iter_mut().for_each(|(place, ids)| ids.push(row.cell(*place)));
                    let label = plain(label.unwrap_or_default());
                    rows.push(Row { line: row.line, text: row.cell(text).into(), label });
                }
            }
        }
        if rows.is_empty() {
            fail!(
                "no row has both a text in column `{}` and a class in `{}`",
                columns.text,
                columns.target
            );
        }
        let titles = layout.titles.iter().map(|it| it.line).collect();
        let findings = [
            ("taken for a title", titles),
            ("taken for the header", Vec::from_iter(layout.doubtful_header().map(|it| it.line))),
            ("left out for repeating the header", repeats),
            ("left out for having no class", no_class),
            ("left out for having no text", no_text),
        ];
        let notes = findings
            .into_iter()
            .filter(|it| !it.1.is_empty())
            .map(|(what, lines)| format!("{what}: {}", places(unit, &lines)));
        Ok(Self {
            name: source.name().into(),
            unit,
            columns,
            rows,
            ids: id.map(|it| it.1),
            notes: notes.chain(doubts).collect(),
        })
    }

    /// The columns that were read.
    pub fn columns(&self) -> &TextColumns {
        &self.columns
    }

    /// The column that tells the rows apart, if there is one and only the texts were read.
    pub fn into_ids(self) -> Option<Ids> {
        self.ids
    }

    /// The different classes in order, for a new head. Notes any that look alike.
    pub fn classes(&mut self) -> Result<Vec<String>> {
        let mut classes = Vec::from_iter(self.labels().into_iter().map(String::from));
        // It keeps the order of all that are no whole number.
        classes.sort_by_key(|class| class.parse::<i64>().ok());
        let (count, rows, target) = (classes.len(), self.rows.len(), &self.columns.target);
        let cause = if count < 2 {
            "has only one class".into()
        } else if count > MAX_CLASSES {
            format!("has over {MAX_CLASSES} classes, which is the limit")
        } else if count > 5 && 2 * count > rows {
            format!("has {count} different values in {rows} rows, so they are no classes")
        } else if let Some(number) = classes
            .iter()
            .find(|it| it.contains('.') && it.parse::<f64>().is_ok())
            .filter(|_| count > 10)
        {
            format!("has quantities such as {number}, and a model of texts only classifies")
        } else {
            self.notes.extend(note_lookalikes(&classes).into_iter().chain(self.note_lone_rows()));
            return Ok(classes);
        };
        Err(Error::file(
            &self.name,
            format!("the target, column `{target}`, {cause}; choose another {TARGET}"),
        ))
    }

    /// A class of one row is often a slip of the hand, or a header that was not known for one.
    fn note_lone_rows(&self) -> Option<String> {
        let mut counts = HashMap::new();
        self.rows.iter().for_each(|row| *counts.entry(&row.label).or_insert(0) += 1);
        let lone = self.rows.iter().filter(|row| counts[&row.label] == 1);
        let lines = Vec::from_iter(lone.map(|row| row.line));
        (!lines.is_empty())
            .then(|| format!("the only one of its class: {}", places(self.unit, &lines)))
    }

    fn labels(&self) -> BTreeSet<&str> {
        self.rows.iter().map(|row| &row.label[..]).collect()
    }

    /// The place of each label among a model's `classes`: by its name in any letter case, or else as a number
    /// from 0. That last is said in `notes`.
    fn numbering(
        &self,
        classes: &[String],
        notes: &mut Vec<String>,
    ) -> Result<HashMap<&str, i32>, Cause> {
        let exact: HashMap<_, _> = classes.iter().map(String::as_str).zip(0..).collect();
        let lowered: HashMap<_, _> = classes.iter().map(|it| it.to_lowercase()).zip(0..).collect();
        let by_name =
            |label: &str| exact.get(label).or_else(|| lowered.get(&label.to_lowercase())).copied();
        let has_numbers = classes.iter().any(|it| it.parse::<f64>().is_ok());
        let by_number = |label: &str| {
            label.parse().ok().filter(|&it| !has_numbers && (0..classes.len() as i32).contains(&it))
        };
        let all = |place: &dyn Fn(&str) -> Option<i32>| {
            self.labels().into_iter().map(|it| Some((it, place(it)?))).collect::<Option<_>>()
        };
        if let Some(numbering) = all(&by_name) {
            return Ok(numbering);
        } else if let Some(numbering) = all(&by_number) {
            notes.push(format!(
                "its classes are numbers, which are taken for the model's {} in that order from 0",
                excerpt(classes)
            ));
            return Ok(numbering);
        }
        let is_unknown = |row: &&Row| by_name(&row.label).is_none();
        let row = self
            .rows
            .iter()
            .filter(is_unknown)
            .min_by_key(|it| by_number(&it.label).is_some())
            .expect("one has no name");
        let shown: String = row.label.chars().take(40).collect();
        fail!(
            "{} {}: the model has no class `{shown}`, only {}",
            self.unit,
            row.line,
            excerpt(classes)
        )
    }

    /// Its texts as a model reads them, in the tokenizer's frame and cut to the `longest` that it takes. With no
    /// `classes`, they get no labels.
    pub fn samples(
        &self,
        tokenizer: &Tokenizer,
        longest: usize,
        classes: &[String],
    ) -> Result<Samples> {
        let mut samples = Samples { notes: self.notes.clone(), ..Samples::default() };
        let numbering = match classes {
            [] => HashMap::new(),
            _ => self
                .numbering(classes, &mut samples.notes)
                .map_err(|it| Error::file(&self.name, it))?,
        };
        let ([before, after], mut cut) = (tokenizer.frame(), Vec::new());
        let Some(room @ 1..) = longest.checked_sub(before.len() + after.len()) else {
            return Err(Error::Setting(format!("{longest} tokens leave no room for a text")));
        };
        for rows in self.rows.chunks(TEXTS_AT_ONCE) {
            let starts = rows.iter().map(|row| {
                let end = row
                    .text
                    .char_indices()
                    .map(|it| it.0)
                    .find(|&at| at > room * MOST_BYTES_OF_A_TOKEN);
                &row.text[..end.unwrap_or(row.text.len())]
            });
            for (row, tokens) in rows.iter().zip(tokenizer.locate(starts.collect())?) {
                cut.extend((tokens.len() > room).then_some(row.line));
                let own = tokens.iter().take(room).map(|it| &it.0);
                samples.tokens.extend(before.iter().chain(own).chain(after));
                // Copies of a text often differ in letter case or in spaces.
                let words = Vec::from_iter(row.text.split_whitespace()).join(" ").to_lowercase();
                let label = numbering.get(&row.label[..]).copied().unwrap_or(0);
                samples.end_sample(row.line, mark(Mark::Text, words.as_bytes()), label, false);
            }
        }
        if !cut.is_empty() {
            samples
                .notes
                .push(format!("cut to their first {longest} tokens: {}", places(self.unit, &cut)));
        }
        Ok(samples)
    }
}

/// The rows that `each` gives of a table that is not text.
fn records(each: impl FnOnce(Visit) -> Result<(), Cause>) -> Result<Vec<Record>, Cause> {
    let (mut records, mut bytes) = (Vec::new(), 0);
    each(&mut |row| {
        let cells = StringRecord::from_iter((0..row.len()).map(|place| row.shown(place)));
        bytes += cells.as_slice().len() + cells.len() * size_of::<usize>();
        if bytes > MAX_BYTES {
            fail!("it has over {} GiB of text, which is the limit", MAX_BYTES >> 30);
        }
        records.push(Record { line: row.line, cells });
        Ok(true)
    })?;
    Ok(records)
}

/// A spreadsheet or a column with gaps writes the class 1 as `1.0`, and NumPy as `1.0e+00`.
fn plain(label: &str) -> String {
    let number =
        label.parse::<f64>().ok().filter(|it| it.fract() == 0.0 && label.contains(['.', '+']));
    number.map_or_else(|| label.into(), |it| it.to_string())
}

impl Samples {
    /// A thousand random texts of `length` tokens, for two classes or more. A text's class is its first token.
    pub fn synthetic(vocabulary: usize, length: usize, classes: usize) -> Self {
        let (mut samples, mut random) = (Self::default(), Random::new(Purpose::Tokens, &[]));
        for line in 0..1000 {
            let label = random.below(classes.min(vocabulary)) as i32;
            samples.tokens.push(label);
            samples.tokens.extend((1..length).map(|_| random.below(vocabulary) as i32));
            samples.end_sample(line, Mark::Generated.of([line, length as u64]), label, false);
        }
        samples
    }
}

//! Tables that name image files, and give their labels or their parts.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::label_column::{Labels, labels, named_column, part_column, prefer};
use super::lookup::Lookup;
use super::names::Name;
use super::places::Place;
use super::walk::{has_image_extension, text};
use crate::error::Cause;
use crate::role::Role;
use crate::tables::files::delimited::Records;
use crate::tables::number::is_number;
use crate::tables::record::Record;
use crate::{Error, Result, Skipped};

const DELIMITERS: [u8; 5] = [b'\t', b';', b'|', b',', b' '];
/// The column of file names is looked for in this many rows, and among this many columns.
const SAMPLED_ROWS: usize = 1000;
const SAMPLED_COLUMNS: usize = 256;
/// A name that more images have than this is ambiguous, whatever else tells them apart.
const MAX_NAMESAKES: usize = 64;
const FILE_WORDS: [&str; 13] = [
    "file", "filename", "fname", "filepath", "path", "image", "images", "imageid", "img", "name",
    "id", "photo", "picture",
];
const LABEL_WORDS: [&str; 6] = ["label", "labels", "classes", "annotation", "annotations", "truth"];
/// A table with one of these in its name holds a model's answers.
const ANSWER_WORDS: [&str; 5] = ["submission", "preds", "result", "results", "errors"];

/// Whether a file beside images may list them.
pub(super) fn may_list(path: &Path) -> bool {
    let name = || Name::new(&text(path.file_stem().unwrap_or_default()));
    match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("csv" | "tsv") => true,
        Some("txt") => name().role.is_some() || name().has_any(&LABEL_WORDS),
        _ => false,
    }
}

pub(super) struct Row {
    pub image: usize,
    pub line: u64,
    pub role: Option<Role>,
}

/// What a table says of the images that it names.
pub(super) struct Listing {
    pub path: Rc<Path>,
    pub rows: Vec<Row>,
    /// `None` for a mere list of files.
    pub labels: Option<Result<Labels, Cause>>,
    /// Whether its name or its header says that it gives labels.
    pub is_declared: bool,
    /// The rows whose files are not there.
    pub missing: Option<Skipped>,
}

pub(super) struct Table {
    path: Rc<Path>,
    /// The folder that it is in, below the root.
    folder: String,
    name: Name,
    /// By its name and its folders' names.
    role: Option<Role>,
    records: Records,
}

impl Table {
    pub fn open(root: &Path, relative: &Path) -> Result<Self, Cause> {
        let (path, name) = (root.join(relative), name_of(relative));
        let folder = relative.parent().unwrap_or(Path::new(""));
        let roles = folder.iter().filter_map(|it| Name::new(&text(it)).plain_role());
        Ok(Self {
            records: Records::open(&path)?,
            role: roles.chain(name.role).max(),
            name,
            folder: text(folder.as_os_str()),
            path: path.into(),
        })
    }

    pub fn path(&self) -> Rc<Path> {
        Rc::clone(&self.path)
    }

    /// Whether a table's name alone says that the data set needs it.
    pub fn is_needed(path: &Path) -> bool {
        let name = name_of(path);
        name.has_any(&LABEL_WORDS) || name.role.is_some_and(|role| role != Role::Unlabelled)
    }

    /// Whether it is a model's output rather than part of the data.
    pub fn holds_answers(&self) -> bool {
        let heads_answers =
            |row: Record| row.cells().any(|it| it.eq_ignore_ascii_case("probability"));
        self.role == Some(Role::Unlabelled)
            || self.name.has_any(&ANSWER_WORDS)
            || self.records.iter().next().is_some_and(heads_answers)
    }

    /// Whether it could name files, which tells it from a table of numbers at little cost.
    pub fn mentions_files(&mut self) -> bool {
        let is_file = |cell: &str| has_image_extension(Path::new(cell)) || cell.contains('/');
        DELIMITERS.into_iter().any(|delimiter| {
            self.records.delimiter = delimiter;
            let mut rows = self.records.iter().take(10);
            rows.any(|row| row.cells().any(|cell| is_file(cell) || heads_files(cell)))
        })
    }

    /// The image files that it names outside its own folder, which is `root`.
    pub fn files_elsewhere(&mut self, root: &Path) -> Vec<PathBuf> {
        let real_root = root.canonicalize().unwrap_or_default();
        let mut found = Vec::new();
        for delimiter in DELIMITERS {
            self.records.delimiter = delimiter;
            for row in self.records.iter() {
                let leaves = |cell: &&str| cell.starts_with("..") || Path::new(cell).is_absolute();
                let paths =
                    row.cells().filter(leaves).map(|it| PathBuf::from(it.replace('\\', "/")));
                found.extend(paths.filter(|path| {
                    has_image_extension(path)
                        && !path.starts_with(&real_root)
                        && root.join(path).is_file()
                }));
            }
        }
        found.sort();
        found.dedup();
        found
    }

    /// `None` if no column names the images.
    pub fn read(mut self, lookup: &Lookup<'_>, places: &[Place]) -> Result<Option<Listing>, Cause> {
        let Some(column) = self.find_files(lookup) else { return Ok(None) };
        let mut records: Vec<_> = self.records.iter().collect();
        let (header, first) = self.header(&records, column, lookup);
        records.drain(..first);
        let has_extensions =
            records.iter().any(|it| has_image_extension(Path::new(it.cell(column))));
        // Any table may have a counter, and any images may be numbered.
        let is_counter = records.iter().all(|it| is_number(it.cell(column)));
        if is_counter && !self.numbers_images(&header, &records, column, lookup) {
            return Ok(None);
        }

        let parts = part_column(&header, &records, column);
        let role_of = |record: &Record| {
            let own = parts.and_then(|(column, read)| read(record.cell(column)));
            own.max(self.role.filter(|&role| role != Role::Unlabelled))
        };
        let found = records.iter().map(|it| self.candidates(it, column, lookup));
        let found: Vec<_> = found.collect::<Result<_, _>>()?;
        let fits = |image: usize, role: Option<Role>| {
            places[image].role.unwrap_or(Role::Train) == role.unwrap_or(Role::Train)
        };
        // Where the parts reuse each other's names, a namesake is not the file that is missing.
        let reuses_names = records.iter().zip(&found).any(|(record, images)| {
            let role = role_of(record);
            images.iter().any(|&it| fits(it, role)) && !images.iter().all(|&it| fits(it, role))
        });

        let (mut rows, mut kept, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        for (record, mut images) in records.iter().zip(found) {
            let (role, cell) = (role_of(record), record.cell(column));
            if reuses_names {
                images.retain(|&image| fits(image, role));
            }
            let own = cell.rsplit(['/', '\\']).next().unwrap_or(cell);
            prefer(&mut images, |it| lookup.path(it).starts_with(&self.folder));
            prefer(&mut images, |it| places[it].role != Some(Role::Unlabelled));
            prefer(&mut images, |it| lookup.path(it).file_name().is_some_and(|it| text(it) == own));
            prefer(&mut images, |it| lookup.path(it).file_stem().is_some_and(|it| text(it) == own));
            match images[..] {
                [] if cell.is_empty() => {}
                [] => missing.push((record.line, cell)),
                [image] => {
                    rows.push(Row { image, line: record.line, role });
                    kept.push(record);
                }
                [a, b, ..] => return Err(ambiguous(record, column, [a, b], lookup)),
            }
        }
        let distinct = rows.iter().map(|row| row.image).collect::<HashSet<_>>().len();
        if distinct == 0 || (!has_extensions && 2 * distinct < records.len().min(lookup.len())) {
            return Ok(None);
        }

        let taken = [Some(column), parts.map(|(column, _)| column)];
        let labels = labels(&header, &kept, &taken);
        let is_declared = self.name.has_any(&LABEL_WORDS)
            || match &labels {
                Some(Ok(labels)) => labels.is_named || self.name.role.is_some(),
                _ => named_column(&header, &taken).is_some(),
            };
        let missing = missing.first().map(|(line, name)| {
            let reason = match missing.len() - 1 {
                0 => format!("line {line} names `{name}`, which is not there"),
                more => {
                    format!("line {line} names `{name}`, which is not there, nor are {more} more")
                }
            };
            Skipped::new(&*self.path, reason)
        });
        Ok(Some(Listing { path: self.path, rows, labels, is_declared, missing }))
    }

    /// Whether the numbers in `column` stand for images, and not for epochs or for classes.
    fn numbers_images(
        &self,
        header: &[String],
        records: &[Record],
        column: usize,
        lookup: &Lookup<'_>,
    ) -> bool {
        let is_of_labels = header[column].is_empty()
            || header.len() == 1
            || named_column(header, &[Some(column)]).is_some();
        let recurs = |other: usize| {
            records.iter().map(|it| it.cell(other)).collect::<HashSet<_>>().len() < records.len()
        };
        // A key to the classes has one row for each, where labels recur.
        let is_key =
            header.len() > 1 && 2 * records.len() < lookup.len() && !(0..header.len()).any(recurs);
        !is_key && (heads_files(&header[column]) || is_of_labels && Self::is_needed(&self.path))
    }

    /// Sets the delimiter, and gives the column that names the most files.
    fn find_files(&mut self, lookup: &Lookup<'_>) -> Option<usize> {
        let mut best = None;
        for delimiter in DELIMITERS {
            self.records.delimiter = delimiter;
            let rows: Vec<_> = self.records.iter().take(SAMPLED_ROWS).collect();
            let width = rows.iter().map(Record::len).max().unwrap_or(0);
            for column in 0..width.min(SAMPLED_COLUMNS) {
                let cells: HashSet<_> = rows.iter().map(|row| row.cell(column)).collect();
                let is_file = |cell: &str| has_image_extension(Path::new(cell));
                let found: Vec<_> = cells.iter().filter(|it| !lookup.find(it).is_empty()).collect();
                let files = cells.iter().filter(|it| is_file(it)).count();
                let is_headed = rows.iter().take(10).any(|row| heads_files(row.cell(column)));
                let is_plausible = 2 * found.len() >= (rows.len() - 1).min(lookup.len());
                let whole_names = found.iter().filter(|it| is_file(it)).count();
                // A row that is split in the wrong place may still end in a file's name.
                let is_split = width > 1;
                let score =
                    (whole_names, is_plausible, is_headed, found.len(), files > 0 && is_split);
                if (files > 0 || !found.is_empty()) && best.is_none_or(|(most, _, _)| score > most)
                {
                    best = Some((score, delimiter, column));
                }
            }
        }
        let (_, delimiter, column) = best?;
        self.records.delimiter = delimiter;
        Some(column)
    }

    /// The name of each column, which is empty if it has none, and where the rows start.
    fn header(
        &self,
        records: &[Record],
        column: usize,
        lookup: &Lookup<'_>,
    ) -> (Vec<String>, usize) {
        let names_file = |record: &Record| {
            let cell = record.cell(column);
            has_image_extension(Path::new(cell)) || !lookup.find(cell).is_empty()
        };
        let first = records.iter().position(names_file).unwrap_or(0);
        let width =
            records[first..].iter().take(SAMPLED_ROWS).map(Record::width).max().unwrap_or(0);
        let above = || records[..first].iter().enumerate();
        let full =
            above().find(|(_, it)| it.width() >= width && (width > 1 || heads_files(it.cell(0))));
        // R gives no name to its first column.
        let short = || above().rfind(|(_, it)| column > 0 && width > 2 && it.width() + 1 == width);
        let comment = self.records.top_comment.as_ref().filter(|it| it.width() == width);
        let (mut names, start): (Vec<String>, _) = match (full, short(), comment) {
            (Some((at, it)), ..) => (it.cells().map(String::from).collect(), at + 1),
            (_, Some((at, it)), _) => {
                ([""].into_iter().chain(it.cells()).map(String::from).collect(), at + 1)
            }
            (.., Some(it)) => (it.cells().map(String::from).collect(), first),
            _ => (Vec::new(), first),
        };
        names.resize(width.max(column + 1), String::new());
        (names, start)
    }

    /// The images that a row may mean: one in the table's own folder, else one in the folder that
    /// another cell names, else any.
    fn candidates(
        &self,
        record: &Record,
        column: usize,
        lookup: &Lookup<'_>,
    ) -> Result<Vec<usize>, Cause> {
        let name = record.cell(column);
        let others = record.cells().take(SAMPLED_COLUMNS).filter(|&it| it != name);
        let folders = [self.folder.as_str()].into_iter().chain(others).filter(|it| !it.is_empty());
        let mut nearer = folders.map(|folder| lookup.find_in(folder, name));
        let mut images =
            nearer.find(|it| !it.is_empty()).map_or_else(|| lookup.find(name), Vec::from);
        let is_near = |image: usize| lookup.path(image).starts_with(&self.folder);
        if images.len() > MAX_NAMESAKES {
            prefer(&mut images, is_near);
        }
        match images[..] {
            [a, b, ..] if images.len() > MAX_NAMESAKES => {
                Err(ambiguous(record, column, [a, b], lookup))
            }
            _ => {
                images.shrink_to_fit();
                Ok(images)
            }
        }
    }
}

fn ambiguous(record: &Record, column: usize, images: [usize; 2], lookup: &Lookup<'_>) -> Cause {
    let ([a, b], cell) = (images.map(|it| lookup.path(it).display()), record.cell(column));
    let line = record.line;
    Cause(format!("`{cell}` in line {line} could be {a} or {b}; write the folder before the name"))
}

/// The label of each image that a table gives one, with the table and the line.
pub(super) type Listed<'a> = HashMap<usize, (&'a str, &'a Listing, u64)>;

pub(super) fn merge_labels<'a>(
    listings: &[&'a Listing],
    lookup: &Lookup<'_>,
) -> Result<Listed<'a>> {
    let mut all = HashMap::new();
    for &listing in listings {
        let Some(Ok(labels)) = &listing.labels else { continue };
        for (row, label) in listing.rows.iter().zip(&labels.values) {
            let Some(label) = label.as_deref() else { continue };
            let &mut (first, table, line) =
                all.entry(row.image).or_insert((label, listing, row.line));
            if first != label {
                let elsewhere = match table.path == listing.path {
                    true => String::new(),
                    false => format!(" of {}", table.path.display()),
                };
                let cause = format!(
                    "{} is `{label}` in line {}, but `{first}` in line {line}{elsewhere}; an image \
                     can have only one label",
                    lookup.path(row.image).display(),
                    row.line,
                );
                return Err(Error::file(&listing.path, cause));
            }
        }
    }
    Ok(all)
}

fn name_of(table: &Path) -> Name {
    Name::new(&text(table.file_stem().unwrap_or_default()))
}

fn heads_files(cell: &str) -> bool {
    let name = Name::new(cell);
    name.has_any(&FILE_WORDS)
        && !name.has_any(&["class", "label", "category"])
        && !cell.contains(char::is_numeric)
}

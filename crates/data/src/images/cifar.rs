//! The binary files of CIFAR-10 and CIFAR-100: records of labels, each with a 32x32 image in three
//! planes.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::picture::{Canvas, Picture, Pixels, Size, room};
use super::source::{Contents, Fault, Kind, Labelled, Source, Traits, numbered_classes};
use crate::error::{Cause, fail};
use crate::random::Digest;
use crate::storage::{Bytes, check_file};
use crate::text::read_text;
use crate::{Error, Result, Split};

const SIZE: Size = Size::square(32);
const PLANE: usize = SIZE.height * SIZE.width;
/// What a pickle of protocol 2 or later starts with.
const PICKLE: u8 = 0x80;
const COARSE_CLASSES: u8 = 20;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Edition {
    classes: usize,
    /// The bytes before an image. The last is its class.
    labels: usize,
    names_file: &'static str,
}

const TEN: Edition = Edition { classes: 10, labels: 1, names_file: "batches.meta.txt" };
const HUNDRED: Edition = Edition { classes: 100, labels: 2, names_file: "fine_label_names.txt" };

impl Edition {
    fn record_len(&self) -> usize {
        self.labels + 3 * PLANE
    }
}

/// A file of images.
struct Member<'a> {
    path: &'a Path,
    edition: &'static Edition,
    split: Split,
    number: u32,
    is_pickle: bool,
}

impl<'a> Member<'a> {
    fn of(path: &'a Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?.to_ascii_lowercase();
        let stem = name.strip_suffix(".bin").unwrap_or(&name);
        let (edition, split, number) = match stem {
            "train" => (&HUNDRED, Split::Train, 0),
            "test" => (&HUNDRED, Split::Validation, 0),
            "test_batch" => (&TEN, Split::Validation, 0),
            _ => (&TEN, Split::Train, stem.strip_prefix("data_batch_")?.parse().ok()?),
        };
        let is_pickle = stem == name;
        // Files of tokens are called `train.bin` too.
        let is_one = match (is_pickle, *edition == TEN) {
            (true, is_ten) => {
                start_of(path, 1) == [PICKLE] && (is_ten || path.with_file_name("meta").is_file())
            }
            (false, true) => true,
            (false, false) => {
                path.with_file_name(edition.names_file).exists() || has_two_labels(path)
            }
        };
        is_one.then_some(Self { path, edition, split, number, is_pickle })
    }
}

fn start_of(path: &Path, len: usize) -> Vec<u8> {
    let mut start = Vec::new();
    if check_file(path).is_ok() {
        let _ = File::open(path).and_then(|file| file.take(len as u64).read_to_end(&mut start));
    }
    start
}

/// Whether a file is of whole records, the first of which have the labels of CIFAR-100.
fn has_two_labels(path: &Path) -> bool {
    let len = HUNDRED.record_len();
    let fits = |it: &[u8]| it[0] < COARSE_CLASSES && usize::from(it[1]) < HUNDRED.classes;
    check_file(path).is_ok_and(|it| it.is_multiple_of(len as u64))
        && start_of(path, 64 * len).chunks_exact(len).all(fits)
}

/// Whether a file is one of CIFAR's files of images, be it binary or pickled.
pub(super) fn is_member(path: &Path) -> bool {
    Member::of(path).is_some()
}

/// Whether `path` is such a file, or a folder that has one.
pub fn is_cifar(path: &Path) -> bool {
    is_member(path)
        || path.read_dir().into_iter().flatten().flatten().any(|it| is_member(&it.path()))
}

/// Opens the set that the file `member` belongs to.
pub(super) fn open_set_of(member: &Path) -> Result<Contents> {
    let folder = member.parent().filter(|p| !p.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let set = |path: &Path| Member::of(path).map(|it| (it.edition, it.is_pickle));
    let entries = folder.read_dir().map_err(|error| Error::file(folder, error))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| set(path) == set(member));
    open(folder, &paths)
}

/// Opens the members among `paths`, which lie in or below `root`.
pub(super) fn open(root: &Path, paths: &[PathBuf]) -> Result<Contents> {
    let mut members = Vec::from_iter(paths.iter().filter_map(|path| Member::of(path)));
    members.sort_by_key(|it| (it.is_pickle, it.number, it.path));
    let first = members.first().ok_or_else(|| Error::file(root, "its files have vanished"))?;
    let (edition, names_file) =
        (first.edition, first.path.with_file_name(first.edition.names_file));
    if first.is_pickle {
        let cause = format!(
            "it is a pickle from the Python version of CIFAR-{0}, and pickles never load, as they \
             can run code; use the binary version, cifar-{0}-binary.tar.gz",
            edition.classes
        );
        return Err(Error::file(first.path, cause));
    }
    members.retain(|it| !it.is_pickle);
    if let Some(other) = members
        .iter()
        .find(|it| (it.edition, it.path.parent()) != (edition, members[0].path.parent()))
    {
        let (first, other) = (members[0].path.display(), other.path.display());
        let cause = format!("it holds two sets, with {first} and {other}; name one of those");
        return Err(Error::file(root, cause));
    }
    let classes = match names_file.exists() {
        true => read_names(&names_file).map_err(|cause| Error::file(&names_file, cause))?,
        false => numbered_classes(edition.classes),
    };
    let part = |split| {
        let own = Vec::from_iter(members.iter().filter(|it| it.split == split));
        (!own.is_empty()).then(|| read_part(&own, classes.len())).transpose()
    };
    Ok(Contents {
        train: part(Split::Train)?,
        validation: part(Split::Validation)?,
        traits: Traits { kind: Kind::Bytes, channels: 3, size: SIZE, uniform: true },
        skipped: Vec::new(),
        notes: Vec::from_iter(note_gap(root, &members)),
        classes,
    })
}

/// A download may have stopped half way.
fn note_gap(root: &Path, members: &[Member]) -> Option<String> {
    let numbers = BTreeSet::from_iter(members.iter().map(|it| it.number));
    // CIFAR-10 has five batches, and one alone is likelier a sample than a part of them.
    let last = *numbers.last().filter(|&&it| it > 1)?;
    let missing = (1..=last.max(5)).find(|number| !numbers.contains(number))?;
    Some(format!("{}: it has no data_batch_{missing}.bin", root.display()))
}

fn read_names(path: &Path) -> Result<Vec<String>, Cause> {
    let text = read_text(path)?;
    let lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
    let names = Vec::from_iter(lines.map(String::from));
    let mut seen = HashSet::new();
    if let Some(name) = names.iter().find(|name| !seen.insert(*name)) {
        fail!("it names the class `{name}` twice");
    } else if !(1..=256).contains(&names.len()) {
        fail!("it has {} names, and needs 1 to 256, each on a line of its own", names.len());
    }
    Ok(names)
}

fn read_part(members: &[&Member], classes: usize) -> Result<Labelled> {
    let (edition, mut files, mut labels) = (members[0].edition, Vec::new(), Vec::new());
    for &&Member { path, .. } in members {
        let first = labels.len();
        let bytes = read_records(path, edition, classes, &mut labels);
        let bytes = bytes.map_err(|cause| Error::file(path, cause))?;
        let name = path.file_name().unwrap_or_default().display().to_string();
        files.push(Records { name, first, bytes });
    }
    Ok(Labelled { source: Arc::new(Batches { edition, files }), labels })
}

/// Maps a file, and adds its labels to `labels`.
fn read_records(
    path: &Path,
    edition: &Edition,
    classes: usize,
    labels: &mut Vec<i32>,
) -> Result<Bytes, Cause> {
    let (bytes, len) = (Bytes::open(path)?, edition.record_len());
    if let rest @ 1.. = bytes.len() % len {
        fail!(
            "truncated or damaged: image {} has {rest} of the {len} bytes of a record of CIFAR-{}",
            bytes.len() / len,
            edition.classes
        );
    }
    for (image, record) in bytes.chunks_exact(len).enumerate() {
        let label = record[edition.labels - 1];
        if usize::from(label) >= classes {
            fail!(
                "image {image} has the label {label}, but the classes are 0 to {}; {} names them, \
                 one on each line",
                classes - 1,
                edition.names_file
            );
        }
        labels.push(label.into());
    }
    Ok(bytes)
}

struct Records {
    name: String,
    /// The number of its first image within the part.
    first: usize,
    bytes: Bytes,
}

/// The files of one part.
struct Batches {
    edition: &'static Edition,
    files: Vec<Records>,
}

impl Batches {
    fn locate(&self, index: usize) -> (&Records, usize) {
        let file = &self.files[self.files.partition_point(|file| file.first <= index) - 1];
        (file, index - file.first)
    }
}

impl Source for Batches {
    fn read<'a>(&'a self, index: usize, canvas: &'a mut Canvas) -> Result<Picture<'a>, Fault> {
        let (file, index) = self.locate(index);
        let start = index * self.edition.record_len() + self.edition.labels;
        let planes = &file.bytes[start..][..3 * PLANE];
        let out = room(&mut canvas.bytes, 3 * PLANE);
        for (at, pixel) in out.as_chunks_mut().0.iter_mut().enumerate() {
            *pixel = [planes[at], planes[PLANE + at], planes[2 * PLANE + at]];
        }
        Ok(Picture { size: SIZE, channels: 3, pixels: Pixels::Bytes(out), was_float: false })
    }

    fn name(&self, index: usize) -> String {
        let (file, index) = self.locate(index);
        format!("{}[{index}]", file.name)
    }

    fn digest(&self) -> u64 {
        Digest::default().numbers(self.files.iter().map(|file| file.bytes.digest().0)).0
    }
}

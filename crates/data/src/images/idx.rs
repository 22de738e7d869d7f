//! Folders of IDX files, as MNIST and its relatives come.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;

use super::array::{ArrayPart, ImageArray, join};
use super::source::{Contents, Rules};
use super::walk::text;
use crate::array::{Array, Element, Header};
use crate::error::{Cause, excerpt, fail};
use crate::role;
use crate::storage::Bytes;
use crate::{Error, Result};

/// What a file's name says that it holds.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Role {
    /// What comes before the part's name, such as `emnist-digits`.
    set: String,
    part: role::Role,
    is_images: bool,
}

impl Role {
    /// Understands `[SET-]train-images-idx3-ubyte[.gz]` and its spellings.
    fn of(path: &Path) -> Option<Self> {
        let name = text(path.file_name()?).to_lowercase();
        let words: Vec<_> = name.trim_end_matches(".gz").split(['-', '_', '.']).collect();
        let [set @ .., part, content, format, "ubyte" | "int"] = &words[..] else { return None };
        if name.starts_with('.') || !format.starts_with("idx") {
            return None;
        }
        let part = role::Role::of_word(if *part == "t10k" { "test" } else { part })?;
        let is_images = *content == "images";
        (part != role::Role::Unlabelled && (is_images || *content == "labels")).then(|| Self {
            set: set.join("-"),
            part,
            is_images,
        })
    }
}

/// Whether a file is named like one of a set of IDX files.
pub(super) fn is_member(path: &Path) -> bool {
    Role::of(path).is_some()
}

/// Whether `rules` know the part that a member belongs to.
pub(super) fn is_read_by(path: &Path, rules: Rules) -> bool {
    let name = text(path.file_name().unwrap_or_default()).to_lowercase();
    let part = name.trim_end_matches(".gz").rsplit(['-', '_', '.']).nth(3).unwrap_or_default();
    rules == Rules::Current || ["train", "t10k", "test", "val"].contains(&part)
}

/// Opens the IDX files among `paths`, which are sorted and lie in `folder`.
pub(super) fn open(folder: &Path, paths: &[PathBuf], rules: Rules) -> Result<Contents> {
    let mut files = BTreeMap::new();
    for (role, path) in paths.iter().filter_map(|path| Some((Role::of(path)?, path))) {
        // A plain file sorts before its gzipped copy, and is the quicker to open.
        let first = *files.entry(role).or_insert(path);
        if first.parent() != path.parent() {
            let (first, second) = (first.display(), path.display());
            let cause = format!("it holds both {first} and {second}; name the folder of one");
            return Err(Error::file(folder, cause));
        }
    }
    let sets: BTreeSet<_> = files.keys().map(|role| role.set.as_str()).collect();
    if sets.len() > 1 {
        let sets = excerpt(&Vec::from_iter(sets));
        let cause = format!("it holds several sets of IDX files ({sets}); name a file of one set");
        return Err(Error::file(folder, cause));
    }
    let mut parts = files.keys().map(|role| role.part).filter(|part| part.is_validation());
    let validation = if rules == Rules::Version1 { parts.next_back() } else { parts.next() };
    let part = |part: Option<role::Role>| {
        let find = |is_images| {
            let wanted = |role: &Role| (Some(role.part), role.is_images) == (part, is_images);
            files.iter().find(|(role, _)| wanted(role))
        };
        match (find(true), find(false)) {
            (Some((role, images)), Some((_, labels))) => {
                read_part(images, labels, role.set.starts_with("emnist")).map(Some)
            }
            (Some((_, path)), None) => Err(Error::file(path, "its file of labels is missing")),
            (None, Some((_, path))) => Err(Error::file(path, "its file of images is missing")),
            (None, None) => Ok(None),
        }
    };
    join(part(Some(role::Role::Train))?, part(validation)?)
        .map_err(|cause| Error::file(folder, cause))
}

/// Opens the set that the file `member` belongs to.
pub(super) fn open_set_of(member: &Path, rules: Rules) -> Result<Contents> {
    let folder = member.parent().filter(|p| !p.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let set = |path: &Path| Role::of(path).map(|role| role.set);
    let entries = folder.read_dir().map_err(|error| Error::file(folder, error))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| set(path) == set(member) && is_read_by(path, rules));
    paths.sort();
    open(folder, &paths, rules)
}

/// EMNIST stores each image column by column: that is `transposed`.
fn read_part(images_path: &Path, labels_path: &Path, transposed: bool) -> Result<ArrayPart> {
    let name = |path: &Path| text(path.file_name().unwrap_or_default());
    let labels = read(labels_path).and_then(Array::into_labels);
    let labels = labels.map_err(|cause| Error::file(labels_path, cause))?;
    read(images_path)
        .and_then(|array| ImageArray::new(name(images_path), array))
        .map(|images| if transposed { images.transposed() } else { images })
        .and_then(|images| images.with_labels(labels, &name(labels_path)))
        .map_err(|cause| Error::file(images_path, cause))
}

fn read(path: &Path) -> Result<Array, Cause> {
    let file = Bytes::open(path)?;
    // Browsers inflate downloads and keep their names, so the name is no guide.
    if file.starts_with(&[0x1f, 0x8b]) {
        // Not from the map, where it would stay in memory beside what it inflates to.
        let mut reader = MultiGzDecoder::new(File::open(path)?);
        let header = read_header(&mut reader)?;
        let data = Bytes::inflate(reader, header.data_len()? as u64)?;
        Array::of_file(header, data)
    } else {
        let mut rest = &file[..];
        let header = read_header(&mut rest)?;
        Array::of_file(header, file.slice(file.len() - rest.len(), rest.len()))
    }
}

fn read_header(reader: &mut impl Read) -> Result<Header, Cause> {
    let mut word = || {
        let mut word = [0; 4];
        match reader.read_exact(&mut word) {
            Ok(()) => Ok(word),
            Err(error) => fail!("the header is truncated or damaged ({error})"),
        }
    };
    let magic = word()?;
    let element = match magic[..3] {
        [0, 0, 0x08] => Element::U8,
        [0, 0, 0x09] => Element::I8,
        [0, 0, 0x0b] => Element::I16,
        [0, 0, 0x0c] => Element::I32,
        [0, 0, 0x0d] => Element::F32,
        [0, 0, 0x0e] => Element::F64,
        _ => fail!("it is not an IDX file: it starts with `{}`", magic.escape_ascii()),
    };
    let shape = (0..magic[3]).map(|_| word().map(|word| u32::from_be_bytes(word) as usize));
    let shape = shape.collect::<Result<_, _>>()?;
    Ok(Header { shape, element, big_endian: true, fortran_order: false })
}

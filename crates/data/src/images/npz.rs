//! NumPy archives of images and labels, under the names that people give them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use zip::{CompressionMethod, ZipArchive};

use super::array::{ArrayPart, ImageArray, join};
use super::names::Name;
use super::npy;
use super::source::{Contents, Rules};
use crate::Array;
use crate::error::{Cause, excerpt, fail};
use crate::role::Role;
use crate::spelling::MODEL;
use crate::storage::{Bytes, CHECKSUM_LIMIT};

const IMAGE_WORDS: [&str; 9] =
    ["x", "image", "images", "img", "imgs", "data", "input", "inputs", "features"];
const LABEL_WORDS: [&str; 7] = ["y", "label", "labels", "target", "targets", "lbl", "lbls"];

/// The names of a part's images and of its labels.
type Pair = [Option<String>; 2];

pub(super) fn open(path: &Path, rules: Rules) -> Result<Contents, Cause> {
    let file = Bytes::open(path)?;
    if file.starts_with(npy::MAGIC) {
        fail!("it is a single array; save images and labels with numpy.savez(x_train=, y_train=)");
    } else if !file.starts_with(b"PK") {
        fail!(
            "it is not an .npz file. Images are read from an .npz file, a folder of IDX files, \
             a folder with a subfolder for each class, or a .csv file of their names and labels. \
             For text add {MODEL:#}gpt2-tiny, and for a table of numbers {MODEL:#}mlp"
        );
    }
    // Not from the map, where compressed data would stay in memory beside what it inflates to.
    let zip = match ZipArchive::new(BufReader::new(File::open(path)?)) {
        Ok(zip) => zip,
        Err(error) => fail!("the archive is truncated or damaged ({error})"),
    };
    let mut archive = Archive { file: &file, zip };
    let mut pairs = match rules {
        Rules::Current => archive.pairs()?,
        Rules::Version1 => archive.pairs_of_version_1(),
    };
    let train = pairs.remove(&Role::Train);
    let is_whole = |pair: &&Pair| pair.iter().all(Option::is_some);
    let validation = pairs.values().find(is_whole).or(pairs.values().next());
    if train.is_none() && validation.is_none() {
        fail!("it has no x_train and y_train; {}", archive.describe());
    }
    let mut unused = archive.arrays();
    unused.retain(|name| !train.iter().chain(validation).flatten().flatten().any(|it| it == name));
    if validation.is_none() && rules == Rules::Current {
        archive.refuse_other_validation(&unused)?;
    }

    let mut read = |pair: Option<&Pair>| pair.map(|pair| archive.part(pair)).transpose();
    let mut contents = join(read(train.as_ref())?, read(validation)?)?;
    if !unused.is_empty() {
        contents.notes.push(format!(
            "{} has arrays that are not used: {}",
            path.display(),
            excerpt(&unused)
        ));
    }
    Ok(contents)
}

struct Archive<'a> {
    file: &'a Bytes,
    zip: ZipArchive<BufReader<File>>,
}

impl Archive<'_> {
    fn arrays(&self) -> Vec<String> {
        let names = self.zip.file_names().flatten();
        names.filter_map(|name| name.strip_suffix(".npy").map(String::from)).collect()
    }

    fn describe(&self) -> String {
        match &self.arrays()[..] {
            [] => "it holds no arrays (a zipped folder must be unpacked first)".to_owned(),
            arrays => format!("it holds {}", excerpt(arrays)),
        }
    }

    /// The arrays whose names give a content, and at most a part besides, as `val_images` does.
    fn pairs(&self) -> Result<BTreeMap<Role, Pair>, Cause> {
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for array in self.arrays() {
            let name = Name::new(&array);
            let is_known = |word: &&str| IMAGE_WORDS.contains(word) || LABEL_WORDS.contains(word);
            let side = [&LABEL_WORDS[..], &IMAGE_WORDS].iter().position(|it| name.has_any(it));
            let role = name.role.unwrap_or(Role::Train);
            if let Some(side) = side
                && role != Role::Unlabelled
                && name.subject().iter().all(is_known)
            {
                // `x_train` comes before `train_data`, and that before a bare `x`.
                let rank = (
                    name.role.is_none(),
                    !name.has_any(&["x", "y"]),
                    array.contains(char::is_numeric),
                );
                found.entry((role, 1 - side)).or_default().push((rank, array));
            }
        }
        let mut pairs = BTreeMap::<_, Pair>::new();
        for ((role, side), mut arrays) in found {
            arrays.sort();
            if let [(rank, a), (same, b), ..] = &arrays[..]
                && rank == same
            {
                fail!("it has both {a} and {b}; save only the one that is meant");
            }
            pairs.entry(role).or_default()[side] = Some(arrays.swap_remove(0).1);
        }
        Ok(pairs)
    }

    fn pairs_of_version_1(&self) -> BTreeMap<Role, Pair> {
        let arrays = self.arrays();
        let find = |name: &str| {
            let similar = || arrays.iter().find(|it| it.eq_ignore_ascii_case(name));
            arrays.iter().find(|it| *it == name).or_else(similar).cloned()
        };
        let pairs =
            [(Role::Train, ["x_train", "y_train"]), (Role::Validation(0), ["x_test", "y_test"])];
        let pairs = pairs.into_iter().map(|(role, names)| (role, names.map(find)));
        pairs.filter(|(_, pair)| pair.iter().any(Option::is_some)).collect()
    }

    /// Refuses images that are meant for validation under a name that tells no more than that.
    fn refuse_other_validation(&mut self, unused: &[String]) -> Result<(), Cause> {
        for name in unused.iter().filter(|it| Name::new(it).role.is_some_and(Role::is_validation)) {
            if self.array(name).and_then(|array| ImageArray::new(name, array)).is_ok() {
                fail!(
                    "{name} looks like validation images; name them x_val, and their labels y_val"
                );
            }
        }
        Ok(())
    }

    fn part(&mut self, pair: &Pair) -> Result<ArrayPart, Cause> {
        let (x_name, y_name) = match pair {
            [Some(x), Some(y)] => (x, y),
            [Some(x), None] => fail!("it has {x} but no {}; {}", partner(x, "y"), self.describe()),
            [None, Some(y)] => fail!("it has {y} but no {}; {}", partner(y, "x"), self.describe()),
            [None, None] => unreachable!("a pair has at least one array"),
        };
        let mut read = |name| self.array(name).map_err(|cause| Cause(format!("{name}: {cause}")));
        let labels = read(y_name)?;
        ArrayPart::new(read(x_name)?, labels, [x_name, y_name])
    }

    fn array(&mut self, name: &str) -> Result<Array, Cause> {
        let member = self.zip.by_name(&format!("{name}.npy"))?;
        let len = member.size();
        let bytes = match (member.compression(), member.data_start()) {
            (CompressionMethod::Stored, Some(start)) => {
                let bytes = self.file.slice(usize::try_from(start)?, usize::try_from(len)?);
                if bytes.len() <= CHECKSUM_LIMIT && crc32fast::hash(&bytes) != member.crc32() {
                    fail!("the data is damaged (its checksum is wrong)");
                }
                bytes
            }
            _ => Bytes::inflate(member, len)?,
        };
        npy::parse(&bytes)
    }
}

/// What the other array of a pair could be called, if it starts with `letter`.
fn partner(name: &str, letter: &str) -> String {
    match name.split(['_', '-']).find(|word| Role::of_word(&word.to_lowercase()).is_some()) {
        Some(part) => format!("{letter}_{part}"),
        None if letter == "x" => "images for it".into(),
        None => "labels for it".into(),
    }
}

//! Folders of image files, which are checked at opening and decoded for each batch.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use super::decode::{self, Probe};
use super::layout::{Groups, Layout};
use super::listing::Table;
use super::picture::{Canvas, Picture};
use super::source::{Contents, Fault, Kind, Labelled, Medium, Rules, Source, Traits};
use super::walk::{Found, text, walk};
use super::{cifar, idx, version_1};
use crate::error::Cause;
use crate::random::Digest;
use crate::spelling::MODEL;
use crate::{Error, Result, Skipped};

/// So many pictures beside CIFAR's files only illustrate them. More have been unpacked from them.
const MOST_ILLUSTRATIONS: usize = 20;

/// Opens a folder of IDX files, of CIFAR's files or of images.
pub(super) fn open(root: &Path, rules: Rules) -> Result<Contents> {
    let Found { images, tables, mut idx_files, cifar_files, skipped } = walk(root)?;
    idx_files.retain(|path| idx::is_read_by(path, rules));
    // A few pictures may illustrate IDX files, but IDX files deep among pictures are strays.
    if idx_files.iter().any(|path| path.parent() == Some(root)) {
        idx_files.retain(|path| path.parent() == Some(root));
        return idx::open(root, &idx_files, rules);
    } else if images.is_empty() && !idx_files.is_empty() {
        return idx::open(root, &idx_files, rules);
    } else if rules == Rules::Current
        && images.len() <= MOST_ILLUSTRATIONS
        && !cifar_files.is_empty()
    {
        return cifar::open(root, &cifar_files);
    } else if images.is_empty() {
        return Err(nothing_readable(root, &skipped));
    }
    let layout = match rules {
        Rules::Current => Layout::of_folder(root, &images, &tables)?,
        Rules::Version1 => version_1::layout(root, images)?,
    };
    contents(root, layout, rules, skipped)
}

/// Opens the images that the table at `path` names.
pub(super) fn open_table(path: &Path) -> Result<Contents> {
    let root = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let name = Path::new(path.file_name().unwrap_or_default());
    let mut table = Table::open(root, name).map_err(|cause| Error::file(path, cause))?;
    if table.mentions_files() {
        let mut images = walk(root)?.images;
        images.extend(table.files_elsewhere(root));
        if let Some(layout) = Layout::of_table(root, &images, table)? {
            return contents(root, layout, Rules::Current, Vec::new());
        }
    }
    let cause = format!(
        "none of its columns names the image files beside it. A table of numbers takes \
                 {MODEL:#}linear or mlp, and text {MODEL:#}gpt2-tiny"
    );
    Err(Error::file(path, cause))
}

fn contents(
    root: &Path,
    layout: Layout,
    rules: Rules,
    mut skipped: Vec<Skipped>,
) -> Result<Contents> {
    let train = readable(root, &layout.train, rules, &mut skipped);
    if train.is_empty() && !layout.train.is_empty() {
        return Err(nothing_readable(root, &skipped));
    }
    let validation = readable(root, &layout.validation, rules, &mut skipped);
    let all = || train.iter().chain(&validation);
    let mut sizes: Vec<_> = all().map(|file| file.probe.size).collect();
    sizes.sort_by_key(|size| size.area());
    let Some(&size) = sizes.get(sizes.len() / 2) else {
        return Err(nothing_readable(root, &skipped));
    };
    let traits = Traits {
        kind: Kind::Files,
        channels: if all().all(|file| file.probe.grey) { 1 } else { 3 },
        size,
        uniform: sizes.iter().all(|&other| other == size),
    };

    let classes = Vec::from_iter(all().map(|file| file.class).collect::<BTreeSet<_>>());
    let labelled = |files: &[Readable]| {
        let label = |file: &Readable| classes.partition_point(|&class| class < file.class) as i32;
        let source = Files {
            root: root.to_owned(),
            files: files.iter().map(|file| (file.path.to_owned(), file.probe.file_len)).collect(),
            decoding_bytes: files.iter().map(|file| file.probe.decoding_bytes).max().unwrap_or(0),
            deep: files.iter().map(|file| file.probe.deep).collect(),
        };
        let labels = files.iter().map(label).collect();
        (!files.is_empty()).then(|| Labelled { source: Arc::new(source), labels })
    };
    let (train, validation) = (labelled(&train), labelled(&validation));
    let classes = classes.into_iter().map(String::from).collect();
    skipped.extend(layout.skipped);
    Ok(Contents { train, validation, classes, traits, skipped, notes: layout.notes })
}

fn nothing_readable(root: &Path, skipped: &[Skipped]) -> Error {
    let cause = match skipped.first() {
        Some(first) => format!("it has no readable images; the first left out is {first}"),
        None => format!(
            "it has no images and no IDX files; put images in one subfolder for each class \
                 or, for text, add {MODEL:#}gpt2-tiny"
        ),
    };
    Error::file(root, cause)
}

struct Readable<'a> {
    class: &'a str,
    path: &'a Path,
    probe: Probe,
}

/// Probes every file, on all cores, and keeps those that look whole.
fn readable<'a>(
    root: &Path,
    classes: &'a Groups,
    rules: Rules,
    skipped: &mut Vec<Skipped>,
) -> Vec<Readable<'a>> {
    let files: Vec<_> =
        classes.iter().flat_map(|(class, paths)| paths.iter().map(move |p| (class, p))).collect();
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let probes: Vec<_> = thread::scope(|scope| {
        let probe = |(_, path): &(_, &PathBuf)| decode::probe(&root.join(path), rules);
        let chunks = files.chunks(files.len().div_ceil(threads).max(1));
        let running: Vec<_> = chunks
            .map(|chunk| scope.spawn(move || chunk.iter().map(probe).collect::<Vec<_>>()))
            .collect();
        running.into_iter().flat_map(|thread| thread.join().expect("probes catch panics")).collect()
    });
    let mut readable = Vec::with_capacity(files.len());
    for ((class, path), probe) in files.into_iter().zip(probes) {
        match probe {
            Ok(probe) => readable.push(Readable { class, path, probe }),
            Err(cause) => skipped.push(Skipped::new(root.join(path), cause)),
        }
    }
    readable
}

struct Files {
    root: PathBuf,
    /// Each file's path below the root, and its length.
    files: Vec<(PathBuf, u64)>,
    deep: Vec<bool>,
    decoding_bytes: u64,
}

impl Source for Files {
    fn read<'a>(&'a self, index: usize, canvas: &'a mut Canvas) -> Result<Picture<'a>, Fault> {
        let file = decode::read(&self.path(index), &mut canvas.file).map_err(Fault::Unavailable)?;
        let len = file.len();
        if len as u64 != self.files[index].1 {
            return Err(Fault::Unavailable(Cause("its length has changed".into())));
        }
        decode::decode_file(canvas, len).map_err(Fault::Damaged)
    }

    fn name(&self, index: usize) -> String {
        self.files[index].0.iter().map(text).collect::<Vec<_>>().join("/")
    }

    fn path(&self, index: usize) -> PathBuf {
        self.root.join(&self.files[index].0)
    }

    fn decoding_bytes(&self) -> Option<u64> {
        Some(self.decoding_bytes)
    }

    fn is_deep(&self, index: usize) -> bool {
        self.deep[index]
    }

    fn medium(&self) -> Medium {
        Medium::Files
    }

    /// Leaves out the root and the times, so that a copied folder is the same data.
    fn digest(&self) -> u64 {
        let add = |digest: Digest, (path, len): &(PathBuf, u64)| {
            digest.bytes(path.as_os_str().as_encoded_bytes()).numbers([*len])
        };
        self.files.iter().fold(Digest::default(), add).0
    }
}

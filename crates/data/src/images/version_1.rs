//! The parts and classes that a run of version 1 found in a folder. A run must find the same
//! samples for as long as it is kept, so these rules never change.

use std::path::{Path, PathBuf};

use super::layout::{Groups, Layout};
use super::walk::text;
use crate::error::excerpt;
use crate::{Error, Result, Skipped};

const TRAIN_NAMES: [&str; 2] = ["train", "training"];
/// The first that is there and has classes is used.
const VALIDATION_NAMES: [&str; 5] = ["val", "valid", "validation", "test", "testing"];

/// The images under one folder.
struct Level {
    /// How many folders lie between the root and this one's children.
    depth: usize,
    /// The folder, with the root.
    path: PathBuf,
    loose: Vec<PathBuf>,
    folders: Groups,
}

impl Level {
    fn new(root: &Path, depth: usize, images: Vec<PathBuf>) -> Self {
        let mut path = root.to_owned();
        path.extend(images.iter().take(1).flat_map(|image| image.iter().take(depth)));
        let mut level = Self { depth, path, loose: Vec::new(), folders: Groups::new() };
        for image in images {
            let mut below = image.iter().skip(depth);
            match (below.next(), below.next()) {
                (Some(folder), Some(_)) => {
                    level.folders.entry(text(folder)).or_default().push(image);
                }
                _ => level.loose.push(image),
            }
        }
        level
    }

    /// Whether most of a folder's images are in folders of their own.
    fn has_subfolders(&self, name: &str) -> bool {
        let images = &self.folders[name];
        2 * images.iter().filter(|image| image.iter().count() > self.depth + 2).count()
            > images.len()
    }

    /// The folders that have one of `names` between these affixes, in any letter case and in the
    /// order of `names`.
    fn named(&self, names: &[&str], [before, after]: [&str; 2]) -> Vec<String> {
        let matches =
            |name: String| self.folders.keys().filter(move |key| key.eq_ignore_ascii_case(&name));
        names.iter().map(|name| [before, name, after].concat()).flat_map(matches).cloned().collect()
    }

    /// The folders for training and for validation. Longer names, such as `seg_train`, count only
    /// in pairs that are otherwise alike, because `bullet_train` and `test_tube` are classes.
    fn parts(&self) -> [Vec<String>; 2] {
        let with =
            |affixes| [&TRAIN_NAMES[..], &VALIDATION_NAMES].map(|it| self.named(it, affixes));
        let plain = with(["", ""]);
        let longer = self.folders.keys().filter(|_| plain[0].is_empty()).find_map(|key| {
            let name = key.to_ascii_lowercase();
            (name.contains(TRAIN_NAMES[0]) && self.has_subfolders(key)).then_some(name)
        });
        let affixes = TRAIN_NAMES.iter().filter_map(|it| longer.as_ref()?.split_once(it));
        let mut pairs = affixes.map(|(before, after)| with([before, after]));
        pairs.find(|[_, validation]| !validation.is_empty()).unwrap_or(plain)
    }

    fn enter(&mut self, root: &Path, name: &str) -> Self {
        Self::new(root, self.depth + 1, self.folders.remove(name).unwrap_or_default())
    }

    /// A part from an archive of its own is often in a second folder of the same name.
    fn enter_part(&mut self, root: &Path, name: &str) -> Self {
        let mut part = self.enter(root, name);
        let is_wrapped = part.loose.is_empty() && part.folders.keys().eq([name]);
        if is_wrapped && part.has_subfolders(name) { part.enter(root, name) } else { part }
    }

    fn into_classes(self, root: &Path, skipped: &mut Vec<Skipped>) -> Result<Groups> {
        if self.folders.is_empty() {
            let cause = "its images are in no class; put them in one subfolder for each class";
            return Err(Error::file(self.path, cause));
        }
        self.skip_loose(root, skipped);
        Ok(self.folders)
    }

    fn skip_loose(&self, root: &Path, skipped: &mut Vec<Skipped>) {
        let loose = self.loose.iter().map(|image| root.join(image));
        skipped.extend(loose.map(|path| Skipped::new(path, "it is not in a class's folder")));
    }
}

pub(super) fn layout(root: &Path, images: Vec<PathBuf>) -> Result<Layout> {
    let mut top = Level::new(root, 0, images);
    let mut layout = Layout::default();
    loop {
        let [train, validation] = top.parts();
        let parts = train.len() + validation.len();
        let nested = train.first().or(validation.first()).filter(|n| top.has_subfolders(n));
        match nested {
            _ if parts > 0 && parts == top.folders.len() => {}
            Some(_) if !train.is_empty() && !validation.is_empty() => {}
            Some(name) => {
                let cause = format!(
                    "`{name}` could be a class or a part of the data set. If it is a class, \
                         rename it; if not, name that folder itself, or add `train` and `val`"
                );
                return Err(Error::file(top.path, cause));
            }
            None => match top.folders.keys().next().cloned() {
                // Unpacking an archive often adds a folder around everything.
                Some(only) if top.folders.len() == 1 && top.has_subfolders(&only) => {
                    top.skip_loose(root, &mut layout.skipped);
                    top = top.enter(root, &only);
                    continue;
                }
                _ => {
                    layout.train = top.into_classes(root, &mut layout.skipped)?;
                    return Ok(layout);
                }
            },
        }
        return with_parts(layout, root, top, &train, &validation);
    }
}

fn with_parts(
    mut layout: Layout,
    root: &Path,
    mut top: Level,
    train: &[String],
    validation: &[String],
) -> Result<Layout> {
    if let Some(name) = train.first() {
        layout.train = top.enter_part(root, name).into_classes(root, &mut layout.skipped)?;
    }
    for name in validation {
        let part = top.enter_part(root, name);
        if !layout.validation.is_empty() {
            continue;
        }
        let (known, unknown): (Vec<_>, Vec<_>) =
            part.folders.keys().partition(|c| train.is_empty() || layout.train.contains_key(*c));
        if known.is_empty() && !train.is_empty() {
            // Competitions ship their test images without labels.
            let reason = "its images are not in folders named after the training classes";
            layout.skipped.push(Skipped::new(part.path, reason));
        } else if unknown.is_empty() {
            layout.validation = part.into_classes(root, &mut layout.skipped)?;
        } else {
            let cause = format!(
                "it has classes with no training images: {}. Rename or remove those folders",
                excerpt(&unknown)
            );
            return Err(Error::file(part.path, cause));
        }
    }
    top.skip_loose(root, &mut layout.skipped);
    let others = top.folders.keys().map(|name| top.path.join(name));
    layout.skipped.extend(others.map(|path| Skipped::new(path, "it is not train, val or test")));
    Ok(layout)
}

//! Tells from the paths of a folder's images which part and which class each belongs to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::walk::text;
use crate::error::excerpt;
use crate::{Error, Result, Skipped};

/// Each folder's or class's images, by its name. Paths are relative to the root.
pub(super) type Groups = BTreeMap<String, Vec<PathBuf>>;

const TRAIN_NAMES: [&str; 2] = ["train", "training"];
/// The first that is there and has classes is used.
const VALIDATION_NAMES: [&str; 5] = ["val", "valid", "validation", "test", "testing"];

#[derive(Default)]
pub(super) struct Layout {
    pub train: Groups,
    pub validation: Groups,
    pub skipped: Vec<Skipped>,
}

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

    /// The folders that have one of `names` in any letter case, in the order of `names`.
    fn named(&self, names: &[&str]) -> Vec<String> {
        let matches = |name| self.folders.keys().filter(move |key| key.eq_ignore_ascii_case(name));
        names.iter().copied().flat_map(matches).cloned().collect()
    }

    fn enter(&mut self, root: &Path, name: &str) -> Self {
        Self::new(root, self.depth + 1, self.folders.remove(name).unwrap_or_default())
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

impl Layout {
    pub fn new(root: &Path, images: Vec<PathBuf>) -> Result<Self> {
        let mut top = Level::new(root, 0, images);
        let mut layout = Self::default();
        loop {
            let (train, validation) = (top.named(&TRAIN_NAMES), top.named(&VALIDATION_NAMES));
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
            return layout.with_parts(root, top, &train, &validation);
        }
    }

    fn with_parts(
        mut self,
        root: &Path,
        mut top: Level,
        train: &[String],
        validation: &[String],
    ) -> Result<Self> {
        if let Some(name) = train.first() {
            self.train = top.enter(root, name).into_classes(root, &mut self.skipped)?;
        }
        for name in validation {
            let part = top.enter(root, name);
            if !self.validation.is_empty() {
                continue;
            }
            let (known, unknown): (Vec<_>, Vec<_>) =
                part.folders.keys().partition(|c| train.is_empty() || self.train.contains_key(*c));
            if known.is_empty() && !train.is_empty() {
                // Competitions ship their test images without labels.
                let reason = "its images are not in folders named after the training classes";
                self.skipped.push(Skipped::new(part.path, reason));
            } else if unknown.is_empty() {
                self.validation = part.into_classes(root, &mut self.skipped)?;
            } else {
                let cause = format!(
                    "it has classes with no training images: {}. Rename or remove those folders",
                    excerpt(&unknown)
                );
                return Err(Error::file(part.path, cause));
            }
        }
        top.skip_loose(root, &mut self.skipped);
        let others = top.folders.keys().map(|name| top.path.join(name));
        self.skipped.extend(others.map(|path| Skipped::new(path, "it is not train, val or test")));
        Ok(self)
    }
}

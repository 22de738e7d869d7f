//! Finds the images that a table's cells name.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::walk::{has_image_extension, text};

/// The images by every ending of their paths, loosely spelled.
pub(super) struct Lookup<'a> {
    images: &'a [PathBuf],
    by_ending: HashMap<String, Vec<usize>>,
}

impl<'a> Lookup<'a> {
    pub fn new(images: &'a [PathBuf]) -> Self {
        let mut by_ending = HashMap::<_, Vec<_>>::new();
        for (number, image) in images.iter().enumerate() {
            for ending in endings(&key(&text(image.as_os_str()))) {
                by_ending.entry(ending.to_owned()).or_default().push(number);
            }
        }
        Self { images, by_ending }
    }

    pub fn len(&self) -> usize {
        self.images.len()
    }

    /// The images whose paths end as `name` does, or with whose whole path it ends, as one from
    /// another machine may.
    pub fn find(&self, name: &str) -> Vec<usize> {
        let key = key(name);
        if let Some(images) = self.by_ending.get(&key) {
            return images.clone();
        }
        let whole = |ending: &str| {
            let depth = ending.split('/').count();
            let images = self.by_ending.get(ending).into_iter().flatten().copied();
            Vec::from_iter(images.filter(|&image| self.images[image].iter().count() == depth))
        };
        endings(&key).skip(1).map(whole).find(|it| !it.is_empty()).unwrap_or_default()
    }

    /// The images whose paths end as `name` in `folder` does.
    pub fn find_in(&self, folder: &str, name: &str) -> &[usize] {
        self.by_ending.get(&key(&format!("{folder}/{name}"))).map_or(&[], Vec::as_slice)
    }

    pub fn path(&self, image: usize) -> &Path {
        &self.images[image]
    }
}

/// A path without what people and spreadsheets change or leave out: the letter case, the kind of
/// slash, the extension and a number's leading zeros.
fn key(path: &str) -> String {
    let path = path.to_lowercase();
    let mut names: Vec<_> =
        path.split(['/', '\\']).filter(|it| !["", ".", ".."].contains(it)).collect();
    if let Some(last) = names.last_mut() {
        let mut name = *last;
        if has_image_extension(Path::new(name)) {
            name = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
        }
        if name.bytes().all(|it| it.is_ascii_digit()) {
            name = Some(name.trim_start_matches('0')).filter(|it| !it.is_empty()).unwrap_or("0");
        }
        *last = name;
    }
    names.join("/")
}

/// From the longest.
fn endings(key: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(key), |rest| Some(rest.split_once('/')?.1))
}

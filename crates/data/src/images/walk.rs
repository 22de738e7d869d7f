//! Finds the files under a folder that may be images.

use std::ffi::OsStr;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use unicode_normalization::UnicodeNormalization;

use super::source::Rules;
use super::{cifar, decode, idx, listing};
use crate::walk::visit_files;
use crate::{Result, Skipped};

/// Files that are meant as images, whether or not they can be read.
const IMAGE_EXTENSIONS: [&str; 27] = [
    "jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "pbm", "pgm", "ppm",
    "pnm", "heic", "heif", "avif", "jxl", "jp2", "svg", "psd", "dcm", "dng", "cr2", "cr3", "nef",
    "arw",
];
/// Notes on images and leftover copies of them, which are not worth opening.
const OTHER_EXTENSIONS: [&str; 13] = [
    "txt",
    "json",
    "xml",
    "csv",
    "xmp",
    "db",
    "ini",
    "thm",
    "bak",
    "orig",
    "tmp",
    "part",
    "crdownload",
];

/// What a walk found, sorted by path.
#[derive(Default)]
pub(super) struct Found {
    /// Relative to the root.
    pub images: Vec<PathBuf>,
    /// Likewise.
    pub tables: Vec<PathBuf>,
    pub idx_files: Vec<PathBuf>,
    pub cifar_files: Vec<PathBuf>,
    pub skipped: Vec<Skipped>,
}

pub(super) fn walk(root: &Path) -> Result<Found> {
    let mut found = Found::default();
    found.skipped = visit_files(root, |entry| match entry.path() {
        path if idx::is_member(path) => found.idx_files.push(path.into()),
        path if is_image(path) => found.images.push(entry.relative_path().into()),
        path if cifar::is_member(path) => found.cifar_files.push(path.into()),
        path if listing::may_list(path) => found.tables.push(entry.relative_path().into()),
        _ => {}
    })?;
    Ok(found)
}

pub(crate) fn is_image(path: &Path) -> bool {
    has_image_extension(path)
        || (!has_extension(path, &OTHER_EXTENSIONS) && decode::probe(path, Rules::Current).is_ok())
}

pub(super) fn has_image_extension(path: &Path) -> bool {
    has_extension(path, &IMAGE_EXTENSIONS)
}

pub(super) fn has_extension(path: &Path, among: &[&str]) -> bool {
    let extension = path.extension().unwrap_or_default();
    among.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

/// A name as text. Accents are composed, as systems differ in that, and bytes that are not UTF-8
/// are escaped, so that different names stay different.
pub(super) fn text(name: &OsStr) -> String {
    let mut text = String::new();
    for chunk in name.as_encoded_bytes().utf8_chunks() {
        text.extend(chunk.valid().nfc());
        write!(text, "{}", chunk.invalid().escape_ascii()).expect("a string takes any text");
    }
    text
}

//! Finds the files under a folder that may be data.

use std::ffi::OsStr;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use unicode_normalization::UnicodeNormalization;
use walkdir::{DirEntry, WalkDir};

use super::{decode, idx};
use crate::{Error, Result, Skipped};

const MAX_DEPTH: usize = 64;
/// What systems and tools leave behind, besides names that start with a dot.
const JUNK: [&str; 6] = [
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
];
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
    pub idx_files: Vec<PathBuf>,
    pub skipped: Vec<Skipped>,
}

pub(super) fn walk(root: &Path) -> Result<Found> {
    root.read_dir().map_err(|error| Error::file(root, error))?;
    let real_root = root.canonicalize().map_err(|error| Error::file(root, error))?;
    // The walker notices loops below the root, but a link above it would bring in the neighbours.
    let leads_up = |entry: &DirEntry| {
        entry.path_is_symlink()
            && entry.file_type().is_dir()
            && entry.path().canonicalize().is_ok_and(|target| real_root.starts_with(target))
    };
    let wanted =
        |entry: &DirEntry| entry.depth() == 0 || !(is_junk(entry.file_name()) || leads_up(entry));

    let mut found = Found::default();
    let walker = WalkDir::new(root).follow_links(true).max_depth(MAX_DEPTH).sort_by_file_name();
    for entry in walker.into_iter().filter_entry(wanted) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {
                if entry.depth() == MAX_DEPTH {
                    let reason = format!("it is nested {MAX_DEPTH} folders deep");
                    found.skipped.push(Skipped::new(entry.path(), reason));
                }
            }
            Ok(entry) if idx::is_member(entry.path()) => found.idx_files.push(entry.into_path()),
            Ok(entry) if is_image(entry.path()) => found.images.push(entry.relative_path().into()),
            Ok(_) => {}
            // A loop leads only to files that have been found already.
            Err(error) => {
                if let (Some(path), Some(cause)) = (error.path(), error.io_error())
                    && !path.file_name().is_some_and(is_junk)
                {
                    found.skipped.push(Skipped::new(path, cause));
                }
            }
        }
    }
    Ok(found)
}

fn is_junk(name: &OsStr) -> bool {
    let bytes = name.as_encoded_bytes();
    bytes.starts_with(b".")
        || bytes.ends_with(b"~")
        || JUNK.iter().any(|junk| name.eq_ignore_ascii_case(junk))
}

fn is_image(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let among = |list: &[&str]| list.iter().any(|known| extension.eq_ignore_ascii_case(known));
    among(&IMAGE_EXTENSIONS) || (!among(&OTHER_EXTENSIONS) && decode::probe(path).is_ok())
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

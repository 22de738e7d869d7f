//! Finds the files under a folder that may be data.

use std::ffi::OsStr;
use std::path::Path;

use walkdir::{DirEntry, WalkDir};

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

/// Visits the files in the order of their paths, and returns what could not be entered.
pub(crate) fn visit_files(root: &Path, mut visit: impl FnMut(&DirEntry)) -> Result<Vec<Skipped>> {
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

    let mut skipped = Vec::new();
    let walker = WalkDir::new(root).follow_links(true).max_depth(MAX_DEPTH).sort_by_file_name();
    for entry in walker.into_iter().filter_entry(wanted) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {
                if entry.depth() == MAX_DEPTH {
                    let reason = format!("it is nested {MAX_DEPTH} folders deep");
                    skipped.push(Skipped::new(entry.path(), reason));
                }
            }
            Ok(entry) => visit(&entry),
            // A loop leads only to files that have been found already.
            Err(error) => {
                if let (Some(path), Some(cause)) = (error.path(), error.io_error())
                    && !path.file_name().is_some_and(is_junk)
                {
                    skipped.push(Skipped::new(path, cause));
                }
            }
        }
    }
    Ok(skipped)
}

fn is_junk(name: &OsStr) -> bool {
    let bytes = name.as_encoded_bytes();
    bytes.starts_with(b".")
        || bytes.ends_with(b"~")
        || JUNK.iter().any(|junk| name.eq_ignore_ascii_case(junk))
}

//! Which files of a folder a trained model is asked about.

use std::path::{Path, PathBuf};

use crate::images::is_image;
use crate::walk::visit_files;
use crate::{Error, Result};

/// What the names of tables end in.
pub const TABLE_EXTENSIONS: [&str; 6] = ["csv", "tsv", "csv.gz", "tsv.gz", "parquet", "xlsx"];
const NOTES: [&str; 3] = ["readme", "license", "licence"];

/// What a model takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inputs {
    /// Image files, or else arrays of images.
    Images,
    /// Tables.
    Tables,
    /// Tables, and files with a text on each line.
    Texts,
}

fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn ends_in(path: &Path, extension: &str) -> bool {
    lower_name(path).strip_suffix(extension).is_some_and(|stem| stem.ends_with('.'))
}

/// Whether a file is named as a table is.
pub fn is_table(path: &Path) -> bool {
    TABLE_EXTENSIONS.iter().any(|extension| ends_in(path, extension))
}

/// Whether a file is named as NumPy's file of one array is.
pub fn is_array(path: &Path) -> bool {
    ends_in(path, "npy")
}

impl Inputs {
    /// Those at any depth of `folder` in the order of their paths, and an error for each place that
    /// could not be entered.
    pub fn find(self, folder: &Path) -> Result<(Vec<PathBuf>, Vec<Error>)> {
        let (mut files, mut arrays) = (Vec::new(), Vec::new());
        let skipped = visit_files(folder, |entry| match entry.path() {
            path if self.takes(path) => files.push(path.into()),
            path if self == Self::Images && is_array(path) => arrays.push(path.into()),
            _ => {}
        })?;
        // Beside images, an array more likely holds their labels or features.
        let files = if files.is_empty() { arrays } else { files };
        if files.is_empty() && skipped.is_empty() {
            let tables = TABLE_EXTENSIONS.map(|it| format!(".{it}")).join(", ");
            let wanted = match self {
                Self::Images => "images or .npy arrays".into(),
                Self::Tables => format!("tables ({tables})"),
                Self::Texts => format!("tables ({tables}) or .txt files"),
            };
            return Err(Error::file(folder, format!("it has no {wanted}")));
        }
        Ok((files, skipped.into_iter().map(|it| Error::file(it.path, it.reason)).collect()))
    }

    fn takes(self, path: &Path) -> bool {
        let name = lower_name(path);
        let is_note = || name.split('.').next().is_some_and(|stem| NOTES.contains(&stem));
        match self {
            Self::Images => is_image(path),
            // Excel keeps such a file beside a workbook that is open.
            _ if name.starts_with("~$") => false,
            Self::Tables => is_table(path),
            Self::Texts => is_table(path) || (ends_in(path, "txt") && !is_note()),
        }
    }
}

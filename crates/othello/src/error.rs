use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use crate::library;

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. The message names the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option is out of range, or contradicts another.
    #[error("{0}")]
    Usage(String),
    /// A file or folder cannot be used.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The place in it, and what is wrong there.
        cause: String,
    },
    /// The engine, the communicator or a weight file has failed.
    #[error(transparent)]
    Library(#[from] library::Error),
    /// It has failed on this worker, and so ends on all. Worker 0 is the one to report.
    #[error("worker {rank}: {cause}")]
    Worker {
        /// The first that failed.
        rank: usize,
        /// Its message.
        cause: String,
    },
    /// Anything else.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File { path: path.into(), cause: cause.to_string() }
    }

    pub(crate) fn library(cause: impl Into<library::Error>) -> Self {
        Self::Library(cause.into())
    }
}

impl From<library::CommError> for Error {
    fn from(cause: library::CommError) -> Self {
        Self::library(cause)
    }
}

/// Enough of someone else's text to find it by, in quotes.
pub(crate) fn excerpt(text: &str) -> String {
    const SHOWN: usize = 40;
    let shown: String = text.chars().take(SHOWN).collect();
    format!("`{}{}`", shown.escape_debug(), if shown.len() < text.len() { "…" } else { "" })
}

pub(crate) fn check_range<T: PartialOrd + Display>(
    flag: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::Usage(format!(
        "{flag} must be from {} to {}, not {value}",
        range.start(),
        range.end()
    )))
}

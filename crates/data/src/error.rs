//! What can go wrong with data, in words for the person who brought it.

use std::fmt;
use std::path::{Path, PathBuf};

/// The result of anything that reads data.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why data could not be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder is unreadable, or does not hold what it should.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A setting is out of range, or does not suit the data.
    #[error("{0}")]
    Setting(String),
    /// The system refused to start a loader thread.
    #[error("cannot start a loader thread ({0}); ask for fewer loaders")]
    Thread(std::io::Error),
}

impl Error {
    pub(crate) fn file(path: impl AsRef<Path>, cause: impl fmt::Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), cause: cause.to_string() }
    }
}

/// A file or folder that was left out of a data set.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// What was left out.
    pub path: PathBuf,
    /// Why.
    pub reason: String,
}

impl Skipped {
    pub(crate) fn new(path: impl Into<PathBuf>, reason: impl fmt::Display) -> Self {
        Self { path: path.into(), reason: reason.to_string() }
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.reason)
    }
}

/// The cause of a failure, before the caller adds the file's name.
pub(crate) struct Cause(pub String);

impl<E: std::error::Error> From<E> for Cause {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.trim())
    }
}

/// Returns a formatted [`Cause`] from the enclosing function.
macro_rules! fail {
    ($($format:tt)*) => {
        return Err($crate::error::Cause(format!($($format)*)))
    };
}
pub(crate) use fail;

/// Quotes the first few names of a list.
pub fn excerpt(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 8;
    let quoted: Vec<_> = names.iter().take(SHOWN).map(|n| format!("`{}`", n.as_ref())).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => quoted.join(", "),
        more => format!("{} and {more} more", quoted.join(", ")),
    }
}

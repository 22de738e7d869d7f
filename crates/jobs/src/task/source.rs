use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Where a data set comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DataSource {
    Embedded,
    Synthetic,
    /// Absolute, so that a run resumes from any working directory.
    Path(PathBuf),
}

impl DataSource {
    /// What `--dataset` names.
    pub fn named(dataset: Option<&Path>) -> Result<Self> {
        match dataset {
            None => Ok(Self::Embedded),
            Some(name) if name.as_os_str() == "synthetic" => Ok(Self::Synthetic),
            Some(path) if path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()) => {
                Err(Error::file(path, "it is not a regular file; save a pipe's content first"))
            }
            Some(path) => {
                path.canonicalize().map(Self::Path).map_err(|cause| Error::file(path, cause))
            }
        }
    }
}

impl fmt::Display for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedded => f.write_str("the embedded sample of Fashion-MNIST"),
            Self::Synthetic => f.write_str("synthetic data"),
            Self::Path(path) => path.display().fmt(f),
        }
    }
}

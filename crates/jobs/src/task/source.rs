use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shardwise_data::spelling::{DATASET, OptionName, VAL_DATASET};
use shardwise_data::{InMemory, Source};

use crate::{Error, Result};

/// Where a data set comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DataSource {
    Embedded,
    Synthetic,
    /// Absolute, so that a run resumes from any working directory.
    Path(PathBuf),
    /// A run records only that it was in memory. Its fingerprint and its record of samples
    /// recognise the data when it is given again.
    Memory(#[serde(skip)] Option<Lent>),
}

/// Data in the caller's memory.
#[derive(Clone, Debug)]
pub(crate) struct Lent {
    data: Box<InMemory>,
    name: &'static str,
}

/// It has no place to be compared by.
impl PartialEq for Lent {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl DataSource {
    /// What the options `dataset` and `data` give, if either does.
    pub fn given(dataset: Option<&Path>, data: Option<&InMemory>) -> Result<Option<Self>> {
        Self::either(DATASET, dataset, data, InMemory::NAME)
    }

    /// The same for `val_dataset` and `val_data`.
    pub fn given_to_validate(path: Option<&Path>, data: Option<&InMemory>) -> Result<Option<Self>> {
        Self::either(VAL_DATASET, path, data, "the validation data in memory")
    }

    fn either(
        option: OptionName,
        path: Option<&Path>,
        data: Option<&InMemory>,
        name: &'static str,
    ) -> Result<Option<Self>> {
        Ok(Some(match (path, data) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => {
                return Err(Error::Usage(format!("give either {option} or {name}")));
            }
            (None, Some(data)) => Self::Memory(Some(Lent { data: Box::new(data.clone()), name })),
            (Some(path), _) if path.as_os_str() == "synthetic" => Self::Synthetic,
            (Some(path), _) if path.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()) => {
                let cause = "it is not a regular file; save a pipe's content first";
                return Err(Error::file(path, cause));
            }
            (Some(path), _) => Self::Path(path.canonicalize().map_err(|it| Error::file(path, it))?),
        }))
    }

    /// What a reader opens. It is for the user's data, as built-in data is made and not read.
    pub fn to_read(&self) -> Result<Source<'_>> {
        match self {
            Self::Path(path) => Ok(Source::Path(path)),
            Self::Memory(Some(Lent { data, name })) => Ok(Source::Memory(data, name)),
            _ => Err(Error::Usage(format!("{self} cannot be read; give {DATASET}"))),
        }
    }

    /// Whether it is the user's own, be it in files or in memory.
    pub fn is_users(&self) -> bool {
        matches!(self, Self::Path(_) | Self::Memory(_))
    }

    /// Whether a run has recorded it, and must be told where it is now.
    pub fn is_gone(&self) -> bool {
        match self {
            Self::Path(path) => !path.exists(),
            other => *other == Self::Memory(None),
        }
    }
}

impl fmt::Display for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedded => f.write_str("the embedded sample of Fashion-MNIST"),
            Self::Synthetic => f.write_str("synthetic data"),
            Self::Path(path) => path.display().fmt(f),
            Self::Memory(Some(lent)) => f.write_str(lent.name),
            Self::Memory(None) => f.write_str("arrays in memory"),
        }
    }
}

/// Whether the name of `path` ends in one of `extensions`, in any case.
pub(crate) fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|known| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(known)))
}

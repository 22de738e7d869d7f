//! The formats of a table's file. Each gives its records in a stream.

pub(crate) mod delimited;
pub(crate) mod lines;
pub(crate) mod parquet;
pub(crate) mod workbook;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Cause, fail};
use crate::guard::unless_it_panics;
use crate::storage::check_file;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FileFormat {
    Text,
    Gzip,
    Parquet,
    Workbook,
}

impl FileFormat {
    /// Goes by the file's first bytes, as names are often wrong.
    pub fn of(path: &Path) -> Result<Self, Cause> {
        check_file(path)?;
        let mut start = Vec::new();
        File::open(path)?.take(5).read_to_end(&mut start)?;
        Ok(match &start[..] {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [b'P', b'A', b'R', b'1', 0x15 | 0x00] => Self::Parquet,
            [b'P', b'K', 3, 4, ..] => Self::Workbook,
            [0xd0, 0xcf, 0x11, 0xe0, ..] => fail!(
                "it is a workbook of the old kind, or has a password; save it as .xlsx with none"
            ),
            _ => Self::Text,
        })
    }
}

/// A damaged file can trip a library's decoder, which must give a message as any other damage does.
fn guarded<T>(work: impl FnOnce() -> Result<T, Cause>) -> Result<T, Cause> {
    unless_it_panics(work).unwrap_or_else(|| Err(damaged("the decoder failed")))
}

fn damaged(error: impl std::fmt::Display) -> Cause {
    Cause(format!("it is truncated or damaged ({})", error.to_string().trim()))
}

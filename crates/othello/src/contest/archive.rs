//! Keeps a contest's games as they end.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::formats::ggf::Record;
use crate::library::Folder;
use crate::{Error, Result};

pub enum Archive {
    File(PathBuf, File),
    /// Nobody has asked for them, but they are written out if the contest ends early.
    Memory(String),
}

impl Archive {
    pub fn open(out: Option<&Path>) -> Result<Self> {
        let Some(out) = out else { return Ok(Self::Memory(String::new())) };
        let file = File::options().append(true).create(true).open(out);
        Ok(Self::File(out.into(), file.map_err(|cause| Error::file(out, cause))?))
    }

    pub fn add(&mut self, record: &Record) -> Result<()> {
        let line = format!("{record}\n");
        match self {
            Self::File(path, file) => {
                file.write_all(line.as_bytes()).map_err(|it| Error::file(path, it))?
            }
            Self::Memory(text) => text.push_str(&line),
        }
        Ok(())
    }

    /// Makes sure that the games are in a file, and names it.
    pub fn keep(self) -> Result<PathBuf> {
        const NAME: &str = "games.ggf";
        match self {
            Self::File(path, _) => Ok(path),
            Self::Memory(text) => {
                let folder = Folder::create(None, "othello-games")?;
                folder.write(NAME, |writer| writer.write_all(text.as_bytes()))?;
                Ok(folder.path().join(NAME))
            }
        }
    }
}

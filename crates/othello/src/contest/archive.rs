//! Keeps a contest's games as they end.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::formats::Record;
use crate::library::Folder;
use crate::{Error, Result};

pub struct Archive {
    /// The user's file, for as long as it can be written.
    file: Option<(PathBuf, File)>,
    /// All games, in case the contest ends early and that file lacks some.
    text: String,
}

impl Archive {
    pub fn open(out: Option<&Path>) -> Result<Self> {
        let open = |out: &Path| match File::options().append(true).create(true).open(out) {
            Ok(file) => Ok((out.into(), file)),
            Err(cause) => Err(Error::file(out, cause)),
        };
        Ok(Self { file: out.map(open).transpose()?, text: String::new() })
    }

    pub fn add(&mut self, record: &Record) -> Result<()> {
        let line = format!("{record}\n");
        self.text.push_str(&line);
        if let Some((path, mut file)) = self.file.take() {
            file.write_all(line.as_bytes()).map_err(|cause| Error::file(&path, cause))?;
            self.file = Some((path, file));
        }
        Ok(())
    }

    /// Makes sure that the games are in a file, and names it.
    pub fn keep(self) -> Result<PathBuf> {
        const NAME: &str = "games.ggf";
        if let Some((path, _)) = self.file {
            return Ok(path);
        }
        let folder = Folder::create(None, "othello-games")?;
        folder.write(NAME, |writer| writer.write_all(self.text.as_bytes()))?;
        Ok(folder.path().join(NAME))
    }
}

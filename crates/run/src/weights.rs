//! A run's `model.safetensors`. Its checksum is in a file beside it, which leaves it plain for
//! other programs.

use std::fs::{self, File};
use std::io::{self, BufRead, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use shardwise_nn::WeightFile;

use crate::checksum::{Unreadable, unseal};
use crate::paths::{CHECKSUM, WEIGHTS};
use crate::{Checksum, Folder};
use crate::{Error, Result, files};

const FORMAT: u64 = 1;

impl Folder {
    /// Has `fill` write `model.safetensors`, and keeps its checksum in `model.checksum.json`.
    pub fn write_model(&self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        // Two files cannot be replaced at once, so the checksums of the old and of the new weights
        // both count while they change places.
        let (draft, new) = self.draft(WEIGHTS.as_ref(), fill)?;
        if let Ok(mut both) = self.read_sealed::<Vec<Checksum>>(CHECKSUM, FORMAT)? {
            both.push(new);
            self.write_sealed(CHECKSUM, FORMAT, &both)?;
        }
        draft.commit()?;
        self.write_sealed(CHECKSUM, FORMAT, &[new])
    }

    /// Refuses what [`write_model`](Self::write_model) wrote in the folder `run`, if it has changed.
    /// The run may be going on.
    pub fn verify_model(run: &Path) -> Result<()> {
        let (weights, path) = (run.join(WEIGHTS), run.join(CHECKSUM));
        // Weights of version 1 have no checksum, and others may have been copied without it.
        if !path.exists() {
            return Ok(());
        }
        // Opening them first says best what is wrong with them.
        WeightFile::open(&weights)?;
        let file = File::open(&weights).map_err(|cause| Error::file(&weights, cause))?;
        let written: Vec<Checksum> = match fs::read(&path).map(|it| unseal(FORMAT, &it)) {
            Ok(Ok(written)) => written,
            Ok(Err(Unreadable::Format(found))) => {
                return Err(files::other_format(&path, found, FORMAT));
            }
            Ok(Err(Unreadable::Damaged)) => {
                let cause = "it is damaged; restore it, or delete it to use the weights unchecked";
                return Err(Error::file(&path, cause));
            }
            Err(cause) => return Err(Error::file(&path, cause)),
        };
        let found = Checksum::of(&file).map_err(|cause| Error::file(&weights, cause))?;
        // A run that is going on may have saved newer ones since they were opened.
        let inode = |it: io::Result<fs::Metadata>| it.ok().map(|it| it.ino());
        if written.contains(&found) || inode(file.metadata()) != inode(weights.metadata()) {
            return Ok(());
        }
        let cause = format!(
            "it is damaged: its checksum has changed since the run wrote it. Restore it, or, if you \
             replaced it on purpose, delete {}",
            path.display()
        );
        Err(Error::file(&weights, cause))
    }
}

/// Text that changes when the bytes of the weights at `path` do.
pub fn digest(path: &Path) -> Result<String> {
    let mut hasher = crc32fast::Hasher::new();
    for part in WeightFile::parts(path)? {
        let mut attempt = || -> io::Result<()> {
            let mut reader = io::BufReader::with_capacity(1 << 18, File::open(&part)?);
            while let bytes @ [_, ..] = reader.fill_buf()? {
                hasher.update(bytes);
                let len = bytes.len();
                reader.consume(len);
            }
            Ok(())
        };
        attempt().map_err(|cause| Error::file(&part, cause))?;
    }
    Ok(format!("crc32:{:08x}", hasher.finalize()))
}

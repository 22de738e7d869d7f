//! Writing files so that a crash or a full disk leaves the old one or the new one, never a part.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// What a writer collects before it calls the system.
pub const BUFFER_BYTES: usize = 1 << 18;

/// Has `fill` write a draft beside `path`, then puts the draft in its place, durably.
pub fn replace(path: &Path, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    Draft::write(CWD, path, path.into(), fill)?.commit()
}

/// A file's new content, beside the old. Unless it is committed, it is removed: on a full disk it
/// holds the space that the user needs back.
///
/// Its name is fixed, so a killed process leaves one at most, which the next write reuses.
pub struct Draft<'a> {
    base: BorrowedFd<'a>,
    name: PathBuf,
    /// What messages call the file.
    shown: PathBuf,
    written: Option<File>,
}

impl<'a> Draft<'a> {
    /// The draft of `name` within the folder `base`. An [`Error`] that `fill` wraps in its own is no
    /// fault of the file, and is passed on as it is.
    pub fn write(
        base: BorrowedFd<'a>,
        name: &Path,
        shown: PathBuf,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self> {
        let mut draft = Self { base, name: name.into(), shown, written: None };
        let attempt = || -> io::Result<_> {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
            let file = open_at(base, &draft_of(name), flags)?;
            let mut writer = BufWriter::with_capacity(BUFFER_BYTES, file);
            fill(&mut writer)?;
            writer.into_inner().map_err(io::IntoInnerError::into_error)
        };
        let failed = |cause: io::Error| {
            cause.downcast::<Error>().unwrap_or_else(|cause| Error::write(&draft.shown, cause))
        };
        draft.written = Some(attempt().map_err(failed)?);
        Ok(draft)
    }

    /// Puts it in the old file's place, so that it survives a power cut.
    pub fn commit(self) -> Result<()> {
        let file = self.written.as_ref().expect("a draft is written");
        let renamed = rename_durably(self.base, file, &draft_of(&self.name), &self.name);
        renamed.map_err(|cause| Error::write(&self.shown, cause))
    }

    /// As [`commit`](Self::commit), without waiting for the disk.
    pub fn commit_lazily(self) -> Result<()> {
        let renamed = rustix::fs::renameat(self.base, draft_of(&self.name), self.base, &self.name);
        renamed.map_err(|cause| Error::write(&self.shown, cause.into()))
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = rustix::fs::unlinkat(self.base, draft_of(&self.name), AtFlags::empty());
    }
}

/// Where the draft of `path` lies.
pub fn draft_of(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".partial");
    name.into()
}

/// Opens `name` within the folder `base`.
pub fn open_at(base: BorrowedFd, name: &Path, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(base, name, flags | OFlags::CLOEXEC, Mode::from(0o666))?.into())
}

/// `file` is the one that is called `from`.
pub fn rename_durably(base: BorrowedFd, file: &File, from: &Path, to: &Path) -> io::Result<()> {
    file.sync_all()?;
    rustix::fs::renameat(base, from, base, to)?;
    sync_folder_of(base, to)
}

/// Makes `name` within the folder `base` survive a power cut.
pub fn sync_folder_of(base: BorrowedFd, name: &Path) -> io::Result<()> {
    let folder = name.parent().unwrap_or(name).join(".");
    match open_at(base, &folder, OFlags::RDONLY) {
        // A folder may let a user write in it but not list it, and then cannot be synced.
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Ok(()),
        opened => opened?.sync_all(),
    }
}

/// Writes `value` indented, with a final line feed.
pub fn write_json(writer: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *writer, value)?;
    writeln!(writer)
}

/// Reads a file that an editor may have saved with a byte order mark.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read_to_string(path).map_err(|cause| Error::file(path, cause))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| Error::file(path, cause))
}

/// The error for a file whose version is not the `known` one.
pub fn other_format(path: &Path, found: u64, known: u64) -> Error {
    let cause =
        format!("it has format {found}, and this shardwise reads {known}; update shardwise");
    Error::file(path, cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_may_have_a_byte_order_mark() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff}[1,\r\n2]").unwrap();
        assert_eq!(read_json::<[u8; 2]>(file.path()).unwrap(), [1, 2]);
    }

    #[test]
    fn a_failed_write_keeps_the_old_file_and_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        replace(&path, |writer| writer.write_all(b"old")).unwrap();
        let error = replace(&path, |writer| {
            writer.write_all(&[0; 1 << 20])?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(error.unwrap_err().to_string().contains("weights"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}

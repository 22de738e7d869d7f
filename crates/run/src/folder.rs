//! A run's folder that one process holds. All goes through a handle of the folder itself, so a run
//! that is renamed meanwhile follows its files, and never touches what takes its old name.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use shardwise_nn::WeightFile;

use crate::checksum::{Checksum, Summing, Unreadable, seal, unseal};
use crate::files::{self, Draft};
use crate::paths::{LOCK, RunFolder};
use crate::{Error, Result};

/// Where runs go that are given no folder.
const DEFAULT_PARENT: &str = "runs";
/// A process that was killed holds its lock until the system has freed its memory.
const LOCK_WAIT: Duration = Duration::from_secs(5);

/// A folder for a run of your own, which no other process writes while this value lives. It stays
/// the same folder if it is renamed.
#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    handle: File,
    _lock: File,
}

impl Folder {
    /// Claims `out`, which must be new or empty, or else the next free `runs/STEM-N`.
    pub fn create(out: Option<&Path>, stem: &str) -> Result<Self> {
        let path = match out {
            Some(out) => {
                RunFolder(out.into()).check_vacant()?;
                fs::create_dir_all(out).map_err(|cause| Error::write(out, cause))?;
                out.into()
            }
            None => numbered_folder(Path::new(DEFAULT_PARENT), stem)?,
        };
        files::sync_folder_of(rustix::fs::CWD, &path).map_err(|it| Error::write(&path, it))?;
        let folder = Self::lock(path, Duration::ZERO)?;
        RunFolder(folder.path.clone()).check_vacant()?;
        Ok(folder)
    }

    /// Claims the folder of an earlier run. It waits a few seconds for a process that is ending.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self> {
        Self::lock(path.into(), LOCK_WAIT)
    }

    fn lock(path: PathBuf, wait: Duration) -> Result<Self> {
        let handle = File::open(&path).map_err(|cause| Error::file(&path, cause))?;
        let lock = files::open_at(handle.as_fd(), LOCK.as_ref(), OFlags::WRONLY | OFlags::CREATE)
            .map_err(|cause| Error::write(&path.join(LOCK), cause))?;
        let began = Instant::now();
        // Any other error comes from a cluster's file system that has no locks. Runs must work there.
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            if began.elapsed() >= wait {
                let cause = "another process is writing this run; wait for it, or stop it";
                return Err(Error::file(&path, cause));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(Self { path, handle, _lock: lock })
    }

    /// Where it was when it was claimed. Reach its files through the methods below.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where it is now, if the system can tell.
    pub fn current_path(&self) -> PathBuf {
        locate(&self.handle, &self.path).unwrap_or(self.path.clone())
    }

    /// Has `fill` write the file `name`. A crash or a full disk leaves the old file or the new one.
    pub fn write(
        &self,
        name: impl AsRef<Path>,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        self.write_summed(name, fill).map(drop)
    }

    /// As [`write`](Self::write), and returns what to [`verify`](Self::verify) the file by.
    pub fn write_summed(
        &self,
        name: impl AsRef<Path>,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Checksum> {
        let (draft, checksum) = self.draft(name.as_ref(), fill)?;
        draft.commit().map(|()| checksum)
    }

    /// Writes `content` as JSON that holds its own checksum and the version of its `format`.
    pub fn write_sealed(
        &self,
        name: impl AsRef<Path>,
        format: u64,
        content: &impl Serialize,
    ) -> Result<()> {
        self.write(name, |writer| writer.write_all(seal(format, content).as_bytes()))
    }

    /// Reads what [`write_sealed`](Self::write_sealed) wrote. The inner error is that of a damaged
    /// file, and the outer one that of a file that is whole, but of another `format`.
    pub fn read_sealed<T: DeserializeOwned>(
        &self,
        name: impl AsRef<Path>,
        format: u64,
    ) -> Result<Result<T>> {
        let path = self.path.join(&name);
        match self.read(name).map(|file| unseal(format, &file)) {
            Ok(Err(Unreadable::Format(found))) => Err(files::other_format(&path, found, format)),
            Ok(read) => Ok(read.map_err(|_| Error::file(&path, "it is damaged"))),
            Err(failure) => Ok(Err(failure)),
        }
    }

    /// The bytes of the file `name`.
    pub fn read(&self, name: impl AsRef<Path>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = self.file(name.as_ref())?.read_to_end(&mut bytes);
        read.map(|_| bytes).map_err(|cause| Error::file(&self.path.join(name), cause))
    }

    /// Refuses the file `name` unless it is as it was `written`.
    pub fn verify(&self, name: impl AsRef<Path>, written: Checksum) -> Result<()> {
        let found = Checksum::of(self.file(name.as_ref())?).map_err(|cause| cause.to_string());
        let compared = found.and_then(|found| found.compare(written));
        compared.map_err(|cause| Error::file(&self.path.join(name), cause))
    }

    /// Whether it has a file or folder `name`.
    pub fn has(&self, name: impl AsRef<Path>) -> bool {
        rustix::fs::statat(&self.handle, name.as_ref(), AtFlags::empty()).is_ok()
    }

    /// The names within its folder `name`, sorted. A folder that is absent has none.
    pub fn list(&self, name: impl AsRef<Path>) -> Result<Vec<String>> {
        let attempt = || -> io::Result<Vec<String>> {
            let mut names = Vec::new();
            for entry in Dir::new(self.open_with(name.as_ref(), OFlags::DIRECTORY)?)? {
                names.push(entry?.file_name().to_string_lossy().into_owned());
            }
            names.retain(|it| it != "." && it != "..");
            names.sort_unstable();
            Ok(names)
        };
        match attempt() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            listed => listed.map_err(|cause| Error::file(&self.path.join(name), cause)),
        }
    }

    /// Removes the file or the empty folder `name`, if it is there.
    pub fn remove(&self, name: impl AsRef<Path>) -> Result<()> {
        let unlink = |flags| rustix::fs::unlinkat(&self.handle, name.as_ref(), flags);
        match unlink(AtFlags::empty()).or_else(|it| unlink(AtFlags::REMOVEDIR).or(Err(it))) {
            Ok(()) | Err(rustix::io::Errno::NOENT) => Ok(()),
            Err(cause) => Err(Error::write(&self.path.join(name), cause.into())),
        }
    }

    /// Makes the folder `name` within it, unless it is there.
    pub fn make_folder(&self, name: impl AsRef<Path>) -> Result<()> {
        let made = match rustix::fs::mkdirat(&self.handle, name.as_ref(), Mode::from(0o777)) {
            Err(rustix::io::Errno::EXIST) => return Ok(()),
            made => made.map_err(io::Error::from).and_then(|()| self.handle.sync_all()),
        };
        made.map_err(|cause| Error::write(&self.path.join(name), cause))
    }

    /// The new content of `name`, which takes the place of the old once it is committed.
    pub(crate) fn draft(
        &self,
        name: &Path,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(Draft<'_>, Checksum)> {
        let mut checksum = None;
        let draft = Draft::write(self.handle.as_fd(), name, self.path.join(name), |file| {
            // Summing is quick only on long stretches of bytes.
            let mut writer = BufWriter::with_capacity(files::BUFFER_BYTES, Summing::new(file));
            fill(&mut writer)?;
            checksum =
                Some(writer.into_inner().map_err(io::IntoInnerError::into_error)?.finish().1);
            Ok(())
        })?;
        Ok((draft, checksum.expect("a draft that is written has been filled")))
    }

    /// Gives the file `from` the name `to`, durably.
    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<()> {
        let file = self.file(from.as_ref())?;
        files::rename_durably(self.handle.as_fd(), &file, from.as_ref(), to.as_ref())
            .map_err(|cause| Error::write(&self.path.join(to), cause))
    }

    /// Opens the safetensors file `name`.
    pub fn weights(&self, name: &str) -> Result<WeightFile> {
        Ok(WeightFile::from_file(self.path.join(name), &self.file(name.as_ref())?)?)
    }

    pub(crate) fn file(&self, name: &Path) -> Result<File> {
        self.open_with(name, OFlags::RDONLY).map_err(|it| Error::file(&self.path.join(name), it))
    }

    pub(crate) fn open_with(&self, name: &Path, flags: OFlags) -> io::Result<File> {
        files::open_at(self.handle.as_fd(), name, flags)
    }
}

/// Where the folder is now that `handle` opened at `path`. `None` if it cannot be found.
pub fn locate(handle: &File, path: &Path) -> Option<PathBuf> {
    let identity = |it: io::Result<fs::Metadata>| it.ok().map(|it| (it.dev(), it.ino()));
    let own = identity(handle.metadata())?;
    [path.to_owned()]
        .into_iter()
        .chain(path_of(handle))
        .find(|it| identity(it.metadata()) == Some(own))
}

#[cfg(not(target_vendor = "apple"))]
fn path_of(handle: &File) -> Option<PathBuf> {
    use std::os::fd::AsRawFd;
    fs::read_link(format!("/proc/self/fd/{}", handle.as_raw_fd())).ok()
}

#[cfg(target_vendor = "apple")]
fn path_of(handle: &File) -> Option<PathBuf> {
    use std::os::unix::ffi::OsStringExt;
    Some(std::ffi::OsString::from_vec(rustix::fs::getpath(handle).ok()?.into_bytes()).into())
}

fn numbered_folder(parent: &Path, stem: &str) -> Result<PathBuf> {
    fs::create_dir_all(parent).map_err(|cause| Error::write(parent, cause))?;
    let mut number = 1;
    loop {
        let path = parent.join(format!("{stem}-{number}"));
        match fs::create_dir(&path) {
            Ok(()) => return Ok(path),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(cause) => return Err(Error::write(&path, cause)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renamed_folder_keeps_its_files_and_leaves_its_successor_alone() {
        let place = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|it| place.path().canonicalize().unwrap().join(it));
        let first = Folder::create(Some(&old), "").unwrap();
        fs::rename(&old, &new).unwrap();
        let second = Folder::create(Some(&old), "").unwrap();
        for (folder, text) in [(&second, b"second"), (&first, b"first!")] {
            folder.make_folder("within").unwrap();
            folder.write("within/file", |writer| writer.write_all(text)).unwrap();
        }
        assert_eq!(fs::read(new.join("within/file")).unwrap(), b"first!");
        assert_eq!(first.list("within").unwrap(), ["file"]);
        first.remove("within/file").and_then(|()| first.remove("within")).unwrap();
        assert!(!first.has("within"));
        assert_eq!(fs::read(old.join("within/file")).unwrap(), b"second");
        assert_eq!([first.current_path(), second.current_path()], [new, old]);
    }

    #[test]
    fn opening_waits_for_a_holder_that_is_ending() {
        let place = tempfile::tempdir().unwrap();
        let holder = Folder::create(Some(place.path()), "").unwrap();
        assert!(Folder::lock(place.path().into(), Duration::ZERO).is_err());
        std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(200));
            drop(holder);
        });
        Folder::open(place.path()).unwrap();
    }
}

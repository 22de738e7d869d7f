//! Writing files so that a crash or a full disk leaves the old one or the new one, never a part.

use std::fs::{self, File};
use std::io::{self, BufRead, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use shardwise_nn::WeightFile;

use crate::{Error, Result};

/// Has `fill` write a draft beside `path`, then puts the draft in its place, durably.
///
/// The draft's name is fixed, so a killed process leaves one at most, which the next write reuses.
pub(crate) fn replace(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let draft = draft_of(path);
    let attempt = || {
        let mut writer = BufWriter::with_capacity(1 << 18, File::create(&draft)?);
        fill(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        fs::rename(&draft, path)?;
        sync_folder_of(path)
    };
    attempt().map_err(|cause| {
        // On a full disk the draft holds the space that the user needs back.
        let _ = fs::remove_file(&draft);
        Error::write(path, cause)
    })
}

pub(crate) fn draft_of(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".partial");
    name.into()
}

/// Makes the name `path` survive a power cut.
pub(crate) fn sync_folder_of(path: &Path) -> io::Result<()> {
    match std::path::absolute(path)?.parent() {
        Some(folder) if cfg!(unix) => match File::open(folder) {
            // A folder may let a user write in it but not list it, and then cannot be synced.
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => Ok(()),
            opened => opened?.sync_all(),
        },
        _ => Ok(()),
    }
}

/// Text that changes when the bytes of the weights at `path` do.
pub(crate) fn digest(path: &Path) -> Result<String> {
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

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    replace(path, |writer| {
        serde_json::to_writer_pretty(&mut *writer, value)?;
        writeln!(writer)
    })
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = fs::read_to_string(path).map_err(|cause| Error::file(path, cause))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| Error::file(path, cause))
}

/// Comes before the rest of a file is parsed, which another format may lay out in any way.
pub(crate) fn check_format(path: &Path, found: u64, known: u64) -> Result<()> {
    let cause =
        format!("it has format {found}, and this shardwise reads {known}; update shardwise");
    if found == known { Ok(()) } else { Err(Error::file(path, cause)) }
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

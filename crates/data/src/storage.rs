//! Bytes that may be larger than memory.

use std::fs::File;
use std::io::{self, Read};
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;

use crate::error::{Cause, fail};
use crate::random::Digest;

/// Inflated data past this size goes to a temporary file.
const IN_MEMORY_LIMIT: u64 = 128 << 20;
/// Data past this size is not read through just for a checksum.
pub(crate) const CHECKSUM_LIMIT: usize = 1 << 30;

/// A shared, read-only range of memory or of a mapped file.
#[derive(Clone)]
pub(crate) struct Bytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl Bytes {
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..owner.as_ref().len(), owner: Arc::new(owner) }
    }

    pub fn open(path: &Path) -> Result<Self, Cause> {
        check_file(path)?;
        Ok(Self::map(&File::open(path)?)?)
    }

    fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the map is only read, and any byte is a valid value. That a data file must not
        // be rewritten while in use is a documented limit, as for every reader of mapped files.
        Ok(Self::new(unsafe { Mmap::map(file) }?))
    }

    /// Reads a decompressor that should give `len` bytes to its end, where it checks its checksum.
    pub fn inflate(reader: impl Read, len: u64) -> Result<Self, Cause> {
        Self::inflate_within(reader, len, IN_MEMORY_LIMIT)
    }

    fn inflate_within(reader: impl Read, len: u64, memory: u64) -> Result<Self, Cause> {
        let mut reader = reader.take(len.saturating_add(1));
        let inflated = if len <= memory {
            let mut bytes = Vec::with_capacity(len as usize + 1);
            reader.read_to_end(&mut bytes).map(|_| Self::new(bytes))
        } else {
            tempfile::tempfile().and_then(|mut file| {
                io::copy(&mut io::BufReader::with_capacity(1 << 20, reader), &mut file)?;
                Self::map(&file)
            })
        };
        use io::ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
        match inflated {
            Ok(bytes) => Ok(bytes),
            Err(error) if matches!(error.kind(), InvalidData | InvalidInput | UnexpectedEof) => {
                fail!("the compressed data is truncated or damaged ({error})")
            }
            Err(error) => fail!(
                "cannot inflate {len} bytes into {} ({error}); set TMPDIR to a folder with room",
                std::env::temp_dir().display()
            ),
        }
    }

    /// Up to `len` bytes from `start`.
    pub fn slice(&self, start: usize, len: usize) -> Self {
        let start = self.range.start.saturating_add(start).min(self.range.end);
        let end = start.saturating_add(len).min(self.range.end);
        Self { owner: Arc::clone(&self.owner), range: start..end }
    }

    pub fn digest(&self) -> Digest {
        digest(self.len(), |range| crc32fast::hash(&self[range]))
    }
}

/// Digests `len` bytes or, if they are very many, evenly spaced pages of them. `checksum` gives the
/// CRC-32 of a range.
pub(crate) fn digest(len: usize, checksum: impl Fn(Range<usize>) -> u32) -> Digest {
    let add = |digest: Digest, range: Range<usize>| digest.checksum(range.len(), checksum(range));
    if len <= CHECKSUM_LIMIT {
        return add(Digest::default(), 0..len);
    }
    let stretch = len / 4096;
    (0..len / stretch).map(|it| it * stretch..it * stretch + 4096).fold(Digest::default(), add)
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

/// The length of a file that has content. Opening anything else, such as a pipe, could hang.
pub(crate) fn check_file(path: &Path) -> Result<u64, Cause> {
    let metadata = path.metadata()?;
    match metadata.len() {
        _ if metadata.is_dir() => fail!("it is a folder, not a file"),
        _ if !metadata.is_file() => fail!("it is not a regular file"),
        0 => fail!("the file is empty"),
        len => Ok(len),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_past_the_memory_limit_comes_back_the_same() {
        let data: Vec<u8> = (0..100_000u32).map(|i| (i % 251) as u8).collect();
        for memory in [10, 1 << 20] {
            let bytes = Bytes::inflate_within(&data[..], 100_000, memory).ok().unwrap();
            assert_eq!(*bytes, data);
            assert_eq!(*bytes.slice(99_990, 50), data[99_990..]);
        }
    }
}

//! One safetensors file, and the index that spreads a model over several.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use memmap2::{Mmap, MmapMut};
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{SafeTensorError, SafeTensors};
use serde::Deserialize;

use super::{VERSION, VERSION_KEY, WeightError};

/// The bytes that hold the length of a file's header.
const LENGTH_BYTES: usize = 8;

#[derive(Debug)]
pub(super) struct Shard {
    pub path: PathBuf,
    pub header: Metadata,
    bytes: Mmap,
    /// Whether the bytes are a copy, with no file behind them.
    is_copy: bool,
    data_start: usize,
}

impl Shard {
    /// Maps `path` and checks that it is whole.
    pub fn open(path: &Path) -> Result<Self, WeightError> {
        Self::new(path, map(path))
    }

    /// The same of a `file` that is open, which messages call `name`.
    pub fn of_file(name: &Path, file: &File) -> Result<Self, WeightError> {
        Self::new(name, map_file(file))
    }

    /// The same of a copy of `bytes`, which messages call `name`.
    pub fn copy_of(name: &Path, bytes: &[u8]) -> Result<Self, WeightError> {
        let copy = MmapMut::map_anon(bytes.len()).and_then(|mut copy| {
            copy.copy_from_slice(bytes);
            copy.make_read_only()
        });
        Ok(Self { is_copy: true, ..Self::new(name, copy)? })
    }

    fn new(path: &Path, bytes: std::io::Result<Mmap>) -> Result<Self, WeightError> {
        let error = |cause: String| WeightError { path: path.into(), cause };
        let bytes = bytes.map_err(|cause| error(cause.to_string()))?;
        let (length, header) =
            SafeTensors::read_metadata(&bytes).map_err(|cause| error(diagnose(&bytes, &cause)))?;
        let version = header.metadata().as_ref().and_then(|entries| entries.get(VERSION_KEY));
        if let Some(version) = version.filter(|text| !text.parse().is_ok_and(|v: u32| v <= VERSION))
        {
            return Err(error(format!(
                "it has format version {version:?}, and this shardwise reads up to {VERSION}; \
                 update shardwise"
            )));
        }
        Ok(Self {
            path: path.into(),
            header,
            bytes,
            is_copy: false,
            data_start: LENGTH_BYTES + length,
        })
    }

    pub fn data(&self, info: &TensorInfo) -> &[u8] {
        &self.bytes[self.data_start..][info.data_offsets.0..info.data_offsets.1]
    }

    /// Takes a tensor's pages out of the resident size, where a file that is being loaded would
    /// otherwise count as much again as the weights.
    pub fn release(&self, info: &TensorInfo) {
        #[cfg(unix)]
        if !self.is_copy {
            let (start, len) = (self.data_start + info.data_offsets.0, self.data(info).len());
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is of a file and is only read, so a page comes back as it was.
            let _ = unsafe { self.bytes.unchecked_advise_range(advice, start, len) };
        }
    }
}

/// The files that a `model.safetensors.index.json` names. They lie beside it.
#[doc(hidden)]
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>, WeightError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let error = |cause: String| WeightError { path: index.into(), cause };
    let bytes = map(index).map_err(|cause| error(cause.to_string()))?;
    let Index { weight_map } =
        serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
            .map_err(|cause| error(format!("it is not an index of shards: {cause}")))?;
    let names: BTreeSet<_> = weight_map.into_values().collect();
    match names.iter().find(|name| !is_plain_name(name)) {
        Some(name) => Err(error(format!("the shard {name:?} is not a plain file name"))),
        None => Ok(names),
    }
}

/// Whether a file's name is safe as part of a URL, and of a path in the cache.
#[doc(hidden)]
pub fn is_plain_name(name: &str) -> bool {
    let allowed = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    name.starts_with(char::is_alphanumeric) && name.chars().all(allowed)
}

fn map(path: &Path) -> std::io::Result<Mmap> {
    // Asked first, because opening a pipe would wait for its writer.
    if !fs::metadata(path)?.is_file() {
        return Err(std::io::Error::other("it is not a file; name the .safetensors file itself"));
    }
    map_file(&File::open(path)?)
}

fn map_file(file: &File) -> std::io::Result<Mmap> {
    // SAFETY: the bytes must not change while they are mapped. shardwise and the Hugging Face
    // cache replace a weight file by renaming another over it, which leaves a mapping intact.
    unsafe { Mmap::map(file) }
}

/// Says in a user's terms why `bytes` are no safetensors file.
fn diagnose(bytes: &[u8], error: &SafeTensorError) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    let size = bytes.len();
    match error {
        _ if size == 0 => "the file is empty".into(),
        _ if bytes.starts_with(b"PK\x03\x04") => {
            "it is a zip archive, as `torch.save` writes; convert it with \
             `safetensors.torch.save_file`"
                .into()
        }
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the weights with `git lfs pull`".into()
        }
        HeaderTooSmall | InvalidHeaderLength => {
            format!("it is truncated: it ends within its header, after {size} bytes")
        }
        MetadataIncompleteBuffer => match promised_size(bytes) {
            Some(whole) if whole > size => {
                format!("it is truncated: it has {size} of {whole} bytes")
            }
            _ => "it has stray bytes after its last tensor".into(),
        },
        _ => format!("it is not a safetensors file, or is damaged ({error})"),
    }
}

fn promised_size(bytes: &[u8]) -> Option<usize> {
    let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
    let text = rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
    let header: Metadata = serde_json::from_slice(text).ok()?;
    header.data_len().checked_add(LENGTH_BYTES + text.len())
}

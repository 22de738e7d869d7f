//! llm.c's token files: a header of 256 little-endian 32-bit numbers, and then the tokens.

use std::path::Path;

use super::tokens::Shard;
use crate::error::{Cause, fail};
use crate::storage::Bytes;

const HEADER_BYTES: usize = 1024;
/// The magic number, the version and the bytes of a token.
const FORMATS: [(u32, u32, usize); 2] = [(20_240_520, 1, 2), (20_240_801, 7, 4)];

pub(super) fn has_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("bin"))
}

pub(super) fn has_magic(path: &Path) -> bool {
    Bytes::open(path).is_ok_and(|bytes| {
        FORMATS.iter().any(|(magic, ..)| bytes.starts_with(&magic.to_le_bytes()))
    })
}

pub(super) fn open(path: &Path) -> Result<Shard, Cause> {
    let bytes = Bytes::open(path)?;
    let field = |index: usize| bytes.as_chunks().0.get(index).map(|&it| u32::from_le_bytes(it));
    let format = FORMATS.into_iter().find(|&(magic, ..)| Some(magic) == field(0));
    if let (None, Some(magic)) = (format, field(0)) {
        fail!(
            "its magic number is {magic}, where a token file of llm.c has {} or {}; a bare array \
             of tokens needs that format's header",
            FORMATS[0].0,
            FORMATS[1].0
        );
    }
    let (Some((_, known_version, width)), Some(version), Some(count), HEADER_BYTES..) =
        (format, field(1), field(2), bytes.len())
    else {
        fail!("it is truncated: it ends within its header, after {} bytes", bytes.len());
    };
    if version != known_version {
        fail!("it has version {version}, and only {known_version} goes with its magic number");
    }
    let (promised, found) = (count as usize * width, bytes.len() - HEADER_BYTES);
    if found < promised {
        fail!("it is truncated: it has {} of the {count} tokens in its header", found / width);
    } else if found > promised {
        fail!("it has {} stray bytes after the {count} tokens in its header", found - promised);
    }
    Ok(Shard::new(path, bytes.slice(HEADER_BYTES, promised), width))
}

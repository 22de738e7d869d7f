//! Token files. Those of llm.c have a header of 256 little-endian 32-bit numbers, and those of
//! nanoGPT have nothing but the tokens.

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
    // A file that ends within the magic number is a truncated one too.
    let start = &bytes[..bytes.len().min(4)];
    let format = FORMATS.into_iter().find(|(magic, ..)| magic.to_le_bytes().starts_with(start));
    let Some((_, known_version, width)) = format else {
        return Ok(Shard::new(path, bytes.clone(), bare_width(&bytes)?));
    };
    let (Some(version), Some(count), HEADER_BYTES..) = (field(1), field(2), bytes.len()) else {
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

/// The bytes of a token in a file with no header: 2, or 4 where the upper halves show it.
fn bare_width(bytes: &[u8]) -> Result<usize, Cause> {
    const EXPECTED: &str = "a token file is llm.c's, or a bare array of 16-bit or 32-bit tokens";
    let start = &bytes[..bytes.len().min(1 << 16)];
    let halves: Vec<_> = start.as_chunks().0.iter().map(|&it| u16::from_le_bytes(it)).collect();
    // No vocabulary has 2^19 tokens, and no text has one of eight tokens in every second place.
    let is_wide = |halves_each: usize| {
        let is_small = |token: &[u16]| token[1] < 8 && token[2..].iter().all(|&it| it == 0);
        halves.len() >= 8 * halves_each
            && halves.iter().any(|&it| it >= 8)
            && halves.chunks_exact(halves_each).all(is_small)
    };
    let is_text = start.utf8_chunks().next().is_some_and(|it| {
        it.valid().len() + 3 >= start.len().max(32)
            && it.valid().chars().all(|it| !it.is_control() || it.is_whitespace())
    });
    // What follows the magic number in llm.c's header is the version, the count and zeros.
    let has_header = bytes.get(12..HEADER_BYTES).is_some_and(|it| it.iter().all(|&it| it == 0));
    let width = if is_wide(2) { 4 } else { 2 };
    if let Some(&magic) = bytes.first_chunk().filter(|_| has_header) {
        let [known, other] = FORMATS.map(|it| it.0);
        let magic = u32::from_le_bytes(magic);
        fail!("its magic number is {magic}, where a token file of llm.c has {known} or {other}");
    } else if [&b"\x93NUMPY"[..], b"PK\x03\x04"].iter().any(|it| bytes.starts_with(it)) {
        fail!("it was saved by `numpy.save` or `torch.save`, and {EXPECTED}; use `tofile`");
    } else if is_text {
        fail!("it holds text, and {EXPECTED}; give it the extension .txt");
    } else if is_wide(4) {
        fail!("it holds 64-bit numbers, and {EXPECTED}; save them as uint16");
    } else if !bytes.len().is_multiple_of(width) {
        fail!("it is truncated: its {} bytes are no whole number of tokens", bytes.len());
    }
    Ok(width)
}

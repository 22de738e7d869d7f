//! A sequence of tokens that lies in several files.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::random::Digest;
use crate::storage::Bytes;
use crate::{Array, Element, Error, Result};

/// The tokens that a pass over many holds at a time.
const PIECE: usize = 1 << 14;

/// Consecutive tokens of one file or array, as little-endian numbers.
#[derive(Clone)]
pub(super) struct Shard {
    path: PathBuf,
    bytes: Bytes,
    /// The bytes of a token: 1, 2, 4 or 8.
    width: usize,
    /// The same in a digest. An array's type is no part of its data, so it counts as 4 there.
    digest_width: usize,
    /// The first token's number in the file.
    first: usize,
    /// Where each text ends, by the same numbers, if it was made of several.
    text_ends: Arc<[usize]>,
}

impl Shard {
    pub fn new(path: &Path, bytes: Bytes, width: usize) -> Self {
        Self {
            path: path.into(),
            bytes,
            width,
            digest_width: width,
            first: 0,
            text_ends: Arc::default(),
        }
    }

    /// The tokens of an array, which is copied only if it has gaps.
    pub fn of_array(name: &Path, array: &Array) -> Result<Self> {
        let (element, refuse) = (array.element, |cause| Err(Error::file(name, cause)));
        if array.shape.len() != 1 || element.is_float() {
            return refuse(format!("tokens are one axis of integers, and these are {array:?}"));
        } else if !matches!(element, Element::U8 | Element::U16)
            && let Some((at, token)) =
                array.find_other_than(|it| (0.0..=i32::MAX.into()).contains(&it))
        {
            return refuse(format!("token {token} at position {at} is not from 0 to {}", i32::MAX));
        }
        let shard = if array.strides == [1] && cfg!(target_endian = "little") {
            Self::new(name, array.data.clone(), element.bytes())
        } else {
            let bytes = (0..array.shape[0]).flat_map(|at| (array.get(at) as u32).to_le_bytes());
            Self::new(name, Bytes::new(Vec::from_iter(bytes)), 4)
        };
        Ok(Self { digest_width: 4, ..shard })
    }

    pub fn with_text_ends(self, ends: Vec<usize>) -> Self {
        Self { text_ends: ends.into(), ..self }
    }

    fn len(&self) -> usize {
        self.bytes.len() / self.width
    }

    fn slice(&self, range: Range<usize>) -> Self {
        let bytes = self.bytes.slice(range.start * self.width, range.len() * self.width);
        Self { bytes, first: self.first + range.start, ..self.clone() }
    }

    /// Adds the tokens of `range` to `digest`.
    fn digest(&self, range: Range<usize>, digest: Digest) -> Digest {
        if self.width == self.digest_width {
            return digest.bytes(&self.slice(range).bytes);
        }
        let (mut checksum, mut buffer) = (crc32fast::Hasher::new(), vec![0; PIECE]);
        for start in range.clone().step_by(PIECE) {
            let piece = &mut buffer[..PIECE.min(range.end - start)];
            self.copy(start, piece);
            checksum.update(bytemuck::cast_slice(piece));
        }
        digest.checksum(range.len() * self.digest_width, checksum.finalize())
    }

    fn copy(&self, start: usize, out: &mut [i32]) {
        let bytes = &self.bytes[start * self.width..][..out.len() * self.width];
        match self.width {
            1 => widen(bytes, out, |[byte]| byte.into()),
            2 => widen(bytes, out, |pair| u16::from_le_bytes(pair).into()),
            4 => widen(bytes, out, i32::from_le_bytes),
            _ => widen(bytes, out, |wide| i64::from_le_bytes(wide) as i32),
        }
    }

    fn read(&self, start: usize, out: &mut [i32], vocabulary: usize) -> Result<()> {
        self.copy(start, out);
        let is_outside = |token: i32| token as u32 as usize >= vocabulary;
        // A fold, unlike a search, vectorises.
        if !out.iter().fold(false, |any, &token| any | is_outside(token)) {
            return Ok(());
        }
        let at = out.iter().take_while(|&&token| !is_outside(token)).count();
        let cause = format!(
            "token {} at position {} is outside the model's vocabulary of {vocabulary}; the model \
             and the tokens must come from one tokenizer",
            out[at] as u32,
            self.first + start + at
        );
        Err(Error::file(&self.path, cause))
    }
}

fn widen<const N: usize>(bytes: &[u8], out: &mut [i32], convert: impl Fn([u8; N]) -> i32) {
    out.iter_mut().zip(bytes.as_chunks().0).for_each(|(token, &bytes)| *token = convert(bytes));
}

/// Shards end to end.
#[derive(Default)]
pub(super) struct Tokens {
    shards: Vec<Shard>,
    /// The number of tokens up to the end of each shard.
    ends: Vec<usize>,
}

impl Tokens {
    pub fn push(&mut self, shard: Shard) {
        self.ends.push(self.len() + shard.len());
        self.shards.push(shard);
    }

    pub fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        self.select(&[range])
    }

    /// The tokens of `ranges`, one after another.
    pub fn select(&self, ranges: &[Range<usize>]) -> Self {
        let mut selected = Self::default();
        let pieces = ranges.iter().flat_map(|range| self.pieces(range.clone()));
        pieces.for_each(|(shard, within)| selected.push(shard.slice(within)));
        selected
    }

    /// Where each file or shard ends, in order.
    pub fn file_ends(&self) -> impl Iterator<Item = usize> {
        self.shards.iter().zip(&self.ends).flat_map(|(shard, &end)| {
            let last = shard.first + shard.len();
            let within = shard.text_ends.iter().filter(move |&&it| shard.first < it && it < last);
            within.map(move |it| end - (last - it)).chain([end])
        })
    }

    /// Each shard, cut into ranges of at most `len` tokens.
    pub fn blocks(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        self.shards.iter().zip(&self.ends).flat_map(move |(shard, &end)| {
            (end - shard.len()..end).step_by(len).map(move |start| start..end.min(start + len))
        })
    }

    /// Fills `out` with the tokens from `start` on, all of which must be below `vocabulary`.
    pub fn read(&self, start: usize, mut out: &mut [i32], vocabulary: usize) -> Result<()> {
        for (shard, within) in self.pieces(start..start + out.len()) {
            let (now, later) = out.split_at_mut(within.len());
            shard.read(within.start, now, vocabulary)?;
            out = later;
        }
        Ok(())
    }

    /// Reads the first `limit` tokens, to find any that is outside the vocabulary.
    pub fn check(&self, limit: usize, vocabulary: usize) -> Result<()> {
        let (mut buffer, end) = (vec![0; PIECE], limit.min(self.len()));
        (0..end).step_by(PIECE).try_for_each(|start| {
            self.read(start, &mut buffer[..PIECE.min(end - start)], vocabulary)
        })
    }

    /// Digests the first `limit` tokens, and both ends of every shard.
    pub fn digest(&self, limit: usize, digest: Digest) -> Digest {
        const PAGE: usize = 4096;
        let start = self.slice(0..limit);
        let digest = start.shards.iter().fold(digest, |digest, it| it.digest(0..it.len(), digest));
        self.shards.iter().fold(digest, |digest, shard| {
            let (len, width) = (shard.len(), shard.digest_width);
            let (page, digest) = (len.min(PAGE / width), digest.numbers([(len * width) as u64]));
            shard.digest(len - page..len, shard.digest(0..page, digest))
        })
    }

    /// The shards that `range` meets, each with its own part of it.
    fn pieces(&self, range: Range<usize>) -> impl Iterator<Item = (&Shard, Range<usize>)> {
        let first = self.ends.partition_point(|&end| end <= range.start);
        self.shards[first..].iter().zip(&self.ends[first..]).map_while(move |(shard, &end)| {
            let start = end - shard.len();
            (start < range.end)
                .then(|| (shard, range.start.max(start) - start..range.end.min(end) - start))
        })
    }
}

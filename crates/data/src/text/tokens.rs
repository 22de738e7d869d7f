//! A sequence of tokens that lies in several files.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::random::Digest;
use crate::storage::Bytes;
use crate::{Error, Result};

/// Consecutive tokens of one file, as little-endian numbers.
#[derive(Clone)]
pub(super) struct Shard {
    path: PathBuf,
    bytes: Bytes,
    /// The bytes of a token: 1, 2 or 4.
    width: usize,
    /// The first token's number in the file.
    first: usize,
    /// Where each text ends, by the same numbers, if it was made of several.
    text_ends: Arc<[usize]>,
}

impl Shard {
    pub fn new(path: &Path, bytes: Bytes, width: usize) -> Self {
        Self { path: path.into(), bytes, width, first: 0, text_ends: Arc::default() }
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

    fn read(&self, start: usize, out: &mut [i32], vocabulary: usize) -> Result<()> {
        let bytes = &self.bytes[start * self.width..][..out.len() * self.width];
        match self.width {
            1 => widen(bytes, out, |[byte]| byte.into()),
            2 => widen(bytes, out, |pair| u16::from_le_bytes(pair).into()),
            _ => widen(bytes, out, i32::from_le_bytes),
        }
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
        const PIECE: usize = 1 << 14;
        let (mut buffer, end) = (vec![0; PIECE], limit.min(self.len()));
        (0..end).step_by(PIECE).try_for_each(|start| {
            self.read(start, &mut buffer[..PIECE.min(end - start)], vocabulary)
        })
    }

    /// Digests the first `limit` tokens, and both ends of every shard.
    pub fn digest(&self, limit: usize, digest: Digest) -> Digest {
        const PAGE: usize = 4096;
        let start = self.slice(0..limit);
        let digest = start.shards.iter().fold(digest, |digest, shard| digest.bytes(&shard.bytes));
        self.shards.iter().fold(digest, |digest, Shard { bytes, .. }| {
            let page = PAGE.min(bytes.len());
            let digest = digest.numbers([bytes.len() as u64]);
            digest.bytes(&bytes[..page]).bytes(&bytes[bytes.len() - page..])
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

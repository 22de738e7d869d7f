//! The samples of the latest rounds, in memory and as one file for each round.
//!
//! A file is [`MAGIC`], a version and a CRC-32 of the rest as little-endian `u32`s, and the samples.

use std::io::{self, Write};
use std::path::Path;

use super::recipe::Recipe;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"SWREPLAY";
/// Another would come with a later version of the run's folder, which is refused before this is read.
const VERSION: u32 = 1;

pub struct Replay {
    recipe: &'static Recipe,
    bytes: Vec<u8>,
}

impl Replay {
    /// With the latest of `samples`, for a run that has `seen` so many in all.
    pub fn new(recipe: &'static Recipe, samples: Vec<u8>, seen: u64) -> Self {
        let mut replay = Self { recipe, bytes: samples };
        replay.extend(&[], seen);
        replay
    }

    /// Adds `samples`, which bring the run's total to `seen`, and forgets those that are outdated.
    pub fn extend(&mut self, samples: &[u8], seen: u64) {
        self.bytes.extend(samples);
        let kept = self.recipe.kept(seen) * self.recipe.sample_bytes;
        self.bytes.drain(..self.bytes.len().saturating_sub(kept));
    }

    pub fn draw(&self, rng: &mut fastrand::Rng) -> &[u8] {
        let size = self.recipe.sample_bytes;
        &self.bytes[rng.usize(..self.len()) * size..][..size]
    }

    pub fn len(&self) -> usize {
        self.bytes.len() / self.recipe.sample_bytes
    }
}

pub fn write(samples: &[u8], writer: &mut dyn Write) -> io::Result<()> {
    [MAGIC, &VERSION.to_le_bytes()[..], &crc32fast::hash(samples).to_le_bytes(), samples]
        .iter()
        .try_for_each(|part| writer.write_all(part))
}

/// The samples in `bytes`, which come from `path`.
pub fn parse<'a>(bytes: &'a [u8], recipe: &Recipe, path: &Path) -> Result<&'a [u8]> {
    let damaged =
        || Error::file(path, "it is truncated or damaged; delete it to go on without its games");
    let rest = bytes.strip_prefix(MAGIC).and_then(|it| it.strip_prefix(&VERSION.to_le_bytes()));
    let (sum, body) = rest.and_then(<[u8]>::split_first_chunk).ok_or_else(damaged)?;
    if crc32fast::hash(body) != u32::from_le_bytes(*sum) || body.len() % recipe.sample_bytes != 0 {
        return Err(damaged());
    }
    Ok(body)
}

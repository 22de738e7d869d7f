//! The samples of the latest rounds, in memory and as one file for each round.
//!
//! A file is [`MAGIC`], a version and a CRC-32 of the rest as little-endian `u32`s, and the samples.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::path::Path;

use super::sample::Sample;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"SWREPLAY";
/// Another would come with a later version of the run's folder, which is refused before this is read.
const VERSION: u32 = 1;
/// Up to this many, all samples are kept.
const FIRST_WINDOW: f64 = 20_000.0;
const MAX_WINDOW: f64 = 2_000_000.0;

#[derive(Default)]
pub struct Replay(VecDeque<Sample>);

impl Replay {
    /// How many are kept of `seen` in all. It grows more and more slowly, as KataGo's does: early games
    /// are soon outdated, and later ones are not.
    pub fn window(seen: u64) -> usize {
        let growth = ((seen as f64 / FIRST_WINDOW).powf(0.75) - 1.0) / 0.75;
        (FIRST_WINDOW * (1.0 + 0.4 * growth.max(0.0))).min(MAX_WINDOW) as usize
    }

    /// Adds `samples`, and keeps the latest `kept`.
    pub fn extend(&mut self, samples: &[Sample], kept: usize) {
        self.0.extend(samples);
        self.0.drain(..self.0.len().saturating_sub(kept));
    }

    pub fn draw(&self, rng: &mut fastrand::Rng) -> &Sample {
        &self.0[rng.usize(..self.0.len())]
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }
}

pub fn write(samples: &[Sample], writer: &mut dyn Write) -> io::Result<()> {
    let bytes = bytemuck::cast_slice(samples);
    [MAGIC, &VERSION.to_le_bytes()[..], &crc32fast::hash(bytes).to_le_bytes(), bytes]
        .iter()
        .try_for_each(|part| writer.write_all(part))
}

/// `path` is where `bytes` come from.
pub fn parse(bytes: &[u8], path: &Path) -> Result<Vec<Sample>> {
    let damaged =
        || Error::file(path, "it is truncated or damaged; delete it to go on without its games");
    let rest = bytes.strip_prefix(MAGIC).and_then(|it| it.strip_prefix(&VERSION.to_le_bytes()));
    let (sum, body) = rest.and_then(<[u8]>::split_first_chunk).ok_or_else(damaged)?;
    if crc32fast::hash(body) != u32::from_le_bytes(*sum) || body.len() % size_of::<Sample>() != 0 {
        return Err(damaged());
    }
    Ok(body.chunks(size_of::<Sample>()).map(bytemuck::pod_read_unaligned).collect())
}

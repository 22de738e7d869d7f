//! What a run stores of its samples.
//!
//! The file holds the record twice, so that damage to one half loses nothing. Each half is [`MAGIC`]
//! and then little-endian 64-bit numbers: the format's version, whether the validation part is held
//! out, the two sizes, the pool's digest, and the ledger's share of twins as a double. Four lists
//! follow, each after its length: the starts and ends of the training part's ranges, those of the
//! validation part's, the ledger's grid as doubles, and its marks. The CRC-32 of all that comes
//! last, in 32 bits.

use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;

use super::Ledger;
use crate::error::{Cause, fail};
use crate::storage::Bytes;
use crate::{Error, Result};

const MAGIC: &[u8; 16] = b"shardwise split\n";
const VERSION: u64 = 1;

/// Which samples or tokens are in which part.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Division {
    /// Whether the validation part comes from the pool, and not from the one that the files name.
    pub(crate) is_held_out: bool,
    /// The sizes of what the two parts are taken from.
    pub(crate) sizes: [usize; 2],
    /// For a text, that of its pool.
    pub(crate) digest: u64,
    /// The training and the validation part.
    pub(crate) ranges: [Vec<Range<usize>>; 2],
}

impl Division {
    /// Of a pool, with whether each of its samples is held out.
    pub(crate) fn holding_out(held: &[bool]) -> Self {
        let ranges = [false, true].map(|wanted| ranges(held, wanted));
        Self { is_held_out: true, sizes: [held.len(); 2], digest: 0, ranges }
    }

    /// Of a pool and a validation part, with whether each sample of that is dropped.
    pub(crate) fn dropping(pool: usize, dropped: &[bool]) -> Self {
        let ranges = [std::iter::once(0..pool).collect(), ranges(dropped, false)];
        Self { is_held_out: false, sizes: [pool, dropped.len()], digest: 0, ranges }
    }

    /// The two parts, unless the sizes are not its own.
    pub(crate) fn select<T: Copy>(&self, pool: &[T], named: &[T]) -> Option<[Vec<T>; 2]> {
        let from = [pool, if self.is_held_out { pool } else { named }];
        let part = |it: usize| self.ranges[it].iter().flat_map(move |at| &from[it][at.clone()]);
        (from.map(<[T]>::len) == self.sizes).then(|| [0, 1].map(|it| part(it).copied().collect()))
    }
}

/// Where `flags` are as `wanted`.
fn ranges(flags: &[bool], wanted: bool) -> Vec<Range<usize>> {
    let mut end = 0;
    let runs = flags.chunk_by(|a, b| a == b).filter_map(|run| {
        end += run.len();
        (run[0] == wanted).then_some(end - run.len()..end)
    });
    runs.collect()
}

/// How a run's data was divided, and all that its weights were trained on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The run's own division.
    pub division: Division,
    /// The samples of the run and of those that it continues.
    pub ledger: Ledger,
}

impl Record {
    /// Writes the file that [`open`](Self::open) reads.
    pub fn write(&self, writer: &mut dyn Write) -> io::Result<()> {
        self.write_half(writer).and_then(|()| self.write_half(writer))
    }

    fn write_half(&self, writer: &mut dyn Write) -> io::Result<()> {
        let Self { division: Division { is_held_out, sizes, digest, ranges }, ledger } = self;
        let mut hasher = crc32fast::Hasher::new();
        let mut put = |bytes: &[u8]| {
            hasher.update(bytes);
            writer.write_all(bytes)
        };
        put(MAGIC)?;
        let mut put_all = |numbers: &[u64]| {
            let bytes = |it: &[u64]| Vec::from_iter(it.iter().map(|it| it.to_le_bytes()));
            numbers.chunks(1 << 12).try_for_each(|it| put(bytes(it).as_flattened()))
        };
        put_all(&[VERSION, u64::from(*is_held_out), sizes[0] as u64, sizes[1] as u64])?;
        put_all(&[*digest, ledger.twins.to_bits()])?;
        let [train, validation] = ranges.each_ref().map(|ranges| {
            Vec::from_iter(ranges.iter().flat_map(|it| [it.start as u64, it.end as u64]))
        });
        let grid: Vec<_> = ledger.grid.iter().map(|it| it.to_bits()).collect();
        for list in [&train, &validation, &grid, &ledger.marks] {
            put_all(&[list.len() as u64])?;
            put_all(list)?;
        }
        writer.write_all(&hasher.finalize().to_le_bytes())
    }

    /// Reads the file at `path`, and checks that it is whole.
    pub fn open(path: &Path) -> Result<Self> {
        Bytes::open(path).and_then(|it| Self::parse(&it)).map_err(|cause| Error::file(path, cause))
    }

    fn parse(file: &[u8]) -> Result<Self, Cause> {
        let (first, second) = file.split_at(file.len() / 2);
        let mut halves = [first, second].into_iter().filter_map(<[u8]>::split_last_chunk);
        let whole = halves.find(|(it, sum)| crc32fast::hash(it) == u32::from_le_bytes(**sum));
        let Some(body) = whole.and_then(|(it, _)| it.strip_prefix(MAGIC)) else {
            fail!("it is damaged: its checksum has changed; restore it from a copy of the run");
        };
        let mut numbers = body.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it));
        if let Some(version) = numbers.next().filter(|&it| it != VERSION) {
            fail!("it has format {version}, and this shardwise reads {VERSION}; update shardwise");
        }
        Self::of_numbers(numbers).ok_or_else(|| Cause("it is damaged: its parts disagree".into()))
    }

    fn of_numbers(mut numbers: impl Iterator<Item = u64>) -> Option<Self> {
        let is_held_out = numbers.next()? != 0;
        let sizes = [numbers.next()? as usize, numbers.next()? as usize];
        let (digest, twins) = (numbers.next()?, f64::from_bits(numbers.next()?));
        let mut list = || {
            let len = numbers.next()? as usize;
            Some(Vec::from_iter(numbers.by_ref().take(len))).filter(|it| it.len() == len)
        };
        let mut part = |size: usize| {
            let ends = list().filter(|it| it.is_sorted() && it.last() <= Some(&(size as u64)))?;
            Some(ends.as_chunks().0.iter().map(|&[a, b]| a as usize..b as usize).collect())
        };
        let ranges = [part(sizes[0])?, part(sizes[1])?];
        let grid = list()?.into_iter().map(f64::from_bits).collect();
        let ledger = Ledger { grid, twins, marks: list().filter(|it| it.is_sorted())? };
        Some(Self { division: Division { is_held_out, sizes, digest, ranges }, ledger })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_outlives_damage_to_one_half_and_notices_it_in_both() {
        let division = Division::holding_out(&[false, true, true, false]);
        assert_eq!(division.select(b"abcd", &[]).unwrap(), [b"ad", b"bc"]);
        assert_eq!(division.select(b"abc", &[]), None);
        let record =
            Record { division, ledger: Ledger { marks: vec![3, 9], grid: vec![0.5], twins: 0.25 } };
        let mut file = Vec::new();
        record.write(&mut file).unwrap();
        for at in 0..file.len() {
            let mut damaged = file.clone();
            damaged[at] ^= 4;
            assert_eq!(Record::parse(&damaged).ok().as_ref(), Some(&record));
            damaged[(at + file.len() / 2) % file.len()] ^= 4;
            assert!(Record::parse(&damaged).is_err());
        }
        assert!(Record::parse(&[]).is_err());
    }
}

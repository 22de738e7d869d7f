//! What lies where in the shared memory. All zeros is its starting state, and a page costs nothing
//! until it is touched.

use std::fs::File;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};

use super::os::{self, presence};
use super::ring::Ring;
use crate::error::{Result, cannot};
use crate::transport::Lane;

/// Raised with every change to the layout or its use.
pub const VERSION: u32 = 4;
/// How many rounds of an all-reduce a rank may be ahead, so that a late peer seldom stops it.
pub const SLOTS: u64 = 4;
/// About the bytes of one round. All slots, and the data that they mirror, stay in a core's cache.
const ROUND: usize = 128 << 10;
const SMALLEST_RING: usize = 16 << 10;
/// What a rank's largest rings on one lane hold together.
const LARGEST_RINGS: usize = 4 << 20;
const PAGE: usize = 4096;

/// On cache lines of its own. Processors fetch them in pairs.
#[repr(C, align(128))]
pub struct Padded<T>(T);

impl<T> Deref for Padded<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// What one rank shows the others.
#[repr(C)]
pub struct RankState {
    pub presence: presence::Mark,
    /// 1 once it moves no more data. The group's fault is set by then.
    pub failed: AtomicU32,
    /// 1 more than the core on which it last communicated.
    pub core: AtomicU32,
    pub heartbeats: AtomicU64,
    /// The rank that it last showed itself to wait for.
    pub wait: AtomicU64,
    pub doorbells: [Padded<Doorbell>; Lane::COUNT],
    pub rounds: [Padded<Rounds>; Lane::COUNT],
}

/// A word that a rank sleeps on, and that the others ring once there is something for it to do.
#[repr(C)]
pub struct Doorbell {
    pub rung: AtomicU32,
    pub sleepers: AtomicU32,
}

/// The rounds of all-reduce that a rank has been through, over all calls.
#[repr(C)]
pub struct Rounds {
    pub staged: AtomicU64,
    pub reduced: AtomicU64,
}

/// The bytes written and read.
type Cursors = [Padded<AtomicU64>; 2];

/// Where the parts of the memory lie, in bytes. After a page for the first fault come each rank's
/// state, the rings' cursors, the rings, and the slots of the all-reduce. The last three are there
/// once for each lane and ordered pair of ranks.
struct Offsets {
    size: usize,
    largest_ring: usize,
    /// How many rings a pair has on a lane, each a quarter of the one before.
    ring_count: usize,
    piece: usize,
    cursors: usize,
    rings: usize,
    slots: usize,
    end: usize,
}

impl Offsets {
    fn new(size: usize) -> Self {
        let largest_ring = (LARGEST_RINGS / size.next_power_of_two()).max(SMALLEST_RING);
        let ring_count = 1 + (largest_ring / SMALLEST_RING).ilog(4) as usize;
        let piece = (ROUND / size).max(4 * PAGE).next_multiple_of(PAGE);
        let pairs = Lane::COUNT * size * size;
        let cursors = PAGE + size * size_of::<RankState>();
        let rings = (cursors + pairs * ring_count * size_of::<Cursors>()).next_multiple_of(PAGE);
        let slots = rings + pairs * 2 * largest_ring;
        let end = slots + pairs * SLOTS as usize * piece;
        Self { size, largest_ring, ring_count, piece, cursors, rings, slots, end }
    }

    fn pair(&self, lane: Lane, from: usize, to: usize) -> usize {
        assert!(from < self.size && to < self.size);
        (lane as usize * self.size + from) * self.size + to
    }
}

pub struct Segment {
    map: MmapRaw,
    offsets: Offsets,
}

impl Segment {
    pub fn create(size: usize) -> Result<File> {
        let file = os::create_memory().map_err(cannot("create shared memory"))?;
        file.set_len(Offsets::new(size).end as u64).map_err(cannot("size the shared memory"))?;
        Ok(file)
    }

    pub fn map(file: &File, size: usize) -> Result<Self> {
        let offsets = Offsets::new(size);
        let map = MmapOptions::new().len(offsets.end).map_raw(file);
        Ok(Self { map: map.map_err(cannot("map the shared memory"))?, offsets })
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    /// The group's first failure, or 0.
    pub fn fault(&self) -> &AtomicU64 {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, and every rank uses its first
        // eight bytes only as this atomic.
        unsafe { &*self.at(0).cast() }
    }

    pub fn rank_state(&self, rank: usize) -> &RankState {
        assert!(rank < self.offsets.size);
        // SAFETY: `size` of them follow the first page, which aligns them, and `rank` is below that.
        // Any bits are valid for one, and all its fields are cells, so other ranks may write them.
        unsafe { &*self.at(PAGE).cast::<RankState>().add(rank) }
    }

    /// The smallest ring that holds two messages of `len` bytes, or else the largest. So short
    /// messages stay in the cache, and a long one seldom has to wait for room. Both ends know the
    /// length, and take the same ring.
    pub fn ring(&self, lane: Lane, from: usize, to: usize, len: usize) -> Ring<'_> {
        let Offsets { largest_ring, ring_count, cursors, rings, .. } = self.offsets;
        let pair = self.offsets.pair(lane, from, to);
        // In a blocking collective both ends are at work, so the largest would only cost memory.
        let first = usize::from(matches!(lane, Lane::Calls | Lane::Urgent) && ring_count > 1);
        let capacity = |index: usize| largest_ring >> (2 * index);
        let index = (first..ring_count).rfind(|&index| capacity(index) / 2 >= len).unwrap_or(first);
        // SAFETY: `pair` has checked both ranks, and `cursors` is a multiple of their alignment with room
        // for every ring of every pair. They are atomics, so the other rank may write them.
        let [written, read] =
            unsafe { &*self.at(cursors).cast::<Cursors>().add(pair * ring_count + index) };
        // A ring of n bytes starts n bytes into its pair's part, and so overlaps no other.
        let bytes = self.at(rings + pair * 2 * largest_ring + capacity(index));
        Ring { written, read, capacity: capacity(index), bytes }
    }

    /// The most bytes that one rank reduces in a round.
    pub fn piece(&self) -> usize {
        self.offsets.piece
    }

    /// The [`piece`](Self::piece) bytes in which `sender` puts what `owner` reduces in a round.
    pub fn slot(&self, lane: Lane, sender: usize, owner: usize, round: u64) -> *mut u8 {
        let slot =
            self.offsets.pair(lane, sender, owner) * SLOTS as usize + (round % SLOTS) as usize;
        self.at(self.offsets.slots + slot * self.offsets.piece)
    }
}

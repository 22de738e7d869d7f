//! What lies where in the shared memory. All zeros is its starting state, and a page costs nothing
//! until it is touched.

use std::cell::UnsafeCell;
use std::fs::File;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::error::{Result, cannot};
use crate::transport::Lane;

/// Raised with every change to the layout or its use.
pub const VERSION: u32 = 2;
/// How many rounds of an all-reduce a rank may be ahead, so that a late peer seldom stops it.
pub const SLOTS: u64 = 4;
/// About the bytes of one round. All slots, and the data that they mirror, stay in a core's cache.
const ROUND: usize = 128 << 10;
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
pub struct Desk {
    pub presence: UnsafeCell<libc::pthread_mutex_t>,
    pub entered: AtomicU32,
    /// 1 more than the core on which it last communicated.
    pub core: AtomicU32,
    pub heartbeats: AtomicU64,
    pub bells: [Padded<Bell>; Lane::COUNT],
    pub rounds: [Padded<Rounds>; Lane::COUNT],
}

#[repr(C)]
pub struct Bell {
    pub rung: AtomicU32,
    pub sleepers: AtomicU32,
}

/// The rounds of all-reduce that a rank has been through, over all calls.
#[repr(C)]
pub struct Rounds {
    pub staged: AtomicU64,
    pub reduced: AtomicU64,
}

/// A queue of bytes from one rank to another. The counters never wrap.
pub struct Ring<'a> {
    pub written: &'a AtomicU64,
    pub read: &'a AtomicU64,
    pub capacity: usize,
    bytes: *mut u8,
}

impl Ring<'_> {
    /// Up to `len` adjacent bytes at `position`: at most a quarter of the ring, so that both ends
    /// copy at once.
    pub fn span(&self, position: u64, len: usize) -> (*mut u8, usize) {
        let offset = position as usize & (self.capacity - 1);
        (self.bytes.wrapping_add(offset), len.min(self.capacity - offset).min(self.capacity / 4))
    }
}

type Cursors = [Padded<AtomicU64>; 2];

/// Offsets and sizes in bytes.
struct Layout {
    size: usize,
    capacity: usize,
    piece: usize,
    cursors: usize,
    rings: usize,
    slots: usize,
    end: usize,
}

impl Layout {
    fn new(size: usize) -> Self {
        let capacity = ((1 << 20) / size.next_power_of_two()).max(16 << 10);
        let piece = (ROUND / size).max(4 * PAGE).next_multiple_of(PAGE);
        let pairs = Lane::COUNT * size * size;
        let cursors = PAGE + size * size_of::<Desk>();
        let rings = (cursors + pairs * size_of::<Cursors>()).next_multiple_of(PAGE);
        let slots = rings + pairs * capacity;
        let end = slots + pairs * SLOTS as usize * piece;
        Self { size, capacity, piece, cursors, rings, slots, end }
    }

    fn pair(&self, lane: Lane, from: usize, to: usize) -> usize {
        assert!(from < self.size && to < self.size);
        (lane as usize * self.size + from) * self.size + to
    }
}

pub struct Segment {
    map: MmapRaw,
    layout: Layout,
}

impl Segment {
    pub fn create(size: usize) -> Result<File> {
        let file = memfd_create("shardwise", MemfdFlags::CLOEXEC);
        let file = File::from(file.map_err(cannot("create shared memory"))?);
        file.set_len(Layout::new(size).end as u64).map_err(cannot("size the shared memory"))?;
        Ok(file)
    }

    pub fn map(file: &File, size: usize) -> Result<Self> {
        let layout = Layout::new(size);
        let map = MmapOptions::new().len(layout.end).map_raw(file);
        Ok(Self { map: map.map_err(cannot("map the shared memory"))?, layout })
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    /// The group's first failure, or 0.
    pub fn fault(&self) -> &AtomicU64 {
        // SAFETY: the first page holds this atomic alone.
        unsafe { &*self.at(0).cast() }
    }

    pub fn desk(&self, rank: usize) -> &Desk {
        assert!(rank < self.layout.size);
        // SAFETY: the desks follow the first page. Any bits are a valid one, and it is all cells.
        unsafe { &*self.at(PAGE).cast::<Desk>().add(rank) }
    }

    pub fn ring(&self, lane: Lane, from: usize, to: usize) -> Ring<'_> {
        let Layout { capacity, cursors, rings, .. } = self.layout;
        let pair = self.layout.pair(lane, from, to);
        // SAFETY: the layout has aligned room for each pair's cursors, which are atomics.
        let [written, read] = unsafe { &*self.at(cursors).cast::<Cursors>().add(pair) };
        Ring { written, read, capacity, bytes: self.at(rings + pair * capacity) }
    }

    /// The most bytes that one rank reduces in a round.
    pub fn piece(&self) -> usize {
        self.layout.piece
    }

    /// The [`piece`](Self::piece) bytes in which `lender` puts what `owner` reduces in a round.
    pub fn slot(&self, lane: Lane, lender: usize, owner: usize, round: u64) -> *mut u8 {
        let slot =
            self.layout.pair(lane, lender, owner) * SLOTS as usize + (round % SLOTS) as usize;
        self.at(self.layout.slots + slot * self.layout.piece)
    }
}

//! The transposition table, which threads share without locks.
//!
//! An entry is two words: its data, and that XOR a check of the position. If two threads' writes mix,
//! the check fails (Hyatt and Mann, "A lockless transposition table implementation", 2002).

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable, cast};
use memmap2::MmapMut;

use super::Depth;
use crate::pages;
use crate::rules::{Board, Square};

const LEAST_BYTES: usize = 1 << 14;

/// One line of the cache.
pub type Bucket = [[AtomicU64; 2]; 4];

/// Two independent hashes of a board. Another board passes for it about once in 2⁶² probes.
#[derive(Clone, Copy)]
pub struct Key {
    place: u64,
    pub check: u64,
}

/// The score lies from `lower` to `upper`, as a search to `depth` has found.
#[derive(Clone, Copy)]
pub struct Entry {
    pub lower: i32,
    pub upper: i32,
    pub depth: Depth,
    pub best: Square,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Packed {
    lower: i16,
    upper: i16,
    depth: u8,
    best: u8,
    /// The search that wrote it, and how much work it stands for.
    age: u8,
    worth: u8,
}

pub struct Table {
    memory: MmapMut,
    age: u8,
}

impl Default for Table {
    fn default() -> Self {
        Self { memory: pages::zeroed(LEAST_BYTES).expect("out of memory"), age: 0 }
    }
}

impl Table {
    /// Before each search. It grows to about `bytes` if the system has them, and then starts empty.
    pub fn prepare(&mut self, bytes: usize) {
        self.age = self.age.wrapping_add(1);
        let bytes = bytes.next_power_of_two();
        if bytes > self.memory.len()
            && let Ok(memory) = pages::zeroed(bytes)
        {
            self.memory = memory;
        }
    }

    #[inline(always)]
    pub fn key(board: Board) -> Key {
        let fold = |a: u64, b: u64| {
            let product = u128::from(a) * u128::from(b);
            product as u64 ^ (product >> 64) as u64
        };
        let own = fold(board.own ^ 0x243f_6a88_85a3_08d3, 0x9e37_79b9_7f4a_7c15);
        let other = fold(board.other ^ 0x1319_8a2e_0370_7344, 0xd6e8_feb8_6659_fd93);
        let other = other.wrapping_add(board.size.side() as u64);
        Key { place: own.wrapping_add(other), check: fold(own, other) }
    }

    #[inline(always)]
    pub fn bucket(&self, key: Key) -> &Bucket {
        let at = key.place as usize & (self.memory.len() / size_of::<Bucket>() - 1);
        // SAFETY: the map starts at a page and its length is a power of two, so this bucket is aligned
        // and within it. Any bits are a valid atomic, and nothing else ever reads or writes the map.
        unsafe { &*self.memory.as_ptr().cast::<Bucket>().add(at) }
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> Option<Entry> {
        self.bucket(key).iter().find_map(|[data, check]| {
            let data = data.load(Relaxed);
            (check.load(Relaxed) ^ data == key.check).then(|| {
                let Packed { lower, upper, depth, best, .. } = cast(data);
                let best = Square::first_of(1 << (best & 63));
                Entry { lower: lower.into(), upper: upper.into(), depth: Depth(depth), best }
            })
        })
    }

    /// If the bucket is full, it gives up the entry that is oldest, or else was the least work.
    #[inline(always)]
    pub fn put(&self, key: Key, entry: Entry, nodes: u64) {
        let mut new = Packed {
            lower: entry.lower as i16,
            upper: entry.upper as i16,
            depth: entry.depth.0,
            best: entry.best.index() as u8,
            age: self.age,
            worth: (nodes + 1).ilog2() as u8,
        };
        let bucket = self.bucket(key);
        let (mut chosen, mut least) = (&bucket[0], i32::MAX);
        for slot @ [data, check] in bucket {
            let data = data.load(Relaxed);
            let old: Packed = cast(data);
            if check.load(Relaxed) ^ data == key.check {
                if old.depth > new.depth {
                    return;
                } else if old.depth == new.depth
                    && old.lower.max(new.lower) <= old.upper.min(new.upper)
                {
                    // A search that found no move good enough says little about which is best.
                    new.best = if old.lower > new.lower { old.best } else { new.best };
                    (new.lower, new.upper) = (old.lower.max(new.lower), old.upper.min(new.upper));
                }
                (chosen, new.worth) = (slot, new.worth.max(old.worth));
                break;
            }
            let age = if data == 0 { u8::MAX } else { self.age.wrapping_sub(old.age) };
            let worth = i32::from(old.worth) - 4 * i32::from(age);
            if worth < least {
                (chosen, least) = (slot, worth);
            }
        }
        let data: u64 = cast(new);
        chosen[0].store(data, Relaxed);
        chosen[1].store(data ^ key.check, Relaxed);
    }
}

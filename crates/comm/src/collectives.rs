//! The collectives, written once over a transport's exchange. The ranks already agree on the call.

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice_mut};

use crate::copy::copy;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::link::Link;
use crate::machines::Machines;
use crate::small;
use crate::transport::{Fold, Incoming, Lane, Outgoing};

/// The most bytes that a reduction holds from all other ranks together.
const SCRATCH: usize = 4 << 20;
/// From this many bytes, a broadcast's root sends each byte once and the others pass it on.
const RELAYED: usize = 256 << 10;
/// A reduction of up to this many bytes is small, and so is an all-gather of as many for each rank.
const SMALL: usize = 8 << 10;
/// Up to this many ranks, log n rounds would send to every other rank too.
const ALL_ADJACENT: usize = 3;
/// Up to this many ranks, a small sum goes in the order of ranks, as a large one does.
const FEW: usize = 8;

/// The lengths of `parts` nearly equal parts of `len`.
pub fn even_parts(len: usize, parts: usize) -> impl Iterator<Item = usize> {
    (0..parts).map(move |part| len / parts + usize::from(part < len % parts))
}

pub fn split<T>(mut data: &mut [T], lengths: impl IntoIterator<Item = usize>) -> Vec<&mut [T]> {
    let cut = |len| data.split_off_mut(..len).expect("the parts fit the buffer");
    lengths.into_iter().map(cut).collect()
}

/// One thread's use of one group.
pub struct Collectives<'a> {
    pub group: Group<'a>,
    /// Of `u64`, to be aligned for any element.
    pub scratch: &'a mut Vec<u64>,
}

fn room(scratch: &mut Vec<u64>, len: usize) -> &mut [u8] {
    if scratch.len() < len.div_ceil(8) {
        scratch.resize(len.div_ceil(8), 0);
    }
    &mut cast_slice_mut(scratch)[..len]
}

impl<'a> Collectives<'a> {
    fn is_world(&self) -> bool {
        self.group.size == self.group.link.size
    }

    /// The machines, if a reduction of `len` bytes should go within each of them first.
    pub fn machines_for(&self, len: usize) -> Option<&'a Machines> {
        self.group.link.machines.get().filter(|_| self.is_world() && len > SMALL)
    }

    /// Whether to reduce `len` bytes whole, in log n rounds. Among many ranks that goes for more
    /// bytes, since a part for each would be under 1 KB.
    fn is_small(&self, len: usize) -> bool {
        len <= (self.group.size << 10).clamp(SMALL, 8 * SMALL) && self.machines_for(len).is_none()
    }

    pub fn all_reduce(&mut self, data: &mut [u8], fold: Fold) -> Result<()> {
        let (group, len) = (self.group, data.len());
        if group.size == 1 {
            return Ok(());
        }
        if let Some(machines) = self.machines_for(len) {
            return machines
                .all_reduce(self, data, fold, |all, part, _| all.all_reduce(part, fold));
        }
        let is_small = self.is_small(len);
        if (!is_small || group.size <= ALL_ADJACENT)
            && self.is_world()
            && let Some(done) = group.link.all_reduce(group.lane, data, fold)
        {
            return done;
        }
        if is_small && group.size <= FEW {
            let terms = room(self.scratch, group.size * len);
            return small::all_reduce_in_order(group, data, terms, fold);
        } else if is_small {
            return small::all_reduce_in_pairs(group, data, room(self.scratch, len), fold);
        }
        // A reduce-scatter and an all-gather send the fewest bytes: Thakur, Rabenseifner and Gropp,
        // "Optimization of Collective Communication Operations in MPICH" (2005).
        for stretch in data.chunks_mut(SCRATCH) {
            let lengths = even_parts(stretch.len() / fold.width(), group.size);
            let mut parts = split(stretch, lengths.map(|len| len * fold.width()));
            self.reduce_scatter_directly(&mut parts, fold)?;
            self.all_gather_directly(&mut parts)?;
        }
        Ok(())
    }

    /// Reduces every rank's `parts[r]` into that of rank `r`.
    pub fn reduce_scatter(&mut self, parts: &mut [&mut [u8]], fold: Fold) -> Result<()> {
        let Group { rank, size, .. } = self.group;
        let len = parts.iter().map(|part| part.len()).sum();
        if size <= FEW || !self.is_small(len) {
            return self.reduce_scatter_directly(parts, fold);
        }
        let mut buffer = Vec::new();
        let whole = room(&mut buffer, len);
        let lengths = || parts.iter().map(|part| part.len());
        parts.iter().zip(split(whole, lengths())).for_each(|(part, to)| copy(part, to));
        self.all_reduce(whole, fold)?;
        copy(split(whole, lengths())[rank], parts[rank]);
        Ok(())
    }

    /// A reduce-scatter in which each rank sends to every other.
    pub fn reduce_scatter_directly(&mut self, parts: &mut [&mut [u8]], fold: Fold) -> Result<()> {
        let Group { rank, size, .. } = self.group;
        let longest = parts.iter().map(|part| part.len()).max().unwrap_or(0);
        let step = SCRATCH.div_ceil(size).min(longest).max(1).next_multiple_of(64);
        let scratch = room(self.scratch, size * step);
        for start in (0..longest).step_by(step) {
            let window = |part: &[u8]| start.min(part.len())..(start + step).min(part.len());
            let own = window(parts[rank]);
            let buffers = scratch.chunks_mut(step);
            let mut terms: Vec<_> = buffers.map(|buffer| &mut buffer[..own.len()]).collect();
            self.group.exchange(
                parts.iter().map(|part| &part[window(part)]).enumerate(),
                terms.iter_mut().map(|term| &mut **term).enumerate(),
            )?;
            terms[rank] = &mut parts[rank][own];
            let (total, rest) = terms.split_first_mut().expect("a world has a rank");
            rest.iter().for_each(|term| fold.apply(total, term));
            if rank > 0 {
                copy(total, rest[rank - 1]);
            }
        }
        Ok(())
    }

    /// Fills `parts[r]` from rank `r`.
    pub fn all_gather(&mut self, parts: &mut [&mut [u8]]) -> Result<()> {
        let Group { rank, size, .. } = self.group;
        let len: usize = parts.iter().map(|part| part.len()).sum();
        if size <= ALL_ADJACENT || len > size * SMALL {
            return self.all_gather_directly(parts);
        }
        let owners = (rank..size).chain(0..rank);
        let mut ends = vec![0];
        owners.clone().for_each(|owner| ends.push(ends[ends.len() - 1] + parts[owner].len()));
        let blocks = room(self.scratch, len);
        copy(parts[rank], &mut blocks[..ends[1]]);
        small::all_gather(self.group, blocks, |count| ends[count])?;
        for (owner, block) in owners.zip(ends.windows(2)).skip(1) {
            copy(&blocks[block[0]..block[1]], parts[owner]);
        }
        Ok(())
    }

    /// An all-gather in which each rank sends to every other.
    pub fn all_gather_directly(&self, parts: &mut [&mut [u8]]) -> Result<()> {
        let own = &*std::mem::take(&mut parts[self.group.rank]);
        let buffers = parts.iter_mut().map(|part| &mut **part).enumerate();
        self.group.exchange(self.group.peers().map(|peer| (peer, own)), buffers)
    }

    /// Fills `parts[r]` from rank `r`, whatever its length there.
    pub fn all_gather_uneven<T: Pod>(&mut self, parts: &mut [Vec<T>]) -> Result<()> {
        let mut lengths: Vec<_> = parts.iter().map(|part| part.len() as u64).collect();
        self.all_gather(&mut lengths.iter_mut().map(bytes_of_mut).collect::<Vec<_>>())?;
        self.all_gather(&mut resize(parts, lengths))
    }

    pub fn broadcast(&self, data: &mut [u8], root: usize) -> Result<()> {
        let group = self.group;
        if group.size <= 2 || data.len() < RELAYED {
            return small::broadcast(group, data, root);
        }
        let mut lengths: Vec<_> = even_parts(data.len(), group.size - 1).collect();
        lengths.insert(root, 0);
        let mut parts = split(data, lengths);
        if group.rank == root {
            return group.exchange(parts.iter().map(|part| &**part).enumerate(), []);
        }
        let own = std::mem::take(&mut parts[group.rank]);
        group.exchange([], [(root, &mut *own)])?;
        let relays = group.peers().filter(|&peer| peer != root).map(|peer| (peer, &*own));
        group.exchange(relays, parts.into_iter().enumerate())
    }
}

/// Gives `parts` these lengths, and returns their bytes.
pub fn resize<T: Pod>(
    parts: &mut [Vec<T>],
    lengths: impl IntoIterator<Item = u64>,
) -> Vec<&mut [u8]> {
    let buffers = parts.iter_mut().zip(lengths).map(|(part, len)| {
        part.resize(len as usize, T::zeroed());
        cast_slice_mut(part)
    });
    buffers.collect()
}

/// Sends and receives between pairs of ranks. Each pair first compares lengths, and the pairs that
/// agree go ahead.
pub fn direct(link: &Link, sends: &[Outgoing], receives: &mut [Incoming]) -> Result<()> {
    const NOTHING: u64 = u64::MAX;
    let world = Group::world(link, Lane::Direct);
    // For each rank: the bytes for it, and the bytes from it.
    let mut ours = vec![[NOTHING; 2]; link.size];
    let outgoing = sends.iter().map(|(peer, bytes)| (*peer, 0, bytes.len()));
    for (peer, way, len) in outgoing.chain(receives.iter().map(|(peer, to)| (*peer, 1, to.len()))) {
        if peer >= link.size || peer == link.rank || ours[peer][way] != NOTHING {
            return Err(Error::Invalid(format!(
                "rank {} of {} cannot exchange with rank {peer}: name other ranks, once each way",
                link.rank, link.size
            )));
        }
        ours[peer][way] = len as u64;
    }
    let involved = |peer: usize| ours[peer] != [NOTHING; 2];
    let mut theirs = vec![[NOTHING; 2]; link.size];
    world.exchange(
        ours.iter().map(bytes_of).enumerate().filter(|(peer, _)| involved(*peer)),
        theirs.iter_mut().map(bytes_of_mut).enumerate().filter(|(peer, _)| involved(*peer)),
    )?;
    let agrees = |peer: usize| ours[peer] == [theirs[peer][1], theirs[peer][0]];
    world.exchange(
        sends.iter().filter(|(peer, _)| agrees(*peer)).copied(),
        receives.iter_mut().filter(|(peer, _)| agrees(*peer)).map(|(from, to)| (*from, &mut **to)),
    )?;
    let Some(peer) = world.peers().find(|&peer| !agrees(peer)) else { return Ok(()) };
    let amount = |len| if len == NOTHING { "nothing".into() } else { format!("{len} bytes") };
    let side = |rank, [sent, expected]: [u64; 2]| {
        format!("rank {rank} sends {} and expects {}", amount(sent), amount(expected))
    };
    Err(Error::Mismatch(format!(
        "{}, but {}",
        side(link.rank, ours[peer]),
        side(peer, theirs[peer])
    )))
}

//! The collectives, written once over a transport's exchange. The ranks already agree on the call.

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice_mut};

use crate::error::{Error, Result};
use crate::link::Link;
use crate::transport::{Fold, Incoming, Lane, Outgoing};

/// The most bytes that a reduction holds from all other ranks together.
const SCRATCH: usize = 4 << 20;
/// From this many bytes, a broadcast's root sends each byte once and the others pass it on.
const RELAYED: usize = 256 << 10;

/// The lengths of `parts` nearly equal parts of `len`.
pub fn even_parts(len: usize, parts: usize) -> impl Iterator<Item = usize> {
    (0..parts).map(move |part| len / parts + usize::from(part < len % parts))
}

pub fn split<T>(mut data: &mut [T], lengths: impl IntoIterator<Item = usize>) -> Vec<&mut [T]> {
    let cut = |len| data.split_off_mut(..len).expect("the parts fit the buffer");
    lengths.into_iter().map(cut).collect()
}

/// One thread's use of one lane.
pub struct Collectives<'a> {
    pub link: &'a Link,
    pub lane: Lane,
    /// Of `u64`, to be aligned for any element.
    pub scratch: &'a mut Vec<u64>,
}

impl Collectives<'_> {
    pub fn all_reduce(&mut self, data: &mut [u8], fold: Fold) -> Result<()> {
        if self.link.size == 1 {
            return Ok(());
        }
        if let Some(done) = self.link.all_reduce(self.lane, data, fold) {
            return done;
        }
        // A reduce-scatter and an all-gather send the fewest bytes: Thakur, Rabenseifner and Gropp,
        // "Optimization of Collective Communication Operations in MPICH" (2005).
        for stretch in data.chunks_mut(SCRATCH) {
            let lengths = even_parts(stretch.len() / fold.width(), self.link.size);
            let mut parts = split(stretch, lengths.map(|len| len * fold.width()));
            self.reduce_scatter(&mut parts, fold)?;
            self.all_gather(&mut parts)?;
        }
        Ok(())
    }

    /// Reduces every rank's `parts[r]` into that of rank `r`.
    pub fn reduce_scatter(&mut self, parts: &mut [&mut [u8]], fold: Fold) -> Result<()> {
        let (rank, size) = (self.link.rank, self.link.size);
        let longest = parts.iter().map(|part| part.len()).max().unwrap_or(0);
        let step = SCRATCH.div_ceil(size).min(longest).max(1).next_multiple_of(64);
        if self.scratch.len() < size * step / 8 {
            self.scratch.resize(size * step / 8, 0);
        }
        for start in (0..longest).step_by(step) {
            let window = |part: &[u8]| start.min(part.len())..(start + step).min(part.len());
            let own = window(parts[rank]);
            let buffers = cast_slice_mut::<_, u8>(self.scratch).chunks_mut(step).take(size);
            let mut terms: Vec<_> = buffers.map(|buffer| &mut buffer[..own.len()]).collect();
            self.link.exchange(
                self.lane,
                parts.iter().map(|part| &part[window(part)]).enumerate(),
                terms.iter_mut().map(|term| &mut **term).enumerate(),
            )?;
            terms[rank] = &mut parts[rank][own];
            let (total, rest) = terms.split_first_mut().expect("a world has a rank");
            rest.iter().for_each(|term| fold.apply(total, term));
            if rank > 0 {
                rest[rank - 1].copy_from_slice(total);
            }
        }
        Ok(())
    }

    /// Fills `parts[r]` from rank `r`.
    pub fn all_gather(&self, parts: &mut [&mut [u8]]) -> Result<()> {
        let own = &*std::mem::take(&mut parts[self.link.rank]);
        let buffers = parts.iter_mut().map(|part| &mut **part).enumerate();
        self.link.exchange(self.lane, self.link.peers().map(|peer| (peer, own)), buffers)
    }

    /// Fills `parts[r]` from rank `r`, whatever its length there.
    pub fn all_gather_uneven<T: Pod>(&self, parts: &mut [Vec<T>]) -> Result<()> {
        let mut lengths: Vec<_> = parts.iter().map(|part| part.len() as u64).collect();
        self.all_gather(&mut lengths.iter_mut().map(bytes_of_mut).collect::<Vec<_>>())?;
        let buffers = parts.iter_mut().zip(lengths).map(|(part, len)| {
            part.resize(len as usize, T::zeroed());
            cast_slice_mut(part)
        });
        self.all_gather(&mut buffers.collect::<Vec<_>>())
    }

    pub fn broadcast(&self, data: &mut [u8], root: usize) -> Result<()> {
        let Self { link, lane, .. } = *self;
        if link.size <= 2 || data.len() < RELAYED {
            return match link.rank == root {
                true => link.exchange(lane, link.peers().map(|peer| (peer, &*data)), []),
                false => link.exchange(lane, [], [(root, data)]),
            };
        }
        let mut lengths: Vec<_> = even_parts(data.len(), link.size - 1).collect();
        lengths.insert(root, 0);
        let mut parts = split(data, lengths);
        if link.rank == root {
            return link.exchange(lane, parts.iter().map(|part| &**part).enumerate(), []);
        }
        let own = std::mem::take(&mut parts[link.rank]);
        link.exchange(lane, [], [(root, &mut *own)])?;
        let relays = link.peers().filter(|&peer| peer != root).map(|peer| (peer, &*own));
        link.exchange(lane, relays, parts.into_iter().enumerate())
    }
}

/// Sends and receives between pairs of ranks. Each pair first compares lengths, and the pairs that
/// agree go ahead.
pub fn direct(link: &Link, sends: &[Outgoing], receives: &mut [Incoming]) -> Result<()> {
    const NOTHING: u64 = u64::MAX;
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
    link.exchange(
        Lane::Direct,
        ours.iter().map(bytes_of).enumerate().filter(|(peer, _)| involved(*peer)),
        theirs.iter_mut().map(bytes_of_mut).enumerate().filter(|(peer, _)| involved(*peer)),
    )?;
    let agrees = |peer: usize| ours[peer] == [theirs[peer][1], theirs[peer][0]];
    link.exchange(
        Lane::Direct,
        sends.iter().filter(|(peer, _)| agrees(*peer)).copied(),
        receives.iter_mut().filter(|(peer, _)| agrees(*peer)).map(|(from, to)| (*from, &mut **to)),
    )?;
    let Some(peer) = link.peers().find(|&peer| !agrees(peer)) else { return Ok(()) };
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

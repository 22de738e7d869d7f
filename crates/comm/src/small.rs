//! Collectives in about log₂ n rounds of one message, for data so small that messages cost more than
//! bytes. Thakur, Rabenseifner and Gropp describe all three in "Optimization of Collective
//! Communication Operations in MPICH" (2005).

use crate::copy::copy;
use crate::error::Result;
use crate::group::Group;
use crate::transport::Fold;

/// 1, 2, 4, … below `size`.
fn distances(size: usize) -> impl Iterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|round| 1 << round)
}

/// Bruck's all-gather. `blocks` has a block for each rank, first this one's, which is filled, and
/// then those of the next ranks, round to the one before. The first `n` take `end(n)` bytes.
pub fn all_gather(group: Group, blocks: &mut [u8], end: impl Fn(usize) -> usize) -> Result<()> {
    let Group { rank, size, .. } = group;
    for distance in distances(size) {
        let count = distance.min(size - distance);
        let (known, new) = blocks[..end(distance + count)].split_at_mut(end(distance));
        let (to, from) = ((rank + size - distance) % size, (rank + distance) % size);
        group.exchange([(to, &known[..end(count)])], [(from, new)])?;
    }
    Ok(())
}

/// Gathers all terms in `terms`, which has room for them, and combines them in the order of ranks.
pub fn all_reduce_in_order(
    group: Group,
    data: &mut [u8],
    terms: &mut [u8],
    fold: Fold,
) -> Result<()> {
    let (Group { rank, size, .. }, len) = (group, data.len());
    copy(data, &mut terms[..len]);
    all_gather(group, terms, |count| count * len)?;
    let term = |owner: usize| &terms[(owner + size - rank) % size * len..][..len];
    if rank > 0 {
        copy(term(0), data);
    }
    (1..size).for_each(|owner| fold.apply(data, term(owner)));
    Ok(())
}

/// Recursive doubling. The ranks past the last power of two each have another stand in for them.
/// `other` is as long as `data`.
pub fn all_reduce_in_pairs(
    group: Group,
    data: &mut [u8],
    other: &mut [u8],
    fold: Fold,
) -> Result<()> {
    let Group { rank, size, .. } = group;
    let paired = 1 << size.ilog2();
    if rank >= paired {
        group.exchange([(rank - paired, &*data)], [])?;
        return group.exchange([], [(rank - paired, data)]);
    }
    let extra = Some(rank + paired).filter(|&extra| extra < size);
    if let Some(extra) = extra {
        group.exchange([], [(extra, &mut *other)])?;
        fold.apply(data, other);
    }
    for partner in distances(paired).map(|distance| rank ^ distance) {
        group.exchange([(partner, &*data)], [(partner, &mut *other)])?;
        // Both put the lower rank's term first, since the order shows in NaNs and signed zeros.
        if rank < partner {
            fold.apply(data, other);
        } else {
            fold.apply_to_both(other, data);
        }
    }
    group.exchange(extra.map(|extra| (extra, &*data)), [])
}

/// Down a binomial tree: in each round, every rank that has the data gives it to one more.
pub fn broadcast(group: Group, data: &mut [u8], root: usize) -> Result<()> {
    let Group { rank, size, .. } = group;
    let place = (rank + size - root) % size;
    for distance in distances(size) {
        if place < distance && place + distance < size {
            group.exchange([((rank + distance) % size, &*data)], [])?;
        } else if (distance..2 * distance).contains(&place) {
            group.exchange([], [((rank + size - distance) % size, &mut *data)])?;
        }
    }
    Ok(())
}

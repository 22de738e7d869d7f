//! Which ranks share a machine, and a reduction that sends little between machines.
//!
//! The ranks of a machine reduce-scatter among themselves. Each then reduces its part with the ranks
//! that hold the same part on the other machines, and an all-gather within the machine ends it.

use std::collections::HashMap;
use std::ops::Range;

use crate::collectives::{Collectives, even_parts, split};
use crate::error::Result;
use crate::group::Group;
use crate::transport::{Fold, Transport};

/// The machines, as one rank sees them.
pub struct Machines {
    /// The ranks of this machine.
    pub neighbours: Vec<usize>,
    /// The parts that data is cut into: the fewest ranks that a machine has. That machine's ranks
    /// set the pace, so the further ranks of a fuller one need hold no part.
    parts: usize,
    /// The ranks that hold this rank's part, one on each machine, or none.
    holders: Vec<usize>,
    /// Connects the neighbours, where the world's transport is not to.
    pub local: Option<Box<dyn Transport>>,
}

impl Machines {
    /// From each rank's name for its machine. A rank with an empty name is taken to be alone. `None`
    /// if there is nothing to gain, as all ranks share one machine or none do.
    pub fn new(names: &[Vec<u8>], own_rank: usize) -> Option<Self> {
        let (mut machines, mut numbers) = (Vec::<Vec<usize>>::new(), HashMap::new());
        for (rank, name) in names.iter().enumerate() {
            let number = *numbers.entry(name).or_insert(machines.len());
            match machines.get_mut(number).filter(|_| !name.is_empty()) {
                Some(ranks) => ranks.push(rank),
                None => machines.push(vec![rank]),
            }
        }
        if machines.len() == 1 || machines.len() == names.len() {
            return None;
        }
        let neighbours = machines.iter().find(|ranks| ranks.contains(&own_rank))?.clone();
        let parts = machines.iter().map(Vec::len).min()?;
        let part = neighbours[..parts].iter().position(|&rank| rank == own_rank);
        let holders = machines.iter().filter_map(|ranks| Some(ranks[part?])).collect();
        Some(Self { neighbours, parts, holders, local: None })
    }

    /// All-reduces `data` over the `world`. `across` all-reduces this rank's part between the
    /// machines, and is also told which elements of `data` those are.
    pub fn all_reduce(
        &self,
        world: &mut Collectives,
        data: &mut [u8],
        fold: Fold,
        across: impl FnOnce(&mut Collectives, &mut [u8], Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let (Group { link, lane, .. }, scratch) = (world.group, &mut *world.scratch);
        let group = Group::of(link, lane, &self.neighbours).expect("a rank is on its machine");
        let group = self.local.as_deref().map_or(group, |local| group.over(local));
        let mut lengths: Vec<_> = even_parts(data.len() / fold.width(), self.parts).collect();
        lengths.resize(group.size, 0);
        let start = lengths[..group.rank].iter().sum();
        let own = start..start + lengths[group.rank];
        let mut parts = split(data, lengths.iter().map(|len| len * fold.width()));

        Collectives { group, scratch }.reduce_scatter_directly(&mut parts, fold)?;
        if let Some(holders) = Group::of(link, lane, &self.holders) {
            across(&mut Collectives { group: holders, scratch }, parts[group.rank], own)?;
        }
        Collectives { group, scratch }.all_gather_directly(&mut parts)
    }
}

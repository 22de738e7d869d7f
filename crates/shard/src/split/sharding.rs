//! Which worker holds what of a tensor.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::ops::Range;

use shardwise_graph::ops::ReduceKind;

use super::memo::{PerWorker, memo};
use super::span::{self, Region, even_part, volume, whole};

/// What one worker holds of a tensor. Its region may be empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Holding {
    pub region: Region,
    /// Which of the partial results it is part of, counted from 0 in the order of ranks. Workers with the
    /// same region and number hold the same values.
    pub partial_index: usize,
}

/// Where a tensor lies: each worker's region of it.
///
/// Workers with the same region hold copies of it, or else *partial results*, which have the region's
/// shape and whose sum or maximum is its value. A product that is cut along its depth gives those.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sharding {
    pub(super) shards: PerWorker<Holding>,
    /// How the partial results combine, if that is what the workers hold.
    pub(super) partial: Option<ReduceKind>,
}

/// Numbers distinct keys in the order of their coming.
pub(super) fn numbering<K: Hash + Eq>() -> impl FnMut(K) -> usize {
    let mut numbers = HashMap::new();
    move |key| {
        let next = numbers.len();
        *numbers.entry(key).or_insert(next)
    }
}

impl Sharding {
    /// Each worker has the finished values of its region, if it has one.
    pub(super) fn complete(regions: impl IntoIterator<Item = Option<Region>>) -> Self {
        let shard = |region: Option<Region>| Some(Holding { region: region?, partial_index: 0 });
        Self { shards: regions.into_iter().map(shard).collect(), partial: None }
    }

    /// Every worker has all of it.
    pub fn replicated(shape: &[usize], workers: usize) -> Self {
        memo((shape.to_vec(), workers), || Self::complete(vec![Some(whole(shape)); workers]))
    }

    /// Each worker has so many of the rows, in the order of ranks.
    pub(super) fn by_rows(shape: &[usize], shares: &[usize]) -> Self {
        let mut end = 0;
        Self::complete(shares.iter().map(|share| {
            end += share;
            Some([vec![(end - share..end).into()], whole(&shape[1..])].concat())
        }))
    }

    /// What `worker` holds, unless that is nothing.
    pub fn region(&self, worker: usize) -> Option<&Region> {
        self.shards[worker].as_ref().map(|shard| &shard.region).filter(|it| volume(it) > 0)
    }

    /// The shape of what `worker` holds.
    pub fn local_shape(&self, worker: usize) -> Option<Vec<usize>> {
        Some(self.region(worker)?.iter().map(span::Span::len).collect())
    }

    /// Where the elements of `worker` are in a whole tensor of this shape: runs of row-major
    /// indices, in the order in which it stores them.
    pub fn runs(&self, worker: usize, shape: &[usize]) -> Vec<Range<usize>> {
        let Some(region) = self.region(worker) else { return Vec::new() };
        let flat = span::flatten(region, shape);
        flat.runs().iter().map(|run| run.start as usize..run.end as usize).collect()
    }

    /// The first holder of each distinct region and partial result.
    pub fn first_holders(&self) -> impl Iterator<Item = usize> {
        let mut seen = HashSet::new();
        (0..self.shards.len()).filter(move |&worker| {
            self.region(worker).is_some() && seen.insert(&self.shards[worker])
        })
    }

    /// Whether several workers hold the same values.
    pub(super) fn has_copies(&self) -> bool {
        self.recall("copies", || {
            let holders = (0..self.shards.len()).filter(|&worker| self.region(worker).is_some());
            self.first_holders().count() < holders.count()
        })
    }

    /// The same, kept to its [first holders](Self::first_holders).
    pub(super) fn without_copies(&self) -> Self {
        let mut shards = vec![None; self.shards.len()];
        self.first_holders().for_each(|worker| shards[worker].clone_from(&self.shards[worker]));
        Self { shards: shards.into_iter().collect(), partial: self.partial }
    }

    /// Whether every worker has all of a tensor of this shape, or of a partial result.
    pub fn is_replicated(&self, shape: &[usize]) -> bool {
        self.recall(("replicated", shape.to_vec()), || {
            self.regions().all(|it| it.is_some_and(|it| is_whole(it, shape)))
        })
    }

    pub(super) fn regions(&self) -> impl Iterator<Item = Option<&Region>> {
        self.shards.iter().map(|shard| shard.as_ref().map(|shard| &shard.region))
    }

    /// Whether no worker has only some of the elements.
    pub(super) fn is_uncut(&self, shape: &[usize]) -> bool {
        self.recall(("uncut", shape.to_vec()), || {
            (0..self.shards.len()).filter_map(|it| self.region(it)).all(|it| is_whole(it, shape))
        })
    }

    /// Whether the distinct regions hold each element of a tensor of this shape once.
    pub(super) fn is_partition(&self, shape: &[usize]) -> bool {
        self.recall(("partition", shape.to_vec()), || {
            span::is_partition(self.regions().flatten(), shape)
        })
    }

    /// Whether no worker has a place in both.
    pub(super) fn is_apart_from(&self, other: &Self) -> bool {
        self.recall(("apart", other.clone()), || {
            self.regions().zip(other.regions()).all(|(a, b)| a.is_none() || b.is_none())
        })
    }

    /// Whether each worker has the finished values of all that `wanted` gives it.
    pub(super) fn includes(&self, wanted: &Self) -> bool {
        let has = |it| {
            let within = |part: &Region| {
                self.region(it).is_some_and(|own| span::intersect(own, part) == *part)
            };
            wanted.region(it).is_none_or(within)
        };
        self.partial.is_none()
            && self.recall(("includes", wanted.clone()), || (0..self.shards.len()).all(has))
    }

    /// The same regions, each changed.
    pub(super) fn map(&self, change: impl Fn(&Region) -> Region) -> Self {
        Self::complete(self.regions().map(|region| region.map(&change)))
    }

    pub(super) fn is_padded(&self, shape: &[usize]) -> bool {
        let mut spans = self.regions().flatten().flat_map(|region| region.iter().zip(shape));
        self.recall(("padded", shape.to_vec()), || spans.any(|(span, &size)| !span.is_within(size)))
    }

    /// Whether each worker has just the region that `wanted` gives it, if that gives it any.
    pub(super) fn serves(&self, wanted: &Self) -> bool {
        let is_served = |it| wanted.region(it).is_none_or(|region| self.region(it) == Some(region));
        self.shards == wanted.shards
            || self.recall(("serves", wanted.clone()), || (0..self.shards.len()).all(is_served))
    }

    /// The same regions with their partial results combined.
    pub(super) fn completed(&self) -> Self {
        match self.partial {
            None => self.clone(),
            Some(_) => self.recall("completed", || self.map(Region::clone)),
        }
    }

    /// The same regions, where each holder of one has a partial result of its own.
    pub(super) fn as_partial(&self, kind: ReduceKind) -> Self {
        self.recall(kind, || {
            let places = self.among_holders();
            let shards = self.regions().zip(places).map(|(region, (partial_index, _))| {
                Some(Holding { region: region?.clone(), partial_index })
            });
            Self { shards: shards.collect(), partial: Some(kind) }
        })
    }

    /// The most workers that have one region.
    pub(super) fn most_holders(&self) -> usize {
        self.recall("holders", || {
            let counts = self.among_holders().into_iter().enumerate();
            counts
                .filter(|(it, _)| self.region(*it).is_some())
                .map(|(_, it)| it.1)
                .max()
                .unwrap_or(0)
        })
    }

    /// Each region, divided among its holders.
    pub(super) fn scattered(&self) -> Self {
        self.scattered_along(false)
    }

    /// The same, so that each part is a view of the region if it can be: some of its first or last dimension.
    pub(super) fn scattered_as_views(&self) -> Self {
        self.scattered_along(true)
    }

    fn scattered_along(&self, prefers_ends: bool) -> Self {
        let part = |(region, (index, count)): (Option<&Region>, (usize, usize))| {
            let mut region = region?.clone();
            // The first that is long enough keeps the boxes' rows long.
            let longest = (0..region.len()).rev().max_by_key(|&it| {
                (
                    region[it].len().min(8 * count),
                    prefers_ends && (it == 0 || it + 1 == region.len()),
                )
            });
            let Some(dim) = longest else { return (index == 0).then_some(region) };
            region[dim] = region[dim].at(even_part(region[dim].len(), index, count));
            Some(region)
        };
        self.recall(("scattered", prefers_ends), || {
            Self::complete(self.regions().zip(self.among_holders()).map(part))
        })
    }

    pub(super) fn reshaped(&self, from: &[usize], to: &[usize]) -> Option<Self> {
        let reshaped = |shard: &Option<Holding>| match shard {
            None => Some(None),
            Some(Holding { region, partial_index }) => Some(Some(Holding {
                region: span::reshape(region, from, to)?,
                partial_index: *partial_index,
            })),
        };
        self.recall([from, to].map(<[_]>::to_vec), || {
            let shards = self.shards.iter().map(reshaped).collect::<Option<_>>()?;
            Some(Self { shards, partial: self.partial })
        })
    }

    /// The answer to a `question` about this sharding, which is worked out once.
    fn recall<K: Hash + Eq + 'static, V: Clone + 'static>(
        &self,
        question: K,
        answer: impl FnOnce() -> V,
    ) -> V {
        memo((self.clone(), question), answer)
    }

    /// For each worker, its number among the holders of its region, and how many those are.
    fn among_holders(&self) -> Vec<(usize, usize)> {
        let mut counts = HashMap::new();
        let mut count = |region| {
            let count = counts.entry(region).or_insert(0);
            std::mem::replace(count, *count + 1)
        };
        let indices: Vec<_> = self.regions().map(&mut count).collect();
        indices.into_iter().zip(self.regions().map(|region| counts[&region])).collect()
    }
}

fn is_whole(region: &Region, shape: &[usize]) -> bool {
    region.iter().zip(shape).all(|(span, &size)| span.is_all(size))
}

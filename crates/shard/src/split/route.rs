//! From one sharding to another: intersect the boxes, then copy or combine.

use std::collections::HashMap;
use std::ops::Range;

use shardwise_graph::TensorType;
use shardwise_graph::ops::{Piece, Route};

use super::sharding::Sharding;
use super::span::{Region, Span, intersect, volume};

/// Elements that a worker gets from one other.
struct Delivery {
    from: usize,
    region: Region,
    partial_index: usize,
}

/// A change of sharding, seen by all workers.
pub(super) struct Rerouting<'a> {
    from: &'a Sharding,
    to: &'a Sharding,
    /// The holders of each distinct shard of `from`, by rising `partial_index`.
    holders: Vec<Vec<usize>>,
}

impl<'a> Rerouting<'a> {
    pub fn new(from: &'a Sharding, to: &'a Sharding) -> Self {
        let (mut places, mut holders) = (HashMap::new(), Vec::<Vec<usize>>::new());
        for worker in (0..from.shards.len()).filter(|&it| from.region(it).is_some()) {
            let place = *places.entry(&from.shards[worker]).or_insert(holders.len());
            holders.resize(holders.len().max(place + 1), Vec::new());
            holders[place].push(worker);
        }
        holders.sort_by_key(|holders| {
            from.shards[holders[0]].as_ref().map(|shard| shard.partial_index)
        });
        Self { from, to, holders }
    }

    /// The part of `rank`, unless it keeps what it has, or wants nothing, and sends nothing.
    /// `padding` is for whatever lies outside the tensor.
    pub fn route(&self, rank: usize, ty: &TensorType, padding: f32) -> Option<Route> {
        let mut sends = Vec::new();
        if let Some(held) = self.from.region(rank) {
            let own = self.holders.iter().find(|holders| holders.contains(&rank))?;
            for worker in 0..self.to.shards.len() {
                let sent = self.delivery(own, worker, ty).filter(|it| it.from == rank);
                let boxes = sent.iter().flat_map(|it| boxes(held, &it.region));
                sends.extend(boxes.map(|ranges| Piece { worker, ranges, combine: None }));
            }
        }
        let (Some(wanted), Some(shape)) = (self.to.region(rank), self.to.local_shape(rank)) else {
            let result = TensorType::f32([]);
            let (sends, receives) = (sends.into(), [].into());
            let route = Route {
                rank,
                result,
                region: Vec::new(),
                fill: Some(0.0),
                sends,
                receives,
                background: false,
            };
            return (!route.sends.is_empty()).then_some(route);
        };
        let deliveries: Vec<_> =
            self.holders.iter().filter_map(|holders| self.delivery(holders, rank, ty)).collect();
        let first = deliveries.first().map(|it| it.partial_index);
        let (mut receives, mut copied) = (Vec::new(), 0);
        for Delivery { from: worker, region, partial_index } in deliveries {
            let combine = self.from.partial.filter(|_| Some(partial_index) != first);
            copied += if combine.is_none() { volume(&region) } else { 0 };
            receives.extend(boxes(wanted, &region).map(|ranges| Piece { worker, ranges, combine }));
        }
        let fill = self.from.partial.map_or(padding, |kind| kind.neutral());
        let fill = (copied < volume(wanted)).then_some(fill);
        let is_local = sends.iter().chain(&receives).all(|piece| piece.worker == rank);
        let keeps = is_local && fill.is_none() && self.from.region(rank) == Some(wanted);
        let (result, sends, receives) =
            (TensorType { shape, ..*ty }, sends.into(), receives.into());
        let region = wanted.iter().map(|span| span.runs().into()).collect();
        (!keeps).then_some(Route { rank, result, region, fill, sends, receives, background: false })
    }

    /// What `worker` gets of the shard that `holders` have. They share the sending.
    fn delivery(&self, holders: &[usize], worker: usize, ty: &TensorType) -> Option<Delivery> {
        let (shard, wanted) = (self.from.shards[holders[0]].as_ref()?, self.to.region(worker)?);
        let mut region = intersect(&shard.region, wanted);
        for (span, &size) in region.iter_mut().zip(&ty.shape) {
            *span = span.intersect(&(0..size).into());
        }
        let is_own = holders.binary_search(&worker).is_ok();
        let from = if is_own { worker } else { holders[worker % holders.len()] };
        (volume(&region) > 0).then_some(Delivery {
            from,
            region,
            partial_index: shard.partial_index,
        })
    }
}

/// The boxes in which a worker that holds `held` stores `part`.
fn boxes(held: &[Span], part: &[Span]) -> impl Iterator<Item = Vec<Range<usize>>> + use<> {
    let places = held.iter().zip(part).map(|(held, part)| held.places_of(part));
    let all = places.fold(vec![Vec::new()], |outer: Vec<Vec<_>>, places| {
        let longer = |start: &Vec<_>, place: &Range<usize>| {
            [&start[..], std::slice::from_ref(place)].concat()
        };
        outer.iter().flat_map(|start| places.iter().map(|place| longer(start, place))).collect()
    });
    all.into_iter()
}

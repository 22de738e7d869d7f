//! What moves between workers. The graph's edges let all other work go on beside it.

use std::collections::BTreeMap;

use shardwise_comm::Op;
use shardwise_graph::DType;
use shardwise_graph::fused::Fused;
use shardwise_graph::ops::{Piece, ReduceKind, Route, Transfer};

use super::Lowering;
use crate::launch::{Collective, Exchange, Launch, Region, Tensor};

impl Lowering {
    pub(super) fn transfer(&mut self, transfer: &Transfer, work: &Fused<Tensor>) {
        let (inputs, outputs) = (&work.inputs, &work.outputs);
        match transfer {
            Transfer::AllReduce { kind, .. } => {
                inputs.iter().zip(outputs).for_each(|(from, to)| self.deliver(from, to));
                let op = if *kind == ReduceKind::Max { Op::Max } else { Op::Sum };
                self.collective(Exchange::Reduce(op), outputs.iter().map(Tensor::region));
            }
            Transfer::CompressedSum => {
                self.add([&inputs[0], &inputs[1]], &outputs[1]);
                self.compressed_sum(&outputs[1], &outputs[0]);
            }
            Transfer::Route(route) => self.route(route, &inputs[0], &outputs[0]),
        }
    }

    pub(super) fn collective(
        &mut self,
        exchange: Exchange,
        regions: impl IntoIterator<Item = Region>,
    ) {
        let regions = regions.into_iter().collect();
        self.push(Launch::Collective(Collective { exchange, regions }));
    }

    fn route(&mut self, route: &Route, from: &Tensor, to: &Tensor) {
        let rank = self.target.rank;
        let mut sent = self.messages(route.sends.iter(), from.dtype);
        let mut received =
            self.messages(route.receives.iter().filter(|it| it.worker != rank), to.dtype);
        let mut rooms = sent.clone();
        for piece in route.sends.iter() {
            self.pack(from, &piece.ranges, &next_box(&mut rooms, piece));
        }
        let own = sent.remove_entry(&rank);
        if !(sent.is_empty() && received.is_empty()) {
            let [to, from] = [&sent, &received].map(|it| it.keys().copied().collect());
            let regions = sent.values().chain(received.values()).map(Tensor::region);
            self.collective(Exchange::Messages { to, from }, regions);
        }
        received.extend(own);
        if let Some(value) = route.fill {
            self.fill(to, value);
        }
        for piece in route.receives.iter() {
            self.unpack(&next_box(&mut received, piece), to, &piece.ranges, piece.combine);
        }
    }

    /// Room for each worker's `pieces`, in whole words.
    fn messages<'a>(
        &mut self,
        pieces: impl Iterator<Item = &'a Piece>,
        dtype: DType,
    ) -> BTreeMap<usize, Tensor> {
        let mut lengths = BTreeMap::<_, usize>::new();
        pieces.for_each(|piece| *lengths.entry(piece.worker).or_default() += piece.elements());
        let room = |(worker, length): (_, usize)| {
            (worker, self.temporary(dtype, &[length.next_multiple_of(4 / dtype.size())]))
        };
        lengths.into_iter().map(room).collect()
    }
}

/// Takes the place of `piece` from the front of its worker's message.
fn next_box(messages: &mut BTreeMap<usize, Tensor>, piece: &Piece) -> Tensor {
    let message = messages.get_mut(&piece.worker).expect("each piece has its message");
    let shape: Vec<_> = piece.ranges.iter().map(|range| range.len()).collect();
    let place = Tensor { pitch: shape.last().copied().unwrap_or(1), shape, ..message.clone() };
    message.offset += place.region().bytes;
    place
}

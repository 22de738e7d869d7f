//! A layer with a weight, as the search prices it, and the cuts that it may take.

use std::sync::Arc;

use shardwise_graph::ValueId;
use shardwise_graph::ops::{Contraction, Role};

use crate::split::Prepared;

/// Numbers of parts, or sizes, along the axes of a strategy that the search cuts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Cut {
    pub n: usize,
    pub c: usize,
    pub h: usize,
    pub k: usize,
}

impl Cut {
    pub const NONE: Self = Self { n: 1, c: 1, h: 1, k: 1 };

    pub fn tiles(self) -> usize {
        self.n * self.c * self.h * self.k
    }
}

pub(super) struct Layer {
    pub name: Arc<str>,
    pub role: Role,
    /// What cannot be divided along each axis: samples, channels or heads, and rows.
    pub size: Cut,
    /// Whether the channels of its operand, and of its result, are its axis `k`. A linear layer reads
    /// `k` and writes `c`. An embedding sums over `c` and writes `k`.
    pub reads_k: bool,
    pub writes_k: bool,
    /// The operations of one pass.
    pub flops: f64,
    /// The rows that neighbouring tiles both read, as a share of all.
    pub halo: f64,
    pub operand_bytes: f64,
    /// Of an output layer, these are its logits.
    pub result_bytes: f64,
    pub weight: ValueId,
    pub weight_bytes: f64,
    /// How many tensors of that size the optimiser keeps, the weight included.
    pub copies: usize,
    /// What the ops that follow it touch in both passes, and what they and it keep for the second.
    pub follower_bytes: f64,
    pub kept_bytes: f64,
    /// The operations of any attention behind it, and the number of its keys.
    pub attention_flops: f64,
    pub attention_length: usize,
    /// The batch norms behind it.
    pub norms: usize,
}

impl Layer {
    /// The layer that a node is, if it has a name and a weight. `operand` is what feeds it.
    pub fn of(prepared: &Prepared, index: usize, operand: usize) -> Option<Self> {
        let (program, space) = (&prepared.program, &prepared.spaces[index]);
        let (node, role) = (&program.nodes[index], prepared.roles[index]);
        let weight = prepared.weight(index).filter(|_| !node.origin.layer.is_empty())?;
        let axis = |letter| prepared.axis(index, letter);
        let size = |letter| space.size(axis(letter));
        let channels = |letter, side: usize| {
            let heads = prepared.heads(index, axis(letter)).map(|heads| heads.count);
            let of_parts =
                role.contraction().filter(|_| prepared.axes_of_parts(index).contains(&letter));
            heads.or(size(letter)).or(of_parts.map(|it| it.channels[side])).unwrap_or(1)
        };
        let samples = prepared.sample_axis(index).map(|(_, samples)| samples.count);
        let [operand_bytes, bytes] =
            [node.inputs[operand], node.outputs[0]].map(|it| program.ty(it).bytes() as f64);
        // An output layer counts all its passes as its own, and keeps only its operand's gradient.
        let (flops, result_bytes, kept_bytes) = match role {
            Role::OutputLayer(Contraction { rows, channels: [from, to] }) => {
                let logits = rows as f64 * to as f64;
                (2.0 * from as f64 * logits, 4.0 * logits, operand_bytes)
            }
            _ => (program.flops(node) as f64, bytes, bytes),
        };
        let writes_k = space.output(0).has(axis('k'));
        Some(Self {
            name: node.origin.layer.clone(),
            role,
            size: Cut {
                n: samples.or(size('n')).unwrap_or(1),
                c: channels('c', 1),
                h: size('h').unwrap_or(1),
                k: channels('k', 0),
            },
            reads_k: !writes_k && !space.input(operand).has(axis('c')),
            writes_k,
            flops,
            halo: space.input(operand).overlap(axis('h')),
            operand_bytes,
            result_bytes,
            weight,
            weight_bytes: program.ty(weight).bytes() as f64,
            copies: 0,
            follower_bytes: 0.0,
            kept_bytes,
            attention_flops: 0.0,
            attention_length: 1,
            norms: 0,
        })
    }

    /// Counts a node whose `operand` comes from this layer.
    pub fn add_follower(&mut self, prepared: &Prepared, index: usize, operand: usize) {
        use Role::*;
        let (program, node) = (&prepared.program, &prepared.program.nodes[index]);
        let mut attends_to = |length| {
            self.attention_flops += program.flops(node) as f64;
            self.attention_length = self.attention_length.max(length);
            (0.0, true)
        };
        // How often both passes touch its operand's bytes, and whether the second needs its result.
        let (touches, is_kept) = match prepared.roles[index] {
            Attention { length } => attends_to(length),
            // Without a weight, this is most likely attention that is written out.
            Product(it) | OutputLayer(it) | Convolution { contraction: it, .. } => {
                attends_to(it.channels[0].max(it.channels[1]))
            }
            Statistics => {
                self.norms += 1;
                (4.0, false)
            }
            Pool | SampleNorm | Reorder | Lookup => (5.0, true),
            // Most of these are fused, and so nearly free.
            Elementwise(_) | Reshape | View | Join | Plain | ChannelNorm | Update { .. } => {
                (1.0, false)
            }
        };
        self.follower_bytes += touches * program.ty(node.inputs[operand]).bytes() as f64;
        self.kept_bytes += if is_kept { program.ty(node.outputs[0]).bytes() as f64 } else { 0.0 };
    }

    /// The cuts worth a look, each on the first workers. The first is data parallelism.
    pub fn cuts(&self, workers: usize) -> Vec<Cut> {
        let Cut { n, c, h, k } = self.size;
        // Positions in a sequence would have to meet again for attention.
        let bands = if matches!(self.role, Role::Convolution { .. }) { h / 2 } else { 1 };
        let mut cuts = vec![Cut { n: workers, ..Cut::NONE }];
        let halves = std::iter::successors(Some(workers), |&it| (it > 1).then_some(it / 2));
        for (halved, tiles) in halves.enumerate() {
            // On fewer workers, only the two extremes.
            let samples = (1..=tiles.min(n)).filter(|&it| tiles % it == 0);
            let (least, most) = (1, samples.clone().max().unwrap_or(1));
            for n in samples.filter(|&it| halved == 0 || it == least || it == most) {
                let (rest, by_sample) = (tiles / n, Cut { n, ..Cut::NONE });
                let ways = [
                    (c, Cut { c: rest, ..by_sample }),
                    (k, Cut { k: rest, ..by_sample }),
                    (bands, Cut { h: rest, ..by_sample }),
                ];
                for (most, cut) in ways {
                    if rest <= most && !cuts.contains(&cut) {
                        cuts.push(cut);
                    }
                }
            }
        }
        cuts
    }
}

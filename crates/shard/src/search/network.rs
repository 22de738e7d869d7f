//! A program as the search sees it: the layers that have weights, and the tensors between them.
//!
//! Every other op follows the layer that feeds it, as it does in splitting, and its cost counts
//! towards that layer's.

use std::collections::HashMap;
use std::sync::Arc;

use shardwise_graph::ops::{
    Attention, Conv, LayerNorm, Moments, Op, OutputLoss, Pool, Source, Update,
};
use shardwise_graph::{Node, Program, ValueId};

use crate::cost::Kind;

/// Numbers of parts, or sizes, along the axes of a strategy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cut {
    pub n: usize,
    pub c: usize,
    pub h: usize,
    pub w: usize,
    pub k: usize,
}

impl Cut {
    pub const NONE: Self = Self { n: 1, c: 1, h: 1, w: 1, k: 1 };

    pub fn tiles(self) -> usize {
        self.n * self.c * self.h * self.w * self.k
    }
}

pub(super) struct Layer {
    pub name: Arc<str>,
    pub size: Cut,
    /// How it contracts. An embedding does not: it sums over `c`, and its channels are `k`.
    pub kind: Option<Kind>,
    pub is_image: bool,
    pub is_loss: bool,
    /// The operations of one pass.
    pub flops: f64,
    /// The rows that neighbouring tiles both read, as a share of all.
    pub halo: f64,
    /// The most parts that attention allows its `c` and `k`.
    pub heads: [Option<usize>; 2],
    pub weight: ValueId,
    pub weight_bytes: f64,
    /// How many tensors of that size the optimiser keeps, the weight included.
    pub copies: usize,
    /// What the ops that follow it touch in both passes, and what they and it keep for the second.
    pub follower_bytes: f64,
    pub kept_bytes: f64,
    /// The operations of any attention behind it.
    pub attention_flops: f64,
    /// The batch norms behind it.
    pub norms: usize,
}

/// A tensor that lies as one layer leaves it, and is needed as another reads or leaves its own. An
/// end that is `None` is split by sample.
pub(super) struct Edge {
    pub from: Option<usize>,
    pub to: Option<usize>,
    /// Whether it is the operand of `to`, as opposed to being added to its result.
    pub is_operand: bool,
    pub bytes: f64,
    pub has_gradient: bool,
    /// The cuts that cannot pass along it.
    pub loses_channels: bool,
    pub loses_places: bool,
}

pub(super) struct Network {
    pub layers: Vec<Layer>,
    pub edges: Vec<Edge>,
}

/// What a value follows.
#[derive(Clone, Copy, PartialEq)]
struct Lead {
    layer: Option<usize>,
    has_gradient: bool,
    loses_channels: bool,
    loses_places: bool,
}

impl Network {
    pub fn of(program: &Program) -> Self {
        let mut network = Self { layers: Vec::new(), edges: Vec::new() };
        let mut leads = HashMap::<ValueId, Lead>::new();
        let by_sample =
            Lead { layer: None, has_gradient: true, loses_channels: false, loses_places: false };
        let forward = program.nodes.iter().take_while(|node| node.origin.mirror.is_none());
        for node in forward {
            let result = program.ty(node.outputs[0]);
            if let Op::Source(Source::Input { .. }) = node.op {
                leads.insert(node.outputs[0], Lead { has_gradient: false, ..by_sample });
            }
            let fed: Vec<_> = node
                .inputs
                .iter()
                .filter_map(|it| Some((*leads.get(it)?, program.ty(*it))))
                .collect();
            let Some(&(mut lead, operand)) = fed.iter().rev().max_by_key(|(_, ty)| ty.elements())
            else {
                continue;
            };
            let mut edge = |from: Lead, to, is_operand, bytes: usize| {
                let Lead { layer, has_gradient, loses_channels, loses_places } = from;
                let bytes = bytes as f64;
                network.edges.push(Edge {
                    from: layer,
                    to,
                    is_operand,
                    bytes,
                    has_gradient,
                    loses_channels,
                    loses_places,
                });
            };
            if let Some(layer) = Layer::of(program, node) {
                let index = network.layers.len();
                edge(lead, Some(index), true, operand.bytes());
                network.layers.push(layer);
                if let Some(attention) = program.producer(node.inputs[0]).op.get::<Attention>() {
                    network.layers[index].heads[1] = Some(attention.heads);
                }
                leads.insert(node.outputs[0], Lead { layer: Some(index), ..by_sample });
                continue;
            }
            let alike = fed
                .iter()
                .filter(|(other, ty)| ty.shape == result.shape && other.layer != lead.layer);
            match node.op {
                Op::Concat(_) if result.shape.len() > 1 => {
                    fed.iter().for_each(|(part, ty)| edge(*part, None, false, ty.bytes()));
                    lead = by_sample;
                }
                Op::Function(_) => {
                    alike.for_each(|(other, ty)| edge(*other, lead.layer, false, ty.bytes()))
                }
                _ if node.op.is::<LayerNorm>() => lead.loses_channels = true,
                Op::Reshape(_) if operand.shape.len() != result.shape.len() => {
                    lead.loses_places = true
                }
                _ => {}
            }
            if let Some(layer) =
                lead.layer.map(|it| &mut network.layers[it]).filter(|_| operand.shape.len() > 1)
            {
                layer.follow(program, node, operand.bytes() as f64);
            }
            leads.extend(node.outputs.iter().map(|&it| (it, lead)));
        }
        for node in &program.nodes {
            let Some(rule) = node.op.get::<Update>() else { continue };
            let updated =
                network.layers.iter_mut().find(|it| it.weight == node.inputs[Update::PARAMETER]);
            updated.into_iter().for_each(|layer| layer.copies = 1 + rule.moments());
        }
        network
    }
}

impl Layer {
    fn of(program: &Program, node: &Node) -> Option<Self> {
        let conv = node.op.get::<Conv>();
        let (kind, weight) = match (&node.op, conv) {
            (_, Some(conv)) => (Some(Kind::of(conv.window)), node.inputs[1]),
            (Op::Gather(_), _) => (None, node.inputs[0]),
            (op, _) if matches!(op, Op::MatMul(_)) || op.is::<OutputLoss>() => {
                (Some(Kind::Product), node.inputs[1])
            }
            _ => return None,
        };
        if node.origin.layer.is_empty()
            || !matches!(program.producer(weight).op, Op::Source(Source::State { .. }))
        {
            return None;
        }
        let (is_loss, table) = (node.op.is::<OutputLoss>(), program.ty(weight));
        let result = program.ty(if is_loss { node.inputs[0] } else { node.outputs[0] });
        let rows =
            |dim: usize| result.shape[..result.shape.len() - 1].get(dim).copied().unwrap_or(1);
        let (c, k) = match node.op {
            _ if is_loss || kind.is_none() => (table.rows(), table.columns()),
            _ => (result.columns(), program.ty(node.inputs[0]).columns()),
        };
        let halo = match conv {
            Some(conv) => {
                conv.window.kernel[0].saturating_sub(conv.window.stride[0]) as f64
                    / program.ty(node.inputs[0]).shape[1] as f64
            }
            _ => 0.0,
        };
        Some(Self {
            name: node.origin.layer.clone(),
            size: Cut { n: rows(0), c, h: rows(1), w: rows(2), k },
            kind,
            is_image: conv.is_some(),
            is_loss,
            flops: program.flops(node) as f64 / if is_loss { 3.0 } else { 1.0 },
            halo,
            heads: [None; 2],
            weight,
            weight_bytes: table.bytes() as f64,
            copies: 0,
            follower_bytes: 0.0,
            kept_bytes: result.bytes() as f64,
            attention_flops: 0.0,
            norms: 0,
        })
    }

    /// Counts `node` as following this layer. Most elementwise work is fused, and so nearly free.
    fn follow(&mut self, program: &Program, node: &Node, bytes: f64) {
        let (passes, keeps) = match &node.op {
            op if op.is::<Attention>() => {
                self.heads[0] = op.get::<Attention>().map(|attention| attention.heads);
                self.attention_flops += program.flops(node) as f64;
                (0.0, true)
            }
            op if op.is::<Moments>() => {
                self.norms += 1;
                (4.0, false)
            }
            op if op.is::<Pool>() || op.is::<LayerNorm>() || matches!(op, Op::Permute(_)) => {
                (5.0, true)
            }
            _ => (1.0, false),
        };
        self.follower_bytes += passes * bytes;
        self.kept_bytes += if keeps { program.ty(node.outputs[0]).bytes() as f64 } else { 0.0 };
    }

    /// The cuts worth a look, each on the first workers. The first is data parallelism.
    pub fn placements(&self, workers: usize) -> Vec<Cut> {
        let Cut { n, c, h, k, .. } = self.size;
        let [c, k] =
            [(c, self.heads[0]), (k, self.heads[1])].map(|(size, heads)| heads.unwrap_or(size));
        let mut cuts = vec![Cut { n: workers, ..Cut::NONE }];
        let halves = std::iter::successors(Some(workers), |&it| (it > 1).then_some(it / 2));
        for (halved, tiles) in halves.enumerate() {
            // On fewer workers, only the two extremes.
            let samples = (1..=tiles.min(n)).filter(|&it| tiles % it == 0);
            let (least, most) = (1, samples.clone().max().unwrap_or(1));
            for n in samples.filter(|&it| halved == 0 || it == least || it == most) {
                let (rest, by_sample) = (tiles / n, Cut { n, ..Cut::NONE });
                let spatial = if self.is_image { h / 2 } else { 1 };
                let ways = [
                    (c, Cut { c: rest, ..by_sample }),
                    (k, Cut { k: rest, ..by_sample }),
                    (spatial, Cut { h: rest, ..by_sample }),
                ];
                for (room, cut) in ways {
                    if rest <= room && !cuts.contains(&cut) {
                        cuts.push(cut);
                    }
                }
            }
        }
        cuts
    }
}

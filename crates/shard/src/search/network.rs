//! A program as the search sees it: the layers that have weights, and the tensors between them.
//!
//! Every other op follows the layer that feeds it, as it does in splitting, and its cost counts
//! towards that layer's.

use std::cmp::Reverse;

use shardwise_graph::ValueId;
use shardwise_graph::ops::Role;

use super::layer::Layer;
use crate::split::{Factor, Prepared};

/// A tensor that lies as one layer leaves it, and is needed as another reads or leaves its own. An
/// end that is `None` is split by sample.
pub(super) struct Edge {
    pub from: Option<usize>,
    pub to: Option<usize>,
    /// Whether it is the operand of `to`, as opposed to being combined with its result.
    pub is_operand: bool,
    pub bytes: f64,
    pub has_gradient: bool,
    /// Whether some op on the way needs all the channels of `from`, or all the rows of its images.
    pub loses_channels: bool,
    pub loses_rows: bool,
}

pub(super) struct Network {
    pub layers: Vec<Layer>,
    pub edges: Vec<Edge>,
}

/// The layer whose sharding a value follows.
#[derive(Clone, Copy)]
struct Upstream {
    layer: Option<usize>,
    has_gradient: bool,
    /// What that layer's channels and its images' rows are in the value, while they can still be cut.
    channels: Option<Factor>,
    rows: Option<Factor>,
}

impl Upstream {
    const BY_SAMPLE: Self = Self { layer: None, has_gradient: true, channels: None, rows: None };
}

impl Network {
    pub fn of(prepared: &Prepared) -> Self {
        let program = &prepared.program;
        let mut network = Self { layers: Vec::new(), edges: Vec::new() };
        let input = Upstream { has_gradient: false, ..Upstream::BY_SAMPLE };
        let mut upstream = vec![input; program.values.len()];
        let forward = program.nodes.iter().take_while(|node| !node.is_backward());
        for (index, node) in forward.enumerate() {
            let data = (0..node.inputs.len()).filter(|&it| prepared.is_data(node.inputs[it]));
            let largest = data.min_by_key(|&it| Reverse(program.ty(node.inputs[it]).elements()));
            let Some(operand) = largest else { continue };
            let found = network.add(prepared, index, operand, &upstream);
            node.outputs.iter().for_each(|output| upstream[output.0] = found);
        }
        for (node, role) in program.nodes.iter().zip(&prepared.roles) {
            let &Role::Update { state } = role else { continue };
            let updated = network.layers.iter_mut().find(|it| it.weight == node.inputs[state]);
            updated.into_iter().for_each(|layer| layer.copies = node.outputs.len());
        }
        network
    }

    /// Adds a node whose main operand is `operand`, and returns what its results follow.
    fn add(
        &mut self,
        prepared: &Prepared,
        index: usize,
        operand: usize,
        upstream: &[Upstream],
    ) -> Upstream {
        let (program, node) = (&prepared.program, &prepared.program.nodes[index]);
        let (main, before) = (node.inputs[operand], upstream[node.inputs[operand].0]);
        let edge = |value: ValueId, to, is_operand| {
            let Upstream { layer: from, has_gradient, channels, rows } = upstream[value.0];
            let (loses_channels, loses_rows) = (channels.is_none(), rows.is_none());
            let bytes = program.ty(value).bytes() as f64;
            Edge { from, to, is_operand, bytes, has_gradient, loses_channels, loses_rows }
        };
        if let Some(layer) = Layer::of(prepared, index, operand) {
            let (number, space) = (Some(self.layers.len()), &prepared.spaces[index]);
            let in_result = |letter| {
                let axis = prepared.axis(index, letter);
                let units = prepared.heads(index, axis).or(space.size(axis).map(Factor::whole))?;
                space.place(space.output(0), axis, units)
            };
            let (channels, rows) =
                (in_result(if layer.writes_k { 'k' } else { 'c' }), in_result('h'));
            self.edges.push(edge(main, number, true));
            self.layers.push(layer);
            return Upstream { layer: number, has_gradient: true, channels, rows };
        }

        let carry = |factor: Option<Factor>| prepared.carry(index, operand, factor?);
        let shape = &program.ty(node.outputs[0]).shape;
        // Rows that are merged with another dimension would travel as a great many small boxes.
        let is_dim =
            |rows: &Factor| (0..shape.len()).any(|dim| Factor::of_dim(shape, dim) == *rows);
        let (channels, rows) = (carry(before.channels), carry(before.rows).filter(is_dim));
        let mut after = Upstream { channels, rows, ..before };

        let batches = || {
            let has_samples =
                |&it: &ValueId| prepared.is_data(it) && prepared.samples(it).is_some();
            node.inputs.iter().copied().filter(has_samples)
        };
        let mut others = batches().filter(|it| upstream[it.0].layer != before.layer).peekable();
        if others.peek().is_some() && before.channels.is_some() && channels.is_none() {
            // It joins the channels of several layers, and so can follow none of them.
            self.edges.extend(batches().map(|value| edge(value, None, false)));
            after = Upstream::BY_SAMPLE;
        } else {
            self.edges.extend(others.map(|value| edge(value, before.layer, false)));
        }
        if let Some(layer) = after.layer.filter(|_| prepared.samples(main).is_some()) {
            self.layers[layer].add_follower(prepared, index, operand);
        }
        after
    }
}

//! The layers of a program, as a strategy sees them.

use std::collections::HashSet;

use shardwise_graph::Node;

use super::{AXES, Placements, Prepared};

/// A layer that a strategy can name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layer {
    /// Its name.
    pub name: String,
    /// What it does: `conv`, `linear`, `pool`, `norm`, `attention`, `embedding` or `other`.
    pub kind: &'static str,
    /// The axes along which it can be cut.
    pub axes: Vec<char>,
}

impl Prepared {
    /// The layers in the order of the forward pass. Each is what its first op with a weight is, or else its
    /// first op that makes a layer.
    pub fn layers(&self) -> Vec<Layer> {
        let mut seen = HashSet::from([""]);
        let forward = self.program.nodes.iter().enumerate().filter(|(_, node)| !node.is_backward());
        let with_weights = forward.clone().filter(|&(index, _)| self.weight(index).is_some());
        let weighted: HashSet<_> = with_weights.map(|(_, node)| &*node.origin.layer).collect();
        let layers = forward.filter_map(|(index, node)| {
            let name = &*node.origin.layer;
            if self.is_in_plain_layer(index) {
                return seen.insert(name).then(|| Layer {
                    name: name.into(),
                    kind: "other",
                    axes: vec!['n'],
                });
            }
            let kind = self.roles[index].layer()?;
            if weighted.contains(name) {
                self.weight(index)?;
            }
            let has = |&letter: &char| {
                self.spaces[index].size(self.axis(index, letter)).is_some()
                    || self.axes_of_parts(index).contains(&letter)
            };
            let axes = || AXES.into_iter().filter(has).collect();
            seen.insert(name).then(|| Layer { name: name.into(), kind, axes: axes() })
        });
        layers.collect()
    }

    /// Whether a node works on samples in a layer that has a weight, but no op of its own, such as a norm that is
    /// written from primitives. That can be placed and cut by sample, so that a stage of a pipeline can start with it.
    pub(crate) fn is_in_plain_layer(&self, index: usize) -> bool {
        let node = &self.program.nodes[index];
        !node.is_backward()
            && self.samples(node.outputs[0]).is_some()
            && self.plain_layers.contains(&node.origin.layer)
    }

    pub(super) fn find_plain_layers(&mut self) {
        let forward =
            || self.program.nodes.iter().zip(&self.roles).filter(|it| !it.0.is_backward());
        let has_weight = |node: &Node| {
            self.is_data(node.outputs[0]) && node.inputs.iter().any(|&it| self.program.is_state(it))
        };
        let mut names: HashSet<_> =
            forward().filter(|it| has_weight(it.0)).map(|it| it.0.origin.layer.clone()).collect();
        forward()
            .filter(|it| it.1.layer().is_some())
            .for_each(|it| _ = names.remove(&it.0.origin.layer));
        names.remove("");
        self.plain_layers = names;
    }

    /// The cuts in `strategy` of each node that it has decomposed. Two strategies with the same are
    /// prepared alike.
    pub(crate) fn decomposing_cuts(&self, strategy: &Placements) -> Vec<(usize, char)> {
        let cuts = self.program.nodes.iter().enumerate().filter_map(|(index, node)| {
            let axes = Some(self.axes_of_parts(index)).filter(|axes| !axes.is_empty())?;
            let placement = strategy.get(&*node.origin.layer)?;
            let decomposes = placement.cuts().any(|(axis, _)| axes.contains(&axis));
            decomposes.then(|| placement.cuts().map(move |(axis, _)| (index, axis)))
        });
        cuts.flatten().collect()
    }

    /// The axes along which a node can be cut only once it is decomposed.
    pub(crate) fn axes_of_parts(&self, index: usize) -> &'static [char] {
        self.program.nodes[index].op.composite().map_or(&[], |op| op.axes_of_parts())
    }
}

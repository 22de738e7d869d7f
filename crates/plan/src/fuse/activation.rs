//! Finds `relu(normalize(x))` that is cheaper to recompute from `x` than to store and read.
//!
//! Training keeps `x` for the backward pass anyway. Convolutions and pools apply the activation as
//! they load, and so does ReLU's gradient, which halves the memory of such a layer.

use std::collections::{HashMap, HashSet};

use shardwise_graph::fused::Norm;
use shardwise_graph::ops::{Function, Normalize};
use shardwise_graph::{Node, Program, Uses, ValueId};
use shardwise_passes::pattern::{op, value};

use crate::Backend;

#[derive(Clone, Copy)]
pub(super) struct Activation {
    pub x: ValueId,
    pub norm: Norm<ValueId>,
    /// The two nodes, if every reader recomputes the value, so that it is never stored.
    folded: Option<[usize; 2]>,
}

pub(super) struct Activations {
    all: HashMap<ValueId, Activation>,
    bases: HashSet<ValueId>,
}

impl Activations {
    pub fn find(program: &Program, uses: &Uses, backend: Backend) -> Self {
        let operands = ["x", "mean", "scale", "shift"];
        let pattern = op(Function::Relu, [op(Normalize, operands.map(value))]);
        let live = program.nodes.iter().zip(&uses.live).filter(|(_, live)| **live);
        let found = live.filter_map(|(node, _)| {
            let y = node.outputs[0];
            let found = pattern.matches(program, y).pop()?;
            let ([x, norm @ ..], nodes) = (operands.map(|it| found.value(it)), &found.nodes);
            // An `x` that nothing else reads need not be stored: an epilogue does better.
            if uses.only_reader(node.inputs[0]).is_none() || uses.only_reader(x).is_some() {
                return None;
            }
            let recomputes =
                |&reader: &usize| can_recompute(program, &program.nodes[reader], y, backend);
            let folds = !uses.is_result(y) && uses.readers(y).iter().all(recomputes);
            Some((y, Activation { x, norm, folded: folds.then_some([nodes[0], nodes[1]]) }))
        });
        let all: HashMap<_, Activation> = found.collect();
        Self { bases: all.values().map(|activation| activation.x).collect(), all }
    }

    /// Whether an activation may be recomputed from `value`, which must then be stored.
    pub fn is_base(&self, value: ValueId) -> bool {
        self.bases.contains(&value)
    }

    /// How to recompute `value`, if it is an activation.
    pub fn of(&self, value: ValueId) -> Option<Activation> {
        self.all.get(&value).copied()
    }

    /// How to recompute `value`, if it is never stored.
    pub fn folded(&self, value: ValueId) -> Option<Activation> {
        self.of(value).filter(|activation| activation.folded.is_some())
    }

    pub fn folded_nodes(&self) -> impl Iterator<Item = usize> {
        self.all.values().filter_map(|activation| activation.folded).flatten()
    }
}

fn can_recompute(program: &Program, reader: &Node, y: ValueId, backend: Backend) -> bool {
    let (first, others) = (reader.inputs[0], &reader.inputs[1..]);
    if first == y {
        !others.contains(&y) && backend.support(program, reader).is_some_and(|it| it.activation)
    } else {
        reader.op == Function::Gate.into() && program.ty(first).shape == program.ty(y).shape
    }
}

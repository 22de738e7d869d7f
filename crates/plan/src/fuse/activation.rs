//! Finds `relu(normalize(x))` that is cheaper to recompute from `x` than to store and read.
//!
//! Training keeps `x` for the backward pass anyway. Convolutions and pools apply the activation as
//! they load, and so does ReLU's gradient, which halves the memory of such a layer.

use std::collections::{HashMap, HashSet};

use shardwise_graph::fused::Norm;
use shardwise_graph::ops::{Binary, Op, Pass, Unary};
use shardwise_graph::{Node, Program, ValueId};

use super::uses::Uses;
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
        let found = program.nodes.iter().enumerate().filter_map(|(index, node)| {
            let (Op::Normalize(_), &[x, mean, scale, shift]) = (&node.op, &node.inputs[..]) else {
                return None;
            };
            let relu = uses.only_reader(node.outputs[0])?;
            // An `x` that nothing else reads need not be stored: an epilogue does better.
            if program.nodes[relu].op != Op::Unary(Unary::Relu) || uses.only_reader(x).is_some() {
                return None;
            }
            let y = program.nodes[relu].outputs[0];
            let recomputes =
                |&reader: &usize| can_recompute(program, &program.nodes[reader], y, backend);
            let folds = !uses.is_result(y) && uses.readers(y).iter().all(recomputes);
            Some((
                y,
                Activation {
                    x,
                    norm: [mean, scale, shift],
                    folded: folds.then_some([index, relu]),
                },
            ))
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
    match (&reader.op, &reader.inputs[..]) {
        (Op::Pool(_), _) => true,
        (Op::Conv(conv), &[_, second]) if backend.activates_convolutions => {
            second != y && !matches!(conv.pass, Pass::InputGradient { .. })
        }
        (Op::Binary(Binary::Gate), &[first, _]) => first != y && program.ty(first) == program.ty(y),
        _ => false,
    }
}

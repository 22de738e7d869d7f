//! Groups a program's nodes into units that each pass over memory once.

mod activation;
mod epilogue;
mod formula;
mod uses;

use shardwise_graph::fused::{Access, Fused, Head};
use shardwise_graph::ops::Op;
use shardwise_graph::{Program, ValueId};

use self::activation::Activations;
pub(crate) use self::uses::Uses;
use crate::{Backend, Step};

/// What has become of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    /// Nothing yet.
    Open,
    /// It feeds a unit that starts earlier, so it must not join a unit that could depend on that.
    Hoisted,
    /// It is part of the unit that starts at this node.
    Joined(usize),
    /// It does not run: nothing needs it, or its readers compute it themselves.
    Gone,
}

struct Fuser<'a> {
    program: &'a Program,
    uses: Uses,
    activations: Activations,
    fates: Vec<Fate>,
    /// The unit that starts at each node.
    units: Vec<Option<Fused<ValueId>>>,
}

/// The steps of `program`, each after those that it reads from.
pub(crate) fn fuse(program: &Program, backend: Backend) -> Vec<Step<ValueId>> {
    let uses = Uses::of(program);
    let activations = Activations::find(program, &uses, backend);
    let mut fates: Vec<_> =
        uses.live.iter().map(|&live| if live { Fate::Open } else { Fate::Gone }).collect();
    activations.folded_nodes().for_each(|node| fates[node] = Fate::Gone);
    let units = vec![None; program.nodes.len()];
    let mut fuser = Fuser { program, uses, activations, fates, units };
    for node in 0..program.nodes.len() {
        if fuser.fates[node] == Fate::Open {
            fuser.start_epilogue(node);
        }
    }
    for (index, node) in program.nodes.iter().enumerate() {
        match (fuser.fates[index], &node.op) {
            (Fate::Joined(_) | Fate::Gone, _) | (_, Op::Source(_)) => {}
            (_, Op::Unary(_) | Op::Binary(_) | Op::Broadcast(_)) => fuser.add_formula(index),
            _ => fuser.units[index] = Some(fuser.alone(index)),
        }
    }
    fuser.into_steps()
}

impl Fuser<'_> {
    /// The unit of one node, with no epilogue.
    fn alone(&self, index: usize) -> Fused<ValueId> {
        let node = &self.program.nodes[index];
        let mut inputs = node.inputs.clone();
        let activation = self.activations.folded(inputs[0]).map(|activation| {
            inputs[0] = activation.x;
            activation.norm
        });
        let mut outputs = node.outputs.clone();
        if matches!(node.op, Op::OutputLoss(_))
            && !outputs[1..].iter().any(|&gradient| self.uses.is_needed(gradient))
        {
            outputs.truncate(1);
        }
        Fused {
            head: Head::Op(node.op.clone()),
            inputs,
            activation,
            outputs,
            shape: self.program.ty(node.outputs[0]).shape.clone(),
            stages: Vec::new(),
        }
    }

    /// Keeps the program's order, except that hoisted units move ahead of their first reader.
    fn into_steps(mut self) -> Vec<Step<ValueId>> {
        let mut writers = vec![None; self.program.values.len()];
        for (index, unit) in self.units.iter().enumerate() {
            for (value, access) in unit.iter().flat_map(Fused::accesses) {
                if access == Access::Write {
                    writers[value.0] = Some(index);
                }
            }
        }
        let mut steps = Vec::new();
        (0..self.units.len()).for_each(|index| self.emit(index, &writers, &mut steps));
        steps
    }

    fn emit(&mut self, index: usize, writers: &[Option<usize>], steps: &mut Vec<Step<ValueId>>) {
        let Some(work) = self.units[index].take() else { return };
        for (value, _) in work.accesses() {
            match writers[value.0] {
                Some(writer) => self.emit(writer, writers, steps),
                None => assert!(
                    matches!(self.program.producer(value).op, Op::Source(_)),
                    "a step reads a value that none stores"
                ),
            }
        }
        let node = &self.program.nodes[index];
        let flops = match node.op {
            Op::OutputLoss(_) => self.program.flops(node) / 3 * work.outputs.len() as u64,
            _ => self.program.flops(node),
        };
        steps.push(Step { work, origin: node.origin.clone(), flops });
    }
}

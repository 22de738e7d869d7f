//! Groups a program's nodes into units that each pass over memory once.
//!
//! First each kernel that has an epilogue takes what it can of its readers. The elementwise nodes and row
//! reductions that are left then merge into formulas, and any other node is a unit of its own.

mod activation;
mod epilogue;
mod formula_stage;
mod formulas;
mod stages;
mod terms;

use shardwise_graph::fused::{Fused, Head, Support};
use shardwise_graph::ops::Op;
use shardwise_graph::{Program, Uses, ValueId};

use self::activation::Activations;
use self::formulas::Formulas;
use crate::{Backend, Step};

/// What has become of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    /// Nothing yet.
    Open,
    /// It runs early, just before the unit that starts at this node and needs it.
    Hoisted(usize),
    /// It is part of the unit that starts at this node.
    Joined(usize),
    /// It does not run: nothing needs it, or its readers compute it themselves.
    Gone,
}

struct Fuser<'a> {
    program: &'a Program,
    backend: Backend,
    uses: Uses,
    activations: Activations,
    fates: Vec<Fate>,
    /// The unit that runs in the place of each node.
    units: Vec<Option<Fused<ValueId>>>,
    /// As in [`Steps`].
    pause: usize,
}

/// A program's steps, each after those that it reads from.
pub(crate) struct Steps {
    pub all: Vec<Step<ValueId>>,
    /// The node at which the run pauses, which may be past the last. No input from there on exists before.
    pub pause: usize,
    /// How many steps run before that. They compute all earlier nodes.
    pub before_pause: usize,
}

pub(crate) fn fuse(program: &Program, backend: Backend, pause: usize) -> Steps {
    let uses = Uses::of(program);
    let activations = Activations::find(program, &uses, backend);
    let mut fates: Vec<_> =
        uses.live.iter().map(|&live| if live { Fate::Open } else { Fate::Gone }).collect();
    activations.folded_nodes().for_each(|node| fates[node] = Fate::Gone);
    let units = vec![None; program.nodes.len()];
    let mut fuser = Fuser { program, backend, uses, activations, fates, units, pause };
    for node in 0..program.nodes.len() {
        if fuser.fates[node] == Fate::Open {
            fuser.start_epilogue(node);
        }
    }
    let order = fuser.order();
    let (early, late) = order.split_at(order.partition_point(|&it| fuser.position(it) < pause));
    fuser.fuse_the_rest(early);
    fuser.fuse_the_rest(late);
    let before_pause = early.iter().filter(|&&index| fuser.units[index].is_some()).count();
    let step = |index: usize| {
        let node = &program.nodes[index];
        let work = fuser.units[index].take()?;
        Some(Step {
            work,
            origin: node.origin.clone(),
            flops: program.flops(node),
            is_repeat: false,
        })
    };
    Steps { all: order.into_iter().filter_map(step).collect(), pause, before_pause }
}

impl Fuser<'_> {
    /// Where in the program `node` runs.
    fn position(&self, node: usize) -> usize {
        match self.fates[node] {
            Fate::Joined(head) | Fate::Hoisted(head) => head,
            Fate::Open | Fate::Gone => node,
        }
    }

    fn support(&self, node: usize) -> Option<Support> {
        self.backend.support(self.program, &self.program.nodes[node])
    }

    /// The heads of epilogues and the nodes that none took, in the order in which they run.
    fn order(&self) -> Vec<usize> {
        let runs = |&index: &usize| match self.fates[index] {
            Fate::Open | Fate::Hoisted(_) => !matches!(self.program.nodes[index].op, Op::Source(_)),
            Fate::Joined(head) => head == index,
            Fate::Gone => false,
        };
        let mut order: Vec<_> = (0..self.fates.len()).filter(runs).collect();
        order.sort_by_key(|&index| (self.position(index), self.position(index) == index));
        order
    }

    /// Gives the nodes that are in no epilogue their units.
    fn fuse_the_rest(&mut self, order: &[usize]) {
        let mut formulas = Formulas::new(self.program);
        for &index in order {
            if self.units[index].is_none() && !formulas.add(index) {
                self.units[index] = Some(self.alone(index));
            }
            for (value, _) in self.units[index].iter().flat_map(Fused::accesses) {
                formulas.require_stored(value);
            }
        }
        for group in formulas.finish() {
            let last = group.last_node();
            self.units[last] = Some(match group.is_one_reduction(self.program) {
                true => self.stage_alone(last).unwrap_or_else(|| self.alone(last)),
                false => group.unit(self.program, &self.uses),
            });
        }
    }

    /// The unit of one node, with no epilogue.
    fn alone(&self, index: usize) -> Fused<ValueId> {
        let node = &self.program.nodes[index];
        let mut inputs = node.inputs.clone();
        let activation = self.activations.folded(inputs[0]).map(|activation| {
            inputs[0] = activation.x;
            activation.norm
        });
        Fused {
            head: Head::Op(node.op.clone()),
            inputs,
            activation,
            outputs: node.outputs.clone(),
            shape: self.program.ty(node.outputs[0]).shape.clone(),
            stages: Vec::new(),
        }
    }
}

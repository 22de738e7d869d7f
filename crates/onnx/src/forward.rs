//! A forward pass whose batch size and length are free.
//!
//! A graph's shapes are fixed. So the pass is recorded at several sizes, and each number that differs
//! between the recordings is solved as a [`Size`]. The lengths are the longest that the model takes,
//! since it may leave out of a short text what only a long one needs, such as a sliding window's mask.

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{Expr, Graph, Node, Program, Uses};
use shardwise_passes::decompose;

use crate::size::Size;
use crate::translate::has_rule;
use crate::{Error, Result};

/// Two neighbours that decide each size, and one that checks it. A graph leaves out a broadcast to 1.
const BATCH_SIZES: [usize; 3] = [11, 12, 17];

/// A model's forward pass, for [`Builder::forward`](crate::Builder::forward).
#[derive(Debug)]
pub struct Forward {
    /// Each with its batch size and length. All have the same nodes.
    recordings: Vec<([usize; 2], Program)>,
}

impl Forward {
    /// Records `model`, which gives its result for a batch size and a length. It takes up to `longest`
    /// tokens, or 0 if it has no length.
    pub fn record(
        longest: usize,
        mut model: impl FnMut(&Graph, [usize; 2]) -> Expr,
    ) -> Result<Self> {
        let mut at = |longest| Self::record_up_to(longest, &mut model);
        let attempt = at(longest);
        // A window that is one or two tokens short of the context has its mask in only some of the
        // recordings. The model then loses those tokens.
        match attempt {
            Err(Error::NotFree(_)) if longest > 2 => {
                at(longest - 1).or_else(|_| at(longest - 2)).or(attempt)
            }
            _ => attempt,
        }
    }

    fn record_up_to(
        longest: usize,
        model: &mut dyn FnMut(&Graph, [usize; 2]) -> Expr,
    ) -> Result<Self> {
        let mut record = |sizes: [usize; 2]| -> Result<_> {
            let graph = Graph::new();
            graph.output("result", &model(&graph, sizes));
            let lacks_rule = |program: &Program, node: &Node| !has_rule(program, node);
            Ok((sizes, decompose(graph.take()?, lacks_rule)?))
        };
        let [n, next, other] = BATCH_SIZES;
        let shortest = longest.min(1);
        let [t, shorter, shortest_near] =
            [0, 1, 2].map(|less| longest.saturating_sub(less).max(shortest));
        let first = record([n, t])?;
        if let Some(&(state, _)) = first.1.assignments.first() {
            let layer = &first.1.producer(state).origin.layer;
            return Err(Error::NoRule(format!("a state that changes, as in `{layer}`,")));
        }
        let mut recordings = vec![first];
        for sizes in [[next, t], [n, shorter], [next, shorter], [other, shortest_near]] {
            let recording = record(sizes)?;
            check_alike(&recordings[0].1, &recording.1)?;
            recordings.push(recording);
        }
        // A length far from the others is a better check, where it has the same nodes.
        let far = record([other, (longest / 3).max(shortest)])?;
        if check_alike(&recordings[0].1, &far.1).is_ok() {
            recordings.push(far);
        }
        Ok(Self { recordings })
    }

    /// The most tokens that it takes, or 0 if it has no length.
    pub fn longest(&self) -> usize {
        self.recordings[0].0[1]
    }

    /// The recording that stands for all.
    pub(crate) fn program(&self) -> &Program {
        &self.recordings[0].1
    }

    pub(crate) fn programs(&self) -> impl Iterator<Item = &Program> {
        self.recordings.iter().map(|(_, program)| program)
    }

    /// What `measure` finds in each recording, as one size.
    pub(crate) fn solve(&self, measure: impl Fn(&Program) -> Option<i64>) -> Option<Size> {
        let samples = self.recordings.iter().map(|(at, program)| Some((*at, measure(program)?)));
        Size::solve(&samples.collect::<Option<Vec<_>>>()?)
    }

    /// The shape of each value. One that no result needs has none.
    pub(crate) fn shapes(&self) -> Result<Vec<Vec<Size>>> {
        let (program, live) = (self.program(), Uses::live_nodes(self.program()));
        let shapes = program.values.iter().enumerate().map(|(id, value)| {
            let axes = 0..if live[value.node] { value.ty.shape.len() } else { 0 };
            let sizes = axes.map(|axis| self.solve(|it| Some(it.values[id].ty.shape[axis] as i64)));
            sizes.collect::<Option<_>>().ok_or_else(|| Error::not_free(&program.nodes[value.node]))
        });
        shapes.collect()
    }
}

/// Refuses recordings that differ in more than sizes and the values of constants.
fn check_alike(first: &Program, second: &Program) -> Result<()> {
    let kind = |program: &Program, node: &Node| {
        let ty = program.ty(node.outputs[0]);
        (ty.dtype, ty.shape.len())
    };
    for (a, b) in first.nodes.iter().zip(&second.nodes) {
        let are_alike = a.inputs == b.inputs
            && a.outputs == b.outputs
            && kind(first, a) == kind(second, b)
            && differ_only_in_sizes(&a.op, &b.op);
        if !are_alike {
            return Err(Error::not_free(a));
        }
    }
    match first.nodes.len() == second.nodes.len() && first.outputs == second.outputs {
        true => Ok(()),
        false => Err(Error::NotFree("the number of ops".into())),
    }
}

fn differ_only_in_sizes(first: &Op, second: &Op) -> bool {
    use Source::{Constant, Input};
    match (first, second) {
        (Op::Source(Input { name: a, .. }), Op::Source(Input { name: b, .. })) => a == b,
        (Op::Slice(a), Op::Slice(b)) => (a.axis, a.step) == (b.axis, b.step),
        (Op::Pad(a), Op::Pad(b)) => {
            (a.axis, a.step, a.value.to_bits()) == (b.axis, b.step, b.value.to_bits())
        }
        (Op::ScatterAdd(a), Op::ScatterAdd(b)) => {
            (a.batch_axes, a.first) == (b.batch_axes, b.first)
        }
        (Op::Source(Constant { .. }), Op::Source(Constant { .. }))
        | (Op::Reshape(_), Op::Reshape(_))
        | (Op::Broadcast(_), Op::Broadcast(_))
        | (Op::Uniform(_), Op::Uniform(_))
        | (Op::CheckIndex(_), Op::CheckIndex(_)) => true,
        _ => first == second,
    }
}

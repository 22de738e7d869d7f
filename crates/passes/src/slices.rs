//! Computes only the rows that a slice keeps.
//!
//! A BERT or a vision transformer classifies by its first token. So in its last layer, all that comes after the
//! attention is needed for that token alone.

use shardwise_graph::axes::Dim;
use shardwise_graph::ops::{Op, Role, Slice};
use shardwise_graph::{Node, Program};

use crate::Rewritten;
use crate::rewrite::rewrite;

/// What a value's readers need of it.
#[derive(Clone, PartialEq)]
enum Demand {
    Nothing,
    Part(Slice),
    All,
}

/// Moves each slice that drops most rows of a value ahead of the ops that make it row by row, as long as
/// nothing else needs those rows.
pub fn hoist_slices(program: &Program) -> Rewritten {
    let mut demands = vec![Demand::Nothing; program.values.len()];
    program.results().for_each(|result| demands[result.0] = Demand::All);
    // For each value of which only a part is computed, the parts of its operands that this takes.
    let mut partial = vec![None; program.values.len()];
    for node in program.nodes.iter().rev() {
        if node.outputs.iter().all(|output| demands[output.0] == Demand::Nothing) {
            continue;
        }
        let result = node.outputs[0].0;
        if let Demand::Part(part) = &demands[result] {
            partial[result] = parts_of_operands(program, node, part);
        }
        let wanted = match (&node.op, &partial[result]) {
            (Op::Slice(slice), _) if drops_most_rows(program, node, slice) => {
                vec![Some(slice.clone())]
            }
            (_, parts) => parts.clone().unwrap_or_else(|| vec![None; node.inputs.len()]),
        };
        for (input, part) in node.inputs.iter().zip(wanted) {
            let (known, own) = (&mut demands[input.0], part.map_or(Demand::All, Demand::Part));
            *known = if *known == Demand::Nothing || *known == own { own } else { Demand::All };
        }
    }
    rewrite(program, |new, node| match &partial[node.outputs[0].0] {
        Some(parts) => {
            let operands = node.inputs.iter().zip(parts).map(|(&input, part)| match part {
                Some(part) if partial[input.0].is_none() => {
                    new.record(part.clone().into(), &[new.value(input)]).remove(0)
                }
                _ => new.value(input),
            });
            new.record(node.op.clone(), &operands.collect::<Vec<_>>())
        }
        // The slice itself has nothing left to do.
        None if node.inputs.iter().any(|input| partial[input.0].is_some()) => new.operands(node),
        None => new.copy(node),
    })
}

/// Slicing the operands copies them, which a slice that keeps much would not repay.
fn drops_most_rows(program: &Program, node: &Node, slice: &Slice) -> bool {
    let [whole, part] = [node.inputs[0], node.outputs[0]].map(|it| program.ty(it));
    slice.axis + 1 < whole.shape.len() && 2 * part.elements() <= whole.elements()
}

/// The part of each operand from which the same op makes `part` of its result, if there are such.
fn parts_of_operands(program: &Program, node: &Node, part: &Slice) -> Option<Vec<Option<Slice>>> {
    // The others hold their sizes, as a broadcast does, or depend on positions.
    let takes_any_rows = matches!(node.op, Op::Function(_))
        || matches!(program.role(node), Role::Product(_) | Role::SampleNorm);
    let axes = program.axes(node).filter(|_| takes_any_rows && node.outputs.len() == 1)?;
    let along @ Dim::Axis(_) = axes.outputs[0][part.axis] else { return None };
    let of_operand = |dims: &Vec<Dim>| {
        dims.iter().position(|&dim| dim == along).map(|axis| Slice { axis, ..part.clone() })
    };
    Some(axes.inputs.iter().map(of_operand).collect())
}

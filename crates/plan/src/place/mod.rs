//! Gives every tensor its place: first which tensors share a buffer, then where each buffer lies.

pub(crate) mod arena;
pub(crate) mod concats;
mod sharing;

use shardwise_graph::formula::Formula;
use shardwise_graph::fused::{Fused, Head};
use shardwise_graph::ops::{Op, Rounding, Source};
use shardwise_graph::{Origin, Program, TensorType, ValueId};

use self::arena::Lifetime;
use self::sharing::Sharing;
use crate::fuse::Steps;
use crate::{Input, Memory, Plan, Slot, Step};

/// The plan, and how many of its steps come before the pause.
pub(crate) fn place(
    program: &Program,
    steps: Steps,
    overlap: usize,
    lay_out: arena::LayOut,
) -> (Plan, usize) {
    let Steps { all: mut steps, pause, mut before_pause } = steps;
    let mut types: Vec<_> = program.values.iter().map(|value| value.ty.clone()).collect();
    // A result that merely names a state would change when that state is assigned, and one that names a
    // constant would not be in the arena.
    let mut settled = |mut value: ValueId| {
        if is_outside_arena(program, value) {
            let is_early = program.values[value.0].node < pause;
            types.push(types[value.0].clone());
            let place = if is_early { before_pause } else { steps.len() };
            steps.insert(place, copy(&types, value, ValueId(types.len() - 1)));
            before_pause += usize::from(is_early);
            value = ValueId(types.len() - 1);
        }
        value
    };
    let outputs: Vec<_> =
        program.outputs.iter().map(|(name, value)| (name, settled(*value))).collect();
    let assignments: Vec<_> =
        program.assignments.iter().map(|&(state, next)| (state, settled(next))).collect();
    let results =
        outputs.iter().map(|output| output.1).chain(assignments.iter().map(|pair| pair.1));

    let mut sharing = Sharing::new(program, &types, &steps, results);
    let needed = sharing.share(&steps, &assignments);
    let mut lifetimes = sharing.lifetimes(&steps);
    let kept_before_pause = needed[..before_pause].iter().filter(|&&it| it).count();
    let mut needed = needed.into_iter();
    steps.retain(|_| needed.next() == Some(true));
    for &(state, next) in &assignments {
        if sharing.view(next).buffer != state {
            steps.push(copy(&types, next, state));
        }
    }

    let mut plan = Plan {
        steps: Vec::new(),
        arena_bytes: 0,
        inputs: Vec::new(),
        outputs: Vec::new(),
        states: Vec::new(),
        constants: Vec::new(),
    };
    let mut memories = vec![Memory::Arena; types.len()];
    let mut inputs = Vec::new();
    for (index, node) in program.nodes.iter().enumerate() {
        let (Op::Source(source), value) = (&node.op, node.outputs[0]) else { continue };
        let lifetime = lifetimes[value.0].take();
        match source {
            Source::Input { name, classes, .. } => {
                let first = if index < pause { 0 } else { before_pause };
                let last = lifetime.map_or(first, |lifetime| lifetime.last);
                lifetimes[value.0] = Some(Lifetime { bytes: types[value.0].bytes(), first, last });
                inputs.push((name, value, *classes));
            }
            Source::State { name, .. } => {
                memories[value.0] = Memory::State(plan.states.len());
                plan.states.push((name.clone(), types[value.0].clone()));
            }
            Source::Constant { bits, .. } if lifetime.is_some() => {
                memories[value.0] = Memory::Constant(plan.constants.len());
                plan.constants.push(bits.clone());
            }
            Source::Constant { .. } => {}
        }
    }
    lifetimes.iter_mut().flatten().for_each(|it| it.last = it.last.saturating_add(overlap));
    let (offsets, arena_bytes) = lay_out(&lifetimes);

    let slot = |value: ValueId| {
        let (view, ty) = (sharing.view(value), types[value.0].clone());
        let offset = offsets[view.buffer.0] + view.start * ty.dtype.size();
        Slot { ty, memory: memories[view.buffer.0], offset, pitch: view.pitch }
    };
    let placed = |step: Step<ValueId>| Step {
        work: step.work.map(|&value, _| slot(value)),
        origin: step.origin,
        flops: step.flops,
        is_repeat: step.is_repeat,
    };
    plan.arena_bytes = arena_bytes;
    plan.steps = steps.into_iter().map(placed).collect();
    plan.outputs = outputs.into_iter().map(|(name, value)| (name.clone(), slot(value))).collect();
    plan.inputs = (inputs.into_iter())
        .map(|(name, value, classes)| Input { name: name.clone(), slot: slot(value), classes })
        .collect();
    (plan, kept_before_pause)
}

fn is_outside_arena(program: &Program, mut value: ValueId) -> bool {
    while program.producer(value).op.rules().rounding() == Rounding::View {
        value = program.producer(value).inputs[0];
    }
    matches!(program.producer(value).op, Op::Source(Source::State { .. } | Source::Constant { .. }))
}

fn copy(types: &[TensorType], from: ValueId, to: ValueId) -> Step<ValueId> {
    let work = Fused {
        head: Head::Formula(Formula::copy()),
        inputs: vec![from],
        activation: None,
        outputs: vec![to],
        shape: types[from.0].shape.clone(),
        stages: Vec::new(),
    };
    Step { work, origin: Origin::default(), flops: 0, is_repeat: false }
}

//! The one order of tasks that all workers follow, before sums are put in buckets.
//!
//! Micro-batches go through a pipeline in *ticks*. Each starts one tick after the one before, and takes a tick for
//! each run of layers that lies on the same workers, forward or backward. Within a tick the later micro-batches come
//! first. So a worker alternates forward and backward passes, as in Narayanan et al., "PipeDream" (2019), and each of
//! its transfers has one of those to hide behind. Nothing waits for the gradients of weights, so they come last in the
//! tick in which their micro-batch ends, and fill the time in which the pipeline drains: Qi et al., "Zero Bubble Pipeline
//! Parallelism" (2024).

use std::cmp::Reverse;

use super::flow::Flow;
use super::forms::Work;
use super::tiling::Tiling;

/// How many weights are gathered ahead of their use, forward and backward. The second covers a block of a
/// transformer, whose forward pass can then be repeated.
const GATHERED_AHEAD: [usize; 2] = [1, 8];

pub(super) fn sequence(flow: &Flow) -> Vec<usize> {
    let mut sequence =
        Sequence { flow, is_placed: vec![false; flow.tasks.len()], tasks: Vec::new() };
    flow.first_sums.iter().for_each(|&task| sequence.add(task));
    if flow.prepared.is_unrolled() {
        // Any worker may hold samples that another starts on, so these leave before it is busy.
        let brings_input = |&it: &usize| {
            flow.moves(it)
                && flow.is_free[flow.makers[flow.tasks[it].operands[0]]]
                && !flow.is_state(flow.tasks[it].operands[0])
        };
        (0..flow.tasks.len()).filter(brings_input).for_each(|task| sequence.add(task));
        by_tick(flow).into_iter().for_each(|task| sequence.add(task));
    }
    (0..flow.tasks.len()).for_each(|task| sequence.add(task));
    gather_ahead(flow, sequence.tasks)
}

struct Sequence<'a> {
    flow: &'a Flow<'a>,
    is_placed: Vec<bool>,
    tasks: Vec<usize>,
}

impl Sequence<'_> {
    /// Adds a task, after whatever it still lacks.
    fn add(&mut self, task: usize) {
        let (flow, mut open) = (self.flow, vec![task]);
        while let Some(&task) = open.last() {
            let mut makers = flow.tasks[task].operands.iter().map(|&form| flow.makers[form]);
            match makers.find(|&it| !self.is_placed[it]) {
                Some(maker) => open.push(maker),
                None => self.push(open.pop().expect("there is one")),
            }
        }
    }

    /// Appends a task, and right behind it the transfers of its results that need not wait for their readers.
    fn push(&mut self, task: usize) {
        if std::mem::replace(&mut self.is_placed[task], true) {
            return;
        }
        self.tasks.push(task);
        let flow = self.flow;
        for &reader in flow.tasks[task].results.iter().flat_map(|&form| &flow.readers[form]) {
            let is_sum =
                matches!(flow.tasks[reader].work, Work::AllReduce { .. } | Work::AsPartial { .. });
            if is_sum || (flow.is_in_background(reader) && !flow.is_free[task]) {
                self.push(reader);
            }
        }
    }
}

/// The tasks that compute for a micro-batch, in the order of the pipeline.
fn by_tick(flow: &Flow) -> Vec<usize> {
    let (mut ways, mut keys) = (Vec::<Way>::new(), Vec::new());
    for (index, task) in flow.tasks.iter().enumerate() {
        let Work::Compute { node, tiling } = &task.work else { continue };
        let Some(part) = flow.prepared.micro_batch(*node) else { continue };
        ways.resize(ways.len().max(part + 1), Way::default());
        let (way, role) = (&mut ways[part], flow.prepared.roles[*node]);
        let has_moved =
            !flow.is_free[index] && way.tiling.is_some_and(|it| it.is_apart_from(tiling));
        if has_moved || role.layer().is_some() {
            (way.tiling, way.moves) = (Some(tiling), way.moves + usize::from(has_moved));
        }
        if role.contraction().is_some() {
            way.last_product = way.moves;
        }
        // What is cheap runs when a reader needs it.
        if !flow.is_free[index] {
            keys.push((part, way.moves, index));
        }
    }
    keys.sort_by_cached_key(|&(part, moves, index)| {
        let can_wait = ways[part].moves > 0 && !flow.is_urgent(index);
        let moves = if can_wait { moves.max(ways[part].last_product) } else { moves };
        (part + moves, Reverse(part), can_wait, index)
    });
    keys.into_iter().map(|(.., index)| index).collect()
}

/// A micro-batch's way so far.
#[derive(Clone, Default)]
struct Way<'a> {
    /// That of the workers that it is on.
    tiling: Option<&'a Tiling>,
    /// How often it has moved to other workers, and how often before its last product.
    moves: usize,
    last_product: usize,
}

/// Moves each gathering of a weight to where an earlier one was.
fn gather_ahead(flow: &Flow, tasks: Vec<usize>) -> Vec<usize> {
    let gathers: Vec<_> = (0..tasks.len()).filter(|&at| flow.is_gather(tasks[at])).collect();
    let mut places: Vec<_> = (0..tasks.len()).collect();
    let is_backward = |at: usize| {
        let reader = tasks[at..].iter().find_map(|&it| match flow.tasks[it].work {
            Work::Compute { node, .. } if flow.prepared.roles[node].layer().is_some() => Some(node),
            _ => None,
        });
        reader.is_some_and(|it| flow.prepared.program.nodes[it].is_backward())
    };
    // None moves out of its pass, as memory is shortest between the two.
    for pass in gathers.chunk_by(|&a, &b| is_backward(a) == is_backward(b)) {
        let ahead = GATHERED_AHEAD[usize::from(is_backward(pass[0]))];
        (0..pass.len())
            .for_each(|number| places[pass[number]] = pass[number.saturating_sub(ahead)]);
    }
    // A state's own task has no operands, and so can come first.
    let is_source = |task: usize| !gathers.is_empty() && flow.tasks[task].operands.is_empty();
    let mut all: Vec<_> = (0..tasks.len()).collect();
    all.sort_by_key(|&at| (!is_source(tasks[at]), places[at]));
    all.into_iter().map(|at| tasks[at]).collect()
}

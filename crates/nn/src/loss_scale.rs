//! Dynamic loss scaling, which keeps gradients within f16's range (Micikevicius et al., "Mixed
//! precision training", 2017).
//!
//! It lives in states of the graph, so a GPU never waits for the host to decide, and a checkpoint
//! holds it as it does the optimiser's moments.

use shardwise_graph::{Expr, Graph};

use crate::{Init, Parameter};

/// The first scale and the steps between doublings are those of PyTorch's `GradScaler`.
const FIRST: f32 = 65_536.0;
const PATIENCE: f32 = 2000.0;
/// Both are far from f32's own limits.
const LEAST: f32 = 1.0 / FIRST;
const MOST: f32 = FIRST * FIRST;

const VALUE: &str = "loss_scale.value";
const GOOD_STEPS: &str = "loss_scale.good_steps";
pub(crate) const SKIPPED_STEPS: &str = "loss_scale.skipped_steps";

/// What the loss is multiplied by: a power of two.
pub(crate) fn value(graph: &Graph) -> Expr {
    // A state starts at zero.
    let stored = graph.state(VALUE, []);
    stored.equal(&graph.scalar(0.0)) * FIRST + stored
}

/// Halves the scale after a step whose gradients were not `finite` (1 or 0), and doubles it after
/// many whose gradients were. Returns the states that this takes.
pub(crate) fn adapt(graph: &Graph, finite: &Expr) -> [Parameter; 3] {
    let [stored, good, skipped] = [VALUE, GOOD_STEPS, SKIPPED_STEPS].map(|it| graph.state(it, []));
    let streak = (&good + 1.0) * finite;
    let grows = streak.equal(&graph.scalar(PATIENCE));
    let next = value(graph) * ((finite + 1.0) * 0.5 + &grows);
    graph.assign(&stored, &next.maximum(&graph.scalar(LEAST)).minimum(&graph.scalar(MOST)));
    graph.assign(&good, &(streak * (1.0 - grows)));
    graph.assign(&skipped, &(&skipped + (1.0 - finite)));
    [VALUE, GOOD_STEPS, SKIPPED_STEPS].map(|name| Parameter::buffer(name, [], Init::ZEROS))
}

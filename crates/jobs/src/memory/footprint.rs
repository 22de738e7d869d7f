//! The memory of several plans on one engine.

use std::collections::HashMap;

use shardwise_runtime::Plan;

/// The plans share their states by name, and one arena, one scratch memory and one buffer for
/// messages, each as large as any of them needs.
#[derive(Default)]
pub(crate) struct Footprint {
    states: HashMap<String, u64>,
    /// The memory of activations and gradients.
    pub arena_bytes: u64,
    scratch_bytes: u64,
    message_bytes: u64,
    /// What the host needs for them outside the engine.
    pub beside_bytes: u64,
    /// The most operations that one of them repeats, as a share of its own, if any recomputes.
    pub repeated_share: Option<f64>,
}

impl Footprint {
    /// That of one plan.
    pub fn of(plan: &Plan) -> Self {
        let mut footprint = Self::default();
        footprint.add(plan);
        footprint
    }

    /// Counts another plan of the same engine.
    pub fn add(&mut self, plan: &Plan) {
        for (name, bytes) in plan.state_sizes() {
            self.states.insert(name.into(), bytes as u64);
        }
        let scratch = plan.memory_bytes() - plan.state_bytes() - plan.arena_bytes();
        self.arena_bytes = self.arena_bytes.max(plan.arena_bytes() as u64);
        self.scratch_bytes = self.scratch_bytes.max(scratch as u64);
        self.message_bytes = self.message_bytes.max(plan.message_bytes() as u64);
        if plan.recomputes() {
            let share = plan.repeated_flops() as f64 / plan.flops().max(1) as f64;
            self.repeated_share = Some(self.repeated_share.map_or(share, |it| it.max(share)));
        }
    }

    /// The memory of weights, the optimiser's state and kept gradients.
    pub fn state_bytes(&self) -> u64 {
        self.states.values().sum()
    }

    /// What the engine takes only once a plan has run.
    pub fn working_bytes(&self) -> u64 {
        self.arena_bytes + self.scratch_bytes + self.message_bytes
    }
}

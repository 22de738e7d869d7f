//! Spreads the optimiser's state, or the weights too, over the workers that would otherwise hold copies.
//!
//! A gradient is summed only where its part of the update runs, and the new weights are gathered: after the update,
//! or else just before each use. These are stages 2 and 3 of Rajbhandari et al., "ZeRO" (2020).

use std::collections::HashMap;

use shardwise_graph::ops::{Linearity, Role};
use shardwise_graph::{Node, ValueId};

use super::forms::{Splitter, Work};
use super::{Prepared, Shard, Sharding, Strategy};

/// A state this many times smaller than the largest stays whole, and its gradient travels in a bucket.
const SMALL: usize = 256;
/// So many weights stay gathered, which serves a layer that runs again and again.
const MOST_GATHERED: usize = 4;

/// The fewest elements of a state that is sharded.
pub(super) fn least_sharded(prepared: &Prepared) -> usize {
    prepared.program.states().map(|(_, ty)| ty.elements()).max().unwrap_or(0) / SMALL
}

/// For each value that is to be summed where its update runs, the index of that update.
pub(super) fn gradients(prepared: &Prepared, strategy: &Strategy) -> HashMap<ValueId, usize> {
    let (program, mut updates) = (&prepared.program, HashMap::new());
    // Summed over the micro-batches first, the gradients of all weights would be whole at once.
    let takes_terms = strategy.shard == Shard::Weights && prepared.is_unrolled();
    for (index, Node { inputs, outputs, .. }) in program.nodes.iter().enumerate().rev() {
        match (prepared.roles[index], updates.get(&outputs[0]).copied()) {
            (Role::Update { .. }, _) if strategy.shard != Shard::Nothing => {
                updates.insert(inputs[0], index);
            }
            (Role::Elementwise(linearity), Some(update))
                if takes_terms && linearity != Linearity::None =>
            {
                let terms = inputs.iter().filter(|&&it| program.ty(it) == program.ty(outputs[0]));
                let own = terms
                    .filter(|&&it| prepared.is_data(it) && prepared.uses.only_reader(it).is_some());
                updates.extend(own.map(|&it| (it, update)));
            }
            _ => {}
        }
    }
    updates
}

impl Splitter<'_, '_> {
    /// Where the update with this index runs, if not simply wherever its parameter lies.
    pub(super) fn update_sharding(&self, index: usize) -> Option<Sharding> {
        let Role::Update { state } = self.prepared.roles[index] else { return None };
        let (parameter, moments) = self.program.nodes[index].inputs[state..].split_first()?;
        let placed = |state: &ValueId| self.split.states.get(self.program.state_name(*state)?);
        if let Some(&form) = self.stored.get(parameter) {
            return Some(self.forms[form].sharding.clone());
        }
        let home = self.home(*parameter).or(placed(parameter))?;
        let known = moments.first().and_then(placed).cloned();
        let wanted = known.or_else(|| self.is_large(*parameter).then(|| home.scattered_as_views()));
        wanted.filter(|_| self.split.strategy.shard != Shard::Nothing)
    }

    /// Sends `value` to where its update runs at once, if it is a gradient. Clipping then reads it there too.
    pub(super) fn scatter_gradient(&mut self, value: ValueId) {
        let has_home = !self.deferred[value.0] && self.home(value).is_some();
        let update = self.gradients.get(&value).filter(|_| has_home);
        let wanted = update.and_then(|&it| self.update_sharding(it));
        if let Some(wanted) = wanted.filter(|it| !it.has_copies()) {
            self.homes[value.0] = vec![self.fetch(value, &wanted)];
        }
    }

    pub(super) fn is_large(&self, state: ValueId) -> bool {
        self.program.ty(state).elements() >= self.least_sharded.max(2)
    }

    /// Gives a sharded weight a form that is `wanted`, for now.
    pub(super) fn gather(&mut self, weight: ValueId, wanted: &Sharding) {
        let stored = self.stored[&weight];
        if self.forms[stored].sharding.serves(wanted) {
            return self.homes[weight.0].push(stored);
        }
        self.derive(Work::Route, stored, wanted.clone());
        self.gathered.push_back(weight);
        if self.gathered.len() > MOST_GATHERED {
            let oldest = self.gathered.pop_front().expect("there are several");
            if oldest != weight {
                self.forget(oldest);
            }
        }
    }

    /// Has the next reader of `value`, or of a view of it, make it anew.
    fn forget(&mut self, value: ValueId) {
        self.homes[value.0].clear();
        let (program, prepared) = (self.program, self.prepared);
        for result in prepared.uses.readers(value).iter().map(|&it| program.nodes[it].outputs[0]) {
            if self.deferred[result.0] && !self.homes[result.0].is_empty() {
                self.forget(result);
            }
        }
    }
}

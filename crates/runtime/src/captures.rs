//! Keeps the graphs of workers on GPUs in step.
//!
//! NCCL needs all workers to capture at the same moment, and to launch the graphs of one capture
//! together. No worker can tell that moment alone. Another's arena may have moved, or it may have gone
//! on to a plan for fewer samples while this one keeps its own. So captures are numbered, and before
//! each run the workers look for a number that all their plans have.

use crate::{EngineError, Team};

/// The graphs that a plan keeps: one for each mix of the other workers' plans that it has run beside.
const MOST_CAPTURES: usize = 4;
/// Fills the places of the captures that a plan lacks.
const NONE: u64 = u64::MAX;

/// One plan's graphs with their numbers, from the most recently used.
pub(crate) struct Captures<G>(Vec<(u64, G)>);

/// What a worker tells the others: its oldest capture that still stands, and its plan's captures.
type Offer = [u64; 1 + MOST_CAPTURES];

impl<G> Captures<G> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a graph, and chooses it.
    pub fn add(&mut self, number: u64, graph: G) {
        self.0.truncate(MOST_CAPTURES - 1);
        self.0.insert(0, (number, graph));
    }

    pub fn chosen(&mut self) -> &mut G {
        &mut self.0[0].1
    }

    /// Chooses a graph whose capture all of `team` have, or tells all that there is none. This worker
    /// has lost those before number `oldest`.
    pub fn agree(&mut self, team: &Team, oldest: u64) -> Result<bool, EngineError> {
        let mut own: Offer = [NONE; _];
        own[0] = oldest;
        own[1..].iter_mut().zip(&self.0).for_each(|(place, (number, _))| *place = *number);
        let (mut all, parts) = (vec![own; team.size()], vec![1; team.size()]);
        team.patiently(|world| world.all_gather(&mut all, &parts)).transpose()?;

        let oldest = all.iter().map(|offer| offer[0]).fold(oldest, u64::max);
        self.0.retain(|(number, _)| *number >= oldest);
        // A number stands for the plans that were captured together, so at most one is common.
        let is_common = |(number, _): &(u64, G)| all.iter().all(|it| it[1..].contains(number));
        let place = self.0.iter().position(is_common);
        Ok(place.map(|place| self.0[..=place].rotate_right(1)).is_some())
    }
}

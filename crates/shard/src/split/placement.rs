//! How layers are asked to split.

use std::collections::BTreeMap;

/// The axes that a strategy can name. The last varies fastest over a layer's workers.
pub const AXES: [char; 5] = ['n', 'c', 'h', 'w', 'k'];

/// The placement of each layer that has one of its own. Any other follows what feeds it where it
/// can, and is otherwise split by sample. So an empty strategy is data parallelism.
pub type Placements = BTreeMap<String, Placement>;

/// How one layer is split.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The number of parts along each of [`AXES`].
    pub parts: [usize; 5],
    /// A different worker for each tile.
    pub workers: Vec<usize>,
}

impl Placement {
    /// Each axis that is cut, with its number of parts.
    pub fn cuts(&self) -> impl Iterator<Item = (char, usize)> {
        AXES.into_iter().zip(self.parts).filter(|&(_, parts)| parts > 1)
    }
}

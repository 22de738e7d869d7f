//! The order in which a value's axes lie in the file.
//!
//! A graph's images are channels-last, and ONNX's convolutions and pools take them channels-first. So
//! a value keeps the order that its producer gave it, and is transposed only for a reader that needs
//! another. A permute just renames axes.

use shardwise_graph::ValueId;

use super::Translator;
use crate::Tensor;
use crate::builder::places;
use crate::size::Size;

/// What stands for a value.
#[derive(Clone)]
pub(super) struct Held {
    pub storage: Storage,
    /// Axis `i` of the storage is axis `order[i]` of the value.
    pub order: Vec<usize>,
}

#[derive(Clone)]
pub(super) enum Storage {
    Tensor(Tensor),
    /// A state with its shape. The file will hold it in the order that its first reader needs.
    Weight(String, Vec<usize>),
}

impl Held {
    pub fn new(tensor: Tensor, order: Vec<usize>) -> Self {
        Self { storage: Storage::Tensor(tensor), order }
    }

    /// Where the value's `axis` lies.
    pub fn place(&self, axis: usize) -> usize {
        places(&[axis], &self.order)[0]
    }
}

/// The graph's own order of so many axes.
pub(super) fn plain_order(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// The samples, the channels, and then the rest.
pub(super) fn channels_first(rank: usize) -> Vec<usize> {
    [0, rank - 1].into_iter().chain(1..rank - 1).collect()
}

impl Translator<'_> {
    /// `value` with its axes in `order`. If that has more axes, it is that of a result to which
    /// the value broadcasts.
    pub(super) fn arranged(&self, value: ValueId, order: &[usize]) -> Tensor {
        let held = self.held(value);
        let added = order.len() - held.order.len();
        let own: Vec<_> = order.iter().filter_map(|axis| axis.checked_sub(added)).collect();
        let axes = places(&own, &held.order);
        let tensor = match &held.storage {
            Storage::Tensor(tensor) => self.onnx.transpose(*tensor, &axes),
            Storage::Weight(name, shape) => self.onnx.weight(name, shape, &axes),
        };
        // Broadcasting itself adds those in front.
        let rest = order.iter().skip_while(|&&axis| axis < added).enumerate();
        let missing: Vec<_> = rest.filter(|it| *it.1 < added).map(|it| it.0).collect();
        match missing.is_empty() {
            true => tensor,
            false => self.onnx.node("Unsqueeze", &[tensor, self.onnx.integers(&missing)]),
        }
    }

    /// `value` with its axes in the graph's order.
    pub(super) fn plain(&self, value: ValueId) -> Tensor {
        self.arranged(value, &plain_order(self.shape(value).len()))
    }

    /// `value` in the order that it has.
    pub(super) fn as_held(&self, value: ValueId) -> Tensor {
        self.arranged(value, &self.held(value).order)
    }

    /// Says that `tensor` is `value` in the graph's order.
    pub(super) fn plainly(&self, value: ValueId, tensor: Tensor) -> Held {
        Held::new(tensor, plain_order(self.shape(value).len()))
    }

    /// The order in which `operands` meet for a `result`: that of the first with most of its axes.
    pub(super) fn common_order(&self, operands: &[ValueId], result: ValueId) -> Vec<usize> {
        let rank = self.shape(result).len();
        let whole = operands.iter().filter(|&&it| self.shape(it).len() == rank);
        let ones = |value| self.shape(value).iter().filter(|&&it| it == Size::fixed(1)).count();
        let largest = whole.min_by_key(|&&it| ones(it));
        largest.map_or_else(|| plain_order(rank), |&it| self.held(it).order.clone())
    }
}

//! Low-rank adapters: Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models" (2021).
//!
//! A linear layer's frozen weight `W`, which is `[out, in]`, acts as `W + scale · B · A`. Only `A`, which is
//! `[rank, in]`, and `B`, which is `[out, rank]`, train. Their names and first values are those of PEFT.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use shardwise_graph::Expr;

use crate::parameter::Tuning;
use crate::{Init, Net, Parameter};

const FACTORS: [&str; 2] = ["lora_A", "lora_B"];

/// The settings of low-rank adapters, for an [`Adaptation`](crate::Adaptation).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lora {
    /// The rank of the change to each weight.
    pub rank: usize,
    /// The change is multiplied by this over the rank.
    pub alpha: f32,
}

impl Lora {
    /// Adapters with an `alpha` of 32. As that is the same for all ranks, so is the best learning rate.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 32.0 }
    }

    fn scale(self) -> f32 {
        self.alpha / self.rank as f32
    }

    /// What the adapter of the linear layer `net` adds to its result for `x`.
    pub(crate) fn apply(self, net: &Net, x: &Expr, outputs: usize) -> Expr {
        let factor = |name, x: &Expr, outputs, init| {
            net.layer(name, |net| {
                let weight = Parameter::new("weight", [outputs, x.channels()], init);
                x.matmul(&net.declare(Parameter { tuning: Tuning::Adapter, ..weight }).transpose())
            })
        };
        let narrow = factor(FACTORS[0], x, self.rank, Init::LayerDefault) * self.scale();
        factor(FACTORS[1], &narrow, outputs, Init::ZEROS)
    }
}

impl Parameter {
    /// The names of `A` and `B`, if it is a weight that has an adapter.
    #[doc(hidden)]
    pub fn adapter(&self) -> Option<[String; 2]> {
        let Tuning::Adapted { .. } = self.tuning else { return None };
        let layer = self.name.strip_suffix("weight")?;
        Some(FACTORS.map(|factor| format!("{layer}{factor}.weight")))
    }

    /// Whether it has an adapter, and is `[in, out]`.
    #[doc(hidden)]
    pub fn is_adapted_inputs_first(&self) -> bool {
        matches!(self.tuning, Tuning::Adapted { inputs_first: true, .. })
    }

    /// Adds the change that its adapter `[a, b]` makes to `values`, which are its elements `range`.
    #[doc(hidden)]
    pub fn merge(&self, [a, b]: [&[f32]; 2], range: Range<usize>, mut values: &mut [f32]) {
        let Tuning::Adapted { lora, inputs_first } = self.tuning else { return };
        let (rank, columns) = (lora.rank, self.shape[1]);
        let swapped = inputs_first.then(|| [transposed(a, rank), transposed(b, columns)]);
        let [left, right] = swapped.as_ref().map_or([b, a], |[a, b]| [a, b]);
        let (mut start, mut change) = (range.start, Vec::new());
        while start < range.end {
            let (row, column) = (start / columns, start % columns);
            let count = (columns - column).min(range.end - start);
            // The change is summed apart, as the weight is far larger and would round each term.
            change.clear();
            change.resize(count, 0.0);
            for (&factor, line) in left[row * rank..][..rank].iter().zip(right.chunks(columns)) {
                change.iter_mut().zip(&line[column..]).for_each(|(sum, it)| *sum += factor * it);
            }
            let own = values.split_off_mut(..count).expect("there is a value for each element");
            own.iter_mut().zip(&change).for_each(|(value, it)| *value += lora.scale() * it);
            start += count;
        }
    }
}

fn transposed(matrix: &[f32], rows: usize) -> Vec<f32> {
    let columns = matrix.len() / rows;
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns).copied()).collect()
}

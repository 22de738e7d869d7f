//! A named state of a model, and how its layout differs between the graph and files.

use std::borrow::Cow;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use shardwise_graph::{DType, Expr, Graph};

use crate::{CheckpointNames, Generator, Init, Lora};

/// How a tensor in a file differs from its state in the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// Not at all.
    Plain,
    /// The graph holds `[kernel h, kernel w, in, out]`, and files `[out, in, kernel h, kernel w]`. A
    /// sequence's kernel has one axis, and a transposed convolution swaps `in` and `out` in both.
    Convolution,
    /// The graph holds a real number, and files a 64-bit integer.
    Counter,
}

/// What an [`Adaptation`](crate::Adaptation) has made of a parameter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Tuning {
    Unchanged,
    Frozen,
    /// A linear layer's frozen weight, which has an adapter.
    Adapted {
        lora: Lora,
        inputs_first: bool,
    },
    /// One of an adapter's two matrices.
    Adapter,
}

/// A named state of a model or of its optimiser: a weight, a running statistic or a moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in the engine and in files: `layer1.0.conv1.weight`.
    pub name: String,
    /// Its shape in the graph.
    pub shape: Vec<usize>,
    /// How it starts.
    pub init: Init,
    /// Whether an optimiser updates it. Clear this to freeze a layer.
    pub trainable: bool,
    /// How files hold it.
    pub layout: Layout,
    /// The type of its state, which is f32 unless it is [frozen](Self::is_frozen).
    pub dtype: DType,
    pub(crate) tuning: Tuning,
    /// Those of its model.
    pub(crate) checkpoint_names: &'static CheckpointNames,
}

impl Parameter {
    pub(crate) fn new(name: &str, shape: impl Into<Vec<usize>>, init: Init) -> Self {
        Self {
            name: name.into(),
            shape: shape.into(),
            init,
            trainable: true,
            layout: Layout::Plain,
            dtype: DType::F32,
            tuning: Tuning::Unchanged,
            checkpoint_names: &CheckpointNames::EXACT,
        }
    }

    pub(crate) fn buffer(name: &str, shape: impl Into<Vec<usize>>, init: Init) -> Self {
        Self { trainable: false, ..Self::new(name, shape, init) }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its shape in files and in PyTorch.
    pub fn file_shape(&self) -> Vec<usize> {
        match (self.layout, &self.shape[..]) {
            (Layout::Convolution, [kernel @ .., from, to]) => [&[*to, *from], kernel].concat(),
            _ => self.shape.clone(),
        }
    }

    /// Whether it belongs to `layer` or to a layer within it.
    #[doc(hidden)]
    pub fn is_in(&self, layer: &str) -> bool {
        is_in_layer(&self.name, layer)
    }

    /// Whether an [`Adaptation`](crate::Adaptation) keeps it as it is.
    pub fn is_frozen(&self) -> bool {
        matches!(self.tuning, Tuning::Frozen | Tuning::Adapted { .. })
    }

    /// Whether it is part of an adapter, and not of the model itself.
    pub fn is_adapter(&self) -> bool {
        self.tuning == Tuning::Adapter
    }

    /// Stores `values` as the `bits` of its type, which is bf16 or f16.
    #[doc(hidden)]
    pub fn narrow(&self, values: &[f32], bits: &mut [u16]) {
        match self.dtype {
            DType::F16 => bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values),
            _ => bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values),
        }
    }

    /// The reverse of [`narrow`](Self::narrow).
    #[doc(hidden)]
    pub fn widen(&self, bits: &[u16]) -> Vec<f32> {
        match self.dtype {
            DType::F16 => bits.reinterpret_cast::<f16>().to_f32_vec(),
            _ => bits.reinterpret_cast::<bf16>().to_f32_vec(),
        }
    }

    /// Its state in `graph`.
    pub fn state(&self, graph: &Graph) -> Expr {
        graph.typed_state(&self.name, &self.shape[..], self.dtype)
    }

    /// Fresh values in the graph's layout. They are drawn in PyTorch's order, so one seed gives
    /// the same tensor in both.
    pub fn initial_values(&self, generator: &mut Generator) -> Vec<f32> {
        self.to_graph_layout(self.init.values(&self.file_shape(), generator))
    }

    pub(crate) fn to_graph_layout(&self, values: Vec<f32>) -> Vec<f32> {
        match (self.layout, &self.shape[..]) {
            (Layout::Convolution, [kernel @ .., from, to]) => {
                reverse_axes(&values, [*to, *from, kernel.iter().product()])
            }
            _ => values,
        }
    }

    pub(crate) fn to_file_layout<'v>(&self, values: &'v [f32]) -> Cow<'v, [f32]> {
        match (self.layout, &self.shape[..]) {
            (Layout::Convolution, [kernel @ .., from, to]) => {
                reverse_axes(values, [kernel.iter().product(), *from, *to]).into()
            }
            _ => values.into(),
        }
    }
}

pub(crate) fn is_in_layer(name: &str, layer: &str) -> bool {
    name.strip_prefix(layer).is_some_and(|rest| rest.starts_with('.'))
}

/// Turns `[a, b, c]` into `[c, b, a]`.
fn reverse_axes(values: &[f32], [a, b, c]: [usize; 3]) -> Vec<f32> {
    // A cache line of the result at a time, fed by as many sequential reads.
    const BAND: usize = 16;
    let mut reversed = vec![0.0; values.len()];
    for first in (0..a).step_by(BAND) {
        for j in 0..b {
            for k in 0..c {
                for i in first..a.min(first + BAND) {
                    reversed[(k * b + j) * a + i] = values[(i * b + j) * c + k];
                }
            }
        }
    }
    reversed
}

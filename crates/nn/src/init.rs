//! How parameters start. Kaiming's scaling is from He et al., "Delving deep into rectifiers" (2015).

use crate::Generator;

/// Which side of a weight a Kaiming initialiser keeps the variance of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fan {
    /// The inputs of each output: the forward pass.
    In,
    /// The outputs of each input: the backward pass.
    Out,
}

/// How a tensor starts. Each gives the values of its namesake in `torch.nn.init`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// One number everywhere.
    Constant(f32),
    /// A normal distribution.
    Normal {
        /// Its mean.
        mean: f32,
        /// Its standard deviation.
        std: f32,
    },
    /// A uniform distribution.
    Uniform {
        /// The least value.
        low: f32,
        /// The bound that values stay below.
        high: f32,
    },
    /// Normal with variance `2 / fan`, for layers followed by ReLU.
    KaimingNormal(Fan),
    /// Uniform with variance `2 / fan`.
    KaimingUniform(Fan),
    /// Uniform within `±1 / √(fan in)`: how PyTorch's convolutions and linear layers start.
    LayerDefault,
}

impl Init {
    /// Zero everywhere.
    pub const ZEROS: Self = Self::Constant(0.0);
    /// One everywhere.
    pub const ONES: Self = Self::Constant(1.0);

    /// Draws a tensor of `shape`. Fans are read as in PyTorch, from `[out, in, ...]`.
    pub fn values(self, shape: &[usize], generator: &mut Generator) -> Vec<f32> {
        let count = shape.iter().product();
        let fan = |fan: Fan| {
            let others = shape.get(if fan == Fan::In { 0 } else { 1 });
            (count / others.map_or(1, |&size| size.max(1))) as f64
        };
        match self {
            Self::Constant(value) => vec![value; count],
            Self::Normal { mean, std } => generator.normal(count, mean, std),
            Self::Uniform { low, high } => generator.uniform(count, low, high),
            Self::KaimingNormal(side) => {
                generator.normal(count, 0.0, (2.0 / fan(side)).sqrt() as f32)
            }
            Self::KaimingUniform(side) => {
                Self::within((6.0 / fan(side)).sqrt()).values(shape, generator)
            }
            Self::LayerDefault => Self::layer_default(fan(Fan::In)).values(shape, generator),
        }
    }

    /// This initialiser for the bias of a weight with `fan_in`, which the bias's shape hides.
    pub(crate) fn for_bias(self, fan_in: usize) -> Self {
        if self == Self::LayerDefault { Self::layer_default(fan_in as f64) } else { self }
    }

    fn layer_default(fan_in: f64) -> Self {
        Self::within(1.0 / fan_in.sqrt())
    }

    fn within(bound: f64) -> Self {
        Self::Uniform { low: -bound as f32, high: bound as f32 }
    }
}

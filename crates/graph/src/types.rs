use std::fmt;

/// How a tensor's elements are stored. Arithmetic is f32 whatever the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// Every real value of a graph.
    F32,
    /// An activation that a mixed-precision plan chose to narrow.
    BF16,
    /// The same, as IEEE half precision.
    F16,
    /// Labels and counters.
    I32,
    /// The position of a maximum in a small pooling window.
    U8,
}

impl DType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::U8 => 1,
        }
    }
}

/// The arithmetic that a program runs in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// f32 throughout.
    #[default]
    F32,
    /// Images between layers, and sequences outside a residual stream, are stored as bf16.
    /// Convolutions and matrix products multiply bf16 operands where that is faster. Reductions,
    /// weights and optimiser state stay f32.
    Bf16,
    /// The same with f16, which has three more bits but ends at 65,504 and loses digits below
    /// 2⁻¹⁴. Training needs its loss scaled to keep gradients in that range.
    F16,
}

impl Precision {
    /// How activations are stored.
    pub const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}

/// A tensor's shape and element type.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorType {
    /// Sizes of the axes, outermost first. Empty for a scalar.
    pub shape: Vec<usize>,
    /// The element type.
    pub dtype: DType,
}

impl TensorType {
    /// A tensor of real numbers.
    pub fn f32(shape: impl Into<Vec<usize>>) -> Self {
        Self { shape: shape.into(), dtype: DType::F32 }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size in memory.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// The size of the last axis: the channels of an image.
    pub fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The product of all axes but the last: the pixels of a batch of images.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", format!("{:?}", self.dtype).to_lowercase(), self.shape)
    }
}

use std::fmt;

/// The type of a tensor's elements. Real arithmetic is f32, however its operands are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// Real numbers.
    F32,
    /// Real numbers with the range of f32 and 8 bits of precision.
    BF16,
    /// Real numbers in IEEE half precision.
    F16,
    /// Integers: labels, indices and counters.
    I32,
    /// Integers from 0 to 255. Arithmetic on them is i32.
    U8,
    /// Truth values, a byte each.
    Bool,
}

impl DType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
            Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether it holds real numbers, which alone have gradients.
    pub const fn is_real(self) -> bool {
        matches!(self, Self::F32 | Self::BF16 | Self::F16)
    }

    /// Whether it holds integers.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::U8)
    }
}

/// The arithmetic that a program runs in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// f32 throughout.
    #[default]
    F32,
    /// What lies between one convolution or matrix product and the next is stored as bf16, and they
    /// multiply bf16 operands where that is faster. Reductions, losses, weights, optimiser state and a
    /// residual stream that starts as f32 stay f32.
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

    /// The same element type in another shape.
    pub fn with_shape(&self, shape: impl Into<Vec<usize>>) -> Self {
        Self { shape: shape.into(), dtype: self.dtype }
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

//! What kind of work an op is. Splitting and its cost model go by this, and by the op's
//! [axes](crate::axes), and so hold no list of ops.

/// What kind of work an op is. The ops of a layer's gradient have that layer's role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It makes each element by itself, and is usually fused with its neighbours.
    Elementwise(Linearity),
    /// It keeps the elements and their order, so its result lies wherever its operand does.
    Reshape,
    /// Its result is some of its operand's elements, where they lie.
    View,
    /// Its result is its operand's elements in another order.
    Reorder,
    /// Its result is its operands' elements side by side, or with a filling.
    Join,
    /// Any other work that is no layer, and takes about one pass over its tensors.
    Plain,
    /// A matrix product.
    Product(Contraction),
    /// A product with the weight of an output layer, fused with the loss over its channels.
    OutputLayer(Contraction),
    /// A convolution. Each pair is `[height, width]`.
    Convolution {
        /// Its sizes.
        contraction: Contraction,
        /// The number of groups into which its channels divide.
        groups: usize,
        /// The kernel's size.
        kernel: [usize; 2],
        /// The distance between its positions.
        stride: [usize; 2],
    },
    /// It reads the rows of a table, or adds to them.
    Lookup,
    /// Attention to so many keys.
    Attention {
        /// The number of keys.
        length: usize,
    },
    /// A pool, or any other resampling of images.
    Pool,
    /// A norm that takes its own statistics within each sample, as layer norm does.
    SampleNorm,
    /// The statistics of each channel over all rows. Batch norm takes them, but so does clipping.
    Statistics,
    /// A norm by the statistics of each channel.
    ChannelNorm,
    /// It makes the next values of some states, and so runs where they lie.
    Update {
        /// The index of the first of them among its operands. Each result is the next value of one.
        state: usize,
    },
}

/// The sizes that decide how fast a product or a convolution runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contraction {
    /// The pixels or tokens that pass through the weight.
    pub rows: usize,
    /// The channels in and out.
    pub channels: [usize; 2],
}

/// In which operands an op is linear. It can work on the partial sums of those, so that workers add
/// them up later, and only once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linearity {
    /// In none.
    None,
    /// In any one of so many first operands while the others stay fixed, as a product is.
    Separate(usize),
    /// In both of its two operands together, as a sum is.
    Joint,
}

impl Role {
    /// Its sizes, if it is a product or a convolution.
    pub fn contraction(self) -> Option<Contraction> {
        use Role::*;
        match self {
            Product(contraction) | OutputLayer(contraction) | Convolution { contraction, .. } => {
                Some(contraction)
            }
            Elementwise(_)
            | Reshape
            | View
            | Reorder
            | Join
            | Plain
            | Lookup
            | Attention { .. }
            | Pool
            | SampleNorm
            | Statistics
            | ChannelNorm
            | Update { .. } => None,
        }
    }

    /// The kind of layer that it makes, in the words of strategy files.
    pub fn layer(self) -> Option<&'static str> {
        use Role::*;
        match self {
            Product(_) | OutputLayer(_) => Some("linear"),
            Convolution { .. } => Some("conv"),
            Lookup => Some("embedding"),
            Attention { .. } => Some("attention"),
            Pool => Some("pool"),
            SampleNorm | ChannelNorm => Some("norm"),
            Elementwise(_)
            | Reshape
            | View
            | Reorder
            | Join
            | Plain
            | Statistics
            | Update { .. } => None,
        }
    }

    /// In which operands it is known to be linear.
    pub fn linearity(self) -> Linearity {
        match self {
            Self::Elementwise(linearity) => linearity,
            Self::Reshape => Linearity::Separate(1),
            _ => Linearity::None,
        }
    }

    /// Whether computing it again on another worker costs less than sending its result there.
    pub fn is_cheap(self) -> bool {
        matches!(self, Self::Elementwise(_) | Self::Reshape | Self::View | Self::Reorder)
    }
}

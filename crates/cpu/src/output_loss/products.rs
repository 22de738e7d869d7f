//! The matrix products of one block of rows. All that has those rows lies in scratch memory.

use shardwise_graph::fused::{Fused, Head, Stage};
use shardwise_graph::ops::{MatMul, OutputLoss};
use shardwise_graph::{DType, TensorType};

use crate::contract::{self, Multiplier};
use crate::kernels::Target;
use crate::simd::{MAX_LANES, Simd};
use crate::work::{Scratch, Work};
use crate::{Address, Tensor};

/// What all blocks have in common.
pub(super) struct Layer<S> {
    pub target: Target<S>,
    pub op: OutputLoss,
    pub x: Tensor,
    pub weight: Tensor,
    pub dweight: Option<Tensor>,
    /// The rows of the largest block.
    pub most_rows: usize,
    /// Words from one class's logits to the next's.
    pub pitch: usize,
}

/// Where a block's logits, its rows of `x` and their gradient lie.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Places {
    pub logits: Address,
    pub x: Address,
    pub dx: Address,
}

/// The products for blocks of one size.
pub(super) struct Products {
    pub rows: usize,
    pub logits: Box<dyn Work>,
    pub dx: Option<Box<dyn Work>>,
    /// The first block's, which writes the gradient, and that of the others, which add to it.
    pub dweight: Option<[Box<dyn Work>; 2]>,
}

/// The type that the products multiply, in which the logits' gradient overwrites them.
pub(super) fn gradient_type(multiplier: Multiplier) -> DType {
    if multiplier.takes_pairs() { DType::BF16 } else { DType::F32 }
}

impl<S: Simd> Layer<S> {
    /// The words that a block of `x` or of its gradient takes.
    pub fn block_words(&self) -> usize {
        match self.op.inputs_first {
            true => self.x.ty.columns() * self.pitch,
            false => self.most_rows * self.x.ty.columns().next_multiple_of(MAX_LANES),
        }
    }

    /// A block of `x` or of its gradient, with the distances between its rows and between its channels. It is
    /// transposed if the weight is, so that each product has a form that needs no other copy.
    pub fn block(&self, rows: usize, dtype: DType, data: Address) -> (Tensor, [usize; 2]) {
        let channels = self.x.ty.columns();
        let padded = channels.next_multiple_of(MAX_LANES);
        let (shape, pitch, steps) = match self.op.inputs_first {
            true => (vec![channels, rows], self.pitch, [1, self.pitch]),
            false => (vec![rows, channels], padded, [padded, 1]),
        };
        (Tensor { ty: TensorType { shape, dtype }, data, pitch }, steps)
    }

    pub fn products(&self, rows: usize, places: Places) -> Products {
        use MatMul::{LeftTransposed, Plain, RightTransposed};
        let Target { s, multiplier, threads } = self.target;
        let product = |(form, a, b): (MatMul, &Tensor, &Tensor), result: &Tensor, adds: bool| {
            let earlier = adds.then(|| Stage::Add(result.clone(), None));
            let work = Fused {
                head: Head::Op(form.into()),
                inputs: vec![a.clone(), b.clone()],
                activation: None,
                outputs: Vec::new(),
                shape: result.ty.shape.clone(),
                stages: earlier.into_iter().chain([Stage::Store(result.clone())]).collect(),
            };
            contract::matmul(s, form, &work, multiplier, threads)
        };
        let by_class = |dtype: DType| Tensor {
            ty: TensorType { shape: vec![self.op.classes(&self.weight.ty), rows], dtype },
            data: places.logits,
            pitch: self.pitch * size_of::<f32>() / dtype.size(),
        };
        let (logits, dlogits) = (&by_class(DType::F32), &by_class(gradient_type(multiplier)));
        let (x, weight) = (&self.block(rows, self.x.ty.dtype, places.x).0, &self.weight);
        let [for_logits, for_x, for_weight] = match self.op.inputs_first {
            true => [
                (LeftTransposed, weight, x),
                (Plain, weight, dlogits),
                (RightTransposed, x, dlogits),
            ],
            false => [
                (RightTransposed, weight, x),
                (LeftTransposed, dlogits, weight),
                (Plain, dlogits, x),
            ],
        };
        let dx = self.op.gradients[0].then(|| self.block(rows, DType::F32, places.dx).0);
        Products {
            rows,
            logits: product(for_logits, logits, false),
            dx: dx.map(|dx| product(for_x, &dx, false)),
            dweight: self
                .dweight
                .as_ref()
                .map(|it| [false, true].map(|adds| product(for_weight, it, adds))),
        }
    }
}

impl Products {
    /// What the largest of them needs.
    pub fn scratch(&self) -> Scratch {
        let gradients = self.dx.iter().chain(self.dweight.iter().flatten());
        gradients.fold(self.logits.scratch(), |most, it| most.max(it.scratch()))
    }
}

use super::elementwise::broadcast_shapes;
use crate::axes::{Axes, rows};
use crate::ops::{Backward, Contraction, Gradients, Inferred, Role, Rounding, Rules};
use crate::{Expr, TensorType};

/// The matrix product of its two operands' last two axes.
///
/// The axes before those are equal in both operands, or the right operand is one matrix for all
/// rows of the left. An operand is f32 or bf16, and the result is f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatMul {
    /// a · b
    Plain,
    /// aᵀ · b
    LeftTransposed,
    /// a · bᵀ
    RightTransposed,
}

impl MatMul {
    /// The length of the sums, given the left operand's shape.
    pub fn depth(self, left: &[usize]) -> usize {
        left[left.len() - 1 - usize::from(self == Self::LeftTransposed)]
    }
}

impl Rules for MatMul {
    fn name(&self) -> &'static str {
        "matmul"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (mut a, mut b) = (inputs[0].shape.clone(), inputs[1].shape.clone());
        let (rank_a, rank_b) = (a.len(), b.len());
        match self {
            Self::Plain => {}
            Self::LeftTransposed => a.swap(rank_a - 2, rank_a - 1),
            Self::RightTransposed => b.swap(rank_b - 2, rank_b - 1),
        }
        let pairs_up = rank_b == 2 || a[..rank_a - 2] == b[..rank_b - 2];
        if !pairs_up || a[rank_a - 1] != b[rank_b - 2] {
            return Err(format!("cannot multiply {a:?} by {b:?}"));
        }
        a[rank_a - 1] = b[rank_b - 1];
        Ok(vec![TensorType::f32(a)])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (a, b, dy) = (&node.inputs[0], &node.inputs[1], node.dy());
        let product = |kind: Self, left: &Expr, right: &Expr| dy.graph.apply(kind, &[left, right]);
        // One matrix for all rows gets the sum over all rows.
        let shared = b.shape().len() == 2;
        let rows = |x: &Expr| match shared {
            true => x.reshape([x.elements() / x.channels(), x.channels()]),
            false => x.clone(),
        };
        // The left operand's comes first: a weight is then free to be updated with its own.
        let for_a = node.input(0, || match self {
            Self::Plain => product(Self::RightTransposed, dy, b),
            Self::LeftTransposed => product(Self::RightTransposed, b, dy),
            Self::RightTransposed => product(Self::Plain, dy, b),
        });
        let for_b = node.input(1, || match self {
            Self::Plain => product(Self::LeftTransposed, &rows(a), &rows(dy)),
            Self::LeftTransposed => product(Self::Plain, a, dy),
            Self::RightTransposed => product(Self::LeftTransposed, &rows(dy), &rows(a)),
        });
        Ok(vec![for_a, for_b])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Product(2)
    }

    fn role(&self, inputs: &[&TensorType], result: &TensorType) -> Role {
        // aᵀ · b is a weight's gradient, so its rows too are those of `a`.
        let channels = [inputs[0].columns(), result.columns()];
        Role::Product(Contraction { rows: inputs[0].rows(), channels })
    }

    fn flops(&self, inputs: &[&TensorType], output: &TensorType) -> u64 {
        (output.elements() as u64).saturating_mul(2 * self.depth(&inputs[0].shape) as u64)
    }

    fn axes(&self, inputs: &[&TensorType], result: &TensorType) -> Option<Axes> {
        let all = rows(result.shape.len() - 1);
        let (batch, row) = all.split_at(all.len() - 1);
        let left = match self {
            Self::LeftTransposed => format!("{batch}k{row}"),
            _ => format!("{all}k"),
        };
        let batch = if inputs[1].shape.len() > 2 { batch } else { "" };
        let matrix = if *self == Self::RightTransposed { "ck" } else { "kc" };
        Some(Axes::new([left, format!("{batch}{matrix}")], [format!("{all}c")]))
    }
}

impl Expr {
    /// The matrix product over the last two axes. The axes before them broadcast. A
    /// [`transpose`](Self::transpose) of either operand costs nothing.
    pub fn matmul(&self, other: &Expr) -> Expr {
        let (a, b) = (self.shape(), other.shape());
        if a.len() < 2 || b.len() < 2 {
            return self.graph.fail("matmul", format!("needs matrices, not {a:?} and {b:?}"));
        }
        let ((batch_a, matrix_a), (batch_b, matrix_b)) =
            (a.split_at(a.len() - 2), b.split_at(b.len() - 2));
        if !batch_b.is_empty() && batch_a != batch_b {
            let Ok(batch) = broadcast_shapes(batch_a, batch_b) else {
                return self.graph.fail("matmul", format!("cannot multiply {a:?} by {b:?}"));
            };
            let stretched = |x: &Expr, matrix: &[usize]| x.broadcast_to([&batch, matrix].concat());
            return stretched(self, matrix_a).matmul(&stretched(other, matrix_b));
        }
        // A frozen weight is multiplied as it is stored, with no copy in f32.
        let [a, b] = [self, other].map(|x| if x.dtype().is_real() { x.clone() } else { x.real() });
        self.graph.apply(MatMul::Plain, &[&a, &b])
    }
}

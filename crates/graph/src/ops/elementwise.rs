use super::{Inferred, Rules};
use crate::autodiff::{Backward, Gradients};
use crate::axes::{Axes, elements, stretched};
use crate::{Expr, TensorType};

/// A function of each element. Integers are converted, and the result is real.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    /// The element itself, with no gradient.
    Detach,
    /// −x
    Neg,
    /// |x|
    Abs,
    /// eˣ
    Exp,
    /// The natural logarithm.
    Log,
    /// √x
    Sqrt,
    /// 1 / √x
    Rsqrt,
    /// The hyperbolic tangent.
    Tanh,
    /// 1 / (1 + e⁻ˣ)
    Sigmoid,
    /// max(x, 0), keeping NaN.
    Relu,
    /// x/2 · (1 + tanh(√(2/π) · (x + 0.044715 x³)))
    Gelu,
}

/// A function of two elements, with NumPy's broadcasting. Integers are converted, and the result
/// is real.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// a + b
    Add,
    /// a − b
    Sub,
    /// a · b
    Mul,
    /// a / b
    Div,
    /// The larger, or NaN if either is.
    Max,
    /// 1 where a = b, else 0.
    Equal,
    /// 1 where a > b, else 0.
    Greater,
    /// a where b > 0, else 0: the gradient of ReLU.
    Gate,
    /// a · gelu′(b)
    GeluGradient,
}

impl Rules for Unary {
    fn name(&self) -> &'static str {
        match self {
            Self::Detach => "detach",
            Self::Neg => "neg",
            Self::Abs => "abs",
            Self::Exp => "exp",
            Self::Log => "log",
            Self::Sqrt => "sqrt",
            Self::Rsqrt => "rsqrt",
            Self::Tanh => "tanh",
            Self::Sigmoid => "sigmoid",
            Self::Relu => "relu",
            Self::Gelu => "gelu",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        Ok(vec![TensorType::f32(&inputs[0].shape[..])])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (x, y, dy) = (&node.inputs[0], &node.outputs[0], node.dy());
        Ok(vec![Some(match self {
            Self::Detach => return Ok(vec![None]),
            Self::Neg => -dy,
            Self::Abs => dy.where_positive(x) - dy.where_positive(&-x),
            Self::Exp => dy * y,
            Self::Log => dy / x,
            Self::Sqrt => dy * 0.5 / y,
            Self::Rsqrt => dy * -0.5 * y * y * y,
            Self::Tanh => dy * (1.0 - y * y),
            Self::Sigmoid => dy * y * (1.0 - y),
            Self::Relu => dy.where_positive(y),
            Self::Gelu => dy.graph.apply(Binary::GeluGradient, &[dy, x]),
        })])
    }

    fn axes(&self, inputs: &[&TensorType], result: &TensorType) -> Option<Axes> {
        Some(broadcasting(inputs, result))
    }
}

impl Rules for Binary {
    fn name(&self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Sub => "sub",
            Self::Mul => "mul",
            Self::Div => "div",
            Self::Max => "maximum",
            Self::Equal => "equal",
            Self::Greater => "greater",
            Self::Gate => "gate",
            Self::GeluGradient => "gelu gradient",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        Ok(vec![TensorType::f32(broadcast_shapes(&inputs[0].shape, &inputs[1].shape)?)])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (a, b, y, dy) = (&node.inputs[0], &node.inputs[1], &node.outputs[0], node.dy());
        // A tie shares the gradient, as in PyTorch.
        let share = |won: &Expr, lost: &Expr| dy * (won.greater(lost) + won.equal(lost) * 0.5);
        let for_a = |rule: &dyn Fn() -> Expr| node.input(0, || rule().sum_to(&a.shape()));
        let for_b = |rule: &dyn Fn() -> Expr| node.input(1, || rule().sum_to(&b.shape()));
        Ok(match self {
            Self::Add => vec![for_a(&|| dy.clone()), for_b(&|| dy.clone())],
            Self::Sub => vec![for_a(&|| dy.clone()), for_b(&|| -dy)],
            Self::Mul => vec![for_a(&|| dy * b), for_b(&|| dy * a)],
            Self::Div => vec![for_a(&|| dy / b), for_b(&|| -dy * y / b)],
            Self::Max => vec![for_a(&|| share(a, b)), for_b(&|| share(b, a))],
            Self::Gate => vec![for_a(&|| dy.where_positive(b)), None],
            Self::Equal | Self::Greater => vec![None, None],
            Self::GeluGradient => return Err("gradients cannot be differentiated again".into()),
        })
    }

    fn axes(&self, inputs: &[&TensorType], result: &TensorType) -> Option<Axes> {
        Some(broadcasting(inputs, result))
    }
}

pub(super) fn broadcasting(inputs: &[&TensorType], result: &TensorType) -> Axes {
    let operands = inputs.iter().map(|ty| stretched(&ty.shape, &result.shape));
    Axes::new(operands, [elements(result.shape.len())])
}

/// The shape that `a` and `b` both stretch to.
pub(super) fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>, String> {
    let size = |shape: &[usize], back: usize| shape.len().checked_sub(back).map_or(1, |i| shape[i]);
    (1..=a.len().max(b.len()))
        .rev()
        .map(|back| match (size(a, back), size(b, back)) {
            (1, size) | (size, 1) => Ok(size),
            (left, right) if left == right => Ok(left),
            _ => Err(format!("the shapes {a:?} and {b:?} do not broadcast")),
        })
        .collect()
}

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $method:ident => $op:ident,)*) => {
        impl Expr {
            $($(#[$doc])*
            pub fn $method(&self) -> Expr {
                self.graph.apply(Unary::$op, &[self])
            })*
        }
    };
}

unary_methods! {
    /// The same values, through which no gradient flows.
    detach => Detach,
    /// The absolute value.
    abs => Abs,
    /// The exponential.
    exp => Exp,
    /// The natural logarithm.
    log => Log,
    /// The square root.
    sqrt => Sqrt,
    /// One over the square root.
    rsqrt => Rsqrt,
    /// The hyperbolic tangent.
    tanh => Tanh,
    /// The logistic function.
    sigmoid => Sigmoid,
    /// Negative elements become zero.
    relu => Relu,
    /// The Gaussian error linear unit, in its form with tanh.
    gelu => Gelu,
}

impl Expr {
    /// Each element times itself.
    pub fn square(&self) -> Expr {
        self * self
    }

    /// The larger of each pair of elements.
    pub fn maximum(&self, other: &Expr) -> Expr {
        self.graph.apply(Binary::Max, &[self, other])
    }

    /// The smaller of each pair of elements.
    pub fn minimum(&self, other: &Expr) -> Expr {
        -(-self).maximum(&-other)
    }

    /// 1 where the elements are equal, and 0 elsewhere.
    pub fn equal(&self, other: &Expr) -> Expr {
        self.graph.apply(Binary::Equal, &[self, other])
    }

    /// 1 where this element is the greater, and 0 elsewhere.
    pub fn greater(&self, other: &Expr) -> Expr {
        self.graph.apply(Binary::Greater, &[self, other])
    }

    /// These elements where `condition` is positive, and 0 elsewhere.
    pub fn where_positive(&self, condition: &Expr) -> Expr {
        self.graph.apply(Binary::Gate, &[self, condition])
    }

    /// These elements as real numbers.
    pub(crate) fn real(&self) -> Expr {
        if self.is_real() { self.clone() } else { self.detach() }
    }
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        operators!(@pairs $op $method: (Expr, Expr), (Expr, &Expr), (&Expr, Expr), (&Expr, &Expr));
        operators!(@numbers $op $method: Expr, &Expr);
    )*};
    (@pairs $op:ident $method:ident: $(($left:ty, $right:ty)),*) => {$(
        impl std::ops::$op<$right> for $left {
            type Output = Expr;
            fn $method(self, other: $right) -> Expr {
                self.graph.apply(Binary::$op, &[&self, &other])
            }
        }
    )*};
    (@numbers $op:ident $method:ident: $($expr:ty),*) => {$(
        impl std::ops::$op<f32> for $expr {
            type Output = Expr;
            fn $method(self, number: f32) -> Expr {
                self.graph.apply(Binary::$op, &[&self, &self.graph.scalar(number)])
            }
        }

        impl std::ops::$op<$expr> for f32 {
            type Output = Expr;
            fn $method(self, expr: $expr) -> Expr {
                expr.graph.apply(Binary::$op, &[&expr.graph.scalar(self), &expr])
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for &Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        self.graph.apply(Unary::Neg, &[self])
    }
}

impl std::ops::Neg for Expr {
    type Output = Expr;
    fn neg(self) -> Expr {
        -&self
    }
}

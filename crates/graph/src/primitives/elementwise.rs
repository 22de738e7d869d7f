//! Functions of single elements: maths, comparisons, selection and casts.

use crate::axes::{Axes, elements, stretched};
use crate::ops::{Backward, Gradients, Inferred, Linearity, Role, Rounding, Rules, no_gradient};
use crate::{DType, Expr, TensorType};

/// A function of the operands' elements at one position, with NumPy's broadcasting.
///
/// Operands are f32 unless a variant says otherwise. Those marked *numeric* also take i32, where
/// they wrap around on overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    /// Any type as this one. Reals round to the nearest, integers cut off the fraction and saturate,
    /// and a boolean is whether the operand is not zero.
    Cast(DType),
    /// The operand, of any type, with no gradient.
    Detach,
    /// −x, numeric.
    Neg,
    /// |x|, numeric.
    Abs,
    /// The largest whole number that is not above x.
    Floor,
    /// eˣ
    Exp,
    /// The natural logarithm.
    Log,
    /// √x
    Sqrt,
    /// 1 / √x
    Rsqrt,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The hyperbolic tangent.
    Tanh,
    /// 1 / (1 + e⁻ˣ)
    Sigmoid,
    /// The error function.
    Erf,
    /// max(x, 0), keeping NaN.
    Relu,
    /// x/2 · (1 + tanh(√(2/π) · (x + 0.044715 x³)))
    Gelu,
    /// a + b, numeric.
    Add,
    /// a − b, numeric.
    Sub,
    /// a · b, numeric.
    Mul,
    /// a / b
    Div,
    /// ⌊a / b⌋ of two i32, or 0 where b is 0.
    FloorDiv,
    /// aᵇ
    Pow,
    /// The larger, or NaN if either is. Numeric.
    Max,
    /// The smaller, or NaN if either is. Numeric.
    Min,
    /// The boolean a = b, numeric.
    Equal,
    /// The boolean a > b, numeric.
    Greater,
    /// a where b > 0, else 0: the gradient of ReLU.
    Gate,
    /// a · gelu′(b)
    GeluGradient,
    /// b where the boolean a holds, else c. Those two have one type, which may be any.
    Select,
}

impl Function {
    /// The number of operands.
    pub fn arity(self) -> usize {
        use Function::*;
        match self {
            Cast(_) | Detach | Neg | Abs | Floor | Exp | Log | Sqrt | Rsqrt | Sin | Cos | Tanh
            | Sigmoid | Erf | Relu | Gelu => 1,
            Add | Sub | Mul | Div | FloorDiv | Pow | Max | Min | Equal | Greater | Gate
            | GeluGradient => 2,
            Select => 3,
        }
    }

    /// Whether the order of its two operands makes no difference.
    pub fn is_commutative(self) -> bool {
        matches!(self, Self::Add | Self::Mul | Self::Max | Self::Min | Self::Equal)
    }

    /// The type of the result, unless the function does not take operands of these types.
    fn result_type(self, operands: &[DType]) -> Option<DType> {
        use DType::{Bool, F32, I32};
        use Function::*;
        match (self, operands) {
            _ if operands.len() != self.arity() => None,
            (Cast(dtype), _) => Some(dtype),
            (Detach, &[any]) => Some(any),
            (Select, &[condition, yes, no]) => (condition == Bool && yes == no).then_some(yes),
            (Equal | Greater, [F32, F32] | [I32, I32]) => Some(Bool),
            (Neg | Abs | Add | Sub | Mul | FloorDiv | Max | Min, [I32] | [I32, I32]) => Some(I32),
            (FloorDiv, _) => None,
            _ => operands.iter().all(|&dtype| dtype == F32).then_some(F32),
        }
    }

    /// The gradient for operand `index`, in the shape of the result.
    fn partial(self, index: usize, x: &[Expr], y: &Expr, dy: &Expr) -> Expr {
        use Function::*;
        let (own, zero) = (&x[index], || dy.graph.scalar(0.0));
        let other = || &x[1 - index];
        // A tie shares the gradient, as in PyTorch.
        let if_greater = |a: &Expr, b: &Expr| dy * (a.greater(b) + a.equal(b) * 0.5);
        match (self, index) {
            (Cast(_) | Add, _) | (Sub, 0) => dy.clone(),
            (Neg | Sub, _) => -dy,
            (Abs, _) => dy.where_positive(own) - dy.where_positive(&-own),
            (Exp, _) => dy * y,
            (Log, _) => dy / own,
            (Sqrt, _) => dy * 0.5 / y,
            (Rsqrt, _) => dy * -0.5 * y * y * y,
            (Sin, _) => dy * own.cos(),
            (Cos, _) => -dy * own.sin(),
            (Tanh, _) => dy * (1.0 - y * y),
            (Sigmoid, _) => dy * y * (1.0 - y),
            (Erf, _) => dy * (-own.square()).exp() * std::f32::consts::FRAC_2_SQRT_PI,
            (Relu, _) => dy.where_positive(y),
            (Gelu, _) => dy.graph.apply(GeluGradient, &[dy, own]),
            (Mul, _) => dy * other(),
            (Div, 0) => dy / other(),
            (Div, _) => -dy * y / own,
            // Where these would be 0 · ∞, they are 0, as in PyTorch.
            (Pow, 0) => {
                let slope = other() * own.pow(&(other() - 1.0));
                other().equal(&zero()).select(&zero(), &(dy * slope))
            }
            (Pow, _) => other().equal(&zero()).select(&zero(), &(dy * y * other().log())),
            (Max, _) => if_greater(own, other()),
            (Min, _) => if_greater(other(), own),
            (Gate, _) => dy.where_positive(other()),
            (Select, 1) => x[0].select(dy, &zero()),
            (Select, _) => x[0].select(&zero(), dy),
            (Detach | Floor | FloorDiv | Equal | Greater | GeluGradient, _) => {
                unreachable!("{} passes no gradient", self.name())
            }
        }
    }
}

impl Rules for Function {
    fn name(&self) -> &'static str {
        use Function::*;
        match self {
            Cast(_) => "cast",
            Detach => "detach",
            Neg => "neg",
            Abs => "abs",
            Floor => "floor",
            Exp => "exp",
            Log => "log",
            Sqrt => "sqrt",
            Rsqrt => "rsqrt",
            Sin => "sin",
            Cos => "cos",
            Tanh => "tanh",
            Sigmoid => "sigmoid",
            Erf => "erf",
            Relu => "relu",
            Gelu => "gelu",
            Add => "add",
            Sub => "sub",
            Mul => "mul",
            Div => "div",
            FloorDiv => "floor_div",
            Pow => "pow",
            Max => "maximum",
            Min => "minimum",
            Equal => "equal",
            Greater => "greater",
            Gate => "gate",
            GeluGradient => "gelu gradient",
            Select => "select",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let dtypes: Vec<_> = inputs.iter().map(|ty| ty.dtype).collect();
        let dtype = self.result_type(&dtypes).ok_or_else(|| format!("does not take {dtypes:?}"))?;
        let shape =
            inputs.iter().try_fold(Vec::new(), |shape, ty| broadcast_shapes(&shape, &ty.shape))?;
        Ok(vec![TensorType { shape, dtype }])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        if *self == Self::GeluGradient {
            return no_gradient();
        }
        let (x, y) = (&node.inputs, &node.outputs[0]);
        let partial = |index| self.partial(index, x, y, node.dy()).sum_to(&x[index].shape());
        Ok((0..x.len()).map(|index| node.input(index, || partial(index))).collect())
    }

    fn passes_gradient(&self, input: usize) -> bool {
        !matches!((self, input), (Self::Detach | Self::Floor, _) | (Self::Gate, 1))
    }

    fn rounding(&self) -> Rounding {
        match self {
            Self::Add | Self::Sub => Rounding::Widest(2),
            // A maximum's gradient looks for the maximum among its operand's elements, bit for bit.
            Self::Equal => Rounding::Wide(0),
            _ => Rounding::Narrowest(self.arity()),
        }
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Elementwise(match self {
            Self::Add | Self::Sub => Linearity::Joint,
            Self::Mul => Linearity::Separate(2),
            Self::Neg | Self::Div => Linearity::Separate(1),
            _ => Linearity::None,
        })
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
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

macro_rules! real_functions {
    ($($(#[$doc:meta])* $method:ident => $function:ident,)*) => {
        impl Expr {
            $($(#[$doc])*
            pub fn $method(&self) -> Expr {
                self.graph.apply_real(Function::$function, &[self])
            })*
        }
    };
}

real_functions! {
    /// Rounds down.
    floor => Floor,
    /// The exponential.
    exp => Exp,
    /// The natural logarithm.
    log => Log,
    /// The square root.
    sqrt => Sqrt,
    /// One over the square root.
    rsqrt => Rsqrt,
    /// The sine.
    sin => Sin,
    /// The cosine.
    cos => Cos,
    /// The hyperbolic tangent.
    tanh => Tanh,
    /// The logistic function.
    sigmoid => Sigmoid,
    /// The error function.
    erf => Erf,
    /// Negative elements become zero.
    relu => Relu,
    /// The Gaussian error linear unit, in its form with tanh.
    gelu => Gelu,
}

impl Expr {
    /// These elements as another type. Reals round to the nearest, integers cut off the fraction and
    /// saturate, and a boolean is whether the element is not zero.
    pub fn cast(&self, dtype: DType) -> Expr {
        if self.dtype() == dtype {
            self.clone()
        } else {
            self.graph.apply(Function::Cast(dtype), &[self])
        }
    }

    /// The same values, through which no gradient flows.
    pub fn detach(&self) -> Expr {
        self.graph.apply(Function::Detach, &[self])
    }

    /// The absolute value.
    pub fn abs(&self) -> Expr {
        numeric(Function::Abs, &[self])
    }

    /// Each element to the power of the `exponent` beside it.
    pub fn pow(&self, exponent: &Expr) -> Expr {
        self.graph.apply_real(Function::Pow, &[self, exponent])
    }

    /// Divides, and rounds down. Two integers give an integer, which is 0 where the divisor is.
    pub fn floor_div(&self, divisor: &Expr) -> Expr {
        match common_type(&[self, divisor]) {
            DType::I32 => numeric(Function::FloorDiv, &[self, divisor]),
            _ => (self / divisor).floor(),
        }
    }

    /// The larger of each pair of elements.
    pub fn maximum(&self, other: &Expr) -> Expr {
        numeric(Function::Max, &[self, other])
    }

    /// The smaller of each pair of elements.
    pub fn minimum(&self, other: &Expr) -> Expr {
        numeric(Function::Min, &[self, other])
    }

    /// Whether the elements are equal. In arithmetic a boolean is 1 or 0.
    pub fn equal(&self, other: &Expr) -> Expr {
        numeric(Function::Equal, &[self, other])
    }

    /// Whether this element is the greater. In arithmetic a boolean is 1 or 0.
    pub fn greater(&self, other: &Expr) -> Expr {
        numeric(Function::Greater, &[self, other])
    }

    /// `yes` where this element is true or not zero, and `no` elsewhere: NumPy's `where`.
    pub fn select(&self, yes: &Expr, no: &Expr) -> Expr {
        let dtype = if yes.dtype() == no.dtype() { yes.dtype() } else { common_type(&[yes, no]) };
        let operands = [self.cast(DType::Bool), yes.cast(dtype), no.cast(dtype)];
        self.graph.apply(Function::Select, &operands.each_ref())
    }

    /// These elements where `condition` is positive, and 0 elsewhere.
    pub fn where_positive(&self, condition: &Expr) -> Expr {
        self.graph.apply_real(Function::Gate, &[self, condition])
    }

    pub(crate) fn real(&self) -> Expr {
        self.cast(DType::F32)
    }
}

/// Records a function that takes reals or integers.
pub(crate) fn numeric(function: Function, operands: &[&Expr]) -> Expr {
    let dtype = common_type(operands);
    let promoted: Vec<_> = operands.iter().map(|operand| operand.cast(dtype)).collect();
    operands[0].graph.apply(function, &promoted.iter().collect::<Vec<_>>())
}

/// Integers stay integers among themselves and beside booleans. All else becomes f32.
pub(crate) fn common_type(operands: &[&Expr]) -> DType {
    let has = |kind: fn(DType) -> bool| operands.iter().any(|operand| kind(operand.dtype()));
    if has(DType::is_integer) && !has(DType::is_real) { DType::I32 } else { DType::F32 }
}

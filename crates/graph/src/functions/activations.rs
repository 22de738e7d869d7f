//! Activation functions, as PyTorch defines them.

use crate::Expr;

impl Expr {
    /// `x · sigmoid(x)`, also called swish.
    pub fn silu(&self) -> Expr {
        self * self.sigmoid()
    }

    /// `silu(self) · value`: the gated unit of Shazeer, "GLU Variants Improve Transformer" (2020).
    pub fn swiglu(&self, value: &Expr) -> Expr {
        self.silu() * value
    }

    /// The Gaussian error linear unit in its exact form, which is PyTorch's default.
    pub fn gelu_erf(&self) -> Expr {
        self * 0.5 * (1.0 + (self * std::f32::consts::FRAC_1_SQRT_2).erf())
    }

    /// Negative elements are multiplied by `slope`.
    pub fn leaky_relu(&self, slope: f32) -> Expr {
        self.greater(&self.graph.scalar(0.0)).select(self, &(self * slope))
    }

    /// A ReLU that ends at 6. It has no slope at either corner.
    pub fn relu6(&self) -> Expr {
        // Unlike `greater_equal`, this is one comparison, and takes an operand in 16 bits.
        let is_full = self.greater(&self.graph.scalar(6f32.next_down()));
        is_full.select(&self.graph.scalar(6.0), &self.relu())
    }

    /// A line from 0 at −3 to 1 at 3.
    pub fn hardsigmoid(&self) -> Expr {
        (self + 3.0).relu6() * (1.0 / 6.0)
    }

    /// `x · hardsigmoid(x)`, from MobileNetV3.
    pub fn hardswish(&self) -> Expr {
        self * self.hardsigmoid()
    }

    /// `log(1 + eˣ)`, without overflow.
    pub fn softplus(&self) -> Expr {
        self.maximum(&self.graph.scalar(0.0)) + (-self.abs()).exp().log_1p()
    }

    /// `x · tanh(softplus(x))`: Misra, "Mish: A Self Regularized Non-Monotonic Activation Function" (2019).
    pub fn mish(&self) -> Expr {
        self * self.softplus().tanh()
    }
}

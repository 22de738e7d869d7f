//! Elementwise maths that the primitives give in a line or two.

use crate::Expr;

impl Expr {
    /// Each element times itself.
    pub fn square(&self) -> Expr {
        self * self
    }

    /// Each element to a fixed power.
    pub fn powf(&self, exponent: f32) -> Expr {
        let x = self.real();
        match exponent {
            -1.0 => 1.0 / x,
            -0.5 => x.rsqrt(),
            0.5 => x.sqrt(),
            1.0 => x,
            2.0 => x.square(),
            3.0 => x.square() * x,
            _ => x.pow(&self.graph.scalar(exponent)),
        }
    }

    /// `eˣ − 1`, which keeps its digits where `x` is small.
    pub fn exp_m1(&self) -> Expr {
        let exp = self.exp();
        let is_small = self.abs().less(&self.graph.scalar(1.0));
        is_small.select(&((self * 0.5).tanh() * (&exp + 1.0)), &(exp - 1.0))
    }

    /// `log(1 + x)`, which keeps its digits where `x` is small.
    pub fn log_1p(&self) -> Expr {
        // The sum is rounded. What it has lost, times the logarithm's slope, is added back.
        let sum = self + 1.0;
        let lost = ((self - (&sum - 1.0)) / &sum).detach();
        sum.log() + lost.where_positive(&(1.0 - self.abs()))
    }

    /// Whether this element is the lesser.
    pub fn less(&self, other: &Expr) -> Expr {
        other.greater(self)
    }

    /// Whether this element is at least the other.
    pub fn greater_equal(&self, other: &Expr) -> Expr {
        self.greater(other) | self.equal(other)
    }

    /// Whether this element is at most the other.
    pub fn less_equal(&self, other: &Expr) -> Expr {
        other.greater_equal(self)
    }

    /// Whether the elements differ. NaN differs from itself.
    pub fn not_equal(&self, other: &Expr) -> Expr {
        !self.equal(other)
    }

    /// Limits each element to `low..=high`, and gives reals. No gradient passes at either end. For integers, use
    /// [`maximum`](Self::maximum) and [`minimum`](Self::minimum).
    pub fn clamp(&self, low: f32, high: f32) -> Expr {
        let [low, high] = [low, high].map(|bound| self.graph.scalar(bound));
        let raised = self.less_equal(&low).select(&low, self);
        raised.greater_equal(&high).select(&high, &raised)
    }
}

//! Running totals.

use super::slicing::whole_along;
use crate::axes::Axes;
use crate::ops::{Backward, Gradients, Inferred, Role, Rounding, Rules, require_f32};
use crate::{Expr, TensorType};

/// Each element becomes the sum of itself and those before it along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scan {
    /// The axis.
    pub axis: usize,
    /// Whether the sums start at the far end.
    pub reverse: bool,
}

impl Rules for Scan {
    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_f32(inputs)?;
        if self.axis >= inputs[0].shape.len() {
            return Err(format!("the shape {:?} has no axis {}", inputs[0].shape, self.axis));
        }
        Ok(vec![inputs[0].clone()])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let backwards = Self { reverse: !self.reverse, ..*self };
        Ok(vec![Some(node.dy().graph.apply(backwards, &[node.dy()]))])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Wide(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Plain
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        Some(whole_along(self.axis, inputs))
    }
}

impl Expr {
    /// The running totals along `axis`, as real numbers.
    pub fn cumsum(&self, axis: usize) -> Expr {
        self.graph.apply_real(Scan { axis, reverse: false }, &[self])
    }

    /// Combines each element with all before it along `axis`. `combine` takes an earlier and a later
    /// result, and must be associative and elementwise, as a product or a maximum is.
    pub fn scan(&self, axis: usize, combine: impl Fn(&Expr, &Expr) -> Expr) -> Expr {
        let Some(size) = self.size("scan", axis) else { return self.graph.placeholder() };
        // Hillis and Steele, "Data Parallel Algorithms" (1986): each round doubles what is covered.
        let distances = std::iter::successors(Some(1), |distance| Some(2 * distance));
        distances.take_while(|&distance| distance < size).fold(self.clone(), |x, distance| {
            let (earlier, later) =
                (x.slice(axis, 0..size - distance), x.slice(axis, distance..size));
            self.graph.concat(&[x.slice(axis, 0..distance), combine(&earlier, &later)], axis)
        })
    }
}

//! Rotary positions: Su et al., "RoFormer: Enhanced Transformer with Rotary Position Embedding" (2021).

use crate::axes::{Axes, Dim};
use crate::ops::{Backward, Composite, Gradients, Inferred, Role, Rounding, Rules, require_f32};
use crate::{Expr, TensorType};

/// Turns pairs of channels in each head of `x`, which is `[n, t, heads · width]`.
///
/// The other operands are the cosines and the sines of the angles, as `[t, pairs]` or `[n, t, pairs]`. Pair `i` is
/// a head's channels `i` and `pairs + i`. Any channels behind the pairs pass unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotary {
    /// The channels of one head.
    pub width: usize,
}

impl Rules for Rotary {
    fn name(&self) -> &'static str {
        "rotary"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_f32(inputs)?;
        let (x, angles, width) = (inputs[0], inputs[1], self.width);
        let [n, t, channels] = x.shape[..] else {
            return Err(format!("needs sequences [n, t, c], not the shape {:?}", x.shape));
        };
        let (shape, pairs) = (&angles.shape, angles.columns());
        if !channels.is_multiple_of(width) {
            Err(format!("{channels} channels are no heads of {width}"))
        } else if *shape != [t, pairs] && *shape != [n, t, pairs] {
            Err(format!("needs angles [{t}, pairs] or [{n}, {t}, pairs], not {shape:?}"))
        } else if 2 * pairs > width {
            Err(format!("a head of {width} channels has no {pairs} pairs"))
        } else {
            Ok(vec![x.clone()])
        }
    }

    /// The transpose of a rotation is the opposite rotation.
    fn gradient(&self, node: &Backward) -> Gradients {
        let (dy, cos, sin) = (node.dy(), &node.inputs[1], &node.inputs[2]);
        Ok(vec![node.input(0, || dy.graph.apply(*self, &[dy, cos, &-sin])), None, None])
    }

    fn passes_gradient(&self, input: usize) -> bool {
        input == 0
    }

    fn rounding(&self) -> Rounding {
        Rounding::Narrowest(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Plain
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let angles = &"nh."[3 - inputs[1].shape.len()..];
        let heads = Dim::Factored { axis: 'c', repeats: 1, width: self.width };
        Some(Axes::new(["nhc", angles, angles], ["nhc"]).with('c', heads))
    }
}

impl Composite for Rotary {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (shape, pairs) = (inputs[0].shape(), inputs[1].channels());
        let heads = inputs[0].reshape([shape[0], shape[1], shape[2] / self.width, self.width]);
        let [cos, sin] = [&inputs[1], &inputs[2]].map(|it| it.detach().unsqueeze(it.last_axis()));
        let (a, b) = (heads.slice(3, 0..pairs), heads.slice(3, pairs..2 * pairs));
        let mut parts = vec![&a * &cos - &b * &sin, b * cos + a * sin];
        parts.extend((2 * pairs < self.width).then(|| heads.slice(3, 2 * pairs..self.width)));
        vec![heads.graph.concat(&parts, 3).reshape(shape)]
    }

    fn stays_whole(&self) -> bool {
        true
    }
}

impl Expr {
    /// Gives these queries or keys `[n, t, heads · width]` rotary positions, in Llama's order of channels.
    ///
    /// `angles` is `[t, pairs]` or `[n, t, pairs]`, and gets no gradient. In each head, angle `i` turns the point
    /// that the channels `i` and `pairs + i` make. Any channels behind the pairs pass unchanged.
    pub fn rotary(&self, width: usize, angles: &Expr) -> Expr {
        self.graph.apply_real(Rotary { width }, &[self, &angles.cos(), &angles.sin()])
    }
}

//! An output layer fused with its cross-entropy. No model records it: a pass recognises the two.

use crate::axes::{Axes, rows};
use crate::ops::{
    Backward, Composite, Contraction, CrossEntropy, Gradients, Inferred, Op, Role, Rounding, Rules,
    no_gradient,
};
use crate::{Expr, TensorType};

/// The sum of the [`CrossEntropy`] of `x · weightᵀ + bias` against labels, which holds the logits of only some
/// rows at a time. So it makes the sum's gradients on the way, as further results.
///
/// The operands are `x [.., c]`, the weight `[classes, c]`, any bias, the i32 labels `[..]`, and any weights of
/// the rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OutputLoss {
    /// Whether the weight is `[c, classes]` instead.
    pub inputs_first: bool,
    /// Whether it has a bias.
    pub biased: bool,
    /// As in [`CrossEntropy`].
    pub smoothing: f32,
    /// Which of `x`, the weight and the bias have their gradient among the results.
    pub gradients: [bool; 3],
}

impl OutputLoss {
    /// The index of the labels among the operands.
    pub fn labels(&self) -> usize {
        2 + usize::from(self.biased)
    }

    /// The number of classes, given the weight.
    pub fn classes(&self, weight: &TensorType) -> usize {
        weight.shape[usize::from(self.inputs_first)]
    }

    /// Of its `results`, the gradients for `x`, the weight and the bias.
    pub fn gradients_among<'a, T>(&self, results: &'a [T]) -> [Option<&'a T>; 3] {
        let mut rest = results[1..].iter();
        self.gradients.map(|is_made| if is_made { rest.next() } else { None })
    }

    /// Of something for each operand, those that belong to a gradient among the results.
    fn differentiated<T>(&self, operands: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
        operands.into_iter().zip(self.gradients).filter_map(|(it, is_made)| is_made.then_some(it))
    }
}

impl Rules for OutputLoss {
    fn name(&self) -> &'static str {
        "output loss"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let gradients = self.differentiated(inputs).map(|ty| TensorType::f32(&ty.shape[..]));
        Ok([TensorType::f32([])].into_iter().chain(gradients).collect())
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let made = self.gradients_among(&node.outputs);
        let lacks = |index: usize| node.wants(index) && made[index].is_none();
        if node.gradients[1..].iter().any(Option::is_some) || (0..self.labels()).any(lacks) {
            return no_gradient();
        }
        let scaled = |index: usize, made: &Expr| match index {
            // With a factor for each channel, the product can join a sum in another op's epilogue.
            1 => made * node.dy().broadcast_to([made.channels()]),
            _ => made * node.dy(),
        };
        let gradient =
            |index: usize| made[index].and_then(|made| node.input(index, || scaled(index, made)));
        Ok((0..self.labels()).map(gradient).collect())
    }

    fn passes_gradient(&self, input: usize) -> bool {
        input < self.labels()
    }

    fn rounding(&self) -> Rounding {
        Rounding::WideProduct(1)
    }

    fn role(&self, inputs: &[&TensorType], _: &TensorType) -> Role {
        let channels = [inputs[0].columns(), self.classes(inputs[1])];
        Role::OutputLayer(Contraction { rows: inputs[0].rows(), channels })
    }

    /// One product for the logits, and one for the gradient of each factor.
    fn flops(&self, inputs: &[&TensorType], _: &TensorType) -> u64 {
        let products = 1 + self.differentiated(&inputs[..2]).count();
        (inputs[0].elements() as u64)
            .saturating_mul((2 * products * self.classes(inputs[1])) as u64)
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let rows = rows(inputs[0].shape.len() - 1);
        let x = &format!("{rows}.")[..];
        let mut words = [x, "..", "."][..self.labels()].to_vec();
        words.resize(inputs.len(), rows);
        let results: Vec<_> = [""].into_iter().chain(self.differentiated(words.clone())).collect();
        Some(Axes::new(words, results))
    }
}

impl Composite for OutputLoss {
    fn decompose(&self, inputs: &[Expr]) -> Vec<Expr> {
        let (x, weight, (layer, targets)) =
            (&inputs[0], &inputs[1], inputs.split_at(self.labels()));
        let swapped_if = |swap: bool| if swap { weight.transpose() } else { weight.clone() };
        let logits =
            layer[2..].iter().fold(x.matmul(&swapped_if(!self.inputs_first)), |y, bias| y + bias);
        let operands: Vec<_> = [&logits].into_iter().chain(targets).collect();
        let loss = x.graph.apply(CrossEntropy { smoothing: self.smoothing }, &operands).sum();

        // The gradient for the logits is the softmax less the smoothed label, times the row's weight.
        let (classes, smoothing) = (logits.channels(), self.smoothing);
        let wanted = targets[0].one_hot(classes) * (1.0 - smoothing) + smoothing / classes as f32;
        let errors = targets[1..]
            .iter()
            .map(Expr::unsqueeze_last)
            .fold(logits.softmax() - wanted, |errors, weights| {
                weights.select(&(errors * &weights), &x.graph.scalar(0.0))
            });
        let [x_rows, error_rows] =
            [x, &errors].map(|it| it.reshape([targets[0].elements(), it.channels()]));
        let gradients = [
            errors.matmul(&swapped_if(self.inputs_first)),
            match self.inputs_first {
                true => x_rows.transpose().matmul(&error_rows),
                false => error_rows.transpose().matmul(&x_rows),
            },
            error_rows.sum_over(&[0]),
        ];
        [loss].into_iter().chain(self.differentiated(gradients)).collect()
    }

    fn stays_whole(&self) -> bool {
        true
    }

    fn axes_of_parts(&self) -> &'static [char] {
        &['c', 'k']
    }

    fn for_first_result(&self) -> Option<Op> {
        self.gradients.contains(&true).then(|| Self { gradients: [false; 3], ..*self }.into())
    }
}

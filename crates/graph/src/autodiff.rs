//! Reverse-mode differentiation: a walk over the nodes that asks each op for its rule.

use crate::{DType, Expr, Graph, Mirror, Origin, ValueId};

/// What an op's gradient rule sees of one node.
pub(crate) struct Backward {
    pub inputs: Vec<Expr>,
    pub outputs: Vec<Expr>,
    /// The loss's gradient for each output. At least one is present.
    pub gradients: Vec<Option<Expr>>,
    wanted: Vec<bool>,
}

/// The loss's gradient for each input of a node, or why there is none.
pub(crate) type Gradients = Result<Vec<Option<Expr>>, String>;

impl Backward {
    /// The gradient for the first output, for ops that have only one real output.
    pub fn dy(&self) -> &Expr {
        self.gradients[0].as_ref().expect("a rule runs only when an output has a gradient")
    }

    /// Builds the gradient for input `index`, unless nothing depends on it.
    pub fn input(&self, index: usize, gradient: impl FnOnce() -> Expr) -> Option<Expr> {
        self.wanted[index].then(gradient)
    }
}

impl Graph {
    /// The gradient of the scalar `loss` with respect to each of `variables`, or `None` for one
    /// that the loss does not depend on. A variable used twice gets the sum of its gradients.
    pub fn gradients(&self, loss: &Expr, variables: &[Expr]) -> Vec<Option<Expr>> {
        let ids: Option<Vec<_>> = variables.iter().map(|x| self.own("gradients", x)).collect();
        let (Some(loss_id), Some(ids)) = (self.own("gradients", loss), ids) else {
            return vec![None; variables.len()];
        };
        if loss.elements() != 1 {
            let cause = format!("the loss has shape {:?}; take its mean or sum", loss.shape());
            return vec![Some(self.fail("gradients", cause)); variables.len()];
        }
        if ids.iter().any(|id| self.0.borrow().bypassed.contains(id)) {
            let cause = "a variable is a transpose in a product, or a concat whose moments were taken; ask for the gradients of its operands, or multiply it by 1 before its use";
            return vec![Some(self.fail("gradients", cause)); variables.len()];
        }
        let varies = self.dependents_of(&ids);
        let mut sums: Vec<Option<Expr>> = vec![None; varies.len()];
        sums[loss_id.0] = varies[loss_id.0].then(|| self.constant(loss.shape(), &[1.0]));
        let last = self.0.borrow().program.values[loss_id.0].node;
        for index in (0..=last).rev() {
            self.propagate(index, &varies, &mut sums);
        }
        ids.iter().map(|id| sums[id.0].clone()).collect()
    }

    /// Marks every real value that changes with one of `variables`.
    fn dependents_of(&self, variables: &[ValueId]) -> Vec<bool> {
        let program = &self.0.borrow().program;
        let mut varies = vec![false; program.values.len()];
        variables.iter().for_each(|id| varies[id.0] = true);
        for node in &program.nodes {
            if node.inputs.iter().any(|input| varies[input.0]) {
                for &output in &node.outputs {
                    varies[output.0] |= program.ty(output).dtype == DType::F32;
                }
            }
        }
        varies
    }

    /// Adds the contributions of node `index` to the gradients of its inputs.
    fn propagate(&self, index: usize, varies: &[bool], sums: &mut [Option<Expr>]) {
        let node = self.0.borrow().program.nodes[index].clone();
        let backward = Backward {
            inputs: node.inputs.iter().map(|&id| self.expr(id)).collect(),
            outputs: node.outputs.iter().map(|&id| self.expr(id)).collect(),
            gradients: node.outputs.iter().map(|id| sums[id.0].clone()).collect(),
            wanted: node.inputs.iter().map(|id| varies[id.0]).collect(),
        };
        if !backward.wanted.contains(&true) || backward.gradients.iter().all(Option::is_none) {
            return;
        }
        let origin = |mirror| Origin { mirror: Some(mirror), ..node.origin.clone() };
        let gradients = self.with_origin(origin(Mirror::Rule(index)), || {
            node.op.rules().gradient(&backward).unwrap_or_else(|cause| {
                self.fail(node.op.name(), cause);
                Vec::new()
            })
        });
        for (&input, gradient) in node.inputs.iter().zip(gradients) {
            let sum = &mut sums[input.0];
            *sum = match (sum.take(), gradient) {
                (Some(earlier), Some(gradient)) => {
                    Some(self.with_origin(origin(Mirror::Sum(input)), || earlier + gradient))
                }
                (earlier, gradient) => earlier.or(gradient),
            };
        }
    }
}

//! Reverse-mode differentiation: a walk over the nodes that asks each op for its rule.
//!
//! A model only *asks* for gradients, with a [`Gradient`] node. The walk comes later, once passes have
//! simplified the forward pass and recognised its composites.

use std::collections::HashMap;

use crate::axes::Axes;
use crate::ops::{Composite, Inferred, Role, Rounding, Rules, no_gradient};
use crate::{DType, Expr, Graph, Mirror, Node, Origin, Program, TensorType, ValueId};

/// From a scalar loss and some variables, the loss's gradient for each. A pass carries it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gradient;

impl Rules for Gradient {
    fn name(&self) -> &'static str {
        "gradients"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        Ok(inputs[1..].iter().map(|variable| TensorType::f32(&variable.shape[..])).collect())
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        no_gradient()
    }

    fn rounding(&self) -> Rounding {
        Rounding::Wide(0)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Plain
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, _: &[&TensorType], _: &TensorType) -> Option<Axes> {
        None
    }
}

/// What an op's gradient rule sees of one node.
pub struct Backward {
    pub(crate) inputs: Vec<Expr>,
    pub(crate) outputs: Vec<Expr>,
    /// The loss's gradient for each output. At least one is present.
    pub(crate) gradients: Vec<Option<Expr>>,
    wanted: Vec<bool>,
}

/// The loss's gradient for each input of a node, or why there is none.
pub type Gradients = Result<Vec<Option<Expr>>, String>;

impl Backward {
    /// The gradient for the first output, for ops that have only one real output.
    pub(crate) fn dy(&self) -> &Expr {
        self.gradients[0].as_ref().expect("a rule runs only when an output has a gradient")
    }

    /// Whether anything depends on the gradient for input `index`.
    pub(crate) fn wants(&self, index: usize) -> bool {
        self.wanted[index]
    }

    /// Builds the gradient for input `index`, unless nothing depends on it.
    pub(crate) fn input(&self, index: usize, gradient: impl FnOnce() -> Expr) -> Option<Expr> {
        self.wanted[index].then(gradient)
    }

    /// The gradient rule of a composite that has none of its own.
    pub(crate) fn through_decomposition(&self, op: &dyn Composite) -> Gradients {
        let all = pull_back(op, &self.inputs, &self.gradients);
        Ok(all.into_iter().enumerate().map(|(index, it)| self.input(index, || it)).collect())
    }
}

/// The gradients for the `inputs` of `op`, given those for its results, by differentiating its
/// decomposition. This defines the op of a composite's gradient.
pub(crate) fn pull_back(op: &dyn Composite, inputs: &[Expr], given: &[Option<Expr>]) -> Vec<Expr> {
    let graph = inputs[0].graph();
    // As new nodes, the variables have no other readers, and bound the walk. A second derivative passes them.
    let copy = |x: &Expr| if x.dtype() == DType::F32 { x * 1.0 } else { x.detach() };
    let variables: Vec<_> = inputs.iter().map(copy).collect();
    let results = graph.decompose(op, &variables);
    let seeds = results.into_iter().zip(given).filter_map(|(y, dy)| Some((y, dy.clone()?)));
    let layer = graph.0.borrow().origin.clone();
    graph.propagate(seeds.collect(), &variables, Some(&layer))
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
        let is_reached = self.inspect(|program| reached_from(program, loss_id));
        let reached = variables.iter().zip(&ids).filter(|(_, id)| is_reached[id.0]).map(|it| it.0);
        let inputs: Vec<_> = [loss].into_iter().chain(reached).collect();
        if inputs.len() == 1 {
            return vec![None; variables.len()];
        }
        let origin = Origin { mirror: Some(Mirror::Pending), ..Origin::default() };
        let found = self.with_origin(origin, || self.record_node(Gradient.into(), &inputs));
        let mut found = found.into_iter();
        ids.iter().map(|id| if is_reached[id.0] { found.next() } else { None }).collect()
    }

    /// Records the backward pass that a [`Gradient`] stands for.
    #[doc(hidden)]
    pub fn backward(&self, loss: &Expr, variables: &[Expr]) -> Vec<Expr> {
        self.propagate(vec![(loss.clone(), self.constant(loss.shape(), &[1.0]))], variables, None)
    }

    /// Carries `seeds`, which pair values with their gradients, back to `variables`. What it records is
    /// filed under `origin`, or else as the mirror of the node that it differentiates.
    fn propagate(
        &self,
        seeds: Vec<(Expr, Expr)>,
        variables: &[Expr],
        origin: Option<&Origin>,
    ) -> Vec<Expr> {
        let ids: Vec<_> = variables.iter().filter_map(|variable| variable.id).collect();
        let (nodes, mut sums) = self.inspect(|program| {
            let first = ids.iter().map(|id| program.values[id.0].node).min().unwrap_or(0);
            (first..program.nodes.len(), Sums::new(program, first, &ids))
        });
        for (value, gradient) in seeds {
            if let Some(id) = value.id.filter(|&id| sums.varies(id)) {
                sums.add(id, gradient);
            }
        }
        for index in nodes.rev() {
            let node = self.inspect(|program| program.nodes[index].clone());
            self.apply_rule(index, &node, &mut sums, origin);
        }
        let sum = |variable: &Expr| {
            let zeros = || self.scalar(0.0).broadcast_to(variable.shape());
            variable.id.and_then(|id| sums.get(id)).unwrap_or_else(zeros)
        };
        variables.iter().map(sum).collect()
    }

    /// Adds the contributions of `node` to the gradients of its inputs.
    fn apply_rule(&self, index: usize, node: &Node, sums: &mut Sums, origin: Option<&Origin>) {
        let origin = |mirror| {
            origin.cloned().unwrap_or(Origin { mirror: Some(mirror), ..node.origin.clone() })
        };
        let rules = node.op.rules();
        let is_wanted = |(index, &id)| sums.varies(id) && rules.passes_gradient(index);
        let backward = Backward {
            inputs: node.inputs.iter().map(|&id| self.expr(id)).collect(),
            outputs: node.outputs.iter().map(|&id| self.expr(id)).collect(),
            gradients: node.outputs.iter().map(|&id| sums.get(id)).collect(),
            wanted: node.inputs.iter().enumerate().map(is_wanted).collect(),
        };
        if !backward.wanted.contains(&true) || backward.gradients.iter().all(Option::is_none) {
            return;
        }
        let gradients = self.with_origin(origin(Mirror::Rule(index)), || {
            rules.gradient(&backward).unwrap_or_else(|cause| {
                self.fail(rules.name(), cause);
                Vec::new()
            })
        });
        for (&input, gradient) in node.inputs.iter().zip(gradients) {
            let Some(gradient) = gradient else { continue };
            self.with_origin(origin(Mirror::Sum(input)), || sums.add(input, gradient));
        }
    }
}

/// The gradient so far of each value that changes with the variables.
struct Sums(HashMap<ValueId, Option<Expr>>);

impl Sums {
    /// `first` is the node of the earliest of `variables`.
    fn new(program: &Program, first: usize, variables: &[ValueId]) -> Self {
        let is_real = |id: &&ValueId| program.ty(**id).dtype.is_real();
        let mut sums: HashMap<_, _> =
            variables.iter().filter(is_real).map(|&id| (id, None)).collect();
        for node in &program.nodes[first..] {
            if node.inputs.iter().any(|input| sums.contains_key(input)) {
                sums.extend(node.outputs.iter().filter(is_real).map(|&id| (id, None)));
            }
        }
        Self(sums)
    }

    fn varies(&self, value: ValueId) -> bool {
        self.0.contains_key(&value)
    }

    fn get(&self, value: ValueId) -> Option<Expr> {
        self.0.get(&value)?.clone()
    }

    fn add(&mut self, value: ValueId, gradient: Expr) {
        let sum = self.0.entry(value).or_default();
        *sum = Some(match sum.take() {
            Some(earlier) => earlier + gradient,
            None => gradient,
        });
    }
}

/// Marks each value that a gradient reaches from `loss`.
fn reached_from(program: &Program, loss: ValueId) -> Vec<bool> {
    let mut is_reached = vec![false; program.values.len()];
    is_reached[loss.0] = program.ty(loss).dtype.is_real();
    for node in program.nodes.iter().rev() {
        if node.outputs.iter().any(|output| is_reached[output.0]) {
            for (index, &input) in node.inputs.iter().enumerate() {
                is_reached[input.0] |=
                    program.ty(input).dtype.is_real() && node.op.rules().passes_gradient(index);
            }
        }
    }
    is_reached
}

//! Each stage of an epilogue as a link of a pass.

use shardwise_graph::formula::{Output, Term};
use shardwise_graph::fused::{Norm, Stage};
use shardwise_graph::ops::Update;

use super::Lowering;
use super::formula::Bound;
use super::rows::Pass;
use crate::launch::{Instance, Tensor};

/// Adds the tensors of the values' shape that `stage` touches.
pub(super) fn tensors_of<'a>(
    stage: &'a Stage<Tensor>,
    read: &mut Vec<&'a Tensor>,
    written: &mut Vec<&'a Tensor>,
) {
    match stage {
        Stage::Add(tensor, _) | Stage::Gate(tensor, _) | Stage::CenteredSums { x: tensor, .. } => {
            read.push(tensor)
        }
        Stage::Formula { formula, inputs, outputs, .. } => {
            // A tensor with one value for each row is moved element by element.
            let along_rows = formula.terms.iter().filter_map(|term| match *term {
                Term::Input(input) | Term::Broadcast(input) => Some(&inputs[input]),
                _ => None,
            });
            read.extend(along_rows.filter(|input| input.columns() > 1));
            let stored = formula.results.iter().zip(outputs);
            written.extend(stored.filter(|it| matches!(it.0, Output::Store(_))).map(|it| it.1));
        }
        Stage::Store(tensor) => written.push(tensor),
        Stage::Update { states, next, .. } => {
            read.extend(states);
            written.extend(next);
        }
        Stage::Normalize(_) | Stage::Scale(_) | Stage::Shift(_) | Stage::Relu => {}
        Stage::Sum(_) | Stage::Moments(_) => {}
    }
}

impl Lowering {
    pub(super) fn link(
        &mut self,
        pass: &mut Pass,
        stage: &Stage<Tensor>,
        links: &mut Vec<Instance>,
    ) {
        let lanes = pass.lanes;
        let named = |name: &str, arguments: &[&str]| {
            Instance::new(format!(
                "{name}<{}>",
                [&[&lanes.to_string()[..]], arguments].concat().join(", ")
            ))
        };
        let mut with_tensor = |function: &str, tensor: &Tensor, norm: Option<&Norm<Tensor>>| {
            let norm = self.norm(norm);
            named("WithTensor", &[function, tensor.element(), &norm.ty])
                .reads_rows(tensor)
                .holding([&norm])
        };
        let store = |tensor: &Tensor| named("Store", &[tensor.element()]).writes_rows(tensor);
        let link = match stage {
            Stage::Add(tensor, None) => with_tensor("Add", tensor, None),
            Stage::Gate(tensor, norm) => with_tensor("Gate", tensor, norm.as_ref()),
            Stage::Add(tensor, Some(scale)) => named("AddScaled", &[tensor.element()])
                .reads_rows(tensor)
                .reads(&self.vector(scale)),
            Stage::Normalize(norm) => named("Normalize", &[]).holding([&self.norm(Some(norm))]),
            Stage::Scale(vector) => named("WithVector", &["Mul"]).reads(&self.vector(vector)),
            Stage::Shift(vector) => named("WithVector", &["Add"]).reads(&self.vector(vector)),
            Stage::Relu => named("Alone", &["Relu"]).integers([0]),
            Stage::Formula { formula, shape, inputs, outputs } => {
                return links
                    .extend(self.formula_link(pass, &Bound::new(formula, shape, inputs, outputs)));
            }
            Stage::Store(tensor) => {
                if let Some((form, copy)) = self.operand_beside(tensor) {
                    links.push(store(&copy));
                    pass.copies.push((tensor.clone(), form, copy));
                }
                store(tensor)
            }
            Stage::Sum(sum) => {
                named("Sum", &[]).writes(&self.parts_of_sums(pass, std::slice::from_ref(sum)))
            }
            Stage::Moments(moments) => {
                named("Moments", &[]).writes(&self.parts_of_moments(pass, moments))
            }
            Stage::CenteredSums { x, mean, sums } => named("CenteredSums", &[x.element()])
                .reads_rows(x)
                .reads(&self.vector(mean))
                .writes(&self.parts_of_sums(pass, sums)),
            Stage::Update { rule, scalars, states, next } => {
                let operands = |link: Instance| {
                    let link = states.iter().fold(link, Instance::reads_rows);
                    scalars
                        .iter()
                        .fold(next.iter().fold(link, Instance::writes_rows), Instance::reads)
                };
                match *rule {
                    Update::Sgd { momentum, nesterov, weight_decay } => {
                        operands(named("Sgd", &[&momentum.to_string(), &nesterov.to_string()]))
                            .real(weight_decay)
                    }
                    Update::Adam { beta2, epsilon, weight_decay, decoupled } => {
                        let [coupled, decoupled] =
                            if decoupled { [0.0, weight_decay] } else { [weight_decay, 0.0] };
                        operands(named("Adam", &[]))
                            .real(coupled)
                            .real(beta2)
                            .real(epsilon)
                            .real(decoupled)
                    }
                }
            }
        };
        links.push(link);
    }

    /// A `Norm` or a `NoNorm`, named without its lanes.
    pub(super) fn norm(&mut self, norm: Option<&Norm<Tensor>>) -> Instance {
        match norm {
            Some(norm) => {
                norm.iter().fold(Instance::new("Norm"), |all, it| all.reads(&self.vector(it)))
            }
            None => Instance::new("NoNorm").integers([0]),
        }
    }
}

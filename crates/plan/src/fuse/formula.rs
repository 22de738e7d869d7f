//! Merges the elementwise nodes that no epilogue took into formulas.

use shardwise_graph::ValueId;
use shardwise_graph::fused::{Fused, Head, Term};
use shardwise_graph::ops::{Op, Source, Unary};

use super::Fuser;

#[derive(Default)]
struct Formula {
    terms: Vec<Term>,
    inputs: Vec<ValueId>,
}

impl Fuser<'_> {
    /// Makes node `index` a formula, which swallows the formulas that only it reads.
    pub(super) fn add_formula(&mut self, index: usize) {
        let node = &self.program.nodes[index];
        let shape = self.program.ty(node.outputs[0]).shape.clone();
        let mut formula = Formula::default();
        let first = self.add_operand(&mut formula, node.inputs[0], &shape);
        let last = match node.op {
            Op::Unary(function) => Term::Unary(function, first),
            Op::Binary(function) if node.inputs[1] == node.inputs[0] => {
                Term::Binary(function, first, first)
            }
            Op::Binary(function) => Term::Binary(
                function,
                first,
                self.add_operand(&mut formula, node.inputs[1], &shape),
            ),
            _ => Term::Unary(Unary::Detach, first),
        };
        formula.terms.push(last);
        self.units[index] = Some(Fused {
            head: Head::Formula(formula.terms),
            inputs: formula.inputs,
            activation: None,
            outputs: node.outputs.clone(),
            shape,
            stages: Vec::new(),
        });
    }

    /// Returns the line of `formula` that holds `value`.
    fn add_operand(&mut self, formula: &mut Formula, value: ValueId, shape: &[usize]) -> usize {
        let producer = self.program.values[value.0].node;
        let op = &self.program.nodes[producer].op;
        if let Op::Source(Source::Constant { values, .. }) = op
            && let [number] = values[..]
        {
            return formula.line(Term::Constant(number));
        }
        // A smaller operand would be computed again for each element that it stretches over.
        let same_work = self.program.ty(value).shape == shape || matches!(op, Op::Broadcast(_));
        let swallowed = self.units[producer].take_if(|unit| {
            // Two operands, a line for each that is only read, and the function must still fit.
            let fits = |terms: &[Term]| formula.terms.len() + terms.len() + 2 <= Term::MAX;
            same_work
                && self.uses.only_reader(value).is_some()
                && matches!(&unit.head, Head::Formula(terms) if fits(terms))
        });
        let Some(Fused { head: Head::Formula(terms), inputs, .. }) = swallowed else {
            return formula.input(value);
        };
        let mut lines = Vec::with_capacity(terms.len());
        for term in terms {
            let line = match term {
                Term::Input(input) => formula.input(inputs[input]),
                Term::Constant(_) => formula.line(term),
                Term::Unary(function, a) => formula.line(Term::Unary(function, lines[a])),
                Term::Binary(function, a, b) => {
                    formula.line(Term::Binary(function, lines[a], lines[b]))
                }
            };
            lines.push(line);
        }
        lines[lines.len() - 1]
    }
}

impl Formula {
    fn line(&mut self, term: Term) -> usize {
        self.terms.push(term);
        self.terms.len() - 1
    }

    fn input(&mut self, value: ValueId) -> usize {
        let index = self.inputs.iter().position(|&input| input == value).unwrap_or_else(|| {
            self.inputs.push(value);
            self.inputs.len() - 1
        });
        let known = self.terms.iter().position(|&term| term == Term::Input(index));
        known.unwrap_or_else(|| self.line(Term::Input(index)))
    }
}

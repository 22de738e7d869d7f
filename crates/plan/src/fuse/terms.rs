//! Writes nodes as the terms of a formula.

use shardwise_graph::formula::{Formula, Output, Term};
use shardwise_graph::ops::{Function, Op, Source};
use shardwise_graph::{DType, Node, Program, ValueId};

/// How a node's result relates to the shape that a formula runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    /// It has that shape.
    Full,
    /// It has one value for each row: the last axis is missing or of size 1.
    Rows,
    /// It is each column's sum over all rows.
    Columns,
}

/// A formula while it is being written.
pub(super) struct Terms<'a> {
    program: &'a Program,
    shape: &'a [usize],
    running: Option<ValueId>,
    /// The term for each node's result. That of a sum by columns is what is summed.
    computed: Vec<(ValueId, usize)>,
    pub formula: Formula,
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

/// No node adds more terms to a formula than this.
pub(super) fn term_bound(node: &Node) -> usize {
    1 + node.inputs.len()
}

impl<'a> Terms<'a> {
    pub fn new(program: &'a Program, shape: &'a [usize], running: Option<ValueId>) -> Self {
        let (computed, formula, inputs, outputs) = Default::default();
        Self { program, shape, running, computed, formula, inputs, outputs }
    }

    /// Adds a node, after any that it reads.
    pub fn add(&mut self, node: usize, extent: Extent) {
        let Node { op, inputs, outputs, .. } = &self.program.nodes[node];
        // Operands broadcast to the node's own result, which may lack the last axis.
        let by_row =
            op.is_elementwise() && self.program.ty(outputs[0]).shape.len() < self.shape.len();
        let operands: Vec<_> = inputs.iter().map(|&input| self.operand(input, by_row)).collect();
        let dtype = self.program.ty(inputs[inputs.len() - 1]).dtype;
        let term = match *op {
            // Terms that are not i32 are f32 already.
            Op::Function(Function::Cast(DType::F32)) if dtype != DType::I32 => operands[0],
            Op::Function(function) if function != Function::Detach => {
                self.term(Term::typed(function, dtype, &operands))
            }
            Op::Reduce(ref reduce) if extent == Extent::Rows => {
                self.term(Term::ReduceRow(reduce.kind, operands[0]))
            }
            _ => operands[0],
        };
        self.computed.push((outputs[0], term));
    }

    /// Has the formula write the result of one of its nodes.
    pub fn store(&mut self, value: ValueId, extent: Extent) {
        let term = self.operand(value, false);
        self.outputs.push(value);
        self.formula.results.push(match extent {
            Extent::Full => Output::Store(term),
            Extent::Rows => Output::StoreRow(term),
            Extent::Columns => Output::SumColumns(term),
        });
    }

    /// Makes `value` the last term.
    pub fn end_with(&mut self, value: ValueId) {
        let term = self.operand(value, false);
        if term + 1 != self.formula.terms.len() {
            self.formula.terms.push(Term::apply(Function::Detach, &[term]));
        }
    }

    fn operand(&mut self, value: ValueId, by_row: bool) -> usize {
        if let Some(&(_, term)) = self.computed.iter().find(|(known, _)| *known == value) {
            return term;
        }
        let term = match &self.program.producer(value).op {
            _ if self.running == Some(value) => Term::Running,
            Op::Source(Source::Constant { bits, .. }) if bits.len() == 1 => Term::Constant(bits[0]),
            _ if by_row => self.input(value, Term::RowInput),
            _ if self.program.ty(value).shape == self.shape => self.input(value, Term::Input),
            _ => self.input(value, Term::Broadcast),
        };
        self.term(term)
    }

    /// The term that reads `value` in one `way`. A value that is read in two ways is two inputs.
    fn input(&mut self, value: ValueId, way: fn(usize) -> Term) -> Term {
        let is_it = |&it: &usize| self.inputs[it] == value && self.formula.terms.contains(&way(it));
        way((0..self.inputs.len()).find(is_it).unwrap_or_else(|| {
            self.inputs.push(value);
            self.inputs.len() - 1
        }))
    }

    fn term(&mut self, term: Term) -> usize {
        let terms = &mut self.formula.terms;
        terms.iter().position(|known| *known == term).unwrap_or_else(|| {
            terms.push(term);
            terms.len() - 1
        })
    }
}

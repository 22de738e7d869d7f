//! `aᵀb + cᵀd` is one product of the stacked rows.
//!
//! A recurrent layer's weight gets such a term from each step of the sequence, and any weight from each micro-batch.
//! With few rows, adding a term to the sum takes longer than multiplying it. An embedding's gradient is such a product
//! too, with ids for one of its factors.

use std::collections::HashMap;

use shardwise_graph::ops::{Function, MatMul, Op, ScatterAdd};
use shardwise_graph::{DType, Expr, Node, Program, Uses};

use crate::Rewritten;
use crate::rewrite::{Rewriter, rewrite};

/// The most rows of a product that is joined to others.
const FEW_ROWS: usize = 128;

/// A product of so many rows runs at full speed. A longer one would only keep more operands waiting.
const ENOUGH_ROWS: usize = 1024;

/// Joins the small products of a sum, where nothing else reads them or the partial sums.
pub fn join_products(program: &Program) -> Rewritten {
    let uses = Uses::of(program);
    let mut open = HashMap::new();
    rewrite(program, |new, node| {
        let sum = if is_small_product(program, node) {
            let factors = [0, 1].map(|it| new.value(node.inputs[it]));
            let rows = program.ty(node.inputs[0]).rows();
            Sum { rows, products: vec![(node.op.clone(), factors)], rest: None }
        } else if is_sum(program, node) && node.inputs.iter().any(|it| open.contains_key(it)) {
            let [first, second] = [0, 1].map(|it| node.inputs[it]).map(|term| {
                let closed = || Sum { rows: 0, products: Vec::new(), rest: Some(new.value(term)) };
                open.remove(&term).unwrap_or_else(closed)
            });
            first.plus(second)
        } else {
            return new.copy(node);
        };
        let reader = uses.only_reader(node.outputs[0]);
        if sum.rows < ENOUGH_ROWS && reader.is_some_and(|it| is_sum(program, &program.nodes[it])) {
            open.insert(node.outputs[0], sum);
        } else if sum.products.windows(2).any(|it| it[0].0 == it[1].0) {
            return vec![sum.record(new)];
        }
        // The copy is dropped if the sum is joined later.
        new.copy(node)
    })
}

/// Products that are yet to be recorded, and the total of all other terms.
struct Sum {
    products: Vec<(Op, [Expr; 2])>,
    rows: usize,
    rest: Option<Expr>,
}

impl Sum {
    fn plus(mut self, other: Self) -> Self {
        self.products.extend(other.products);
        let rest = self.rest.into_iter().chain(other.rest).reduce(|a, b| a + b);
        Self { products: self.products, rows: self.rows + other.rows, rest }
    }

    fn record(self, new: &Rewriter) -> Expr {
        let joined = self.products.chunk_by(|a, b| a.0 == b.0).map(|alike| {
            let stacked = [0, 1].map(|side| {
                let as_rows = |(_, factors): &(Op, [Expr; 2])| {
                    let (factor, rows) =
                        (&factors[side], factors[0].elements() / factors[0].channels());
                    match factor.dtype() {
                        DType::I32 => factor.reshape([rows]),
                        _ if factor.shape().len() == 2 => factor.clone(),
                        _ => factor.reshape([rows, factor.channels()]),
                    }
                };
                new.graph.concat(&alike.iter().map(as_rows).collect::<Vec<_>>(), 0)
            });
            new.record(alike[0].0.clone(), &stacked).remove(0)
        });
        self.rest.into_iter().chain(joined).reduce(|sum, term| sum + term).expect("it has terms")
    }
}

/// Whether its operands are cheaper to copy than its result is to add.
fn is_small_product(program: &Program, node: &Node) -> bool {
    let operands = || node.inputs.iter().map(|&it| program.ty(it));
    let most_rows = match node.op {
        Op::MatMul(MatMul::LeftTransposed)
            if operands().all(|it| it.dtype == DType::F32 && it.shape.len() == 2) =>
        {
            FEW_ROWS
        }
        // However many rows it adds, it passes over the whole table.
        Op::ScatterAdd(ScatterAdd { batch_axes: 0, .. }) => ENOUGH_ROWS,
        _ => return false,
    };
    program.ty(node.inputs[0]).rows() <= most_rows
        && operands().map(|it| it.elements()).sum::<usize>()
            < program.ty(node.outputs[0]).elements()
}

/// Whether it adds two different values with no broadcasting.
fn is_sum(program: &Program, node: &Node) -> bool {
    matches!(node.op, Op::Function(Function::Add))
        && node.inputs[0] != node.inputs[1]
        && node.inputs.iter().all(|&input| program.ty(input) == program.ty(node.outputs[0]))
}

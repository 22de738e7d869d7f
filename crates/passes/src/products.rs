//! `aᵀb + cᵀd` is one product of the stacked rows.
//!
//! A recurrent layer's weight gets such a term from each step of the sequence. With few rows, adding a term
//! to the sum takes longer than multiplying it.

use std::collections::HashMap;

use shardwise_graph::ops::{Function, MatMul, Op};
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
            let [a, b] = [0, 1].map(|it| new.value(node.inputs[it]));
            Sum { rows: a.shape()[0], products: vec![[a, b]], rest: None }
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
        } else if sum.products.len() > 1 {
            return vec![sum.record(new)];
        }
        // The copy is dropped if the sum is joined later.
        new.copy(node)
    })
}

/// Products that are yet to be recorded, and the total of all other terms.
struct Sum {
    products: Vec<[Expr; 2]>,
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
        let stacked = [0, 1].map(|side| {
            new.graph
                .concat(&self.products.iter().map(|it| it[side].clone()).collect::<Vec<_>>(), 0)
        });
        let product = new.record(MatMul::LeftTransposed.into(), &stacked).remove(0);
        self.rest.into_iter().fold(product, |product, rest| rest + product)
    }
}

/// Whether its operands are cheaper to copy than its result is to add.
fn is_small_product(program: &Program, node: &Node) -> bool {
    let Op::MatMul(MatMul::LeftTransposed) = node.op else { return false };
    let [a, b] = [0, 1].map(|it| program.ty(node.inputs[it]));
    [a, b].iter().all(|it| it.dtype == DType::F32 && it.shape.len() == 2)
        && a.rows() <= FEW_ROWS
        && a.elements() + b.elements() < program.ty(node.outputs[0]).elements()
}

/// Whether it adds two different values with no broadcasting.
fn is_sum(program: &Program, node: &Node) -> bool {
    matches!(node.op, Op::Function(Function::Add))
        && node.inputs[0] != node.inputs[1]
        && node.inputs.iter().all(|&input| program.ty(input) == program.ty(node.outputs[0]))
}

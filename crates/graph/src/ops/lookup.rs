use super::{Inferred, Op, Rules, require_real};
use crate::autodiff::{Backward, Gradients};
use crate::axes::{Axes, Dim, Part, rows};
use crate::{DType, Expr, TensorType};

/// From a table `[rows, c]` and integer ids of any shape, the row of each id: `[..., c]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lookup {
    /// The id of the first row. The table may be part of a larger one, and other ids then get zeros.
    pub first: usize,
}

/// From `dy` and the ids, the whole table's gradient `[rows, c]`. A row that no id names is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LookupGradient {
    /// The table's height.
    pub rows: usize,
    /// As in the forward op.
    pub first: usize,
}

impl Rules for Lookup {
    fn name(&self) -> &'static str {
        "lookup"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (table, ids) = (inputs[0], inputs[1]);
        require_real(&[table])?;
        if table.shape.len() != 2 || ids.dtype != DType::I32 {
            return Err(format!("needs a table [rows, c] and integer ids, not {table} and {ids}"));
        }
        Ok(vec![TensorType::f32([&ids.shape[..], &[table.columns()]].concat())])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (table, ids) = (&node.inputs[0], &node.inputs[1]);
        let op = LookupGradient { rows: table.shape()[0], first: self.first };
        Ok(vec![Some(table.graph.apply(op, &[node.dy(), ids])), None])
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let ids = rows(inputs[1].shape.len());
        Some(Axes::new(["ck", ids], [&format!("{ids}k")[..]]).with('c', Dim::Run('c')))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(Self { first: part.of('c')?.start }.into())
    }
}

impl Rules for LookupGradient {
    fn name(&self) -> &'static str {
        "lookup gradient"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        Ok(vec![TensorType::f32([self.rows, inputs[0].columns()])])
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let ids = rows(inputs[1].shape.len());
        Some(Axes::new([&format!("{ids}k")[..], ids], ["ck"]).with('c', Dim::Run('c')))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        part.of('c').map(|ids| Self { rows: ids.len(), first: ids.start }.into())
    }
}

impl Expr {
    /// The row of this table `[rows, c]` for each of the integer `ids`: an embedding. A run refuses
    /// an input whose ids fall outside `0..rows`.
    pub fn lookup(&self, ids: &Expr) -> Expr {
        let found = self.graph.apply(Lookup { first: 0 }, &[self, ids]);
        if found.id.is_some() {
            ids.limit_to_classes(self.shape()[0]);
        }
        found
    }
}

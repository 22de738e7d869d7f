//! Reading and adding at positions that are themselves a tensor.

use crate::axes::{Axes, Dim, Part, elements, rows};
use crate::ops::{Backward, Gradients, Inferred, Op, Role, Rounding, Rules, require_f32};
use crate::{DType, Expr, TensorType};

/// From tables `[b.., rows, c]` and i32 ids `[b.., j..]`, the row of each id in its own table:
/// `[b.., j.., c]`. With no `b..` it is an embedding. The tables may have any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gather {
    /// The id of the first row. A table may be part of a larger one, and other ids then get zeros.
    pub first: usize,
}

/// The reverse of a [`Gather`]: from rows `[b.., j.., c]` and their ids, the tables `[b.., rows, c]`
/// in which each row is the sum of those with its id, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScatterAdd {
    /// The number of axes in `b..`.
    pub batch_axes: usize,
    /// A table's height.
    pub rows: usize,
    /// The id of the first row. Rows with ids that a table lacks are dropped.
    pub first: usize,
}

/// Its i32 operand, which a run refuses unless each element is in `0..limit`. A pass carries it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckIndex {
    /// The call that uses the indices, for the error.
    pub user: &'static str,
    /// The number of valid indices.
    pub limit: usize,
}

/// The words for the tables, the ids and the rows. A table's rows are `c`, since cutting an
/// embedding by its vocabulary matches cutting a tied output layer by its channels.
fn words(ids: &TensorType, batch_axes: usize) -> [String; 3] {
    let ids = rows(ids.shape.len());
    [format!("{}ck", &ids[..batch_axes]), ids.into(), format!("{ids}k")]
}

impl Rules for Gather {
    fn name(&self) -> &'static str {
        "gather"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (tables, ids) = (inputs[0], inputs[1]);
        match &tables.shape[..] {
            [batch @ .., _, columns] if ids.dtype == DType::I32 && ids.shape.starts_with(batch) => {
                Ok(vec![tables.with_shape([&ids.shape[..], &[*columns]].concat())])
            }
            _ => Err(format!("needs a table [rows, c] and integer ids, not {tables} and {ids}")),
        }
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let (shape, ids) = (node.inputs[0].shape(), &node.inputs[1]);
        let batch_axes = shape.len() - 2;
        let op = ScatterAdd { batch_axes, rows: shape[batch_axes], first: self.first };
        Ok(vec![Some(ids.graph.apply(op, &[node.dy(), ids])), None])
    }

    /// It starts a residual stream, which must stay f32.
    fn rounding(&self) -> Rounding {
        Rounding::Wide(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Lookup
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let [tables, ids, found] = words(inputs[1], inputs[0].shape.len() - 2);
        // Parts of a table give partial sums, and only f32 is summed between workers.
        let table_rows = if inputs[0].dtype == DType::F32 { Dim::Run('c') } else { Dim::Whole };
        Some(Axes::new([tables, ids], [found]).with('c', table_rows))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        Some(Self { first: self.first + part.of('c')?.start }.into())
    }
}

impl Rules for ScatterAdd {
    fn name(&self) -> &'static str {
        "scatter add"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        let (added, ids) = (inputs[0], inputs[1]);
        require_f32(&[added])?;
        let batch = &ids.shape[..self.batch_axes];
        Ok(vec![TensorType::f32([batch, &[self.rows, added.columns()]].concat())])
    }

    fn gradient(&self, node: &Backward) -> Gradients {
        let ids = &node.inputs[1];
        Ok(vec![Some(ids.graph.apply(Gather { first: self.first }, &[node.dy(), ids])), None])
    }

    fn rounding(&self) -> Rounding {
        Rounding::Wide(1)
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::Lookup
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, inputs: &[&TensorType], _: &TensorType) -> Option<Axes> {
        let [tables, ids, added] = words(inputs[1], self.batch_axes);
        Some(Axes::new([added, ids], [tables]).with('c', Dim::Run('c')))
    }

    fn for_part(&self, part: Part) -> Option<Op> {
        part.of('c')
            .map(|ids| Self { rows: ids.len(), first: self.first + ids.start, ..*self }.into())
    }
}

impl Rules for CheckIndex {
    fn name(&self) -> &'static str {
        self.user
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        match inputs[0].dtype {
            DType::I32 => Ok(vec![inputs[0].clone()]),
            _ => Err(format!("needs integer indices, not {}", inputs[0])),
        }
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        Ok(vec![None])
    }

    fn rounding(&self) -> Rounding {
        Rounding::View
    }

    fn role(&self, _: &[&TensorType], _: &TensorType) -> Role {
        Role::View
    }

    fn flops(&self, _: &[&TensorType], _: &TensorType) -> u64 {
        0
    }

    fn axes(&self, _: &[&TensorType], result: &TensorType) -> Option<Axes> {
        let word = elements(result.shape.len());
        Some(Axes::new([&word], [&word]))
    }
}

impl Expr {
    /// The row of this table `[rows, c]` for each of the integer `ids`: an embedding. A run refuses
    /// ids outside `0..rows`.
    pub fn lookup(&self, ids: &Expr) -> Expr {
        match self.shape()[..] {
            [rows, _] => self.gather_rows(&ids.checked("lookup", rows)).real_unless_discrete(),
            _ => self.graph.fail("lookup", format!("needs a table [rows, c], not {self:?}")),
        }
    }

    /// The positions `ids` of `axis`, whose shape takes the place of that axis: NumPy's `take`. A run
    /// refuses ids that the axis lacks.
    pub fn index_select(&self, axis: usize, ids: &Expr) -> Expr {
        let Some(size) = self.size("index_select", axis) else { return self.graph.placeholder() };
        let (shape, ids) = (self.shape(), ids.checked("index_select", size));
        let (outer, inner) = (&shape[..axis], &shape[axis + 1..]);
        let tables = self.reshape([outer, &[size, inner.iter().product()]].concat());
        let found = tables.gather_rows(&ids.broadcast_to([outer, &ids.shape()].concat()));
        found.reshape([outer, &ids.shape(), inner].concat())
    }

    /// Reverses `axis`.
    pub fn flip(&self, axis: usize) -> Expr {
        let Some(size) = self.size("flip", axis) else { return self.graph.placeholder() };
        if i32::try_from(size).is_err() {
            return self.graph.fail("flip", format!("{size} positions are past the limit of 2^31"));
        }
        let ids: Vec<_> = (0..size as i32).rev().collect();
        self.index_select(axis, &self.graph.integer_constant([size], &ids))
    }

    /// For each of `ids`, the element at that position of `axis` and at its own along the others:
    /// PyTorch's `gather`. The shapes agree outside `axis`. A run refuses ids that the axis lacks.
    pub fn gather(&self, axis: usize, ids: &Expr) -> Expr {
        let Some([x, ids]) = self.beside_ids("gather", axis, ids) else {
            return self.graph.placeholder();
        };
        let last = ids.shape().len() - 1;
        x.unsqueeze(last + 1).gather_rows(&ids).reshape(ids.shape()).swap_axes(axis, last)
    }

    /// Adds each of `values` where [`gather`](Self::gather) would read for the id beside it:
    /// PyTorch's `scatter_add`. The order of the sums is fixed.
    pub fn scatter_add(&self, axis: usize, ids: &Expr, values: &Expr) -> Expr {
        let values = values.real().broadcast_to(ids.shape());
        let Some([x, ids]) = self.beside_ids("scatter_add", axis, ids) else {
            return self.graph.placeholder();
        };
        let last = ids.shape().len() - 1;
        let added = values.swap_axes(axis, last).unsqueeze(last + 1);
        self + added.scatter_rows(&ids, last, x.channels()).reshape(x.shape()).swap_axes(axis, last)
    }

    /// As [`scatter_add`](Self::scatter_add), but the values replace these elements. Those with equal
    /// ids are still summed.
    pub fn scatter(&self, axis: usize, ids: &Expr, values: &Expr) -> Expr {
        let zeros = self.graph.scalar(0.0).broadcast_to(self.shape());
        let is_hit = zeros.scatter_add(axis, ids, &self.graph.scalar(1.0));
        is_hit.select(&zeros.scatter_add(axis, ids, values), self)
    }

    /// These indices, which a run refuses unless they are in `0..limit`.
    pub(crate) fn checked(&self, user: &'static str, limit: usize) -> Expr {
        // A composite's indices were checked when it was recorded.
        if self.graph.0.borrow().is_decomposing {
            return self.clone();
        }
        let ids = if self.dtype().is_integer() { self.cast(DType::I32) } else { self.clone() };
        self.graph.apply(CheckIndex { user, limit }, &[&ids])
    }

    /// Records a [`Gather`] from these tables.
    pub(crate) fn gather_rows(&self, ids: &Expr) -> Expr {
        self.graph.apply(Gather { first: 0 }, &[self, ids])
    }

    /// Records a [`ScatterAdd`] of these rows.
    pub(crate) fn scatter_rows(&self, ids: &Expr, batch_axes: usize, rows: usize) -> Expr {
        self.graph.apply(ScatterAdd { batch_axes, rows, first: 0 }, &[self, ids])
    }

    /// A table may be stored in 16 bits, but what a model makes of its rows is f32.
    fn real_unless_discrete(self) -> Expr {
        if self.dtype().is_real() { self.real() } else { self }
    }

    /// This expression and the checked `ids`, each with `axis` as its last.
    fn beside_ids(&self, user: &'static str, axis: usize, ids: &Expr) -> Option<[Expr; 2]> {
        let (size, shape, theirs) = (self.size(user, axis)?, self.shape(), ids.shape());
        let agrees = |other: usize| other == axis || shape[other] == theirs[other];
        if theirs.len() != shape.len() || !(0..shape.len()).all(agrees) {
            self.graph
                .fail(user, format!("{shape:?} and ids {theirs:?} differ outside axis {axis}"));
            return None;
        }
        let both = [self, &ids.checked(user, size)].map(|x| x.swap_axes(axis, shape.len() - 1));
        both.iter().all(|x| x.id.is_some()).then_some(both)
    }
}

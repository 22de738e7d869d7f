//! What moves between workers.
//!
//! A model is written for one worker. Splitting it gives each worker a program of its own, and
//! only those hold a [`Transfer`].

use std::ops::Range;
use std::sync::Arc;

use super::ReduceKind;
use crate::axes::Axes;
use crate::ops::{Backward, Gradients, Inferred, Role, Rounding, Rules, no_gradient, require_f32};
use crate::{Expr, TensorType};

/// The one op that moves data. All workers that take part run theirs in the same order, and one is
/// never dropped, as another worker may need it.
#[derive(Clone, Debug, PartialEq)]
pub enum Transfer {
    /// Each result is its operand, combined over all workers in the order of their ranks.
    AllReduce {
        /// How they combine.
        kind: ReduceKind,
        /// Whether there is other work to do before its results are needed.
        background: bool,
    },
    /// A sum over all workers in the background, with the plan's compression. The second operand is
    /// what compression has left out so far, and the second result is its next value.
    CompressedSum,
    /// Boxes of the operand go to other workers, and the result is made of boxes from them.
    Route(Route),
}

impl Transfer {
    /// Whether other work goes on while it runs.
    pub fn is_background(&self) -> bool {
        match self {
            Self::AllReduce { background, .. } | Self::Route(Route { background, .. }) => {
                *background
            }
            Self::CompressedSum => true,
        }
    }

    /// Whether it reads its operand meanwhile too. A sum works on its results alone.
    pub fn reads_in_background(&self) -> bool {
        matches!(self, Self::Route(Route { background: true, .. }))
    }
}

/// One worker's part in a change of layout.
///
/// All boxes for one worker travel as one message, in the order of their list. A worker with
/// nothing to send has a scalar as its operand, and one with nothing to receive has one as its
/// result. Real numbers travel as f32.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// The worker whose part it is.
    pub rank: usize,
    /// The result's shape and element type.
    pub result: TensorType,
    /// The result's positions in the whole tensor, along each dimension. Equal routes of one operand so give the same.
    pub region: Vec<Vec<Range<isize>>>,
    /// What the result starts as, unless boxes that are copied cover all of it.
    pub fill: Option<f32>,
    /// Boxes of the operand. Those for the worker itself pair up with its own in `receives`.
    pub sends: Arc<[Piece]>,
    /// Boxes of the result, which are written in this order.
    pub receives: Arc<[Piece]>,
    /// Whether there is other work to do before its result is needed.
    pub background: bool,
}

impl Route {
    /// Where all of `operand` is copied to one box of the result, and all else comes from other workers: the index
    /// of that box's first element. The operand may then lie there already.
    pub fn own_offset(&self, operand: &TensorType) -> Option<usize> {
        let mut own = self.receives.iter().filter(|it| it.worker == self.rank);
        let ranges = &own.next().filter(|_| own.next().is_none())?.ranges;
        let only_copies =
            self.fill.is_none() && self.receives.iter().all(|it| it.combine.is_none());
        let is_all = ranges.iter().map(Range::len).eq(operand.shape.iter().copied());
        let dims = ranges.iter().zip(&self.result.shape);
        (only_copies && is_all)
            .then(|| dims.fold(0, |offset, (range, size)| offset * size + range.start))
    }
}

/// A box of a tensor, on its way to or from a worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// The other end.
    pub worker: usize,
    /// The box's positions along each dimension.
    pub ranges: Vec<Range<usize>>,
    /// How a box that is received combines with what the result holds there. If not, it is copied.
    pub combine: Option<ReduceKind>,
}

impl Piece {
    /// The number of elements in the box.
    pub fn elements(&self) -> usize {
        self.ranges.iter().map(Range::len).product()
    }
}

impl Rules for Transfer {
    fn name(&self) -> &'static str {
        match self {
            Self::AllReduce { .. } => "all-reduce",
            Self::CompressedSum => "compressed all-reduce",
            Self::Route(_) => "transfer",
        }
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        if let Self::Route(route) = self {
            return Ok(vec![route.result.clone()]);
        }
        require_f32(inputs)?;
        Ok(inputs.iter().map(|&ty| ty.clone()).collect())
    }

    fn gradient(&self, _: &Backward) -> Gradients {
        no_gradient()
    }

    /// What travels is f32, so that its two ends agree.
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

    fn may_overwrite(&self, _: usize) -> bool {
        !matches!(self, Self::Route(_))
    }
}

/// Says how a value reaches the workers. It is that value itself, and splitting removes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// Whether each worker has computed a value of its own, and the result is their sum.
    pub sums: bool,
    /// If the value takes a sum over all workers, that is compressed, and the state of this name
    /// keeps what is left out.
    pub feedback: Option<String>,
}

impl Rules for Share {
    fn name(&self) -> &'static str {
        "share"
    }

    fn infer(&self, inputs: &[&TensorType]) -> Inferred {
        require_f32(inputs)?;
        Ok(vec![inputs[0].clone()])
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

impl Expr {
    /// See [`Share`]. Only a graph that will be split may hold it.
    #[doc(hidden)]
    pub fn share(&self, share: Share) -> Expr {
        let origin = self.producer().map(|node| node.origin).unwrap_or_default();
        self.graph.with_origin(origin, || self.graph.apply(share, &[self]))
    }
}

//! The patterns that become stages of an epilogue. In each, `v` is the running value.

use std::sync::LazyLock;

use shardwise_graph::fused::Stage;
use shardwise_graph::ops::{
    CenteredSums, Function, Moments, Normalize, Op, Reduce, ReduceKind, Update,
};
use shardwise_graph::{DType, Node, Program, ValueId};
use shardwise_passes::pattern::{Match, Pattern, op, value, when};

use super::activation::Activations;

/// A pattern, and the stage for it unless the operands' shapes or types rule that out.
pub(super) struct Fusion(pub Pattern, pub fn(&Site) -> Option<Stage<ValueId>>);

/// The first that fits is taken.
pub(super) static FUSIONS: LazyLock<Vec<Fusion>> = LazyLock::new(|| {
    use Function::{Add, Gate, Mul, Relu};
    let (v, tensor, vector) = (|| value("v"), || value("tensor"), || value("vector"));
    let is_sum = |op: &Op| matches!(op, Op::Reduce(Reduce { kind: ReduceKind::Sum, .. }));
    vec![
        Fusion(op(Relu, [v()]), |_| Some(Stage::Relu)),
        Fusion(op(Add, [v(), op(Mul, [tensor(), vector()])]), |site| {
            Some(Stage::Add(site.tensor()?, Some(site.vector()?)))
        }),
        Fusion(op(Add, [v(), tensor()]), |site| Some(Stage::Add(site.tensor()?, None))),
        Fusion(op(Add, [v(), vector()]), |site| Some(Stage::Shift(site.vector()?))),
        Fusion(op(Mul, [v(), vector()]), |site| Some(Stage::Scale(site.vector()?))),
        Fusion(op(Gate, [v(), tensor()]), |site| {
            Some(match site.activations.of(site.tensor()?) {
                Some(activation) => Stage::Gate(activation.x, Some(activation.norm)),
                None => Stage::Gate(site.tensor()?, None),
            })
        }),
        Fusion(op(Normalize, [v()]), |site| Some(Stage::Normalize(site.operands(1)))),
        Fusion(when(is_sum, [v()]), |site| {
            let sums = site.root().outputs[0];
            sums_columns(site.program, site.root()).then_some(Stage::Sum(sums))
        }),
        Fusion(op(Moments, [v()]), |site| Some(Stage::Moments(site.results()))),
        Fusion(op(CenteredSums, [v()]), |site| {
            let [x, mean] = site.operands(1);
            Some(Stage::CenteredSums { x, mean, sums: site.results() })
        }),
        Fusion(when(Op::is::<Update>, [v()]), |site| {
            let Node { op, inputs, outputs, .. } = site.root();
            let (states, next) = (inputs[Update::PARAMETER..].to_vec(), outputs.clone());
            Some(Stage::Update { rule: *op.get()?, scalars: site.operands(1), states, next })
        }),
    ]
});

/// Where a pattern fits.
pub(super) struct Site<'a> {
    pub program: &'a Program,
    pub activations: &'a Activations,
    pub found: &'a Match,
}

impl Site<'_> {
    fn root(&self) -> &Node {
        &self.program.nodes[self.found.nodes[0]]
    }

    fn operands<const N: usize>(&self, first: usize) -> [ValueId; N] {
        std::array::from_fn(|index| self.root().inputs[first + index])
    }

    fn results<const N: usize>(&self) -> [ValueId; N] {
        std::array::from_fn(|index| self.root().outputs[index])
    }

    /// The operand `tensor`, if it has the running value's shape.
    fn tensor(&self) -> Option<ValueId> {
        let [tensor, v] = ["tensor", "v"].map(|name| self.found.value(name));
        (self.program.ty(tensor).shape == self.program.ty(v).shape).then_some(tensor)
    }

    /// The operand `vector`, if it has an f32 for each channel of the running value.
    fn vector(&self) -> Option<ValueId> {
        let [vector, v] = ["vector", "v"].map(|name| self.program.ty(self.found.value(name)));
        let fits = vector.shape == [v.columns()] && v.shape.len() > vector.shape.len();
        (fits && vector.dtype == DType::F32).then(|| self.found.value("vector"))
    }
}

/// Whether `node` sums each column over all rows.
pub(super) fn sums_columns(program: &Program, node: &Node) -> bool {
    let Op::Reduce(Reduce { kind: ReduceKind::Sum, axes }) = &node.op else { return false };
    axes.start == 0 && axes.end + 1 == program.ty(node.inputs[0]).shape.len()
}

//! Passes from one [`Program`] to another.
//!
//! Recording a graph only records. [`Pipeline::prepare`] then simplifies the forward pass and
//! differentiates it, which gives the program that workers divide among themselves.
//! [`Pipeline::lower`] fits one worker's program to its device.
//!
//! ```
//! use shardwise_graph::Graph;
//! use shardwise_passes::simplify;
//!
//! let graph = Graph::new();
//! let weight = graph.state("weight", [5, 3]);
//! graph.output("y", &(graph.input("x", [8, 3]) * 1.0).matmul(&weight.transpose()));
//! let program = simplify(&graph.finish()?)?;
//! assert!(program.to_string().contains("%2: f32[8, 5] = matmul %1 %0"));
//! # Ok::<(), shardwise_graph::GraphError>(())
//! ```

mod check_indices;
mod decompose;
mod differentiate;
mod merge;
mod moments;
pub mod pattern;
mod permutes;
mod precision;
mod products;
mod recognize;
mod recompute;
mod rewrite;
mod rules;
mod simplify;
mod slices;

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{GraphError, Node, Precision, Program};

pub use check_indices::check_indices;
pub use decompose::decompose;
pub use differentiate::differentiate;
pub use merge::merge_equal_nodes;
pub use moments::distribute_moments;
pub use permutes::sink_permutes;
pub use precision::choose_precision;
pub use products::join_products;
pub use recognize::recognize;
pub use recompute::recompute;
pub use simplify::simplify;
pub use slices::hoist_slices;

/// What a pass gives. It fails only where its result would be past a graph's limits, or where an op
/// has no gradient.
pub type Rewritten = Result<Program, GraphError>;

/// The passes that only make a program faster or smaller, and so can be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Optimization {
    /// See [`sink_permutes`].
    SinkPermutes,
    /// See [`recognize`].
    Recognize,
    /// See [`simplify`].
    Simplify,
    /// See [`merge_equal_nodes`].
    MergeEqualNodes,
    /// See [`hoist_slices`].
    HoistSlices,
    /// See [`distribute_moments`].
    DistributeMoments,
    /// Runs composites as their kernels. Without it, all are decomposed.
    CompositeKernels,
    /// See [`join_products`].
    JoinProducts,
    /// See [`recompute`].
    Recompute,
}

impl Optimization {
    /// All of them.
    pub const ALL: &[Self] = &[
        Self::SinkPermutes,
        Self::Recognize,
        Self::Simplify,
        Self::MergeEqualNodes,
        Self::HoistSlices,
        Self::DistributeMoments,
        Self::CompositeKernels,
        Self::JoinProducts,
        Self::Recompute,
    ];
}

/// Which passes run, and who watches. By default all run, unwatched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pipeline {
    /// A bit for each [`Optimization`] that is left out.
    skipped: u32,
    /// Whether the caller writes the inputs into the arena, so that nothing can check them before a run.
    pub inputs_in_place: bool,
    /// Is given each pass's name and result.
    pub observer: Option<fn(&str, &Program)>,
}

impl Pipeline {
    /// The same without one optimisation.
    #[must_use]
    pub fn without(self, optimization: Optimization) -> Self {
        Self { skipped: self.skipped | 1 << optimization as u32, ..self }
    }

    /// Turns a recorded program into one with no requests left in it but those for splitting.
    /// `is_cut` says whether a strategy cuts a layer along an axis.
    pub fn prepare(&self, recorded: &Program, is_cut: impl Fn(&str, char) -> bool) -> Rewritten {
        use Optimization::*;
        self.observe("Record", recorded);
        // A gradient for an intermediate value needs that value to stay just where it is.
        let all_off = Self { skipped: u32::MAX, ..*self };
        let passes = if has_intermediate_variable(recorded) { &all_off } else { self };
        let needs_parts = |_: &Program, node: &Node| {
            node.op.composite().is_some_and(|op| {
                let is_cut = |&axis: &char| is_cut(&node.origin.layer, axis);
                !op.stays_whole() || op.axes_of_parts().iter().any(is_cut)
            })
        };
        let program = self.run("CheckIndices", check_indices(recorded, !self.inputs_in_place))?;
        let program = passes.optimize(SinkPermutes, program, sink_permutes)?;
        let program = passes.optimize(Recognize, program, recognize)?;
        let program = self.run("Decompose", decompose(program, needs_parts))?;
        let program = passes.optimize(Simplify, program, simplify)?;
        let program = passes.optimize(MergeEqualNodes, program, merge_equal_nodes)?;
        let program = passes.optimize(HoistSlices, program, hoist_slices)?;
        let program = passes.optimize(DistributeMoments, program, distribute_moments)?;
        self.run("Differentiate", differentiate(&program))
    }

    /// Fits a [prepared](Self::prepare) program, or one worker's part of it, to a device. Its values
    /// then have the types that they are stored in.
    pub fn lower(
        &self,
        prepared: &Program,
        precision: Precision,
        has_kernel: impl Fn(&Program, &Node) -> bool,
    ) -> Rewritten {
        use Optimization::*;
        let lacks_kernel = |program: &Program, node: &Node| {
            !self.runs(CompositeKernels) || !has_kernel(program, node)
        };
        let program = self.run("Decompose", decompose(prepared.clone(), lacks_kernel))?;
        let program = self.optimize(Simplify, program, simplify)?;
        let program = self.optimize(JoinProducts, program, join_products)?;
        let program = self.optimize(Recompute, program, recompute)?;
        self.run("ChoosePrecision", Ok(choose_precision(program, precision)))
    }

    fn runs(&self, optimization: Optimization) -> bool {
        self.skipped & 1 << optimization as u32 == 0
    }

    fn optimize(
        &self,
        optimization: Optimization,
        program: Program,
        pass: fn(&Program) -> Rewritten,
    ) -> Rewritten {
        match self.runs(optimization) {
            true => self.run(&format!("{optimization:?}"), pass(&program)),
            false => Ok(program),
        }
    }

    fn run(&self, name: &str, result: Rewritten) -> Rewritten {
        result.inspect(|program| self.observe(name, program))
    }

    fn observe(&self, name: &str, program: &Program) {
        self.observer.inspect(|observer| observer(name, program));
    }
}

/// Whether a gradient is asked for anything but an input or a state.
fn has_intermediate_variable(program: &Program) -> bool {
    rewrite::gradient_requests(program).flat_map(|node| &node.inputs[1..]).any(|&variable| {
        let op = &program.producer(variable).op;
        !matches!(op, Op::Source(Source::Input { .. } | Source::State { .. }))
    })
}

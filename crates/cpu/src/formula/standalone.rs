//! A formula as a pass of its own.

use shardwise_graph::formula::{Formula, Output, Term};
use shardwise_graph::fused::Fused;
use shardwise_graph::ops::Function;

use super::interpreter::{Accumulators, Interpreter};
use super::operand::{Block, BlockRows};
use super::{Operand, UNIT, View};
use crate::Tensor;
use crate::epilogue::{Sums, Total};
use crate::simd::Simd;
use crate::work::{Context, Scratch, Split, Work, task_count};

/// The numbers in a block. Half a dozen lines of this length leave most of the first-level cache to the
/// tensors that stream through it.
const BLOCK: usize = 512;
/// With fewer rows to a task, combining the tasks' sums by column would show.
const FEWEST_SUMMED_ROWS: usize = 32;

/// One formula over one shape.
pub(super) struct Pass {
    interpreter: Interpreter,
    /// The blocks are a grid of these.
    rows: Split,
    columns: Split,
    /// The blocks of each task, in row-major order.
    tasks: Split,
    sums: Sums,
}

/// Passes over memory, in *rounds* that run one after another. Those of a round write different elements.
pub(super) struct Passes<S> {
    s: S,
    rounds: Vec<Vec<Pass>>,
    /// For each round, the pass and the task within it for each of its tasks.
    tasks: Vec<Vec<[usize; 2]>>,
    scratch: Scratch,
}

impl<S> Passes<S> {
    pub fn new(s: S, rounds: Vec<Vec<Pass>>, scratch: Scratch) -> Self {
        let of_pass =
            |(index, pass): (usize, &Pass)| (0..pass.tasks.parts).map(move |it| [index, it]);
        let tasks = rounds.iter().map(|it| it.iter().enumerate().flat_map(of_pass).collect());
        Self { s, tasks: tasks.collect(), rounds, scratch }
    }
}

pub(crate) fn evaluate<S: Simd>(
    s: S,
    formula: &Formula,
    work: &Fused<Tensor>,
    threads: usize,
) -> Box<dyn Work> {
    let rank = work.shape.len();
    let view = |tensor: &Tensor, lacks_last_axis: bool| match lacks_last_axis {
        true => View::by_row(tensor, rank),
        false => View::broadcast(tensor, rank),
    };
    let input = |(index, tensor)| view(tensor, formula.terms.contains(&Term::RowInput(index)));
    let output = |(result, tensor): (&Output, &Tensor)| {
        view(tensor, matches!(result, Output::StoreRow(_)) && tensor.ty.shape.len() < rank)
    };
    let inputs = work.inputs.iter().enumerate().map(input).collect();
    let outputs = formula.results.iter().zip(&work.outputs).map(output).collect();
    let mut scratch = Scratch::default();
    let pass = Pass::new(formula, [inputs, outputs], &work.shape, threads, &mut scratch);
    Box::new(Passes::new(s, vec![vec![pass]], scratch))
}

impl Pass {
    /// `views` are those of the inputs and of the outputs.
    pub fn new(
        formula: &Formula,
        mut views: [Vec<View>; 2],
        shape: &[usize],
        threads: usize,
        scratch: &mut Scratch,
    ) -> Self {
        let by_rows = formula.works_by_rows();
        let shape = if by_rows { shape.to_vec() } else { merge_axes(shape, &mut views) };
        let (elements, width) = (shape.iter().product::<usize>(), shape[shape.len() - 1]);
        let columns = Split::at_most(width, UNIT, if by_rows { width + UNIT } else { BLOCK });
        let rows = Split::at_most(elements / width, 1, BLOCK / width);

        let summed = formula.results.iter().zip(&views[1]);
        let summed = summed.filter(|(result, _)| matches!(result, Output::SumColumns(_)));
        let totals: Vec<_> = summed.map(|(_, view)| Total::Sum(view.matrix.data)).collect();
        let cycles = 4 + formula.terms.iter().map(cycles_per_vector).sum::<usize>();
        let mut count = task_count(elements * cycles / 8, threads);
        if !totals.is_empty() {
            count = count.min(threads.max(rows.total / FEWEST_SUMMED_ROWS));
        }
        let tasks = Split::new(rows.parts * columns.parts, 1, count);
        let sums = Sums::new(totals, width, tasks.parts, scratch);

        let operands = views.map(|views| views.iter().map(|it| Operand::new(it, &shape)).collect());
        let largest = rows.longest() * columns.longest();
        let interpreter = Interpreter::new(formula, operands, largest, scratch);
        Self { interpreter, rows, columns, tasks, sums }
    }
}

/// Roughly, for eight elements.
fn cycles_per_vector(term: &Term) -> usize {
    use Function::*;
    match term {
        Term::Apply { function: Sin | Cos | Pow | FloorDiv, .. } => 200,
        Term::Apply {
            function: Exp | Log | Tanh | Sigmoid | Erf | Gelu | GeluGradient, ..
        } => 16,
        _ => 2,
    }
}

/// Drops axes of size 1, and merges neighbours that every view steps through evenly, so that rows are as
/// long as can be. One axis is left at least.
fn merge_axes(shape: &[usize], views: &mut [Vec<View>; 2]) -> Vec<usize> {
    // The size of each merged axis, and the innermost of the axes in it.
    let mut merged = Vec::<(usize, usize)>::new();
    for (axis, &size) in shape.iter().enumerate().filter(|&(_, &size)| size > 1) {
        let runs_on = |&mut (_, outer): &mut (usize, usize)| {
            views.iter().flatten().all(|view| view.strides[outer] == view.strides[axis] * size)
        };
        let outer = merged.pop_if(runs_on).map_or(1, |(size, _)| size);
        merged.push((outer * size, axis));
    }
    for view in views.iter_mut().flatten() {
        view.strides = merged.iter().map(|&(_, axis)| view.strides[axis]).collect();
        view.strides.resize(merged.len().max(1), 1);
    }
    if merged.is_empty() { vec![1] } else { merged.into_iter().map(|(size, _)| size).collect() }
}

impl<S: Simd> Work for Passes<S> {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &mut Context<'_>) {
        for (passes, tasks) in self.rounds.iter().zip(&self.tasks) {
            context.parallel(tasks.len(), |task| {
                let [pass, own] = tasks[task.index];
                let Pass { interpreter, rows, columns, tasks, sums } = &passes[pass];
                // SAFETY: each task has a group of sums to itself.
                let first = unsafe { sums.clear(task, own, 0..columns.total) };
                let (sums, lines) =
                    (Accumulators { first, pitch: sums.pitch }, task.own(interpreter.lines));
                for block in tasks.part(own) {
                    let (rows, columns) =
                        (rows.part(block / columns.parts), columns.part(block % columns.parts));
                    let block = Block { rows: BlockRows::Run(rows), pitch: columns.len(), columns };
                    // SAFETY: the blocks of the grid are disjoint, and the lines were sized for them.
                    unsafe { interpreter.run(self.s, &block, lines, sums) };
                }
            });
            // SAFETY: all tasks have ended, and a sum's tensor has a value for each column.
            passes.iter().for_each(|pass| unsafe { pass.sums.finish(self.s, context) });
        }
    }
}

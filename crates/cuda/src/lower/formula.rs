//! Formulas: each term as a line of a kernel, and which kernel runs the lines.

use shardwise_graph::DType;
use shardwise_graph::formula::{Formula, Output, Term};
use shardwise_graph::fused::{Fused, Stage};
use shardwise_graph::ops::Function;

use super::reduce::combiner;
use super::rows::Pass;
use super::view::{View, merge_axes};
use super::{Lowering, THREADS};
use crate::launch::{Instance, Tensor, element};

const HEADER: &str = "formula.cuh";
/// The vectors of a row for each thread. With fewer, joining the threads' parts takes longer than
/// making them.
const VECTORS_PER_MEMBER: usize = 4;

/// A formula with its tensors, each seen in the formula's shape.
pub(super) struct Bound {
    /// Each that reads is a [`Term::Input`] of `reads`.
    terms: Vec<Term>,
    reads: Vec<View>,
    /// Each term that is written, with its place.
    writes: Vec<(usize, View)>,
    /// Each term that is summed by column, with its sums.
    sums: Vec<(usize, Tensor)>,
}

impl Bound {
    pub fn new(formula: &Formula, shape: &[usize], inputs: &[Tensor], outputs: &[Tensor]) -> Self {
        let (mut reads, mut writes, mut sums) = (Vec::new(), Vec::new(), Vec::new());
        let bind = |&term: &Term| {
            reads.push(match term {
                Term::Input(at) | Term::Broadcast(at) => View::broadcast(&inputs[at], shape),
                Term::RowInput(at) => View::by_row(&inputs[at], shape),
                _ => return term,
            });
            Term::Input(reads.len() - 1)
        };
        let terms = formula.terms.iter().map(bind).collect();
        for (&output, to) in formula.results.iter().zip(outputs) {
            match output {
                Output::SumColumns(term) => sums.push((term, to.clone())),
                _ if to.shape.len() < shape.len() => {
                    writes.push((output.term(), View::by_row(to, shape)))
                }
                _ => writes.push((output.term(), View::broadcast(to, shape))),
            }
        }
        Self { terms, reads, writes, sums }
    }

    /// Writes the last of `terms`.
    pub fn storing(terms: Vec<Term>, reads: Vec<View>, to: View) -> Self {
        Self { writes: vec![(terms.len() - 1, to)], terms, reads, sums: Vec::new() }
    }

    /// How many of `columns` a thread can take at once: 16 bytes of the narrowest tensor, or 8 elements.
    fn lanes(&self, columns: usize) -> usize {
        let views = || self.reads.iter().chain(self.writes.iter().map(|(_, view)| view));
        let widest = if views().any(|view| view.extent().dtype.size() == 2) { 8 } else { 4 };
        let fits =
            |&lanes: &usize| columns.is_multiple_of(lanes) && views().all(|view| view.takes(lanes));
        [widest, 4].into_iter().find(fits).unwrap_or(1)
    }

    /// The lines that make the terms. In a pass, a thread keeps what all rows share.
    fn term_lines(&self, lanes: usize, is_in_pass: bool) -> Vec<Instance> {
        let line = |(at, term): (usize, &Term)| match *term {
            Term::Input(read) => {
                let view = &self.reads[read];
                let name =
                    if lanes > 1 && view.repeats_along_rows() { "RowOperand" } else { "Operand" };
                let line = line(name, lanes, at, view.strided(Instance::reads));
                Some(match is_in_pass && view.repeats_down_columns() {
                    true => Instance { ty: format!("Invariant<{lanes}, {}>", line.ty), ..line },
                    false => line,
                })
            }
            Term::Constant(bits) => {
                Some(Instance::new(format!("Constant<{lanes}, {at}>")).integers([bits as usize]))
            }
            Term::Apply { function, on_integers, .. } => {
                let name = function_name(function, on_integers);
                let arguments = term.operands().iter().fold(name, |all, it| format!("{all}, {it}"));
                Some(line("Apply", lanes, at, Instance::new(arguments).integers([0])))
            }
            // The kernel sets these.
            Term::Running | Term::ReduceRow(..) => None,
            Term::Broadcast(_) | Term::RowInput(_) => unreachable!("a bound formula reads views"),
        };
        self.terms.iter().enumerate().filter_map(line).collect()
    }

    fn result_lines(&self, lanes: usize) -> Vec<Instance> {
        let line = |(from, view): &(usize, View)| {
            let name = if view.repeats_along_rows() { "RowResult" } else { "Result" };
            line(name, lanes, *from, view.strided(Instance::writes))
        };
        self.writes.iter().map(line).collect()
    }

    /// The row reductions, grouped so that each needs only those of earlier groups.
    fn sweeps(&self, lanes: usize) -> Vec<String> {
        // For each term, the sweeps that must be done before it is known.
        let (mut needs, mut sweeps) = (Vec::new(), Vec::<Vec<String>>::new());
        for (at, term) in self.terms.iter().enumerate() {
            let mut done = term.operands().iter().map(|&it| needs[it]).max().unwrap_or(0);
            if let Term::ReduceRow(kind, from) = *term {
                sweeps.resize(sweeps.len().max(done + 1), Vec::new());
                sweeps[done].push(format!("Reduction<{lanes}, {at}, {}, {from}>", combiner(kind)));
                done += 1;
            }
            needs.push(done);
        }
        sweeps.iter().map(|reductions| format!("Sweep<{}>", reductions.join(", "))).collect()
    }
}

impl Lowering {
    pub(super) fn formula(&mut self, formula: &Formula, work: &Fused<Tensor>) {
        let bound = Bound::new(formula, &work.shape, &work.inputs, &work.outputs);
        if !bound.sums.is_empty() {
            self.with_column_sums(formula.clone(), bound, work);
        } else if formula.terms.iter().any(|term| matches!(term, Term::ReduceRow(..))) {
            self.row_formula(&bound, &work.shape);
        } else {
            self.elementwise(bound);
        }
    }

    /// Runs a formula that has no reduction and no sum.
    pub(super) fn elementwise(&mut self, mut bound: Bound) {
        let written = bound.writes.iter_mut().map(|(_, view)| view);
        merge_axes(&mut bound.reads.iter_mut().chain(written).collect::<Vec<_>>());
        let [rows, columns] = rows_and_columns(&bound.writes[0].1.shape());
        // A small tensor is done soonest with a thread for each element.
        let is_small = rows * columns <= THREADS * self.target.multiprocessors;
        let lanes = if is_small { 1 } else { bound.lanes(columns) };
        let lines =
            chain(lanes, &[bound.term_lines(lanes, false), bound.result_lines(lanes)].concat());
        let instance =
            Instance::new(format!("Formula<{lanes}, {}, {}>", bound.terms.len(), lines.ty));
        let blocks = (rows * columns).div_ceil(lanes * THREADS);
        self.kernel(HEADER, instance.integers([rows, columns]).holding([&lines]), [blocks, 1]);
    }

    /// A formula as a link of `pass`, unless it has nothing to do.
    pub(super) fn formula_link(&mut self, pass: &mut Pass, bound: &Bound) -> Option<Instance> {
        let lanes = pass.lanes;
        let mut lines = [bound.term_lines(lanes, true), bound.result_lines(lanes)].concat();
        for (from, sums) in &bound.sums {
            let parts = self.parts_of_sums(pass, std::slice::from_ref(sums));
            lines.push(
                Instance::new(format!("OfTerm<{lanes}, {from}, Sum<{lanes}>>")).writes(&parts),
            );
        }
        let running = bound.terms.iter().position(|term| *term == Term::Running);
        let (count, running) = (bound.terms.len(), running.map_or(-1, usize::cast_signed));
        let lines = (!lines.is_empty()).then(|| chain(lanes, &lines))?;
        Some(Instance {
            ty: format!("FormulaStage<{lanes}, {count}, {running}, {}>", lines.ty),
            ..lines
        })
    }

    /// Runs a formula that has row reductions, and no sum by columns.
    fn row_formula(&mut self, bound: &Bound, shape: &[usize]) {
        let [rows, columns] = rows_and_columns(shape);
        let lanes = bound.lanes(columns);
        // Few rows would leave most of the GPU idle.
        let (vectors, spare) = (columns / lanes, THREADS * self.target.multiprocessors / rows);
        let members = vectors.div_ceil(VECTORS_PER_MEMBER).max(spare.min(vectors));
        let members = members.next_power_of_two().min(THREADS);

        let chains =
            [bound.term_lines(lanes, false), bound.result_lines(lanes)].map(|it| chain(lanes, &it));
        let (count, sweeps) = (bound.terms.len(), bound.sweeps(lanes).join(", "));
        let instance = Instance::new(format!(
            "RowFormula<{lanes}, {count}, {}, {sweeps}>",
            Instance::types(&chains)
        ))
        .integers([rows, columns, members, self.turn_around(rows * columns).into()]);
        self.kernel(HEADER, instance.holding(&chains), [rows.div_ceil(THREADS / members), 1]);
    }

    /// Sums by column need a thread to walk down the rows, and row reductions need it to walk along
    /// them. So one kernel stores the reductions, and a pass then does all else.
    fn with_column_sums(&mut self, mut formula: Formula, bound: Bound, work: &Fused<Tensor>) {
        let (shape, mut inputs, outputs) =
            (work.shape.clone(), work.inputs.clone(), work.outputs.clone());
        let mut writes = Vec::new();
        for (at, term) in formula.terms.iter_mut().enumerate() {
            if let Term::ReduceRow(..) = term {
                let reduced = self.temporary(DType::F32, &shape[..shape.len() - 1]);
                writes.push((at, View::by_row(&reduced, &shape)));
                *term = Term::RowInput(inputs.len());
                inputs.push(reduced);
            }
        }
        if !writes.is_empty() {
            self.row_formula(&Bound { writes, sums: Vec::new(), ..bound }, &shape);
        }
        let stages = [Stage::Formula { formula, shape, inputs, outputs }];
        self.run_pass(self.pass(&work.shape, &[], &stages), None, &stages);
    }
}

/// The line `name` for term number `term`, with the other template arguments and the fields of `rest`.
fn line(name: &str, lanes: usize, term: usize, rest: Instance) -> Instance {
    Instance { ty: format!("{name}<{lanes}, {term}, {}>", rest.ty), ..rest }
}

fn chain(lanes: usize, lines: &[Instance]) -> Instance {
    Instance::new(format!("Chain<{lanes}, {}>", Instance::types(lines))).holding(lines)
}

/// Its struct in `functions.cuh`.
fn function_name(function: Function, on_integers: bool) -> String {
    let name = match function {
        Function::Cast(DType::Bool) => "Cast<bool>".into(),
        Function::Cast(dtype) => format!("Cast<{}>", element(dtype)),
        _ => format!("{function:?}"),
    };
    if on_integers { format!("OnIntegers<{name}>") } else { name }
}

fn rows_and_columns(shape: &[usize]) -> [usize; 2] {
    [shape.iter().rev().skip(1).product(), shape.last().copied().unwrap_or(1)]
}

//! Unrolls a step over micro-batches: each op on samples is recorded once for each of them.
//!
//! What is summed over the samples, as a weight's gradient is, is summed over the micro-batches, so the result is the
//! whole batch's. On one worker, only one micro-batch's activations then exist at a time. With runs of layers on
//! different workers it is the pipeline of Huang et al., "GPipe" (2019).

use shardwise_graph::axes::{Combine, Part};
use shardwise_graph::ops::{Op, ReduceKind, Role};
use shardwise_graph::{Expr, Graph, GraphError, Mirror, Node, Origin, ValueId};

use super::Prepared;
use super::factor::Factor;
use super::span::even_part;

/// How a node divides over the micro-batches.
#[derive(Clone)]
struct Division {
    /// The axis that has the samples and their factor of it, unless the node is a reshape.
    axis: Option<(char, Factor)>,
    /// For each operand and then each result, its samples if each micro-batch has its own of it.
    tensors: Vec<Option<Factor>>,
}

impl Prepared {
    /// Whether micro-batches can go through the step one after another. They cannot where each waits for a value
    /// that is made of all, as under batch norm.
    pub fn can_stream(&self) -> bool {
        let stages = Stages::of(self);
        let mut divided = (0..stages.rounds.len()).filter(|&it| stages.divisions[it].is_some());
        self.batch_size() > 1 && divided.all(|it| stages.rounds[it] == 0)
    }

    /// The same step over so many micro-batches, or fewer if there are not as many samples.
    pub(super) fn unrolled(self, count: usize) -> Result<Self, GraphError> {
        let count = count.min(self.batch_size());
        if count <= 1 {
            return Ok(self);
        }
        let (stages, values) = (Stages::of(&self), self.program.values.len());
        let mut new = Unroller {
            old: &self,
            graph: Graph::new(),
            count,
            wholes: vec![None; values],
            parts: vec![Vec::new(); values],
            copies: vec![Vec::new(); self.program.nodes.len()],
            known: Vec::new(),
            micro_batches: Vec::new(),
        };
        let mut nodes: Vec<_> =
            (0..self.program.nodes.len()).filter(|&it| self.is_kept(it)).collect();
        nodes.sort_by_key(|&it| stages.rounds[it]);
        for round in nodes.chunk_by(|&a, &b| stages.rounds[a] == stages.rounds[b]) {
            round.iter().filter(|&&it| stages.runs_whole(it)).for_each(|&it| new.record_whole(it));
            for part in 0..count {
                for &index in round {
                    let division = stages.divisions[index].as_ref();
                    division.inspect(|division| new.record_part(index, division, part));
                }
            }
        }
        new.finish()
    }

    fn is_kept(&self, index: usize) -> bool {
        self.uses.live[index] || matches!(self.program.nodes[index].op, Op::Source(_))
    }

    fn division(&self, index: usize) -> Option<Division> {
        let (Node { inputs, outputs, .. }, space) =
            (&self.program.nodes[index], &self.spaces[index]);
        let tensors = || inputs.iter().chain(outputs);
        let lies_in_one_dim = |value: &ValueId, samples: Factor| {
            samples.count == self.batch_size()
                && samples.dim_in(&self.program.ty(*value).shape).is_some()
        };
        if self.roles[index] == Role::Reshape {
            let samples = self.samples(inputs[0])?;
            let fits = tensors().all(|value| lies_in_one_dim(value, samples));
            return fits.then(|| Division { axis: None, tensors: vec![Some(samples); 2] });
        }
        let (axis, samples) = self.sample_axis(index).filter(|it| space.allows(it.0, it.1))?;
        let own = |(value, side)| match space.place(side, axis, samples) {
            None => (!side.has(axis)).then_some(None),
            Some(factor) => lies_in_one_dim(value, factor).then_some(Some(factor)),
        };
        let tensors = tensors().zip(space.sides()).map(own).collect::<Option<_>>()?;
        let is_plain = space.axes.combine != Combine::Moments
            && !matches!(self.roles[index], Role::Update { .. });
        is_plain.then_some(Division { axis: Some((axis, samples)), tensors })
    }
}

/// When and how each node is recorded.
struct Stages {
    divisions: Vec<Option<Division>>,
    /// A node's round comes after that of any micro-batches that it needs all of.
    rounds: Vec<usize>,
    /// Whether it depends on no state. Such a node is recorded whole too, so that nothing waits for the
    /// micro-batches to count the tokens that a loss is the mean of.
    is_stateless: Vec<bool>,
}

impl Stages {
    fn of(old: &Prepared) -> Self {
        let mut stages =
            Self { divisions: Vec::new(), rounds: Vec::new(), is_stateless: Vec::new() };
        // The first round in which each value's parts exist, along which factor, and that of the whole.
        let mut exists = vec![(0, None, 0); old.program.values.len()];
        for (index, Node { inputs, outputs, .. }) in old.program.nodes.iter().enumerate() {
            let is_stateless = !old.program.is_state(outputs[0])
                && inputs.iter().all(|it| stages.is_stateless[old.program.values[it.0].node]);
            let division = old.division(index).filter(|it| {
                let sums = it.tensors[inputs.len()..].contains(&None);
                old.uses.live[index] && !(is_stateless && sums)
            });
            let factor = |tensor: usize| division.as_ref().and_then(|it| it.tensors[tensor]);
            let ready = inputs.iter().enumerate().map(|(operand, value)| match exists[value.0] {
                (parts, Some(along), _) if Some(along) == factor(operand) => parts,
                (.., whole) => whole,
            });
            let round = ready.max().unwrap_or(0);
            let whole = round + usize::from(division.is_some() && !is_stateless);
            for (result, value) in outputs.iter().enumerate() {
                exists[value.0] = (round, factor(inputs.len() + result), whole);
            }
            stages.divisions.push(division);
            stages.rounds.push(round);
            stages.is_stateless.push(is_stateless);
        }
        stages
    }

    fn runs_whole(&self, index: usize) -> bool {
        self.divisions[index].is_none() || self.is_stateless[index]
    }
}

struct Unroller<'a> {
    old: &'a Prepared,
    graph: Graph,
    count: usize,
    /// What stands for each old value: the whole or its sum so far, and its parts along some factors.
    wholes: Vec<Option<Expr>>,
    parts: Vec<Vec<(Factor, usize, Expr)>>,
    /// For each old node, the micro-batch and the index of each node that was recorded for it.
    copies: Vec<Vec<(Option<usize>, usize)>>,
    /// New values, with the old ones that they stand for and their samples.
    known: Vec<(Expr, ValueId, Option<Factor>)>,
    /// The micro-batch of each new node.
    micro_batches: Vec<Option<usize>>,
}

impl Unroller<'_> {
    fn record_whole(&mut self, index: usize) {
        let node = &self.old.program.nodes[index];
        let operands: Vec<_> = node.inputs.iter().map(|&it| self.whole(it)).collect();
        let results = self.record(index, None, node.op.clone(), &operands);
        for (&value, result) in node.outputs.iter().zip(results) {
            self.known.push((result.clone(), value, self.old.samples(value)));
            self.wholes[value.0] = Some(result);
        }
    }

    fn record_part(&mut self, index: usize, Division { axis, tensors }: &Division, part: usize) {
        let (node, space) = (&self.old.program.nodes[index], &self.old.spaces[index]);
        let (operands, results) = tensors.split_at(node.inputs.len());
        let operands: Vec<_> = (node.inputs.iter().zip(operands))
            .map(|(&value, samples)| match *samples {
                Some(samples) => self.part(value, samples, part),
                None => self.whole(value),
            })
            .collect();
        let tile = space.tile(axis.iter().map(|&(axis, samples)| {
            let size = space.size(axis).expect("the node has the axis");
            (axis, samples.span(even_part(samples.count, part, self.count), size))
        }));
        let shape = self.shape_of(node.outputs[0], results[0], part);
        let op = node.op.for_part(Part { shape: &shape, cuts: &tile.cuts() });
        let made = self.record(index, Some(part), op, &operands);
        for ((&value, samples), result) in node.outputs.iter().zip(results).zip(made) {
            match *samples {
                Some(samples) => self.keep_part(value, samples, part, result),
                None => self.accumulate(index, value, part, result),
            }
        }
    }

    /// Combines a micro-batch's `term` with those before it.
    fn accumulate(&mut self, index: usize, value: ValueId, part: usize, term: Expr) {
        let origin = &self.old.program.nodes[index].origin;
        let origin = Origin { mirror: origin.mirror.and(Some(Mirror::Pending)), ..origin.clone() };
        self.known.push((term.clone(), value, None));
        let is_max = self.old.spaces[index].axes.combine == Combine::Reduce(ReduceKind::Max);
        let total = self.graph.with_origin(origin, || match &self.wholes[value.0] {
            None => term,
            Some(earlier) if is_max => earlier.maximum(&term),
            Some(earlier) => earlier + term,
        });
        self.known.push((total.clone(), value, None));
        self.wholes[value.0] = Some(total);
        self.tag(Some(part));
    }

    fn record(
        &mut self,
        index: usize,
        part: Option<usize>,
        op: Op,
        operands: &[Expr],
    ) -> Vec<Expr> {
        let origin = &self.old.program.nodes[index].origin;
        // What is whole mirrors the first micro-batch, as all are split alike.
        let mirror = origin.mirror.map(|mirror| match mirror {
            Mirror::Rule(forward) => {
                let copies = &self.copies[forward];
                let copy = copies.iter().find(|it| it.0 == part).or(copies.first());
                copy.map_or(Mirror::Pending, |it| Mirror::Rule(it.1))
            }
            Mirror::Sum(value) => {
                let own = self.parts[value.0].iter().find(|it| Some(it.1) == part).map(|it| &it.2);
                let primal = own.or(self.wholes[value.0].as_ref()).and_then(Expr::id);
                primal.map_or(Mirror::Pending, Mirror::Sum)
            }
            Mirror::Pending => mirror,
        });
        let origin = Origin { mirror, ..origin.clone() };
        self.copies[index].push((part, self.micro_batches.len()));
        let operands: Vec<_> = operands.iter().collect();
        let results = self.graph.with_origin(origin, || self.graph.record_node(op, &operands));
        self.tag(part);
        results
    }

    /// Files the nodes that are new under a micro-batch.
    fn tag(&mut self, part: Option<usize>) {
        self.micro_batches.resize(self.graph.inspect(|program| program.nodes.len()), part);
    }

    /// Records the moving of `value` between its whole and its parts.
    fn rearrange(
        &mut self,
        value: ValueId,
        part: Option<usize>,
        build: impl FnOnce() -> Expr,
    ) -> Expr {
        let origin = &self.old.program.producer(value).origin;
        let origin = Origin { mirror: origin.mirror.and(Some(Mirror::Pending)), ..origin.clone() };
        let made = self.graph.with_origin(origin, build);
        self.tag(part);
        made
    }

    fn whole(&mut self, value: ValueId) -> Expr {
        if let Some(whole) = &self.wholes[value.0] {
            return whole.clone();
        }
        let (graph, shape) = (self.graph.clone(), &self.old.program.ty(value).shape);
        let parts = self.parts[value.0].clone();
        let whole = self.rearrange(value, None, || {
            let outer = shape.iter().product::<usize>() / parts[0].0.count / parts[0].0.stride;
            let grouped =
                parts.iter().map(|(samples, _, part)| grouped(part, outer, samples.stride));
            graph.concat(&grouped.collect::<Vec<_>>(), 1).reshape(&shape[..])
        });
        self.known.push((whole.clone(), value, self.old.samples(value)));
        self.wholes[value.0].insert(whole).clone()
    }

    fn part(&mut self, value: ValueId, samples: Factor, part: usize) -> Expr {
        if let Some(known) = self.parts[value.0].iter().find(|it| (it.0, it.1) == (samples, part)) {
            return known.2.clone();
        }
        let (whole, shape) = (self.whole(value), self.shape_of(value, Some(samples), part));
        let range = even_part(samples.count, part, self.count);
        let made = self.rearrange(value, Some(part), || match whole.shape() {
            all if samples == Factor::of_dim(&all, 0) => whole.slice(0, range),
            _ => {
                let outer = whole.elements() / samples.count / samples.stride;
                grouped(&whole, outer, samples.stride).slice(1, range).reshape(shape)
            }
        });
        self.keep_part(value, samples, part, made.clone());
        made
    }

    fn keep_part(&mut self, value: ValueId, samples: Factor, part: usize, made: Expr) {
        let count = even_part(samples.count, part, self.count).len();
        self.known.push((made.clone(), value, Some(Factor { count, ..samples })));
        self.parts[value.0].push((samples, part, made));
    }

    /// The shape of a micro-batch's own `samples` of `value`, or else of the whole.
    fn shape_of(&self, value: ValueId, samples: Option<Factor>, part: usize) -> Vec<usize> {
        let mut shape = self.old.program.ty(value).shape.clone();
        if let Some((samples, dim)) = samples.and_then(|it| Some((it, it.dim_in(&shape)?))) {
            shape[dim] =
                shape[dim] / samples.count * even_part(samples.count, part, self.count).len();
        }
        shape
    }

    fn finish(mut self) -> Result<Prepared, GraphError> {
        let (old, graph) = (&self.old.program, self.graph.clone());
        old.outputs.iter().for_each(|(name, value)| graph.output(name, &self.whole(*value)));
        for &(state, next) in &old.assignments {
            graph.assign(&self.whole(state), &self.whole(next));
        }
        self.tag(None);
        let mut program = graph.take()?;
        program.index_checks.clone_from(&old.index_checks);
        let known = self
            .known
            .iter()
            .filter_map(|(new, old, samples)| Some((new.id()?, self.old.is_data(*old), *samples)));
        Ok(Prepared::of_micro_batches(program, self.old.batch_size(), known, self.micro_batches))
    }
}

/// `value` as `[outer, samples, stride]`.
fn grouped(value: &Expr, outer: usize, stride: usize) -> Expr {
    value.reshape([outer, value.elements() / outer / stride, stride])
}

//! The forms that each value takes, and the tasks that make them.
//!
//! A value is computed in one sharding, its *home*. A reader that needs another gets a second *form* of
//! it, which later readers share.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use shardwise_graph::ops::{Op, ReduceKind, Source};
use shardwise_graph::{DType, GraphError, Program, ValueId};

use super::flow::Flow;
use super::memo::memo;
use super::sharding::Sharding;
use super::span::whole;
use super::tiling::Tiling;
use super::{Prepared, Shard, Split, Splitting, order, states};

/// One value in one sharding. A form is named by its index.
pub(super) struct Form {
    pub value: ValueId,
    pub sharding: Sharding,
    /// What it holds outside the tensor, if it was made for windows. Such a form feeds no other.
    pub padding: Option<f32>,
}

pub(super) struct Task {
    pub work: Work,
    pub operands: Vec<usize>,
    pub results: Vec<usize>,
}

pub(super) enum Work {
    /// Each worker computes its tile of the node with this index.
    Compute { node: usize, tiling: Tiling },
    /// The moments of tiles become those of the whole. Each tile has this share of the rows.
    PoolMoments { shares: Vec<f32> },
    /// The operand, as partial results. Only the workers that count keep their values, and the others
    /// hold zeros.
    AsPartial { counts: Arc<[bool]> },
    /// Every worker has a partial result of the whole, and gets their total.
    AllReduce { feedback: Option<String> },
    /// Any other change of sharding.
    Route,
}

pub(super) struct Splitter<'a, 's> {
    pub program: &'a Program,
    pub prepared: &'a Prepared,
    pub split: &'s Split,
    pub forms: Vec<Form>,
    pub tasks: Vec<Task>,
    /// The forms of each value. The first is its home. Deferred values and new states have none until
    /// a reader says where it wants them.
    pub homes: Vec<Vec<usize>>,
    /// The cheap values that are computed wherever they are wanted, and never moved.
    pub deferred: Vec<bool>,
    /// For each form so far, whether its copies are surely the same bits. See [`Self::agreed`].
    pub agrees: Vec<bool>,
    /// The first task of each node.
    pub computed: Vec<Option<usize>>,
    /// The form in which each sharded weight is kept. It has no home, and is gathered for its readers.
    pub stored: HashMap<ValueId, usize>,
    /// The weights that were gathered last.
    pub gathered: VecDeque<ValueId>,
    /// See [`states::gradients`] and [`states::least_sharded`].
    pub gradients: HashMap<ValueId, usize>,
    pub least_sharded: usize,
}

impl<'a, 's> Splitter<'a, 's> {
    pub fn new(prepared: &'a Prepared, split: &'s Split) -> Result<Self, GraphError> {
        let program = &prepared.program;
        let mut splitter = Self {
            program,
            split,
            prepared,
            forms: Vec::new(),
            tasks: Vec::new(),
            homes: vec![Vec::new(); program.values.len()],
            deferred: vec![false; program.values.len()],
            agrees: Vec::new(),
            computed: vec![None; program.nodes.len()],
            stored: HashMap::new(),
            gathered: VecDeque::new(),
            gradients: states::gradients(prepared, &split.strategy),
            least_sharded: states::least_sharded(prepared),
        };
        let is_everywhere = split.keeps_states_whole && split.strategy.stages() == 1;
        for (index, node) in program.nodes.iter().enumerate() {
            match &node.op {
                Op::Source(source) => splitter.source(source, node.outputs[0], is_everywhere)?,
                _ if prepared.uses.live[index] => splitter.node(index),
                _ => {}
            }
            node.outputs.iter().for_each(|&value| splitter.scatter_gradient(value));
        }
        Ok(splitter)
    }

    pub fn finish(mut self) -> Result<Splitting<'a>, GraphError> {
        let program = self.program;
        let mut outputs = Vec::new();
        for (name, value) in &program.outputs {
            let wanted = self.outer_sharding(name, *value)?;
            let mut form = self.fetch(*value, &wanted);
            // A worker without samples may hold a copy of another's, which is not its to give out.
            if !wanted.serves(&self.forms[form].sharding) {
                form = self.derive(Work::Route, form, wanted);
            }
            outputs.push(self.agreed(form));
        }
        let mut assignments = Vec::new();
        for &(state, next) in &program.assignments {
            if self.kept_form(state).is_none() {
                let natural = self.natural_sharding(next);
                self.fetch(state, &natural.unwrap_or_else(|| self.replicated(state)));
            }
            let home = self.kept_form(state).expect("it has been read");
            let next = self.fetch(next, &self.forms[home].sharding.clone());
            assignments.push((home, self.agreed(next)));
        }
        let states = program.nodes.iter().filter_map(|node| {
            let Op::Source(Source::State { name, .. }) = &node.op else { return None };
            Some((name.clone(), self.forms[self.kept_form(node.outputs[0])?].sharding.clone()))
        });
        let states = states.collect();
        let has_placements = !self.split.strategy.is_data_parallel();
        let order =
            order::order(&Flow::new(self.prepared, &self.forms, &self.tasks, has_placements));
        let Self { forms, tasks, .. } = self;
        Ok(Splitting { program, forms, tasks, order, outputs, assignments, states })
    }

    pub fn workers(&self) -> usize {
        self.split.shares.len()
    }

    pub fn shape(&self, value: ValueId) -> &'a [usize] {
        &self.program.ty(value).shape
    }

    pub fn replicated(&self, value: ValueId) -> Sharding {
        Sharding::replicated(self.shape(value), self.workers())
    }

    pub fn home(&self, value: ValueId) -> Option<&Sharding> {
        let form = self.homes[value.0].first().filter(|_| !self.stored.contains_key(&value))?;
        Some(&self.forms[*form].sharding)
    }

    /// The form in which a state lasts from run to run.
    fn kept_form(&self, state: ValueId) -> Option<usize> {
        self.stored.get(&state).or(self.homes[state.0].first()).copied()
    }

    /// Where the finished values of `value` would lie with the least moving, if it has a home.
    pub fn natural_sharding(&self, value: ValueId) -> Option<Sharding> {
        let sharding = self.home(value)?.completed();
        self.is_partition(&sharding, value).then_some(sharding)
    }

    /// Whether the distinct regions of `sharding` hold each element of `value` once.
    pub fn is_partition(&self, sharding: &Sharding, value: ValueId) -> bool {
        sharding.is_partition(self.shape(value))
    }

    pub fn add_form(&mut self, value: ValueId, sharding: Sharding) -> usize {
        self.homes[value.0].push(self.forms.len());
        self.forms.push(Form { value, sharding, padding: None });
        self.forms.len() - 1
    }

    /// Adds a task that makes one form of a value from another.
    pub fn derive(&mut self, work: Work, from: usize, sharding: Sharding) -> usize {
        let form = self.add_form(self.forms[from].value, sharding);
        self.tasks.push(Task { work, operands: vec![from], results: vec![form] });
        form
    }

    fn source(
        &mut self,
        source: &Source,
        value: ValueId,
        is_everywhere: bool,
    ) -> Result<(), GraphError> {
        let sharding = match source {
            Source::Input { name, .. } => self.outer_sharding(name, value)?,
            Source::Constant { .. } => self.replicated(value),
            Source::State { name, .. } => match self.split.unsummed.get(name) {
                Some(like) => {
                    let known = self.split.states.get(like).cloned();
                    known.unwrap_or_else(|| self.replicated(value)).as_partial(ReduceKind::Sum)
                }
                None if self.split.states.contains_key(name) => {
                    let placed = self.placed(name, value)?;
                    if self.split.strategy.shard == Shard::Weights && !placed.has_copies() {
                        self.store(value, placed);
                        return Ok(());
                    }
                    placed
                }
                None if is_everywhere => self.replicated(value),
                None => return Ok(()),
            },
        };
        self.add_source(value, sharding);
        Ok(())
    }

    /// Where an earlier program has placed the state `name`, which must have had the shape of `value`.
    fn placed(&self, name: &str, value: ValueId) -> Result<Sharding, GraphError> {
        let (sharding, shape) = (&self.split.states[name], self.shape(value));
        let has_dims = sharding.regions().flatten().all(|region| region.len() == shape.len());
        if has_dims && self.is_partition(sharding, value) {
            return Ok(sharding.clone());
        }
        let cause =
            format!("the state `{name}` is {shape:?}, but an earlier plan has another shape");
        Err(GraphError::new("split", cause))
    }

    fn add_source(&mut self, value: ValueId, sharding: Sharding) -> usize {
        let (node, tiling) =
            (self.program.values[value.0].node, Tiling::replicated(self.workers()));
        let form = self.add_form(value, sharding);
        let work = Work::Compute { node, tiling };
        self.tasks.push(Task { work, operands: Vec::new(), results: vec![form] });
        form
    }

    fn store(&mut self, weight: ValueId, sharding: Sharding) {
        let form = self.add_source(weight, sharding);
        self.homes[weight.0].clear();
        self.stored.insert(weight, form);
    }

    /// How the caller gives an input or reads an output.
    fn outer_sharding(&self, name: &str, value: ValueId) -> Result<Sharding, GraphError> {
        let (shape, shares) = (self.shape(value), &self.split.shares);
        if !self.split.by_sample.iter().any(|it| it == name) {
            Ok(self.replicated(value))
        } else if shape.first() == Some(&shares.iter().sum()) {
            Ok(Sharding::by_rows(shape, shares))
        } else {
            let cause = format!("`{name}` is {shape:?}, but the workers have {shares:?} samples");
            Err(GraphError::new("split", cause))
        }
    }

    /// A form of `value` in which each worker has what `wanted` says.
    pub fn fetch(&mut self, value: ValueId, wanted: &Sharding) -> usize {
        match wanted.partial {
            None => self.fetch_with(value, wanted, None, None),
            Some(_) => self.fetch_partial(value, wanted),
        }
    }

    /// As [`fetch`](Self::fetch), for windows that see `padding` outside the tensor, and through a
    /// compressed sum if that has `feedback`.
    pub fn fetch_with(
        &mut self,
        value: ValueId,
        wanted: &Sharding,
        padding: Option<f32>,
        feedback: Option<&String>,
    ) -> usize {
        if self.homes[value.0].is_empty()
            || self.deferred[value.0]
            || self.stored.contains_key(&value)
        {
            self.make(value, wanted);
        }
        let (shape, forms) = (self.shape(value), || self.homes[value.0].iter().copied());
        let padding = padding.filter(|_| !self.is_partition(wanted, value));
        let is_complete = |&form: &usize| self.forms[form].sharding.partial.is_none();
        let serves = |&form: &usize| {
            self.forms[form].padding == padding && self.forms[form].sharding.serves(wanted)
        };
        if let Some(form) = forms().filter(is_complete).find(serves) {
            return form;
        }
        let sources = || forms().filter(is_complete).filter(|&it| self.forms[it].padding.is_none());
        let copies = |&form: &usize| self.forms[form].sharding.most_holders();
        let from = sources().rev().max_by_key(copies).unwrap_or(self.homes[value.0][0]);
        let source = self.forms[from].sharding.clone();

        let is_real = self.program.ty(value).dtype == DType::F32;
        if is_real && source.is_uncut(shape) && wanted.is_replicated(shape) {
            let kind = source.partial.unwrap_or(ReduceKind::Sum);
            let partial = self.as_partial(from, &wanted.as_partial(kind));
            let feedback = feedback.filter(|_| kind == ReduceKind::Sum).cloned();
            return self.derive(Work::AllReduce { feedback }, partial, wanted.clone());
        }
        // A reduce-scatter and an all-gather: each of several readers combines a part, and they then
        // share the parts.
        let from = match source.partial {
            Some(_) if padding.is_some() => {
                let natural =
                    self.natural_sharding(value).unwrap_or_else(|| self.replicated(value));
                self.derive(Work::Route, from, natural.scattered())
            }
            Some(_) if wanted.most_holders() > 2 => {
                self.derive(Work::Route, from, wanted.scattered())
            }
            _ => from,
        };
        let form = self.derive(Work::Route, from, wanted.clone());
        self.forms[form].padding = padding;
        form
    }

    /// A form of `value` in which each holder of a region has a partial result, as `wanted` says.
    fn fetch_partial(&mut self, value: ValueId, wanted: &Sharding) -> usize {
        let fits = |home: &Sharding| home.partial == wanted.partial && wanted.serves(home);
        let from = match self.home(value).is_some_and(fits) {
            true => self.homes[value.0][0],
            false => self.fetch(value, &wanted.completed()),
        };
        self.as_partial(from, wanted)
    }

    /// A form in which the first holder of each region keeps `from`, and the others hold zeros.
    pub fn as_partial(&mut self, from: usize, wanted: &Sharding) -> usize {
        let source = &self.forms[from].sharding;
        if source == wanted {
            return from;
        }
        let counts = memo(("counts", source.clone(), wanted.clone()), || {
            let mut seen = HashSet::new();
            let counts =
                |it| source.region(it) == wanted.region(it) && seen.insert(&source.shards[it]);
            (0..self.workers()).map(counts).collect()
        });
        self.derive(Work::AsPartial { counts }, from, wanted.clone())
    }

    /// Gives a new state its home, gathers a sharded one, or computes a deferred value where it is wanted.
    fn make(&mut self, value: ValueId, wanted: &Sharding) {
        let replicated = self.replicated(value);
        let wanted = if self.is_partition(wanted, value) { wanted } else { &replicated };
        if self.homes[value.0].iter().any(|&form| self.forms[form].sharding.serves(wanted)) {
            return;
        }
        if !matches!(self.program.producer(value).op, Op::Source(_)) {
            return self.node_for(self.program.values[value.0].node, wanted);
        }
        if !self.stored.contains_key(&value) {
            let Split { strategy, keeps_states_whole, .. } = self.split;
            // Beside one sample, a state's axis of size 1 looks like the samples, but must serve any number.
            let has_one = (1..2 * strategy.micro_batches).contains(&self.prepared.batch_size());
            let home = match has_one && strategy.is_data_parallel() {
                true => replicated.clone(),
                false if *keeps_states_whole => wanted.map(|_| whole(self.shape(value))),
                false => wanted.clone(),
            };
            if strategy.shard != Shard::Weights || !self.is_large(value) {
                self.add_source(value, home);
                return;
            }
            self.store(value, home.scattered());
        }
        self.gather(value, wanted);
    }
}

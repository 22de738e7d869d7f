//! The context in which a model is recorded, and which collects its parameters by name.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use shardwise_graph::{Expr, Graph};

use crate::parameter::Tuning;
use crate::{Adaptation, CheckpointNames, Init, Layout, Parameter};

/// What a model is built for. Batch norm and dropout differ between the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// Batch norm uses the batch's statistics and tracks them, and dropout drops.
    Training,
    /// Batch norm uses the tracked statistics, and dropout does nothing.
    Inference,
}

/// The context that a model is built in: it names layers and records their parameters.
///
/// One name is one parameter, however often it is used. Mistakes are kept by the graph, and
/// [`Graph::finish`] returns the first.
#[derive(Debug)]
pub struct Net<'a> {
    graph: &'a Graph,
    mode: Mode,
    pub(crate) adaptation: &'a Adaptation,
    /// The enclosing scopes, joined by dots.
    path: String,
    declared: &'a RefCell<Declared>,
}

#[derive(Debug, Default)]
struct Declared {
    parameters: Vec<Parameter>,
    positions: HashMap<String, usize>,
    /// The latest value of each buffer that changes, by position. A state is assigned once, but
    /// a layer that is used twice moves its buffers twice.
    latest: BTreeMap<usize, Expr>,
    checkpoint_names: Option<&'static CheckpointNames>,
}

impl Net<'_> {
    /// Records `model` in `graph`. Returns what it returns, and its parameters and buffers in the
    /// order of their first use.
    pub fn build<R>(
        graph: &Graph,
        mode: Mode,
        model: impl FnOnce(&Net) -> R,
    ) -> (R, Vec<Parameter>) {
        Net::build_adapted(graph, mode, &Adaptation::NONE, model)
    }

    /// As [`build`](Self::build), with the frozen layers and the adapters of `adaptation`.
    pub fn build_adapted<R>(
        graph: &Graph,
        mode: Mode,
        adaptation: &Adaptation,
        model: impl FnOnce(&Net) -> R,
    ) -> (R, Vec<Parameter>) {
        let declared = RefCell::default();
        let result =
            model(&Net { graph, mode, adaptation, path: String::new(), declared: &declared });
        let Declared { mut parameters, latest, checkpoint_names, .. } = declared.into_inner();
        if let Some(names) = checkpoint_names {
            parameters.iter_mut().for_each(|parameter| parameter.checkpoint_names = names);
        }
        for (position, next) in latest {
            graph.assign(&parameters[position].state(graph), &next);
        }
        (result, parameters)
    }

    /// The graph being built.
    pub fn graph(&self) -> &Graph {
        self.graph
    }

    /// What the model is being built for.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// A context whose names start with `name` and a dot, like those of a PyTorch submodule.
    pub fn scope(&self, name: impl AsRef<str>) -> Self {
        Self { path: self.full_name(name.as_ref()), ..*self }
    }

    /// Runs `build` in the [`scope`](Self::scope) `name`, and files what it records under that
    /// layer for profiles and errors.
    pub fn layer<R>(&self, name: impl AsRef<str>, build: impl FnOnce(&Self) -> R) -> R {
        let scope = self.scope(name);
        self.graph.in_layer(&scope.path, || build(&scope))
    }

    /// A tensor that the optimiser trains. Files hold it in the same layout.
    pub fn parameter(&self, name: &str, shape: impl Into<Vec<usize>>, init: Init) -> Expr {
        self.declare(Parameter::new(name, shape, init))
    }

    /// A tensor that is saved with the model but not trained.
    pub fn buffer(&self, name: &str, shape: impl Into<Vec<usize>>, init: Init) -> Expr {
        self.declare(Parameter::buffer(name, shape, init))
    }

    /// Replaces the [`buffer`](Self::buffer) `name` by `next` of it once the run has ended.
    /// Several updates of one buffer apply in order.
    pub fn update_buffer(&self, name: &str, next: impl FnOnce(&Expr) -> Expr) {
        let name = self.full_name(name);
        let declared = self.declared.borrow();
        let position = declared.positions.get(&name).copied();
        let Some(position) = position.filter(|&at| !declared.parameters[at].trainable) else {
            self.graph.fail("update_buffer", format!("there is no buffer `{name}`"));
            return;
        };
        let current = declared.latest.get(&position).cloned();
        let current = current.unwrap_or_else(|| declared.parameters[position].state(self.graph));
        drop(declared);
        let next = next(&current);
        self.declared.borrow_mut().latest.insert(position, next);
    }

    /// Says how the weight files of the whole model may differ from its parameters.
    pub fn checkpoint_names(&self, names: &'static CheckpointNames) {
        self.declared.borrow_mut().checkpoint_names = Some(names);
    }

    /// Records `parameter`, whose name is relative to this scope.
    pub(crate) fn declare(&self, parameter: Parameter) -> Expr {
        let mut parameter = Parameter { name: self.full_name(&parameter.name), ..parameter };
        if parameter.trainable
            && !parameter.is_adapter()
            && self.adaptation.freezes(&parameter.name)
        {
            parameter.trainable = false;
            if parameter.tuning == Tuning::Unchanged {
                parameter.tuning = Tuning::Frozen;
            }
            // Products and lookups read 16 bits as they are, and matrices are nearly all of the memory.
            if parameter.shape.len() == 2 {
                parameter.dtype = self.adaptation.frozen_type;
            }
        }
        let state = parameter.state(self.graph);
        let Declared { parameters, positions, .. } = &mut *self.declared.borrow_mut();
        let role =
            |parameter: &Parameter| -> (bool, Layout) { (parameter.trainable, parameter.layout) };
        match positions.get(&parameter.name) {
            Some(&earlier) if role(&parameters[earlier]) == role(&parameter) => {}
            Some(_) => {
                let cause = format!("`{}` is used as two kinds of tensor", parameter.name);
                return self.graph.fail("parameter", cause);
            }
            None => {
                positions.insert(parameter.name.clone(), parameters.len());
                parameters.push(parameter);
            }
        }
        state
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) }
    }
}

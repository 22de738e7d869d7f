use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use crate::ops::{Op, Source};
use crate::{DType, Expr, GraphError, Node, Origin, Program, TensorType, Value, ValueId};

/// No device holds a tensor this large, and below it no size calculation overflows.
const MAX_ELEMENTS: usize = 1 << 44;
const MAX_RANK: usize = 8;

/// Records expressions. Clones share one graph.
///
/// Building never fails on the spot, so that a model reads as plain arithmetic: the first
/// mistake is kept, and [`check`](Self::check) returns it.
#[derive(Clone, Debug, Default)]
pub struct Graph(pub(crate) Rc<RefCell<Recording>>);

#[derive(Debug, Default)]
pub(crate) struct Recording {
    pub program: Program,
    pub origin: Origin,
    /// The mean and variance of each tensor that they were asked of.
    pub moments: HashMap<ValueId, [ValueId; 2]>,
    /// Values whose operands some op reads in their place, so that gradients pass them by.
    pub bypassed: HashSet<ValueId>,
    pub random_streams: u64,
    /// The layers whose fused ops are recorded as their parts.
    composed: HashSet<String>,
    /// Inputs and states, keyed by whether they are a state and by name.
    named: HashMap<(bool, String), ValueId>,
    error: Option<GraphError>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Real numbers that the caller gives to each run. One name is one input.
    pub fn input(&self, name: &str, shape: impl Into<Vec<usize>>) -> Expr {
        let ty = TensorType::f32(shape);
        self.named(false, name, ty.clone(), Source::Input { name: name.into(), ty, classes: None })
    }

    /// Integers (i32) that the caller gives to each run: labels or counters.
    pub fn integer_input(&self, name: &str, shape: impl Into<Vec<usize>>) -> Expr {
        let ty = TensorType { shape: shape.into(), dtype: DType::I32 };
        self.named(false, name, ty.clone(), Source::Input { name: name.into(), ty, classes: None })
    }

    /// A tensor that lasts from run to run: a weight, a running statistic, an optimiser's
    /// moment. All graphs that run on one engine share the state of one name.
    pub fn state(&self, name: &str, shape: impl Into<Vec<usize>>) -> Expr {
        let shape = shape.into();
        let ty = TensorType::f32(shape.clone());
        self.named(true, name, ty, Source::State { name: name.into(), shape })
    }

    /// A fixed tensor, with its values in row-major order.
    pub fn constant(&self, shape: impl Into<Vec<usize>>, values: &[f32]) -> Expr {
        self.apply(Source::Constant { shape: shape.into(), values: values.into() }, &[])
    }

    /// A fixed number.
    pub fn scalar(&self, value: f32) -> Expr {
        self.constant([], &[value])
    }

    /// Lets the caller read `value` under `name` after each run.
    pub fn output(&self, name: &str, value: &Expr) {
        let taken = self.0.borrow().program.outputs.iter().any(|(other, _)| other == name);
        if taken {
            self.fail("output", format!("there is already an output named `{name}`"));
        } else if let Some(id) = self.own("output", &value.real()) {
            self.0.borrow_mut().program.outputs.push((name.into(), id));
        }
    }

    /// Makes `next` the value of `state` once the run has ended.
    pub fn assign(&self, state: &Expr, next: &Expr) {
        let (Some(target), Some(id)) = (self.own("assign", state), self.own("assign", next)) else {
            return;
        };
        let mut recording = self.0.borrow_mut();
        let program = &mut recording.program;
        let cause = match &program.producer(target).op {
            Op::Source(Source::State { name, .. }) => {
                if program.ty(target) != program.ty(id) {
                    format!("`{name}` is {}, not {}", program.ty(target), program.ty(id))
                } else if program.assignments.iter().any(|(other, _)| *other == target) {
                    format!("`{name}` is assigned twice")
                } else {
                    return program.assignments.push((target, id));
                }
            }
            _ => "only a state can be assigned".into(),
        };
        drop(recording);
        self.fail("assign", cause);
    }

    /// Runs `build`, and files what it records under the layer `name` for profiles and errors.
    pub fn in_layer<R>(&self, name: &str, build: impl FnOnce() -> R) -> R {
        self.with_origin(Origin { layer: name.into(), mirror: None }, build)
    }

    /// Records a mistake, unless an earlier one is known, and returns a placeholder that every
    /// expression passes on. Layers use it to refuse their own arguments.
    pub fn fail(&self, op: &str, cause: impl Into<String>) -> Expr {
        let mut recording = self.0.borrow_mut();
        let layer = recording.origin.layer.to_string();
        recording.error.get_or_insert(GraphError { op: op.into(), layer, cause: cause.into() });
        Expr { graph: self.clone(), id: None }
    }

    /// The first mistake so far, which compiling the graph would return too.
    pub fn check(&self) -> Result<(), GraphError> {
        self.0.borrow().error.clone().map_or(Ok(()), Err)
    }

    /// The program recorded so far, or the first mistake.
    #[doc(hidden)]
    pub fn finish(&self) -> Result<Program, GraphError> {
        self.check().map(|()| self.0.borrow().program.clone())
    }

    /// Has `layer` record a fused op as the ops that define it, which can be cut along more axes.
    #[doc(hidden)]
    pub fn compose(&self, layer: &str) {
        self.0.borrow_mut().composed.insert(layer.into());
    }

    pub(crate) fn is_composing(&self) -> bool {
        let recording = self.0.borrow();
        recording.composed.contains(&*recording.origin.layer)
    }

    /// Records a node of another program, or one that only splitting makes.
    #[doc(hidden)]
    pub fn record_node(&self, op: Op, inputs: &[&Expr]) -> Vec<Expr> {
        let results = self.record(op, inputs).unwrap_or_default();
        results.into_iter().map(|id| self.expr(id)).collect()
    }

    /// Replaces the next value of `state` by `change` of it, or of the state if it has none.
    #[doc(hidden)]
    pub fn reassign(&self, state: &Expr, change: impl FnOnce(Expr) -> Expr) {
        let earlier = {
            let assignments = &mut self.0.borrow_mut().program.assignments;
            let place = assignments.iter().position(|(target, _)| Some(*target) == state.id);
            place.map(|place| assignments.remove(place).1)
        };
        self.assign(state, &change(earlier.map_or_else(|| state.clone(), |id| self.expr(id))));
    }

    /// Runs `build`, and files what it records under `origin`.
    #[doc(hidden)]
    pub fn with_origin<R>(&self, origin: Origin, build: impl FnOnce() -> R) -> R {
        let outer = std::mem::replace(&mut self.0.borrow_mut().origin, origin);
        let result = build();
        self.0.borrow_mut().origin = outer;
        result
    }

    pub(crate) fn expr(&self, id: ValueId) -> Expr {
        Expr { graph: self.clone(), id: Some(id) }
    }

    /// The id of `value`, if it is sound and was made in this graph.
    pub(crate) fn own(&self, op: &str, value: &Expr) -> Option<ValueId> {
        if !Rc::ptr_eq(&self.0, &value.graph.0) {
            return self.fail(op, "an operand belongs to another graph").id;
        }
        value.id
    }

    /// Records `op` and returns its first result.
    pub(crate) fn apply(&self, op: impl Into<Op>, inputs: &[&Expr]) -> Expr {
        let [first] = self.apply_many(op, inputs);
        first
    }

    /// Records `op` and returns its first `N` results, with placeholders for any that it lacks.
    pub(crate) fn apply_many<const N: usize>(
        &self,
        op: impl Into<Op>,
        inputs: &[&Expr],
    ) -> [Expr; N] {
        let outputs = self.record(op.into(), inputs).unwrap_or_default();
        std::array::from_fn(|i| Expr { graph: self.clone(), id: outputs.get(i).copied() })
    }

    fn record(&self, op: Op, inputs: &[&Expr]) -> Option<Vec<ValueId>> {
        let name = op.name();
        let inputs: Vec<_> = inputs.iter().map(|x| self.own(name, x)).collect::<Option<_>>()?;
        let inferred = {
            let program = &self.0.borrow().program;
            let types: Vec<_> = inputs.iter().map(|&input| program.ty(input)).collect();
            op.rules().infer(&types)
        };
        let checked = inferred.and_then(|types| types.into_iter().map(within_limits).collect());
        let types: Vec<_> = checked.map_err(|cause| self.fail(name, cause)).ok()?;

        let Recording { program, origin, .. } = &mut *self.0.borrow_mut();
        let (first, node) = (program.values.len(), program.nodes.len());
        program.values.extend(types.into_iter().map(|ty| Value { ty, node }));
        let outputs: Vec<_> = (first..program.values.len()).map(ValueId).collect();
        program.nodes.push(Node { op, inputs, outputs: outputs.clone(), origin: origin.clone() });
        Some(outputs)
    }

    fn named(&self, is_state: bool, name: &str, ty: TensorType, source: Source) -> Expr {
        let key = (is_state, name.to_owned());
        let known = self.0.borrow().named.get(&key).copied();
        let Some(id) = known else {
            let value = self.apply(source, &[]);
            self.0.borrow_mut().named.extend(value.id.map(|id| (key, id)));
            return value;
        };
        let earlier = self.0.borrow().program.ty(id).clone();
        if earlier == ty {
            return self.expr(id);
        }
        self.fail(Op::from(source).name(), format!("`{name}` is used as {earlier} and as {ty}"))
    }
}

fn within_limits(ty: TensorType) -> Result<TensorType, String> {
    let elements = ty.shape.iter().fold(1usize, |product, &size| product.saturating_mul(size));
    if elements == 0 {
        Err(format!("the shape {:?} has no elements", ty.shape))
    } else if elements > MAX_ELEMENTS || ty.shape.len() > MAX_RANK {
        Err(format!(
            "the shape {:?} is past the limit of {MAX_RANK} axes and 2^44 elements",
            ty.shape
        ))
    } else {
        Ok(ty)
    }
}

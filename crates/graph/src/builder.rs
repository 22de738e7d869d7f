use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::ops::{Composite, Op, Source};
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
    pub random_streams: u64,
    /// Whether what is being recorded is the inside of a composite.
    pub is_decomposing: bool,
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
        self.typed_input(name, TensorType::f32(shape))
    }

    /// Integers (i32) that the caller gives to each run: labels or counters.
    pub fn integer_input(&self, name: &str, shape: impl Into<Vec<usize>>) -> Expr {
        self.typed_input(name, TensorType { shape: shape.into(), dtype: DType::I32 })
    }

    /// Booleans that the caller gives to each run, such as a mask.
    pub fn boolean_input(&self, name: &str, shape: impl Into<Vec<usize>>) -> Expr {
        self.typed_input(name, TensorType { shape: shape.into(), dtype: DType::Bool })
    }

    fn typed_input(&self, name: &str, ty: TensorType) -> Expr {
        self.named(false, name, ty.clone(), Source::Input { name: name.into(), ty, classes: None })
    }

    /// A tensor that lasts from run to run: a weight, a running statistic, an optimiser's
    /// moment. All graphs that run on one engine share the state of one name.
    pub fn state(&self, name: &str, shape: impl Into<Vec<usize>>) -> Expr {
        self.typed_state(name, shape, DType::F32)
    }

    /// A [`state`](Self::state) of any type: a counter, a mask, or a frozen weight in bf16.
    pub fn typed_state(&self, name: &str, shape: impl Into<Vec<usize>>, dtype: DType) -> Expr {
        let ty = TensorType { shape: shape.into(), dtype };
        self.named(true, name, ty.clone(), Source::State { name: name.into(), ty })
    }

    /// A fixed tensor, with its values in row-major order.
    pub fn constant(&self, shape: impl Into<Vec<usize>>, values: &[f32]) -> Expr {
        let bits = values.iter().map(|value| value.to_bits()).collect();
        self.apply(Source::Constant { ty: TensorType::f32(shape), bits }, &[])
    }

    /// A fixed tensor of integers.
    pub fn integer_constant(&self, shape: impl Into<Vec<usize>>, values: &[i32]) -> Expr {
        let ty = TensorType { shape: shape.into(), dtype: DType::I32 };
        self.apply(Source::Constant { ty, bits: values.iter().map(|&it| it as u32).collect() }, &[])
    }

    /// A fixed number.
    pub fn scalar(&self, value: f32) -> Expr {
        self.constant([], &[value])
    }

    /// A fixed integer.
    pub fn integer(&self, value: i32) -> Expr {
        self.integer_constant([], &[value])
    }

    /// The integers from 0 to below `count`, which is at most 2²⁴.
    pub fn arange(&self, count: usize) -> Expr {
        // Up to here they are exact as f32 too, which reductions rely on.
        if count > 1 << 24 {
            return self.fail("arange", format!("{count} positions are past the limit of 2^24"));
        }
        self.integer_constant([count], &(0..count as i32).collect::<Vec<_>>())
    }

    /// Lets the caller read `value`, as f32, under `name` after each run.
    pub fn output(&self, name: &str, value: &Expr) {
        let taken = self.0.borrow().program.outputs.iter().any(|(other, _)| other == name);
        if taken {
            self.fail("output", format!("there is already an output named `{name}`"));
        } else if let Some(id) = self.own("output", &value.real()) {
            self.0.borrow_mut().program.outputs.push((name.into(), id));
        }
    }

    /// Makes `next`, cast to the type of `state`, its value once the run has ended.
    pub fn assign(&self, state: &Expr, next: &Expr) {
        let next = &next.cast(state.dtype());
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
        self.placeholder()
    }

    /// What stands for a result after a mistake.
    pub(crate) fn placeholder(&self) -> Expr {
        Expr { graph: self.clone(), id: None }
    }

    /// The first mistake so far, which compiling the graph would return too.
    pub fn check(&self) -> Result<(), GraphError> {
        self.0.borrow().error.clone().map_or(Ok(()), Err)
    }

    /// As [`check`](Self::check), and forgets the mistake, so that recording can go on without its result.
    #[doc(hidden)]
    pub fn take_mistake(&self) -> Result<(), GraphError> {
        self.0.borrow_mut().error.take().map_or(Ok(()), Err)
    }

    /// The program recorded so far, or the first mistake.
    #[doc(hidden)]
    pub fn finish(&self) -> Result<Program, GraphError> {
        self.check().map(|()| self.0.borrow().program.clone())
    }

    /// As [`finish`](Self::finish), without a copy. The graph is empty afterwards.
    #[doc(hidden)]
    pub fn take(&self) -> Result<Program, GraphError> {
        self.check().map(|()| self.0.take().program)
    }

    /// Looks at the program recorded so far. `look` must not record.
    #[doc(hidden)]
    pub fn inspect<R>(&self, look: impl FnOnce(&Program) -> R) -> R {
        look(&self.0.borrow().program)
    }

    /// Records the ops that `op` stands for.
    #[doc(hidden)]
    pub fn decompose(&self, op: &dyn Composite, inputs: &[Expr]) -> Vec<Expr> {
        let outer = std::mem::replace(&mut self.0.borrow_mut().is_decomposing, true);
        let results = op.decompose(inputs);
        self.0.borrow_mut().is_decomposing = outer;
        results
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

    /// The expression for a value of this graph.
    #[doc(hidden)]
    pub fn expr(&self, id: ValueId) -> Expr {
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

    /// As [`apply`](Self::apply), with every operand cast to f32.
    pub(crate) fn apply_real(&self, op: impl Into<Op>, inputs: &[&Expr]) -> Expr {
        let reals: Vec<_> = inputs.iter().map(|input| input.real()).collect();
        self.apply(op, &reals.iter().collect::<Vec<_>>())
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

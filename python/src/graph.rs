//! A graph that Python records.

use std::cell::RefCell;
use std::rc::Rc;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardwise::DType;
use shardwise_graph::ops::{Update, UpdateInputs};

use crate::errors::of_graph;
use crate::expr::Expr;

const DTYPES: [(&str, DType); 6] = [
    ("float32", DType::F32),
    ("bfloat16", DType::BF16),
    ("float16", DType::F16),
    ("int32", DType::I32),
    ("uint8", DType::U8),
    ("bool", DType::Bool),
];

pub fn dtype_named(name: &str) -> PyResult<DType> {
    let found = DTYPES.iter().find(|it| it.0 == name).map(|it| it.1);
    found.ok_or_else(|| PyValueError::new_err(format!("a graph has no type `{name}`")))
}

pub fn name_of(dtype: DType) -> &'static str {
    DTYPES.iter().find(|it| it.1 == dtype).expect("all are listed").0
}

/// The library's graph, but a mistake raises at once, and recording can go on after it.
#[pyclass(frozen, module = "shardwise._native")]
#[derive(Clone, Default)]
pub struct Graph {
    pub graph: shardwise::Graph,
    layer: Rc<RefCell<String>>,
}

// SAFETY: a graph and its expressions are reached only through Python objects, by methods that keep the GIL, and
// are dropped under it. So no two threads touch their `Rc`s at once. Any thread may run Python's collector.
unsafe impl Send for Graph {}
// SAFETY: as for `Send`.
unsafe impl Sync for Graph {}
// SAFETY: as for the graph.
unsafe impl Send for Expr {}
// SAFETY: as for the graph.
unsafe impl Sync for Expr {}

impl Graph {
    /// Records what `build` does under the current layer.
    pub fn attempt<R>(&self, build: impl FnOnce(&shardwise::Graph) -> R) -> PyResult<R> {
        let result = self.graph.in_layer(&self.layer.borrow(), || build(&self.graph));
        self.graph.take_mistake().map(|()| result).map_err(of_graph)
    }

    pub fn record(
        &self,
        build: impl FnOnce(&shardwise::Graph) -> shardwise::Expr,
    ) -> PyResult<Expr> {
        self.attempt(build).map(|expr| self.wrap(expr))
    }

    pub fn wrap(&self, expr: shardwise::Expr) -> Expr {
        Expr { graph: self.clone(), expr }
    }
}

fn unwrapped(all: &[PyRef<'_, Expr>]) -> Vec<shardwise::Expr> {
    all.iter().map(|it| it.expr.clone()).collect()
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Files what is recorded from now on under the layer `name`.
    fn enter(&self, name: String) {
        self.layer.replace(name);
    }

    fn input(&self, name: &str, shape: Vec<usize>, dtype: &str) -> PyResult<Expr> {
        let dtype = dtype_named(dtype)?;
        self.record(|graph| match dtype {
            DType::F32 => graph.input(name, shape),
            DType::I32 => graph.integer_input(name, shape),
            DType::Bool => graph.boolean_input(name, shape),
            _ => graph.fail("input", "an input is float32, int32 or bool"),
        })
    }

    fn state(&self, name: &str, shape: Vec<usize>, dtype: &str) -> PyResult<Expr> {
        let dtype = dtype_named(dtype)?;
        self.record(|graph| graph.typed_state(name, shape, dtype))
    }

    fn constant(&self, py: Python<'_>, shape: Vec<usize>, values: PyBuffer<f32>) -> PyResult<Expr> {
        let values = values.to_vec(py)?;
        self.record(|graph| graph.constant(shape, &values))
    }

    fn integer_constant(
        &self,
        py: Python<'_>,
        shape: Vec<usize>,
        values: PyBuffer<i32>,
    ) -> PyResult<Expr> {
        let values = values.to_vec(py)?;
        self.record(|graph| graph.integer_constant(shape, &values))
    }

    fn scalar(&self, value: f32) -> PyResult<Expr> {
        self.record(|graph| graph.scalar(value))
    }

    fn integer(&self, value: i32) -> PyResult<Expr> {
        self.record(|graph| graph.integer(value))
    }

    fn concat(&self, parts: Vec<PyRef<'_, Expr>>, axis: usize) -> PyResult<Expr> {
        self.record(|graph| graph.concat(&unwrapped(&parts), axis))
    }

    fn uniform(&self, shape: Vec<usize>, counter: &Expr) -> PyResult<Expr> {
        self.record(|graph| graph.uniform(shape, &counter.expr))
    }

    fn normal(&self, shape: Vec<usize>, counter: &Expr) -> PyResult<Expr> {
        self.record(|graph| graph.normal(shape, &counter.expr))
    }

    fn output(&self, name: &str, value: &Expr) -> PyResult<()> {
        self.attempt(|graph| graph.output(name, &value.expr))
    }

    fn assign(&self, state: &Expr, next: &Expr) -> PyResult<()> {
        self.attempt(|graph| graph.assign(&state.expr, &next.expr))
    }

    fn gradients(
        &self,
        loss: &Expr,
        variables: Vec<PyRef<'_, Expr>>,
    ) -> PyResult<Vec<Option<Expr>>> {
        let found = self.attempt(|graph| graph.gradients(&loss.expr, &unwrapped(&variables)))?;
        Ok(found.into_iter().map(|it| Some(self.wrap(it?))).collect())
    }

    /// One step of SGD. `operands` are those of the library's `Update`, so a velocity may be the last.
    fn sgd(
        &self,
        operands: Vec<PyRef<'_, Expr>>,
        nesterov: bool,
        weight_decay: f64,
    ) -> PyResult<()> {
        let momentum = operands.len() > Update::PARAMETER + 1;
        self.update(Update::Sgd { momentum, nesterov, weight_decay }, &unwrapped(&operands))
    }

    /// One step of Adam or AdamW, with the operands of the library's `Update`.
    fn adam(
        &self,
        operands: Vec<PyRef<'_, Expr>>,
        beta2: f64,
        epsilon: f64,
        weight_decay: f64,
        decoupled: bool,
    ) -> PyResult<()> {
        self.update(Update::Adam { beta2, epsilon, weight_decay, decoupled }, &unwrapped(&operands))
    }
}

impl Graph {
    fn update(&self, rule: Update, operands: &[shardwise::Expr]) -> PyResult<()> {
        let [gradient, scale, rate, momentum, step, parameter, moments @ ..] = operands else {
            return Err(PyValueError::new_err("an update has at least six operands"));
        };
        let [gradient_scale, learning_rate, momentum, step] =
            [scale, rate, momentum, step].map(Clone::clone);
        let scalars = UpdateInputs { gradient_scale, learning_rate, momentum, step };
        self.attempt(|graph| graph.update(rule, &scalars, parameter, gradient, moments))
    }
}

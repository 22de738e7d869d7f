//! A graph under test, with the values of its inputs and states.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use shardwise_graph::ops::Uniform;
use shardwise_graph::{Expr, Graph};
use shardwise_runtime::passes::Optimization;

use super::device::is_on_cpu;

/// The elements of each input and state, by name.
pub type Data = BTreeMap<String, Vec<f64>>;

/// Seeded random numbers.
pub struct Random {
    key: u64,
    drawn: Cell<u64>,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self {
            key: Uniform { shape: Vec::new(), stream: seed, first: 0 }.key(&[]),
            drawn: Cell::new(0),
        }
    }

    pub fn between(&self, low: f32, high: f32) -> f32 {
        low + (high - low) * Uniform::draw(self.key, self.drawn.replace(self.drawn.get() + 1))
    }

    pub fn below(&self, bound: usize) -> usize {
        (self.between(0.0, bound as f32) as usize).min(bound - 1)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }
}

/// Builds a graph and its data together. Building one case twice gives the same of both.
pub struct Case {
    pub graph: Graph,
    pub(super) data: RefCell<Data>,
    /// The real inputs and states, by name: what gradients are taken with respect to.
    pub(super) variables: RefCell<Vec<(String, Expr)>>,
    random: Random,
    tries_all_passes: Cell<bool>,
}

impl Case {
    pub(crate) fn new() -> Self {
        Self {
            graph: Graph::new(),
            data: RefCell::default(),
            variables: RefCell::default(),
            random: Random::new(0),
            tries_all_passes: Cell::new(false),
        }
    }

    /// Has the case run once more without each optimisation.
    pub fn try_without_each_pass(&self) {
        self.tries_all_passes.set(true);
    }

    /// The optimisations that it also runs without. A small case tests the decompositions that way, unless
    /// each of their kernels would have to be compiled.
    pub(super) fn optional_passes(&self) -> &'static [Optimization] {
        const SMALL: usize = 4000;
        let is_small = self.data.borrow().values().map(Vec::len).sum::<usize>() <= SMALL;
        let has_composite =
            self.graph.inspect(|it| it.nodes.iter().any(|node| node.op.composite().is_some()));
        match self.tries_all_passes.get() {
            true => Optimization::ALL,
            false if is_small && has_composite && is_on_cpu() => &[Optimization::CompositeKernels],
            false => &[],
        }
    }

    /// An input with mean 0 and variance 1.
    pub fn input(&self, shape: &[usize]) -> Expr {
        self.given(shape, &self.draw(shape, -1.732, 1.732))
    }

    /// An input that stays clear of zero.
    pub fn positive(&self, shape: &[usize]) -> Expr {
        self.given(shape, &self.draw(shape, 0.3, 3.0))
    }

    /// An input with these values.
    pub fn given(&self, shape: &[usize], values: &[f32]) -> Expr {
        self.variable("input", values, |name| self.graph.input(name, shape))
    }

    /// An integer input with these values.
    pub fn integers(&self, shape: &[usize], values: &[i32]) -> Expr {
        self.graph.integer_input(&self.store("integers", values), shape)
    }

    /// An integer input in `0..classes`.
    pub fn labels(&self, shape: &[usize], classes: usize) -> Expr {
        let labels = (0..shape.iter().product()).map(|_| self.random.below(classes) as i32);
        self.integers(shape, &labels.collect::<Vec<_>>())
    }

    /// A state in `low..high`.
    pub fn state(&self, shape: &[usize], low: f32, high: f32) -> Expr {
        self.variable("state", &self.draw(shape, low, high), |name| self.graph.state(name, shape))
    }

    /// A state that keeps the variance of what it multiplies, in sums of `depth` terms.
    pub fn weight(&self, shape: &[usize], depth: usize) -> Expr {
        let bound = (3.0 / depth as f32).sqrt();
        self.state(shape, -bound, bound)
    }

    /// A state with one value for each channel of `x`.
    pub fn bias(&self, x: &Expr) -> Expr {
        self.state(&[x.channels()], -0.5, 0.5)
    }

    /// The states made so far.
    pub fn states(&self) -> Vec<Expr> {
        let variables = self.variables.borrow();
        variables
            .iter()
            .filter(|(name, _)| name.starts_with("state"))
            .map(|(_, x)| x.clone())
            .collect()
    }

    /// A convolution with a new square weight, padded by half of it.
    pub fn conv(&self, x: &Expr, channels: usize, kernel: usize, stride: usize) -> Expr {
        let weight =
            self.weight(&[kernel, kernel, x.channels(), channels], kernel * kernel * x.channels());
        x.conv2d(&weight, [stride; 2], [kernel / 2; 2])
    }

    /// A linear layer with a bias.
    pub fn linear(&self, x: &Expr, outputs: usize) -> Expr {
        let y = x.matmul(&self.weight(&[outputs, x.channels()], x.channels()).transpose());
        &y + self.bias(&y)
    }

    /// A linear layer whose weight is `[in, out]`, as in GPT-2.
    pub fn projection(&self, x: &Expr, outputs: usize) -> Expr {
        let y = x.matmul(&self.weight(&[x.channels(), outputs], x.channels()));
        &y + self.bias(&y)
    }

    /// Batch norm as in training, with a running mean and variance that it assigns.
    pub fn batch_norm(&self, x: &Expr) -> Expr {
        let (mean, variance) = x.moments();
        let y = self.normalized(x, &mean, &variance);
        for statistic in [mean, variance] {
            let name = self.store("running", &self.draw(&[x.channels()], 0.5, 1.5));
            let running = self.graph.state(&name, [x.channels()]);
            self.graph.assign(&running, &(&running * 0.9 + statistic * 0.1));
        }
        y
    }

    /// Batch norm as in inference.
    pub fn frozen_batch_norm(&self, x: &Expr) -> Expr {
        self.normalized(x, &self.bias(x), &self.state(&[x.channels()], 0.5, 1.5))
    }

    fn normalized(&self, x: &Expr, mean: &Expr, variance: &Expr) -> Expr {
        // Negative weights too: they swap which side of a ReLU or a max pool wins.
        let weight = self.state(&[x.channels()], -0.5, 1.5);
        x.normalize(mean, &(weight * (variance + 1e-5).rsqrt()), &self.bias(x))
    }

    fn draw(&self, shape: &[usize], low: f32, high: f32) -> Vec<f32> {
        (0..shape.iter().product()).map(|_| self.random.between(low, high)).collect()
    }

    fn variable(&self, kind: &str, values: &[f32], declare: impl Fn(&str) -> Expr) -> Expr {
        let name = self.store(kind, values);
        let variable = declare(&name);
        self.variables.borrow_mut().push((name, variable.clone()));
        variable
    }

    fn store<T: Copy + Into<f64>>(&self, kind: &str, values: &[T]) -> String {
        let mut data = self.data.borrow_mut();
        let name = format!("{kind} {}", data.len());
        data.insert(name.clone(), values.iter().map(|&value| value.into()).collect());
        name
    }
}

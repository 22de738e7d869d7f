//! Random models of images and of sequences, with a training step and strategies for them.

mod attention;

use std::cell::{Cell, RefCell};

use shardwise_graph::ops::{Op, OutputLoss, Source, Uniform, Update, UpdateInputs};
use shardwise_graph::{ConvOptions, Expr, Graph, Interpolation, PoolOptions, Reduction};
use shardwise_runtime::split::{Placement, Placements};

const CHANNELS: [usize; 5] = [2, 3, 6, 12, 17];
const RULES: [Update; 2] = [
    Update::Sgd { momentum: true, nesterov: false, weight_decay: 0.1 },
    // A large epsilon, or a gradient of zero would become a step of pure rounding.
    Update::Adam { beta2: 0.9, epsilon: 0.1, weight_decay: 0.1, decoupled: true },
];

#[derive(Clone)]
pub struct Random {
    key: u64,
    drawn: Cell<u64>,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        let key = Uniform { shape: Vec::new(), stream: seed, first: 0 }.key(&[]);
        Self { key, drawn: Cell::new(0) }
    }

    fn unit(&self) -> f32 {
        Uniform::draw(self.key, self.drawn.replace(self.drawn.get() + 1))
    }

    pub fn values(&self, len: usize, low: f32, high: f32) -> Vec<f32> {
        (0..len).map(|_| low + (high - low) * self.unit()).collect()
    }

    pub fn below(&self, bound: usize) -> usize {
        ((self.unit() * bound as f32) as usize).min(bound - 1)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Uneven ones, and often some of none.
    pub fn shares(&self, samples: usize, workers: usize) -> Vec<usize> {
        let mut shares = vec![0; workers];
        (0..samples).for_each(|_| shares[self.below(workers)] += 1);
        shares
    }
}

/// A graph cannot cross threads, so each worker builds its own from the seed.
pub struct Model {
    seed: u64,
    pub samples: usize,
    pub by_sample: Vec<String>,
    /// What it is made of, for a failure's output.
    pub steps: Vec<String>,
    assigned: Vec<String>,
}

impl Model {
    pub fn random(random: &Random) -> Self {
        let (seed, samples) = (random.below(1 << 24) as u64, 1 + random.below(6));
        let builder = Builder::build(seed, samples);
        let program = builder.graph.finish().unwrap();
        let name = |&(state, _): &_| match &program.producer(state).op {
            Op::Source(Source::State { name, .. }) => name.clone(),
            _ => unreachable!(),
        };
        let assigned = program.assignments.iter().map(name).collect();
        let by_sample = ["x", "labels", "mask", "ids", "features"].map(String::from).into();
        Self { seed, samples, by_sample, steps: builder.steps.into_inner(), assigned }
    }

    pub fn graph(&self) -> Graph {
        Builder::build(self.seed, self.samples).graph
    }

    pub fn assigns(&self, state: &str) -> bool {
        self.assigned.iter().any(|name| name == state)
    }

    pub fn first_values(&self, name: &str, shape: &[usize], random: &Random) -> Vec<f32> {
        let len: usize = shape.iter().product();
        let bound = (3.0 * *shape.last().unwrap_or(&1) as f32 / len as f32).sqrt().min(1.0);
        let (low, high) = if name.starts_with("moment") { (0.0, 0.0) } else { (-bound, bound) };
        random.values(len, low, high)
    }

    /// Most layers get one or two axes, whether they have them or not, on any of the workers.
    pub fn strategy(&self, random: &Random, workers: usize) -> Placements {
        let place = |layer: usize| {
            let mut parts = [1; 5];
            for _ in 0..random.below(4) {
                let room = workers / parts.iter().product::<usize>();
                parts[random.below(5)] *= room.min(2 + random.below(room));
            }
            let mut free: Vec<_> = (0..workers).collect();
            let taken = (0..parts.iter().product()).map(|_| free.remove(random.below(free.len())));
            (layer.to_string(), Placement { parts, workers: taken.collect() })
        };
        (0..self.steps.len()).filter(|_| random.below(4) > 0).map(place).collect()
    }

    /// Runs of layers on groups of workers of their own. The first layer may be with the last.
    pub fn pipeline(&self, random: &Random, workers: usize) -> Placements {
        let stages = workers.min(2 + random.below(workers));
        let (group, layers, is_tied) = (workers / stages, self.steps.len(), random.below(2) == 0);
        let place = |layer: usize| {
            let stage = if layer == 0 && is_tied { stages - 1 } else { layer * stages / layers };
            let workers = (group * stage..group * (stage + 1)).collect();
            (layer.to_string(), Placement { parts: [group, 1, 1, 1, 1], workers })
        };
        (0..layers).map(place).collect()
    }
}

pub struct Builder {
    pub graph: Graph,
    pub random: Random,
    parameters: RefCell<Vec<Expr>>,
    pub steps: RefCell<Vec<String>>,
}

impl Builder {
    fn build(seed: u64, samples: usize) -> Self {
        let (graph, random) = (Graph::new(), Random::new(seed));
        let builder =
            Self { graph, random, parameters: RefCell::default(), steps: RefCell::default() };
        let loss = match seed % 5 {
            _ if seed % 6 == 5 => builder.attention_in_any_form(samples),
            0 => builder.sequences(samples),
            1 | 2 => builder.images(samples),
            _ => builder.primitives(samples),
        };
        builder.descend(&loss);
        builder
    }

    pub fn layer(&self, build: impl FnOnce() -> Expr) -> Expr {
        let number = self.steps.borrow().len();
        let made = self.graph.in_layer(&number.to_string(), build);
        self.steps.borrow_mut().push(format!("{number} {made:?}"));
        made
    }

    pub fn parameter(&self, shape: &[usize]) -> Expr {
        let state =
            self.graph.state(&format!("parameter {}", self.parameters.borrow().len()), shape);
        self.parameters.borrow_mut().push(state.clone());
        state
    }

    pub fn dropout(&self, x: &Expr) -> Expr {
        x.dropout(0.3, &self.graph.integer_input("counter", [2]))
    }

    pub fn linear(&self, x: &Expr, outputs: usize) -> Expr {
        self.layer(|| {
            let weight = match self.random.below(2) {
                0 => self.parameter(&[x.channels(), outputs]),
                _ => self.parameter(&[outputs, x.channels()]).transpose(),
            };
            x.matmul(&weight) / (x.channels() as f32).sqrt() + self.parameter(&[outputs])
        })
    }

    fn batch_norm(&self, x: &Expr) -> Expr {
        let (mean, variance) = x.moments();
        let running =
            self.graph.state(&format!("running {}", self.steps.borrow().len()), mean.shape());
        self.graph.assign(&running, &(&running * 0.9 + &variance * 0.1));
        let [weight, bias] = [(); 2].map(|()| self.parameter(&[x.channels()]));
        x.normalize(&mean, &(weight * (variance + 0.1).rsqrt()), &bias)
    }

    fn images(&self, samples: usize) -> Expr {
        let random = &self.random;
        let shape = [samples, 3 + random.below(9), 3 + random.below(9), random.pick(&CHANNELS)];
        let mut made = vec![self.graph.input("x", shape)];
        for _ in 0..2 + random.below(8) {
            let x = if random.below(4) == 0 {
                random.pick(&made)
            } else {
                made[made.len() - 1].clone()
            };
            made.push(self.layer(|| self.image_step(&x, &made)));
        }
        let features = self.linear(&made[made.len() - 1].flatten(), 7).tanh();
        self.graph.output("features", &features);
        let labels = self.graph.integer_input("labels", [samples]);
        let loss = self.linear(&features, 5).cross_entropy(&labels, Reduction::Mean);
        loss + random.pick(&made).tanh().square().mean()
    }

    fn image_step(&self, x: &Expr, made: &[Expr]) -> Expr {
        let (shape, random) = (x.shape(), &self.random);
        let alike = |axes: usize| {
            let matches = made.iter().filter(|other| other.shape()[..axes] == shape[..axes]);
            random.pick(&matches.cloned().collect::<Vec<_>>())
        };
        let kernel = [1, 2].map(|side| 1 + random.below(shape[side].min(4)));
        let stride = [(); 2].map(|()| random.pick(&[1, 1, 1, 2, 3]));
        let padding = kernel.map(|size| random.below(size / 2 + 1));
        match random.below(28) {
            0..=4 => {
                let weight =
                    self.parameter(&[kernel[0], kernel[1], shape[3], random.pick(&CHANNELS)]);
                let y = x.conv2d(&weight, stride, padding);
                &y + self.parameter(&[y.channels()])
            }
            5 | 6 => self.batch_norm(x).relu(),
            7 => self.batch_norm(x),
            8 | 9 => x.max_pool2d(kernel, stride, padding),
            10 => x.avg_pool2d(kernel, stride, padding),
            11 => x.adaptive_avg_pool2d([1 + random.below(3), 2]),
            12 => x + alike(4),
            13 => x * alike(4).sigmoid(),
            14 => self.graph.concat(&[alike(3), x.clone()], 3),
            15 => x.slice(3, random.below(shape[3])..shape[3]),
            16 => x.permute([0, 2, 1, 3]).reshape(&shape[..]),
            17 => self.dropout(x),
            // These mix the samples.
            18 => x - x.max_over(&[0]),
            19..=24 => self.any_convolution(x, kernel, stride),
            25 => {
                let options = PoolOptions::new(kernel).stride(stride).padding(padding).ceil_mode();
                x.max_pool2d_with(options) + x.avg_pool2d_with(options.exclude_padding())
            }
            26 => {
                let nearest = Interpolation::to_size([(); 2].map(|()| 1 + random.below(9)));
                x.interpolate2d(random.pick(&[nearest, nearest.linear()]))
            }
            _ => {
                let rows = x.tanh().flatten();
                rows.matmul(&rows.transpose()).softmax().matmul(&rows).reshape(&shape[..])
            }
        }
    }

    /// One with groups, dilation and uneven padding, or its transpose.
    fn any_convolution(&self, x: &Expr, kernel: [usize; 2], stride: [usize; 2]) -> Expr {
        let (shape, random) = (x.shape(), &self.random);
        let divisors: Vec<_> = (1..=shape[3]).filter(|it| shape[3] % it == 0).collect();
        let (groups, outputs) = (random.pick(&divisors), random.pick(&[1, 1, 2, 3]));
        let dilation = [(); 2].map(|()| 1 + random.below(3));
        let reach = [0, 1].map(|side| (kernel[side] - 1) * dilation[side]);
        let before = reach.map(|reach| random.below(reach + 1));
        let options = ConvOptions::default().stride(stride).dilation(dilation).groups(groups);
        let weight = |from, to| self.parameter(&[kernel[0], kernel[1], from, to]);
        let y = if random.below(2) == 0 && shape[1] * shape[2] < 100 {
            let extra = [0, 1].map(|side| random.below(stride[side].max(dilation[side])));
            let options = options.uneven_padding(before, 0).output_padding(extra);
            x.conv_transpose2d(&weight(outputs, shape[3]), options)
        } else {
            let after = [0, 1].map(|side| reach[side] - before[side] + random.below(2));
            let options = options.uneven_padding(before, after);
            x.conv2d_with(&weight(shape[3] / groups, groups * outputs), options)
        };
        &y + self.parameter(&[y.channels()])
    }

    fn sequences(&self, samples: usize) -> Expr {
        let random = &self.random;
        let (length, heads, words) =
            (1 + random.below(7), 1 + random.below(4), 5 + random.below(20));
        let width = heads * random.pick(&[2, 4, 5]);
        let table = self.parameter(&[words, width]);
        let mut x = self.layer(|| table.lookup(&self.graph.integer_input("x", [samples, length])));
        x = self.dropout(&(x + self.parameter(&[9, width]).slice(0, 0..length)));
        let norm = |x: &Expr| {
            self.layer(|| x.layer_norm(&self.parameter(&[width]), &self.parameter(&[width]), 0.1))
        };
        for _ in 0..1 + random.below(3) {
            let inner = match random.below(2) {
                0 => self.linear(&norm(&x), random.pick(&CHANNELS)).gelu(),
                _ => {
                    let x = norm(&x);
                    let qkv = self.layer(|| x.matmul(&self.parameter(&[width, 3 * width])));
                    self.layer(|| qkv.causal_attention(heads))
                }
            };
            x = x + self.linear(&inner, width);
        }
        let features = norm(&x);
        self.graph.output("features", &features);
        let weight = if random.below(3) == 0 { self.parameter(&[words, width]) } else { table };
        let labels = self.graph.integer_input("labels", [samples, length]) % words as i32;
        // A pass would choose the fused op only for many logits.
        let op = OutputLoss { gradients: [true, true, false], ..OutputLoss::default() };
        let sum = || self.graph.record_node(op.into(), &[&features, &weight, &labels]).remove(0);
        self.layer(|| sum() / labels.elements() as f32)
    }

    fn descend(&self, loss: &Expr) {
        let (graph, parameters) = (&self.graph, self.parameters.borrow());
        let gradients = graph.gradients(loss, &parameters);
        let squares = gradients.iter().flatten().map(Expr::sum_of_squares);
        let scalars = UpdateInputs {
            gradient_scale: match self.random.below(2) {
                0 => 0.5 / squares.fold(graph.scalar(0.1), |total, part| total + part).sqrt(),
                _ => graph.scalar(1.0),
            },
            learning_rate: graph.scalar(0.05),
            momentum: graph.scalar(0.8),
            step: graph.integer_input("step", []),
        };
        let rule = self.random.pick(&RULES);
        for (index, (parameter, gradient)) in parameters.iter().zip(gradients).enumerate() {
            let moment =
                |number| graph.state(&format!("moment {index} {number}"), parameter.shape());
            let moments: Vec<_> = (0..rule.moments()).map(moment).collect();
            gradient.inspect(|it| graph.update(rule, &scalars, parameter, it, &moments));
        }
        graph.output("loss", loss);
    }
}

//! One small training step, from whose timings the cost of any other follows.

use shardwise_graph::ops::{Update, UpdateInputs};
use shardwise_graph::{ConvOptions, Expr, Graph, Origin, Precision};
use shardwise_plan::{Backend, Plan};

use super::kernels::{Curve, Kernels, Kind};

/// The most operations in one layer's forward pass, for a worker of one thread.
const MOST_FLOPS: usize = 1 << 28;

#[derive(Clone, Copy)]
enum Point {
    Contraction { kind: Kind, channels: usize, rows: usize },
    Attention { length: usize },
    Stream,
    Update,
    Pool,
    LayerNorm,
}

/// A graph with a layer for each measurement. Its only input is the integer `step`, and its states
/// may stay zero.
pub struct Probe {
    graph: Graph,
    /// By the number that is its layer's name.
    points: Vec<Point>,
    variables: Vec<Expr>,
    losses: Vec<Expr>,
}

impl Probe {
    /// For a worker that does `scale` times the work of one thread.
    pub fn new(scale: usize) -> Self {
        let (graph, points, variables, losses) = Default::default();
        let mut probe = Self { graph, points, variables, losses };
        for channels in [32, 128, 512, 2048] {
            probe.contractions(Kind::Product, channels, &[4, 16, 64, 512, 4096, 32_768], scale);
        }
        for channels in [8, 32, 128, 512] {
            probe.contractions(Kind::Square, channels, &[49, 196, 784, 6272, 50_176], scale);
        }
        for channels in [8, 32, 64, 128, 512] {
            probe.contractions(Kind::Window, channels, &[49, 784, 12_544], scale);
        }
        for (channels, images) in [(32, 1), (32, 32), (512, 1), (512, 8)] {
            let x = probe.image(&[images, 14, 14, channels]);
            let (weight, rows) = (probe.variable(&[3, 3, 1, channels]), images * 14 * 14);
            let options = ConvOptions::default().padding(1).groups(channels);
            let point = Point::Contraction { kind: Kind::Depthwise, channels, rows };
            probe.layer(point, || x.conv2d_with(&weight, options));
        }
        for length in [64, 512] {
            let shape = [scale.min(16) * 512 / length, length, 768];
            let qkv = probe.activation(&shape).matmul(&probe.graph.state("projection", [768, 768]));
            probe.layer(Point::Attention { length }, || qkv.causal_attention(4));
        }
        for images in [1, 8, 64] {
            let [x, y] = [(); 2].map(|()| probe.image(&[images, 32, 32, 64]));
            probe.layer(Point::Stream, || &x * &y);
            probe.layer(Point::Pool, || x.max_pool2d([3, 3], [2, 2], [1, 1]));
        }
        let (x, vector) = (probe.activation(&[4, 64, 768]), probe.graph.state("vector", [768]));
        probe.layer(Point::LayerNorm, || x.layer_norm(&vector, &vector, 1.0));
        probe.finish();
        probe
    }

    /// The graph to time.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// `seconds` gives the time of a layer's forward or backward pass.
    pub fn kernels(
        &self,
        precision: Precision,
        backend: Backend,
        seconds: impl Fn(&str, bool) -> f64,
    ) -> Kernels {
        let program = self.graph.finish().and_then(|it| backend.passes.prepare(&it, |_, _| false));
        let program = program.expect("the probe is sound");
        let plan = Plan::new(&program, precision, backend).expect("the probe is sound");
        // For each point and pass, its operations and the bytes that it touches.
        let mut work = vec![[[0.0; 2]; 2]; self.points.len()];
        let mut add = |origin: &Origin, [flops, bytes]: [f64; 2]| {
            let Ok(point) = origin.layer.parse::<usize>() else { return };
            let sums = &mut work[point][usize::from(origin.mirror.is_some())];
            *sums = [sums[0] + flops, sums[1] + bytes];
        };
        // Counted before a device has decomposed any op, as the search counts them.
        program.nodes.iter().for_each(|node| add(&node.origin, [program.flops(node) as f64, 0.0]));
        for step in &plan.steps {
            step.work.map(|slot, _| add(&step.origin, [0.0, slot.ty.bytes() as f64]));
        }
        let mut kernels = Kernels::default();
        for (number, (point, work)) in self.points.iter().zip(work).enumerate() {
            let seconds = [false, true].map(|it| seconds(&number.to_string(), it).max(1e-9));
            let per_flop = |pass: usize| seconds[pass] / work[pass][0];
            let curve = match *point {
                Point::Contraction { kind, channels, rows } => {
                    for (pass, curves) in kernels.contractions[kind as usize].iter_mut().enumerate()
                    {
                        if curves.last().is_none_or(|it| it.0 != channels as f64) {
                            curves.push((channels as f64, Curve::default()));
                        }
                        curves
                            .last_mut()
                            .expect("there is one")
                            .1
                            .0
                            .push((rows as f64, per_flop(pass)));
                    }
                    continue;
                }
                Point::Attention { length } => {
                    (0..2)
                        .for_each(|it| kernels.attention[it].0.push((length as f64, per_flop(it))));
                    continue;
                }
                Point::Stream => &mut kernels.stream,
                Point::Update => &mut kernels.update,
                Point::Pool => &mut kernels.pool,
                Point::LayerNorm => &mut kernels.layer_norm,
            };
            curve.0.push((work[0][1], (seconds[0] + seconds[1]) / (work[0][1] + work[1][1])));
        }
        kernels
    }

    fn contractions(&mut self, kind: Kind, channels: usize, rows: &[usize], scale: usize) {
        let taps = if kind == Kind::Product { 1 } else { 9 };
        // Winograd's way takes a quarter of the operations, and needs more rows to reach its rate. So does a weight
        // that no cache holds.
        let needs_rows = kind == Kind::Square || channels > 1024;
        let most = MOST_FLOPS * scale.min(64) * if needs_rows { 4 } else { 1 };
        let fits = |rows: &&usize| 2 * taps * channels * channels * **rows <= most;
        // Beyond the limit, one more point shows where the rate levels off.
        for &rows in &rows[..rows.len().min(rows.iter().filter(fits).count() + 1)] {
            let rows = rows.min((2 * most / (taps * channels * channels)).max(1));
            let (side, stride) =
                ((rows as f64).sqrt().min(56.0) as usize, 1 + usize::from(kind == Kind::Window));
            let (x, weight) = match kind {
                Kind::Product if rows <= 64 => {
                    (self.activation(&[rows, channels]), self.variable(&[channels; 2]))
                }
                _ => {
                    let size = if kind == Kind::Product { 1 } else { 3 };
                    let x =
                        self.image(&[rows / (side * side), side * stride, side * stride, channels]);
                    (x, self.variable(&[size, size, channels, channels]))
                }
            };
            self.layer(Point::Contraction { kind, channels, rows }, || match weight.shape()[..] {
                [size, _, _, _] => x.conv2d(&weight, [stride; 2], [size / 2; 2]),
                _ => x.matmul(&weight.transpose()),
            });
        }
    }

    fn name(&mut self, point: Point) -> String {
        self.points.push(point);
        (self.points.len() - 1).to_string()
    }

    /// A layer between others, so that its operand and its gradient are as warm as in a model.
    fn layer(&mut self, point: Point, build: impl FnOnce() -> Expr) {
        let name = self.name(point);
        self.losses.push(self.graph.in_layer(&name, build).abs().sum());
    }

    fn variable(&mut self, shape: &[usize]) -> Expr {
        self.variables.push(self.graph.state(&format!("variable {}", self.variables.len()), shape));
        self.variables[self.variables.len() - 1].clone()
    }

    fn activation(&mut self, shape: &[usize]) -> Expr {
        self.variable(&shape[shape.len() - 1..]).broadcast_to(shape).abs()
    }

    /// Made by a convolution, so that it is narrow in mixed precision.
    fn image(&mut self, shape: &[usize]) -> Expr {
        let weight = self.variable(&[1, 1, 1, shape[3]]);
        self.graph
            .scalar(1.0)
            .broadcast_to([shape[0], shape[1], shape[2], 1])
            .conv2d(&weight, [1; 2], [0; 2])
    }

    fn finish(&mut self) {
        let graph = self.graph.clone();
        let loss = self.losses.drain(..).reduce(|sum, loss| sum + loss).expect("there are layers");
        graph.output("loss", &loss);
        for (index, gradient) in graph.gradients(&loss, &self.variables).into_iter().enumerate() {
            gradient.inspect(|it| {
                graph.assign(&graph.state(&format!("gradient {index}"), it.shape()), it)
            });
        }
        let [gradient_scale, learning_rate, momentum] = [1.0, 0.0, 0.5].map(|it| graph.scalar(it));
        let scalars = UpdateInputs {
            gradient_scale,
            learning_rate,
            momentum,
            step: graph.integer_input("step", []),
        };
        for rows in [64, 4096] {
            let name = self.name(Point::Update);
            let rule = Update::Sgd { momentum: true, nesterov: false, weight_decay: 0.0 };
            graph.in_layer(&name, || {
                let [gradient, weight, moment] = ["gradient of", "weight of", "moment of"]
                    .map(|it| graph.state(&format!("{it} {rows}"), [rows, 1024]));
                graph.update(rule, &scalars, &weight, &gradient, &[moment]);
            });
        }
    }
}

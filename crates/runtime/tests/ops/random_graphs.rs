//! Graphs that no one would think of, to reach the planner's rarer choices.

use shardwise_graph::{AttentionOptions, CrossEntropyOptions, DType, Expr, Reduction};

use crate::harness::{Case, Random, check, check_graph, is_on_cpu};
use crate::training::{RULES, descend};

const CHANNELS: [usize; 6] = [1, 3, 5, 16, 17, 33];

/// Images made from each other at random, the latest last. A seed's failure prints its steps.
fn images(case: &Case, random: &Random, seed: u64) -> Vec<Expr> {
    let shape =
        [2 + random.below(2), 4 + random.below(4), 4 + random.below(4), random.pick(&CHANNELS)];
    let mut made = vec![case.input(&shape)];
    for _ in 0..3 + seed % 10 {
        // Mostly a chain, with some branches from further back.
        let x =
            if random.below(4) == 0 { random.pick(&made) } else { made[made.len() - 1].clone() };
        made.push(step(case, random, &x, &made));
    }
    println!("seed {seed}: {made:?}");
    made
}

fn step(case: &Case, random: &Random, x: &Expr, made: &[Expr]) -> Expr {
    let shape = x.shape();
    let alike = |axes: usize| {
        let matches = made.iter().filter(|other| other.shape()[..axes] == shape[..axes]);
        random.pick(&matches.cloned().collect::<Vec<_>>())
    };
    // Batch norm over very few values amplifies rounding past what can be judged.
    let is_roomy = shape[1].min(shape[2]) >= 4;
    match random.below(18) {
        0 | 1 => case.conv(x, random.pick(&CHANNELS), random.pick(&[1, 3]), 1),
        2 => case.conv(
            x,
            shape[3],
            random.pick(&[1, 3]),
            if is_roomy { 1 + random.below(2) } else { 1 },
        ),
        3 => x + case.bias(x),
        4 => x * case.bias(x),
        5 => x.relu(),
        6 => x.tanh(),
        7 => case.batch_norm(&case.conv(x, shape[3], 1, 1)),
        8 => case.batch_norm(&(x + case.input(&shape))).relu(),
        9 => case.frozen_batch_norm(x),
        10 | 11 => x + alike(4),
        12 => x * alike(4).sigmoid(),
        13 => case.graph.concat(&[alike(3), x.clone()], 3),
        14 => {
            let start = random.below(shape[3]);
            x.slice(3, start..start + 1 + random.below(shape[3] - start))
        }
        15 if is_roomy => x.max_pool2d([2, 2], [2, 2], [0, 0]),
        16 => x.permute([0, 2, 1, 3]).reshape(&shape[..]),
        _ => x.avg_pool2d([3, 3], [1, 1], [1, 1]),
    }
}

#[test]
fn values_and_gradients() {
    check(0..80, |case, &seed| images(case, &Random::new(seed), seed).pop().unwrap());
}

#[test]
fn training_steps_with_extra_outputs() {
    check_graph(100..180, |case, &seed| {
        let random = Random::new(seed);
        let made = images(case, &random, seed);
        case.graph.output("extra", &random.pick(&made));
        let term = |x: &Expr| (x * case.input(&x.shape())).mean();
        let loss = term(&made[made.len() - 1]) + term(&random.pick(&made));
        descend(case, &loss, random.pick(&RULES), random.below(4) == 0);
    });
}

/// Tensors of any rank and type, made from each other by any op.
struct Tensors<'a> {
    case: &'a Case,
    random: Random,
    made: Vec<Expr>,
}

impl Tensors<'_> {
    fn shape(&self) -> Vec<usize> {
        let rows = (0..self.random.below(4)).map(|_| self.random.pick(&[1, 2, 3, 5]));
        rows.chain([self.random.pick(&[2, 3, 5, 16, 19])]).collect()
    }

    /// An earlier tensor of this shape, or a new one that broadcasts to it.
    fn beside(&self, shape: &[usize]) -> Expr {
        let alike: Vec<_> = self.made.iter().filter(|it| it.shape() == shape).cloned().collect();
        if !alike.is_empty() && self.random.below(2) == 0 {
            return self.random.pick(&alike);
        }
        let kept = &shape[self.random.below(shape.len() + 1)..];
        self.case
            .input(&kept.iter().map(|&size| self.random.pick(&[1, size, size])).collect::<Vec<_>>())
    }

    /// Booleans by way of integer arithmetic, which no rounding can turn.
    fn mask(&self, shape: &[usize]) -> Expr {
        let (graph, last) = (&self.case.graph, shape[shape.len() - 1]);
        let numbers = self.case.labels(shape, 7) * 3 - graph.arange(last);
        match self.random.below(3) {
            0 => (numbers % 3).cast(DType::Bool),
            1 => numbers.abs().less_equal(&graph.integer(6)),
            _ => {
                numbers.greater(&graph.integer(2)) & !self.case.labels(&[last], 4).cast(DType::Bool)
            }
        }
    }

    fn elementwise(&self, x: &Expr) -> Expr {
        let other = || self.beside(&x.shape());
        match self.random.below(16) {
            0 | 1 => x + other(),
            2 => other() - x * 0.5,
            3 | 4 => x * other().tanh(),
            5 => x / (other().square() + 1.0),
            6 => x.silu(),
            7 => x.gelu_erf() + x.gelu(),
            8 => x.sin() * other().cos(),
            9 => (x.square() + 0.5).log() - (x.square() + 0.5).sqrt(),
            10 => (x.sigmoid() + 0.5).pow(&other().tanh()),
            11 => self.mask(&x.shape()).select(x, &other()),
            12 => x.maximum(&(other() - 0.1)).minimum(&self.case.graph.scalar(1.6)),
            13 => x.hardswish() + (x + 0.1).leaky_relu(0.1),
            14 => (-(x + 0.1).abs()).exp() + (self.case.input(&x.shape()) * 2.0).floor(),
            _ => x.dropout(0.25, &self.case.integers(&[], &[3])),
        }
    }

    fn reduction(&self, x: &Expr, axis: usize) -> Expr {
        match self.random.below(7) {
            0 => x - x.mean_over(&[axis]).unsqueeze(axis) * 0.5,
            1 => x * (x.square().mean_over(&[axis]).unsqueeze(axis) + 0.1).rsqrt(),
            2 if x.shape().len() > 1 => x.sum_over(&[axis]),
            3 => x.cumsum(axis) * 0.5,
            4 => x.softmax_along(axis) * x.shape()[axis] as f32,
            5 => x * self.case.input(&x.shape()).max_over(&[axis]).unsqueeze(axis),
            _ => x.gather(axis, &self.case.input(&x.shape()).argmax(axis).unsqueeze(axis)),
        }
    }

    fn movement(&self, x: &Expr, axis: usize) -> Expr {
        let (shape, graph) = (x.shape(), &self.case.graph);
        let (size, start) = (shape[axis], self.random.below(shape[axis]));
        match self.random.below(9) {
            0 => x.swap_axes(axis, self.random.below(shape.len())),
            1 => x.reshape([shape[..axis].iter().product(), shape[axis..].iter().product()]),
            2 => x.slice_by(axis, start..size, 1 + self.random.below(2)),
            3 => x.pad(axis, [start.min(2), 1], 0.25),
            4 => graph.concat(&[x.slice(axis, start..size), x.clone()], axis),
            5 => x.flip(axis),
            6 => x.index_select(axis, &((self.case.labels(&[3], 50) - 20) % size as i32)),
            7 => x.scatter_add(axis, &self.case.labels(&shape, size), &self.beside(&shape)),
            _ if shape.len() < 4 => x.broadcast_to([&[2], &shape[..]].concat()),
            _ => x.transpose(),
        }
    }

    fn layer(&self, x: &Expr) -> Expr {
        let (case, channels) = (self.case, self.random.pick(&[3, 16, 18]));
        let x = if x.shape().len() == 1 { x.unsqueeze(0) } else { x.clone() };
        match (self.random.below(7), &x.shape()[..]) {
            (0, shape) => {
                x.matmul(&self.beside(shape).broadcast_to(shape).transpose())
                    / (x.channels() as f32).sqrt()
            }
            (1, _) => {
                let x = case.linear(&x, 16);
                match self.random.below(4) {
                    0 => x.layer_norm(&case.bias(&x), &case.bias(&x), 0.01),
                    1 => x.rms_norm(Some(&case.bias(&x)), 0.01),
                    2 => x.group_norm(2, Some(&case.bias(&x)), None, 0.01),
                    _ => {
                        let labels = case.labels(&x.shape()[..x.shape().len() - 1], 16);
                        let options = CrossEntropyOptions::default().ignore(3).smoothing(0.1);
                        x.cross_entropy_with(&labels, options.reduction(Reduction::None)) * 0.3
                    }
                }
            }
            (2, [_, _, _]) => case.projection(&x, 24).causal_attention(2),
            (3 | 4, &[samples, length, _]) => {
                let [keys, values] = [3, 5].map(|width| case.input(&[samples, 7, width]));
                let options = AttentionOptions::new(2).key_heads(1).mask(&self.mask(&[length, 7]));
                let options = options.dropout(0.25, &case.integers(&[], &[3]));
                case.projection(&x, 6).attention(&keys, &values, options)
            }
            (2 | 3, [_, _, _, _]) => case.conv(&x, channels, 3, 1),
            (4, [_, _, _, _]) => x.avg_pool2d([3, 3], [1, 2], [1, 1]),
            (5, _) if x.elements() >= 12 * x.channels() => {
                case.batch_norm(&(&x + case.input(&x.shape())))
            }
            _ => case.linear(&x, channels),
        }
    }
}

/// A seed's failure prints its steps.
fn tensors(case: &Case, seed: u64) -> Vec<Expr> {
    case.try_without_each_pass();
    let mut tensors = Tensors { case, random: Random::new(seed), made: Vec::new() };
    tensors.made.push(case.input(&tensors.shape()));
    for _ in 0..3 + seed % 8 {
        let Tensors { random, made, .. } = &tensors;
        let x = if random.below(5) == 0 { random.pick(made) } else { made[made.len() - 1].clone() };
        let axis = random.pick(&[x.shape().len() - 1, random.below(x.shape().len())]);
        let next = match random.below(if x.elements() > 1500 { 6 } else { 10 }) {
            0..4 => tensors.elementwise(&x),
            4..6 => tensors.reduction(&x, axis),
            6..8 => tensors.movement(&x, axis),
            _ => tensors.layer(&x),
        };
        tensors.made.push(next);
    }
    println!("seed {seed}: {:?}", tensors.made);
    tensors.made
}

/// The seeds to try, unless `SHARDWISE_TEST_SEEDS` asks for another number. The stand-in for a GPU compiles
/// each new formula, and so gets fewer.
fn seeds(first: u64, count: u64) -> std::ops::Range<u64> {
    let count = std::env::var("SHARDWISE_TEST_SEEDS").map_or(count, |count| count.parse().unwrap());
    first..first + if is_on_cpu() { count } else { count / 10 }
}

#[test]
fn values_and_gradients_of_any_ops() {
    check(seeds(0, 120), |case, &seed| tensors(case, seed).pop().unwrap());
}

#[test]
fn training_steps_of_any_ops() {
    check_graph(seeds(1 << 20, 60), |case, &seed| {
        let (made, random) = (tensors(case, seed), Random::new(!seed));
        case.graph.output("extra", &random.pick(&made));
        let term = |x: &Expr| (x * case.weight(&x.shape(), 1)).mean();
        let loss = term(&made[made.len() - 1]) + term(&random.pick(&made));
        descend(case, &loss, random.pick(&RULES), random.below(4) == 0);
    });
}

//! Graphs that no one would think of, to reach the planner's rarer choices.

use std::collections::HashSet;

use shardwise_graph::ops::{Conv, OutputLoss, Pass};
use shardwise_graph::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, DType, Expr, Interpolation, PoolOptions,
    Reduction, Uses,
};

use crate::harness::{Case, Random, check, check_graph, check_split, is_on_cpu};
use crate::losses::fused_loss;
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
        match self.random.below(18) {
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
            15 => (x + other()).relu(),
            // Every type holds these numbers exactly.
            16 => {
                let dtype = self.random.pick(&[DType::U8, DType::BF16, DType::F16]);
                x + self.case.labels(&x.shape(), 4).cast(dtype) * 0.25
            }
            _ => x.dropout(0.25, &self.case.integers(&[], &[3])),
        }
    }

    fn reduction(&self, x: &Expr, axis: usize) -> Expr {
        match self.random.below(8) {
            0 => x - x.mean_over(&[axis]).unsqueeze(axis) * 0.5,
            1 => x * (x.square().mean_over(&[axis]).unsqueeze(axis) + 0.1).rsqrt(),
            2 if x.shape().len() > 1 => x.sum_over(&[axis]),
            3 => x.cumsum(axis) * 0.5,
            4 => x.softmax_along(axis) * x.shape()[axis] as f32,
            5 => x * self.case.input(&x.shape()).max_over(&[axis]).unsqueeze(axis),
            6 => x.log_softmax_along(axis) * 0.5,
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
        let x = self.with_rank(x, 2);
        match self.random.below(8) {
            0 => {
                let shape = &x.shape()[..];
                x.matmul(&self.beside(shape).broadcast_to(shape).transpose())
                    / (x.channels() as f32).sqrt()
            }
            1 | 2 => self.norm(&case.linear(&x, 16)),
            3 | 4 => self.attention(&self.sequences(&x)),
            5 if x.elements() >= 12 * x.channels() => {
                case.batch_norm(&(&x + case.input(&x.shape())))
            }
            5 | 6 => self.loss(&x),
            _ => case.linear(&x, channels),
        }
    }

    /// `x` with axes of size 1 anywhere before its channels, until it has at least so many.
    fn with_rank(&self, x: &Expr, rank: usize) -> Expr {
        let mut shape = x.shape();
        while shape.len() < rank {
            shape.insert(self.random.below(shape.len()), 1);
        }
        x.reshape(shape)
    }

    fn sequences(&self, x: &Expr) -> Expr {
        let (x, channels) = (self.with_rank(x, 3), x.channels());
        let samples = x.shape()[0];
        x.reshape([samples, x.elements() / samples / channels, channels])
    }

    fn norm(&self, x: &Expr) -> Expr {
        let vector = || self.case.bias(x);
        match self.random.below(3) {
            0 => x.layer_norm(&vector(), &vector(), 0.01),
            1 => x.rms_norm(Some(&vector()), 0.01),
            _ => x.group_norm(2, Some(&vector()), None, 0.01),
        }
    }

    fn loss(&self, x: &Expr) -> Expr {
        let (case, shape) = (self.case, x.shape());
        // The twin would take a weight for each class for a label for each row.
        let classes = if shape[0] == 5 { 4 } else { 5 };
        let labels = case.labels(&shape[..shape.len() - 1], classes);
        let smoothing = self.random.pick(&[0.0, 0.1]);
        let mut options = CrossEntropyOptions::default().ignore(3).smoothing(smoothing);
        if self.random.below(2) == 0 {
            options = options.class_weights(&(case.graph.arange(classes) * 0.5 + 0.5));
        }
        let options = options.reduction(Reduction::None);
        match self.random.below(3) {
            0 => case.linear(x, classes).cross_entropy_with(&labels, options) * 0.3,
            1 => x.cross_entropy(&case.input(&shape).softmax(), Reduction::None) * 0.3,
            _ => {
                let weight = case.weight(&[classes, x.channels()], x.channels());
                let op = OutputLoss { smoothing, ..OutputLoss::default() };
                x * (fused_loss(op, &[x, &weight], &[&labels]) * (0.5 / labels.elements() as f32))
            }
        }
    }

    fn attention(&self, x: &Expr) -> Expr {
        let (case, [samples, length]) = (self.case, [x.shape()[0], x.shape()[1]]);
        let options = AttentionOptions::new(4).key_heads(2);
        let options = match self.random.below(4) {
            0 => return case.projection(x, 24).causal_attention(2),
            1 => options.causal().scale(0.4),
            2 => options.mask(&case.input(&[4, length, 7])),
            _ => options.mask(&self.mask(&[length, 7])),
        };
        let options = options.dropout(self.random.pick(&[0.0, 0.25]), &case.integers(&[], &[3]));
        let [keys, values] = [6, 4].map(|width| case.input(&[samples, 7, width]));
        let angles = case.labels(&[samples, length, 1][self.random.below(2)..], 7);
        case.projection(x, 12).rotary(3, &angles).attention(&keys, &values, options)
    }

    /// A convolution, a pool or an interpolation.
    fn window(&self, x: &Expr) -> Expr {
        let (random, x) = (&self.random, self.with_rank(x, 4));
        let [kernel, stride, size] = [3, 2, 4].map(|most| [(); 2].map(|()| 1 + random.below(most)));
        let pool = PoolOptions::new(kernel).stride(stride).padding(kernel.map(|it| it / 2));
        let pool = random.pick(&[pool, pool.ceil_mode(), pool.exclude_padding()]);
        // Rounding would decide between equal pixels.
        let distinct = || &x + self.case.input(&x.shape());
        match random.below(10) {
            0 => distinct().max_pool2d_with(pool),
            1 => x.avg_pool2d_with(pool),
            2 => distinct().adaptive_max_pool2d(size) + x.adaptive_avg_pool2d(size),
            3 => {
                let nearest = Interpolation::to_size(size);
                x.interpolate2d(random.pick(&[nearest, nearest.linear()]))
            }
            _ => self.convolution(&x, kernel, stride),
        }
    }

    /// One with groups, dilation and uneven padding, or its transpose.
    fn convolution(&self, x: &Expr, kernel: [usize; 2], stride: [usize; 2]) -> Expr {
        let (random, channels) = (&self.random, x.channels());
        let divisors: Vec<_> = (1..=channels).filter(|it| channels % it == 0).collect();
        let (groups, outputs) = (random.pick(&divisors), random.pick(&[1, 1, 2, 3]));
        let dilation = [(); 2].map(|()| 1 + random.below(2));
        let reach = [0, 1].map(|side| (kernel[side] - 1) * dilation[side]);
        let before = reach.map(|reach| random.below(reach + 1));
        let options = ConvOptions::default().stride(stride).dilation(dilation).groups(groups);
        let depth = kernel[0] * kernel[1] * channels / groups;
        let weight = |from, to| self.case.weight(&[kernel[0], kernel[1], from, to], depth);
        if random.below(3) == 0 && x.elements() < 200 {
            let extra = stride.map(|stride| random.below(stride));
            let options = options.uneven_padding(before, 0).output_padding(extra);
            return x.conv_transpose2d(&weight(outputs, channels), options);
        }
        let after = [0, 1].map(|side| reach[side] - before[side]);
        let options = options.uneven_padding(before, after);
        x.conv2d_with(&weight(channels / groups, groups * outputs), options)
    }
}

/// A seed's failure prints its steps.
fn tensors(case: &Case, seed: u64) -> Vec<Expr> {
    case.try_without_each_pass();
    let mut tensors = Tensors { case, random: Random::new(seed), made: Vec::new() };
    tensors.made.push(case.input(&tensors.shape()));
    for step in 0..3 + seed % 8 {
        let Tensors { random, made, .. } = &tensors;
        let x = if random.below(5) == 0 { random.pick(made) } else { made[made.len() - 1].clone() };
        let axis = random.pick(&[x.shape().len() - 1, random.below(x.shape().len())]);
        let kind = random.below(if x.elements() > 1500 { 6 } else { 12 });
        // Each step is a layer, so that a strategy can cut it.
        let next = case.graph.in_layer(&step.to_string(), || match kind {
            0..4 => tensors.elementwise(&x),
            4..6 => tensors.reduction(&x, axis),
            6..8 => tensors.movement(&x, axis),
            8..10 => tensors.layer(&x),
            _ => tensors.window(&x),
        });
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

/// A training step on [`tensors`]. Attention with a cache has no gradient, so it only reads one of them.
fn training_step(case: &Case, seed: u64) {
    let (made, random) = (tensors(case, seed), Random::new(!seed));
    let extra = random.pick(&made);
    case.graph.output("extra", &extra);
    let term = |x: &Expr| (x * case.weight(&x.shape(), 1)).mean();
    let loss = term(&made[made.len() - 1]) + term(&random.pick(&made));
    descend(case, &loss, random.pick(&RULES), random.below(4) == 0);
    if random.below(6) == 0 {
        let rows = extra.elements() / extra.channels();
        let qkv = case.projection(&extra.reshape([rows, 1, extra.channels()]), 12);
        let cache = case.state(&[rows, 3, 8], -1.7, 1.7);
        case.graph.output("attended", &qkv.cached_attention(2, &cache, &case.labels(&[], 3)));
    }
}

#[test]
fn training_steps_of_any_ops() {
    check_graph(seeds(1 << 20, 60), |case, &seed| training_step(case, seed));
}

#[test]
fn training_steps_of_any_ops_under_any_split() {
    check_split(seeds(0, 120), training_step);
}

#[test]
fn the_random_graphs_draw_every_op() {
    const NAMES: &str = "cast, detach, neg, abs, floor, exp, log, sqrt, rsqrt, sin, cos, tanh, \
        sigmoid, erf, relu, gelu, add, sub, mul, div, floor_div, pow, maximum, minimum, equal, \
        greater, gate, select, sum, max, cumsum, reshape, broadcast, permute, slice, pad, concat, \
        gather, scatter add, matmul, uniform, conv, dilated conv, grouped conv, depthwise conv, \
        transposed conv, max pool, average pool, interpolate, attention, cached attention, \
        layer norm, rms norm, group norm, moments, normalize, softmax, log softmax, \
        cross_entropy, output loss, rotary, update";
    let mut drawn = HashSet::new();
    for seed in 0..120 {
        let case = Case::new();
        training_step(&case, seed);
        let program = case.graph.finish().unwrap();
        for (node, _) in program.nodes.iter().zip(Uses::live_nodes(&program)).filter(|it| it.1) {
            drawn.insert(node.op.name());
            let Some(conv) = node.op.get::<Conv>() else { continue };
            let [x, weight] = [0, 1].map(|operand| &program.ty(node.inputs[operand]).shape);
            let forms = [
                ("dilated conv", conv.window.extent(0) > conv.window.kernel[0]),
                ("grouped conv", conv.groups > 1 && !conv.is_depthwise(x, weight)),
                ("depthwise conv", conv.is_depthwise(x, weight)),
                ("transposed conv", conv.pass != Pass::Forward),
            ];
            drawn.extend(forms.into_iter().filter_map(|(form, is_it)| is_it.then_some(form)));
        }
    }
    let missing: Vec<_> = NAMES.split(", ").filter(|name| !drawn.contains(name)).collect();
    assert!(missing.is_empty(), "no graph has {missing:?}");
}

//! What each op means, in f64 and with no thought of speed.

use std::ops::Range;

use shardwise_graph::ops::{
    Attention, AttentionGradient, CachedAttention, CenteredSums, Conv, CrossEntropy, Function,
    GroupNorm, LayerNorm, LayerNormGradient, MatMul, Moments, Normalize, Op, OutputLoss, Pad, Pass,
    Pool, PoolGradient, PoolKind, Reduce, ReduceKind, Regions, Rotary, Scan, Softmax, Source,
    Uniform, Update, Window,
};
use shardwise_graph::{DType, Node, Program};

use super::case::Data;
use super::sequence_twin as sequences;
use crate::elementwise::function;

/// The elements of each value of a program, by id.
pub type Values = Vec<Vec<f64>>;

/// Evaluates each node of `program` with `evaluate`.
pub fn walk(program: &Program, mut evaluate: impl FnMut(&Node, Vec<&[f64]>) -> Values) -> Values {
    let mut values = vec![Vec::new(); program.values.len()];
    for node in &program.nodes {
        let results = evaluate(node, node.inputs.iter().map(|id| &values[id.0][..]).collect());
        for (id, result) in node.outputs.iter().zip(results) {
            assert_eq!(result.len(), program.ty(*id).elements(), "{:?}", node.op);
            values[id.0] = result;
        }
    }
    values
}

/// The results of `node` for the operands `x`.
pub fn evaluate(program: &Program, data: &Data, node: &Node, x: &[&[f64]]) -> Values {
    let shape = |operand: usize| &program.ty(node.inputs[operand]).shape[..];
    let result = &program.ty(node.outputs[0]).shape[..];
    vec![match &node.op {
        Op::Source(Source::Input { name, .. } | Source::State { name, .. }) => data[name].clone(),
        Op::Source(Source::Constant { ty, bits }) => {
            let number = |&bits: &u32| match ty.dtype {
                DType::I32 => f64::from(bits as i32),
                _ => f64::from(f32::from_bits(bits)),
            };
            bits.iter().map(number).collect()
        }
        Op::Function(op) => {
            let on_integers = program.ty(node.inputs[0]).dtype == DType::I32;
            let operands: Values =
                (0..x.len()).map(|i| broadcast(x[i], shape(i), result)).collect();
            let at = |i: usize| [0, 1, 2].map(|operand| operands[operand.min(x.len() - 1)][i]);
            (0..elements(result)).map(|i| function(*op, &at(i)[..x.len()], on_integers)).collect()
        }
        Op::Scan(op) => scan(op, x[0], result),
        Op::Pad(op) => pad(op, x[0], shape(0)),
        Op::Reduce(op) => reduce(op, x[0], shape(0)),
        Op::Reshape(_) | Op::CheckIndex(_) => x[0].to_vec(),
        Op::Broadcast(_) => broadcast(x[0], shape(0), result),
        Op::Permute(order) => {
            let strides = strides(shape(0));
            gather(x[0], result, &order.0.iter().map(|&axis| strides[axis]).collect::<Vec<_>>())
        }
        Op::Slice(slice) => {
            let mut strides = strides(shape(0));
            let first = slice.range.start * strides[slice.axis];
            strides[slice.axis] *= slice.step;
            gather(&x[0][first..], result, &strides)
        }
        Op::Concat(concat) => {
            let outer: usize = result[..concat.axis].iter().product();
            let rows =
                (0..outer).flat_map(|i| x.iter().map(move |part| row(part, i, part.len() / outer)));
            rows.flatten().copied().collect()
        }
        Op::MatMul(op) => matmul(*op, x, shape(0), shape(1), result),
        Op::Gather(_) => {
            let columns = result[result.len() - 1];
            let rows = named_rows(x[1], shape(0)).map(|it| it.map(|it| row(x[0], it, columns)));
            rows.flat_map(|row| row.map_or(vec![0.0; columns], <[f64]>::to_vec)).collect()
        }
        Op::ScatterAdd(_) => {
            let (columns, mut sums) = (result[result.len() - 1], vec![0.0; elements(result)]);
            for (named, terms) in named_rows(x[1], result).zip(x[0].chunks(columns)) {
                named.inspect(|it| add_multiple(&mut sums[it * columns..], 1.0, terms));
            }
            sums
        }
        Op::Uniform(op) => {
            let key = op.key(&x[0].iter().map(|&word| word as i32).collect::<Vec<_>>());
            (0..elements(result)).map(|i| Uniform::draw(key, i as u64).into()).collect()
        }
        Op::Composite(_) => {
            let shapes: Vec<_> = (0..x.len()).map(shape).collect();
            let meaning = meaning(&node.op).expect("any other composite is decomposed");
            return meaning(x, &shapes, result);
        }
        Op::Gradient(_) => unreachable!("the program is differentiated"),
        Op::Share(_) | Op::Transfer(_) => unreachable!("the twin is one worker"),
    }]
}

/// A composite's results, from its operands, their shapes, and the shape of its first result.
type Meaning<'a> = Box<dyn Fn(&[&[f64]], &[&[usize]], &[usize]) -> Values + 'a>;

/// The meaning of a composite that has a twin which owes nothing to its decomposition.
pub fn meaning(op: &Op) -> Option<Meaning<'_>> {
    macro_rules! meanings {
        (|$op:pat_param, $x:ident, $shapes:ident, $result:ident| $($name:ty => $values:expr,)*) => {$(
            if let Some($op) = op.get::<$name>() {
                #[allow(unused_variables)]
                return Some(Box::new(move |$x, $shapes, $result| $values));
            }
        )*};
    }
    meanings! { |_op, x, shapes, result|
        Conv => vec![conv(_op, x, [shapes[0], shapes[1], result])],
        Pool => pool(_op, x[0], shapes[0], result, |at| first_largest(x[0], at)),
        PoolGradient => vec![pool_gradient(_op, x, result, shapes[0])],
        Moments => moments(x[0], result[0]),
        Normalize => {
            let elements = x[0].iter().zip((0..x[1].len()).cycle());
            vec![elements.map(|(value, c)| (value - x[1][c]) * x[2][c] + x[3][c]).collect()]
        },
        CenteredSums => vec![
            channel_sums(x[0].len(), result[0], |i, _| x[0][i]),
            channel_sums(x[0].len(), result[0], |i, c| x[0][i] * (x[1][i] - x[2][c])),
        ],
        LayerNorm => vec![sequences::layer_norm(_op, x)],
        LayerNormGradient => sequences::layer_norm_gradient(&_op.0, x),
        GroupNorm => vec![sequences::group_norm(_op, x, result[0])],
        Rotary => vec![sequences::rotary(_op.width, x, shapes)],
        Softmax => vec![sequences::softmax(_op, x[0], result)],
        Attention => sequences::attention(_op, x, shapes),
        AttentionGradient => sequences::attention_gradient(_op, x, shapes),
        CachedAttention => sequences::cached_attention(&_op.0, x, shapes),
        CrossEntropy => vec![sequences::cross_entropy(_op, x, shapes)],
        OutputLoss => sequences::output_loss(_op, x, shapes[0][shapes[0].len() - 1]),
        Update => update(*_op, x),
    }
    None
}

fn moments(x: &[f64], channels: usize) -> Values {
    let count = (x.len() / channels) as f64;
    let mean = channel_sums(x.len(), channels, |i, _| x[i] / count);
    let variance = channel_sums(x.len(), channels, |i, c| (x[i] - mean[c]).powi(2) / count);
    vec![mean, variance]
}

/// For each id, the row that it names among those of all `tables`, if its own table has it.
fn named_rows(ids: &[f64], tables: &[usize]) -> impl Iterator<Item = Option<usize>> {
    let (batch, height) = (&tables[..tables.len() - 2], tables[tables.len() - 2]);
    let per_table = ids.len() / elements(batch);
    ids.iter().enumerate().map(move |(at, &id)| {
        (0.0..height as f64).contains(&id).then(|| at / per_table * height + id as usize)
    })
}

fn scan(op: &Scan, x: &[f64], shape: &[usize]) -> Vec<f64> {
    let (length, inner) = (shape[op.axis], elements(&shape[op.axis + 1..]));
    let total = |at: usize| {
        let own = at / inner % length;
        let covered = if op.reverse { own..length } else { 0..own + 1 };
        covered.map(|other| x[at - own * inner + other * inner]).sum()
    };
    (0..x.len()).map(total).collect()
}

fn pad(op: &Pad, x: &[f64], shape: &[usize]) -> Vec<f64> {
    let (length, inner) = (shape[op.axis], elements(&shape[op.axis + 1..]));
    let mut padded = vec![f64::from(op.value); x.len() / length * op.size];
    for (at, &value) in x.iter().enumerate() {
        let position = op.start + at / inner % length * op.step;
        padded[(at / inner / length * op.size + position) * inner + at % inner] = value;
    }
    padded
}

fn elements(shape: &[usize]) -> usize {
    shape.iter().product()
}

fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| elements(&shape[axis + 1..])).collect()
}

pub fn row(values: &[f64], index: usize, length: usize) -> &[f64] {
    &values[index * length..][..length]
}

/// The tensor of `shape` whose axes step through `values` by `strides`.
fn gather(values: &[f64], shape: &[usize], strides: &[usize]) -> Vec<f64> {
    let offsets = shape.iter().zip(strides).fold(vec![0], |outer: Vec<usize>, (&size, stride)| {
        outer.iter().flat_map(|start| (0..size).map(move |i| start + i * stride)).collect()
    });
    offsets.into_iter().map(|offset| values[offset]).collect()
}

fn broadcast(values: &[f64], from: &[usize], to: &[usize]) -> Vec<f64> {
    let mut steps = vec![0; to.len() - from.len()];
    steps.extend(
        from.iter().zip(strides(from)).map(|(&size, step)| if size == 1 { 0 } else { step }),
    );
    gather(values, to, &steps)
}

fn reduce(op: &Reduce, x: &[f64], shape: &[usize]) -> Vec<f64> {
    let (length, inner) = (elements(&shape[op.axes.clone()]), elements(&shape[op.axes.end..]));
    let combine = if op.kind == ReduceKind::Sum { Function::Add } else { Function::Max };
    let one = |at: usize| {
        let terms = (0..length).map(|i| x[(at / inner * length + i) * inner + at % inner]);
        terms.reduce(|a, b| function(combine, &[a, b], false)).unwrap()
    };
    (0..x.len() / length).map(one).collect()
}

fn channel_sums(length: usize, channels: usize, term: impl Fn(usize, usize) -> f64) -> Vec<f64> {
    (0..channels).map(|c| (c..length).step_by(channels).map(|i| term(i, c)).sum()).collect()
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn add_multiple(sums: &mut [f64], factor: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

fn matmul(op: MatMul, x: &[&[f64]], left: &[usize], right: &[usize], result: &[usize]) -> Vec<f64> {
    let (rows, columns) = (result[result.len() - 2], result[result.len() - 1]);
    let depth = elements(&left[left.len() - 2..]) / rows;
    let mut product = Vec::new();
    for batch in 0..elements(result) / (rows * columns) {
        let a = row(x[0], batch, rows * depth);
        let b = row(x[1], if right.len() == 2 { 0 } else { batch }, depth * columns);
        let a = gather(
            a,
            &[rows, depth],
            &if op == MatMul::LeftTransposed { [1, rows] } else { [depth, 1] },
        );
        let b = gather(
            b,
            &[columns, depth],
            &if op == MatMul::RightTransposed { [depth, 1] } else { [1, columns] },
        );
        product.extend(a.chunks(depth).flat_map(|a| b.chunks(depth).map(move |b| dot(a, b))));
    }
    product
}

fn conv(op: &Conv, x: &[&[f64]], [first, second, result]: [&[usize]; 3]) -> Vec<f64> {
    let (input, output) = match op.pass {
        Pass::Forward => (first, result),
        Pass::InputGradient { .. } => (result, first),
        Pass::WeightGradient => (first, second),
    };
    let (from, to, width) = (input[3], output[3], output[3] / op.groups);
    let mut sums = vec![0.0; elements(result)];
    for_each_tap(&op.window, input, output, |source, tap, target| {
        for c in 0..from {
            let (within, first) = (from / op.groups, c / (from / op.groups) * width);
            let element = source * from + c;
            let weights = (tap * within + c % within) * to + first;
            let outputs = target * to + first;
            match op.pass {
                Pass::Forward => {
                    add_multiple(&mut sums[outputs..], x[0][element], &x[1][weights..][..width]);
                }
                Pass::InputGradient { .. } => {
                    sums[element] += dot(&x[0][outputs..][..width], &x[1][weights..]);
                }
                Pass::WeightGradient => {
                    add_multiple(&mut sums[weights..], x[0][element], &x[1][outputs..][..width]);
                }
            }
        }
    });
    sums
}

/// Calls `visit` with each input pixel, kernel position and output pixel that meet.
fn for_each_tap(
    window: &Window,
    input: &[usize],
    output: &[usize],
    mut visit: impl FnMut(usize, usize, usize),
) {
    let Window { kernel, stride, dilation, padding: [padding, _] } = window;
    for target in 0..elements(&output[..3]) {
        let (sample, position) = locate(target, output);
        for tap in 0..kernel[0] * kernel[1] {
            let offset = [tap / kernel[1], tap % kernel[1]];
            let [y, x] = [0, 1].map(|axis| {
                let padded = position[axis] * stride[axis] + offset[axis] * dilation[axis];
                padded.checked_sub(padding[axis]).filter(|&at| at < input[1 + axis])
            });
            if let (Some(y), Some(x)) = (y, x) {
                visit((sample * input[1] + y) * input[2] + x, tap, target);
            }
        }
    }
}

/// The sample, and the row and column, of a pixel of `images`.
fn locate(pixel: usize, images: &[usize]) -> (usize, [usize; 2]) {
    (pixel / (images[1] * images[2]), [pixel / images[2] % images[1], pixel % images[2]])
}

/// The elements of the input under element `at` of the output, and their weights in its average.
fn region(
    regions: &Regions,
    input: &[usize],
    output: &[usize],
    at: usize,
) -> (Vec<usize>, Vec<f64>) {
    let channels = input[3];
    let (sample, position) = locate(at / channels, output);
    let [rows, columns]: [Range<usize>; 2] = [0, 1].map(|axis| {
        let (size, i) = (input[1 + axis] as f64, position[axis] as f64);
        let (start, end) = match regions {
            Regions::Sliding(window) => {
                let start = i * window.stride[axis] as f64 - window.padding[0][axis] as f64;
                (start, start + window.kernel[axis] as f64)
            }
            Regions::Adaptive(count) => {
                let count = count[axis] as f64;
                ((i * size / count).floor(), ((i + 1.0) * size / count).ceil())
            }
            // The tests of layers hold these spans and their weights to PyTorch's.
            Regions::Interpolated(_) => return regions.span(axis, position[axis], input[1 + axis]),
        };
        start.max(0.0) as usize..end.min(size) as usize
    });
    let pixels =
        rows.flat_map(|y| columns.clone().map(move |x| (sample * input[1] + y) * input[2] + x));
    let covered: Vec<_> = pixels.map(|pixel| pixel * channels + at % channels).collect();
    let weight = |&element: &usize| match regions {
        Regions::Sliding(window) => 1.0 / elements(&window.kernel) as f64,
        Regions::Adaptive(_) => 1.0 / covered.len() as f64,
        Regions::Interpolated(_) => {
            let (_, pixel) = locate(element / channels, input);
            let along = |axis| regions.weight(axis, position[axis], input[1 + axis], pixel[axis]);
            f64::from(along(0)) * f64::from(along(1))
        }
    };
    let weights = covered.iter().map(weight).collect();
    (covered, weights)
}

/// The one of `candidates` that a max pool picks from `x`.
pub fn first_largest(x: &[f64], candidates: &[usize]) -> usize {
    let better =
        |best: usize, next: usize| if x[next] > x[best] || x[next].is_nan() { next } else { best };
    candidates.iter().copied().reduce(better).unwrap()
}

/// A max pool's second result, which only its gradient reads, here holds the winners' indices.
pub fn pool(
    op: &Pool,
    x: &[f64],
    input: &[usize],
    output: &[usize],
    pick: impl Fn(&[usize]) -> usize,
) -> Values {
    let regions = (0..elements(output)).map(|at| region(&op.regions, input, output, at));
    match op.kind {
        PoolKind::Max => {
            let winners = regions.map(|(covered, _)| pick(&covered));
            <[Vec<f64>; 2]>::from(
                winners.map(|at| (x[at], at as f64)).unzip::<_, _, Vec<_>, Vec<_>>(),
            )
            .into()
        }
        PoolKind::Average => {
            vec![
                regions
                    .map(|(covered, weights)| {
                        covered.iter().zip(weights).map(|(&at, weight)| x[at] * weight).sum()
                    })
                    .collect(),
            ]
        }
    }
}

fn pool_gradient(op: &PoolGradient, x: &[&[f64]], input: &[usize], output: &[usize]) -> Vec<f64> {
    let mut dx = vec![0.0; elements(input)];
    for (at, dy) in x[0].iter().enumerate() {
        let (receivers, weights) = match op.pool.kind {
            PoolKind::Max => (vec![x[1][at] as usize], vec![1.0]),
            PoolKind::Average => region(&op.pool.regions, input, output, at),
        };
        receivers.into_iter().zip(weights).for_each(|(at, weight)| dx[at] += dy * weight);
    }
    dx
}

/// The algorithms in the documentation of `torch.optim`.
fn update(rule: Update, x: &[&[f64]]) -> Values {
    let [scale, rate, beta, step] = [1, 2, 3, 4].map(|operand| x[operand][0]);
    let mut next: Values = x[Update::PARAMETER..].iter().map(|state| state.to_vec()).collect();
    if scale == 0.0 || !scale.is_finite() {
        return next;
    }
    for (i, gradient) in x[0].iter().enumerate() {
        let (mut gradient, parameter) = (gradient * scale, next[0][i]);
        match rule {
            Update::Sgd { momentum, nesterov, weight_decay } => {
                gradient += weight_decay * parameter;
                if momentum {
                    next[1][i] = beta * next[1][i] + gradient;
                    gradient = if nesterov { gradient + beta * next[1][i] } else { next[1][i] };
                }
                next[0][i] -= rate * gradient;
            }
            Update::Adam { beta2, epsilon, weight_decay, decoupled } => {
                if decoupled {
                    next[0][i] -= rate * weight_decay * parameter;
                } else {
                    gradient += weight_decay * parameter;
                }
                next[1][i] = beta * next[1][i] + (1.0 - beta) * gradient;
                next[2][i] = beta2 * next[2][i] + (1.0 - beta2) * gradient * gradient;
                let first = next[1][i] / (1.0 - beta.powf(step));
                let second = next[2][i] / (1.0 - beta2.powf(step));
                next[0][i] -= rate * first / (second.sqrt() + epsilon);
            }
        }
    }
    next
}

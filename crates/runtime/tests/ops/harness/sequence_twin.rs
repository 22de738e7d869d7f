//! The twin's attention, norms, softmax and losses.

use shardwise_graph::ops::{
    Attention, AttentionGradient, CrossEntropy, GroupNorm, LayerNorm, OutputLoss, Softmax, Uniform,
};

use super::twin::{Values, add_multiple, dot, row};

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// Values with a mean square of 1, after any centring, and what they were divided by.
fn standardized(epsilon: f32, centers: bool, x: &[f64]) -> (Vec<f64>, f64) {
    let center = if centers { mean(x) } else { 0.0 };
    let centered: Vec<_> = x.iter().map(|x| x - center).collect();
    let deviation = (dot(&centered, &centered) / x.len() as f64 + f64::from(epsilon)).sqrt();
    (centered.iter().map(|x| x / deviation).collect(), deviation)
}

pub fn layer_norm(op: &LayerNorm, x: &[&[f64]]) -> Vec<f64> {
    let bias = |c: usize| x.get(2).map_or(0.0, |bias| bias[c]);
    let rows = x[0].chunks(x[1].len()).map(|row| standardized(op.epsilon, op.centered, row).0);
    rows.flat_map(|row| (0..row.len()).map(move |c| row[c] * x[1][c] + bias(c))).collect()
}

pub fn layer_norm_gradient(op: &LayerNorm, x: &[&[f64]]) -> Values {
    let width = x[2].len();
    let (mut dx, mut dweight, mut dbias) = (Vec::new(), vec![0.0; width], vec![0.0; width]);
    for (dy, row) in x[0].chunks(width).zip(x[1].chunks(width)) {
        let (z, deviation) = standardized(op.epsilon, op.centered, row);
        let dz: Vec<_> = dy.iter().zip(x[2]).map(|(dy, weight)| dy * weight).collect();
        let (shift, stretch) =
            (if op.centered { mean(&dz) } else { 0.0 }, dot(&dz, &z) / width as f64);
        for c in 0..width {
            dx.push((dz[c] - shift - z[c] * stretch) / deviation);
            dweight[c] += dy[c] * z[c];
            dbias[c] += dy[c];
        }
    }
    vec![dx, dweight, dbias]
}

pub fn group_norm(op: &GroupNorm, x: &[&[f64]], samples: usize) -> Vec<f64> {
    let (channels, size, mut y) = (x[1].len(), x[0].len() / samples, x[0].to_vec());
    for (sample, group) in (0..samples * op.groups).map(|it| (it / op.groups, it % op.groups)) {
        let is_member = |at: &usize| at % channels / (channels / op.groups) == group;
        let members: Vec<_> = (sample * size..(sample + 1) * size).filter(is_member).collect();
        let (z, _) =
            standardized(op.epsilon, true, &members.iter().map(|&at| x[0][at]).collect::<Vec<_>>());
        for (at, z) in members.into_iter().zip(z) {
            y[at] = z * x[1][at % channels] + x[2][at % channels];
        }
    }
    y
}

/// Each pair is a complex number, which is multiplied by another.
pub fn rotary(width: usize, x: &[&[f64]], shapes: &[&[usize]]) -> Vec<f64> {
    let (channels, pairs) = (shapes[0][2], shapes[1][shapes[1].len() - 1]);
    let element = |at: usize| {
        let within = at % width;
        let angle = (at / channels * pairs + within % pairs) % x[1].len();
        match within / pairs {
            0 => x[0][at] * x[1][angle] - x[0][at + pairs] * x[2][angle],
            1 => x[0][at] * x[1][angle] + x[0][at - pairs] * x[2][angle],
            _ => x[0][at],
        }
    };
    (0..x[0].len()).map(element).collect()
}

fn log_softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total = scores.iter().map(|score| (score - largest).exp()).sum::<f64>().ln();
    scores.iter().map(|score| score - largest - total).collect()
}

pub fn softmax(op: &Softmax, x: &[f64], shape: &[usize]) -> Vec<f64> {
    let (length, inner) = (shape[op.axis], shape[op.axis + 1..].iter().product::<usize>());
    let mut y = x.to_vec();
    for first in (0..x.len()).filter(|at| at / inner % length == 0) {
        let line: Vec<_> = (0..length).map(|i| x[first + i * inner]).collect();
        for (i, log) in log_softmax(&line).into_iter().enumerate() {
            y[first + i * inner] = if op.log { log } else { log.exp() };
        }
    }
    y
}

/// An attention with its operands. A query is a sample, a head and a position.
struct Attending<'a> {
    op: &'a Attention,
    /// The queries, keys and values.
    parts: [Part<'a>; 3],
    samples: usize,
    bias: Option<(&'a [f64], &'a [usize])>,
    /// The key of dropout's numbers, and its probability.
    dropout: Option<(u64, f32)>,
    /// The keys before the first query's own.
    earlier: usize,
}

/// Some channels of a tensor `[n, tokens, channels]`, as heads.
#[derive(Clone, Copy)]
struct Part<'a> {
    values: &'a [f64],
    tokens: usize,
    channels: usize,
    first: usize,
    width: usize,
}

impl Part<'_> {
    fn start(&self, [sample, head, token]: [usize; 3]) -> usize {
        (sample * self.tokens + token) * self.channels + self.first + head * self.width
    }

    fn at(&self, place: [usize; 3]) -> &[f64] {
        &self.values[self.start(place)..][..self.width]
    }
}

impl<'a> Attending<'a> {
    fn new(op: &'a Attention, x: &[&'a [f64]], shapes: &[&'a [usize]]) -> Self {
        let parts = [0, 1, 2].map(|part| {
            let operand = if op.packed { 0 } else { part };
            let (tokens, channels) = (shapes[operand][1], shapes[operand][2]);
            let (before, heads) = match op.packed {
                true => ([0, op.heads, op.heads + op.key_heads][part], op.heads + 2 * op.key_heads),
                false => (0, [op.heads, op.key_heads, op.key_heads][part]),
            };
            Part {
                values: x[operand],
                tokens,
                channels,
                first: before * (channels / heads),
                width: channels / heads,
            }
        });
        let dropout = op.dropout.map(|it| {
            let counter: Vec<_> = x[x.len() - 1].iter().map(|&word| word as i32).collect();
            (
                Uniform { shape: Vec::new(), stream: it.stream, first: 0 }.key(&counter),
                it.probability,
            )
        });
        let bias = op.biased.then(|| (x[3], shapes[3]));
        Self { op, parts, samples: shapes[0][0], bias, dropout, earlier: 0 }
    }

    /// All queries, in the order of `[n, heads, t]`.
    fn queries(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let (heads, length) = (self.op.heads, self.parts[0].tokens);
        (0..self.samples * heads * length)
            .map(move |i| [i / length / heads, i / length % heads, i % length])
    }

    /// Where the key or the value `j` for a query lies.
    fn partner(&self, [sample, head, _]: [usize; 3], j: usize) -> [usize; 3] {
        [sample, head * self.op.key_heads / self.op.heads, j]
    }

    fn scores(&self, query: [usize; 3]) -> Vec<f64> {
        let score = |j: usize| {
            if self.op.causal && j > self.earlier + query[2] {
                return f64::NEG_INFINITY;
            }
            let bias = self.bias.map_or(0.0, |(bias, shape)| {
                let place = query.into_iter().chain([j]).zip(shape);
                bias[place.fold(0, |at, (i, &size)| at * size + if size == 1 { 0 } else { i })]
            });
            dot(self.parts[0].at(query), self.parts[1].at(self.partner(query, j)))
                * f64::from(self.op.scale)
                + bias
        };
        (0..self.parts[1].tokens).map(score).collect()
    }

    /// What dropout multiplies the weight of key `j` by, for the query with this index.
    fn kept(&self, index: usize, j: usize) -> f64 {
        self.dropout.map_or(1.0, |(key, probability)| {
            let is_kept =
                Uniform::draw(key, (index * self.parts[1].tokens + j) as u64) > probability;
            f64::from(u8::from(is_kept)) / (1.0 - f64::from(probability))
        })
    }

    /// Where the result for a query starts.
    fn result(&self, [sample, head, token]: [usize; 3]) -> usize {
        ((sample * self.parts[0].tokens + token) * self.op.heads + head) * self.parts[2].width
    }

    fn forward(&self) -> Values {
        let mut y = vec![0.0; self.result([self.samples, 0, 0])];
        let (mut log_sums, mut peaks) = (Vec::new(), Vec::new());
        for (index, query) in self.queries().enumerate() {
            let (peak, log_sum, weights) = weigh(&self.scores(query));
            for (j, weight) in weights.into_iter().enumerate() {
                let value = self.parts[2].at(self.partner(query, j));
                add_multiple(&mut y[self.result(query)..], weight * self.kept(index, j), value);
            }
            log_sums.push(if self.op.biased { log_sum } else { peak + log_sum });
            peaks.push(peak);
        }
        vec![y, log_sums, peaks]
    }
}

/// The largest score, the logarithm of the sum of exponentials below it, and the softmax, which may be all zeros.
fn weigh(scores: &[f64]) -> (f64, f64, Vec<f64>) {
    let peak = scores.iter().copied().fold(f64::from(f32::MIN), f64::max);
    let total = scores.iter().map(|score| (score - peak).exp()).sum::<f64>().max(1.0);
    (peak, total.ln(), scores.iter().map(|score| (score - peak).exp() / total).collect())
}

pub fn attention(op: &Attention, x: &[&[f64]], shapes: &[&[usize]]) -> Values {
    Attending::new(op, x, shapes).forward()
}

/// It relies on the forward results, as a kernel does, so that their errors show. A peak is left out: it is one
/// of the scores, bit for bit, however large a bias makes it.
pub fn attention_gradient(op: &AttentionGradient, x: &[&[f64]], shapes: &[&[usize]]) -> Values {
    let ([sequences, results, rest], [of_sequences, _, of_rest]) =
        (op.operands(x), op.operands(shapes));
    let all =
        Attending::new(&op.forward, &[sequences, rest].concat(), &[of_sequences, of_rest].concat());
    let mut gradients: Values = sequences.iter().map(|it| vec![0.0; it.len()]).collect();
    let (mut dscores, scale) = (Vec::new(), f64::from(op.forward.scale));
    for (index, query) in all.queries().enumerate() {
        let [dy, y] = [x[0], results[0]].map(|it| &it[all.result(query)..][..all.parts[2].width]);
        let scores = all.scores(query);
        let peak = if op.forward.biased { weigh(&scores).0 } else { 0.0 };
        for (j, score) in scores.into_iter().enumerate() {
            let (weight, kept) = ((score - peak - results[1][index]).exp(), all.kept(index, j));
            let places = [query, all.partner(query, j), all.partner(query, j)];
            let [q, k, v] = [0, 1, 2].map(|part| all.parts[part].at(places[part]));
            let dscore = weight * (kept * dot(dy, v) - dot(dy, y));
            for (part, factor, terms) in
                [(0, dscore * scale, k), (1, dscore * scale, q), (2, weight * kept, dy)]
            {
                let gradient = &mut gradients[if op.forward.packed { 0 } else { part }];
                add_multiple(&mut gradient[all.parts[part].start(places[part])..], factor, terms);
            }
            dscores.push(dscore);
        }
    }
    gradients.push(dscores);
    gradients
}

pub fn cached_attention(op: &Attention, x: &[&[f64]], shapes: &[&[usize]]) -> Values {
    let (new, mut cache, position) =
        (Attending::new(op, x, shapes), x[1].to_vec(), x[2][0] as usize);
    let (length, capacity, channels) = (shapes[0][1], shapes[1][1], shapes[1][2]);
    for (token, qkv) in x[0].chunks(shapes[0][2]).enumerate() {
        let slot = token / length * capacity + position + token % length;
        cache[slot * channels..][..channels].copy_from_slice(&qkv[qkv.len() - channels..]);
    }
    let held = |first| Part {
        values: &cache,
        tokens: capacity,
        channels,
        first,
        width: new.parts[0].width,
    };
    let parts = [new.parts[0], held(0), held(channels / 2)];
    vec![Attending { parts, earlier: position, ..new }.forward().remove(0), cache]
}

/// The probabilities that a smoothed label stands for.
fn smoothed(label: f64, classes: usize, smoothing: f32) -> Vec<f64> {
    let mut target = vec![f64::from(smoothing) / classes as f64; classes];
    target[label as usize] += 1.0 - f64::from(smoothing);
    target
}

pub fn cross_entropy(op: &CrossEntropy, x: &[&[f64]], shapes: &[&[usize]]) -> Vec<f64> {
    let (&classes, rows) = shapes[0].split_last().unwrap();
    let loss = |(index, logits): (usize, &[f64])| {
        // No case has as many rows as classes beside one vector of real targets.
        let target = match shapes[1] == rows {
            true => smoothed(x[1][index], classes, op.smoothing),
            false => row(x[1], index % (x[1].len() / classes), classes).to_vec(),
        };
        let weight = x.get(2).map_or(1.0, |weights| weights[index]);
        let terms = target.into_iter().zip(log_softmax(logits)).filter(|it| it.0 * weight != 0.0);
        terms.map(|(share, log)| -weight * share * log).sum::<f64>()
    };
    x[0].chunks(classes).enumerate().map(loss).collect()
}

pub fn output_loss(op: &OutputLoss, x: &[&[f64]], width: usize) -> Values {
    let (classes, labels) = (x[1].len() / width, x[op.labels()]);
    let at = |class: usize, c: usize| {
        if op.inputs_first { c * classes + class } else { class * width + c }
    };
    let (mut loss, mut gradients) =
        (0.0, [x[0].len(), x[1].len(), classes].map(|it| vec![0.0; it]));
    for (index, features) in x[0].chunks(width).enumerate() {
        let weight = x.get(op.labels() + 1).map_or(1.0, |weights| weights[index]);
        let logit = |class: usize| {
            let bias = if op.biased { x[2][class] } else { 0.0 };
            (0..width).map(|c| features[c] * x[1][at(class, c)]).sum::<f64>() + bias
        };
        let logs = log_softmax(&(0..classes).map(logit).collect::<Vec<_>>());
        for (class, share) in smoothed(labels[index], classes, op.smoothing).into_iter().enumerate()
        {
            let dlogit = weight * (logs[class].exp() - share);
            loss -= weight * share * logs[class];
            for c in 0..width {
                gradients[0][index * width + c] += dlogit * x[1][at(class, c)];
                gradients[1][at(class, c)] += dlogit * features[c];
            }
            gradients[2][class] += dlogit;
        }
    }
    let made = gradients.into_iter().zip(op.gradients).filter(|it| it.1).map(|it| it.0);
    [vec![loss]].into_iter().chain(made).collect()
}

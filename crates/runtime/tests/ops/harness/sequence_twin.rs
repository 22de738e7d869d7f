//! The twin's ops for sequences.

use super::twin::{Values, add_multiple, dot, row};

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// A row with mean 0 and variance 1, and what it was divided by.
fn standardized(epsilon: f32, x: &[f64]) -> (Vec<f64>, f64) {
    let center = mean(x);
    let centered: Vec<_> = x.iter().map(|x| x - center).collect();
    let deviation = (dot(&centered, &centered) / x.len() as f64 + f64::from(epsilon)).sqrt();
    (centered.iter().map(|x| x / deviation).collect(), deviation)
}

pub fn layer_norm(epsilon: f32, x: &[&[f64]]) -> Vec<f64> {
    let rows = x[0].chunks(x[1].len()).map(|row| standardized(epsilon, row).0);
    rows.flat_map(|row| (0..row.len()).map(move |c| row[c] * x[1][c] + x[2][c])).collect()
}

pub fn layer_norm_gradient(epsilon: f32, x: &[&[f64]]) -> Values {
    let width = x[2].len();
    let (mut dx, mut dweight, mut dbias) = (Vec::new(), vec![0.0; width], vec![0.0; width]);
    for (dy, row) in x[0].chunks(width).zip(x[1].chunks(width)) {
        let (z, deviation) = standardized(epsilon, row);
        let dz: Vec<_> = dy.iter().zip(x[2]).map(|(dy, weight)| dy * weight).collect();
        let (shift, stretch) = (mean(&dz), dot(&dz, &z) / width as f64);
        for c in 0..width {
            dx.push((dz[c] - shift - z[c] * stretch) / deviation);
            dweight[c] += dy[c] * z[c];
            dbias[c] += dy[c];
        }
    }
    vec![dx, dweight, dbias]
}

/// The softmax of `scores`, and the logarithm of the sum of their exponentials.
fn softmax(scores: &[f64]) -> (Vec<f64>, f64) {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total = largest + scores.iter().map(|score| (score - largest).exp()).sum::<f64>().ln();
    (scores.iter().map(|score| (score - total).exp()).collect(), total)
}

/// Each sample, head and position of `[n, t, c]`, in the order of `[n, heads, t]`.
fn queries(heads: usize, y: &[usize]) -> impl Iterator<Item = (usize, usize, usize)> {
    let length = y[1];
    (0..y[0] * heads * length).map(move |i| (i / length / heads, i / length % heads, i % length))
}

/// Adds to `y` what `query` makes of `count` keys and values, and returns the log-sum-exp.
fn attend<'a>(
    y: &mut [f64],
    query: &[f64],
    count: usize,
    key_and_value: impl Fn(usize) -> [&'a [f64]; 2],
) -> f64 {
    let score = |j: usize| dot(query, key_and_value(j)[0]) / (query.len() as f64).sqrt();
    let (weights, total) = softmax(&(0..count).map(score).collect::<Vec<_>>());
    (0..count).for_each(|j| add_multiple(y, weights[j], key_and_value(j)[1]));
    total
}

pub fn attention(heads: usize, qkv: &[f64], shape: &[usize]) -> Values {
    let (length, width) = (shape[1], shape[2] / heads);
    let (mut y, mut totals) = (vec![0.0; qkv.len() / 3], Vec::new());
    for (sample, head, i) in queries(heads, shape) {
        let part = |j: usize, part: usize| {
            row(qkv, ((sample * length + j) * 3 + part) * heads + head, width)
        };
        let y = &mut y[((sample * length + i) * heads + head) * width..][..width];
        totals.push(attend(y, part(i, 0), i + 1, |j| [part(j, 1), part(j, 2)]));
    }
    vec![y, totals]
}

/// It relies on the forward results, as a kernel does, so that their errors show.
pub fn attention_gradient(heads: usize, x: &[&[f64]], shape: &[usize]) -> Vec<f64> {
    let (length, width) = (shape[1], shape[2] / heads);
    let (scale, mut dqkv) = ((width as f64).sqrt().recip(), vec![0.0; x[1].len()]);
    for ((sample, head, i), total) in queries(heads, shape).zip(x[3]) {
        let at = |j: usize, part: usize| ((sample * length + j) * 3 + part) * heads + head;
        let [dy, y] = [x[0], x[2]].map(|it| row(it, (sample * length + i) * heads + head, width));
        let (query, expected) = (row(x[1], at(i, 0), width), dot(dy, y));
        for j in 0..=i {
            let [key, value] = [1, 2].map(|part| row(x[1], at(j, part), width));
            let weight = (dot(query, key) * scale - total).exp();
            let dscore = weight * (dot(dy, value) - expected) * scale;
            for (to, factor, terms) in
                [(at(i, 0), dscore, key), (at(j, 1), dscore, query), (at(j, 2), weight, dy)]
            {
                add_multiple(&mut dqkv[to * width..][..width], factor, terms);
            }
        }
    }
    dqkv
}

pub fn cached_attention(heads: usize, x: &[&[f64]], shape: &[usize]) -> Values {
    let (length, channels, width) = (shape[1], shape[2], shape[2] / heads);
    let (mut cache, position) = (x[1].to_vec(), x[2][0] as usize);
    let capacity = cache.len() / (shape[0] * 2 * channels);
    for (token, qkv) in x[0].chunks(3 * channels).enumerate() {
        let slot = token / length * capacity + position + token % length;
        cache[slot * 2 * channels..][..2 * channels].copy_from_slice(&qkv[channels..]);
    }
    let mut y = vec![0.0; x[0].len() / 3];
    for (sample, head, i) in queries(heads, shape) {
        let token = sample * length + i;
        let part = |j: usize, part: usize| {
            row(&cache, ((sample * capacity + j) * 2 + part) * heads + head, width)
        };
        let y = &mut y[(token * heads + head) * width..][..width];
        let query = row(x[0], token * 3 * heads + head, width);
        attend(y, query, position + i + 1, |j| [part(j, 0), part(j, 1)]);
    }
    vec![y, cache]
}

pub fn output_loss(x: &[&[f64]], width: usize) -> Values {
    let (mut loss, mut dx, mut dweight) = (0.0, vec![0.0; x[0].len()], vec![0.0; x[1].len()]);
    for ((features, dx), &label) in x[0].chunks(width).zip(dx.chunks_mut(width)).zip(x[2]) {
        let logits: Vec<_> = x[1].chunks(width).map(|class| dot(features, class)).collect();
        let (mut dlogits, total) = softmax(&logits);
        loss += total - logits[label as usize];
        dlogits[label as usize] -= 1.0;
        for ((class, dclass), dlogit) in
            x[1].chunks(width).zip(dweight.chunks_mut(width)).zip(dlogits)
        {
            add_multiple(dx, dlogit, class);
            add_multiple(dclass, dlogit, features);
        }
    }
    vec![vec![loss], dx, dweight]
}

//! Training steps of a few models. Their inputs that are per sample are `x`, `labels` and `mask`.

use std::cell::RefCell;

use shardwise_graph::ops::{Update, UpdateInputs};
use shardwise_graph::{ConvOptions, Expr, Graph, Program, Reduction};
use shardwise_shard::split::Split;

/// A recorded step.
pub struct Step {
    pub program: Program,
    /// The elements of all weights.
    pub parameters: usize,
}

/// Data parallelism with these shares.
pub fn by_sample(shares: &[usize]) -> Split {
    let by_sample = ["x", "labels", "mask"].map(String::from).into();
    Split { shares: shares.into(), by_sample, ..Split::default() }
}

#[derive(Default)]
struct Model {
    graph: Graph,
    weights: RefCell<Vec<Expr>>,
}

impl Model {
    fn layer(&self, name: &str, shape: &[usize], apply: impl FnOnce(&Expr) -> Expr) -> Expr {
        let weight = self.graph.state(name, shape);
        self.weights.borrow_mut().push(weight.clone());
        self.graph.in_layer(name, || apply(&weight))
    }

    fn linear(&self, name: &str, x: &Expr, outputs: usize) -> Expr {
        self.layer(name, &[outputs, x.channels()], |weight| x.matmul(&weight.transpose()))
    }

    fn conv(&self, name: &str, x: &Expr, [side, stride, outputs]: [usize; 3]) -> Expr {
        let shape = [side, side, x.channels(), outputs];
        self.layer(name, &shape, |weight| x.conv2d(weight, [stride; 2], [side / 2; 2]))
    }

    fn rms_norm(&self, name: &str, x: &Expr) -> Expr {
        let last = x.shape().len() - 1;
        let scale = (x.square().mean_over(&[last]) + 1e-5).rsqrt().unsqueeze(last);
        self.layer(name, &[x.channels()], |weight| x * scale * weight)
    }

    fn batch_norm(&self, name: &str, x: &Expr) -> Expr {
        self.layer(name, &[x.channels()], |weight| {
            let (mean, variance) = x.moments();
            let shift = self.graph.scalar(0.0).broadcast_to(mean.shape());
            x.normalize(&mean, &(weight * (variance + 1e-5).rsqrt()), &shift)
        })
    }

    fn classify(self, logits: &Expr) -> Step {
        let (graph, weights, shape) = (self.graph, self.weights.into_inner(), logits.shape());
        let labels = graph.integer_input("labels", &shape[..shape.len() - 1]);
        let loss = logits.cross_entropy(&labels, Reduction::Mean);
        let [gradient_scale, learning_rate, momentum] = [1.0, 0.1, 0.0].map(|it| graph.scalar(it));
        let step = graph.integer_input("step", []);
        let scalars = UpdateInputs { gradient_scale, learning_rate, momentum, step };
        let rule = Update::Sgd { momentum: false, nesterov: false, weight_decay: 0.0 };
        for (weight, gradient) in weights.iter().zip(graph.gradients(&loss, &weights)) {
            graph.update(rule, &scalars, weight, &gradient.unwrap(), &[]);
        }
        Step {
            program: graph.finish().unwrap(),
            parameters: weights.iter().map(Expr::elements).sum(),
        }
    }
}

/// From the samples, and the channels of two convolutions and of a hidden linear layer.
pub fn convolutional([samples, first, second, hidden]: [usize; 4]) -> Step {
    let model = Model::default();
    let x = model.conv("a", &model.graph.input("x", [samples, 16, 16, 3]), [3, 1, first]).relu();
    let x = model.conv("b", &x, [3, 2, second]).relu().flatten();
    let logits = model.linear("d", &model.linear("c", &x, hidden).relu(), 10);
    model.classify(&logits)
}

/// One block as Llama has it, but all from primitives, with padding masked. If it `is_time_major`, its
/// residual stream is `[length · samples, width]`.
pub fn transformer([n, t, heads, width]: [usize; 4], is_time_major: bool) -> Step {
    let (model, c) = (Model::default(), heads * width);
    let graph = &model.graph.clone();
    let to_stream = |x: Expr| if is_time_major { x.swap_axes(0, 1).reshape([t * n, c]) } else { x };
    let from_stream = |x: Expr| match is_time_major {
        true => x.reshape([t, n, x.channels()]).swap_axes(0, 1),
        false => x,
    };
    let ids = graph.integer_input("x", [n, t]);
    let x = to_stream(model.layer("words", &[50, c], |table| table.lookup(&ids)));

    let angles = graph.arange(t).unsqueeze(1) * (graph.arange(width / 2) * -0.5).exp();
    let angles = graph.concat(&[angles.clone(), angles], 1);
    let rotate = |x: Expr| {
        let halves = [-x.slice(3, width / 2..width), x.slice(3, 0..width / 2)];
        x * angles.cos() + graph.concat(&halves, 3) * angles.sin()
    };
    let normed = model.rms_norm("first norm", &x);
    let [queries, keys, values] = ["queries", "keys", "values"].map(|name| {
        from_stream(model.linear(name, &normed, c)).reshape([n, t, heads, width]).swap_axes(1, 2)
    });
    let is_seen = graph.arange(t).less_equal(&graph.arange(t).unsqueeze(1))
        & graph.boolean_input("mask", [n, t]).reshape([n, 1, 1, t]);
    let scores = rotate(queries).matmul(&rotate(keys).transpose());
    let mixed = is_seen.select(&scores, &graph.scalar(-1e9)).softmax().matmul(&values);
    let x = x + model.linear("out", &to_stream(mixed.swap_axes(1, 2).reshape([n, t, c])), c);

    let normed = model.rms_norm("second norm", &x);
    let [gate, up] = ["gate", "up"].map(|name| model.linear(name, &normed, 4 * c));
    let x = x + model.linear("down", &(gate.silu() * up), c);
    let logits = from_stream(model.linear("head", &x, 50));
    model.classify(&logits)
}

/// A language model of so many residual `blocks`, whose output layer is its embedding.
pub fn tied([n, t, words, c]: [usize; 4], blocks: usize, has_batch_norm: bool) -> Step {
    let model = Model::default();
    let ids = model.graph.integer_input("x", [n, t]);
    let mut x = model.layer("words", &[words, c], |table| table.lookup(&ids));
    for block in 0..blocks {
        let norm = if has_batch_norm { Model::batch_norm } else { Model::rms_norm };
        let inner = model.linear(
            &format!("{block}.up"),
            &norm(&model, &format!("{block}.norm"), &x),
            4 * c,
        );
        x = x + model.linear(&format!("{block}.down"), &inner.gelu(), c);
    }
    let table = model.weights.borrow()[0].clone();
    let logits = model.graph.in_layer("head", || x.matmul(&table.transpose()));
    model.classify(&logits)
}

/// The batch norms of [`mobile`].
pub const MOBILE_NORMS: usize = 3;

/// A block of MobileNetV3, with squeeze-and-excitation.
pub fn mobile([n, side, c]: [usize; 3]) -> Step {
    let model = Model::default();
    let x = model.conv("stem", &model.graph.input("x", [n, side, side, 3]), [3, 1, c]);
    let wide = model.batch_norm("first norm", &model.conv("expand", &x, [1, 1, 4 * c])).hardswish();
    let filtered = model.layer("depthwise", &[3, 3, 1, 4 * c], |weight| {
        wide.conv2d_with(weight, ConvOptions::default().padding(1).groups(4 * c))
    });
    let wide = model.batch_norm("second norm", &filtered).hardswish();
    let squeezed = model.linear("squeeze", &wide.mean_over(&[1, 2]), c).relu();
    let gates = model.linear("excite", &squeezed, 4 * c).hardsigmoid().reshape([n, 1, 1, 4 * c]);
    let x = x + model.batch_norm("third norm", &model.conv("project", &(wide * gates), [1, 1, c]));
    let logits = model.linear("classifier", &x.mean_over(&[1, 2]), 10);
    model.classify(&logits)
}

/// One encoder for two views of each sample, which pass through it as one batch.
pub fn siamese(n: usize) -> Step {
    let model = Model::default();
    let x = model.graph.input("x", [n, 32]);
    let codes = model.linear("encoder", &model.graph.concat(&[x.sin(), x.cos()], 0), 32);
    let logits = codes.slice(0, 0..n).matmul(&codes.slice(0, n..2 * n).transpose());
    model.classify(&logits)
}

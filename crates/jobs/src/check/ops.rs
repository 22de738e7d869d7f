//! Every op and its gradient, at sizes that take vector loads and tensor cores, and at odd ones.

use shardwise_graph::{Expr, Reduction};
use shardwise_nn::{Conv, Init, Optimizer};

use super::case::{Build, Maker};

/// A case, for a number of channels.
type AtWidth = fn(&Maker, usize) -> Expr;

pub(super) fn cases() -> Vec<(&'static str, Build)> {
    let table: [(&str, AtWidth); 23] = [
        ("functions", |m, c| {
            let x = m.tensor("x", &[40, 31, c]);
            x.tanh() + x.sigmoid() * x.gelu()
                - (x.square() + 2.0).log().sqrt() / (x.exp() + 1.0).rsqrt()
        }),
        ("selections", |m, c| {
            let (a, b) = (m.tensor("a", &[40, 31, c]), m.tensor("b", &[31, 1]));
            a.abs().maximum(&b) + a.relu() * a.greater(&b) + b.equal(&b)
        }),
        ("sums", |m, c| {
            let x = m.tensor("x", &[300, 31, c]);
            x.sum_over(&[0])
                + x.sum_over(&[0, 1]) / 5.0
                + x.square().mean()
                + x.sum_over(&[0, 2]).reshape([31, 1]) / 8.0
        }),
        ("maxima", |m, c| m.tensor("x", &[300, 31, c]).max_over(&[1])),
        ("moving elements", |m, c| {
            let x = m.tensor("x", &[6, 20, 20, c]);
            let joined = x.graph().concat(&[x.slice(3, 2..c), x.permute([0, 2, 1, 3]).tanh()], 3);
            x.graph().concat(&[joined.slice(1, 3..9), joined], 1).flatten()
        }),
        ("dropout", |m, c| m.net.dropout(&m.tensor("x", &[300, c]), 0.3)),
        ("matrix products", |m, c| {
            let (a, b) = (m.tensor("a", &[200, c]), m.tensor("b", &[c, 2 * c]));
            a.transpose().matmul(&a.matmul(&b)).matmul(&b.transpose()) / 256.0
        }),
        ("batched products", |m, c| {
            m.tensor("a", &[3, 2, 50, c]).matmul(&m.tensor("b", &[3, 2, c, c]))
        }),
        ("linear layers", |m, c| {
            let x = m.tensor("x", &[3, 50, c]);
            &x + m.net.linear("out", &m.net.linear("in", &x, 4 * c).gelu(), c)
        }),
        ("1x1 convolution", |m, c| convolved(m, c, Conv::new(1))),
        ("3x3 convolution", |m, c| convolved(m, c, Conv::new(3).padding(1))),
        ("strided convolution", |m, c| {
            convolved(m, c, Conv::new([5, 3]).stride(2).padding([2, 0]))
        }),
        ("first convolution", |m, c| {
            m.net.conv2d(
                "conv",
                &m.tensor("x", &[3, 45, 48, 3]),
                c,
                Conv::new(7).stride(2).padding(3),
            )
        }),
        ("batch norm", |m, c| m.net.batch_norm("norm", &(images(m, c) + 3.0))),
        ("max pools", |m, c| {
            images(m, c).max_pool2d([3, 3], [2, 2], [1, 1]).adaptive_max_pool2d([5, 4])
        }),
        ("average pools", |m, c| {
            images(m, c).avg_pool2d([3, 2], [2, 1], [1, 0]).adaptive_avg_pool2d([5, 4])
        }),
        ("losses", |m, c| {
            let (x, labels) = (
                m.tensor("x", &[300, c]),
                m.net.graph().integer_input(&format!("labels {c}"), [300]),
            );
            let table = m.tensor("table", &[130 * c, c]);
            let fused =
                (table.lookup(&labels) * &x / 8.0).output_loss(&table, &labels, Reduction::Mean);
            m.net.layer("loss", |_| x.cross_entropy(&labels, Reduction::None) + fused)
        }),
        ("layer norm", |m, c| m.net.layer_norm("norm", &m.tensor("x", &[3, 50, 6 * c]))),
        ("rms norm", |m, c| m.net.rms_norm("norm", &m.tensor("x", &[3, 50, 6 * c]))),
        ("attention", |m, c| {
            m.net.linear("qkv", &m.tensor("x", &[2, 200, c]), 6 * c).causal_attention(2)
        }),
        ("cached attention", |m, c| {
            let graph = m.net.graph();
            let cache = m.net.buffer("cache", [2, 90, 4 * c], Init::Normal { mean: 0.0, std: 1.0 });
            let qkv = graph.input(&format!("qkv {c}"), [2, 3, 6 * c]);
            qkv.cached_attention(2, &cache, &graph.integer_input("position", []))
                * m.tensor("x", &[2 * c])
        }),
        ("Nesterov, clipping", |m, c| {
            let optimizer = &mut *m.optimizer.borrow_mut();
            (optimizer.nesterov, optimizer.weight_decay, optimizer.clip) = (true, 0.01, 30.0);
            convolved(m, c, Conv::new(1))
        }),
        ("AdamW", |m, c| {
            m.optimizer.replace(Optimizer::adamw(0.1));
            m.net.linear("layer", &m.tensor("x", &[300, c]), c)
        }),
    ];
    let at_both_widths = |(name, case): (&'static str, AtWidth)| {
        let build: Build = Box::new(move |maker| {
            let results = [64, 21].map(|width| {
                let net = &maker.net.scope(format!("width {width}"));
                let result = case(&Maker { net, optimizer: maker.optimizer }, width);
                result.reshape([result.elements()])
            });
            maker.net.graph().concat(&results, 0)
        });
        (name, build)
    };
    table.map(at_both_widths).into()
}

fn images(maker: &Maker, channels: usize) -> Expr {
    maker.tensor("x", &[3, 19, 22, channels])
}

fn convolved(maker: &Maker, channels: usize, conv: Conv) -> Expr {
    maker.net.conv2d("conv", &images(maker, channels), 2 * channels, conv)
}

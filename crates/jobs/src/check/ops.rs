//! Every op and its gradient, at sizes that take vector loads and tensor cores, and at odd ones.

use shardwise_graph::{
    AttentionOptions, CrossEntropyOptions, DType, Expr, Interpolation, Reduction,
};
use shardwise_nn::{Conv, Init, Optimizer};

use super::case::{Build, Maker};

/// A case, for a number of channels.
type AtWidth = fn(&Maker, usize) -> Expr;

pub(super) fn cases() -> Vec<(&'static str, Build)> {
    let table: [(&str, AtWidth); 39] = [
        ("functions", |m, c| {
            let x = m.tensor("x", &[40, 31, c]);
            x.tanh() + x.sigmoid() * x.gelu()
                - (x.square() + 2.0).log().sqrt() / (x.exp() + 1.0).rsqrt()
        }),
        ("waves and powers", |m, c| {
            let (a, b) = (m.tensor("a", &[40, 31, c]), m.tensor("b", &[c]));
            a.sin() * b.cos() + a.erf() + (a.square() + 1.0).pow(&b.tanh())
        }),
        ("integers and casts", |m, c| {
            let (x, graph) = (m.tensor("x", &[1200, c]), m.net.graph());
            // The data is moved by its rounding, which must flip no integer.
            let (a, b) = (graph.arange(1200).unsqueeze(1) - 600, graph.arange(c) - 9);
            let mixed = (&a * &b + a.minimum(&b)).floor_div(&b).maximum(&-&b);
            let bytes = a.greater(&b).select(&mixed, &b).cast(DType::U8).flip(0);
            x * (bytes.cast(DType::F32) / 7.0).floor() / 16.0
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
        ("row formulas", |m, c| {
            let (x, weight) = (m.tensor("x", &[3, 50, 20 * c]), m.tensor("weight", &[20 * c]));
            let normed = &x * x.square().mean_over(&[2]).unsqueeze(2).rsqrt() * weight;
            normed.log_softmax() + x.softmax()
        }),
        ("scans", |m, c| {
            let x = m.tensor("x", &[3000, c]);
            x.cumsum(0) / 32.0 + x.cumsum(1) / 4.0
        }),
        ("gathers and scatters", |m, c| {
            let (x, graph) = (m.tensor("x", &[40, 31, c]), m.net.graph());
            let ids = graph.integer_input(&format!("ids {c}"), [40, 31, 5]);
            let rows = graph.integer_input(&format!("rows {c}"), [300]);
            x.scatter_add(2, &ids, &x.gather(2, &ids).tanh()).index_select(1, &rows)
        }),
        ("padding and steps", |m, c| {
            images(m, c).pad(1, [1, 2], 0.5).slice_by(2, 1..20, 3).pad(3, [4, 4], 0.0)
        }),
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
        ("products with bf16", |m, c| {
            let frozen = m.net.buffer("frozen", [c, 2 * c], Init::Normal { mean: 0.0, std: 0.1 });
            m.tensor("x", &[200, c]).matmul(&frozen.cast(DType::BF16))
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
        ("dilated convolution", |m, c| convolved(m, c, Conv::new(3).dilation([2, 3]).padding(2))),
        ("grouped convolution", |m, c| {
            m.net.conv2d("conv", &images(m, 3 * c), 3 * c, Conv::new(3).padding(1).groups(3))
        }),
        ("depthwise convolution", |m, c| {
            m.net.conv2d("conv", &images(m, c), c, Conv::new(5).stride(2).padding(2).groups(c))
        }),
        ("causal convolution", |m, c| {
            let conv = Conv::new(4).groups(c).uneven_padding(3, 0);
            m.net.conv1d("conv", &m.tensor("x", &[3, 50, c]), c, conv)
        }),
        ("transposed convolution", |m, c| {
            let conv = Conv::new(3).stride(2).padding(1).output_padding(1);
            m.net.conv_transpose2d("conv", &images(m, c), c, conv)
        }),
        ("interpolation", |m, c| {
            images(m, c).interpolate2d(Interpolation::to_size([30, 17]).linear())
        }),
        ("group norm", |m, c| m.net.group_norm("norm", &images(m, 2 * c), 2)),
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
        ("weighted losses", |m, c| {
            let labels = m.net.graph().arange(300).floor_div(&m.net.graph().integer(15));
            let weights = m.net.graph().arange(c).cast(DType::F32) / c as f32;
            let options = CrossEntropyOptions::default().class_weights(&weights).ignore(3);
            let logits = m.tensor("x", &[300, c]).matmul(&m.tensor("table", &[c, c]).transpose());
            m.net.layer("loss", |_| logits.cross_entropy_with(&labels, options))
        }),
        ("layer norm", |m, c| m.net.layer_norm("norm", &m.tensor("x", &[3, 50, 6 * c]))),
        ("rms norm", |m, c| m.net.rms_norm("norm", &m.tensor("x", &[3, 50, 6 * c]))),
        ("attention", |m, c| {
            m.net.linear("qkv", &m.tensor("x", &[2, 200, c]), 6 * c).causal_attention(2)
        }),
        ("masked attention", |m, c| {
            let [keys, values] = ["keys", "values"].map(|name| m.tensor(name, &[2, 70, c]));
            let options = AttentionOptions::new(2).key_heads(1).mask(&m.tensor("mask", &[50, 70]));
            m.tensor("queries", &[2, 50, 2 * c]).attention(&keys, &values, options)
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

//! Every rule against the engine, at sizes other than those that were recorded.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use shardwise_graph::ops::{Op, Source};
use shardwise_graph::{
    AttentionOptions, ConvOptions, DType, Expr, Graph, Interpolation, PoolOptions, Precision,
};
use shardwise_runtime::{Engine, EngineOptions, Input};

use super::{Network, export, inputs};

/// Each folder holds `model.onnx`, and for each trial a line for each input and for `y`.
const SCRIPT: &str = r#"
import pathlib, numpy as np, onnx, onnxruntime
for folder in pathlib.Path().iterdir():
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for trial in folder.glob("*.txt"):
        tensors = {}
        for line in trial.read_text().splitlines():
            name, dtype, shape, values = line.split(";")
            tensors[name] = np.array(values[1:-1].split(","), float).astype(dtype).reshape(eval(shape))
        expected = tensors.pop("y")
        (found,) = session.run(None, tensors)
        np.testing.assert_allclose(found, expected, 1e-4, 2e-5, err_msg=str(trial), strict=True)
        print(trial)
"#;

fn sequences(graph: &Graph, [n, t]: [usize; 2]) -> Expr {
    graph.input("x", [n, t, 12])
}

/// Channels-first, so that every rule meets axes in another order than the graph's.
fn images(graph: &Graph, [n, _]: [usize; 2]) -> Expr {
    graph.input("x", [n, 4, 7, 6]).permute([0, 2, 3, 1])
}

/// From 0 to 4.
fn ids(graph: &Graph, shape: [usize; 2]) -> Expr {
    graph.integer_input("ids", shape)
}

fn side_by_side(parts: &[Expr]) -> Expr {
    parts[0]
        .graph()
        .concat(&Vec::from_iter(parts.iter().map(|it| it.cast(DType::F32).flatten())), 1)
}

const CASES: &[(&str, Network)] = &[
    ("functions", |graph, shape| {
        let x = sequences(graph, shape);
        let positive = x.abs() + 0.5;
        let unary =
            [Expr::floor, Expr::exp, Expr::sin, Expr::cos, Expr::tanh, Expr::erf, Expr::relu];
        let activations = [Expr::gelu, Expr::gelu_erf, Expr::silu, Expr::hardswish, Expr::mish];
        let mut parts = Vec::from_iter(unary.iter().chain(&activations).map(|it| it(&x)));
        parts.extend([positive.log(), positive.sqrt(), positive.rsqrt(), positive.pow(&x)]);
        parts.extend([-&x / &positive, (&x * 5.0).relu6(), x.clamp(-0.5, 1.0), x.detach()]);
        parts.extend([x.minimum(&x.cos()), x.where_positive(&x.cos()), x.cast(DType::BF16)]);
        graph.concat(&parts, 2)
    }),
    ("integers", |graph, shape| {
        let a = ids(graph, shape) - 2;
        let (b, zero) = (&a * 5 - 3, graph.integer(0));
        let (p, q) = (a.greater(&zero), (&b % 2).equal(&zero));
        let numbers = [b.floor_div(&a), b.abs(), -&a, a.maximum(&b), p.select(&a, &b)];
        let logic = [&p & &q, &p | &q, !&p, p.select(&q, &!&q), (&b * 0.3).cast(DType::I32)];
        graph.stack(&[numbers, logic].concat(), 2)
    }),
    ("free_sizes", |graph, shape @ [n, t]| {
        let x = sequences(graph, shape);
        let rows = x.reshape([n * t * 3, 4]).softmax().reshape([t, n, 12]).swap_axes(0, 1);
        let shifted = x.pad(1, [1, t], 0.5).slice(1, 1..t + 1) + x.flip(1).cumsum(1);
        let positions = graph.state("positions", [super::LONGEST + 2, 12]).slice(0, 2..t + 2);
        let ones = graph.constant([t, 1], &vec![1.0; t]);
        let means = x.mean_over(&[1]).unsqueeze(1).broadcast_to([n, t, 12]) + x.mean();
        rows + shifted * positions
            + ones
            + means
            + x.slice(1, t - 1..t)
            + graph.arange(t).unsqueeze(1)
    }),
    ("indexing", |graph, shape @ [n, t]| {
        let (x, ids) = (sequences(graph, shape), ids(graph, shape));
        let each = ids.unsqueeze(2).broadcast_to([n, t, 2]);
        let rows = graph.state("table", [5, 3]).lookup_with_padding(&ids, 1);
        let added = x.scatter_add(2, &each, &x.slice(2, 0..2));
        graph.concat(&[rows, x.gather(2, &each), added, x.argmax(2).unsqueeze(2)], 2)
    }),
    ("ensemble", |graph, [n, _]| {
        let embedded = graph.state("table", [5, 2]).lookup(&ids(graph, [n, 3])).flatten();
        let x = graph.concat(&[graph.input("x", [n, 2]).clamp(-1.0, 1.0).cos(), embedded], 1);
        let members = (x.unsqueeze(1) * graph.state("scales", [4, 8])).reshape([n * 4, 8]);
        let hidden = members.matmul(&graph.state("shared", [6, 8]).transpose()).reshape([n, 4, 6]);
        let logits = hidden.swap_axes(0, 1).matmul(&graph.state("heads", [4, 6, 3]));
        logits.softmax().mean_over(&[0]).log()
    }),
    ("convolutions", |graph, shape| {
        let (x, plain) = (images(graph, shape), ConvOptions::default());
        let uneven = plain.uneven_padding([0, 1], [2, 0]).stride([2, 1]).dilation([1, 2]).groups(2);
        let spread = plain.stride([2, 3]).padding([1, 0]).output_padding([1, 2]).groups(2);
        side_by_side(&[
            x.conv2d_with(&graph.state("a", [3, 2, 2, 6]), uneven) + graph.state("bias", [6]),
            x.conv_transpose2d(&graph.state("b", [3, 2, 3, 4]), spread),
            x.conv2d_with(&graph.state("c", [3, 3, 1, 4]), plain.groups(4)) * graph.state("d", [4]),
        ])
    }),
    ("pools", |graph, shape| {
        let (x, window) = (images(graph, shape), PoolOptions::new([3, 2]).stride(2).padding(1));
        side_by_side(&[
            x.max_pool2d_with(window.ceil_mode()),
            x.avg_pool2d_with(window),
            x.avg_pool2d_with(window.ceil_mode().exclude_padding()),
            x.adaptive_avg_pool2d([1, 3]),
            x.adaptive_avg_pool2d([3, 8]),
            x.adaptive_max_pool2d([1, 1]),
            x.adaptive_max_pool2d([2, 4]),
            x.interpolate2d(Interpolation::to_size([9, 4]).linear()),
        ])
    }),
    ("axes", |graph, shape| {
        let x = images(graph, shape);
        side_by_side(&[
            x.sum_over(&[1, 2]),
            x.max_over(&[2]) + x.slice(2, 1..2).squeeze(2),
            x.pad(3, [1, 2], -1.0).slice_by(1, 1..7, 2).cumsum(2),
            x.log_softmax_along(1) + graph.state("plane", [7, 6, 1]),
            x.max_over(&[1]).unsqueeze(1).broadcast_to(x.shape()).softmax(),
        ])
    }),
    ("norms", |graph, shape| {
        let x = images(graph, shape);
        let [weight, bias, mean] = ["weight", "bias", "mean"].map(|name| graph.state(name, [4]));
        let scale = &weight * (graph.state("variance", [4]) + 3.0).rsqrt();
        side_by_side(&[
            x.normalize(&mean, &scale, &bias),
            x.normalize(&mean, &weight, &bias),
            x.layer_norm(&weight, &bias, 0.1),
            x.layer_norm_with(None, None, 0.1),
            x.rms_norm(Some(&weight), 0.1),
            x.group_norm(2, Some(&weight), Some(&bias), 0.1),
        ])
    }),
    ("attention", |graph, shape @ [_, t]| {
        let (x, positions) = (sequences(graph, shape), graph.arange(t));
        let queries = x.rotary(6, &(positions.unsqueeze(1) * graph.constant([2], &[1.0, 0.1])));
        let (keys, values) = (x.slice(2, 0..6), x.slice(2, 4..12));
        let grouped = || AttentionOptions::new(4).key_heads(2);
        // Some queries see no key.
        let mask = ids(graph, shape).greater(&graph.integer(2)).unsqueeze(1).unsqueeze(1);
        let bias = (positions.unsqueeze(1) - &positions) * 0.3;
        let parts = [grouped().causal().mask(&mask), grouped().mask(&bias).scale(0.2), grouped()];
        let mut parts = parts.map(|options| queries.attention(&keys, &values, options)).to_vec();
        parts.push(x.causal_attention(2));
        graph.concat(&parts, 2)
    }),
];

/// Numbers between −2 and 2 that depend on `name`.
fn numbers(name: &str, count: usize) -> Vec<f32> {
    let seed = name.bytes().map(f64::from).sum::<f64>();
    (0..count).map(|at| (2.0 * (seed + 0.7 * (at * at) as f64).sin()) as f32).collect()
}

/// Has the engine run `network`, and gives the lines of a trial.
fn trial(network: Network, shape: [usize; 2]) -> String {
    let graph = Graph::new();
    let y = network(&graph, shape);
    graph.output("y", &y);
    let program = graph.finish().unwrap();
    let mut options = EngineOptions::default();
    options.threads = Some(1);
    let mut engine = Engine::new(options).unwrap();
    for node in &program.nodes {
        if let Op::Source(Source::State { name, ty }) = &node.op {
            engine.set_state(name, &ty.shape, &numbers(name, ty.elements())).unwrap();
        }
    }
    let drawn: Vec<_> = inputs(&program)
        .map(|(name, id)| {
            let reals = numbers(name, program.ty(id).elements());
            let integers: Vec<_> = reals.iter().map(|it| (it + 2.5) as i32).collect();
            (name, program.ty(id), reals, integers)
        })
        .collect();
    let (mut given, mut lines) = (Vec::new(), String::new());
    for (name, ty, reals, integers) in &drawn {
        let (input, line) = match ty.dtype {
            DType::I32 => (Input::I32(integers), format!("int64;{:?};{integers:?}", ty.shape)),
            _ => (Input::F32(reals), format!("float32;{:?};{reals:?}", ty.shape)),
        };
        given.push((*name, input));
        lines += &format!("{name};{line}\n");
    }
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    let values = engine.run(&mut plan, &given).unwrap().get("y").unwrap();
    lines + &format!("y;float32;{:?};{values:?}", y.shape())
}

fn write_case(folder: &Path, network: Network, is_external: bool) {
    fs::create_dir(folder).unwrap();
    let (model, create) =
        (export(network).unwrap(), |name| File::create(folder.join(name)).unwrap());
    let mut read = |name: &str| {
        let weight = model.weights.iter().find(|it| it.name == name).unwrap();
        Ok(numbers(name, weight.shape.iter().product()))
    };
    if is_external {
        model.write_external(&mut create("model.onnx"), "weights").unwrap();
        model.write_data(&mut create("weights"), &mut read).unwrap();
    } else {
        model.write(&mut create("model.onnx"), &mut read).unwrap();
    }
    for shape @ [n, t] in [[1, 1], [3, 5]] {
        fs::write(folder.join(format!("{n}x{t}.txt")), trial(network, shape)).unwrap();
    }
}

#[test]
#[ignore = "needs Python with onnx and onnxruntime"]
fn onnxruntime_computes_what_the_engine_does() {
    let place = tempfile::tempdir().unwrap();
    for &(name, network) in CASES {
        write_case(&place.path().join(name), network, false);
        write_case(&place.path().join(format!("{name}-external")), network, true);
    }
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    let output = python.args(["-c", SCRIPT]).current_dir(place.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout).lines().count(), 4 * CASES.len());
}

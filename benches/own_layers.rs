//! Times layers that are written from primitives against the built-in ones, forward and backward.
//!
//! `cargo bench --bench own_layers` runs each layer alone, so that no product hides its cost. The two ways
//! take turns, and each figure is the fastest of its runs.

use std::time::Instant;

use shardwise::engine::{Engine, EngineOptions, Plan};
use shardwise::{Expr, Graph, Precision, Result};

/// From `x`, a second tensor of its shape, and a weight for each channel.
type Layer = fn(&Expr, &Expr, &Expr) -> Expr;

const EPSILON: f32 = 1e-5;
const RUNS: usize = 200;
/// Tokens and widths of small and large transformers.
const SHAPES: [[usize; 2]; 4] = [[2048, 128], [512, 576], [1024, 1536], [512, 4096]];

fn row_mean(x: &Expr) -> Expr {
    x.mean_over(&[1]).unsqueeze(1)
}

/// Each layer's name, its built-in form, and a user's own.
const LAYERS: [(&str, Layer, Layer); 3] = [
    (
        "RMS norm",
        |x, _, weight| x.rms_norm(Some(weight), EPSILON),
        |x, _, weight| x * (row_mean(&x.square()) + EPSILON).rsqrt() * weight,
    ),
    (
        "layer norm",
        |x, _, weight| x.layer_norm(weight, weight, EPSILON),
        |x, _, weight| {
            let centered = x - row_mean(x);
            &centered / (row_mean(&centered.square()) + EPSILON).sqrt() * weight + weight
        },
    ),
    ("SwiGLU", |x, value, _| x.swiglu(value), |x, value, _| x / (1.0 + (-x).exp()) * value),
];

/// A step that computes the layer, and then its gradients. States stand for the layers around it.
fn compile(engine: &mut Engine, layer: Layer, shape: [usize; 2]) -> Result<Plan> {
    let graph = Graph::new();
    let mut state = |name: &str, shape: &[usize]| -> Result<Expr> {
        let name = format!("{name} {shape:?}");
        let values = engine.state_mut(&name, shape)?.iter_mut().enumerate();
        values.for_each(|(index, value)| *value = (index as f32 * 0.618).fract() * 4.0 - 2.0);
        Ok(graph.state(&name, shape))
    };
    let operands = [state("x", &shape)?, state("value", &shape)?, state("weight", &shape[1..])?];
    let y = layer(&operands[0], &operands[1], &operands[2]);
    // A reshape is a view and costs nothing, but it ends the forward pass's formula, as a next layer would.
    graph.output("y", &y.reshape([y.elements()]));
    let loss = (&y * state("dy", &shape)?).sum();
    for (index, gradient) in graph.gradients(&loss, &operands).into_iter().enumerate() {
        gradient.inspect(|gradient| graph.output(&index.to_string(), gradient));
    }
    Ok(engine.compile(&graph, Precision::F32)?)
}

fn main() -> Result<()> {
    let mut engine = Engine::new(EngineOptions::default())?;
    println!(
        "{}\n{:<12}{:<14}{:>12}{:>10}{:>8}",
        engine.describe(),
        "layer",
        "shape",
        "built-in",
        "own",
        "ratio"
    );
    for (name, built_in, own) in LAYERS {
        for shape in SHAPES {
            let mut plans =
                [compile(&mut engine, built_in, shape)?, compile(&mut engine, own, shape)?];
            let mut fastest = [f64::INFINITY; 2];
            for way in (0..2).cycle().take(2 * RUNS) {
                let began = Instant::now();
                engine.run(&mut plans[way], &[])?;
                fastest[way] = fastest[way].min(began.elapsed().as_secs_f64() * 1e6);
            }
            let ([built_in, own], shape) = (fastest, format!("{shape:?}"));
            println!("{name:<12}{shape:<14}{built_in:>9.0} µs{own:>7.0} µs{:>8.2}", own / built_in);
        }
    }
    Ok(())
}

//! shardwise's side of `peers/race_depthwise.py`. Its argument is the number of threads.
//!
//! Each line that it reads is `pass batch side channels kernel stride runs`, where the passes are 0
//! (forward), 1 (the input's gradient) and 2 (the weight's). It runs that layer so often, and answers with
//! an empty line. A layer is compiled when it first comes.

use std::error::Error;

use shardwise_graph::ops::{Conv, Pass, Window};
use shardwise_graph::{Graph, Precision};
use shardwise_runtime::{Engine, EngineOptions, Plan};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn compile(layer: &[usize], threads: usize) -> Result<(Engine, Plan)> {
    let &[pass, batch, side, channels, kernel, stride] = layer else {
        return Err("a line has seven numbers".into());
    };
    let mut options = EngineOptions::default();
    options.threads = Some(threads);
    let (mut engine, graph) = (Engine::new(options)?, Graph::new());
    let images = |side| [batch, side, side, channels];
    let (x, y, weight) =
        (images(side), images(side.div_ceil(stride)), [kernel, kernel, 1, channels]);
    let (pass, shapes) = match pass {
        0 => (Pass::Forward, [x, weight]),
        1 => (Pass::InputGradient { size: [side; 2] }, [y, weight]),
        _ => (Pass::WeightGradient, [x, y]),
    };
    // States, because inputs would be copied in each run.
    for (name, shape) in ["first", "second"].into_iter().zip(&shapes) {
        let values = engine.state_mut(name, shape)?.iter_mut();
        values.enumerate().for_each(|(at, value)| *value = (at % 17) as f32 / 8.0 - 1.0);
    }
    let window = Window::new([kernel; 2], [stride; 2], [kernel / 2; 2]);
    let operands = [&graph.state("first", shapes[0]), &graph.state("second", shapes[1])];
    let results = graph.record_node(Conv { window, groups: channels, pass }.into(), &operands);
    results.iter().for_each(|result| graph.output("result", result));
    let plan = engine.compile(&graph, Precision::F32)?;
    Ok((engine, plan))
}

fn main() -> Result<()> {
    let threads = std::env::args().nth(1).ok_or("give the number of threads")?.parse()?;
    let (mut last, mut compiled) = (Vec::new(), None);
    for line in std::io::stdin().lines() {
        let mut layer =
            line?.split(' ').map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
        let runs = layer.pop().unwrap_or(0);
        let (engine, plan) = match &mut compiled {
            Some(known) if layer == last => known,
            other => other.insert(compile(&layer, threads)?),
        };
        for _ in 0..runs {
            engine.run(plan, &[])?;
        }
        last = layer;
        println!();
    }
    Ok(())
}

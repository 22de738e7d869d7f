//! The crate against PyTorch, whose values `fixtures/generate.py` recorded.

mod initialisers;
mod layers;
mod optimisers;
mod weights;
mod windows;

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use shardwise_graph::{Expr, Graph};
use shardwise_nn::{Conv, Generator, Mode, Net, Parameter};
use shardwise_runtime::{Engine, EngineOptions};

fn fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn fixture<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&std::fs::read(fixture_path(name)).unwrap()).unwrap()
}

#[track_caller]
fn assert_close(what: &str, found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (index, (a, b)) in found.iter().zip(expected).enumerate() {
        assert!((a - b).abs() <= tolerance, "{what}[{index}] is {a}, not {b}");
    }
}

#[track_caller]
fn assert_mentions(error: impl std::fmt::Display, parts: &[&str]) {
    let message = error.to_string();
    for part in parts {
        assert!(message.contains(part), "{message:?} does not mention {part:?}");
    }
}

/// The twin of the script's `small_net`.
fn small_net(net: &Net, x: &Expr) -> Expr {
    let x = net.conv2d("conv", x, 3, Conv::new([2, 3]).stride([1, 2]).padding([0, 1])).tanh();
    net.linear("fc", &net.batch_norm("bn", &x).flatten(), 2)
}

const SMALL_BATCH: [usize; 4] = [4, 3, 4, 2];
const SMALL_NET_SEED: u64 = 7;

fn small_net_parameters() -> Vec<Parameter> {
    let graph = Graph::new();
    Net::build(&graph, Mode::Inference, |net| small_net(net, &graph.input("x", SMALL_BATCH))).1
}

fn engine_with(parameters: &[Parameter], generator: &mut Generator) -> Engine {
    let mut engine = Engine::new(EngineOptions::default()).unwrap();
    for parameter in parameters {
        let values = parameter.initial_values(generator);
        engine.set_state(&parameter.name, &parameter.shape, &values).unwrap();
    }
    engine
}

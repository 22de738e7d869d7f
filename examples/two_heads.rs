//! A model with two heads and a loop of its own: `cargo run --release --example two_heads`.
//!
//! In a game of 21 sticks, players take one to three in turn, and whoever takes the last one wins.
//! The net learns a policy and a value from its own look-ahead, one move deep, until it plays
//! perfectly: it leaves a multiple of four whenever it can.

use shardwise::nn::Optimizer;
use shardwise::{Expr, Input, Learner, LearnerOptions, Net, Reduction, Result};

const STICKS: usize = 21;
const MOVES: usize = 3;

struct Heads {
    policy: Expr,
    value: Expr,
}

fn forward(net: &Net, batch: usize) -> Heads {
    let graph = net.graph();
    let sticks = graph.integer_input("sticks", [batch]).one_hot(STICKS + 1);
    let trunk = net.linear("trunk", &sticks, 64).relu();
    let heads = Heads {
        policy: net.linear("policy", &trunk, MOVES),
        value: net.linear("value", &trunk, 1).tanh(),
    };
    graph.output("policy", &heads.policy.softmax());
    graph.output("value", &heads.value);
    heads
}

fn loss(net: &Net, Heads { policy, value }: Heads) -> Expr {
    let graph = net.graph();
    let policy_loss =
        policy.cross_entropy(&graph.input("best moves", policy.shape()), Reduction::Mean);
    let value_loss = value.squared_distance(&graph.input("outcomes", value.shape())).mean();
    graph.output("policy loss", &policy_loss);
    graph.output("value loss", &value_loss);
    policy_loss + value_loss
}

/// For each position: soft labels for its moves, and the value of the best one.
fn look_ahead(values: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let (mut best_moves, mut outcomes) = (Vec::new(), Vec::new());
    for sticks in 1..=STICKS {
        let scores = [1, 2, 3].map(|taken| match sticks.checked_sub(taken) {
            None => f32::NEG_INFINITY,
            Some(0) => 1.0,
            Some(left) => -values[left - 1],
        });
        let weights = scores.map(|score| (4.0 * score).exp());
        best_moves.extend(weights.map(|weight| weight / weights.iter().sum::<f32>()));
        outcomes.push(scores.into_iter().fold(-1.0, f32::max));
    }
    (best_moves, outcomes)
}

fn main() -> Result<()> {
    let mut learner =
        Learner::new(forward, loss, STICKS, LearnerOptions::new(Optimizer::adam(0.01), 0))?;
    let positions: Vec<i32> = (1..=STICKS as i32).collect();
    let sticks = ("sticks", Input::I32(&positions));
    for round in 1..=600 {
        let (best_moves, outcomes) = look_ahead(learner.infer(STICKS, &[sticks])?.get("value")?);
        let inputs =
            [sticks, ("best moves", Input::F32(&best_moves)), ("outcomes", Input::F32(&outcomes))];
        let outputs = learner.step(STICKS, &inputs)?;
        if round % 100 == 0 {
            let (policy, value) = (outputs.get("policy loss")?[0], outputs.get("value loss")?[0]);
            println!("round {round}: policy loss {policy:.3}, value loss {value:.4}");
        }
    }

    // Another batch size is another plan over the same weights.
    for sticks in [21, 16, 10, 7] {
        let outputs = learner.infer(1, &[("sticks", Input::I32(&[sticks]))])?;
        let (policy, value) = (outputs.get("policy")?, outputs.get("value")?[0]);
        println!("{sticks} sticks: value {value:+.2}, take 1, 2 or 3 with {policy:.2?}");
    }
    Ok(())
}

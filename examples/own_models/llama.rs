//! A small Llama (Touvron et al., 2023) that learns to count on from a prompt.

use shardwise::nn::{Embedding, Generator, Init, Linear};
use shardwise::{AttentionOptions, CrossEntropyOptions, Expr, Net};

use crate::{Batch, Model, Values, integers};

pub const MODEL: Model = Model { forward, loss, batch };

const VOCABULARY: usize = 211;
const LENGTH: usize = 24;
const LAYERS: usize = 2;
const HEADS: usize = 6;
/// Each of these serves three heads of queries.
const KEY_HEADS: usize = 2;
const HEAD_WIDTH: usize = 16;
const WIDTH: usize = HEADS * HEAD_WIDTH;
const INNER_WIDTH: usize = 200;
const EPSILON: f32 = 1e-6;
/// The label of a position that is not scored.
const IGNORED: i32 = -100;

fn linear(net: &Net, name: &str, x: &Expr, outputs: usize) -> Expr {
    net.linear(name, x, Linear::new(outputs).no_bias())
}

/// Rotary positions: each pair of a head's channels turns at a speed of its own as the position grows.
fn rotate(x: &Expr) -> Expr {
    let (graph, pairs) = (x.graph(), HEAD_WIDTH / 2);
    let speeds = graph.scalar(10_000.0).pow(&(graph.arange(pairs) / -(pairs as f32)));
    x.rotary(HEAD_WIDTH, &(graph.arange(LENGTH).unsqueeze(1) * speeds))
}

fn attention(net: &Net, x: &Expr) -> Expr {
    let queries = rotate(&linear(net, "q_proj", x, WIDTH));
    let keys = rotate(&linear(net, "k_proj", x, KEY_HEADS * HEAD_WIDTH));
    let values = linear(net, "v_proj", x, KEY_HEADS * HEAD_WIDTH);
    let options = AttentionOptions::new(HEADS).key_heads(KEY_HEADS).causal();
    linear(net, "o_proj", &queries.attention(&keys, &values, options), WIDTH)
}

fn feed_forward(net: &Net, x: &Expr) -> Expr {
    let [gate, value] = ["gate_proj", "up_proj"].map(|name| linear(net, name, x, INNER_WIDTH));
    linear(net, "down_proj", &gate.swiglu(&value), WIDTH)
}

fn forward(net: &Net, batch: usize) -> Expr {
    let table = Embedding::new(VOCABULARY, WIDTH).init(Init::Normal { mean: 0.0, std: 0.1 });
    let (tokens, model) =
        (net.graph().integer_input("tokens", [batch, LENGTH]), net.scope("model"));
    let mut x = model.embedding("embed_tokens", &tokens, table);
    for index in 0..LAYERS {
        x = model.layer(format!("layers.{index}"), |net| {
            let normed = net.rms_norm_with("input_layernorm", &x, EPSILON);
            let x = &x + net.layer("self_attn", |net| attention(net, &normed));
            let normed = net.rms_norm_with("post_attention_layernorm", &x, EPSILON);
            x + net.layer("mlp", |net| feed_forward(net, &normed))
        });
    }
    // The output layer shares the embedding's table.
    let features = model.rms_norm_with("norm", &x, EPSILON);
    let table = model.embedding_table("embed_tokens", table);
    net.layer("lm_head", |_| features.matmul(&table.transpose()))
}

fn loss(net: &Net, logits: Expr) -> Expr {
    let labels = net.graph().integer_input("labels", &logits.shape()[..2]);
    logits.cross_entropy_with(&labels, CrossEntropyOptions::default().ignore(IGNORED))
}

/// Each sequence counts up from a random token. Its first few are a prompt, which is not scored.
fn batch(random: &mut Generator, samples: usize) -> Batch {
    let (mut tokens, mut labels) = (Vec::new(), Vec::new());
    let prompts = integers(random, samples, LENGTH / 2);
    for (start, prompt) in integers(random, samples, VOCABULARY).into_iter().zip(prompts) {
        let token = |position: i32| (start + position) % VOCABULARY as i32;
        tokens.extend((0..LENGTH as i32).map(token));
        labels
            .extend((0..LENGTH as i32).map(|at| if at < prompt { IGNORED } else { token(at + 1) }));
    }
    [("tokens", Values::Integers(tokens)), ("labels", Values::Integers(labels))].into()
}

//! A small BERT (Devlin et al., 2019) that classifies padded sequences.

use shardwise::nn::{Embedding, Generator, Init};
use shardwise::{AttentionOptions, Expr, Net, Reduction};

use crate::{Batch, Model, Values, integers};

pub const MODEL: Model = Model { forward, loss, batch };

const VOCABULARY: usize = 50;
const LENGTH: usize = 23;
const LAYERS: usize = 2;
const HEADS: usize = 4;
const WIDTH: usize = 64;
const INNER_WIDTH: usize = 200;
const CLASSES: usize = 2;
const EPSILON: f32 = 1e-12;
const PADDING: i32 = 0;

fn embeddings(net: &Net, tokens: &Expr) -> Expr {
    let table = |rows| Embedding::new(rows, WIDTH).init(Init::Normal { mean: 0.0, std: 0.02 });
    let words = net.embedding("word_embeddings", tokens, table(VOCABULARY));
    let positions = net.embedding_table("position_embeddings", table(LENGTH));
    // Each sequence is one sentence, so all its tokens have the first type.
    let types = net.embedding_table("token_type_embeddings", table(2)).slice(0, 0..1);
    net.layer_norm_with("LayerNorm", &(words + positions + types), EPSILON)
}

/// Projects a branch's result, adds it to the stream `x`, and normalises the sum.
fn output(net: &Net, name: &str, branch: &Expr, x: &Expr) -> Expr {
    net.layer(name, |net| {
        net.layer_norm_with("LayerNorm", &(net.linear("dense", branch, WIDTH) + x), EPSILON)
    })
}

/// `is_token` says which keys are no padding.
fn encoder_layer(net: &Net, x: &Expr, is_token: &Expr) -> Expr {
    let attended = net.layer("attention.self", |net| {
        let [queries, keys, values] = ["query", "key", "value"].map(|it| net.linear(it, x, WIDTH));
        queries.attention(&keys, &values, AttentionOptions::new(HEADS).mask(is_token))
    });
    let x = output(net, "attention.output", &attended, x);
    output(net, "output", &net.linear("intermediate.dense", &x, INNER_WIDTH).gelu_erf(), &x)
}

fn forward(net: &Net, batch: usize) -> Expr {
    let (graph, bert) = (net.graph(), net.scope("bert"));
    let tokens = graph.integer_input("tokens", [batch, LENGTH]);
    // The same for all heads and all queries.
    let is_token = graph.boolean_input("mask", [batch, LENGTH]).reshape([batch, 1, 1, LENGTH]);
    let mut x = bert.layer("embeddings", |net| embeddings(net, &tokens));
    for index in 0..LAYERS {
        x = bert.layer(format!("encoder.layer.{index}"), |net| encoder_layer(net, &x, &is_token));
    }
    let first = x.slice(1, 0..1).reshape([batch, WIDTH]);
    net.linear("classifier", &bert.linear("pooler.dense", &first, WIDTH).tanh(), CLASSES)
}

fn loss(net: &Net, logits: Expr) -> Expr {
    logits.cross_entropy(&net.graph().integer_input("labels", [logits.shape()[0]]), Reduction::Mean)
}

/// Sequences of random lengths, whose class is whether their tokens are odd or even.
fn batch(random: &mut Generator, samples: usize) -> Batch {
    let (labels, mut tokens) = (integers(random, samples, CLASSES), Vec::new());
    for (&label, length) in labels.iter().zip(integers(random, samples, LENGTH - 3)) {
        let (words, end) =
            (integers(random, 4 + length as usize, VOCABULARY / 2 - 1), tokens.len() + LENGTH);
        tokens.extend(words.into_iter().map(|word| 2 + 2 * word + label));
        tokens.resize(end, PADDING);
    }
    let mask = Values::Booleans(tokens.iter().map(|&token| token != PADDING).collect());
    [("tokens", Values::Integers(tokens)), ("mask", mask), ("labels", Values::Integers(labels))]
        .into()
}

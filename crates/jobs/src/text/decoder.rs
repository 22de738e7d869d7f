//! Runs a language model one token at a time, with the keys and values of the earlier ones cached.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use shardwise_graph::{Graph, Precision};
use shardwise_models::Gpt2;
use shardwise_nn::{KeyValueCache, Mode, Net};
use shardwise_runtime::{Engine, Input, Plan};

use super::TextModel;
use crate::Result;

/// A long prompt is read this many tokens at a time, which bounds the memory of its activations.
const MAX_PASS: usize = 256;

/// It computes with the weights that an engine has, and keeps its cache there too.
pub(crate) struct Decoder {
    gpt2: Gpt2,
    precision: Precision,
    /// The positions that the cache holds: `0..capacity`.
    positions: Vec<i32>,
    /// The tokens in sight, of which the first `cached` have been through the model.
    window: Vec<i32>,
    cached: usize,
    /// By the number of tokens that they read.
    plans: HashMap<usize, Plan>,
}

impl Decoder {
    pub fn new(model: &TextModel, precision: Precision) -> Self {
        let positions = (0..model.trained_context as i32).collect();
        let (window, plans) = Default::default();
        Self { gpt2: model.gpt2, precision, positions, window, cached: 0, plans }
    }

    /// The plan that takes the most memory.
    pub fn largest_plan(&self, engine: &Engine) -> Result<Plan> {
        let graph = record(&self.gpt2, MAX_PASS.min(self.capacity()), self.capacity());
        Ok(engine.compile(&graph, self.precision)?)
    }

    /// Begins a new text with as much of the end of `prompt` as fits. It must not be empty.
    pub fn start(&mut self, prompt: &[i32]) {
        prompt[prompt.len().saturating_sub(self.capacity())..].clone_into(&mut self.window);
        self.cached = 0;
    }

    /// Appends `token`. Positions are absolute, so moving the window means reading it again. A
    /// full one therefore drops its older half at once.
    pub fn push(&mut self, token: i32) {
        if self.window.len() == self.capacity() {
            self.window.drain(..self.capacity().div_ceil(2));
            self.cached = 0;
        }
        self.window.push(token);
    }

    /// The logits of the next token. To be called once after each `start` or `push`.
    pub fn logits<'a>(&'a mut self, engine: &'a mut Engine) -> Result<&'a [f32]> {
        while self.window.len() - self.cached > MAX_PASS {
            self.read(engine, MAX_PASS)?;
        }
        self.read(engine, self.window.len() - self.cached)
    }

    fn read<'a>(&'a mut self, engine: &'a mut Engine, count: usize) -> Result<&'a [f32]> {
        let (range, capacity) = (self.cached..self.cached + count, self.capacity());
        let plan = match self.plans.entry(count) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(engine.compile(&record(&self.gpt2, count, capacity), self.precision)?)
            }
        };
        let positions = &self.positions[range.clone()];
        let inputs = [
            ("tokens", Input::I32(&self.window[range])),
            ("positions", Input::I32(positions)),
            ("start", Input::I32(&positions[..1])),
        ];
        let logits = engine.run(plan, &inputs)?.get("logits")?;
        self.cached += count;
        Ok(logits)
    }

    fn capacity(&self) -> usize {
        self.positions.len()
    }
}

fn record(gpt2: &Gpt2, count: usize, capacity: usize) -> Graph {
    let graph = Graph::new();
    Net::build(&graph, Mode::Inference, |net| {
        let tokens = graph.integer_input("tokens", [1, count]);
        let positions = graph.integer_input("positions", [count]);
        let cache = KeyValueCache::new(capacity, &graph.integer_input("start", []));
        let features = gpt2.forward_cached(net, &tokens, &positions, &cache);
        graph.output("logits", &gpt2.logits(net, &features.slice(1, count - 1..count)));
    });
    graph
}

#[cfg(test)]
mod tests {
    use shardwise_nn::Optimizer;

    use super::*;
    use crate::LearnerOptions;

    #[test]
    fn cached_logits_are_those_of_the_whole_window_before_and_after_it_moves() {
        let mut gpt2 = Gpt2::TINY;
        (gpt2.context, gpt2.width, gpt2.inner_width, gpt2.layers) = (300, 16, 24, 2);
        let model = TextModel::of_checkpoint(gpt2);
        let mut learner = model.learner(LearnerOptions::new(Optimizer::sgd(0.0), 0)).unwrap();
        learner.initialise().unwrap();
        let engine = learner.engine_mut();
        let text = model.random_batch(2, 0).tokens;

        let mut decoder = Decoder::new(&model, Precision::F32);
        decoder.start(&text[..298]);
        for window in [0..298, 0..299, 0..300, 150..301, 150..302] {
            let cached = decoder.logits(engine).unwrap().to_vec();
            decoder.push(text[window.end]);

            let graph = Graph::new();
            let tokens = graph.integer_input("tokens", [1, window.len()]);
            Net::build(&graph, Mode::Inference, |net| {
                graph.output("logits", &gpt2.logits(net, &gpt2.forward(net, &tokens)));
            });
            let mut plan = engine.compile(&graph, Precision::F32).unwrap();
            let outputs = engine.run(&mut plan, &[("tokens", Input::I32(&text[window]))]).unwrap();
            let whole = outputs.get("logits").unwrap().rchunks(256).next().unwrap();
            assert!(
                cached.len() == 256 && cached.iter().zip(whole).all(|(a, b)| (a - b).abs() < 1e-5)
            );
        }
    }
}

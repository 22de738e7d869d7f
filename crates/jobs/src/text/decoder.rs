//! Runs a language model one token at a time, with the keys and values of the earlier ones cached.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use shardwise_graph::{Graph, Precision};
use shardwise_models::LanguageModel;
use shardwise_nn::{Adaptation, KeyValueCache, Mode, Net, Past};
use shardwise_runtime::{Engine, Input, Plan};

use super::TextModel;
use crate::{LearnerOptions, Result};

/// A long prompt is read this many tokens at a time, which bounds the memory of its activations.
const MAX_PASS: usize = 256;

/// It computes with the weights that an engine has, and keeps its cache there too.
pub(super) struct Decoder {
    network: LanguageModel,
    precision: Precision,
    adaptation: Adaptation,
    /// The positions that the cache holds: `0..capacity`.
    positions: Vec<i32>,
    /// The tokens in sight, of which the first `cached` have been through the model.
    window: Vec<i32>,
    cached: usize,
    /// By the number of tokens that they read.
    plans: HashMap<usize, Plan>,
}

impl Decoder {
    /// For the weights of a learner with these `options`, and texts of at most so many `tokens`. A cache for all
    /// of a long context would take gigabytes.
    pub fn new(model: &TextModel, options: &LearnerOptions, tokens: usize) -> Self {
        Self {
            network: model.network.clone(),
            precision: options.precision,
            adaptation: options.adaptation.clone(),
            positions: (0..model.trained_context.min(tokens) as i32).collect(),
            window: Vec::new(),
            cached: 0,
            plans: HashMap::new(),
        }
    }

    /// The plan that takes the most memory.
    pub fn largest_plan(&self, engine: &Engine) -> Result<Plan> {
        let graph =
            record(&self.network, &self.adaptation, MAX_PASS.min(self.capacity()), self.capacity());
        Ok(engine.compile(&graph, self.precision)?)
    }

    /// Begins a new text with as much of the end of `prompt` as fits. It must not be empty. What it shares with
    /// the start of the last text is not read again.
    pub fn start(&mut self, prompt: &[i32]) {
        let prompt = &prompt[prompt.len().saturating_sub(self.capacity())..];
        let shared = prompt.iter().zip(&self.window).take_while(|(new, old)| new == old).count();
        self.cached = self.cached.min(shared).min(prompt.len() - 1);
        prompt.clone_into(&mut self.window);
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
            Entry::Vacant(new) => new.insert(engine.compile(
                &record(&self.network, &self.adaptation, count, capacity),
                self.precision,
            )?),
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

    pub fn capacity(&self) -> usize {
        self.positions.len()
    }
}

fn record(
    network: &LanguageModel,
    adaptation: &Adaptation,
    count: usize,
    capacity: usize,
) -> Graph {
    let graph = Graph::new();
    Net::build_adapted(&graph, Mode::Inference, adaptation, |net| {
        let tokens = graph.integer_input("tokens", [1, count]);
        let positions = graph.integer_input("positions", [count]);
        let cache = KeyValueCache::new(capacity, &graph.integer_input("start", []));
        let features = network.features(net, &tokens, Past::Cached(&positions, &cache));
        graph.output("logits", &network.logits(net, &features.slice(1, count - 1..count)));
    });
    graph
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use shardwise_nn::{Generator, Optimizer};

    use super::*;
    use crate::task::Model;

    #[test]
    fn cached_logits_are_those_of_the_whole_window_before_and_after_it_moves() {
        // Each family takes the keys that it knows.
        let small = json!({
            "vocabulary": 256, "context": 300, "width": 16, "inner_width": 24, "layers": 2, "heads": 4,
            "key_heads": 2, "head_width": 6, "window": { "tokens": 9, "layers": [1] },
        });
        for named in LanguageModel::named() {
            let mut config = json!(named.model);
            small.as_object().unwrap().iter().for_each(|(key, size)| config[key] = size.clone());
            compare(serde_json::from_value(config).unwrap());
        }
    }

    fn compare(network: LanguageModel) {
        let model = TextModel::of_checkpoint(network.clone(), &Default::default());
        let options = LearnerOptions::new(Optimizer::sgd(0.0), 0);
        let mut learner =
            Model::Text(model.clone()).learner(options.clone(), &Default::default()).unwrap();
        learner.initialise().unwrap();
        let engine = learner.engine_mut();
        let draws = Generator::new(0).uniform(303, 0.0, 255.0);
        let text: Vec<_> = draws.iter().map(|&it| it as i32).collect();

        let mut decoder = Decoder::new(&model, &options, usize::MAX);
        // A text that shares only its start with the next.
        decoder.start(&[&text[..20], &text[40..60]].concat());
        decoder.logits(engine).unwrap();
        decoder.start(&text[..298]);
        for window in [0..298, 0..299, 0..300, 150..301, 150..302] {
            let cached = decoder.logits(engine).unwrap().to_vec();
            decoder.push(text[window.end]);

            let graph = Graph::new();
            let tokens = graph.integer_input("tokens", [1, window.len()]);
            Net::build(&graph, Mode::Inference, |net| {
                graph.output(
                    "logits",
                    &network.logits(net, &network.features(net, &tokens, Past::Row)),
                );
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

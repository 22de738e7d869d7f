//! What a task fills in to have its model written as ONNX.

use serde::Serialize;
use shardwise_data::text::Tokenizer;
use shardwise_graph::Expr;
use shardwise_nn::{Mode, Net, Parameter};
use shardwise_onnx::{Builder, Dim, ElementType, Forward, Tensor};

use super::Trained;
use crate::{Error, Result, Shape};

/// The version of the metadata's keys and their meanings.
const FORMAT: u32 = 1;
/// The names of transformers' exports.
pub(crate) const INPUT_IDS: &str = "input_ids";
pub(crate) const LOGITS: &str = "logits";

/// An ONNX file in the making. A task declares its inputs and outputs in [`onnx`](Self::onnx), with any
/// nodes that go before and after its network.
pub(crate) struct Exporter<'a> {
    pub trained: &'a Trained,
    pub onnx: &'a Builder,
    pub metadata: Vec<(String, String)>,
    /// Those of the network, once it is recorded.
    pub parameters: Vec<Parameter>,
    /// The most tokens that it takes, or 0.
    pub longest: usize,
}

impl<'a> Exporter<'a> {
    pub fn new(trained: &'a Trained, onnx: &'a Builder) -> Self {
        let (metadata, parameters) = Default::default();
        let mut exporter = Self { trained, onnx, metadata, parameters, longest: 0 };
        exporter.describe("shardwise_format", &FORMAT);
        exporter.describe("kind", &trained.model.kind().name);
        exporter.describe("model", &trained.model.name());
        exporter
    }

    /// Adds the task's own [`forward`](super::Task::forward) pass, which has no length. `inputs` feed the
    /// tensors of its batch, by name: reals are f32, and integers i64.
    pub fn forward(&mut self, inputs: &[(&str, Tensor)]) -> Result<Tensor> {
        let model = &self.trained.model;
        self.record(0, inputs, |net, shape| {
            model.logits(&model.forward(net, &|name| model.input(net, name, shape)))
        })
    }

    /// Adds a `network` that takes up to `longest` tokens, and whose inputs `inputs` feed.
    pub fn record(
        &mut self,
        longest: usize,
        inputs: &[(&str, Tensor)],
        network: impl Fn(&Net, Shape) -> Expr,
    ) -> Result<Tensor> {
        let refuse = |cause| Error::file(&self.trained.name, format!("cannot export it: {cause}"));
        let forward = Forward::record(longest, |graph, shape| {
            let result;
            (result, self.parameters) =
                Net::build(graph, Mode::Inference, |net| network(net, shape));
            result
        });
        let forward = forward.map_err(refuse)?;
        self.longest = forward.longest();
        self.onnx.forward(&forward, inputs).map_err(refuse)
    }

    /// Declares a classifier's output, and names its classes.
    pub fn classify(&mut self, logits: Tensor) {
        let classes = self.trained.model.class_names();
        let shape = [Dim::Batch, Dim::Fixed(classes.len())];
        self.onnx.output(LOGITS, logits, ElementType::F32, &shape);
        self.describe("classes", &classes);
    }

    /// Declares an input with an integer for each token.
    pub fn per_token(&self, name: &str) -> Tensor {
        self.onnx.input(name, ElementType::I64, &[Dim::Batch, Dim::Length])
    }

    /// Adds `value` to the metadata, as JSON.
    pub fn describe(&mut self, key: &str, value: &impl Serialize) {
        let json = serde_json::to_string(value).expect("metadata is plain data");
        self.metadata.push((key.into(), json));
    }

    /// Adds the files of `tokenizer`, each under its name without the extension.
    pub fn describe_tokenizer(&mut self, tokenizer: &Tokenizer) {
        for (name, content) in tokenizer.files() {
            match name.rsplit_once('.') {
                Some((key, "json")) => self.metadata.push((key.into(), content)),
                other => self.describe(other.map_or(name, |it| it.0), &content),
            }
        }
    }
}

//! A batch is named tensors, whose first axis is the samples.

use std::ops::Range;

use shardwise_data::Skipped;
use shardwise_graph::{Expr, Graph};
use shardwise_nn::Generator;
use shardwise_runtime::Input;

use crate::{Result, Shape};

/// The usual name of what a model reads, and the name of what it should predict.
pub(crate) const INPUTS: &str = "inputs";
pub(crate) const TARGETS: &str = "targets";
/// Each token's position in its own text.
pub(crate) const POSITIONS: &str = "positions";
/// A batch holds its tensors in an array, so that a step allocates nothing.
const MAX_TENSORS: usize = 8;

/// What one tensor of a task's batches is like.
pub(crate) struct TensorSpec {
    pub name: &'static str,
    /// That of one sample, or of the longest.
    shape: Vec<usize>,
    content: Content,
}

#[derive(Clone, Copy)]
enum Content {
    Reals,
    /// Integers that stay below this.
    Indices(usize),
    Positions,
}

impl TensorSpec {
    pub fn reals(name: &'static str, shape: &[usize]) -> Self {
        Self { name, shape: shape.into(), content: Content::Reals }
    }

    /// Integers from 0 up to `bound`, such as classes or tokens.
    pub fn indices(name: &'static str, shape: &[usize], bound: usize) -> Self {
        Self { name, shape: shape.into(), content: Content::Indices(bound) }
    }

    /// The [`POSITIONS`] of so many tokens.
    pub fn positions(length: usize) -> Self {
        Self { name: POSITIONS, shape: vec![length], content: Content::Positions }
    }

    /// Its input in `graph`. A batch's own length takes the place of a sample's first axis.
    pub fn input(&self, graph: &Graph, [samples, length]: Shape) -> Expr {
        let mut shape = [&[samples], &self.shape[..]].concat();
        if let ([_, own, ..], 1..) = (&mut shape[..], length) {
            *own = length;
        }
        match self.content {
            Content::Reals => graph.input(self.name, shape),
            _ => graph.integer_input(self.name, shape),
        }
    }

    pub fn elements(&self, samples: usize) -> usize {
        self.shape.iter().fold(samples, |count, &size| count.saturating_mul(size))
    }
}

/// The samples of one step, in the order of the task's [`tensors`](super::Task::tensors).
#[derive(Clone, Copy)]
pub(crate) struct Batch<'a> {
    pub len: usize,
    /// The tokens of each sample, where that varies from batch to batch, or else 0.
    pub length: usize,
    tensors: [(&'static str, Input<'a>); MAX_TENSORS],
    count: usize,
    /// Each sample's index in its part, where a loader may leave some out.
    pub indices: &'a [usize],
    /// The files that were left out of it.
    pub skipped: &'a [Skipped],
}

impl<'a> Batch<'a> {
    pub fn new(len: usize, tensors: impl IntoIterator<Item = (&'static str, Input<'a>)>) -> Self {
        let unused = [("", Input::F32(&[])); MAX_TENSORS];
        let mut batch =
            Self { len, length: 0, tensors: unused, count: 0, indices: &[], skipped: &[] };
        for tensor in tensors {
            batch.tensors[batch.count] = tensor;
            batch.count += 1;
        }
        batch
    }

    pub fn with_length(self, length: usize) -> Self {
        Self { length, ..self }
    }

    pub fn tensors(&self) -> &[(&'static str, Input<'a>)] {
        &self.tensors[..self.count]
    }

    /// The tensors without the targets.
    pub fn inputs(&self) -> &[(&'static str, Input<'a>)] {
        if let [inputs @ .., (TARGETS, _)] = self.tensors() { inputs } else { self.tensors() }
    }

    /// The targets, if they are classes or tokens.
    pub fn labels(&self) -> &'a [i32] {
        if let [.., (TARGETS, Input::I32(labels))] = self.tensors() { labels } else { &[] }
    }

    /// The targets, if they are real numbers.
    pub fn values(&self) -> &'a [f32] {
        if let [.., (TARGETS, Input::F32(values))] = self.tensors() { values } else { &[] }
    }

    /// The first tensor, which is the large one where there is any.
    pub fn first(&self) -> Input<'a> {
        self.tensors[0].1
    }

    pub fn with_first(mut self, values: Input<'a>) -> Self {
        self.tensors[0].1 = values;
        self
    }

    /// The tensors of only these samples.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let range = |elements: usize| {
            let width = elements / self.len.max(1);
            rows.start * width..rows.end * width
        };
        let cut = |&(name, input): &(_, Input<'a>)| match input {
            Input::F32(values) => (name, Input::F32(&values[range(values.len())])),
            Input::I32(values) => (name, Input::I32(&values[range(values.len())])),
            _ => unreachable!("a loader's batch is on the host"),
        };
        Self::new(rows.len(), self.tensors().iter().map(cut)).with_length(self.length)
    }
}

/// A loader of batches.
pub(crate) trait Batches {
    /// Waits for the next batch, and returns whether there is one. In training there always is.
    fn advance(&mut self) -> Result<bool>;

    fn current(&self) -> Batch<'_>;
}

/// One batch of random samples, again and again.
pub(super) struct RandomBatches {
    shape: Shape,
    tensors: Vec<(&'static str, Values)>,
}

enum Values {
    Reals(Vec<f32>),
    Indices(Vec<i32>),
}

impl RandomBatches {
    pub fn new(specs: &[TensorSpec], shape @ [len, _]: Shape, seed: u64) -> Self {
        let mut random = Generator::new(seed);
        let mut draw = |spec: &TensorSpec| match spec.content {
            // A variance of about 1, like that of standardised data.
            Content::Reals => Values::Reals(random.uniform(spec.elements(len), -1.7, 1.7)),
            Content::Positions => {
                Values::Indices(Vec::from_iter(0..spec.elements(1) as i32).repeat(len))
            }
            Content::Indices(bound) => {
                let draws = random.uniform(spec.elements(len), 0.0, bound as f32);
                Values::Indices(draws.iter().map(|&it| (it as usize % bound) as i32).collect())
            }
        };
        Self { shape, tensors: specs.iter().map(|spec| (spec.name, draw(spec))).collect() }
    }
}

impl Batches for RandomBatches {
    fn advance(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn current(&self) -> Batch<'_> {
        let tensors = self.tensors.iter().map(|(name, values)| match values {
            Values::Reals(values) => (*name, Input::F32(values)),
            Values::Indices(values) => (*name, Input::I32(values)),
        });
        Batch::new(self.shape[0], tensors).with_length(self.shape[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tensor_is_cut_by_its_own_width() {
        let (tokens, mask, labels) = ([1, 2, 3, 4, 5, 6], [0.5; 12], [7, 8, 9]);
        let tensors = [
            ("tokens", Input::I32(&tokens)),
            ("mask", Input::F32(&mask)),
            (TARGETS, Input::I32(&labels)),
        ];
        let part = Batch::new(3, tensors).rows(1..3);
        assert_eq!((part.len, part.labels()), (2, &[8, 9][..]));
        assert!(matches!(
            part.inputs(),
            [("tokens", Input::I32([3, 4, 5, 6])), ("mask", Input::F32(mask))] if mask.len() == 8
        ));
    }
}

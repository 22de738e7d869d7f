//! A language model with all that using it takes.

use serde::{Deserialize, Serialize};
use shardwise_data::spelling::SEQ_LEN;
use shardwise_data::text::Batch;
use shardwise_graph::{Expr, Reduction};
use shardwise_models::Gpt2;
use shardwise_nn::{Generator, Net, Parameter};

use crate::task::{INPUTS, TARGETS};
use crate::{Error, Learner, LearnerOptions, Result};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct TextModel {
    #[serde(flatten)]
    pub gpt2: Gpt2,
    /// The tokens of a window in training and scoring.
    pub seq_len: usize,
    /// The positions that have been trained. The others would turn generated text into noise.
    pub trained_context: usize,
}

impl TextModel {
    pub fn of_checkpoint(gpt2: Gpt2) -> Self {
        Self { gpt2, seq_len: gpt2.context, trained_context: gpt2.context }
    }

    pub fn name(&self) -> &'static str {
        let sizes = |it: &Gpt2| [it.vocabulary, it.width, it.layers, it.heads];
        let named = Gpt2::NAMED.iter().find(|(_, named)| sizes(named) == sizes(&self.gpt2));
        named.unwrap_or(&Gpt2::NAMED[0]).0
    }

    /// A learner for this model that has no weights yet. Its shape is the number of windows.
    pub fn learner(&self, options: LearnerOptions) -> Result<Learner> {
        let Self { gpt2, seq_len, .. } = *self;
        let forward = move |net: &Net, batch: usize| {
            (gpt2.forward(net, &net.graph().integer_input(INPUTS, [batch, seq_len])), batch)
        };
        let loss = move |net: &Net, (features, batch): (Expr, usize)| {
            let targets = net.graph().integer_input(TARGETS, [batch, seq_len]);
            gpt2.loss(net, &features, &targets, Reduction::Mean)
        };
        Learner::unallocated(forward, loss, 1, options)
    }

    /// What reading the weights limits generation to. Of a mere embedding a token reads one row.
    pub fn measure_peak_tokens_per_second(&self, learner: &mut Learner) -> Option<f64> {
        let is_read = |it: &&Parameter| {
            !it.is_in("transformer.wpe") && (self.gpt2.tied || !it.is_in("transformer.wte"))
        };
        let parameters = learner.parameters().to_vec();
        let names: Vec<_> = parameters.iter().filter(is_read).map(|it| &it.name[..]).collect();
        learner.engine_mut().measure_read_seconds(&names).map(|seconds| 1.0 / seconds.max(1e-9))
    }

    pub fn random_batch(&self, windows: usize, seed: u64) -> Batch {
        let (mut random, vocabulary) = (Generator::new(seed), self.gpt2.vocabulary);
        let mut tokens = || {
            let draws = random.uniform(windows * self.seq_len, 0.0, vocabulary as f32);
            draws.iter().map(|&it| (it as usize % vocabulary) as i32).collect()
        };
        let mut batch = Batch::default();
        (batch.tokens, batch.targets, batch.windows) = (tokens(), tokens(), windows);
        batch
    }

    /// Refuses sizes that disagree.
    pub fn check(&self) -> Result<()> {
        let Self { gpt2, seq_len, trained_context } = *self;
        let context = gpt2.context;
        let mistake = if !(1..=context).contains(&seq_len) {
            Some(format!(
                "{SEQ_LEN} must be from 1 to the model's context of {context}, not {seq_len}"
            ))
        } else if !(1..=context).contains(&trained_context) {
            Some(format!("{trained_context} of its {context} positions cannot have been trained"))
        } else {
            gpt2.mistake()
        };
        mistake.map_or(Ok(()), |mistake| Err(Error::Usage(mistake)))
    }
}

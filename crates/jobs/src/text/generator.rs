//! Continues a text, token by token.

use std::time::Instant;

use shardwise_data::text::Tokenizer;
use shardwise_runtime::Engine;

use super::{Decoder, Sampler, TextModel};
use crate::{Error, Event, GenerateOptions, Generation, Monitor, Result};

pub(super) struct TextGenerator {
    pub tokenizer: Tokenizer,
    pub decoder: Decoder,
    /// The tokens that end a text.
    pub ends: Vec<i32>,
    sampler: Sampler,
    /// A vocabulary may be padded to a round size with tokens that have no text.
    spelled: usize,
    max_tokens: usize,
    /// Whether a text stands alone, and so does not start with a space.
    replies: bool,
}

impl TextGenerator {
    pub fn new(
        model: &TextModel,
        tokenizer: &Tokenizer,
        decoder: Decoder,
        options: &GenerateOptions,
    ) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            decoder,
            ends: model.ends_with(Some(tokenizer)),
            sampler: Sampler::new(options, model.repetition_penalty),
            spelled: model.network.sizes().vocabulary.min(tokenizer.vocabulary()),
            max_tokens: options.max_tokens,
            replies: options.chat,
        }
    }

    /// What follows `prompt`, which is not empty, or `None` if the model's logits are not finite.
    /// The monitor gets the text as it is made.
    pub fn generate(
        &mut self,
        engine: &mut Engine,
        prompt: &[i32],
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Generation>> {
        let Self { tokenizer, decoder, ends, sampler, spelled, max_tokens, replies } = self;
        let mut stream = if *replies { tokenizer.stream() } else { tokenizer.continuation()? };
        let mut made = Generation::default();
        decoder.start(prompt);
        sampler.start(prompt);

        let (mut began, mut timed) = (Instant::now(), 0.0);
        while made.tokens < *max_tokens && !made.reached_end {
            if monitor.should_stop() {
                return Err(Error::Interrupted);
            }
            if made.tokens == 1 {
                // The first token's time is that of reading the prompt.
                (began, timed) = (Instant::now(), 0.0);
            }
            let Some(token) = sampler.choose(&decoder.logits(engine)?[..*spelled]) else {
                return Ok(None);
            };
            timed += 1.0;
            made.reached_end = ends.contains(&token);
            if !made.reached_end {
                made.tokens += 1;
                decoder.push(token);
                emit(&stream.push(token)?, &mut made.text, monitor);
            }
        }
        made.tokens_per_second = timed / began.elapsed().as_secs_f64().max(1e-9);
        emit(&stream.finish()?, &mut made.text, monitor);
        Ok(Some(made))
    }
}

fn emit(piece: &str, text: &mut String, monitor: &mut dyn Monitor) {
    if !piece.is_empty() {
        text.push_str(piece);
        monitor.observe(Event::Text(piece));
    }
}

//! Continues a text, token by token.

use std::time::Instant;

use shardwise_data::text::Tokenizer;
use shardwise_runtime::Engine;

use super::{Decoder, Sampler, TextModel};
use crate::{Error, Event, GenerateOptions, Generation, Monitor, Result};

pub(super) struct TextGenerator<'a> {
    pub model: &'a TextModel,
    pub tokenizer: &'a Tokenizer,
    pub decoder: Decoder,
    /// Tokens that end a text, besides the model's own.
    pub other_ends: &'a [u32],
}

impl TextGenerator<'_> {
    /// What follows `prompt`, which is not empty, or `None` if the model's logits are not finite.
    /// The monitor gets the text as it is made.
    pub fn generate(
        &mut self,
        engine: &mut Engine,
        prompt: &[i32],
        options: &GenerateOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<Generation>> {
        let Self { model: TextModel { network, .. }, tokenizer, decoder, other_ends } = self;
        let end_of_text =
            network.end_of_text().map(|token| token as i32).or(tokenizer.end_of_text());
        // A vocabulary may be padded to a round size with tokens that have no text.
        let spelled = network.sizes().vocabulary.min(tokenizer.vocabulary());
        let (mut sampler, mut stream) = (Sampler::new(options), tokenizer.continuation()?);
        let mut made = Generation::default();
        decoder.start(prompt);

        let (mut began, mut timed) = (Instant::now(), 0.0);
        while made.tokens < options.max_tokens && !made.reached_end {
            if monitor.should_stop() {
                return Err(Error::Interrupted);
            }
            if made.tokens == 1 {
                // The first token's time is that of reading the prompt.
                (began, timed) = (Instant::now(), 0.0);
            }
            let Some(token) = sampler.choose(&decoder.logits(engine)?[..spelled]) else {
                return Ok(None);
            };
            timed += 1.0;
            made.reached_end = Some(token) == end_of_text || other_ends.contains(&(token as u32));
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

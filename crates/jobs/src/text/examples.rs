//! What a language model writes for the report.

use shardwise_data::text::Tokenizer;

use super::{Decoder, TextGenerator, TextModel};
use crate::{Event, GenerateOptions, Learner, Monitor, Result};

/// The tokens of an example, with its prompt.
pub(super) const LONGEST: usize = 280;

/// The latest prompts, each with what the model made of it.
#[derive(Default)]
pub(super) struct Examples(pub Vec<[String; 2]>);

impl Examples {
    /// The tokens that are written for each. A word is four or five bytes, and about one token of a large
    /// vocabulary.
    pub fn length(tokenizer: &Tokenizer) -> usize {
        if tokenizer.vocabulary() < 1000 { 240 } else { 48 }
    }

    pub fn write(
        &mut self,
        (model, tokenizer): (&TextModel, &Tokenizer),
        prompts: Result<Vec<Vec<i32>>>,
        learner: &mut Learner,
        monitor: &mut dyn Monitor,
    ) {
        let options =
            GenerateOptions { max_tokens: Self::length(tokenizer), ..GenerateOptions::default() };
        let written = prompts.and_then(|prompts| {
            let (decoder, mut examples) =
                (Decoder::new(model, learner.options(), LONGEST), Vec::new());
            let mut generator = TextGenerator::new(model, tokenizer, decoder, &options);
            for prompt in prompts {
                if let Some(made) = generator.generate(learner.engine_mut(), &prompt, &mut ())? {
                    examples.push([tokenizer.decode(&prompt)?, made.text]);
                }
            }
            Ok(examples)
        });
        match written {
            Ok(examples) => self.0 = examples,
            // That is no reason to lose a run.
            Err(cause) => {
                monitor.observe(Event::Notice(&format!("the report gets no new samples: {cause}")))
            }
        }
    }
}

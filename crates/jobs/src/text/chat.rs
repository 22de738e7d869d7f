//! A conversation with a language model, through its chat template.

use std::fmt;
use std::path::Path;

use shardwise_data::spelling::CHAT;
use shardwise_data::text::{ChatTemplate, Message};

use super::TextModel;
use super::generate::{Writer, open_tokenizer};
use crate::task::{Model, Trained};
use crate::{Error, Event, GenerateOptions, Generation, Monitor, Result};

/// The tokens of earlier turns that a conversation keeps in sight, where the model has the positions.
const HISTORY: usize = 4096;

/// A conversation with a language model. Its weights stay in memory, and so do the keys and values of earlier
/// turns, so a reply reads only what is new.
pub struct Chat {
    pub(super) writer: Writer,
    template: ChatTemplate,
    /// Any system message, and then the user's and the model's in turn.
    messages: Vec<Message>,
    max_tokens: usize,
}

impl Chat {
    /// Starts one with `run`, a run's folder or a Hugging Face id.
    pub fn open(
        run: impl AsRef<Path>,
        options: &GenerateOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        options.check()?;
        let trained = Trained::open(run.as_ref())?;
        let Model::Text(model) = &trained.model else {
            return Err(Error::file(
                &trained.name,
                "it is not a model of text; use `predict` with it",
            ));
        };
        Self::of(&trained, model, None, options, monitor)
    }

    /// If there will be `only` one message, its cache holds no more than that and the reply.
    pub(super) fn of(
        trained: &Trained,
        model: &TextModel,
        only: Option<&str>,
        options: &GenerateOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let (tokenizer, _) = open_tokenizer(trained, model, monitor)?;
        let Some(template) = tokenizer.chat_template()? else {
            let cause = format!("it has no chat template; without {CHAT}, it continues a prompt");
            return Err(Error::file(&trained.name, cause));
        };
        let messages = Vec::from_iter(
            options.system.clone().map(|content| Message { role: "system", content }),
        );
        let history = match only {
            Some(content) => {
                let all =
                    [&messages[..], &[Message { role: "user", content: content.into() }]].concat();
                tokenizer.encode(&template.prompt(&all)?)?.len()
            }
            None => HISTORY,
        };
        let (tokens, options) = (
            history.saturating_add(options.max_tokens),
            GenerateOptions { chat: true, ..options.clone() },
        );
        let mut writer = Writer::new((trained, model), &tokenizer, tokens, &options, monitor)?;
        writer.generator.ends.extend(template.end_of_turn());
        Ok(Self { writer, template, messages, max_tokens: options.max_tokens })
    }

    /// The model's reply to `message`. The monitor gets it as it is made. The oldest turns are forgotten once they
    /// leave no room for a reply.
    pub fn send(&mut self, message: &str, monitor: &mut dyn Monitor) -> Result<Generation> {
        let mut messages = self.messages.clone();
        messages.push(Message { role: "user", content: message.into() });
        let (generator, oldest) =
            (&self.writer.generator, usize::from(messages[0].role == "system"));
        let capacity = generator.decoder.capacity();
        let mut room = capacity.saturating_sub(self.max_tokens).max(capacity / 2);
        let prompt = loop {
            let prompt = generator.tokenizer.encode(&self.template.prompt(&messages)?)?;
            if prompt.len() <= room || messages.len() == oldest + 1 {
                break prompt;
            }
            // All that stays has to be read again, so make room for many turns at once.
            room = room.min(capacity / 2);
            messages.drain(oldest..oldest + 2);
        };
        if messages.len() <= self.messages.len() {
            monitor.observe(Event::Notice(
                "the conversation is full, so the model forgets its oldest turns",
            ));
        }
        let reply = self.writer.write(&prompt, monitor)?;
        messages.push(Message { role: "assistant", content: reply.text.clone() });
        self.messages = messages;
        Ok(reply)
    }
}

impl fmt::Debug for Chat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Chat of {} messages", self.messages.len())
    }
}

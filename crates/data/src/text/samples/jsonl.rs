//! Reads the samples of a language model from JSON: one on each line, or all in one list.

use std::cell::LazyCell;
use std::path::Path;

use serde_json::value::RawValue;

use super::example::{Example, Form};
use super::{Samples, places};
use crate::error::{Cause, fail};
use crate::text::{ChatTemplate, Tokenizer, documents, read_text};
use crate::{Error, Result};

/// The text that is tokenised side by side.
const BYTES_AT_ONCE: usize = 1 << 18;

impl Samples {
    /// Reads conversations, prompts with their completions, or documents, for a model with this `vocabulary`.
    /// The token `end` follows each completion and each document.
    pub fn open_jsonl(
        path: &Path,
        tokenizer: &Tokenizer,
        vocabulary: usize,
        end: Option<i32>,
    ) -> Result<Self> {
        let mut reader = Reader {
            tokenizer,
            vocabulary,
            end,
            samples: Self::default(),
            empty: Vec::new(),
            silent: Vec::new(),
        };
        let read = read_text(path).and_then(|text| reader.read(&text));
        read.map_err(|cause| Error::file(path, cause)).map(|()| reader.samples)
    }
}

struct Reader<'a> {
    tokenizer: &'a Tokenizer,
    vocabulary: usize,
    end: Option<i32>,
    samples: Samples,
    /// The lines that have no token to learn.
    empty: Vec<u64>,
    /// Those with a reply that says nothing.
    silent: Vec<u64>,
}

impl Reader<'_> {
    fn read(&mut self, text: &str) -> Result<(), Cause> {
        let tokenizer = self.tokenizer;
        let stored = LazyCell::new(|| {
            tokenizer.chat_template().map(|it| it.map(ChatTemplate::on_fixed_day))
        });
        let template = || match &*stored {
            Ok(Some(template)) => Ok(template),
            Ok(None) => fail!(
                "it is a conversation, and the model has no chat template; take a model that was made \
                 for chat, or write each sample as a `prompt` and a `completion`"
            ),
            Err(cause) => fail!("{cause}"),
        };
        let (mut waiting, mut bytes) = (Vec::new(), 0);
        for (line, json) in values(text)? {
            let example = serde_json::from_str(json).map_err(without_place);
            let example = example.and_then(|it| Example::new(&it, template));
            let example = example.map_err(|cause| Cause(format!("line {line}: {cause}")))?;
            bytes += example.text.len();
            waiting.push((line, example));
            if bytes >= BYTES_AT_ONCE {
                self.add(&std::mem::take(&mut waiting))?;
                bytes = 0;
            }
        }
        self.add(&waiting)?;
        if self.samples.all.is_empty() {
            fail!("it has no sample with any text");
        }
        let findings =
            [("left out for having no text", &self.empty), ("a reply is empty", &self.silent)];
        let notes = findings.into_iter().filter(|it| !it.1.is_empty());
        self.samples
            .notes
            .extend(notes.map(|(what, lines)| format!("{what}: {}", places("line", lines))));
        Ok(())
    }

    fn add(&mut self, examples: &[(u64, Example)]) -> Result<(), Cause> {
        // A long document is tokenised in pieces, as the places of its tokens do not matter.
        let is_long = |it: &Example| it.form == Form::Document && it.text.len() > BYTES_AT_ONCE;
        let texts = examples.iter().map(|(_, it)| if is_long(it) { "" } else { &it.text[..] });
        for ((line, example), located) in
            examples.iter().zip(self.tokenizer.locate(texts.collect())?)
        {
            let mut spans = example.scored.iter().peekable();
            let mut tokens = Vec::from_iter(located.into_iter().map(|(token, bytes)| {
                while spans.next_if(|span| span.end <= bytes.start).is_some() {}
                let overlaps = spans.peek().is_some_and(|span| span.start < bytes.end);
                (token, overlaps || example.form == Form::Document)
            }));
            if is_long(example) {
                tokens.extend(
                    documents::encode(&example.text, self.tokenizer)?
                        .into_iter()
                        .map(|it| (it, true)),
                );
            }
            self.push(*line, example, tokens)?;
        }
        Ok(())
    }

    /// `tokens` are those of the example's text, each with whether it is scored.
    fn push(
        &mut self,
        line: u64,
        example: &Example,
        mut tokens: Vec<(i32, bool)>,
    ) -> Result<(), Cause> {
        if example.form != Form::Conversation {
            let [before, after] = self.tokenizer.frame();
            tokens.splice(..0, before.iter().map(|&it| (it, false)));
            tokens.extend(after.iter().map(|&it| (it, true)));
            let end = self.end.filter(|&end| tokens.last().is_none_or(|last| last.0 != end));
            tokens.extend(end.map(|it| (it, true)));
        }
        // Nothing predicts the first token, and nothing is learnt from those after the last that counts.
        let last = tokens
            .iter()
            .rposition(|it| it.1)
            .filter(|&at| at > 0 && !example.text.trim().is_empty());
        let Some(last) = last else {
            self.empty.push(line);
            return Ok(());
        };
        if let Some((token, _)) = tokens.iter().find(|it| it.0 as usize >= self.vocabulary) {
            fail!(
                "line {line}: it has token {token}, and the model knows only {}",
                self.vocabulary
            );
        }
        self.silent.extend(example.has_empty_reply.then_some(line));
        self.samples.tokens.extend(tokens[..=last].iter().map(|it| it.0));
        self.samples.is_scored.push(false);
        self.samples.is_scored.extend(tokens[1..=last].iter().map(|it| it.1));
        self.samples.end_sample(line, example.mark, 0, example.form == Form::Document);
        Ok(())
    }
}

/// The place that `error` names is within one value, and not within the file.
fn without_place(error: serde_json::Error) -> Cause {
    let place = format!(" at line {} column {}", error.line(), error.column());
    Cause(error.to_string().trim_end_matches(&place).into())
}

/// Each value of `text`, or of the one list that it is, with the line on which it starts.
fn values(text: &str) -> Result<Vec<(u64, &str)>, Cause> {
    let (mut stream, mut all) =
        (serde_json::Deserializer::from_str(text).into_iter::<&RawValue>(), Vec::new());
    loop {
        let end = stream.byte_offset();
        match stream.next() {
            None => break,
            Some(Ok(value)) => all.push(value),
            Some(Err(error)) => {
                let start = text.len() - text[end..].trim_start().len();
                fail!("line {}: it is not JSON: {error}", 1 + text[..start].matches('\n').count())
            }
        }
    }
    if let [only] = all[..]
        && only.get().starts_with('[')
    {
        all = serde_json::from_str(only.get())?;
    }
    let (mut line, mut counted) = (1, 0);
    let located = all.into_iter().map(|value| {
        let start = value.get().as_ptr().addr() - text.as_ptr().addr();
        line += text[std::mem::replace(&mut counted, start)..start].matches('\n').count() as u64;
        (line, value.get())
    });
    Ok(located.collect())
}

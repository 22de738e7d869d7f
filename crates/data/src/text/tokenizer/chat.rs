//! A model's chat template: the Jinja program that writes a conversation as the text that it was trained on.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use minijinja::value::{Kwargs, Value};
use minijinja::{Environment, ErrorKind, context};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use super::Tokenizer;
use crate::error::{Cause, fail};
use crate::{Error, Result};

const NAME: &str = "chat template";
const NOW: &str = "strftime_now";
/// The date that Llama's templates write where they have no clock.
const FIXED_DAY: jiff::civil::DateTime = jiff::civil::date(2024, 7, 26).at(0, 0, 0, 0);
/// The instructions that one rendering may take. A real template takes a few hundred for each message.
const FUEL: u64 = 20_000_000;
/// It is for private use, so no template treats it apart, and it shows where a message's text lands.
const MARK: char = '\u{10fffd}';

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: &'static str,
    /// What is said.
    pub content: String,
}

/// Writes conversations as transformers' `apply_chat_template` does.
#[derive(Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    path: PathBuf,
    /// The special token after an assistant's message, with its text.
    end_of_turn: Option<(i32, String)>,
}

impl ChatTemplate {
    pub(super) fn new(source: &str, path: &Path, tokenizer: &Tokenizer) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment
            .add_function("raise_exception", |cause: String| Err::<String, _>(invalid(cause)));
        environment.add_function(NOW, |format: &str| {
            jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(invalid)
        });
        environment.add_filter("tojson", to_json);
        for (role, token) in &tokenizer.settings.roles {
            environment.add_global(role.clone(), token.clone());
        }
        let compiled = environment.add_template_owned(NAME, without_generation_tags(source));
        compiled.map_err(|cause| Error::file(path, cause))?;

        let mut template = Self { environment, path: path.into(), end_of_turn: None };
        let probe =
            [("user", 'a'), ("assistant", MARK)].map(|(role, content)| context! { role, content });
        // A template that fails here says why when it is used.
        let text = template.render(&probe, &Value::from(()), false).unwrap_or_default();
        let after = tokenizer.encode(text.split_once(MARK).unwrap_or_default().1)?;
        let added = tokenizer.inner.get_added_vocabulary();
        template.end_of_turn =
            after.into_iter().find_map(|id| Some((id, added.simple_id_to_token(id as u32)?)));
        Ok(template)
    }

    /// Some templates write today's date. Samples must not change overnight, or a run would not resume exactly.
    pub(crate) fn on_fixed_day(mut self) -> Self {
        let written = |format: &str| jiff::fmt::strtime::format(format, FIXED_DAY).map_err(invalid);
        self.environment.add_function(NOW, written);
        self
    }

    pub(crate) fn writes_tool_calls(&self) -> bool {
        self.environment.get_template(NAME).is_ok_and(|it| it.source().contains("tool_calls"))
    }

    /// The token with which the assistant ends its turn.
    pub fn end_of_turn(&self) -> Option<i32> {
        self.end_of_turn.as_ref().map(|it| it.0)
    }

    /// The text after which the model writes its reply to `messages`.
    pub fn prompt(&self, messages: &[Message]) -> Result<String> {
        let messages: Vec<_> = messages.iter().map(Value::from_serialize).collect();
        self.render(&messages, &Value::from(()), true).map_err(|it| Error::file(&self.path, it))
    }

    /// The whole text of `messages`, and the bytes that the model writes for each of those at `replies`: from
    /// the end of its prompt to the end of the token that ends its turn.
    pub(crate) fn transcript(
        &self,
        messages: &[Value],
        tools: &Value,
        replies: &[usize],
    ) -> Result<(String, Vec<Range<usize>>), Cause> {
        let text = self.render(messages, tools, false)?;
        let Some((_, end)) = &self.end_of_turn else {
            fail!(
                "the chat template puts no special token after a reply, so none could learn to end"
            )
        };
        let span = |&at: &usize| {
            let start = self.start_of(at, messages, tools, &text)?;
            let quoted = messages[at].get_attr("content")?.to_string().matches(end).count();
            match text[start..].match_indices(end).nth(quoted) {
                Some((length, _)) => Ok(start..start + length + end.len()),
                None => fail!("the chat template does not end message {} with {end}", at + 1),
            }
        };
        let spans = replies.iter().map(span).collect::<Result<_, _>>()?;
        Ok((text, spans))
    }

    /// Where in `text`, which is that of all `messages`, the reply `at` starts.
    fn start_of(
        &self,
        at: usize,
        messages: &[Value],
        tools: &Value,
        text: &str,
    ) -> Result<usize, Cause> {
        if let Ok(prompt) = self.render(&messages[..at], tools, true)
            && at > 0
            && text.starts_with(&prompt)
        {
            return Ok(prompt.len());
        }
        // Some templates write a turn in another way once it is no longer the last.
        let mut marked = messages.to_vec();
        marked[at] = context! { content => MARK, ..messages[at].clone() };
        match self.render(&marked, tools, false)?.split_once(MARK) {
            Some((before, _)) if text.starts_with(before) => Ok(before.len()),
            _ => fail!("the chat template does not show where message {} starts", at + 1),
        }
    }

    fn render(
        &self,
        messages: &[Value],
        tools: &Value,
        add_generation_prompt: bool,
    ) -> Result<String, Cause> {
        let variables = context! { messages, tools, documents => (), add_generation_prompt };
        self.environment.get_template(NAME)?.render(variables).map_err(|error| {
            let cause = error.detail().map_or_else(|| error.kind().to_string(), String::from);
            Cause(format!("the chat template fails: {cause}"))
        })
    }
}

fn invalid(cause: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// transformers adds a block to Jinja that marks replies, and writes its body as it is.
fn without_generation_tags(source: &str) -> String {
    let mut tags = source.split("{%");
    let first = tags.next().unwrap_or_default().to_owned();
    tags.fold(first, |text, tag| {
        let name = tag.split_once("%}").map(|it| it.0.trim_matches(['-', '+', ' ']));
        text + "{%"
            + &match name {
                Some("generation") => tag.replacen("generation", "if true", 1),
                Some("endgeneration") => tag.replacen("endgeneration", "endif", 1),
                _ => tag.into(),
            }
    })
}

/// As Python's `json.dumps` writes it, where Jinja's own filter would escape it for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    fn write(value: &Value, formatter: impl Formatter) -> Result<String, minijinja::Error> {
        let mut bytes = Vec::new();
        value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter)).map_err(invalid)?;
        String::from_utf8(bytes).map_err(invalid)
    }
    let indent: Option<u8> = options.get("indent")?;
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(invalid("`ensure_ascii` is not supported"));
    }
    options.assert_all_used()?;
    match indent {
        Some(spaces) => write(value, PrettyFormatter::with_indent(&vec![b' '; spaces.into()])),
        None => write(value, Spaced),
    }
}

/// Puts a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        to.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        to: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }
}

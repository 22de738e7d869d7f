//! What one line of a `.jsonl` says: a conversation, a prompt with its completion, or a document.

use std::ops::Range;

use minijinja::value::{Value, ValueKind};

use crate::error::{Cause, excerpt, fail};
use crate::text::ChatTemplate;
use crate::unseen::{Mark, mark};

/// About a million tokens. The tokenizer takes a hundred bytes for each byte of a sample.
const MAX_SAMPLE_BYTES: usize = 4 << 20;
/// Finding the replies takes a rendering for each.
const MAX_MESSAGES: usize = 1000;
/// What templates read a reply's reasoning from, and then what some collections call it.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
/// The roles that templates know, each with what other collections call it.
const ROLES: [&[&str]; 5] = [
    &["assistant", "gpt", "model", "bot"],
    &["user", "human"],
    &["system"],
    &["developer"],
    &["tool", "function", "ipython"],
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// Its text has all the special tokens that it needs.
    Conversation,
    Completion,
    Document,
}

pub(super) struct Example {
    pub form: Form,
    pub text: String,
    /// The bytes that the model should learn to write.
    pub scored: Vec<Range<usize>>,
    pub mark: u64,
    /// Whether the model would learn from it to say nothing.
    pub has_empty_reply: bool,
}

impl Example {
    pub fn new<'a>(
        line: &Value,
        template: impl FnOnce() -> Result<&'a ChatTemplate, Cause>,
    ) -> Result<Self, Cause> {
        if line.kind() != ValueKind::Map {
            fail!("it is a {}, and no object with keys", line.kind());
        }
        let tools = get(line, &["tools"]).unwrap_or(Value::from(()));
        if let Some(messages) = get(line, &["messages", "conversations", "conversation"]) {
            let system = get(line, &["system"]).filter(Value::is_true);
            let system =
                system.map(|it| Value::from_iter([("role", "system".into()), ("content", it)]));
            let messages = list("messages", &messages)?;
            let has_own = messages
                .first()
                .is_some_and(|it| read_message(it).is_ok_and(|it| it.0 == "system"));
            let system = system.filter(|_| !has_own);
            return Self::conversation(system.as_slice(), &messages, &tools, template()?);
        }
        match (get(line, &["prompt"]), get(line, &["completion"]), get(line, &["text"])) {
            (Some(prompt), Some(completion), _) if prompt.kind() == ValueKind::Seq => {
                let [prompt, completion] =
                    [list("prompt", &prompt)?, list("completion", &completion)?];
                Self::conversation(&prompt, &completion, &tools, template()?)
            }
            (Some(prompt), Some(completion), _) => {
                let (prompt, completion) =
                    (text("prompt", &prompt)?, text("completion", &completion)?);
                check_size(prompt.len() + completion.len())?;
                Ok(Self::plain(Form::Completion, prompt, completion))
            }
            (.., Some(document)) => Ok(Self::plain(Form::Document, "", text("text", &document)?)),
            _ => {
                let keys: Vec<_> = line.try_iter()?.map(|key| key.to_string()).collect();
                let found = if keys.is_empty() {
                    "no key".into()
                } else {
                    format!("only {}", excerpt(&keys))
                };
                fail!(
                    "a sample has `messages`, or `prompt` and `completion`, or `text`, and this has {found}"
                )
            }
        }
    }

    fn plain(form: Form, prompt: &str, completion: &str) -> Self {
        let text = [prompt, completion].concat();
        let (mark, scored) = (mark(Mark::Text, text.as_bytes()), prompt.len()..text.len());
        Self {
            form,
            text,
            scored: [scored].into(),
            mark,
            has_empty_reply: completion.trim().is_empty(),
        }
    }

    /// The assistant's messages count, unless they are among those that are `given`.
    fn conversation(
        given: &[Value],
        rest: &[Value],
        tools: &Value,
        template: &ChatTemplate,
    ) -> Result<Self, Cause> {
        if given.len() + rest.len() > MAX_MESSAGES {
            fail!("it has {} messages, and the limit is {MAX_MESSAGES}", given.len() + rest.len());
        }
        let (mut messages, mut replies, mut said) = (Vec::new(), Vec::new(), Vec::new());
        let mut has_empty_reply = false;
        for (at, message) in given.iter().chain(rest).enumerate() {
            let in_message = |cause| Cause(format!("message {}: {cause}", at + 1));
            let (role, content) = read_message(message).map_err(in_message)?;
            let calls = get(message, &["tool_calls"]).filter(Value::is_true);
            if calls.is_some() && !template.writes_tool_calls() {
                return Err(in_message(Cause(
                    "it has `tool_calls`, which this model's chat template leaves out".into(),
                )));
            }
            let is_muted = get(message, &["weight"]).is_some_and(|it| !it.is_true());
            if role == "assistant" && at >= given.len() && !is_muted {
                replies.push(at);
                has_empty_reply |= calls.is_none() && content.to_string().trim().is_empty();
            }
            said.extend(format!("{role}\0{content}\0{}", calls.unwrap_or_default()).bytes());
            messages.push(for_template(message, role, content));
        }
        if replies.is_empty() {
            fail!("it has no message of the assistant, so there is nothing to learn from it");
        }
        check_size(said.len())?;
        let (text, scored) = template.transcript(&messages, tools, &replies)?;
        check_size(text.len())?;
        let mark = mark(Mark::Text, &said);
        Ok(Self { form: Form::Conversation, text, scored, mark, has_empty_reply })
    }
}

fn check_size(bytes: usize) -> Result<(), Cause> {
    if bytes > MAX_SAMPLE_BYTES {
        fail!("it is past the limit of {} MB for a sample", MAX_SAMPLE_BYTES >> 20);
    }
    Ok(())
}

/// Its role as templates name it, and its text. A tool's result may be any value.
fn read_message(message: &Value) -> Result<(&'static str, Value), Cause> {
    let Some(role) = get(message, &["role", "from"]) else {
        fail!("it is no object with a `role`")
    };
    let is_named =
        |names: &&[&str]| names.iter().any(|it| it.eq_ignore_ascii_case(role.to_string().trim()));
    let Some(&[role, ..]) = ROLES.into_iter().find(is_named) else {
        fail!("its role is `{role}`, and not one of {}", excerpt(&ROLES.map(|names| names[0])))
    };
    let content = match get(message, &["content", "value"]) {
        None if get(message, &["tool_calls"]).is_some() => "".into(),
        None => fail!("it has no `content`"),
        Some(result) if role == "tool" && result.kind() == ValueKind::Map => result,
        Some(parts) if parts.kind() == ValueKind::Seq => {
            let part = |it: Value| match (get(&it, &["text"]), get(&it, &["type"])) {
                (None, Some(kind)) => {
                    fail!("it has a part of the type `{kind}`, and the model reads only text")
                }
                (own, _) => Ok(text("content", &own.unwrap_or(it))?.to_owned()),
            };
            parts.try_iter()?.map(part).collect::<Result<String, Cause>>()?.into()
        }
        Some(content) => text("content", &content)?.into(),
    };
    Ok((role, content))
}

/// `message` as transformers hands it to a template, which may ask whether it has a key that is null.
fn for_template(message: &Value, role: &str, content: Value) -> Value {
    let pairs = message.as_object().and_then(|it| it.try_iter_pairs()).into_iter().flatten();
    let reasoning = get(message, &REASONING).into_iter();
    let reasoning = reasoning.flat_map(|it| [(REASONING[0], it.clone()), (REASONING[1], it)]);
    let known = [("role", role.into()), ("content", content)].into_iter().chain(reasoning);
    pairs.filter(|it| !it.1.is_none()).chain(known.map(|(key, it)| (key.into(), it))).collect()
}

/// The value of the first of `keys` that `object` has, in any letter case, unless that is null.
fn get(object: &Value, keys: &[&str]) -> Option<Value> {
    keys.iter().find_map(|key| {
        let is_key = |it: &Value| it.as_str().is_some_and(|it| it.eq_ignore_ascii_case(key));
        let mut pairs = object.as_object()?.try_iter_pairs()?;
        pairs.find(|it| is_key(&it.0)).map(|it| it.1).filter(|it| !it.is_none())
    })
}

fn text<'a>(key: &str, value: &'a Value) -> Result<&'a str, Cause> {
    value.as_str().ok_or_else(|| Cause(format!("`{key}` must be text, and is a {}", value.kind())))
}

fn list(key: &str, value: &Value) -> Result<Vec<Value>, Cause> {
    match value.kind() {
        ValueKind::Seq => Ok(value.try_iter()?.collect()),
        kind => fail!("`{key}` must be a list of messages, and is a {kind}"),
    }
}

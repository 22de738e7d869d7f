//! What one line of a `.jsonl` says: a conversation, a prompt with its completion, or a document.

use std::ops::Range;

use minijinja::context;
use minijinja::value::{Value, ValueKind};

use crate::error::{Cause, excerpt, fail};
use crate::text::ChatTemplate;
use crate::unseen::{Mark, mark};

/// Finding the replies takes a rendering for each.
const MAX_MESSAGES: usize = 2000;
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
            return Self::conversation(&[], &list("messages", &messages)?, &tools, template()?);
        }
        match (get(line, &["prompt"]), get(line, &["completion"]), get(line, &["text"])) {
            (Some(prompt), Some(completion), _) if prompt.kind() == ValueKind::Seq => {
                let [prompt, completion] =
                    [list("prompt", &prompt)?, list("completion", &completion)?];
                Self::conversation(&prompt, &completion, &tools, template()?)
            }
            (Some(prompt), Some(completion), _) => Ok(Self::plain(
                Form::Completion,
                text("prompt", &prompt)?,
                text("completion", &completion)?,
            )),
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
        Self { form, text, scored: [scored].into(), mark }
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
        for (at, message) in given.iter().chain(rest).enumerate() {
            let (role, content) =
                read_message(message).map_err(|it| Cause(format!("message {}: {it}", at + 1)))?;
            let is_muted = get(message, &["weight"]).is_some_and(|it| !it.is_true());
            replies.extend((role == "assistant" && at >= given.len() && !is_muted).then_some(at));
            said.extend([role, "\0", &content, "\0"].map(str::as_bytes).concat());
            messages.push(context! { role, content, ..message.clone() });
        }
        if replies.is_empty() {
            fail!("it has no message of the assistant, so there is nothing to learn from it");
        }
        let (text, scored) = template.transcript(&messages, tools, &replies)?;
        Ok(Self { form: Form::Conversation, text, scored, mark: mark(Mark::Text, &said) })
    }
}

/// Its role as templates name it, and its text.
fn read_message(message: &Value) -> Result<(&'static str, String), Cause> {
    let Some(role) = get(message, &["role", "from"]) else {
        fail!("it is no object with a `role`")
    };
    let is_named =
        |names: &&[&str]| names.iter().any(|it| it.eq_ignore_ascii_case(role.to_string().trim()));
    let Some(&[role, ..]) = ROLES.into_iter().find(is_named) else {
        fail!("its role is `{role}`, and not one of {}", excerpt(&ROLES.map(|names| names[0])))
    };
    let content = match get(message, &["content", "value"]) {
        None if get(message, &["tool_calls"]).is_some() => String::new(),
        None => fail!("it has no `content`"),
        Some(parts) if parts.kind() == ValueKind::Seq => {
            let part =
                |it: Value| Ok(text("content", &get(&it, &["text"]).unwrap_or(it))?.to_owned());
            parts.try_iter()?.map(part).collect::<Result<_, Cause>>()?
        }
        Some(content) => text("content", &content)?.into(),
    };
    Ok((role, content))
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

//! Between text and tokens.

mod added;
mod chat;
mod class;
mod folder;
mod json;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, json};
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::tokenizer::step_decode_stream;
use tokenizers::{Encoding, PreTokenizerWrapper, Token};

pub use self::chat::{ChatTemplate, Message};
use crate::{Error, Result};

const END_OF_TEXT: &str = "<|endoftext|>";
const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// The key of a run's `tokenizer_config.json` that holds its version.
const VERSION_KEY: &str = "shardwise_format";
/// Version 1 reads only `tokenizer.json`, puts no tokens around a text, and cuts one after any word.
/// A run that was stored with it keeps the tokens that it was trained on.
const VERSION: u32 = 2;
/// How far to either side of a cut a pre-tokenizer is taken to look, in bytes.
const CUT_CONTEXT: usize = 64;

/// A Hugging Face tokenizer. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    settings: Settings,
    vocabulary: usize,
    /// The tokens that go before and after a text.
    frame: [Vec<i32>; 2],
    /// How far to either side of a cut the tokens can change. `None` if they never do.
    cut_context: Option<usize>,
    /// Whether it is [`Tokenizer::bytes`], which needs no tables to encode.
    is_bytes: bool,
}

/// A token, with the bytes of its text that it stands for.
pub(super) type Located = (i32, Range<usize>);

/// What a `tokenizer.json` does not hold.
#[derive(Clone, Default)]
struct Settings {
    /// The token that ends a text.
    end: Option<u32>,
    version: u32,
    /// The special tokens that have a role, by keys such as `pad_token`.
    roles: BTreeMap<String, String>,
    /// The length to which transformers cuts a text, if it is asked to.
    longest: Option<u32>,
    /// The source of the chat template, and the file that has it.
    chat_template: Option<(Arc<str>, PathBuf)>,
}

impl Tokenizer {
    /// Each byte of UTF-8 is a token, and there is no other.
    pub fn bytes() -> Self {
        // GPT-2 spells a byte as its own character if that is visible, and else from U+0100 on.
        let mut stand_ins = '\u{100}'..;
        let vocabulary: Map<_, _> = (0..=u8::MAX)
            .filter_map(|byte| {
                let visible = matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
                let spelling = if visible { char::from(byte) } else { stand_ins.next()? };
                Some((spelling.into(), byte.into()))
            })
            .collect();
        let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [] }).to_string();
        let model = serde_json::from_str(&model).expect("the model is well formed");
        Self {
            inner: byte_level(model, false).into(),
            settings: Settings { version: VERSION, ..Settings::default() },
            vocabulary: 256,
            frame: Default::default(),
            cut_context: None,
            is_bytes: true,
        }
    }

    /// Opens the `tokenizer.json` in `folder`, or else GPT-2's `vocab.json` and `merges.txt`, or
    /// BERT's `vocab.txt`. `None` if there is none of them.
    ///
    /// As in transformers, `tokenizer_config.json`, `special_tokens_map.json` and
    /// `added_tokens.json` apply too. A key of theirs that cannot be followed is an error.
    pub fn open(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let Some((inner, settings)) = folder::open(folder.as_ref())? else { return Ok(None) };
        let vocabulary = inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        let (frame, cut_context) = match settings.version {
            1 => Default::default(),
            _ => (frame(&inner)?, cut_context(&inner)),
        };
        let json = |tokenizer: &tokenizers::Tokenizer| tokenizer.to_string(false).ok();
        let is_bytes = vocabulary == 256 && json(&inner) == json(&Self::bytes().inner);
        Ok(Some(Self { inner: inner.into(), settings, vocabulary, frame, cut_context, is_bytes }))
    }

    /// One more than the highest token.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Its `eos_token`, or else `<|endoftext|>`, if there is one.
    pub fn end_of_text(&self) -> Option<i32> {
        self.settings.end.map(|id| id as i32)
    }

    /// The tokens of `text`, with none added before or after.
    pub fn encode(&self, text: &str) -> Result<Vec<i32>> {
        self.encode_pieces(&[text])
    }

    /// The model's way of writing a conversation as one text, if it has one.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        let stored = self.settings.chat_template.as_ref();
        stored.map(|(source, path)| ChatTemplate::new(source, path, self)).transpose()
    }

    /// The tokens that the model expects before a text, and those after it. GPT-2 has none.
    pub fn frame(&self) -> [&[i32]; 2] {
        self.frame.each_ref().map(Vec::as_slice)
    }

    /// The text of `tokens`. Unknown ones are left out, and broken characters become U+FFFD.
    pub fn decode(&self, tokens: &[i32]) -> Result<String> {
        let ids: Vec<_> = tokens.iter().map(|&token| token as u32).collect();
        self.inner.decode(&ids, false).map_err(failure)
    }

    /// Decodes tokens as they come.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream {
            tokenizer: self,
            context: Vec::new(),
            shown: String::new(),
            shown_tokens: 0,
            held: Vec::new(),
        }
    }

    /// As [`stream`](Self::stream), for tokens that continue a text. Llama's tokenizer drops the space before
    /// a text's first word, and these keep theirs.
    pub fn continuation(&self) -> Result<TextStream<'_>> {
        let mut stream = self.stream();
        for token in self.encode("a").unwrap_or_default() {
            stream.push(token)?;
        }
        Ok(stream)
    }

    /// The names and contents of the files from which transformers loads this tokenizer.
    pub fn files(&self) -> Vec<(&'static str, String)> {
        let tokenizer = self.inner.to_string(false).expect("a tokenizer is plain data");
        // GPT-2's own class would add an end-of-text token where there is none.
        let mut config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": false,
            "split_special_tokens": self.inner.get_encode_special_tokens(),
            VERSION_KEY: self.settings.version,
        });
        // A role would make a plain token special, and so change how a text is split.
        let added = self.inner.get_added_vocabulary();
        let end = self.settings.end.and_then(|id| added.simple_id_to_token(id));
        let roles = end.map(|token| ("eos_token".into(), token)).into_iter();
        for (role, token) in self.settings.roles.clone().into_iter().chain(roles) {
            config[role] = token.into();
        }
        if let Some(longest) = self.settings.longest {
            config["model_max_length"] = longest.into();
        }
        let template =
            self.settings.chat_template.iter().map(|it| (CHAT_TEMPLATE, it.0.to_string()));
        let files =
            [("tokenizer.json", tokenizer), ("tokenizer_config.json", format!("{config:#}\n"))];
        files.into_iter().chain(template).collect()
    }

    /// The tokens of each of `texts`.
    pub(super) fn locate(&self, texts: Vec<&str>) -> Result<Vec<Vec<Located>>> {
        let located = |encoding: Encoding| {
            let pairs = encoding.get_ids().iter().zip(encoding.get_offsets());
            pairs.map(|(&id, &(start, end))| (id as i32, start..end)).collect()
        };
        Ok(self
            .inner
            .encode_batch(texts, false)
            .map_err(failure)?
            .into_iter()
            .map(located)
            .collect())
    }

    /// Whether the two sides of `at`, where white space follows a word, give the tokens that all of
    /// `text` would.
    pub(super) fn can_cut(&self, text: &str, at: usize) -> bool {
        let Some(context) = self.cut_context else { return true };
        let start = (0..=at.saturating_sub(context)).rfind(|&it| text.is_char_boundary(it));
        let end = (at + context..text.len()).find(|&it| text.is_char_boundary(it));
        let (start, end) = (start.unwrap_or(0), end.unwrap_or(text.len()));
        let apart = self.encode_pieces(&[&text[start..at], &text[at..end]]);
        apart.ok() == self.encode(&text[start..end]).ok()
    }

    /// Encodes the pieces side by side, and joins their tokens.
    pub(super) fn encode_pieces(&self, pieces: &[&str]) -> Result<Vec<i32>> {
        if self.is_bytes {
            return Ok(pieces.iter().flat_map(|piece| piece.bytes()).map(i32::from).collect());
        }
        let encodings = self.inner.encode_batch_fast(pieces.to_vec(), false).map_err(failure)?;
        Ok(encodings.iter().flat_map(|it| it.get_ids()).map(|&id| id as i32).collect())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer of {} tokens", self.vocabulary)
    }
}

/// Turns tokens into text one at a time, in whole characters.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The latest tokens, as the text of one may depend on those before it.
    context: Vec<u32>,
    shown: String,
    shown_tokens: usize,
    /// The tokens that have given no text yet.
    held: Vec<i32>,
}

impl TextStream<'_> {
    /// The text that `token` completes. It is empty while a character is unfinished.
    pub fn push(&mut self, token: i32) -> Result<String> {
        let Self { tokenizer, context, shown, shown_tokens, held } = self;
        let text = step_decode_stream(
            &tokenizer.inner,
            vec![token as u32],
            false,
            context,
            shown,
            shown_tokens,
        );
        held.push(token);
        Ok(text.map_err(failure)?.inspect(|_| held.clear()).unwrap_or_default())
    }

    /// What is left, with U+FFFD for a character that was never finished.
    pub fn finish(self) -> Result<String> {
        self.tokenizer.decode(&self.held)
    }
}

/// GPT-2's way of splitting and joining text, around `model`.
fn byte_level(model: BPE, add_prefix_space: bool) -> tokenizers::Tokenizer {
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    let level = ByteLevel::default().add_prefix_space(add_prefix_space);
    tokenizer.with_pre_tokenizer(Some(level)).with_decoder(Some(level));
    tokenizer
}

/// What the post-processor puts before and after a text.
fn frame(tokenizer: &tokenizers::Tokenizer) -> Result<[Vec<i32>; 2]> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
    let framed = tokenizer.post_process(text, None, true).map_err(failure)?;
    let mut sides = framed.get_ids().split(|&id| id == TEXT);
    Ok([(); 2].map(|()| sides.next().into_iter().flatten().map(|&id| id as i32).collect()))
}

/// No token of GPT-2's own kind spans a place where white space follows a word. An added token
/// may, and another pre-tokenizer may also treat the start of a text apart.
fn cut_context(tokenizer: &tokenizers::Tokenizer) -> Option<usize> {
    let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder().values();
    let spanning = added.filter(|it| it.rstrip || it.content.contains(char::is_whitespace));
    let longest = spanning.map(|token| token.content.len()).max();
    let is_plain = tokenizer.get_normalizer().is_none()
        && matches!(
            tokenizer.get_pre_tokenizer(),
            Some(PreTokenizerWrapper::ByteLevel(it)) if it.use_regex && !it.add_prefix_space
        );
    (!is_plain || longest.is_some()).then(|| CUT_CONTEXT + longest.unwrap_or(0))
}

fn failure(cause: tokenizers::Error) -> Error {
    Error::Setting(format!("the tokenizer failed: {cause}"))
}

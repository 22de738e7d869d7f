//! Between text and tokens.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::BPE;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::tokenizer::step_decode_stream;

use super::read_text;
use crate::storage::check_file;
use crate::{Error, Result};

const END_OF_TEXT: &str = "<|endoftext|>";
/// Several times the largest tokenizers there are.
const MAX_FILE_BYTES: u64 = 128 << 20;

/// A Hugging Face tokenizer. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    vocabulary: usize,
    /// Whether it is [`Tokenizer::bytes`], which needs no tables to encode.
    is_bytes: bool,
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
        Self { inner: byte_level(model).into(), vocabulary: 256, is_bytes: true }
    }

    /// Opens the `tokenizer.json` in `folder`, or else GPT-2's `vocab.json` and `merges.txt`.
    /// `None` if there is neither.
    pub fn open(folder: impl AsRef<Path>) -> Result<Option<Self>> {
        let [whole, vocabulary, merges] =
            ["tokenizer.json", "vocab.json", "merges.txt"].map(|name| folder.as_ref().join(name));
        let (path, opened) = if whole.exists() {
            check_size(&whole)?;
            let text = read_text(&whole).map_err(|cause| Error::file(&whole, cause))?;
            (&whole, text.parse::<tokenizers::Tokenizer>())
        } else if vocabulary.exists() {
            check_size(&vocabulary).and(check_size(&merges))?;
            let model = BPE::from_file(&vocabulary.to_string_lossy(), &merges.to_string_lossy());
            (&vocabulary, model.build().map(byte_level))
        } else {
            return Ok(None);
        };
        let refuse = |cause| Error::file(path, format!("it is no usable tokenizer: {cause}"));
        let mut inner = opened.map_err(refuse)?;
        inner.with_padding(None).with_truncation(None).map_err(refuse)?;
        let vocabulary = inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        let tokenizer = Self { inner: inner.into(), vocabulary, is_bytes: false };
        let is_bytes = vocabulary == 256 && tokenizer.files() == Self::bytes().files();
        Ok(Some(Self { is_bytes, ..tokenizer }))
    }

    /// One more than the highest token.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The token `<|endoftext|>`, if there is one.
    pub fn end_of_text(&self) -> Option<i32> {
        self.inner.token_to_id(END_OF_TEXT).map(|id| id as i32)
    }

    /// The tokens of `text`, with none added before or after.
    pub fn encode(&self, text: &str) -> Result<Vec<i32>> {
        self.encode_pieces(&[text])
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

    /// The names and contents of the files from which transformers loads this tokenizer.
    pub fn files(&self) -> Vec<(&'static str, String)> {
        let tokenizer = self.inner.to_string(false).expect("a tokenizer is plain data");
        // GPT-2's own class would add an end-of-text token where there is none.
        let mut config = json!({
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": false,
        });
        if self.end_of_text().is_some() {
            for role in ["bos_token", "eos_token", "unk_token"] {
                config[role] = Value::from(END_OF_TEXT);
            }
        }
        vec![("tokenizer.json", tokenizer), ("tokenizer_config.json", format!("{config:#}\n"))]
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
fn byte_level(model: BPE) -> tokenizers::Tokenizer {
    let mut tokenizer = tokenizers::Tokenizer::new(model);
    let level = ByteLevel::default().add_prefix_space(false);
    tokenizer.with_pre_tokenizer(Some(level)).with_decoder(Some(level));
    if tokenizer.token_to_id(END_OF_TEXT).is_some() {
        tokenizer.add_special_tokens(&[AddedToken::from(END_OF_TEXT, true)]);
    }
    tokenizer
}

fn check_size(path: &Path) -> Result<()> {
    match check_file(path).map_err(|cause| Error::file(path, cause))? {
        ..=MAX_FILE_BYTES => Ok(()),
        _ => Err(Error::file(path, format!("it is past the limit of {} MB", MAX_FILE_BYTES >> 20))),
    }
}

fn failure(cause: tokenizers::Error) -> Error {
    Error::Setting(format!("the tokenizer failed: {cause}"))
}

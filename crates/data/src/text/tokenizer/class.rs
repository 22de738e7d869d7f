//! transformers' classes of tokenizers.
//!
//! Since its version 5, a model's own class keeps only the vocabulary, the merges and the post-processor of
//! a `tokenizer.json`, and splits and joins text in its own way.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::decoders::wordpiece::WordPiece;
use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::{DecoderWrapper, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

use super::json::Json;
use super::{END_OF_TEXT, VERSION_KEY, byte_level};
use crate::Result;

/// The classes that take a `tokenizer.json` as it is, without the ending `Fast`.
const GENERIC: [&str; 4] =
    ["PreTrainedTokenizer", "TokenizersBackend", "PythonBackend", "BloomTokenizer"];
pub(super) const AS_IT_IS: &str = "to take tokenizer.json as it is, set `tokenizer_class` to \
                                   \"PreTrainedTokenizerFast\" in tokenizer_config.json";
/// The pieces within which Qwen2 merges bytes.
const QWEN2_PIECES: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Generic,
    Gpt2,
    Llama,
    Qwen2,
    Bert,
    Roberta,
}

/// The keys of `tokenizer_config.json` that some class heeds.
#[derive(Clone, Copy)]
pub(super) struct Options<'a> {
    prefix_space: Option<bool>,
    is_legacy: bool,
    normalizer: BertNormalizer,
    unknown: Option<&'a str>,
}

impl<'a> Options<'a> {
    /// `unknown` is the token for what the vocabulary cannot spell.
    pub fn new(config: &Json, unknown: Option<&'a str>) -> Result<Self> {
        let is_on = |key| config.field(key).map(|flag| flag.unwrap_or(true));
        let (chinese, lowers) = (is_on("tokenize_chinese_chars")?, is_on("do_lower_case")?);
        Ok(Self {
            prefix_space: config.field("add_prefix_space")?,
            is_legacy: config.flag("legacy")?,
            normalizer: BertNormalizer::new(true, chinese, config.field("strip_accents")?, lowers),
            unknown,
        })
    }
}

impl Class {
    /// The one that `AutoTokenizer` takes for a `config` of the tokenizer and one of the `model`. `whole` is
    /// the `tokenizer.json`, if there is one.
    pub fn of(config: &Json, model: &Json, whole: Option<&Tokenizer>) -> Result<Self> {
        let named = match Self::named_in(config)? {
            None => Self::named_in(model)?,
            named => named,
        };
        let steps = whole.map_or(&[][..], pre_tokenizers);
        let is_on_bytes = steps.iter().any(|it| matches!(it, PreTokenizerWrapper::ByteLevel(_)));
        Ok(match (model.value["model_type"].as_str(), named) {
            // A run has stored its tokenizer as it was used.
            _ if whole.is_some() && config.value.get(VERSION_KEY).is_some() => {
                named.unwrap_or(Self::Generic)
            }
            (Some("qwen2"), _) | (Some("qwen3"), None) | (_, Some(Self::Qwen2)) => Self::Qwen2,
            (Some("gpt2"), None) => Self::Gpt2,
            (Some("bert" | "distilbert"), None) | (_, Some(Self::Bert)) => Self::Bert,
            (Some("roberta"), None) | (_, Some(Self::Roberta)) => Self::Roberta,
            _ if whole.is_none() => Self::Gpt2,
            (Some("mistral"), _) => Self::Generic,
            (_, Some(Self::Llama)) if is_on_bytes => Self::Generic,
            _ => named.unwrap_or(Self::Generic),
        })
    }

    fn named_in(file: &Json) -> Result<Option<Self>> {
        let Some(name) = file.field::<&str>("tokenizer_class")? else { return Ok(None) };
        Ok(Some(match name.trim_end_matches("Fast") {
            "GPT2Tokenizer" => Self::Gpt2,
            "LlamaTokenizer" => Self::Llama,
            "Qwen2Tokenizer" => Self::Qwen2,
            "BertTokenizer" | "DistilBertTokenizer" => Self::Bert,
            "RobertaTokenizer" => Self::Roberta,
            name if GENERIC.contains(&name) => Self::Generic,
            name => {
                let cause = format!("`tokenizer_class` is {name:?}, which is not supported");
                return Err(file.error(format!("{cause}; {AS_IT_IS}")));
            }
        }))
    }

    /// The token that has `role` where no file names one.
    pub fn usual_token(self, role: &str) -> Option<&'static str> {
        match (self, role) {
            (Self::Gpt2, "bos_token" | "eos_token" | "unk_token")
            | (Self::Qwen2, "eos_token" | "unk_token" | "pad_token") => Some(END_OF_TEXT),
            (Self::Llama | Self::Roberta, "bos_token") | (Self::Roberta, "cls_token") => {
                Some("<s>")
            }
            (Self::Llama | Self::Roberta, "eos_token") | (Self::Roberta, "sep_token") => {
                Some("</s>")
            }
            (Self::Llama | Self::Roberta, "unk_token") => Some("<unk>"),
            (Self::Roberta, "pad_token") => Some("<pad>"),
            (Self::Roberta, "mask_token") => Some("<mask>"),
            (Self::Bert, "unk_token") => Some("[UNK]"),
            (Self::Bert, "sep_token") => Some("[SEP]"),
            (Self::Bert, "pad_token") => Some("[PAD]"),
            (Self::Bert, "cls_token") => Some("[CLS]"),
            (Self::Bert, "mask_token") => Some("[MASK]"),
            _ => None,
        }
    }

    /// What it makes of the `stored` tokenizer. The error names a part of the file that does not suit the class.
    pub fn rebuild(self, stored: Tokenizer, options: Options) -> Result<Tokenizer, &'static str> {
        let Options { prefix_space, is_legacy, .. } = options;
        let mut tokenizer = match self {
            Self::Generic => return Ok(stored),
            Self::Bert => bert(&stored, options)?,
            Self::Gpt2 | Self::Roberta => {
                let model = merges_of(&stored, false)?;
                check_splits_as_gpt2(&stored)?;
                byte_level(model, prefix_space.unwrap_or(false))
            }
            Self::Qwen2 => qwen2(merges_of(&stored, false)?, prefix_space.unwrap_or(false)),
            Self::Llama => {
                llama(merges_of(&stored, true)?, prefix_space.unwrap_or(true), is_legacy)
            }
        };
        tokenizer.with_post_processor(stored.get_post_processor().cloned());
        Ok(tokenizer)
    }
}

fn pre_tokenizers(tokenizer: &Tokenizer) -> &[PreTokenizerWrapper] {
    match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
        step => step.map_or(&[], std::slice::from_ref),
    }
}

/// With `spells_bytes`, a character that has no token becomes one for each of its bytes.
fn merges_of(stored: &Tokenizer, spells_bytes: bool) -> Result<BPE, &'static str> {
    let is_empty = |affix: &Option<String>| affix.as_ref().is_none_or(String::is_empty);
    let ModelWrapper::BPE(model) = stored.get_model() else { return Err("model") };
    let has_affix =
        !is_empty(&model.continuing_subword_prefix) || !is_empty(&model.end_of_word_suffix);
    if has_affix || model.ignore_merges {
        return Err("model");
    }
    let mut model = model.clone();
    (model.dropout, model.unk_token, model.byte_fallback) = (None, None, spells_bytes);
    Ok(model)
}

/// If the class drops a part which earlier versions of transformers used, the file has two meanings. SmolLM
/// sets digits apart first, which changes only how white space before one is split.
fn check_splits_as_gpt2(stored: &Tokenizer) -> Result<(), &'static str> {
    use PreTokenizerWrapper::{ByteLevel, Digits};
    match stored.get_normalizer() {
        None => {}
        Some(NormalizerWrapper::Sequence(steps)) if steps.as_ref().is_empty() => {}
        Some(_) => return Err("normalizer"),
    }
    match pre_tokenizers(stored) {
        [ByteLevel(it)] if it.use_regex => Ok(()),
        [Digits(_), ByteLevel(it)] if it.use_regex && !joins_digits(stored) => Ok(()),
        _ => Err("pre_tokenizer"),
    }
}

/// Whether a token of the model has a digit and anything else.
fn joins_digits(stored: &Tokenizer) -> bool {
    let added = stored.get_added_vocabulary().get_vocab();
    let joins = |token: &String| token.len() > 1 && token.contains(|it: char| it.is_ascii_digit());
    stored.get_vocab(false).keys().any(|token| joins(token) && !added.contains_key(token))
}

fn bert(stored: &Tokenizer, options: Options) -> Result<Tokenizer, &'static str> {
    let ModelWrapper::WordPiece(model) = stored.get_model() else { return Err("model") };
    let mut model = model.clone();
    model.unk_token = options.unknown.ok_or("unk_token")?.into();
    (model.continuing_subword_prefix, model.max_input_chars_per_word) = ("##".into(), 100);
    let mut tokenizer = Tokenizer::new(model);
    tokenizer.with_normalizer(Some(options.normalizer)).with_pre_tokenizer(Some(BertPreTokenizer));
    tokenizer.with_decoder(Some(WordPiece::default()));
    Ok(tokenizer)
}

fn qwen2(model: BPE, prefix_space: bool) -> Tokenizer {
    let pieces = json!({
        "type": "Split", "pattern": { "Regex": QWEN2_PIECES }, "behavior": "Isolated", "invert": false,
    });
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true, "use_regex": false,
    });
    let steps = json!({ "type": "Sequence", "pretokenizers": [pieces, bytes] });
    let mut tokenizer = byte_level(model, prefix_space);
    tokenizer.with_normalizer(part::<NormalizerWrapper>(json!({ "type": "NFC" })));
    tokenizer.with_pre_tokenizer(part::<PreTokenizerWrapper>(steps));
    tokenizer
}

/// SentencePiece's way, in which a mark stands for each space.
fn llama(model: BPE, prefix_space: bool, is_legacy: bool) -> Tokenizer {
    let marked_starts = match (prefix_space, is_legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    let marks = json!({
        "type": "Metaspace", "replacement": "▁", "prepend_scheme": marked_starts, "split": false,
    });
    let decoders = json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": usize::from(prefix_space), "stop": 0 },
    ]});
    let mut tokenizer = Tokenizer::new(model);
    tokenizer.with_pre_tokenizer(part::<PreTokenizerWrapper>(marks));
    tokenizer.with_decoder(part::<DecoderWrapper>(decoders));
    tokenizer
}

/// A part of a tokenizer, from its form in `tokenizer.json`.
fn part<T: DeserializeOwned>(stored: Value) -> Option<T> {
    Some(serde_json::from_str(&stored.to_string()).expect("the part is well formed"))
}

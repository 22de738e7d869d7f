//! A tokenizer as transformers' `AutoTokenizer` puts it together from the files of a model.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Value, json};
use tokenizers::ModelWrapper;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};

use super::added::{Special, add_tokens, listed_tokens};
use super::class::{AS_IT_IS, Class, Options};
use super::json::{Json, read};
use super::{CHAT_TEMPLATE, END_OF_TEXT, Settings, VERSION, VERSION_KEY, byte_level};
use crate::{Error, Result};

/// Keys of `tokenizer_config.json` that ask for other code, other files or altered text.
const UNSUPPORTED: [&str; 5] = [
    "auto_map",
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
    "fast_tokenizer_files",
    "fix_mistral_regex",
    "init_inputs",
];

/// `None` if `folder` has neither a `tokenizer.json` nor a vocabulary.
pub(super) fn open(folder: &Path) -> Result<Option<(tokenizers::Tokenizer, Settings)>> {
    let [whole, vocabulary, pieces] =
        ["tokenizer.json", "vocab.json", "vocab.txt"].map(|it| folder.join(it));
    let is_whole = whole.exists();
    let stored = if is_whole {
        read(&whole)?.parse().map_err(|cause| unusable(&whole, cause))?
    } else if vocabulary.exists() {
        byte_level(read_bpe(&vocabulary, &folder.join("merges.txt"))?, false)
    } else if pieces.exists() {
        tokenizers::Tokenizer::new(read_word_pieces(&pieces)?)
    } else {
        return Ok(None);
    };
    let model = Json::open(folder.join("config.json"))?;
    let config = Json::open(folder.join("tokenizer_config.json"))?;
    let class = Class::of(&config, &model, is_whole.then_some(&stored))?;
    check_supported(&config, &stored)?;

    let (added, roles) = listed_tokens(folder, &config, &stored)?;
    let special = Special::new(&config, &roles, class)?;
    let rebuilt = class.rebuild(stored, Options::new(&config, special.role("unk_token"))?);
    let mut tokenizer = rebuilt.map_err(|part| {
        Error::file(&whole, format!("its `{part}` is not that of its class; {AS_IT_IS}"))
    })?;
    let version = if class == Class::Generic { version(&config, &model)? } else { VERSION };
    if version > 1 {
        add_tokens(&mut tokenizer, added, &special);
    }
    tokenizer.set_encode_special_tokens(config.flag("split_special_tokens")?);
    tokenizer.with_padding(None).with_truncation(None).map_err(|cause| unusable(&whole, cause))?;

    let frame = match class {
        Class::Bert | Class::Roberta => ["cls_token", "sep_token"].map(|role| special.role(role)),
        // With a `tokenizer.json`, its post-processor decides instead.
        _ => [("add_bos_token", "bos_token"), ("add_eos_token", "eos_token")].map(|(key, role)| {
            special.role(role).filter(|_| !is_whole && config.value[key] == true)
        }),
    };
    if frame != [None, None] {
        let template = template(&tokenizer, frame);
        tokenizer.with_post_processor(Some(template.map_err(|cause| config.error(cause))?));
    }

    // GPT-2's class adds its token even where the model has no place for it.
    let known = model.value["vocab_size"].as_u64().unwrap_or(u64::MAX);
    let ends = special.role("eos_token").into_iter().chain([END_OF_TEXT]);
    let end = ends.filter_map(|it| tokenizer.token_to_id(it)).find(|&id| u64::from(id) < known);
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let is_known = |token: &String| added.get(token).is_some_and(|&id| u64::from(id) < known);
    let roles = special.roles().filter(|it| is_known(it.1)).map(|it| (it.0.clone(), it.1.clone()));
    let settings = Settings {
        end,
        version,
        roles: roles.collect(),
        // A tokenizer with no limit has a huge one.
        longest: config.field("model_max_length").unwrap_or_default(),
        chat_template: chat_template(folder, &config)?,
    };
    Ok(Some((tokenizer, settings)))
}

/// Its source, and the file that has it. Of several templates, it is the one named `default`.
fn chat_template(folder: &Path, config: &Json) -> Result<Option<(Arc<str>, PathBuf)>> {
    let file = folder.join(CHAT_TEMPLATE);
    if file.exists() {
        return Ok(Some((read(&file)?.into(), file)));
    }
    let stored = &config.value["chat_template"];
    let default = stored.as_array().into_iter().flatten().find(|it| it["name"] == "default");
    let source = default.map_or(stored, |it| &it["template"]).as_str();
    Ok(source.map(|source| (source.into(), config.path.clone())))
}

/// The version with which a run stored its tokenizer. Any other folder counts as the newest.
fn version(config: &Json, model: &Json) -> Result<u32> {
    match config.field(VERSION_KEY)? {
        Some(version @ 1..=VERSION) => Ok(version),
        Some(version) => Err(config.error(format!("it has version {version}; update shardwise"))),
        // Version 1 is written only in the run's `config.json`.
        None if model.value.get(VERSION_KEY).is_some() && config.value.is_object() => Ok(1),
        None => Ok(VERSION),
    }
}

fn check_supported(config: &Json, tokenizer: &tokenizers::Tokenizer) -> Result<()> {
    // transformers cleans up text after any model but BPE. That of word pieces is only ever read.
    let stays = matches!(tokenizer.get_model(), ModelWrapper::BPE(_) | ModelWrapper::WordPiece(_));
    let mut keys =
        UNSUPPORTED.into_iter().chain((!stays).then_some("clean_up_tokenization_spaces"));
    let unset = [Value::Null, json!(false), json!([]), json!({})];
    match keys.find(|&key| !unset.contains(&config.value[key])) {
        Some(key) => Err(config.error(format!("it sets `{key}`, which is not supported"))),
        None => Ok(()),
    }
}

/// A post-processor that puts the tokens of `frame` before and after a text.
fn template(
    tokenizer: &tokenizers::Tokenizer,
    frame: [Option<&str>; 2],
) -> tokenizers::Result<TemplateProcessing> {
    // A template would take a token's own text for its syntax, so it calls them by other names.
    let (mut pieces, mut tokens) = (vec!["$A"], Vec::new());
    for ((name, place), content) in
        [("eos", 1), ("bos", 0)].into_iter().zip(frame.into_iter().rev())
    {
        if let Some((content, id)) = content.and_then(|it| Some((it, tokenizer.token_to_id(it)?))) {
            pieces.insert(place, name);
            tokens.push(SpecialToken::new(name.into(), vec![id], vec![content.into()])?);
        }
    }
    Ok(TemplateProcessing::builder().try_single(pieces)?.special_tokens(tokens).build()?)
}

/// GPT-2's two files.
fn read_bpe(vocabulary: &Path, merges: &Path) -> Result<BPE> {
    let tokens = serde_json::from_str::<Vocab>(&read(vocabulary)?);
    let tokens = tokens.map_err(|cause| unusable(vocabulary, cause))?;
    let text = read(merges)?;
    let lines = text.lines().map(str::trim_ascii).zip(1..);
    let pairs = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with("#version"));
    let pairs = pairs.map(|(line, number)| match line.split_once(' ') {
        Some((first, second)) => Ok((first.to_owned(), second.to_owned())),
        None => Err(unusable(merges, format!("line {number} is not two tokens"))),
    });
    let model = BPE::builder().vocab_and_merges(tokens, pairs.collect::<Result<_>>()?);
    model.build().map_err(|cause| unusable(merges, cause))
}

/// BERT's file, which has a token on each line.
fn read_word_pieces(path: &Path) -> Result<WordPiece> {
    let tokens: Vocab = read(path)?.split_terminator('\n').map(String::from).zip(0..).collect();
    WordPiece::builder().vocab(tokens).build().map_err(|cause| unusable(path, cause))
}

fn unusable(path: &Path, cause: impl Display) -> Error {
    Error::file(path, format!("it is no usable tokenizer: {cause}"))
}

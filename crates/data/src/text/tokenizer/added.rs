//! The tokens that a model's files add to its vocabulary.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::class::Class;
use super::json::Json;
use crate::Result;

/// The roles of special tokens, in the order in which new ones get their ids.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The old and the new name for special tokens that have no role.
const EXTRAS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

/// The tokens that were added to the vocabulary, by their ids, and `special_tokens_map.json`. A
/// config that lists the tokens itself replaces both of the older files.
pub(super) fn listed_tokens(
    folder: &Path,
    config: &Json,
    stored: &tokenizers::Tokenizer,
) -> Result<(BTreeMap<u32, AddedToken>, Json)> {
    const KEY: &str = "added_tokens_decoder";
    let roles = folder.join("special_tokens_map.json");
    if let Some(listed) = config.field::<Map<_, _>>(KEY)? {
        let entry = |(id, token): (&String, &Value)| {
            let id = id.parse().map_err(|_| config.error(format!("`{KEY}`: {id:?} is no id")))?;
            Ok((id, read_token(config, KEY, token, false)?))
        };
        let added = listed.iter().map(entry).collect::<Result<_>>()?;
        return Ok((added, Json { path: roles, value: Value::Null }));
    }
    let file = Json::open(folder.join("added_tokens.json"))?;
    let mut added = BTreeMap::new();
    for content in file.value.as_object().into_iter().flat_map(Map::keys) {
        let id =
            file.field(content)?.ok_or_else(|| file.error(format!("{content:?} has no id")))?;
        added.insert(id, AddedToken::from(content, false));
    }
    added.extend(stored.get_added_tokens_decoder());
    Ok((added, Json::open(roles)?))
}

/// The special tokens, each with the key that names it.
pub(super) struct Special(Vec<(String, AddedToken)>);

impl Special {
    /// `roles` overrides `config`.
    pub fn new(config: &Json, roles: &Json, class: Class) -> Result<Self> {
        let keys =
            [config, roles].map(|file| file.value.as_object().into_iter().flat_map(Map::keys));
        let other_roles = keys.into_iter().flatten().map(String::as_str);
        let other_roles = other_roles.filter(|key| key.ends_with("_token") && !ROLES.contains(key));
        let mut tokens = Vec::new();
        for key in ROLES.into_iter().chain(other_roles) {
            let given = [roles, config].into_iter().find_map(|it| Some((it, it.value.get(key)?)));
            let token = match given {
                // `add_bos_token` is a switch, though its name ends as a role's does.
                Some((_, Value::Null | Value::Bool(_))) => continue,
                Some((file, token)) => read_token(file, key, token, true)?,
                None => match class.usual_token(key) {
                    Some(usual) => AddedToken::from(usual, true),
                    None => continue,
                },
            };
            tokens.push((key.to_owned(), token));
        }
        for (file, key) in [config, roles].into_iter().flat_map(|it| EXTRAS.map(|key| (it, key))) {
            let listed = match &file.value[key] {
                Value::Object(named) => named.values().cloned().collect(),
                _ => file.field::<Vec<Value>>(key)?.unwrap_or_default(),
            };
            for token in listed {
                tokens.push((key.to_owned(), read_token(file, key, &token, true)?));
            }
        }
        Ok(Self(tokens))
    }

    /// Each role with its token.
    pub fn roles(&self) -> impl Iterator<Item = (&String, &String)> {
        let roles = self.0.iter().filter(|(key, _)| !EXTRAS.contains(&&key[..]));
        roles.map(|(key, token)| (key, &token.content))
    }

    pub fn role(&self, role: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == role).map(|(_, token)| &token.content[..])
    }
}

/// As in transformers, the ids in the files only give the order. A new token gets the next free id.
pub(super) fn add_tokens(
    tokenizer: &mut tokenizers::Tokenizer,
    added: BTreeMap<u32, AddedToken>,
    Special(special): &Special,
) {
    let is_special: HashSet<_> = special.iter().map(|(_, token)| &token.content).collect();
    let mut tokens: Vec<_> = added.into_values().collect();
    let mut listed: HashSet<_> =
        tokenizer.get_added_vocabulary().get_vocab().keys().cloned().collect();
    for token in &mut tokens {
        token.special |= is_special.contains(&token.content);
        listed.insert(token.content.clone());
    }
    let unlisted = special.iter().filter(|(_, token)| listed.insert(token.content.clone()));
    tokens.extend(unlisted.map(|(_, token)| token.clone().special(true)));
    tokenizer.add_tokens(&tokens);
}

/// A token under `key`, given as its text or with its settings.
fn read_token(file: &Json, key: &str, token: &Value, is_special: bool) -> Result<AddedToken> {
    let content = token.as_str().or(token["content"].as_str());
    let content = content.ok_or_else(|| file.error(format!("`{key}`: {token} is no token")))?;
    let flag = |name: &str, usual| token[name].as_bool().unwrap_or(usual);
    let is_special = is_special || flag("special", false);
    Ok(AddedToken::from(content, is_special)
        .single_word(flag("single_word", false))
        .lstrip(flag("lstrip", false))
        .rstrip(flag("rstrip", false))
        .normalized(flag("normalized", !is_special)))
}

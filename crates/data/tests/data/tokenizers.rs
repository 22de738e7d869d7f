//! The files beside a tokenizer. The tests of the command line hold them to transformers itself.

use serde_json::{Value, json};
use shardwise_data::text::Tokenizer;

use crate::support::write;

/// A GPT-2's tokenizer of five tokens, with `files` beside it.
fn open(files: &[(&str, Value)]) -> Result<Tokenizer, String> {
    let folder = tempfile::tempdir().unwrap();
    let vocabulary = json!({ "h": 0, "i": 1, "Ġ": 2, "hi": 3, "<|endoftext|>": 4 });
    let usual = [("vocab.json", vocabulary), ("config.json", json!({ "model_type": "gpt2" }))];
    // As Notepad may save them.
    write(folder.path().join("merges.txt"), "\u{feff}#version: 0.2\r\nh i \r\n \r\n");
    for (name, content) in usual.iter().chain(files) {
        write(folder.path().join(name), format!("\u{feff}{content}\r\n"));
    }
    Tokenizer::open(folder.path()).map(Option::unwrap).map_err(|error| error.to_string())
}

fn stored(tokenizer: &Tokenizer) -> Vec<(&'static str, Value)> {
    let parse = |(name, text): (_, String)| (name, serde_json::from_str(&text).unwrap());
    tokenizer.files().into_iter().map(parse).collect()
}

#[test]
fn added_tokens_and_settings_apply_and_are_stored() {
    let config = json!({ "eos_token": "<end>", "add_bos_token": true, "add_prefix_space": true });
    let files = [("added_tokens.json", json!({ "<sep>": 5 })), ("tokenizer_config.json", config)];
    let first = open(&files).unwrap();
    for tokenizer in [open(&stored(&first)).unwrap(), first] {
        assert_eq!(tokenizer.encode("hi<sep><end>").unwrap(), [2, 3, 5, 6]);
        assert_eq!((tokenizer.frame(), tokenizer.end_of_text()), ([&[4][..], &[]], Some(6)));
    }
}

#[test]
fn a_run_of_the_first_release_keeps_its_tokens() {
    let framed = open(&[("tokenizer_config.json", json!({ "add_bos_token": true }))]).unwrap();
    let mut files = stored(&framed);
    files[1].1.as_object_mut().unwrap().remove("shardwise_format").unwrap();
    assert_eq!(open(&files).unwrap().frame()[0], [4]);
    files.push(("config.json", json!({ "model_type": "gpt2", "shardwise_format": 1 })));
    let first = open(&files).unwrap();
    for tokenizer in [open(&stored(&first)).unwrap(), first] {
        assert!(tokenizer.frame()[0].is_empty());
    }
}

#[test]
fn a_text_does_not_end_with_a_token_that_the_model_lacks() {
    let files = [("config.json", json!({ "vocab_size": 4 }))];
    assert_eq!(open(&files).unwrap().end_of_text(), None);
}

#[test]
fn what_cannot_be_followed_is_refused_by_name() {
    const CONFIG: &str = "tokenizer_config.json";
    for (file, content, cause) in [
        (CONFIG, json!({ "tokenizer_class": "XLNetTokenizer" }), "XLNetTokenizer"),
        ("config.json", json!({ "tokenizer_class": "T5Tokenizer" }), "T5Tokenizer"),
        (CONFIG, json!({ "auto_map": { "AutoTokenizer": ["own.Code", null] } }), "auto_map"),
        (CONFIG, json!({ "add_prefix_space": "yes" }), "add_prefix_space"),
        (CONFIG, json!({ "added_tokens_decoder": { "five": "<sep>" } }), "\"five\" is no id"),
        (CONFIG, json!([]), "no JSON object"),
        ("special_tokens_map.json", json!({ "pad_token": 5 }), "pad_token"),
        ("added_tokens.json", json!({ "<sep>": null }), "has no id"),
        ("added_tokens.json", json!({ "<sep>": -1 }), "<sep>"),
    ] {
        let message = open(&[(file, content)]).unwrap_err();
        assert!(message.contains(file) && message.contains(cause), "{message}");
    }
    let mut newer = stored(&Tokenizer::bytes());
    newer[1].1["shardwise_format"] = json!(99);
    assert!(open(&newer).unwrap_err().contains("version 99"));
}

//! Texts that each stand alone: conversations in JSON, and tables of texts with classes.

use std::path::Path;
use std::sync::OnceLock;

use shardwise::data::text::{Packing, Samples, TextTable, Tokenizer};

use super::{Target, naming, texts, write};

pub const CONVERSATIONS: Target =
    Target { name: "conversations", seeds: conversations, read: read_conversations };
pub const SENTENCES: Target = Target { name: "sentences", seeds: sentences, read: read_sentences };

fn tokenizer(folder: &Path) -> &'static Tokenizer {
    const SETTINGS: &str = r#"{"eos_token": "<end>", "chat_template":
        "{% for it in messages %}{{ it.role }}:{{ it.tool_calls }}{{ it.content }}<end>{% endfor %}"}"#;
    static TOKENIZER: OnceLock<Tokenizer> = OnceLock::new();
    TOKENIZER.get_or_init(|| {
        write(folder, "tokenizer.json", Tokenizer::bytes().files()[0].1.as_bytes());
        write(folder, "tokenizer_config.json", SETTINGS.as_bytes());
        Tokenizer::open(folder).unwrap().unwrap()
    })
}

fn conversations() -> Vec<Vec<u8>> {
    texts(&[
        r#"{"system": "é", "messages": [{"role": "user", "content": [{"text": "a"}]}, {"role": "assistant", "content": "b<end>"}]}"#,
        r#"[{"prompt": "1+1=", "completion": "2"}, {"text": "a longer document"}]"#,
        r#"{"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}], "weight": 1}, {"role": "tool", "content": {}}]}"#,
    ])
}

fn read_conversations(bytes: &[u8], folder: &Path) -> Result<(), String> {
    let path = write(folder, "samples.jsonl", bytes);
    let samples = Samples::open_jsonl(&path, tokenizer(folder), 257, Some(256));
    Packing::new(samples.map_err(|error| naming(&path, error))?, 8).unwrap().notes(16);
    Ok(())
}

fn sentences() -> Vec<Vec<u8>> {
    texts(&[
        "Reviews\n\ntext,label\n\"a fine, \"\"warm\"\"\nfilm\",good\nnot for me at all,bad\n",
        "1\t\"it opens here\n0\tcafés and more cafés\n1\tand closes here\"\n",
        ";0;1\n0;one of the best;1.0\n1;one of the worst;0\n",
    ])
}

fn read_sentences(bytes: &[u8], folder: &Path) -> Result<(), String> {
    let path = write(folder, "texts.csv", bytes);
    let _ = TextTable::open_texts(&path, None).map_err(|error| naming(&path, error));
    let read = || {
        let mut table = TextTable::open(&path, &Default::default(), None)?;
        let classes = table.classes()?;
        table.samples(tokenizer(folder), 8, &classes)
    };
    read().map(drop).map_err(|error| naming(&path, error))
}

//! Text for language models, and llm.c's token files.

use std::path::Path;
use std::sync::LazyLock;

use shardwise::data::Split;
use shardwise::data::text::{Corpus, Tokenizer};

use super::{Target, naming, write};

pub const TEXT: Target = Target { name: "text", seeds, read };

const VOCABULARY: usize = 300;
const TOKEN_FILE_HEADER: usize = 1024;

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(Tokenizer::bytes);

fn seeds() -> Vec<Vec<u8>> {
    let token_file = |fields: [u32; 3], tokens: &[u8]| {
        let mut header = fields.map(u32::to_le_bytes).concat();
        header.resize(TOKEN_FILE_HEADER, 0);
        [&header, tokens].concat()
    };
    let text = "\u{feff}Once upon a time,\r\nin 1 café\r\u{1f600}\n";
    vec![
        token_file([20_240_520, 1, 12], &[5, 1].repeat(12)),
        token_file([20_240_801, 7, 2], &[9, 0, 0, 0].repeat(2)),
        text.into(),
        text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ]
}

fn read(bytes: &[u8], folder: &Path) -> Result<(), String> {
    // The name makes it a token file even once its magic number is damaged.
    let is_tokens = bytes.len() > TOKEN_FILE_HEADER / 2 && bytes.contains(&0);
    let path = write(folder, if is_tokens { "corpus.bin" } else { "corpus.txt" }, bytes);
    let corpus = Corpus::open(&path, VOCABULARY, Some(&TOKENIZER));
    let (corpus, mut tokens) = (corpus.map_err(|error| naming(&path, error))?, Vec::new());
    for split in [Split::Train, Split::Validation] {
        let start = tokens.len();
        tokens.resize(start + corpus.tokens(split), -1);
        corpus.read(split, 0, &mut tokens[start..]).unwrap();
    }
    assert!(tokens.iter().all(|&token| (token as usize) < VOCABULARY));
    if !is_tokens {
        let text = String::from_utf8(tokens.iter().map(|&token| token as u8).collect()).unwrap();
        assert!(!text.contains(['\r', '\0']), "{text:?}");
    }
    Ok(())
}

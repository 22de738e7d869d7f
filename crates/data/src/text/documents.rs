//! Text files into tokens.

use std::path::Path;

use super::Tokenizer;
use super::tokens::Shard;
use crate::error::{Cause, fail};
use crate::storage::Bytes;
use crate::{Error, Result};

/// Text is tokenised at every start and kept in memory, which token files are not.
const MAX_TEXT_BYTES: usize = 1 << 30;
/// The tokenizer takes a hundred bytes for each byte of text, so it gets a little at a time.
const PIECE_BYTES: usize = 1 << 12;
const PIECES_AT_ONCE: usize = 32;

/// The text of a file in UTF-8, or in UTF-16 with a byte order mark, with `\n` ending its lines.
pub(crate) fn read(path: &Path) -> Result<String, Cause> {
    let bytes = Bytes::open(path)?;
    if bytes.len() > MAX_TEXT_BYTES {
        fail!("{}", too_much_text());
    }
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let line_of = |at: usize| text[..at].matches('\n').count() + 1;
    if let Some(at) = text.find('\0') {
        fail!("it is not text in UTF-8, as line {} holds a zero byte", line_of(at));
    }
    if let Some(at) = text.find(char::REPLACEMENT_CHARACTER).filter(|_| malformed) {
        fail!("line {} is not valid {}; save the file as UTF-8", line_of(at), encoding.name());
    }
    // In one copy, as this is a job's peak of memory.
    let mut plain = String::with_capacity(text.len());
    for (number, piece) in text.split('\r').enumerate() {
        let ends_line = number > 0 && !piece.starts_with('\n');
        plain.extend([if ends_line { "\n" } else { "" }, piece]);
    }
    Ok(plain)
}

fn too_much_text() -> String {
    format!(
        "there is more than {} GB of text, which is the limit; turn it into token files",
        MAX_TEXT_BYTES >> 30
    )
}

/// The tokens of texts, one after another.
pub(super) struct Documents<'a> {
    tokenizer: &'a Tokenizer,
    width: usize,
    bytes: Vec<u8>,
    text_bytes: usize,
    /// The number of tokens after each text.
    ends: Vec<usize>,
}

impl<'a> Documents<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        let width = match tokenizer.vocabulary() {
            ..=0x100 => 1,
            0x101..=0x1_0000 => 2,
            _ => 4,
        };
        Self { tokenizer, width, bytes: Vec::new(), text_bytes: 0, ends: Vec::new() }
    }

    /// Appends `text`. The end-of-text token comes between two texts, if there is one and the
    /// tokenizer puts none of its own around them.
    pub fn push(&mut self, path: &Path, text: &str) -> Result<()> {
        self.text_bytes += text.len();
        if self.text_bytes > MAX_TEXT_BYTES {
            return Err(Error::file(path, format!("with it, {}", too_much_text())));
        }
        let tokenizer = self.tokenizer;
        let [before, after] = tokenizer.frame();
        if !self.bytes.is_empty() && before.is_empty() && after.is_empty() {
            self.extend(self.tokenizer.end_of_text().as_slice());
        }
        self.extend(before);
        for pieces in pieces(text, PIECE_BYTES, tokenizer).chunks(PIECES_AT_ONCE) {
            let tokens = self.tokenizer.encode_pieces(pieces);
            self.extend(&tokens.map_err(|cause| Error::file(path, cause))?);
        }
        self.extend(after);
        self.ends.push(self.bytes.len() / self.width);
        Ok(())
    }

    pub fn into_shard(self, origin: &Path) -> Shard {
        Shard::new(origin, Bytes::new(self.bytes), self.width).with_text_ends(self.ends)
    }

    fn extend(&mut self, tokens: &[i32]) {
        for token in tokens {
            self.bytes.extend_from_slice(&token.to_le_bytes()[..self.width]);
        }
    }
}

/// The tokens of a `text` of any length.
pub(super) fn encode(text: &str, tokenizer: &Tokenizer) -> Result<Vec<i32>> {
    let pieces = pieces(text, PIECE_BYTES, tokenizer);
    let tokens = pieces.chunks(PIECES_AT_ONCE).map(|pieces| tokenizer.encode_pieces(pieces));
    Ok(tokens.collect::<Result<Vec<_>>>()?.concat())
}

/// Cuts where white space follows a word, so that the pieces give the tokens that the whole would.
fn pieces<'a>(mut text: &'a str, least_bytes: usize, tokenizer: &Tokenizer) -> Vec<&'a str> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let ends_word = |&at: &usize| {
            matches!(text.as_bytes()[at], b' ' | b'\n')
                && !text[..at].ends_with(char::is_whitespace)
        };
        let next = |&at: &usize| (at + least_bytes..text.len()).find(ends_word);
        let mut ends = std::iter::successors(next(&0), next);
        let end = ends.find(|&at| tokenizer.can_cut(text, at)).unwrap_or(text.len());
        let (piece, rest) = text.split_at(end);
        pieces.push(piece);
        text = rest;
    }
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_end_with_a_word_and_make_up_the_text() {
        assert_eq!(
            pieces("ab  cd\n\né\u{3000} f ", 1, &Tokenizer::bytes()),
            ["ab", "  cd", "\n\né\u{3000} f", " "]
        );
    }
}

//! A data set of tokens, whatever its format.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::documents::{self, Documents};
use super::tokens::{Shard, Tokens};
use super::{Tokenizer, token_file};
use crate::random::{Digest, Purpose, Random};
use crate::storage::Bytes;
use crate::walk::visit_files;
use crate::{Error, Result, Skipped, Split};

/// Opening reads this many tokens of each part. The others are checked as they are loaded.
const READ_AT_OPENING: usize = 1 << 27;
/// A file with one of these words in its path within the data set is for validation.
const VALIDATION_WORDS: [&str; 4] = ["val", "valid", "validation", "test"];
const SYNTHETIC_TOKENS: usize = 1 << 20;

/// Tokens in a training and a validation part. Clones share their data.
#[derive(Clone)]
pub struct Corpus {
    origin: PathBuf,
    train: Arc<Tokens>,
    validation: Arc<Tokens>,
    held_out: bool,
    vocabulary: usize,
    skipped: Arc<[Skipped]>,
}

impl Corpus {
    /// Opens a text file, a token file of llm.c, or a folder of either, for a model that knows
    /// `vocabulary` tokens. Only text needs the `tokenizer`.
    ///
    /// A folder has a validation part if some paths in it have the word `val`, `valid`,
    /// `validation` or `test`, and all others `train`. Otherwise the last tenth is held out.
    pub fn open(
        path: impl AsRef<Path>,
        vocabulary: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let is_folder = path.metadata().map_err(|error| Error::file(path, error))?.is_dir();
        let (mut files, mut skipped) = (Vec::new(), Vec::new());
        let has_tokens = if is_folder {
            skipped = visit_files(path, |entry| files.push(entry.path().to_owned()))?;
            keep_token_files(&mut files)
        } else {
            files.push(path.into());
            token_file::has_extension(path) || token_file::has_magic(path)
        };

        let mut read_part = |files: Vec<PathBuf>| match (has_tokens, tokenizer) {
            (true, _) => map_token_files(&files),
            (false, Some(tokenizer)) => {
                tokenise(path, &files, tokenizer, is_folder.then_some(&mut skipped))
            }
            (false, None) => Err(Error::file(
                path,
                "the model has no tokenizer, so it takes only token files; for text, put a \
                 tokenizer.json in its folder",
            )),
        };
        let (train, validation) = divide(path, files);
        let (train, validation) = (read_part(train)?, read_part(validation)?);
        if train.len() + validation.len() == 0 {
            let example = skipped.first().map(|it| format!(" ({it})")).unwrap_or_default();
            return Err(Error::file(path, format!("it holds no text and no tokens{example}")));
        }
        let corpus = Self::new(path, train, validation, vocabulary, skipped);
        corpus.train.check(READ_AT_OPENING, vocabulary)?;
        corpus.validation.check(READ_AT_OPENING, vocabulary)?;
        Ok(corpus)
    }

    /// A million tokens, each of which is one of four that can follow the one before. So a model
    /// can learn them, down to a loss of ln 4.
    pub fn synthetic(vocabulary: usize) -> Self {
        let (mut random, used) = (Random::new(Purpose::Tokens, &[]), vocabulary.clamp(1, 1024));
        let chain =
            std::iter::successors(Some(0), |last| Some((last * 5 + random.below(4)) % used));
        let bytes = chain.take(SYNTHETIC_TOKENS).flat_map(|token| (token as u16).to_le_bytes());
        let (origin, mut tokens) = (Path::new("synthetic"), Tokens::default());
        tokens.push(Shard::new(origin, Bytes::new(bytes.collect::<Vec<_>>()), 2));
        Self::new(origin, tokens, Tokens::default(), vocabulary, Vec::new())
    }

    fn new(
        origin: &Path,
        mut train: Tokens,
        mut validation: Tokens,
        vocabulary: usize,
        skipped: Vec<Skipped>,
    ) -> Self {
        let held_out = validation.len() == 0;
        if held_out {
            let (len, kept) = (train.len(), train.len() - train.len() / 10);
            (train, validation) = (train.slice(0..kept), train.slice(kept..len));
        }
        let (train, validation) = (train.into(), validation.into());
        Self {
            origin: origin.into(),
            train,
            validation,
            held_out,
            vocabulary,
            skipped: skipped.into(),
        }
    }

    /// The number of tokens in a part.
    pub fn tokens(&self, split: Split) -> usize {
        self.part(split).len()
    }

    /// The number of whole windows of `seq_len` tokens in a part. The token after a window is its
    /// last target.
    pub fn windows(&self, split: Split, seq_len: usize) -> usize {
        self.tokens(split).saturating_sub(1).checked_div(seq_len).unwrap_or(0)
    }

    /// Refuses a part that is shorter than one window.
    pub fn check_length(&self, split: Split, seq_len: usize) -> Result<()> {
        if self.windows(split, seq_len) > 0 {
            return Ok(());
        }
        let part = match (split, self.held_out) {
            (Split::Train, _) => "training part",
            (Split::Validation, true) => "held-out tenth",
            (Split::Validation, false) => "validation part",
        };
        let cause = format!(
            "it is too short: its {part} has {} tokens, and one window of {seq_len} takes {}; \
             use more text, or a lower --seq-len",
            self.tokens(split),
            seq_len.saturating_add(1)
        );
        Err(Error::file(&self.origin, cause))
    }

    /// The same data with no more than the first `tokens` of its validation part.
    pub fn with_validation_limit(&self, tokens: usize) -> Self {
        Self { validation: self.validation.slice(0..tokens).into(), ..self.clone() }
    }

    /// Fills `out` with the tokens of a part from `start` on.
    pub fn read(&self, split: Split, start: usize, out: &mut [i32]) -> Result<()> {
        if start.saturating_add(out.len()) > self.tokens(split) {
            let (wanted, len) = (out.len(), self.tokens(split));
            return Err(Error::Setting(format!(
                "{len} tokens do not hold {wanted} from {start} on"
            )));
        }
        self.part(split).read(start, out, self.vocabulary)
    }

    /// Whether the validation part was held out, because the data has none of its own.
    pub fn is_held_out(&self) -> bool {
        self.held_out
    }

    /// The files that opening left out.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// Text that changes when the tokens do. Of very many, it sees only some.
    pub fn fingerprint(&self) -> String {
        let digest = self.train.digest(READ_AT_OPENING, Digest::default());
        format!("text-1:{:016x}", self.validation.digest(READ_AT_OPENING, digest).0)
    }

    fn part(&self, split: Split) -> &Tokens {
        match split {
            Split::Train => &self.train,
            Split::Validation => &self.validation,
        }
    }
}

impl fmt::Debug for Corpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (train, validation) = (self.train.len(), self.validation.len());
        write!(f, "Corpus of {train} and {validation} tokens from {}", self.origin.display())
    }
}

/// Whether a folder is one of token files. Any text beside them is their source, and is dropped.
fn keep_token_files(files: &mut Vec<PathBuf>) -> bool {
    let has_tokens = files.iter().all(|file| token_file::has_extension(file))
        || files.iter().any(|file| token_file::has_extension(file) && token_file::has_magic(file));
    files.retain(|file| !has_tokens || token_file::has_extension(file));
    has_tokens
}

/// The files for training and for validation. A title such as `The test.txt` makes no part.
fn divide(root: &Path, files: Vec<PathBuf>) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let has_word = |file: &Path, wanted: &[&str]| {
        let name = file.strip_prefix(root).unwrap_or(file).to_string_lossy().to_lowercase();
        name.split(|c: char| !c.is_alphabetic()).any(|word| wanted.contains(&word))
    };
    let (train, others): (Vec<_>, Vec<_>) =
        files.iter().cloned().partition(|file| has_word(file, &["train", "training"]));
    let is_note = |file: &PathBuf| has_word(file, &["readme", "license", "licence"]);
    let mut others: Vec<_> = others.into_iter().filter(|file| !is_note(file)).collect();
    let divided = !train.is_empty()
        && !others.is_empty()
        && others.iter().all(|file| has_word(file, &VALIDATION_WORDS));
    if !divided {
        return (files, Vec::new());
    }
    // A test part is kept for the end, where there is a choice.
    if others.iter().any(|file| !has_word(file, &["test"])) {
        others.retain(|file| !has_word(file, &["test"]));
    }
    (train, others)
}

fn map_token_files(files: &[PathBuf]) -> Result<Tokens> {
    let mut tokens = Tokens::default();
    for file in files {
        tokens.push(token_file::open(file).map_err(|cause| Error::file(file, cause))?);
    }
    Ok(tokens)
}

/// A file that is no text goes to `skipped`, or is an error where there is no such list.
fn tokenise(
    origin: &Path,
    files: &[PathBuf],
    tokenizer: &Tokenizer,
    mut skipped: Option<&mut Vec<Skipped>>,
) -> Result<Tokens> {
    let (mut documents, mut tokens) = (Documents::new(tokenizer), Tokens::default());
    for file in files {
        match (documents::read(file), &mut skipped) {
            (Ok(text), _) => documents.push(file, &text)?,
            (Err(cause), Some(skipped)) => skipped.push(Skipped::new(file, cause)),
            (Err(cause), None) => return Err(Error::file(file, cause)),
        }
    }
    tokens.push(documents.into_shard(origin));
    Ok(tokens)
}

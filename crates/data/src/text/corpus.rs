//! A data set of tokens, whatever its format.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::documents::{self, Documents};
use super::parts::Parts;
use super::pieces::Spacing;
use super::tokens::{Shard, Tokens};
use super::{Tokenizer, token_file};
use crate::error::excerpt;
use crate::random::{Digest, Purpose, Random};
use crate::spelling::SEQ_LEN;
use crate::storage::Bytes;
use crate::walk::visit_files;
use crate::{AsSource, Error, InMemory, Result, Skipped, Source, Split};

/// Opening reads this many tokens of each part. The others are checked as they are loaded.
pub(super) const READ_AT_OPENING: usize = 1 << 27;
const SYNTHETIC_TOKENS: usize = 1 << 20;

/// Tokens in a training and a validation part. Clones share their data.
#[derive(Clone)]
pub struct Corpus {
    origin: PathBuf,
    /// The training part that the files name, or else all of them.
    pub(super) pool: Arc<Tokens>,
    pub(super) train: Arc<Tokens>,
    pub(super) validation: Arc<Tokens>,
    pub(super) held_out: bool,
    /// Whether it was tokenised, and so is in memory.
    pub(super) is_text: bool,
    pub(super) spacing: Spacing,
    vocabulary: usize,
    skipped: Arc<[Skipped]>,
    notes: Vec<String>,
}

impl Corpus {
    /// Opens a text file, a token file of llm.c or nanoGPT, a folder of either, or
    /// [tokens in memory](InMemory::Tokens), for a model that knows `vocabulary` tokens. Only text
    /// needs the `tokenizer`.
    ///
    /// A folder's validation part is the files whose paths in it have a word such as `val`, `dev`
    /// or `test`. Where there is none, the last tenth is held out.
    pub fn open(
        source: impl AsSource,
        vocabulary: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Self> {
        Self::open_by(Parts::of, source.as_source(), vocabulary, tokenizer)
    }

    /// As [`open`](Self::open), with the parts that a run of version 1 had.
    #[doc(hidden)]
    pub fn open_as_version_1(
        source: impl AsSource,
        vocabulary: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Self> {
        Self::open_by(Parts::of_version_1, source.as_source(), vocabulary, tokenizer)
    }

    fn open_by(
        divide: fn(&Path, Vec<PathBuf>) -> Parts,
        source: Source,
        vocabulary: usize,
        tokenizer: Option<&Tokenizer>,
    ) -> Result<Self> {
        let path = source.name();
        if let Source::Memory(data, name) = source {
            let InMemory::Tokens(array) = data else { return Err(data.is_not("tokens", name)) };
            let mut tokens = Tokens::default();
            tokens.push(Shard::of_array(path, array)?);
            return Self::new(path, tokens, Tokens::default(), vocabulary, Vec::new())
                .ready(tokenizer);
        }
        let is_folder = path.metadata().map_err(|error| Error::file(path, error))?.is_dir();
        let (mut files, mut skipped) = (Vec::new(), Vec::new());
        let parts = if is_folder {
            skipped = visit_files(path, |entry| files.push(entry.path().to_owned()))?;
            divide(path, files)
        } else {
            let has_tokens = token_file::has_extension(path) || token_file::has_magic(path);
            Parts { train: vec![path.into()], has_tokens, ..Parts::default() }
        };

        let mut read_part = |files: &[PathBuf]| match (parts.has_tokens, tokenizer) {
            (true, _) => map_token_files(files),
            (false, Some(tokenizer)) => {
                tokenise(path, files, tokenizer, is_folder.then_some(&mut skipped))
            }
            (false, None) => Err(Error::file(
                path,
                "the model has no tokenizer, so it takes only token files; for text, put a \
                 tokenizer.json in its folder",
            )),
        };
        let (train, validation) = (read_part(&parts.train)?, read_part(&parts.validation)?);
        if train.len() + validation.len() == 0 {
            let example = skipped.first().map(|it| format!(" ({it})")).unwrap_or_default();
            return Err(Error::file(path, format!("it holds no text and no tokens{example}")));
        }
        let mut corpus =
            Self::new(path, train, validation, vocabulary, skipped).ready(tokenizer)?;
        corpus.is_text = !parts.has_tokens;
        let roles = [(&parts.validation, "the validation part"), (&parts.unused, "a final test")];
        for (files, role) in roles.into_iter().filter(|it| !it.0.is_empty()) {
            let names = files.iter().map(|it| it.strip_prefix(path).unwrap_or(it).display());
            let names = excerpt(&Vec::from_iter(names.map(|it| it.to_string())));
            corpus.notes.push(format!("set aside by name for {role}: {names}"));
        }
        Ok(corpus)
    }

    /// Checks the first tokens, and learns which tokens are spaces.
    fn ready(mut self, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        self.train.check(READ_AT_OPENING, self.vocabulary)?;
        self.validation.check(READ_AT_OPENING, self.vocabulary)?;
        self.spacing = tokenizer.map(Spacing::of).transpose()?.unwrap_or_default();
        Ok(self)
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
        pool: Tokens,
        validation: Tokens,
        vocabulary: usize,
        skipped: Vec<Skipped>,
    ) -> Self {
        let (held_out, len) = (validation.len() == 0, pool.len());
        let kept = if held_out { len - len / 10 } else { len };
        Self {
            origin: origin.into(),
            train: pool.slice(0..kept).into(),
            validation: if held_out { pool.slice(kept..len) } else { validation }.into(),
            pool: pool.into(),
            held_out,
            is_text: false,
            spacing: Spacing::default(),
            vocabulary,
            skipped: skipped.into(),
            notes: Vec::new(),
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
            (Split::Validation, true) => "held-out part",
            (Split::Validation, false) => "validation part",
        };
        let cause = format!(
            "it is too short: its {part} has {} tokens, and one window of {seq_len} takes {}; \
             use more text, or a lower {SEQ_LEN}",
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

    /// What was made of the files' names.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Text that changes when the tokens do. Of very many, it sees only some.
    pub fn fingerprint(&self) -> String {
        let digest = self.train.digest(READ_AT_OPENING, Digest::default());
        format!("text-1:{:016x}", self.validation.digest(READ_AT_OPENING, digest).0)
    }

    pub(super) fn part(&self, split: Split) -> &Tokens {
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

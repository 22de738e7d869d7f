//! Which files of a folder are for training and which for validation, by their names.

use std::path::{Path, PathBuf};

use super::token_file;
use crate::role::Role;

/// With a part's name, these make no title.
const FILLERS: &[&str] = &["", "set", "data", "split", "part", "text", "corpus", "my", "txt", "md"];
const NOTES: &[&str] = &["readme", "license", "licence"];

/// A folder's files.
#[derive(Default)]
pub(super) struct Parts {
    pub train: Vec<PathBuf>,
    pub validation: Vec<PathBuf>,
    /// A test part, which is kept for the end where there is a choice.
    pub unused: Vec<PathBuf>,
    pub has_tokens: bool,
}

fn words(name: &str) -> impl Iterator<Item = &str> + Clone {
    name.split(|it: char| !it.is_alphabetic())
}

fn has_word(root: &Path, file: &Path, wanted: &[&str]) -> bool {
    let name = file.strip_prefix(root).unwrap_or(file).to_string_lossy().to_lowercase();
    words(&name).any(|word| wanted.contains(&word))
}

/// The outermost name in the path that has a part's word decides. `The test.txt` is a title.
fn part_of(root: &Path, file: &Path) -> Option<Role> {
    // Text needs no labels, so `predictions.txt` is a text like any other.
    let role_of = |word: &str| Role::of_word(word).filter(|&it| it != Role::Unlabelled);
    file.strip_prefix(root).unwrap_or(file).iter().find_map(|name| {
        let name = name.to_string_lossy().to_lowercase();
        let role = words(&name).filter_map(role_of).min()?;
        let is_of_a_title = |word: &str| role_of(word).is_none() && !FILLERS.contains(&word);
        (!(name.contains(' ') && words(&name).any(is_of_a_title))).then_some(role)
    })
}

impl Parts {
    /// A file that is named as a validation or a test part is never trained on.
    pub fn of(root: &Path, mut files: Vec<PathBuf>) -> Self {
        // nanoGPT's token files have no header to tell them by, and lie beside their script.
        let is_tokens = |it: &Path| part_of(root, it).is_some() || token_file::has_magic(it);
        let has_tokens = keep_token_files(&mut files, is_tokens);
        if files.iter().any(|file| part_of(root, file).is_some()) {
            files.retain(|file| part_of(root, file).is_some() || !has_word(root, file, NOTES));
        }
        let mut parts = Self { has_tokens, ..Self::default() };
        for file in files {
            match part_of(root, &file) {
                Some(role) if role.is_test() => parts.unused.push(file),
                Some(Role::Validation(_)) => parts.validation.push(file),
                _ => parts.train.push(file),
            }
        }
        if parts.validation.is_empty() {
            std::mem::swap(&mut parts.validation, &mut parts.unused);
        }
        parts
    }

    /// As the runs of version 1 read a folder, which had parts only if every file was in one.
    pub fn of_version_1(root: &Path, mut files: Vec<PathBuf>) -> Self {
        let has_tokens = keep_token_files(&mut files, token_file::has_magic);
        let (train, mut others): (Vec<_>, Vec<_>) =
            files.iter().cloned().partition(|file| has_word(root, file, &["train", "training"]));
        others.retain(|file| !has_word(root, file, NOTES));
        let is_named = |it: &PathBuf| has_word(root, it, &["val", "valid", "validation", "test"]);
        if train.is_empty() || others.is_empty() || !others.iter().all(is_named) {
            return Self { train: files, has_tokens, ..Self::default() };
        }
        if others.iter().any(|file| !has_word(root, file, &["test"])) {
            others.retain(|file| !has_word(root, file, &["test"]));
        }
        Self { train, validation: others, has_tokens, ..Self::default() }
    }
}

/// Whether a folder is one of token files. Any text beside them is their source, and is dropped.
fn keep_token_files(files: &mut Vec<PathBuf>, is_tokens: impl Fn(&Path) -> bool) -> bool {
    let has_tokens = files.iter().all(|file| token_file::has_extension(file))
        || files.iter().any(|file| token_file::has_extension(file) && is_tokens(file));
    files.retain(|file| !has_tokens || token_file::has_extension(file));
    has_tokens
}

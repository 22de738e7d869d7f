//! Which files of a folder are for training and which for validation, by their names.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::token_file;
use crate::role::Role;

/// With a part's name, these make no title.
const FILLERS: &[&str] = &["", "split", "part", "text", "corpus", "my", "txt", "md"];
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

/// The part that a file's or folder's `name` has the word of, and its other words but fillers.
fn read_name(name: &OsStr) -> Option<(Role, Vec<String>)> {
    // Text needs no labels, so `predictions.txt` is a text like any other.
    let role_of = |word: &str| Role::of_word(word).filter(|&it| it != Role::Unlabelled);
    let name = name.to_string_lossy().to_lowercase();
    let unglued = words(&name).map(|it| it.trim_end_matches("set").trim_end_matches("data"));
    let role = unglued.clone().filter_map(role_of).min()?;
    let others = unglued.filter(|it| role_of(it).is_none() && !FILLERS.contains(it));
    Some((role, others.map(String::from).collect()))
}

/// The part of each of `files`, which the outermost name in its path that has one decides. `The
/// test.txt` is a title, but `plays test.txt` beside `plays train.txt` is not.
fn parts_of(root: &Path, files: &[PathBuf]) -> Vec<Option<Role>> {
    let names = |file| Path::strip_prefix(file, root).unwrap_or(file).iter();
    let read = files.iter().flat_map(|file| names(file)).filter_map(read_name);
    let of_training: HashSet<_> = read.filter(|it| it.0 == Role::Train).map(|it| it.1).collect();
    let part = |name: &OsStr| {
        let (part, others) = read_name(name)?;
        let may_be_title = name.as_encoded_bytes().contains(&b' ')
            && !has_word(root, name.as_ref(), &["val", "validation"]);
        let has_article = others.iter().any(|it| it == "the" || it == "a");
        let has_twin = !has_article && of_training.contains(&others);
        (!may_be_title || others.is_empty() || has_twin).then_some(part)
    };
    files.iter().map(|file| names(file).find_map(part)).collect()
}

impl Parts {
    /// A file that is named as a validation or a test part is never trained on.
    pub fn of(root: &Path, mut files: Vec<PathBuf>) -> Self {
        // nanoGPT's token files have no header to tell them by, and lie beside their script.
        let is_part = |it: &Path| parts_of(root, &[it.into()])[0].is_some();
        let has_tokens =
            keep_token_files(&mut files, |it| is_part(it) || token_file::has_magic(it));
        let (named, mut parts) = (parts_of(root, &files), Self { has_tokens, ..Self::default() });
        let has_parts = named.iter().any(Option::is_some);
        for (file, part) in files.into_iter().zip(named) {
            match part {
                None if has_parts && has_word(root, &file, NOTES) => {}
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

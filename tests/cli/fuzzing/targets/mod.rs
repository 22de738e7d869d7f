//! Each parser that shardwise has of its own, with valid input for it.

mod arrays;
mod configs;
mod images;
mod othello;
mod samples;
mod strategies;
mod tables;
mod text;
mod weights;

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

pub const TARGETS: &[Target] = &[
    tables::TABLE,
    arrays::NUMPY,
    arrays::IDX,
    images::CIFAR,
    images::TIFF,
    text::TEXT,
    samples::CONVERSATIONS,
    samples::SENTENCES,
    strategies::STRATEGY,
    configs::CONFIG,
    weights::WEIGHTS,
    othello::GAMES,
    othello::OBF,
    othello::GTP,
    othello::NBOARD,
    othello::HTTP,
];

/// Stands between the parts of an input that has several, such as two files.
const BETWEEN: &[u8; 4] = b"<++>";

pub struct Target {
    pub name: &'static str,
    /// Inputs that are accepted.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Takes any bytes, and a folder of its own for files. An error is a refusal, and a panic a bug.
    pub read: fn(&[u8], &Path) -> Result<(), String>,
}

fn texts(seeds: &[&str]) -> Vec<Vec<u8>> {
    seeds.iter().map(|seed| seed.as_bytes().into()).collect()
}

/// The first part of an input, and the others if it has any.
fn split_part(bytes: &[u8]) -> (&[u8], Option<&[u8]>) {
    match bytes.windows(BETWEEN.len()).position(|window| window == BETWEEN) {
        Some(at) => (&bytes[..at], Some(&bytes[at + BETWEEN.len()..])),
        None => (bytes, None),
    }
}

fn write(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    let path = folder.join(name);
    // ext4 sends a file to the disk at once if it was overwritten.
    let _ = fs::remove_file(&path);
    fs::write(&path, bytes).unwrap();
    path
}

/// The message of `error`, which must say where the fault is.
#[track_caller]
fn naming(path: &Path, error: impl Display) -> String {
    let message = error.to_string();
    assert!(message.contains(&*path.to_string_lossy()), "no file is named in: {message}");
    message
}

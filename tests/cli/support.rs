//! A folder to run the binary in, and images to give it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use image::{GrayImage, Luma};
use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_shardwise");
pub const CLASSES: [&str; 3] = ["checks", "columns", "rows"];

/// The working directory of the commands. It starts with a data set in `data`.
pub struct Place(TempDir);

impl Place {
    pub fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        place.add_images("data/train", CLASSES, 0..15);
        place.add_images("data/val", CLASSES, 15..20);
        place
    }

    /// Noisy 8x8 patterns, one for each class, named `N.png`.
    pub fn add_images(&self, folder: &str, classes: [&str; 3], numbers: std::ops::Range<u32>) {
        for (class, name) in classes.into_iter().enumerate() {
            let folder = self.path(folder).join(name);
            fs::create_dir_all(&folder).unwrap();
            for number in numbers.clone() {
                let image = GrayImage::from_fn(8, 8, |x, y| {
                    let lit = ([x + y, x, y][class] + number) % 2;
                    let noise = (number * 64 + y * 8 + x + 1).wrapping_mul(0x9e37_79b9) >> 25;
                    Luma([(lit * 120 + noise) as u8])
                });
                image.save(folder.join(format!("{number}.png"))).unwrap();
            }
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|cause| panic!("{name}: {cause}"))
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(BINARY);
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The JSON and the messages of a command that must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> (Value, String) {
        let output = self.command(line).arg("--json").output().unwrap();
        assert!(output.status.success(), "`{line}` failed: {}", messages(&output));
        (serde_json::from_slice(&output.stdout).unwrap(), messages(&output))
    }

    /// Checks that a command ends with `code`, no result, and messages that hold each of `parts`.
    #[track_caller]
    pub fn refuses(&self, line: &str, code: i32, parts: &[&str]) -> String {
        let output = self.command(line).arg("--json").output().unwrap();
        assert_eq!(output.status.code(), Some(code), "`{line}`: {}", messages(&output));
        assert!(output.stdout.is_empty(), "`{line}` printed a result");
        assert_mentions(&messages(&output), parts);
        messages(&output)
    }

    /// The steps of the checkpoints of `run`, oldest first.
    pub fn checkpoints(&self, run: &str) -> Vec<u64> {
        let entries = fs::read_dir(self.path(run).join("checkpoint")).into_iter().flatten();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let step = |name: String| name.strip_prefix("step-")?.strip_suffix(".json")?.parse().ok();
        let mut steps: Vec<_> = names.filter_map(step).collect();
        steps.sort_unstable();
        steps
    }

    /// How far apart the weights of two runs are, as the largest difference of any value.
    pub fn distance(&self, first: &str, second: &str) -> f32 {
        let [first, second] =
            [first, second].map(|run| self.read(&format!("{run}/model.safetensors")));
        let start = 8 + u64::from_le_bytes(first[..8].try_into().unwrap()) as usize;
        assert_eq!(first[..start], second[..start], "the runs have different tensors");
        // A batch counter reads as two tiny numbers.
        let values = |file: &[u8]| {
            file[start..].as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect::<Vec<_>>()
        };
        values(&first)
            .into_iter()
            .zip(values(&second))
            .map(|(a, b)| (a - b).abs())
            .fold(0.0, f32::max)
    }

    /// Checks that two runs ended with the same weights and metrics.
    #[track_caller]
    pub fn assert_same_runs(&self, first: &str, second: &str) {
        let metrics = |run| self.text(&format!("{run}/metrics.jsonl"));
        assert_eq!(metrics(first), metrics(second));
        let weights = |run| self.read(&format!("{run}/model.safetensors"));
        assert!(weights(first) == weights(second), "the weights differ");
    }
}

pub fn messages(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into()
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no number"))
}

//! libFuzzer on the target that `FUZZ_TARGET` names, with its corpus in the working directory.
#![no_main]

#[path = "../../tests/cli/fuzzing/mutation.rs"]
mod mutation;
#[path = "../../tests/cli/fuzzing/targets/mod.rs"]
mod targets;

use std::sync::LazyLock;
use std::{env, fs, process};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use targets::{TARGETS, Target};
use tempfile::TempDir;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        let names: Vec<_> = TARGETS.iter().map(|target| target.name).collect();
        eprintln!("`{name}` is no target; choose one of {}", names.join(", "));
        process::exit(2)
    })
});
static SEEDS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| (TARGET.seeds)());
static FOLDER: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

fn plant_seeds() {
    for (number, seed) in SEEDS.iter().enumerate() {
        fs::write(format!("corpus/seed-{number}"), seed).unwrap();
    }
}

fuzz_target!(init: plant_seeds(), |bytes: &[u8]| {
    let _ = (TARGET.read)(bytes, FOLDER.path());
});

// libFuzzer's own mutations seldom write an extreme number in decimal.
fuzz_mutator!(|buffer: &mut [u8], len: usize, most: usize, seed: u32| {
    let mut random = fastrand::Rng::with_seed(seed.into());
    if random.u8(..3) > 0 {
        return fuzzer_mutate(buffer, len, most);
    }
    let mut bytes = mutation::mutate(&buffer[..len], &SEEDS, &mut random);
    bytes.truncate(most);
    buffer[..bytes.len()].copy_from_slice(&bytes);
    bytes.len()
});

//! Damaged checkpoints and moved folders lose nothing.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::keeping::place_with_noise;
use crate::running::Running;
use crate::support::{Place, assert_mentions};

/// Its best weights come early, so every later checkpoint must carry them.
const RUN: &str = "train -d noise.tsv -m mlp -e 22 -b 18 -p 1 --threads 1 --checkpoint-every 40";

fn files_of(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = PathBuf::from(path.file_name().unwrap());
        if path.is_dir() {
            files.extend(files_of(&path).into_iter().map(|(it, bytes)| (name.join(it), bytes)));
        } else {
            files.insert(name, fs::read(path).unwrap());
        }
    }
    files
}

fn copy_run(place: &Place, from: &str, to: &str) {
    fs::create_dir_all(place.path(to).join("checkpoint")).unwrap();
    for (name, bytes) in files_of(&place.path(from)) {
        fs::write(place.path(to).join(name), bytes).unwrap();
    }
}

fn flip_bit(file: &Path, random: &mut fastrand::Rng) {
    let mut bytes = fs::read(file).unwrap();
    let at = random.usize(..bytes.len());
    bytes[at] ^= 1 << random.u8(..8);
    fs::write(file, bytes).unwrap();
}

/// Leaves `run` with two checkpoints, and returns the names of the files of each.
fn interrupt(place: &Place, line: &str) -> [Vec<PathBuf>; 2] {
    Running::until(place, &format!("{line} -o run"), "step 170/").end("TERM");
    let steps: [u64; 2] = place.checkpoints("run").try_into().unwrap();
    steps.map(|step| {
        let start = format!("checkpoint/step-{step}.");
        let names = files_of(&place.path("run")).into_keys();
        names.filter(|it| it.to_str().unwrap().starts_with(&start)).collect()
    })
}

#[test]
fn a_flipped_bit_in_any_file_of_the_newest_checkpoint_costs_only_time() {
    let mut random = fastrand::Rng::with_seed(1);
    for (flags, files) in [("", 3), ("--workers 2 --sync-every 3", 5)] {
        let (place, line) = (place_with_noise(), format!("{RUN} {flags}"));
        let (summary, _) = place.run(&format!("{line} -o unbroken"));
        assert!(summary["best_step"].as_u64() < Some(160), "{summary}");
        let [_, newest] = interrupt(&place, &line);
        assert_eq!(newest.len(), files, "{newest:?}");
        let copies = ["metrics.jsonl", "model.safetensors", "model.checksum.json"];
        for (number, name) in newest.iter().cloned().chain(copies.map(PathBuf::from)).enumerate() {
            let run = format!("damaged-{number}");
            copy_run(&place, "run", &run);
            flip_bit(&place.path(&run).join(&name), &mut random);
            let (_, said) = place.run(&format!("train --resume {run}"));
            assert!(!said.contains("from scratch"), "{said}");
            if newest.contains(&name) {
                assert_mentions(&said, &[name.to_str().unwrap(), "damaged", "falls back"]);
            }
            place.assert_same_runs("unbroken", &run);
            assert_eq!(place.run(&format!("eval {run}")).0["loss"], summary["val_loss"]);
        }
    }
}

#[test]
fn with_all_checkpoints_damaged_resuming_is_refused_and_changes_nothing() {
    let (place, mut random) = (place_with_noise(), fastrand::Rng::with_seed(2));
    let [older, newest] = interrupt(&place, RUN);
    for (number, names) in older.iter().zip(newest.iter().rev()).enumerate() {
        let (run, names) = (format!("damaged-{number}"), <[_; 2]>::from(names));
        copy_run(&place, "run", &run);
        names.iter().for_each(|name| flip_bit(&place.path(&run).join(name), &mut random));
        let before = files_of(&place.path(&run));
        let said = place.refuses(&format!("train --resume {run}"), 1, &["none of its", "--model"]);
        assert_mentions(&said, &names.map(|it| it.to_str().unwrap()));
        assert!(files_of(&place.path(&run)) == before, "the run has changed");
    }
}

#[test]
fn a_changed_setting_is_named_and_not_resumed_with() {
    let place = place_with_noise();
    interrupt(&place, RUN);
    let config = place.text("run/config.json");
    fs::write(place.path("run/config.json"), config.replace("\"seed\": 0", "\"seed\": 1")).unwrap();
    place.refuses("train --resume run", 1, &["run/config.json", "`seed` was 0, and is 1"]);
}

#[test]
fn damaged_weights_of_a_finished_run_are_not_used() {
    let place = place_with_noise();
    place.run("train -d noise.tsv -e 1 -o run");
    let mut weights = place.read("run/model.safetensors");
    let last = weights.len() - 4;
    weights[last] ^= 1;
    fs::write(place.path("run/model.safetensors"), weights).unwrap();
    for line in ["eval run", "predict run noise.tsv", "train -m run -o next"] {
        place.refuses(line, 1, &["run/model.safetensors", "damaged", "run/model.checksum.json"]);
    }
    fs::remove_file(place.path("run/model.checksum.json")).unwrap();
    place.run("eval run");
}

#[test]
fn a_run_that_is_renamed_leaves_the_next_run_of_its_name_alone() {
    let place = place_with_noise();
    place.run(&format!("{RUN} -o unbroken"));
    let first = Running::until(&place, &format!("{RUN} -o run"), "step 45/");
    fs::rename(place.path("run"), place.path("renamed")).unwrap();
    place.run("train -d data -e 1 -o run");
    let second = files_of(&place.path("run"));
    let (code, said) = first.wait();
    assert_eq!(code, Some(0), "{said}");
    assert!(files_of(&place.path("run")) == second, "the second run has changed");
    place.assert_same_runs("unbroken", "renamed");
    assert!(!place.path("renamed/checkpoint").exists());
}

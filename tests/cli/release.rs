//! What the release stored opens in this build, and still means the same.
//!
//! `tests/fixtures/make.py` made the runs and recorded the release's answers.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use flate2::read::GzDecoder;
use serde_json::Value;

use crate::support::{Place, assert_mentions, number};
use crate::tensorboard;

/// Other instruction sets round differently, and training amplifies that.
const SAME_WEIGHTS: f64 = 1e-4;
const AFTER_TRAINING: f64 = 2e-3;
/// The keys that depend on the clock, the place or the transport.
const UNSTEADY: [&str; 6] = [
    "seconds",
    "seconds_waiting",
    "bytes_sent",
    "tokens_per_second",
    "peak_tokens_per_second",
    "out",
];

/// A place with the release's data in `data`, and the two runs of `case` in `interrupted` and
/// `finished`.
pub fn place_with(case: &str) -> Place {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/0.1.0");
    let place = Place::new();
    let root = place.path("").canonicalize().unwrap();
    fs::remove_dir_all(root.join("data")).unwrap();
    unpack(&stored.join("data"), &root.join("data"), &root);
    unpack(&stored.join(case), &root, &root);
    fs::copy(stored.join("strategy.toml"), root.join("strategy.toml")).unwrap();
    place
}

fn unpack(from: &Path, to: &Path, root: &Path) {
    if from.is_dir() {
        fs::create_dir_all(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            unpack(&entry.path(), &to.join(entry.file_name()), root);
        }
        return;
    }
    let (mut bytes, mut to) = (Vec::new(), to.to_owned());
    if from.extension().is_some_and(|it| it == "gz") {
        GzDecoder::new(File::open(from).unwrap()).read_to_end(&mut bytes).unwrap();
        to.set_extension("");
    } else {
        bytes = fs::read(from).unwrap();
    }
    if to.ends_with("config.json") {
        bytes = String::from_utf8(bytes).unwrap().replace("$PLACE", root.to_str().unwrap()).into();
    }
    fs::write(to, bytes).unwrap();
}

pub fn json(place: &Place, name: &str) -> Value {
    serde_json::from_slice(&place.read(name)).unwrap()
}

/// Checks all that the release said. This build may say more.
#[track_caller]
pub fn assert_agrees(now: &Value, then: &Value, tolerance: f64, what: &str) {
    match then {
        Value::Object(fields) => {
            for (key, then) in fields.iter().filter(|(key, _)| !UNSTEADY.contains(&&key[..])) {
                assert_agrees(&now[key], then, tolerance, &format!("{what}, {key}"));
            }
        }
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{what}: {now}");
            for (at, then) in items.iter().enumerate() {
                assert_agrees(&now[at], then, tolerance, &format!("{what}[{at}]"));
            }
        }
        Value::Number(_) if then.is_f64() && now.is_number() => {
            let bound = tolerance * number(then).abs().max(1.0);
            assert!((number(now) - number(then)).abs() <= bound, "{what} is {now}, and was {then}");
        }
        _ => assert_eq!(now, then, "{what}"),
    }
}

/// Asks of `run` what the release was asked of its run in `state`.
fn assert_answers(place: &Place, run: &str, state: &str, tolerance: f64) {
    for (question, then) in json(place, "answers.json")[state].as_object().unwrap() {
        let line = question.replace("RUN", run);
        assert_agrees(&place.run(&line).0, then, tolerance, &line);
    }
}

fn metrics(place: &Place, run: &str) -> Value {
    let text = place.text(&format!("{run}/metrics.jsonl"));
    text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
}

fn answers(case: &str) {
    let place = place_with(case);
    for state in ["interrupted", "finished"] {
        assert_answers(&place, state, state, SAME_WEIGHTS);
    }
    let summary = json(&place, "finished/summary.json");
    assert_agrees(&place.run("train --resume finished").0, &summary, 0.0, "the stored summary");
    let (exported, _) = place.run("export finished -o finished.onnx");
    assert_eq!(exported["bytes"], place.read("finished.onnx").len());
}

fn resumes(case: &str) {
    let place = place_with(case);
    let (summary, _) = place.run("train --resume interrupted");
    let then = json(&place, "finished/summary.json");
    assert_agrees(&summary, &then, AFTER_TRAINING, "the summary");
    let [now, then] = ["interrupted", "finished"].map(|run| metrics(&place, run));
    assert_agrees(&now, &then, AFTER_TRAINING, "metrics.jsonl");
    let curves = tensorboard::stored(&place, "interrupted");
    assert_eq!(curves, tensorboard::expected(&place, "interrupted"));
    assert_answers(&place, "interrupted", "finished", AFTER_TRAINING);
    let report = place.text("interrupted/report.html");
    assert_mentions(&report, &["finished", "<polyline"]);
    assert!(!report.contains("unfinished"));
}

/// A step at no rate to speak of moves only batch norm's statistics. So the new run must answer as
/// its parent, which it does only with the same columns, classes, tokens and scale of pixels.
fn continues(case: &str) {
    let place = place_with(case);
    for state in ["interrupted", "finished"] {
        let answers = &json(&place, "answers.json")[state];
        if answers.as_object().unwrap().is_empty() {
            place.refuses(&format!("train -m {state}"), 1, &["no weights yet"]);
            continue;
        }
        let child = format!("after-{state}");
        let line = format!("train -m {state} -o {child} --steps 1 -b 64 --lr 1e-12 --threads 1");
        let has_id = place.text(&format!("{state}/config.json")).contains("\"Id\"");
        let (summary, _) = place.run(&if has_id { line + " --inputs Id,x,y" } else { line });
        if case == "text-parts" {
            // The release trained on dev.txt and eval.txt, so they can give no true score.
            assert!(summary["val_loss"].is_null(), "{summary}");
            place.refuses(&format!("eval {child}"), 1, &["trained on all"]);
        } else {
            let (scored, _) = place.run(&format!("eval {child}"));
            assert_agrees(&scored["loss"], &summary["val_loss"], SAME_WEIGHTS, "its loss");
            assert!(number(&scored["loss"]) > 0.0);
        }
        let has_batch_norm = place.text(&format!("{state}/config.json")).contains("convnet");
        let tolerance = if has_batch_norm { 0.05 } else { SAME_WEIGHTS };
        let questions = answers.as_object().unwrap().iter();
        for (question, then) in questions.filter(|(it, _)| !it.starts_with("eval")) {
            let line = question.replace("RUN", &child);
            assert_agrees(&place.run(&line).0, then, tolerance, &line);
        }
    }
}

macro_rules! cases {
    ($($(#[$attribute:meta])* $name:ident,)*) => {$(
        $(#[$attribute])*
        mod $name {
            fn case() -> String {
                stringify!($name).replace('_', "-")
            }

            #[test]
            fn answers() {
                super::answers(&case());
            }

            #[test]
            fn resumes() {
                super::resumes(&case());
            }

            #[test]
            fn continues() {
                super::continues(&case());
            }
        }
    )*};
}

cases! {
    images,
    images_unsaved,
    deep_images,
    arrays,
    text,
    text_parts,
    table_ids,
    table_codes,
    table_noise,
    #[cfg(target_os = "linux")]
    workers,
    #[cfg(target_os = "linux")]
    workers_averaging,
}

#[test]
fn the_images_of_a_release_run_count_as_trained_on_after_a_class_joins_them() {
    let place = place_with("images");
    let data = json(&place, "finished/config.json")["dataset"]["path"].as_str().unwrap().to_owned();
    place.add_images(&data, ["one", "two", "three"], 0..20);
    let (child, said) = place.run("train -m finished --steps 1 --val-fraction 0.3");
    assert_mentions(&said, &["all of its data counts as trained on"]);
    assert_eq!(child["val_samples"], 0);
}

/// The release let a run validate on rows that its parent, with another seed, had trained on.
#[test]
fn a_continued_run_of_the_release_is_scored_and_resumed_without_its_parents_rows() {
    let place = place_with("table-noise");
    let [mut parent, mut child] =
        ["finished", "interrupted"].map(|run| json(&place, &format!("{run}/config.json")));
    let held_out = number(&json(&place, "finished/summary.json")["val_samples"]);
    parent["settings"]["seed"] = 77.into();
    let weights = place.path("finished/model.safetensors");
    child["origin"] =
        serde_json::json!({ "name": "finished", "weights": weights, "new_head": false });
    for (run, config) in [("finished", parent), ("interrupted", child)] {
        fs::write(place.path(run).join("config.json"), config.to_string()).unwrap();
    }
    let (summary, said) = place.run("train --resume interrupted");
    assert_mentions(&said, &["are not scored"]);
    assert!(number(&summary["val_samples"]) < held_out / 2.0, "{summary}");
    assert_eq!(place.run("eval interrupted").0["samples"], summary["val_samples"]);
    assert!(place.distance("interrupted", "finished") < AFTER_TRAINING as f32);
}

/// The labels are random, and the release's run has learnt those of its training rows by heart.
#[test]
fn a_continued_run_validates_on_no_row_that_the_release_trained_on() {
    let place = place_with("table-noise");
    let parent = json(&place, "finished/summary.json");
    assert!(number(&parent["train_loss"]) < 0.3 && number(&parent["val_loss"]) > 0.9);
    let (child, _) = place.run("train -m finished -o child --steps 1 --lr 1e-12 --seed 9");
    assert!(number(&child["val_loss"]) > 2f64.ln(), "better than chance: {child}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_strategy_file_splits_the_same_layers() {
    let place = place_with("workers");
    let line = "train --init data/convnet.safetensors -d data/parts --optimizer sgd --steps 3";
    place.run(&format!("{line} --threads 1 -o alone"));
    place.run(&format!("{line} --threads 1 -o split --workers 2 -s strategy.toml"));
    assert!(place.distance("alone", "split") < 1e-4);
    let layers = |name| place.text(name).split_once("[layers]").unwrap().1.to_owned();
    assert_eq!(layers("split/strategy.toml"), layers("strategy.toml"));
}

#[test]
fn an_id_among_the_inputs_is_named_and_goes_on_only_by_choice() {
    let place = place_with("table-ids");
    for line in ["eval finished", "train --resume interrupted"] {
        assert_mentions(&place.run(line).1, &["column `Id`, an id"]);
    }
    for run in ["finished", "interrupted"] {
        place.refuses(&format!("train -m {run}"), 2, &["column `Id`, an id", "--inputs"]);
    }
    place.run("train -m finished --inputs Id,x,y --steps 1 -o chosen");
    assert!(!place.run("train -m chosen --steps 1").1.contains("an id"));
}

//! Runs of Othello whose files are damaged, moved or of the release.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;

use super::engines::converse;
use super::learning::{TINY, rounds};
use crate::release::{assert_agrees, json, place_with};
use crate::running::Running;
use crate::support::{Place, assert_mentions, number};

/// Threads are in play, on a board where the net decides the moves.
const RUN: &str = "othello train --size 6 --blocks 1 --channels 8 --sims 4 --exact 4";
const COMPUTE: &str = "-b 8 --threads 3";

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        match fs::read(entry.path()) {
            Ok(bytes) => drop(all.insert(name, bytes)),
            Err(_) => {
                all.extend(contents(&entry.path()).into_iter().map(|it| (name.join(it.0), it.1)))
            }
        }
    }
    all
}

fn copy(place: &Place, from: &str, to: &str) {
    for (name, bytes) in contents(&place.path(from)) {
        let path = place.path(to).join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

fn flip_a_bit(place: &Place, name: &str, rng: &mut fastrand::Rng) {
    let mut bytes = place.read(name);
    let at = rng.usize(bytes.len() / 2..bytes.len());
    bytes[at] ^= 1 << rng.u8(..8);
    fs::write(place.path(name), bytes).unwrap();
}

/// All but the times.
#[track_caller]
fn assert_same_runs(place: &Place, first: &str, second: &str) {
    let [first, second] = [first, second].map(|run| {
        let mut rows = rounds(place, run);
        let wins = |it: &Value| (number(&it["round"]) as u64, number(&it["trial"]["wins"]) as f32);
        let curves = crate::tensorboard::stored(place, run);
        assert_eq!(curves["trial/wins"], Vec::from_iter(rows.iter().map(wins)));
        for row in &mut rows {
            (row["seconds"], row["play_seconds"]) = Default::default();
        }
        let mut files = contents(&place.path(run));
        files.retain(|name, _| {
            name.extension().is_some_and(|it| it == "safetensors" || it == "bin")
        });
        (rows, files)
    });
    assert_eq!(first.0, second.0);
    assert!(first.1.len() > 5 && first.1 == second.1, "the weights or the samples differ");
}

#[test]
fn a_flipped_bit_in_any_file_of_the_last_round_changes_nothing() {
    let (place, mut rng) = (Place::new(), fastrand::Rng::with_seed(1));
    place.run(&format!("{RUN} {COMPUTE} --games 170 -o stopped"));
    let resume =
        |run: &str| place.run(&format!("othello train --resume {run} {COMPUTE} --games 40")).1;
    copy(&place, "stopped", "unbroken");
    resume("unbroken");

    let mut names: Vec<_> = contents(&place.path("stopped")).into_keys().collect();
    let is_earlier = |it: &Path| it.starts_with("nets") || it.to_str().unwrap().contains("round-1");
    names.retain(|it| !it.ends_with(".lock") && !is_earlier(it));
    assert_eq!(names.len(), 10, "{names:?}");
    for (at, name) in names.iter().map(|it| it.to_str().unwrap()).enumerate() {
        let run = format!("run-{at}");
        copy(&place, "stopped", &run);
        flip_a_bit(&place, &format!("{run}/{name}"), &mut rng);
        let said = resume(&run);
        if name.contains("round-2") {
            assert_mentions(&said, &[name, "damaged", "checkpoint of round 1"]);
        }
        assert_same_runs(&place, "unbroken", &run);
    }
}

#[test]
fn workers_fall_back_as_far_as_the_untrained_net() {
    let (place, compute) = (Place::new(), "-b 8 --threads 2 --workers 2");
    place.run(&format!("{RUN} {compute} --games 90 -o unbroken"));
    copy(&place, "unbroken", "run");
    flip_a_bit(&place, "run/checkpoint/round-1.json", &mut fastrand::Rng::with_seed(2));
    let (_, said) = place.run(&format!("othello train --resume run {compute}"));
    assert_eq!(said.matches("damaged").count(), 1, "{said}");
    assert_same_runs(&place, "unbroken", "run");
}

#[test]
fn an_nnues_run_repeats_a_lost_round_and_goes_on_without_a_saved_net() {
    let (place, mut rng) = (Place::new(), fastrand::Rng::with_seed(5));
    let compute = "--threads 2 --workers 2";
    place.run(&format!(
        "othello train --size 6 --sims 2 --exact 4 {compute} --games 190 -o unbroken"
    ));
    copy(&place, "unbroken", "run");
    flip_a_bit(&place, "run/checkpoint/round-2.learner.safetensors", &mut rng);
    place.run(&format!("othello train --resume run {compute}"));
    assert_same_runs(&place, "unbroken", "run");

    let (name, resume) = ("run/nets/round-0.safetensors", "othello train --resume run --games 96");
    flip_a_bit(&place, name, &mut rng);
    place.refuses(resume, 1, &[name, "damaged", "delete it"]);
    fs::remove_file(place.path(name)).unwrap();
    assert_eq!(place.run(resume).0["games"], 286);
}

#[test]
fn with_every_checkpoint_damaged_it_refuses_and_changes_nothing() {
    let (place, mut rng) = (Place::new(), fastrand::Rng::with_seed(3));
    place.run(&format!("{TINY} --games 170 -o run"));
    let names = ["round-2.learner.safetensors", "round-1.best.safetensors"];
    for name in names {
        flip_a_bit(&place, &format!("run/checkpoint/{name}"), &mut rng);
    }
    let before = contents(&place.path("run"));
    place.refuses("othello train --resume run --games 20", 1, &[names[0], names[1], "damaged"]);
    assert!(contents(&place.path("run")) == before);
}

#[test]
fn a_damaged_net_does_not_play_until_resuming_has_restored_it() {
    let (place, contest) = (Place::new(), "othello match run random --games 2 --sims 1 --exact 0");
    place.run(&format!("{TINY} --minutes 0 -o run"));
    flip_a_bit(&place, "run/model.safetensors", &mut fastrand::Rng::with_seed(4));
    place.refuses(contest, 1, &["run/model.safetensors", "damaged"]);
    place.run("othello train --resume run --minutes 0");
    place.run(contest);
}

#[test]
fn a_renamed_run_leaves_alone_what_takes_its_name() {
    let place = Place::new();
    let mut first = Running::until(&place, &format!("{TINY} --games 1000000 -o run"), "round 1");
    fs::rename(place.path("run"), place.path("moved")).unwrap();
    place.run(&format!("{TINY} --games 20 -o run"));
    let (second, later) = (contents(&place.path("run")), rounds(&place, "moved").len() + 2);
    first.hear(&format!("round {later}"));
    assert_mentions(&first.end("INT").1, &["--resume", "moved"]);
    assert!(contents(&place.path("run")) == second);
    assert!(rounds(&place, "moved").len() >= later);
}

#[test]
fn resuming_waits_for_a_process_that_is_ending() {
    let place = Place::new();
    place.run(&format!("{TINY} --minutes 0 -o run"));
    let lock = File::create(place.path("run/.lock")).unwrap();
    lock.lock().unwrap();
    let resuming = Running::start(&place, "othello train --resume run --games 8 --threads 1");
    std::thread::sleep(Duration::from_secs(1));
    assert!(rounds(&place, "run").is_empty());
    drop(lock);
    assert_eq!(resuming.wait().0, Some(0));
    assert_eq!(rounds(&place, "run").len(), 1);
}

#[test]
fn the_releases_runs_play_and_resume_with_all_that_they_had() {
    let place = place_with("othello");
    for (run, goal) in [("interrupted", 1000), ("finished", 160)] {
        let (before, net) = (rounds(&place, run), place.read(&format!("{run}/model.safetensors")));
        let learner = place.read(&format!("{run}/learner.safetensors"));
        for (script, then) in json(&place, "answers.json")[run].as_object().unwrap() {
            let line = format!("othello gtp {run} --sims 0 --exact 0 --precision f32");
            let reply = converse(&place, &line, script);
            let now = serde_json::from_str(reply.rsplit("= ").next().unwrap()).unwrap();
            assert_agrees(&now, then, 1e-4, run);
        }

        let idle = format!("idle-{run}");
        copy(&place, run, &idle);
        let (summary, _) = place.run(&format!("othello train --resume {idle} --minutes 0"));
        assert!(place.read(&format!("{idle}/model.safetensors")) == net);
        let name = format!("{idle}/checkpoint/round-{}.learner.safetensors", before.len());
        assert!(place.read(&name) == learner);
        // The release's Elo summed lucky trials, so the count starts again from its best net.
        let promoted = before.iter().rposition(|it| it["promoted"] == true).map_or(0, |at| at + 1);
        assert!(summary["elo"] == 0.0 && summary["elo_since_round"] == promoted, "{summary}");

        let resume = format!("othello train --resume {run} -b 16 --threads 1");
        assert_eq!(place.run(&resume).0["games"], goal);
        assert_eq!(place.run(&format!("{resume} --games 30")).0["games"], goal + 30);
        let after = rounds(&place, run);
        assert_agrees(&after[..before.len()].into(), &before[..].into(), 1e-12, run);
        let next = &after[before.len()];
        assert_eq!(next["buffered"], next["samples"]);
        assert!(number(&next["steps"]) > number(&before[before.len() - 1]["steps"]));
        assert_mentions(&place.text(&format!("{run}/report.html")), &["Elo over", "<polyline"]);
    }
}

//! Runs that are cut short.

use std::fs;
use std::process::Command;

use shardwise::run::Folder;

use crate::running::Running;
use crate::support::{BINARY, Place, assert_mentions, messages};
use crate::tables::write_table;
use crate::text::place_with_text;

/// Everything that a checkpoint must hold is in play: two moments, a schedule, random draws, and
/// running sums that span checkpoints.
const RUN: &str = "train -d data -e 100 -p 4 --augment shift --dropout 0.1 --threads 2";

#[test]
fn a_run_killed_again_and_again_ends_as_an_unbroken_one() {
    let place = Place::new();
    place.run(&format!("{RUN} -o unbroken"));
    drop(Running::until(&place, &format!("{RUN} -o broken --checkpoint-every 7"), "run "));
    let saved = || place.checkpoints("broken").pop();
    // A multiple of 28 is said just before its checkpoint is written, and the others in between.
    for ahead in [28, 40, 28, 36, 28] {
        let step = saved().unwrap_or(0).next_multiple_of(28) + ahead;
        drop(Running::until(&place, "train --resume broken", &format!("step {step}/")));
        assert!(saved() >= Some(step - 7), "more than one interval was lost");
    }
    let mut from_elsewhere = place.command("train --resume ../broken --checkpoint-every 1000");
    let output = from_elsewhere.current_dir(place.path("data")).output().unwrap();
    assert!(output.status.success(), "{}", messages(&output));
    place.assert_same_runs("unbroken", "broken");
}

#[test]
fn a_run_that_fails_in_its_final_writes_is_finished_by_resuming() {
    let place = Place::new();
    let (expected, _) = place.run(&format!("{RUN} -o unbroken"));
    let running =
        Running::until(&place, &format!("{RUN} -o broken --checkpoint-every 250"), "run ");
    drop(running);
    // A folder in the way of the very last file.
    fs::create_dir(place.path("broken/summary.json.partial")).unwrap();
    place.refuses("train --resume broken", 1, &["summary.json", "as of step 500"]);
    fs::remove_dir(place.path("broken/summary.json.partial")).unwrap();
    assert_eq!(place.run("train --resume broken").0["val_loss"], expected["val_loss"]);
    place.assert_same_runs("unbroken", "broken");
}

#[test]
fn ctrl_c_and_sigterm_save_and_say_how_to_resume() {
    let place = Place::new();
    place.run(&format!("{RUN} -o unbroken"));
    let start = format!("{RUN} -o it's --checkpoint-every 1000");
    for (line, cue, signal) in
        [(&start[..], "step 4/", "INT"), ("train --resume it's", "step ", "TERM")]
    {
        let (code, said) = Running::until(&place, line, cue).end(signal);
        assert_eq!(code, Some(1), "{said}");
        assert_mentions(&said, &["interrupted", "shardwise train --resume \"it's\""]);
        assert_eq!(place.run("eval it's").0["samples"], 15);
    }
    assert_mentions(&place.run("train --resume it's").1, &["from step "]);
    place.assert_same_runs("unbroken", "it's");
}

#[test]
fn resuming_a_finished_run_does_nothing() {
    let place = Place::new();
    let (summary, _) = place.run("train -d data -e 1 -o run");
    fs::remove_dir_all(place.path("data")).unwrap();
    let written = || fs::metadata(place.path("run/model.safetensors")).unwrap().modified().unwrap();
    let before = written();
    assert_eq!(place.run("train --resume run").0, summary);
    assert_eq!(written(), before);
}

#[test]
fn two_processes_cannot_write_one_run() {
    let place = Place::new();
    let _first = Running::until(&place, "train -d data -e 100000 -o run --threads 1", "run ");
    place.refuses("train --resume run", 1, &["another process"]);
}

#[test]
fn data_may_move_but_not_change() {
    let place = Place::new();
    Running::until(&place, &format!("{RUN} -o run"), "step 4/").end("INT");
    fs::rename(place.path("data"), place.path("moved")).unwrap();
    place.refuses("train --resume run", 1, &["is gone", "--dataset"]);
    fs::rename(place.path("moved/train/rows/0.png"), place.path("0.png")).unwrap();
    place.refuses("train --resume run -d moved", 1, &["moved", "has changed"]);
    fs::rename(place.path("0.png"), place.path("moved/train/rows/0.png")).unwrap();
    assert_eq!(place.run("train --resume run -d moved").0["steps"], 600);
}

#[test]
fn a_full_disk_leaves_the_last_checkpoint_whole() {
    let place = Place::new();
    place.run(&format!("{RUN} -o unbroken"));
    Running::until(&place, &format!("{RUN} -o run"), "step 4/").end("INT");
    let files = || fs::read_dir(place.path("run/checkpoint")).unwrap().count();
    let before = (place.checkpoints("run"), files());

    let limited = format!("ulimit -f 200; exec '{BINARY}' train --resume run --checkpoint-every 1");
    let output =
        Command::new("sh").args(["-c", &limited]).current_dir(place.path("")).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{}", messages(&output));
    assert_mentions(
        &messages(&output),
        &["cannot write run/checkpoint/", "too large", "--resume run"],
    );
    assert_eq!((place.checkpoints("run"), files()), before);

    place.run("train --resume run --checkpoint-every 100");
    place.assert_same_runs("unbroken", "run");
}

#[test]
fn a_checkpoint_of_a_later_format_is_refused() {
    let place = Place::new();
    Running::until(&place, &format!("{RUN} -o run"), "step 4/").end("INT");
    let (run, name) = (Folder::open(place.path("run")).unwrap(), "checkpoint/step-599.json");
    run.write_sealed(name, 3, &"anything").unwrap();
    drop(run);
    place.refuses("train --resume run", 1, &[name, "update shardwise"]);
}

#[test]
fn a_resumed_run_can_change_its_threads() {
    let place = Place::new();
    Running::until(&place, &format!("{RUN} --threads 3 -o run"), "step 4/").end("INT");
    assert_mentions(&place.run("train --resume run --threads 1").1, &["threads goes from 3 to 1"]);
    assert_mentions(&place.text("run/config.json"), &["\"threads\": 1"]);
}

#[test]
fn divergence_keeps_the_last_good_checkpoint() {
    let place = Place::new();
    // The decay multiplies the weights by -99 in each step.
    let line = "train -d data --optimizer sgd --momentum 0 --lr 1 --wd 100 --schedule constant --checkpoint-every 1";
    place.refuses(&format!("{line} -o run"), 1, &["diverged", "last good checkpoint", "--lr 1e-2"]);
    let weights = place.read("run/model.safetensors");
    let header = u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    assert!(
        weights[8 + header..]
            .as_chunks()
            .0
            .iter()
            .all(|&bytes| f32::from_le_bytes(bytes).is_finite())
    );
    assert_mentions(&place.text("run/report.html"), &["diverged at step"]);

    // The kept weights gave a finite loss: a resumed run gets past them before it diverges again.
    let step = place.checkpoints("run").pop().unwrap();
    let cues = [format!("step {}/", step + 1), format!("checkpoint, of step {step},")];
    place.refuses("train --resume run", 1, &[&cues[0], &cues[1]]);
    assert!(place.read("run/model.safetensors") == weights);

    // No loss ever sees the update of a last step.
    place.refuses(
        "train -d data --steps 1 --lr 1e39 --schedule constant -o short",
        1,
        &["diverged"],
    );
    assert!(!place.path("short/model.safetensors").exists());
}

#[test]
fn finite_weights_that_give_no_finite_loss_are_not_kept() {
    let place = Place::new();
    let line = "train -d data --optimizer sgd --lr 1e30 --schedule constant --checkpoint-every 1";
    place.refuses(&format!("{line} -o run"), 1, &["step 2", "No good checkpoint"]);
    assert!(!place.path("run/model.safetensors").exists());
}

#[test]
fn data_that_vanishes_stops_the_run_until_it_is_back() {
    let place = Place::new();
    place.run(&format!("{RUN} -o unbroken"));
    for (part, run) in [("data/train", "a"), ("data/val", "b")] {
        let running = Running::until(&place, &format!("{RUN} -o {run}"), "step 4/");
        fs::rename(place.path(part), place.path("away")).unwrap();
        let (code, said) = running.wait();
        assert_eq!(code, Some(1), "{said}");
        assert_mentions(&said, &[part, ".png: it can no longer be read", "--resume"]);
        assert!(!said.contains("left out") && !said.contains("as of step 0"), "{said}");
        fs::rename(place.path("away"), place.path(part)).unwrap();
        fs::remove_file(place.path(run).join("timing.jsonl")).unwrap();
        place.run(&format!("train --resume {run}"));
        place.assert_same_runs("unbroken", run);
    }
}

#[test]
fn weights_without_a_checkpoint_are_not_overwritten() {
    let place = Place::new();
    place.run("train -d data -e 1 -o run");
    fs::remove_file(place.path("run/summary.json")).unwrap();
    place.refuses("train --resume run", 1, &["no checkpoint", "--model run"]);
    assert!(place.text("run/metrics.jsonl").contains("val_loss"));

    // A run that got as far as its last weights with no checkpoint is another matter.
    drop(Running::until(&place, &format!("{RUN} -o short --checkpoint-every 1000"), "run "));
    fs::create_dir(place.path("short/summary.json.partial")).unwrap();
    place.refuses("train --resume short", 1, &["summary.json"]);
    fs::remove_dir(place.path("short/summary.json.partial")).unwrap();
    assert_eq!(place.run("train --resume short").0["steps"], 600);
}

#[test]
fn the_starting_weights_may_not_change_before_the_first_checkpoint() {
    let place = Place::new();
    place.run("train -d data --steps 1 -o a");
    place.run("train -d data --steps 2 -o b");
    drop(Running::until(&place, &format!("{RUN} -m a -o run --checkpoint-every 1000"), "run "));
    let original = place.read("a/model.safetensors");
    fs::write(place.path("a/model.safetensors"), place.read("b/model.safetensors")).unwrap();
    place.refuses("train --resume run", 1, &["a/model.safetensors", "has changed"]);
    fs::write(place.path("a/model.safetensors"), original).unwrap();
    Running::until(&place, "train --resume run", "step 4/");
}

#[test]
fn a_text_run_that_is_killed_ends_as_an_unbroken_one() {
    const RUN: &str = "train -d verse.txt --seq-len 8 -b 8 --steps 70 -p 1 --dropout 0.1 \
        --precision f16 --accumulate 2";
    let place = place_with_text();
    place.run(&format!("{RUN} -o unbroken"));
    drop(Running::until(&place, &format!("{RUN} -o broken --checkpoint-every 11"), "step 35/"));
    assert_mentions(&place.run("train --resume broken").1, &["from step"]);
    place.assert_same_runs("unbroken", "broken");
}

#[test]
fn a_run_on_a_table_resumes_exactly_unless_its_values_have_changed() {
    let place = Place::new();
    let rows: Vec<_> = (0..80).map(f64::from).map(|x| [x, x.sin()]).collect();
    write_table(&place, "data.tsv", "x\ty", &rows);
    let run = "train -m mlp -d data.tsv -e 100 -p 4 --dropout 0.1 --threads 1";
    place.run(&format!("{run} -o unbroken"));
    let (code, _) = Running::until(&place, &format!("{run} -o broken"), "step 40/").end("INT");
    assert_eq!(code, Some(1));
    write_table(&place, "other.tsv", "x\ty", &rows[1..]);
    place.refuses("train --resume broken -d other.tsv", 1, &["has changed"]);
    place.run("train --resume broken");
    place.assert_same_runs("unbroken", "broken");
}

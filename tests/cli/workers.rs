//! Several workers against one.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{BINARY, Place, assert_mentions, messages, number};
use crate::tables::write_table;
use crate::text::place_with_text;

/// 45 images make batches of 11, 11, 11, 11 and 1. Plain SGD keeps rounding small.
pub const IMAGES: &str = "train -d data -b 11 --steps 6 --momentum 0.9 --lr 0.002 --dropout 0.2 --augment shift --threads 1";
pub const TEXT: &str = "train -m gpt2-tiny -d verse.txt --seq-len 9 -b 7 --steps 3 --momentum 0.9 --lr 0.05 --dropout 0.1 --threads 1";
pub const ROUNDING: f32 = 2e-5;

#[track_caller]
pub fn assert_trains_alike(place: &Place, line: &str, teams: &[&str]) {
    let _ = fs::remove_dir_all(place.path("one"));
    let (one, _) = place.run(&format!("{line} -o one"));
    for team in teams {
        let (many, _) = place.run(&format!("{line} -o many {team}"));
        let distance = place.distance("one", "many");
        assert!(distance < ROUNDING, "{line} {team}: {distance}");
        for key in ["train_loss", "val_loss"] {
            assert!((number(&one[key]) - number(&many[key])).abs() < 1e-4, "{team}: {one} {many}");
        }
        assert!(number(&many["bytes_sent"]) > 0.0 && one["bytes_sent"] == 0);
        fs::remove_dir_all(place.path("many")).unwrap();
    }
}

#[test]
fn any_number_of_workers_trains_as_one_does() {
    let place = place_with_text();
    assert_trains_alike(&place, IMAGES, &["--workers 2", "--workers 5"]);
    assert_trains_alike(&place, TEXT, &["--workers 3"]);
}

#[test]
fn accumulated_gradients_travel_once_and_change_nothing() {
    let place = place_with_text();
    assert_trains_alike(&place, &format!("{IMAGES} --accumulate 3 --clip 0.5"), &["--workers 3"]);
    assert_trains_alike(&place, &format!("{TEXT} --accumulate 2"), &["--workers 5"]);
    let sent = |flags| {
        number(
            &place
                .run(&format!("bench -m gpt2-tiny -b 8 --seq-len 8 --steps 1 --workers 2 {flags}"))
                .0["bytes_sent"],
        )
    };
    assert!(sent("--accumulate 4") < 1.1 * sent(""));
}

#[test]
fn files_that_cannot_be_read_make_shares_uneven_but_not_wrong() {
    let place = Place::new();
    for name in ["train/rows/1", "train/rows/2", "train/checks/7", "val/rows/16"] {
        let path = place.path(&format!("data/{name}.png"));
        let whole = fs::read(&path).unwrap();
        fs::write(path, &whole[..whole.len() - 30]).unwrap();
    }
    assert_trains_alike(&place, IMAGES, &["--workers 4"]);
}

#[test]
fn eval_gives_the_same_figures_on_any_number_of_workers() {
    let place = place_with_text();
    for (line, run) in [(IMAGES, "images"), (TEXT, "text")] {
        let (summary, said) = place.run(&format!("{line} -o {run} --workers 3"));
        assert_eq!(said.matches("workers   3 over shm").count(), 1, "{said}");
        assert_mentions(
            &place.text(&format!("{run}/report.html")),
            &["Sent by worker 0", "Waiting for"],
        );
        let (one, _) = place.run(&format!("eval {run} --threads 1"));
        assert_eq!(
            [&one["loss"], &one["samples"]],
            [&summary["val_loss"], &summary["val_samples"]]
        );
        for workers in [2, 7] {
            assert_eq!(place.run(&format!("eval {run} --threads 1 --workers {workers}")).0, one);
        }
    }
}

#[test]
fn without_batch_norm_looser_ties_are_exact_too() {
    let place = Place::new();
    let rows: Vec<_> =
        (0..50).map(|it| [f64::from(it), f64::from(it % 7), f64::from(it % 5)]).collect();
    write_table(&place, "data.tsv", "a\tb\ty", &rows);
    // The mean of plain steps from the same weights is the step along the mean gradient.
    let line = "train -m mlp -d data.tsv -b 11 --steps 12 --momentum 0 --dropout 0 --threads 1";
    let teams = [
        "--workers 3 --local-batch-norm",
        "--workers 3 --local-batch-norm --accumulate 2",
        "--workers 3 --sync-every 1",
        "--workers 3 --sync-every 1 --accumulate 2",
        "--workers 2 --compress topk:1",
        "--workers 2 --compress threshold:0 --sync-every 1",
    ];
    assert_trains_alike(&place, line, &teams);
}

#[test]
fn local_batch_norm_uses_each_workers_own_samples() {
    let place = Place::new();
    // Two parts on one worker are normalised apart too, but move the running statistics twice.
    let line = "train -d data -b 10 --steps 4 --momentum 0.9 --lr 0.002 --threads 1";
    let loss = |flags: &str| number(&place.run(&format!("{line} {flags}")).0["train_loss"]);
    let local = loss("--workers 2 --local-batch-norm");
    assert!((local - loss("--accumulate 2")).abs() < 1e-5);
    assert!((local - loss("--workers 2")).abs() > 1e-3);
}

#[test]
fn compression_and_averaging_send_less_and_still_learn() {
    let place = Place::new();
    let run = |flags: &str| {
        let (summary, _) =
            place.run(&format!("train -d data -b 15 -e 20 --threads 1 --workers 2 {flags}"));
        assert_eq!(summary["val_accuracy"], 1.0, "{flags}");
        number(&summary["bytes_sent"])
    };
    let plain = run("");
    for (flags, most) in [
        ("--compress f16", 0.525),
        // With uneven shares, batch norm's small vectors also travel as f32, to keep their copies equal.
        ("--compress bf16 --precision f16", 0.53),
        ("--compress topk:0.01", 0.1),
        ("--compress topk:0.05 --local-batch-norm", 0.2),
        ("--sync-every epoch", 0.35),
        ("--sync-every 2 --compress topk:0.1", 0.25),
    ] {
        let share = run(flags) / plain;
        assert!(share < most, "{flags}: {share}");
    }
}

#[test]
fn a_profile_follows_the_warm_up_of_top_k() {
    let place = Place::new();
    let (summary, _) =
        place.run("train -d data --steps 40 --workers 2 --compress topk:0.1 --profile");
    assert_mentions(&summary["profile"]["kinds"].to_string(), &["compressed all-reduce"]);
}

#[test]
fn workers_can_be_started_in_a_shell_of_slurms() {
    let place = Place::new();
    let mut command = place.command("bench --steps 1 --workers 2");
    let shell = [("STEP_ID", "0"), ("PROCID", "0"), ("NTASKS", "1"), ("STEP_NUM_NODES", "1")];
    command.envs(shell.map(|(name, value)| (format!("SLURM_{name}"), value)));
    assert_mentions(&messages(&command.output().unwrap()), &["2 over shm"]);
}

#[test]
fn a_mistake_is_reported_once() {
    let place = Place::new();
    for (flags, code, cause) in [
        ("-d nowhere", 1, "nowhere"),
        ("--lr -1", 2, "--lr must"),
        ("-d data --lr 1e30 --optimizer sgd", 1, "diverged"),
        ("-o data", 1, "not empty"),
        ("--transport mpi", 2, "needs a launcher"),
        ("--compress topk:2", 2, "top-k takes a fraction"),
        ("--sync-every 0", 2, "a number of steps from 1"),
    ] {
        let said = place.refuses(&format!("train --workers 3 {flags}"), code, &[cause]);
        assert_eq!(said.matches("error:").count(), 1, "{said}");
        assert!(!said.contains("starting again"), "{said}");
    }
}

/// Starts each of `lines` as a rank, as `torchrun` would, and returns what rank 0 says.
fn refused_ranks(place: &Place, lines: [&str; 2]) -> String {
    let start = |rank: usize| {
        let mut command = place.command(lines[rank]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", "2");
        command.env("MASTER_PORT", "0").env("TORCHELASTIC_RUN_ID", place.path("")).spawn().unwrap()
    };
    let outputs = [0, 1].map(start).map(|child| child.wait_with_output().unwrap());
    assert!(outputs.iter().all(|output| output.status.code() == Some(1)));
    assert_eq!(messages(&outputs[1]), "");
    messages(&outputs[0])
}

#[test]
fn workers_with_other_data_or_settings_are_told_so() {
    let place = Place::new();
    place.add_images("other/train", crate::support::CLASSES, 1..16);
    place.add_images("other/val", crate::support::CLASSES, 16..21);
    for (second, cause) in [
        ("train -d other", "worker 1 has other data than worker 0"),
        ("train -d data --seed 3", "worker 1 has `seed` 3, but worker 0 has 0"),
        ("train -d missing", "worker 1: missing"),
    ] {
        assert_mentions(&refused_ranks(&place, ["train -d data", second]), &[cause]);
    }
    assert!(!place.path("runs").exists());
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn both_mpis_give_the_bytes_of_shared_memory() {
    let place = Place::new();
    place.run(&format!("{IMAGES} -o shared --workers 3"));
    for launcher in ["mpirun.openmpi --allow-run-as-root --oversubscribe", "mpirun.mpich"] {
        let (program, flags) = launcher.split_once(' ').unwrap_or((launcher, ""));
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).args(["-np", "3", BINARY]).args(IMAGES.split(' '));
        command.args(["--json", "--transport", "mpi", "-o", program]).current_dir(place.path(""));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", messages(&output));
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["workers"], 3);
        assert_mentions(&messages(&output), &["3 over mpi"]);
        place.assert_same_runs("shared", program);
    }
}

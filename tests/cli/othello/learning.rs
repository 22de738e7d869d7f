use std::collections::HashSet;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::running::Running;
use crate::support::{BINARY, Place, assert_mentions, messages, number};

pub const TINY: &str = "othello train --size 4 --blocks 1 --channels 8 --exact 0 -b 16 --threads 1";
/// Nothing but the ends of games tells this net who wins.
const SMALL: &str =
    "othello train --size 4 --blocks 2 --channels 32 --exact 0 --sims 32 --games 5000";

pub fn rounds(place: &Place, run: &str) -> Vec<Value> {
    let text = place.text(&format!("{run}/metrics.jsonl"));
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn lead(score: &Value) -> f64 {
    number(&score["wins"]) - number(&score["losses"])
}

fn has_won(round: &Value) -> bool {
    let trial = lead(&round["trial"]);
    trial > 0.0 || trial == 0.0 && lead(&round["playoff"]) > 0.0
}

/// Another CPU plays other games, so an unlucky run may go on for a while.
fn assert_learns_to_win(place: &Place, flags: &str) {
    for _ in 0..5 {
        if wins_against_perfect_play(place, "run") == 1 {
            return;
        }
        place.run(&format!("othello train --resume run --games 3000 {flags}"));
    }
    panic!("it has not learnt to win: {}", place.text("run/metrics.jsonl"));
}

/// The first player has neither search nor solver, and the second solves the whole game.
fn wins_against_perfect_play(place: &Place, run: &str) -> Value {
    let line = format!(
        "othello match {run} default --size 4 --colours white --sims 0 --exact 0,12 --opening-moves 0 -n 1"
    );
    place.run(&line).0["wins"].clone()
}

#[test]
fn the_policy_alone_learns_to_win_four_by_four_as_white() {
    let place = Place::new();
    let (summary, _) = place.run(&format!("{SMALL} -o run"));
    let [low, elo, high] = ["elo_low", "elo", "elo_high"].map(|key| number(&summary[key]));
    assert!(low < elo && elo < high && summary["elo_since_round"] == 0, "{summary}");
    assert_learns_to_win(&place, "");
    assert_mentions(&place.text("run/report.html"), &["Elo of the best net", "<polyline"]);

    for round in rounds(&place, "run") {
        assert_eq!(round["promoted"], has_won(&round));
    }
}

#[test]
fn an_nnue_learns_and_its_rating_is_that_of_a_league_of_its_saved_nets() {
    let place = Place::new();
    let (summary, _) = place.run("othello train --size 6 --sims 2 --exact 4 --games 5000 -o run");
    assert_mentions(&place.text("run/report.html"), &["NNUE", "Elo of the best net"]);
    let (score, _) = place.run("othello match run random --size 6 --sims 0 --exact 0 -n 200");
    assert!(number(&score["wins"]) > 170.0, "{score}");

    let mut nets = vec!["run".to_owned()];
    for entry in fs::read_dir(place.path("run/nets")).unwrap() {
        nets.push(format!("run/nets/{}", entry.unwrap().file_name().to_str().unwrap()));
    }
    let rounds = rounds(&place, "run");
    let best = &rounds.iter().rfind(|it| it["promoted"] == true).unwrap()["round"];
    let rated = rounds.iter().flat_map(|it| it["league"].as_array().unwrap());
    let met: Vec<_> = rated.filter(|it| it["net"] == *best).map(|it| &it["opponent"]).collect();
    let file_of = |round: &Value| format!("run/nets/round-{round}.safetensors");
    for net in nets[1..].iter().filter(|it| **it != file_of(best)) {
        assert!(met.iter().any(|it| file_of(it) == *net), "{net} is not among {met:?}");
    }

    let flags = "--size 6 --sims 2 --exact 4 -n 60 --seed 1";
    let (league, _) = place.run(&format!("othello league {} {flags}", nets.join(" ")));
    let rating = |player: &str| {
        league["ratings"].as_array().unwrap().iter().find(|it| it["player"] == player).unwrap()
    };
    let (best, untrained) = (rating("run"), rating("run/nets/round-0.safetensors"));
    let reach = |it: &Value| number(&it["elo_high"]) - number(&it["elo"]);
    let lead = number(&best["elo"]) - number(&untrained["elo"]);
    assert!(nets.len() > 4 && lead > 200.0 && reach(&summary) < lead, "{league} {summary}");
    // About three standard deviations, as each CPU plays other games.
    let allowed = 1.5 * reach(&summary).hypot(reach(best) + reach(untrained));
    assert!((number(&summary["elo"]) - lead).abs() < allowed, "{league} {summary}");
}

#[test]
fn a_run_that_has_used_its_minutes_resumes_to_nothing() {
    let place = Place::new();
    let (first, _) = place.run("othello train --size 6 --sims 2 --exact 4 --minutes 0.03 -o run");
    let (again, _) = place.run("othello train --resume run");
    assert!(number(&first["games"]) > 0.0);
    assert_eq!((&again["games"], &again["elo"]), (&first["games"], &first["elo"]));
}

#[test]
fn workers_share_the_games_and_learn_as_well() {
    let place = Place::new();
    let (summary, _) = place.run(&format!("{SMALL} -o run --workers 3 --threads 1"));
    assert_eq!((&summary["games"], &summary["workers"]), (&5000.into(), &3.into()));
    assert_learns_to_win(&place, "--workers 3 --threads 1");
    place.refuses(&format!("{TINY} -o run --workers 2"), 1, &["run: the folder is not empty"]);
}

#[test]
fn a_net_that_has_not_won_a_trial_stays_out() {
    let place = Place::new();
    place.run(&format!("{TINY} --minutes 0 -o run"));
    let untrained = place.read("run/model.safetensors");
    // So few games leave none for a trial.
    let (summary, _) = place.run("othello train --resume run --games 8");
    assert!(number(&summary["steps"]) > 0.0 && untrained == place.read("run/model.safetensors"));

    let mut outcomes = HashSet::new();
    while outcomes.len() < 2 {
        let before = place.read("run/model.safetensors");
        place.run("othello train --resume run --games 80 --threads 1");
        let round = rounds(&place, "run").pop().unwrap();
        let (trial, has_won) = (&round["trial"], has_won(&round));
        assert_eq!(before != place.read("run/model.safetensors"), has_won, "{round}");
        assert!(number(&trial["wins"]) + number(&trial["draws"]) + number(&trial["losses"]) > 0.0);
        outcomes.insert(has_won);
    }
}

#[test]
fn a_stopped_run_goes_on_with_its_goal_and_its_replay_buffer() {
    let place = Place::new();
    for (run, flags, signal) in [("a", "", "INT"), ("b", "", "KILL"), ("c", "--workers 2", "TERM")]
    {
        let running =
            Running::until(&place, &format!("{TINY} --games 1000000 -o {run} {flags}"), "round 2");
        let (code, said) = running.end(signal);
        if signal != "KILL" {
            assert_eq!(code, Some(1));
            assert_mentions(&said, &[&format!("shardwise othello train --resume {run}")]);
        }
        let before = rounds(&place, run);
        let (summary, _) = place.run(&format!("othello train --resume {run} --games 30 {flags}"));
        assert_eq!(number(&summary["games"]), number(&before.last().unwrap()["games"]) + 30.0);
        let after = rounds(&place, run);
        assert_eq!(after[..before.len()], before);
        assert!(
            number(&after[before.len()]["buffered"]) > number(&before.last().unwrap()["buffered"])
        );
        assert_eq!(
            place.run(&format!("othello train --resume {run}")).0["games"],
            summary["games"]
        );
    }

    let name = format!("a/replay/round-{}.bin", rounds(&place, "a").len() - 1);
    let mut bytes = place.read(&name);
    bytes[40] ^= 1;
    fs::write(place.path(&name), bytes).unwrap();
    place.refuses(
        "othello train --resume a --games 9 --workers 2",
        1,
        &[&name, "damaged", "delete it"],
    );
    fs::remove_file(place.path(&name)).unwrap();
    place.run("othello train --resume a --games 9");

    fs::remove_dir_all(place.path("b/checkpoint")).unwrap();
    place.refuses("othello train --resume b --minutes 0", 1, &["no checkpoint"]);

    let newer =
        place.text("a/config.json").replace("\"othello_version\": 2", "\"othello_version\": 3");
    fs::write(place.path("a/config.json"), newer).unwrap();
    place.refuses(
        "othello train --resume a",
        1,
        &["a/config.json", "version 3", "update shardwise"],
    );
}

#[test]
fn mistakes_are_refused_before_anything_is_written() {
    let place = Place::new();
    place.refuses("othello train --minutes -1", 2, &["--minutes must be from 0"]);
    place.refuses("othello train --size 5", 2, &["4, 6 or 8"]);
    place.refuses("othello train --sims 1 --workers 2", 2, &["--sims must be from 2"]);
    place.refuses("othello train --net nnue --blocks 2", 2, &["--blocks", "--net resnet"]);
    place.refuses("othello train --threads 0", 2, &["--threads"]);
    place.refuses("othello train --resume data --size 4", 2, &["--resume", "--size"]);
    place.refuses("othello train --resume data", 1, &["data: it is not the folder of a run"]);
    assert!(!place.path("runs").exists() && !place.path("data/.lock").exists());
}

#[test]
#[ignore = "needs Open MPI"]
fn self_play_spreads_over_mpi() {
    let place = Place::new();
    let mut command = Command::new("mpirun.openmpi");
    command
        .args(["--allow-run-as-root", "--oversubscribe", "-np", "3", BINARY])
        .args(TINY.split(' '));
    command.args(["--games", "200", "--transport", "mpi", "--json"]).current_dir(place.path(""));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", messages(&output));
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&summary["workers"], &summary["games"]), (&3.into(), &200.into()));
}

#[test]
#[ignore = "needs a C++ compiler"]
fn the_gpus_kernels_play_and_train() {
    let place = Place::new();
    let (summary, _) =
        place.run(&format!("{TINY} --games 20 -o run --device cuda-stand-in --precision f32"));
    assert!(number(&summary["steps"]) > 0.0);
    let value = |device: &str| {
        let line = format!("othello gtp run --sims 0 --exact 0 --precision f32 --device {device}");
        let reply = super::engines::converse(&place, &line, "play b d3\nshardwise-evaluate\n");
        number(&serde_json::from_str::<Value>(reply.rsplit("= ").next().unwrap()).unwrap()["lead"])
    };
    assert!((value("cpu") - value("cuda-stand-in")).abs() < 0.05);
}

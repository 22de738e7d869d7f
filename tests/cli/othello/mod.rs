//! The Othello commands.

mod damage;
mod engines;
mod learning;
mod matches;
mod serving;

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{BINARY, Place, messages};

/// Compiles only while Othello takes nothing from the other crates that users could not.
#[allow(unused_imports)]
mod uses_the_public_library_alone {
    mod public {
        pub use shardwise::engine::*;
        pub use shardwise::jobs::Team;
        pub use shardwise::run::*;
        pub use shardwise::*;
    }
    use shardwise::nn as shardwise_nn;
    use {
        public as shardwise_graph, public as shardwise_runtime, public as shardwise_learner,
        public as shardwise_run,
    };

    include!("../../../crates/othello/src/library.rs");
}

/// Runs a script of `peers` on the binary under test.
fn run_peer(script: &str, arguments: &[&str]) {
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    python.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(script)).args(arguments);
    let output = python.env("SHARDWISE", BINARY).output().unwrap();
    assert!(output.status.success(), "{}", messages(&output));
}

#[test]
#[ignore = "needs a Python, named by $PYTHON, with PyTorch"]
fn both_kinds_of_net_compute_what_their_twins_in_pytorch_do() {
    run_peer("othello.py", &["parity"]);
}

#[test]
fn solve_scores_for_the_side_to_move_and_names_what_it_cannot_take() {
    let place = Place::new();
    let lines = "-----OX--XO----- X\n\n-----XO--OX----- O; A1:+99;\nXO-------------- O\nX--------------O X\n";
    fs::write(place.path("small.obf"), lines).unwrap();
    let (solved, _) = place.run("othello solve small.obf");
    let rows = solved["positions"].as_array().unwrap();
    let scores: Vec<_> = rows.iter().map(|it| it["score"].as_i64().unwrap()).collect();
    assert_eq!(scores, [-10, -10, -16, 0]);
    assert_eq!((&rows[2]["move"], &rows[2]["line"]), (&"PA".into(), &4.into()));

    fs::write(place.path("early.obf"), format!("{0}OX{1}XO{0} X", "-".repeat(27), "-".repeat(6)))
        .unwrap();
    place.refuses(
        "othello solve early.obf",
        1,
        &["early.obf: line 1", "60 empty squares", "up to 30"],
    );
    place.refuses("othello solve absent.obf", 1, &["absent.obf"]);
    place.refuses("othello replay small.obf", 1, &["small.obf", "no game"]);
}

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Output;

use serde_json::Value;

use crate::running::Running;
use crate::support::{BINARY, Place, assert_mentions, messages, number};

/// A folder `engines` that holds the binary, and `script` as the program `mock`.
fn place_with_engine(script: &str) -> Place {
    let place = Place::new();
    fs::create_dir(place.path("engines")).unwrap();
    symlink(BINARY, place.path("engines/shardwise")).unwrap();
    fs::write(place.path("engines/mock"), script).unwrap();
    place
}

fn against_random(place: &Place, player: &str, flags: &str) -> Output {
    place
        .command("othello match --json --dir engines")
        .args([player, "random"])
        .args(flags.split(' '))
        .output()
        .unwrap()
}

#[track_caller]
fn result_of(output: &Output) -> Value {
    assert!(output.status.success(), "{}", messages(output));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn games(result: &Value) -> f64 {
    ["wins", "draws", "losses"].map(|key| number(&result[key])).iter().sum()
}

#[test]
fn wins_go_to_the_player_and_not_to_the_colour() {
    let place = Place::new();
    // Both play perfectly, so White wins.
    let perfect = "othello match default default --size 4 --opening-moves 0 -n 4";
    for (colours, wins) in [("white", 4), ("black", 0), ("alternate", 2)] {
        let (result, said) = place.run(&format!("{perfect} --colours {colours}"));
        assert_eq!((&result["wins"], &result["losses"]), (&wins.into(), &(4 - wins).into()));
        assert_mentions(&said, &["of the 4 games differ"]);
    }

    let (result, _) =
        place.run("othello match random default --size 4 -n 60 --elo 0,1500 -o games.ggf");
    let (replayed, _) = place.run("othello replay games.ggf -o copy.ggf");
    let leads: Vec<_> = (replayed["games"].as_array().unwrap().iter())
        .map(|it| number(&it["score"]) * if it["black"] == "random" { 1.0 } else { -1.0 })
        .collect();
    assert_eq!(result["wins"], leads.iter().filter(|&&it| it > 0.0).count());
    assert_eq!(result["draws"], leads.iter().filter(|&&it| it == 0.0).count());
    assert_eq!(place.text("games.ggf").matches("PB[random]").count(), 30);
    assert_eq!(place.text("games.ggf"), place.text("copy.ggf"));
    let [low, elo, high] = ["elo_low", "elo", "elo_high"].map(|key| number(&result[key]));
    assert!(1000.0 < low && low < elo && elo < high && high < 1500.0, "{result}");
}

#[test]
fn players_that_always_answer_alike_still_play_different_games() {
    let place = Place::new();
    let (result, _) =
        place.run("othello match default default --sims 0 --exact 0 -n 200 -o games.ggf");
    assert_eq!((&result["distinct_games"], &result["wins"]), (&200.into(), &result["losses"]));
    // Two games that are played a hundred times each say as little as two.
    let (same, _) =
        place.run("othello match default default --sims 0 --exact 0 -n 200 --opening-moves 0");
    assert!(number(&result["elo_high"]) < 60.0 && number(&same["elo_high"]) > 300.0, "{same}");

    place.run(
        "othello match random random -n 2 --openings games.ggf --opening-moves 20 -o more.ggf",
    );
    let opening = |file: &str| {
        place.run(&format!("othello replay {file}")).0["games"][0]["moves"].as_str().unwrap()[..40]
            .to_owned()
    };
    assert_eq!(opening("games.ggf"), opening("more.ggf"));
}

#[test]
fn balanced_openings_leave_out_those_that_are_lost() {
    let place = Place::new();
    // In the second, Black's next move takes every disc.
    fs::write(place.path("openings.txt"), "f5d6c3d3c4\ne6f4e3f6g5d6e7f5\nf5d6c5f4e3\n").unwrap();
    let play = |flags: &str, out: &str| {
        place.run(&format!(
            "othello match random random -n 6 --openings openings.txt {flags} -o {out}"
        ));
        place.run(&format!("othello replay {out}")).0.to_string()
    };
    assert!(play("", "all.ggf").contains("E6F4E3F6G5D6E7F5"));
    let balanced = play("--balanced", "even.ggf");
    assert!(!balanced.contains("E6F4") && balanced.contains("F5D6C3D3C4"), "{balanced}");
    place.refuses(
        "othello match random random --size 4 --opening-moves 0 --balanced",
        1,
        &["no opening", "--balanced"],
    );
}

#[test]
fn a_league_ranks_players_by_their_own_settings() {
    let (league, _) = Place::new().run("othello league random default default --size 6 -n 20 --sims 0,0,24 --exact 0,0,14 --elo 1000");
    let ratings = league["ratings"].as_array().unwrap();
    let names: Vec<_> = ratings.iter().map(|it| it["player"].as_str().unwrap()).collect();
    assert_eq!(names, ["default #3", "default #2", "random"]);
    assert!(ratings.iter().all(|it| games(it) == 40.0));
    assert!((ratings.iter().map(|it| number(&it["elo"])).sum::<f64>() - 3000.0).abs() < 1e-6);
}

#[test]
fn fifty_games_run_over_each_of_its_own_engines() {
    let place = place_with_engine("");
    for engine in [
        "gtp:./shardwise othello gtp --sims 2 --exact 6 --threads 1",
        "nboard:0:./shardwise othello nboard --threads 1",
    ] {
        let result = result_of(&against_random(&place, engine, "-n 50 -o games.ggf"));
        assert!(games(&result) == 50.0 && number(&result["wins"]) >= 45.0, "{result}");
    }
    assert!(place.text("games.ggf").contains("[PA]"));
}

#[test]
fn fifty_games_run_against_a_slow_chatty_nboard_engine() {
    let place = place_with_engine(
        r#"echo '=========== Chatty 1.0'; sleep 1; seq 50 | sed 's/^/loading book /'
        ./shardwise othello nboard --threads 1 | while read -r first second; do
          printf 'status musing\r\nnodestats 10 0.1\n\377\376\n\n'; echo noise >&2
          case $first in
            pong) printf '=== A1/0/0\npong 0\npong %s\r\n' "$second" ;;
            ===) sleep 0.01; echo "search B2 0 0 1"; echo "=== $second" | tr 'A-H/' 'a-h ' ;;
          esac
        done"#,
    );
    let result =
        result_of(&against_random(&place, "nboard:0:sh mock", "-n 50 --size 6 --parallel 4"));
    assert_eq!(games(&result), 50.0);
}

#[test]
fn an_engine_that_fails_is_named_and_the_finished_games_are_kept() {
    for (deed, causes) in [
        (
            "echo 'out of memory' >&2; exit 3",
            &["crashed at `genmove", "exit status: 3", "out of memory"][..],
        ),
        ("sleep 600 & exit 4", &["crashed", "exit status: 4"]),
        ("sleep 600", &["hangs", "--timeout"]),
        ("yes thinking", &["hangs"]),
        ("echo '= b2'", &["illegal move", "may not play B2"]),
        ("echo '= pass'", &["illegal move", "may not pass"]),
        ("echo '= 42'", &["`42` is not a move"]),
        ("echo '? no'", &["refused `genmove"]),
    ] {
        let place = place_with_engine(&format!(
            "games=0; while read -r command rest; do case $command$games in
               clear_board*) games=$((games + 1)); echo = ;; genmove3) {deed} ;;
               genmove*) echo '= resign' ;; *) echo = ;;
             esac; echo; done"
        ));
        let output = against_random(
            &place,
            "gtp:sh mock",
            "--size 4 --opening-moves 0 --parallel 1 --timeout 3",
        );
        assert_eq!(output.status.code(), Some(1));
        assert_mentions(&messages(&output), causes);
        assert_mentions(
            &messages(&output),
            &["error: gtp:sh mock ", "runs/othello-games-1/games.ggf"],
        );
        assert_eq!(serde_json::from_slice::<Value>(&output.stdout).unwrap()["losses"], 2);
        assert_eq!(place.text("runs/othello-games-1/games.ggf").matches(":r]").count(), 2);
    }
}

#[test]
fn a_player_that_oversteps_its_time_loses() {
    let place = place_with_engine(
        "while read -r command rest; do [ $command = genmove ] && sleep 0.3; printf '= a2\\n\\n'; done",
    );
    let result =
        result_of(&against_random(&place, "gtp:sh mock", "-n 2 --minutes 0.002,0 -o games.ggf"));
    assert!(result["losses"] == 2 && place.text("games.ggf").matches(":t]").count() == 2);
}

#[test]
fn an_interrupted_match_keeps_its_games() {
    let place = Place::new();
    let running = Running::until(
        &place,
        "othello match default random -n 200 --sims 200 -o games.ggf",
        "10/200",
    );
    let (code, said) = running.end("INT");
    assert!(code == Some(1) && said.contains("are in games.ggf"), "{said}");
    assert!(place.run("othello replay games.ggf").0["games"].as_array().unwrap().len() >= 10);
}

#[test]
fn mistakes_are_named() {
    let place = Place::new();
    place.refuses(
        "othello match default nobody",
        1,
        &["nobody: there is no such folder", "gtp:COMMAND"],
    );
    place.refuses("othello match default data", 1, &["data/model.safetensors"]);
    place.refuses("othello match random gtp:./absent", 1, &["gtp:./absent cannot be started"]);
    place.refuses("othello match random nboard:ntest", 2, &["nboard:DEPTH:COMMAND"]);
    place.refuses(
        "othello match random random --sims 1,2,3",
        2,
        &["--sims has 3 values for 2 players"],
    );
    place.refuses("othello match random random -n 0", 2, &["--games must be from 1"]);
    fs::write(place.path("odd.ggf"), "(;BO[4 ---- -O*- -*O- *--- *];)").unwrap();
    place.refuses(
        "othello match random gtp:true --openings odd.ggf",
        1,
        &["odd.ggf: game 1", "GTP cannot"],
    );
    let full = place.command("othello match random random -o /dev/full").output().unwrap();
    assert_mentions(&messages(&full), &["/dev/full: No space", "are in runs/othello-games-1"]);
    place.refuses("othello gtp random", 2, &["`random` is no net"]);
}

#[test]
#[ignore = "needs Debian's grhino"]
fn the_embedded_net_beats_a_real_engine_from_mirrored_starts_too() {
    let place = Place::new();
    let mirrored = "(;GM[Othello]BO[8 -------- -------- -------- ---*O--- ---O*--- -------- -------- -------- *]B[c5];)";
    fs::write(place.path("mirrored.ggf"), mirrored).unwrap();
    let play = |flags: &str| {
        let mut command = place.command(&format!("othello match --json --sims 32 {flags}"));
        result_of(&command.args(["default", "gtp:/usr/games/gtp-rhino -l 1"]).output().unwrap())
    };
    assert!(number(&play("-n 20")["wins"]) >= 15.0);
    assert_eq!(games(&play("-n 2 --openings mirrored.ggf")), 2.0);
}

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::support::{Place, assert_mentions, messages};

/// A 4x4 game in which the fourth move leaves Black none.
const TO_A_PASS: [&str; 4] = ["b1", "c1", "d3", "a1"];

pub fn converse(place: &Place, line: &str, said: &str) -> String {
    let mut engine = place.command(line).stdin(Stdio::piped()).spawn().unwrap();
    engine.stdin.take().unwrap().write_all(said.as_bytes()).unwrap();
    let output = engine.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", messages(&output));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn assert_replies(talk: &[(&str, &str)]) {
    let said: String = talk.iter().map(|(command, _)| format!("{command}\r\n")).collect();
    let heard = converse(&Place::new(), "othello gtp --sims 8", &said);
    let wanted: Vec<_> = talk.iter().map(|it| it.1).filter(|it| !it.is_empty()).collect();
    assert_eq!(heard.split_terminator("\n\n").map(str::trim_end).collect::<Vec<_>>(), wanted);
}

#[test]
fn gtp_has_ids_comments_and_the_standard_errors() {
    assert_replies(&[
        ("1 protocol_version", "=1 2"),
        ("  # nothing", ""),
        ("name\t# who?", "= shardwise"),
        ("known_command reg_genmove", "= true"),
        ("known_command dance", "= false"),
        ("22 dance", "?22 unknown command"),
        ("set_game Othello", "="),
        ("set_game Go", "? unsupported game"),
        ("boardsize 19", "? unacceptable size"),
        ("komi nan", "? syntax error"),
        ("undo", "? cannot undo"),
        ("play b a1", "? illegal move"),
        ("play b pass", "? illegal move"),
        ("play red d3", "? syntax error"),
        ("genmove w", "? it is not white's turn"),
        ("final_score", "? cannot score"),
        ("time_settings 60 0 0", "="),
        ("PLAY Black D3", "="),
        ("quit", "="),
        ("name", ""),
    ]);
}

#[test]
fn gtp_takes_a_forced_pass_said_or_unsaid_and_scores_the_end() {
    let opening: Vec<_> = TO_A_PASS
        .iter()
        .zip("bwbw".chars())
        .map(|(it, colour)| format!("play {colour} {it}"))
        .collect();
    let mut talk = vec![("boardsize 4", "=")];
    talk.extend(opening.iter().map(|it| (it.as_str(), "=")));
    talk.extend([
        ("reg_genmove b", "= pass"),
        ("play b pass", "="),
        ("undo", "="),
        ("genmove b", "= pass"),
        ("undo", "="),
    ]);
    talk.extend([
        ("play w c4", "="),
        ("undo", "="),
        ("reg_genmove b", "= pass"),
        ("boardsize 8", "="),
    ]);

    let wipeout = ["e6", "f4", "e3", "f6", "g5", "d6", "e7", "f5", "c5"];
    let plays: Vec<_> = wipeout
        .iter()
        .zip("bw".chars().cycle())
        .map(|(it, colour)| format!("play {colour} {it}"))
        .collect();
    talk.extend(plays.iter().map(|it| (it.as_str(), "=")));
    talk.extend([
        ("genmove w", "= pass"),
        ("play b pass", "="),
        ("final_score", "= B+64"),
        ("komi 64.5", "="),
        ("final_score", "= W+0.5"),
    ]);
    assert_replies(&talk);
}

#[test]
fn nboard_answers_each_command_and_does_not_play_its_own_move() {
    let game = "(;GM[Othello]BO[4 ---- -O*- -*O- ---- *]B[b1];)";
    let said = format!(
        "nboard 2\nset depth 8\nset contempt 0\nwhatever\nset game {game}\ngo\ngo\nhint 2\nmove C1/0.5/1\nmove D3\nmove a1\ngo\nanalyze\nlearn\nmove H8\n"
    );
    let heard = converse(&Place::new(), "othello nboard", &said);
    assert_eq!(heard.matches("=== A1/10.00/").count(), 2, "{heard}");
    assert_eq!((heard.matches("search ").count(), heard.matches("analysis ").count()), (2, 5));
    assert_mentions(
        &heard,
        &[
            "set myname shardwise\n",
            "search A1 10.00 0 100%\n",
            "=== PA/",
            "analysis 0 -10.00\n",
            "analysis 1 10.00\n",
            "learned\n",
            "status error: black may not play H8",
        ],
    );
}

#[test]
fn a_ping_ends_a_search_that_would_take_for_ever() {
    let place = Place::new();
    let mut engine =
        place.command("othello nboard --exact 30").stdin(Stdio::piped()).spawn().unwrap();
    let (mut input, output) = engine.stdin.take().zip(engine.stdout.take()).unwrap();
    let mut heard = BufReader::new(output).lines().map(Result::unwrap);
    writeln!(
        input,
        "set game (;BO[6 ------ ------ --O*-- --*O-- ------ ------ *]B[c2]W[b2];)\nhint 9"
    )
    .unwrap();
    assert_eq!(heard.next().unwrap(), "status thinking");
    writeln!(input, "ping 7\nset game (;BO[10];)\ngo\nquit").unwrap();
    let rest = heard.collect::<Vec<_>>().join("\n");
    assert_mentions(&rest, &["pong 7", "not 10", "the position is unknown"]);
    assert!(!rest.contains("100%") && engine.wait().unwrap().success(), "{rest}");
}

#[test]
fn the_lines_of_a_hint_have_one_depth_with_either_kind_of_net() {
    let place = Place::new();
    place.run("othello train --blocks 1 --channels 8 --minutes 0 -o resnet");
    for player in ["default", "resnet"] {
        let said = "set depth 6\nmove f5\nmove d6\nhint 9\n";
        let heard = converse(&place, &format!("othello nboard {player}"), said);
        let fields = |word: &str| -> Vec<Vec<&str>> {
            heard
                .lines()
                .filter(|it| it.starts_with(word))
                .map(|it| it.split(' ').collect())
                .collect()
        };
        let (lines, nodes) = (fields("search "), fields("nodestats ")[0][1].parse::<u64>());
        assert!(lines.len() == 5 && lines.iter().all(|it| it[4] == lines[0][4]), "{heard}");
        assert!(nodes.unwrap() > 400 && (lines[0][4] == "6" || player == "resnet"), "{heard}");
    }
}

/// No search of these would ever end by itself.
#[test]
fn a_clock_or_quit_ends_a_search() {
    let (place, start) = (Place::new(), "BO[6 ------ ------ --O*-- --*O-- ------ ------ *]");
    for (command, said, answer) in [
        ("nboard", format!("set game (;TI[10:00]{start}B[c2//599.5]W[b2];)\ngo\n"), "=== "),
        (
            "nboard",
            format!("set game (;TI[9:00]TB[9]{start};)\nmove c2//8.5\nmove b2\ngo\n"),
            "=== ",
        ),
        ("nboard", format!("set game (;{start}B[c2]W[b2];)\nhint 9\nquit\n"), "search "),
        ("gtp", "time_settings 1 0 0\n7 genmove b\n".into(), "=7 "),
        ("gtp", "time_settings 9999 0 0\ntime_left b 0.5 0\n7 genmove b\n".into(), "=7 "),
    ] {
        let heard = converse(&place, &format!("othello {command} --exact 30"), &said);
        assert!(heard.contains(answer) && !heard.contains("100%"), "{said}{heard}");
    }
}

//! One set of games, in each format and as people spell it.

use std::fs;

use super::*;
use crate::rules::{Game, Move, Size, Square};

/// Finished ones, passes among them.
fn games() -> Vec<Game> {
    let mut rng = fastrand::Rng::with_seed(1);
    let games: Vec<_> = (0..30).map(|_| Game::random(Size::EIGHT, 60, &mut rng)).collect();
    assert!(games.iter().any(|it| it.moves().contains(&Move::Pass)));
    games
}

fn placed(game: &Game) -> impl Iterator<Item = Square> {
    game.moves().iter().filter_map(|&it| if let Move::Place(it) = it { Some(it) } else { None })
}

fn words(game: &Game) -> Vec<String> {
    placed(game).map(|it| it.to_string()).collect()
}

fn parse(text: &str) -> Result<Vec<Record>, String> {
    parse_games(text.as_bytes(), Path::new("games"))
}

#[track_caller]
fn assert_reads(head: &str, write: impl Fn(&Game) -> String) {
    let text = head.to_owned() + &games().iter().map(write).collect::<String>();
    let found = parse(&text).unwrap_or_else(|cause| panic!("{cause}\n{text}"));
    assert!(found.into_iter().map(|it| it.game).eq(games()), "{text}");
}

fn wthor(games: &[Game]) -> Vec<u8> {
    let mut bytes = vec![20, 26, 1, 1, games.len() as u8, 0, 0, 0, 0, 0, 0xcd, 7, 8, 0, 22, 0];
    for game in games {
        bytes.extend([1, 0, 2, 0, 0, 1, (32 + game.result().unwrap() / 2) as u8, 32]);
        let codes = placed(game).map(|it| (10 * (it.index() / 8 + 1) + it.index() % 8 + 1) as u8);
        bytes.extend(codes.chain([0; 60]).take(60));
    }
    bytes
}

#[test]
fn transcripts_may_have_separators_passes_titles_and_other_columns() {
    assert_reads("", |it| words(it).concat().to_lowercase() + "\n");
    assert_reads("\u{feff}Openings from f5\r\n\r\n", |it| words(it).join(" ") + "\r\n,,\r\n");
    assert_reads("# f5d6\n", |it| format!("7. {}\r", words(it).join("-")));
    assert_reads("", |it| format!("1. {}\n", words(it).join(" ")) + "2.\n");
    assert_eq!(parse("1. f5 d6 c3\n2. f5 f6 e6\n").unwrap().len(), 2);
    assert_reads("id;black;moves;score\n", |it| {
        format!("12;\"Ann B\";{};+4\n", words(it).concat())
    });
    assert_reads("", |it| format!("R1,55%,g1,{},W12\n", words(it).concat()));
    assert_reads("", |it| format!("Game #3: {} # e3 is next\n", words(it).join(" ")));
    for pass in ["PA", "pass", "ps", "--"] {
        let word = |it: &Move| if *it == Move::Pass { pass.into() } else { it.to_string() };
        for between in ["", ", "] {
            assert_reads("", |it| Vec::from_iter(it.moves().iter().map(word)).join(between) + "\n");
        }
    }
    assert_eq!(parse("e3d3").unwrap()[0].game.positions()[0].board.own, 1 << 27 | 1 << 36);
}

#[test]
fn pgn_may_have_comments_variations_and_no_tags() {
    let numbered = |game: &Game, between: &str| {
        let pair = |(at, it): (usize, &[String])| format!("{}.{between}{}\n", at + 1, it.join(" "));
        words(game).chunks(2).enumerate().map(pair).collect::<String>()
    };
    assert_reads("", |it| numbered(it, " "));
    assert_reads("My games\n", |it| {
        format!("[Event \"x\"]\r\n[Round \"1\"]\r\n\r\n{}33-31\n\n", numbered(it, ""))
    });
    assert_reads("", |it| {
        let moves = words(it).join("! {a (;comment} (2... h8 {)} (a1)) $3 ; [rest\n");
        format!("[Black \"a\"] {} *\n", moves.to_lowercase())
    });

    let text = "[Black \"A \\\"B\\\" C\"]\n[White \"D \"E\"\"]\n[Site \"F\"]\n[Result \"20-44\"]\n1. f5\n\
                [FEN \"8/8/8/3ppp2/3Pp3/8/8/8 w - - 0 1\"]\n1... d6 1/2-1/2";
    let [first, second] = &parse(text).unwrap()[..] else { panic!() };
    let tags = ["PB", "PW", "SITE", "RE"].map(|it| first.tag(it).unwrap());
    assert_eq!(tags, ["A \"B\" C", "D \"E\"", "F", "-24.000"]);
    assert_eq!((second.game.positions()[0], second.tag("RE")), (first.game.now(), Some("1/2-1/2")));
}

#[test]
fn wthor_takes_its_names_from_the_files_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("games");
    fs::write(&path, wthor(&games())).unwrap();
    let records = read_games(&path).unwrap();
    assert!(records.iter().map(|it| &it.game).eq(&games()));
    let lead = |it: &Record| it.tag("RE").unwrap().parse::<f32>().ok().map(|it| it as i32);
    assert!(records.iter().all(|it| lead(it) == it.game.result()));
    assert_eq!(records[0].tag("PB"), Some("player 2"));

    let mut players = vec![0; 16 + 3 * 20];
    players[16 + 2 * 20..][..6].copy_from_slice(b"Ren\xe9\0x");
    fs::write(folder.path().join("wthor.jou"), players).unwrap();
    let record = read_games(&path).unwrap().remove(0);
    let tags = ["PB", "PW", "PC", "DT"].map(|it| record.tag(it).unwrap());
    assert_eq!(tags, ["René", "player 256", "tournament 1", "1997"]);
}

#[test]
fn a_fault_is_named_with_its_place() {
    for (text, cause) in [
        ("f5d6\nf5d6a1", "line 2: move 3: black may not play A1"),
        ("f5d6z9c4", "line 1: `z9` is not a move"),
        ("f5d6c", "`c` is not a move"),
        ("f5 d6 cc d3", "`cc` is not a move"),
        ("f5 d6 c9", "`c9` is not a move"),
        (
            "[Black \"a\"]\n1. f5 d6\n[Black \"b\"]\n1. f5 f5",
            "line 3, game 2: move 2: white may not play F5",
        ),
        ("[Black \"a\"]\n1. f5\n2. Nf3", "line 3, game 1: `Nf` is not a move"),
        ("1. f5 d6 *\n1. f9 d6 2. c3 *", "line 2, game 2: `f9` is not a move"),
        ("1. f5 {d6", "is never closed"),
        ("[Black \"a\n1. f5", "is not a tag"),
        ("nothing here", "no game"),
    ] {
        let found = parse(text).unwrap_err();
        assert!(found.contains(cause), "{found}");
    }
    let (sound, path) = (wthor(&games()), Path::new("games.WTB"));
    let changed = |at: usize, byte| [&sound[..at], &[byte], &sound[at + 1..]].concat();
    for (bytes, cause) in [
        (sound[..200].to_vec(), "says 30 games, but it holds 2 and 48 bytes"),
        (sound[..9].to_vec(), "too short"),
        (changed(12, 10), "10×10"),
        (changed(16 + 68 + 9, 19), "game 2: move 2: 19 is no square"),
        (changed(16 + 8, 11), "game 1: move 1: black may not play A1"),
    ] {
        let found = parse_games(&bytes, path).unwrap_err();
        assert!(found.contains(cause), "{found}");
    }
}

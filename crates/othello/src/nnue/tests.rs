use std::path::Path;

use super::patterns::{INDEXER, PATTERNS, VIEWS};
use super::*;
use crate::library::{Learner, LearnerOptions, Optimizer};
use crate::rules::{Board, Game, Move, Size, Square};
use crate::simd::{Isa, Portable, with_simd};

/// Of all sizes, and with passes and ends among them.
fn boards(games: usize) -> Vec<Board> {
    let mut rng = fastrand::Rng::with_seed(1);
    let game = |side: usize| Game::random(side.try_into().unwrap(), 60, &mut rng);
    let games: Vec<_> = [4, 6, 8].repeat(games).into_iter().map(game).collect();
    games.iter().flat_map(|it| it.positions()).map(|it| it.board).collect()
}

#[test]
fn an_index_is_its_patterns_digits_on_the_turned_board() {
    for board in boards(5).into_iter().filter(|it| it.size == Size::EIGHT) {
        let indices = INDEXER.indices(Portable, board).0;
        for (at, &index) in indices[..VIEWS * PATTERNS.len()].iter().enumerate() {
            let digit = |name: &str| {
                let Ok(Move::Place(square)) = name.parse() else { panic!("{name}") };
                let turn = |it: Square, _| Square::at(it.index() % 8, 7 - it.index() / 8);
                let bit = (0..at % VIEWS).fold(square, turn).bit();
                u16::from(board.own & bit != 0) + 2 * u16::from(board.other & bit != 0)
            };
            let digits = PATTERNS[at / VIEWS].rsplit(' ').map(digit);
            assert_eq!(index, digits.fold(0, |sum, it| 3 * sum + it));
        }
    }
}

#[test]
fn every_instruction_set_gives_the_same_estimate_even_where_sums_overflow() {
    let huge =
        Nnue::rounded(Nnue::parameters().iter().map(|it| vec![1e9; it.elements()]).collect());
    for net in [Nnue::embedded(), Nnue::random(1), huge] {
        for board in boards(4) {
            let wanted = net.estimate(Portable, board);
            assert!(wanted.score.abs() <= board.size.area() as i32 * DISC);
            for isa in Isa::available() {
                assert_eq!(with_simd!(isa, |s| net.estimate(s, board)), wanted, "{isa:?}");
            }
        }
    }
}

#[test]
fn the_integers_compute_what_the_graph_does_and_survive_their_file() {
    let boards: Vec<_> = boards(3).into_iter().filter(|it| it.moves() != 0).collect();
    let mut batch = Batch::default();
    boards.iter().for_each(|it| batch.push(*it, it.score() as f32));
    let shown = |net: &crate::library::Net, boards| {
        let outputs = forward(net, boards);
        net.graph().output("outputs", &outputs);
        outputs
    };
    let options = LearnerOptions::new(Optimizer::adam(0.01), 20);
    let mut learner = Learner::new(shown, loss, boards.len(), options).unwrap();
    for _ in 0..20 {
        learner.step(boards.len(), &batch.inputs()).unwrap();
    }
    let tensors =
        Nnue::parameters().into_iter().map(|it| learner.parameter(&it.name).unwrap().into());
    let mut file = Vec::new();
    Nnue::rounded(tensors.collect()).write(&mut file).unwrap();
    let net = Nnue::parse(&file, Path::new("net")).unwrap();

    let outputs = learner.evaluate(boards.len(), &batch.inputs()).unwrap();
    let mut largest = 0f32;
    for (board, wanted) in boards.iter().zip(outputs.get("outputs").unwrap().chunks(2)) {
        let unit = OUTPUT_UNIT * (board.size.area() as i32 * DISC) as f32;
        let found = net.estimate(Portable, *board);
        assert!((found.score as f32 / unit - wanted[0]).abs() < 0.06, "{found:?} {wanted:?}");
        let least = DISC as f32 / 2.0 / unit;
        assert!((found.spread as f32 / unit - wanted[1].max(least)).abs() < 0.06);
        largest = largest.max(wanted[0].abs());
    }
    assert!(largest > 1.0 && file.len() < 4_000_000);

    let version = file.windows(11).position(|it| it == b"version\":\"1").unwrap();
    file[version + 10] = b'2';
    let refusal = Nnue::parse(&file, Path::new("net")).err().unwrap().to_string();
    assert!(refusal.contains("version 2") && refusal.contains("update shardwise"), "{refusal}");
}

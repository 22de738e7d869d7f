//! Both searches against the solver, on endgames that are full of passes.

use super::tree::{Leaf, ROOT, Tree};
use super::{Gumbel, Strength, Thinker};
use crate::net::{Compute, Evaluation, Model, Server, utility};
use crate::rules::{Board, Game, Move, Size, Solver, Square, Stop, squares};

const BLANK: Evaluation = Evaluation { logits: [0.0; 64], value: 0.0, margin: 0.0 };

fn score(board: Board) -> i32 {
    Solver::default().solve(board, Stop::default()).unwrap().score
}

/// Boards with a choice, where some move makes the other side pass and the game goes on.
fn boards_before_a_pass(empties: usize) -> impl Iterator<Item = Board> {
    let (mut rng, size) = (fastrand::Rng::with_seed(7), Size::try_from(6).unwrap());
    let boards =
        std::iter::repeat_with(move || Game::random(size, 32 - empties, &mut rng).now().board);
    let forces_a_pass =
        |board: Board, square| board.play(square).moves() == 0 && !board.play(square).is_over();
    boards.filter(move |&it| {
        it.moves().count_ones() > 1 && squares(it.moves()).any(|square| forces_a_pass(it, square))
    })
}

fn keeps_the_outcome(board: Board, square: Square) -> bool {
    (-score(board.play(square))).signum() == score(board).signum()
}

#[test]
fn a_value_keeps_its_side_through_a_pass() {
    for board in boards_before_a_pass(6).take(60) {
        let mut tree = Tree::new(board, 0);
        let visit = |tree: &mut Tree, from| {
            if let Leaf::Unknown(index) = tree.descend(from, &mut Solver::default()) {
                let margin = score(tree.nodes[index].board) as f32;
                tree.expand(
                    index,
                    &Evaluation { value: utility(margin, board.size), margin, ..BLANK },
                );
            }
        };
        visit(&mut tree, ROOT);
        for child in tree.children(ROOT) {
            visit(&mut tree, child);
            let truth = -score(board.play(tree.nodes[child].square)) as f32;
            assert_eq!(tree.nodes[child].margin(), truth);
            assert_eq!(tree.nodes[child].value(), utility(truth, board.size));
        }
    }
}

#[test]
fn gumbel_search_finds_the_win_with_a_net_that_knows_nothing_or_shuns_every_legal_move() {
    let (mut rng, mut solver) = (fastrand::Rng::with_seed(8), Solver::default());
    for (board, logit) in boards_before_a_pass(4).take(60).zip([0.0, -1e4].into_iter().cycle()) {
        let mut search = Gumbel::new(board, 600, 0);
        while let Some(leaf) = search.question(&mut solver, &mut rng) {
            let logits =
                std::array::from_fn(|it| if leaf.moves() >> it & 1 == 1 { logit } else { 0.0 });
            search.answer(&Evaluation { logits, ..BLANK });
        }
        let conclusion = search.conclusion();
        assert!((conclusion.policy.iter().sum::<f32>() - 1.0).abs() < 1e-5);
        assert!(keeps_the_outcome(board, conclusion.square), "{board:?}");
    }
}

#[test]
fn gumbel_search_spends_no_more_than_its_simulations() {
    let (mut rng, mut solver) = (fastrand::Rng::with_seed(9), Solver::default());
    for simulations in 2..40 {
        let board = Game::random(Size::EIGHT, simulations, &mut rng).now().board;
        let (mut search, mut asked) = (Gumbel::new(board, simulations, 0), 0);
        while search.question(&mut solver, &mut rng).is_some() {
            search.answer(&BLANK);
            asked += 1;
        }
        assert!((3..=simulations + 1).contains(&asked), "{asked} for {simulations}");
    }
}

#[test]
fn the_playing_search_wins_won_endgames_and_rates_a_forced_pass() {
    let server = Server::start(&Compute { threads: Some(1), ..Compute::default() }).unwrap();
    let mut thinker = Thinker::new(server.into(), Model::embedded().unwrap());
    for board in boards_before_a_pass(4).take(30) {
        let line =
            thinker.best(board, Strength { simulations: 3000, exact: 0 }, Stop::default()).unwrap();
        assert!(matches!(line.moves[0], Move::Place(square) if keeps_the_outcome(board, square)));

        let stuck =
            squares(board.moves()).map(|it| board.play(it)).find(|it| it.moves() == 0).unwrap();
        let line = thinker.best(stuck, Strength::default(), Stop::default()).unwrap();
        assert_eq!((line.moves[0], line.margin), (Move::Pass, score(stuck) as f32));
    }
}

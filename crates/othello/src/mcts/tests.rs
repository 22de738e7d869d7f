//! Both searches against the solver, on endgames that are full of passes.

use super::Gumbel;
use super::tree::{Leaf, ROOT, Tree};
use crate::alpha_beta::Searcher;
use crate::compute::Compute;
use crate::model::{Model, utility};
use crate::resnet::{Evaluation, Resnet, Shape};
use crate::rules::{Board, Game, Move, Size, Square, squares};
use crate::thinker::{Effort, Strength, Thinkers};

const BLANK: Evaluation = Evaluation { logits: [0.0; 64], value: 0.0, margin: 0.0 };

fn score(board: Board) -> i32 {
    Searcher::solver().solve(board).0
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
            if let Leaf::Unknown(index) = tree.descend(from, &mut Searcher::solver()) {
                let margin = score(tree.nodes[index].board) as f32;
                tree.expand(
                    index,
                    &Evaluation { value: utility(margin, 0.0, board.size), margin, ..BLANK },
                );
            }
        };
        visit(&mut tree, ROOT);
        for child in tree.children(ROOT) {
            visit(&mut tree, child);
            let truth = -score(board.play(tree.nodes[child].square)) as f32;
            assert_eq!(tree.nodes[child].margin(), truth);
            assert_eq!(tree.nodes[child].value(), utility(truth, 0.0, board.size));
        }
    }
}

#[test]
fn gumbel_search_finds_the_win_with_a_net_that_knows_nothing_or_shuns_every_legal_move() {
    let (mut rng, mut solver) = (fastrand::Rng::with_seed(8), Searcher::solver());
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
    let (mut rng, mut solver) = (fastrand::Rng::with_seed(9), Searcher::solver());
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
    let compute = Compute { threads: Some(1), ..Compute::default() };
    let model = Model::Resnet(Resnet::untrained(Shape { blocks: 1, channels: 8 }));
    let mut thinker = Thinkers::new(&compute).unwrap().start(model).unwrap();
    let unsolved = Effort { strength: Strength::new(3000, 0), ..Effort::default() };
    for board in boards_before_a_pass(4).take(30) {
        let line = thinker.best(board, unsolved).unwrap();
        assert!(matches!(line.moves[0], Move::Place(square) if keeps_the_outcome(board, square)));

        let stuck =
            squares(board.moves()).map(|it| board.play(it)).find(|it| it.moves() == 0).unwrap();
        let line = thinker.best(stuck, Effort::default()).unwrap();
        assert_eq!((line.moves[0], line.margin), (Move::Pass, score(stuck) as f32));
    }
}

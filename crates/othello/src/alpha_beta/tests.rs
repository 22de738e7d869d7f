//! The search against plain minimax, on every instruction set and with nets that know nothing.

use std::sync::atomic::AtomicBool;

use super::*;
use crate::library::Parameter;
use crate::rules::{Game, Size, squares};
use crate::simd::Portable;

/// Alpha-beta with nothing else.
fn naive(board: Board, mut alpha: i32, beta: i32) -> i32 {
    if board.moves() == 0 {
        return if board.is_over() { board.score() } else { -naive(board.passed(), -beta, -alpha) };
    }
    for square in squares(board.moves()) {
        if alpha < beta {
            alpha = alpha.max(-naive(board.play(square), -beta, -alpha));
        }
    }
    alpha
}

fn truth(board: Board) -> i32 {
    naive(board, -65, 65)
}

fn random_board(side: usize, empties: usize, rng: &mut fastrand::Rng) -> Board {
    let size = Size::try_from(side).unwrap();
    Game::random(size, size.area() - 4 - empties, rng).now().board
}

#[test]
fn exact_scores_are_those_of_minimax_whatever_the_net_and_the_table() {
    let mut rng = fastrand::Rng::with_seed(3);
    let searcher = |(at, isa): (usize, Isa)| {
        let net = if at == 0 { Nnue::embedded() } else { Nnue::random(at as u64) };
        Searcher { isa, memory: 0, ..Searcher::new(net) }
    };
    let mut searchers: Vec<_> =
        Isa::available().chain([Isa::fastest()]).enumerate().map(searcher).collect();
    for side in [4, 6, 8].repeat(25) {
        let board = random_board(side, rng.usize(..13), &mut rng);
        for board in [board, board.passed()] {
            let each: Vec<_> =
                squares(board.moves()).map(|it| (it, -truth(board.play(it)))).collect();
            let best = each.iter().map(|it| it.1).max().unwrap_or_else(|| truth(board));
            for searcher in &mut searchers {
                let (score, played) = searcher.solve(board);
                assert_eq!(score, best, "{board:?} {:?}", searcher.isa);
                let Move::Place(square) = played else { continue };
                assert!(each.contains(&(square, best)));
                let found = searcher.search(board, usize::MAX, Limits::none()).moves;
                assert_eq!(found.len(), each.len());
                assert!(found.iter().all(|it| each.contains(&(it.square, it.score / DISC))));
            }
        }
    }
}

/// Here the searches that prune come first, and leave their guesses in the table.
#[test]
fn threads_and_rough_searches_leave_a_deep_score_exact() {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut shared = Searcher { threads: 3, ..Searcher::solver() };
    for side in [8, 8, 6, 8] {
        let board = random_board(side, 19, &mut rng);
        let (score, Move::Place(square)) = shared.solve(board) else { continue };
        let reply = |it| Searcher::solver().solve(board.play(it)).0;
        assert_eq!(Some(score), squares(board.moves()).map(|it| -reply(it)).max(), "{board:?}");
        assert_eq!(score, -reply(square));
    }
    // The 4×4 board's score is published: White wins by 11 to 3.
    assert_eq!(shared.solve(Board::start(4.try_into().unwrap())).0, -10);
}

#[test]
fn a_shallow_search_is_minimax_over_the_estimates() {
    fn minimax(net: &Nnue, board: Board, plies: u32) -> i32 {
        match squares(board.moves())
            .filter(|_| plies > 0)
            .map(|it| -minimax(net, board.play(it), plies - 1))
            .max()
        {
            Some(best) => best,
            None if plies == 0 || board.is_over() => net.estimate(Portable, board).score,
            None => -minimax(net, board.passed(), plies),
        }
    }
    // It expects such errors that it prunes nothing.
    let mut rng = fastrand::Rng::with_seed(5);
    let draw = |it: Parameter| {
        let value = |at: usize| match (it.name.as_str(), 2 * at >= it.elements()) {
            ("stage.hidden", _) | ("output.weight", true) => 1.0,
            _ => 0.2 * (rng.f32() - 0.5),
        };
        (0..it.elements()).map(value).collect()
    };
    let net = Nnue::rounded(Nnue::parameters().into_iter().map(draw).collect());
    for board in
        (0..120).map(|it| random_board(8, 15 + it % 40, &mut rng)).filter(|it| it.moves() != 0)
    {
        for plies in [1, 2, 5] {
            let limits = Limits { plies: Some(plies), ..Limits::default() };
            let found = Searcher::new(net.clone()).search(board, 1, limits);
            assert_eq!(
                (found.moves[0].score, found.depth),
                (minimax(&net, board, plies), Depth::of(plies))
            );
        }
    }
}

#[test]
fn a_budget_of_positions_is_about_kept_and_repeats_with_any_threads() {
    let mut rng = fastrand::Rng::with_seed(6);
    for empties in [50, 40, 30, 24] {
        let board = random_board(8, empties, &mut rng);
        let [first, second] = [1, 4].map(|threads| {
            let mut searcher = Searcher { threads, ..Searcher::solver() };
            let found =
                searcher.search(board, 3, Limits { nodes: Some(50_000), ..Limits::default() });
            let line = searcher.line(board, found.moves[0].square, found.depth);
            (found.moves, line, searcher.nodes)
        });
        assert_eq!(first, second);
        assert!((25_000..120_000).contains(&first.2) && first.1.len() > 3, "{first:?}");
        let mut game =
            Game::new(crate::rules::Position { board, turn: crate::rules::Colour::Black });
        first.1.into_iter().for_each(|it| game.play(it).unwrap());
    }
}

#[test]
fn a_search_that_is_stopped_at_once_still_has_a_move_and_claims_no_solution() {
    let board = Board::start(6.try_into().unwrap());
    let stop = Stop { flag: Some(&AtomicBool::new(true)), deadline: None };
    let found = Searcher { threads: 2, ..Searcher::solver() }.search(
        board,
        9,
        Limits { stop, ..Limits::none() },
    );
    assert_eq!((found.moves.len(), found.depth), (4, Depth::of(1)));
}

//! Moves, flips and stable discs. The lanes of a quad follow the four lines through a square at once:
//! its row, its rising diagonal, its column and its falling diagonal.

use super::Square;
use crate::simd::{Quad, Simd};

/// From a square's bit to that of the next square on each line.
const STEPS: [u64; 4] = [1, 7, 8, 9];
const COLUMN_A: u64 = 0x0101_0101_0101_0101;
const SIDES: u64 = COLUMN_A | COLUMN_A << 7;
const TOP_AND_BOTTOM: u64 = 0xff | 0xff << 56;

/// For each square, the rays towards higher bits and then those towards lower ones.
static RAYS: [[[u64; 4]; 2]; 64] = {
    let steps = [(0, 1), (1, -1), (1, 0), (1, 1), (0, -1), (-1, 1), (-1, 0), (-1, -1)];
    let (mut rays, mut index) = ([[[0; 4]; 2]; 64], 0);
    while index < 64 * 8 {
        let (square, (down, right)): (usize, (i32, i32)) = (index / 8, steps[index % 8]);
        let (mut row, mut column) = (square as i32 / 8 + down, square as i32 % 8 + right);
        while 0 <= row && row < 8 && 0 <= column && column < 8 {
            rays[square][index / 4 % 2][index % 4] |= 1 << (8 * row + column);
            (row, column) = (row + down, column + right);
        }
        index += 1;
    }
    rays
};

/// The `empty` squares that the side with the discs `own` may play.
#[inline(always)]
pub fn moves<S: Simd>(s: S, own: u64, other: u64, empty: u64) -> u64 {
    let (step, own) = (s.quad(STEPS), s.splat(own));
    // Without the sides, no shift along a row or a diagonal can wrap round to the next row.
    let other = s.splat(other) & s.quad([!SIDES, !SIDES, u64::MAX, !SIDES]);
    let (mut up, mut down) = (other & (own << step), other & (own >> step));
    up = up | (other & (up << step));
    down = down | (other & (down >> step));
    // Two discs at a time, for lines of up to six.
    let (pairs, double) = (other & (other << step), step + step);
    for _ in 0..2 {
        up = up | (pairs & (up << double));
        down = down | ((pairs >> step) & (down >> double));
    }
    ((up << step) | (down >> step)).union() & empty
}

/// The discs that a move to the empty `square` turns. It is legal if there are any.
#[inline(always)]
pub fn flips<S: Simd>(s: S, own: u64, other: u64, square: Square) -> u64 {
    let (own, not_other) = (s.splat(own), !s.splat(other));
    let (rising, falling) = (s.quad(RAYS[square.index()][0]), s.quad(RAYS[square.index()][1]));

    // Subtracting 1 borrows through the run of the other side's discs, up to the square that ends it.
    let ends = rising & not_other;
    let below_end = ends + s.splat(u64::MAX);
    let up = rising & below_end & !ends & !(ends & !below_end & own).where_zero();

    // No borrow runs downwards, so the first end is smeared over all that lies beyond it.
    let (step, mut beyond) = (s.quad(STEPS), falling & not_other);
    let double = step + step;
    beyond = beyond | (beyond >> step);
    beyond = beyond | (beyond >> double);
    beyond = beyond | (beyond >> (double + double));
    let run = falling & !beyond;
    let down = run & !((run >> step) & falling & own).where_zero();
    (up | down).union()
}

/// Some of `discs` that can never be turned. `outside` is what a small board lacks of the 8×8 one.
///
/// A disc is safe on a line that is full, or where it has the border or a stable disc of its own
/// colour as a neighbour. It is stable if it is safe on all four.
#[inline(always)]
pub fn stable<S: Simd>(s: S, discs: u64, empty: u64, outside: u64) -> u64 {
    let (column_h, mut step) = (COLUMN_A << 7, s.quad(STEPS));
    // The squares that a shift can reach without wrapping.
    let mut upwards = s.quad([!COLUMN_A, !column_h, u64::MAX, !COLUMN_A]);
    let mut downwards = s.quad([!column_h, !COLUMN_A, u64::MAX, !column_h]);
    let (mut above, mut below) = (s.splat(empty), s.splat(empty));
    for _ in 0..3 {
        above = above | (upwards & (above << step));
        below = below | (downwards & (below >> step));
        upwards = upwards & (upwards << step);
        downwards = downwards & (downwards >> step);
        step = step + step;
    }
    let border = SIDES | TOP_AND_BOTTOM;
    let open = (above | below) & !s.quad([SIDES, border, TOP_AND_BOTTOM, border]);

    let (step, mut stable) = (s.quad(STEPS), 0);
    loop {
        let anchors = s.splat(stable | outside);
        let more = discs & !(open & !((anchors << step) | (anchors >> step))).union();
        if more == stable {
            return stable;
        }
        stable = more;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{Board, Colour, Game, squares};
    use crate::simd::{Isa, with_simd};

    fn naive_flips(board: Board, square: Square) -> u64 {
        let side = board.size.side() as i32;
        let mut flips = 0;
        for (down, right) in (0..9).map(|it| (it / 3 - 1, it % 3 - 1)).filter(|&it| it != (0, 0)) {
            let (mut row, mut column) = (square.index() as i32 / 8, square.index() as i32 % 8);
            let mut line = 0;
            loop {
                (row, column) = (row + down, column + right);
                if !(0..side).contains(&row) || !(0..side).contains(&column) {
                    break;
                }
                let bit = 1 << (8 * row + column);
                if board.other & bit == 0 {
                    flips |= if board.own & bit != 0 { line } else { 0 };
                    break;
                }
                line |= bit;
            }
        }
        flips
    }

    fn random_games() -> impl Iterator<Item = Game> {
        let mut rng = fastrand::Rng::with_seed(1);
        let sides = [4, 6, 8].repeat(60).into_iter();
        sides.map(move |side| Game::random(side.try_into().unwrap(), 200, &mut rng))
    }

    #[test]
    fn moves_and_flips_are_those_of_a_walk_over_the_squares() {
        for game in random_games() {
            for board @ Board { own, other, .. } in game.positions().iter().map(|it| it.board) {
                for isa in Isa::available() {
                    let mut legal = 0;
                    for square in squares(board.empty()) {
                        let found = with_simd!(isa, |s| flips(s, own, other, square));
                        assert_eq!(found, naive_flips(board, square), "{square} {board:?} {isa:?}");
                        legal |= if found != 0 { square.bit() } else { 0 };
                    }
                    assert_eq!(with_simd!(isa, |s| moves(s, own, other, board.empty())), legal);
                }
            }
        }
    }

    #[test]
    fn a_stable_disc_keeps_its_colour_and_a_corner_or_a_full_board_is_stable() {
        for game in random_games() {
            let (size, last) = (game.size(), game.size().side() - 1);
            let corners = [(0, 0), (0, last), (last, 0), (last, last)];
            let corners: u64 = corners.iter().map(|it| Square::at(it.0, it.1).bit()).sum();
            for (at, position) in game.positions().iter().enumerate() {
                let (discs, empty) = (position.discs(Colour::Black), position.board.empty());
                for isa in Isa::available() {
                    let found = with_simd!(isa, |s| stable(s, discs, empty, !size.mask()));
                    let later = &game.positions()[at..];
                    assert!(later.iter().all(|it| found & !it.discs(Colour::Black) == 0));
                    let sure = if empty == 0 { discs } else { discs & corners };
                    assert_eq!(found & sure, sure, "{position:?} {isa:?}");
                }
            }
        }
    }
}

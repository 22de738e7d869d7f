//! The discs as the side to move sees them.

use super::{Size, Square};

/// Keeps a shift along a row or a diagonal from wrapping round to the next row.
const INNER_COLUMNS: u64 = 0x7e7e_7e7e_7e7e_7e7e;

/// For each square, the rays towards higher bits and then those towards lower ones.
static RAYS: [[u64; 8]; 64] = {
    let steps = [(0, 1), (1, -1), (1, 0), (1, 1), (0, -1), (-1, 1), (-1, 0), (-1, -1)];
    let (mut rays, mut index) = ([[0; 8]; 64], 0);
    while index < 64 * 8 {
        let (square, (down, right)): (usize, (i32, i32)) = (index / 8, steps[index % 8]);
        let (mut row, mut column) = (square as i32 / 8 + down, square as i32 % 8 + right);
        while 0 <= row && row < 8 && 0 <= column && column < 8 {
            rays[square][index % 8] |= 1 << (8 * row + column);
            (row, column) = (row + down, column + right);
        }
        index += 1;
    }
    rays
};

/// A smaller board lies in the top left corner of the 8×8 one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Board {
    /// The discs of the side to move.
    pub own: u64,
    pub other: u64,
    pub size: Size,
}

impl Board {
    /// The first position, as Black sees it.
    pub fn start(size: Size) -> Self {
        let (near, far) = (size.side() / 2 - 1, size.side() / 2);
        let own = Square::at(near, far).bit() | Square::at(far, near).bit();
        Self { own, other: Square::at(near, near).bit() | Square::at(far, far).bit(), size }
    }

    pub fn empty(self) -> u64 {
        self.size.mask() & !(self.own | self.other)
    }

    pub fn empties(self) -> u32 {
        self.empty().count_ones()
    }

    /// The squares that the side to move may play.
    #[inline]
    pub fn moves(self) -> u64 {
        let along = |step: u32, other: u64| {
            let (mut up, mut down) = (other & (self.own << step), other & (self.own >> step));
            up |= other & (up << step);
            down |= other & (down >> step);
            // Two discs at a time, for lines of up to six.
            let pairs = other & (other << step);
            for _ in 0..2 {
                up |= pairs & (up << (2 * step));
                down |= (pairs >> step) & (down >> (2 * step));
            }
            (up << step) | (down >> step)
        };
        let inner = self.other & INNER_COLUMNS;
        (along(1, inner) | along(7, inner) | along(8, self.other) | along(9, inner)) & self.empty()
    }

    /// The discs that a move to the empty `square` turns. It is legal if there are any.
    #[inline]
    pub fn flips(self, square: Square) -> u64 {
        let (rising, falling) = RAYS[square.index()].split_at(4);
        let mut flips = 0;
        for ray in rising {
            // The carry runs through the other side's discs and stops just past them.
            let end = (self.other | !ray).wrapping_add(1) & ray & self.own;
            flips |= end.saturating_sub(1) & ray;
        }
        for ray in falling {
            let end = (1 << 63 >> (ray & !self.other | 1).leading_zeros()) & ray & self.own;
            flips |= end.wrapping_neg().wrapping_mul(2) & ray;
        }
        flips
    }

    /// The board after a legal move, as the other side sees it.
    #[inline]
    pub fn play(self, square: Square) -> Self {
        self.turning(square, self.flips(square))
    }

    #[inline]
    pub(super) fn turning(self, square: Square, flips: u64) -> Self {
        Self { own: self.other ^ flips, other: self.own | flips | square.bit(), ..self }
    }

    pub fn passed(self) -> Self {
        Self { own: self.other, other: self.own, ..self }
    }

    /// Plays a move, and the pass that it may force. Multiplying by the sign turns a value of the
    /// new board into one for the side that has moved.
    pub fn advance(self, square: Square) -> (Self, f32) {
        let next = self.play(square);
        if next.moves() == 0 { (next.passed(), 1.0) } else { (next, -1.0) }
    }

    pub fn is_over(self) -> bool {
        self.moves() == 0 && self.passed().moves() == 0
    }

    /// The lead of the side to move if the game ends here. Empty squares go to the winner.
    pub fn score(self) -> i32 {
        let lead = self.own.count_ones() as i32 - self.other.count_ones() as i32;
        lead + lead.signum() * self.empties() as i32
    }

    /// A mix of the discs, whose highest bits index a table.
    pub fn mixed(self) -> u64 {
        let own = self.own.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (own ^ (own >> 32) ^ self.other.rotate_left(23) ^ self.other)
            .wrapping_mul(0xd6e8_feb8_6659_fd93)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{Game, squares};

    /// The number of lines of `depth` plies. A pass is a ply, and a finished game a line.
    fn perft(board: Board, depth: u32) -> u64 {
        match (depth, board.moves()) {
            (0, _) => 1,
            (_, 0) if board.is_over() => 1,
            (_, 0) => perft(board.passed(), depth - 1),
            (1, moves) => moves.count_ones().into(),
            (_, moves) => squares(moves).map(|square| perft(board.play(square), depth - 1)).sum(),
        }
    }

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

    #[test]
    fn perft_matches_to_depth_11() {
        let counts: Vec<_> = (1..=11).map(|it| perft(Board::start(Size::EIGHT), it)).collect();
        let known = [4, 12, 56, 244, 1396, 8200, 55092, 390216, 3005288, 24571284, 212258800];
        assert_eq!(counts, known);
    }

    #[test]
    fn moves_and_flips_are_those_of_a_walk_over_the_squares() {
        let mut rng = fastrand::Rng::with_seed(1);
        for side in [4, 6, 8].repeat(60) {
            let game = Game::random(side.try_into().unwrap(), 200, &mut rng);
            for board in game.positions().iter().map(|it| it.board) {
                let mut moves = 0;
                for square in squares(board.empty()) {
                    let flips = naive_flips(board, square);
                    assert_eq!(board.flips(square), flips, "{square} on {board:?}");
                    moves |= if flips != 0 { square.bit() } else { 0 };
                }
                assert_eq!(board.moves(), moves, "{board:?}");
            }
        }
    }

    #[test]
    fn empty_squares_go_to_the_winner_and_to_nobody_in_a_draw() {
        let board = |own, other| Board { own, other, size: 4.try_into().unwrap() };
        assert_eq!(board(0b0111, 1 << 27).score(), 14);
        assert_eq!(board(1 << 27, 0b0111).score(), -14);
        assert_eq!(board(1, 1 << 27).score(), 0);
    }
}

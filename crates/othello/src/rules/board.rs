//! The discs as the side to move sees them.

use super::{Size, Square, bitboards};
use crate::simd::Portable;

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

    #[inline(always)]
    pub fn empty(self) -> u64 {
        self.size.mask() & !(self.own | self.other)
    }

    #[inline(always)]
    pub fn empties(self) -> u32 {
        self.empty().count_ones()
    }

    /// The squares that the side to move may play.
    #[inline]
    pub fn moves(self) -> u64 {
        bitboards::moves(Portable, self.own, self.other, self.empty())
    }

    /// The board after a legal move, as the other side sees it.
    #[inline]
    pub fn play(self, square: Square) -> Self {
        self.turning(square, bitboards::flips(Portable, self.own, self.other, square))
    }

    #[inline(always)]
    pub fn turning(self, square: Square, flips: u64) -> Self {
        Self { own: self.other ^ flips, other: self.own | flips | square.bit(), ..self }
    }

    #[inline(always)]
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
    #[inline(always)]
    pub fn score(self) -> i32 {
        let lead = self.own.count_ones() as i32 - self.other.count_ones() as i32;
        lead + lead.signum() * self.empties() as i32
    }

    /// A mix of the discs, whose highest bits index a table.
    #[inline(always)]
    pub fn mixed(self) -> u64 {
        let own = self.own.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (own ^ (own >> 32) ^ self.other.rotate_left(23) ^ self.other)
            .wrapping_mul(0xd6e8_feb8_6659_fd93)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::squares;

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

    #[test]
    fn perft_matches_to_depth_11() {
        let counts: Vec<_> = (1..=11).map(|it| perft(Board::start(Size::EIGHT), it)).collect();
        let known = [4, 12, 56, 244, 1396, 8200, 55092, 390216, 3005288, 24571284, 212258800];
        assert_eq!(counts, known);
    }

    #[test]
    fn empty_squares_go_to_the_winner_and_to_nobody_in_a_draw() {
        let board = |own, other| Board { own, other, size: 4.try_into().unwrap() };
        assert_eq!(board(0b0111, 1 << 27).score(), 14);
        assert_eq!(board(1 << 27, 0b0111).score(), -14);
        assert_eq!(board(1, 1 << 27).score(), 0);
    }
}

//! The eight ways to turn and mirror a board.

use super::{Board, Size, Square};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symmetry(u8);

impl Symmetry {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..8).map(Self)
    }

    pub fn random(rng: &mut fastrand::Rng) -> Self {
        Self(rng.u8(..8))
    }

    /// The one image of `board` that all eight share, and the symmetry that gives it.
    pub fn canonical(board: Board) -> (Board, Self) {
        let images = Self::all().map(|symmetry| (symmetry.board(board), symmetry));
        images.min_by_key(|(image, _)| (image.own, image.other)).expect("there are eight")
    }

    pub fn board(self, board: Board) -> Board {
        let Board { own, other, size } = board;
        Board { own: self.set(own, size), other: self.set(other, size), size }
    }

    pub fn square(self, square: Square, size: Size) -> Square {
        Square::first_of(self.set(square.bit(), size))
    }

    pub fn set(self, mut set: u64, size: Size) -> u64 {
        let margin = 8 - size.side();
        if self.0 & 1 != 0 {
            set = set.swap_bytes() >> (8 * margin);
        }
        if self.0 & 2 != 0 {
            set = set.reverse_bits().swap_bytes() >> margin;
        }
        if self.0 & 4 != 0 {
            // Transposes blocks of 1, 2 and then 4 squares a side.
            for (mask, distance) in
                [(0x00aa_00aa_00aa_00aa, 7), (0x0000_cccc_0000_cccc, 14), (0xf0f0_f0f0, 28)]
            {
                let differing = (set ^ (set >> distance)) & mask;
                set ^= differing | (differing << distance);
            }
        }
        set
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::rules::Game;

    #[test]
    fn the_eight_images_differ_keep_the_rules_and_share_a_canonical_one() {
        let mut rng = fastrand::Rng::with_seed(2);
        for size in [4, 6, 8].map(|side| Size::try_from(side).unwrap()) {
            let images: HashSet<_> = Symmetry::all().map(|it| it.set(0b10, size)).collect();
            assert_eq!(images.len(), 8);
            for position in Game::random(size, 200, &mut rng).positions() {
                let board = position.board;
                for symmetry in Symmetry::all() {
                    let image = symmetry.board(board);
                    assert_eq!(image.moves(), symmetry.set(board.moves(), size));
                    assert_eq!(image.empties(), board.empties());
                    assert_eq!(Symmetry::canonical(image).0, Symmetry::canonical(board).0);
                }
            }
        }
    }
}

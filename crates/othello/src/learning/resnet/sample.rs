//! What a position of self-play teaches, and a batch of that for the net.

use bytemuck::{Pod, Zeroable};

use crate::library::Input;
use crate::mcts::Conclusion;
use crate::resnet::{encode, margin_unit};
use crate::rules::{Board, Size, Symmetry, squares};

/// All is as the side to move sees it. Replay files hold these as they lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Sample {
    /// Its own discs and the other side's.
    pub discs: [u64; 2],
    /// The same at the end of the game.
    pub final_discs: [u64; 2],
    pub value: f32,
    pub margin: f32,
    /// By the index of a square, in 255ths of the largest probability.
    pub policy: [u8; 64],
}

impl Sample {
    pub fn new(board: Board, conclusion: &Conclusion) -> Self {
        let largest = conclusion.policy.iter().copied().fold(0.0, f32::max);
        let mut policy = [0; 64];
        for (square, probability) in squares(board.moves()).zip(&conclusion.policy) {
            policy[square.index()] = (255.0 * probability / largest).round() as u8;
        }
        let Conclusion { value, margin, .. } = *conclusion;
        Self { discs: [board.own, board.other], final_discs: [0; 2], value, margin, policy }
    }

    pub fn board(&self, size: Size) -> Board {
        Board { own: self.discs[0], other: self.discs[1], size }
    }
}

#[derive(Default)]
pub struct Batch {
    planes: Vec<f32>,
    legal: Vec<f32>,
    policy: Vec<f32>,
    owners: Vec<f32>,
    value: Vec<f32>,
    margin: Vec<f32>,
}

impl Batch {
    pub fn push(&mut self, sample: &[u8], size: Size, symmetry: Symmetry) {
        let sample: Sample = bytemuck::pod_read_unaligned(sample);
        let image = symmetry.board(sample.board(size));
        encode(image, &mut self.planes);
        let ([own, other], moves) =
            (sample.final_discs.map(|it| symmetry.set(it, size)), image.moves());
        for square in squares(size.mask()) {
            let member = |set: u64| ((set >> square.index()) & 1) as f32;
            self.legal.push(member(moves));
            self.owners.push(member(own) - member(other));
        }
        let (start, sum) =
            (self.policy.len(), sample.policy.iter().map(|&it| f32::from(it)).sum::<f32>());
        self.policy.resize(start + size.area(), 0.0);
        for square in squares(sample.board(size).moves()) {
            self.policy[start + symmetry.square(square, size).place(size)] =
                f32::from(sample.policy[square.index()]) / sum;
        }
        self.value.push(sample.value);
        self.margin.push(sample.margin / margin_unit(size));
    }

    pub fn inputs(&self) -> Vec<(&'static str, Input<'_>)> {
        let Self { planes, legal, policy, owners, value, margin } = self;
        [
            ("planes", planes),
            ("legal", legal),
            ("policy", policy),
            ("owners", owners),
            ("value", value),
            ("margin", margin),
        ]
        .map(|(name, values)| (name, Input::F32(values)))
        .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rules::{Game, Square};

    #[test]
    fn every_target_turns_with_the_board() {
        let size = Size::try_from(6).unwrap();
        let board = Game::random(size, 9, &mut fastrand::Rng::with_seed(11)).now().board;
        let square = Square::first_of(board.moves());
        let policy = squares(board.moves()).map(|it| f32::from(it == square)).collect();
        let sample = Sample::new(board, &Conclusion { square, policy, value: 0.0, margin: 0.0 });
        for symmetry in Symmetry::all() {
            let mut batch = Batch::default();
            let sample = Sample { final_discs: [square.bit(), 0], ..sample };
            batch.push(bytemuck::bytes_of(&sample), size, symmetry);
            let place = symmetry.square(square, size).place(size);
            assert_eq!(
                (batch.policy[place], batch.legal[place], batch.planes[8 * place + 3]),
                (1.0, 1.0, 1.0)
            );
            assert_eq!(batch.policy, batch.owners);
        }
    }
}

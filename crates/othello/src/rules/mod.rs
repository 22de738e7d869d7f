//! The rules, on bitboards, and the exact solver of endgames.

mod board;
mod game;
mod solver;
mod square;
mod symmetry;

pub use board::Board;
pub use game::{Colour, Game, Position};
pub use solver::{Solution, Solver, Stop};
pub use square::{Move, Size, Square, squares};
pub use symmetry::Symmetry;

//! The rules, on bitboards.

pub mod bitboards;
mod board;
mod game;
mod square;
mod symmetry;

pub use board::Board;
pub use game::{Colour, Game, Position};
pub use square::{Move, Size, Square, squares};
pub use symmetry::Symmetry;

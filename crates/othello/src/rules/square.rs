//! Squares, moves and the sizes of the board.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::excerpt;

/// A square. A set of them is a `u64` with a1 as bit 0 and a2 as bit 8, whatever the board's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Square(u8);

impl Square {
    pub fn at(row: usize, column: usize) -> Self {
        debug_assert!(row < 8 && column < 8);
        Self((8 * row + column) as u8)
    }

    /// The first of a set that is not empty.
    #[inline(always)]
    pub fn first_of(set: u64) -> Self {
        Self(set.trailing_zeros() as u8)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(self.0 & 63)
    }

    #[inline(always)]
    pub fn bit(self) -> u64 {
        1 << self.index()
    }

    /// Its place when the squares of a board of `size` are counted row by row.
    pub fn place(self, size: Size) -> usize {
        self.index() / 8 * size.side() + self.index() % 8
    }
}

impl fmt::Display for Square {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", char::from(b'A' + self.0 % 8), self.0 / 8 + 1)
    }
}

/// The members of `set`, row by row.
pub fn squares(mut set: u64) -> impl Iterator<Item = Square> + Clone {
    std::iter::from_fn(move || {
        let square = (set != 0).then(|| Square::first_of(set))?;
        set &= set - 1;
        Some(square)
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Move {
    Place(Square),
    Pass,
}

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Place(square) => square.fmt(f),
            Self::Pass => f.write_str("PA"),
        }
    }
}

impl FromStr for Move {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match *text.trim().to_ascii_lowercase().as_bytes() {
            [column @ b'a'..=b'h', row @ b'1'..=b'8'] => {
                Ok(Self::Place(Square::at((row - b'1').into(), (column - b'a').into())))
            }
            [b'p', b'a' | b's'] | [b'p', b'a', b's', b's'] => Ok(Self::Pass),
            _ => Err(format!("{} is not a move; one looks like D3 or PA", excerpt(text))),
        }
    }
}

/// The side of a board: 4, 6 or 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "usize", into = "usize")]
pub struct Size(u8);

impl Size {
    /// The usual board.
    pub const EIGHT: Self = Self(8);

    pub(crate) fn side(self) -> usize {
        self.0.into()
    }

    pub(crate) fn area(self) -> usize {
        self.side() * self.side()
    }

    /// The board's squares.
    #[inline(always)]
    pub(crate) fn mask(self) -> u64 {
        match self.0 {
            4 => 0x0f0f_0f0f,
            6 => 0x3f3f_3f3f_3f3f,
            _ => u64::MAX,
        }
    }
}

impl TryFrom<usize> for Size {
    type Error = String;

    fn try_from(side: usize) -> Result<Self, String> {
        match side {
            4 | 6 | 8 => Ok(Self(side as u8)),
            _ => Err(format!("a board's side is 4, 6 or 8, not {side}")),
        }
    }
}

impl From<Size> for usize {
    fn from(size: Size) -> Self {
        size.side()
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refusal = |_| format!("a board's side is 4, 6 or 8, not {}", excerpt(text));
        text.parse::<usize>().map_err(refusal)?.try_into()
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

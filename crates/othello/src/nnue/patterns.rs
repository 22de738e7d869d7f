//! The sets of squares that the NNUE looks at, and the rows that a board's discs choose.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable, cast};

use crate::rules::{Board, Size};
use crate::simd::{LANES, Simd};

pub const VIEWS: usize = 4;

/// As seen from the top. Each square is a digit in base 3, from the lowest: 0 is empty, 1 is the
/// side to move and 2 the other side.
pub const PATTERNS: [&str; 12] = [
    "a1 b1 c1 d1 e1 f1 g1 h1",
    "a2 b2 c2 d2 e2 f2 g2 h2",
    "a3 b3 c3 d3 e3 f3 g3 h3",
    "a4 b4 c4 d4 e4 f4 g4 h4",
    "a1 b1 c1 a2 b2 c2 a3 b3 c3",
    "a1 b1 c1 d1 a2 b2 c2 d2",
    "h1 g1 f1 e1 h2 g2 f2 e2",
    "c1 d1 e1 f1 c2 d2 e2 f2",
    "a1 b2 c3 d4 e5 f6 g7 h8",
    "a1 b1 c2 d3 e4 f5 g6 h7",
    "b1 c1 d2 e3 f4 g5 h6 h7",
    "d1 e2 f3 g4 h5 f1 g2 h3",
];

/// The rows of one pattern's table.
pub const fn rows(pattern: usize) -> usize {
    3usize.pow(PATTERNS[pattern].len().div_ceil(3) as u32)
}

/// Where each pattern's table starts, if they lie one after the other, and where the last one ends.
pub const FIRST_ROWS: [usize; PATTERNS.len() + 1] = {
    let (mut first, mut pattern) = ([0; PATTERNS.len() + 1], 0);
    while pattern < PATTERNS.len() {
        first[pattern + 1] = first[pattern] + rows(pattern);
        pattern += 1;
    }
    first
};

const VECTORS: usize = (VIEWS * PATTERNS.len()).div_ceil(LANES);

/// The row that each pattern chooses in each view, at `pattern * VIEWS + view`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Indices(pub [u16; VECTORS * LANES]);

/// What the discs of the side to move in one of the board's rows add to the indices.
pub struct Indexer([[Indices; 256]; 8]);

pub static INDEXER: LazyLock<Box<Indexer>> = LazyLock::new(|| {
    let mut indexer = Box::new(Indexer([[Indices::zeroed(); 256]; 8]));
    for (pattern, squares) in PATTERNS.iter().enumerate() {
        for (digit, square) in (0..).zip(squares.as_bytes().chunks(3)) {
            let (mut row, mut column) = (square[1] - b'1', square[0] - b'a');
            for view in 0..VIEWS {
                for discs in (0..256).filter(|it| it >> column & 1 == 1) {
                    indexer.0[usize::from(row)][discs].0[pattern * VIEWS + view] += 3u16.pow(digit);
                }
                (row, column) = (column, 7 - row);
            }
        }
    }
    indexer
});

impl Indexer {
    /// Sixteen additions cost no more than updating the indices move by move, and need no state.
    #[inline(always)]
    pub fn indices<S: Simd>(&self, s: S, board: Board) -> Indices {
        let Board { own, other, size } = board;
        let (own, other) = match size {
            Size::EIGHT => (own, other),
            _ => (stretched(own, size), stretched(other, size)),
        };
        let mut sums = [S::Vector::zeroed(); VECTORS];
        // Whatever the caller gives, no square counts twice, so no index can pass its table's end.
        for discs in [other & !own, own] {
            for sum in &mut sums {
                *sum = s.add(*sum, *sum);
            }
            for (row, table) in self.0.iter().enumerate() {
                let parts: [S::Vector; VECTORS] = cast(table[(discs >> (8 * row)) as usize & 255]);
                for (sum, part) in sums.iter_mut().zip(parts) {
                    *sum = s.add(*sum, part);
                }
            }
        }
        cast(sums)
    }
}

/// A small board's discs on the 8×8 one. Its middle lines repeat, so corners and edges stay such.
#[cold]
fn stretched(discs: u64, size: Size) -> u64 {
    let lines = if size.side() == 4 { [0, 1, 1, 1, 2, 2, 2, 3] } else { [0, 1, 2, 2, 3, 3, 4, 5] };
    let column = |at: usize| (discs >> lines[at] & 0x0101_0101_0101_0101) << at;
    let rows = (0..8).map(column).sum::<u64>().to_le_bytes();
    u64::from_le_bytes(lines.map(|line| rows[line]))
}

//! The last few moves, where neither the net nor the table would repay its cost.
//!
//! Scores are in discs. Each function only tests whether the score is above `alpha`: it returns a
//! lower bound above `alpha` if so, and otherwise an upper bound.

use crate::rules::bitboards::{flips, moves, stable};
use crate::rules::{Board, Square, squares};
use crate::simd::{Simd, compiled_for};

/// With more empty squares, they do repay it.
pub const MOST_EMPTIES: u32 = 10;
const BEYOND: i32 = 65;
const CORNERS: u64 = 0x8100_0000_0000_0081;
/// Up to this many empty squares, the moves are not worth sorting.
const UNSORTED: u32 = 5;

pub struct Endgame<S> {
    s: S,
    /// The board's squares.
    inside: u64,
    pub nodes: u64,
}

/// The quadrant that holds `square`.
#[inline(always)]
fn quadrant(square: Square) -> u64 {
    0x0f0f_0f0f << (square.index() & 0b100_100)
}

/// The quadrants with an odd number of `empty` squares, where the mover may get the last disc.
#[inline(always)]
fn odd_quadrants(empty: u64) -> u64 {
    let mut odd = 0;
    for shift in [0, 4, 32, 36] {
        odd |= (0x0f0f_0f0f * u64::from((empty >> shift & 0x0f0f_0f0f).count_ones() & 1)) << shift;
    }
    odd
}

/// The replies that a move leaves, with corners counted twice. Few make a small tree.
#[inline(always)]
pub fn weighed(replies: u64) -> i32 {
    (replies.count_ones() + (replies & CORNERS).count_ones()) as i32
}

/// The most that the side to move can get, if the other's stable discs hold that to `alpha`.
#[inline(always)]
pub fn stability_bound<S: Simd>(
    s: S,
    other: u64,
    empty: u64,
    inside: u64,
    alpha: i32,
) -> Option<i32> {
    let most = |kept: u64| inside.count_ones() as i32 - 2 * kept.count_ones() as i32;
    // It is not worth a try unless the bound would hold even with some of the discs unstable.
    if most(other) + 2 * empty.count_ones() as i32 > alpha {
        return None;
    }
    Some(most(stable(s, other, empty, !inside))).filter(|&it| it <= alpha)
}

impl<S: Simd> Endgame<S> {
    #[inline(always)]
    pub fn new(s: S, board: Board) -> Self {
        Self { s, inside: board.size.mask(), nodes: 0 }
    }

    /// The score if it is between `alpha` and `beta`, and otherwise a bound.
    #[inline(always)]
    pub fn solve(&mut self, board: Board, alpha: i32, beta: i32) -> i32 {
        let (Board { own, other, .. }, empty) = (board, board.empty());
        let legal = moves(self.s, own, other, empty);
        let (mut lower, mut upper, mut test) = (-BEYOND, BEYOND, (alpha + beta - 1).div_euclid(2));
        loop {
            let bound = self.test(own, other, legal, test);
            (lower, upper) = if bound > test { (bound, upper) } else { (lower, bound) };
            if lower >= beta || upper <= alpha || lower == upper {
                return bound;
            }
            test = (lower.max(alpha) + upper.min(beta) - 1).div_euclid(2);
        }
    }

    #[inline(always)]
    fn empty(&self, own: u64, other: u64) -> u64 {
        self.inside & !(own | other)
    }

    /// `legal` are the moves of `own`.
    #[inline(always)]
    fn test(&mut self, own: u64, other: u64, legal: u64, alpha: i32) -> i32 {
        let empty = self.empty(own, other);
        let odd = odd_quadrants(empty);
        match empty.count_ones() {
            0 => final_score(own, other, 0),
            1 => self.last(own, other, Square::first_of(empty)),
            2 => self.unsorted::<2>(own, other, odd, alpha),
            3 => self.unsorted::<3>(own, other, odd, alpha),
            4 => self.unsorted::<4>(own, other, odd, alpha),
            UNSORTED => self.unsorted::<5>(own, other, odd, alpha),
            _ => self.sorted(own, other, legal, odd, alpha),
        }
    }

    /// Tries first the moves that leave the fewest replies.
    fn sorted(&mut self, own: u64, other: u64, legal: u64, odd: u64, alpha: i32) -> i32 {
        compiled_for!(self.s, {
            let (s, empty) = (self.s, self.empty(own, other));
            self.nodes += 1;
            if legal == 0 {
                return match moves(s, other, own, empty) {
                    0 => final_score(own, other, empty),
                    replies => -self.sorted(other, own, replies, odd, -alpha - 1),
                };
            } else if let Some(bound) = stability_bound(s, other, empty, self.inside, alpha) {
                return bound;
            }
            // Each is a cost, a place in `after` and a square, so that the least is the next to try.
            let (mut ranks, mut after, mut count) = ([u32::MAX; 16], [[0; 2]; 16], 0);
            for square in squares(legal) {
                let turned = flips(s, own, other, square);
                let replies =
                    moves(s, other ^ turned, own | turned | square.bit(), empty ^ square.bit());
                let cost = 4 * weighed(replies) as u32
                    + 2 * u32::from(odd & square.bit() == 0)
                    + 2 * u32::from(CORNERS & square.bit() == 0);
                ranks[count & 15] = cost << 16 | (count as u32) << 8 | square.index() as u32;
                after[count & 15] = [turned, replies];
                count += 1;
            }
            let mut best = -BEYOND;
            for _ in 0..count {
                let rank = ranks.iter().copied().fold(u32::MAX, u32::min);
                ranks = ranks.map(|it| if it == rank { u32::MAX } else { it });
                let square = Square::first_of(1 << (rank & 63));
                let [turned, replies] = after[(rank >> 8) as usize & 15];
                let (own, other, odd) =
                    (other ^ turned, own | turned | square.bit(), odd ^ quadrant(square));
                best = best.max(-match empty.count_ones() - 1 {
                    UNSORTED => self.unsorted::<5>(own, other, odd, -alpha - 1),
                    _ => self.sorted(own, other, replies, odd, -alpha - 1),
                });
                if best > alpha {
                    break;
                }
            }
            best
        })
    }

    /// With `N` empty squares. Tries the `odd` quadrants first.
    #[inline(always)]
    fn unsorted<const N: u32>(&mut self, own: u64, other: u64, odd: u64, alpha: i32) -> i32 {
        compiled_for!(self.s, {
            let (mut own, mut other, mut alpha) = (own, other, alpha);
            let (s, empty) = (self.s, self.empty(own, other));
            self.nodes += 1;
            if N == 4
                && let Some(bound) = stability_bound(s, other, empty, self.inside, alpha)
            {
                return bound;
            }
            let (mut legal, mut sign) = (moves(s, own, other, empty), 1);
            if legal == 0 {
                legal = moves(s, other, own, empty);
                if legal == 0 {
                    return final_score(own, other, empty);
                }
                (own, other, alpha, sign) = (other, own, -alpha - 1, -1);
            }
            let mut best = -BEYOND;
            while legal != 0 && best <= alpha {
                let preferred = if N > 2 && legal & odd != 0 { legal & odd } else { legal };
                let square = Square::first_of(preferred);
                legal ^= square.bit();
                let turned = flips(s, own, other, square);
                let (own, other, odd) =
                    (other ^ turned, own | turned | square.bit(), odd ^ quadrant(square));
                best = best.max(-match N {
                    2 => self.last(own, other, Square::first_of(empty ^ square.bit())),
                    3 => self.unsorted::<2>(own, other, odd, -alpha - 1),
                    4 => self.unsorted::<3>(own, other, odd, -alpha - 1),
                    _ => self.unsorted::<4>(own, other, odd, -alpha - 1),
                });
            }
            sign * best
        })
    }

    /// The exact score with only `square` empty.
    #[inline(always)]
    fn last(&mut self, own: u64, other: u64, square: Square) -> i32 {
        self.nodes += 1;
        let lead = own.count_ones() as i32 - other.count_ones() as i32;
        let gained = flips(self.s, own, other, square).count_ones() as i32;
        let lost = flips(self.s, other, own, square).count_ones() as i32;
        // Both are cheaper to count than a branch is to mispredict.
        let otherwise = if lost > 0 { lead - 2 * lost - 1 } else { lead + lead.signum() };
        std::hint::select_unpredictable(gained > 0, lead + 2 * gained + 1, otherwise)
    }
}

/// The `empty` squares go to the winner.
#[inline(always)]
fn final_score(own: u64, other: u64, empty: u64) -> i32 {
    let lead = own.count_ones() as i32 - other.count_ones() as i32;
    lead + lead.signum() * empty.count_ones() as i32
}

//! How far a search looks.

/// The [`Depth::margin`] of a search of some plies, and those of the searches to the end.
const MIDGAME: f32 = 1.7;
const TO_THE_END: [f32; 4] = [1.4, 2.2, 3.3, f32::INFINITY];
const FIRST_TO_THE_END: u8 = 64;

/// A number of plies, or else the end of the game with some amount of pruning. A greater one is
/// more thorough. A pass is no ply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Depth(pub(super) u8);

impl Depth {
    pub(super) const ROUGHLY_TO_THE_END: Self = Self(FIRST_TO_THE_END);
    pub const EXACT: Self = Self(FIRST_TO_THE_END + TO_THE_END.len() as u8 - 1);

    pub(super) fn of(plies: u32) -> Self {
        Self(plies.min(u32::from(FIRST_TO_THE_END) - 1) as u8)
    }

    #[inline(always)]
    pub fn reaches_the_end(self) -> bool {
        self >= Self::ROUGHLY_TO_THE_END
    }

    #[inline(always)]
    pub fn plies(self, empties: u32) -> u32 {
        u32::from(self.0).min(empties)
    }

    /// What is left of it after a move.
    #[inline(always)]
    pub(super) fn after_a_move(self) -> Self {
        Self(self.0 - u8::from(!self.reaches_the_end()))
    }

    /// A position is pruned if a shallower search puts it this many typical errors outside the window.
    #[inline(always)]
    pub(super) fn margin(self) -> f32 {
        self.0.checked_sub(FIRST_TO_THE_END).map_or(MIDGAME, |it| TO_THE_END[usize::from(it)])
    }
}

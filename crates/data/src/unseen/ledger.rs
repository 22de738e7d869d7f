use xxhash_rust::xxh3::xxh3_64_with_seed;

/// What a mark stands for. Ledgers are stored, so neither these numbers nor the hash may change.
#[derive(Clone, Copy)]
pub(crate) enum Mark {
    Pixels = 1,
    FileBytes = 2,
    FileName = 3,
    Generated = 4,
    Inputs = 5,
    Row = 6,
    NumberedRow = 7,
    Cell = 8,
    WholeTable = 9,
    Piece = 10,
    Block = 11,
    Thinning = 12,
    Level = 13,
    Text = 14,
}

pub(crate) fn mark(kind: Mark, bytes: &[u8]) -> u64 {
    xxh3_64_with_seed(bytes, kind as u64)
}

impl Mark {
    pub fn of<const N: usize>(self, numbers: [u64; N]) -> u64 {
        mark(self, numbers.map(u64::to_le_bytes).as_flattened())
    }
}

/// The marks of all that some weights were trained on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    /// Sorted.
    pub(super) marks: Vec<u64>,
    /// For a table, the width of each column's cells in the grid that tells rounded rows.
    pub(crate) grid: Vec<f64>,
    /// For a table, the share of its rows that equal another.
    pub(crate) twins: f64,
}

impl Ledger {
    /// Whether the weights are untrained, for all that is known.
    pub fn is_empty(&self) -> bool {
        self.marks.is_empty()
    }

    pub(crate) fn has(&self, mark: u64) -> bool {
        self.marks.binary_search(&mark).is_ok()
    }

    pub(crate) fn add(&mut self, marks: impl IntoIterator<Item = u64>) {
        self.marks.extend(marks);
        self.marks.sort_unstable();
        self.marks.dedup();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_are_xxh3_with_their_kind_as_the_seed() {
        // As Python's xxhash gives it.
        assert_eq!(mark(Mark::Pixels, b"shardwise"), 0xff1e_1586_83b8_3acb);
    }
}

//! Gathers the rows of a result into tiles, one tile ahead of the products.

use crate::epilogue::{Rows, TILE_ROWS};

/// A tile's worth of the result's rows, with the offset of each one's row of A.
#[derive(Clone, Copy, Default)]
pub(super) struct RowTile {
    pub rows: Rows,
    /// Those beyond the count are zero.
    pub offsets: [usize; TILE_ROWS],
}

/// Rows that lie evenly both in the result and in A. Pairs are `[row, offset]`.
#[derive(Clone, Copy, Default)]
pub(super) struct RowRun {
    pub first: [usize; 2],
    pub steps: [usize; 2],
    pub count: usize,
}

/// Calls `visit` with the number of each tile that `runs` make, the tile, and the rows of the
/// next, whose memory can so be asked for in good time.
#[inline(always)]
pub(super) fn for_row_tiles(
    mut runs: impl Iterator<Item = RowRun>,
    mut visit: impl FnMut(usize, &RowTile, &Rows),
) {
    let (mut run, mut tiles) = (RowRun::default(), [RowTile::default(); 2]);
    for number in 0usize.. {
        let next = &mut tiles[number % 2];
        if run.count >= TILE_ROWS {
            let evenly =
                |part: usize| std::array::from_fn(|r| run.first[part] + r * run.steps[part]);
            *next =
                RowTile { rows: Rows { index: evenly(0), count: TILE_ROWS }, offsets: evenly(1) };
            run.skip(TILE_ROWS);
        } else {
            *next = RowTile::default();
            while next.rows.count < TILE_ROWS {
                if run.count == 0 {
                    let Some(another) = runs.next() else { break };
                    run = another;
                    continue;
                }
                next.offsets[next.rows.count] = run.first[1];
                next.rows.push(run.first[0]);
                run.skip(1);
            }
        }
        let (next, tile) = (&tiles[number % 2], &tiles[1 - number % 2]);
        if number > 0 {
            visit(number - 1, tile, &next.rows);
        }
        if next.rows.count == 0 {
            return;
        }
    }
}

impl RowRun {
    #[inline(always)]
    pub fn skip(&mut self, rows: usize) {
        self.first = [0, 1].map(|part| self.first[part] + rows * self.steps[part]);
        self.count -= rows;
    }
}

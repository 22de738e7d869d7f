//! How large a table may be.

use crate::error::{Cause, fail};

const MAX_ROWS: u64 = 100_000_000;
const MAX_COLUMNS: usize = 100_000;
const MAX_CELLS: u64 = 1_000_000_000;
const MAX_BYTES: u64 = 64 << 30;
/// Any compressed file may inflate to this.
const SMALL_BYTES: u64 = 1 << 30;
/// Real tables inflate to some tens of times their size, and files that are made to do harm to a thousand.
const MAX_INFLATION: u64 = 100;
pub(super) const MAX_ROW_BYTES: usize = 16 << 20;

pub(super) fn check_shape(rows: u64, columns: usize) -> Result<(), Cause> {
    if columns > MAX_COLUMNS {
        fail!("it has {columns} columns, and the limit is {MAX_COLUMNS}");
    } else if rows > MAX_ROWS {
        fail!("it has over {MAX_ROWS} rows, which is the limit");
    } else if rows * columns as u64 > MAX_CELLS {
        fail!("it has over {MAX_CELLS} cells, which is the limit");
    }
    Ok(())
}

/// Refuses the `bytes` that come of a file of `stored` bytes.
pub(super) fn check_bytes(bytes: u64, stored: u64) -> Result<(), Cause> {
    if bytes > MAX_BYTES {
        fail!("it holds over {} GiB, which is the limit", MAX_BYTES >> 30);
    } else if bytes > SMALL_BYTES.max(stored.saturating_mul(MAX_INFLATION)) {
        fail!(
            "it inflates past the limit, which is {} GiB or {MAX_INFLATION} times its size; save it \
             without compression",
            SMALL_BYTES >> 30
        );
    }
    Ok(())
}

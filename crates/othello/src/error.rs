//! The wording of errors that several parts share.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::{Error, Result};

/// Enough of someone else's text to find it by, in quotes.
pub(crate) fn excerpt(text: &str) -> String {
    const SHOWN: usize = 40;
    let shown: String = text.chars().take(SHOWN).collect();
    format!("`{}{}`", shown.escape_debug(), if shown.len() < text.len() { "…" } else { "" })
}

pub(crate) fn check_range<T: PartialOrd + Display>(
    flag: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::Usage(format!(
        "{flag} must be from {} to {}, not {value}",
        range.start(),
        range.end()
    )))
}

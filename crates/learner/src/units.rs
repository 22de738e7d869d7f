//! Numbers and paths, as people read and type them.

use std::path::Path;

/// `1,234,567`.
pub fn count(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

/// `0.3 MB`, `47 MB` or `1.25 GB`, in powers of ten.
pub fn bytes(bytes: u64) -> String {
    match bytes as f64 / 1e6 {
        mega @ ..9.95 => format!("{mega:.1} MB"),
        mega @ ..999.5 => format!("{mega:.0} MB"),
        mega => format!("{:.2} GB", mega / 1e3),
    }
}

/// As [`bytes`], but `12 kB` where that would say `0.0 MB`.
pub fn fine_bytes(count: u64) -> String {
    if count < 950_000 { format!("{} kB", count.div_ceil(1000)) } else { bytes(count) }
}

/// `0.25 ms` or `1,200 ms`.
pub fn milliseconds(seconds: f64) -> String {
    match seconds * 1e3 {
        short @ ..99.995 => format!("{short:.2} ms"),
        long => format!("{} ms", count(long.round() as u64)),
    }
}

/// `4.2 s`, `3 min 05 s` or `2 h 10 min`.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        ..60 => format!("{seconds:.1} s"),
        whole @ ..3600 => format!("{} min {:02} s", whole / 60, whole % 60),
        whole => format!("{} h {:02} min", whole / 3600, whole / 60 % 60),
    }
}

/// `92.5%` for 0.925.
pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

/// Seven significant digits, which is what f32 holds: `2.5`, `1234.568` or `1.5e-9`.
pub fn number(value: f64) -> String {
    let rounded: f64 = format!("{value:.6e}").parse().expect("it was printed from a number");
    match rounded == 0.0 || (1e-4..1e15).contains(&rounded.abs()) {
        true => rounded.to_string(),
        false => format!("{rounded:e}"),
    }
}

/// `path` as it must be typed in a shell.
pub fn shell_word(path: &Path) -> String {
    shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_change_unit_where_they_round_up() {
        assert_eq!([0, 999, 1_002_030].map(count), ["0", "999", "1,002,030"]);
        assert_eq!([300_000, 9_990_000, 999_900_000].map(bytes), ["0.3 MB", "10 MB", "1.00 GB"]);
        assert_eq!([4.21, 59.8, 7800.0].map(duration), ["4.2 s", "1 min 00 s", "2 h 10 min"]);
        assert_eq!([2.5, -1234.56789, 1.5e-9].map(number), ["2.5", "-1234.568", "1.5e-9"]);
    }
}

//! Damage of the kinds that trip parsers.

use std::ops::Range;

use fastrand::Rng;

/// At the edges of the usual types.
const NUMBERS: [&str; 14] = [
    "0",
    "1",
    "-1",
    "0.5",
    "256",
    "65536",
    "16777216",
    "2147483648",
    "4294967295",
    "4294967296",
    "9223372036854775807",
    "18446744073709551615",
    "1e-320",
    "1e308",
];
/// Characters that mean something to some format, or that take several bytes.
const MARKS: &str = "\0\t\n\r \"#'()*,-./:;=[\\]{}\u{1a}\u{a0}éİ−\u{feff}\u{1f600}";

/// `bytes` with one to three changes, some of which borrow from `seeds`.
pub fn mutate(bytes: &[u8], seeds: &[Vec<u8>], random: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.usize(1..4) {
        let stretch = stretch_of(&bytes, random);
        let (at, one) = (stretch.start, stretch.start..bytes.len().min(stretch.start + 1));
        let (replaced, with) = match random.u8(..9) {
            0 => (one, vec![random.u8(..)]),
            1 => (one, vec![[0, 1, 0x7f, 0x80, 0xff][random.usize(..5)]]),
            2 => (stretch, Vec::new()),
            3 => (at..bytes.len(), Vec::new()),
            4 => (at..at, bytes[stretch].repeat(random.usize(1..20))),
            5 => (at..at, String::from_iter(random.choice(Vec::from_iter(MARKS.chars()))).into()),
            6 => {
                let seed = &seeds[random.usize(..seeds.len())];
                (stretch, seed[stretch_of(seed, random)].to_vec())
            }
            _ => (digits_from(&bytes, at), NUMBERS[random.usize(..NUMBERS.len())].into()),
        };
        bytes.splice(replaced, with);
    }
    bytes
}

fn stretch_of(bytes: &[u8], random: &mut Rng) -> Range<usize> {
    let start = random.usize(..=bytes.len());
    start..bytes.len().min(start + random.usize(1..24))
}

/// The next run of digits, or the empty range at the end.
fn digits_from(bytes: &[u8], from: usize) -> Range<usize> {
    let start = from + bytes[from..].iter().take_while(|it| !it.is_ascii_digit()).count();
    start..start + bytes[start..].iter().take_while(|it| it.is_ascii_digit()).count()
}

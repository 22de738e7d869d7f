//! Telling whether stored bytes are still those that were written.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What a sealed file starts with. Its checksum follows, as [`DIGITS`] hexadecimal digits.
const OPENING: &str = "{\"crc32\": \"";
const DIGITS: usize = 8;

/// The length and the CRC-32 of some bytes. Any flipped bit changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    bytes: u64,
    crc32: u32,
}

impl Checksum {
    /// That of all that `reader` gives.
    pub fn of(reader: impl Read) -> io::Result<Self> {
        let mut summing = Summing::new(io::sink());
        io::copy(&mut io::BufReader::with_capacity(1 << 18, reader), &mut summing)?;
        Ok(summing.finish().1)
    }

    /// Says how `self` differs from what was `written`, if it does.
    pub(crate) fn compare(self, written: Self) -> Result<(), String> {
        match (self.bytes, written.bytes) {
            _ if self == written => Ok(()),
            (now, then) if now == then => Err("it is damaged: its checksum has changed".into()),
            (now, then) => Err(format!("it is damaged: it has {now} bytes, and had {then}")),
        }
    }
}

/// A writer that sums what goes through it.
pub struct Summing<W> {
    writer: W,
    bytes: u64,
    hasher: crc32fast::Hasher,
}

impl<W> Summing<W> {
    pub fn new(writer: W) -> Self {
        Self { writer, bytes: 0, hasher: crc32fast::Hasher::new() }
    }

    pub fn finish(self) -> (W, Checksum) {
        (self.writer, Checksum { bytes: self.bytes, crc32: self.hasher.finalize() })
    }
}

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.writer.write(bytes)?;
        self.hasher.update(&bytes[..written]);
        self.bytes += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

/// `content` as JSON that starts with the checksum of its own remaining bytes.
pub fn seal(format: u64, content: &impl Serialize) -> String {
    let content = serde_json::to_string_pretty(content).expect("it is plain data");
    let rest = format!("\", \"format\": {format}, \"content\": {content}}}\n");
    format!("{OPENING}{:08x}{rest}", crc32fast::hash(rest.as_bytes()))
}

/// Why a sealed file cannot be read.
#[derive(Debug)]
pub enum Unreadable {
    Damaged,
    /// It is whole, and has this format.
    Format(u64),
}

/// Reads what [`seal`] made.
pub fn unseal<T: DeserializeOwned>(format: u64, file: &[u8]) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Sealed<T> {
        format: u64,
        content: T,
    }
    let parts = file.strip_prefix(OPENING.as_bytes()).and_then(|it| it.split_at_checked(DIGITS));
    let (digits, rest) = parts.ok_or(Unreadable::Damaged)?;
    if digits != format!("{:08x}", crc32fast::hash(rest)).as_bytes() {
        return Err(Unreadable::Damaged);
    }
    let header: Sealed<serde::de::IgnoredAny> =
        serde_json::from_slice(file).map_err(|_| Unreadable::Damaged)?;
    if header.format != format {
        return Err(Unreadable::Format(header.format));
    }
    serde_json::from_slice(file).map(|it: Sealed<T>| it.content).map_err(|_| Unreadable::Damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flipped_bit_of_a_sealed_file_is_noticed() {
        let file = seal(2, &("step", [1.5, 2.0])).into_bytes();
        let read = |bytes: &[u8]| unseal::<(String, [f64; 2])>(2, bytes);
        assert_eq!(read(&file).unwrap(), ("step".into(), [1.5, 2.0]));
        for bit in 0..8 * file.len() {
            let mut flipped = file.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(matches!(read(&flipped), Err(Unreadable::Damaged)), "bit {bit}");
        }
        assert!(matches!(read(seal(3, &0).as_bytes()), Err(Unreadable::Format(3))));
    }

    #[test]
    fn the_checksum_is_the_standard_crc_32() {
        let check_value = Checksum { bytes: 9, crc32: 0xcbf4_3926 };
        assert_eq!(Checksum::of(&b"123456789"[..]).unwrap(), check_value);
    }
}

//! The lines of a text file of any size, gzipped or not.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::{FileFormat, damaged};
use crate::error::{Cause, fail};
use crate::tables::limits::{MAX_ROW_BYTES, check_bytes, check_shape};

const BUFFER_BYTES: usize = 1 << 16;

/// The file's bytes in UTF-8.
fn open(path: &Path) -> Result<impl BufRead, Cause> {
    let bytes: Box<dyn Read> = match FileFormat::of(path)? {
        FileFormat::Gzip => Box::new(MultiGzDecoder::new(File::open(path)?)),
        _ => Box::new(File::open(path)?),
    };
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
    Ok(BufReader::with_capacity(BUFFER_BYTES, text))
}

/// Counts the lines, at about the speed of reading them, so that a file past the limits is refused at once.
pub fn count(path: &Path) -> Result<u64, Cause> {
    let stored = path.metadata()?.len();
    check_bytes(stored, stored)?;
    let (mut reader, mut bytes, mut lines) = (open(path)?, 0, 0);
    while let chunk @ [_, ..] = reader.fill_buf().map_err(damaged)? {
        let len = chunk.len();
        lines += memchr::memchr_iter(b'\n', chunk).count() as u64;
        bytes += len as u64;
        check_bytes(bytes, stored).and_then(|()| check_shape(lines, 1))?;
        reader.consume(len);
    }
    Ok(lines)
}

/// Gives `visit` each line's number from 1 and its text, until it says `false`.
pub fn each(
    path: &Path,
    mut visit: impl FnMut(u64, &str) -> Result<bool, Cause>,
) -> Result<(), Cause> {
    let (mut reader, mut line, mut number) = (open(path)?, Vec::new(), 1);
    let mut follows_return = false;
    loop {
        let chunk = reader.fill_buf().map_err(damaged)?;
        let end = memchr::memchr3(b'\n', b'\r', 0, chunk);
        let (taken, last) = (end.unwrap_or(chunk.len()), end.map(|at| chunk[at]));
        line.extend_from_slice(&chunk[..taken]);
        let is_complete = match last {
            Some(0) => fail!("it is not text in UTF-8, as line {number} holds a zero byte"),
            _ if line.len() > MAX_ROW_BYTES => {
                fail!("line {number} is past the limit of {} MiB", MAX_ROW_BYTES >> 20)
            }
            Some(b'\n') => !(follows_return && line.is_empty()),
            Some(_) => true,
            None if taken == 0 && line.is_empty() => return Ok(()),
            None => taken == 0,
        };
        follows_return = last == Some(b'\r');
        reader.consume(taken + usize::from(last.is_some()));
        if is_complete {
            let Ok(text) = str::from_utf8(&line) else {
                fail!("line {number} is not valid UTF-8; save the file as UTF-8")
            };
            if !visit(number, text)? {
                return Ok(());
            }
            number += 1;
            line.clear();
        }
    }
}

/// The whole text, with `\n` ending its lines. It may have `most` bytes.
pub fn read(path: &Path, most: usize) -> Result<String, Cause> {
    let mut text = String::new();
    count(path)?;
    each(path, |_, line| {
        text.extend([line, "\n"]);
        if text.len() > most {
            fail!("it has over {} GiB of text, which is the limit", most >> 30);
        }
        Ok(true)
    })?;
    Ok(text)
}

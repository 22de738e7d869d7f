//! One array in NumPy's format: a Python dictionary that describes it, then its elements.

use py_literal::Value;

use crate::array::{Array, Element, Header};
use crate::error::{Cause, fail};
use crate::storage::Bytes;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy itself refuses longer headers.
const MAX_HEADER_LEN: usize = 10_000;

pub(super) fn parse(bytes: &Bytes) -> Result<Array, Cause> {
    let damaged = || Cause("the array's header is truncated or damaged".into());
    let (text, data_len) = split(bytes).ok_or_else(damaged)?;
    // A plain array's header has two brackets, and deep nesting is slow to parse.
    if text.matches(['{', '(', '[']).count() > 2 {
        fail!("it holds records; save a plain array of numbers");
    }
    let (descr, shape, fortran_order) = fields(text).ok_or_else(damaged)?;
    let element = match descr.trim_start_matches(['<', '>', '|', '=']) {
        "u1" | "b1" => Element::U8,
        "u2" => Element::U16,
        "u4" => Element::U32,
        "u8" => Element::U64,
        "i1" => Element::I8,
        "i2" => Element::I16,
        "i4" => Element::I32,
        "i8" => Element::I64,
        "f2" => Element::F16,
        "f4" => Element::F32,
        "f8" => Element::F64,
        "O" => fail!(
            "it holds pickled Python objects, which are never loaded; save an array of numbers \
             in which all images have one size"
        ),
        _ => fail!("it has the type {descr}; save integers, or floats of at most 64 bits"),
    };
    let header = Header { shape, element, big_endian: descr.starts_with('>'), fortran_order };
    Array::of_file(header, bytes.slice(bytes.len() - data_len, data_len))
}

/// The header's text, and the number of bytes after it.
fn split(bytes: &[u8]) -> Option<(&str, usize)> {
    let (len, rest) = match *bytes.strip_prefix(MAGIC)? {
        [1, _, a, b, ref rest @ ..] => (u32::from_le_bytes([a, b, 0, 0]) as usize, rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
        _ => return None,
    };
    let (text, data) = rest.split_at_checked(len).filter(|_| len <= MAX_HEADER_LEN)?;
    Some((str::from_utf8(text).ok()?.trim(), data.len()))
}

/// The type, the shape and whether the order is Fortran's.
fn fields(text: &str) -> Option<(String, Vec<usize>, bool)> {
    let Value::Dict(entries) = text.parse().ok()? else { return None };
    let get = |name: &str| {
        let entry = entries.iter().find(|(key, _)| key.as_string().is_some_and(|key| key == name));
        entry.map(|(_, value)| value)
    };
    let axes = get("shape")?.as_tuple()?.iter();
    let shape = axes.map(|len| usize::try_from(len.as_integer()?).ok()).collect::<Option<_>>()?;
    Some((get("descr")?.as_string()?.clone(), shape, get("fortran_order")?.as_boolean()?))
}

//! Reads the values of options from the names that a command line has for them.

use std::fmt::Display;
use std::str::FromStr;

use serde::de::{Deserialize, Deserializer, Error};
use shardwise_graph::Precision;

/// `32` and `[96, 128]` stand for the sizes `"32"` and `"96x128"`.
#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a name or a whole number")]
enum Name {
    Text(String),
    Number(i64),
    Sides([i64; 2]),
}

pub fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(from: D) -> Result<T, D::Error> {
    let text = match Name::deserialize(from)? {
        Name::Text(text) => text,
        Name::Number(number) => number.to_string(),
        Name::Sides([height, width]) => format!("{height}x{width}"),
    };
    text.parse().map_err(Error::custom)
}

pub fn some_parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    parsed(from).map(Some)
}

/// For a `Precision`, or an `Option` of one.
pub fn precision<'de, D: Deserializer<'de>, T: From<Precision>>(from: D) -> Result<T, D::Error> {
    match &String::deserialize(from)?[..] {
        "f32" => Ok(Precision::F32.into()),
        "bf16" => Ok(Precision::Bf16.into()),
        "f16" => Ok(Precision::F16.into()),
        other => Err(Error::unknown_variant(other, &["f32", "bf16", "f16"])),
    }
}

/// A list, or the one name that it would hold.
pub fn one_or_more<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    #[derive(serde::Deserialize)]
    #[serde(untagged, expecting = "expected a name or a list of names")]
    enum Names {
        One(String),
        More(Vec<String>),
    }
    Ok(match Names::deserialize(from)? {
        Names::One(name) => vec![name],
        Names::More(names) => names,
    })
}

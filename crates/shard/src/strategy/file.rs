//! Strategies as TOML, and as a run's config holds them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use toml::Spanned;

use super::rules::Rule;
use super::{Workers, flexflow};
use crate::split::{Layer, Placement, Placements};

const VERSION: i64 = 1;

#[derive(Deserialize)]
struct Header {
    version: i64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: i64,
    #[serde(default)]
    layers: BTreeMap<Spanned<String>, Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    #[serde(default)]
    split: BTreeMap<String, i64>,
    workers: Option<Vec<i64>>,
}

/// The rules in a file of either kind, in its order.
pub(super) fn parse(bytes: &[u8], layers: &[Layer]) -> Result<Vec<Rule>, String> {
    if flexflow::recognises(bytes) {
        return flexflow::rules(bytes, layers);
    }
    let text = str::from_utf8(bytes)
        .map_err(|_| "it is neither TOML in UTF-8 nor a file of FlexFlow's")?;
    let line = |at: usize| 1 + text.as_bytes()[..at].iter().filter(|&&byte| byte == b'\n').count();
    if let Ok(Header { version }) = toml::from_str(text)
        && version != VERSION
    {
        return Err(format!("it has version {version}, and this shardwise reads {VERSION}"));
    }
    let Document { layers, .. } = toml::from_str(text).map_err(|error| {
        let place = error.span().map(|span| format!("line {}: ", line(span.start)));
        let has_dots =
            error.message().starts_with("unknown field") && error.message().contains("`split`");
        let advice = if has_dots { "; a layer's name with dots in it needs quotes" } else { "" };
        format!("{}{}{advice}", place.unwrap_or_default(), error.message().trim_end())
    })?;
    let mut entries: Vec<_> = layers.into_iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    let (mut number, mut counted) = (1, 0);
    let rule = |(name, entry): (Spanned<String>, Entry)| {
        let from = std::mem::replace(&mut counted, name.span().start);
        number += text[from..counted].matches('\n').count();
        entry.into_rule(format!("line {number}"), name.into_inner())
    };
    Ok(entries.into_iter().map(rule).collect())
}

impl Entry {
    fn into_rule(self, place: String, layers: String) -> Rule {
        Rule { place, layers, split: self.split.into_iter().collect(), workers: self.workers }
    }
}

fn is_on_first_workers(placement: &Placement) -> bool {
    placement.workers.iter().enumerate().all(|(tile, &worker)| tile == worker)
}

/// The file that gives `strategy` again. `layers` decide its order.
pub fn to_toml<'a>(strategy: &Placements, layers: impl Iterator<Item = &'a str>) -> String {
    let line = |name: &str| {
        let placement = strategy.get(name)?;
        let cuts: Vec<_> =
            placement.cuts().map(|(axis, parts)| format!(" {axis} = {parts}")).collect();
        let split = if cuts.is_empty() { "{}".into() } else { format!("{{{} }}", cuts.join(",")) };
        let is_plain = is_on_first_workers(placement) && !cuts.is_empty();
        let workers =
            if is_plain { String::new() } else { format!(", workers = {:?}", placement.workers) };
        Some(format!("{name:?} = {{ split = {split}{workers} }}\n"))
    };
    let note =
        if strategy.is_empty() { "# With no layer named, all are split by sample.\n" } else { "" };
    format!(
        "version = {VERSION}\n\n{note}[layers]\n{}",
        layers.filter_map(line).collect::<String>()
    )
}

/// `n=2 c=4`, with the workers unless those are the first.
pub fn describe(placement: &Placement) -> String {
    let mut words: Vec<_> =
        placement.cuts().map(|(axis, parts)| format!("{axis}={parts}")).collect();
    if words.is_empty() || !is_on_first_workers(placement) {
        words.push(format!(
            "on {}",
            placement.workers.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
        ));
    }
    words.join(" ")
}

/// How each layer is split. It prints as a strategy file, and serialises as that file's entries. The
/// default is data parallelism.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Strategy(#[doc(hidden)] pub Placements);

impl Strategy {
    /// The layers that are split in a way of their own. Any other follows what feeds it where it can,
    /// and is otherwise split by sample.
    pub fn layers(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Whether every layer is split by sample.
    pub fn is_data_parallel(&self) -> bool {
        self.0.is_empty()
    }

    /// The fewest workers that it can run on.
    pub fn workers(&self) -> usize {
        self.0.values().flat_map(|placement| &placement.workers).max().map_or(1, |last| last + 1)
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&to_toml(&self.0, self.layers()))
    }
}

impl Serialize for Strategy {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let entry = |placement: &Placement| Entry {
            split: placement.cuts().map(|(axis, parts)| (axis.into(), parts as i64)).collect(),
            workers: (!is_on_first_workers(placement))
                .then(|| placement.workers.iter().map(|&it| it as i64).collect()),
        };
        to.collect_map(self.0.iter().map(|(name, placement)| (name, entry(placement))))
    }
}

impl<'de> Deserialize<'de> for Strategy {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let place = |(name, entry): (String, Entry)| match entry
            .into_rule(String::new(), String::new())
            .placement(Workers { count: u16::MAX.into(), option: "" })
        {
            Ok(placement) => Ok((name, placement)),
            Err(cause) => Err(de::Error::custom(format!("the split of `{name}`: {cause}"))),
        };
        BTreeMap::deserialize(from)?.into_iter().map(place).collect::<Result<_, _>>().map(Self)
    }
}

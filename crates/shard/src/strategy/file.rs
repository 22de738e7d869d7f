//! Strategies as TOML, and as a run's config holds them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use toml::Spanned;

use super::rules::Rule;
use super::{Workers, flexflow};
use crate::split::{Layer, Placement, Shard, Strategy};

/// Version 2 has `micro_batches` and `shard`. A file that needs neither is written as version 1.
const VERSION: i64 = 2;

#[derive(Deserialize)]
struct Header {
    version: i64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    version: i64,
    micro_batches: Option<Spanned<i64>>,
    #[serde(default)]
    shard: Shard,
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

/// A strategy in a run's config.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Whole {
        micro_batches: i64,
        shard: Shard,
        layers: BTreeMap<String, Entry>,
    },
    /// As in version 1 of a run.
    Layers(BTreeMap<String, Entry>),
}

fn micro_batches(count: i64) -> Result<usize, String> {
    let most = Strategy::MOST_MICRO_BATCHES;
    let valid = usize::try_from(count).ok().filter(|count| (1..=most).contains(count));
    valid.ok_or_else(|| format!("`micro_batches` is from 1 to {most}, not {count}"))
}

/// The rules in a file of either kind, in its order, and all else that it says.
pub(super) fn parse(bytes: &[u8], layers: &[Layer]) -> Result<(Vec<Rule>, Strategy), String> {
    if flexflow::recognises(bytes) {
        return Ok((flexflow::rules(bytes, layers)?, Strategy::default()));
    }
    let text = str::from_utf8(bytes)
        .map_err(|_| "it is neither TOML in UTF-8 nor a file of FlexFlow's")?;
    let line = |at: usize| 1 + text.as_bytes()[..at].iter().filter(|&&byte| byte == b'\n').count();
    if let Ok(Header { version }) = toml::from_str(text)
        && !(1..=VERSION).contains(&version)
    {
        return Err(format!("it has version {version}, and this shardwise reads 1 to {VERSION}"));
    }
    let Document { version, layers, micro_batches: count, shard } =
        toml::from_str(text).map_err(|error| {
            let place = error.span().map(|span| format!("line {}: ", line(span.start)));
            let has_dots =
                error.message().starts_with("unknown field") && error.message().contains("`split`");
            let advice = match error.message().ends_with("struct Entry") {
                _ if has_dots => "; a layer's name with dots in it needs quotes",
                true => "; a layer is a table, and other keys go above `[layers]`",
                false => "",
            };
            format!("{}{}{advice}", place.unwrap_or_default(), error.message().trim_end())
        })?;
    if version == 1 && (count.is_some() || shard != Shard::Nothing) {
        return Err("`micro_batches` and `shard` need `version = 2`".into());
    }
    let count = count.map_or(Ok(1), |count| {
        micro_batches(*count.get_ref())
            .map_err(|it| format!("line {}: {it}", line(count.span().start)))
    })?;
    let mut entries: Vec<_> = layers.into_iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    let (mut number, mut counted) = (1, 0);
    let rule = |(name, entry): (Spanned<String>, Entry)| {
        let from = std::mem::replace(&mut counted, name.span().start);
        number += text[from..counted].matches('\n').count();
        entry.into_rule(format!("line {number}"), name.into_inner())
    };
    let rest = Strategy { micro_batches: count, shard, ..Strategy::default() };
    Ok((entries.into_iter().map(rule).collect(), rest))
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
pub fn to_toml<'a>(strategy: &Strategy, layers: impl Iterator<Item = &'a str>) -> String {
    let line = |name: &str| {
        let placement = strategy.placements.get(name)?;
        let cuts: Vec<_> =
            placement.cuts().map(|(axis, parts)| format!(" {axis} = {parts}")).collect();
        let split = if cuts.is_empty() { "{}".into() } else { format!("{{{} }}", cuts.join(",")) };
        let is_plain = is_on_first_workers(placement) && !cuts.is_empty();
        let workers =
            if is_plain { String::new() } else { format!(", workers = {:?}", placement.workers) };
        Some(format!("{name:?} = {{ split = {split}{workers} }}\n"))
    };
    let note = if strategy.is_data_parallel() {
        "# With no layer named, all are split by sample.\n"
    } else {
        ""
    };
    let mut keys = String::new();
    if strategy.micro_batches > 1 {
        keys += &format!("micro_batches = {}\n", strategy.micro_batches);
    }
    if strategy.shard != Shard::Nothing {
        keys += &format!("shard = \"{:?}\"\n", strategy.shard).to_lowercase();
    }
    let version = if keys.is_empty() { 1 } else { VERSION };
    let layers: String = layers.filter_map(line).collect();
    format!("version = {version}\n{keys}\n{note}[layers]\n{layers}")
}

/// `n=2 c=4`, with the workers unless those are the first.
pub fn describe(placement: &Placement) -> String {
    let mut words: Vec<_> =
        placement.cuts().map(|(axis, parts)| format!("{axis}={parts}")).collect();
    if words.is_empty() || !is_on_first_workers(placement) {
        words.push(match &placement.workers[..] {
            all @ [first, _, .., last] if all.iter().copied().eq(*first..=*last) => {
                format!("on {first} to {last}")
            }
            all => format!("on {}", all.iter().map(usize::to_string).collect::<Vec<_>>().join(",")),
        });
    }
    words.join(" ")
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&to_toml(self, self.layers()))
    }
}

impl Serialize for Strategy {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let entry = |placement: &Placement| Entry {
            split: placement.cuts().map(|(axis, parts)| (axis.into(), parts as i64)).collect(),
            workers: (!is_on_first_workers(placement))
                .then(|| placement.workers.iter().map(|&it| it as i64).collect()),
        };
        let layers = self.placements.iter().map(|(name, it)| (name.clone(), entry(it))).collect();
        Stored::Whole { micro_batches: self.micro_batches as i64, shard: self.shard, layers }
            .serialize(to)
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
        let (count, shard, layers) = match Stored::deserialize(from)? {
            Stored::Whole { micro_batches, shard, layers } => (micro_batches, shard, layers),
            Stored::Layers(layers) => (1, Shard::Nothing, layers),
        };
        let placements = layers.into_iter().map(place).collect::<Result<_, _>>()?;
        Ok(Self {
            placements,
            micro_batches: micro_batches(count).map_err(de::Error::custom)?,
            shard,
        })
    }
}

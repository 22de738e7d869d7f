//! From what a file says of layers to the placement of each.

use std::collections::HashSet;

use wildmatch::WildMatch;

use super::Workers;
use crate::split::{AXES, Layer, Placement, Placements};

/// An error lists this many of a model's layers.
const MOST_LISTED: usize = 12;

/// One entry of a strategy file.
pub(super) struct Rule {
    /// Where it stands, for errors.
    pub place: String,
    /// A layer's name, or a pattern with `*`.
    pub layers: String,
    pub split: Vec<(String, i64)>,
    pub workers: Option<Vec<i64>>,
}

/// A layer's own name counts before any pattern, and a later pattern before an earlier one.
pub(super) fn resolve(
    mut rules: Vec<Rule>,
    layers: &[Layer],
    workers: Workers,
) -> Result<Placements, String> {
    rules.sort_by_key(|rule| !rule.layers.contains('*'));
    let mut strategy = Placements::new();
    for rule in &rules {
        let refuse = |cause: String| format!("{}: {cause}", rule.place);
        let placement = rule.placement(workers).map_err(refuse)?;
        let pattern = WildMatch::new(&rule.layers);
        let matched: Vec<_> = layers.iter().filter(|layer| pattern.matches(&layer.name)).collect();
        if matched.is_empty() {
            return Err(refuse(unknown(&rule.layers, layers)));
        }
        for Layer { name, kind, axes, .. } in matched {
            match placement.cuts().find(|(axis, _)| !axes.contains(axis)) {
                None => _ = strategy.insert(name.clone(), placement.clone()),
                Some(_) if rule.layers.contains('*') => _ = strategy.remove(name),
                Some((axis, _)) => {
                    return Err(refuse(format!(
                        "`{name}` ({kind}) has no axis `{axis}`, only {}",
                        list(axes)
                    )));
                }
            }
        }
    }
    Ok(strategy)
}

impl Rule {
    pub fn placement(&self, Workers { count: team, option }: Workers) -> Result<Placement, String> {
        let mut parts = [None; AXES.len()];
        for (name, count) in &self.split {
            let axis = AXES.iter().position(|axis| name.eq_ignore_ascii_case(&axis.to_string()));
            let axis =
                axis.ok_or_else(|| format!("`{name}` is no axis; the axes are {}", list(&AXES)))?;
            let count = usize::try_from(*count).ok().filter(|&count| count > 0);
            let count = count.ok_or_else(|| format!("`{name}` must be cut into 1 part or more"))?;
            if parts[axis].replace(count).is_some() {
                return Err(format!("the axis `{}` is named twice", AXES[axis]));
            }
        }
        let parts = parts.map(|count| count.unwrap_or(1));
        let tiles = parts.iter().fold(1usize, |product, &count| product.saturating_mul(count));
        if tiles > team {
            return Err(format!(
                "its {tiles} parts need as many workers, and there are {team}; add {option}{tiles}"
            ));
        }
        let Some(named) = &self.workers else {
            return Ok(Placement { parts, workers: (0..tiles).collect() });
        };
        if named.len() != tiles {
            return Err(format!(
                "it has {tiles} parts, so it needs {tiles} workers, not {}",
                named.len()
            ));
        }
        let (mut workers, mut seen) = (Vec::new(), HashSet::new());
        for &worker in named {
            match usize::try_from(worker).ok().filter(|&worker| worker < team) {
                None => {
                    return Err(format!(
                        "there is no worker {worker}; the workers are 0 to {}",
                        team - 1
                    ));
                }
                Some(worker) if !seen.insert(worker) => {
                    return Err(format!("worker {worker} is named twice; each part needs its own"));
                }
                Some(worker) => workers.push(worker),
            }
        }
        Ok(Placement { parts, workers })
    }
}

fn list(axes: &[char]) -> String {
    axes.iter().map(char::to_string).collect::<Vec<_>>().join(", ")
}

/// Lists the layers whose names begin most like `name`.
fn unknown(name: &str, layers: &[Layer]) -> String {
    if layers.iter().any(|it| it.name.strip_prefix(name).is_some_and(|rest| rest.starts_with('.')))
    {
        return format!("`{name}` holds other layers; write \"{name}.*\" for them all");
    }
    let shared = |other: &str| {
        name.bytes().zip(other.bytes()).take_while(|(a, b)| a.eq_ignore_ascii_case(b)).count()
    };
    let mut names: Vec<_> = layers.iter().map(|layer| &layer.name[..]).collect();
    names.sort_by_key(|other| std::cmp::Reverse(shared(other)));
    let rest = names.split_off(names.len().min(MOST_LISTED));
    let more = if rest.is_empty() {
        String::new()
    } else {
        format!(" and {} more, which `shardwise plan` lists", rest.len())
    };
    format!("no layer that can be split is called `{name}`; there are {}{more}", names.join(", "))
}

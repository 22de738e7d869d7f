//! Where a step's time goes: by layer, and by kind of work.

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;
use shardwise_runtime::StepProfile;

/// The cost of one step, as averages over the steps that were timed. It prints as two tables.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// In the order of the forward pass. A layer's update counts as backward.
    pub layers: Vec<ProfileRow>,
    /// By what the fused units of work do, dearest first.
    pub kinds: Vec<ProfileRow>,
}

/// The cost of one layer, or of one kind of work.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct ProfileRow {
    /// The layer or the kind.
    pub name: String,
    /// Time in the forward pass.
    pub forward_seconds: f64,
    /// Operations in the forward pass, counted for the direct algorithm.
    pub forward_flops: u64,
    /// Time in the backward pass.
    pub backward_seconds: f64,
    /// Operations in the backward pass.
    pub backward_flops: u64,
}

impl ProfileRow {
    fn seconds(&self) -> f64 {
        self.forward_seconds + self.backward_seconds
    }
}

impl Profile {
    pub(crate) fn new(units: &[StepProfile]) -> Self {
        let layers =
            grouped(units, |unit| if unit.layer.is_empty() { "(no layer)" } else { &unit.layer });
        let mut kinds = grouped(units, |unit| &unit.description);
        kinds.sort_by(|a, b| b.seconds().total_cmp(&a.seconds()));
        Self { layers, kinds }
    }
}

fn grouped(units: &[StepProfile], name_of: impl Fn(&StepProfile) -> &str) -> Vec<ProfileRow> {
    let (mut rows, mut places) = (Vec::new(), HashMap::new());
    for unit in units {
        let name = name_of(unit);
        let place = *places.entry(name).or_insert_with(|| {
            rows.push(ProfileRow { name: name.into(), ..ProfileRow::default() });
            rows.len() - 1
        });
        let row = &mut rows[place];
        let (seconds, flops) = match unit.backward {
            false => (&mut row.forward_seconds, &mut row.forward_flops),
            true => (&mut row.backward_seconds, &mut row.backward_flops),
        };
        *seconds += unit.seconds;
        *flops += unit.flops;
    }
    rows
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut total = ProfileRow { name: "total".into(), ..ProfileRow::default() };
        for row in &self.layers {
            total.forward_seconds += row.forward_seconds;
            total.forward_flops += row.forward_flops;
            total.backward_seconds += row.backward_seconds;
            total.backward_flops += row.backward_flops;
        }
        table(f, "layer", &self.layers, &total)?;
        writeln!(f)?;
        table(f, "kind of work", &self.kinds, &total)
    }
}

fn table(
    f: &mut fmt::Formatter<'_>,
    title: &str,
    rows: &[ProfileRow],
    total: &ProfileRow,
) -> fmt::Result {
    let width = rows.iter().map(|row| row.name.chars().count()).fold(title.len(), usize::max);
    let pass = |seconds: f64, flops: u64| {
        let time = if seconds > 0.0 { format!("{:.3}", seconds * 1e3) } else { String::new() };
        let rate =
            if flops > 0 { format!("{:.0}", flops as f64 / seconds / 1e9) } else { String::new() };
        format!("{time:>13}{rate:>9}")
    };
    writeln!(f, "{title:width$}   forward ms  GFLOP/s  backward ms  GFLOP/s   share")?;
    for row in rows.iter().chain([total]) {
        let forward = pass(row.forward_seconds, row.forward_flops);
        let backward = pass(row.backward_seconds, row.backward_flops);
        let share = 100.0 * row.seconds() / total.seconds();
        writeln!(f, "{:width$}{forward}{backward}{share:7.1}%", row.name)?;
    }
    Ok(())
}

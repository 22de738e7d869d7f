//! Tests a device against the portable kernels.
//!
//! Each case is one training step. What it makes of every output and state is compared with what
//! the portable kernels make of them in f32. A fixed tolerance would not suit both one sum and a
//! deep model, so the portable kernels run once more, in the precision under test and on data that
//! is moved by its rounding, and the device may be a few times as far off as that.

mod case;
mod models;
mod ops;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use shardwise_graph::Precision;
use shardwise_runtime::{Device, Engine, EngineOptions, Isa};

use self::case::{Build, Case, Changes};
use crate::run::precision_name;
use crate::{Error, Event, Monitor, Result};

/// Each precision, with its rounding and the error that is allowed whatever the case.
const PRECISIONS: [(Precision, f32, f64); 3] =
    [(Precision::F32, 1e-6, 1e-4), (Precision::Bf16, 4e-3, 1e-2), (Precision::F16, 5e-4, 2e-3)];
/// How many times the portable kernels' own error is allowed.
const SLACK: f64 = 3.0;
/// Past this, an allowance would let a gradient of zeros, whose error is 1, come too close.
const MOST_ALLOWED: f64 = 0.6;

/// What [`check`] tests.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CheckOptions {
    /// The device.
    pub device: Device,
    /// Only the cases whose names hold this text.
    pub only: Option<String>,
}

/// How a device did. It prints as a table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckReport {
    /// The device in words.
    pub device: String,
    /// Each case in each precision.
    pub checks: Vec<Check>,
    /// How many of them failed.
    pub failed: usize,
}

/// One case in one precision.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// The ops or the model.
    pub name: String,
    /// `f32`, `bf16` or `f16`.
    pub precision: String,
    /// The relative error of the tensor that came nearest to its allowance, if the case ran.
    pub error: Option<f64>,
    /// That allowance.
    pub allowed: Option<f64>,
    /// What went wrong, unless it passed.
    pub failure: Option<String>,
}

/// Runs every op and every model on a device, in each precision. A case that fails stops no other.
pub fn check(options: &CheckOptions, monitor: &mut dyn Monitor) -> Result<CheckReport> {
    let mut tested = EngineOptions::default();
    tested.device = options.device;
    let device = Engine::new(tested.clone())?.describe();
    let ops = ops::cases().into_iter().map(|(name, build)| (name.to_owned(), build));
    let mut cases: Vec<_> = ops.chain(models::cases()).collect();
    if let Some(only) = &options.only {
        let names = cases.iter().map(|(name, _)| &name[..]).collect::<Vec<_>>().join(", ");
        cases.retain(|(name, _)| name.contains(only));
        if cases.is_empty() {
            return Err(Error::Usage(format!("no check is named `{only}`; there are {names}")));
        }
    }
    let mut checks = Vec::new();
    for (done, (name, build)) in cases.iter().enumerate() {
        if monitor.should_stop() {
            return Err(Error::Interrupted);
        }
        monitor.observe(Event::Scored { done, total: cases.len() });
        checks.extend(check_case(name, build, &tested)?);
    }
    let failed = checks.iter().filter(|check| check.failure.is_some()).count();
    Ok(CheckReport { device, checks, failed })
}

fn check_case(name: &str, build: &Build, tested: &EngineOptions) -> Result<Vec<Check>> {
    let mut portable = EngineOptions::default();
    portable.isa = Some(Isa::Portable);
    let case = Case::new(build)?;
    let exact = case.run(&portable, Precision::F32, 0.0)?;
    let flips = case.has_kinks();
    let check = |(precision, rounding, floor): (Precision, f32, f64)| {
        let floor = floor + if flips { cost_of_flips(rounding) } else { 0.0 };
        let rough = errors(&case.run(&portable, precision, rounding)?, &exact, flips);
        let (name, named) = (name.to_owned(), precision_name(precision));
        let blank = Check { name, precision: named, error: None, allowed: None, failure: None };
        Ok(match catch_unwind(AssertUnwindSafe(|| case.run(tested, precision, 0.0))) {
            Ok(Ok(found)) => judge(&exact, &errors(&found, &exact, flips), &rough, floor, blank),
            Ok(Err(cause)) => Check { failure: Some(cause.to_string()), ..blank },
            Err(_) => Check { failure: Some("the back end panicked".into()), ..blank },
        })
    };
    PRECISIONS.into_iter().map(check).collect()
}

/// Rounding turns a share of the ReLUs and maxima the other way, which costs a gradient the root of
/// that share. In a small tensor, a single one already shows.
fn cost_of_flips(rounding: f32) -> f64 {
    0.02 + 2.0 * f64::from(rounding).sqrt()
}

/// Each tensor's distance from the exact one, relative to that one's size.
///
/// Deep in a model a channel has few values, and one flip can outweigh all else in its norm's
/// gradient. So with `flips`, the few worst channels of a norm count only if they are not finite.
fn errors(found: &Changes, exact: &Changes, flips: bool) -> Vec<f64> {
    /// Far above f32's rounding, and far below the ratio of a real bias's gradient to its weight's.
    const CANCELLED: f64 = 1e-4;
    fn norm(values: impl Iterator<Item = f32>) -> f64 {
        values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    }
    let error = |index: usize| {
        let (name, values) = &exact[index];
        // A later batch norm cancels nearly all of a norm's bias's gradient, but not its weight's.
        let partner = name.replace(".bias", ".weight");
        let alike = exact
            .iter()
            .filter(|it| (it.0 == *name || it.0 == partner) && it.1.len() == values.len());
        let size = alike.map(|it| norm(it.1.iter().copied())).fold(f64::MIN_POSITIVE, f64::max);
        // Softmax cancels all of the gradient of the bias of attention's keys. What is left of it is
        // rounding, and is measured against as many elements of the weight's.
        let of_weight = exact.iter().find(|it| it.0 == partner).map_or(0.0, |(_, weight)| {
            norm(weight.iter().copied()) * (values.len() as f64 / weight.len() as f64).sqrt()
        });
        let size = if size < CANCELLED * of_weight { of_weight } else { size };
        let gaps = found[index].1.iter().zip(values).map(|(found, exact)| (found - exact).abs());
        if !(flips && is_of_batch_norm(name, exact)) {
            return norm(gaps) / size;
        }
        let mut gaps: Vec<_> = gaps.collect();
        gaps.sort_unstable_by(|a, b| b.total_cmp(a));
        let spared = if gaps[0].is_finite() { (gaps.len() / 32).min(3) } else { 0 };
        norm(gaps.drain(spared..)) / size
    };
    (0..exact.len()).map(error).collect()
}

/// Whether `name` is a batch norm's weight or bias, or an optimiser's state for one.
fn is_of_batch_norm(name: &str, all: &Changes) -> bool {
    let layer = name.split_once(".weight").or(name.split_once(".bias"));
    let variance = layer.map(|(layer, _)| format!("{layer}.running_var"));
    variance.is_some_and(|variance| all.iter().any(|it| it.0 == variance))
}

fn judge(exact: &Changes, errors: &[f64], rough: &[f64], floor: f64, blank: Check) -> Check {
    // A small tensor's own error can be small by chance.
    let mut sorted: Vec<_> = rough.iter().copied().filter(|&error| error > 0.0).collect();
    sorted.sort_unstable_by(f64::total_cmp);
    let typical = sorted.get(sorted.len() / 2).copied().unwrap_or(0.0);
    let allowed = |tensor: usize| floor + SLACK * rough[tensor].max(typical);
    // `abs` makes a NaN the largest.
    let share = |tensor: usize| (errors[tensor] / allowed(tensor)).abs();
    let worst = (0..errors.len()).max_by(|&a, &b| share(a).total_cmp(&share(b))).unwrap_or(0);
    let failure = if SLACK * typical > MOST_ALLOWED {
        Some(format!(
            "it cannot be judged: the portable kernels are off by {typical:.1e} themselves"
        ))
    } else if share(worst) <= 1.0 {
        None
    } else {
        Some(format!("`{}` differs from the portable kernels'", exact[worst].0))
    };
    Check { error: Some(errors[worst]), allowed: Some(allowed(worst)), failure, ..blank }
}

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: relative error / allowed", self.device)?;
        let names = PRECISIONS.map(|(precision, ..)| format!("{:<24}", precision_name(precision)));
        writeln!(f, "{:<26}{}", "", names.concat().trim_end())?;
        for row in self.checks.chunks(PRECISIONS.len()) {
            let cell = |check: &Check| {
                let verdict = if check.failure.is_some() { "FAIL" } else { "ok" };
                let figures =
                    check.error.zip(check.allowed).map(|(a, b)| format!("{a:.0e} / {b:.0e}"));
                format!("{verdict:<5}{:<19}", figures.unwrap_or_default())
            };
            writeln!(
                f,
                "{:<26}{}",
                row[0].name,
                row.iter().map(cell).collect::<String>().trim_end()
            )?;
        }
        for Check { name, precision, failure, .. } in &self.checks {
            failure.iter().try_for_each(|cause| writeln!(f, "{name}, {precision}: {cause}"))?;
        }
        writeln!(f, "{} of {} passed", self.checks.len() - self.failed, self.checks.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bias_whose_gradient_is_all_rounding_is_measured_by_its_weight() {
        let error = |bias: f32| {
            let tensors =
                |bias| vec![("k.bias".into(), vec![bias; 4]), ("k.weight".into(), vec![1.0; 16])];
            errors(&tensors(2.0 * bias), &tensors(bias), false)[0]
        };
        assert!(error(1e-7) < 2e-7);
        assert_eq!(error(0.125), 1.0);
    }

    #[test]
    fn only_a_norms_few_worst_finite_channels_are_put_down_to_flips() {
        let names = ["bn.weight", "bn.running_var", "conv.weight"];
        let exact: Changes = names.map(|name| (name.into(), vec![1.0; 64])).into();
        let spoilt = |channels: usize, value: f32, flips: bool| {
            let mut found = exact.clone();
            found.iter_mut().for_each(|it| it.1[5..][..channels].fill(value));
            errors(&found, &exact, flips)
        };
        assert_eq!(spoilt(1, 2.0, true), [0.0, 0.125, 0.125]);
        assert_eq!(spoilt(3, 2.0, true)[0], 0.125);
        assert_eq!(spoilt(1, 2.0, false)[0], 0.125);
        assert!(spoilt(1, f32::NAN, true)[0].is_nan());
    }

    #[test]
    fn one_wrong_element_or_a_nan_fails_and_names_its_tensor() {
        let (_, build) =
            ops::cases().into_iter().find(|(name, _)| *name == "matrix products").unwrap();
        let exact =
            Case::new(&build).unwrap().run(&EngineOptions::default(), Precision::F32, 0.0).unwrap();
        let verdict = |spoil: fn(f32) -> f32| {
            let mut found = exact.clone();
            found[1].1[7] = spoil(found[1].1[7]);
            let blank = Check {
                name: String::new(),
                precision: String::new(),
                error: None,
                allowed: None,
                failure: None,
            };
            judge(&exact, &errors(&found, &exact, true), &vec![1e-6; exact.len()], 1e-4, blank)
                .failure
        };
        assert_eq!(verdict(|value| value), None);
        for spoil in [|value| value + 1.0, |_| f32::NAN, |_| -f32::NAN] as [fn(f32) -> f32; 3] {
            assert!(verdict(spoil).unwrap().contains(&exact[1].0));
        }
    }
}

//! Where values lie along an axis, and its ticks.

use serde::Serialize;

/// The most parts that ticks cut an axis into. So many short labels fit across a phone.
const MAX_PARTS: f64 = 6.0;
/// Nearer to the ends of f64, rounding an axis outwards would overflow.
const LARGEST: f64 = 1e300;

/// A labelled mark on an axis.
#[derive(Clone, Debug, Serialize)]
pub struct Tick {
    /// As [`Axis::position`] gives it.
    pub at: f64,
    /// Its value, as text.
    pub label: String,
}

/// On a logarithmic axis the three numbers are exponents of ten.
pub struct Axis {
    low: f64,
    high: f64,
    spacing: f64,
    is_logarithmic: bool,
}

impl Axis {
    /// An axis that starts and ends on a tick.
    pub fn covering(low: f64, high: f64) -> Self {
        let Self { low, high, spacing, .. } = Self::between(low, high, 0.0);
        Self::rounded(low, high, spacing, false)
    }

    /// An axis of positive values that starts and ends on a power of ten.
    pub fn logarithmic(low: f64, high: f64) -> Self {
        let Self { low, high, spacing, .. } = Self::between(low.log10(), high.log10(), 1.0);
        Self::rounded(low, high, spacing, true)
    }

    /// An axis with these very ends, whose ticks are at least `least_spacing` apart.
    pub fn between(low: f64, high: f64, least_spacing: f64) -> Self {
        let [low, high] = [low, high].map(|it| it.clamp(-LARGEST, LARGEST));
        let high = if high - low > 1.0 / LARGEST { high } else { low + 1.0 };
        let spacing = round_spacing(high - low).max(least_spacing);
        Self { low, high, spacing, is_logarithmic: false }
    }

    fn rounded(low: f64, high: f64, spacing: f64, is_logarithmic: bool) -> Self {
        let (low, high) = ((low / spacing).floor() * spacing, (high / spacing).ceil() * spacing);
        Self { low, high, spacing, is_logarithmic }
    }

    /// How far along the axis `value` lies, in percent.
    pub fn position(&self, value: f64) -> f64 {
        self.percent(if self.is_logarithmic { value.log10() } else { value })
    }

    fn percent(&self, along: f64) -> f64 {
        let share = (along - self.low) / (self.high - self.low);
        (share.clamp(0.0, 1.0) * 1e4).round() / 100.0
    }

    /// Its marks, each labelled with its value and `unit`.
    pub fn ticks(&self, unit: &str) -> Vec<Tick> {
        let first = (self.low / self.spacing - 1e-6).ceil() as i64;
        let last = (self.high / self.spacing + 1e-6).floor() as i64;
        let tick = |index: i64| {
            let along = index as f64 * self.spacing;
            let label = match self.is_logarithmic {
                true => label(10f64.powf(along), 10f64.powf(along)),
                false => label(along, self.spacing),
            };
            Tick { at: self.percent(along), label: label + unit }
        };
        (first..=last).map(tick).collect()
    }
}

/// A multiple of `spacing` in few letters: `0.25`, `800`, `20k`, `1.5M` or `2e-5`.
fn label(value: f64, spacing: f64) -> String {
    let short = |value: f64| -> f64 {
        format!("{value:.9e}").parse().expect("it was printed from a number")
    };
    match short(spacing) {
        _ if value == 0.0 => "0".into(),
        ..1e-4 | 1e9.. => format!("{:e}", short(value)),
        spacing @ ..1.0 => format!("{value:.*}", -spacing.log10().floor() as usize),
        ..1e3 => format!("{value:.0}"),
        _ if value.abs() < 1e6 => format!("{}k", short(value / 1e3)),
        _ => format!("{}M", short(value / 1e6)),
    }
}

/// The smallest of 1, 2 or 5 times a power of ten that cuts `span` into at most [`MAX_PARTS`].
fn round_spacing(span: f64) -> f64 {
    let least = span / MAX_PARTS;
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].iter().map(|m| m * power).find(|&s| s >= least).unwrap_or(10.0 * power)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(axis: Axis) -> String {
        axis.ticks("").into_iter().map(|tick| tick.label).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn labels_are_round_and_short() {
        assert_eq!(labels(Axis::covering(0.0, 0.23)), "0 0.05 0.10 0.15 0.20 0.25");
        assert_eq!(labels(Axis::covering(-35.0, 12.0)), "-40 -30 -20 -10 0 10 20");
        assert_eq!(labels(Axis::covering(0.0, 5.5e-5)), "0 1e-5 2e-5 3e-5 4e-5 5e-5 6e-5");
        assert_eq!(labels(Axis::between(0.0, 2.0, 1.0)), "0 1 2");
        assert_eq!(labels(Axis::between(0.0, 110_000.0, 1.0)), "0 20k 40k 60k 80k 100k");
        assert_eq!(labels(Axis::between(0.0, 1.6e6, 1.0)), "0 500k 1M 1.5M");
        assert_eq!(labels(Axis::logarithmic(0.02, 700.0)), "0.01 0.1 1 10 100 1k");
    }
}

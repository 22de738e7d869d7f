//! The geometry of a line chart. The template draws it.

use std::fmt::Write;

use serde::Serialize;

const LEFT: f64 = 52.0;
const RIGHT: f64 = 468.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 226.0;
/// More points than pixels only make the page larger.
const MAX_POINTS: usize = 400;
const MAX_DOTS: usize = 40;
/// How many the template has.
const COLOURS: usize = 3;

/// A line's name and its points.
pub type Series<'a> = (&'a str, Vec<(f64, f64)>);

/// A line chart in a [`Report`](super::Report).
#[derive(Clone, Debug, Serialize)]
pub struct Chart {
    title: String,
    along: String,
    lines: Vec<Line>,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    left: f64,
    right: f64,
    bottom: f64,
}

#[derive(Clone, Debug, Serialize)]
struct Line {
    name: String,
    colour: usize,
    points: String,
    dots: Vec<Dot>,
}

#[derive(Clone, Debug, Serialize)]
struct Dot {
    x: f64,
    y: f64,
    label: String,
}

#[derive(Clone, Debug, Serialize)]
struct Tick {
    at: f64,
    label: String,
}

/// What the vertical axis shows.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scale {
    /// Numbers, on an axis that includes zero.
    FromZero,
    /// Fractions as percentages, on an axis that spans only them.
    Percent,
}

impl Chart {
    /// Draws `series` over an axis from zero that is named `along`, such as `step`. Points that are
    /// not finite are left out. `None` where there is nothing to draw.
    pub fn new(
        title: &str,
        along: &str,
        scale: Scale,
        mut series: Vec<Series<'_>>,
    ) -> Option<Self> {
        for (_, points) in &mut series {
            points.retain(|(at, value)| at.is_finite() && value.is_finite());
        }
        let (factor, unit) = if scale == Scale::Percent { (100.0, "%") } else { (1.0, "") };
        let series: Vec<_> = (series.iter().enumerate().filter(|(_, it)| !it.1.is_empty()))
            .map(|(colour, (name, points))| (colour % COLOURS, *name, thinned(points)))
            .collect();
        let points = || series.iter().flat_map(|(.., points)| points);
        let values = || points().map(|(_, value)| value * factor);
        let lowest =
            values().reduce(f64::min)?.min(if scale == Scale::Percent { 99.0 } else { 0.0 });
        let y = Axis::covering(lowest, values().reduce(f64::max)?, [BOTTOM, TOP]);
        let x = Axis::of_steps(points().map(|(step, _)| *step).reduce(f64::max)?);

        let line = |&(colour, name, ref points): &(usize, &str, Vec<(f64, f64)>)| {
            let mut line =
                Line { name: name.into(), colour, points: String::new(), dots: Vec::new() };
            for &(step, value) in points {
                let (at_x, at_y) = (x.position(step), y.position(value * factor));
                write!(line.points, "{at_x},{at_y} ").expect("a string takes any text");
                if points.len() <= MAX_DOTS {
                    let label = format!(
                        "{along} {}: {:.*}{unit}",
                        (step * 10.0).round() / 10.0,
                        y.decimals() + 2,
                        value * factor
                    );
                    line.dots.push(Dot { x: at_x, y: at_y, label });
                }
            }
            line
        };
        let lines = series.iter().map(line).collect();
        let (x_ticks, y_ticks) = (x.ticks(""), y.ticks(unit));
        let (title, along) = (title.into(), along.into());
        Some(Self {
            title,
            along,
            lines,
            x_ticks,
            y_ticks,
            left: LEFT,
            right: RIGHT,
            bottom: BOTTOM,
        })
    }
}

/// Averages neighbours until at most [`MAX_POINTS`] are left.
fn thinned(points: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let average = |group: &[(f64, f64)]| {
        let sum: f64 = group.iter().map(|(_, value)| value).sum();
        (group[group.len() - 1].0, sum / group.len() as f64)
    };
    points.chunks(points.len().div_ceil(MAX_POINTS)).map(average).collect()
}

struct Axis {
    low: f64,
    high: f64,
    spacing: f64,
    pixels: [f64; 2],
}

impl Axis {
    /// An axis that starts and ends on a tick.
    fn covering(low: f64, high: f64, pixels: [f64; 2]) -> Self {
        let high = if high > low { high } else { low + 1.0 };
        let spacing = round_spacing(high - low);
        let (low, high) = ((low / spacing).floor() * spacing, (high / spacing).ceil() * spacing);
        Self { low, high, spacing, pixels }
    }

    fn of_steps(last: f64) -> Self {
        let last = last.max(1.0);
        Self { low: 0.0, high: last, spacing: round_spacing(last).max(1.0), pixels: [LEFT, RIGHT] }
    }

    fn position(&self, value: f64) -> f64 {
        let [from, to] = self.pixels;
        let exact = from + (to - from) * (value - self.low) / (self.high - self.low);
        (exact * 10.0).round() / 10.0
    }

    fn decimals(&self) -> usize {
        (-self.spacing.log10().floor()).max(0.0) as usize
    }

    fn ticks(&self, unit: &str) -> Vec<Tick> {
        let count = ((self.high - self.low) / self.spacing + 1e-6) as usize;
        let tick = |index: usize| {
            let value = self.low + index as f64 * self.spacing;
            let label = if value != 0.0 && !(1e-4..1e6).contains(&self.spacing) {
                format!("{value:.1e}")
            } else {
                format!("{value:.*}{unit}", self.decimals())
            };
            Tick { at: self.position(value), label }
        };
        (0..=count).map(tick).collect()
    }
}

/// The smallest of 1, 2 or 5 times a power of ten that cuts `span` into at most six parts.
fn round_spacing(span: f64) -> f64 {
    let least = span / 6.0;
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].iter().map(|m| m * power).find(|&s| s >= least).unwrap_or(10.0 * power)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chart(scale: Scale, points: Vec<(f64, f64)>) -> Option<Chart> {
        Chart::new("", "step", scale, vec![("", points)])
    }

    fn labels(ticks: &[Tick]) -> Vec<&str> {
        ticks.iter().map(|tick| tick.label.as_str()).collect()
    }

    #[test]
    fn axes_have_round_ticks_and_points_land_on_them() {
        let chart = chart(Scale::Percent, vec![(50.0, 0.62), (100.0, 0.9)]).unwrap();
        assert_eq!(labels(&chart.y_ticks), ["60%", "65%", "70%", "75%", "80%", "85%", "90%"]);
        assert_eq!(labels(&chart.x_ticks), ["0", "20", "40", "60", "80", "100"]);
        assert_eq!((chart.lines[0].dots[1].x, chart.lines[0].dots[1].y), (RIGHT, TOP));
    }

    #[test]
    fn one_point_a_flat_line_and_a_long_run_all_fit() {
        assert!(chart(Scale::FromZero, vec![]).is_none());
        for (scale, value) in [
            (Scale::FromZero, 0.0),
            (Scale::Percent, 1.0),
            (Scale::FromZero, 1e30),
            (Scale::FromZero, -35.0),
        ] {
            let dot = &chart(scale, vec![(1.0, value)]).unwrap().lines[0].dots[0];
            assert!((TOP..=BOTTOM).contains(&dot.y), "{value} is drawn at {}", dot.y);
        }
        let long = chart(Scale::FromZero, (1..100_000).map(|i| (i as f64, 1.0)).collect());
        assert!(long.unwrap().lines[0].points.split_whitespace().count() <= MAX_POINTS);
    }
}

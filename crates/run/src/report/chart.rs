//! The geometry of a line chart. The template draws it.
//!
//! Places are percentages of the plot, from its lower left. So the plot takes any width, while its
//! labels keep their size.

use serde::{Serialize, Serializer};

use super::axis::{Axis, Tick};
use crate::units;

/// More points than pixels only make the page larger.
const MAX_POINTS: usize = 400;
const MAX_DOTS: usize = 40;
/// How many the template has.
const COLOURS: usize = 3;
/// A loss that is this many times smaller than the largest looks like zero on a linear axis.
const WIDEST_LINEAR: f64 = 40.0;

/// A line's name and its points.
pub type Series<'a> = (&'a str, Vec<(f64, f64)>);

/// A line chart in a [`Report`](super::Report).
///
/// Nothing is smoothed or clipped. A long line keeps its ends, its marked point, and the highest
/// and lowest point of each short stretch.
#[derive(Clone, Debug)]
pub struct Chart {
    title: String,
    along: String,
    scale: Scale,
    series: Vec<(String, Vec<(f64, f64)>)>,
    behind: Option<(String, Vec<(f64, f64)>)>,
    mark: Option<(f64, String)>,
    baseline: Option<(f64, String)>,
}

/// What the vertical axis shows.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scale {
    /// Numbers, on an axis that includes zero.
    FromZero,
    /// Fractions as percentages, on an axis that spans only them.
    Percent,
    /// As [`FromZero`](Self::FromZero), but logarithmic where the smallest would look like zero.
    Loss,
}

impl Scale {
    /// `value` as a chart's legend gives it, and so the figures at the top of a page.
    pub fn spell(self, value: f64) -> String {
        match (self, value.abs()) {
            (Self::Percent, _) => units::percent(value),
            (Self::Loss, 0.0 | 1e-3..1e4) => format!("{value:.4}"),
            (Self::Loss, _) => format!("{value:.2e}"),
            (Self::FromZero, 1e3..1e15) if value > 0.0 => units::count(value.round() as u64),
            (Self::FromZero, _) => {
                units::number(format!("{value:.3e}").parse().expect("it was a number"))
            }
        }
    }
}

impl Chart {
    /// Draws `series` over an axis from zero that is named `along`, such as `step`. Points that are
    /// not finite are left out. `None` where there is nothing to draw.
    pub fn new(title: &str, along: &str, scale: Scale, series: Vec<Series<'_>>) -> Option<Self> {
        let series: Vec<_> = series.into_iter().map(finite).collect();
        let has_points = series.iter().any(|(_, points)| !points.is_empty());
        let (title, along) = (title.into(), along.into());
        has_points.then_some(Self {
            title,
            along,
            scale,
            series,
            behind: None,
            mark: None,
            baseline: None,
        })
    }

    /// Draws a pale line behind the others, such as the noisy values that the first is a mean of.
    pub fn behind(self, name: &str, points: Vec<(f64, f64)>) -> Self {
        Self { behind: Some(finite((name, points))).filter(|it| !it.1.is_empty()), ..self }
    }

    /// Marks the place `at` with an upright line, such as the step whose weights were kept. The
    /// legend gives `label`, and the value of each line that has a point there.
    #[must_use]
    pub fn mark(self, at: f64, label: &str) -> Self {
        Self { mark: at.is_finite().then(|| (at, label.into())), ..self }
    }

    /// Draws a level line at `value`, such as the score of a guess. The legend gives `label` and
    /// the value.
    #[must_use]
    pub fn baseline(self, value: f64, label: &str) -> Self {
        Self { baseline: value.is_finite().then(|| (value, label.into())), ..self }
    }

    fn points(&self) -> impl Iterator<Item = (f64, f64)> {
        self.series.iter().chain(&self.behind).flat_map(|(_, points)| points).copied()
    }

    fn horizontal_axis(&self) -> Axis {
        let places = || self.points().map(|it| it.0).chain(self.mark.iter().map(|it| it.0));
        let least_spacing = if places().all(|at| at.fract() == 0.0) { 1.0 } else { 0.0 };
        Axis::between(places().fold(0.0, f64::min), places().fold(0.0, f64::max), least_spacing)
    }

    fn vertical_axis(&self) -> Axis {
        let values = || self.points().map(|it| it.1).chain(self.baseline.iter().map(|it| it.0));
        let (low, high) = (values().fold(f64::MAX, f64::min), values().fold(f64::MIN, f64::max));
        match self.scale {
            Scale::Percent => {
                let (low, high) = ((low * 100.0).min(99.0), high * 100.0);
                Axis::covering(low, high.max(low + 1.0))
            }
            Scale::Loss if low > 0.0 && high > low * WIDEST_LINEAR => Axis::logarithmic(low, high),
            Scale::FromZero | Scale::Loss => Axis::covering(low.min(0.0), high.max(0.0)),
        }
    }

    fn drawing(&self) -> Drawing<'_> {
        let (x, y) = (self.horizontal_axis(), self.vertical_axis());
        let (factor, unit) = if self.scale == Scale::Percent { (100.0, "%") } else { (1.0, "") };
        let height = |value: f64| y.position(value * factor);
        let place = |at: f64| format!("{} {}", self.along, units::number((at * 1e2).round() / 1e2));
        let marked = self.mark.as_ref().map(|it| it.0);

        let polyline = |points: &[(f64, f64)]| {
            let corners =
                points.iter().map(|&(at, it)| format!("{},{}", x.position(at), height(it)));
            corners.collect::<Vec<_>>().join(" ")
        };
        let dot = |&(at, value): &(f64, f64)| Dot {
            x: x.position(at),
            y: height(value),
            place: place(at),
            value: self.scale.spell(value),
            is_marked: Some(at) == marked,
        };

        let mut lines = Vec::new();
        for (index, (name, all)) in self.series.iter().enumerate().filter(|it| !it.1.1.is_empty()) {
            let points = thinned(all, marked);
            let dotted = points.iter().filter(|it| all.len() <= MAX_DOTS || Some(it.0) == marked);
            let dots: Vec<_> = dotted.map(dot).collect();
            let marked = dots.iter().rfind(|dot| dot.is_marked).map(|dot| dot.value.clone());
            lines.push(Line {
                name,
                colour: index % COLOURS,
                points: polyline(&points),
                dots,
                marked,
            });
        }
        let y_ticks = y.ticks(unit);
        Drawing {
            title: &self.title,
            along: &self.along,
            lines,
            behind: self
                .behind
                .as_ref()
                .map(|(name, all)| (&name[..], polyline(&thinned(all, None)))),
            mark: (self.mark.as_ref()).map(|(at, label)| Rule {
                at: x.position(*at),
                label,
                value: place(*at),
            }),
            baseline: (self.baseline.as_ref()).map(|(it, label)| Rule {
                at: height(*it),
                label,
                value: self.scale.spell(*it),
            }),
            x_ticks: x.ticks(""),
            longest_label: y_ticks.iter().map(|tick| tick.label.len()).max().unwrap_or(0),
            y_ticks,
        }
    }
}

impl Serialize for Chart {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.drawing().serialize(serializer)
    }
}

#[derive(Serialize)]
struct Drawing<'a> {
    title: &'a str,
    along: &'a str,
    lines: Vec<Line<'a>>,
    /// Its name and its points.
    behind: Option<(&'a str, String)>,
    mark: Option<Rule<'a>>,
    baseline: Option<Rule<'a>>,
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    /// Of the vertical axis, in letters.
    longest_label: usize,
}

#[derive(Serialize)]
struct Line<'a> {
    name: &'a str,
    colour: usize,
    points: String,
    dots: Vec<Dot>,
    /// Its value at the mark.
    marked: Option<String>,
}

#[derive(Serialize)]
struct Dot {
    x: f64,
    y: f64,
    place: String,
    value: String,
    is_marked: bool,
}

/// A straight line across the plot.
#[derive(Serialize)]
struct Rule<'a> {
    at: f64,
    label: &'a str,
    value: String,
}

fn finite((name, mut points): Series<'_>) -> (String, Vec<(f64, f64)>) {
    points.retain(|(at, value)| at.is_finite() && value.is_finite());
    (name.into(), points)
}

/// At most [`MAX_POINTS`] of `points`. Means of neighbours would end the line elsewhere than the
/// run did, and hide its best and its worst.
fn thinned(points: &[(f64, f64)], marked: Option<f64>) -> Vec<(f64, f64)> {
    if points.len() <= MAX_POINTS {
        return points.to_vec();
    }
    let mut kept = vec![0, points.len() - 1];
    kept.extend(points.iter().rposition(|it| Some(it.0) == marked));
    let length = points.len().div_ceil((MAX_POINTS - kept.len()) / 2);
    let by_value = |a: &usize, b: &usize| points[*a].1.total_cmp(&points[*b].1);
    for start in (0..points.len()).step_by(length) {
        let stretch = start..points.len().min(start + length);
        kept.extend(stretch.clone().min_by(by_value).into_iter().chain(stretch.max_by(by_value)));
    }
    kept.sort_unstable();
    kept.dedup();
    kept.into_iter().map(|index| points[index]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chart(scale: Scale, points: Vec<(f64, f64)>) -> Chart {
        Chart::new("", "step", scale, vec![("", points)]).unwrap()
    }

    fn labels(ticks: &[Tick]) -> Vec<&str> {
        ticks.iter().map(|tick| tick.label.as_str()).collect()
    }

    #[test]
    fn axes_have_round_ticks_and_points_land_on_them() {
        let chart = chart(Scale::Percent, vec![(50.0, 0.62), (100.0, 0.9)]);
        let Drawing { lines, x_ticks, y_ticks, .. } = chart.drawing();
        assert_eq!(labels(&y_ticks), ["60%", "65%", "70%", "75%", "80%", "85%", "90%"]);
        assert_eq!(labels(&x_ticks), ["0", "20", "40", "60", "80", "100"]);
        assert_eq!(lines[0].points, "50,6.67 100,100");
    }

    #[test]
    fn one_point_of_any_size_has_an_axis() {
        assert!(Chart::new("", "", Scale::Loss, vec![("", vec![(1.0, f64::NAN)])]).is_none());
        for (scale, value, height) in [
            (Scale::FromZero, 0.0, 0.0),
            (Scale::Loss, 5e-324, 0.0),
            (Scale::Percent, 1.0, 100.0),
            (Scale::FromZero, 4.5e30, 90.0),
            (Scale::Loss, f64::MAX, 100.0),
            (Scale::FromZero, -35.0, 12.5),
        ] {
            let chart = chart(scale, vec![(1.0, value)]);
            let Drawing { lines, y_ticks, .. } = chart.drawing();
            assert_eq!(lines[0].dots[0].y, height, "{value}");
            assert!((2..=8).contains(&y_ticks.len()), "{value}");
        }
    }

    #[test]
    fn a_long_line_keeps_its_ends_its_extremes_and_its_mark() {
        let noisy = |step: u32| (f64::from(step), 2.0 + f64::from(step).sin());
        let mut points: Vec<_> = (1..100_000).map(noisy).collect();
        (points[7_000].1, points[60_000].1, points[33_333].1) = (9.0, 0.5, 2.0);
        let kept = thinned(&points, Some(points[33_333].0));
        assert!(kept.len() <= MAX_POINTS && kept.is_sorted_by(|a, b| a.0 < b.0));
        assert!(kept.iter().all(|it| points[it.0 as usize - 1] == *it));
        for index in [0, 7_000, 33_333, 60_000, points.len() - 1] {
            assert!(kept.contains(&points[index]), "{index}");
        }
    }

    #[test]
    fn axes_reach_the_mark_and_the_baseline() {
        let chart = chart(Scale::Percent, vec![(10.0, 0.8), (20.0, 0.9)]);
        let chart = chart.mark(40.0, "kept").baseline(0.3, "a guess");
        let Drawing { lines, mark, baseline, .. } = chart.drawing();
        let [mark, baseline] = [mark, baseline].map(|it| it.map(|it| (it.at, it.value)).unwrap());
        assert_eq!((mark, baseline), ((100.0, "step 40".into()), (0.0, "30.0%".into())));
        assert_eq!(lines[0].points, "25,83.33 50,100");
    }

    #[test]
    fn a_spike_does_not_flatten_the_rest_of_a_loss() {
        let chart = chart(Scale::Loss, vec![(1.0, 900.0), (2.0, 0.1), (3.0, 0.02)]);
        let chart = chart.mark(2.0, "kept");
        let dot = &chart.drawing().lines[0].dots[1];
        assert_eq!((dot.y, &dot.value[..], dot.is_marked), (20.0, "0.1000", true));
    }
}

//! Brings columns of any scale to that of a model. It works in f64, so no digit is lost to an offset.

use serde::{Deserialize, Serialize};

use super::features::{Coder, Features, Term};
use super::{Schema, Table};
use crate::Split;

/// A column adds nothing to those before it if they explain all but this share of its variance.
const LEAST_OWN_VARIANCE: f64 = 1e-10;

/// The training rows that quantiles are taken from.
const SAMPLED_ROWS: usize = 100_000;
/// The share of the values at either end that robust scaling draws in to the others.
const OUTLYING: f64 = 0.005;
/// Makes all of a feature's ramps together about as loud as its value.
const RAMP_GAIN: f64 = 2.5;

/// The mean and the standard deviation of a column.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Scale {
    /// The mean.
    pub mean: f64,
    /// The standard deviation, which is 0 for a constant column.
    pub spread: f64,
}

impl Scale {
    fn of(values: &[f64]) -> Self {
        // Measured from one of the values, a constant column has exactly no spread.
        let (first, count) = (values.first().copied().unwrap_or(0.0), values.len().max(1) as f64);
        let mean = first + values.iter().map(|value| value - first).sum::<f64>() / count;
        // In units of the largest deviation, no square underflows.
        let unit = values.iter().fold(f64::MIN_POSITIVE, |most, it| most.max((it - mean).abs()));
        let squares: f64 = values.iter().map(|value| ((value - mean) / unit).powi(2)).sum();
        Self { mean, spread: unit * (squares / count).sqrt() }
    }

    /// The same with the outliers of `sorted` drawn in, unless they are all that varies.
    fn winsorised(sorted: &[f64]) -> Option<Self> {
        let outliers = (OUTLYING * sorted.len() as f64).ceil() as usize;
        let (low, high) = (*sorted.get(outliers)?, sorted[sorted.len() - 1 - outliers]);
        (low < high).then(|| Self::of(&Vec::from_iter(sorted.iter().map(|it| it.clamp(low, high)))))
    }

    /// `value` in standard deviations from the mean. A gap is at the mean.
    pub fn apply(self, value: f64) -> f64 {
        if value.is_nan() { 0.0 } else { self.per_spread(value - self.mean) }
    }

    /// The inverse of [`apply`](Self::apply).
    pub fn undo(self, scaled: f64) -> f64 {
        self.mean + scaled * self.spread
    }

    fn per_spread(self, value: f64) -> f64 {
        if self.spread > 0.0 { value / self.spread } else { 0.0 }
    }
}

/// What turns a table's rows into a model's inputs and targets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scaling {
    #[serde(default)]
    features: Features,
    /// One for each feature.
    inputs: Vec<Scale>,
    /// Absent for classes.
    target: Option<Scale>,
    /// The rows of a lower triangular matrix that multiplies the standardised inputs, or none.
    decorrelation: Vec<Vec<f64>>,
    /// For robust scaling, quantiles of each scaled feature. A ramp rises between each two.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    knots: Vec<Vec<f64>>,
}

impl Scaling {
    /// Robust scaling bends each feature so that it stays within this many standard deviations.
    pub const BOUND: f64 = 10.0;

    /// Gives each feature of the training part a mean of 0 and, unless it is 0 or 1, a standard deviation of 1.
    pub fn standardising(table: &Table) -> Self {
        Self::new(table, Features::learn(table, false), Scale::of)
    }

    /// Is not swayed by outliers, and embeds columns of many categories. Each quantity also gets ramps between its
    /// quantiles, with which a network learns a step as easily as a tree does (Gorishniy and others, "On Embeddings
    /// for Numerical Features in Tabular Deep Learning"). `ramps` gives their number from that of the quantities.
    pub fn robust(table: &Table, ramps: impl Fn(usize) -> usize) -> Self {
        let features = Features::learn(table, true);
        let terms = Vec::from_iter(features.terms(table.inputs.len()).map(|it| it.1));
        let ramps = ramps(terms.iter().filter(|it| !it.is_indicator()).count());
        let mut knots = Vec::new();
        let mut scaling = Self::new(table, features, |values| {
            let mut sorted = Vec::from_iter(
                values.iter().copied().step_by(values.len().div_ceil(SAMPLED_ROWS).max(1)),
            );
            sorted.sort_unstable_by(f64::total_cmp);
            let scale = Scale::winsorised(&sorted).unwrap_or_else(|| Scale::of(values));
            let quantile =
                |at: usize| sorted.get(at * sorted.len().saturating_sub(1) / ramps.max(1));
            let mut own =
                Vec::from_iter((0..=ramps).filter_map(quantile).map(|&it| scale.apply(it)));
            own.dedup();
            // A single ramp would say no more than the value does.
            knots.push(if own.len() > 2 { own } else { Vec::new() });
            scale
        });
        let mut knots = knots.into_iter();
        let of_term =
            |it: &Term| (!it.is_indicator()).then(|| knots.next()).flatten().unwrap_or_default();
        scaling.knots = terms.iter().map(of_term).collect();
        scaling
    }

    /// `scale` is given the known training values of each feature that is no indicator.
    fn new(table: &Table, features: Features, mut scale: impl FnMut(&[f64]) -> Scale) -> Self {
        let (rows, coder, mut values) =
            (table.rows(Split::Train), Coder::new(table, &features), Vec::new());
        let of_feature = |(column, term): (usize, Term)| {
            let all = rows.iter().map(|&row| term.of(column, |it| coder.value(row, it)));
            values.clear();
            values.extend(all.filter(|it| !it.is_nan()));
            if !term.is_indicator() {
                return scale(&values);
            }
            // Dividing by its deviation would make a rare category loud.
            let Scale { mean, spread } = Scale::of(&values);
            Scale { mean, spread: (spread > 0.0).into() }
        };
        let inputs = features.terms(table.inputs.len()).map(of_feature).collect();
        let target = || Scale::of(&Vec::from_iter(rows.iter().map(|&row| table.targets[row])));
        let target = table.schema.classes.is_empty().then(target);
        Self { features, inputs, target, decorrelation: Vec::new(), knots: Vec::new() }
    }

    /// Also takes from each input what those before it explain. Gradient descent then fits a
    /// linear model as quickly to correlated columns as to any others. A row costs the square of
    /// its length.
    #[must_use]
    pub fn decorrelated(self, table: &Table) -> Self {
        let (mut scaling, rows) = (self, table.rows(Split::Train));
        let (coder, width) = (Coder::new(table, &scaling.features), scaling.inputs.len());
        let mut correlations: Vec<_> = (1..=width).map(|len| vec![0.0; len]).collect();
        let (mut values, mut scaled) = Default::default();
        for &row in rows {
            coder.rows(&[row], &mut values);
            scaling.apply(&values, &mut scaled);
            for (sums, own) in correlations.iter_mut().zip(&scaled) {
                let share = own / rows.len() as f64;
                sums.iter_mut().zip(&scaled).for_each(|(sum, other)| *sum += share * other);
            }
        }
        // Gram and Schmidt's process, which gives the inverse of the Cholesky factor.
        for (column, with_earlier) in correlations.iter().enumerate() {
            let (mut mix, mut variance) = (vec![0.0; column + 1], with_earlier[column]);
            mix[column] = 1.0;
            for earlier in &scaling.decorrelation {
                let overlap = dot(earlier, with_earlier);
                mix.iter_mut().zip(earlier).for_each(|(own, other)| *own -= overlap * other);
                variance -= overlap * overlap;
            }
            let gain = if variance > LEAST_OWN_VARIANCE { variance.sqrt().recip() } else { 0.0 };
            scaling.decorrelation.push(mix.iter().map(|share| share * gain).collect());
        }
        scaling
    }

    /// The scale of a target that holds numbers.
    pub fn target(&self) -> Option<Scale> {
        self.target
    }

    /// What it takes from a row.
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// The scale of each feature.
    pub fn scales(&self) -> &[Scale] {
        &self.inputs
    }

    /// The rows of the lower triangular matrix that multiplies the scaled features. Empty if none does.
    pub fn decorrelation(&self) -> &[Vec<f64>] {
        &self.decorrelation
    }

    /// Whether it is [`robust`](Self::robust).
    pub fn is_robust(&self) -> bool {
        !self.knots.is_empty()
    }

    /// Each ramp's feature, where it starts and ends in that one's scaled values, and its height.
    pub fn ramps(&self) -> impl Iterator<Item = (usize, [f64; 2], f64)> {
        self.knots.iter().enumerate().flat_map(|(feature, knots)| {
            let height = RAMP_GAIN / (knots.len() as f64).sqrt();
            knots.windows(2).map(move |ends| (feature, [ends[0], ends[1]], height))
        })
    }

    /// The numbers that a model takes for a row: the features, and then the ramps.
    pub fn width(&self) -> usize {
        self.inputs.len() + self.ramps().count()
    }

    /// Whether it is made for the rows of `schema`.
    pub fn fits(&self, schema: &Schema) -> bool {
        let (width, lengths) = (self.inputs.len(), self.decorrelation.iter().map(Vec::len));
        self.features.fits(schema)
            && self.features.terms(schema.inputs.len()).count() == width
            && (lengths.len() == 0 || lengths.eq(1..=width))
            && [0, width].contains(&self.knots.len())
            && self.target.is_some() == schema.classes.is_empty()
    }

    /// Replaces the content of `scaled` by what a model takes for `row`, which has each category as its place
    /// among those of the [`features`](Self::features).
    pub fn apply(&self, row: &[f64], scaled: &mut Vec<f64>) {
        let features =
            self.features.terms(row.len()).map(|(column, term)| term.of(column, |it| row[it]));
        scaled.clear();
        scaled.extend(self.inputs.iter().zip(features).map(|(scale, value)| scale.apply(value)));
        self.ramps().for_each(|(feature, [from, to], height)| {
            scaled.push(height * (((scaled[feature] - from) / (to - from)).clamp(0.0, 1.0) - 0.5));
        });
        for value in &mut scaled[..self.knots.len()] {
            let bounds = (*value / Self::BOUND).clamp(-1e100, 1e100);
            *value = Self::BOUND * bounds / (1.0 + bounds * bounds).sqrt();
        }
        for (column, mix) in self.decorrelation.iter().enumerate().rev() {
            scaled[column] = dot(mix, scaled);
        }
    }

    /// The coefficients and the intercept, in the table's units, of a linear function of scaled
    /// inputs that gives a scaled target or a logit.
    pub fn in_own_units(&self, weights: &[f32], bias: f32) -> (Vec<f64>, f64) {
        let mut slopes: Vec<_> = weights.iter().copied().map(f64::from).collect();
        for (column, mix) in self.decorrelation.iter().enumerate() {
            let weight = std::mem::take(&mut slopes[column]);
            slopes.iter_mut().zip(mix).for_each(|(slope, share)| *slope += weight * share);
        }
        let target = self.target.unwrap_or(Scale { mean: 0.0, spread: 1.0 });
        let mut intercept = target.undo(bias.into());
        for (slope, input) in slopes.iter_mut().zip(&self.inputs) {
            *slope = input.per_spread(*slope * target.spread);
            intercept -= *slope * input.mean;
        }
        (slopes, intercept)
    }
}

/// Over the length of the shorter.
fn dot(first: &[f64], second: &[f64]) -> f64 {
    first.iter().zip(second).map(|(a, b)| a * b).sum()
}

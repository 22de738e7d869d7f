//! Brings columns of any scale to that of a model. It works in f64, so no digit is lost to an offset.

use serde::{Deserialize, Serialize};

use super::Table;
use crate::Split;

/// A column adds nothing to those before it if they explain all but this share of its variance.
const LEAST_OWN_VARIANCE: f64 = 1e-10;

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

    /// `value` in standard deviations from the mean.
    pub fn apply(self, value: f64) -> f64 {
        self.per_spread(value - self.mean)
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
    inputs: Vec<Scale>,
    /// Absent for classes.
    target: Option<Scale>,
    /// The rows of a lower triangular matrix that multiplies the standardised inputs, or none.
    decorrelation: Vec<Vec<f64>>,
}

impl Scaling {
    /// Gives each column of the training part a mean of 0 and a standard deviation of 1.
    pub fn standardising(table: &Table) -> Self {
        let scale = |value: &dyn Fn(usize) -> f64| {
            Scale::of(&Vec::from_iter(table.rows(Split::Train).iter().map(|&row| value(row))))
        };
        let columns = 0..table.schema().inputs.len();
        Self {
            inputs: columns.map(|column| scale(&|row| table.inputs(row)[column])).collect(),
            target: table.schema().classes.is_empty().then(|| scale(&|row| table.targets()[row])),
            decorrelation: Vec::new(),
        }
    }

    /// Also takes from each input what those before it explain. Gradient descent then fits a
    /// linear model as quickly to correlated columns as to any others. A row costs the square of
    /// its length.
    pub fn decorrelating(table: &Table) -> Self {
        let mut scaling = Self::standardising(table);
        let (rows, width) = (table.rows(Split::Train), scaling.inputs.len());
        let mut correlations: Vec<_> = (1..=width).map(|len| vec![0.0; len]).collect();
        let mut scaled = Vec::new();
        for &row in rows {
            scaling.apply(table.inputs(row), &mut scaled);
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

    /// Whether it is made for rows of `width` inputs.
    pub fn fits(&self, width: usize) -> bool {
        let lengths = self.decorrelation.iter().map(Vec::len);
        self.inputs.len() == width && (lengths.len() == 0 || lengths.eq(1..=width))
    }

    /// Replaces the content of `scaled` by what a model takes for `row`.
    pub fn apply(&self, row: &[f64], scaled: &mut Vec<f64>) {
        scaled.clear();
        scaled.extend(self.inputs.iter().zip(row).map(|(scale, &value)| scale.apply(value)));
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

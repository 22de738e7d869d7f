//! What `linear` has learnt, in the units of its table.

use serde::{Deserialize, Serialize};
use shardwise_models::Tabular;

use super::TableModel;
use crate::{Learner, Result};

/// A linear model as a formula of its table's columns.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinearFit {
    /// What each coefficient multiplies: a column of numbers, or a feature such as `sex=male`.
    pub columns: Vec<String>,
    /// The column that is predicted.
    pub target: String,
    /// The formula's numbers.
    #[serde(flatten)]
    pub formula: Coefficients,
}

/// The numbers of a [`LinearFit`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Coefficients {
    /// Those that give the target.
    #[non_exhaustive]
    Regression {
        /// One for each column.
        coefficients: Vec<f64>,
        /// The target where every column is 0.
        intercept: f64,
    },
    /// Those that give each class's logit.
    #[non_exhaustive]
    Classifier {
        /// The classes.
        classes: Vec<String>,
        /// For each class, one for each column.
        coefficients: Vec<Vec<f64>>,
        /// One for each class.
        intercept: Vec<f64>,
    },
}

impl LinearFit {
    /// `None` unless `model` is linear.
    pub(super) fn of(model: &TableModel, learner: &Learner) -> Result<Option<Self>> {
        let TableModel { architecture: Tabular::Linear, schema, scaling, .. } = model else {
            return Ok(None);
        };
        let tensor = |name| learner.parameter(&format!("{}.{name}", Tabular::HEAD));
        let rows = tensor("weight")?.chunks(scaling.width()).zip(tensor("bias")?);
        let (mut coefficients, intercept): (Vec<_>, Vec<_>) =
            rows.map(|(weights, &bias)| scaling.in_own_units(weights, bias)).unzip();
        let formula = match &schema.classes[..] {
            [] => Coefficients::Regression {
                coefficients: coefficients.remove(0),
                intercept: intercept[0],
            },
            names => Coefficients::Classifier { classes: names.into(), coefficients, intercept },
        };
        Ok(Some(Self {
            columns: scaling.features().names(schema),
            target: schema.target.clone(),
            formula,
        }))
    }

    /// Each column of a regression with its coefficient, and then the intercept.
    pub fn terms(&self) -> Vec<(&str, f64)> {
        let Coefficients::Regression { coefficients, intercept } = &self.formula else {
            return Vec::new();
        };
        let slopes = self.columns.iter().map(String::as_str).zip(coefficients.iter().copied());
        slopes.chain([("(intercept)", *intercept)]).collect()
    }
}

//! A model of a table as ONNX. The file takes raw rows, and makes their features as [`Scaling::apply`] does.

use std::f64::consts::TAU;

use serde_json::{Value, json};
use shardwise_data::tables::{Format, Scaling, Term};
use shardwise_onnx::{Attribute, Builder, Dim, ElementType, Tensor};

use super::TableModel;
use super::model::IDS;
use crate::Result;
use crate::task::{Exporter, INPUTS};

const DAY: f64 = 86_400.0;

pub(super) fn export(model: &TableModel, file: &mut Exporter) -> Result<()> {
    let (onnx, TableModel { schema, scaling, .. }) = (file.onnx, model);
    let columns = schema.inputs.len();
    let rows = onnx.input("rows", ElementType::F64, &[Dim::Batch, Dim::Fixed(columns)]);
    let nodes = Nodes(onnx);
    let reals = nodes.scaled(nodes.features(rows, scaling, columns), scaling);
    let mut inputs = vec![(INPUTS, onnx.cast(reals, ElementType::F32))];
    inputs.extend(nodes.ids(rows, scaling).map(|it| (IDS, it)));
    let result = file.forward(&inputs)?;
    match scaling.target() {
        None => file.classify(result),
        Some(scale) => {
            let scaled = onnx.cast(result, ElementType::F64);
            let centred = onnx.node("Mul", &[scaled, onnx.scalar(scale.spread)]);
            let values = onnx.node("Add", &[centred, onnx.scalar(scale.mean)]);
            onnx.output("values", values, ElementType::F64, &[Dim::Batch, Dim::Fixed(1)]);
        }
    }
    file.describe("columns", &Vec::from_iter((0..columns).map(|at| describe(model, at))));
    file.describe("target", &schema.target);
    Ok(())
}

fn describe(model: &TableModel, column: usize) -> Value {
    let format = model.schema.format(column);
    let mut described = json!(format);
    described["name"] = json!(model.schema.inputs[column]);
    if let Format::Category { .. } = format {
        described["categories"] = json!(model.scaling.features().categories.get(column));
    }
    described
}

/// Arithmetic on float64 tensors of `[batch, columns]`.
struct Nodes<'a>(&'a Builder);

impl Nodes<'_> {
    fn columns(&self, of: Tensor, places: impl Iterator<Item = usize>) -> Tensor {
        let places = self.0.vector(&Vec::from_iter(places.map(|it| it as i64)));
        self.0.node_with("Gather", &[of, places], &[("axis", Attribute::Int(1))])
    }

    fn joined(&self, parts: &[Tensor]) -> Tensor {
        self.0.node_with("Concat", parts, &[("axis", Attribute::Int(1))])
    }

    /// `op` with a number for each column, or one for all.
    fn with(&self, op: &'static str, x: Tensor, numbers: impl IntoIterator<Item = f64>) -> Tensor {
        self.0.node(op, &[x, self.0.vector(&Vec::from_iter(numbers))])
    }

    fn replace(&self, x: Tensor, condition: Tensor, by: f64) -> Tensor {
        self.0.node("Where", &[condition, self.0.scalar(by), x])
    }

    fn fraction(&self, x: Tensor) -> Tensor {
        self.0.node("Sub", &[x, self.0.node("Floor", &[x])])
    }

    /// As [`Term`] defines them. Those of one kind are made together, and then put in order.
    fn features(&self, rows: Tensor, scaling: &Scaling, columns: usize) -> Tensor {
        let mut terms = Vec::from_iter(scaling.features().terms(columns).enumerate());
        let kind = |(_, (_, term)): &(usize, (usize, Term))| match *term {
            Term::Value => (0, 0.0),
            Term::Gap => (1, 0.0),
            Term::Is(place) => (2, place as f64),
            Term::Weekday(day) => (3, day as f64),
            Term::Sine(period) => (4, period),
            Term::Cosine(period) => (5, period),
            Term::Since(other) => (6, other as f64),
        };
        terms.sort_by_key(|it| kind(it).0);
        let of_kind = |alike: &[(usize, (usize, Term))]| {
            let (onnx, numbers) = (self.0, alike.iter().map(|it| kind(it).1));
            let own = self.columns(rows, alike.iter().map(|it| it.1.0));
            let is_gap = || onnx.node("IsNaN", &[own]);
            let equals = |x| onnx.cast(self.with("Equal", x, numbers.clone()), ElementType::F64);
            let angle =
                || self.with("Mul", self.fraction(self.with("Div", own, numbers.clone())), [TAU]);
            match alike[0].1.1 {
                Term::Value => own,
                Term::Gap => onnx.cast(is_gap(), ElementType::F64),
                Term::Is(_) => {
                    let is_unknown = onnx.node("Or", &[is_gap(), self.with("Less", own, [0.0])]);
                    self.replace(equals(own), is_unknown, f64::NAN)
                }
                Term::Weekday(_) => {
                    let days = onnx.node("Floor", &[self.with("Div", own, [DAY])]);
                    let weeks = onnx.node("Floor", &[self.with("Div", days, [7.0])]);
                    let day = onnx.node("Sub", &[days, self.with("Mul", weeks, [7.0])]);
                    self.replace(equals(day), is_gap(), f64::NAN)
                }
                Term::Sine(_) => onnx.node("Sin", &[angle()]),
                Term::Cosine(_) => onnx.node("Cos", &[angle()]),
                Term::Since(_) => {
                    onnx.node("Sub", &[own, self.columns(rows, numbers.map(|it| it as usize))])
                }
            }
        };
        let parts = Vec::from_iter(terms.chunk_by(|a, b| kind(a).0 == kind(b).0).map(of_kind));
        let mut order = Vec::from_iter(0..terms.len());
        order.sort_by_key(|&at| terms[at].0);
        self.columns(self.joined(&parts), order.into_iter())
    }

    fn scaled(&self, features: Tensor, scaling: &Scaling) -> Tensor {
        let (onnx, scales) = (self.0, || scaling.scales().iter());
        let centred = self.with("Sub", features, scales().map(|it| it.mean));
        // A constant feature stays 0.
        let spreads = scales().map(|it| if it.spread > 0.0 { it.spread } else { f64::INFINITY });
        let standard =
            self.replace(self.with("Div", centred, spreads), onnx.node("IsNaN", &[features]), 0.0);
        if let mixes @ [_, ..] = scaling.decorrelation() {
            let width = mixes.len();
            let share = |at: usize| mixes[at % width].get(at / width).copied().unwrap_or(0.0);
            let matrix =
                onnx.constant(&[width, width], &Vec::from_iter((0..width * width).map(share)));
            return onnx.node("MatMul", &[standard, matrix]);
        } else if !scaling.is_robust() {
            return standard;
        }
        let clip =
            |x, low: f64, high: f64| onnx.node("Clip", &[x, onnx.scalar(low), onnx.scalar(high)]);
        let bounds = clip(self.with("Div", standard, [Scaling::BOUND]), -1e100, 1e100);
        let length =
            onnx.node("Sqrt", &[self.with("Add", onnx.node("Mul", &[bounds, bounds]), [1.0])]);
        let mut parts =
            vec![self.with("Mul", onnx.node("Div", &[bounds, length]), [Scaling::BOUND])];
        if scaling.ramps().next().is_some() {
            let along = self.with(
                "Sub",
                self.columns(standard, scaling.ramps().map(|it| it.0)),
                scaling.ramps().map(|it| it.1[0]),
            );
            let share = clip(
                self.with("Div", along, scaling.ramps().map(|it| it.1[1] - it.1[0])),
                0.0,
                1.0,
            );
            parts.push(self.with(
                "Mul",
                self.with("Sub", share, [0.5]),
                scaling.ramps().map(|it| it.2),
            ));
        }
        self.joined(&parts)
    }

    /// The rows in the table of embeddings, if there is one.
    fn ids(&self, rows: Tensor, scaling: &Scaling) -> Option<Tensor> {
        let features = Some(scaling.features()).filter(|it| !it.embedded.is_empty())?;
        let places = self.columns(rows, features.embedded.iter().copied());
        let places = self.replace(places, self.0.node("IsNaN", &[places]), -2.0);
        let firsts = features.first_ids().take(features.embedded.len()).map(|it| it as f64 + 2.0);
        Some(self.0.cast(self.with("Add", places, firsts), ElementType::I64))
    }
}

//! A model of a table as ONNX.

use shardwise_onnx::{Dim, ElementType};

use super::TableModel;
use crate::Result;
use crate::task::{Exporter, INPUTS};

/// Its input is rows that are already scaled, as the metadata says.
pub(super) fn export(model: &TableModel, file: &mut Exporter) -> Result<()> {
    let (onnx, columns) = (file.onnx, &model.schema.inputs);
    let rows = onnx.input("rows", ElementType::F64, &[Dim::Batch, Dim::Fixed(columns.len())]);
    let result = file.forward(&[(INPUTS, onnx.cast(rows, ElementType::F32))])?;
    match model.scaling.target() {
        None => file.classify(result),
        Some(scale) => {
            let scaled = onnx.cast(result, ElementType::F64);
            let centred = onnx.node("Mul", &[scaled, onnx.scalar(scale.spread)]);
            let values = onnx.node("Add", &[centred, onnx.scalar(scale.mean)]);
            onnx.output("values", values, ElementType::F64, &[Dim::Batch, Dim::Fixed(1)]);
        }
    }
    file.describe("columns", columns);
    file.describe("target", &model.schema.target);
    file.describe("scaling", &model.scaling);
    Ok(())
}

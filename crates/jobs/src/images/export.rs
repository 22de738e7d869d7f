//! An image classifier as ONNX.

use shardwise_data::images::{Preprocessing, Size};
use shardwise_onnx::{Dim, ElementType};

use super::ImageModel;
use crate::Result;
use crate::task::{Exporter, INPUTS};

pub(super) fn export(model: &ImageModel, file: &mut Exporter) -> Result<()> {
    file.trained.check_has_classes("images")?;
    let Preprocessing { size: Size { height, width }, channels, .. } = model.preprocessing;
    let shape = [Dim::Batch, Dim::Fixed(channels), Dim::Fixed(height), Dim::Fixed(width)];
    let images = file.onnx.input("images", ElementType::F32, &shape);
    let logits = file.record(0, &[(INPUTS, images)], |net, [samples, _]| {
        let channels_first = net.graph().input(INPUTS, [samples, channels, height, width]);
        model.classifier.forward(net, &channels_first.permute([0, 2, 3, 1]))
    })?;
    file.classify(logits);
    file.describe("preprocessing", &model.preprocessing);
    Ok(())
}

//! The settings that train an image classifier well when the user names none.

use std::path::Path;

use shardwise_data::images::{Augmentation, Dataset, Size};
use shardwise_models::{Architecture, LearningRates};
use shardwise_nn::{Optimizer, OptimizerKind, Schedule, WeightFile};

use super::ImageModel;
use crate::{Result, TrainOptions};

pub(super) const EPOCHS: u64 = 6;

fn has_photos(dataset: &Dataset) -> bool {
    dataset.suggested_augmentation() == Augmentation::CropFlip
}

pub(super) fn image_size(architecture: Architecture, dataset: &Dataset) -> Size {
    let Size { height, width } = match architecture.recipe().photo_side {
        _ if architecture.recipe().has_fixed_size => designed_size(architecture),
        Some(side) if has_photos(dataset) => Size::square(side),
        _ => dataset.suggested_size(),
    };
    let [least_height, least_width] = architecture.smallest_image_size();
    Size::new(height.max(least_height), width.max(least_width))
}

pub(super) fn designed_size(architecture: Architecture) -> Size {
    let [height, width] = architecture.default_image_size();
    Size::new(height, width)
}

pub(super) fn channels(architecture: Architecture, of_data: usize) -> usize {
    if of_data == 1 && architecture.recipe().wants_rgb { 3 } else { of_data }
}

/// Smaller for larger images, and for a data set that would otherwise give few steps an epoch.
pub(super) fn batch_size(size: Size, samples: usize) -> usize {
    let for_size = match size.height.saturating_mul(size.width) {
        ..=4096 => 64,
        4097..=16_384 => 32,
        _ => 16,
    };
    for_size.min(if samples < 128 { 8 } else { 1 << (samples / 16).max(16).ilog2() })
}

/// Photos are slow to decode. Small images are quick, but so are the models that train on them, and one
/// loader would hold up many cores.
pub(super) fn loaders(dataset: &Dataset, threads: usize) -> usize {
    if has_photos(dataset) { threads.div_ceil(2).min(32) } else { threads.div_ceil(8).min(8) }
}

/// The root mean square of the middle layer's weights in `file`.
pub(super) fn weight_scale(model: &ImageModel, file: &Path) -> Result<f64> {
    let Size { height, width } = model.preprocessing.size;
    let mut weights = model.classifier.parameters(model.preprocessing.channels, [height, width])?;
    let file = WeightFile::open(file)?;
    file.check(&weights, Some(model.classifier.architecture.head()))?;
    weights.retain(|parameter| parameter.shape.len() > 1);
    let values = file.read(&weights[weights.len() / 2])?;
    let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
    Ok((squares / values.len() as f64).sqrt())
}

/// Batch norm undoes the scale of the weights before it, so what matters is the ratio of a step to
/// that scale. It differs tenfold between training recipes, and so must the learning rate.
fn fine_tuning_rates(weight_scale: f64) -> LearningRates {
    let [sgd, adam] = match weight_scale {
        ..0.02 => [3e-3, 1e-4],
        0.02..0.06 => [1e-2, 3e-4],
        0.06..0.15 => [3e-2, 1e-3],
        _ => [5e-2, 3e-3],
    };
    LearningRates { sgd, adam }
}

/// AdamW on one cycle, unless the options say or imply otherwise. A run that starts from trained
/// weights has their [`weight_scale`].
pub(super) fn optimizer(
    options: &TrainOptions,
    architecture: Architecture,
    weight_scale: Option<f64>,
    steps: u64,
) -> Optimizer {
    let kind = options.implied_optimizer().unwrap_or(OptimizerKind::AdamW);
    let recipe = architecture.recipe();
    let rates = weight_scale
        .map_or(recipe.rates, |scale| recipe.fine_tuning_rates.unwrap_or(fine_tuning_rates(scale)));
    let (rate, weight_decay) = match kind {
        OptimizerKind::Sgd => (rates.sgd, 5e-4),
        OptimizerKind::AdamW => (rates.adam, 0.1),
        _ => (rates.adam, 0.0),
    };
    let mut optimizer = Optimizer::new(kind, rate);
    optimizer.weight_decay = weight_decay;
    // One cycle would override a momentum that the user chose.
    let needs_cosine =
        options.momentum.is_some() || options.betas.is_some() || options.warmup.is_some();
    optimizer.schedule = match needs_cosine {
        true => Schedule::cosine(steps / 20),
        false => Schedule::OneCycle,
    };
    options.adjust(optimizer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_momentum_that_the_user_gives_is_the_one_in_use() {
        let options = TrainOptions { momentum: Some(0.5), ..TrainOptions::default() };
        let optimizer = optimizer(&options, Architecture::ALL[0], None, 100);
        assert_eq!((optimizer.kind, optimizer.nesterov), (OptimizerKind::Sgd, false));
        assert!((0..100).all(|step| optimizer.step_inputs(step, 100, 0).momentum == 0.5));
    }
}

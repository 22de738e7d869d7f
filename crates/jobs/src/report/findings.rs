//! The parts of a report that depend on the kind of data.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use shardwise_data::Split;
use shardwise_data::images::Dataset;

use super::confusion::Confusion;
use crate::images::ImageModel;
use crate::task::Score;
use crate::units;

const THUMBNAIL_SIDE: usize = 128;

#[derive(Default)]
pub(crate) struct Findings<'a> {
    /// Rows for the table of settings.
    pub facts: Vec<(&'static str, String)>,
    pub confusion: Option<Confusion<'a>>,
    pub mistakes: Vec<Picture<'a>>,
    /// Prompts, each with its continuation.
    pub samples: &'a [[String; 2]],
    /// The terms of a linear regression.
    pub coefficients: Vec<(&'a str, String)>,
}

#[derive(Serialize)]
pub(crate) struct Picture<'a> {
    base64: String,
    /// Whether it is shown larger than it is.
    coarse: bool,
    source: String,
    truth: &'a str,
    predicted: &'a str,
    probability: f64,
}

impl<'a> Findings<'a> {
    pub fn of_images(model: &'a ImageModel, dataset: &Dataset, score: Option<&Score>) -> Self {
        let (names, input, size) =
            (&model.class_names, &model.preprocessing, dataset.suggested_size());
        let samples = |split| units::count(dataset.len(split) as u64);
        let mistakes = score.iter().flat_map(|score| &score.mistakes).filter_map(|mistake| {
            // A file that has vanished since it was scored is no reason to lose the report.
            let png = dataset.thumbnail(Split::Validation, mistake.sample, THUMBNAIL_SIDE).ok()?;
            Some(Picture {
                base64: BASE64_STANDARD.encode(png),
                coarse: size.height.max(size.width) <= THUMBNAIL_SIDE / 2,
                source: dataset.sample_name(Split::Validation, mistake.sample),
                truth: &names[mistake.truth],
                predicted: &names[mistake.class],
                probability: mistake.probability,
            })
        });
        Self {
            facts: vec![
                ("Input", format!("{}x{}", input.size, input.channels)),
                ("Classes", units::count(names.len() as u64)),
                ("Training images", samples(Split::Train)),
                ("Validation images", samples(Split::Validation)),
            ],
            confusion: score.map(|score| Confusion::new(&score.confusion, names)),
            mistakes: mistakes.collect(),
            ..Self::default()
        }
    }
}

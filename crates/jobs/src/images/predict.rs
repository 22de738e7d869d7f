//! What a trained classifier makes of image files and of arrays of images.

use std::iter::once_with;

use shardwise_data::{Source, inputs};
use shardwise_runtime::Input;

use super::ImageModel;
use crate::job::{Sink, load, overflowed};
use crate::memory::Loading;
use crate::task::{Batch, INPUTS, Trained};
use crate::{Error, Event, InferenceOptions, Monitor, Prediction, Predictions, Result};

pub(super) fn predict(
    trained: &Trained,
    model: &ImageModel,
    files: &[Source],
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Predictions> {
    type Images<'a> = Box<dyn ExactSizeIterator<Item = shardwise_data::Result<Vec<f32>>> + 'a>;
    let mut sink = Sink::new(Predictions::default(), trained, files, options)?;
    let mut sources = Vec::<(Source, Images<'_>)>::new();
    let is_array = |source| match source {
        Source::Path(file) => inputs::is_array(file),
        Source::Memory(..) => true,
    };
    for &source in files {
        let file = source.name();
        match is_array(source).then(|| model.preprocessing.load_array(source)) {
            Some(Ok(images)) => {
                if let Some(note) = images.note_on_scale() {
                    monitor.observe(Event::Notice(&format!("{}: {note}", file.display())));
                }
                sources.push((source, Box::new(images.map(Ok))));
            }
            Some(Err(failure)) => sink.leave_out(failure),
            None => {
                sources.push((source, Box::new(once_with(move || model.preprocessing.load(file)))))
            }
        }
    }
    let total = sources.iter().map(|(_, images)| images.len()).sum();
    let decoding_bytes = files.iter().map(|it| model.preprocessing.loading_bytes(it.name())).max();
    // A batch may be copied as it grows.
    let loading = |_| Loading { threads: 1, decoding_bytes: decoding_bytes.unwrap_or(0) };
    let (mut learner, batch_size) =
        load(trained, &trained.model, total, loading, options, monitor)?;
    let mut all = sources.into_iter().flat_map(|(source, images)| {
        let (file, is_array) = (source.name(), is_array(source));
        images.enumerate().map(move |(index, image)| (file, is_array.then_some(index), image))
    });
    for first in (0..total).step_by(batch_size) {
        if monitor.should_stop() {
            return Err(Error::Interrupted);
        }
        let (mut images, mut readable) = (Vec::new(), Vec::new());
        for (file, index, image) in all.by_ref().take(batch_size) {
            match image {
                Ok(image) => {
                    images.extend(image);
                    readable.push((file, index));
                }
                Err(failure) => sink.leave_out(failure),
            }
        }
        if !readable.is_empty() {
            let batch = Batch::new(readable.len(), [(INPUTS, Input::F32(&images))]);
            for (logits, (file, index)) in trained.model.infer(&mut learner, batch)?.zip(readable) {
                let prediction = Prediction::of_logits(file, logits, &model.class_names, options);
                sink.push(Prediction { index, ..prediction.ok_or_else(|| overflowed(trained))? })?;
            }
        }
        monitor.observe(Event::Scored { done: total.min(first + batch_size), total });
    }
    sink.finish()
}

//! The memory that one thread takes to turn an image into a model's input.

use std::path::Path;

use super::decode::probe;
use super::source::{Rules, Traits};
use super::{Dataset, Preprocessing, Size};

impl Dataset {
    /// What each of a loader's threads takes for the most demanding image, beside its batch.
    pub fn loading_bytes(&self, preprocessing: &Preprocessing) -> u64 {
        let Traits { size, channels, .. } = self.traits();
        // An array's image may be copied as floats, and once more a plane at a time.
        let copied = (size.area() * (channels + 1) * size_of::<f32>()) as u64;
        let parts = [&self.train, &self.validation].map(|part| part.source.decoding_bytes());
        parts.into_iter().flatten().max().unwrap_or(copied) + preprocessing.resizing_bytes(size)
    }
}

impl Preprocessing {
    /// What it takes to [`load`](Self::load) the file at `path`: nothing, if that is no image.
    pub fn loading_bytes(&self, path: impl AsRef<Path>) -> u64 {
        probe(path.as_ref(), Rules::Current)
            .map_or(0, |it| it.decoding_bytes + self.resizing_bytes(it.size))
    }

    /// The image once it is resized along one side, and twice when it is along both.
    fn resizing_bytes(&self, from: Size) -> u64 {
        let half_way = (from.height * self.size.width).max(from.width * self.size.height);
        ((half_way * self.channels + 2 * self.image_len()) * size_of::<f32>()) as u64
    }
}

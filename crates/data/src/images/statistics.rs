//! Derives a preprocessing from a bounded sample of the training images.

use super::picture::{Canvas, Size};
use super::source::Kind;
use super::transform::Transform;
use super::{Augmentation, Dataset, Preprocessing};
use crate::random::{Permutation, Purpose, Random};
use crate::{Error, Result, Split};

/// About how many pixels are looked at.
const PIXEL_BUDGET: usize = 32 << 20;
/// Random crops show objects larger than whole photos do, so scoring cuts off a margin too.
const PHOTO_CROP_FRACTION: f64 = 0.875;

#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Dataset {
    /// The preprocessing that suits this data, for a model that takes `size` and `channels`.
    ///
    /// For bytes, `mean` and `std` are those of a fixed sample of the training images. Floats are
    /// used as they are; `mean` and `std` then carry the bytes of an image file into their range.
    pub fn preprocessing(&self, size: Size, channels: usize) -> Result<Preprocessing> {
        size.check(channels)?;
        let mut preprocessing = Preprocessing::new(size, vec![0.0; channels], vec![1.0; channels]);
        preprocessing.accepts(self.channels())?;
        if self.has_photos() && self.native_size() != Some(size) {
            preprocessing.crop_fraction = PHOTO_CROP_FRACTION;
        }

        let mut moments = vec![Moments::default(); channels];
        let (mut low, mut high) = (f32::INFINITY, f32::NEG_INFINITY);
        self.visit_sample(&preprocessing, |image| {
            for (channel, moments) in moments.iter_mut().enumerate() {
                for &value in image[channel..].iter().step_by(channels) {
                    (low, high) = (low.min(value), high.max(value));
                    moments.count += 1.0;
                    moments.sum += f64::from(value);
                    moments.squares += f64::from(value).powi(2);
                }
            }
        })?;
        if moments[0].count == 0.0 {
            return Err(Error::file(self.origin(), "it has no training image that can be read"));
        }

        (preprocessing.mean, preprocessing.std) = match self.traits().kind {
            Kind::Floats => std::iter::repeat_n(onto_range(low, high), channels).unzip(),
            Kind::Bytes | Kind::Files => moments.into_iter().map(mean_and_std).unzip(),
        };
        Ok(preprocessing)
    }

    fn visit_sample(
        &self,
        preprocessing: &Preprocessing,
        mut visit: impl FnMut(&[f32]),
    ) -> Result<()> {
        let len = self.len(Split::Train);
        let pixels = self.traits().size.area().max(preprocessing.size.area());
        let shuffled = Permutation::new(len, Random::new(Purpose::Statistics, &[]));
        let mut transform = Transform::new(preprocessing, Augmentation::None);
        let (mut canvas, mut image) = (Canvas::default(), vec![0.0; preprocessing.image_len()]);
        let mut wanted = (PIXEL_BUDGET / pixels).clamp(16, 2048);
        for place in 0..len {
            // The loader names an unreadable image when its turn comes.
            let Ok(picture) = self.read(Split::Train, shuffled.at(place), &mut canvas)? else {
                continue;
            };
            transform.apply(picture, Random::new(Purpose::Augmentation, &[]), &mut image);
            visit(&image);
            wanted -= 1;
            if wanted == 0 {
                break;
            }
        }
        Ok(())
    }
}

/// Rounded to four places, to be read by people.
fn mean_and_std(Moments { count, sum, squares }: Moments) -> (f32, f32) {
    let round = |value: f64| ((value * 1e4).round() / 1e4) as f32;
    let mean = sum / count;
    let std = (squares / count - mean * mean).max(0.0).sqrt();
    // A constant channel has no spread to divide by.
    (round(mean), if std < 1e-3 { 1.0 } else { round(std) })
}

/// The mean and deviation that carry bytes onto the range that floats were most likely scaled to.
fn onto_range(low: f32, high: f32) -> (f32, f32) {
    let [low, high] = usual_range([low, high]).unwrap_or([low, high]);
    let std = (high - low).recip();
    if std.is_normal() { ((0.0 - low) * std, std) } else { (0.0, 1.0) }
}

/// The range that floats with these extremes were scaled to, if it is a common one.
fn usual_range([low, high]: [f32; 2]) -> Option<[f32; 2]> {
    let usual = [[0.0, 1.0], [-1.0, 1.0], [0.0, 255.0]];
    usual.into_iter().find(|&[from, to]| from <= low && high <= to && high > to / 8.0)
}

impl Preprocessing {
    /// Floats are not scaled, so on another scale than the model knows they give nonsense.
    pub(super) fn note_on_floats(&self, [low, high]: [f32; 2]) -> Option<String> {
        let scaled = |end: f32| self.mean.iter().zip(&self.std).map(move |(m, s)| (end - m) / s);
        let (from, to) = (scaled(0.0).reduce(f32::min)?, scaled(1.0).reduce(f32::max)?);
        let slack = (to - from) / 4.0;
        let is_off = match usual_range([low, high]) {
            Some([least, most]) => (least - from).abs().max((most - to).abs()) > slack,
            None => (from - low).max(high - to) > 2.0 * slack,
        };
        is_off.then(|| {
            format!(
                "its floats, from {low:.2} to {high:.2}, are used as they are, but the model \
                 expects about {from:.2} to {to:.2}; give it integers from 0 to 255, which it \
                 scales itself"
            )
        })
    }
}

//! Derives a preprocessing from a bounded sample of the training images.

use super::picture::{Canvas, Picture, Pixels, Size};
use super::scale::{NO_VALUES, extremes, range_of_depth, union, usual_range};
use super::transform::Transform;
use super::{Augmentation, Dataset, Preprocessing};
use crate::random::{Permutation, Purpose, Random};
use crate::{Error, Result, Split};

/// About how many pixels are looked at.
const PIXEL_BUDGET: usize = 32 << 20;
/// Random crops show objects larger than whole photos do, so scoring cuts off a margin too.
const PHOTO_CROP_FRACTION: f64 = 0.875;
/// A model's input may be of any size, but is measured at no more than this.
const MAX_SAMPLED_SIDE: usize = 1024;
/// Images are on another scale than a model's if their mean is this many of its deviations away,
/// or if their own deviation differs by this factor.
const TOLERANCE: f32 = 3.0;

#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Dataset {
    /// The preprocessing that suits this data, for a model that takes `size` and `channels`.
    ///
    /// For integers, `mean` and `std` are those of a fixed sample of the training images. Floats
    /// are used as they are; `mean` and `std` then carry the bytes of an image file into their range.
    pub fn preprocessing(&self, size: Size, channels: usize) -> Result<Preprocessing> {
        size.check(channels)?;
        let mut preprocessing = Preprocessing::new(size, vec![0.0; channels], vec![1.0; channels]);
        preprocessing.accepts(self.channels())?;
        if self.has_photos() && self.native_size() != Some(size) {
            preprocessing.crop_fraction = PHOTO_CROP_FRACTION;
        }
        preprocessing.deep_range = self.deep_range()?;
        preprocessing.trained_on_floats = self.float_range().is_some();
        (preprocessing.mean, preprocessing.std) = match self.float_range() {
            Some(range) => std::iter::repeat_n(onto_range(range), channels).unzip(),
            None => self.mean_and_std(&preprocessing)?,
        };
        Ok(preprocessing)
    }

    /// Prepares a trained model's `preprocessing` for more training, on this data, and says what it
    /// found. Bytes change nothing. Deep images and floats that would reach the model on another
    /// scale than it knows bring their own, so that later images are treated as these are.
    pub fn adapt(&self, preprocessing: &mut Preprocessing) -> Result<Option<String>> {
        preprocessing.upgrade();
        if let Some(range) = self.float_range() {
            let note = preprocessing.note_on_floats(range);
            if preprocessing.range_of_floats(range).is_none() {
                preprocessing.trained_on_floats = true;
                if note.is_some() {
                    let own = std::iter::repeat_n(onto_range(range), preprocessing.channels);
                    (preprocessing.mean, preprocessing.std) = own.unzip();
                }
            }
            return Ok(note);
        }
        let Some(own_range) = self.deep_range()? else { return Ok(None) };
        self.check_channels(preprocessing)?;
        preprocessing.deep_range.get_or_insert(own_range);
        let (mean, std) = self.mean_and_std(preprocessing)?;
        let fits = (0..preprocessing.channels).all(|channel| {
            let (known_mean, known_std) = (preprocessing.mean[channel], preprocessing.std[channel]);
            (mean[channel] - known_mean).abs() <= TOLERANCE * known_std
                && (TOLERANCE.recip()..=TOLERANCE).contains(&(std[channel] / known_std))
        });
        if fits {
            return Ok(None);
        }
        (preprocessing.deep_range, preprocessing.trained_on_floats) = (Some(own_range), false);
        (preprocessing.mean, preprocessing.std) = self.mean_and_std(preprocessing)?;
        let note = "its images of more than 8 bits are on another scale than the model knows, so \
                    they are normalised by their own mean and deviation";
        Ok(Some(note.into()))
    }

    /// Black and white for all deep images alike, so that a dark one stays darker than the others.
    fn deep_range(&self) -> Result<Option<[f32; 2]>> {
        let mut parts = [Split::Train, Split::Validation].into_iter();
        let Some(split) = parts.find(|&split| self.part(split).has_deep_images()) else {
            return Ok(None);
        };
        let (part, mut found) = (self.part(split), NO_VALUES);
        let is_deep = |index: usize| part.source.is_deep(part.samples[index].image);
        self.visit_sample(split, is_deep, 0, Canvas::default(), |picture| {
            if let Pixels::Deep(values) = picture.pixels {
                found = union(found, extremes(values));
            }
        })?;
        Ok(Some(range_of_depth(found)))
    }

    /// Those of each channel after the resizing of `preprocessing`, where white is 1.
    fn mean_and_std(&self, preprocessing: &Preprocessing) -> Result<(Vec<f32>, Vec<f32>)> {
        let (Preprocessing { size, channels, .. }, mut plain) =
            (preprocessing, preprocessing.clone());
        (plain.mean, plain.std) = (vec![0.0; *channels], vec![1.0; *channels]);
        if self.native_size() != Some(*size) {
            plain.size =
                Size::new(size.height.min(MAX_SAMPLED_SIDE), size.width.min(MAX_SAMPLED_SIDE));
        }
        let mut transform = Transform::new(&plain, Augmentation::None);
        let mut image = vec![0.0; plain.image_len()];
        let mut moments = vec![Moments::default(); *channels];
        self.visit_sample(
            Split::Train,
            |_| true,
            plain.size.area(),
            plain.canvas(),
            |picture| {
                transform.apply(picture, Random::new(Purpose::Augmentation, &[]), &mut image);
                for (channel, moments) in moments.iter_mut().enumerate() {
                    for &value in image[channel..].iter().step_by(*channels) {
                        moments.count += 1.0;
                        moments.sum += f64::from(value);
                        moments.squares += f64::from(value).powi(2);
                    }
                }
            },
        )?;
        if moments[0].count == 0.0 {
            return Err(Error::file(self.origin(), "it has no training image that can be read"));
        }
        let is_deep = plain.deep_range.is_some();
        Ok(moments.into_iter().map(|moments| moments.mean_and_std(is_deep)).unzip())
    }

    /// Visits a fixed sample of the `eligible` images, each of which is resized to `pixels`.
    fn visit_sample(
        &self,
        split: Split,
        eligible: impl Fn(usize) -> bool,
        pixels: usize,
        mut canvas: Canvas,
        mut visit: impl FnMut(Picture<'_>),
    ) -> Result<()> {
        let len = self.len(split);
        let shuffled = Permutation::new(len, Random::new(Purpose::Statistics, &[]));
        let mut wanted = (PIXEL_BUDGET / self.traits().size.area().max(pixels)).clamp(16, 2048);
        for index in (0..len).map(|place| shuffled.at(place)).filter(|&index| eligible(index)) {
            // The loader names an unreadable image when its turn comes.
            let Ok(picture) = self.read(split, index, &mut canvas)? else { continue };
            visit(picture);
            wanted -= 1;
            if wanted == 0 {
                break;
            }
        }
        Ok(())
    }
}

impl Moments {
    /// Rounded to a small part of a level, to be read by people.
    fn mean_and_std(self, is_deep: bool) -> (f32, f32) {
        let (steps, least_std) = if is_deep { (1e7, 4e-6) } else { (1e4, 1e-3) };
        let round = |value: f64| ((value * steps).round() / steps) as f32;
        let mean = self.sum / self.count;
        let std = (self.squares / self.count - mean * mean).max(0.0).sqrt();
        // A constant channel has no spread to divide by.
        (round(mean), if std < least_std { 1.0 } else { round(std) })
    }
}

/// The mean and deviation that carry bytes onto the range that floats were most likely scaled to.
fn onto_range(extremes: [f32; 2]) -> (f32, f32) {
    let [low, high] = usual_range(extremes).unwrap_or(extremes);
    let std = (high - low).recip();
    if std.is_normal() { ((0.0 - low) * std, std) } else { (0.0, 1.0) }
}

//! A data set of images, whatever its format.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::array::{ArrayPart, join};
use super::picture::{Canvas, Picture, Size};
use super::source::{Contents, Fault, Kind, Labelled, Rules, Source, Traits};
use super::walk::has_extension;
use super::{Augmentation, Preprocessing, Synthetic, cifar, embedded, folder, idx, npz, scale};
use crate::error::excerpt;
use crate::order::hold_out;
use crate::random::Digest;
use crate::{Array, AsSource, Error, InMemory, Result, Skipped, Split};

/// Files with both sides longer than this are taken for photos.
const LARGEST_ICON: usize = 64;
const PHOTO_SIZE: Size = Size::square(224);

/// Labelled images in a training and a validation part. Clones share their data.
#[derive(Clone)]
pub struct Dataset {
    origin: PathBuf,
    pub(super) train: Part,
    pub(super) validation: Part,
    pub(super) held_out: bool,
    classes: Arc<[String]>,
    traits: Traits,
    pub(super) skipped: Arc<[Skipped]>,
    pub(super) notes: Arc<[String]>,
}

#[derive(Clone)]
pub(super) struct Part {
    pub(super) source: Arc<dyn Source>,
    pub(super) samples: Arc<[Sample]>,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    /// The image's number in its source.
    pub(super) image: usize,
    pub(super) label: i32,
}

impl Part {
    fn of(labelled: &Labelled, images: impl IntoIterator<Item = usize>) -> Self {
        let samples =
            images.into_iter().map(|image| Sample { image, label: labelled.labels[image] });
        Self { source: Arc::clone(&labelled.source), samples: samples.collect() }
    }

    fn all_of(labelled: &Labelled) -> Self {
        Self::of(labelled, 0..labelled.labels.len())
    }

    pub(super) fn has_deep_images(&self) -> bool {
        self.samples.iter().any(|sample| self.source.is_deep(sample.image))
    }
}

impl Dataset {
    /// Opens a folder of images, a table of their names and labels, a folder of IDX files or of
    /// CIFAR's (or one of them), an `.npz` file, or [images in memory](InMemory::Images).
    /// If the data has no validation part, `seed` chooses the tenth that is held out.
    pub fn open(source: impl AsSource, seed: u64) -> Result<Self> {
        let source = source.as_source();
        Ok(Self::new(source.name(), contents(source, Rules::Current)?, seed))
    }

    /// Opens data with the samples, the classes and the held-out tenth that a run with this `seed`
    /// had, if its preprocessing [is of version 1](Preprocessing::is_version_1).
    pub fn open_as_version_1(source: impl AsSource, seed: u64) -> Result<Self> {
        let source = source.as_source();
        Ok(Self::new(source.name(), contents(source, Rules::Version1)?, seed))
    }

    /// A balanced sample of Zalando Research's Fashion-MNIST: 6,000 and 1,000 grey 28x28 images.
    pub fn embedded() -> Self {
        let contents = embedded::open().unwrap_or_else(|cause| panic!("embedded sample: {cause}"));
        Self::new(Path::new("the embedded sample"), contents, 0)
    }

    /// Images that are made as they are needed, and that a model can learn to tell apart.
    pub fn synthetic(shape: &Synthetic) -> Result<Self> {
        Ok(Self::new(Path::new("synthetic"), shape.open()?, 0))
    }

    fn new(origin: &Path, contents: Contents, seed: u64) -> Self {
        let Contents { train, validation, classes, traits, skipped, notes } = contents;
        let held_out = validation.is_none();
        let (train, validation) = match (&train, &validation) {
            (Some(train), Some(validation)) => (Part::all_of(train), Part::all_of(validation)),
            (Some(all), None) => {
                let (kept, held) = hold_out(&all.labels, seed);
                (Part::of(all, kept), Part::of(all, held))
            }
            (None, Some(validation)) => (Part::of(validation, []), Part::all_of(validation)),
            (None, None) => unreachable!("every reader refuses data without images"),
        };
        let (origin, classes, skipped) = (origin.to_owned(), classes.into(), skipped.into());
        Self { origin, train, validation, held_out, classes, traits, skipped, notes: notes.into() }
    }

    /// The names of the classes, in the order of their labels. Arrays' classes are named by number.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// The number of samples in a part.
    pub fn len(&self, split: Split) -> usize {
        self.part(split).samples.len()
    }

    /// The images' channels. A folder has one if all its images are grey, and three otherwise.
    pub fn channels(&self) -> usize {
        self.traits.channels
    }

    /// The size of the images, if they all have the same.
    pub fn native_size(&self) -> Option<Size> {
        self.traits.uniform.then_some(self.traits.size)
    }

    /// A size to train at: the images' own (or their median's), but 224x224 for larger photos.
    pub fn suggested_size(&self) -> Size {
        let too_large = self.traits.size.area() > PHOTO_SIZE.area();
        if self.has_photos() && too_large { PHOTO_SIZE } else { self.traits.size }
    }

    /// `crop-flip` for folders of photos, and `none` for arrays and small images.
    pub fn suggested_augmentation(&self) -> Augmentation {
        if self.has_photos() { Augmentation::CropFlip } else { Augmentation::None }
    }

    /// Whether the validation part was held out, because the data has none of its own.
    pub fn is_held_out(&self) -> bool {
        self.held_out
    }

    /// The files that opening left out.
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// What may have been read otherwise than it was meant.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// What becomes of the images, if they are on another scale than `preprocessing` knows.
    pub fn note_on_scale(&self, preprocessing: &Preprocessing) -> Option<String> {
        let is_deep = || self.train.has_deep_images() || self.validation.has_deep_images();
        match self.float_range() {
            Some(range) => preprocessing.note_on_floats(range),
            None => preprocessing.note_on_depth().filter(|_| is_deep()),
        }
    }

    /// Checks that the images can be brought to the scale that a trained model knows.
    pub fn check_scale(&self, preprocessing: &Preprocessing) -> Result<()> {
        let checked = self.float_range().map_or(Ok(()), |it| preprocessing.check_floats(it));
        checked.map_err(|cause| Error::file(&self.origin, cause))
    }

    /// The least and the greatest pixel, if they are floats.
    pub(super) fn float_range(&self) -> Option<[f32; 2]> {
        let ranges = [&self.train, &self.validation].map(|part| part.source.float_range());
        ranges.into_iter().flatten().reduce(scale::union)
    }

    /// A sample's class.
    ///
    /// # Panics
    /// If the part has no such sample.
    pub fn label(&self, split: Split, index: usize) -> i32 {
        self.part(split).samples[index].label
    }

    /// A sample's name for people, such as `val/cat/1.jpg` or `x_test[17]`.
    ///
    /// # Panics
    /// If the part has no such sample.
    pub fn sample_name(&self, split: Split, index: usize) -> String {
        let part = self.part(split);
        part.source.name(part.samples[index].image)
    }

    /// Sixteen hex digits that change when the samples, their labels or their division do, but
    /// not when the data is moved. Image files count by name and length.
    pub fn fingerprint(&self) -> String {
        let mut digest = Digest::default();
        for Part { source, samples } in [&self.train, &self.validation] {
            let numbers = samples.iter().flat_map(|s| [s.image as u64, s.label as u64]);
            digest = digest.numbers([source.digest(), samples.len() as u64]).numbers(numbers);
        }
        format!("{:016x}", digest.0)
    }

    /// Checks that there is something to learn: training samples, more than one class, and both
    /// parts on one scale.
    pub fn check_trainable(&self) -> Result<()> {
        let white = |part: &Part| Some(scale::usual_range(part.source.float_range()?)?[1]);
        if let (Some(train), Some(validation)) = (white(&self.train), white(&self.validation))
            && train != validation
        {
            let cause = format!(
                "white is {train} in its training images, but {validation} in those to validate \
                 on; scale both alike"
            );
            return Err(Error::file(&self.origin, cause));
        }
        let cause = match &self.classes[..] {
            _ if self.train.samples.is_empty() => "it has no training part".to_owned(),
            [only] => format!("its only class is `{only}`, and training needs at least two"),
            _ => return Ok(()),
        };
        Err(Error::file(&self.origin, cause))
    }

    /// Checks that `preprocessing` can convert the images' channels to its own.
    pub fn check_channels(&self, preprocessing: &Preprocessing) -> Result<()> {
        preprocessing.accepts(self.channels()).map_err(|cause| Error::file(&self.origin, cause))
    }

    /// Labels the samples as a model with these `classes` numbers them. Classes are matched by
    /// name; where that fails and either side has only numbers, the labels of arrays keep theirs.
    pub fn with_classes(mut self, classes: &[String]) -> Result<Self> {
        let known: HashMap<_, _> = classes.iter().zip(0..).collect();
        let unknown: Vec<_> = self.classes.iter().filter(|c| !known.contains_key(c)).collect();
        if unknown.is_empty() {
            for part in [&mut self.train, &mut self.validation] {
                let relabel =
                    |s: &Sample| Sample { label: known[&self.classes[s.label as usize]], ..*s };
                part.samples = part.samples.iter().map(relabel).collect();
            }
        } else if self.traits.kind == Kind::Files
            || (has_names(&self.classes) && has_names(classes))
        {
            let (unknown, known) = (excerpt(&unknown), excerpt(classes));
            let cause = format!(
                "it has classes that the model does not know: {unknown}. The model knows {known}; \
                 rename or remove the others"
            );
            return Err(Error::file(self.origin, cause));
        } else if self.classes.len() > classes.len() {
            let (largest, count) = (self.classes.len() - 1, classes.len());
            let cause = format!("its labels reach {largest}, but the model has {count} classes");
            return Err(Error::file(self.origin, cause));
        }
        self.classes = classes.into();
        Ok(self)
    }

    /// Makes every sample a validation sample if a tenth was held out: for scoring a model on data
    /// that it has never seen. Data with a validation part of its own stays as it is.
    pub fn all_for_validation(mut self) -> Self {
        if std::mem::take(&mut self.held_out) {
            let mut all = [&self.train.samples[..], &self.validation.samples].concat();
            all.sort_by_key(|sample| sample.image);
            (self.train.samples, self.validation.samples) = (Arc::default(), all.into());
        }
        self
    }

    pub(super) fn origin(&self) -> &Path {
        &self.origin
    }

    pub(super) fn traits(&self) -> Traits {
        self.traits
    }

    pub(super) fn has_photos(&self) -> bool {
        let Traits { kind, size, .. } = self.traits;
        kind == Kind::Files && size.height.min(size.width) > LARGEST_ICON
    }

    /// A damaged image can be skipped. One that is out of reach is an error, as skipping it would
    /// make the result depend on when it went.
    pub(super) fn read<'a>(
        &'a self,
        split: Split,
        index: usize,
        canvas: &'a mut Canvas,
    ) -> Result<Result<Picture<'a>, Skipped>> {
        let Part { source, samples } = self.part(split);
        let image = samples[index].image;
        match source.read(image, canvas) {
            Ok(picture) => Ok(Ok(picture)),
            Err(Fault::Damaged(cause)) => Ok(Err(Skipped::new(source.path(image), cause))),
            Err(Fault::Unavailable(cause)) => {
                Err(Error::file(source.path(image), format!("it can no longer be read: {cause}")))
            }
        }
    }

    pub(super) fn part(&self, split: Split) -> &Part {
        match split {
            Split::Train => &self.train,
            Split::Validation => &self.validation,
        }
    }
}

fn has_names(classes: &[String]) -> bool {
    classes.iter().any(|class| class.parse::<usize>().is_err())
}

fn contents(source: crate::Source, rules: Rules) -> Result<Contents> {
    let path = match source {
        crate::Source::Path(path) => path,
        crate::Source::Memory(InMemory::Images { train, validation }, name) => {
            let part = |(x, y): (Array, Array), names| ArrayPart::new(x, y, names);
            let joined = part(train.clone(), ["x", "y"]).and_then(|train| {
                let validation = validation.clone().map(|it| part(it, ["x_val", "y_val"]));
                join(Some(train), validation.transpose()?)
            });
            return joined.map_err(|cause| Error::file(name, cause));
        }
        crate::Source::Memory(other, name) => return Err(other.is_not("labelled images", name)),
    };
    if path.metadata().map_err(|error| Error::file(path, error))?.is_dir() {
        folder::open(path, rules)
    } else if idx::is_member(path) {
        idx::open_set_of(path, rules)
    } else if cifar::is_member(path) {
        cifar::open_set_of(path)
    } else if rules == Rules::Current && has_extension(path, &["csv", "tsv", "txt"]) {
        folder::open_table(path)
    } else {
        npz::open(path, rules).map_err(|cause| Error::file(path, cause))
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dataset")
            .field("origin", &self.origin)
            .field("train", &self.train.samples.len())
            .field("validation", &self.validation.samples.len())
            .field("classes", &self.classes.len())
            .finish_non_exhaustive()
    }
}

//! The sample of Fashion-MNIST (Zalando Research, MIT licence) that is part of the binary.

use image::ImageFormat;

use super::array::{ImageArray, join};
use super::source::Contents;
use crate::array::{Array, Element, Header};
use crate::error::Cause;
use crate::storage::Bytes;

/// Tiles with a column for each class, made by `scripts/embed_sample.py`.
const SHEET: &[u8] = include_bytes!("../../assets/fashion-mnist.png");
const SIDE: usize = 28;
const TRAIN: usize = 6000;
const VALIDATION: usize = 1000;
const CLASSES: [&str; 10] = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
];

pub(super) fn open() -> Result<Contents, Cause> {
    let sheet = image::load_from_memory_with_format(SHEET, ImageFormat::Png)?.into_bytes();
    let (lines, _) = sheet.as_chunks::<SIDE>();
    let columns = CLASSES.len();
    let part = |name, first: usize, count| {
        let line = |tile: usize, y| lines[(tile / columns * SIDE + y) * columns + tile % columns];
        let tiles = first..first + count;
        let pixels: Vec<_> = tiles.flat_map(|tile| (0..SIDE).map(move |y| line(tile, y))).collect();
        let shape = vec![count, SIDE, SIDE];
        let header =
            Header { shape, element: Element::U8, big_endian: false, fortran_order: false };
        let labels = (0..count).map(|tile| (tile % columns) as i32).collect();
        let array = Array::of_file(header, Bytes::new(pixels.into_flattened()))?;
        ImageArray::new(name, array)?.with_labels(labels, name).map(Some)
    };
    let contents = join(part("train", 0, TRAIN)?, part("validation", TRAIN, VALIDATION)?)?;
    Ok(Contents { classes: CLASSES.map(String::from).into(), ..contents })
}

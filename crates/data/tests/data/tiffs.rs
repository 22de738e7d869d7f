//! The kinds of TIFF that the fixtures lack, as Pillow cannot write them or shows them clipped.

use std::fs;

use shardwise_data::Split;
use shardwise_data::images::{Dataset, Size};

use crate::support::*;

const WIDTH: u16 = 256;
const HEIGHT: u16 = 257;
const BITS: u16 = 258;
const COMPRESSION: u16 = 259;
const COLOURS: u16 = 262;
const FILL_ORDER: u16 = 266;
const SAMPLES: u16 = 277;
const PLANAR: u16 = 284;
const TILE_WIDTH: u16 = 322;
const TILE_HEIGHT: u16 = 323;
const EXTRA: u16 = 338;
const NUMBER: u16 = 339;

/// The values of a file, on its own scale.
fn load(file: Vec<u8>, size: Size, channels: usize) -> shardwise_data::Result<Vec<f32>> {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut preprocessing) = (folder.path().join("image.tif"), plain(size, channels));
    write(&path, file);
    preprocessing.deep_range = Some([0.0, 255.0]);
    preprocessing.load(path)
}

#[track_caller]
fn assert_pair(tags: &[(u16, u16)], stored: &[u8], expected: [f32; 2]) {
    let file = tiff(&[&[(WIDTH, 2)], tags].concat(), &[stored]);
    let found = load(file, Size::new(1, 2), 1).unwrap();
    assert!(largest_difference(&found, &expected) < 0.05, "{tags:?} gives {found:?}");
}

#[test]
fn samples_keep_their_sign_and_their_levels() {
    let signed = |bits| [(BITS, bits), (NUMBER, 2)];
    assert_pair(&signed(8), &[0xfe, 3], [-2.0, 3.0]);
    assert_pair(&signed(16), &[-1000i16, 900].map(i16::to_le_bytes).concat(), [-1000.0, 900.0]);
    assert_pair(&signed(32), &[-7i32, 70_000].map(i32::to_le_bytes).concat(), [-7.0, 70_000.0]);
    let floats = [-0.5f32, 1.0].map(f32::to_le_bytes).concat();
    assert_pair(&[(BITS, 32), (NUMBER, 3)], &floats, [-127.5, 255.0]);
    assert_pair(&[(BITS, 12)], &[0xab, 0xc1, 0x23], [0xabc as f32, 0x123 as f32]);
    assert_pair(&[(BITS, 4), (COLOURS, 0)], &[0x0e], [255.0, 17.0]);
    assert_pair(&[(FILL_ORDER, 2)], &[0x80, 0x03], [1.0, 192.0]);
    // A second sample that is no alpha.
    assert_pair(&[(SAMPLES, 2), (EXTRA, 0)], &[10, 0, 20, 0], [10.0, 20.0]);
}

#[test]
fn planes_of_tiles_that_overhang_the_image_are_cropped() {
    let tags = [(WIDTH, 3), (HEIGHT, 2), (COLOURS, 2), (SAMPLES, 3), (PLANAR, 2)];
    let tags = [&tags[..], &[(TILE_WIDTH, 16), (TILE_HEIGHT, 16)]].concat();
    let planes = [0, 50, 100].map(|first| Vec::from_iter((0..=255u8).map(|it| it % 100 + first)));
    let found = load(tiff(&tags, &planes.each_ref().map(|it| &it[..])), Size::new(2, 3), 3);
    let expected = [0.0, 1.0, 2.0, 16.0, 17.0, 18.0].map(|it| [it, it + 50.0, it + 100.0]);
    assert!(largest_difference(&found.unwrap(), expected.as_flattened()) < 1e-3);
}

#[test]
fn what_cannot_be_shown_is_refused_with_its_cause() {
    let gap = f32::NAN.to_le_bytes();
    for (tags, cause) in [
        (&[(SAMPLES, 4)][..], "4 bands"),
        (&[(COLOURS, 8), (SAMPLES, 3)], "colour space"),
        (&[(COLOURS, 6), (SAMPLES, 3)], "subsampled"),
        (&[(COLOURS, 3)], "palette"),
        (&[(COMPRESSION, 6)], "compression"),
        (&[(BITS, 32), (NUMBER, 3)], "NaN"),
        (&[(WIDTH, 16_000), (HEIGHT, 16_000), (BITS, 64)], "limit"),
        (&[(254, 1), (330, 8)], "preview"),
    ] {
        assert_names(load(tiff(tags, &[&gap]), Size::square(1), 1), &["image.tif", cause]);
    }
}

#[test]
fn a_run_of_version_1_keeps_the_samples_that_it_could_read() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["lzw.tif", "palette.tif", "big.tif"] {
        let file = fs::read(fixture(&format!("images/{name}"))).unwrap();
        write(folder.path().join("class").join(name), file);
    }
    let count = |data: Dataset| data.len(Split::Train) + data.len(Split::Validation);
    assert_eq!(count(Dataset::open(folder.path(), 0).unwrap()), 3);
    assert_eq!(count(Dataset::open_as_version_1(folder.path(), 0).unwrap()), 1);
}

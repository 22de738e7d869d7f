//! Images of more than 8 bits, and premultiplied alpha.

use std::path::Path;

use image::{ImageBuffer, Luma, Rgb};
use shardwise_data::images::{Augmentation, Dataset, Preprocessing, Size};
use shardwise_data::{LoaderOptions, Split};

use crate::support::*;

const SIZE: Size = Size::new(1, 2);

fn save(path: &Path, values: [u16; 2]) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    ImageBuffer::<Luma<u16>, _>::from_raw(2, 1, values.to_vec()).unwrap().save(path).unwrap();
}

fn array(images: &[[u16; 2]]) -> Vec<u8> {
    let bytes: Vec<_> = images.as_flattened().iter().flat_map(|it| it.to_le_bytes()).collect();
    npy("<u2", &[images.len(), 1, 2], &bytes)
}

fn validated(data: &Dataset, preprocessing: &Preprocessing) -> Vec<f32> {
    let options = LoaderOptions::validation(usize::MAX);
    batches(data, preprocessing, Augmentation::None, &options).remove(0).images
}

fn version_1(preprocessing: &Preprocessing) -> Preprocessing {
    let mut stored = serde_json::to_value(preprocessing).unwrap();
    stored["version"] = 1.into();
    serde_json::from_value(stored).unwrap()
}

#[test]
fn every_level_survives_and_files_and_arrays_are_treated_alike() {
    for (images, white) in [
        ([[3, 4], [100, 120]], 255.0),
        ([[3, 4], [1050, 2500]], 4095.0),
        ([[30_000, 30_001], [30_020, 30_030]], 65_535.0),
    ] {
        let values = images.as_flattened().iter().map(|&it| f64::from(it));
        let mean = values.clone().sum::<f64>() / 4.0;
        let std = (values.clone().map(|it| (it - mean).powi(2)).sum::<f64>() / 4.0).sqrt();
        let expected: Vec<_> = values.map(|it| ((it - mean) / std) as f32).collect();

        let (folder, arrays) = dataset_of(&array(&images), 2);
        for part in ["train", "val"] {
            save(&folder.path().join(part).join("a/0.png"), images[0]);
            save(&folder.path().join(part).join("a/1.tif"), images[1]);
        }
        let files = Dataset::open(folder.path(), 0).unwrap();
        let stored = serde_json::to_string(&files.preprocessing(SIZE, 1).unwrap()).unwrap();
        let preprocessing: Preprocessing = serde_json::from_str(&stored).unwrap();
        assert_eq!(preprocessing.deep_range, Some([0.0, white]));
        let scored = validated(&files, &preprocessing);
        assert!(largest_difference(&scored, &expected) < 5e-3, "{scored:?} for {expected:?}");
        assert_eq!(validated(&arrays, &preprocessing), scored);
        let of_arrays = validated(&arrays, &arrays.preprocessing(SIZE, 1).unwrap());
        assert!(largest_difference(&of_arrays, &expected) < 5e-3);

        // Alone, the dark image is as dark as it was among the others.
        let alone = folder.path().join("alone.npy");
        write(&alone, array(&images[..1]));
        assert_eq!(preprocessing.load_array(alone).unwrap().next().unwrap(), scored[..2]);
        assert_eq!(preprocessing.load(folder.path().join("val/a/0.png")).unwrap(), scored[..2]);
        assert!(files.thumbnail(Split::Train, 0, 8).is_ok());
    }
}

#[test]
fn signed_arrays_keep_their_negative_values() {
    let bytes: Vec<_> = [-1000i16, 3000].iter().flat_map(|it| it.to_le_bytes()).collect();
    let (_folder, data) = dataset_of(&npy("<i2", &[1, 1, 2], &bytes), 1);
    let preprocessing = data.preprocessing(SIZE, 1).unwrap();
    assert_eq!(preprocessing.deep_range, Some([-1024.0, 4095.0]));
    assert!(largest_difference(&validated(&data, &preprocessing), &[-1.0, 1.0]) < 1e-4);
}

#[test]
fn a_model_of_bytes_takes_each_image_at_the_depth_that_holds_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("image.png");
    for values in [[51, 255], [819, 4095], [13_107, 65_535]] {
        save(&path, values);
        assert!(largest_difference(&plain(SIZE, 1).load(&path).unwrap(), &[51.0, 255.0]) < 1e-3);
        let as_stored = values.map(|it| (f32::from(it) / 257.0).round());
        assert!(
            largest_difference(&version_1(&plain(SIZE, 1)).load(&path).unwrap(), &as_stored) < 1e-3
        );
    }
    let path = folder.path().join("floats.tif");
    for white in [1.0, 255.0] {
        let pixels = [[0.2 * white; 3], [white; 3]].concat();
        ImageBuffer::<Rgb<f32>, _>::from_raw(2, 1, pixels).unwrap().save(&path).unwrap();
        assert!(largest_difference(&plain(SIZE, 1).load(&path).unwrap(), &[51.0, 255.0]) < 1e-2);
    }
}

#[test]
fn more_training_keeps_a_scale_that_fits_and_replaces_one_that_does_not() {
    let of_photos = Preprocessing::new(SIZE, vec![0.45], vec![0.22]);
    for parent in [version_1(&of_photos), of_photos] {
        let (_folder, twelve_bits) = dataset_of(&array(&[[1000, 3000]]), 1);
        let mut adapted = parent.clone();
        assert_eq!(twelve_bits.adapt(&mut adapted).unwrap(), None);
        assert_eq!((adapted.deep_range, &adapted.mean), (Some([0.0, 4095.0]), &parent.mean));
        assert!(!adapted.is_version_1());

        let (_folder, sixteen_bits) = dataset_of(&array(&[[20_000, 60_000]]), 1);
        assert!(sixteen_bits.adapt(&mut adapted).unwrap().is_some());
        assert!(largest_difference(&validated(&sixteen_bits, &adapted), &[-1.0, 1.0]) < 1e-4);
    }
}

#[test]
fn premultiplied_alpha_looks_as_straight_alpha_does() {
    let folder = tempfile::tempdir().unwrap();
    let (path, preprocessing) = (folder.path().join("pixel.tif"), plain(Size::square(1), 3));
    // A fifth of (250, 100, 0), and four fifths of white.
    for (alpha, pixel) in [(2, [250, 100, 0, 51]), (1, [50, 20, 0, 51])] {
        for (bits, pixel) in [(16, pixel.map(|it| [it; 2]).concat()), (8, pixel.to_vec())] {
            write(&path, tiff(&[(258, bits), (262, 2), (277, 4), (338, alpha)], &[&pixel]));
            let seen = preprocessing.load(&path).unwrap();
            assert!(largest_difference(&seen, &[254.0, 224.0, 204.0]) < 0.01, "{seen:?}");
        }
    }
    let as_stored = version_1(&preprocessing).load(&path).unwrap();
    assert!(largest_difference(&as_stored, &[214.0, 208.0, 204.0]) < 0.01, "{as_stored:?}");
}

#[test]
fn an_edge_is_resized_as_in_8_bits() {
    let folder = tempfile::tempdir().unwrap();
    let [deep, plain] = ["deep.png", "plain.png"].map(|it| folder.path().join(it));
    save(&deep, [0, 65_535]);
    ImageBuffer::<Luma<u8>, _>::from_raw(2, 1, vec![0, 255]).unwrap().save(&plain).unwrap();
    let mut preprocessing = Preprocessing::new(Size::new(8, 16), vec![0.0], vec![1.0]);
    preprocessing.interpolation = "bicubic".parse().unwrap();
    let [deep, plain] = [deep, plain].map(|it| preprocessing.load(it).unwrap());
    assert!(largest_difference(&deep, &plain) < 1.0 / 255.0);
}

//! Resizing, normalising and the stored description.

use std::fs;
use std::process::Command;

use shardwise_data::images::{Augmentation, CropMode, Dataset, Interpolation, Preprocessing, Size};
use shardwise_data::{LoaderOptions, Split};

use crate::support::*;

fn first_image(data: &Dataset, preprocessing: &Preprocessing) -> Vec<f32> {
    batches(data, preprocessing, Augmentation::None, &LoaderOptions::validation(1)).remove(0).images
}

#[test]
fn floats_are_used_bit_for_bit() {
    let values = [-0.0, 1e-40, 0.1, -3.5e30, 1.0 / 3.0, 255.5];
    let (_folder, data) = dataset_of(&floats(&[1, 2, 3], &values), 1);
    let loaded = first_image(&data, &data.preprocessing(Size::new(2, 3), 1).unwrap());
    assert!(loaded.into_iter().map(f32::to_bits).eq(values.map(f32::to_bits)));
}

#[test]
fn image_files_are_carried_into_the_range_of_float_data() {
    for (values, white) in
        [([0.0, 0.9], 1.0), ([-0.9, 0.8], 1.0), ([3.0, 250.0], 255.0), ([-2.0, 3.0], 3.0)]
    {
        let (folder, data) = dataset_of(&floats(&[1, 1, 2], &values), 1);
        let path = folder.path().join("white.png");
        image::GrayImage::from_pixel(2, 1, [255].into()).save(&path).unwrap();
        let loaded = data.preprocessing(Size::new(1, 2), 1).unwrap().load(path).unwrap();
        assert!(largest_difference(&loaded, &[white; 2]) < 1e-4, "{values:?} gave {loaded:?}");
    }
}

#[test]
fn floats_on_another_scale_than_a_models_get_a_note() {
    let size = Size::new(1, 2);
    let scales = [[0.0, 0.9], [-0.9, 0.8], [3.0, 250.0], [-2.0, 2.5]];
    let sets = scales.map(|values| dataset_of(&floats(&[1, 1, 2], &values), 1));
    let (_folder, bytes) = dataset_of(&npy("|u1", &[1, 1, 2], &[100, 120]), 1);
    let of_bytes = Preprocessing::new(size, vec![0.45], vec![0.22]);
    assert_eq!(bytes.note_on_scale(&of_bytes), None);
    for (given, (folder, data)) in sets.iter().enumerate() {
        for (trained, (_, other)) in sets.iter().enumerate() {
            let note = data.note_on_scale(&other.preprocessing(size, 1).unwrap());
            // Normalised floats pass for a dark image of any wider range.
            assert_eq!(note.is_none(), given == trained || (given, trained) == (3, 2), "{note:?}");
        }
        let path = folder.path().join("images.npy");
        write(&path, floats(&[1, 1, 2], &scales[given]));
        let images = of_bytes.load_array(path).unwrap();
        assert_eq!(images.note_on_scale().is_none(), given == 3);
    }
}

#[test]
fn floats_that_are_plainly_pixels_are_scaled_as_the_models_images_were() {
    let size = Size::new(1, 2);
    let fitted = |values: [f32; 2]| {
        dataset_of(&floats(&[1, 1, 2], &values), 1).1.preprocessing(size, 1).unwrap()
    };
    let of_bytes = Preprocessing::new(size, vec![0.4], vec![0.2]);
    let mut stored = serde_json::to_value(&of_bytes).unwrap();
    stored["version"] = 1.into();
    for (model, given, expected) in [
        (of_bytes.clone(), [0.2, 0.8], [-1.0, 2.0]),
        (of_bytes.clone(), [51.0, 204.0], [-1.0, 2.0]),
        (of_bytes.clone(), [-1.0, 2.0], [-1.0, 2.0]),
        (of_bytes, [1.5, 2.0], [1.5, 2.0]),
        (fitted([0.0, 1.0]), [51.0, 204.0], [0.2, 0.8]),
        (fitted([0.0, 255.0]), [0.2, 0.8], [51.0, 204.0]),
        (fitted([-2.0, 3.0]), [0.2, 0.8], [0.2, 0.8]),
        (serde_json::from_value(stored).unwrap(), [0.2, 0.8], [0.2, 0.8]),
    ] {
        let (folder, data) = dataset_of(&floats(&[1, 1, 2], &given), 1);
        let path = folder.path().join("images.npy");
        write(&path, floats(&[1, 1, 2], &given));
        let predicted = model.load_array(path).unwrap().next().unwrap();
        assert!(largest_difference(&predicted, &expected) < 1e-4, "{given:?} gave {predicted:?}");
        assert_eq!(first_image(&data, &model), predicted);
    }
}

#[test]
fn bytes_are_normalised_by_channel_and_converted_between_grey_and_colour() {
    let (_folder, data) = dataset_of(&npy("|u1", &[1, 1, 2, 3], &[0, 51, 9, 255, 153, 9]), 1);
    let size = Size::new(1, 2);
    let preprocessing = data.preprocessing(size, 3).unwrap();
    assert_eq!(
        (&preprocessing.mean[..2], &preprocessing.std[..]),
        (&[0.5, 0.4][..], &[0.5, 0.2, 1.0][..])
    );
    assert!(
        largest_difference(&first_image(&data, &preprocessing), &[-1., -1., 0., 1., 1., 0.]) < 1e-4
    );
    assert!(largest_difference(&first_image(&data, &plain(size, 1)), &[31., 167.]) < 1e-4);

    let (_folder, grey) = dataset_of(&npy("|u1", &[1, 1, 2], &[5, 7]), 1);
    assert!(
        largest_difference(&first_image(&grey, &plain(size, 3)), &[5., 5., 5., 7., 7., 7.]) < 1e-4
    );
    let thumbnail = image::load_from_memory(&grey.thumbnail(Split::Train, 0, 64).unwrap());
    assert_eq!(thumbnail.unwrap().into_bytes(), [5, 7]);
}

#[test]
fn the_centre_is_cut_where_torchvision_cuts_it() {
    // Margins of 1.5 and 2.5 both round to 2.
    for width in [5, 7] {
        let values: Vec<_> = (0..2 * width).map(|i| (i % width) as f32).collect();
        let (_folder, data) = dataset_of(&floats(&[1, 2, width], &values), 1);
        assert_eq!(first_image(&data, &plain(Size::square(2), 1)), [2.0, 3.0, 2.0, 3.0]);
    }
}

#[test]
fn each_crop_mode_fits_a_wide_image_in_its_own_way() {
    let (_folder, data) = dataset_of(&npy("|u1", &[1, 2, 4], &[10, 20, 30, 40].repeat(2)), 1);
    let fitted = |crop_mode| {
        let mut preprocessing = plain(Size::square(4), 1);
        (preprocessing.crop_mode, preprocessing.interpolation) =
            (crop_mode, Interpolation::Nearest);
        Vec::from_iter(first_image(&data, &preprocessing).iter().map(|v| v.round() as u8))
    };
    let row = [10, 20, 30, 40];
    assert_eq!(fitted(CropMode::Center), [20, 20, 30, 30].repeat(4));
    assert_eq!(fitted(CropMode::Squash), row.repeat(4));
    assert_eq!(fitted(CropMode::Border), [[0; 4], row, row, [0; 4]].concat());
}

#[test]
fn any_size_can_be_made_from_any_other() {
    let sides = [1, 2, 7, 33, 100];
    let sizes = || sides.into_iter().flat_map(|h| sides.map(|w| Size::new(h, w)));
    for (k, from) in sizes().enumerate() {
        let (shape, len) = ([1, from.height, from.width, 3], from.height * from.width * 3);
        let (_folder, data) = dataset_of(&npy("|u1", &shape, &vec![90; len]), 1);
        for (j, to) in sizes().enumerate() {
            use Interpolation::{Bicubic, Bilinear, Lanczos, Nearest};
            let mut preprocessing = plain(to, 3);
            preprocessing.crop_fraction = [1.0, 0.95, 0.875][(k + j) % 3];
            preprocessing.interpolation = [Nearest, Bilinear, Bicubic, Lanczos][(k + j) % 4];
            for augmentation in [Augmentation::None, Augmentation::CropFlip] {
                let all =
                    batches(&data, &preprocessing, augmentation, &LoaderOptions::validation(1));
                assert!(all[0].images.iter().all(|v| (v - 90.0).abs() < 0.01), "{from} to {to}");
            }
        }
    }
}

#[test]
fn the_stored_form_is_stable_and_checked() {
    let text = r#"{"version":1,"height":2,"width":3,"channels":1,"mean":[0.286],"std":[0.353],"crop_fraction":0.95,"crop_mode":"center","interpolation":"bicubic"}"#;
    let preprocessing: Preprocessing = serde_json::from_str(text).unwrap();
    assert_eq!(serde_json::to_string(&preprocessing).unwrap(), text);
    let without_mode = text.replace(r#""crop_mode":"center","#, "");
    assert_eq!(serde_json::from_str::<Preprocessing>(&without_mode).unwrap(), preprocessing);
    for (good, bad, cause) in [
        (":1,\"h", ":3,\"h", "version 3"),
        ("\"}", r#"","deep_range":[9,9]}"#, "deep range"),
        ("0.353", "0", "std must not be 0"),
        ("[0.286]", "[]", "1 values"),
        ("0.95", "1.5", "crop fraction"),
        (":3", ":0", "out of range"),
    ] {
        let preprocessing: Preprocessing = serde_json::from_str(&text.replace(good, bad)).unwrap();
        assert_names(preprocessing.load(fixture("images/rgb.jpg")), &[cause]);
    }
}

#[test]
fn settings_parse_from_text() {
    assert_eq!("224".parse::<Size>().unwrap(), Size::square(224));
    assert_eq!("96x128".parse::<Size>().unwrap(), Size::new(96, 128));
    for bad in ["", "0", "3x", "-1", "1x2x3", "99999"] {
        assert_names(bad.parse::<Size>(), &["image size"]);
    }
    for &augmentation in Augmentation::ALL {
        assert_eq!(augmentation.to_string().parse::<Augmentation>().unwrap(), augmentation);
        assert_eq!(serde_json::to_value(augmentation).unwrap(), augmentation.name());
    }
    assert_names("mixup".parse::<Augmentation>(), &["`mixup`", "crop-flip"]);
}

#[test]
#[ignore = "needs a Python, named by $PYTHON, with timm and scikit-image"]
fn preprocessing_matches_timm() {
    let folder = tempfile::tempdir().unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/timm_reference.py");
    let python = std::env::var("PYTHON").unwrap_or("python3".into());
    assert!(Command::new(python).arg(script).arg(folder.path()).status().unwrap().success());

    let cases: Vec<(String, String, usize, usize, f64, String, String)> =
        serde_json::from_slice(&fs::read(folder.path().join("cases.json")).unwrap()).unwrap();
    assert!(!cases.is_empty());
    for (photo, values, height, width, crop_fraction, interpolation, crop_mode) in cases {
        let (mean, std) = (vec![0.485, 0.456, 0.406], vec![0.229, 0.224, 0.225]);
        let mut preprocessing = Preprocessing::new(Size::new(height, width), mean, std);
        preprocessing.crop_fraction = crop_fraction;
        preprocessing.interpolation = interpolation.parse().unwrap();
        preprocessing.crop_mode = crop_mode.parse().unwrap();
        let ours = preprocessing.load(&photo).unwrap();
        let bytes = fs::read(values).unwrap();
        let theirs: Vec<_> = bytes.as_chunks().0.iter().map(|&v| f32::from_ne_bytes(v)).collect();

        let level = 1.0 / (255.0 * 0.226);
        let total: f32 = ours.iter().zip(&theirs).map(|(a, b)| (a - b).abs()).sum();
        let (mean, most) =
            (total / ours.len() as f32 / level, largest_difference(&ours, &theirs) / level);
        println!(
            "{photo} {height}x{width} {interpolation} {crop_mode}: mean {mean:.2}, largest {most:.1} levels"
        );
        assert!(mean < 0.03 && most < 2.5);
    }
}

#[test]
fn floats_that_cannot_be_a_models_input_are_refused() {
    let size = Size::new(1, 2);
    let fitted = |values: [f32; 2]| {
        dataset_of(&floats(&[1, 1, 2], &values), 1).1.preprocessing(size, 1).unwrap()
    };
    let of_bytes = Preprocessing::new(size, vec![0.45], vec![0.22]);
    for (model, given, fits) in [
        (of_bytes.clone(), [-1.0, 1.0], false),
        (of_bytes.clone(), [-120.0, 140.0], false),
        (of_bytes, [-0.9, 0.8], true),
        (Preprocessing::new(size, vec![0.5], vec![0.29]), [-1.0, 1.0], false),
        (Preprocessing::new(size, vec![0.5], vec![0.5]), [-1.0, 1.0], true),
        (fitted([0.0, 1.0]), [-2.0, 2.5], false),
        (fitted([-1.0, 1.0]), [0.0, 1.0], false),
        (fitted([-1.0, 1.0]), [0.3, 0.9], true),
        (fitted([-2.0, 3.0]), [3.0, 250.0], false),
        (fitted([-2.0, 3.0]), [-2.0, 20.0], true),
        (fitted([0.0, 16.0]), [0.0, 1.0], true),
    ] {
        let (folder, data) = dataset_of(&floats(&[1, 1, 2], &given), 1);
        let path = folder.path().join("images.npy");
        write(&path, floats(&[1, 1, 2], &given));
        assert_eq!(model.load_array(path).is_ok(), fits, "{given:?}");
        assert_eq!(data.check_scale(&model).is_ok(), fits, "{given:?}");
    }
}

#[test]
fn parts_of_which_only_one_was_divided_by_255_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (path, labels) = (folder.path().join("data.npz"), npy("|u1", &[2], &[0, 1]));
    let [train, val] = [[0.1, 0.9], [25.0, 230.0]].map(|it| floats(&[2, 1, 1], &it));
    let arrays = [("x_train", &train), ("y_train", &labels), ("x_val", &val), ("y_val", &labels)];
    write(&path, npz(&arrays.map(|(name, bytes)| (name, &bytes[..]))));
    assert_names(Dataset::open(path, 0).unwrap().check_trainable(), &["white is 1", "but 255"]);
}

//! How folders are laid out, and the mess in them.

use std::fs;

use shardwise_data::images::{Augmentation, Dataset, Size};
use shardwise_data::{LoaderOptions, Result, Split};
use tempfile::TempDir;

use crate::support::*;

fn tree(paths: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let image = fs::read(fixture("images/rgb.jpg")).unwrap();
    paths.iter().for_each(|path| write(folder.path().join(path), &image));
    folder
}

fn open(paths: &[&str]) -> Result<Dataset> {
    Dataset::open(tree(paths).path(), 0)
}

/// Each sample as `name=class`.
fn samples(data: &Dataset, split: Split) -> Vec<String> {
    let class = |i| &data.classes()[data.label(split, i) as usize];
    (0..data.len(split)).map(|i| format!("{}={}", data.sample_name(split, i), class(i))).collect()
}

#[test]
fn the_validation_part_is_found_under_its_usual_names() {
    for (train, val) in [("train", "val"), ("Train", "VALID"), ("training", "Validation")] {
        let [a, b, c] =
            [format!("{train}/a/1.jpg"), format!("{train}/b/2.jpg"), format!("{val}/b/3.jpg")];
        let data = open(&[&a, &b, &c, "test/a/4.jpg"]).unwrap();
        assert_eq!(samples(&data, Split::Train), [format!("{a}=a"), format!("{b}=b")]);
        assert_eq!(samples(&data, Split::Validation), [format!("{c}=b")]);
        assert!(!data.is_held_out() && data.skipped().is_empty());
    }
    let data = open(&["zip/train/a/1.jpg", "zip/train/b/2.jpg", "zip/test/a/3.jpg"]).unwrap();
    assert_eq!(samples(&data, Split::Validation), ["zip/test/a/3.jpg=a"]);
}

#[test]
fn longer_names_are_parts_only_in_pairs() {
    for (train, val) in [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Train2017", "val2017"),
    ] {
        let [a, b, c] =
            [format!("{train}/a/1.jpg"), format!("{train}/b/2.jpg"), format!("{val}/b/3.jpg")];
        let data = open(&[&a, &b, &c, "seg_pred/4.jpg"]).unwrap();
        assert_eq!(samples(&data, Split::Train), [format!("{a}=a"), format!("{b}=b")]);
        assert_eq!(samples(&data, Split::Validation), [format!("{c}=b")]);
    }
    let data = open(&["bullet_train/images/1.jpg", "test_tube/images/2.jpg"]).unwrap();
    assert_eq!(data.classes(), ["bullet_train", "test_tube"]);
    assert!(data.notes().is_empty());
}

#[test]
fn classes_that_look_like_parts_get_a_note() {
    let paths = ["lernen/a/1.jpg", "lernen/b/2.jpg", "probe/a/3.jpg", "probe/b/4.jpg"];
    let data = open(&paths).unwrap();
    assert_eq!(data.classes(), ["lernen", "probe"]);
    assert!(data.notes()[0].contains("each holds `a`, `b`"), "{:?}", data.notes());
    assert!(open(&paths[..3]).unwrap().notes().is_empty());
}

#[test]
fn unlabelled_test_images_are_left_out() {
    for unlabelled in ["test/3.jpg", "test/images/3.jpg"] {
        let data = open(&["train/a/1.jpg", "train/b/2.jpg", unlabelled]).unwrap();
        assert!(data.is_held_out());
        assert_eq!(data.classes(), ["a", "b"]);
        assert!(data.skipped()[0].path.ends_with("test"));
    }
}

#[test]
fn images_beside_the_parts_are_named() {
    let data = open(&["1.jpg", "zip/2.jpg", "zip/train/a/3.jpg", "zip/train/b/4.jpg"]).unwrap();
    let names: Vec<_> = data.skipped().iter().map(|s| s.path.file_name().unwrap()).collect();
    assert_eq!(names, ["1.jpg", "2.jpg"]);
}

#[test]
fn a_class_may_be_named_like_a_part() {
    let data = open(&["bus/1.jpg", "train/2.jpg"]).unwrap();
    assert_eq!(data.classes(), ["bus", "train"]);
    let data = open(&["invalid/1.jpg", "valid/2.jpg"]).unwrap();
    assert_eq!(data.classes(), ["invalid", "valid"]);
    assert_names(open(&["bus/1.jpg", "train/steam/2.jpg"]), &["`train` could be a class"]);
}

#[test]
fn folders_that_are_no_data_set_are_explained() {
    assert_names(open(&["notes.txt"]), &["no images"]);
    assert_names(open(&["1.jpg", "2.jpg"]), &["one subfolder for each class"]);
    assert_names(open(&["train/1.jpg", "test/2.jpg"]), &["train", "one subfolder for each"]);
    assert_names(open(&["train/a/1.jpg", "val/a/2.jpg", "val/B/3.jpg"]), &["val", "`B`"]);
    assert_names(open(&["a/1.jpg", "a/2.jpg"]).unwrap().check_trainable(), &["only class is `a`"]);
    assert_names(open(&["test/a/1.jpg"]).unwrap().check_trainable(), &["no training part"]);
    assert_names(Dataset::open("no/such/folder", 0), &["no/such/folder"]);
}

#[test]
fn junk_is_ignored_and_odd_names_are_not() {
    let folder = tree(&[
        "cafe\u{301}/crème.JPG",
        "dog/deep/er/1.jpeg",
        "dog/no extension",
        "dog/._1.jpg",
        "dog/1.jpg.bak",
        "dog/.ipynb_checkpoints/1.jpg",
        "__MACOSX/dog/1.jpg",
        "cover.jpg",
    ]);
    for junk in ["dog/Thumbs.db", "dog/.DS_Store", "dog/README", "labels/1.txt"] {
        write(folder.path().join(junk), "BM is how a bitmap starts");
    }
    let data = Dataset::open(folder.path(), 0).unwrap().all_for_validation();
    let expected = ["café/crème.JPG=café", "dog/deep/er/1.jpeg=dog", "dog/no extension=dog"];
    assert_eq!(samples(&data, Split::Validation), expected);
    assert_eq!(whole(&data, Split::Validation).labels, [0, 1, 1]);
    assert!(matches!(data.skipped(), [cover] if cover.path.ends_with("cover.jpg")));
}

#[test]
#[cfg(target_os = "linux")]
fn links_are_followed_but_not_in_circles_and_names_may_be_any_bytes() {
    use std::os::unix::{ffi::OsStrExt, fs::symlink};
    let folder = tree(&["set/a/1.jpg", "elsewhere/2.jpg"]);
    let root = folder.path().join("set");
    for (target, link) in
        [(".", "a/self"), ("..", "a/up"), ("../..", "a/out"), ("../elsewhere", "b")]
    {
        symlink(target, root.join(link)).unwrap();
    }
    symlink("gone.jpg", root.join("a/broken.jpg")).unwrap();
    for latin1 in [b"\xe8/3.jpg", b"\xe9/4.jpg"] {
        let path = root.join(std::ffi::OsStr::from_bytes(latin1));
        write(path, fs::read(root.join("a/1.jpg")).unwrap());
    }
    let data = Dataset::open(&root, 0).unwrap().all_for_validation();
    assert_eq!(data.classes(), ["\\xe8", "\\xe9", "a", "b"]);
    assert_eq!(whole(&data, Split::Validation).labels, [0, 1, 2, 3]);
    assert!(matches!(data.skipped(), [broken] if broken.path.ends_with("broken.jpg")));
}

#[test]
fn an_image_that_fails_late_is_named_once_and_always_left_out() {
    let folder = tree(&["train/a/1.jpg", "train/b/3.jpg", "val/a/4.jpg"]);
    let mut png = fs::read(fixture("images/rgba.png")).unwrap();
    let middle = png.len() - 30;
    png[middle..middle + 8].fill(0xff);
    write(folder.path().join("train/a/2.png"), png);
    let data = Dataset::open(folder.path(), 0).unwrap();
    assert_eq!(data.len(Split::Train), 3);

    let mut options = LoaderOptions::train(3, 0);
    (options.epochs, options.shuffle, options.threads) = (Some(3), false, 2);
    let preprocessing = data.preprocessing(Size::square(8), 3).unwrap();
    let all = batches(&data, &preprocessing, Augmentation::None, &options);
    assert!(all.iter().all(|b| b.indices == [0, 2] && b.images.len() == 2 * 8 * 8 * 3));
    assert_eq!(all.iter().map(|batch| batch.skipped.len()).collect::<Vec<_>>(), [1, 0, 0]);
    assert!(all[0].skipped[0].path.ends_with("2.png"));
}

#[test]
fn classes_are_mapped_onto_a_model_by_name() {
    let data = open(&["cat/1.jpg", "dog/2.jpg"]).unwrap().all_for_validation();
    let known = ["dog", "bird", "cat"].map(String::from);
    let mapped = data.clone().with_classes(&known).unwrap();
    assert_eq!([0, 1].map(|i| mapped.label(Split::Validation, i)), [2, 0]);
    assert_eq!(mapped.classes(), known);
    assert_names(data.with_classes(&known[..2]), &["does not know: `cat`", "`dog`, `bird`"]);
}

#[test]
fn the_fingerprint_follows_the_data_and_not_its_place() {
    let fingerprint = |paths: &[&str]| open(paths).unwrap().fingerprint();
    let original = fingerprint(&["a/1.jpg", "a/2.jpg", "b/3.jpg"]);
    assert_eq!(original, fingerprint(&["a/1.jpg", "a/2.jpg", "b/3.jpg", "b/.hidden"]));
    assert_ne!(original, fingerprint(&["a/1.jpg", "b/2.jpg", "b/3.jpg"]));
    assert_ne!(original, fingerprint(&["a/1.jpg", "a/4.jpg", "b/3.jpg"]));
}

#[test]
fn photos_get_their_own_defaults() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("a")).unwrap();
    for (name, width) in [("a/1.png", 400), ("a/2.png", 300)] {
        image::GrayImage::new(width, 200).save(folder.path().join(name)).unwrap();
    }
    let data = Dataset::open(folder.path(), 0).unwrap();
    assert_eq!((data.channels(), data.native_size()), (1, None));
    assert_eq!(data.suggested_size(), Size::square(224));
    assert_eq!(data.suggested_augmentation(), Augmentation::CropFlip);
    assert_eq!(data.preprocessing(Size::square(32), 3).unwrap().crop_fraction, 0.875);

    let data = data.all_for_validation();
    let thumbnail = image::load_from_memory(&data.thumbnail(Split::Validation, 0, 64).unwrap());
    assert_eq!(thumbnail.unwrap().into_luma8().dimensions(), (64, 32));
}

//! How folders are laid out, and the mess in them.

use std::fs;

use shardwise_data::images::{Augmentation, Dataset, Size};
use shardwise_data::{LoaderOptions, Result, Split};

use crate::support::*;

fn open(paths: &[&str]) -> Result<Dataset> {
    Dataset::open(tree(paths).path(), 0)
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
fn folders_that_could_be_parts_or_classes_are_refused() {
    let paths = ["lernen/a/1.jpg", "lernen/b/2.jpg", "probe/a/3.jpg", "probe/b/4.jpg"];
    assert_names(open(&paths), &["`lernen`, `probe` each hold `a`, `b`", "named `train`"]);
    assert_eq!(open(&paths[..3]).unwrap().classes(), ["lernen", "probe"]);
    let moved = tree(&paths.map(|path| format!("train/{path}")));
    assert_eq!(Dataset::open(moved.path(), 0).unwrap().classes(), ["lernen", "probe"]);

    let folds = ["fold1/train/a/1.jpg", "fold1/val/a/2.jpg", "fold2/train/a/2.jpg"];
    assert_names(open(&folds), &["fold1", "fold2", "one data set"]);
    for flat in [
        &["train_images/1.jpg", "test_images/2.jpg"][..],
        &["trainset/1.jpg", "testset/2.jpg", "extra/3.jpg"],
        &["leaf_train/1.jpg", "leaf_val/2.jpg"],
        &["train/1.jpg", "unlabeled/2.jpg"],
        &["images_part_1/1.jpg", "images_part_2/2.jpg"],
    ] {
        assert_names(open(flat), &["in no class", "`label`"]);
    }
    assert_eq!(open(&["images/1.jpg", "masks/1.jpg"]).unwrap().classes(), ["images"]);
}

#[test]
fn what_is_named_for_validation_is_never_trained_on() {
    // Each image is written as it should be read, or else is left out.
    for (read, left_out) in [
        ("a/1.jpg=a b/2.jpg=b | dev/a/3.jpg=a", ""),
        ("a/1.jpg=a b/2.jpg=b | my_val/b/3.jpg=b", ""),
        ("a/1.jpg=a b/2.jpg=b |", "test/3.jpg Eval/4.jpg unlabeled/5.jpg"),
        ("images/a/1.jpg=a images/b/2.jpg=b | holdout/a/3.jpg=a", ""),
        ("a/train/1.jpg=a b/train/2.jpg=b | a/val/3.jpg=a b/val/4.jpg=b", "a/test/5.jpg"),
        ("train/a/1.jpg=a train/b/2.jpg=b | train/val/a/3.jpg=a", ""),
        ("train/a/1.jpg=a train/b/2.jpg=b | train/b/test/3.jpg=b", ""),
        ("train/images/a/1.jpg=a train/images/b/2.jpg=b | eval/images/b/3.jpg=b", "extra/4.jpg"),
        ("train_1/a/1.jpg=a train_2/b/2.jpg=b | TestSet/a/3.jpg=a", ""),
        ("part1/a/1.jpg=a part2/b/2.jpg=b |", ""),
        ("a/train_1.jpg=a b/train_2.jpg=b | a/val_1.jpg=a", ""),
        ("a/1.jpg=a b/2.jpg=b |", "a/test.jpg"),
        ("zip/train/a/1.jpg=a zip/train/b/2.jpg=b |", "docs/figure.jpg"),
        ("bus/1.jpg=bus train/2.jpg=train | val/train/3.jpg=train", ""),
        ("train/control/1.jpg=control train/test/2.jpg=test | val/test/3.jpg=test", ""),
        ("train/fake/1.jpg=fake train/valid/2.jpg=valid |", ""),
        ("train/a/1.jpg=a train/b/2.jpg=b |", "train/unlabeled/3.jpg"),
        (
            "train/a/1.jpg=a train/b/2.jpg=b | val/a/3.jpg=a",
            "train_masks/a/1.jpg train_small/b/2.jpg val_masks/a/3.jpg",
        ),
        ("invalid/1.jpg=invalid valid/valid_1.jpg=valid valid/valid_2.jpg=valid |", ""),
    ] {
        let named = read.split(' ').filter_map(|sample| Some(sample.split_once('=')?.0));
        let paths: Vec<_> = named.chain(left_out.split_whitespace()).collect();
        let data = open(&paths).unwrap_or_else(|error| panic!("{paths:?}: {error}"));
        assert_eq!(parts(&data), read);
        let is_told = !data.skipped().is_empty() || !data.notes().is_empty();
        assert_eq!(is_told, !left_out.is_empty(), "{paths:?}");
    }
}

#[test]
fn version_1_finds_the_classes_that_its_runs_had() {
    for (paths, classes) in [
        (["train_images/1.jpg", "test_images/2.jpg"], ["test_images", "train_images"]),
        (["a/1.jpg", "dev/2.jpg"], ["a", "dev"]),
        (["seg_train/a/1.jpg", "seg_train/b/2.jpg"], ["a", "b"]),
    ] {
        let folder = tree(&paths);
        write(folder.path().join("labels.csv"), "file,label\n1.jpg,x\n2.jpg,y\n");
        assert_eq!(Dataset::open_as_version_1(folder.path(), 0).unwrap().classes(), classes);
    }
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
    let folder = tree(&["val/control/1.jpg", "val/test/2.jpg"]);
    assert_eq!(Dataset::open(folder.path().join("val"), 0).unwrap().classes(), ["control", "test"]);
    let data = open(&["designer/1.jpg", "dev/2.jpg"]).unwrap();
    assert!(data.skipped()[0].reason.contains("If it is a class"), "{:?}", data.skipped());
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

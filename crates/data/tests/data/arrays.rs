//! `.npz` and IDX files, whole and broken.

use std::fs;
use std::io::Write;

use shardwise_data::images::{Dataset, Size};
use shardwise_data::{Result, Split};

use crate::support::*;

fn open(files: &[(&str, &[u8])], name: &str) -> Result<Dataset> {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| write(folder.path().join(name), bytes));
    Dataset::open(folder.path().join(name), 0)
}

fn open_npz(bytes: &[u8]) -> Result<Dataset> {
    open(&[("data.npz", bytes)], "data.npz")
}

fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let sizes: Vec<_> = shape.iter().flat_map(|n| n.to_be_bytes()).collect();
    [&[0, 0, 8, shape.len() as u8][..], &sizes, data].concat()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_type_and_order_that_numpy_writes_gives_the_same_images() {
    let entries: Vec<_> = fs::read_dir(fixture("arrays")).unwrap().collect();
    assert_eq!(entries.len(), 10);
    for path in entries.into_iter().map(|entry| entry.unwrap().path()) {
        let data = Dataset::open(&path, 0).unwrap();
        let channels =
            if path.file_name().unwrap().to_str().unwrap().contains("grey") { 1 } else { 3 };
        assert_eq!((data.native_size(), data.channels()), (Some(Size::new(4, 5)), channels));
        assert_eq!(data.classes(), ["0", "1", "2", "3"], "the largest label is in y_test");
        let (train, validation) = (whole(&data, Split::Train), whole(&data, Split::Validation));
        let expected: Vec<_> = (0..2 * 4 * 5 * channels).map(|i| i as f32).collect();
        assert!(largest_difference(&train.images, &expected) < 1e-4, "{path:?}");
        assert_eq!((train.labels, validation.labels), (vec![2, 0], vec![3]));
        assert_eq!(data.sample_name(Split::Validation, 0), "x_test[0]");
    }
}

#[test]
fn a_bad_member_is_named_with_its_cause() {
    let (x, y) = (npy("|u1", &[2, 2, 2], &[0; 8]), npy("|u1", &[2], &[0, 1]));
    let bad_images = [
        (npy("|u1", &[2, 2, 2], &[0; 7]), "truncated"),
        (npy("|u1", &[3, 2, 2], &[0; 12]), "3 images, but y_train has 2 labels"),
        (npy("|u1", &[2, 4], &[0; 8]), "reshape"),
        (npy("|u1", &[0, 2, 2], &[]), "no samples"),
        (npy("|u1", &[1 << 40, 1 << 40, 2], &[]), "large"),
        (npy("|O", &[2], b"pickle"), "pickled"),
        (npy("<i4", &[2, 1, 1], &[0, 0, 0, 0, 0, 0, 1, 0]), "image 1 has a pixel of 65536"),
        (floats(&[2, 1, 1], &[0.0, f32::NAN]), "image 1 has a pixel of NaN"),
        (floats(&[2, 1, 1], &[f32::INFINITY, 0.0]), "image 0 has a pixel of inf"),
        (b"text".to_vec(), "header"),
    ];
    for (x, cause) in bad_images {
        let result = open_npz(&npz(&[("x_train", &x), ("y_train", &y)]));
        assert_names(result, &["data.npz", "x_train", cause]);
    }
    let bad_labels = [
        (npy("|i1", &[2], &[0, 255]), "sample 1 has the label -1"),
        (floats(&[2], &[0.5, 1.0]), "sample 0 has the label 0.5"),
        (floats(&[2], &[0.0, 4e9]), "label 4000000000"),
        (npy("|u1", &[2, 2], &[0, 1, 1, 0]), "one-hot"),
        (npy("<U1", &[2], b"a\0\0\0b\0\0\0"), "type <U1"),
    ];
    for (y, cause) in bad_labels {
        let result = open_npz(&npz(&[("x_train", &x), ("y_train", &y)]));
        assert_names(result, &["data.npz", "y_train", cause]);
    }
}

#[test]
fn a_bad_archive_is_named_with_its_cause() {
    let (x, y) = (npy("|u1", &[2, 2, 2], &[77; 8]), npy("|u1", &[2], &[0, 1]));
    let good = npz(&[("X_train", &x), ("y_train", &y)]);
    let fingerprint = open_npz(&good).unwrap().fingerprint();
    let other = npz(&[("x_train", &npy("|u1", &[2, 2, 2], &[78; 8])), ("y_train", &y)]);
    assert_ne!(open_npz(&other).unwrap().fingerprint(), fingerprint);

    let mut flipped = good.clone();
    flipped[good.windows(8).position(|pixels| pixels == [77; 8]).unwrap()] = 0;
    let wide = npy("|u1", &[2, 1, 4], &[0; 8]);
    let cases = [
        (vec![], "empty"),
        (good[..good.len() / 2].to_vec(), "truncated"),
        (flipped, "checksum"),
        (x.clone(), "single array"),
        (b"a,b\n1,2\n".to_vec(), "not an .npz"),
        (npz(&[("x_train", &x)]), "no y_train"),
        (npz(&[("arr_0", &x), ("arr_1", &y)]), "`arr_0`, `arr_1`"),
        (npz(&[("x_train", &x), ("y_train", &y), ("x_test", &x)]), "no y_test"),
        (npz(&[("x_train", &x), ("y_train", &y), ("x_test", &wide), ("y_test", &y)]), "1x4x1"),
    ];
    for (bytes, cause) in cases {
        assert_names(open_npz(&bytes), &["data.npz", cause]);
    }
}

#[test]
fn validation_arrays_are_found_under_their_other_names() {
    let (x, y) = (npy("|u1", &[2, 1, 1], &[1, 2]), npy("|u1", &[2], &[0, 1]));
    let (v, w) = (npy("|u1", &[1, 1, 1], &[3]), npy("|u1", &[1, 1], &[1]));
    for [a, b, c, d] in [
        ["x_train", "y_train", "x_val", "y_val"],
        ["X_train", "Y_train", "X_valid", "Y_valid"],
        ["train_images", "train_labels", "val_images", "val_labels"],
        ["trainX", "trainY", "devX", "devY"],
        ["xtrain", "ytrain", "xtest", "ytest"],
        ["images", "labels", "eval_data", "eval_targets"],
    ] {
        let data = open_npz(&npz(&[(a, &x), (b, &y), (c, &v), (d, &w)])).unwrap();
        assert_eq!(whole(&data, Split::Train).labels, [0, 1]);
        assert_eq!(data.sample_name(Split::Validation, 0), format!("{c}[0]"));
        assert!(!data.is_held_out() && data.notes().is_empty());
    }

    let train = [("x_train", &x[..]), ("y_train", &y)];
    let with = |more: &[(&str, &[u8])]| open_npz(&npz(&[&train[..], more].concat()));
    let data = with(&[("x_test", &x), ("y_test", &y), ("x_val", &v), ("y_val", &w)]).unwrap();
    assert_eq!(data.sample_name(Split::Validation, 0), "x_val[0]");
    assert!(data.notes()[0].contains("not used: `x_test`, `y_test`"));
    assert_names(with(&[("val_scans", &v), ("val_grades", &w)]), &["val_scans", "x_val"]);
    assert_names(with(&[("x_dev", &v)]), &["x_dev but no y_dev"]);
    assert!(with(&[("max_val", &w)]).unwrap().is_held_out());
}

#[test]
fn idx_files_for_validation_come_before_those_for_testing() {
    let folder = tempfile::tempdir().unwrap();
    for (part, label) in [("train", 0), ("t10k", 1), ("valid", 2)] {
        write(folder.path().join(format!("{part}-images-idx3-ubyte")), idx(&[1, 1, 1], &[9]));
        write(folder.path().join(format!("{part}-labels-idx1-ubyte")), idx(&[1], &[label]));
    }
    assert_eq!(Dataset::open(folder.path(), 0).unwrap().label(Split::Validation, 0), 2);
    assert_eq!(
        Dataset::open_as_version_1(folder.path(), 0).unwrap().label(Split::Validation, 0),
        1
    );
}

#[test]
fn version_1_knows_only_the_arrays_of_keras() {
    let folder = tempfile::tempdir().unwrap();
    let (x, y) = (npy("|u1", &[2, 1, 1], &[1, 2]), npy("|u1", &[2], &[0, 1]));
    let path = folder.path().join("data.npz");
    write(&path, npz(&[("x_train", &x), ("y_train", &y), ("x_val", &x), ("y_val", &y)]));
    let data = Dataset::open_as_version_1(&path, 0).unwrap();
    assert!(data.is_held_out() && data.len(Split::Train) == 1);
}

#[test]
fn a_damaged_archive_is_refused_or_gives_the_same_data() {
    for name in ["arrays/bytes-last.npz", "arrays/bytes-first.npz"] {
        let good = fs::read(fixture(name)).unwrap();
        let expected = whole(&open_npz(&good).unwrap(), Split::Train);
        for place in (0..good.len()).step_by(3) {
            let mut bytes = good.clone();
            bytes[place] ^= 0x55;
            match open_npz(&bytes) {
                Ok(data) => assert_eq!(whole(&data, Split::Train), expected, "byte {place}"),
                Err(error) => assert!(error.to_string().contains("data.npz")),
            }
        }
    }
}

#[test]
fn idx_files_open_under_their_usual_names() {
    let (x, y) = (idx(&[1, 2, 3], &[0, 1, 2, 3, 4, 5]), idx(&[1], &[4]));
    let files = [
        ("train-images-idx3-ubyte.gz", &gzip(&x)[..]),
        ("train-labels.idx1-ubyte", &y),
        ("t10k-images.idx3-ubyte", &x),
        ("t10k-labels-idx1-ubyte.gz", &y),
    ];
    for name in ["", "t10k-images.idx3-ubyte"] {
        let data = open(&files, name).unwrap();
        assert_eq!((data.classes().len(), data.native_size()), (5, Some(Size::new(2, 3))));
        for split in [Split::Train, Split::Validation] {
            let batch = whole(&data, split);
            assert!(largest_difference(&batch.images, &[0., 1., 2., 3., 4., 5.]) < 1e-4);
            assert_eq!(batch.labels, [4]);
        }
    }

    let emnist = [
        ("gzip/emnist-digits-test-images-idx3-ubyte", &x[..]),
        ("gzip/emnist-digits-test-labels-idx1-ubyte", &y),
        ("gzip/emnist-letters-test-images-idx3-ubyte", &x),
    ];
    assert_names(open(&emnist, ""), &["`emnist-digits`, `emnist-letters`"]);
    let upright = whole(&open(&emnist, emnist[0].0).unwrap(), Split::Validation);
    assert!(largest_difference(&upright.images, &[0., 3., 1., 4., 2., 5.]) < 1e-4);
}

#[test]
fn a_bad_idx_file_is_named_with_its_cause() {
    let (images, labels) = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte");
    let (x, y) = (idx(&[2, 2, 2], &[9; 8]), idx(&[2], &[0, 1]));
    let zipped = gzip(&x);
    let cases = [
        (vec![], "empty"),
        (x[..6].to_vec(), "header is truncated"),
        (x[..20].to_vec(), "needs 8 bytes, but there are 4"),
        ([&x[..], &[0]].concat(), "more data"),
        (zipped[..zipped.len() - 3].to_vec(), "truncated"),
        (gzip(&idx(&[1 << 30, 1 << 10, 1 << 10], &[0; 8])), "truncated"),
        (idx(&[u32::MAX; 3], &[]), "impossibly large"),
        (idx(&[1, 2, 2], &[0; 4]), "has 1 images, but train-labels-idx1-ubyte has 2"),
        (b"<html>".to_vec(), "not an IDX file"),
        (y.clone(), "shape [2]"),
    ];
    for (x, cause) in cases {
        assert_names(open(&[(images, &x), (labels, &y)], ""), &[images, cause]);
    }
    assert_names(open(&[(images, &x)], ""), &[images, "labels is missing"]);
    let two_sets = [(&format!("a/{images}")[..], &x[..]), (&format!("b/{images}"), &x)];
    assert_names(open(&two_sets, ""), &["name the folder of one"]);
}

#[test]
fn a_seeded_tenth_of_every_class_is_held_out() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("data.npz");
    let labels: Vec<u8> = (0..100).map(|i| u8::from(i >= 70)).collect();
    let x = npy("|u1", &[100, 1, 1], &Vec::from_iter(0..100));
    write(&path, npz(&[("x_train", &x), ("y_train", &npy("|u1", &[100], &labels))]));

    let [data, same, other] = [1, 1, 2].map(|seed| Dataset::open(&path, seed).unwrap());
    let (train, held) = (whole(&data, Split::Train), whole(&data, Split::Validation));
    assert_eq!(held.labels, [0, 0, 0, 0, 0, 0, 0, 1, 1, 1]);
    assert!(train.images.is_sorted());
    let mut all: Vec<_> =
        train.images.iter().chain(&held.images).map(|v| v.round() as u8).collect();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..100));
    assert_eq!(held, whole(&same, Split::Validation));
    assert_ne!(held, whole(&other, Split::Validation));
    assert_ne!(data.fingerprint(), other.fingerprint());

    let named = data.clone().with_classes(&["no", "yes"].map(String::from)).unwrap();
    assert_eq!(whole(&named, Split::Validation), held);
    assert_names(data.with_classes(&["no".into()]), &["labels reach 1", "has 1 classes"]);
}

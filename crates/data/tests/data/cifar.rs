//! The binary files of CIFAR-10 and CIFAR-100.

use shardwise_data::Split;
use shardwise_data::images::{Dataset, is_cifar};

use crate::support::*;

/// Each image is red 1, green 2 and blue 3, but for a red 9 in its first row's second pixel.
fn records(labels: &[&[u8]]) -> Vec<u8> {
    let mut planes = [[1; 1024], [2; 1024], [3; 1024]].concat();
    planes[1] = 9;
    labels.iter().flat_map(|labels| [labels, &planes[..]].concat()).collect()
}

#[test]
fn cifar_10_opens_by_its_folder_its_parent_or_a_file() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("cifar-10-batches-bin");
    write(folder.join("batches.meta.txt"), "\u{feff}ship\r\ncat \r\ndog\r\n\r\n");
    write(folder.join("data_batch_1.bin"), records(&[&[2], &[0]]));
    write(folder.join("data_batch_3.bin"), records(&[&[1]]));
    write(folder.join("test_batch.bin"), records(&[&[0]]));
    write(parent.path().join("cifar-10-batches-py/data_batch_1"), b"\x80\x02}");
    for path in [parent.path(), &folder, &folder.join("test_batch.bin")] {
        let data = Dataset::open(path, 0).unwrap();
        let train = "data_batch_1.bin[0]=dog data_batch_1.bin[1]=ship data_batch_3.bin[0]=cat";
        assert_eq!(parts(&data), format!("{train} | test_batch.bin[0]=ship"));
        assert!(data.notes()[0].contains("data_batch_2.bin"));
        let last = &whole(&data, Split::Train).images[2 * 3072..][..6];
        assert!(largest_difference(last, &[1.0, 2.0, 3.0, 9.0, 2.0, 3.0]) < 1e-3);
    }

    let relabelled = |classes: [&str; 3]| {
        let data = Dataset::open(&folder, 0)?.with_classes(&classes.map(String::from))?;
        Ok(data.label(Split::Train, 0))
    };
    assert_eq!(relabelled(["cat", "dog", "ship"]).unwrap(), 1);
    assert_eq!(relabelled(["0", "1", "2"]).unwrap(), 2);
    assert_names(relabelled(["cat", "dog", "bee"]), &["does not know", "ship"]);
}

#[test]
fn cifar_100_has_its_fine_labels_and_is_told_from_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    write(path("train.bin"), [60, 0].repeat(1537));
    assert!(!is_cifar(folder.path()));
    write(path("train.bin"), records(&[&[19, 1], &[4, 0]]));
    write(path("test.bin"), records(&[&[7, 1]]));
    let opened = || parts(&Dataset::open(folder.path(), 0).unwrap());
    assert_eq!(opened(), "train.bin[0]=1 train.bin[1]=0 | test.bin[0]=1");
    write(path("fine_label_names.txt"), "apple\nbear\n");
    assert_eq!(opened(), "train.bin[0]=bear train.bin[1]=apple | test.bin[0]=bear");
}

#[test]
fn damage_and_pickles_are_named() {
    let (whole, names) = (records(&[&[0], &[2]]), "batches.meta.txt");
    for (files, expected) in [
        (&[("data_batch_1.bin", &whole[..4000])][..], &["data_batch_1.bin", "truncated"][..]),
        (&[("data_batch_1.bin", &whole), (names, b"a\nb")], &["image 1 has the label 2", names]),
        (&[("data_batch_1.bin", &whole), (names, b"a\nb\na")], &[names, "`a` twice"]),
        (&[("a/test_batch.bin", &whole), ("b/test_batch.bin", &whole)], &["two sets"]),
        (&[("py/data_batch_1", b"\x80\x02}")], &["data_batch_1", "pickle", "cifar-10-binary"]),
        (&[("train", b"\x80\x02}"), ("meta", b"\x80")], &["pickle", "cifar-100-binary"]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, bytes)| write(folder.path().join(name), bytes));
        assert_names(Dataset::open(folder.path(), 0), expected);
    }
}

//! CIFAR's files, and TIFFs.

use std::fs;
use std::path::Path;

use shardwise::data::images::{Preprocessing, Size};

use super::arrays::read_dataset;
use super::{BETWEEN, Target, naming, split_part, write};

pub const CIFAR: Target = Target { name: "cifar", seeds: cifar_sets, read: read_cifar };
pub const TIFF: Target = Target { name: "tiff", seeds: tiff_files, read: read_tiff };

const IMAGE_BYTES: usize = 3 * 32 * 32;
/// A few bytes may rightly be a huge image, which would only be slow.
const MOST_BYTES: u64 = 4 << 20;

/// The edition, the names of the classes, a training file and perhaps a test file.
fn cifar_sets() -> Vec<Vec<u8>> {
    let sets: [&[&[u8]]; 3] = [
        &[b"", b"ant\r\nbee\n\n", b"\x01I", b"\0I"],
        &[b"", b"", b"\x09I"],
        &[b"100", b"a\nb", b"\x13\x01I"],
    ];
    sets.map(|parts| parts.join(&BETWEEN[..])).into()
}

/// An `I` stands for an image, as hardly one would fit in an input. Only the first few do.
fn with_images(bytes: &[u8]) -> Vec<u8> {
    Vec::from_iter(bytes.splitn(4, |&it| it == b'I')).join(&[7; IMAGE_BYTES][..])
}

fn read_cifar(bytes: &[u8], folder: &Path) -> Result<(), String> {
    let editions = [
        ["batches.meta.txt", "data_batch_1.bin", "test_batch.bin"],
        ["fine_label_names.txt", "train.bin", "test.bin"],
    ];
    editions.as_flattened().iter().for_each(|name| drop(fs::remove_file(folder.join(name))));
    let (edition, mut rest) = split_part(bytes);
    for name in editions[usize::from(!edition.is_empty())] {
        let Some((file, others)) = rest.map(split_part) else { break };
        rest = others;
        if name.ends_with(".bin") {
            write(folder, name, &with_images(file));
        } else if !file.is_empty() {
            write(folder, name, file);
        }
    }
    read_dataset(folder)
}

fn tiff_files() -> Vec<Vec<u8>> {
    macro_rules! fixtures {
        ($($name:literal),*) => {
            vec![$(include_bytes!(concat!("../../../../crates/data/tests/fixtures/images/", $name)).into()),*]
        };
    }
    let mut files: Vec<Vec<u8>> = fixtures![
        "palette.tif",
        "grey-alpha.tif",
        "ycbcr.tif",
        "cmyk.tif",
        "big.tif",
        "turned-6.tif",
        "one-bit.tif",
        "lzw.tif"
    ];
    // Big-endian tiles, with reversed bits: of 12 bits, of signed integers and of floats.
    for [bits, number] in [[12, 1], [16, 2], [32, 3]] {
        let tags =
            [(256, 3), (257, 2), (258, bits), (262, 0), (266, 2), (277, 1), (284, 1), (317, 1)];
        let tiles = [(322, 4), (323, 4), (324, 8), (325, 2 * bits), (339, number)];
        let entries = tags.into_iter().chain(tiles).flat_map(|(tag, it)| [tag, 3, 0, 1, it, 0]);
        let directory = [13].into_iter().chain(entries).chain([0, 0]).flat_map(u16::to_be_bytes);
        files.push([&b"MM\0*\0\0\0\x48"[..], &[0x3c; 64], &Vec::from_iter(directory)].concat());
    }
    files
}

fn read_tiff(bytes: &[u8], folder: &Path) -> Result<(), String> {
    let path = write(folder, "image.tif", bytes);
    let preprocessing = Preprocessing::new(Size::square(3), vec![0.0; 3], vec![1.0; 3]);
    let is_tiff = bytes.starts_with(b"II") || bytes.starts_with(b"MM");
    if !is_tiff || preprocessing.loading_bytes(&path) > MOST_BYTES {
        return Err("it is passed over".into());
    }
    let image = preprocessing.load(&path).map_err(|error| naming(&path, error));
    // That is what a caught panic becomes.
    assert!(!image.as_ref().is_err_and(|it| it.contains("the decoder failed")));
    assert!(image?.iter().all(|value| value.is_finite()));
    Ok(())
}

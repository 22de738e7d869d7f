//! Arrays of images, in IDX files and in NumPy's.

use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::write::GzEncoder;
use shardwise::data::Split;
use shardwise::data::images::{Dataset, Preprocessing, Size};

use super::{BETWEEN, Target, naming, split_part, write};

pub const IDX: Target = Target { name: "idx", seeds: idx_sets, read: read_idx };
pub const NUMPY: Target = Target { name: "numpy", seeds: numpy_files, read: read_numpy };

const SIZE: Size = Size::square(3);

fn idx_sets() -> Vec<Vec<u8>> {
    let idx = |kind: u8, shape: &[u32], data: &[u8]| {
        let sizes: Vec<_> = shape.iter().flat_map(|size| size.to_be_bytes()).collect();
        [&[0, 0, kind, shape.len() as u8], &sizes[..], data].concat()
    };
    let gzip = |bytes: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
    };
    let (images, labels) = (idx(0x08, &[2, 2, 3], &[7; 12]), idx(0x08, &[2], &[0, 1]));
    let floats = idx(0x0d, &[1, 3, 1, 2], &0.5f32.to_be_bytes().repeat(6));
    let sets = [
        vec![gzip(&images), gzip(&labels)],
        vec![floats, idx(0x0c, &[1, 1], &[0, 0, 0, 2])],
        vec![images, labels, idx(0x0b, &[1, 2, 3], &[0, 9].repeat(6)), idx(0x09, &[1], &[3])],
    ];
    sets.map(|files| files.join(&BETWEEN[..])).into()
}

fn read_idx(bytes: &[u8], folder: &Path) -> Result<(), String> {
    let mut rest = Some(bytes);
    for name in ["train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1"] {
        let name = format!("{name}-ubyte");
        match rest.map(split_part) {
            Some((file, others)) => (_, rest) = (write(folder, &name, file), others),
            None => drop(fs::remove_file(folder.join(name))),
        }
    }
    read_dataset(folder)
}

fn numpy_files() -> Vec<Vec<u8>> {
    let npy = |version: &[u8], header: &str, data: &[u8]| {
        let length = &(header.len() as u32).to_le_bytes()[..if version[0] == 1 { 2 } else { 4 }];
        [b"\x93NUMPY", version, length, header.as_bytes(), data].concat()
    };
    let bytes = "{'descr': '|u1', 'fortran_order': False, 'shape': (2, 2, 3), }\n";
    let floats = "{'descr': '>f2', 'fortran_order': True, 'shape': (1, 3, 2, 2)}  \n";
    vec![
        npy(&[1, 0], bytes, &[7; 12]),
        npy(&[2, 0], floats, &[0x38, 0].repeat(12)),
        include_bytes!("../../../../crates/data/tests/fixtures/arrays/bytes-last.npz").into(),
        include_bytes!("../../../../crates/data/tests/fixtures/arrays/bytes-first.npz").into(),
    ]
}

/// An archive's checksums guard its members from mutation, so arrays also come on their own.
fn read_numpy(bytes: &[u8], folder: &Path) -> Result<(), String> {
    let path = write(folder, "arrays", bytes);
    if bytes.starts_with(b"PK") {
        return read_dataset(&path);
    }
    let preprocessing = Preprocessing::new(SIZE, vec![0.0; 3], vec![1.0; 3]);
    for image in preprocessing.load_array(&path).map_err(|error| naming(&path, error))? {
        assert_eq!(image.len(), preprocessing.image_len());
    }
    Ok(())
}

pub fn read_dataset(path: &Path) -> Result<(), String> {
    let data = Dataset::open(path, 0).map_err(|error| naming(path, error))?;
    for split in [Split::Train, Split::Validation] {
        let mut labels = (0..data.len(split)).map(|index| data.label(split, index));
        assert!(labels.all(|label| (label as usize) < data.classes().len()));
    }
    // This reads the pixels.
    let found = data.preprocessing(SIZE, data.channels()).map_err(|error| naming(path, error))?;
    assert!(found.mean.iter().chain(&found.std).all(|value| value.is_finite()), "{found:?}");
    Ok(())
}

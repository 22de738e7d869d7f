//! Writers of data files, and shortcuts for reading them back.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use shardwise_data::images::{Augmentation, Batch, Dataset, Loader, Preprocessing, Size};
use shardwise_data::{LoaderOptions, Split};
use zip::write::SimpleFileOptions;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

pub fn npy(descr: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let shape: String = shape.iter().map(|n| format!("{n},")).collect();
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape})}}\n");
    [&b"\x93NUMPY\x01\0"[..], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data]
        .concat()
}

pub fn floats(shape: &[usize], values: &[f32]) -> Vec<u8> {
    npy("<f4", shape, &values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>())
}

pub fn npz(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (name, bytes) in members {
        zip.start_file(format!("{name}.npy"), stored).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

/// A data set with the same array of images in both parts, all of class 0.
pub fn dataset_of(images: &[u8], count: usize) -> (tempfile::TempDir, Dataset) {
    let folder = tempfile::tempdir().unwrap();
    let (path, labels) = (folder.path().join("data.npz"), npy("|u1", &[count], &vec![0; count]));
    let members =
        [("x_train", images), ("y_train", &labels), ("x_test", images), ("y_test", &labels)];
    write(&path, npz(&members));
    (folder, Dataset::open(path, 0).unwrap())
}

/// A preprocessing that gives bytes their own values.
pub fn plain(size: Size, channels: usize) -> Preprocessing {
    Preprocessing::new(size, vec![0.0; channels], vec![1.0 / 255.0; channels])
}

pub fn batches(
    data: &Dataset,
    preprocessing: &Preprocessing,
    augmentation: Augmentation,
    options: &LoaderOptions,
) -> Vec<Batch> {
    let mut loader = Loader::new(data, preprocessing, augmentation, options).unwrap();
    std::iter::from_fn(|| loader.next_batch().unwrap().cloned()).collect()
}

/// A whole part in file order, at its own size.
pub fn whole(data: &Dataset, split: Split) -> Batch {
    let mut options = LoaderOptions::validation(usize::MAX);
    options.split = split;
    let preprocessing = plain(data.suggested_size(), data.channels());
    batches(data, &preprocessing, Augmentation::None, &options).remove(0)
}

pub fn largest_difference(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[track_caller]
pub fn assert_names<T: std::fmt::Debug>(result: shardwise_data::Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not in: {message}");
}

/// A folder with an image at each of `paths`.
pub fn tree(paths: &[impl AsRef<Path>]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let image = fs::read(fixture("images/rgb.jpg")).unwrap();
    paths.iter().for_each(|path| write(folder.path().join(path), &image));
    folder
}

/// Each sample as `name=class`.
pub fn samples(data: &Dataset, split: Split) -> Vec<String> {
    let class = |i| &data.classes()[data.label(split, i) as usize];
    (0..data.len(split)).map(|i| format!("{}={}", data.sample_name(split, i), class(i))).collect()
}

/// The samples of the training part and of the data's own validation part, as `A B | C`.
pub fn parts(data: &Dataset) -> String {
    let [mut train, mut validation] = [Split::Train, Split::Validation].map(|it| samples(data, it));
    if data.is_held_out() {
        train.append(&mut validation);
    }
    train.sort();
    format!("{} | {}", train.join(" "), validation.join(" ")).trim().to_owned()
}

/// A TIFF of these strips, or tiles if `tags` give their width. By default it is one grey byte.
pub fn tiff(tags: &[(u16, u16)], chunks: &[&[u8]]) -> Vec<u8> {
    let usual = [(256, 1), (257, 1), (258, 8), (262, 1)];
    let mut all: BTreeMap<_, _> = usual.iter().chain(tags).map(|it| (it.0, vec![it.1])).collect();
    let [starts, lengths] = if all.contains_key(&322) { [324, 325] } else { [273, 279] };
    let mut data = Vec::new();
    for chunk in chunks {
        all.entry(starts).or_default().push(8 + data.len() as u16);
        all.entry(lengths).or_default().push(chunk.len() as u16);
        data.extend_from_slice(chunk);
    }
    let mut directory = vec![all.len() as u16];
    for (tag, values) in all {
        let value = if let [one] = values[..] { one } else { 8 + data.len() as u16 };
        let second = if let [_, second] = values[..] { Some(second) } else { None };
        let first = second.map_or(value, |_| values[0]);
        directory.extend([tag, 3, values.len() as u16, 0, first, second.unwrap_or(0)]);
        data.extend(values.into_iter().flat_map(u16::to_le_bytes));
    }
    let directory = Vec::from_iter(directory.into_iter().chain([0, 0]).flat_map(u16::to_le_bytes));
    [&b"II*\0"[..], &(8 + data.len() as u32).to_le_bytes(), &data, &directory].concat()
}

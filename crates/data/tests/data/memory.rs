//! Data in memory is the same data as in a file, and is read where it lies.

use std::sync::Arc;

use shardwise_data::images::Dataset;
use shardwise_data::tables::{Frame, Series, Table, TaskKind};
use shardwise_data::text::Corpus;
use shardwise_data::{Array, Element, InMemory, Split};

use crate::support::{assert_names, floats, npy, npz, whole, write};

fn images(x: Array) -> InMemory {
    let labels = Array::new(vec![0i64, 1, 2, 1], &[4]).unwrap();
    InMemory::Images { train: (x.clone(), labels.clone()), validation: Some((x, labels)) }
}

fn view(values: &[f32], shape: &[usize], strides: &[usize]) -> Array {
    let bytes = Vec::from_iter(values.iter().flat_map(|it| it.to_ne_bytes()));
    Array::strided(bytes, Element::F32, shape, strides).unwrap()
}

#[test]
fn any_view_of_images_is_the_file_of_its_copy() {
    let (folder, shape) = (tempfile::tempdir().unwrap(), [4, 5, 6, 3]);
    let values = Vec::from_iter((0..2000).map(|it| it as f32));
    for strides in [[90, 18, 3, 1], [90, 6, 1, 30], [400, 32, 4, 1], [3, 72, 12, 1]] {
        let offset = |k: usize| {
            let place = [k / 90, k / 18 % 5, k / 3 % 6, k % 3];
            place.iter().zip(strides).map(|(at, stride)| at * stride).sum::<usize>()
        };
        let x = floats(&shape, &Vec::from_iter((0..360).map(|k| values[offset(k)])));
        let (path, y) = (folder.path().join("copy.npz"), npy("|u1", &[4], &[0, 1, 2, 1]));
        write(&path, npz(&[("x_train", &x), ("y_train", &y), ("x_val", &x), ("y_val", &y)]));
        let file = Dataset::open(&path, 0).unwrap();
        let memory = Dataset::open(&images(view(&values, &shape, &strides)), 0).unwrap();
        assert_eq!(memory.fingerprint(), file.fingerprint(), "{strides:?}");
        assert_eq!(whole(&memory, Split::Train).images, whole(&file, Split::Train).images);

        let mut spoilt = values.clone();
        spoilt[offset(2 * 90 + 40)] = f32::NAN;
        let opened = Dataset::open(&images(view(&spoilt, &shape, &strides)), 0);
        assert_names(opened, &["the data in memory: x: image 2 has a pixel of NaN"]);
    }
}

#[test]
fn an_array_shares_its_values_and_stays_within_them() {
    let values: Arc<[u8]> = vec![7; 4 * 9].into();
    let data = images(Array::new(values.clone(), &[4, 3, 3]).unwrap());
    let dataset = Dataset::open(&data, 0).unwrap();
    drop(data);
    assert_eq!(Arc::strong_count(&values), 2);
    drop(dataset);
    assert_eq!(Arc::strong_count(&values), 1);

    assert_names(Array::new(values.clone(), &[4, 10]), &["36 values", "[4, 10]"]);
    for strides in [&[10, 1][..], &[9, 0], &[9], &[usize::MAX, 1]] {
        assert_names(Array::strided(values.clone(), Element::U8, &[4, 9], strides), &["strides"]);
    }
}

#[test]
fn tokens_of_any_type_are_those_of_a_file() {
    let tokens = || (0..40_000u32).map(|it| it * it % 251);
    let (folder, header) = (tempfile::tempdir().unwrap(), [20_240_801, 7, 40_000]);
    let words = header.into_iter().chain([0; 253]).chain(tokens());
    let path = folder.path().join("tokens.bin");
    write(&path, Vec::from_iter(words.flat_map(u32::to_le_bytes)));
    let file = Corpus::open(&path, 256, None).unwrap();
    let spaced = Vec::from_iter(tokens().flat_map(|it| [it as u8, 255]));
    for array in [
        Array::new(Vec::from_iter(tokens().map(|it| it as u8)), &[40_000]),
        Array::new(Vec::from_iter(tokens().map(i64::from)), &[40_000]),
        Array::strided(spaced, Element::U8, &[40_000], &[2]),
    ] {
        let corpus = Corpus::open(&InMemory::Tokens(array.unwrap()), 256, None).unwrap();
        assert_eq!(corpus.fingerprint(), file.fingerprint());
        let mut read = [0; 3];
        corpus.read(Split::Train, 20, &mut read).unwrap();
        assert_eq!(read, [149, 190, 233]);
    }
    for token in [-1, 1i64 << 32] {
        let data = InMemory::Tokens(Array::new(vec![1, token], &[2]).unwrap());
        assert_names(Corpus::open(&data, 256, None), &[&format!("token {token} at position 1")]);
        assert_names(Table::open(&data, None), &["holds tokens, and the model takes a table"]);
    }
}

fn numbers(values: impl IntoIterator<Item = f64>) -> Series {
    let values = Vec::from_iter(values);
    let len = values.len();
    Series::Numbers(Array::new(values, &[len]).unwrap())
}

#[test]
fn a_frame_is_the_table_of_its_file() {
    let (rows, kind) = (|| (1..=30).map(f64::from), |id: f64| ["ant", "", "bee"][id as usize % 3]);
    let lines = rows().map(|id| format!("{id},{},{},{}\n", id.sin(), id.cos(), kind(id)));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rows.csv");
    write(&path, format!("Id,a,b,kind\n{}", String::from_iter(lines)));
    let (a, b) = (numbers(rows().map(f64::sin)), numbers(rows().map(f64::cos)));
    let kinds = Series::Texts(rows().map(|id| kind(id).into()).collect());
    let columns = [("Id", numbers(rows())), ("a", a.clone()), ("b", b.clone()), ("kind", kinds)];
    let table = Table::open(&InMemory::Table(Frame::new(columns).unwrap()), None).unwrap();
    let file = Table::open(&path, None).unwrap();
    assert_eq!((table.schema(), table.fingerprint()), (file.schema(), file.fingerprint()));
    assert!(table.notes()[0].contains("the first is row 0"), "{:?}", table.notes());

    let inputs = |frame: Result<Frame, _>| {
        let read = Table::open_inputs(&InMemory::Table(frame?), file.schema())?;
        Ok(read.inputs(1).to_vec())
    };
    let (sin, cos) = 2f64.sin_cos();
    assert_eq!(inputs(Frame::new([("B", b.clone()), ("a", a.clone())])).unwrap(), [sin, cos]);
    assert_eq!(inputs(Frame::unnamed([b.clone(), a.clone()])).unwrap(), [cos, sin]);
    let matrix = Array::new(vec![1f32, 2.0, 3.0, 4.0], &[2, 2]).unwrap();
    assert_eq!(inputs(Frame::of_rows(&matrix)).unwrap(), [3.0, 4.0]);
    assert_names(inputs(Frame::new([("a", a.clone()), ("c", b)])), &["takes a column `b`"]);
    let gap = numbers(rows().map(|id| (6.5 - id).sqrt()));
    let gaps = InMemory::Table(Frame::unnamed([a.clone(), gap]).unwrap());
    assert!(Table::open_inputs(&gaps, file.schema()).unwrap().inputs(6)[1].is_nan());
    assert_names(Frame::unnamed([a.clone(), numbers([1.0])]), &["`x1` has the shape [1]"]);

    let codes = numbers(rows().map(|id| id % 15.0));
    let frame = Frame::unnamed([a]).unwrap().with_target("y", codes, Some(TaskKind::Classify));
    let data = InMemory::Table(frame.unwrap());
    assert_eq!(Table::open(&data, None).unwrap().schema().classes.len(), 15);
    assert_names(Table::open(&data, Some("x0")), &["given apart"]);
}

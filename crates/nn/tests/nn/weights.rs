use std::collections::{BTreeMap, HashMap};
use std::{fs, io};

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use shardwise_nn::{Parameter, WeightError, WeightFile, write_weights};

use crate::{assert_close, assert_mentions, fixture_path, small_net_parameters};

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;
type States = HashMap<String, Vec<f32>>;

fn pytorchs_bytes() -> Vec<u8> {
    fs::read(fixture_path("small_net.safetensors")).unwrap()
}

fn parse(bytes: &[u8]) -> Tensors {
    let tensors = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, t)| (name, (t.dtype(), t.shape().into(), t.data().into()))).collect()
}

/// PyTorch's file after `edit`, written by the safetensors crate.
fn edited(edit: impl FnOnce(&mut Tensors)) -> Vec<u8> {
    let mut tensors = parse(&pytorchs_bytes());
    edit(&mut tensors);
    let views = tensors.iter().map(|(name, (dtype, shape, data))| {
        (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

fn load(bytes: &[u8], skipped: Option<&str>) -> Result<States, WeightError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("given.safetensors");
    fs::write(&path, bytes).unwrap();
    let (file, parameters) = (WeightFile::open(path)?, small_net_parameters());
    file.check(&parameters, skipped)?;
    let kept = parameters.iter().filter(|p| skipped.is_none_or(|layer| !p.is_in(layer)));
    kept.map(|parameter| Ok((parameter.name.clone(), file.read(parameter)?))).collect()
}

fn save(parameters: &[Parameter], states: &States) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write_weights(&mut bytes, parameters, |name| states.get(name).map(Vec::as_slice))?;
    Ok(bytes)
}

#[test]
fn what_pytorch_saved_is_written_back_unchanged() {
    let states = load(&pytorchs_bytes(), None).unwrap();
    let bytes = save(&small_net_parameters(), &states).unwrap();
    assert_eq!(parse(&bytes), parse(&pytorchs_bytes()));
    assert_eq!(bytes, save(&small_net_parameters(), &states).unwrap());
    let (length, header) = SafeTensors::read_metadata(&bytes).unwrap();
    assert_eq!(header.metadata().as_ref().unwrap()["shardwise_format"], "1");
    assert_eq!((length + header.info("bn.num_batches_tracked").unwrap().data_offsets.0) % 8, 0);
}

#[test]
fn counters_are_saved_as_integers() {
    let mut states = load(&pytorchs_bytes(), None).unwrap();
    states.insert("bn.num_batches_tracked".into(), vec![70_001.0]);
    let bytes = save(&small_net_parameters(), &states).unwrap();
    let expected = (Dtype::I64, Vec::new(), 70_001i64.to_le_bytes().to_vec());
    assert_eq!(parse(&bytes)["bn.num_batches_tracked"], expected);
    assert_eq!(load(&bytes, None).unwrap(), states);
}

#[test]
fn other_real_types_are_converted() {
    type Encode = fn(f32) -> Vec<u8>;
    let cases: [(Dtype, Encode, f32); 3] = [
        (Dtype::F16, |value| f16::from_f32(value).to_le_bytes().into(), 2e-4),
        (Dtype::BF16, |value| bf16::from_f32(value).to_le_bytes().into(), 2e-3),
        (Dtype::F64, |value| f64::from(value).to_le_bytes().into(), 0.0),
    ];
    let exact = load(&pytorchs_bytes(), None).unwrap();
    for (narrow, encode, tolerance) in cases {
        let bytes = edited(|tensors| {
            for (dtype, _, data) in tensors.values_mut().filter(|tensor| tensor.0 == Dtype::F32) {
                let values = data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
                (*dtype, *data) = (narrow, values.flat_map(encode).collect());
            }
        });
        for (name, values) in load(&bytes, None).unwrap() {
            assert_close(&name, &values, &exact[&name], tolerance);
        }
    }
}

#[test]
fn wrapped_models_and_missing_counters_load_as_clean_files_do() {
    let clean = load(&pytorchs_bytes(), None);
    for wrapper in ["module.", "_orig_mod.", "_orig_mod.module."] {
        let wrap = |(name, tensor)| (format!("{wrapper}{name}"), tensor);
        let bytes = edited(|tensors| *tensors = tensors.clone().into_iter().map(wrap).collect());
        assert_eq!(load(&bytes, None), clean);
    }
    assert_eq!(load(&edited(|t| drop(t.remove("bn.num_batches_tracked"))), None), clean);
}

#[test]
fn a_skipped_head_may_differ_in_any_way() {
    let bytes = edited(|tensors| {
        tensors.get_mut("fc.weight").unwrap().1 = vec![1, 24];
        let bias = tensors.remove("fc.bias").unwrap();
        tensors.insert("fc.1.bias".into(), bias);
    });
    assert_eq!(load(&bytes, Some("fc")).unwrap().len(), 7);
    let causes = ["lacks `fc.bias`", "has no `fc.1.bias`", "`fc.weight` is [1, 24]", "[2, 12]"];
    assert_mentions(load(&bytes, None).unwrap_err(), &causes);
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let bytes = pytorchs_bytes();
    for length in 1..bytes.len() {
        let error = load(&bytes[..length], None).unwrap_err();
        assert_mentions(error, &["given.safetensors", "truncated", &length.to_string()]);
    }
}

#[test]
fn other_faults_are_named() {
    let mut newer = save(&small_net_parameters(), &load(&pytorchs_bytes(), None).unwrap()).unwrap();
    let version = newer.windows(3).position(|text| text == b"\"1\"").unwrap();
    newer[version + 1] = b'2';
    let set_bias = |dtype, data: Vec<u8>| {
        edited(|tensors| drop(tensors.insert("fc.bias".into(), (dtype, vec![2], data))))
    };
    for (bytes, cause) in [
        (Vec::new(), "empty"),
        (b"<html>Not found</html>".to_vec(), "not a safetensors file"),
        (b"PK\x03\x04 and more".to_vec(), "torch.save"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "git lfs pull"),
        ([pytorchs_bytes(), vec![0]].concat(), "stray bytes"),
        (newer, "update shardwise"),
        (edited(Tensors::clear), "lacks `conv.weight`, `conv.bias`, `bn.weight` and 5 more"),
        (set_bias(Dtype::I8, vec![0; 2]), "`fc.bias` is I8"),
        (set_bias(Dtype::F32, f32::NAN.to_le_bytes().repeat(2)), "`fc.bias` holds NaN"),
        (set_bias(Dtype::F32, f32::NEG_INFINITY.to_le_bytes().repeat(2)), "an infinity"),
        (set_bias(Dtype::F64, 1e300f64.to_le_bytes().repeat(2)), "an infinity"),
    ] {
        assert_mentions(load(&bytes, None).unwrap_err(), &["given.safetensors", cause]);
    }
    assert_mentions(WeightFile::open(fixture_path("")).unwrap_err(), &["fixtures", "not a file"]);
    assert_mentions(WeightFile::open(fixture_path("absent")).unwrap_err(), &["absent"]);
}

#[test]
fn writing_reports_missing_states_and_full_disks() {
    let (parameters, mut states) = (small_net_parameters(), load(&pytorchs_bytes(), None).unwrap());
    let mut disk = vec![0; save(&parameters, &states).unwrap().len() - 1];
    let full =
        write_weights(&mut disk[..], &parameters, |name| states.get(name).map(Vec::as_slice));
    assert_eq!(full.unwrap_err().kind(), io::ErrorKind::WriteZero);
    states.remove("fc.bias");
    assert_mentions(save(&parameters, &states).unwrap_err(), &["`fc.bias`"]);
}

//! `export`. What its files compute is tested in `peers/onnx_export.py`.

use std::fs;

use serde_json::json;

use crate::support::{Place, assert_mentions};

fn trained() -> Place {
    let place = Place::new();
    place.run("train -d data -o run --steps 1 --threads 1");
    place
}

#[test]
fn a_classifier_is_written_with_its_classes_and_preprocessing() {
    let place = trained();
    let (summary, _) = place.run("export run -o model.onnx");
    let file = place.read("model.onnx");
    let expected = json!({
        "out": "model.onnx", "external_data": null, "bytes": file.len(), "model": "convnet", "opset": 20,
        "inputs": [{ "name": "images", "dtype": "float32", "shape": ["batch", 1, 8, 8] }],
        "outputs": [{ "name": "logits", "dtype": "float32", "shape": ["batch", 3] }],
    });
    assert_eq!(summary, expected);
    let parts = [r#"["checks","columns","rows"]"#, r#""crop_fraction":"#, "BatchNormalization"];
    assert_mentions(&String::from_utf8_lossy(&file), &parts);

    let printed = place.command("export run -o model.onnx").output().unwrap().stdout;
    assert_mentions(&String::from_utf8_lossy(&printed), &["images: float32 [batch, 1, 8, 8]"]);
    assert!(place.read("model.onnx") == file, "one run gives two files");
}

#[test]
fn a_language_model_has_a_free_length_however_short_its_context() {
    let place = Place::new();
    fs::write(place.path("prose.txt"), "The cat sat on the mat. ".repeat(100)).unwrap();
    for length in [1, 2, 3, 16] {
        place.run(&format!(
            "train -d prose.txt -o {length} --seq-len {length} --steps 1 --threads 1"
        ));
        let (summary, _) = place.run(&format!("export {length} -o model.onnx"));
        let tokens = json!({ "name": "input_ids", "dtype": "int64", "shape": ["batch", "length"] });
        assert_eq!(summary["inputs"], json!([tokens]));
        assert_eq!(summary["outputs"][0]["shape"], json!(["batch", "length", 256]));
    }
}

#[test]
fn a_bad_place_is_refused() {
    let place = trained();
    fs::create_dir(place.path("folder.onnx")).unwrap();
    place.refuses("export run", 2, &["--out"]);
    place.refuses("export run -o run/model.safetensors", 2, &["run/model.safetensors", ".onnx"]);
    place.refuses("export run -o absent/model.onnx", 1, &["absent/model.onnx", "does not exist"]);
    place.refuses("export run -o folder.onnx", 1, &["folder.onnx", "not a regular file"]);
    place.refuses("export data -o model.onnx", 1, &["data"]);
}

#[test]
fn a_failure_midway_leaves_the_earlier_file() {
    let place = trained();
    place.run("export run -o model.onnx");
    let (earlier, mut weights) = (place.read("model.onnx"), place.read("run/model.safetensors"));
    let start = 8 + u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    // Each float is then NaN, which is found only when it is read.
    weights[start..].fill(0xff);
    fs::write(place.path("run/model.safetensors"), weights).unwrap();
    fs::remove_file(place.path("run/model.checksum.json")).unwrap();

    place.refuses("export run -o model.onnx", 1, &["model.safetensors", "NaN"]);
    assert!(place.read("model.onnx") == earlier);
    assert!(!place.path("model.onnx.partial").exists());
}

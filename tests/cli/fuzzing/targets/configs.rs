//! The `config.json` of a run, of a timm model and of GPT-2.

use std::path::Path;

use serde_json::{Value, json};
use shardwise::nn::{Gpt2, LanguageFamily, Optimizer};

use super::{Target, naming, write};

pub const CONFIG: Target = Target { name: "config", seeds, read };

fn seeds() -> Vec<Vec<u8>> {
    let images = json!({
        "kind": "images", "architecture": "convnet", "classes": 2, "dropout": 0.25,
        "class_names": ["cat", "dog"],
        "preprocessing": {
            "version": 1, "height": 8, "width": 8, "channels": 1, "mean": [0.5], "std": [0.25],
            "crop_fraction": 1.0, "interpolation": "bilinear",
        },
    });
    let mut text = json!(Gpt2::TINY);
    (text["kind"], text["seq_len"], text["trained_context"]) = (json!("text"), json!(8), json!(8));
    let scale = json!({ "mean": 1.5, "spread": 2.0 });
    let table = json!({
        "kind": "table", "architecture": "linear", "dropout": 0.0,
        "schema": {
            "inputs": ["x"], "target": "y", "classes": [], "target_place": 1, "has_header": true,
            "decimal_comma": false,
        },
        "scaling": { "inputs": [scale], "target": scale, "decorrelation": [[1.0]] },
    });
    let timm = json!({
        "architecture": "resnet18", "num_classes": 2, "global_pool": "avg",
        "pretrained_cfg": {
            "input_size": [1, 32, 32], "crop_pct": 0.9, "interpolation": "bicubic",
            "mean": [0.5], "std": [0.25],
        },
    });
    let configs = [run(images), run(text), run(table), timm, Gpt2::TINY.transformers_config()];
    configs.map(|config| config.to_string().into()).into()
}

fn run(model: Value) -> Value {
    let settings = json!({
        "steps": 10, "batch_size": 8, "accumulate": 2, "optimizer": Optimizer::sgd(0.1),
        "augment": "shift-flip", "seed": 0, "shuffle": true, "precision": "f32", "device": "cpu",
        "threads": 1, "isa": "portable", "loaders": 1, "print_freq": 5, "checkpoint_every": 5,
        "workers": 2, "transport": "shm", "is_on_one_machine": true, "compress": "topk:0.1",
        "sync_every": { "steps": 4 }, "local_batch_norm": false, "is_searched": false,
        "strategy": { "fc": { "split": { "c": 2 }, "workers": [1, 0] } },
    });
    json!({
        "shardwise_format": 1, "settings": settings, "dataset": "synthetic",
        "data_fingerprint": "0", "origin": null, "model": model,
    })
}

fn read(bytes: &[u8], folder: &Path) -> Result<(), String> {
    write(folder, "config.json", bytes);
    write(folder, "model.safetensors", &[]);
    shardwise_jobs::fuzzing::config(folder).map_err(|error| naming(folder, error))
}

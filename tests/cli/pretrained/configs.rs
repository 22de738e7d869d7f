//! Keys of a checkpoint that concern only training, or only generating.

use std::fs;

use serde_json::{Value, json};

use super::hub::model;
use crate::support::{Place, assert_mentions};

/// Writes a GPT-2 into `folder`, with `keys` in its config.
fn write_model(place: &Place, folder: &str, keys: &Value) {
    let mut files = model(0);
    let mut config: Value = serde_json::from_slice(&files["config.json"]).unwrap();
    config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    files.insert("config.json", config.to_string().into());
    fs::create_dir(place.path(folder)).unwrap();
    for (name, content) in files {
        fs::write(place.path(folder).join(name), content).unwrap();
    }
}

#[test]
fn the_embeddings_have_their_own_dropout_and_that_of_attention_is_named() {
    let place = Place::new();
    write_model(&place, "plain", &json!({}));
    write_model(&place, "dropped", &json!({ "embd_pdrop": 0.5, "attn_pdrop": 0.1 }));
    let train = |flags: &str| {
        place.run(&format!("train -d synthetic --steps 1 -b 2 --threads 1 --keep last {flags}")).1
    };
    assert!(!train("-m plain -o a").contains("attn_pdrop"));
    assert_mentions(&train("-m dropped -o b"), &["attn_pdrop"]);
    train("-m dropped -o c --dropout 0");
    assert!(place.distance("a", "b") > 0.0 && place.distance("a", "c") == 0.0);
}

#[test]
fn generate_names_the_keys_that_it_replaces_or_cannot_follow() {
    let place = Place::new();
    write_model(&place, "sampled", &json!({ "top_p": 0.9, "num_beams": 1 }));
    assert_mentions(&place.run("generate sampled -n 1").1, &["own `top_p`"]);
    write_model(&place, "searched", &json!({ "num_beams": 4, "forced_eos_token_id": 0 }));
    place.refuses("generate searched", 1, &["config.json", "`num_beams`, `forced_eos_token_id`"]);
    place.run("bench -m searched --steps 1 -b 1 --threads 1");
}

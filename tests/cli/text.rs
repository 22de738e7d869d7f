//! Models of text, from training to scoring.

use std::fs;

use serde_json::Value;

use crate::support::{Place, assert_mentions, number};

const TINY: &str = "train -m gpt2-tiny --seq-len 16 -b 4";

/// A place that also has `verse.txt`, of 2,000 bytes.
pub fn place_with_text() -> Place {
    let place = Place::new();
    fs::write(place.path("verse.txt"), "one two <b>café\n".repeat(125).split_at(2000).0).unwrap();
    place
}

fn token_file(tokens: impl IntoIterator<Item = u16>) -> Vec<u8> {
    let body: Vec<_> = tokens.into_iter().flat_map(u16::to_le_bytes).collect();
    let mut file = [20_240_520, 1, body.len() as u32 / 2].map(u32::to_le_bytes).concat();
    file.resize(1024, 0);
    [file, body].concat()
}

#[test]
fn a_text_is_learnt_and_its_run_is_scored_and_fine_tuned() {
    let place = place_with_text();
    let (summary, said) = place.run(&format!("{TINY} -d verse.txt -o run -e 3"));
    assert_mentions(&said, &["1,800 training and 200 held-out tokens", "tokens/s", "perplexity"]);
    assert_eq!(
        [&summary["train_samples"], &summary["val_samples"], &summary["steps"]],
        [112, 12, 84]
    );
    assert!(number(&summary["val_loss"]) < 0.5 && summary["val_accuracy"].is_null(), "{summary}");
    assert_mentions(
        &place.text("run/report.html"),
        &["Validation perplexity", "Tokens per second"],
    );
    let config: Value = serde_json::from_slice(&place.read("run/config.json")).unwrap();
    assert!(config["model_type"] == "gpt2" && config["n_embd"] == 128, "{config}");

    assert_eq!(place.run("eval run").0["loss"], summary["val_loss"]);
    assert_eq!(place.run("eval run --seq-len 8 -b 5").0["samples"], 24);
    let (tuned, _) = place.run("train -m run -d verse.txt -o tuned --steps 1");
    assert!(number(&tuned["train_loss"]) < 0.5, "{tuned}");
    assert_eq!(place.read("tuned/tokenizer.json"), place.read("run/tokenizer.json"));
    place.refuses("predict run verse.txt", 1, &["model of text"]);
}

#[test]
fn a_token_file_trains_as_its_text_does_even_without_a_tokenizer() {
    let place = place_with_text();
    let tokens = token_file(place.read("verse.txt").into_iter().map(u16::from));
    fs::write(place.path("verse.bin"), tokens).unwrap();
    place.run(&format!("{TINY} -d verse.txt -o text --steps 3"));
    place.run(&format!("{TINY} -d verse.bin -o tokens --steps 3"));
    place.assert_same_runs("text", "tokens");

    fs::remove_file(place.path("tokens/tokenizer.json")).unwrap();
    place.run("train -m tokens -d verse.bin -o more --steps 1");
    place.refuses("train -m tokens -d verse.txt", 1, &["verse.txt", "no tokenizer"]);
}

#[test]
fn bad_text_data_and_flags_are_refused_before_any_folder_is_made() {
    let place = place_with_text();
    let good = token_file(0..100);
    for (bytes, cause) in [
        (good[1024..].into(), "magic number"),
        (good[..1100].into(), "truncated"),
        (token_file(200..300), "token 256 at position 56"),
        (token_file(0..17), "too short"),
    ] {
        fs::write(place.path("bad.bin"), bytes).unwrap();
        place.refuses(&format!("{TINY} -d bad.bin"), 1, &["bad.bin", cause]);
    }
    place.refuses(&format!("{TINY} -d data"), 1, &["no text"]);
    place.refuses(TINY, 2, &["--dataset"]);
    place.refuses(&format!("{TINY} -d verse.txt --image-size 8"), 2, &["--seq-len"]);
    place.refuses(&format!("{TINY} -d verse.txt --seq-len 0"), 2, &["--seq-len"]);
    place.refuses("train -d data --seq-len 8", 2, &["models of text"]);
    place.refuses("train -m gpt3", 2, &["gpt2-tiny"]);
    place.refuses("bench -m gpt2-tiny -b 100000000", 1, &["memory", "fits"]);
    assert!(!place.path("runs").exists());
}

#[test]
fn bench_counts_tokens() {
    let (result, said) = Place::new().run("bench -m gpt2-tiny -b 3 --seq-len 5 --steps 2");
    assert_mentions(&said, &["AdamW"]);
    let tokens = number(&result["tokens_per_second"]) * number(&result["step_seconds"]);
    assert!((tokens - 15.0).abs() < 1e-6, "{result}");
}

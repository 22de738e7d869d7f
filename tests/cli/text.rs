//! Models of text, from training to scoring.

use std::fs;
use std::io::Read;
use std::process::Command;

use serde_json::Value;

use crate::support::{Place, assert_mentions, messages, number};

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
        ([&[7], &good[1..]].concat(), "magic number"),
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

#[test]
fn a_model_writes_what_it_has_learnt_far_past_its_context() {
    let place = place_with_text();
    place.run(&format!("{TINY} -d verse.txt -o run -e 4"));
    let report = place.text("run/report.html");
    assert!(report.contains("one two &lt;b&gt;café") && !report.contains("<b>café"));

    let greedy = "generate run --prompt one --temperature 0 --max-tokens 65";
    let verse = &"one two <b>café\n".repeat(4)[3..];
    let (made, _) = place.run(greedy);
    assert!(made["text"] == verse && number(&made["peak_tokens_per_second"]) > 0.0, "{made}");
    assert_eq!(place.command(greedy).output().unwrap().stdout, format!("{verse}\n").as_bytes());
    let text = |flags: &str| place.run(&format!("{greedy} -t 5 {flags}")).0["text"].clone();
    assert_eq!([text("--top-k 1"), text("--top-p 0")], [verse; 2]);
    assert!(text("--seed 1") == text("--seed 1") && text("--seed 1") != text("--seed 2"));

    let (_, said) = place.run(&format!("generate run -n 1 --prompt {}", "x".repeat(20)));
    assert_mentions(&said, &["sees the last 16"]);
    assert_eq!(place.run("generate run -n 3 -t 0").0["text"], "one");
    place.refuses("generate run --temperature -1", 2, &["--temperature"]);
    place.refuses("generate run --top-p 1.5", 2, &["--top-p"]);

    // A reader that has seen enough ends it.
    let mut endless = place.command("generate run -n 1000000000000").spawn().unwrap();
    endless.stdout.take().unwrap().read_exact(&mut [0; 40]).unwrap();
    assert!(endless.wait().unwrap().success());

    let config = place.text("run/config.json").replace("text\": null", "text\": 10");
    fs::write(place.path("run/config.json"), config).unwrap();
    let (ended, _) = place.run(greedy);
    assert!(ended["text"] == " two <b>café" && ended["reached_end"] == true, "{ended}");
}

#[test]
fn a_batch_in_parts_gives_the_weights_of_the_whole() {
    let place = place_with_text();
    let weights = |run: &str, flags: &str| {
        place.run(&format!("{TINY} -d verse.txt -b 50 --steps 3 --momentum 0.9 -o {run} {flags}"));
        let bytes = place.read(&format!("{run}/model.safetensors"));
        let header = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
        Vec::from_iter(bytes[header..].as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)))
    };
    // The parts are uneven, and the third batch is short.
    let (start, whole) = (weights("start", "--lr 0"), weights("whole", ""));
    let distance = |other: &[f32]| whole.iter().zip(other).map(|(a, b)| (a - b).abs()).sum::<f32>();
    assert!(distance(&weights("parts", "--accumulate 7")) < 1e-4 * distance(&start));
    place.refuses("bench --accumulate 2 --profile", 2, &["--profile"]);
}

#[test]
#[ignore = "needs Python with transformers"]
fn transformers_loads_a_run_with_its_tokenizer_and_agrees_on_its_text_and_loss() {
    const SCRIPT: &str = "
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
made = model.generate(**tokenizer('fé', return_tensors='pt'), max_new_tokens=12, do_sample=False)
held_out = torch.tensor(tokenizer(open(sys.argv[2], encoding='utf-8').read()).input_ids[-200:][:193])
logits = model(held_out[:-1].view(12, 16)).logits.flatten(0, 1)
loss = torch.nn.functional.cross_entropy(logits, held_out[1:]).item()
print(json.dumps({'text': tokenizer.decode(made[0, 3:]), 'loss': loss}))
";
    let place = place_with_text();
    let (summary, _) = place.run(&format!("{TINY} -d verse.txt -o run -e 1"));
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    python.args(["-c", SCRIPT]).args([place.path("run"), place.path("verse.txt")]);
    let output = python.output().unwrap();
    assert!(output.status.success(), "{}", messages(&output));
    let theirs: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(place.run("generate run --prompt fé -n 12 -t 0").0["text"], theirs["text"]);
    assert!((number(&summary["val_loss"]) - number(&theirs["loss"])).abs() < 1e-4, "{theirs}");
}

//! Runs that go well, and the use of what they leave.

use std::fs;

use serde_json::{Value, json};

use crate::support::{CLASSES, Place, assert_mentions, messages, number};

#[test]
fn a_run_learns_and_eval_and_predict_agree_with_it() {
    let place = Place::new();
    let (summary, said) = place.run("train -d data -e 8 -p 5");
    assert_mentions(&said, &["65,955 parameters", "activations", "step 45/48", "epoch 8/8"]);
    let facts = json!({
        "steps": 48, "val_accuracy": 1.0, "train_samples": 45, "val_samples": 15, "workers": 1,
        "device": "cpu", "bytes_sent": 0, "out": "runs/convnet-1",
    });
    for (key, value) in facts.as_object().unwrap() {
        assert_eq!(summary[key], *value, "{key}");
    }
    assert!(number(&summary["train_loss"]) < 0.1 && number(&summary["seconds"]) > 0.0);

    let metrics = place.text("runs/convnet-1/metrics.jsonl");
    let rows: Vec<Value> =
        metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(rows.iter().filter(|row| row["val_loss"].is_number()).count(), 8);
    assert_eq!(rows[rows.len() - 1]["val_loss"], summary["val_loss"]);
    assert!(!place.path("runs/convnet-1/checkpoint").exists());

    for line in ["eval runs/convnet-1 --dataset data", "eval runs/convnet-1"] {
        let (scored, _) = place.run(line);
        assert_eq!([&scored["loss"], &scored["accuracy"]], [&summary["val_loss"], &json!(1.0)]);
        assert_eq!(scored["samples"], 15);
        for key in ["balanced_accuracy", "per_class", "baseline"] {
            assert_eq!(scored[key], summary[key]);
        }
    }

    // The validation loss again, from each file's own probability.
    let files =
        CLASSES.map(|class| (15..20).map(move |n| (class, format!("data/val/{class}/{n}.png"))));
    let (labels, files): (Vec<_>, Vec<_>) = files.into_iter().flatten().unzip();
    let (result, _) = place.run(&format!("predict runs/convnet-1 -b 4 {}", files.join(" ")));
    let mut loss = 0.0;
    for (i, prediction) in result["predictions"].as_array().unwrap().iter().enumerate() {
        assert_eq!(
            (&prediction["file"], &prediction["label"]),
            (&json!(files[i]), &json!(labels[i]))
        );
        loss -= number(&prediction["probability"]).ln() / 15.0;
    }
    assert!((loss / number(&summary["val_loss"]) - 1.0).abs() < 1e-2, "{loss} and {summary}");
    assert_eq!(place.run("train -d data --steps 1").0["out"], "runs/convnet-2");
}

#[test]
fn the_seed_alone_decides_the_bytes() {
    let place = Place::new();
    let line = "train -d data -e 2 --augment shift-flip --dropout 0.2";
    place.run(&format!("{line} --seed 5 -o a --loaders 0"));
    place.run(&format!("{line} --seed 5 -o b --loaders 3 --checkpoint-every 5 --profile"));
    place.run(&format!("{line} --seed 6 -o c"));
    place.assert_same_runs("a", "b");
    assert!(place.read("a/model.safetensors") != place.read("c/model.safetensors"));
}

#[test]
fn every_optimiser_and_precision_learns_at_its_default_rate() {
    let place = Place::new();
    for flags in [
        "--optimizer sgd",
        "--nesterov --momentum 0.8",
        "--optimizer adam",
        "--precision bf16",
        "--precision f16",
        "--accumulate 2",
    ] {
        let (summary, _) = place.run(&format!("train -d data -e 8 {flags}"));
        assert_eq!(summary["val_accuracy"], 1.0, "{flags}");
    }
}

#[test]
fn data_without_a_validation_part_lends_the_same_tenth_to_eval() {
    let place = Place::new();
    let (summary, _) = place.run("train -d data/train -e 1 --seed 9 -o run");
    assert_eq!((&summary["train_samples"], &summary["val_samples"]), (&json!(41), &json!(4)));
    assert_eq!(place.run("eval run -d data/train").0["loss"], summary["val_loss"]);
    assert_eq!(place.run("eval run -d data/val").0["samples"], 15);
}

#[test]
fn fine_tuning_keeps_the_head_only_for_the_same_classes() {
    let place = Place::new();
    place.run("train -d data -e 8 -o base");
    for start in ["--model base", "--init base/model.safetensors"] {
        let (summary, said) = place.run(&format!("train -d data {start} --steps 1 --lr 0"));
        assert!(number(&summary["train_loss"]) < 0.1 && !said.contains("new head"), "{summary}");
    }

    place.add_images("other", ["z", "y", "x"], 30..45);
    let (summary, said) = place.run("train -d other --model base -e 10 --lr 0.003 -o tuned");
    assert_mentions(&said, &["from base, with a new head"]);
    assert_eq!(summary["val_accuracy"], 1.0);
    assert_eq!(place.run("predict tuned data/val/rows/15.png").0["predictions"][0]["label"], "x");
    let preprocessing = |run| {
        serde_json::from_slice::<Value>(&place.read(run)).unwrap()["model"]["preprocessing"].take()
    };
    assert_eq!(preprocessing("tuned/config.json"), preprocessing("base/config.json"));
    place.run("train -d data --model base --image-size 12x16 --steps 1");

    let (further, said) = place.run("train --model tuned --steps 1");
    assert!(further["train_samples"] == summary["train_samples"] && !said.contains("new head"));
    fs::remove_dir_all(place.path("other")).unwrap();
    place.refuses("train --model tuned", 1, &["other", "is gone", "--dataset"]);
}

#[test]
fn unreadable_images_are_named_once_and_left_out() {
    let place = Place::new();
    fs::write(place.path("data/train/rows/empty.png"), "").unwrap();
    for cut in ["data/train/rows/cut-train.png", "data/val/rows/cut-val.png"] {
        fs::write(place.path(cut), &place.read("data/train/rows/0.png")[..70]).unwrap();
    }
    // These look whole at both ends, so they count as samples until they are decoded.
    let mut damaged = place.read("data/train/rows/0.png");
    let pixels = damaged.windows(4).position(|name| name == b"IDAT").unwrap() + 4;
    damaged[pixels..pixels + 16].fill(0xff);
    for path in ["data/train/rows/bad-train.png", "data/val/rows/bad-val.png"] {
        fs::write(place.path(path), &damaged).unwrap();
    }
    let (summary, said) = place.run("train -d data -e 2 -b 1 -o run");
    assert_eq!((&summary["train_samples"], &summary["val_samples"]), (&json!(46), &json!(16)));
    for name in ["empty.png", "cut-train.png", "cut-val.png", "bad-train.png", "bad-val.png"] {
        assert_eq!(said.matches(name).count(), 1, "{name} in {said}");
    }

    let line = "predict run data/val/rows/cut-val.png data/val/rows/15.png absent.png --json";
    let output = place.command(line).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&messages(&output), &["cut-val.png", "absent.png", "2 of 3"]);
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(result["predictions"][0]["file"], "data/val/rows/15.png");

    fs::remove_dir_all(place.path("data/val")).unwrap();
    fs::create_dir_all(place.path("data/val/rows")).unwrap();
    fs::write(place.path("data/val/rows/bad.png"), &damaged).unwrap();
    place.refuses("train -d data -e 1", 1, &["data: it has no validation image"]);
}

#[test]
fn the_report_stands_alone_and_class_names_stay_text() {
    let place = Place::new();
    let names = ["<script>alert(1)", "\" onload=\"x", "{{ 7 * 7 }}&\u{1b}[2J"];
    place.add_images("<b>/train", names, 0..15);
    place.add_images("<b>/val", [names[1], names[2], names[0]], 15..17);
    place.run("train -d <b> -e 8 -o run");
    let page = place.text("run/report.html");
    assert_mentions(
        &page,
        &["&lt;script&gt;alert(1)", "&quot; onload=&quot;x", "{{ 7 * 7 }}&amp;", "&lt;b&gt;"],
    );
    assert_mentions(&page, &["Throughput", "Confusion matrix", "finished at step 48"]);
    assert_eq!(page.matches("<svg").count(), 4);
    assert_eq!(page.matches("src=\"data:image/png;base64,iVBOR").count(), 6);
    assert_eq!(page.matches("src=").count(), 6);
    assert!(["<script", "\" onload", "href=", "url("].iter().all(|it| !page.contains(it)));

    let output = place.command("predict run data/val/rows/15.png").output().unwrap();
    assert_mentions(&String::from_utf8(output.stdout).unwrap(), &["&\\u{1b}[2J"]);
}

#[test]
#[ignore = "downloads timm/resnet18.a1_in1k from Hugging Face"]
fn a_timm_checkpoint_predicts_and_fine_tunes() {
    let place = Place::new();
    let (result, _) = place.run("predict timm/resnet18.a1_in1k data/val/checks/15.png");
    let label = result["predictions"][0]["label"].as_str().unwrap();
    assert!(shardwise::nn::imagenet_classes().any(|name| name == label), "{label}");

    let (summary, said) =
        place.run("train -m timm/resnet18.a1_in1k -d data --image-size 64 -o run");
    assert_mentions(&said, &["with a new head", "AdamW at 0.003"]);
    assert!(number(&summary["val_accuracy"]) > 0.9, "{summary}");
    assert_mentions(&place.text("run/config.json"), &["bicubic", "0.485"]);
}

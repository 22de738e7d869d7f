//! Requests that must be turned down, with a cause and with nothing harmed.

use std::fs;

use crate::support::{Place, assert_mentions, messages};

#[test]
fn flags_out_of_range_or_at_odds_are_usage_errors() {
    let place = Place::new();
    let out_of_range = [
        "--threads 0",
        "--threads 99999",
        "--threads -1",
        "--loaders 99999",
        "--batch-size 0",
        "--epochs 0",
        "--epochs 18446744073709551615",
        "--steps 0",
        "--print-freq 0",
        "--checkpoint-every 0",
        "--lr -1",
        "--lr nan",
        "--wd inf",
        "--clip -1",
        "--momentum 1",
        "--betas 0.9",
        "--betas 0.9,1",
        "--dropout 1",
        "--image-size 0",
        "--image-size 3",
        "--augment blur",
        "--precision f64",
        "--device tpu",
        "--momentum 0.9 --optimizer adam",
        "--betas 0.9,0.9 --optimizer sgd",
        "--warmup 5 --schedule constant",
        "--init weights --model data",
    ];
    for flags in out_of_range {
        for command in ["train", "bench"] {
            place.refuses(
                &format!("{command} -d data {flags}"),
                2,
                &[flags.split(' ').next().unwrap()],
            );
        }
    }
    place.refuses("train --model resnet19", 2, &["resnet19", "resnet18"]);
    place.refuses("train --resume run --lr 0.1", 2, &["no --lr", "--model RUN"]);
    place.refuses("train --resume run -b 8", 2, &["no --batch-size"]);
    place.refuses("train --workers 300", 2, &["--workers", "256"]);
    place.refuses("train -d data --target y", 2, &["--target belongs to"]);
    place.refuses("eval run --threads 0", 2, &["--threads"]);
    assert!(!place.path("runs").exists());
}

#[test]
fn out_never_overwrites() {
    let place = Place::new();
    fs::create_dir(place.path("run")).unwrap();
    place.run("train -d data --steps 1 -o run");
    let before = place.read("run/model.safetensors");
    place.refuses("train -d data --steps 2 -o run", 1, &["already holds a finished run"]);
    fs::remove_file(place.path("run/summary.json")).unwrap();
    place.refuses("train -d data --steps 2 -o run", 1, &["already holds a run", "--resume run"]);
    assert!(place.read("run/model.safetensors") == before);
    place.refuses("train -d data -o data", 1, &["not empty"]);
    place.refuses("train -d data -o run/config.json", 1, &["run/config.json", "--out"]);
}

#[test]
fn a_batch_too_large_for_memory_is_refused_with_one_that_fits() {
    let place = Place::new();
    let said = place.refuses("bench -b 4000000000", 1, &["a batch of 4000000000", " fits"]);
    let advice = said.rsplit(' ').nth(1).unwrap().parse::<u64>().unwrap();
    assert!((1..4_000_000_000).contains(&advice));
    place.refuses(
        "train -m vgg16 -d synthetic --image-size 4096 -b 2000 -o run",
        1,
        &["of memory", "fits"],
    );
    assert!(!place.path("run").exists());
}

#[test]
fn bad_files_are_named_with_their_cause() {
    let place = Place::new();
    place.run("train -d data --steps 1 -o run");
    let weights = place.read("run/model.safetensors");
    fs::write(place.path("cut.safetensors"), &weights[..weights.len() / 2]).unwrap();
    fs::write(place.path("empty"), "").unwrap();
    place.add_images("strangers", ["a", "b", "rows"], 0..2);

    place.refuses("train -d data --init cut.safetensors", 1, &["cut.safetensors", "truncated"]);
    place.refuses("train -d data --init empty", 1, &["empty", "is empty"]);
    place.refuses(
        "train -d data --init run/model.safetensors --image-size 16",
        1,
        &["model.safetensors", "fc.weight"],
    );
    place.refuses("train -d empty", 1, &["empty"]);
    place.refuses("train -d nowhere", 1, &["nowhere", "No such file"]);
    place.refuses("train --resume data", 1, &["data", "no run"]);
    place.refuses("eval data", 1, &["config.json"]);
    place.refuses("eval run/checkpoint", 1, &["the run's folder"]);
    place.refuses("train -d /dev/null", 1, &["/dev/null", "not a regular file"]);
    place.refuses("eval run -d strangers", 1, &["strangers", "`a`"]);
    assert!(!place.path("runs").exists());

    let config = place.text("run/config.json");
    for (edited, cause) in [
        (config[..100].into(), "EOF"),
        (config.replace("\"shardwise_format\": 2", "\"shardwise_format\": 3"), "update shardwise"),
        (config.replace("\"batch_size\": 8", "\"batch_size\": 0"), "damaged"),
        (config.replace("\"checks\",", ""), "2 of 3 classes"),
    ] {
        fs::write(place.path("run/config.json"), edited).unwrap();
        place.refuses("eval run", 1, &["run/config.json", cause]);
    }
    fs::write(place.path("run/config.json"), r#"{"othello_version": 1}"#).unwrap();
    place.refuses("train --resume run", 1, &["shardwise othello"]);
}

#[test]
fn a_mistyped_run_is_not_taken_for_a_hugging_face_id() {
    let place = Place::new();
    fs::create_dir(place.path("runs")).unwrap();
    for (name, cause) in [("runs/convnet-7", "in `runs`"), ("rnus/convnet-7", "HF_HUB_OFFLINE")] {
        let mut command = place.command(&format!("eval {name}"));
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", place.path("cache"));
        assert_mentions(&messages(&command.output().unwrap()), &["no such folder", cause]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_data_path_that_is_not_utf8_is_named_before_a_run_is_made() {
    use std::os::unix::ffi::OsStrExt;
    let place = Place::new();
    let name = std::ffi::OsStr::from_bytes(b"caf\xe9");
    fs::rename(place.path("data"), place.path("").join(name)).unwrap();
    let output = place.command("train -d").arg(name).output().unwrap();
    assert_mentions(&messages(&output), &["caf", "not UTF-8"]);
    assert!(!place.path("runs").exists());
}

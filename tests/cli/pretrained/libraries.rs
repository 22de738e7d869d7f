//! Checkpoints in every form that changes their meaning, against transformers and timm themselves.
//! `checkpoints.py` writes them, and says what the library makes of each.

use std::process::Command;

use serde_json::{Map, Value};

use crate::support::{Place, messages, number};

/// The folders that the script wrote for `library`, each with its results.
fn checkpoints(place: &Place, library: &str) -> Map<String, Value> {
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    python.args(["-c", include_str!("checkpoints.py"), library]).current_dir(place.path(""));
    let output = python.env("HF_HUB_OFFLINE", "1").output().unwrap();
    assert!(output.status.success(), "{}", messages(&output));
    serde_json::from_slice(&place.read("results.json")).unwrap()
}

#[test]
#[ignore = "needs Python with transformers"]
fn a_gpt2_means_what_transformers_makes_of_it() {
    let place = Place::new();
    let loss = |model: &str| {
        number(&place.run(&format!("eval {model} -d text --seq-len 16 --threads 1")).0["loss"])
    };
    let checkpoints = checkpoints(&place, "transformers");
    assert!(checkpoints.len() > 20);
    for (name, theirs) in checkpoints {
        let generate = format!("generate {name} --prompt the<sep>cat -n 8 -t 0 --threads 1");
        if let Some(key) = theirs["refused"].as_str() {
            place.refuses(&generate, 1, &[&name, key]);
            continue;
        }
        assert_eq!(place.run(&generate).0["text"], theirs["text"], "{name}");
        let expected = number(&theirs["loss"]);
        assert!((loss(&name) - expected).abs() < 2e-5, "{name}: {} and {expected}", loss(&name));
        // A run keeps all of that.
        let train = "-d text --seq-len 16 --steps 1 --lr 0 --threads 1";
        place.run(&format!("train -m {name} -o {name}-run {train}"));
        assert!((loss(&format!("{name}-run")) - expected).abs() < 2e-5, "the run of {name}");
    }
}

#[test]
#[ignore = "needs Python with timm"]
fn a_resnet_means_what_timm_makes_of_it() {
    let place = Place::new();
    let checkpoints = checkpoints(&place, "timm");
    assert!(checkpoints.len() > 10);
    for (name, theirs) in checkpoints {
        let predict = format!("predict {name} {name}/picture.png --probabilities --threads 1");
        if let Some(key) = theirs["refused"].as_str() {
            place.refuses(&predict, 1, &["config.json", key]);
            continue;
        }
        let ours = &place.run(&predict).0["predictions"][0];
        assert_eq!(ours["label"], theirs["label"], "{name}");
        for class in 0..3 {
            let [a, b] = [ours, &theirs].map(|it| number(&it["probabilities"][class]));
            assert!((a - b).abs() < 2e-3, "{name}: {ours} and {theirs}");
        }
    }
}

//! OPT against transformers in float64, on a small checkpoint that transformers has saved.

use std::process::Command;

use serde_json::Value;

use crate::support::{Place, messages, number};

fn python(place: &Place, arguments: &[&str]) -> Value {
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    python.args(["-c", include_str!("opt.py")]).args(arguments).current_dir(place.path(""));
    let output = python.env("HF_HUB_OFFLINE", "1").output().unwrap();
    assert!(output.status.success(), "{}", messages(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
#[ignore = "needs Python with transformers"]
fn an_opt_scores_writes_and_trains_as_in_transformers() {
    let place = Place::new();
    let theirs = python(&place, &[]);
    for name in ["plain", "base", "untied"] {
        let loss = &place.run(&format!("eval {name} -d text --seq-len 16")).0["loss"];
        assert!((number(loss) - number(&theirs[name]["loss"])).abs() < 2e-5, "{name}: {loss}");
        let made = place.run(&format!("generate {name} --prompt the -n 8 -t 0")).0;
        assert_eq!(made["text"], theirs[name]["text"], "{name}");
    }
    place.refuses("eval post_norm -d text", 1, &["do_layer_norm_before"]);

    let train = "train -m plain -d text --seq-len 16 -b 4 --steps 3 --no-shuffle --dropout 0 \
                 --optimizer sgd --lr 0.1 --momentum 0 --clip 0 --schedule constant --keep last";
    place.run(&format!("{train} -o one"));
    place.run(&format!("{train} -o three --workers 3 --threads 1"));
    for error in python(&place, &["one", "three"]).as_array().unwrap() {
        assert!(number(error) < 1e-4, "the weights are off by {error} of their change");
    }
}

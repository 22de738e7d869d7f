//! Families of language models against transformers in float64, on small checkpoints that it has saved.

use std::process::Command;

use serde_json::{Map, Value};

use crate::support::{Place, messages, number};

fn python(place: &Place, arguments: &[String]) -> Map<String, Value> {
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    python.args(["-c", include_str!("families.py")]).args(arguments).current_dir(place.path(""));
    let output = python.env("HF_HUB_OFFLINE", "1").output().unwrap();
    assert!(output.status.success(), "{}", messages(&output));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
#[ignore = "needs Python with transformers"]
fn each_family_scores_writes_and_trains_as_in_transformers() {
    let (place, mut runs) = (Place::new(), Vec::new());
    let mut train = |name: &str, run: &str, flags: &str| {
        runs.push(format!("{name}-{run}"));
        place.run(&format!(
            "train -m {name} -o {name}-{run} -d text --seq-len 16 -b 4 --steps 3 --no-shuffle --dropout 0 \
             --optimizer sgd --lr 0.1 --momentum 0 --clip 0 --schedule constant --keep last --threads 1 {flags}"
        ));
    };
    for (name, theirs) in python(&place, &[]) {
        let loss = &place.run(&format!("eval {name} -d text --seq-len 16")).0["loss"];
        assert!((number(loss) - number(&theirs["loss"])).abs() < 2e-5, "{name}: {loss}, {theirs}");
        let made = place.run(&format!("generate {name} --prompt the -n 8 -t 0")).0;
        assert_eq!(made["text"], theirs["text"], "{name}");
        train(&name, "one", "");
    }
    let by_heads = r#"version = 1
        [layers]
        "*_proj" = { split = { c = 2 } }
        "*.o_proj" = { split = { k = 2 } }
        "*.down_proj" = { split = { k = 3 } }
        "model.embed_tokens" = { split = { c = 3 } }"#;
    std::fs::write(place.path("heads.toml"), by_heads).unwrap();
    train("opt", "three", "--workers 3");
    for name in ["qwen2", "qwen3"] {
        train(name, "three", "--workers 3 --strategy heads.toml");
    }
    let errors = python(&place, &runs);
    assert_eq!(errors.len(), 12);
    for (run, error) in errors {
        assert!(number(&error) < 1e-4, "the weights of {run} are off by {error} of their change");
    }
}

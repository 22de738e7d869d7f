//! Classifying texts, with an encoder that needs no download.

use std::fs;

use serde_json::{Value, json};
use shardwise::nn::{Optimizer, PretrainedModel, WeightFile};
use shardwise::{Learner, LearnerOptions, Net};

use crate::support::{Place, assert_mentions, number};

const WORDS: [&str; 6] = ["the", "film", "was", "so", "fine", "dull"];
const FLAGS: &str = "-d texts.csv --threads 1";

/// A small BERT in `base` whose head is for another task, and `texts.csv`, in which one word tells the class.
fn with_encoder() -> Place {
    let place = Place::new();
    let config = json!({
        "model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 1,
        "vocab_size": 11, "max_position_embeddings": 32, "hidden_size": 16, "intermediate_size": 16,
        "num_hidden_layers": 1, "num_attention_heads": 2,
    });
    fs::create_dir(place.path("base")).unwrap();
    fs::write(place.path("base/config.json"), config.to_string()).unwrap();
    let vocabulary = format!("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n{}\n", WORDS.join("\n"));
    fs::write(place.path("base/vocab.txt"), vocabulary).unwrap();
    let Ok(PretrainedModel::Encoder(checkpoint)) = PretrainedModel::open(place.path("base")) else {
        panic!()
    };
    let forward = move |net: &Net, n: usize| {
        let tokens = net.graph().integer_input("x", [n, 2]);
        checkpoint.model.classify(net, &tokens, &tokens.equal(&tokens), 1)
    };
    let learner =
        Learner::new(forward, |_, y| y.mean(), 1, LearnerOptions::new(Optimizer::sgd(0.0), 0));
    learner.unwrap().save_weights(place.path("base/model.safetensors")).unwrap();

    let row = |it: usize| {
        let filler =
            Vec::from_iter((0..3 + it % 5).map(|at| WORDS[(it / 2 * (at + 1) + at * at) % 4]));
        format!(
            "{it},{},\"{}, {}\"\n",
            ["good", "bad"][it % 2],
            filler.join(" "),
            WORDS[4 + it % 2]
        )
    };
    fs::write(
        place.path("texts.csv"),
        format!("id,verdict,opinion\n{}", String::from_iter((0..200).map(row))),
    )
    .unwrap();
    place
}

#[test]
fn a_run_learns_and_scores_and_predicts_as_it_was_trained() {
    let place = with_encoder();
    place.refuses("eval base -d texts.csv", 1, &["has not learnt to choose one class"]);
    let (summary, said) = place.run(&format!("train -m base -o run {FLAGS} --lr 0.01"));
    assert_mentions(&said, &["with a new head", "column `verdict` (2 classes) from `opinion`"]);
    let scores = place.run("eval run -b 7").0;
    assert_eq!((&scores["accuracy"], &scores["samples"]), (&json!(1.0), &summary["val_samples"]));
    assert!((number(&scores["loss"]) - number(&summary["val_loss"])).abs() < 1e-6);

    fs::write(
        place.path("new.txt"),
        "so so so, FINE\n\nthe film was so so, dull\nthe film was so, fine\n",
    )
    .unwrap();
    let predictions = place.run("predict run new.txt").0["predictions"].take();
    fs::create_dir(place.path("new")).unwrap();
    for name in ["new/README.txt", "new/texts.txt"] {
        fs::copy(place.path("new.txt"), place.path(name)).unwrap();
    }
    assert_eq!(place.run("predict run new -o out.csv").0["count"], 3);
    assert_mentions(
        &place.text("out.csv"),
        &["file,line,label,probability\nnew/texts.txt,1,good,"],
    );
    let seen = |it: &Value| json!([it["line"], it["label"]]);
    assert_eq!(
        Value::from_iter(predictions.as_array().unwrap().iter().map(seen)),
        json!([[1, "good"], [3, "bad"], [4, "good"]])
    );
}

#[test]
fn workers_and_parts_give_the_result_of_one() {
    let place = with_encoder();
    let flags = format!("-m base {FLAGS} --steps 5 -b 11 --optimizer sgd --lr 0.1 --keep last");
    place.run(&format!("train -o one {flags} --dropout 0"));
    place.run(&format!("train -o many {flags} --dropout 0 --workers 3 --accumulate 2"));
    assert!(place.distance("one", "many") < 1e-6);
}

#[test]
fn an_adapter_has_all_of_the_head_and_a_new_head_is_never_frozen() {
    let place = with_encoder();
    let flags = format!("-m base {FLAGS} --steps 1 --lora 2");
    place.run(&format!("train -o run {flags} --freeze bert.pooler"));
    let adapter = WeightFile::open(place.path("run/adapter/adapter_model.safetensors")).unwrap();
    assert!(adapter.shape("base_model.model.bert.pooler.dense.weight").is_some());
    place.refuses(
        &format!("train {flags} --freeze classifier"),
        2,
        &["`classifier.weight` starts from random"],
    );
    place.refuses(&format!("train {flags} --freeze *.lora_A"), 2, &["no layer matches"]);
    place.refuses("eval run/adapter -d texts.csv", 1, &["name the run that it lies in"]);
}

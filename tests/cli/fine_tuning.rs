//! Frozen layers, adapters, weighted losses and conversations, on models that need no download.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};
use shardwise::nn::{Architecture, Classifier, WeightFile};

use crate::support::{Place, assert_mentions, messages, number};

const TEMPLATE: &str = "{% for it in messages %}{{ it.role[0] }}{{ it.content }}|{% endfor %}\
    {% if add_generation_prompt %}a{% endif %}";
const SGD: &str = "--optimizer sgd --lr 0.05 --threads 1 --keep last";

/// A small trained GPT-2 in `base` that has a chat template, and sums to learn in `chats.jsonl`.
fn with_chat_model() -> Place {
    let place = Place::new();
    let config = json!({ "model_type": "gpt2", "vocab_size": 256, "n_positions": 64, "n_embd": 16, "n_layer": 1, "n_head": 2 });
    let mut options = shardwise::LearnerOptions::new(shardwise::nn::Optimizer::sgd(0.0), 0);
    options.engine.threads = Some(1);
    let mut model = shardwise::nn::Gpt2::TINY;
    (model.context, model.width, model.inner_width, model.layers, model.heads) = (64, 16, 64, 1, 2);
    let forward = move |net: &shardwise::Net, n: usize| {
        model.forward(net, &net.graph().integer_input("x", [n, 1]))
    };
    fs::create_dir(place.path("base")).unwrap();
    let learner = shardwise::Learner::new(forward, |_, y| y.mean(), 1, options).unwrap();
    learner.save_weights(place.path("base/model.safetensors")).unwrap();
    let tokenizer = shardwise::data::text::Tokenizer::bytes().files().remove(0).1;
    let settings = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": ["|"], "chat_template": TEMPLATE });
    for (name, text) in [
        ("config", config.to_string()),
        ("tokenizer", tokenizer),
        ("tokenizer_config", settings.to_string()),
    ] {
        fs::write(place.path(&format!("base/{name}.json")), text).unwrap();
    }
    let line = |it: usize| {
        let turns = [("user", format!("{it}?")), ("assistant", "yes".repeat(1 + it / 50))];
        format!(
            "{}\n",
            json!({ "messages": turns.map(|(role, content)| json!({ "role": role, "content": content })) })
        )
    };
    fs::write(place.path("chats.jsonl"), String::from_iter((0..60).map(line))).unwrap();
    place
}

#[test]
fn frozen_layers_stay_and_the_others_train() {
    let place = Place::new();
    place.run("train -d data -o start --steps 1 --lr 0");
    place.run("train -d data -o run --steps 3 --keep last --freeze conv1,*4");
    let [start, run] = ["start", "run"]
        .map(|it| WeightFile::open(place.path(&format!("{it}/model.safetensors"))).unwrap());
    for it in Classifier::new(Architecture::ConvNet, 3)
        .parameters(1, [8, 8])
        .unwrap()
        .iter()
        .filter(|it| it.trainable)
    {
        let is_frozen = ["conv1", "conv4", "bn4"].iter().any(|layer| it.is_in(layer));
        assert_eq!(start.read(it).unwrap() == run.read(it).unwrap(), is_frozen, "{}", it.name);
    }
    place.refuses("train -d data --freeze conv9", 2, &["no layer matches `conv9`", "`conv1`"]);
    place.refuses("train -d data --freeze *", 2, &["--freeze leaves nothing to train"]);
    place.refuses("train -d data --lora 4", 2, &["--lora adapts weights that are trained"]);
    place.refuses("train -m run --lora 4", 2, &["no linear layer"]);
}

#[test]
fn balanced_classes_count_the_same_in_any_parts() {
    let place = Place::new();
    // The input says nothing, so the best answer is each class's share of the weight.
    let rows =
        (0..200).map(|it| format!("{},{}\n", it / 10, if it % 10 == 0 { "rare" } else { "usual" }));
    fs::write(place.path("rows.csv"), format!("size,kind\n{}", String::from_iter(rows))).unwrap();
    let rare = |run: &str, flags: &str| {
        place.run(&format!("train -m linear -d rows.csv --inputs size -o {run} --val-fraction 0 -b 200 --steps 300 --threads 1 {flags}"));
        number(
            &place.run(&format!("predict {run} rows.csv --probabilities")).0["predictions"][100]["probabilities"]
                [0],
        )
    };
    assert!((rare("plain", "") - 0.1).abs() < 5e-3);
    assert!((rare("smooth", "--label-smoothing 0.5") - 0.3).abs() < 5e-3);
    assert!((rare("balanced", "--class-weights balanced") - 0.5).abs() < 5e-3);

    let flags = format!(
        "-m mlp -d rows.csv --inputs size -b 23 --steps 5 --class-weights balanced --label-smoothing 0.1 {SGD}"
    );
    let [whole, parts] =
        [("whole", ""), ("parts", "--accumulate 3 --workers 2")].map(|(run, more)| {
            number(&place.run(&format!("train -o {run} {flags} {more}")).0["train_loss"])
        });
    assert!(place.distance("whole", "parts") < 1e-6 && (whole - parts).abs() < 1e-6);
    place.refuses(
        "train -m linear -d synthetic --class-weights balanced",
        2,
        &["--class-weights needs"],
    );
    place.refuses(
        "train -m linear -d synthetic --label-smoothing 0.1",
        2,
        &["--label-smoothing needs"],
    );
}

#[test]
fn the_loss_of_conversations_does_not_depend_on_their_rows() {
    let place = with_chat_model();
    let [short, long] = ["16 -b 3", "64"]
        .map(|it| place.run(&format!("eval base -d chats.jsonl --seq-len {it}")).0);
    assert!((number(&short["loss"]) - number(&long["loss"])).abs() < 1e-6 && long["samples"] == 60);

    let flags = format!("-m base -d chats.jsonl --lora 2 --steps 3 -b 100 --dropout 0 {SGD}");
    let ways = [("long", "--seq-len 64"), ("short", "--seq-len 16 --accumulate 4 --workers 2")];
    let [long, short] =
        ways.map(|(run, more)| place.run(&format!("train -o {run} {flags} {more}")).0);
    assert!(place.distance("long", "short") < 1e-6 && long["train_samples"] == 54);
    for key in ["train_loss", "val_loss"] {
        assert!((number(&short[key]) - number(&long[key])).abs() < 1e-5, "{key}");
    }
    assert_mentions(
        &place.run("eval base -d chats.jsonl --seq-len 10").1,
        &["cut to their first 10 tokens: lines 51, 52"],
    );
    place.refuses(
        "eval base -d chats.jsonl --seq-len 2",
        1,
        &["no reply starts within", "--seq-len"],
    );
}

#[test]
fn a_run_with_adapters_resumes_exactly_and_keeps_its_best() {
    let place = with_chat_model();
    let flags = "-m base -d chats.jsonl --lora 2 --seq-len 16 -b 4 --steps 150 --lr 0.3 --schedule constant --eval-every 10 \
        --checkpoint-every 20 -p 5 --threads 1";
    let whole = place.run(&format!("train -o whole {flags}")).0;
    assert!(number(&whole["best_step"]) < 150.0);
    assert!((number(&place.run("eval whole").0["loss"]) - number(&whole["val_loss"])).abs() < 1e-4);

    let mut options = shardwise::jobs::TrainOptions::default();
    (options.model, options.dataset, options.out) =
        (Some(place.path("base")), Some(place.path("chats.jsonl")), Some(place.path("cut")));
    (options.lora, options.seq_len, options.batch_size, options.steps) =
        (Some(2), Some(16), Some(4), Some(150));
    (options.learning_rate, options.schedule) =
        (Some(0.3), Some(shardwise::jobs::ScheduleKind::Constant));
    (options.eval_every, options.checkpoint_every, options.print_freq, options.threads) =
        (Some(10), Some(20), Some(5), Some(1));
    shardwise::jobs::train(&options, &mut StopsAfter(70)).unwrap_err();
    let state = WeightFile::open(place.path("cut/checkpoint/step-70.safetensors")).unwrap();
    assert!(
        state.shape("transformer.h.0.mlp.c_fc.lora_B.weight").is_some()
            && state.shape("transformer.h.0.mlp.c_fc.weight").is_none()
    );

    assert!(place.path("cut/model.safetensors").exists());

    fs::rename(place.path("base"), place.path("away")).unwrap();
    place.refuses("train --resume cut", 1, &["model.safetensors", "needs it still"]);
    fs::rename(place.path("away"), place.path("base")).unwrap();
    place.run("train --resume cut");
    place.assert_same_runs("whole", "cut");
    let [whole, cut] =
        ["whole", "cut"].map(|it| place.read(&format!("{it}/adapter/adapter_model.safetensors")));
    assert!(whole == cut);
}

struct StopsAfter(u64);

impl shardwise::jobs::Monitor for StopsAfter {
    fn observe(&mut self, event: shardwise::jobs::Event<'_>) {
        if let shardwise::jobs::Event::Step { .. } = event {
            self.0 -= 1;
        }
    }

    fn should_stop(&mut self) -> bool {
        self.0 == 0
    }
}

#[test]
fn a_model_learns_to_reply_and_to_end_its_turn() {
    let place = with_chat_model();
    place.run("train -m base -d chats.jsonl -o run --steps 300 -b 8 --seq-len 16 --lr 0.01 --dropout 0 --threads 1");
    let reply = place.run("generate run --chat --prompt 23? -t 0").0;
    assert_eq!((&reply["text"], &reply["reached_end"]), (&json!("yes"), &json!(true)));

    let mut child = place
        .command("generate run --chat -t 0 -n 5 --json")
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"23?\n\n31?\n".repeat(4).as_slice()).unwrap();
    let output = child.wait_with_output().unwrap();
    let replies = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let replies = Vec::from_iter(replies.map(|it| it.unwrap()["text"].take()));
    assert_eq!((replies.len(), &replies[0]), (8, &json!("yes")));
    assert_mentions(&messages(&output), &["forgets its oldest turns"]);

    fs::remove_file(place.path("run/chat_template.jinja")).unwrap();
    place.refuses("generate run --chat --prompt hi", 1, &["no chat template"]);
    place.refuses("generate run --system kind", 2, &["--system belongs to --chat"]);
}

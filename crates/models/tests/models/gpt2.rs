//! GPT-2's sizes, and its configs and weight files as transformers writes them.

use std::fs;

use serde_json::{Value, json};
use shardwise_graph::Graph;
use shardwise_models::{Gpt2, LanguageFamily, PretrainedModel};
use shardwise_nn::{Mode, Net, Parameter, WeightFile, write_weights};

use crate::assert_mentions;

fn parameters(model: &Gpt2) -> Vec<Parameter> {
    let graph = Graph::new();
    let tokens = graph.integer_input("tokens", [1, 2]);
    Net::build(&graph, Mode::Inference, |net| model.logits(net, &model.forward(net, &tokens))).1
}

fn open(config: &Value) -> Result<Gpt2, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    match PretrainedModel::open(folder.path()).map_err(|error| error.to_string())? {
        PretrainedModel::Gpt2(pretrained) => Ok(pretrained.model),
        other => panic!("{other:?} is no GPT-2"),
    }
}

#[test]
fn the_small_model_has_its_published_size_and_a_tied_head() {
    let count = |model| parameters(model).iter().map(Parameter::elements).sum::<usize>();
    assert_eq!(count(&Gpt2::SMALL), 124_439_808);
    let mut untied = Gpt2::SMALL;
    untied.tied = false;
    assert_eq!(count(&untied), 124_439_808 + 50_257 * 768);
}

#[test]
fn a_config_comes_back_and_what_it_leaves_out_has_its_default() {
    for model in [Gpt2::SMALL, Gpt2::TINY] {
        assert_eq!(open(&model.transformers_config()), Ok(model));
    }
    let model = open(&json!({ "model_type": "gpt2", "vocab_size": 99, "n_embd": 24 })).unwrap();
    assert_eq!((model.inner_width, model.layers, model.end_of_text), (96, 12, None));
    let listed = open(&json!({ "model_type": "gpt2", "eos_token_id": [7, 8] })).unwrap();
    assert_eq!(listed.end_of_text, Some(7));
    let aliased = json!({ "model_type": "gpt2", "n_head": 2, "num_attention_heads": 4 });
    assert_eq!(open(&aliased).unwrap().heads, 4);
    let model =
        open(&json!({ "model_type": "gpt2", "resid_pdrop": 0, "embd_pdrop": 0.5 })).unwrap();
    assert_eq!((model.dropout, model.embedding_dropout), (0.0, Some(0.5)));
    assert_eq!(open(&model.transformers_config()), Ok(model));
}

#[test]
fn a_head_is_tied_unless_the_file_shows_otherwise() {
    let (folder, tied) = (tempfile::tempdir().unwrap(), parameters(&Gpt2::TINY));
    let mut untied = Gpt2::TINY;
    untied.tied = false;
    let untied = parameters(&untied);
    let path = |name: &str| folder.path().join(name);
    fs::write(path("config.json"), Gpt2::TINY.transformers_config().to_string()).unwrap();
    let load = |tensors: &[Parameter], last_of_head: f32| {
        let (values, mut head) = (vec![0.5; 1 << 16], vec![0.5; 256 * 128]);
        head[256 * 128 - 1] = last_of_head;
        let size = |name: &str| tensors.iter().find(|it| it.name == name).unwrap().elements();
        write_weights(fs::File::create(path("model.safetensors")).unwrap(), tensors, |name| {
            Some(if name == "lm_head.weight" { &head } else { &values[..size(name)] })
        })
        .unwrap();
        let model = PretrainedModel::open(folder.path()).unwrap();
        let PretrainedModel::Gpt2(model) = model else { panic!("{model:?} is no GPT-2") };
        (model.model.tied, WeightFile::open(model.weights).unwrap())
    };
    {
        let (is_tied, copied) = load(&untied, 0.5);
        assert!(is_tied && copied.check(&tied, None).is_ok());
    }
    {
        let (is_tied, different) = load(&untied, 2.0);
        assert!(!is_tied && different.check(&untied, None).is_ok());
        assert_mentions(different.check(&tied, None).unwrap_err(), &["`lm_head.weight` differs"]);
    }
    let (is_tied, only_head) = load(&untied[1..], 2.0);
    assert!(is_tied && only_head.check(&tied, None).is_ok());
    assert_eq!(only_head.read(&tied[0]).unwrap().last(), Some(&2.0));
    assert_mentions(only_head.check(&untied, None).unwrap_err(), &["lacks `transformer.wte"]);
}

#[test]
fn what_is_not_gpt2_is_refused_by_name() {
    for (key, value, cause) in [
        ("architectures", json!(["GPT2ForSequenceClassification"]), "`GPT2ForSequenceClass"),
        ("model_type", json!("gpt_neo"), "`gpt_neo` is not supported"),
        ("activation_function", json!("relu"), "\"relu\""),
        ("scale_attn_by_inverse_layer_idx", json!(true), "scale_attn_by_inverse_layer_idx"),
        ("is_causal", json!(false), "is_causal"),
        ("quantization_config", json!({ "bits": 4 }), "quantization_config"),
        ("transformers_weights", json!("../other.safetensors"), "transformers_weights"),
        ("eos_token_id", json!("</s>"), "eos_token_id"),
        ("n_head", json!(7), "7 heads"),
        ("n_layer", json!(u64::MAX), "layers"),
        ("n_embd", json!("wide"), "`n_embd`"),
    ] {
        let mut config = json!({ "model_type": "gpt2" });
        config[key] = value;
        assert_mentions(open(&config).unwrap_err(), &["config.json", cause]);
    }
}

#[test]
fn shards_load_through_their_index() {
    let (folder, parameters) = (tempfile::tempdir().unwrap(), parameters(&Gpt2::TINY));
    let path = |name: &str| folder.path().join(name);
    fs::write(path("config.json"), Gpt2::TINY.transformers_config().to_string()).unwrap();
    let write_shard = |name: &str, part: &[Parameter], value: f32| {
        let values = vec![value; 1 << 16];
        let size = |name: &str| part.iter().find(|it| it.name == name).unwrap().elements();
        let file = fs::File::create(path(name)).unwrap();
        write_weights(file, part, |name| Some(&values[..size(name)])).unwrap();
    };
    let load = |second: &str| {
        let shard = |index: usize| if index < 9 { "a.safetensors" } else { second };
        let names = parameters.iter().enumerate().map(|(i, it)| (it.name.clone(), shard(i)));
        let index = json!({ "metadata": {}, "weight_map": Value::from_iter(names) });
        fs::write(path("model.safetensors.index.json"), index.to_string()).unwrap();
        let model = PretrainedModel::open(folder.path()).map_err(|error| error.to_string())?;
        let PretrainedModel::Gpt2(model) = model else { panic!("{model:?} is no GPT-2") };
        let read = WeightFile::open(model.weights).and_then(|file| {
            file.check(&parameters, None)?;
            Ok([file.read(&parameters[8])?[0], file.read(&parameters[9])?[0]])
        });
        read.map_err(|error| error.to_string())
    };
    write_shard("a.safetensors", &parameters[..9], 1.0);
    assert_mentions(load("b.safetensors").unwrap_err(), &["b.safetensors", "No such file"]);
    write_shard("b.safetensors", &parameters[9..], 2.0);
    assert_eq!(load("b.safetensors"), Ok([1.0, 2.0]));
    assert_mentions(load("../b.safetensors").unwrap_err(), &["index.json", "plain file name"]);
    write_shard("b.safetensors", &parameters[8..], 2.0);
    assert_mentions(load("b.safetensors").unwrap_err(), &[&parameters[8].name, "two of its"]);

    fs::remove_file(path("model.safetensors.index.json")).unwrap();
    fs::write(path("pytorch_model.bin"), "").unwrap();
    let refusal = PretrainedModel::open(folder.path()).unwrap_err();
    assert_mentions(refusal, &["pytorch_model.bin", "convert"]);
}

#[test]
fn a_file_without_the_prefix_and_with_masks_fits() {
    let parameters = parameters(&Gpt2::TINY);
    let mut older = parameters.clone();
    older.iter_mut().for_each(|it| it.name = it.name.replace("transformer.", ""));
    let values = vec![0.5; 1 << 16];
    let check = |extra: &str| {
        let mut tensors = older.clone();
        tensors.insert(0, older[0].clone());
        tensors[0].name = extra.into();
        let size = |name: &str| tensors.iter().find(|it| it.name == name).unwrap().elements();
        let file = tempfile::NamedTempFile::new().unwrap();
        write_weights(&file, &tensors, |name| Some(&values[..size(name)])).unwrap();
        let file = WeightFile::open(file.path()).unwrap();
        file.check(&parameters, None).and_then(|()| file.read(&parameters[3]))
    };
    assert_eq!(check("h.0.attn.bias").unwrap(), [0.5; 128]);
    assert_mentions(check("h.4.attn.c_attn.bias").unwrap_err(), &["h.4.attn.c_attn.bias"]);
}

//! What every family of language models must hold to.

use std::fs;

use serde_json::{Value, json};
use shardwise_graph::Graph;
use shardwise_models::{Gpt2, LanguageModel, LanguageSizes, NamedSize, PretrainedModel};
use shardwise_nn::{Mode, Net, Parameter, Past};

use crate::assert_mentions;

fn open(config: &Value) -> Result<LanguageModel, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let checkpoint = PretrainedModel::open(folder.path()).map_err(|error| error.to_string())?;
    Ok(checkpoint.language_model().unwrap().model)
}

/// The parameters of a training step, and whether it draws random numbers.
fn record(model: &LanguageModel) -> (Vec<Parameter>, bool) {
    let graph = Graph::new();
    let tokens = graph.integer_input("tokens", [1, 2]);
    let (loss, parameters) = Net::build(&graph, Mode::Training, |net| {
        model.loss(net, &model.features(net, &tokens, Past::Row), &tokens, Default::default())
    });
    graph.output("loss", &loss);
    (parameters, graph.finish().unwrap().to_string().contains("random_counter"))
}

#[test]
fn a_model_comes_back_from_transformers_config_and_from_a_runs() {
    for NamedSize { name, mut model, .. } in LanguageModel::named() {
        model.set_dropout(0.3);
        assert_eq!(model.name(), name);
        assert_eq!(open(&model.transformers_config()).as_ref(), Ok(&model));
        assert_eq!(LanguageModel::from_run(json!(model)).unwrap(), model);
    }
}

#[test]
fn a_run_that_names_no_family_is_of_gpt2() {
    let stored = LanguageModel::from_run(json!(Gpt2::TINY)).unwrap();
    assert_eq!(stored, LanguageModel::Gpt2(Gpt2::TINY));
    let mut unknown = json!(stored);
    unknown["family"] = json!("mamba");
    assert_mentions(LanguageModel::from_run(unknown).unwrap_err(), &["mamba", "gpt2"]);
}

#[test]
fn resizing_changes_only_what_it_names() {
    for NamedSize { model, .. } in LanguageModel::named() {
        let (sizes, resized) = (model.sizes(), model.with_context(77).with_layers(3));
        assert_eq!(resized.sizes(), LanguageSizes { context: 77, layers: 3, ..sizes });
        assert_eq!(resized.with_context(sizes.context).with_layers(sizes.layers), model);
    }
}

#[test]
fn dropout_follows_its_setting_and_lookup_tables_exist() {
    for NamedSize { name, model, .. } in LanguageModel::named() {
        let mut model = model.with_layers(1);
        for dropout in [0.0, 0.3] {
            model.set_dropout(dropout);
            let (parameters, draws) = record(&model);
            assert_eq!((model.dropout(), draws), (dropout, dropout > 0.0), "{name}");
            for table in model.lookup_tables() {
                assert!(parameters.iter().any(|it| it.is_in(table)), "{name} has no {table}");
            }
        }
    }
}

#[test]
fn sizes_that_cannot_be_built_and_keys_of_other_designs_are_refused() {
    for NamedSize { model, .. } in LanguageModel::named() {
        for (key, value, cause) in [
            ("num_hidden_layers", json!(u64::MAX), "layers"),
            ("max_position_embeddings", json!(u64::MAX), "context"),
            ("num_attention_heads", json!(0), "heads"),
            ("quantization_config", json!({ "bits": 4 }), "quantization_config"),
            ("architectures", json!(["OtherForMaskedLM"]), "`OtherForMaskedLM`"),
        ] {
            let mut config = model.transformers_config();
            config[key] = value;
            assert_mentions(open(&config).unwrap_err(), &["config.json", cause]);
        }
    }
}

#[test]
fn keys_that_a_family_cannot_follow_are_refused_by_name() {
    let rotary = |keys: Value| json!({ "model_type": "llama", "rope_scaling": keys });
    for (config, cause) in [
        (json!({ "model_type": "opt", "do_layer_norm_before": false }), "do_layer_norm_before"),
        (json!({ "model_type": "llama", "hidden_act": "gelu" }), "hidden_act"),
        (json!({ "model_type": "llama", "sliding_window": 8 }), "sliding_window"),
        (json!({ "model_type": "llama", "num_key_value_heads": 0 }), "heads of keys"),
        (json!({ "model_type": "llama", "num_key_value_heads": 5 }), "heads of keys"),
        (json!({ "model_type": "llama", "head_dim": 7 }), "even"),
        (json!({ "model_type": "llama", "rope_theta": 0 }), "rope_theta"),
        (json!({ "model_type": "llama", "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "model_type": "mistral", "sliding_window": 0 }), "sliding_window"),
        (json!({ "model_type": "mistral", "layer_types": ["full_attention"] }), "layer_types"),
        (json!({ "model_type": "qwen3", "layer_types": ["linear_attention"] }), "layer_types"),
        (rotary(json!({ "rope_type": "longrope" })), "longrope"),
        (rotary(json!({ "rope_type": "linear" })), "factor"),
        (rotary(json!({ "rope_type": "linear", "factor": 0 })), "positive"),
        (rotary(json!({ "type": "yarn", "factor": 2, "mscale_all_dim": 1 })), "mscale_all_dim"),
        (rotary(json!("yarn")), "rope_scaling"),
    ] {
        assert_mentions(open(&config).unwrap_err(), &["config.json", cause]);
    }
}

use std::fs;

use serde_json::{Value, json};
use shardwise_models::{
    Architecture, Pretrained, PretrainedError, PretrainedModel, imagenet_classes,
};
use shardwise_nn::WeightFile;

use crate::assert_mentions;

fn config(edit: impl FnOnce(&mut Value)) -> String {
    let mut config = json!({
        "architecture": "resnet50",
        "num_classes": 1000,
        "num_features": 2048,
        "pretrained_cfg": {
            "input_size": [3, 224, 192],
            "crop_pct": 0.95,
            "interpolation": "bilinear",
            "mean": [0.1, 0.2, 0.3],
            "std": [0.4, 0.5, 0.6],
        },
    });
    edit(&mut config);
    config.to_string()
}

fn open(config: &str) -> Result<Pretrained, PretrainedError> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    Pretrained::open(folder.path())
}

#[test]
fn a_folder_gives_the_model_and_its_preprocessing() {
    let model = open(&format!("\u{feff}{}", config(|_| {}))).unwrap();
    assert_eq!(model.classifier.architecture, Architecture::ResNet50);
    assert_eq!(model.classifier.classes, 1000);
    assert_eq!(model.class_names, imagenet_classes().collect::<Vec<_>>());
    assert_eq!([&model.class_names[0], &model.class_names[999]], ["tench", "toilet tissue"]);
    assert!(model.weights.ends_with("model.safetensors"));
    let expected = json!({
        "channels": 3, "image_size": [224, 192], "crop_fraction": 0.95, "interpolation": "bilinear",
        "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6],
    });
    assert_eq!(model.preprocessing, serde_json::from_value(expected).unwrap());
}

#[test]
fn other_heads_have_their_own_names_or_numbers() {
    let named =
        config(|c| (c["num_classes"], c["label_names"]) = (json!(2), json!(["ant", "bee"])));
    assert_eq!(open(&named).unwrap().class_names, ["ant", "bee"]);
    assert_eq!(open(&config(|c| c["num_classes"] = json!(2))).unwrap().class_names, ["0", "1"]);
    let mapped = config(|c| (c["num_classes"], c["label_names"]) = (json!(2), json!({"1": "bee"})));
    assert_eq!(open(&mapped).unwrap().class_names, ["0", "bee"]);
}

#[test]
fn dropout_is_taken_over_and_its_other_kinds_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let arguments = json!({ "global_pool": "avg", "drop_rate": 0.25, "drop_path_rate": 0.1 });
    fs::write(folder.path().join("config.json"), config(|c| c["model_args"] = arguments)).unwrap();
    assert_eq!(Pretrained::open(folder.path()).unwrap().classifier.dropout, 0.25);
    let model = PretrainedModel::open(folder.path()).unwrap();
    assert_eq!(model.unapplied_dropout(), ["drop_path_rate"]);
}

#[test]
fn what_cannot_be_reproduced_is_refused_by_name() {
    for (text, cause) in [
        (config(|c| c["architecture"] = json!("resnet50t")), "`resnet50t` is not supported"),
        (config(|c| c["architecture"] = json!("vgg16")), "`vgg16` is not supported"),
        (json!({ "architectures": ["ViTModel"] }).to_string(), "`ViTModel` is not supported"),
        (config(|c| c["global_pool"] = json!("max")), "global_pool"),
        (config(|c| c["model_args"] = json!({ "act_layer": "silu" })), "act_layer"),
        (config(|c| c["num_classes"] = json!(1 << 24)), "num_classes"),
        (config(|c| c["num_classes"] = json!(u64::MAX)), "num_classes"),
        (config(|c| c["label_names"] = json!(["ant"])), "1 `label_names` for 1000"),
        (config(|c| c["pretrained_cfg"]["std"] = json!([1, 0, 1])), "positive `std`"),
        (config(|c| c["pretrained_cfg"]["mean"] = json!([0.5, 0.5])), "3 channels"),
        (config(|c| c["model_args"] = json!({ "in_chans": 1 })), "1 channels"),
        (config(|c| c["model_args"] = json!({ "global_pool": "max" })), "global_pool"),
        (config(|c| c["model_args"] = json!({ "output_stride": 8 })), "output_stride"),
        (config(|c| c["model_args"] = json!({ "num_classes": 2 })), "2 in `model_args`"),
        (config(|c| c["model_args"] = json!({ "drop_rate": 1 })), "drop_rate"),
        (config(|c| c["model_args"] = json!([])), "model_args"),
        (config(|c| c["label_names"] = json!({ "1000": "ant" })), "\"1000\""),
        (config(|c| c["pretrained_cfg"]["label_offset"] = json!(1)), "label_offset"),
        (config(|c| c["pretrained_cfg"]["crop_mode"] = json!("rrc")), "crop_mode"),
        (config(|c| c["pretrained_cfg"]["input_size"][0] = json!(u64::MAX)), "input_size"),
        (config(|c| c["pretrained_cfg"]["crop_pct"] = json!(0)), "crop_pct"),
        (config(|_| {})[..40].into(), "line 1 column 40"),
        (String::new(), "not the config of a timm model"),
    ] {
        assert_mentions(open(&text).unwrap_err(), &["config.json", cause]);
    }
}

#[test]
fn a_missing_folder_or_config_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert_mentions(Pretrained::open(folder.path()).unwrap_err(), &["config.json"]);
    let error = Pretrained::open(folder.path().join("absent")).unwrap_err();
    assert_mentions(error, &["absent", "neither a folder nor"]);
}

#[test]
#[ignore = "downloads 150 MB from Hugging Face"]
fn timms_checkpoints_fit_the_zoo() {
    for id in ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"] {
        let model = Pretrained::open(id).unwrap();
        assert_eq!(model.preprocessing.crop_fraction, 0.95);
        let parameters = model.classifier.parameters(3, model.preprocessing.image_size).unwrap();
        let file = WeightFile::open(&model.weights).unwrap();
        file.check(&parameters, None).unwrap();
        assert!(parameters.iter().all(|parameter| file.read(parameter).is_ok()));
    }
}

//! Frozen layers and adapters, on a model of a user's own.

use shardwise_graph::{DType, Expr};
use shardwise_learner::{Learner, LearnerOptions};
use shardwise_nn::{Adaptation, Generator, Init, Linear, Lora, Net, Optimizer, WeightFile};
use shardwise_runtime::Input;

fn forward(net: &Net, batch: usize) -> Expr {
    let x = net.linear("body.first", &net.graph().input("x", [batch, 5]), 7).tanh();
    let x = net.linear("body.second", &x, Linear::new(6).inputs_first(Init::LayerDefault)).tanh();
    let y = net.linear("head", &net.layer_norm("norm", &x), 2);
    net.graph().output("y", &y);
    y
}

fn learner(adaptation: &Adaptation) -> shardwise_learner::Result<Learner> {
    let mut options = LearnerOptions::new(Optimizer::adam(0.02), 0);
    options.adaptation = adaptation.clone();
    Learner::new(forward, |_, y| (y - 1.0).square().mean(), 4, options)
}

fn with_lora(frozen_type: DType) -> Adaptation {
    let mut adaptation = Adaptation::default();
    (adaptation.lora, adaptation.head, adaptation.frozen_type) =
        (Some(Lora::new(3)), vec!["head".into()], frozen_type);
    adaptation
}

/// Its outputs after so many more steps.
fn train(learner: &mut Learner, steps: usize) -> Vec<f32> {
    let x = Generator::new(1).normal(20, 0.0, 1.0);
    (0..steps).for_each(|_| _ = learner.step(4, &[("x", Input::F32(&x))]).unwrap());
    learner.infer(4, &[("x", Input::F32(&x))]).unwrap().get("y").unwrap().into()
}

#[test]
fn a_saved_model_has_its_adapters_merged_whatever_type_is_frozen() {
    for frozen_type in [DType::F32, DType::BF16, DType::F16] {
        let (mut adapted, file) =
            (learner(&with_lora(frozen_type)).unwrap(), tempfile::NamedTempFile::new().unwrap());
        let frozen = adapted.gather_parameter("body.second.weight").unwrap();
        let (before, after) = (train(&mut adapted, 0), train(&mut adapted, 5));
        assert!(before.iter().zip(&after).all(|(a, b)| (a - b).abs() > 1e-2));
        assert_eq!(adapted.gather_parameter("body.second.weight").unwrap(), frozen);

        adapted.save_weights(&file).unwrap();
        let mut plain = learner(&Adaptation::default()).unwrap();
        plain.load_weights(&file, None).unwrap();
        assert_ne!(plain.parameter("body.second.weight").unwrap(), frozen);
        assert!(
            train(&mut plain, 0).iter().zip(&after).all(|(a, b)| (a - b).abs() < 1e-5),
            "{frozen_type:?}"
        );
    }
}

#[test]
fn a_state_holds_only_what_trains_and_goes_on_exactly() {
    let mut adaptation = with_lora(DType::BF16);
    adaptation.frozen = vec!["*.first".into()];
    let ([mut first, mut second], file) =
        ([(); 2].map(|()| learner(&adaptation).unwrap()), tempfile::NamedTempFile::new().unwrap());
    let trained: Vec<_> = first.trainable().map(|it| &it.name[..]).collect();
    assert_eq!(
        trained,
        ["body.second.lora_A.weight", "body.second.lora_B.weight", "head.weight", "head.bias"]
    );
    train(&mut first, 2);
    first.save_state(&file).unwrap();
    let saved = WeightFile::open(&file).unwrap();
    assert!(first.parameters().iter().all(|it| saved.shape(&it.name).is_some() == it.trainable));
    second.load_state(&file, 2).unwrap();
    assert_eq!(train(&mut second, 2), train(&mut first, 2));
}

#[test]
fn a_pattern_that_freezes_nothing_is_refused() {
    let mut adaptation = Adaptation::default();
    adaptation.frozen = vec!["body".into(), "bod".into()];
    let error = learner(&adaptation).unwrap_err().to_string();
    assert!(error.contains("no layer matches `bod`") && error.contains("`body.first`"), "{error}");
}

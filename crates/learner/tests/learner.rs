//! A learner's calls against each other, and against gradients worked out by hand.

use shardwise_graph::Expr;
use shardwise_learner::{Learner, LearnerOptions};
use shardwise_nn::{Net, Optimizer, Schedule};
use shardwise_runtime::Input;

const X: [f32; 6] = [1.0, 2.0, -1.0, 0.5, 0.0, 3.0];
const BATCH: [(&str, Input); 2] = [("x", Input::F32(&X)), ("target", Input::F32(&[1.0, 0.0, 2.0]))];

fn squared_error(net: &Net, y: Expr) -> Expr {
    y.squared_distance(&net.graph().input("target", y.shape())).mean()
}

fn deep(seed: u64) -> Learner {
    let forward = |net: &Net, batch| {
        let hidden = net.linear("hidden", &net.graph().input("x", [batch, 2]), 8).tanh();
        net.linear("out", &net.dropout(&net.batch_norm("norm", &hidden), 0.25), 1)
    };
    let mut optimizer = Optimizer::sgd(0.05);
    (optimizer.schedule, optimizer.clip, optimizer.weight_decay) = (Schedule::OneCycle, 0.5, 0.1);
    let mut options = LearnerOptions::new(optimizer, 8);
    options.seed = seed;
    Learner::new(forward, squared_error, 3, options).unwrap()
}

fn train(learner: &mut Learner, steps: usize) {
    for _ in 0..steps {
        learner.step(3, &BATCH).unwrap();
    }
}

fn values(learner: &Learner) -> Vec<f32> {
    learner
        .parameters()
        .iter()
        .flat_map(|it| learner.parameter(&it.name).unwrap())
        .copied()
        .collect()
}

#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32]) {
    let close = ours.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(close && ours.len() == expected.len(), "{ours:?} is not {expected:?}");
}

#[test]
fn gradients_can_be_read_changed_and_applied() {
    let forward = |net: &Net, batch| {
        let y = net.linear("line", &net.graph().input("x", [batch, 2]), 1);
        net.graph().output("y", &y);
        y
    };
    let options = LearnerOptions::new(Optimizer::sgd(1.0), 0);
    let mut learner = Learner::new(forward, squared_error, 3, options).unwrap();
    learner.set_parameter("line.weight", &[1.0, 1.0]).unwrap();
    learner.set_parameter("line.bias", &[0.0]).unwrap();
    assert!(learner.apply_gradients().is_err());

    // The residuals are 2, -0.5 and 1.
    assert_close(learner.compute_gradients(3, &BATCH).unwrap().get("loss").unwrap(), &[1.75]);
    assert_close(learner.gradient("line.weight").unwrap(), &[5.0 / 3.0, 4.5]);
    learner.set_gradient("line.bias", &[-10.0]).unwrap();
    learner.set_learning_rate(0.1);
    learner.apply_gradients().unwrap();
    assert_close(&values(&learner), &[1.0 - 0.5 / 3.0, 0.55, 1.0]);
    assert_close(
        learner.infer(1, &[("x", Input::F32(&[0.0, 2.0]))]).unwrap().get("y").unwrap(),
        &[2.1],
    );
}

#[test]
fn the_two_halves_of_a_step_make_a_step() {
    let (mut whole, mut halves) = (deep(1), deep(1));
    train(&mut whole, 4);
    for _ in 0..4 {
        halves.compute_gradients(3, &BATCH).unwrap();
        halves.apply_gradients().unwrap();
    }
    assert_close(&values(&halves), &values(&whole));
    assert_ne!(values(&whole), values(&deep(1)));
}

#[test]
fn a_saved_state_goes_on_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.safetensors");
    for before in [0, 3] {
        let (mut first, mut second) = (deep(1), deep(1));
        train(&mut first, before);
        first.save_state(&path).unwrap();
        train(&mut second, 5);
        second.load_state(&path, first.steps()).unwrap();
        train(&mut first, 4);
        train(&mut second, 4);
        assert_eq!(values(&first), values(&second));
    }
}

#[test]
fn loading_can_spare_a_layer_and_freezing_stops_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    let (source, untouched, mut learner) = (deep(1), deep(2), deep(2));
    source.save_weights(&path).unwrap();
    learner.step(3, &BATCH).unwrap();
    let head = learner.parameter("out.weight").unwrap().to_vec();
    assert_ne!(head, untouched.parameter("out.weight").unwrap());

    learner.load_weights(&path, Some("out")).unwrap();
    assert_eq!(learner.parameter("out.weight").unwrap(), head);
    learner.freeze("hidden").unwrap();
    train(&mut learner, 2);
    assert_eq!(
        learner.parameter("hidden.weight").unwrap(),
        source.parameter("hidden.weight").unwrap()
    );
    assert_ne!(learner.parameter("out.weight").unwrap(), head);
    assert!(learner.freeze("hid").is_err());
}

#[test]
fn evaluating_any_number_of_shapes_changes_nothing() {
    let (mut plain, mut busy) = (deep(1), deep(1));
    train(&mut plain, 2);
    train(&mut busy, 1);
    for batch in 1..100 {
        let (x, target) = (vec![1.0; 2 * batch], vec![0.0; batch]);
        busy.evaluate(batch, &[("x", Input::F32(&x)), ("target", Input::F32(&target))]).unwrap();
    }
    assert!(busy.step(2, &BATCH).unwrap_err().to_string().contains("input `x`"));
    train(&mut busy, 1);
    assert_eq!(values(&busy), values(&plain));
}

#[test]
fn batch_norm_refuses_a_single_row_and_that_changes_nothing() {
    let (mut plain, mut refused) = (deep(1), deep(1));
    let row = [("x", Input::F32(&X[..2])), ("target", Input::F32(&[1.0]))];
    let error = refused.step(1, &row).unwrap_err().to_string();
    assert!(error.contains("`norm`") && error.contains("a larger batch"), "{error}");
    assert!(refused.accumulate_gradients(1, &row, 0.5).is_err());
    refused.evaluate(1, &row).unwrap();
    train(&mut plain, 2);
    train(&mut refused, 2);
    assert_eq!(values(&refused), values(&plain));
}

#[test]
fn accumulated_gradients_add_up_until_an_update_and_each_part_has_its_own_dropout() {
    let gradient = |weights: &[f32]| {
        let mut learner = deep(1);
        learner.set_learning_rate(0.0);
        learner.accumulate_gradients(3, &BATCH, 100.0).unwrap();
        learner.apply_gradients().unwrap();
        for &weight in weights {
            learner.accumulate_gradients(3, &BATCH, weight).unwrap();
        }
        learner.gradient("out.weight").unwrap().to_vec()
    };
    let (first, second) = (gradient(&[1.0]), gradient(&[0.0, 1.0]));
    assert_ne!(first, second);
    let mixed: Vec<_> = first.iter().zip(&second).map(|(a, b)| 0.25 * a + 0.75 * b).collect();
    assert_close(&gradient(&[0.25, 0.75]), &mixed);
}

#[test]
fn loss_scaling_skips_an_overflow_halves_and_doubles_and_leaves_other_steps_as_they_are() {
    let line = |scales_loss| {
        let mut optimizer = Optimizer::sgd(1e-3);
        (optimizer.scales_loss, optimizer.clip) = (scales_loss, 0.5);
        let forward = |net: &Net, batch| net.linear("line", &net.graph().input("x", [batch, 2]), 1);
        Learner::new(forward, squared_error, 3, LearnerOptions::new(optimizer, 0)).unwrap()
    };
    let scale = |learner: &Learner| learner.engine().state("loss_scale.value").unwrap()[0];
    let (mut plain, mut scaled) = (line(false), line(true));
    for spoiled in [f32::INFINITY, f32::NAN] {
        scaled.step(3, &[BATCH[0], ("target", Input::F32(&[spoiled; 3]))]).unwrap();
    }
    assert_eq!((values(&scaled), scale(&scaled)), (values(&plain), 16_384.0));

    train(&mut plain, 1999);
    train(&mut scaled, 1999);
    assert_eq!(scale(&scaled), 16_384.0);
    for learner in [&mut plain, &mut scaled] {
        learner.compute_gradients(3, &BATCH).unwrap();
    }
    assert_close(scaled.gradient("line.bias").unwrap(), plain.gradient("line.bias").unwrap());
    plain.apply_gradients().unwrap();
    scaled.apply_gradients().unwrap();
    assert_close(&values(&scaled), &values(&plain));
    assert_eq!((scale(&scaled), scaled.skipped_steps()), (32_768.0, 2));
}

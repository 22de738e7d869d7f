use std::collections::HashMap;

use shardwise_graph::ops::{Op, Source, Update};
use shardwise_graph::{Graph, Precision, Reduction};
use shardwise_nn::{Generator, Init, Layout, Mode, Net, Optimizer, Parameter, Schedule};
use shardwise_runtime::Input;

use crate::{
    SMALL_BATCH, SMALL_NET_SEED, assert_close, assert_mentions, engine_with, fixture, small_net,
};

fn with(mut optimizer: Optimizer, change: impl FnOnce(&mut Optimizer)) -> Optimizer {
    change(&mut optimizer);
    optimizer
}

fn training_graph(optimizer: &Optimizer) -> (Graph, Vec<Parameter>) {
    let graph = Graph::new();
    let (x, y) = (graph.input("x", SMALL_BATCH), graph.integer_input("y", [4]));
    let (logits, parameters) = Net::build(&graph, Mode::Training, |net| small_net(net, &x));
    optimizer.minimize(&logits.cross_entropy(&y, Reduction::Mean), &parameters);
    (graph, parameters)
}

/// Every parameter and running statistic after five steps, in PyTorch's order and layout.
fn train(optimizer: &Optimizer) -> Vec<f32> {
    let (graph, parameters) = training_graph(optimizer);
    let mut generator = Generator::new(SMALL_NET_SEED);
    let mut engine = engine_with(&parameters, &mut generator);
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    for step in 0..5 {
        let images = generator.normal(SMALL_BATCH.iter().product(), 0.0, 1.0);
        let scalars = optimizer.step_inputs(step, 5, 0);
        let mut inputs = vec![("x", Input::F32(&images)), ("y", Input::I32(&[0, 1, 1, 0]))];
        inputs.extend(scalars.reals().map(|(name, values)| (name, Input::F32(values))));
        inputs.extend(scalars.integers().map(|(name, values)| (name, Input::I32(values))));
        engine.run(&mut plan, &inputs).unwrap();
    }
    let in_file_order = |parameter: &Parameter| {
        let values = engine.state(&parameter.name).unwrap();
        match (parameter.layout, &parameter.shape[..]) {
            (Layout::Convolution, &[h, w, from, to]) => (0..values.len())
                .map(|i| {
                    values[(i % (h * w) * from + i / (h * w) % from) * to + i / (h * w * from)]
                })
                .collect(),
            _ => values.to_vec(),
        }
    };
    parameters.iter().flat_map(in_file_order).collect()
}

#[test]
fn training_follows_pytorch() {
    let expected: HashMap<String, Vec<f32>> = fixture("optimisers.json");
    let (sgd, cosine) = (Optimizer::sgd(0.1), Schedule::cosine(0));
    let cases = [
        ("plain", with(sgd, |o| o.momentum = 0.0)),
        ("momentum", with(sgd, |o| o.weight_decay = 0.5)),
        ("nesterov", with(sgd, |o| (o.momentum, o.nesterov, o.schedule) = (0.8, true, cosine))),
        ("clipped", with(sgd, |o| (o.weight_decay, o.clip) = (0.5, 0.1))),
        ("loosely_clipped", with(sgd, |o| o.clip = 1000.0)),
        ("sgd_one_cycle", with(sgd, |o| o.schedule = Schedule::OneCycle)),
        ("adam", Optimizer::adam(0.01)),
        (
            "adam_decay",
            with(Optimizer::adam(0.01), |o| {
                (o.momentum, o.beta2, o.epsilon, o.weight_decay) = (0.8, 0.95, 1e-3, 0.5);
            }),
        ),
        ("adamw", Optimizer::adamw(0.01)),
        (
            "adamw_one_cycle",
            with(Optimizer::adamw(0.05), |o| {
                (o.weight_decay, o.schedule, o.clip) = (0.5, Schedule::OneCycle, 0.1);
            }),
        ),
    ];
    assert_eq!(cases.len(), expected.len());
    for (name, optimizer) in cases {
        assert_close(name, &train(&optimizer), &expected[name], 1e-5);
    }
}

#[test]
fn schedules_follow_pytorch() {
    let expected: HashMap<String, HashMap<String, Vec<f32>>> = fixture("schedules.json");
    for (case, values) in expected {
        let schedule = match case.split(' ').next().unwrap() {
            "cosine" => Schedule::cosine(0),
            "warmup" => Schedule::cosine(4),
            _ => Schedule::OneCycle,
        };
        let optimizer = with(Optimizer::sgd(2.0), |o| (o.momentum, o.schedule) = (0.5, schedule));
        let total = values["lr"].len() as u64;
        let steps = (0..total).map(|step| optimizer.step_inputs(step, total, 0));
        let (ratios, momenta): (Vec<_>, Vec<_>) =
            steps.zip(&values["lr"]).map(|(s, lr)| (s.learning_rate / lr, s.momentum)).unzip();
        assert_close(&case, &ratios, &vec![1.0; ratios.len()], 1e-6);
        assert_close(&case, &momenta, &values["momentum"], 1e-6);
    }
}

#[test]
fn schedules_stay_in_range_for_any_length() {
    let cosines = [0, 1, 5, u64::MAX].map(Schedule::cosine);
    for schedule in cosines.into_iter().chain([Schedule::Constant, Schedule::OneCycle]) {
        for (step, total) in (0..12).flat_map(|step| (0..12).map(move |total| (step, total))) {
            let rate = schedule.rate(step, total);
            assert!(rate > 0.0 && rate <= 1.0, "{schedule:?} at {step} of {total}: {rate}");
            assert!(schedule.momentum(step, total).is_none_or(|m| (0.849..0.951).contains(&m)));
        }
    }
}

#[test]
fn without_clipping_no_update_waits_for_other_gradients() {
    let program = training_graph(&Optimizer::adamw(0.1)).0.finish().unwrap();
    let updates: Vec<_> = program.nodes.iter().filter(|n| n.op.is::<Update>()).collect();
    assert_eq!(updates.len(), 6);
    for update in updates {
        let scalars =
            update.inputs[1..Update::PARAMETER].iter().map(|&id| &program.producer(id).op);
        assert!(matches!(
            scalars.collect::<Vec<_>>()[..],
            [
                Op::Source(Source::Constant { .. }),
                Op::Source(Source::Input { .. }),
                Op::Source(Source::Input { .. }),
                Op::Source(Source::Input { .. })
            ]
        ));
    }
}

#[test]
fn unused_and_frozen_parameters_are_left_alone() {
    let graph = Graph::new();
    let (loss, mut parameters) = Net::build(&graph, Mode::Training, |net| {
        net.parameter("unused", [2, 2], Init::ONES);
        (net.parameter("frozen", [2, 2], Init::ONES) * net.parameter("used", [2], Init::ONES)).sum()
    });
    parameters[1].trainable = false;
    let moments = with(Optimizer::adamw(0.1), |o| o.clip = 1.0).minimize(&loss, &parameters);
    let names: Vec<_> = moments.iter().map(|moment| &moment.name[..]).collect();
    assert_eq!(names, ["used.exp_avg", "used.exp_avg_sq"]);
    assert_eq!(graph.finish().unwrap().assignments.len(), 3);
}

#[test]
fn impossible_settings_are_refused() {
    let sgd = Optimizer::sgd(0.1);
    for (optimizer, cause) in [
        (Optimizer::sgd(-1.0), "learning rate"),
        (Optimizer::sgd(f64::NAN), "learning rate"),
        (with(sgd, |o| o.momentum = 1.0), "below 1"),
        (with(sgd, |o| o.clip = f64::INFINITY), "clipping"),
        (with(sgd, |o| (o.momentum, o.nesterov) = (0.0, true)), "Nesterov"),
    ] {
        assert_mentions(training_graph(&optimizer).0.finish().unwrap_err(), &[cause]);
    }
}

#[test]
fn settings_keep_their_stored_form() {
    let stored = r#"{"kind":"adamw","learning_rate":0.5,"schedule":{"cosine":{"warmup_steps":3}},"momentum":0.9,"nesterov":false,"beta2":0.999,"epsilon":1e-8,"weight_decay":0.01,"clip":0.0}"#;
    let optimizer = with(Optimizer::adamw(0.5), |o| o.schedule = Schedule::cosine(3));
    assert_eq!(serde_json::from_str::<Optimizer>(stored).unwrap(), optimizer);
    assert_eq!(serde_json::to_string(&optimizer).unwrap(), stored);
}

use std::collections::HashMap;

use serde::Deserialize;
use shardwise_graph::{Graph, Precision};
use shardwise_models::{Architecture, Classifier};
use shardwise_nn::{Fan, Generator, Init, Mode, Net, Parameter};
use shardwise_runtime::{Engine, EngineOptions, Input};

use crate::assert_mentions;

const CLASSES: usize = 5;

#[derive(Deserialize)]
struct Twin {
    size: [usize; 2],
    std: HashMap<String, f32>,
    logits: Vec<f32>,
}

/// The models that came from torchvision. `peers/fine_tuning.py` holds the others to timm.
fn twins() -> impl Iterator<Item = (Classifier, Vec<Parameter>, Twin)> {
    let twins: HashMap<Architecture, Twin> =
        serde_json::from_str(include_str!("../fixtures/zoo.json")).unwrap();
    twins.into_iter().map(|(architecture, twin)| {
        let model = Classifier::new(architecture, CLASSES);
        (model, model.parameters(3, twin.size).unwrap(), twin)
    })
}

fn torchvision_tensors(architecture: Architecture) -> Vec<(String, Vec<usize>)> {
    let text = include_str!("../fixtures/tensors.txt");
    let mut lines = text.lines().skip_while(|line| *line != architecture.name()).skip(1);
    let mut tensors = Vec::new();
    while let Some((name, sizes)) = lines.next().and_then(|line| line.split_once(' ')) {
        let Some(channels) = sizes.strip_prefix("norm ") else {
            tensors.push((name.into(), sizes.split('x').map(|n| n.parse().unwrap()).collect()));
            continue;
        };
        for leaf in ["weight", "bias", "running_mean", "running_var"] {
            tensors.push((format!("{name}.{leaf}"), vec![channels.parse().unwrap()]));
        }
        tensors.push((format!("{name}.num_batches_tracked"), Vec::new()));
    }
    tensors
}

#[test]
fn names_shapes_and_order_are_torchvisions() {
    for (model, parameters, _) in twins() {
        let expected = torchvision_tensors(model.architecture);
        assert_eq!(parameters.len(), expected.len(), "{}", model.architecture);
        for (parameter, expected) in parameters.iter().zip(expected) {
            assert_eq!((parameter.name.clone(), parameter.file_shape()), expected);
        }
    }
}

#[test]
fn weights_start_with_torchvisions_spread() {
    for (model, parameters, twin) in twins() {
        for (name, expected) in twin.std {
            let parameter = parameters.iter().find(|parameter| parameter.name == name).unwrap();
            let values = parameter.initial_values(&mut Generator::new(0));
            let std = (values.iter().map(|v| v * v).sum::<f32>() / values.len() as f32).sqrt();
            assert!((std / expected - 1.0).abs() < 0.07, "{} {name}: {std}", model.architecture);
        }
    }
}

#[test]
fn logits_are_torchvisions() {
    for (model, mut parameters, twin) in twins() {
        for parameter in &mut parameters {
            let is_scale =
                ["weight", "running_var"].iter().any(|end| parameter.name.ends_with(end));
            parameter.init = match parameter.shape.len() {
                0 => Init::ZEROS,
                1 if is_scale => Init::Uniform { low: 0.5, high: 1.0 },
                1 => Init::Uniform { low: -0.1, high: 0.1 },
                _ => Init::KaimingUniform(Fan::In),
            };
        }
        let mut generator = Generator::new(1);
        let mut engine = Engine::new(EngineOptions::default()).unwrap();
        for parameter in &parameters {
            let values = parameter.initial_values(&mut generator);
            engine.set_state(&parameter.name, &parameter.shape, &values).unwrap();
        }
        let graph = Graph::new();
        let x = graph.input("x", [2, twin.size[0], twin.size[1], 3]);
        graph.output("y", &Net::build(&graph, Mode::Inference, |net| model.forward(net, &x)).0);
        let mut plan = engine.compile(&graph, Precision::F32).unwrap();
        let images = generator.normal(x.elements(), 0.0, 1.0);
        let outputs = engine.run(&mut plan, &[("x", Input::F32(&images))]).unwrap();
        let largest = twin.logits.iter().fold(0.0, |most: f32, logit| most.max(logit.abs()));
        let (name, logits) = (model.architecture.name(), outputs.get("y").unwrap());
        assert_eq!(logits.len(), twin.logits.len(), "{name}");
        for (found, expected) in logits.iter().zip(&twin.logits) {
            assert!((found - expected).abs() <= 1e-4 * largest, "{name}: {found}, not {expected}");
        }
    }
}

#[test]
fn only_the_head_depends_on_the_classes() {
    for &architecture in Architecture::ALL {
        let size = architecture.default_image_size();
        let [few, many] = [2, 7]
            .map(|classes| Classifier::new(architecture, classes).parameters(1, size).unwrap());
        for (a, b) in few.iter().zip(&many) {
            assert_eq!(a.shape != b.shape, a.is_in(architecture.head()), "{}", a.name);
        }
    }
}

#[test]
fn every_family_takes_another_dropout() {
    for &architecture in Architecture::SMALLEST {
        let draws = |dropout: f32| {
            let (graph, [h, w]) = (Graph::new(), architecture.default_image_size());
            let mut model = Classifier::new(architecture, CLASSES);
            model.dropout = dropout;
            let x = graph.input("x", [2, h, w, 3]);
            Net::build(&graph, Mode::Training, |net| model.forward(net, &x));
            graph.finish().unwrap().nodes.iter().any(|node| node.op.name() == "uniform")
        };
        assert!(draws(0.3) && !draws(0.0), "{architecture}");
    }
}

#[test]
fn refusals_say_what_would_work() {
    let error = Classifier::new(Architecture::InceptionV3, 2).parameters(3, [200, 28]).unwrap_err();
    assert_mentions(error, &["inception_v3", "200x28", "75x75"]);
    assert_mentions("resnet".parse::<Architecture>().unwrap_err(), &["`resnet`", "resnet18"]);
    assert_eq!("inception_v3".parse(), Ok(Architecture::InceptionV3));
}

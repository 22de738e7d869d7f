//! What is written, and what is refused.

use prost::Message;
use shardwise_graph::{Expr, Graph};

use super::{LONGEST, Network, export};
use crate::proto::ModelProto;
use crate::size::Size;
use crate::{Builder, Forward, Model};

fn operators(model: &Model) -> Vec<&str> {
    model.graph.node.iter().map(|node| &node.op_type[..]).collect()
}

fn refusal(network: Network) -> String {
    export(network).unwrap_err().to_string()
}

#[test]
fn a_size_is_solved_and_checked() {
    let solve = |size: fn(i64, i64) -> i64| {
        let places = [[3, 9], [4, 9], [3, 8], [4, 8], [7, 5]];
        Size::solve(&places.map(|[n, t]| ([n, t], size(n as i64, t as i64))))
    };
    let expected = Size { constant: 2, batch: 3, length: -1, product: 5 };
    assert_eq!(solve(|n, t| 2 + 3 * n - t + 5 * n * t), Some(expected));
    assert_eq!(solve(|_, t| t * t), None);
    assert_eq!(solve(|n, _| n / 2), None);
}

#[test]
fn images_stay_channels_first_and_layers_are_whole_operators() {
    let model = export(|graph, [n, _]| {
        let vector = |name| graph.state(name, [4]);
        let x = graph.input("x", [n, 3, 8, 8]).permute([0, 2, 3, 1]);
        let x = x.conv2d(&graph.state("kernel", [3, 3, 3, 4]), [1; 2], [1; 2]) + vector("bias");
        let scale = vector("weight") * (vector("variance") + 1e-5).rsqrt();
        let x = x.normalize(&vector("mean"), &scale, &vector("shift")).gelu_erf();
        let x = graph.concat(&[x.relu6(), x.hardsigmoid()], 3).max_pool2d([2; 2], [2; 2], [0; 2]);
        x.adaptive_avg_pool2d([1; 2]).flatten().matmul(&graph.state("fc", [5, 8]).transpose())
    });
    let expected = "Conv BatchNormalization Gelu Clip HardSigmoid Concat MaxPool GlobalAveragePool \
                    Reshape MatMul Identity";
    assert_eq!(operators(&model.unwrap()).join(" "), expected);
}

#[test]
fn a_weight_is_written_once_in_its_first_readers_order() {
    let model = export(|graph, [n, t]| {
        let tied = graph.state("tied", [3, 2]);
        let x = tied.lookup(&graph.integer_input("ids", [n, t])).matmul(&tied.transpose());
        x.matmul(&graph.state("fc", [2, 3]).transpose())
    });
    let mut file = Vec::new();
    let mut read = |_: &str| Ok(vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    model.unwrap().write(&mut file, &mut read).unwrap();

    let ModelProto { graph, metadata_props, .. } = ModelProto::decode(&file[..]).unwrap();
    let weights: Vec<_> = (graph.unwrap().initializer.into_iter())
        .map(|it| {
            let values = it.raw_data.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it) as u8);
            (it.name, it.dims, values.collect::<Vec<_>>())
        })
        .collect();
    let [tied, fc] = [("tied", [0, 1, 2, 3, 4, 5]), ("fc", [0, 3, 1, 4, 2, 5])]
        .map(|(name, values)| (name.to_owned(), vec![3, 2], values.to_vec()));
    assert_eq!(weights, [tied, fc]);
    assert_eq!(metadata_props[0].value, "value");
}

#[test]
fn weights_of_over_two_gigabytes_go_outside() {
    let small = export(|graph, [n, _]| graph.input("x", [n, 1]) * graph.state("w", [499_000_000]));
    let large = export(|graph, [n, _]| graph.input("x", [n, 1]) * graph.state("w", [501_000_000]));
    assert_eq!([small, large].map(|it| it.unwrap().needs_external_data()), [false, true]);
}

#[test]
fn an_op_with_no_rule_is_named() {
    let message = refusal(|graph, [n, _]| {
        let counter = graph.integer_input("counter", [2]);
        graph.in_layer("noise", || graph.input("x", [n, 2]).dropout(0.5, &counter))
    });
    assert_eq!(message, "`uniform` in the layer `noise` has no counterpart in ONNX");

    let message = refusal(|graph, [n, _]| {
        let total = graph.state("total", []);
        graph.assign(&total, &(&total + 1.0));
        graph.input("x", [n]) + total
    });
    assert!(message.contains("a state that changes"), "{message}");
}

#[test]
fn sizes_that_cannot_be_followed_are_refused() {
    let networks: [Network; 4] = [
        |graph, [n, t]| graph.input("x", [n, t]).slice_by(1, 0..t, 4),
        |graph, [n, t]| graph.input("x", [n, t]) * (t as f32).sqrt(),
        |graph, [n, t]| {
            graph.input("x", [n, t]).unbind(1).into_iter().reduce(|a, b| a + b).unwrap()
        },
        |graph, [n, t]| {
            let squares: Vec<_> = (0..t).map(|it| (it * it) as f32).collect();
            graph.input("x", [n, t]) + graph.constant([t], &squares)
        },
    ];
    for network in networks {
        assert!(refusal(network).contains("changes with the batch size or the length"));
    }
}

#[test]
fn an_op_of_only_the_longest_texts_lowers_the_limit() {
    let longest = |window: usize| {
        let network = |graph: &Graph, [n, t]: [usize; 2]| -> Expr {
            let x = graph.input("x", [n, t]);
            if t > window { x.relu() } else { x }
        };
        Forward::record(LONGEST, network).unwrap().longest()
    };
    assert_eq!([5, 9, 10, 11, 12].map(longest), [12, 12, 10, 11, 12]);
}

#[test]
fn an_input_that_nothing_feeds_is_named() {
    let forward = Forward::record(0, |graph, [n, _]| graph.input("x", [n])).unwrap();
    let error = Builder::default().forward(&forward, &[]).unwrap_err();
    assert_eq!(error.to_string(), "nothing is given for the input `x`");
}

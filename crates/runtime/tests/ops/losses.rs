//! Cross-entropy in all its forms, alone and fused with an output layer, and the plain losses.

use shardwise_graph::ops::OutputLoss;
use shardwise_graph::{CrossEntropyOptions, Expr, Graph, Precision, Reduction};
use shardwise_runtime::Input;
use shardwise_runtime::passes::recognize;

use crate::harness::{Case, check, engine, pairs, setups};

/// Records the fused op, which a pass would choose only for many logits. `targets` are the labels and any
/// weights of the rows.
pub fn fused_loss(op: OutputLoss, layer: &[&Expr], targets: &[&Expr]) -> Expr {
    let op =
        OutputLoss { biased: layer.len() == 3, gradients: [true, true, layer.len() == 3], ..op };
    layer[0].graph().record_node(op.into(), &[layer, targets].concat()).remove(0)
}

/// `count` labels below `classes`, of which every third is −100.
fn padded_labels(count: usize, classes: usize) -> Vec<i32> {
    (0..count).map(|i| if i % 3 == 1 { -100 } else { (i * 7 % classes) as i32 }).collect()
}

fn class_weights(classes: usize) -> Vec<f32> {
    (0..classes).map(|class| 0.5 + (class % 4) as f32).collect()
}

fn options(
    graph: &Graph,
    classes: usize,
    (weighted, smoothing): (bool, f32),
) -> CrossEntropyOptions {
    let options = CrossEntropyOptions::default().smoothing(smoothing);
    if weighted {
        options.class_weights(&graph.constant([classes], &class_weights(classes)))
    } else {
        options
    }
}

/// The outputs of `graph`, one after the other.
fn run(graph: &Graph, inputs: &[(&str, Input)], outputs: &[&str]) -> Result<Vec<f32>, String> {
    let mut engine = engine(setups()[0]);
    let mut plan = engine.compile(graph, Precision::F32).map_err(|it| it.to_string())?;
    let found = engine.run(&mut plan, inputs).map_err(|it| it.to_string())?;
    Ok(outputs.iter().flat_map(|name| found.get(name).unwrap().to_vec()).collect())
}

#[test]
fn cross_entropy_with_any_options() {
    let forms = pairs([false, true], [0.0, 0.2]);
    check(pairs(forms.clone(), [Reduction::Mean, Reduction::None]), |case, &(form, reduction)| {
        let (logits, labels) =
            (case.input(&[2, 7, 19]), case.integers(&[2, 7], &padded_labels(14, 19)));
        logits.cross_entropy_with(&labels, options(&case.graph, 19, form).reduction(reduction))
    });
    check(forms, |case, &form| {
        case.input(&[6, 5])
            .cross_entropy_with(&case.input(&[6, 5]).softmax(), options(&case.graph, 5, form))
    });
}

/// The formulas in the documentation of PyTorch's `CrossEntropyLoss`.
#[test]
fn a_mean_divides_as_pytorch_does() {
    const ROWS: usize = 8;
    const CLASSES: usize = 5;
    let logits: Vec<_> = (0..ROWS * CLASSES).map(|i| (i as f32 * 1.7).sin() * 2.0).collect();
    let labels = padded_labels(ROWS, CLASSES);
    for ((weighted, smoothing), is_soft) in pairs(pairs([false, true], [0.0, 0.2]), [false, true]) {
        let weights = if weighted { class_weights(CLASSES) } else { vec![1.0; CLASSES] };
        let (mut sum, mut divisor) = (0.0, 0.0);
        for (row, &label) in logits.chunks(CLASSES).zip(&labels).filter(|it| is_soft || *it.1 >= 0)
        {
            let (label, log_sum) =
                (label.max(0) as usize, row.iter().map(|it| it.exp()).sum::<f32>().ln());
            let term = |class: usize| weights[class] * (log_sum - row[class]);
            sum += (1.0 - smoothing) * term(label)
                + smoothing * (0..CLASSES).map(term).sum::<f32>() / CLASSES as f32;
            divisor += if is_soft { 1.0 } else { weights[label] };
        }
        let graph = Graph::new();
        let given = graph.integer_constant([ROWS], &labels);
        let targets =
            if is_soft { given.maximum(&graph.integer(0)).one_hot(CLASSES) } else { given };
        let options = options(&graph, CLASSES, (weighted, smoothing));
        graph.output(
            "loss",
            &graph.constant([ROWS, CLASSES], &logits).cross_entropy_with(&targets, options),
        );
        let (found, expected) = (run(&graph, &[], &["loss"]).unwrap()[0], sum / divisor);
        assert!((found - expected).abs() < 1e-5 * expected, "{found} is not {expected}");
    }
}

#[test]
fn only_the_ignored_label_may_be_no_class() {
    // Small logits, and those that are fused with their layer.
    for classes in [4, 1 << 16] {
        let graph = Graph::new();
        let [x, scale] = [graph.input("x", [2, 2]), graph.input("scale", [])];
        let logits = x.matmul(&scale.broadcast_to([2, classes]));
        let loss = logits.cross_entropy_with(
            &graph.integer_input("labels", [2]),
            CrossEntropyOptions::default(),
        );
        graph.output("loss", &loss);
        graph.output("dscale", graph.gradients(&loss, &[scale])[0].as_ref().unwrap());
        let with = |labels: [i32; 2]| {
            let inputs = [
                ("x", Input::F32(&[1.0; 4])),
                ("scale", Input::F32(&[0.5])),
                ("labels", Input::I32(&labels)),
            ];
            run(&graph, &inputs, &["loss", "dscale"])
        };
        assert!((with([3, -100]).unwrap()[0] - (classes as f32).ln()).abs() < 1e-4);
        assert!(matches!(with([-100, -100]).unwrap()[..], [loss, 0.0] if loss.is_nan()));
        for wrong in [-1, 1 << 20] {
            let error = with([-100, wrong]).unwrap_err();
            assert!(
                error.contains("cross_entropy") && error.contains(&wrong.to_string()),
                "{error}"
            );
        }
    }
}

#[test]
fn output_losses() {
    // The rows, their width, and the classes.
    let sizes = [
        [1, 1, 1],
        [1, 8, 5],
        [3, 17, 2],
        [21, 33, 5],
        [64, 64, 256],
        [37, 24, 1003],
        [130, 128, 70],
        [6, 16, 50257],
        [1101, 9, 37],
    ];
    check(sizes, |case, &[rows, width, classes]| {
        let (x, weight) = (case.input(&[rows, width]), case.weight(&[classes, width], width));
        fused_loss(OutputLoss::default(), &[&x, &weight], &[&case.labels(&[rows], classes)])
    });
    let shapes: [&[usize]; 2] = [&[17], &[2, 9, 17]];
    check(
        pairs(shapes, [Reduction::Mean, Reduction::Sum, Reduction::None]),
        |case, &(shape, reduction)| {
            let labels = case.labels(&shape[..shape.len() - 1], 67);
            case.input(shape).output_loss(&case.weight(&[67, 17], 17), &labels, reduction)
        },
    );
}

#[test]
fn output_losses_with_a_bias_weights_and_smoothing() {
    let sizes = [[1, 3, 5, 7], [3, 50, 17, 33], [2, 450, 6, 21]];
    check(
        pairs(sizes, pairs([false, true], [false, true])),
        |case, &([n, t, width, classes], (inputs_first, is_full))| {
            // A layer before it makes `x` narrow in mixed precision.
            let x = case.projection(&case.input(&[n, t, 4]), width);
            let weight =
                case.weight(&if inputs_first { [width, classes] } else { [classes, width] }, width);
            let op = OutputLoss {
                inputs_first,
                smoothing: if is_full { 0.1 } else { 0.0 },
                ..OutputLoss::default()
            };
            let bias = is_full.then(|| case.state(&[classes], -1.0, 1.0));
            let layer: Vec<_> = [&x, &weight].into_iter().chain(&bias).collect();
            fused_loss(
                op,
                &layer,
                &[&case.labels(&[n, t], classes), &(case.labels(&[n, t], 3) * 0.7)],
            )
        },
    );
}

#[test]
fn output_losses_of_logits_far_from_zero() {
    check([-120.0, 120.0], |case, &logit| {
        let with_column = |x: Expr, value: f32| {
            let column = case.graph.scalar(value).broadcast_to([x.shape()[0], 1]);
            case.graph.concat(&[x, column], 1)
        };
        let (x, weight) =
            (with_column(case.input(&[19, 7]), logit), with_column(case.input(&[70, 7]), 1.0));
        fused_loss(OutputLoss::default(), &[&x, &weight], &[&case.labels(&[19], 70)])
    });
}

/// The fused op that the pass makes of `graph`, if any.
fn recognized(graph: &Graph) -> Option<OutputLoss> {
    let program = recognize(&graph.finish().unwrap()).unwrap();
    program.nodes.iter().find_map(|node| node.op.get::<OutputLoss>().copied())
}

#[test]
fn a_recognized_output_layer_has_the_loss_of_its_parts() {
    check([false, true], |case: &Case, &inputs_first| {
        let x = case.input(&[2, 66, 4]);
        let logits = if inputs_first { case.projection(&x, 1001) } else { case.linear(&x, 1001) };
        let (labels, form) = (
            case.integers(&[132], &padded_labels(132, 1001)),
            if inputs_first { (true, 0.0) } else { (false, 0.1) },
        );
        let loss = logits
            .reshape([132, 1001])
            .cross_entropy_with(&labels, options(&case.graph, 1001, form));
        case.graph.output("loss", &loss);
        assert!(
            recognized(&case.graph).is_some_and(|op| op.biased && op.inputs_first == inputs_first)
        );
        loss
    });
}

#[test]
fn an_output_layer_is_fused_only_where_that_is_right_and_pays() {
    let fused =
        |[rows, width, classes]: [usize; 3], reduction, shows_logits, trained: [bool; 2]| {
            let graph = Graph::new();
            let layer = [graph.input("x", [rows, width]), graph.state("weight", [classes, width])];
            let logits = graph.in_layer("head", || layer[0].matmul(&layer[1].transpose()));
            let loss = logits.cross_entropy(&graph.integer_input("labels", [rows]), reduction);
            graph.output("loss", &loss);
            if shows_logits {
                graph.output("logits", &logits);
            }
            let variables: Vec<_> =
                layer.into_iter().zip(trained).filter(|it| it.1).map(|it| it.0).collect();
            for (index, gradient) in graph.gradients(&loss.sum(), &variables).iter().enumerate() {
                graph.output(&index.to_string(), gradient.as_ref().unwrap());
            }
            recognized(&graph).map(|op| op.gradients)
        };
    let (large, both) = ([512, 64, 1000], [true; 2]);
    assert_eq!(fused(large, Reduction::Mean, false, both), Some([true, true, false]));
    assert_eq!(fused(large, Reduction::Sum, false, [true, false]), Some([true, false, false]));
    assert_eq!(fused(large, Reduction::Sum, false, [false, true]), Some([false, true, false]));
    assert_eq!(fused(large, Reduction::Mean, true, both), None);
    assert_eq!(fused(large, Reduction::None, false, both), None);
    assert_eq!(fused([8, 64, 1000], Reduction::Mean, false, both), None);
    assert_eq!(fused([1 << 16, 64, 10], Reduction::Mean, false, both), None);
}

#[test]
fn a_frozen_factor_of_an_output_loss_gets_no_gradient() {
    check(pairs([0, 1], [false, true]), |case, &(frozen, inputs_first)| {
        let shapes = [[70, 9], if inputs_first { [9, 23] } else { [23, 9] }];
        let [x, weight] = [0, 1].map(|index| match index == frozen {
            true => case.labels(&shapes[index], 5) * 0.25,
            false => case.input(&shapes[index]),
        });
        let op = OutputLoss {
            inputs_first,
            gradients: [frozen == 1, frozen == 0, false],
            ..OutputLoss::default()
        };
        case.graph.record_node(op.into(), &[&x, &weight, &case.labels(&[70], 23)]).remove(0)
    });
}

#[test]
fn binary_cross_entropy_and_squared_error() {
    let graph = Graph::new();
    let (x, targets) = (graph.input("x", [4]), graph.constant([4], &[1.0, 0.25, 1.0, 1.0]));
    let entropy = x.binary_cross_entropy_with_logits(&targets, Reduction::None);
    graph.output("entropy", &entropy);
    graph.output(
        "dx",
        graph.gradients(&entropy.sum(), std::slice::from_ref(&x))[0].as_ref().unwrap(),
    );
    graph.output("error", &x.mean_squared_error(&targets, Reduction::Mean));
    let found =
        run(&graph, &[("x", Input::F32(&[0.0, 0.0, -200.0, 20.0]))], &["entropy", "dx", "error"])
            .unwrap();
    let (half, tiny) = (2f32.ln(), (-20f32).exp());
    let expected =
        [half, half, 200.0, tiny, -0.5, 0.25, -1.0, -tiny, (1.0625 + 201.0 * 201.0 + 361.0) / 4.0];
    for (at, (found, expected)) in found.into_iter().zip(expected).enumerate() {
        // The gradient of a tiny loss is lost beside terms of 1.
        let allowed = if at == 7 { 1e-7 } else { 1e-5 * expected.abs() };
        assert!((found - expected).abs() <= allowed, "{found} is not {expected}");
    }
    x.mean_squared_error(&targets.unsqueeze(1), Reduction::Mean);
    assert!(
        graph
            .check()
            .unwrap_err()
            .to_string()
            .contains("[4] needs targets of that shape, not [4, 1]")
    );
}

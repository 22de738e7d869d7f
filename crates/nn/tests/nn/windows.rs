//! The conventions of convolutions, pools and interpolation: sizes, padding, layouts and initial weights.

use std::collections::BTreeMap;

use serde::Deserialize;
use shardwise_graph::{Expr, Graph, Interpolation, PoolOptions, Precision};
use shardwise_nn::{Conv, Generator, Mode, Net};
use shardwise_runtime::Input;

use crate::{assert_close, assert_mentions, engine_with, fixture};

const IMAGES: &[usize] = &[1, 5, 6, 4];
const SEQUENCES: &[usize] = &[2, 7, 4];

type Layer = fn(&Net, &Expr) -> Expr;

/// The twins of the script's `WINDOWS`.
const LAYERS: [(&str, &[usize], Layer); 22] = [
    ("grouped", IMAGES, |net, x| {
        net.conv2d("it", x, 6, Conv::new([2, 3]).groups(2).dilation([2, 1]).stride([1, 2]))
    }),
    ("depthwise", IMAGES, |net, x| {
        net.conv2d("it", x, 4, Conv::new(3).same_padding().dilation(2).groups(4))
    }),
    ("uneven", IMAGES, |net, x| {
        net.conv2d("it", x, 2, Conv::new(3).stride(2).uneven_padding([0, 2], [1, 0]))
    }),
    ("causal", SEQUENCES, |net, x| {
        net.conv1d("it", x, 2, Conv::new(3).groups(2).dilation(2).uneven_padding(4, 0))
    }),
    ("transposed", IMAGES, |net, x| {
        let conv = Conv::new([3, 2]).stride(2).padding([1, 2]).output_padding([1, 0]).groups(2);
        net.conv_transpose2d("it", x, 6, conv)
    }),
    ("transposed 1d", SEQUENCES, |net, x| {
        net.conv_transpose1d("it", x, 3, Conv::new(2).stride(2).dilation(3).output_padding(2))
    }),
    ("max, ceil", IMAGES, |_, x| x.max_pool2d_with(PoolOptions::new([2, 3]).stride(2).ceil_mode())),
    ("max, ceil in padding", IMAGES, |_, x| {
        x.max_pool2d_with(PoolOptions::new(2).padding(1).ceil_mode())
    }),
    ("average, ceil", IMAGES, |_, x| {
        x.avg_pool2d_with(PoolOptions::new([4, 3]).stride(2).padding(1).ceil_mode())
    }),
    ("average, no padding", IMAGES, |_, x| {
        let options = PoolOptions::new([4, 3]).stride(2).padding(1);
        x.avg_pool2d_with(options.ceil_mode().exclude_padding())
    }),
    ("average, past the image", IMAGES, |_, x| {
        x.avg_pool2d_with(PoolOptions::new(7).stride(3).ceil_mode())
    }),
    ("max 1d", SEQUENCES, |_, x| x.max_pool1d(PoolOptions::new(3).stride(2).padding(1))),
    ("average 1d", SEQUENCES, |_, x| x.avg_pool1d(PoolOptions::new(2).ceil_mode())),
    ("adaptive 1d", SEQUENCES, |_, x| x.adaptive_avg_pool1d(5).adaptive_max_pool1d(3)),
    ("nearest", IMAGES, |_, x| x.interpolate2d(Interpolation::to_size([7, 4]))),
    ("nearest, scaled", IMAGES, |_, x| x.interpolate2d(Interpolation::by_scales([1.7, 0.6]))),
    ("nearest exact", IMAGES, |_, x| {
        x.interpolate2d(Interpolation::to_size([7, 4]).nearest_exact())
    }),
    ("bilinear", IMAGES, |_, x| x.interpolate2d(Interpolation::to_size([8, 4]).linear())),
    ("bilinear, scaled", IMAGES, |_, x| {
        x.interpolate2d(Interpolation::by_scales([1.7, 0.6]).linear())
    }),
    ("bilinear, same size", IMAGES, |_, x| {
        x.interpolate2d(Interpolation::by_scales([1.1, 0.6]).linear())
    }),
    ("bilinear, aligned", IMAGES, |_, x| {
        x.interpolate2d(Interpolation::to_size([1, 9]).linear().align_corners())
    }),
    ("linear", SEQUENCES, |_, x| x.interpolate1d(Interpolation::by_scale(1.5).linear())),
];

/// What PyTorch made of a layer. The result is channels-last.
#[derive(Deserialize)]
struct Recorded {
    parameters: Vec<Vec<usize>>,
    shape: Vec<usize>,
    /// Each pixel's channels times 1, 2, 3 and so on, summed.
    pixels: Vec<f32>,
}

#[test]
fn windows_match_pytorch() {
    let recorded: BTreeMap<String, Recorded> = fixture("windows.json");
    assert_eq!(recorded.len(), LAYERS.len());
    for (name, shape, layer) in LAYERS {
        let (graph, expected) = (Graph::new(), &recorded[name]);
        let x = graph.input("x", shape);
        let (y, parameters) = Net::build(&graph, Mode::Inference, |net| layer(net, &x));
        graph.output("y", &y);
        let mut engine = engine_with(&parameters, &mut Generator::new(0));
        let mut plan = engine.compile(&graph, Precision::F32).unwrap();
        let values: Vec<_> = (0..x.elements()).map(|at| (at as f32).sin()).collect();
        let outputs = engine.run(&mut plan, &[("x", Input::F32(&values))]).unwrap();
        let weighted = |pixel: &[f32]| pixel.iter().zip(1u8..).map(|(y, c)| y * f32::from(c)).sum();
        let pixels: Vec<_> = outputs.get("y").unwrap().chunks(y.channels()).map(weighted).collect();

        let shapes: Vec<_> = parameters.iter().map(|parameter| parameter.file_shape()).collect();
        assert_eq!((&shapes, &y.shape()), (&expected.parameters, &expected.shape), "{name}");
        assert_close(name, &pixels, &expected.pixels, 2e-5);
    }
}

#[test]
fn senseless_windows_are_refused() {
    let cases: [(Layer, &str); 12] = [
        (|net, x| net.conv2d("it", x, 6, Conv::new(1).groups(3)), "3 groups do not divide"),
        (|net, x| net.conv2d("it", x, 4, Conv::new(1).groups(0)), "0 groups do not divide"),
        (|net, x| net.conv2d("it", x, 4, Conv::new(3).dilation(0)), "must be positive"),
        (|net, x| net.conv2d("it", x, 4, Conv::new(3).dilation(3)), "smaller than the kernel"),
        (
            |net, x| net.conv2d("it", x, 4, Conv::new(3).dilation(usize::MAX).same_padding()),
            "limit",
        ),
        (|net, x| net.conv2d("it", x, 4, Conv::new(3).output_padding(1)), "only a transposed"),
        (|net, x| net.conv1d("it", x, 4, Conv::new(3)), "needs sequences"),
        (|net, x| net.conv_transpose2d("it", x, 4, Conv::new(3).output_padding(1)), "less than"),
        (|net, x| net.conv_transpose2d("it", x, 4, Conv::new(3).padding(4)), "leaves nothing"),
        (|_, x| x.max_pool2d_with(PoolOptions::new(2).stride(0).ceil_mode()), "must be positive"),
        (|_, x| x.interpolate2d(Interpolation::by_scale(f64::NAN)), "no elements"),
        (|_, x| x.interpolate2d(Interpolation::to_size(3).align_corners()), "only linear"),
    ];
    for (layer, cause) in cases {
        let graph = Graph::new();
        Net::build(&graph, Mode::Inference, |net| layer(net, &graph.input("x", IMAGES)));
        assert_mentions(graph.check().unwrap_err(), &[cause]);
    }
}

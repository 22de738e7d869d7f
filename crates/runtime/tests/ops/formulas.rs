//! Users' own activations and norms, which become formulas in epilogues or with row reductions.

use shardwise_graph::{Expr, Graph};

use crate::harness::{CHANNELS, Case, Named, check, computed, pairs};

type Activation = Named<fn(&Expr) -> Expr>;

const ACTIVATIONS: [Activation; 4] = [
    Named("silu", Expr::silu),
    Named("gelu_erf", Expr::gelu_erf),
    Named("hardswish", Expr::hardswish),
    Named("softplus", Expr::softplus),
];

fn rms_norm(case: &Case, x: &Expr) -> Expr {
    let last = x.shape().len() - 1;
    x * (x.square().mean_over(&[last]) + 1e-3).rsqrt().unsqueeze(last) * case.bias(x)
}

#[test]
fn activations_between_layers() {
    check(pairs(ACTIVATIONS, [5, 70]), |case, (activation, channels)| {
        case.linear(&activation.1(&case.linear(&case.input(&[13, 9]), *channels)), 4)
    });
    check(ACTIVATIONS, |case, activation| {
        let x = case.batch_norm(&case.conv(&case.input(&[2, 6, 5, 3]), 17, 3, 1));
        case.conv(&activation.1(&x), 3, 1, 1)
    });
}

#[test]
fn an_epilogue_reads_operands_that_broadcast_in_any_way() {
    let shapes: [&[usize]; 6] = [&[], &[33], &[3, 1, 1, 33], &[3, 4, 5, 1], &[4, 1, 33], &[5, 1]];
    check(shapes, |case, shape| {
        let other = case.input(shape);
        (case.conv(&case.input(&[3, 4, 5, 2]), 33, 1, 1) * other).tanh()
    });
}

#[test]
fn a_gated_unit() {
    check([16, 70], |case, &width| {
        let x = case.input(&[2, 7, 12]);
        case.linear(&case.linear(&x, width).swiglu(&case.linear(&x, width)), 12) + x
    });
}

#[test]
fn a_norm_of_rows() {
    check(CHANNELS, |case, &channels| rms_norm(case, &case.input(&[3, 7, channels])));
    check([[400, 40], [70, 300], [3, 5000], [2, 1 << 16]], |case, shape| {
        rms_norm(case, &case.input(shape))
    });
    check([12], |case, &width| {
        let x = case.input(&[2, 7, width]);
        let x = case.linear(&rms_norm(case, &x), width) + x;
        case.linear(&rms_norm(case, &x), width) + x
    });
}

#[test]
fn values_of_rows_keep_their_axis_where_all_axes_have_one_size() {
    check([2, 16], |case, &size| {
        let (x, other) = (case.input(&[size; 3]), case.input(&[size; 2]));
        let sums = x.tanh().sum_over(&[2]) * &other;
        // The first broadcasts along the first axis, and the second along the last.
        &x * &sums + sums.unsqueeze(2) * other
    });
}

#[test]
fn functions_have_the_values_that_define_them() {
    let at = [-30.0, -3.5, -1.0, -1e-5, 0.0, 1e-7, 0.75, 3.0, 7.0, 30.0];
    type Exact = fn(f64) -> f64;
    let table: [(Activation, Exact); 10] = [
        (Named("mish", Expr::mish), |x| x * x.exp().ln_1p().tanh()),
        (Named("silu", Expr::silu), |x| x / (1.0 + (-x).exp())),
        (Named("leaky_relu", |x| x.leaky_relu(0.25)), |x| x.max(0.25 * x)),
        (Named("relu6", Expr::relu6), |x| x.clamp(0.0, 6.0)),
        (Named("hardswish", Expr::hardswish), |x| x * (x / 6.0 + 0.5).clamp(0.0, 1.0)),
        (Named("softplus", Expr::softplus), |x| x.exp().ln_1p()),
        (Named("exp_m1", Expr::exp_m1), f64::exp_m1),
        (Named("log_1p", |x| x.abs().log_1p()), |x| x.abs().ln_1p()),
        (Named("clamp", |x| x.clamp(-2.0, 1.0)), |x| x.clamp(-2.0, 1.0)),
        (Named("powf", |x| x.powf(3.0) + x.abs().powf(1.5)), |x| x.powi(3) + x.abs().powf(1.5)),
    ];
    for (function, exact) in table {
        let found = computed(&function.1(&Graph::new().constant([at.len()], &at)));
        for (x, found) in at.map(f64::from).into_iter().zip(found) {
            let error = (f64::from(found) - exact(x)).abs();
            assert!(error <= 1e-6 * exact(x).abs(), "{function:?}({x}) is {found}");
        }
    }
    // From Abramowitz and Stegun's table of the normal distribution. Below 0, `1 + erf` cancels, and
    // only the absolute error is small. So the value there is compared with 1 added.
    let graph = Graph::new();
    let gelu = computed(
        &(graph.constant([2], &[1.0, -2.0]).gelu_erf() + graph.constant([2], &[0.0, 1.0])),
    );
    assert!(
        (gelu[0] - 0.841_344_7).abs() < 1e-6 && (gelu[1] - (1.0 - 2.0 * 0.022_750_13)).abs() < 1e-6
    );
}

#[test]
fn normal_numbers_have_the_moments_of_a_normal_distribution() {
    let graph = Graph::new();
    let x = graph.normal([40_000], &graph.integer(5));
    let powers = [x.mean(), x.square().mean(), x.square().square().mean()];
    let moments = computed(&graph.stack(&powers, 0));
    for (found, (exact, bound)) in moments.into_iter().zip([(0.0, 0.02), (1.0, 0.03), (3.0, 0.2)]) {
        assert!((found - exact).abs() < bound, "{found} is not {exact}");
    }
}

#[test]
fn slopes_at_corners_are_those_of_pytorch() {
    let table: [(Activation, [f32; 2], [f32; 2]); 4] = [
        (Named("clamp", |x| x.clamp(-2.0, 1.0)), [-2.0, 1.0], [0.0, 0.0]),
        (Named("relu6", Expr::relu6), [0.0, 6.0], [0.0, 0.0]),
        (Named("hardsigmoid", Expr::hardsigmoid), [-3.0, 3.0], [0.0, 0.0]),
        (Named("hardswish", Expr::hardswish), [-3.0, 3.0], [0.0, 1.0]),
    ];
    for (function, corners, slopes) in table {
        let graph = Graph::new();
        let x = graph.constant([2], &corners);
        let found = graph.gradients(&function.1(&x).sum(), &[x]).remove(0).unwrap();
        assert_eq!(computed(&found), slopes, "{function:?}");
    }
}

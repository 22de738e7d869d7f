//! Functions of elements: their meaning in f64, which the twin uses, and their cases.

use shardwise_graph::ops::Function;
use shardwise_graph::{DType, Expr};

use crate::harness::{CHANNELS, Named, check, check_graph, pairs};

type OfOne = Named<fn(&Expr) -> Expr>;
type OfTwo = Named<fn(&Expr, &Expr) -> Expr>;

const ANY_SIGN: [OfOne; 11] = [
    Named("neg", |x| -x),
    Named("abs", Expr::abs),
    Named("exp", Expr::exp),
    Named("tanh", Expr::tanh),
    Named("sigmoid", Expr::sigmoid),
    Named("relu", Expr::relu),
    Named("erf", Expr::erf),
    Named("square", Expr::square),
    Named("gelu", Expr::gelu),
    Named("sin", Expr::sin),
    Named("cos", Expr::cos),
];
const POSITIVE: [OfOne; 3] =
    [Named("log", Expr::log), Named("sqrt", Expr::sqrt), Named("rsqrt", Expr::rsqrt)];
const ARITHMETIC: [OfTwo; 5] = [
    Named("add", |a, b| a + b),
    Named("sub", |a, b| a - b),
    Named("mul", |a, b| a * b),
    Named("div", |a, b| a / b),
    Named("pow", |a, b| b.pow(a)),
];
const SELECTIONS: [OfTwo; 5] = [
    Named("maximum", Expr::maximum),
    Named("minimum", Expr::minimum),
    Named("equal", Expr::equal),
    Named("greater", Expr::greater),
    Named("where_positive", Expr::where_positive),
];
const SHAPES: [&[usize]; 4] = [&[], &[17], &[3, 5, 70], &[9001]];

/// `function` of `x`, which are integers if `on_integers` holds. Booleans are 0 and 1.
pub fn function(function: Function, x: &[f64], on_integers: bool) -> f64 {
    use Function::*;
    let (a, b) = (x[0], x[x.len().min(2) - 1]);
    let wrapped = |exact: fn(i64, i64) -> i64| f64::from(exact(a as i64, b as i64) as i32);
    match function {
        Neg if on_integers => wrapped(|a, _| -a),
        Abs if on_integers => wrapped(|a, _| a.abs()),
        Add if on_integers => wrapped(|a, b| a + b),
        Sub if on_integers => wrapped(|a, b| a - b),
        Mul if on_integers => wrapped(|a, b| a * b),
        FloorDiv => wrapped(|a, b| if b == 0 { 0 } else { (a as f64 / b as f64).floor() as i64 }),
        Cast(DType::I32) => f64::from(a as i32),
        Cast(DType::U8) => f64::from(a as u8),
        Cast(DType::Bool) => f64::from(a != 0.0),
        // Like all rounding, that of a narrower real is among the allowed errors.
        Cast(_) | Detach => a,
        Neg => -a,
        Abs => a.abs(),
        Floor => a.floor(),
        Exp => a.exp(),
        Log => a.ln(),
        Sqrt => a.sqrt(),
        Rsqrt => 1.0 / a.sqrt(),
        Sin => a.sin(),
        Cos => a.cos(),
        Tanh => a.tanh(),
        Sigmoid => 1.0 / (1.0 + (-a).exp()),
        Erf => erf(a),
        Relu => self::function(Max, &[a, 0.0], false),
        Gelu => 0.5 * a * (1.0 + gelu_argument(a).0.tanh()),
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow => a.powf(b),
        Max | Min if a.is_nan() || b.is_nan() => f64::NAN,
        Max => a.max(b),
        Min => a.min(b),
        Equal => f64::from(a == b),
        Greater => f64::from(a > b),
        Gate if b > 0.0 => a,
        Gate => 0.0,
        GeluGradient => {
            let (argument, slope) = gelu_argument(b);
            a * 0.5 * (1.0 + argument.tanh() + b * slope / argument.cosh().powi(2))
        }
        Select if a != 0.0 => b,
        Select => x[2],
    }
}

/// By the series whose terms are all positive: formula 7.1.6 of Abramowitz and Stegun.
fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let terms = (1..200).scan(x, |term, n| {
        Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1)))
    });
    std::f64::consts::FRAC_2_SQRT_PI * (-x * x).exp() * terms.sum::<f64>()
}

/// What GELU takes the tanh of, and its derivative.
fn gelu_argument(x: f64) -> (f64, f64) {
    let factor = std::f64::consts::FRAC_2_PI.sqrt();
    (factor * (x + 0.044715 * x.powi(3)), factor * (1.0 + 3.0 * 0.044715 * x * x))
}

#[test]
fn functions_of_one_element() {
    check(pairs(ANY_SIGN, SHAPES), |case, (op, shape)| op.1(&case.input(shape)));
    check(pairs(POSITIVE, SHAPES), |case, (op, shape)| op.1(&case.positive(shape)));
}

#[test]
fn functions_at_their_extremes() {
    // One input each, so that each result is judged at its own size.
    let values = [
        0.0,
        1e-20,
        -1e-4,
        0.02,
        -9.0,
        20.0,
        -80.0,
        80.0,
        f32::INFINITY,
        f32::NEG_INFINITY,
        f32::NAN,
    ];
    let functions = ANY_SIGN[..7].iter().chain(&POSITIVE);
    check_graph(functions, |case, op| {
        for value in values {
            case.graph.output(&value.to_string(), &op.1(&case.given(&[3], &[value; 3])));
        }
    });
}

#[test]
fn functions_of_two_elements() {
    check(pairs(ARITHMETIC, SHAPES), |case, (op, shape)| {
        op.1(&case.input(shape), &case.positive(shape))
    });
    check(pairs(SELECTIONS, SHAPES), |case, (op, shape)| {
        op.1(&case.input(shape), &case.input(shape))
    });
}

#[test]
fn ties_and_nan_in_selections() {
    let values = [-1.0, 0.0, 2.0, f32::INFINITY, f32::NAN];
    check_graph(SELECTIONS, |case, op| {
        case.graph
            .output("value", &op.1(&case.given(&[5, 1], &values), &case.given(&[5], &values)));
    });
    check_graph(&SELECTIONS[..2], |case, op| {
        let operands = [case.given(&[3, 1], &values[..3]), case.given(&[3], &values[..3])];
        let gradients = case.graph.gradients(&op.1(&operands[0], &operands[1]).sum(), &operands);
        for (name, gradient) in ["left", "right"].into_iter().zip(gradients) {
            case.graph.output(name, &gradient.unwrap());
        }
    });
}

#[test]
fn broadcasts() {
    let shapes: [[&[usize]; 2]; 10] = [
        [&[5, 17], &[]],
        [&[], &[5, 17]],
        [&[5, 17], &[17]],
        [&[17], &[5, 17]],
        [&[5, 17], &[5, 1]],
        [&[5, 1], &[1, 17]],
        [&[3, 1, 5], &[4, 1]],
        [&[2, 3, 4, 33], &[2, 1, 1, 33]],
        [&[2, 1, 3, 1, 2], &[1, 4, 1, 5, 2]],
        [&[1, 1], &[700, 3]],
    ];
    check(pairs(ARITHMETIC, shapes), |case, (op, [a, b])| op.1(&case.input(a), &case.positive(b)));
}

#[test]
fn images_with_a_value_for_each_channel() {
    check(CHANNELS, |case, &channels| {
        let x = case.input(&[3, 2, 5, channels]);
        (&x * case.bias(&x) + case.bias(&x) + case.input(&x.shape())).tanh()
    });
}

#[test]
fn formulas() {
    check([3, 40, 150], |case, &length| {
        let (a, b) = (case.input(&[7, 33]), case.positive(&[33]));
        (0..length).fold(a.clone(), |x, i| {
            if i % 2 == 0 { (x * 0.5 + &a).tanh() } else { 1.0 - x / (&b + 1.0) }
        })
    });
    check([5, 40], |case, &operands| {
        (0..operands).map(|_| case.input(&[3, 17]).sigmoid()).reduce(|a, b| a + b).unwrap()
    });
}

#[test]
fn detach_stops_the_gradient() {
    check_graph([17], |case, &length| {
        let x = case.input(&[length]);
        let gradients = case.graph.gradients(&(x.detach() * &x).sum(), &[x]);
        case.graph.output("gradient", gradients[0].as_ref().unwrap());
    });
}

#[test]
fn integers_are_converted() {
    check([1, 33], |case, &length| case.input(&[length]) * case.labels(&[length], 100_000));
    check_graph([1, 33], |case, &length| {
        let integers = case.integers(&[length], &(-5..).take(length).collect::<Vec<_>>());
        case.graph.output("itself", &integers);
        case.graph.output("total", &integers.sum());
        case.graph.output("repeated", &integers.broadcast_to([3, length]));
        case.graph.output("magnitude", &integers.reshape([length, 1]).abs());
    });
}

#[test]
fn random_numbers_and_dropout_follow_their_definition() {
    let shapes: [&[usize]; 4] = [&[1], &[5, 17], &[3, 4, 5, 33], &[40_001]];
    check_graph(shapes, |case, shape| {
        let counter = case.integers(&[2], &[-3, 1 << 30]);
        case.graph.output(
            "first",
            &case.graph.uniform(*shape, &counter).reshape([shape.iter().product()]),
        );
    });
    check(pairs(shapes, [0.1, 0.5]), |case, &(shape, probability)| {
        case.input(shape).dropout(probability, &case.integers(&[], &[7]))
    });
}

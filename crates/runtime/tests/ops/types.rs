//! Integers, booleans and 16-bit reals: their arithmetic, their casts, and states that hold them.

use shardwise_graph::{DType, Expr, Graph, Precision};
use shardwise_runtime::Input;

use crate::harness::{Named, computed, engine, setups};

#[test]
fn integer_arithmetic_is_exact_past_the_digits_of_f32() {
    let numbers = [0, 1, -1, 7, -7, (1 << 24) + 1, 1 << 24, i32::MAX, i32::MIN];
    type Case = (Named<fn(&Expr, &Expr) -> Expr>, fn(i64, i64) -> i64);
    fn floor_div(a: i64, b: i64) -> i64 {
        if b == 0 { 0 } else { (a * b.signum()).div_euclid(b.abs()) }
    }
    let table: [Case; 9] = [
        (Named("add", |a, b| a + b), |a, b| a + b),
        (Named("sub", |a, b| -a - b.abs()), |a, b| -a - b.abs()),
        (Named("mul", |a, b| a * b), |a, b| a * b),
        (Named("floor_div", Expr::floor_div), floor_div),
        (Named("rem", |a, b| a % b), |a, b| a - b * floor_div(a, b)),
        (Named("maximum", Expr::maximum), i64::max),
        (Named("minimum", Expr::minimum), i64::min),
        (Named("compare", |a, b| a.greater(b) * 2 + a.equal(b)), |a, b| a.cmp(&b) as i64 + 1),
        (
            Named("select", |a, b| a.less(b).select(a, &(b + 1))),
            |a, b| if a < b { a } else { b + 1 },
        ),
    ];
    for (function, exact) in table {
        let graph = Graph::new();
        let (a, b) = (graph.integer_input("x", [9]).unsqueeze(1), graph.integer_input("x", [9]));
        let result = function.1(&a, &b);
        assert_eq!(result.dtype(), DType::I32, "{function:?}");
        graph.assign(&graph.typed_state("result", [9, 9], DType::I32), &result);
        let wanted: Vec<_> = numbers
            .iter()
            .flat_map(|&a| numbers.map(|b| exact(a.into(), b.into()) as i32))
            .collect();
        for mut engine in setups().into_iter().map(engine) {
            let mut plan = engine.compile(&graph, Precision::F32).unwrap();
            engine.run(&mut plan, &[("x", Input::I32(&numbers))]).unwrap();
            assert_eq!(engine.typed_state::<i32>("result").unwrap(), wanted, "{function:?}");
        }
    }
}

#[test]
fn casts_round_cut_and_saturate() {
    let graph = Graph::new();
    let x = graph.constant([6], &[0.0, -1.75, 257.0, 259.0, 2049.0, 1e10]);
    assert_eq!(computed(&x.cast(DType::BF16))[..5], [0.0, -1.75, 256.0, 260.0, 2048.0]);
    assert_eq!(computed(&x.cast(DType::F16)), [0.0, -1.75, 257.0, 259.0, 2048.0, f32::INFINITY]);
    assert_eq!(computed(&x.cast(DType::I32)), [0.0, -1.0, 257.0, 259.0, 2049.0, i32::MAX as f32]);
    assert_eq!(computed(&x.cast(DType::U8)), [0.0, 0.0, 255.0, 255.0, 255.0, 255.0]);
    assert_eq!(computed(&x.cast(DType::I32).cast(DType::Bool)), [0.0, 1.0, 1.0, 1.0, 1.0, 1.0]);
}

#[test]
fn booleans_have_logic_and_count_as_numbers() {
    let graph = Graph::new();
    let (a, b) = (graph.boolean_input("a", [2, 1]), graph.boolean_input("b", [2]));
    let seen = graph.typed_state("seen", [2, 3], DType::Bool);
    graph.assign(&seen, &(&seen | (&a & &b).pad(1, [1, 0], 0.0)));
    graph.output("table", &graph.stack(&[&a | &b, &a & !&b], 0));
    graph.output("sum", &(a + b));
    let mut engine = engine(setups()[0]);
    let mut plan = engine.compile(&graph, Precision::F32).unwrap();
    engine.typed_state_mut::<u8>("seen", &[2, 3], DType::Bool).unwrap()[0] = 1;
    let both = Input::Bool(&[false, true]);
    let outputs = engine.run(&mut plan, &[("a", both), ("b", both)]).unwrap();
    assert_eq!(outputs.get("table").unwrap(), [0.0, 1.0, 1.0, 1.0, 0.0, 0.0, 1.0, 0.0]);
    assert_eq!(outputs.get("sum").unwrap(), [0.0, 1.0, 1.0, 2.0]);
    assert_eq!(engine.typed_state::<u8>("seen").unwrap(), [1, 0, 0, 0, 0, 1]);
    let refusal = engine.state("seen").unwrap_err().to_string();
    assert_eq!(refusal, "state `seen`: it is bool[2, 3], whose elements are no f32");
}

#[test]
fn a_frozen_weight_stays_in_bf16() {
    const SIDE: usize = 40;
    // Small whole numbers, whose products and sums are exact in every precision.
    let weight = |row: usize, column: usize| ((row * 7 + column * 3) % 5) as f32 - 2.0;
    let ids = [3, 39, 0, 17, 17, 8, 21];
    for count in [1, ids.len()] {
        let graph = Graph::new();
        let table = graph.typed_state("table", [SIDE, SIDE], DType::BF16);
        let shift = graph.input("shift", [SIDE]);
        let logits = (table.lookup(&graph.integer_input("ids", [count])) + &shift)
            .matmul(&table.transpose());
        graph.output("logits", &logits);
        graph.output("slope", &graph.gradients(&logits.sum(), &[shift]).remove(0).unwrap());
        let dot = |a: usize, b: usize| (0..SIDE).map(|k| weight(a, k) * weight(b, k)).sum::<f32>();
        let logits: Vec<_> =
            (0..count * SIDE).map(|at| dot(ids[at / SIDE] as usize, at % SIDE)).collect();
        let slope = |k| (0..SIDE).map(|row| count as f32 * weight(row, k)).sum::<f32>();
        for mut engine in setups().into_iter().map(engine) {
            let bits = engine.typed_state_mut::<u16>("table", &[SIDE; 2], DType::BF16).unwrap();
            for (at, bits) in bits.iter_mut().enumerate() {
                *bits = (weight(at / SIDE, at % SIDE).to_bits() >> 16) as u16;
            }
            for precision in [Precision::F32, Precision::Bf16, Precision::F16] {
                let mut plan = engine.compile(&graph, precision).unwrap();
                assert_eq!(plan.state_bytes(), 2 * SIDE * SIDE);
                let inputs =
                    [("ids", Input::I32(&ids[..count])), ("shift", Input::F32(&[0.0; SIDE]))];
                let outputs = engine.run(&mut plan, &inputs).unwrap();
                assert_eq!(outputs.get("logits").unwrap(), logits, "{precision:?}");
                assert_eq!(outputs.get("slope").unwrap(), (0..SIDE).map(slope).collect::<Vec<_>>());
            }
        }
    }
}

//! Graphs that no one would think of, to reach the planner's rarer choices.

use shardwise_graph::Expr;

use crate::harness::{Case, Random, check, check_graph};
use crate::training::{RULES, descend};

const CHANNELS: [usize; 6] = [1, 3, 5, 16, 17, 33];

/// Images made from each other at random, the latest last. A seed's failure prints its steps.
fn images(case: &Case, random: &Random, seed: u64) -> Vec<Expr> {
    let shape =
        [2 + random.below(2), 4 + random.below(4), 4 + random.below(4), random.pick(&CHANNELS)];
    let mut made = vec![case.input(&shape)];
    for _ in 0..3 + seed % 10 {
        // Mostly a chain, with some branches from further back.
        let x =
            if random.below(4) == 0 { random.pick(&made) } else { made[made.len() - 1].clone() };
        made.push(step(case, random, &x, &made));
    }
    println!("seed {seed}: {made:?}");
    made
}

fn step(case: &Case, random: &Random, x: &Expr, made: &[Expr]) -> Expr {
    let shape = x.shape();
    let alike = |axes: usize| {
        let matches = made.iter().filter(|other| other.shape()[..axes] == shape[..axes]);
        random.pick(&matches.cloned().collect::<Vec<_>>())
    };
    // Batch norm over very few values amplifies rounding past what can be judged.
    let is_roomy = shape[1].min(shape[2]) >= 4;
    match random.below(18) {
        0 | 1 => case.conv(x, random.pick(&CHANNELS), random.pick(&[1, 3]), 1),
        2 => case.conv(
            x,
            shape[3],
            random.pick(&[1, 3]),
            if is_roomy { 1 + random.below(2) } else { 1 },
        ),
        3 => x + case.bias(x),
        4 => x * case.bias(x),
        5 => x.relu(),
        6 => x.tanh(),
        7 => case.batch_norm(&case.conv(x, shape[3], 1, 1)),
        8 => case.batch_norm(&(x + case.input(&shape))).relu(),
        9 => case.frozen_batch_norm(x),
        10 | 11 => x + alike(4),
        12 => x * alike(4).sigmoid(),
        13 => case.graph.concat(&[alike(3), x.clone()], 3),
        14 => {
            let start = random.below(shape[3]);
            x.slice(3, start..start + 1 + random.below(shape[3] - start))
        }
        15 if is_roomy => x.max_pool2d([2, 2], [2, 2], [0, 0]),
        16 => x.permute([0, 2, 1, 3]).reshape(&shape[..]),
        _ => x.avg_pool2d([3, 3], [1, 1], [1, 1]),
    }
}

#[test]
fn values_and_gradients() {
    check(0..80, |case, &seed| images(case, &Random::new(seed), seed).pop().unwrap());
}

#[test]
fn training_steps_with_extra_outputs() {
    check_graph(100..180, |case, &seed| {
        let random = Random::new(seed);
        let made = images(case, &random, seed);
        case.graph.output("extra", &random.pick(&made));
        let term = |x: &Expr| (x * case.input(&x.shape())).mean();
        let loss = term(&made[made.len() - 1]) + term(&random.pick(&made));
        descend(case, &loss, random.pick(&RULES), random.below(4) == 0);
    });
}

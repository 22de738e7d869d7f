//! A warm run allocates nothing. The count covers all threads, so this test has a process to itself.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use shardwise_graph::ops::{Update, UpdateInputs};
use shardwise_graph::{Expr, Graph, Precision, Reduction};
use shardwise_runtime::{Engine, EngineOptions, Input, Isa};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: `System` has this trait's contract, and gets the arguments unchanged.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `System` has this trait's contract, and gets the arguments unchanged.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const IMAGES: [usize; 4] = [4, 24, 24, 3];

/// A training step with every kind of op in it.
fn training_step() -> Graph {
    let graph = Graph::new();
    let mut parameters = Vec::new();
    let mut parameter = |shape: &[usize]| -> Expr {
        parameters.push(graph.state(&parameters.len().to_string(), shape));
        parameters[parameters.len() - 1].clone()
    };
    let step = graph.integer_input("step", []);

    let x = graph.input("images", IMAGES).conv2d(&parameter(&[5, 5, 3, 48]), [2, 2], [2, 2]);
    let (mean, variance) = x.moments();
    let x = x
        .normalize(&mean, &(parameter(&[48]) * (variance + 1e-5).rsqrt()), &parameter(&[48]))
        .relu();
    let x = (x.conv2d(&parameter(&[3, 3, 48, 48]), [1, 1], [1, 1]) + &x).relu();
    let x =
        graph.concat(&[x.conv2d(&parameter(&[1, 1, 48, 17]), [1, 1], [0, 0]), x.slice(3, 1..9)], 3);
    let x = x.max_pool2d([3, 3], [2, 2], [1, 1]).adaptive_avg_pool2d([2, 2]).flatten();
    let logits =
        x.dropout(0.5, &step).matmul(&parameter(&[10, 100]).transpose()) + parameter(&[10]);
    let loss = logits.cross_entropy(&graph.integer_input("labels", [4]), Reduction::Mean);
    let (ids, table) = (graph.integer_input("ids", [2, 9]), parameter(&[8000, 16]));
    let x = table.lookup(&ids).layer_norm(&parameter(&[16]), &parameter(&[16]), 1e-5);
    let qkv = x.matmul(&parameter(&[16, 48])).gelu();
    let loss = loss + qkv.causal_attention(2).output_loss(&table, &ids, Reduction::Mean);
    graph.output("loss", &loss);
    graph.output("next", &qkv.cached_attention(2, &graph.state("cache", [2, 10, 32]), &step));

    let rule = Update::Adam { beta2: 0.999, epsilon: 1e-8, weight_decay: 0.01, decoupled: true };
    let [gradient_scale, learning_rate, momentum] =
        [1.0, 0.01, 0.9].map(|value| graph.scalar(value));
    let scalars = UpdateInputs { gradient_scale, learning_rate, momentum, step };
    for (index, gradient) in graph.gradients(&loss, &parameters).into_iter().enumerate() {
        let parameter = &parameters[index];
        let moments = ["first", "second"]
            .map(|name| graph.state(&format!("{index}.{name}"), parameter.shape()));
        graph.update(rule, &scalars, parameter, &gradient.unwrap(), &moments);
    }
    graph
}

/// The allocations in the three runs that follow a plan's first.
fn warm_allocations(isa: Isa, threads: usize, precision: Precision) -> usize {
    let images = vec![0.5; IMAGES.iter().product()];
    let inputs = [
        ("images", Input::F32(&images)),
        ("labels", Input::I32(&[0, 1, 2, 3])),
        ("ids", Input::I32(&[3; 18])),
        ("step", Input::I32(&[1])),
    ];
    let mut options = EngineOptions::default();
    (options.isa, options.threads) = (Some(isa), Some(threads));
    let mut engine = Engine::new(options).unwrap();
    let mut plan = engine.compile(&training_step(), precision).unwrap();
    let mut allocations_of_a_run = || {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        assert!(engine.run(&mut plan, &inputs).unwrap().get("loss").unwrap()[0].is_finite());
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    assert!(allocations_of_a_run() > 0, "a cold run allocates, and must be seen to");
    (0..3).map(|_| allocations_of_a_run()).sum()
}

#[test]
fn a_warm_run_allocates_nothing() {
    for isa in Isa::available().into_iter().chain(Isa::stand_ins()) {
        for threads in [1, 3] {
            for precision in [Precision::F32, Precision::Bf16, Precision::F16] {
                let clean = warm_allocations(isa, threads, precision) == 0;
                assert!(clean, "{isa} in {precision:?} on {threads} threads");
            }
        }
    }
}

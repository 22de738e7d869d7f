//! Pipelines, micro-batches, sharded states and recomputation, as a user of the library or the command line has them.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use shardwise::nn::{Embedding, Optimizer};
use shardwise::team::{self, StrategyChoice, Team};
use shardwise::{Expr, Input, Learner, LearnerOptions, Net, Pass, Reduction, Result};

use crate::memory::{assert_estimate_holds, estimate};
use crate::running::Running;
use crate::support::{Place, assert_mentions, number};
use crate::text::place_with_text;
use crate::workers::{ROUNDING, TEXT};

const WORDS: usize = 23;
const LENGTH: usize = 6;

/// A language model, and a way to train it.
#[derive(Clone, Debug)]
struct Case {
    blocks: usize,
    width: usize,
    samples: usize,
    has_batch_norm: bool,
    accumulates: bool,
    clip: f64,
    workers: usize,
    strategy: String,
    /// The share of its usual arena that each worker may take.
    share: f64,
}

impl Case {
    fn draw(random: &mut Rng) -> Self {
        let (blocks, workers) = (random.usize(2..5), random.usize(1..5));
        let stages = [1, workers, 1 + workers / 4][random.usize(..3)];
        let group = workers / stages;
        let on = |stage: usize| {
            format!(
                "{{ split = {{ n = {group} }}, workers = {:?} }}",
                Vec::from_iter(stage * group..(stage + 1) * group)
            )
        };
        let mut layers = format!("\"*\" = {}\n", on(stages - 1));
        layers.extend((0..blocks).map(|it| format!("\"{it}.*\" = {}\n", on(it * stages / blocks))));
        let (count, shard) =
            (random.usize(1..5), ["nothing", "optimizer", "weights"][random.usize(..3)]);
        let layers = if stages > 1 { &layers } else { "" };
        Self {
            blocks,
            width: [8, 12][random.usize(..2)],
            samples: random.usize(3..10),
            has_batch_norm: random.usize(..4) == 0,
            accumulates: random.usize(..4) == 0,
            clip: [0.0, 0.3][random.usize(..2)],
            workers,
            strategy: format!(
                "version = 2\nmicro_batches = {count}\nshard = {shard:?}\n[layers]\n{layers}"
            ),
            share: 0.6 + 0.4 * random.f64(),
        }
    }

    fn forward(&self, net: &Net, batch: usize) -> Expr {
        let tokens = net.graph().integer_input("tokens", [batch, LENGTH]);
        let mut x = net.embedding("words", &tokens, Embedding::new(WORDS, self.width));
        for block in 0..self.blocks {
            let name = |part: &str| format!("{block}.{part}");
            let normed = match self.has_batch_norm {
                true => net.batch_norm(name("norm"), &x),
                false => net.layer_norm(name("norm"), &x),
            };
            let mixed = net.linear(name("qkv"), &normed, 3 * self.width).causal_attention(2);
            let inner = net.dropout(&net.linear(name("up"), &mixed, 4 * self.width).gelu(), 0.1);
            x = x + net.linear(name("down"), &inner, self.width);
        }
        let table = net.graph().state("words.weight", [WORDS, self.width]);
        net.graph().in_layer("out", || x.matmul(&table.transpose()))
    }

    /// Without weights. Returns whether it recomputes, too.
    fn learner(&self, team: &Team, strategy: StrategyChoice) -> Result<(Learner, bool)> {
        let mut optimizer = Optimizer::sgd(0.02);
        (optimizer.momentum, optimizer.clip) = (0.9, self.clip);
        let is_plain = strategy == StrategyChoice::Data;
        let mut options =
            LearnerOptions::new(optimizer, 0).split(team, &["tokens", "next"], strategy);
        options.engine.threads = Some(1);
        let loss = |net: &Net, logits: Expr| {
            let next = net.graph().integer_input("next", &logits.shape()[..2]);
            logits.cross_entropy(&next, Reduction::Mean)
        };
        let case = self.clone();
        let mut learner =
            Learner::lazy(move |net, it| case.forward(net, it), loss, self.samples, options)?;
        let plan = learner.plan(Pass::Step(self.samples))?;
        let saved = if is_plain { 0.0 } else { (1.0 - self.share) * plan.arena_bytes() as f64 };
        let usual = (plan.state_bytes() + plan.working_bytes()) as u64;
        learner.set_memory(usual - saved as u64);
        let recomputes = learner.plan(Pass::Step(self.samples))?.recomputes();
        Ok((learner, recomputes))
    }

    /// Trains up to step 4, from the state `from` after step 2 or else from the start, and saves such a state `to` a
    /// file. Returns the weights, and whether any worker recomputed.
    fn train(
        &self,
        workers: usize,
        strategy: StrategyChoice,
        from: Option<&Path>,
        to: Option<&Path>,
    ) -> (Vec<f32>, bool) {
        let all = team::run_threads(workers, |team| {
            let (mut learner, recomputes) = self.learner(&team, strategy.clone())?;
            from.map(|file| learner.load_state(file, 2)).transpose()?;
            for step in learner.steps()..4 {
                // The last batch is short.
                let (samples, random) =
                    (self.samples - usize::from(step == 3), &mut Rng::with_seed(step));
                let [tokens, next] = [(); 2].map(|()| {
                    Vec::from_iter(
                        (0..samples * LENGTH).map(|_| random.i32(..).rem_euclid(WORDS as i32)),
                    )
                });
                let own = |all| Input::I32(learner.share().of(all, samples));
                let inputs = [("tokens", own(&tokens)), ("next", own(&next))];
                if self.accumulates {
                    learner.accumulate_gradients(samples, &inputs, 0.3)?;
                    learner.accumulate_gradients(samples, &inputs, 0.7)?;
                    learner.apply_gradients()?;
                } else {
                    learner.step(samples, &inputs)?;
                }
                to.filter(|_| step == 1).map(|file| learner.save_state(file)).transpose()?;
            }
            let weights = learner.parameters().iter().map(|it| learner.gather_parameter(&it.name));
            Ok((weights.collect::<Result<Vec<_>>>()?.concat(), recomputes))
        });
        let mut all = all.unwrap_or_else(|error| panic!("{self:?}: {error}"));
        let recomputes = all.iter().any(|it| it.1);
        (all.swap_remove(0).0, recomputes)
    }
}

#[test]
fn any_strategy_and_budget_gives_one_workers_result_and_resumes_anywhere() {
    let (folder, mut recomputing) = (tempfile::tempdir().unwrap(), 0);
    let file = &folder.path().join("state");
    for seed in 0..24 {
        let random = &mut Rng::with_seed(seed);
        let [case, other] = [(); 2].map(|()| Case::draw(random));
        let strategy = StrategyChoice::Text(case.strategy.clone());
        let (alone, _) = case.train(1, StrategyChoice::Data, None, None);
        let (unbroken, recomputes) = case.train(case.workers, strategy.clone(), None, Some(file));
        recomputing += usize::from(recomputes);
        // With memory to spare, a resumed run recomputes nothing.
        let roomy = Case { share: 1.0, ..case.clone() };
        assert!(roomy.train(case.workers, strategy, Some(file), None).0 == unbroken, "{case:?}");

        let (keys, _) = other.strategy.split_once("[layers]").unwrap();
        let (moved, _) =
            case.train(case.workers % 4 + 1, StrategyChoice::Text(keys.into()), Some(file), None);
        for weights in [unbroken, moved] {
            let distance =
                weights.iter().zip(&alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
            assert!(
                distance < 1e-4 && weights.iter().all(|it| it.is_finite()),
                "{distance}: {case:?}, then {keys}"
            );
        }
    }
    assert!(recomputing >= 6, "only {recomputing} cases recomputed");
}

#[test]
fn a_learner_refuses_a_call_that_cannot_meet_its_memory() {
    let mut options = LearnerOptions::new(Optimizer::sgd(0.1), 1);
    options.memory = Some(1 << 20);
    let forward = |net: &Net, batch| net.linear("line", &net.graph().input("x", [batch, 64]), 1);
    let mut learner = Learner::new(forward, |_, y: Expr| y.square().mean(), 1, options).unwrap();
    let mut step =
        |batch| learner.step(batch, &[("x", Input::F32(&vec![0.0; batch * 64]))]).map(drop);
    assert_mentions(&step(1 << 14).unwrap_err().to_string(), &["no way of saving"]);
    step(4).unwrap();
}

#[test]
fn a_run_in_a_pipeline_resumes_to_the_same_bytes_and_on_other_workers() {
    let place = place_with_text();
    let layers = r#""*" = { workers = [1] }
"*.h.0.*" = { workers = [0] }"#;
    fs::write(
        place.path("stages.toml"),
        format!("version = 2\nmicro_batches = 3\n[layers]\n{layers}"),
    )
    .unwrap();
    let line = TEXT.replace("--steps 3", "--steps 24 -p 1").replace("0.05", "0.001");
    place.run(&format!("{line} -o plain"));
    let split = format!("{line} --workers 2 -s stages.toml");
    let (_, said) = place.run(&format!("{split} -o unbroken"));
    assert_mentions(&said, &["a pipeline of 2 stages, 3 micro-batches"]);
    for (run, flags) in [("same", ""), ("moved", "--workers 3")] {
        Running::until(&place, &format!("{split} -o {run}"), "step 2/").end("TERM");
        place.run(&format!("train --resume {run} {flags}"));
        assert!(place.distance("plain", run) < ROUNDING);
    }
    place.assert_same_runs("unbroken", "same");
}

#[test]
fn a_budget_bounds_the_real_peak_and_recomputing_changes_no_byte() {
    let place = Place::new();
    let line = "train -d data --image-size 160 -b 32 --steps 2 --threads 2";
    let usual = estimate(&place.run(&format!("{line} -o roomy")).1);
    let budget = 0.85 * usual;
    let said = assert_estimate_holds(&place, &format!("{line} -o tight --memory {}", budget / 1e9));
    assert_mentions(&said, &["activations recomputed"]);
    assert!(estimate(&said) <= 1.005 * budget, "{said}");
    place.assert_same_runs("roomy", "tight");

    place.refuses(&format!("{line} --memory 0.02"), 1, &["no way of saving fits it in the 20 MB"]);
    place.refuses(&format!("{line} --memory 0"), 2, &["--memory must be above 0"]);
}

#[test]
fn what_does_not_fit_whole_is_sharded_or_goes_in_micro_batches() {
    let place = Place::new();
    let line = "bench -m alexnet --image-size 63 -b 4 --steps 1 --workers 4 --threads 1";
    let (result, said) = place.run(&format!("{line} --memory 0.55"));
    assert!(number(&result["peak_memory_bytes"]) <= 0.55e9, "{result} {said}");
    place.refuses(
        &format!("{line} --memory 0.55 --workers 1").replacen(" --workers 4", "", 1),
        1,
        &["no way"],
    );

    let (result, said) =
        place.run("bench -m gpt2-tiny -b 256 --seq-len 64 --steps 1 --memory 0.16");
    assert_mentions(&said, &["micro-batches"]);
    assert!(number(&result["peak_memory_bytes"]) <= 0.16e9, "{result} {said}");
}

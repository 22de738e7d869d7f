//! A model of a user's own on several workers, through the public library alone.

use std::path::Path;
use std::process::Command;

use shardwise::comm::Compression;
use shardwise::data::Share;
use shardwise::nn::{Embedding, Init, Optimizer};
use shardwise::team::{self, Coupling, StrategyChoice, Team};
use shardwise::{Error, Expr, Input, Learner, LearnerOptions, Net, Reduction, Result};

const WORDS: usize = 11;
/// As many as the samples of the first batch, so that no size tells which axis is the batch's.
const CLASSES: usize = 8;
const PER_SAMPLE: [&str; 4] = ["tokens", "mask", "labels", "logits"];
/// The last leaves a worker without samples.
const SHAPES: [Shape; 3] = [(8, 5), (7, 3), (2, 5)];

/// It cuts weights by rows and by columns, and leaves one on a single worker.
const NAMED: &str = r#"
version = 1

[layers]
words = { split = { c = 3 } }
hidden = { split = { k = 2 }, workers = [2, 0] }
out = { workers = [1] }
"#;

/// Samples, and the tokens in each.
type Shape = (usize, usize);
type Model = Learner<Shape>;

fn forward(net: &Net, (batch, length): Shape) -> Expr {
    let graph = net.graph();
    let tokens = graph.integer_input("tokens", [batch, length]);
    let words = net.embedding("words", &tokens, Embedding::new(WORDS, 6));
    let sentence = (words * graph.input("mask", [batch, length, 1])).sum_over(&[1]);
    let hidden = net.linear("hidden", &sentence.reshape([batch, 6]), 12).tanh();
    let logits = net.linear("out", &hidden, CLASSES) + graph.input("prior", [CLASSES]);
    graph.output("logits", &logits);
    logits
}

fn loss(net: &Net, logits: Expr) -> Expr {
    let labels = net.graph().integer_input("labels", [logits.shape()[0]]);
    net.dropout(&logits, 0.2).cross_entropy(&labels, Reduction::Mean)
}

fn options(team: &Team, strategy: StrategyChoice) -> LearnerOptions {
    let mut optimizer = Optimizer::sgd(0.3);
    (optimizer.momentum, optimizer.clip, optimizer.weight_decay) = (0.9, 0.5, 0.01);
    let mut options = LearnerOptions::new(optimizer, 0).split(team, &PER_SAMPLE, strategy);
    options.engine.threads = Some(1);
    options
}

fn model(team: &Team, strategy: StrategyChoice) -> Result<Model> {
    Learner::new(forward, loss, SHAPES[0], options(team, strategy))
}

fn named() -> StrategyChoice {
    StrategyChoice::Text(NAMED.into())
}

struct Batch {
    len: usize,
    tokens: Vec<i32>,
    mask: Vec<f32>,
    labels: Vec<i32>,
    prior: Vec<f32>,
}

impl Batch {
    fn new((len, length): Shape) -> Self {
        let random = &mut fastrand::Rng::with_seed((len * length) as u64);
        Self {
            len,
            tokens: (0..len * length).map(|_| random.i32(0..WORDS as i32)).collect(),
            mask: (0..len * length).map(|_| f32::from(random.f32() < 0.7)).collect(),
            labels: (0..len).map(|_| random.i32(0..CLASSES as i32)).collect(),
            prior: (0..CLASSES).map(|class| class as f32 / 10.0).collect(),
        }
    }

    /// The labels come last.
    fn inputs(&self, share: Share) -> [(&str, Input<'_>); 4] {
        [
            ("prior", Input::F32(&self.prior)),
            ("tokens", Input::I32(share.of(&self.tokens, self.len))),
            ("mask", Input::F32(share.of(&self.mask, self.len))),
            ("labels", Input::I32(share.of(&self.labels, self.len))),
        ]
    }
}

/// Takes a step on each shape, and returns the losses.
fn train(model: &mut Model) -> Result<Vec<f32>> {
    let share = model.share();
    let step = |shape| Ok(model.step(shape, &Batch::new(shape).inputs(share))?.get("loss")?[0]);
    SHAPES.into_iter().map(step).collect()
}

fn weights<S: Copy + PartialEq>(model: &Learner<S>) -> Result<Vec<f32>> {
    let tensors = model.parameters().iter().map(|it| model.gather_parameter(&it.name));
    Ok(tensors.collect::<Result<Vec<_>>>()?.concat())
}

/// All that a user can see of a few steps: losses, gradients, weights and everyone's logits.
fn figures(model: &mut Model) -> Result<Vec<f32>> {
    let mut figures = train(model)?;
    let (shape, share, team) = (SHAPES[1], model.share(), model.team().clone());
    let batch = Batch::new(shape);
    let inputs = batch.inputs(share);

    model.compute_gradients(SHAPES[2], &Batch::new(SHAPES[2]).inputs(share))?;
    figures.extend(model.gather_gradient("hidden.weight")?);
    model.accumulate_gradients(shape, &inputs, 0.25)?;
    model.accumulate_gradients(shape, &inputs, 0.75)?;
    for name in ["words.weight", "hidden.weight", "out.bias"] {
        let gradient = model.gather_gradient(name)?;
        model.set_gradient(name, &gradient.iter().map(|it| -2.0 * it).collect::<Vec<_>>())?;
        figures.extend(gradient);
    }
    model.apply_gradients()?;
    let halved: Vec<_> =
        model.gather_parameter("words.weight")?.iter().map(|it| it / 2.0).collect();
    model.set_parameter("words.weight", &halved)?;

    figures.extend(model.evaluate(shape, &inputs)?.get("loss")?);
    figures.extend(team.gather(model.infer(shape, &inputs[..3])?.get("logits")?)?.concat());
    figures.extend(weights(model)?);
    Ok(figures)
}

#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32]) {
    let close = ours.iter().zip(expected).all(|(a, b)| (a - b).abs() < 2e-5);
    assert!(close && ours.len() == expected.len(), "{ours:?}\nis not\n{expected:?}");
}

fn alone() -> Model {
    let mut options = options(&Team::default(), StrategyChoice::Data);
    options.parallelism = None;
    Learner::new(forward, loss, SHAPES[0], options).unwrap()
}

fn assert_three_workers_match_one(strategy: StrategyChoice, check: impl Fn(&Model) + Sync) {
    let expected = figures(&mut alone()).unwrap();
    let all = team::run_threads(3, |team| {
        let mut model = model(&team, strategy.clone())?;
        check(&model);
        figures(&mut model)
    });
    all.unwrap().iter().for_each(|figures| assert_close(figures, &expected));
}

#[test]
fn data_parallelism_gives_the_result_of_one_worker() {
    assert_three_workers_match_one(StrategyChoice::Data, |model| assert!(!model.is_sharded()));
}

#[test]
fn a_named_strategy_gives_the_result_of_one_worker() {
    assert_three_workers_match_one(named(), |model| {
        assert_eq!(model.strategy().layers().collect::<Vec<_>>(), ["hidden", "out", "words"]);
        let refusal = model.parameter("out.weight").unwrap_err().to_string();
        assert!(model.is_sharded() && refusal.contains("gather_parameter"), "{refusal}");
    });
}

#[test]
fn the_strategy_that_a_search_finds_gives_the_result_of_one_worker() {
    assert_three_workers_match_one(StrategyChoice::Auto, |model| {
        let found = model.explanation().map(|it| (it.workers, it.batch_size, &it.chosen));
        assert_eq!(found, (model.team().rank() == 0).then_some((3, 8, model.strategy())));
    });
}

#[test]
fn what_one_team_saves_another_goes_on_from() {
    let folder = tempfile::tempdir().unwrap();
    let [state, file, saved] = ["state", "toml", "weights"].map(|it| folder.path().join(it));
    let mut reference = alone();
    train(&mut reference).and_then(|_| train(&mut reference)).unwrap();

    team::run_threads(3, |team| {
        let mut model = model(&team, named())?;
        train(&mut model)?;
        let unwritable = model.save_state(folder.path().join("absent/state")).unwrap_err();
        assert!(unwritable.to_string().contains("cannot write"), "{unwritable}");
        model.save_state(&state)
    })
    .unwrap();
    std::fs::write(&file, "version = 1\n[layers]\nhidden = { split = { c = 2 } }").unwrap();
    let written = team::run_threads(2, |team| {
        let options = options(&team, StrategyChoice::File(file.clone()));
        let mut model = Learner::lazy(forward, loss, SHAPES[0], options)?;
        assert!(model.save_weights(&saved).unwrap_err().to_string().contains("no weights yet"));
        model.load_state(&state, SHAPES.len() as u64)?;
        train(&mut model)?;
        model.save_weights(&saved)?;
        let mut bytes = Vec::new();
        model.write_weights(&mut bytes).unwrap();
        Ok(bytes)
    });
    assert_eq!(written.unwrap(), [std::fs::read(&saved).unwrap(), Vec::new()]);

    let mut loaded = alone();
    loaded.load_weights(&saved, None).unwrap();
    assert_close(&weights(&loaded).unwrap(), &weights(&reference).unwrap());
}

#[test]
fn workers_can_have_uneven_shares() {
    let (shape, mut reference) = (SHAPES[0], alone());
    let batch = Batch::new(shape);
    reference.step(shape, &batch.inputs(Share::WHOLE)).unwrap();
    let all = team::run_threads(3, |team| {
        let mut model = model(&team, named())?;
        assert!(model.set_shares(&[4, 4]).is_err());
        assert_eq!(model.set_shares(&[4, 0, 4])?, 8);
        let half = Share { rank: team.rank() / 2, workers: 2 };
        let inputs = batch.inputs(half);
        model.step(shape, &inputs[..if team.rank() == 1 { 1 } else { 4 }])?;
        weights(&model)
    });
    all.unwrap().iter().for_each(|it| assert_close(it, &weights(&reference).unwrap()));
}

/// A line through `rows` points, each times the same `scale`.
fn line(team: &Team, strategy: StrategyChoice, coupling: Coupling) -> Result<Learner> {
    let forward = |net: &Net, rows| {
        let x = net.graph().input("x", [rows, 1]) * net.graph().input("scale", []);
        net.linear("line", &x, 1100)
    };
    let mut options = LearnerOptions::new(Optimizer::sgd(0.1), 0).split(team, &["x"], strategy);
    options.parallelism.iter_mut().for_each(|it| it.coupling = coupling);
    Learner::new(forward, |_, y| y.square().mean() * 100.0, 6, options)
}

fn points(x: &[f32]) -> [(&str, Input<'_>); 2] {
    [("scale", Input::F32(&[0.5])), ("x", Input::F32(x))]
}

const X: [f32; 6] = [1.0, -2.0, 0.5, 3.0, 0.0, -1.0];

#[test]
fn workers_score_any_number_of_batches_of_their_own_under_any_strategy() {
    let mut reference = line(&Team::default(), StrategyChoice::Data, Coupling::Exact).unwrap();
    let expected = reference.evaluate(6, &points(&X)).unwrap().get("loss").unwrap()[0];
    let sharded = "version = 1\n[layers]\nline = { split = { c = 3 } }";
    for strategy in [StrategyChoice::Data, StrategyChoice::Text(sharded.into())] {
        let sums = team::run_threads(3, |team| {
            let (mut model, mut sum) = (line(&team, strategy.clone(), Coupling::Exact)?, 0.0);
            for x in [&[&X[..1], &X[1..4]][..], &[], &[&X[4..]]][team.rank()] {
                sum += model.evaluate_own(x.len(), &points(x))?.get("loss")?[0] * x.len() as f32;
            }
            model.finish_own(&points(&[])[..1]).map(|()| sum)
        });
        assert_close(&[sums.unwrap().iter().sum::<f32>() / 6.0 / expected], &[1.0]);
    }
}

/// With plain SGD, the mean of the gradients and the mean of one step's weights are the same.
#[test]
fn looser_couplings_average_gradients_or_weights() {
    let mut reference = line(&Team::default(), StrategyChoice::Data, Coupling::Exact).unwrap();
    reference.step(6, &points(&X)).unwrap();
    let lossless = Compression::TopK(1.0);
    for coupling in [Coupling::Gradients, Coupling::Weights] {
        for compression in [Compression::None, lossless] {
            let all = team::run_threads(3, |team| {
                let mut model = line(&team, StrategyChoice::Auto, coupling)?;
                model.set_compression(compression)?;
                model.step(2, &points(model.share().of(&X, 6)))?;
                model.average_weights(&[2, 2, 2])?;
                Ok([model.parameter("line.weight")?, model.parameter("line.bias")?].concat())
            });
            all.unwrap().iter().for_each(|it| assert_close(it, &weights(&reference).unwrap()));
        }
    }
}

#[test]
fn a_mistake_on_any_worker_is_named_and_ends_all() {
    let refusal = |change: fn(usize, &mut LearnerOptions)| {
        let ended = team::run_threads(3, |team| {
            let mut options = options(&team, StrategyChoice::Data);
            change(team.rank(), &mut options);
            let mut model = Learner::new(forward, loss, SHAPES[0], options)?;
            match team.rank() {
                2 => model.step(SHAPES[0], &Batch::new(SHAPES[0]).inputs(Share::WHOLE)).map(drop),
                _ => train(&mut model).map(drop),
            }
        });
        ended.unwrap_err().to_string()
    };
    fn per_sample(options: &mut LearnerOptions, names: &[&str]) {
        options.parallelism = Some(team::Parallelism::new(names, StrategyChoice::Data));
    }
    fn strategy(options: &mut LearnerOptions, strategy: StrategyChoice) {
        options.parallelism = Some(team::Parallelism::new(&PER_SAMPLE, strategy));
    }
    for (said, expected) in [
        (refusal(|_, _| {}), "input `tokens`"),
        (refusal(|rank, it| it.seed = rank as u64), "worker 1 has `seed` 1"),
        (refusal(|_, it| per_sample(it, &["tokens", "label"])), "`label` is named as per sample"),
        (refusal(|_, it| per_sample(it, &["logits"])), "no input is named"),
        (refusal(|_, it| per_sample(it, &["tokens", "learning_rate"])), "the same first axis"),
        (refusal(|_, it| strategy(it, "absent.toml".parse().unwrap())), "absent.toml"),
        (
            refusal(|_, it| strategy(it, StrategyChoice::Text(NAMED.replace("words", "word")))),
            "line 5: no layer that can be split is called `word`",
        ),
        (
            refusal(|_, it| {
                strategy(it, named());
                it.parallelism.iter_mut().for_each(|it| it.coupling = Coupling::Weights);
            }),
            "each worker has the whole model",
        ),
    ] {
        assert!(said.contains(expected), "{said}");
    }
    assert!(matches!(team::run_threads(0, |_| Ok(())), Err(Error::Usage(_))));
}

#[test]
fn all_workers_can_skip_a_batch_in_which_one_has_a_bad_label() {
    let mut reference = alone();
    train(&mut reference).unwrap();
    let all = team::run_threads(3, |team| {
        let (mut model, mut batch) = (model(&team, StrategyChoice::Data)?, Batch::new(SHAPES[0]));
        batch.labels[7] = CLASSES as i32;
        let inputs = batch.inputs(model.share());
        let refusal = model.step(SHAPES[0], &inputs).unwrap_err().to_string();
        assert!(refusal.starts_with("worker 2: input `labels`: label 8"), "{refusal}");
        train(&mut model)?;
        weights(&model)
    });
    all.unwrap().iter().for_each(|it| assert_close(it, &weights(&reference).unwrap()));
}

#[test]
fn parameters_that_the_first_shape_does_not_use_are_whole() {
    let gradients = |team: Team, strategy: StrategyChoice| -> Result<Vec<f32>> {
        let forward = |net: &Net, rows: usize| {
            let x = net.graph().input("x", [rows, 1]) * net.graph().input("scale", []);
            let (y, gain) = (net.linear("line", &x, 4), net.parameter("gain", [4], Init::ONES));
            if rows > 3 { net.linear("late", &(y * gain), 1) } else { y }
        };
        let options = LearnerOptions::new(Optimizer::sgd(0.1), 0).split(&team, &["x"], strategy);
        let mut model = Learner::new(forward, |_, y: Expr| y.square().mean(), 3, options)?;
        let inputs = points(model.share().of(&X, 6));
        model.compute_gradients(6, &inputs)?;
        Ok([model.gather_gradient("gain")?, model.gather_gradient("late.weight")?].concat())
    };
    let expected = gradients(Team::default(), StrategyChoice::Data).unwrap();
    let sharded = "version = 1\n[layers]\nline = { split = { c = 2 } }";
    for strategy in [StrategyChoice::Data, StrategyChoice::Text(sharded.into())] {
        let all = team::run_threads(2, |team| gradients(team, strategy.clone()));
        all.unwrap().iter().for_each(|it| assert_close(it, &expected));
    }
}

#[test]
fn a_worker_without_rows_gives_out_none_of_the_others() {
    let found = team::run_threads(3, |team| {
        let forward = |net: &Net, rows: usize| {
            let y = net.linear("line", &net.graph().input("x", [rows, 1]), 2).cumsum(0);
            net.graph().output("y", &y);
            y
        };
        let options = LearnerOptions::new(Optimizer::sgd(0.1), 0);
        let options = options.split(&team, &["x", "y"], StrategyChoice::Data);
        let mut model = Learner::new(forward, |_, y: Expr| y.square().mean(), 3, options)?;
        model.set_shares(&[0, 2, 0])?;
        Ok(model.infer(2, &[("x", Input::F32(&X[..2]))])?.get("y").is_ok())
    });
    assert_eq!(found.unwrap(), [false, true, false]);
}

#[test]
fn a_state_whose_shape_follows_the_batch_is_refused() {
    let ended = team::run_threads(2, |team| {
        let forward = |net: &Net, rows: usize| {
            let (graph, carried) = (net.graph(), net.graph().state("carried", [rows, 2]));
            let y = net.linear("line", &graph.input("x", [rows, 1]), 2) + &carried;
            graph.assign(&carried, &y);
            y
        };
        let options = LearnerOptions::new(Optimizer::sgd(0.1), 0);
        let options = options.split(&team, &["x"], StrategyChoice::Data);
        let mut model = Learner::new(forward, |_, y: Expr| y.square().mean(), 2, options)?;
        let x = Input::F32(model.share().of(&X, 6));
        model.step(6, &[("x", x)]).map(drop)
    });
    let said = ended.unwrap_err().to_string();
    assert!(said.contains("the state `carried` is [6, 2]"), "{said}");
}

#[test]
fn a_panic_on_one_worker_ends_the_others_and_reaches_the_caller() {
    let work = |team: Team| match team.rank() {
        1 => panic!("on purpose"),
        _ => model(&team, StrategyChoice::Data).map(drop),
    };
    let cause = std::panic::catch_unwind(|| team::run_threads(3, work)).unwrap_err();
    assert_eq!(cause.downcast_ref(), Some(&"on purpose"));
}

/// `run_processes` starts its program again, so this test runs once more in a process of its own.
#[test]
fn copies_of_the_program_train_as_threads_do() {
    const OUT: &str = "SHARDWISE_TEST_WEIGHTS";
    const NAME: &str = "splitting::copies_of_the_program_train_as_threads_do";
    if let Some(out) = std::env::var_os(OUT) {
        // With no place for the weights, the copies end before they join.
        if out.is_empty() && std::env::var_os("SHARDWISE_RANK").is_some() {
            std::process::exit(3);
        }
        let work = |team: Team| {
            let mut model = model(&team, named())?;
            train(&mut model)?;
            model.save_weights(&out)
        };
        team::run_processes(3, work).unwrap_or_else(|error| panic!("{error}"));
        return assert!(team::run_processes(3, work).is_err());
    }
    let run = |out: &Path| {
        let mut program = Command::new(std::env::current_exe().unwrap());
        let output = program.args(["--exact", NAME]).env(OUT, out).output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let (ended_well, said) = run(Path::new(""));
    assert!(!ended_well && said.contains("failed (exit status: 3)"), "{said}");

    let out = tempfile::NamedTempFile::new().unwrap();
    let (ended_well, said) = run(out.path());
    assert!(ended_well, "{said}");
    let (mut reference, mut loaded) = (alone(), alone());
    train(&mut reference).unwrap();
    loaded.load_weights(&out, None).unwrap();
    assert_close(&weights(&loaded).unwrap(), &weights(&reference).unwrap());
}

#[test]
fn a_first_batch_of_one_sample_leaves_parameters_whole() {
    let forward = |net: &Net, batch: usize| {
        let positions = net.parameter("positions", [1, 3, 2], shardwise::nn::Init::Constant(0.5));
        net.graph().input("x", [batch, 3, 2]) + positions
    };
    let positions = team::run_threads(2, |team| {
        let options = LearnerOptions::new(Optimizer::sgd(0.1), 1);
        let options = options.split(&team, &["x"], StrategyChoice::Data);
        let learner = Learner::new(forward, |_: &Net, y: Expr| y.square().mean(), 1, options)?;
        Ok(learner.parameter("positions")?.to_vec())
    });
    assert_eq!(positions.unwrap(), [[0.5; 6]; 2]);
}

//! Three well-known models, written with the public library alone:
//! `cargo run --release --example own_models -- llama 3`.
//!
//! The arguments are `llama`, `bert` or `mobilenet`, the number of workers, and optionally a number of
//! steps and a folder. That gets the batches and the weights before the first step and after each, under the names that
//! transformers and timm use. `peers/own_models.py` repeats those steps in PyTorch.

mod bert;
mod llama;
mod mobilenet;

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;

use serde::Serialize;
use shardwise::nn::{Generator, Optimizer};
use shardwise::team::{self, StrategyChoice, Team};
use shardwise::{Expr, Input, Learner, LearnerOptions, Net};

const BATCH: usize = 8;

/// A model with a toy task.
struct Model {
    forward: fn(&Net, usize) -> Expr,
    loss: fn(&Net, Expr) -> Expr,
    /// Draws so many samples.
    batch: fn(&mut Generator, usize) -> Batch,
}

/// Named inputs, all of which have the samples as their first axis.
type Batch = BTreeMap<&'static str, Values>;

#[derive(Serialize)]
#[serde(untagged)]
enum Values {
    Reals(Vec<f32>),
    Integers(Vec<i32>),
    Booleans(Vec<bool>),
}

/// `count` integers in `0..bound`.
fn integers(random: &mut Generator, count: usize, bound: usize) -> Vec<i32> {
    random.uniform(count, 0.0, bound as f32).into_iter().map(|it| it as i32).collect()
}

/// Every worker runs this.
fn train(
    team: Team,
    model: &Model,
    batches: &[Batch],
    folder: Option<&Path>,
) -> shardwise::Result<()> {
    let mut optimizer = Optimizer::sgd(0.02);
    optimizer.momentum = 0.9;
    let per_sample: Vec<_> = batches[0].keys().copied().collect();
    let options = LearnerOptions::new(optimizer, batches.len() as u64);
    let options = options.split(&team, &per_sample, StrategyChoice::Auto);
    let mut learner = Learner::new(model.forward, model.loss, BATCH, options)?;
    let save = |learner: &Learner<usize>| match folder {
        Some(folder) => {
            learner.save_weights(folder.join(format!("{}.safetensors", learner.steps())))
        }
        None => Ok(()),
    };
    save(&learner)?;
    let share = learner.share();
    for batch in batches {
        let own = batch.iter().map(|(&name, values)| match values {
            Values::Reals(values) => (name, Input::F32(share.of(values, BATCH))),
            Values::Integers(values) => (name, Input::I32(share.of(values, BATCH))),
            Values::Booleans(values) => (name, Input::Bool(share.of(values, BATCH))),
        });
        let loss = learner.step(BATCH, &own.collect::<Vec<_>>())?.get("loss")?[0];
        if team.rank() == 0 {
            println!("step {}: loss {loss:.6}", learner.steps());
        }
        save(&learner)?;
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let model = match arguments.first().map(String::as_str) {
        Some("llama") => llama::MODEL,
        Some("bert") => bert::MODEL,
        Some("mobilenet") => mobilenet::MODEL,
        _ => return Err("name a model first: llama, bert or mobilenet".into()),
    };
    let number =
        |index: usize, usual: usize| arguments.get(index).map_or(Ok(usual), |it| it.parse());
    let (workers, steps, folder) =
        (number(1, 1)?, number(2, 100)?.max(1), arguments.get(3).map(Path::new));
    let mut random = Generator::new(0);
    let batches: Vec<_> = (0..steps).map(|_| (model.batch)(&mut random, BATCH)).collect();
    if let Some(folder) = folder {
        std::fs::create_dir_all(folder)?;
        std::fs::write(folder.join("batches.json"), serde_json::to_vec(&batches)?)?;
    }
    team::run_threads(workers, |team| train(team, &model, &batches, folder))?;
    Ok(())
}

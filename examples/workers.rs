//! A model of your own on several workers: `cargo run --release --example workers -- 3 auto`.
//!
//! The arguments are the number of processes and the strategy: `data`, `auto` or a file. Under
//! `mpirun`, `srun` or `torchrun` the launcher gives the number. Whatever they are, the losses are
//! those of one worker, rounding aside.

use shardwise::data::LoaderOptions;
use shardwise::data::images::{Augmentation, Dataset, Loader};
use shardwise::nn::Optimizer;
use shardwise::team::{self, StrategyChoice, Team};
use shardwise::{Error, Expr, Input, Learner, LearnerOptions, Net, Reduction, Result};

const BATCH: usize = 50;
const STEPS: u64 = 100;

/// Its layers are wide and its batch is small, so it has more weights to send than activations.
fn forward(net: &Net, batch: usize) -> Expr {
    let mut x = net.graph().input("images", [batch, 28, 28, 1]).flatten();
    for name in ["first", "second"] {
        x = net.linear(name, &x, 2048).relu();
    }
    net.linear("head", &x, 10)
}

fn loss(net: &Net, logits: Expr) -> Expr {
    let labels = net.graph().integer_input("labels", [logits.shape()[0]]);
    logits.cross_entropy(&labels, Reduction::Mean)
}

/// Every worker runs this.
fn train(team: Team, strategy: StrategyChoice) -> Result<()> {
    let options = LearnerOptions::new(Optimizer::sgd(0.005), STEPS);
    let options = options.split(&team, &["images", "labels"], strategy);
    let mut learner = Learner::new(forward, loss, BATCH, options)?;
    learner.explanation().inspect(|explanation| println!("{explanation}"));

    // The loader reads only this worker's rows. The batch size divides the data, so every batch is full.
    let mut loading = LoaderOptions::train(BATCH, 0);
    loading.share = learner.share();
    let data = Dataset::embedded();
    let preprocessing = data.preprocessing(data.suggested_size(), 1)?;
    let mut loader = Loader::new(&data, &preprocessing, Augmentation::None, &loading)?;
    while let Some(batch) = loader.next_batch()?.filter(|_| learner.steps() < STEPS) {
        let inputs = [("images", Input::F32(&batch.images)), ("labels", Input::I32(&batch.labels))];
        let loss = learner.step(BATCH, &inputs)?.get("loss")?[0];
        if team.rank() == 0 && learner.steps().is_multiple_of(20) {
            println!("step {}: loss {loss:.3}", learner.steps());
        }
    }

    // Worker 0 gathers the parts of each weight, and writes a file that one worker can load.
    let path = std::env::temp_dir().join(format!("workers-{}.safetensors", std::process::id()));
    learner.save_weights(&path)?;
    if team.rank() == 0 {
        println!("the weights are in {}", path.display());
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let workers = arguments.next().map_or(Ok(2), |text| text.parse());
    let workers = workers.map_err(|_| Error::Usage("give a number of workers first".into()))?;
    let Ok(strategy) = arguments.next().as_deref().unwrap_or("auto").parse();
    team::run_processes(workers, |team| train(team, strategy))
}

//! A model and its training on one screen: `cargo run --release --example classifier`.

use shardwise::data::LoaderOptions;
use shardwise::data::images::{Augmentation, Dataset, Loader};
use shardwise::nn::{Conv, Optimizer, Schedule};
use shardwise::{Expr, Input, Learner, LearnerOptions, Net, Reduction, Result};

const BATCH: usize = 50;
const STEPS: u64 = 480;

fn forward(net: &Net, batch: usize) -> Expr {
    let mut x = net.graph().input("images", [batch, 28, 28, 1]);
    for (i, channels) in [32, 64].into_iter().enumerate() {
        x = net.conv2d(format!("conv{i}"), &x, channels, Conv::new(3).padding(1).no_bias());
        x = net.batch_norm(format!("norm{i}"), &x).relu().max_pool2d([2, 2], [2, 2], [0, 0]);
    }
    net.linear("head", &net.dropout(&x.flatten(), 0.2), 10)
}

fn loss(net: &Net, logits: Expr) -> Expr {
    let labels = net.graph().integer_input("labels", [logits.shape()[0]]);
    let mistakes = logits.max_over(&[1]).greater(&(&logits * labels.one_hot(10)).sum_over(&[1]));
    net.graph().output("error rate", &mistakes.mean());
    logits.cross_entropy(&labels, Reduction::Mean)
}

fn main() -> Result<()> {
    let data = Dataset::embedded();
    let preprocessing = data.preprocessing(data.suggested_size(), 1)?;
    let load = |options| Loader::new(&data, &preprocessing, Augmentation::None, &options);
    let mut optimizer = Optimizer::adamw(3e-3);
    optimizer.schedule = Schedule::OneCycle;
    let mut learner = Learner::new(forward, loss, BATCH, LearnerOptions::new(optimizer, STEPS))?;

    let mut training = load(LoaderOptions::train(BATCH, 0))?;
    while let Some(batch) = training.next_batch()?.filter(|_| learner.steps() < STEPS) {
        let inputs = [("images", Input::F32(&batch.images)), ("labels", Input::I32(&batch.labels))];
        let loss = learner.step(batch.len(), &inputs)?.get("loss")?[0];
        if batch.ends_epoch {
            println!("step {}: loss {loss:.3}", learner.steps());
        }
    }

    let mut validation = load(LoaderOptions::validation(1000))?;
    let all = validation.next_batch()?.expect("the sample has 1,000 validation images");
    let inputs = [("images", Input::F32(&all.images)), ("labels", Input::I32(&all.labels))];
    let error_rate = learner.evaluate(all.len(), &inputs)?.get("error rate")?[0];
    println!("validation accuracy {:.1}%", 100.0 * (1.0 - error_rate));
    Ok(())
}

//! Scores a model on the validation part. Workers take whole batches, and their figures are summed
//! in the batches' order, so the result does not depend on how many they are.

use shardwise_data::images::Augmentation;
use shardwise_data::{LoaderOptions, Split};
use shardwise_runtime::split::even_part;

use super::{Batch, Model, Objective, Score, Scorer, Target, TaskData};
use crate::run::Tally;
use crate::team::agree;
use crate::{Event, Learner, Monitor, Result};

const ENOUGH_SAMPLES: usize = 50;
const ENOUGH_TOKENS: usize = 1000;

/// `None` if there is no sample that can be read.
pub(crate) fn validate(
    task: &dyn TaskData,
    learner: &mut Learner,
    [batch_size, loaders]: [usize; 2],
    monitor: &mut dyn Monitor,
) -> Result<Option<Score>> {
    let (team, total) = (learner.team().clone(), task.len(Split::Validation));
    let own = even_part(total.div_ceil(batch_size), team.rank(), team.size());
    let mut options = LoaderOptions::validation(batch_size);
    (options.start.batch, options.batches, options.threads) =
        (own.start, Some(own.len() as u64), loaders);
    // Workers that share the weights run their batches as one.
    options.has_one_length = learner.is_sharded();

    let (model, mut score) = (task.model(), Scorer::default());
    let scored = task.batches(&options, Augmentation::None).and_then(|mut batches| {
        let mut done = 0;
        while batches.advance()? {
            let batch = batches.current();
            add_batch(&model, learner, batch, (own.start + done) * batch_size, &mut score)?;
            batch.skipped.iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
            done += 1;
            monitor.observe(Event::Scored { done: total * done / own.len(), total });
            if monitor.should_stop() {
                return Err(crate::Error::Interrupted);
            }
        }
        Ok(())
    });
    learner.finish_own(&[])?;
    agree(&team, scored)?;
    score.finish(&team)
}

/// `batch` starts at the sample `first` of the validation part.
fn add_batch(
    model: &Model,
    learner: &mut Learner,
    batch: Batch,
    first: usize,
    score: &mut Scorer,
) -> Result<()> {
    score.start_batch();
    match model.target() {
        _ if batch.len == 0 => {}
        Target::Class(_) => {
            for (row, (logits, &label)) in
                model.infer(learner, batch)?.zip(batch.labels()).enumerate()
            {
                let sample = batch.indices.get(row).copied().unwrap_or(first + row);
                score.classify(sample, label as usize, logits);
            }
        }
        Target::Number { .. } => {
            for (output, &value) in model.infer(learner, batch)?.zip(batch.values()) {
                score.regress(value, output[0]);
            }
        }
        Target::NextToken { .. } => {
            let loss =
                learner.evaluate_own([batch.len, batch.length], batch.tensors())?.get("loss")?[0];
            let divisor = Objective::default().divisor(model, batch.labels());
            score.predict_tokens(
                Tally::of_mean(batch.len as u64, loss.into(), divisor),
                batch.labels(),
            );
        }
    }
    Ok(())
}

/// Says so if the validation part is too small for its score to mean much.
pub(crate) fn note_on_size(task: &dyn TaskData, monitor: &mut dyn Monitor) {
    let (model, samples) = (task.model(), task.len(Split::Validation));
    let (count, enough) = match model.tokens_per_sample() {
        Some(tokens) => ((samples * tokens).min(task.size(Split::Validation)), ENOUGH_TOKENS),
        None => (samples, ENOUGH_SAMPLES),
    };
    let unit = model.kind().unit;
    if (1..enough).contains(&count) {
        // Half the width of Wilson's 95% interval, where it is widest.
        let points = 98.0 / (count as f64 + 3.84).sqrt();
        let doubt = model.classes().map_or("by chance alone it can be far off".into(), |_| {
            format!("by chance alone an accuracy can be {points:.0} points off")
        });
        monitor.observe(Event::Notice(&format!(
            "too few {unit} are validated on for the score to mean much: only {count}, and {doubt}"
        )));
    }
}

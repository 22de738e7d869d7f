//! Scores a model on the validation part. Workers take whole batches, and their figures are summed
//! in the batches' order, so the result does not depend on how many they are.

use shardwise_data::{LoaderOptions, Split};
use shardwise_runtime::split::even_part;

use super::{Model, Score, Scorer, Task};
use crate::team::agree;
use crate::{Event, Learner, Monitor, Result};

const ENOUGH_SAMPLES: usize = 50;
const ENOUGH_TOKENS: usize = 1000;

/// `None` if there is no sample that can be read.
pub(crate) fn validate(
    task: &dyn Task,
    learner: &mut Learner,
    [batch_size, loaders]: [usize; 2],
    monitor: &mut dyn Monitor,
) -> Result<Option<Score>> {
    let (team, total) = (learner.team().clone(), task.len(Split::Validation));
    let own = even_part(total.div_ceil(batch_size), team.rank(), team.size());
    let mut options = LoaderOptions::validation(batch_size);
    (options.start.batch, options.batches, options.threads) =
        (own.start, Some(own.len() as u64), loaders);

    let (mut score, mut done) = (Scorer::default(), 0);
    let scored = task.score(learner, &options, &mut score, &mut |skipped| {
        skipped.iter().for_each(|skipped| monitor.observe(Event::Skipped(skipped)));
        done += 1;
        monitor.observe(Event::Scored { done: total * done / own.len(), total });
        if monitor.should_stop() { Err(crate::Error::Interrupted) } else { Ok(()) }
    });
    learner.help_scoring(task.model().scores_with_loss())?;
    agree(&team, scored)?;
    score.finish(&team)
}

/// Says so if `samples` are too few for their score to mean much.
pub(crate) fn note_on_size(model: &Model, samples: usize, monitor: &mut dyn Monitor) {
    let (count, unit, enough) = match (model.tokens_per_sample(), model.table()) {
        (Some(tokens), _) => (samples * tokens, "tokens", ENOUGH_TOKENS),
        (None, Some(_)) => (samples, "rows", ENOUGH_SAMPLES),
        (None, None) => (samples, "images", ENOUGH_SAMPLES),
    };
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

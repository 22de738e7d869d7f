//! Searches for a strategy, and explains it beside data parallelism.

use std::time::Instant;

use shardwise_data::spelling::{LOCAL_BATCH_NORM, SYNC_EVERY};
use shardwise_learner::memory::UNPLANNED_BYTES;

use super::bench::BenchSetup;
use crate::memory::COMMUNICATOR_BYTES;
use crate::report::timeline;
use crate::run::WorkerSettings;
use crate::team::agree;
use crate::{
    ClusterOptions, Error, Explanation, Monitor, Result, StrategyChoice, TrainOptions, files,
};

/// Finds the fastest strategy for the step that [`bench()`](crate::bench) would time with `options`,
/// or explains the one that they name. With `out`, it writes the strategy there and a timeline
/// beside it. The team only takes measurements, and only worker 0 gets the result.
pub fn plan(
    options: &TrainOptions,
    cluster: &ClusterOptions,
    monitor: &mut dyn Monitor,
) -> Result<Option<Explanation>> {
    let (team, began) = (&options.team, Instant::now());
    let BenchSetup { model, parts, mut setting, objective, .. } =
        BenchSetup::new(options, monitor)?;
    let teamwork = WorkerSettings::new(options);
    if !teamwork.is_exact() {
        let cause = format!(
            "{SYNC_EVERY} and {LOCAL_BATCH_NORM} give each worker the whole model, so there is nothing to plan"
        );
        return agree(team, Err(Error::Usage(cause)));
    }
    let (workers, per_node) = agree(team, cluster.shape(team))?;
    let cores = shardwise_runtime::cores();
    let usual =
        if workers == team.size() && per_node == team.on_machine() { team.threads() } else { None };
    setting.engine.threads = options.threads.or(usual).or(Some((cores / per_node).max(1)));
    let mut learner = agree(team, model.learner(setting, &objective))?;
    agree(team, parts.check(&learner, 1))?;
    // What the user allows is a whole worker's, with its code and its batches.
    let beside =
        UNPLANNED_BYTES + COMMUNICATOR_BYTES + model.batch_bytes(parts.size().div_ceil(workers));
    let mut cluster = cluster.clone();
    cluster.memory =
        cluster.memory.or(options.memory.map(|it| (it - beside as f64 / 1e9).max(1e-9)));
    let choice = options.strategy.clone().unwrap_or(StrategyChoice::Auto);
    let found = learner.explain(
        model.shape(parts.size()),
        &teamwork.parallelism(&model, parts, choice),
        &cluster,
    )?;

    let write = |mut explanation: Explanation| {
        explanation.batch_size = parts.batch_size;
        explanation.search_seconds = began.elapsed().as_secs_f64();
        if let Some(out) = &options.out {
            let (page, html) =
                (out.with_extension("timeline.html"), timeline::html(model.name(), &explanation));
            files::replace(out, |writer| writer.write_all(explanation.strategy.as_bytes()))?;
            files::replace(&page, |writer| writer.write_all(html.as_bytes()))?;
            explanation.timeline = Some(page);
        }
        Ok(explanation)
    };
    agree(team, found.map(write).transpose())
}

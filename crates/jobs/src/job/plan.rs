//! Searches for a strategy, and explains it beside data parallelism.

use std::num::NonZero;
use std::time::Instant;

use shardwise_runtime::cost::Cluster;
use shardwise_runtime::split::Strategy;

use super::bench::Timed;
use crate::report::timeline;
use crate::strategy::{self, Measurements, Subject, describe_cluster, rows, verdict};
use crate::team::agree;
use crate::{
    ClusterOptions, Explanation, Monitor, Result, StrategyChoice, TrainOptions, files, memory,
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
    let Timed { model, parts, mut setting, .. } = Timed::new(options, monitor)?;
    let (workers, per_node) = agree(team, cluster.shape(options))?;
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let usual =
        if workers == team.size() && per_node == team.on_machine() { team.threads() } else { None };
    setting.engine.threads = options.threads.or(usual).or(Some((cores / per_node).max(1)));
    let mut subject = agree(team, Subject::new(&model, setting, parts, options.compress))?;
    let layers = agree(team, parts.check(&subject.learner, 1).and_then(|_| subject.layers()))?;
    let given = match &options.strategy {
        Some(StrategyChoice::File(path)) if team.rank() == 0 => {
            strategy::read(path, &layers, workers).map(Some)
        }
        Some(StrategyChoice::Data) => Ok(Some(Strategy::new())),
        _ => Ok(None),
    };
    let given = agree(team, given)?;
    let free = memory::room_for_plan(&subject.learner, per_node.min(cores));
    let measured = Measurements::take(&mut subject.learner)?;

    let explain = || {
        let between = cluster.between(per_node, options).unwrap_or(measured.link);
        let memory_bytes = cluster.memory.map_or(free, |it| (it * 1e9) as u64);
        let cluster = Cluster { workers, per_node, within: measured.link, between, memory_bytes };
        let (chosen, plain, verdict) =
            subject.search(&subject.simulator(measured, cluster), |search| {
                let Some(strategy) = given else {
                    let found = search.run()?;
                    let verdict = verdict(&found, memory_bytes);
                    return Ok((found.choice().clone(), found.data_parallel, verdict));
                };
                Ok((
                    search.price(strategy)?,
                    search.price(Strategy::new())?,
                    "the one that was named".into(),
                ))
            })?;
        let explanation = Explanation {
            step_seconds: chosen.simulation.seconds,
            data_parallel_step_seconds: plain.simulation.seconds,
            search_seconds: began.elapsed().as_secs_f64(),
            memory_bytes: chosen.simulation.memory_bytes,
            data_parallel_memory_bytes: plain.simulation.memory_bytes,
            fits: chosen.simulation.memory_bytes <= memory_bytes,
            workers,
            batch_size: parts.batch_size,
            cluster: describe_cluster(&cluster, &subject.learner.engine().describe()),
            verdict,
            layers: rows(&layers, [&chosen, &plain]),
            strategy: strategy::to_toml(&chosen.strategy, layers.iter().map(|it| &it.name[..])),
            timeline: options.out.as_ref().map(|out| out.with_extension("timeline.html")),
        };
        if let Some((out, page)) = options.out.as_ref().zip(explanation.timeline.as_ref()) {
            files::replace(out, |writer| writer.write_all(explanation.strategy.as_bytes()))?;
            let html =
                timeline::html(model.name(), &explanation, [&chosen.simulation, &plain.simulation]);
            files::replace(page, |writer| writer.write_all(html.as_bytes()))?;
        }
        Ok(explanation)
    };
    agree(team, (team.rank() == 0).then(explain).transpose())
}

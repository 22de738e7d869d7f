//! The page that draws a predicted step, worker by worker.

use minijinja::{Environment, context};
use shardwise_run::report::Axis;
use shardwise_runtime::cost::{Activity, Interval};

use crate::{Explanation, units};

/// Narrower bars, as shares of the page, could not be seen.
const NARROWEST: f64 = 0.0003;

/// The strategy's step and that of data parallelism share one scale.
pub(crate) fn html(model: &str, explanation: &Explanation) -> String {
    let seconds = [explanation.step_seconds, explanation.data_parallel_step_seconds];
    let memory = [explanation.memory_bytes, explanation.data_parallel_memory_bytes];
    let longest = seconds[0].max(seconds[1]);
    let bar = |Interval { activity, layer, start, end, .. }: &Interval| {
        let (class, what) = match activity {
            Activity::Forward => ("forward", "forward"),
            Activity::Backward => ("backward", "backward and update"),
            Activity::Background => ("background", "on its way"),
            Activity::Recompute => ("recompute", "forward again"),
            _ => ("transfer", "sending or waiting"),
        };
        let [left, width] = [*start, end - start].map(|it| format!("{:.3}", 100.0 * it / longest));
        context! { class, left, width, title => format!("{layer} {what}: {}", units::milliseconds(end - start)) }
    };
    let chart = |(side, title): (usize, &str)| {
        let lanes = explanation.schedules[side].iter().map(|(rank, intervals)| {
            let visible = intervals.iter().filter(|it| it.end - it.start >= NARROWEST * longest);
            context! { rank, bars => visible.map(bar).collect::<Vec<_>>() }
        });
        context! {
            title,
            step => units::milliseconds(seconds[side]),
            memory => units::bytes(memory[side]),
            lanes => lanes.collect::<Vec<_>>(),
        }
    };
    let charts = ["This strategy", "Data parallelism"].into_iter().enumerate().map(chart);
    let rows = explanation
        .layers
        .iter()
        .map(|it| context! { name => it.name, split => it.treatment(), cells => it.cells() });
    let page = context! {
        model,
        explanation,
        method => explanation.method(),
        ticks => Axis::between(0.0, longest * 1e3, 0.0).ticks(""),
        charts => charts.collect::<Vec<_>>(),
        rows => rows.collect::<Vec<_>>(),
    };
    let mut templates = Environment::new();
    templates.set_trim_blocks(true);
    // The name's ending turns escaping on.
    let html = templates.render_named_str("timeline.html", include_str!("timeline.html"), page);
    html.expect("the template suits its values")
}

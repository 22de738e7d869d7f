//! The `report.html` of a run.

use super::ladder::Ladder;
use super::settings::{Round, Settings};
use crate::library::{Chart, Report, Scale};

pub(super) fn html(settings: &Settings, rounds: &[Round], device: &str, workers: usize) -> String {
    let last = rounds.last().cloned().unwrap_or_default();
    let subtitle = format!("{0}×{0} · self-play, after round {1}", settings.size, last.round);
    let mut report = Report::new("Othello", subtitle);
    let rows = |rows: &[(&str, String)]| {
        rows.iter().map(|(label, it)| (label.to_string(), it.clone())).collect()
    };
    let gain = Ladder::after(rounds).gain();
    report.figures = rows(&[
        (&format!("Elo over {}", gain.baseline()), format!("{:.0}", gain.elo.elo)),
        ("Its 95% interval", format!("{:.0} to {:.0}", gain.elo.elo_low, gain.elo.elo_high)),
        ("Games", last.games.to_string()),
        ("Training steps", last.steps.to_string()),
        ("Evaluations per second", format!("{:.0}", last.evaluations_per_second())),
        ("Minutes", format!("{:.1}", last.seconds / 60.0)),
    ]);
    let chart = |title, scale, figure: fn(&Round) -> Option<f64>| {
        let points =
            rounds.iter().filter_map(|it| Some((it.seconds / 60.0, figure(it)?))).collect();
        Chart::new(title, "minute", scale, vec![(title, points)])
    };
    let rated = rounds.iter().filter(|it| it.league.is_some());
    let elos = rated.map(|it| (it.seconds / 60.0, it.elo)).collect();
    let charts = [
        Chart::new("Elo of the best net", "minute", Scale::FromZero, vec![("Elo", elos)]),
        chart("Each new net's score against the best", Scale::Percent, |it| Some(it.trial.share())),
        chart("Policy loss in training", Scale::Loss, |it| it.policy_loss.map(f64::from)),
        chart("Value loss in training", Scale::Loss, |it| Some(it.value_loss.into())),
    ];
    report.charts = charts.into_iter().flatten().collect();
    report.settings = rows(&[
        ("Net", settings.net.to_string()),
        ("Simulations for a move", settings.simulations.to_string()),
        ("Solved from", format!("{} empty squares", settings.exact)),
        ("Seed", settings.seed.to_string()),
        ("Device", device.into()),
        ("Workers", workers.to_string()),
        ("shardwise", env!("CARGO_PKG_VERSION").into()),
    ]);
    report.html()
}

//! The `report.html` of a run.

use super::gain::Gain;
use super::settings::{Round, Settings};
use crate::library::{Chart, Report, Scale};

pub(super) fn html(settings: &Settings, rounds: &[Round], device: &str, workers: usize) -> String {
    let last = rounds.last().copied().unwrap_or_default();
    let subtitle = format!("{0}×{0} · self-play, after round {1}", settings.size, last.round);
    let mut report = Report::new("Othello", subtitle);
    let rows = |rows: &[(&str, String)]| {
        rows.iter().map(|(label, it)| (label.to_string(), it.clone())).collect()
    };
    let gain = Gain::of(rounds);
    report.figures = rows(&[
        (&format!("Elo over {}", gain.baseline()), format!("{:.0}", gain.elo.elo)),
        ("Its 95% interval", format!("{:.0} to {:.0}", gain.elo.elo_low, gain.elo.elo_high)),
        ("Games", last.games.to_string()),
        ("Training steps", last.steps.to_string()),
        ("Evaluations per second", format!("{:.0}", last.evaluations_per_second())),
        ("Minutes", format!("{:.1}", last.seconds / 60.0)),
    ]);
    let chart = |title, scale, figure: fn(&Round) -> f64| {
        let points = rounds.iter().map(|round| (round.seconds / 60.0, figure(round))).collect();
        Chart::new(title, "minute", scale, vec![(title, points)])
    };
    let rated = rounds.iter().filter(|it| it.round > gain.since_round);
    let elos = rated.map(|it| (it.seconds / 60.0, it.elo)).collect();
    let charts = [
        Chart::new("Elo of the best net", "minute", Scale::FromZero, vec![("Elo", elos)]),
        chart("Each new net's score against the best", Scale::Percent, |it| it.trial.share()),
        chart("Policy loss in training", Scale::Loss, |it| it.policy_loss.into()),
        chart("Value loss in training", Scale::Loss, |it| it.value_loss.into()),
    ];
    report.charts = charts.into_iter().flatten().collect();
    report.settings = rows(&[
        ("Residual blocks", settings.net.blocks.to_string()),
        ("Channels", settings.net.channels.to_string()),
        ("Simulations for a move", settings.simulations.to_string()),
        ("Solved from", format!("{} empty squares", settings.exact)),
        ("Seed", settings.seed.to_string()),
        ("Device", device.into()),
        ("Workers", workers.to_string()),
        ("shardwise", env!("CARGO_PKG_VERSION").into()),
    ]);
    report.html()
}

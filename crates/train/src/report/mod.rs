//! `report.html`: one page that needs no other file, no script and no network.

mod chart;
mod confusion;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use minijinja::{Environment, context};
use serde::Serialize;
use shardwise_data::Split;
use shardwise_data::images::Dataset;
use shardwise_nn::{OptimizerKind, Schedule};

use self::chart::{Chart, Scale, Series};
use self::confusion::Confusion;
use crate::images::Score;
use crate::job::describe_optimizer;
use crate::run::{Config, Timing};
use crate::{Metrics, Overview, units};

const THUMBNAIL_SIDE: usize = 128;

pub(crate) struct Report<'a> {
    pub status: &'a str,
    pub step: u64,
    pub seconds: f64,
    pub config: &'a Config,
    pub overview: &'a Overview,
    pub dataset: &'a Dataset,
    pub metrics: &'a [Metrics],
    pub timing: &'a [Timing],
    pub score: Option<&'a Score>,
}

#[derive(Serialize)]
struct Picture<'a> {
    base64: String,
    /// Whether it is shown larger than it is.
    coarse: bool,
    source: String,
    truth: &'a str,
    predicted: &'a str,
    probability: f64,
}

impl Report<'_> {
    pub fn html(&self) -> String {
        let mut templates = Environment::new();
        templates.set_trim_blocks(true);
        templates.add_filter("percent", units::percent);
        let (step, steps) = (units::count(self.step), units::count(self.config.settings.steps));
        let score = self.score.filter(|score| score.tally.samples > 0);
        let page = context! {
            title => self.overview.model,
            subtitle => format!("{} · {} at step {step} of {steps}", self.config.dataset, self.status),
            figures => self.figures(),
            charts => self.charts(),
            confusion => score.map(|score| Confusion::new(&score.confusion, &self.config.model.class_names)),
            mistakes => score.map(|score| self.pictures(score)),
            settings => self.settings(),
        };
        // The name's ending turns escaping on.
        let html = templates.render_named_str("report.html", include_str!("report.html"), page);
        html.expect("the template suits its values")
    }

    fn figures(&self) -> Vec<(&'static str, String)> {
        let last = |figure: fn(&Metrics) -> Option<f64>| self.metrics.iter().rev().find_map(figure);
        let mut speeds: Vec<_> = self.timing.iter().map(|row| row.samples_per_second).collect();
        speeds.sort_by(f64::total_cmp);
        let speed = |&speed: &f64| {
            if speed < 100.0 { format!("{speed:.1}") } else { units::count(speed as u64) }
        };
        let loss =
            |loss: f64| if loss < 1e4 { format!("{loss:.4}") } else { format!("{loss:.2e}") };
        let figures = [
            ("Validation accuracy", last(|row| row.val_accuracy).map(units::percent)),
            ("Validation loss", last(|row| row.val_loss).map(loss)),
            ("Training loss", last(|row| Some(row.train_loss)).map(loss)),
            ("Images per second", speeds.get(speeds.len() / 2).map(speed)),
            ("Time", Some(units::duration(self.seconds))),
        ];
        figures.into_iter().filter_map(|(label, value)| Some((label, value?))).collect()
    }

    fn charts(&self) -> Vec<Chart> {
        let series = |name, figure: fn(&Metrics) -> Option<f64>| {
            let rows =
                self.metrics.iter().filter(|row| row.val_loss.is_some() == (name == "validation"));
            Series {
                name,
                points: rows.filter_map(|row| Some((row.step as f64, figure(row)?))).collect(),
            }
        };
        let loss = vec![
            series("training", |row| Some(row.train_loss)),
            series("validation", |row| row.val_loss),
        ];
        let accuracy = vec![
            series("training", |row| row.train_accuracy),
            series("validation", |row| row.val_accuracy),
        ];
        let speed =
            self.timing.iter().map(|row| (row.step as f64, row.samples_per_second)).collect();
        let charts = [
            Chart::new("Loss", Scale::FromZero, loss),
            Chart::new("Accuracy", Scale::Percent, accuracy),
            Chart::new(
                "Throughput, in images per second",
                Scale::FromZero,
                vec![Series { name: "training", points: speed }],
            ),
            Chart::new(
                "Learning rate",
                Scale::FromZero,
                vec![series("training", |row| Some(row.learning_rate))],
            ),
        ];
        charts.into_iter().flatten().collect()
    }

    fn pictures(&self, score: &Score) -> Vec<Picture<'_>> {
        let names = &self.config.model.class_names;
        let size = self.dataset.suggested_size();
        let pictures = score.mistakes.iter().filter_map(|mistake| {
            // A file that has vanished since it was scored is no reason to lose the report.
            let png =
                self.dataset.thumbnail(Split::Validation, mistake.sample, THUMBNAIL_SIDE).ok()?;
            Some(Picture {
                base64: BASE64_STANDARD.encode(png),
                coarse: size.height.max(size.width) <= THUMBNAIL_SIDE / 2,
                source: self.dataset.sample_name(Split::Validation, mistake.sample),
                truth: &names[mistake.truth],
                predicted: &names[mistake.guess.class],
                probability: mistake.guess.probability,
            })
        });
        pictures.collect()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let Config { settings, model, .. } = self.config;
        let (optimizer, input) = (&settings.optimizer, &model.preprocessing);
        let samples = |split| units::count(self.dataset.len(split) as u64);
        let momentum = match optimizer.schedule {
            Schedule::OneCycle if optimizer.momentum != 0.0 => "0.95 to 0.85".into(),
            _ => optimizer.momentum.to_string(),
        };
        vec![
            ("Parameters", units::count(self.overview.parameters)),
            ("Input", format!("{}x{}", input.size, input.channels)),
            ("Classes", units::count(model.class_names.len() as u64)),
            ("Training images", samples(Split::Train)),
            ("Validation images", samples(Split::Validation)),
            ("Augmentation", settings.augment.to_string()),
            ("Batch size", settings.batch_size.to_string()),
            ("Optimiser", describe_optimizer(optimizer)),
            match optimizer.kind {
                OptimizerKind::Sgd => ("Momentum", momentum),
                _ => ("Betas", format!("{momentum}, {}", optimizer.beta2)),
            },
            ("Weight decay", optimizer.weight_decay.to_string()),
            (
                "Clipping",
                if optimizer.clip == 0.0 { "none".into() } else { optimizer.clip.to_string() },
            ),
            ("Dropout", model.classifier.dropout.to_string()),
            ("Seed", settings.seed.to_string()),
            ("Order", if settings.shuffle { "shuffled" } else { "as in the files" }.into()),
            ("Device", self.overview.device.clone()),
            ("Activations", units::bytes(self.overview.activation_bytes)),
            ("Weights and optimiser", units::bytes(self.overview.state_bytes)),
            ("shardwise", env!("CARGO_PKG_VERSION").into()),
        ]
    }
}

//! `report.html`: one page that needs no other file, no script and no network.

mod chart;
mod confusion;
mod findings;
pub(crate) mod timeline;

use minijinja::{Environment, context};
use shardwise_nn::{OptimizerKind, Schedule};

use self::chart::{Chart, Scale, Series};
pub(crate) use self::confusion::Confusion;
pub(crate) use self::findings::Findings;
use crate::job::describe_optimizer;
use crate::run::{Config, Progress, Timing};
use crate::task::Model;
use crate::{Metrics, Overview, units};

pub(crate) struct Report<'a> {
    pub status: &'a str,
    pub progress: &'a Progress,
    pub config: &'a Config,
    pub overview: &'a Overview,
    pub metrics: &'a [Metrics],
    pub timing: &'a [Timing],
    pub findings: Findings<'a>,
}

impl Report<'_> {
    pub fn html(&self) -> String {
        let mut templates = Environment::new();
        templates.set_trim_blocks(true);
        templates.add_filter("percent", units::percent);
        let (step, steps) =
            (units::count(self.progress.step), units::count(self.config.settings.steps));
        let page = context! {
            title => self.overview.model,
            subtitle => format!("{} · {} at step {step} of {steps}", self.config.dataset, self.status),
            figures => self.figures(),
            charts => self.charts(),
            confusion => self.findings.confusion,
            mistakes => self.findings.mistakes,
            coefficients => self.findings.coefficients,
            samples => self.findings.samples,
            settings => self.settings(),
        };
        // The name's ending turns escaping on.
        let html = templates.render_named_str("report.html", include_str!("report.html"), page);
        html.expect("the template suits its values")
    }

    fn figures(&self) -> Vec<(&'static str, String)> {
        let last = |figure: fn(&Metrics) -> Option<f64>| self.metrics.iter().rev().find_map(figure);
        let (speed_label, _, per_sample) = self.speed_unit();
        let mut speeds: Vec<_> =
            self.timing.iter().map(|row| row.samples_per_second * per_sample).collect();
        speeds.sort_by(f64::total_cmp);
        let speed = |&speed: &f64| {
            if speed < 100.0 { format!("{speed:.1}") } else { units::count(speed as u64) }
        };
        let loss =
            |loss: f64| if loss < 1e4 { format!("{loss:.4}") } else { format!("{loss:.2e}") };
        let perplexity = last(|row| row.val_loss.map(f64::exp))
            .filter(|_| self.overview.tokens_per_sample.is_some())
            .map(|it| if it < 1e6 { format!("{it:.2}") } else { format!("{it:.2e}") });
        let rmse = self.config.model.table().and_then(|it| it.rmse(last(|row| row.val_loss)?));
        let Progress { seconds, bytes_sent, seconds_waiting, .. } = *self.progress;
        let figures = [
            ("Validation RMSE", rmse.map(units::number)),
            ("Validation perplexity", perplexity),
            ("Validation accuracy", last(|row| row.val_accuracy).map(units::percent)),
            ("Validation loss", last(|row| row.val_loss).map(loss)),
            ("Training loss", last(|row| Some(row.train_loss)).map(loss)),
            (speed_label, speeds.get(speeds.len() / 2).map(speed)),
            ("Time", Some(units::duration(seconds))),
            ("Sent by worker 0", (bytes_sent > 0).then(|| units::bytes(bytes_sent))),
            (
                "Waiting for other workers",
                (bytes_sent > 0).then(|| units::duration(seconds_waiting)),
            ),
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
        let (_, speed_title, per_sample) = self.speed_unit();
        let speed = self
            .timing
            .iter()
            .map(|row| (row.step as f64, row.samples_per_second * per_sample))
            .collect();
        let charts = [
            Chart::new("Loss", Scale::FromZero, loss),
            Chart::new("Accuracy", Scale::Percent, accuracy),
            Chart::new(
                speed_title,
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

    /// The labels of the speed, as a figure and as a chart, and its units in a sample.
    fn speed_unit(&self) -> (&'static str, &'static str, f64) {
        match self.overview.tokens_per_sample {
            Some(tokens) => {
                ("Tokens per second", "Throughput, in tokens per second", tokens as f64)
            }
            None if self.config.model.table().is_some() => {
                ("Rows per second", "Throughput, in rows per second", 1.0)
            }
            None => ("Images per second", "Throughput, in images per second", 1.0),
        }
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let Config { settings, model, .. } = self.config;
        let optimizer = &settings.optimizer;
        let momentum = match optimizer.schedule {
            Schedule::OneCycle if optimizer.momentum != 0.0 => "0.95 to 0.85".into(),
            _ => optimizer.momentum.to_string(),
        };
        let mut rows = vec![("Parameters", units::count(self.overview.parameters))];
        rows.extend(self.findings.facts.iter().cloned());
        if let Model::Images(_) = model {
            rows.push(("Augmentation", settings.augment.to_string()));
        }
        rows.extend([
            ("Batch size", settings.parts().to_string()),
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
            ("Dropout", model.dropout().to_string()),
            ("Seed", settings.seed.to_string()),
            ("Order", if settings.shuffle { "shuffled" } else { "as in the files" }.into()),
            ("Device", self.overview.device.clone()),
            ("Workers", self.overview.workers.clone().unwrap_or("1".into())),
            ("Activations", units::bytes(self.overview.activation_bytes)),
            ("Weights and optimiser", units::bytes(self.overview.state_bytes)),
            ("shardwise", env!("CARGO_PKG_VERSION").into()),
        ]);
        rows
    }
}

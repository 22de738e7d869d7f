//! What the report of a training job shows.

use minijinja::context;
use shardwise_nn::{OptimizerKind, Schedule};

use super::{Chart, Findings, Report, Scale};
use crate::job::describe_optimizer;
use crate::run::{Config, Progress, Timing, Validation};
use crate::task::Model;
use crate::{Metrics, Overview, units};

pub(crate) struct JobReport<'a> {
    pub status: &'a str,
    pub progress: &'a Progress,
    /// That of the weights that a finished run keeps, or else the last one.
    pub validation: Option<&'a Validation>,
    pub config: &'a Config,
    pub overview: &'a Overview,
    pub metrics: &'a [Metrics],
    pub timing: &'a [Timing],
    pub findings: Findings<'a>,
}

impl JobReport<'_> {
    pub fn html(&self) -> String {
        let (step, steps) =
            (units::count(self.progress.step), units::count(self.config.settings.steps));
        let subtitle =
            format!("{} · {} at step {step} of {steps}", self.config.dataset, self.status);
        let mut report = Report::new(&self.overview.model, subtitle);
        let owned =
            |rows: Vec<(&str, _)>| rows.into_iter().map(|(label, it)| (label.into(), it)).collect();
        (report.figures, report.settings) = (owned(self.figures()), owned(self.settings()));
        report.charts = self.charts();
        report.html_with(context! {
            confusion => self.findings.confusion,
            mistakes => self.findings.mistakes,
            coefficients => self.findings.coefficients,
            samples => self.findings.samples,
        })
    }

    fn figures(&self) -> Vec<(&'static str, String)> {
        let row = self.validation.map(|it| &it.row).or(self.metrics.last());
        let last = |figure: fn(&Metrics) -> Option<f64>| row.and_then(figure);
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
            (name, rows.filter_map(|row| Some((row.step as f64, figure(row)?))).collect())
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
            Chart::new("Loss", "step", Scale::FromZero, loss),
            Chart::new("Accuracy", "step", Scale::Percent, accuracy),
            Chart::new(speed_title, "step", Scale::FromZero, vec![("training", speed)]),
            Chart::new(
                "Learning rate",
                "step",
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

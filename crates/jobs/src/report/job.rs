//! What the report of a training job shows.

use minijinja::context;
use shardwise_data::spelling::AUGMENT;
use shardwise_nn::{OptimizerKind, Schedule};

use super::{Findings, Report, Scale, Table};
use crate::job::describe_optimizer;
use crate::run::{Config, Progress, Timing, Validation};
use crate::task::{FineTuning, Score};
use crate::{Baseline, Keep, Metrics, Overview, units};

/// Of more classes, the table has those with the lowest F1.
const MAX_CLASSES: usize = 1000;

pub(crate) struct JobReport<'a> {
    pub status: &'a str,
    /// Whether the run has its final weights.
    pub has_ended: bool,
    pub progress: &'a Progress,
    /// That of the weights that a finished run keeps, or else the last one.
    pub validation: Option<&'a Validation>,
    pub config: &'a Config,
    pub overview: &'a Overview,
    pub metrics: &'a [Metrics],
    pub timing: &'a [Timing],
    pub findings: Findings<'a>,
}

/// A figure at the top of the page, and the line below it.
struct Headline {
    label: &'static str,
    value: String,
    note: String,
}

impl JobReport<'_> {
    pub fn html(&self) -> String {
        let (step, steps) =
            (units::count(self.progress.step), units::count(self.config.settings.steps));
        let subtitle =
            format!("{} · {} at step {step} of {steps}", self.config.dataset, self.status);
        let mut report = Report::new(&self.overview.model, subtitle);
        let figure = |it: Headline| ((it.label.into(), it.value), it.note);
        let notes: Vec<_>;
        (report.figures, notes) = self.scores().chain(self.costs()).map(figure).unzip();
        report.charts = self.charts();
        report.tables =
            self.classes().into_iter().chain(self.findings.tables.iter().cloned()).collect();
        report.settings = self.settings().into_iter().map(|(name, it)| (name.into(), it)).collect();
        report.html_with(&context! {
            notes,
            introduction => self.introduction(),
            confusion => self.findings.confusion,
            mistakes => self.findings.mistakes,
            coefficients => self.findings.coefficients,
            samples => self.findings.samples,
        })
    }

    /// The row that the scores at the top are of, and that the charts mark.
    pub(super) fn row(&self) -> Option<&Metrics> {
        self.validation.map(|it| &it.row).or(self.metrics.last())
    }

    fn score(&self) -> Option<&Score> {
        self.validation?.score.as_ref()
    }

    pub(super) fn baseline(&self) -> Option<Baseline> {
        Some(self.score()?.baseline(&self.config.model))
    }

    /// Says which weights the scores are of.
    fn introduction(&self) -> Option<String> {
        let step = units::count(self.row()?.step);
        let kept = self.progress.kept(self.config.settings.keep).map(|it| it.row.step);
        Some(match (self.has_ended, self.validation) {
            (true, _) if kept == Some(self.progress.step) => {
                "The scores are of the last weights, which the run holds.".into()
            }
            (true, _) => {
                format!("The run holds its best weights, of step {step}. The scores are of those.")
            }
            (false, None) => "Nothing has been validated yet.".into(),
            (false, Some(last)) => {
                let best = kept.filter(|&kept| kept != last.row.step).map(units::count);
                let best = best.map(|it| format!(" The best so far was step {it}."));
                let best = best.unwrap_or_default();
                format!("The scores are of step {step}, the last that was scored.{best}")
            }
        })
    }

    /// Each is spelled by the scale of its chart.
    fn scores(&self) -> impl Iterator<Item = Headline> {
        let (row, model) = (self.row().cloned().unwrap_or_default(), &self.config.model);
        let baseline = self.baseline();
        let headline =
            |label, scale: Scale, value: Option<f64>, of: fn(Baseline) -> Option<f64>| {
                let note = baseline.and_then(of).map(|it| format!("baseline {}", scale.spell(it)));
                Some(Headline { label, value: scale.spell(value?), note: note.unwrap_or_default() })
            };
        let rmse = row.val_loss.and_then(|loss| model.rmse(loss));
        let perplexity = model.tokens_per_sample().and(row.val_loss).map(f64::exp);
        let balanced = self.score().and_then(Score::balanced_accuracy);
        let training = self.row().map(|row| Headline {
            label: "Training loss",
            value: Scale::Loss.spell(row.train_loss),
            note: match self.validation {
                Some(_) if self.config.settings.eval_every.is_some() => {
                    let [epoch, step] = [row.epoch, row.step].map(units::count);
                    format!("mean in epoch {epoch}, up to step {step}")
                }
                Some(_) => format!("mean in epoch {}", units::count(row.epoch)),
                None => format!("at step {}", units::count(row.step)),
            },
        });
        let (number, percent) = (Scale::FromZero, Scale::Percent);
        let all = [
            headline("Validation RMSE", number, rmse, |it| it.rmse),
            headline("Validation perplexity", number, perplexity, |it| it.perplexity),
            headline("Validation accuracy", percent, row.val_accuracy, |it| it.accuracy),
            headline("Balanced accuracy", percent, balanced, |it| it.balanced_accuracy),
            headline("Validation loss", Scale::Loss, row.val_loss, |it| Some(it.loss)),
            training,
        ];
        all.into_iter().flatten()
    }

    fn costs(&self) -> impl Iterator<Item = Headline> {
        let Progress { seconds, bytes_sent, seconds_waiting, .. } = *self.progress;
        let of_workers = |value: String| (bytes_sent > 0).then_some(value);
        let all = [
            (self.speed_label(), self.median_speed().map(|it| Scale::FromZero.spell(it)), "median"),
            ("Time", Some(units::duration(seconds)), "with validation"),
            ("Sent by worker 0", of_workers(units::bytes(bytes_sent)), ""),
            ("Waiting for other workers", of_workers(units::duration(seconds_waiting)), ""),
        ];
        all.into_iter().filter_map(|(label, value, note)| {
            Some(Headline { label, value: value?, note: note.into() })
        })
    }

    fn classes(&self) -> Option<Table> {
        let mut classes = self.score()?.per_class(&self.config.model);
        let mut note =
            "Precision is the share of a class’s predictions that are right, and recall \
                        the share of its validation samples that are found."
                .to_owned();
        if classes.len() > MAX_CLASSES {
            let [shown, all] = [MAX_CLASSES, classes.len()].map(|it| units::count(it as u64));
            note += &format!(" Shown are the {shown} of {all} classes with the lowest F1.");
            classes.sort_by(|a, b| a.f1.total_cmp(&b.f1));
            classes.truncate(MAX_CLASSES);
        }
        let rows = classes.into_iter().map(|class| {
            let [precision, recall, f1] =
                [class.precision, class.recall, class.f1].map(units::percent);
            vec![class.label, units::count(class.samples as u64), precision, recall, f1]
        });
        let columns = ["Class", "Samples", "Precision", "Recall", "F1"];
        let mut table = Table::new("Classes", &columns, rows.collect());
        table.note = note;
        (!table.rows.is_empty()).then_some(table)
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let Config { settings, model, .. } = self.config;
        let optimizer = &settings.optimizer;
        let momentum = match optimizer.schedule {
            Schedule::OneCycle if optimizer.momentum != 0.0 => "0.95 to 0.85".into(),
            _ => optimizer.momentum.to_string(),
        };
        let mut rows = vec![("Parameters", units::count(self.overview.parameters))];
        let (FineTuning { freeze, lora }, objective) = (&settings.fine_tuning, &settings.objective);
        let frozen = Some(self.overview.frozen_parameters).filter(|&it| it > 0);
        rows.extend(frozen.map(|it| ("Frozen parameters", units::count(it))));
        rows.extend((!freeze.is_empty()).then(|| ("Frozen layers", freeze.join(", "))));
        rows.extend(lora.map(|it| ("Adapters", format!("rank {}, alpha {}", it.rank, it.alpha))));
        rows.extend(self.findings.facts.iter().cloned());
        let smoothing = Some(objective.label_smoothing).filter(|&it| it > 0.0);
        rows.extend(smoothing.map(|it| ("Label smoothing", it.to_string())));
        rows.extend(objective.class_weights.as_ref().map(|_| ("Class weights", "balanced".into())));
        if model.kind().flags.contains(&AUGMENT) {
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
            ("Weights kept", if settings.keep == Keep::Best { "best" } else { "last" }.into()),
            ("Patience", settings.patience.map_or("none".into(), units::count)),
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

//! The charts of a training job. Each marks the step that the figures at the top are of.

use super::{Chart, JobReport, Scale};
use crate::task::Target;
use crate::{Metrics, units};

/// One figure of a row of metrics.
type Figure<'a> = &'a dyn Fn(&Metrics) -> Option<f64>;

impl JobReport<'_> {
    pub(super) fn charts(&self) -> Vec<Chart> {
        let (model, guess) = (&self.config.model, self.baseline());
        let answer = match model.target() {
            Target::NextToken { .. } => "baseline (token frequencies)",
            Target::Class(_) => "baseline (class frequencies)",
            Target::Number { .. } => "baseline (the mean)",
        };
        let level = |chart: Option<Chart>, value: Option<f64>, label| {
            chart.map(|chart| chart.baseline(value.unwrap_or(f64::NAN), label))
        };
        let own = match model.target() {
            Target::Number { name, .. } => {
                let title = format!("RMSE of {name}");
                let training = |row: &Metrics| model.rmse(row.train_loss);
                let validation = |row: &Metrics| model.rmse(row.val_loss?);
                let chart = self.curves(&title, Scale::FromZero, &training, &validation);
                level(chart, guess.and_then(|it| it.rmse), answer)
            }
            // That of the first training steps would flatten all the rest.
            Target::NextToken { .. } => {
                let validation = |row: &Metrics| row.val_loss.map(f64::exp);
                let chart = self.curves("Perplexity", Scale::FromZero, &|_| None, &validation);
                level(chart, guess.and_then(|it| it.perplexity), answer)
            }
            Target::Class(_) => {
                let training = |row: &Metrics| row.train_accuracy;
                let chart =
                    self.curves("Accuracy", Scale::Percent, &training, &|it| it.val_accuracy);
                level(chart, guess.and_then(|it| it.accuracy), "baseline (commonest class)")
            }
        };
        let loss = self.curves("Loss", Scale::Loss, &|it| Some(it.train_loss), &|it| it.val_loss);
        let throughput = format!("Throughput, in {}", self.speed_label().to_lowercase());
        let speeds = vec![("training", self.speeds().collect())];
        let mut rates = points(self.metrics, &|row| Some(row.learning_rate));
        rates.dedup();
        let charts = [
            own,
            level(loss, guess.map(|it| it.loss), answer),
            level(
                Chart::new(&throughput, "step", Scale::FromZero, speeds),
                self.median_speed(),
                "median",
            ),
            Chart::new("Learning rate", "step", Scale::FromZero, vec![("training", rates)]),
        ];
        charts.into_iter().flatten().collect()
    }

    /// The training line has the epochs' means, as the summary does, over those of shorter stretches.
    fn curves(
        &self,
        title: &str,
        scale: Scale,
        training: Figure,
        validation: Figure,
    ) -> Option<Chart> {
        let (stretches, validations) = self.stretches_and_validations();
        let (step, stretches) = (self.row()?.step as f64, points(stretches, training));
        if self.validation.is_none() {
            let chart = Chart::new(title, "step", scale, vec![("training", stretches)])?;
            return Some(chart.mark(step, "latest"));
        }
        let series = vec![
            ("training (epoch’s mean)", points(validations.iter().copied(), training)),
            ("validation", points(validations, validation)),
        ];
        let name = match self.config.settings.print_freq {
            1 => "training (each step)".into(),
            steps => format!("training (every {} steps)", units::count(steps)),
        };
        let chart = Chart::new(title, "step", scale, series)?.behind(&name, stretches);
        Some(chart.mark(step, if self.has_ended { "weights kept" } else { "last scored" }))
    }

    /// Where there is nothing to validate on, only its place tells the row of a validation.
    fn stretches_and_validations(&self) -> (Vec<&Metrics>, Vec<&Metrics>) {
        let (settings, mut before) = (&self.config.settings, 0);
        self.metrics.iter().partition(|row| {
            let is_first = std::mem::replace(&mut before, row.step) != row.step;
            let is_due = row.step.is_multiple_of(settings.print_freq) || row.step == settings.steps;
            row.val_loss.is_none() && is_first && is_due
        })
    }

    pub(super) fn speed_label(&self) -> &'static str {
        self.config.model.kind().speed_label
    }

    fn speeds(&self) -> impl Iterator<Item = (f64, f64)> {
        let per_sample = self.overview.tokens_per_sample.unwrap_or(1) as f64;
        self.timing.iter().map(move |row| (row.step as f64, row.samples_per_second * per_sample))
    }

    pub(super) fn median_speed(&self) -> Option<f64> {
        let mut speeds: Vec<_> = self.speeds().map(|(_, speed)| speed).collect();
        speeds.sort_by(f64::total_cmp);
        Some(speeds.get(speeds.len() / 2)?.midpoint(speeds[(speeds.len() - 1) / 2]))
    }
}

fn points<'a>(rows: impl IntoIterator<Item = &'a Metrics>, figure: Figure) -> Vec<(f64, f64)> {
    rows.into_iter().filter_map(|row| Some((row.step as f64, figure(row)?))).collect()
}

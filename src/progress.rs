//! Shows a job on standard error: a bar on a terminal, and plain lines elsewhere.

use std::fmt::{Display, Write as _};
use std::io::{self, Write as _};
use std::time::{Duration, Instant};

use crate::jobs::{Event, Metrics, Monitor};
use indicatif::{ProgressBar, ProgressStyle};
use shardwise_learner::units::percent;

/// A table can take hundreds of epochs in a second. Only so many get a line, unless they are slow.
const EPOCH_LINES: u64 = 20;
const SLOW_EPOCHS: Duration = Duration::from_secs(2);
/// Without a terminal, scoring and predicting get a line this often.
const SCORING_LINES: Duration = Duration::from_secs(5);

/// A [`Monitor`] that shows a job on standard error, as the command does.
#[derive(Default)]
pub struct ProgressDisplay {
    bar: Option<ProgressBar>,
    /// The steps and epochs of the run, once it has started.
    length: Option<(u64, u64)>,
    steps_per_epoch: u64,
    samples_per_second: f64,
    tokens_per_sample: Option<usize>,
    epoch_shown: Option<Instant>,
    step_shown: u64,
    scored_shown: Option<Instant>,
}

impl ProgressDisplay {
    /// Writes a line. A closed standard error is no reason to lose a run.
    pub(crate) fn say(&self, text: impl Display) {
        // In one piece, as other workers may be writing too.
        let line = printable(&text.to_string()) + "\n";
        let write = || drop(io::stderr().write_all(line.as_bytes()));
        match &self.bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        }
    }

    pub(crate) fn clear_bar(&mut self) {
        self.bar.take().inspect(|bar| bar.finish_and_clear());
    }

    fn bar(&mut self, position: u64, length: u64) -> &ProgressBar {
        self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template(
                "{prefix}{bar:24.blue/dim} {pos}/{len}, {eta} left  {wide_msg}",
            );
            let style = style.expect("the template is valid").progress_chars("━╸─");
            let bar = ProgressBar::new(length).with_style(style).with_position(position);
            bar.reset_eta();
            bar
        })
    }

    /// Shows that `done` of `total` are done. Without a terminal, that is a line for each twentieth.
    pub(crate) fn count(&mut self, done: u64, total: u64, message: String) {
        let bar = self.bar(done, total);
        if !bar.is_hidden() {
            bar.set_position(done);
            bar.set_message(printable(&message));
        } else if done.is_multiple_of(total.div_ceil(20)) {
            self.say(format_args!("{done}/{total}  {message}"));
        }
    }

    fn show_scored(&mut self, done: u64, total: u64) {
        let bar = self.bar(0, total);
        bar.set_position(done);
        if bar.is_hidden()
            && self.scored_shown.get_or_insert_with(Instant::now).elapsed() >= SCORING_LINES
        {
            self.scored_shown = Some(Instant::now());
            self.say(format_args!("{done}/{total}"));
        }
    }

    fn speed(&self) -> String {
        match self.tokens_per_sample {
            Some(tokens) => format!("{:.0} tokens/s", self.samples_per_second * tokens as f64),
            None => format!("{:.1} samples/s", self.samples_per_second),
        }
    }

    fn show(&mut self, row: &Metrics) {
        let (steps, epochs) = self.length.unwrap_or_default();
        let accuracy = |it: Option<f64>| {
            it.map(|it| format!(", accuracy {}", percent(it))).unwrap_or_default()
        };
        let training = format!("loss {:.4}{}", row.train_loss, accuracy(row.train_accuracy));
        if let Some(loss) = row.val_loss {
            let is_within = row.step < steps && !row.step.is_multiple_of(self.steps_per_epoch);
            let is_due = is_within
                || row.epoch == epochs
                || row.epoch.is_multiple_of(epochs.div_ceil(EPOCH_LINES))
                || self.epoch_shown.is_none_or(|then| then.elapsed() > SLOW_EPOCHS);
            if !is_due {
                return;
            }
            self.epoch_shown = Some(Instant::now());
            let mut validation = format!("loss {loss:.4}{}", accuracy(row.val_accuracy));
            validation
                .extend(self.tokens_per_sample.map(|_| format!(", perplexity {:.2}", loss.exp())));
            let place = match is_within {
                true => format!("step {}/{steps}", row.step),
                false => format!("epoch {}/{epochs}", row.epoch),
            };
            self.say(format_args!("{place}  training {training}  validation {validation}"));
        } else if self.bar.as_ref().is_none_or(ProgressBar::is_hidden)
            && row.step != self.step_shown
        {
            self.step_shown = row.step;
            let speed = self.speed();
            self.say(format_args!("step {}/{steps}  {training}  {speed}", row.step));
        }
    }
}

impl Monitor for ProgressDisplay {
    fn observe(&mut self, event: Event<'_>) {
        match event {
            Event::Skipped(skipped) => self.say(format_args!("left out {skipped}")),
            Event::Notice(text) => self.say(format_args!("note: {text}")),
            Event::Planned(overview) => {
                self.tokens_per_sample = overview.tokens_per_sample;
                self.say(overview);
            }
            Event::Started { run, step, steps, epochs, steps_per_epoch, .. } => {
                self.steps_per_epoch = steps_per_epoch;
                let resumed = if step > 0 { format!(", from step {step}") } else { String::new() };
                self.say(format_args!("run       {}{resumed}", run.display()));
                self.length = Some((steps, epochs));
                self.bar(step, steps);
            }
            Event::StartValidated { loss, .. } => {
                self.say(format_args!("before training, the validation loss is {loss:.4}"))
            }
            Event::Step { step, epoch, loss, samples_per_second, .. } => {
                self.samples_per_second = samples_per_second;
                let (steps, epochs) = self.length.unwrap_or_default();
                let speed = self.speed();
                let bar = self.bar(step, steps);
                bar.set_prefix(format!("epoch {epoch}/{epochs} "));
                bar.set_message(format!("loss {loss:.4}  {speed}"));
                bar.set_position(step);
            }
            Event::Scored { done, total, .. } => match self.length {
                Some((steps, _)) => {
                    self.bar(0, steps).set_message(format!("validating {done}/{total}"))
                }
                None => self.show_scored(done as u64, total as u64),
            },
            Event::Metrics(row) => self.show(row),
            _ => {}
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.clear_bar();
    }
}

/// Spells out control characters, with which the name of a file or class could drive a terminal.
pub fn printable(text: &str) -> String {
    text.chars().fold(String::new(), |mut shown, character| {
        match character.is_control() && character != '\n' {
            true => {
                write!(shown, "{}", character.escape_default()).expect("a string takes any text")
            }
            false => shown.push(character),
        }
        shown
    })
}

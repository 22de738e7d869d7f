//! The training loop.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use shardwise_data::{LoaderOptions, Position, Split};

use crate::report::Report;
use crate::run::{Checkpoints, Config, Log, Progress, Tally, Timing, WritableRun};
use crate::task::{Feed, Model, Task};
use crate::{Error, Event, Learner, LinearFit, Metrics, Monitor, Overview, Result, Summary, files};

/// Without `--checkpoint-every`, one is saved this often and after each epoch...
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// ...but only after training for this many times as long as the last one took to save.
const WORK_PER_SAVE: u32 = 30;

pub(super) struct Training {
    run: WritableRun,
    config: Config,
    task: Box<dyn Task>,
    learner: Learner,
    overview: Overview,
    progress: Progress,
    metrics: Log<Metrics>,
    timing: Log<Timing>,
    steps_per_epoch: u64,
    checkpoints: Checkpoints,
    saved: Saved,
    /// When `progress.seconds` was last brought up to date.
    clock: Instant,
    /// The samples and the time of this sitting's steps since the last row of metrics.
    pace: (u64, Duration),
}

/// When the last checkpoint was saved.
struct Saved {
    at: Instant,
    took: Duration,
}

impl Training {
    pub fn new(
        run: WritableRun,
        config: Config,
        task: Box<dyn Task>,
        learner: Learner,
        overview: Overview,
        checkpoints: Checkpoints,
    ) -> Result<Self> {
        let progress = checkpoints.newest().cloned().unwrap_or_default();
        Ok(Self {
            metrics: Log::open(run.metrics(), progress.metrics_bytes)?,
            timing: Log::open_at_step(run.timing(), progress.step)?,
            steps_per_epoch: task.len(Split::Train).div_ceil(config.settings.batch_size) as u64,
            saved: Saved { at: Instant::now(), took: Duration::ZERO },
            clock: Instant::now(),
            pace: Default::default(),
            run,
            config,
            task,
            learner,
            overview,
            progress,
            checkpoints,
        })
    }

    pub fn run(mut self, profile: bool, monitor: &mut dyn Monitor) -> Result<Summary> {
        let monitor = &mut NamingOnce { monitor, named: HashSet::new() };
        let (step, steps) = (self.progress.step, self.config.settings.steps);
        let epochs = steps.div_ceil(self.steps_per_epoch);
        monitor.observe(Event::Started { run: &self.run.0, step, steps, epochs });

        let ended = match self.take_steps(profile, monitor) {
            Ok(()) => self.finish(monitor),
            // These come between steps, so all the work so far can be kept.
            Err(cause @ (Error::Interrupted | Error::Data(_) | Error::File { .. })) => {
                self.save(monitor).and(Err(cause))
            }
            Err(other) => Err(other),
        };
        ended.map_err(|cause| match cause {
            Error::Diverged { .. } => {
                // The curves help to see why, but the divergence is what must be told.
                let _ = self.write_report("diverged");
                cause
            }
            _ => Error::Stopped {
                run: self.run.0.clone(),
                step: self.checkpoints.step(),
                cause: cause.into(),
            },
        })
    }

    fn take_steps(&mut self, profile: bool, monitor: &mut dyn Monitor) -> Result<()> {
        let settings = self.config.settings.clone();
        let first = self.progress.step;
        let mut options = LoaderOptions::train(settings.batch_size, settings.seed);
        options.start = Position {
            epoch: first / self.steps_per_epoch,
            batch: (first % self.steps_per_epoch) as usize,
        };
        (options.shuffle, options.threads) = (settings.shuffle, settings.loaders);
        let batches = self.task.batches(&options, settings.augment)?;
        let mut feed = Feed::new(batches, settings.parts(), &self.config.model, &self.learner);

        loop {
            let step = self.progress.step;
            let ends_epoch = step > 0 && step.is_multiple_of(self.steps_per_epoch);
            let validated = self.progress.validated.as_ref().is_some_and(|row| row.step == step);
            if step >= settings.steps {
                // No checkpoint follows this validation, so a resumed run repeats it for its report.
                return self.validate(monitor);
            } else if ends_epoch && !validated {
                self.validate(monitor)?;
            }
            if step > self.checkpoints.step() && self.is_checkpoint_due(ends_epoch) {
                self.save(monitor)?;
            }
            if monitor.should_stop() {
                return Err(Error::Interrupted);
            }
            // A first step also pays for its memory, so it is timed only if it is the only one.
            if profile && step == (first + 1).min(settings.steps - 1) {
                self.learner.start_profile(settings.batch_size)?;
            }
            self.step(&mut feed, monitor)?;
        }
    }

    fn step(&mut self, feed: &mut Feed, monitor: &mut dyn Monitor) -> Result<()> {
        let began = Instant::now();
        // A batch of unreadable images takes its place in the schedule, and changes nothing.
        self.learner.set_steps(self.progress.step);
        let more = self.progress.step + 1 < self.config.settings.steps;
        let tally = feed.step(&mut self.learner, more, monitor)?;
        self.progress.step += 1;
        if !tally.loss_sum.is_finite() {
            return Err(self.diverged(&format!("the loss is {}", tally.loss_sum)));
        }
        if tally.samples > 0 {
            self.checkpoints.pass_trial(&self.run);
        }
        self.progress.window.add(tally);
        self.progress.epoch.add(tally);
        self.pace = (self.pace.0 + tally.samples, self.pace.1 + began.elapsed());

        let (step, settings) = (self.progress.step, &self.config.settings);
        let samples_per_second = self.pace.0 as f64 / self.pace.1.as_secs_f64().max(1e-9);
        let loss = self.progress.epoch.loss().unwrap_or_default();
        monitor.observe(Event::Step {
            step,
            epoch: step.div_ceil(self.steps_per_epoch),
            loss,
            samples_per_second,
        });
        if step.is_multiple_of(settings.print_freq) || step == settings.steps {
            let window = std::mem::take(&mut self.progress.window);
            if let Some(row) = self.row(window) {
                let seconds = self.seconds();
                self.timing.append(&Timing { step, seconds, samples_per_second })?;
                self.metrics.append(&row)?;
                monitor.observe(Event::Metrics(&row));
            }
            self.pace = Default::default();
        }
        Ok(())
    }

    /// A row for the step just taken, unless `tally` is empty.
    fn row(&self, tally: Tally) -> Option<Metrics> {
        let (step, settings) = (self.progress.step, &self.config.settings);
        Some(Metrics {
            step,
            epoch: step.div_ceil(self.steps_per_epoch),
            learning_rate: settings.optimizer.learning_rate
                * settings.optimizer.schedule.rate(step - 1, settings.steps),
            train_loss: tally.loss()?,
            train_accuracy: tally.accuracy(),
            ..Metrics::default()
        })
    }

    fn validate(&mut self, monitor: &mut dyn Monitor) -> Result<()> {
        let settings = &self.config.settings;
        let mut loading = LoaderOptions::validation(settings.parts().size());
        loading.threads = settings.loaders;
        let tally = self.task.validate(&mut self.learner, &loading, monitor)?;
        if !tally.loss_sum.is_finite() {
            return Err(self.diverged(&format!("the validation loss is {}", tally.loss_sum)));
        }
        if tally.samples == 0 && self.task.len(Split::Validation) > 0 {
            let data = self.config.dataset.to_string();
            return Err(Error::file(
                Path::new(&data),
                "it has no validation image that can be read",
            ));
        }
        let earlier =
            || Some(Metrics { step: self.progress.step, ..self.progress.validated.clone()? });
        let row = self.row(self.progress.epoch).or_else(earlier).ok_or_else(|| {
            Error::file(&self.run.0, "none of the training images so far could be read")
        })?;
        let row = Metrics { val_loss: tally.loss(), val_accuracy: tally.accuracy(), ..row };
        self.metrics.append(&row)?;
        monitor.observe(Event::Metrics(&row));
        (self.progress.epoch, self.progress.validated) = (Tally::default(), Some(row));
        Ok(())
    }

    fn is_checkpoint_due(&self, ends_epoch: bool) -> bool {
        if let Some(every) = self.config.settings.checkpoint_every {
            return self.progress.step.is_multiple_of(every);
        }
        let worked = self.saved.at.elapsed();
        (ends_epoch || worked >= CHECKPOINT_INTERVAL) && worked >= self.saved.took * WORK_PER_SAVE
    }

    fn save(&mut self, monitor: &mut dyn Monitor) -> Result<()> {
        let began = Instant::now();
        self.check_finite()?;
        self.seconds();
        self.progress.metrics_bytes = self.metrics.sync()?;
        self.timing.sync()?;
        self.checkpoints.save(&self.run, &self.learner, &self.progress)?;
        self.learner.save_weights(self.run.weights())?;
        if !monitor.should_stop() {
            self.task.illustrate(&mut self.learner, monitor);
        }
        self.write_report("unfinished")?;
        (self.saved.at, self.saved.took) = (Instant::now(), began.elapsed());
        monitor.observe(Event::Saved { step: self.progress.step });
        Ok(())
    }

    fn finish(&mut self, monitor: &mut dyn Monitor) -> Result<Summary> {
        self.check_finite()?;
        self.metrics.sync()?;
        self.timing.sync()?;
        self.checkpoints.prepare_ending(&self.run)?;
        self.learner.save_weights(self.run.weights())?;
        if let skipped @ 1.. = self.learner.skipped_steps() {
            monitor.observe(Event::Notice(&format!(
                "{skipped} of the {} steps overflowed f16 and were skipped; a few are normal",
                self.progress.step
            )));
        }
        self.task.illustrate(&mut self.learner, monitor);
        self.write_report("finished")?;
        let last = self.progress.validated.clone().expect("a run ends with a validation");
        let table = self.config.model.table();
        let summary = Summary {
            steps: last.step,
            seconds: self.progress.seconds,
            train_loss: last.train_loss,
            val_loss: last.val_loss,
            val_accuracy: last.val_accuracy,
            val_rmse: table.and_then(|model| model.rmse(last.val_loss?)),
            fit: table.map_or(Ok(None), |model| LinearFit::of(model, &self.learner))?,
            train_samples: self.task.len(Split::Train),
            val_samples: self.task.len(Split::Validation),
            workers: 1,
            device: self.learner.engine().device().to_string(),
            bytes_sent: 0,
            out: self.run.0.clone(),
            profile: None,
        };
        files::write_json(&self.run.summary(), &summary)?;
        self.run.remove_checkpoint();
        Ok(Summary { profile: self.learner.profile(self.config.settings.batch_size), ..summary })
    }

    fn write_report(&mut self, status: &str) -> Result<()> {
        let report = Report {
            seconds: self.seconds(),
            status,
            step: self.progress.step,
            config: &self.config,
            overview: &self.overview,
            metrics: &self.metrics.rows()?,
            timing: &self.timing.rows()?,
            findings: self.task.findings(),
        };
        files::replace(&self.run.report(), |writer| writer.write_all(report.html().as_bytes()))
    }

    fn seconds(&mut self) -> f64 {
        let last = std::mem::replace(&mut self.clock, Instant::now());
        self.progress.seconds += (self.clock - last).as_secs_f64();
        self.progress.seconds
    }

    /// A ReLU can hide a NaN from the loss, and the last step's update is in no loss at all.
    fn check_finite(&mut self) -> Result<()> {
        let symptom =
            self.learner.first_non_finite().map(|it| format!("`{it}` is no longer finite"));
        symptom.map_or(Ok(()), |symptom| Err(self.diverged(&symptom)))
    }

    /// Leaves only a checkpoint whose weights gave a finite loss, and says what happened.
    fn diverged(&mut self, symptom: &str) -> Error {
        if let Err(failure) = self.checkpoints.fall_back(&self.run, &mut self.learner) {
            return failure;
        }
        let optimizer = &self.config.settings.optimizer;
        let kept = match self.checkpoints.step() {
            0 => "No good checkpoint had been saved yet.".into(),
            step => format!(
                "The last good checkpoint, of step {step}, is kept in {}.",
                self.run.0.display()
            ),
        };
        let clip = if optimizer.clip == 0.0 { ", or with --clip 1" } else { "" };
        let scale = match self.config.model {
            Model::Images(_) => " If the images are floats, check that they are of ordinary size.",
            Model::Text(_) | Model::Table(_) => "",
        };
        let advice = format!(
            "{symptom}. {kept}\nStart again with a lower learning rate than {:?}, such as --lr {:.0e}{clip}.{scale}",
            optimizer.learning_rate,
            (optimizer.learning_rate / 10.0).min(1e-2),
        );
        Error::Diverged { step: self.progress.step, advice }
    }
}

/// Each validation meets the same unreadable files, and the user needs to hear of them once.
struct NamingOnce<'a> {
    monitor: &'a mut dyn Monitor,
    named: HashSet<PathBuf>,
}

impl Monitor for NamingOnce<'_> {
    fn observe(&mut self, event: Event<'_>) {
        match event {
            Event::Skipped(skipped) if !self.named.insert(skipped.path.clone()) => {}
            _ => self.monitor.observe(event),
        }
    }

    fn should_stop(&mut self) -> bool {
        self.monitor.should_stop()
    }
}

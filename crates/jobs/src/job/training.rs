//! The training loop. Every worker runs it, and all take the same branches.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use shardwise_comm::Counters;
use shardwise_data::spelling::{CLIP, LR};
use shardwise_data::{LoaderOptions, Position, Share, Split};
use shardwise_runtime::Team;

use super::recorder::{Recorder, RunState};
use super::workload::share_evenly;
use crate::run::folder::SUMMARY;
use crate::run::{Checkpoints, Config, Progress, Tally, Timing, Validation};
use crate::task::{BatchDivider, Feed, Requests, Score, TaskData, validate};
use crate::team::{agree, broadcast};
use crate::{Error, Event, Keep, Learner, Metrics, Monitor, Result, Shape, Summary, files};

pub(super) struct Training {
    team: Team,
    folder: PathBuf,
    recorder: Option<Recorder>,
    config: Config,
    task: Box<dyn TaskData>,
    learner: Learner,
    progress: Progress,
    steps_per_epoch: u64,
    /// The step of the last checkpoint, or 0.
    saved_step: u64,
    /// How the recorder's writing has gone since the workers last agreed on it.
    logged: Result<()>,
    /// The clock and the communicator when `progress` was last brought up to date with them.
    counted: (Instant, Counters),
    /// The samples and the time of this process's steps since the last row of metrics.
    pace: (u64, Duration),
    /// The shape whose steps are being timed.
    profiled: Option<Shape>,
}

impl Training {
    pub fn new(
        recorder: Option<Recorder>,
        config: Config,
        task: Box<dyn TaskData>,
        learner: Learner,
        progress: Progress,
    ) -> Result<Self> {
        let team = learner.team().clone();
        let folder = match &recorder {
            Some(recorder) if team.size() == 1 => recorder.run.path().into(),
            _ => broadcast(&team, recorder.as_ref().map(|it| it.run.path().display().to_string()))?
                .into(),
        };
        Ok(Self {
            steps_per_epoch: task.len(Split::Train).div_ceil(config.settings.batch_size) as u64,
            saved_step: progress.step,
            logged: Ok(()),
            counted: (Instant::now(), team.counters()),
            pace: Default::default(),
            profiled: None,
            team,
            folder,
            recorder,
            config,
            task,
            learner,
            progress,
        })
    }

    pub fn run(mut self, profile: bool, monitor: &mut dyn Monitor) -> Result<Summary> {
        let monitor = &mut SkippedOnce { monitor, named: HashSet::new() };
        let (step, steps) = (self.progress.step, self.config.settings.steps);
        let (epochs, steps_per_epoch) =
            (steps.div_ceil(self.steps_per_epoch), self.steps_per_epoch);
        monitor.observe(Event::Started { run: &self.folder, step, steps, epochs, steps_per_epoch });

        let ended = match self.take_steps(profile, monitor) {
            Ok(()) => self.finish(monitor),
            Err(cause) if cause.is_between_steps() => self.save(monitor).and(Err(cause)),
            Err(other) => Err(other),
        };
        ended.map_err(|cause| match cause {
            Error::Diverged { .. } => cause,
            _ => cause.stopped(
                self.recorder.as_ref().map_or(self.folder, |it| it.run.current_path()),
                self.recorder.map_or(self.saved_step, |it| it.checkpoints.step()),
            ),
        })
    }

    fn take_steps(&mut self, profile: bool, monitor: &mut dyn Monitor) -> Result<()> {
        let settings = self.config.settings.clone();
        let first = self.progress.step;
        if first == 0 && self.config.origin.as_ref().is_some_and(|it| !it.new_head) {
            self.validate_start(monitor)?;
        }
        let mut options = LoaderOptions::train(settings.batch_size, settings.seed);
        options.start = Position {
            epoch: first / self.steps_per_epoch,
            batch: (first % self.steps_per_epoch) as usize,
        };
        (options.shuffle, options.threads) = (settings.shuffle, settings.loaders);
        options.share = Share { rank: self.team.rank(), workers: self.team.size() };
        options.part_size = Some(settings.parts().size());
        // In file order, a last batch that is skipped would have the same samples in every epoch.
        let last = self.task.len(Split::Train) % settings.batch_size;
        let mut shares = settings.parts().shares(last, self.team.size());
        if BatchDivider::new(settings.parts(), &self.learner).skip_too_few(&mut shares) {
            options.rotation = last;
        }
        let batches = agree(&self.team, self.task.batches(&options, settings.augment))?;
        let trained = (&self.config.model, &settings.objective);
        let mut feed = Feed::new(batches, settings.parts(), trained, &self.learner);

        loop {
            let step = self.progress.step;
            let ends_epoch = step > 0 && step.is_multiple_of(self.steps_per_epoch);
            let validated = self.progress.validated.as_ref().is_some_and(|it| it.row.step == step);
            if self.is_validated_after(step) && !validated {
                self.validate(monitor)?;
            }
            if step >= settings.steps {
                return Ok(());
            } else if settings.patience.is_some_and(|it| self.progress.since_best >= it) {
                monitor.observe(Event::Notice(&format!(
                    "the run stops early, as its last {} validations brought no lower loss",
                    self.progress.since_best
                )));
                return Ok(());
            }
            let is_due = match (settings.checkpoint_every, &self.recorder) {
                (Some(every), _) => step.is_multiple_of(every),
                (None, recorder) => recorder.as_ref().is_some_and(|it| it.is_due(ends_epoch)),
            };
            let own =
                Requests { save: is_due && step > self.saved_step, stop: monitor.should_stop() };
            let requests = feed.synchronise(own, std::mem::replace(&mut self.logged, Ok(())))?;
            if requests.stop {
                return Err(Error::Interrupted);
            } else if requests.save {
                self.save(monitor)?;
            }
            let compression = settings.teamwork.compression_at(step, settings.steps);
            let has_new_plan =
                self.learner.set_compression(compression)? != compression && step > first;
            // A first step also pays for its memory, so it is timed only if it is the only one.
            if profile && (has_new_plan || step == (first + 1).min(settings.steps - 1)) {
                let shape = [share_evenly(&mut self.learner, settings.batch_size)?, feed.length()];
                self.learner.start_profile(*self.profiled.insert(shape))?;
            }
            self.step(&mut feed, monitor)?;
        }
    }

    fn is_validated_after(&self, step: u64) -> bool {
        let settings = &self.config.settings;
        let mut intervals = settings.eval_every.into_iter().chain([self.steps_per_epoch]);
        step >= settings.steps || step > 0 && intervals.any(|it| step.is_multiple_of(it))
    }

    fn step(&mut self, feed: &mut Feed, monitor: &mut dyn Monitor) -> Result<()> {
        let (began, settings) = (Instant::now(), &self.config.settings);
        // A batch of unreadable images takes its place in the schedule, and changes nothing.
        self.learner.set_steps(self.progress.step);
        let step = self.progress.step + 1;
        let tally = feed.step(&mut self.learner, step < settings.steps, monitor)?;
        self.progress.step = step;
        if let Some(interval) = settings.teamwork.sync_every.filter(|_| self.team.size() > 1) {
            // A validation is of one set of weights.
            let is_due = interval.ends_at(step) || self.is_validated_after(step);
            let unaveraged = &mut self.progress.unaveraged;
            unaveraged.resize(self.team.size(), 0);
            unaveraged.iter_mut().zip(feed.shares()).for_each(|(sum, &own)| *sum += own as u64);
            if is_due {
                self.learner.average_weights(&std::mem::take(unaveraged))?;
            }
        }
        if !tally.loss_sum.is_finite() {
            return Err(self.diverged(&format!("the loss is {}", tally.loss_sum)));
        }
        if let Some(recorder) = self.recorder.as_mut().filter(|_| tally.samples > 0) {
            recorder.checkpoints.pass_trial();
        }
        self.progress.window.add(tally);
        self.progress.epoch.add(tally);
        self.pace = (self.pace.0 + tally.samples, self.pace.1 + began.elapsed() + feed.waited());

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
                self.update_counters();
                let timing = Timing { step, seconds: self.progress.seconds, samples_per_second };
                self.log(&row, Some(timing), monitor);
            }
            self.pace = Default::default();
        }
        Ok(())
    }

    /// A row for the step just taken, unless `tally` is empty.
    fn row(&self, tally: Tally) -> Option<Metrics> {
        let (step, settings) = (self.progress.step, &self.config.settings);
        let (optimizer, mut row) = (&settings.optimizer, Metrics::default());
        (row.step, row.epoch) = (step, step.div_ceil(self.steps_per_epoch));
        row.learning_rate =
            optimizer.learning_rate * optimizer.schedule.rate(step - 1, settings.steps);
        (row.train_loss, row.train_accuracy) = (tally.loss()?, tally.accuracy());
        Some(row)
    }

    /// A failure waits in `logged` until the workers next meet.
    fn log(&mut self, row: &Metrics, timing: Option<Timing>, monitor: &mut dyn Monitor) {
        if let (Some(recorder), Ok(())) = (&mut self.recorder, &self.logged) {
            self.logged = recorder.log(row, timing);
        }
        monitor.observe(Event::Metrics(row));
    }

    /// A trained model beats the baseline from the start, so only its own loss shows what a run adds.
    fn validate_start(&mut self, monitor: &mut dyn Monitor) -> Result<()> {
        let loss = self.score(monitor)?.and_then(|it| it.tally.loss());
        self.progress.start_val_loss = loss.filter(|it| it.is_finite());
        if let Some(loss) = self.progress.start_val_loss {
            monitor.observe(Event::StartValidated { loss });
        }
        Ok(())
    }

    fn score(&mut self, monitor: &mut dyn Monitor) -> Result<Option<Score>> {
        let loading = [self.config.settings.scoring_batch(), self.config.settings.loaders];
        validate(&*self.task, &mut self.learner, loading, monitor)
    }

    fn validate(&mut self, monitor: &mut dyn Monitor) -> Result<()> {
        agree(&self.team, std::mem::replace(&mut self.logged, Ok(())))?;
        let score = self.score(monitor)?;
        let (step, tally) =
            (self.progress.step, score.as_ref().map(|it| it.tally).unwrap_or_default());
        if !tally.loss_sum.is_finite() {
            return Err(self.diverged(&format!("the validation loss is {}", tally.loss_sum)));
        }
        let earlier = || Some(self.progress.validated.as_ref()?.row.clone());
        let row = if tally.samples == 0 && self.task.len(Split::Validation) > 0 {
            let data = self.config.dataset.to_string();
            Err(Error::file(Path::new(&data), "it has no validation image that can be read"))
        } else {
            self.row(self.progress.epoch).or_else(earlier).ok_or_else(|| {
                Error::file(&self.folder, "none of the training images so far could be read")
            })
        };
        let mut row = agree(&self.team, row)?;
        (row.step, row.val_loss, row.val_accuracy) = (step, tally.loss(), tally.accuracy());
        self.log(&row, None, monitor);
        if step.is_multiple_of(self.steps_per_epoch) {
            self.progress.epoch = Tally::default();
        }
        let is_best = self.progress.record(Validation { row, score });
        agree(&self.team, std::mem::replace(&mut self.logged, Ok(())))?;
        let settings = &self.config.settings;
        if is_best && settings.keep == Keep::Best && step < settings.steps {
            self.record(|recorder, learner, _| {
                recorder.checkpoints.set_best(&recorder.run, learner)
            })?;
        }
        Ok(())
    }

    fn save(&mut self, monitor: &mut dyn Monitor) -> Result<()> {
        self.record(|recorder, learner, state| recorder.save(learner, state, monitor))?;
        self.saved_step = self.progress.step;
        monitor.observe(Event::Saved { step: self.progress.step });
        Ok(())
    }

    fn finish(&mut self, monitor: &mut dyn Monitor) -> Result<Summary> {
        let summary = self.record(|recorder, learner, state| {
            let RunState { config, progress, .. } = state;
            let kept = progress.kept(config.settings.keep).expect("a run ends with a validation");
            let samples = [Split::Train, Split::Validation].map(|it| state.task.unpacked_len(it));
            let summary = Summary {
                fit: recorder.finish(learner, state, kept, monitor)?,
                ..Summary::new(config, progress, kept, samples, recorder.run.current_path())
            };
            recorder.run.write(SUMMARY, |writer| files::write_json(writer, &summary))?;
            Checkpoints::remove_all(&recorder.run);
            Ok(summary)
        })?;
        let summary = broadcast(&self.team, summary)?;
        Ok(Summary { profile: self.profiled.and_then(|it| self.learner.profile(it)), ..summary })
    }

    /// Has worker 0 `write` the run as it stands, if all weights are finite. A ReLU can hide a NaN
    /// from the loss, and the last step's update is in no loss at all.
    fn record<T>(
        &mut self,
        write: impl FnOnce(&mut Recorder, &mut Learner, RunState) -> Result<T>,
    ) -> Result<Option<T>> {
        let names = self.team.gather(self.learner.first_non_finite().unwrap_or("").as_bytes())?;
        if let Some(name) = names.iter().find(|name| !name.is_empty()) {
            let name = String::from_utf8_lossy(name);
            return Err(self.diverged(&format!("`{name}` is no longer finite")));
        }
        self.update_counters();
        let Self { recorder, learner, config, task, progress, .. } = self;
        learner.on_worker_zero(|learner| {
            let recorder = recorder.as_mut().expect("worker 0 has the recorder");
            write(recorder, learner, RunState { config, task: &mut **task, progress })
        })
    }

    /// Adds the time and the traffic since the last call to the run's.
    fn update_counters(&mut self) {
        let (then, before) =
            std::mem::replace(&mut self.counted, (Instant::now(), self.team.counters()));
        let (now, after) = self.counted;
        self.progress.seconds += (now - then).as_secs_f64();
        self.progress.bytes_sent += after.bytes_sent - before.bytes_sent;
        self.progress.seconds_waiting += (after.waited - before.waited).as_secs_f64();
    }

    /// Leaves only a checkpoint whose weights gave a finite loss, and says what happened.
    fn diverged(&mut self, symptom: &str) -> Error {
        self.update_counters();
        let Self { recorder, learner, config, task, progress, .. } = self;
        let error = learner.on_worker_zero(|learner| -> Result<()> {
            let recorder = recorder.as_mut().expect("worker 0 has the recorder");
            recorder.fall_back(learner, config)?;
            // The curves help to see why, but the divergence is what must be told.
            let state = RunState { config, task: &mut **task, progress };
            let _ = recorder.write_report("diverged", &state, progress.validated.as_ref());
            let kept = match recorder.checkpoints.step() {
                0 => "No good checkpoint had been saved yet.".into(),
                step => format!(
                    "The last good checkpoint, of step {step}, is kept in {}.",
                    recorder.run.current_path().display()
                ),
            };
            Err(Error::diverged(progress.step, format!("{symptom}. {kept}\n{}", advice(config))))
        });
        error.expect_err("worker 0 has an error")
    }
}

fn advice(config: &Config) -> String {
    let optimizer = &config.settings.optimizer;
    let clip = if optimizer.clip == 0.0 { &format!(", or with {CLIP:#}1") } else { "" };
    let hint = config.model.kind().divergence_hint;
    format!(
        "Start again with a lower learning rate than {:?}, such as {LR:#}{:.0e}{clip}.{hint}",
        optimizer.learning_rate,
        (optimizer.learning_rate / 10.0).min(1e-2),
    )
}

/// Each validation meets the same unreadable files, and the user needs to hear of them once.
struct SkippedOnce<'a> {
    monitor: &'a mut dyn Monitor,
    named: HashSet<PathBuf>,
}

impl Monitor for SkippedOnce<'_> {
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

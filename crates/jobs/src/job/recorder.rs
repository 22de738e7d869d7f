//! Writes a run's folder as it goes on. Only worker 0 has one.

use std::time::{Duration, Instant, SystemTime};

use shardwise_nn::WeightFile;

use crate::report::JobReport;
use crate::run::folder::{METRICS, REPORT, STRATEGY, WEIGHTS};
use crate::run::{
    Checkpoints, Config, Curves, Folder, Log, Progress, Timing, Validation, WorkerSettings,
};
use crate::task::TaskData;
use crate::task::fine_tuning::{remove_adapter, write_adapter};
use crate::{Event, Learner, LearnerOptions, LinearFit, Metrics, Monitor, Overview, Result};

/// Without `--checkpoint-every`, one is saved this often and after each epoch...
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// ...but only after training for this many times as long as the last one took to save.
const WORK_PER_SAVE: u32 = 30;
/// A model that is sharded makes examples for the report only if one worker can easily hold it.
pub(super) const MOST_PARAMETERS_GATHERED: u64 = 16 << 20;

pub(super) struct Recorder {
    pub run: Folder,
    pub checkpoints: Checkpoints,
    metrics: Log<Metrics>,
    timing: Log<Timing>,
    curves: Curves,
    overview: Overview,
    saved_at: Instant,
    saving_took: Duration,
}

/// What a checkpoint and a report are made of, beside the learner.
pub(super) struct RunState<'a> {
    pub config: &'a Config,
    pub task: &'a mut dyn TaskData,
    pub progress: &'a Progress,
}

impl Recorder {
    pub fn new(
        run: Folder,
        checkpoints: Checkpoints,
        overview: Overview,
        config: &Config,
    ) -> Result<Self> {
        config.write(&run)?;
        let WorkerSettings { strategy, is_searched, .. } = &config.settings.teamwork;
        if *is_searched || !strategy.is_usual() || run.has(STRATEGY) {
            run.write(STRATEGY, |writer| write!(writer, "{strategy}"))?;
        }
        checkpoints.adopt(&run)?;
        let metrics = checkpoints.newest().map(|it| it.metrics.clone()).unwrap_or_default();
        let metrics = Log::open(&run, METRICS, metrics)?;
        let timing = Log::open_at_step(&run, checkpoints.step())?;
        Ok(Self {
            curves: Curves::new(&run, metrics.rows(), timing.rows())?,
            metrics,
            timing,
            saved_at: Instant::now(),
            saving_took: Duration::ZERO,
            run,
            checkpoints,
            overview,
        })
    }

    pub fn log(&mut self, row: &Metrics, timing: Option<Timing>) -> Result<()> {
        timing.map_or(Ok(()), |timing| self.timing.append(timing))?;
        self.metrics.append(row.clone())?;
        self.curves.add(row, SystemTime::now())
    }

    /// Whether the clock calls for a checkpoint.
    pub fn is_due(&self, ends_epoch: bool) -> bool {
        let worked = self.saved_at.elapsed();
        (ends_epoch || worked >= CHECKPOINT_INTERVAL) && worked >= self.saving_took * WORK_PER_SAVE
    }

    pub fn save(
        &mut self,
        learner: &mut Learner,
        run: RunState,
        monitor: &mut dyn Monitor,
    ) -> Result<()> {
        let began = Instant::now();
        self.timing.sync()?;
        let progress = Progress { tuning: learner.engine().tuning(), ..run.progress.clone() };
        self.checkpoints.save(
            &self.run,
            learner,
            run.config.decisive(),
            progress,
            self.metrics.text(),
        )?;
        // Merging adapters writes the whole model, which is thousands of times their size.
        let goes_on = !monitor.should_stop();
        if goes_on && run.config.settings.fine_tuning.lora.is_some() {
            self.run.remove(WEIGHTS)?;
            write_adapter(&self.run, learner, run.config, None)?;
        } else {
            write_weights(&self.run, learner, run.config, None)?;
        }
        if goes_on {
            self.with_whole_model(learner, run.config, |whole| {
                run.task.illustrate(whole, monitor)
            })?;
        }
        self.write_report("unfinished", &run, run.progress.validated.as_ref())?;
        (self.saved_at, self.saving_took) = (Instant::now(), began.elapsed());
        Ok(())
    }

    /// Writes the weights of `kept` and the report, and returns what `linear` has learnt.
    pub fn finish(
        &mut self,
        learner: &mut Learner,
        run: RunState,
        kept: &Validation,
        monitor: &mut dyn Monitor,
    ) -> Result<Option<LinearFit>> {
        self.metrics.sync()?;
        self.timing.sync()?;
        self.checkpoints.prepare_ending(&self.run)?;
        if let skipped @ 1.. = learner.skipped_steps() {
            monitor.observe(Event::Notice(&format!(
                "{skipped} of the {} steps overflowed f16 and were skipped; a few are normal",
                run.progress.step
            )));
        }
        let best = (kept.row.step != run.progress.step).then(|| self.checkpoints.best(&self.run));
        let best = best.transpose()?;
        write_weights(&self.run, learner, run.config, best.as_ref())?;
        if let Some(best) = best.filter(|_| !learner.is_sharded()) {
            learner.load_trained(&best)?;
        }
        let fit = self.with_whole_model(learner, run.config, |whole| {
            run.task.illustrate(whole, monitor);
            run.config.model.formula(whole)
        })?;
        let is_early = run.progress.step < run.config.settings.steps;
        self.write_report(if is_early { "stopped early" } else { "finished" }, &run, Some(kept))?;
        fit.unwrap_or(Ok(None))
    }

    /// Drops a checkpoint that is on trial, and puts the run's weights back as they were before it.
    pub fn fall_back(&mut self, learner: &Learner, config: &Config) -> Result<()> {
        let Self { run, checkpoints, .. } = self;
        checkpoints.fall_back(run, |older| write_weights(run, learner, config, Some(older)))?;
        if run.has(WEIGHTS) { Ok(()) } else { remove_adapter(run) }
    }

    /// `validation` is the one that its figures and findings are of.
    pub fn write_report(
        &self,
        status: &str,
        run: &RunState,
        validation: Option<&Validation>,
    ) -> Result<()> {
        let report = JobReport {
            status,
            has_ended: matches!(status, "finished" | "stopped early"),
            progress: run.progress,
            validation,
            config: run.config,
            overview: &self.overview,
            metrics: self.metrics.rows(),
            timing: self.timing.rows(),
            findings: run.task.findings(validation.and_then(|it| it.score.as_ref())),
        };
        self.run.write(REPORT, |writer| writer.write_all(report.html().as_bytes()))
    }

    /// Gives `work` a learner with all the weights that were just saved, if one can be had.
    fn with_whole_model<T>(
        &self,
        learner: &mut Learner,
        config: &Config,
        work: impl FnOnce(&mut Learner) -> T,
    ) -> Result<Option<T>> {
        if !learner.is_sharded() {
            return Ok(Some(work(learner)));
        }
        let parameters = self.overview.parameters + self.overview.frozen_parameters;
        let is_wanted = config.model.kind().has_examples && parameters <= MOST_PARAMETERS_GATHERED;
        if !is_wanted || !self.run.has(WEIGHTS) {
            return Ok(None);
        }
        let mut options = LearnerOptions::new(config.settings.optimizer, 0);
        options.engine.threads = Some(config.settings.threads);
        let mut whole = config.model.learner(options, &config.settings.objective)?;
        whole.load_weight_file(&self.run.weights(WEIGHTS)?)?;
        Ok(Some(work(&mut whole)))
    }
}

/// Writes the whole model and any adapter: as they are now, or as of an `earlier` file of what trains.
fn write_weights(
    run: &Folder,
    learner: &Learner,
    config: &Config,
    earlier: Option<&WeightFile>,
) -> Result<()> {
    run.write_model(|writer| learner.write_weights_as_of(writer, earlier))?;
    write_adapter(run, learner, config, earlier)
}

//! Starting a run.

use shardwise_data::Split;
use shardwise_data::spelling::{EVAL_EVERY, LORA, MODEL, PATIENCE, VAL_DATASET};
use shardwise_data::unseen::Record;
use shardwise_nn::WeightFile;
use shardwise_runtime::{Device, Engine, EngineOptions, Team};

use super::overview::{Preflight, first_weights};
use super::recorder::Recorder;
use super::training::Training;
use super::workload::Epochs;
use crate::run::folder::SPLIT;
use crate::run::{Checkpoints, Config, Folder, Progress, RunFolder, Settings, WorkerSettings};
use crate::task::{FineTuning, Objective, Purpose, Setup, TaskData, note_on_size};
use crate::team::{agree, check_alike};
use crate::{
    Error, Event, Keep, Learner, Monitor, Overview, Result, ScheduleKind, StrategyChoice, Summary,
    TrainOptions, units,
};

/// With fewer validation samples, one of them would decide which weights are the best.
const LEAST_TO_CHOOSE_BY: usize = 10;

/// Trains a model into a new run's folder.
///
/// Options, data, memory and weights are checked before the folder is made. From then on, a run
/// that ends early for any reason but divergence can be [`resume`](crate::resume)d.
pub fn train(options: &TrainOptions, monitor: &mut dyn Monitor) -> Result<Summary> {
    let team = &options.team;
    let (mut config, task, record) = agree(team, configure(options, monitor))?;
    let is_searched = options.strategy == Some(StrategyChoice::Auto);
    config.settings.teamwork.is_searched = is_searched;
    check_alike(team, config.for_comparing())?;
    let (strategy, progress) = (options.strategy.clone().unwrap_or_default(), Progress::default());
    let (mut learner, overview) =
        plan(&mut config, &*task, &progress, team, Some(&strategy), monitor)?;
    agree(team, first_weights(&mut learner, &config.model, config.origin.as_ref()))?;

    let create = || {
        let run = Folder::create(options.out.as_deref(), config.model.name())?;
        monitor.observe(Event::Claimed(run.path()));
        for (name, content) in task.companions() {
            run.write(name, |writer| writer.write_all(content.as_bytes()))?;
        }
        run.write(SPLIT, move |writer| record.write(writer))?;
        Recorder::new(run, Checkpoints::default(), overview, &config)
    };
    let recorder = agree(team, (team.rank() == 0).then(create).transpose())?;
    Training::new(recorder, config, task, learner, progress)?.run(options.profile, monitor)
}

fn configure(
    options: &TrainOptions,
    monitor: &mut dyn Monitor,
) -> Result<(Config, Box<dyn TaskData>, Record)> {
    options.check()?;
    if let Some(out) = options.out.as_ref().filter(|_| options.team.rank() == 0) {
        RunFolder(out.clone()).check_vacant()?;
    }
    let setup = Setup::new(options, Purpose::Training, monitor)?;
    let settings = choose_settings(options, &setup, monitor)?;
    let Setup { task, mut origin, source, splitter, .. } = setup;
    if let Some(origin) = &mut origin {
        // Opening it first says best what is wrong with it.
        WeightFile::open(&origin.weights)?;
        origin.digest = Some(shardwise_run::digest(&origin.weights)?);
    }
    let config =
        Config::new(settings, (source, splitter.holdout), task.fingerprint(), origin, task.model());
    config.check_storable()?;
    Ok((config, task, splitter.record))
}

/// An engine that shows the threads and the instruction set of this worker's CPU.
pub(super) fn host(team: &Team, threads: Option<usize>) -> Result<Engine> {
    let mut wanted = EngineOptions::default();
    wanted.threads = threads.or(team.threads());
    Ok(Engine::new(wanted)?)
}

fn choose_settings(
    options: &TrainOptions,
    setup: &Setup,
    monitor: &mut dyn Monitor,
) -> Result<Settings> {
    let (task, origin) = (&setup.task, setup.origin.as_ref());
    let inherited = setup.parent.as_ref().map(|it| &it.settings);
    let host = host(&options.team, options.threads)?;
    let samples = task.len(Split::Train);
    let usual = task.defaults(origin, options.epochs, host.threads());
    let batch_size = options.batch_size.unwrap_or(usual.batch_size);
    if options.batch_size.is_some() && batch_size > samples {
        monitor.observe(Event::Notice(&format!(
            "the batch is cut to the {samples} training samples that there are"
        )));
    }
    if options.schedule == Some(ScheduleKind::OneCycle)
        && (options.betas.is_some() || options.momentum > Some(0.0))
    {
        monitor.observe(Event::Notice(
            "one-cycle sets the momentum or first beta itself: 0.95 to 0.85 and back",
        ));
    }
    let batch_size = batch_size.min(samples);
    let steps_of = |epochs: u64| epochs * samples.div_ceil(batch_size) as u64;
    let limits = options.steps.into_iter().chain(options.epochs.map(steps_of));
    let steps = limits.min().unwrap_or(steps_of(usual.epochs));
    let (fine_tuning, mut optimizer) =
        (FineTuning::new(options), task.optimizer(options, origin, steps)?);
    if fine_tuning.lora.is_some() && origin.is_none() {
        return Err(Error::Usage(format!(
            "{LORA} adapts weights that are trained already; give {MODEL} a folder or a Hugging Face id"
        )));
    }
    optimizer.learning_rate =
        options.learning_rate.unwrap_or(fine_tuning.rate(optimizer.learning_rate));
    let is_open = options.batch_size.is_none() && options.device == Device::Cpu && !options.profile;
    let parts =
        is_open.then(|| fine_tuning.usual_parts(&task.model(), batch_size, options.team.size()));
    Ok(Settings {
        steps,
        batch_size,
        accumulate: options.accumulate.or(parts).unwrap_or(1),
        optimizer,
        augment: options.augment.or(inherited.map(|it| it.augment)).unwrap_or(usual.augment),
        seed: options.seed,
        shuffle: !options.no_shuffle,
        precision: options.precision,
        device: options.device,
        threads: host.threads(),
        isa: host.isa().to_string(),
        loaders: options.loaders.unwrap_or(usual.loaders),
        print_freq: options.print_freq.unwrap_or(print_freq(steps)),
        checkpoint_every: options.checkpoint_every,
        eval_every: options.eval_every,
        patience: options.patience,
        keep: choose_keep(options, &**task, usual.keep, monitor)?,
        fine_tuning,
        objective: Objective::new(options, &**task)?,
        teamwork: WorkerSettings::new(options),
    })
}

fn choose_keep(
    options: &TrainOptions,
    task: &dyn TaskData,
    usual: Keep,
    monitor: &mut dyn Monitor,
) -> Result<Keep> {
    let (model, samples) = (task.model(), task.len(Split::Validation));
    if samples == 0 && (options.patience.is_some() || options.eval_every.is_some()) {
        let cause =
            format!("{PATIENCE} and {EVAL_EVERY} need something to validate on; add {VAL_DATASET}");
        return Err(Error::Usage(cause));
    } else if samples == 0 {
        let note = "nothing is validated, so the run has no score and keeps its last weights";
        monitor.observe(Event::Notice(note));
    }
    note_on_size(task, monitor);
    let can_choose = samples * model.tokens_per_sample().unwrap_or(1) >= LEAST_TO_CHOOSE_BY;
    // A run that stops for want of gain is past its best.
    let usual = if options.patience.is_some() { Keep::Best } else { usual };
    Ok(options.keep.unwrap_or(if can_choose { usual } else { Keep::Last }))
}

/// About fifty rows of metrics for a short run, at a round interval.
fn print_freq(steps: u64) -> u64 {
    [100, 50, 20, 10, 5, 2].into_iter().find(|freq| steps / freq >= 25).unwrap_or(1)
}

/// A learner that is split over `team` and has no weights yet. All workers fail if one does.
pub(super) fn plan(
    config: &mut Config,
    task: &dyn TaskData,
    progress: &Progress,
    team: &Team,
    strategy: Option<&StrategyChoice>,
    monitor: &mut dyn Monitor,
) -> Result<(Learner, Overview)> {
    let Config { settings, model, origin, dataset, .. } = config;
    let mut options = settings.learner_options(team);
    options.engine.tuning = progress.tuning.clone();
    options.adaptation = agree(team, settings.fine_tuning.adaptation(model, origin.as_ref()))?;
    let mut learner = agree(team, model.learner(options, &settings.objective))?;
    let epochs =
        settings.steps as f64 / task.len(Split::Train).div_ceil(settings.batch_size) as f64;
    let preflight = Preflight {
        model,
        origin: origin.as_ref(),
        is_resumed: progress.step > 0,
        parts: settings.parts(),
        teamwork: &mut settings.teamwork,
        strategy,
        epochs: Some(Epochs { task, loaders: settings.loaders }),
        data: format!("{}: {}", dataset, task.describe_parts()),
        length: format!(
            "steps {}, epochs {}",
            units::count(settings.steps),
            (epochs * 100.0).round() / 100.0
        ),
    };
    let overview = agree(team, preflight.check(&mut learner, monitor))?;
    Ok((learner, overview))
}

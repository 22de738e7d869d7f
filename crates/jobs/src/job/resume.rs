//! Taking a run up again.

use std::path::Path;

use shardwise_data::spelling::{LOADERS, MEMORY, MODEL, OUT, THREADS, VAL_DATASET};
use shardwise_data::tables::Schema;
use shardwise_runtime::Device;

use super::overview::first_weights;
use super::recorder::Recorder;
use super::start::{host, plan};
use super::training::Training;
use crate::options::check_profile;
use crate::run::folder::SUMMARY;
use crate::run::{Checkpoint, Checkpoints, Config, Folder, Origin, RunFolder, Settings};
use crate::task::{DataSource, Setup, TaskData};
use crate::team::{agree, broadcast, check_alike};
use crate::{
    Error, Event, Learner, Monitor, Result, ResumeOptions, StrategyChoice, Summary, files, units,
};
use shardwise_learner::memory_name;

/// Goes on with the run in the folder `run` from its last checkpoint, with its own settings.
///
/// On as many workers as before, it ends with the same weights and metrics as if it had never
/// stopped. Every worker must be able to read the folder. For a finished run this only returns the
/// summary.
pub fn resume(
    run: impl AsRef<Path>,
    options: &ResumeOptions,
    monitor: &mut dyn Monitor,
) -> Result<Summary> {
    let (team, folder) = (&options.team, RunFolder(run.as_ref().into()));
    agree(team, options.check().and_then(|()| read_config(&folder)))?;
    let run = agree(team, if team.rank() == 0 { claim(&folder) } else { Ok(None) })?;
    if broadcast(team, Some(run.is_none()))? {
        let summary: Summary = agree(team, files::read_json(&folder.summary()))?;
        // A finished run needs no checkpoint, and a failure here loses nothing.
        let _ = std::fs::remove_dir_all(folder.checkpoint());
        monitor.observe(Event::Notice(&format!(
            "this run is finished, so there is nothing to do; to train it further, start a new run with {MODEL:#}{}",
            units::shell_word(&folder.0)
        )));
        // A run of version 1 kept its last weights.
        let best_step = if summary.best_step == 0 { summary.steps } else { summary.best_step };
        return Ok(Summary { out: folder.0, best_step, ..summary });
    }
    // Read again, as the lock may have been waited for.
    let mut config = agree(team, read_config(&folder))?;
    let warn = |text: &str| monitor.observe(Event::Notice(text));
    let checkpoints = run.as_ref().map(|run| Checkpoints::find(run, &config.decisive(), warn));
    let checkpoints = agree(team, checkpoints.transpose())?;
    let newest = checkpoints.as_ref().map(|it| it.newest().cloned());
    let newest = broadcast(team, newest.map(Vec::from_iter))?.pop();
    let mut progress = newest.as_ref().map(|it| it.progress.clone()).unwrap_or_default();

    let choice = agree(team, adapt_settings(&mut config.settings, options, monitor))?;
    let task = agree(team, reopen_data(&folder, &mut config, options, monitor))?;
    check_alike(team, config.for_comparing())?;
    if newest.is_none() || config.settings.fine_tuning.freezes_any() {
        agree(team, config.origin.iter().try_for_each(check_unchanged))?;
    }
    let (mut learner, overview) =
        plan(&mut config, &*task, &progress, team, choice.as_ref(), monitor)
            .map_err(|it| advise_on_resuming(it, &folder))?;
    agree(team, restore(&mut learner, &folder, &config, newest.as_ref()))?;
    if progress.unaveraged.len() != team.size() {
        progress.unaveraged.clear();
    }
    let record = |(run, checkpoints)| Recorder::new(run, checkpoints, overview, &config);
    let recorder = agree(team, run.zip(checkpoints).map(record).transpose())?;
    monitor.observe(Event::Claimed(&folder.0));
    Training::new(recorder, config, task, learner, progress)?.run(options.profile, monitor)
}

/// The number of workers with which the unfinished run in the folder `run` last ran, if they were
/// on one machine.
pub fn workers_of(run: impl AsRef<Path>) -> Option<usize> {
    let folder = RunFolder(run.as_ref().into());
    let teamwork = Config::read(&folder).ok()??.settings.teamwork;
    (teamwork.is_on_one_machine && !folder.summary().exists()).then_some(teamwork.workers)
}

/// The columns of the table that the run in the folder `run` trains on, even before it has weights.
pub fn schema_of(run: impl AsRef<Path>) -> Option<Schema> {
    let config = Config::read(&RunFolder(run.as_ref().into())).ok()??;
    config.model.schema().cloned()
}

fn read_config(folder: &RunFolder) -> Result<Config> {
    let absent =
        || Error::file(&folder.0, format!("there is no run here to resume; start one with {OUT}"));
    Config::read(folder)?.ok_or_else(absent)
}

/// Locks the run, unless it is finished.
fn claim(folder: &RunFolder) -> Result<Option<Folder>> {
    // A finished run needs no lock, and may be read-only. Another may finish until it is locked.
    let run = (!folder.summary().exists()).then(|| Folder::open(&folder.0)).transpose()?;
    Ok(run.filter(|run| !run.has(SUMMARY)))
}

/// Brings `settings` to the workers and the device that it resumes on. Returns the strategy if that must change.
fn adapt_settings(
    settings: &mut Settings,
    options: &ResumeOptions,
    monitor: &mut dyn Monitor,
) -> Result<Option<StrategyChoice>> {
    let (team, mut note) = (&options.team, |text: String| monitor.observe(Event::Notice(&text)));
    check_profile(options.profile, settings.accumulate)?;
    let (host, then) = (host(team, options.threads)?, arithmetic(settings.device, &settings.isa));
    settings.device = options.device.unwrap_or(settings.device);
    settings.isa = host.isa().to_string();
    settings.loaders = options.loaders.unwrap_or(settings.loaders);
    settings.checkpoint_every = options.checkpoint_every.or(settings.checkpoint_every);
    let now = arithmetic(settings.device, &settings.isa);
    if then != now {
        note(format!("the run began on {then} and goes on with {now}, which rounds differently"));
    }
    let (teamwork, mut choice) = (&mut settings.teamwork, options.strategy.clone());
    teamwork.memory = options.memory.or(teamwork.memory);
    let (then, now) = (teamwork.workers, team.size());
    if then != now {
        settings.threads = host.threads();
        note(format!("the number of workers goes from {then} to {now}, which rounds differently"));
    } else if options.threads.is_some() && settings.threads != host.threads() {
        let (then, now) =
            (std::mem::replace(&mut settings.threads, host.threads()), host.threads());
        note(format!("the number of threads goes from {then} to {now}, which rounds differently"));
    } else if settings.threads > host.threads() {
        let (own, cores) = (settings.threads, host.threads());
        note(format!("the run keeps its {own} threads, though {THREADS:#}{cores} may be faster"));
    }
    if choice.is_none() && teamwork.is_searched && then != now {
        choice = Some(StrategyChoice::Auto);
    } else if choice.is_none() && teamwork.strategy.is_usual() && then != now {
        choice = Some(StrategyChoice::Data);
    } else if choice.is_none() && teamwork.strategy.workers() > now {
        note("its strategy needs more workers, so every layer is now split by sample".into());
        choice = Some(StrategyChoice::Data);
    }
    teamwork.move_to(team, settings.device);
    Ok(choice)
}

/// The run's task, with its data from wherever that is now.
fn reopen_data(
    run: &RunFolder,
    config: &mut Config,
    options: &ResumeOptions,
    monitor: &mut dyn Monitor,
) -> Result<Box<dyn TaskData>> {
    if let Some(moved) = DataSource::given(options.dataset.as_deref(), options.data.as_ref())? {
        config.dataset = moved;
    }
    let (path, data) = (options.val_dataset.as_deref(), options.val_data.as_ref());
    if let Some(moved) = DataSource::given_to_validate(path, data)? {
        let own = config.validation.as_mut().and_then(|it| it.dataset.as_mut());
        let mistake =
            format!("this run has no {VAL_DATASET}, and a resumed run keeps its settings");
        *own.ok_or(Error::Usage(mistake))? = moved;
    }
    config.check_storable()?;
    Setup::reopen(config, run, monitor)
}

/// Gives `learner` the tensors of `checkpoint`. Those that it lacks are the ones that the run began with.
fn restore(
    learner: &mut Learner,
    run: &RunFolder,
    config: &Config,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    if checkpoint.is_none() || config.settings.fine_tuning.freezes_any() {
        first_weights(learner, &config.model, config.origin.as_ref())?;
    }
    checkpoint.map_or(Ok(()), |it| it.load(run, learner))
}

/// Names what decides a run's rounding.
fn arithmetic(device: Device, isa: &str) -> String {
    if device == Device::Cpu { isa.into() } else { device.to_string() }
}

/// The usual advice of a smaller batch does not help a run that keeps its settings.
fn advise_on_resuming(error: Error, run: &RunFolder) -> Error {
    let Error::OutOfMemory { needed, available, on_gpu, .. } = error else { return error };
    let cause = format!(
        "it would take {} of {}, and no way of saving fits it in the {} available; free some, raise {MEMORY}, \
         lower {LOADERS}, or start a new run with {MODEL:#}{} and a smaller batch",
        units::bytes(needed),
        memory_name(on_gpu),
        units::bytes(available),
        units::shell_word(&run.0)
    );
    Error::file(&run.0, cause)
}

fn check_unchanged(Origin { weights, digest, .. }: &Origin) -> Result<()> {
    match digest {
        _ if !weights.exists() => {
            Err(Error::file(weights, "the run began from it and needs it still, but it is gone"))
        }
        Some(then) if *then != shardwise_run::digest(weights)? => Err(Error::file(
            weights,
            "it has changed since the run began from it; restore it, or start a new run",
        )),
        _ => Ok(()),
    }
}

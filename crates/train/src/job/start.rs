//! Starting a run, and taking one up again.

use std::path::Path;

use shardwise_data::Split;
use shardwise_runtime::{Device, Engine, EngineOptions};

use super::overview::{Proposal, first_weights};
use super::training::Training;
use crate::error::{memory_name, shell_word};
use crate::options::check_profile;
use crate::run::{Checkpoints, Config, Origin, RunFolder, Settings, WritableRun};
use crate::task::{DataSource, Purpose, Setup, Task};
use crate::{
    Error, Event, Learner, Monitor, Overview, Result, ResumeOptions, ScheduleKind, Summary,
    TrainOptions, files, units,
};

/// Trains a model into a new run's folder.
///
/// Options, data, memory and weights are checked before the folder is made. From then on, a run
/// that ends early for any reason but divergence can be [`resume`]d.
pub fn train(options: &TrainOptions, monitor: &mut dyn Monitor) -> Result<Summary> {
    options.check()?;
    if let Some(out) = &options.out {
        RunFolder(out.clone()).check_vacant()?;
    }
    let setup = Setup::new(options, Purpose::Training, monitor)?;
    let settings = choose_settings(options, &setup, monitor)?;
    let Setup { task, origin, source } = setup;
    let mut config = Config::new(settings, source, task.fingerprint(), origin, task.model());
    config.check_storable()?;

    let (mut learner, overview) = plan(&config, &*task, &Checkpoints::default(), monitor)?;
    first_weights(&mut learner, &config.model, config.origin.as_ref())?;
    if let Some(origin) = &mut config.origin {
        origin.digest = Some(files::digest(&origin.weights)?);
    }
    let run = WritableRun::create(options.out.as_deref(), config.model.name())?;
    for (name, content) in task.companions() {
        files::replace(&run.0.join(name), |writer| writer.write_all(content.as_bytes()))?;
    }
    config.write(&run)?;
    Training::new(run, config, task, learner, overview, Checkpoints::default())?
        .run(options.profile, monitor)
}

/// Goes on with the run in the folder `run` from its last checkpoint, with its own settings.
///
/// It ends with the same weights and metrics as if it had never stopped. For a finished run this
/// only returns the summary.
pub fn resume(
    run: impl AsRef<Path>,
    options: &ResumeOptions,
    monitor: &mut dyn Monitor,
) -> Result<Summary> {
    options.check()?;
    let folder = RunFolder(run.as_ref().into());
    let Some(mut config) = Config::read(&folder)? else {
        return Err(Error::file(&folder.0, "there is no run here to resume; start one with --out"));
    };
    // A finished run needs no lock, and may be read-only. Another may finish until it is locked.
    let run =
        (!folder.summary().exists()).then(|| WritableRun::lock(folder.clone())).transpose()?;
    let Some(run) = run.filter(|run| !run.summary().exists()) else {
        let summary = files::read_json(&folder.summary())?;
        folder.remove_checkpoint();
        monitor.observe(Event::Notice("this run is finished, so there is nothing to do"));
        return Ok(Summary { out: folder.0, ..summary });
    };
    run.check_resumable()?;
    check_profile(options.profile, config.settings.accumulate)?;

    let settings = &mut config.settings;
    let began_on = settings.device;
    settings.device = options.device.unwrap_or(began_on);
    settings.loaders = options.loaders.unwrap_or(settings.loaders);
    settings.checkpoint_every = options.checkpoint_every.or(settings.checkpoint_every);
    if options.dataset.is_some() {
        config.dataset = DataSource::named(options.dataset.as_deref())?;
        config.check_storable()?;
    }
    let task = Setup::reopen(&config, &run, monitor)?;
    let checkpoints = Checkpoints::find(&run)?;
    let (mut learner, overview) =
        plan(&config, &*task, &checkpoints, monitor).map_err(|it| advise_on_resuming(it, &run))?;
    let engine = learner.engine();
    let then = arithmetic(began_on, &config.settings.isa);
    let now = arithmetic(engine.device(), &engine.isa().to_string());
    if then != now {
        let note =
            format!("the run began on {then} and goes on with {now}, which rounds differently");
        monitor.observe(Event::Notice(&note));
    }
    checkpoints.load(&run, &mut learner)?;
    if checkpoints.newest().is_none() {
        config.origin.iter().try_for_each(check_unchanged)?;
        first_weights(&mut learner, &config.model, config.origin.as_ref())?;
    }
    config.write(&run)?;
    Training::new(run, config, task, learner, overview, checkpoints)?.run(options.profile, monitor)
}

/// Names what decides a run's rounding.
fn arithmetic(device: Device, isa: &str) -> String {
    if device == Device::Cpu { isa.into() } else { device.to_string() }
}

/// The usual advice of a smaller batch does not help a run that keeps its settings.
fn advise_on_resuming(error: Error, run: &RunFolder) -> Error {
    let Error::OutOfMemory { needed, available, on_gpu, .. } = error else { return error };
    let cause = format!(
        "it needs at least {} of {}, and {} is available; free some, lower --loaders, or \
         start a new run with --model {} and a smaller batch",
        units::bytes(needed),
        memory_name(on_gpu),
        units::bytes(available),
        shell_word(&run.0)
    );
    Error::file(&run.0, cause)
}

fn check_unchanged(Origin { weights, digest, .. }: &Origin) -> Result<()> {
    match digest {
        Some(then) if *then != files::digest(weights)? => Err(Error::file(
            weights,
            "it has changed since the run began from it; restore it, or start a new run",
        )),
        _ => Ok(()),
    }
}

fn choose_settings(
    options: &TrainOptions,
    setup: &Setup,
    monitor: &mut dyn Monitor,
) -> Result<Settings> {
    let (task, origin) = (&setup.task, setup.origin.as_ref());
    let mut wanted = EngineOptions::default();
    wanted.threads = options.threads;
    let host = Engine::new(wanted)?;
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
    Ok(Settings {
        steps,
        batch_size,
        accumulate: options.accumulate.unwrap_or(1),
        optimizer: task.optimizer(options, origin, steps)?,
        augment: options.augment.unwrap_or(usual.augment),
        seed: options.seed,
        shuffle: !options.no_shuffle,
        precision: options.precision,
        device: options.device,
        threads: host.threads(),
        isa: host.isa().to_string(),
        loaders: options.loaders.unwrap_or(usual.loaders),
        print_freq: options.print_freq.unwrap_or(print_freq(steps)),
        checkpoint_every: options.checkpoint_every,
    })
}

/// About fifty rows of metrics for a short run, at a round interval.
fn print_freq(steps: u64) -> u64 {
    [100, 50, 20, 10, 5, 2].into_iter().find(|freq| steps / freq >= 25).unwrap_or(1)
}

fn plan(
    config: &Config,
    task: &dyn Task,
    checkpoints: &Checkpoints,
    monitor: &mut dyn Monitor,
) -> Result<(Learner, Overview)> {
    let Config { settings, model, origin, .. } = config;
    let epochs =
        settings.steps as f64 / task.len(Split::Train).div_ceil(settings.batch_size) as f64;
    let proposal = Proposal {
        model,
        origin: origin.as_ref(),
        parts: settings.parts(),
        // The training loader keeps its batches while another validates.
        buffers: 2 * (settings.loaders + 1),
        data: format!("{}: {}", config.dataset, task.describe_parts()),
        length: format!(
            "steps {}, epochs {}",
            units::count(settings.steps),
            (epochs * 100.0).round() / 100.0
        ),
    };
    let mut options = settings.learner_options();
    options.engine.tuning = checkpoints.newest().map(|it| it.tuning.clone()).unwrap_or_default();
    let mut learner = model.learner(options)?;
    let overview = proposal.announce(&mut learner, monitor)?;
    Ok((learner, overview))
}

//! Starting a run, and taking one up again.

use std::path::Path;

use shardwise_data::Split;
use shardwise_data::images::Dataset;
use shardwise_runtime::{Engine, EngineOptions};

use super::overview::{Proposal, first_weights};
use super::training::Training;
use crate::error::shell_word;
use crate::images::{DataSource, Purpose, Setup, defaults};
use crate::run::{Checkpoints, Config, Origin, RunFolder, Settings, WritableRun};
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
    let Setup { model, origin, source, dataset } = setup;
    let mut config = Config::new(settings, source, dataset.fingerprint(), origin, model);
    config.check_storable()?;

    let (mut learner, overview) = plan(&config, &dataset, monitor)?;
    first_weights(&mut learner, &config.model, config.origin.as_ref())?;
    if let Some(origin) = &mut config.origin {
        origin.digest = Some(files::digest(&origin.weights)?);
    }
    let run =
        WritableRun::create(options.out.as_deref(), config.model.classifier.architecture.name())?;
    files::write_json(&run.config(), &config)?;
    Training::new(run, config, dataset, learner, overview, Checkpoints::default())?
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

    let settings = &mut config.settings;
    settings.loaders = options.loaders.unwrap_or(settings.loaders);
    settings.checkpoint_every = options.checkpoint_every.or(settings.checkpoint_every);
    if options.dataset.is_some() {
        config.dataset = DataSource::named(options.dataset.as_deref())?;
        config.check_storable()?;
    }
    let dataset = reopen_data(&config, &run, monitor)?;
    let (mut learner, overview) =
        plan(&config, &dataset, monitor).map_err(|it| advise_on_resuming(it, &run))?;
    let (then, now) = (&config.settings.isa, learner.engine().isa().to_string());
    if *then != now {
        let note =
            format!("the run began on {then} and goes on with {now}, which rounds differently");
        monitor.observe(Event::Notice(&note));
    }
    let checkpoints = Checkpoints::load(&run, &mut learner)?;
    if checkpoints.newest().is_none() {
        config.origin.iter().try_for_each(check_unchanged)?;
        first_weights(&mut learner, &config.model, config.origin.as_ref())?;
    }
    files::write_json(&run.config(), &config)?;
    Training::new(run, config, dataset, learner, overview, checkpoints)?
        .run(options.profile, monitor)
}

/// The usual advice of a smaller batch does not help a run that keeps its settings.
fn advise_on_resuming(error: Error, run: &RunFolder) -> Error {
    let Error::OutOfMemory { needed, available, .. } = error else { return error };
    let cause = format!(
        "it needs at least {} of memory, and {} is available; free some, lower --loaders, or \
         start a new run with --model {} and a smaller batch",
        units::bytes(needed),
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
    let Setup { model, origin, dataset, .. } = setup;
    let samples = dataset.len(Split::Train);
    let batch_size = options
        .batch_size
        .unwrap_or_else(|| defaults::batch_size(model.preprocessing.size, samples));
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
    let steps = limits.min().unwrap_or(steps_of(defaults::EPOCHS));

    let weight_scale =
        origin.as_ref().map(|it| defaults::weight_scale(model, &it.weights)).transpose()?;
    let mut wanted = EngineOptions::default();
    wanted.threads = options.threads;
    let engine = Engine::new(wanted)?;
    Ok(Settings {
        steps,
        batch_size,
        optimizer: defaults::optimizer(options, model.classifier.architecture, weight_scale, steps),
        augment: options.augment.unwrap_or(dataset.suggested_augmentation()),
        seed: options.seed,
        shuffle: !options.no_shuffle,
        precision: options.precision,
        threads: engine.threads(),
        isa: engine.isa().to_string(),
        loaders: options.loaders.unwrap_or(defaults::loaders(dataset, engine.threads())),
        print_freq: options.print_freq.unwrap_or(defaults::print_freq(steps)),
        checkpoint_every: options.checkpoint_every,
    })
}

fn reopen_data(config: &Config, run: &RunFolder, monitor: &mut dyn Monitor) -> Result<Dataset> {
    let Config { dataset: source, settings, model, .. } = config;
    let refuse = |cause: &str| Error::file(&run.0, format!("its data, {source}, {cause}"));
    if matches!(source, DataSource::Path(path) if !path.exists()) {
        return Err(refuse("is gone; if it has moved, add --dataset with its new place"));
    }
    let dataset =
        source.open(settings.seed, &model.synthetic(), monitor)?.with_classes(&model.class_names);
    dataset.ok().filter(|dataset| dataset.fingerprint() == config.data_fingerprint).ok_or_else(|| {
        refuse("has changed since the run began; restore it, or start a new run with this one as its --model")
    })
}

fn plan(
    config: &Config,
    dataset: &Dataset,
    monitor: &mut dyn Monitor,
) -> Result<(Learner, Overview)> {
    let Config { settings, model, origin, .. } = config;
    let [train, validation] = [Split::Train, Split::Validation].map(|split| dataset.len(split));
    let epochs = settings.steps as f64 / train.div_ceil(settings.batch_size) as f64;
    let proposal = Proposal {
        model,
        origin: origin.as_ref(),
        batch_size: settings.batch_size,
        // The training loader keeps its batches while another validates.
        buffers: 2 * (settings.loaders + 1),
        data: format!(
            "{}: {} training and {} {} images",
            config.dataset,
            units::count(train as u64),
            units::count(validation as u64),
            if dataset.is_held_out() { "held-out" } else { "validation" },
        ),
        length: format!(
            "steps {}, epochs {}",
            units::count(settings.steps),
            (epochs * 100.0).round() / 100.0
        ),
    };
    let mut learner = model.learner(settings.learner_options())?;
    let overview = proposal.announce(&mut learner, monitor)?;
    Ok((learner, overview))
}

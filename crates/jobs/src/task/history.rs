//! What some weights were trained on, over the whole chain of runs that made them.

use std::path::{Path, PathBuf};

use shardwise_data::Split;
use shardwise_data::unseen::{Divisible, Ledger, Record};

use super::{DataSource, Reader};
use crate::run::folder::CHECKPOINT;
use crate::run::{Config, Origin, RunFolder};
use crate::{Event, Monitor, Result};

/// The run whose folder holds `weights`, if one does.
pub(crate) fn run_of(weights: &Path) -> Option<(RunFolder, Config)> {
    // Either may be a link: the name given, or the file in the run.
    [weights.into()].into_iter().chain(weights.canonicalize()).find_map(|weights: PathBuf| {
        let folder = weights.parent()?;
        let run =
            RunFolder(if folder.ends_with(CHECKPOINT) { folder.parent()? } else { folder }.into());
        Config::read(&run).ok()?.map(|config| (run, config))
    })
}

/// Empty unless the weights are those of a run.
pub(crate) fn of_origin(
    origin: Option<&Origin>,
    nearby: &DataSource,
    monitor: &mut dyn Monitor,
) -> Result<Record> {
    let run = origin.and_then(|it| run_of(&it.weights));
    run.map_or(Ok(Record::default()), |(run, config)| of_run(&run, &config, nearby, monitor))
}

/// A run of version 1 stored no record, so one is made from its data, which may now be `nearby`.
pub(crate) fn of_run(
    run: &RunFolder,
    config: &Config,
    nearby: &DataSource,
    monitor: &mut dyn Monitor,
) -> Result<Record> {
    let mut unrecorded: Vec<(PathBuf, Config)> = Vec::new();
    let (mut next, mut record) = (Some((run.clone(), config.clone())), Record::default());
    while let Some((run, config)) = next.take() {
        let place = run.0.canonicalize().unwrap_or(run.0.clone());
        if run.split().exists() {
            record = Record::open(&run.split())?;
        } else if unrecorded.iter().all(|it| it.0 != place) {
            // A run that took its parent's name is its own origin, and is met only once.
            next = config.origin.as_ref().and_then(|it| run_of(&it.weights));
            unrecorded.push((place, config));
        }
    }
    for (run, config) in unrecorded.iter().rev() {
        record.division = Default::default();
        let doubt = match config.model.rebuild_record(run, config, nearby, &mut record.ledger)? {
            Found::Same => continue,
            Found::Changed => "so all of its data counts as trained on",
            Found::Nothing => "and its data cannot be read, so they cannot be recognised",
        };
        let run = run.display();
        monitor.observe(Event::Notice(&format!("{run} has no record of its samples, {doubt}")));
    }
    Ok(record)
}

/// What is left of a run's data.
pub(crate) enum Found {
    Same,
    Changed,
    Nothing,
}

/// Adds to `ledger` what the run of `config` was trained on, or may have been.
pub(crate) fn rebuild<R: Reader>(
    reader: R,
    config: &Config,
    nearby: &DataSource,
    ledger: &mut Ledger,
) -> Result<Found> {
    let open = |source| reader.open_as_version_1(source, config.settings.seed, &mut ()).ok();
    let places =
        [&config.dataset].into_iter().chain(Some(nearby).filter(|it| **it != config.dataset));
    let mut candidates = places.filter(|_| config.validation.is_none()).filter_map(open);
    if let Some(data) = candidates.find(|it| reader.fingerprint(it) == config.data_fingerprint) {
        data.record(Split::Train, ledger)?;
        return Ok(Found::Same);
    }
    let (reader, seed) = (reader.lenient(), config.settings.seed);
    // Version 1 trained on some files that are a validation part today.
    if config.validation.is_none()
        && let Ok(data) = reader.open_as_version_1(&config.dataset, seed, &mut ())
    {
        data.record(Split::Train, ledger)?;
    }
    let Ok(mut data) = reader.open(&config.dataset, &mut ()) else { return Ok(Found::Nothing) };
    let part = if data.has_validation_part() { Split::Train } else { Split::Validation };
    if part == Split::Validation {
        data.select_for_scoring();
    }
    data.record(part, ledger)?;
    Ok(Found::Changed)
}

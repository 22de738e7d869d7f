//! Decides what a job validates on: never a sample that the weights were trained on.

use std::path::Path;

use serde::{Deserialize, Serialize};
use shardwise_data::Split;
use shardwise_data::spelling::{ALL, DATASET, VAL_FRACTION};
use shardwise_data::unseen::{Divisible, Record, USUAL_FRACTION};

use super::{DataSource, Trained, history};
use crate::run::{Config, RunFolder};
use crate::{Error, Event, Monitor, Result, TrainOptions, units};

/// Opens one kind of data for a model.
pub(crate) trait Reader: Sized {
    type Data: Divisible;
    /// What a part's size counts.
    const UNIT: &str;

    fn open(&self, source: &DataSource, monitor: &mut dyn Monitor) -> Result<Self::Data>;

    /// With the samples and the parts that a run of version 1 with this `seed` had.
    fn open_as_version_1(
        &self,
        source: &DataSource,
        _seed: u64,
        monitor: &mut dyn Monitor,
    ) -> Result<Self::Data> {
        self.open(source, monitor)
    }

    /// What a run on `data` has in its config.
    fn fingerprint(&self, data: &Self::Data) -> String;

    /// The smallest validation part that can be scored.
    fn least(&self) -> usize {
        1
    }

    /// One that also takes classes that the model does not know.
    fn lenient(self) -> Self {
        self
    }
}

/// Where a run's validation samples come from. With neither field, that is the data's own
/// validation part, or else a tenth of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Holdout {
    pub dataset: Option<DataSource>,
    pub fraction: Option<f64>,
}

impl Holdout {
    /// What `options` ask for, or else what the `parent` had on the same data.
    pub fn new(
        options: &TrainOptions,
        source: &DataSource,
        parent: Option<&Config>,
    ) -> Result<Self> {
        let (path, data) = (options.val_dataset.as_deref(), options.val_data.as_ref());
        let own = Self {
            dataset: DataSource::given_to_validate(path, data)?,
            fraction: options.val_fraction,
        };
        let is_open = own.dataset.is_none() && own.fraction.is_none();
        let inherited = parent.filter(|it| is_open && it.dataset == *source);
        Ok(inherited.and_then(|it| it.validation.clone()).unwrap_or(own))
    }

    /// The validation set of its own, if there is one.
    pub fn own_data(&self) -> Result<Option<&DataSource>> {
        match &self.dataset {
            Some(DataSource::Path(path)) if !path.exists() => {
                Err(Error::file(path, "the run's validation set is gone; name its new place"))
            }
            Some(DataSource::Memory(None)) => {
                Err(Error::Usage("the run's validation set was in memory; give it again".into()))
            }
            dataset => Ok(dataset.as_ref()),
        }
    }

    fn attach<R: Reader>(
        &self,
        reader: &R,
        data: &mut R::Data,
        monitor: &mut dyn Monitor,
    ) -> Result<()> {
        let Some(source) = self.own_data()? else { return Ok(()) };
        Ok(data.validate_on(reader.open(source, monitor)?)?)
    }
}

/// Divides the data of a new run.
pub(crate) struct Splitter {
    pub holdout: Holdout,
    /// That of the runs before, until [`divide`](Self::divide) makes it this run's.
    pub record: Record,
}

impl Splitter {
    pub fn divide<R: Reader>(
        &mut self,
        reader: &R,
        data: &mut R::Data,
        monitor: &mut dyn Monitor,
    ) -> Result<()> {
        self.holdout.attach(reader, data, monitor)?;
        let sizes = |data: &R::Data| [Split::Train, Split::Validation].map(|it| data.size(it));
        let (has_part, [train, named]) = (data.has_validation_part(), sizes(data));
        let pool = if has_part { train } else { train + named };
        let is_usable = has_part && (named >= reader.least() || self.holdout.dataset.is_some());
        let fraction = self.holdout.fraction.or((!is_usable).then_some(USUAL_FRACTION));
        let is_continued = !self.record.ledger.is_empty();
        self.record = data.divide(fraction, &self.record)?;

        let ([train, validation], unit) = (sizes(data), R::UNIT);
        let mut note = |text: String| monitor.observe(Event::Notice(&text));
        match (fraction, &self.holdout.dataset) {
            (None, Some(source)) if validation == 0 => {
                let cause = format!("all of its {unit} are trained on; validate on other ones");
                return Err(Error::file(Path::new(&source.to_string()), cause));
            }
            (None, Some(source)) if train == 0 => {
                let cause = format!("it holds all the training {unit} too; validate on other ones");
                return Err(Error::file(Path::new(&source.to_string()), cause));
            }
            (None, _) if validation < named => note(left_out(named - validation, named, unit)),
            (Some(_), _) if self.holdout.fraction.is_some() && train < 2 && validation > train => {
                let cause =
                    format!("{VAL_FRACTION} leaves {train} of the {pool} {unit} to train on");
                return Err(Error::Usage(cause));
            }
            (Some(_), _) if has_part && !is_usable => {
                note(
                    "the data's own validation part is too short to score, and is not used".into(),
                );
            }
            (Some(_), _) if has_part => {
                note(format!("with {VAL_FRACTION}, the data's own validation part is not used"));
            }
            _ => {}
        }
        let wanted = fraction.map_or(0, |it| (pool as f64 * it) as usize);
        if is_continued && validation * 10 < wanted * 9 {
            note(format!(
                "{} {unit} are held out and not {}, as earlier runs have trained on the others",
                units::count(validation as u64),
                units::count(wanted as u64)
            ));
        }
        if let copies @ 1.. = pool - train - fraction.map_or(0, |_| validation) {
            let copies = units::count(copies as u64);
            note(format!("{copies} {unit} repeat the validation part, and are not trained on"));
        }
        Ok(())
    }
}

fn left_out(trained: usize, all: usize, unit: &str) -> String {
    let [trained, all] = [trained, all].map(|it| units::count(it as u64));
    format!(
        "{trained} of the {all} {unit} are trained on or are copies of such, and are not scored"
    )
}

/// The data of a run that has begun, with its parts. `None` if it has changed.
pub(crate) fn reopen<R: Reader>(
    reader: &R,
    run: &RunFolder,
    config: &Config,
    monitor: &mut dyn Monitor,
) -> Result<Option<R::Data>> {
    let data = match &config.validation {
        None => Some(reader.open_as_version_1(&config.dataset, config.settings.seed, monitor)?),
        Some(holdout) => {
            let division = Record::open(&run.split())?.division;
            let mut data = reader.open(&config.dataset, monitor)?;
            holdout.attach(reader, &mut data, monitor)?;
            data.divide_as(&division).then_some(data)
        }
    };
    let mut data = data.filter(|data| reader.fingerprint(data) == config.data_fingerprint);
    if let (Some(data), None) = (&mut data, &config.validation) {
        // Version 1 drew the held-out tenth with no regard for the runs before.
        let earlier = history::of_origin(config.origin.as_ref(), &config.dataset, monitor)?;
        drop_trained::<R>(data, &earlier, true, monitor)?;
    }
    Ok(data)
}

/// `source`, with what `trained` is to be scored on as its validation part: the run's own, or the
/// one that the files name, or else everything. Samples that were trained on are left out, unless
/// `all` are wanted.
pub(crate) fn for_scoring<R: Reader>(
    reader: &R,
    trained: &Trained,
    source: &DataSource,
    all: bool,
    monitor: &mut dyn Monitor,
) -> Result<R::Data> {
    let Some(config) = trained.config.as_ref().filter(|_| !all) else {
        let mut data = reader.open(source, monitor)?;
        data.select_for_scoring();
        return Ok(data);
    };
    let run = RunFolder(trained.name.clone());
    let unless_empty = |data: R::Data| match data.size(Split::Validation) {
        0 => Err(all_trained(source, R::UNIT)),
        _ => Ok(data),
    };
    if config.validation.is_none() {
        let moved = Config { dataset: source.clone(), ..config.clone() };
        let mut notes = Notes::default();
        if let Ok(Some(data)) = reopen(reader, &run, &moved, &mut notes) {
            notes.0.iter().for_each(|note| monitor.observe(Event::Notice(note)));
            return unless_empty(data);
        }
    }

    let record = history::of_run(&run, config, source, monitor)?;
    let mut data = reader.open(source, monitor)?;
    let has_own_set = config.validation.as_ref().is_some_and(|it| it.dataset.is_some());
    if !has_own_set && run.split().exists() && data.divide_as(&record.division) {
        if reader.fingerprint(&data) == config.data_fingerprint {
            return unless_empty(data);
        }
        data = reader.open(source, &mut ())?;
    }
    let is_own = config.dataset == *source && !data.has_validation_part();
    data.select_for_scoring();
    drop_trained::<R>(&mut data, &record, is_own, monitor)?;
    unless_empty(data)
}

/// Holds back what an attempt says, until it is known to count.
#[derive(Default)]
struct Notes(Vec<String>);

impl Monitor for Notes {
    fn observe(&mut self, event: Event<'_>) {
        match event {
            Event::Notice(text) => self.0.push(text.into()),
            Event::Skipped(skipped) => self.0.push(format!("left out {skipped}")),
            _ => {}
        }
    }
}

fn drop_trained<R: Reader>(
    data: &mut R::Data,
    record: &Record,
    is_own: bool,
    monitor: &mut dyn Monitor,
) -> Result<()> {
    let before = data.size(Split::Validation);
    if !record.ledger.is_empty() {
        data.drop_trained(&record.ledger, is_own)?;
    }
    if let trained @ 1.. = before - data.size(Split::Validation) {
        monitor.observe(Event::Notice(&left_out(trained, before, R::UNIT)));
    }
    Ok(())
}

fn all_trained(source: &DataSource, unit: &str) -> Error {
    let cause = format!(
        "the model was trained on all of its {unit}, so no score of them says how it does on new \
         ones; name other data with {DATASET}, or add {ALL} to score these even so"
    );
    Error::file(Path::new(&source.to_string()), cause)
}

//! `config.json`: everything that decides a run's result, with no default left open.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardwise_data::images::Augmentation;
use shardwise_graph::Precision;
use shardwise_nn::Optimizer;
use shardwise_runtime::{Device, Team};

use super::folder::CONFIG;
use super::{Folder, RunFolder, WorkerSettings};
use crate::task::{DataSource, FineTuning, Holdout, Model, Objective, Parts};
use crate::{Error, Keep, LearnerOptions, Result, TrainOptions, files};

/// The version of the whole folder's layout, logs included.
const FORMAT: u64 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Config {
    pub shardwise_format: u64,
    pub settings: Settings,
    pub dataset: DataSource,
    /// Absent in a run that began with version 1, whose seed drew the held-out tenth.
    pub validation: Option<Holdout>,
    /// Tells whether the data is still the same.
    pub data_fingerprint: String,
    /// Absent for fresh weights.
    pub origin: Option<Origin>,
    pub model: Model,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub steps: u64,
    pub batch_size: usize,
    pub accumulate: usize,
    pub optimizer: Optimizer,
    pub augment: Augmentation,
    pub seed: u64,
    pub shuffle: bool,
    #[serde(with = "precision_by_name")]
    pub precision: Precision,
    /// Where the run last computed.
    #[serde(with = "by_name")]
    pub device: Device,
    pub threads: usize,
    pub isa: String,
    pub loaders: usize,
    pub print_freq: u64,
    pub checkpoint_every: Option<u64>,
    pub eval_every: Option<u64>,
    pub patience: Option<u64>,
    #[serde(default = "keep_of_version_1")]
    pub keep: Keep,
    #[serde(flatten)]
    pub fine_tuning: FineTuning,
    #[serde(flatten)]
    pub objective: Objective,
    #[serde(flatten)]
    pub teamwork: WorkerSettings,
}

fn keep_of_version_1() -> Keep {
    Keep::Last
}

/// The weights that a run starts from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// What the user called them.
    pub name: String,
    pub weights: PathBuf,
    /// Whether their last layer is replaced.
    pub new_head: bool,
    /// Tells whether the file is still the same. It is taken when a run starts.
    pub digest: Option<String>,
}

impl Origin {
    pub fn new(name: &Path, weights: &Path) -> Result<Self> {
        let weights = std::path::absolute(weights).map_err(|cause| Error::file(weights, cause))?;
        Ok(Self { name: name.display().to_string(), weights, new_head: false, digest: None })
    }
}

impl Config {
    pub fn new(
        settings: Settings,
        (dataset, holdout): (DataSource, Holdout),
        data_fingerprint: String,
        origin: Option<Origin>,
        model: Model,
    ) -> Self {
        let validation = Some(holdout);
        Self {
            shardwise_format: FORMAT,
            settings,
            dataset,
            validation,
            data_fingerprint,
            origin,
            model,
        }
    }

    /// `None` for a folder with no config, or with that of another program.
    pub fn read(run: &RunFolder) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Header {
            shardwise_format: Option<u64>,
            othello_version: Option<u64>,
        }
        let path = run.config();
        if !path.is_file() {
            return Ok(None);
        }
        let header: Header = files::read_json(&path)?;
        if header.othello_version.is_some() {
            let cause = "it is a run of Othello, which the commands of `shardwise othello` take";
            return Err(Error::file(&run.0, cause));
        }
        let Some(format) = header.shardwise_format else { return Ok(None) };
        if !(1..=FORMAT).contains(&format) {
            return Err(files::other_format(&path, format, FORMAT));
        }
        let config = Self { shardwise_format: FORMAT, ..files::read_json(&path)? };
        config.check().map_err(|cause| Error::file(&path, format!("it is damaged: {cause}")))?;
        Ok(Some(config))
    }

    pub fn write(&self, run: &Folder) -> Result<()> {
        #[derive(Serialize)]
        struct Whole<'a> {
            #[serde(flatten)]
            own: &'a Config,
            #[serde(flatten)]
            foreign: Option<Value>,
        }
        let whole = Whole { own: self, foreign: self.model.foreign_config() };
        run.write(CONFIG, |writer| files::write_json(writer, &whole))
    }

    /// All that decides the result, and that must stay as it is when the run resumes.
    pub fn decisive(&self) -> Value {
        const MAY_CHANGE: &str = "device threads isa loaders checkpoint_every workers transport \
                                    is_on_one_machine strategy is_searched memory";
        let mut settings = json!(self.settings);
        let keys = settings.as_object_mut().expect("it is a struct");
        keys.retain(|key, _| MAY_CHANGE.split(' ').all(|it| it != key));
        json!({ "settings": settings, "model": self.model, "data_fingerprint": self.data_fingerprint })
    }

    /// What all workers must have alike. Each may find the same files in a place of its own.
    pub fn for_comparing(&self) -> Value {
        let Self { settings, data_fingerprint, model, origin, .. } = self;
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "settings": settings,
            "data_fingerprint": data_fingerprint,
            "model": model,
            "digest": origin.as_ref().map(|it| &it.digest),
        })
    }

    /// Refuses paths that JSON cannot hold.
    pub fn check_storable(&self) -> Result<()> {
        let validation = self.validation.iter().flat_map(|it| &it.dataset);
        let data = validation.chain([&self.dataset]).filter_map(|source| match source {
            DataSource::Path(path) => Some(path),
            _ => None,
        });
        let mut paths = data.chain(self.origin.as_ref().map(|it| &it.weights));
        paths.find(|path| path.to_str().is_none()).map_or(Ok(()), |path| {
            Err(Error::file(path, "a run cannot record a path that is not UTF-8; rename it"))
        })
    }

    /// The file may have been edited.
    fn check(&self) -> Result<()> {
        let settings = &self.settings;
        let as_flags = TrainOptions {
            steps: Some(settings.steps),
            batch_size: Some(settings.batch_size),
            accumulate: Some(settings.accumulate),
            threads: Some(settings.threads),
            loaders: Some(settings.loaders),
            print_freq: Some(settings.print_freq),
            checkpoint_every: settings.checkpoint_every,
            eval_every: settings.eval_every,
            patience: settings.patience,
            memory: settings.teamwork.memory,
            lora: settings.fine_tuning.lora.map(|it| it.rank),
            label_smoothing: settings.objective.label_smoothing,
            val_fraction: self.validation.as_ref().and_then(|it| it.fraction),
            ..TrainOptions::default()
        };
        as_flags.check()?;
        settings.objective.check(&self.model)?;
        self.model.check()
    }
}

impl Settings {
    pub fn parts(&self) -> Parts {
        Parts { batch_size: self.batch_size, most: self.accumulate }
    }

    /// The samples that a worker scores together: as many as it trains on together.
    pub fn scoring_batch(&self) -> usize {
        self.parts().size().div_ceil(self.teamwork.workers.max(1))
    }

    pub fn learner_options(&self, team: &Team) -> LearnerOptions {
        let mut options = LearnerOptions::new(self.optimizer, self.steps);
        options.engine.team = team.clone();
        (options.seed, options.precision) = (self.seed, self.precision);
        (options.engine.device, options.engine.threads) = (self.device, Some(self.threads));
        options
    }
}

/// `f32`, `bf16` or `f16`.
pub(crate) fn precision_name(precision: Precision) -> String {
    format!("{precision:?}").to_lowercase()
}

mod precision_by_name {
    use serde::Serializer;
    use shardwise_graph::Precision;

    pub use crate::names::precision as deserialize;

    pub fn serialize<S: Serializer>(precision: &Precision, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&super::precision_name(*precision))
    }
}

pub(super) mod by_name {
    use std::fmt::Display;

    use serde::Serializer;

    pub use crate::names::parsed as deserialize;

    pub fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }
}

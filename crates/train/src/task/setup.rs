//! From the names of a model and a data set to a task.

use std::path::{Path, PathBuf};

use shardwise_nn::{Architecture, Gpt2, PretrainedModel, Tabular};

use super::{DataSource, Model, Task};
use crate::images::{ImageModel, ImageTask};
use crate::run::{Config, Origin, RunFolder, weights};
use crate::tables::TableTask;
use crate::text::{TextModel, TextTask};
use crate::{Error, Event, InferenceOptions, Monitor, Result, TrainOptions};

const TABLE_EXTENSIONS: &[&str] = &["csv", "tsv"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Training,
    /// Only shapes matter, and by default they are those that the model was designed for.
    Timing,
}

pub(crate) struct Setup {
    pub task: Box<dyn Task>,
    pub origin: Option<Origin>,
    pub source: DataSource,
}

impl Setup {
    /// What `--model`, `--init` and `--dataset` name.
    pub fn new(
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let mut source = match (purpose, &options.dataset) {
            (Purpose::Timing, None) => DataSource::Synthetic,
            (_, dataset) => DataSource::named(dataset.as_deref())?,
        };
        let name = options.model.as_deref().unwrap_or(default_model(options));
        let mut origin = options.init.as_deref().map(|it| Origin::new(it, it)).transpose()?;
        let gpt2 = Gpt2::NAMED.iter().find(|(known, _)| name.as_os_str() == *known);
        let tabular = Tabular::ALL.iter().find(|known| name.as_os_str() == known.name());
        let architecture = name.to_string_lossy().parse::<Architecture>();
        let task: Box<dyn Task> = match (architecture, gpt2, tabular) {
            (Ok(architecture), ..) => {
                refuse_target(options)?;
                Box::new(ImageTask::fresh(architecture, &source, options, purpose, monitor)?)
            }
            (.., Some(&tabular)) => Box::new(TableTask::fresh(tabular, &source, options, monitor)?),
            (_, Some(&(_, gpt2)), _) => {
                refuse_target(options)?;
                Box::new(TextTask::fresh(gpt2, &source, options, purpose, monitor)?)
            }
            (Err(unknown), ..) if name.components().count() < 2 && !name.exists() => {
                let others = Gpt2::NAMED.iter().map(|it| it.0);
                let others = others.chain(Tabular::ALL.iter().map(|it| it.name()));
                let others: String = others.flat_map(|name| [", ", name]).collect();
                return Err(Error::Usage(format!(
                    "{unknown}{others}; or name a folder or a Hugging Face id"
                )));
            }
            _ if origin.is_some() => {
                let cause = "--model brings weights of its own; with --init, name an architecture";
                return Err(Error::Usage(cause.into()));
            }
            _ => {
                let trained = Trained::open(name)?;
                if source == DataSource::Embedded {
                    source = trained.own_data()?.unwrap_or(source);
                }
                let unapplied = trained.pretrained.iter().flat_map(|it| it.unapplied_dropout());
                for key in unapplied.filter(|_| purpose == Purpose::Training) {
                    let note = format!("training leaves out the dropout that `{key}` asks for");
                    monitor.observe(Event::Notice(&note));
                }
                let folder = trained.folder().to_owned();
                let Trained { model, weights, .. } = trained;
                let origin = origin.insert(Origin::new(name, &weights)?);
                if model.table().is_none() {
                    refuse_target(options)?;
                }
                match model {
                    Model::Table(model) => {
                        Box::new(TableTask::fine_tuned(model, &source, options, monitor)?)
                    }
                    Model::Images(model) => Box::new(ImageTask::fine_tuned(
                        model, origin, &source, options, purpose, monitor,
                    )?),
                    Model::Text(model) => Box::new(TextTask::fine_tuned(
                        model, &folder, &source, options, purpose, monitor,
                    )?),
                }
            }
        };
        Ok(Self { task, origin, source })
    }

    /// The task of a run that has begun, if its data is still the same.
    pub fn reopen(
        config: &Config,
        run: &RunFolder,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn Task>> {
        let Config { dataset: source, settings, .. } = config;
        let refuse = |cause: &str| Error::file(&run.0, format!("its data, {source}, {cause}"));
        if matches!(source, DataSource::Path(path) if !path.exists()) {
            return Err(refuse("is gone; if it has moved, add --dataset with its new place"));
        }
        let task: Option<Box<dyn Task>> = match config.model.clone() {
            Model::Images(model) => ImageTask::reopen(model, source, settings.seed, monitor)?
                .map(|it| Box::new(it) as _),
            Model::Text(model) => Some(Box::new(TextTask::reopen(model, &run.0, source, monitor)?)),
            Model::Table(model) => {
                Some(Box::new(TableTask::reopen(model, source, settings.seed, monitor)?))
            }
        };
        task.filter(|task| task.fingerprint() == config.data_fingerprint).ok_or_else(|| {
            refuse("has changed since the run began; restore it, or start a new run with this one as its --model")
        })
    }
}

fn default_model(options: &TrainOptions) -> &'static Path {
    let has_target =
        options.column_flag().is_some() && !options.dataset.iter().any(|it| it.is_dir());
    Path::new(if has_target || has_extension(options, TABLE_EXTENSIONS) {
        Tabular::Mlp.name()
    } else if has_extension(options, &["txt", "md", "bin"]) {
        "gpt2-tiny"
    } else {
        Architecture::ConvNet.name()
    })
}

fn has_extension(options: &TrainOptions, among: &[&str]) -> bool {
    let extension = options.dataset.as_deref().and_then(Path::extension).unwrap_or_default();
    among.iter().any(|known| extension.eq_ignore_ascii_case(known))
}

fn refuse_target(options: &TrainOptions) -> Result<()> {
    options.column_flag().map_or(Ok(()), |flag| {
        Err(Error::Usage(format!("{flag} belongs to the models of tables, linear and mlp")))
    })
}

/// A model with weights on disk.
pub(crate) struct Trained {
    /// What the user called it.
    pub name: PathBuf,
    pub model: Model,
    pub weights: PathBuf,
    /// Present for a run, and absent for a checkpoint from elsewhere.
    pub config: Option<Config>,
    /// Present for a checkpoint from elsewhere.
    pub pretrained: Option<PretrainedModel>,
}

impl Trained {
    /// Opens a run's folder, a pretrained model's folder or a Hugging Face id.
    pub fn open(name: &Path) -> Result<Self> {
        let run = RunFolder(name.into());
        if let Some(config) = Config::read(&run)? {
            if !run.weights().exists() && !run.summary().exists() {
                return Err(Error::file(
                    name,
                    "the run has saved no weights yet; go on with --resume",
                ));
            }
            weights::verify(&run)?;
            let (model, weights) = (config.model.clone(), run.weights());
            return Ok(Self {
                name: name.into(),
                model,
                weights,
                config: Some(config),
                pretrained: None,
            });
        }
        let above = RunFolder(name.parent().unwrap_or(name).into());
        if above.checkpoint() == name && Config::read(&above)?.is_some() {
            return Err(Error::file(name, "it is a part of a run; name the run's folder itself"));
        }
        let pretrained = PretrainedModel::open(name)?;
        let (model, weights) = match pretrained.clone() {
            PretrainedModel::Classifier(it) => {
                (Model::Images(ImageModel::of_checkpoint(&it, name)?), it.weights)
            }
            PretrainedModel::Gpt2(it) => {
                (Model::Text(TextModel::of_checkpoint(it.model)), it.weights)
            }
            _ => return Err(Error::file(name, "no command takes this kind of model")),
        };
        model.check().map_err(|cause| Error::file(name, cause))?;
        Ok(Self { name: name.into(), model, weights, config: None, pretrained: Some(pretrained) })
    }

    /// The folder that holds its tokenizer, from the same commit as its weights.
    pub fn folder(&self) -> &Path {
        match &self.pretrained {
            Some(PretrainedModel::Gpt2(pretrained)) => &pretrained.folder,
            _ => &self.name,
        }
    }

    /// The data that it was trained on, if it is a run.
    pub fn own_data(&self) -> Result<Option<DataSource>> {
        match self.config.as_ref().map(|config| &config.dataset) {
            Some(source @ DataSource::Path(path)) if !path.exists() => {
                Err(Error::file(&self.name, format!("its data, {source}, is gone; add --dataset")))
            }
            source => Ok(source.cloned()),
        }
    }

    /// The task of scoring this model on `source`.
    pub fn scoring(
        &self,
        source: &DataSource,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn Task>> {
        Ok(match self.model.clone() {
            Model::Images(model) => {
                ImageTask::check_flags(options.seq_len)?;
                Box::new(ImageTask::scoring(model, self.config.as_ref(), source, monitor)?)
            }
            Model::Text(model) => {
                Box::new(TextTask::scoring(model, self.folder(), source, options.seq_len, monitor)?)
            }
            Model::Table(model) => {
                ImageTask::check_flags(options.seq_len)?;
                Box::new(TableTask::scoring(model, self.config.as_ref(), source, monitor)?)
            }
        })
    }
}

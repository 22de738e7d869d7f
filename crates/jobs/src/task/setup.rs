//! From the names of a model and a data set to a task.

use std::path::{Path, PathBuf};

use shardwise_data::InMemory;
use shardwise_data::spelling::{DATASET, INIT, MODEL, RESUME};
use shardwise_models::{Architecture, Gpt2, PretrainedModel, Tabular};

use super::{DataSource, Holdout, Model, Splitter, Task, history};
use crate::images::{ImageModel, ImageTask};
use crate::run::{Config, Folder, Origin, RunFolder};
use crate::tables::TableTask;
use crate::text::{TextModel, TextTask};
use crate::{Error, Event, InferenceOptions, Monitor, Result, TrainOptions};

const TABLE_EXTENSIONS: &[&str] = &["csv", "tsv"];
const TEXT_EXTENSIONS: &[&str] = &["txt", "md", "bin"];
/// What lies beside a text, as in nanoGPT's folders.
const BESIDE_TEXT: &[&str] = &["py", "pkl", "json", "sh"];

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
    pub splitter: Splitter,
    /// The run that `--model` names.
    pub parent: Option<Config>,
}

/// What a new task is made from.
pub(crate) struct Request<'a> {
    pub source: &'a DataSource,
    pub options: &'a TrainOptions,
    pub purpose: Purpose,
    pub parent: Option<&'a Config>,
    pub splitter: &'a mut Splitter,
    pub monitor: &'a mut dyn Monitor,
}

/// What `--model` names.
enum Start {
    Images(Architecture),
    Table(Tabular),
    Text(Gpt2),
    Trained(Box<Trained>),
}

impl Start {
    fn named(options: &TrainOptions) -> Result<Self> {
        let name = options.model.as_deref().unwrap_or(default_model(options));
        let gpt2 = Gpt2::NAMED.iter().find(|(known, _)| name.as_os_str() == *known);
        let tabular = Tabular::ALL.iter().find(|known| name.as_os_str() == known.name());
        Ok(match (name.to_string_lossy().parse::<Architecture>(), gpt2, tabular) {
            (Ok(architecture), ..) => {
                refuse_target(options).map(|()| Self::Images(architecture))?
            }
            (.., Some(&tabular)) => Self::Table(tabular),
            (_, Some(&(_, gpt2)), _) => refuse_target(options).map(|()| Self::Text(gpt2))?,
            (Err(unknown), ..) if name.components().count() < 2 && !name.exists() => {
                let others = Gpt2::NAMED.iter().map(|it| it.0);
                let others = others.chain(Tabular::ALL.iter().map(|it| it.name()));
                let others: String = others.flat_map(|name| [", ", name]).collect();
                return Err(Error::Usage(format!(
                    "{unknown}{others}; or name a folder or a Hugging Face id"
                )));
            }
            _ if options.init.is_some() => {
                let cause =
                    format!("{MODEL} brings weights of its own; with {INIT}, name an architecture");
                return Err(Error::Usage(cause));
            }
            _ => {
                let trained = Trained::open(name)?;
                if trained.model.table().is_none() {
                    refuse_target(options)?;
                }
                Self::Trained(trained.into())
            }
        })
    }
}

impl Setup {
    /// What `--model`, `--init` and `--dataset` name.
    pub fn new(
        options: &TrainOptions,
        purpose: Purpose,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        let given = DataSource::given(options.dataset.as_deref(), options.data.as_ref())?;
        let mut source = given.unwrap_or(match purpose {
            Purpose::Timing => DataSource::Synthetic,
            Purpose::Training => DataSource::Embedded,
        });
        let start = Start::named(options)?;
        let mut origin = options.init.as_deref().map(|it| Origin::new(it, it)).transpose()?;
        let mut parent = None;
        if let Start::Trained(trained) = &start {
            if source == DataSource::Embedded {
                source = trained.own_data()?.unwrap_or(source);
            }
            origin = Some(Origin::new(&trained.name, &trained.weights)?);
            parent.clone_from(&trained.config);
            let unapplied = trained.pretrained.iter().flat_map(|it| it.unapplied_dropout());
            for key in unapplied.filter(|_| purpose == Purpose::Training) {
                let note = format!("training leaves out the dropout that `{key}` asks for");
                monitor.observe(Event::Notice(&note));
            }
        } else if let Some(Origin { weights: file, .. }) = &origin {
            let run = history::run_of(file)
                .map(|it| it.0)
                .filter(|run| run.weights().canonicalize().ok() == file.canonicalize().ok());
            run.iter().try_for_each(|run| Folder::verify_model(&run.0))?;
        }
        let mut splitter = Splitter { holdout: Holdout::default(), record: Default::default() };
        if purpose == Purpose::Training {
            splitter.holdout = Holdout::new(options, &source, parent.as_ref())?;
            splitter.record = history::of_origin(origin.as_ref(), &source, monitor)?;
        }

        let request = Request {
            source: &source,
            options,
            purpose,
            parent: parent.as_ref(),
            splitter: &mut splitter,
            monitor,
        };
        let task: Box<dyn Task> = match start {
            Start::Images(architecture) => Box::new(ImageTask::fresh(architecture, request)?),
            Start::Table(architecture) => Box::new(TableTask::fresh(architecture, request)?),
            Start::Text(gpt2) => Box::new(TextTask::fresh(gpt2, request)?),
            Start::Trained(trained) => match (trained.model.clone(), origin.as_mut()) {
                (Model::Images(model), origin) => {
                    let origin = origin.expect("trained weights are an origin");
                    Box::new(ImageTask::fine_tuned(model, origin, request)?)
                }
                (Model::Table(model), _) => Box::new(TableTask::fine_tuned(model, request)?),
                (Model::Text(model), _) => {
                    Box::new(TextTask::fine_tuned(model, trained.folder(), request)?)
                }
            },
        };
        Ok(Self { task, origin, source, splitter, parent })
    }

    /// The task of a run that has begun, if its data is still the same.
    pub fn reopen(
        config: &Config,
        run: &RunFolder,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn Task>> {
        let source = &config.dataset;
        let refuse = |cause: &str| Error::file(&run.0, format!("its data, {source}, {cause}"));
        if *source == DataSource::Memory(None) {
            return Err(refuse(&format!("is not kept with a run; give it again as {DATASET}")));
        } else if source.is_gone() {
            return Err(refuse(&format!(
                "is gone; if it has moved, add {DATASET} with its new place"
            )));
        }
        fn boxed(task: impl Task + 'static) -> Box<dyn Task> {
            Box::new(task)
        }
        let task = match config.model.clone() {
            Model::Images(model) => ImageTask::reopen(model, run, config, monitor)?.map(boxed),
            Model::Text(model) => TextTask::reopen(model, run, config, monitor)?.map(boxed),
            Model::Table(model) => TableTask::reopen(model, run, config, monitor)?.map(boxed),
        };
        task.ok_or_else(|| {
            refuse(&format!("has changed since the run began; restore it, or start a new run with this one as its {MODEL}"))
        })
    }
}

fn default_model(options: &TrainOptions) -> &'static Path {
    let has_target =
        options.column_flag().is_some() && !options.dataset.iter().any(|it| it.is_dir());
    let is_table = matches!(options.data, Some(InMemory::Table(_)));
    let is_text = matches!(options.data, Some(InMemory::Tokens(_))) || is_folder_of_text(options);
    Path::new(if is_table || has_target || has_extension(options, TABLE_EXTENSIONS) {
        Tabular::Mlp.name()
    } else if is_text || has_extension(options, TEXT_EXTENSIONS) {
        "gpt2-tiny"
    } else {
        Architecture::ConvNet.name()
    })
}

fn has_extension(options: &TrainOptions, among: &[&str]) -> bool {
    options.dataset.iter().any(|it| ends_in(it, among))
}

fn ends_in(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|known| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(known)))
}

fn is_folder_of_text(options: &TrainOptions) -> bool {
    let entries = options.dataset.iter().flat_map(std::fs::read_dir).flatten().flatten();
    let visible = entries.filter(|it| !it.file_name().as_encoded_bytes().starts_with(b"."));
    let mut files = visible.map(|it| it.path()).filter(|it| !ends_in(it, BESIDE_TEXT)).peekable();
    files.peek().is_some() && files.all(|it| ends_in(&it, TEXT_EXTENSIONS) && it.is_file())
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
                    format!("the run has saved no weights yet; go on with {RESUME}"),
                ));
            }
            Folder::verify_model(name)?;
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
            Some(source) if source.is_gone() => {
                Err(Error::file(&self.name, format!("its data, {source}, is gone; add {DATASET}")))
            }
            source => Ok(source.cloned()),
        }
    }

    /// The data that it was validated on, if it is a run.
    pub fn validation_data(&self) -> Result<Option<DataSource>> {
        let holdout = self.config.as_ref().and_then(|it| it.validation.as_ref());
        match holdout.map(Holdout::own_data).transpose()?.flatten() {
            Some(source) => Ok(Some(source.clone())),
            None => self.own_data(),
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
                Box::new(ImageTask::scoring(model, self, source, options, monitor)?)
            }
            Model::Text(model) => {
                Box::new(TextTask::scoring(model, self, source, options, monitor)?)
            }
            Model::Table(model) => {
                Box::new(TableTask::scoring(model, self, source, options, monitor)?)
            }
        })
    }
}

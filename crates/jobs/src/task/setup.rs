//! From the names of a model and a data set to a task.

use std::path::{Path, PathBuf};

use shardwise_data::images::Augmentation;
use shardwise_data::spelling::{
    AUGMENT, DATASET, IMAGE_SIZE, INIT, MODEL, OptionName, RESUME, SEQ_LEN,
};
use shardwise_models::PretrainedModel;

use super::{DataSource, Holdout, KINDS, Kind, Model, Splitter, TaskData, history};
use crate::run::{Config, Folder, Origin, RunFolder};
use crate::{Error, Event, InferenceOptions, Monitor, Result, TrainOptions};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Training,
    /// Only shapes matter, and by default they are those that the model was designed for.
    Timing,
}

pub(crate) struct Setup {
    pub task: Box<dyn TaskData>,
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
    /// The weights that the run starts from, unless they are fresh.
    pub origin: Option<&'a mut Origin>,
    pub splitter: &'a mut Splitter,
    pub monitor: &'a mut dyn Monitor,
}

impl Request<'_> {
    /// Refuses the flags of other tasks than `kind`.
    pub fn check_flags(&self, kind: &Kind) -> Result<()> {
        let options = self.options;
        let flags = [
            (IMAGE_SIZE, options.image_size.is_some()),
            (AUGMENT, options.augment.is_some_and(|it| it != Augmentation::None)),
            (SEQ_LEN, options.seq_len.is_some()),
        ];
        let given = flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag));
        options.column_flag().into_iter().chain(given).try_for_each(|flag| kind.check_flag(flag))
    }
}

impl Kind {
    fn check_flag(&self, flag: OptionName) -> Result<()> {
        match KINDS.iter().find(|owner| owner.flags.contains(&flag)) {
            Some(owner) if !self.flags.contains(&flag) => Err(Error::Usage(format!(
                "{flag} belongs to models of {}, such as {MODEL:#}{}; those of {} take {}",
                owner.subject,
                (owner.default_model)(),
                self.subject,
                self.flags.iter().map(|it| it.to_string()).collect::<Vec<_>>().join(", ")
            ))),
            _ => Ok(()),
        }
    }
}

/// What `--model` names.
#[derive(Clone, Copy)]
pub(crate) enum Start<'a> {
    /// A built-in model, which starts from fresh weights or from `--init`.
    Named(&'a str),
    Trained(&'a Trained),
}

fn built_in_models() -> Vec<&'static str> {
    let mut names = Vec::new();
    for name in KINDS.iter().flat_map(|kind| (kind.models)()) {
        // Two tasks may train the same model.
        names.extend((!names.contains(&name)).then_some(name));
    }
    names
}

/// The help of `--model`.
#[doc(hidden)]
pub fn model_help() -> String {
    let default = |kind: &&Kind| format!("{} for {}", (kind.default_model)(), kind.subject);
    let mut models = built_in_models();
    models.dedup_by_key(|name| name.split(|it: char| !it.is_alphabetic()).next());
    models.retain(|name| !name.starts_with("tf_"));
    format!(
        "{}, most in other sizes too, which an unknown name lists; or a folder or Hugging Face id \
         (owner/name) to fine-tune [default, by the data: {}]",
        models.join(", "),
        KINDS
            .iter()
            .filter(|kind| !(kind.models)().is_empty())
            .map(default)
            .collect::<Vec<_>>()
            .join(", ")
    )
}

/// The weights that `--model` names, unless it is a built-in model.
fn open_unless_built_in(name: &Path, options: &TrainOptions) -> Result<Option<Trained>> {
    let built_in = built_in_models();
    let cause = if built_in.iter().any(|&known| name.as_os_str() == known) {
        return Ok(None);
    } else if name.components().count() < 2 && !name.exists() {
        format!(
            "there is no model `{}`; the models are {}; or name a folder, or a Hugging Face id with its owner, such as \
             timm/resnet18.a1_in1k",
            name.display(),
            built_in.join(", ")
        )
    } else if options.init.is_some() {
        format!("{MODEL} brings weights of its own; with {INIT}, name an architecture")
    } else {
        return Trained::open(name).map(Some);
    };
    Err(Error::Usage(cause))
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
        let name = options.model.as_deref().unwrap_or_else(|| {
            let kind = KINDS.iter().rfind(|kind| (kind.recognises)(options)).unwrap_or(&KINDS[0]);
            Path::new((kind.default_model)())
        });
        let trained = open_unless_built_in(name, options)?;
        let mut origin = options.init.as_deref().map(|it| Origin::new(it, it)).transpose()?;
        let mut parent = None;
        if let Some(trained) = &trained {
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

        let name = name.to_string_lossy();
        let start = trained.as_ref().map_or(Start::Named(&name), Start::Trained);
        for kind in KINDS.iter().rev() {
            let request = Request {
                source: &source,
                options,
                purpose,
                parent: parent.as_ref(),
                origin: origin.as_mut(),
                splitter: &mut splitter,
                monitor,
            };
            if let Some(task) = (kind.start)(start, request)? {
                return Ok(Self { task, origin, source, splitter, parent });
            }
        }
        Err(Error::Usage(format!("no task trains `{name}` on {source}")))
    }

    /// The task of a run that has begun, if its data is still the same.
    pub fn reopen(
        config: &Config,
        run: &RunFolder,
        monitor: &mut dyn Monitor,
    ) -> Result<Box<dyn TaskData>> {
        let source = &config.dataset;
        let refuse = |cause: &str| Error::file(&run.0, format!("its data, {source}, {cause}"));
        if *source == DataSource::Memory(None) {
            return Err(refuse(&format!("is not kept with a run; give it again as {DATASET}")));
        } else if source.is_gone() {
            return Err(refuse(&format!(
                "is gone; if it has moved, add {DATASET} with its new place"
            )));
        }
        config.model.reopen(run, config, monitor)?.ok_or_else(|| {
            refuse(&format!("has changed since the run began; restore it, or start a new run with this one as its {MODEL}"))
        })
    }
}

/// A model with weights on disk.
#[derive(Clone)]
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
        let model = KINDS.iter().find_map(|it| (it.of_checkpoint)(&pretrained, name).transpose());
        let model =
            model.ok_or_else(|| Error::file(name, "no command takes this kind of model"))??;
        let weights = pretrained.weights().into();
        model.check().map_err(|cause| Error::file(name, cause))?;
        Ok(Self { name: name.into(), model, weights, config: None, pretrained: Some(pretrained) })
    }

    /// Refuses the flags of other tasks than its own.
    pub fn check_flags(&self, options: &InferenceOptions) -> Result<()> {
        options.seq_len.map_or(Ok(()), |_| self.model.kind().check_flag(SEQ_LEN))
    }

    /// Refuses a checkpoint that has yet to get a head, by training on such `data`.
    pub fn check_has_classes(&self, data: &str) -> Result<()> {
        let name = crate::units::shell_word(&self.name);
        let cause = format!(
            "it has not learnt to choose one class; train it first, with {MODEL:#}{name} and {data} as {DATASET}"
        );
        if self.model.class_names().is_empty() {
            Err(Error::file(&self.name, cause))
        } else {
            Ok(())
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
}

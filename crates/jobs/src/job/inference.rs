//! Loading a trained model, and scoring it on a data set.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;
use shardwise_data::Split;
use shardwise_data::spelling::{DATASET, LR, OUT};
use shardwise_nn::{Adaptation, Optimizer, WeightFile};

use super::overview::note_slow_precision;
use crate::memory::Loading;
use crate::run::precision_name;
use crate::task::{
    DataSource, Model, Objective, Target, TaskData, Trained, note_on_size, validate,
};
use crate::team::{agree, check_alike};
use crate::{
    Baseline, ClassScore, Error, InferenceOptions, Learner, LearnerOptions, Monitor, Result, memory,
};

/// A model's score on a data set.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy, or the mean squared error of a standardised target.
    pub loss: f64,
    /// The share of samples that were classified correctly.
    pub accuracy: Option<f64>,
    /// The exponential of the loss, for a model of text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
    /// The root of a regression's mean squared error, in the target's units.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rmse: Option<f64>,
    /// The number of samples that were scored. Of one long text, a sample is a window.
    pub samples: u64,
    /// Whether they are windows.
    #[serde(skip)]
    pub is_of_windows: bool,
    /// The mean of the classes' recalls.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balanced_accuracy: Option<f64>,
    /// How each class did that has samples or was predicted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub per_class: Vec<ClassScore>,
    /// What an answer that ignores the inputs scores on the same samples.
    pub baseline: Baseline,
}

/// Scores `run`, a run's folder or a Hugging Face id, on the validation part of `dataset`.
///
/// With no `dataset` and no [`data`](InferenceOptions::data), that is the run's own. Other data that
/// has no validation part is scored whole.
/// Samples that the run or those before it were trained on are left out.
pub fn evaluate(
    run: impl AsRef<Path>,
    dataset: Option<&Path>,
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<Evaluation> {
    let team = &options.team;
    let Scoring { trained, source, task, mut learner, batch_size } =
        agree(team, Scoring::new(run.as_ref(), dataset, options, monitor))?;
    let model = task.model();
    if team.size() > 1 {
        let (digest, precision) =
            (agree(team, shardwise_run::digest(&trained.weights))?, learner.options().precision);
        check_alike(
            team,
            json!({
                "data_fingerprint": task.fingerprint(),
                "digest": digest,
                "model": model,
                "batch_size": batch_size,
                "precision": precision_name(precision),
            }),
        )?;
    }
    let loaders = task.defaults(None, None, learner.engine().threads()).loaders;
    let score = validate(&*task, &mut learner, [batch_size, loaders], monitor)?;
    let evaluation = match score.and_then(|it| Some((it.tally.loss()?, it))) {
        Some((loss, score)) if loss.is_finite() => Ok(Evaluation {
            loss,
            accuracy: score.tally.accuracy(),
            perplexity: model.tokens_per_sample().map(|_| loss.exp()),
            rmse: model.rmse(loss),
            samples: match model.tokens_per_sample() {
                Some(_) => task.unpacked_len(Split::Validation) as u64,
                None => score.tally.samples,
            },
            is_of_windows: matches!(model.target(), Target::NextToken { is_packed: false, .. }),
            balanced_accuracy: score.balanced_accuracy(),
            per_class: score.per_class(&model),
            baseline: score.baseline(&model),
        }),
        Some(_) => Err(overflowed(&trained)),
        None => Err(Error::file(
            Path::new(&source.to_string()),
            "it has no validation image that can be read",
        )),
    };
    agree(team, evaluation)
}

/// What a trained model is, and where its weights are.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Description {
    /// The architecture's name.
    pub model: &'static str,
    /// What it takes: `images`, `text`, `table` or `sentences`.
    pub kind: &'static str,
    /// A classifier's classes, in the order of its outputs.
    pub classes: Vec<String>,
    /// The safetensors files that hold its weights.
    pub weights: Vec<PathBuf>,
}

/// Describes `run`, a run's folder or a Hugging Face id, and checks that its weights are whole.
pub fn describe(run: impl AsRef<Path>) -> Result<Description> {
    let Trained { model, weights, .. } = Trained::open(run.as_ref())?;
    WeightFile::open(&weights)?;
    let (kind, classes) = (model.kind().name, model.class_names().into());
    Ok(Description { model: model.name(), kind, classes, weights: WeightFile::parts(&weights)? })
}

/// A model that is ready for its data.
struct Scoring {
    trained: Trained,
    source: DataSource,
    task: Box<dyn TaskData>,
    learner: Learner,
    batch_size: usize,
}

impl Scoring {
    fn new(
        run: &Path,
        dataset: Option<&Path>,
        options: &InferenceOptions,
        monitor: &mut dyn Monitor,
    ) -> Result<Self> {
        options.check()?;
        if options.out.is_some() {
            return Err(Error::Usage(format!(
                "{OUT} is for predicting, and scoring writes no file"
            )));
        }
        let trained = Trained::open(run)?;
        let source = match DataSource::given(dataset, options.data.as_ref())? {
            Some(source) => source,
            None => trained.validation_data()?.ok_or_else(|| {
                Error::Usage(format!("this model is not a run with data of its own; add {DATASET}"))
            })?,
        };
        trained.check_flags(options)?;
        let task = trained.model.open_for_scoring(&trained, &source, options, monitor)?;
        let samples = task.len(Split::Validation);
        note_on_size(&*task, monitor);
        let loading = |threads| Loading {
            threads: task.defaults(None, None, threads).loaders,
            decoding_bytes: task.decoding_bytes(),
        };
        let (learner, batch_size) =
            load(&trained, &task.model(), samples, loading, options, monitor)?;
        Ok(Self { trained, source, task, learner, batch_size })
    }
}

/// `model` with the weights of `trained`, and a batch size for `samples` samples that fits in memory.
/// `loading` says how they are loaded for an engine of so many threads.
pub(crate) fn load(
    trained: &Trained,
    model: &Model,
    samples: usize,
    loading: impl FnOnce(usize) -> Loading,
    options: &InferenceOptions,
    monitor: &mut dyn Monitor,
) -> Result<(Learner, usize)> {
    let Trained { weights, config, .. } = trained;
    // The run's own settings give the run's own figures.
    let own = config.as_ref().map(|config| &config.settings);
    let batch_size = options.batch_size.or(own.map(|settings| settings.scoring_batch()));
    let batch_size = batch_size.unwrap_or_else(|| model.usual_batch_size(samples));
    let batch_size = batch_size.min(samples).max(1);
    let mut setting = LearnerOptions::new(Optimizer::sgd(0.0), 0);
    setting.precision =
        options.precision.or(own.map(|settings| settings.precision)).unwrap_or_default();
    (setting.engine.device, setting.engine.threads) = (options.device, options.threads);
    setting.engine.team = options.team.clone();
    setting.adaptation = Adaptation::all_frozen(WeightFile::open(weights)?.matrix_type());

    let mut learner = model.learner(setting, &Objective::default())?;
    let loading = loading(learner.engine().threads());
    let threads = |size: usize| loading.threads.min(samples.div_ceil(size));
    let job = memory::Job {
        model,
        sizes: memory::BatchSizes::up_to(batch_size),
        limit: None,
        saves: false,
        loaders: &|size| Loading { threads: threads(size), ..loading }.bytes(model, size),
        plans: &|learner, size| Ok(memory::Footprint::of(model.scoring_plan(learner, size)?)),
    };
    job.check(&mut learner)?;
    learner.load_weights(weights, None)?;
    note_slow_precision(&learner, monitor);
    Ok((learner, batch_size))
}

pub(crate) fn overflowed(trained: &Trained) -> Error {
    Error::file(
        &trained.weights,
        format!("these weights give results that are not finite; train again with a lower {LR}"),
    )
}

//! The library's jobs. Each takes its options as a dict of keywords.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use shardwise::Device;
use shardwise::jobs::{
    self, Crew, GenerateOptions, InferenceOptions, ProgressDisplay, ResumeOptions, Spelling,
    TrainOptions, WorkerOptions,
};

use crate::data::Given;
use crate::errors::of_job;
use crate::keywords::{Keywords, Plain};
use crate::relay::{self, Callbacks};

#[pyfunction]
pub fn train(
    py: Python<'_>,
    dataset: Option<Given>,
    val_dataset: Option<Given>,
    mut keywords: Keywords,
    callbacks: Callbacks<'_>,
    verbose: bool,
) -> PyResult<Plain> {
    let (workers, mut options): (WorkerOptions, TrainOptions) =
        (keywords.take()?, keywords.take()?);
    keywords.finish()?;
    (options.dataset, options.data) = Given::apart(dataset);
    (options.val_dataset, options.val_data) = Given::apart(val_dataset);
    relay::run(py, &callbacks, move |relay| {
        let crew = Crew::gather(&workers, 1, options.device)?;
        relay.display = (verbose && crew.has_worker_0()).then(ProgressDisplay::default);
        crew.run(relay, move |team, monitor| {
            let mut options = options.clone();
            options.team = team.clone();
            jobs::train(&options, monitor)
        })
    })
}

#[pyfunction]
pub fn resume(
    py: Python<'_>,
    run: PathBuf,
    dataset: Option<Given>,
    val_dataset: Option<Given>,
    mut keywords: Keywords,
    callbacks: Callbacks<'_>,
    verbose: bool,
) -> PyResult<Plain> {
    let (workers, mut options): (WorkerOptions, ResumeOptions) =
        (keywords.take()?, keywords.take()?);
    if let Some(setting) = keywords.first_for::<TrainOptions>() {
        return Err(Spelling::Keywords.during(|| of_job(ResumeOptions::refuse(setting))));
    }
    keywords.finish()?;
    (options.dataset, options.data) = Given::apart(dataset);
    (options.val_dataset, options.val_data) = Given::apart(val_dataset);
    relay::run(py, &callbacks, move |relay| {
        // Where no device is named, the run's own may be a GPU.
        let device = options.device.unwrap_or(Device::Cuda);
        let crew = Crew::gather(&workers, jobs::workers_of(&run).unwrap_or(1), device)?;
        relay.display = (verbose && crew.has_worker_0()).then(ProgressDisplay::default);
        crew.run(relay, move |team, monitor| {
            let mut options = options.clone();
            options.team = team.clone();
            jobs::resume(&run, &options, monitor)
        })
    })
}

#[pyfunction]
pub fn evaluate(
    py: Python<'_>,
    run: PathBuf,
    dataset: Option<Given>,
    mut keywords: Keywords,
) -> PyResult<Plain> {
    let (workers, mut options): (WorkerOptions, InferenceOptions) =
        (keywords.take()?, keywords.take()?);
    keywords.finish()?;
    let path;
    (path, options.data) = Given::apart(dataset);
    relay::run(py, &Callbacks::new(), move |relay| {
        Crew::gather(&workers, 1, options.device)?.run(relay, move |team, monitor| {
            let mut options = options.clone();
            options.team = team.clone();
            jobs::evaluate(&run, path.as_deref(), &options, monitor)
        })
    })
}

#[pyfunction]
pub fn predict(
    py: Python<'_>,
    run: PathBuf,
    inputs: Vec<Given>,
    mut keywords: Keywords,
) -> PyResult<Plain> {
    let options: InferenceOptions = keywords.take()?;
    keywords.finish()?;
    relay::run(py, &Callbacks::new(), move |relay| {
        let all = jobs::predict(run, &inputs, &options, relay)?;
        // A caller pairs the predictions with its inputs, so none may be left out.
        all.failures.into_iter().next().map_or(Ok(all.predictions), Err)
    })
}

#[pyfunction]
pub fn generate(
    py: Python<'_>,
    run: PathBuf,
    prompt: String,
    mut keywords: Keywords,
    callbacks: Callbacks<'_>,
) -> PyResult<Plain> {
    let options: GenerateOptions = keywords.take()?;
    keywords.finish()?;
    relay::run(py, &callbacks, move |relay| jobs::generate(run, &prompt, &options, relay))
}

#[pyfunction]
pub fn export(py: Python<'_>, run: PathBuf, out: PathBuf) -> PyResult<Plain> {
    relay::run(py, &Callbacks::new(), move |relay| jobs::export(run, out, relay))
}

/// What a trained model is. It may have to be downloaded first.
#[pyfunction]
pub fn describe(py: Python<'_>, run: PathBuf) -> PyResult<Plain> {
    let describe = || Spelling::Keywords.during(|| jobs::describe(run).map_err(of_job));
    crate::waiting::interruptibly(py, describe)?.map(Plain::of)
}

/// The columns of a run's table, or `None` for anything else.
#[pyfunction]
pub fn schema_of(run: PathBuf) -> Plain {
    Plain::of(jobs::schema_of(run))
}

/// The whole command line, for `python -m shardwise`. It gives the exit code.
#[pyfunction]
pub fn main(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| shardwise::cli::main(&program, arguments))
}

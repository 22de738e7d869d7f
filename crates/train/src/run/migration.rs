//! Reads the checkpoints of version 1, which one `progress.json` described, with no checksums.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::checkpoint::Checkpoint;
use super::folder::METRICS;
use super::{Checksum, Config, Folder, Progress};
use crate::{Error, Result, files};

pub(super) const PROGRESS: &str = "checkpoint/progress.json";

#[derive(Deserialize)]
struct Entry {
    format: u64,
    #[serde(flatten)]
    progress: Progress,
    /// The length of `metrics.jsonl` at the time.
    metrics_bytes: usize,
    private_files: usize,
    /// The checkpoint before, whose tensors were removed once this one had passed its trial.
    fallback: Option<Box<Entry>>,
}

/// Those of `run`, newest first, each with the error of a damaged one. `None` if it has none of
/// version 1.
pub(super) fn checkpoints(
    run: &Folder,
    config: &Config,
) -> Result<Option<Vec<Result<Checkpoint>>>> {
    if !run.has(PROGRESS) {
        return Ok(None);
    }
    let path = run.path().join(PROGRESS);
    let mut newest: Entry = files::read_json(&path)?;
    if newest.format != 1 {
        return Err(files::other_format(&path, newest.format, 1));
    }
    let older = newest.fallback.take().map(|it| convert(run, config, *it)).filter(Result::is_ok);
    Ok(Some([convert(run, config, newest)].into_iter().chain(older).collect()))
}

fn convert(run: &Folder, config: &Config, entry: Entry) -> Result<Checkpoint> {
    let Entry { progress, metrics_bytes, private_files, .. } = entry;
    let log = if metrics_bytes > 0 { run.read(METRICS)? } else { Vec::new() };
    let metrics =
        log.get(..metrics_bytes).and_then(|it| str::from_utf8(it).ok()).ok_or_else(|| {
            let cause = format!("it has lost some of the {metrics_bytes} bytes that it had");
            Error::file(&run.path().join(METRICS), cause)
        })?;
    let mut checkpoint = Checkpoint {
        progress,
        private_files,
        files: BTreeMap::new(),
        config: config.decisive(),
        metrics: metrics.into(),
    };
    for name in checkpoint.private_tensors().chain([checkpoint.tensors()]) {
        run.weights(&name)?;
        let checksum = Checksum::of(run.file(name.as_ref())?);
        let checksum = checksum.map_err(|cause| Error::file(&run.path().join(&name), cause))?;
        checkpoint.files.insert(name, checksum);
    }
    Ok(checkpoint)
}

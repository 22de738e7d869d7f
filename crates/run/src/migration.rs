//! Reads the checkpoints of version 1, which one `progress.json` described, with no checksums.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::Checkpoint;
use crate::paths::METRICS;
use crate::{Checksum, Folder, LoopState};
use crate::{Error, Result, files};

pub(crate) const PROGRESS: &str = "checkpoint/progress.json";

#[derive(Deserialize)]
struct Entry<P> {
    format: u64,
    #[serde(flatten)]
    progress: P,
    /// The length of `metrics.jsonl` at the time.
    metrics_bytes: usize,
    private_files: usize,
    /// The checkpoint before, whose tensors were removed once this one had passed its trial.
    fallback: Option<Box<Self>>,
}

/// Those of `run`, newest first, each with the error of a damaged one. `None` if it has none of
/// version 1.
pub(crate) fn checkpoints<P: LoopState>(
    run: &Folder,
    config: &Value,
) -> Result<Option<Vec<Result<Checkpoint<P>>>>> {
    if !run.has(PROGRESS) {
        return Ok(None);
    }
    let path = run.path().join(PROGRESS);
    let mut newest: Entry<P> = files::read_json(&path)?;
    if newest.format != 1 {
        return Err(files::other_format(&path, newest.format, 1));
    }
    let older = newest.fallback.take().map(|it| convert(run, config, *it)).filter(Result::is_ok);
    Ok(Some([convert(run, config, newest)].into_iter().chain(older).collect()))
}

fn convert<P: LoopState>(run: &Folder, config: &Value, entry: Entry<P>) -> Result<Checkpoint<P>> {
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
        config: config.clone(),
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

//! Writing a trained model as ONNX.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::Serialize;
use shardwise_nn::WeightFile;
use shardwise_onnx::{Builder, Model, OPSET, ReadWeight, Signature};

use super::summary::{any_path_as_text, path_as_text};
use crate::task::{Exporter, Trained, has_extension};
use crate::{Error, Monitor, Result, files};

/// What [`export`] has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Export {
    /// The ONNX file.
    #[serde(serialize_with = "path_as_text")]
    pub out: PathBuf,
    /// The file beside it that holds the weights, if they are too many for one.
    #[serde(serialize_with = "any_path_as_text")]
    pub external_data: Option<PathBuf>,
    /// The size of both.
    pub bytes: u64,
    /// The architecture's name.
    pub model: &'static str,
    /// The version of ONNX's operators that a runtime needs.
    pub opset: u32,
    /// What the file takes, in order.
    pub inputs: Vec<ExportedTensor>,
    /// What it gives.
    pub outputs: Vec<ExportedTensor>,
}

/// An input or an output of an ONNX file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ExportedTensor {
    /// What a runtime calls it.
    pub name: String,
    /// The type of its elements, as NumPy calls it.
    pub dtype: &'static str,
    /// Its axes.
    pub shape: Vec<ExportedAxis>,
}

/// The size of an axis of an [`ExportedTensor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum ExportedAxis {
    /// Always this.
    Fixed(usize),
    /// Any, by its name: `batch` or `length`.
    Free(&'static str),
}

/// Writes `run`, a run's folder or a Hugging Face id, as the ONNX file `out`, whose name ends in `.onnx`.
///
/// The batch size is free, and so is the length of texts. A model of over 2 GB keeps its weights beside
/// the file, under that name and `.data`. A failure leaves no broken file.
pub fn export(
    run: impl AsRef<Path>,
    out: impl AsRef<Path>,
    monitor: &mut dyn Monitor,
) -> Result<Export> {
    let out = out.as_ref();
    if !has_extension(out, &["onnx"]) {
        let cause = format!("{} is no name for an ONNX file; end it in .onnx", out.display());
        return Err(Error::Usage(cause));
    }
    check_place(out)?;
    let (trained, onnx) = (Trained::open(run.as_ref())?, Builder::default());
    let mut exporter = Exporter::new(&trained, &onnx);
    trained.model.export(&mut exporter, monitor)?;
    let Exporter { metadata, parameters, .. } = exporter;
    let model = onnx.finish(trained.model.name(), metadata);

    let weights = WeightFile::open(&trained.weights)?;
    weights.check(&parameters, None)?;
    let by_name: HashMap<_, _> = parameters.iter().map(|it| (&it.name[..], it)).collect();
    let mut read = |name: &str| {
        let values = match by_name.get(name) {
            _ if monitor.should_stop() => Err(Error::Interrupted),
            Some(parameter) => weights.read(parameter).map_err(Error::from),
            None => Err(Error::file(&trained.name, format!("its state `{name}` is no weight"))),
        };
        values.map_err(io::Error::other)
    };
    let external_data = match model.needs_external_data() {
        true => Some(write_apart(&model, out, &mut read)?),
        false => files::replace(out, |to| model.write(to, &mut read)).map(|()| None)?,
    };

    let size = |path: &Path| Ok(path.metadata().map_err(|cause| Error::file(path, cause))?.len());
    Ok(Export {
        out: out.into(),
        bytes: external_data.as_deref().into_iter().chain([out]).map(size).sum::<Result<_>>()?,
        external_data,
        model: trained.model.name(),
        opset: OPSET,
        inputs: model.inputs.into_iter().map(describe).collect(),
        outputs: model.outputs.into_iter().map(describe).collect(),
    })
}

/// Refuses what cannot become a file, before a download or a long write.
fn check_place(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path).join(".");
    let cause = if !folder.is_dir() {
        "its folder does not exist"
    } else if path.metadata().is_ok_and(|it| !it.is_file()) {
        "it exists, and is not a regular file"
    } else {
        return Ok(());
    };
    Err(Error::write(path, io::Error::other(cause)))
}

/// Writes the graph to `out` and the weights beside it, and says where.
fn write_apart(model: &Model, out: &Path, read: &mut ReadWeight) -> Result<PathBuf> {
    let Some(location) = out.file_name().and_then(|it| Some(format!("{}.data", it.to_str()?)))
    else {
        let cause = "the name of a model of over 2 GB must be UTF-8";
        return Err(Error::write(out, io::Error::other(cause)));
    };
    let data = out.with_file_name(&location);
    check_place(&data)?;
    // Both are drafted before either takes its place.
    files::replace(out, |to| {
        model.write_external(to, &location)?;
        to.flush()?;
        let written = files::replace(&data, |to| {
            model.write_data(to, read)?;
            to.flush()?;
            // An earlier graph must never meet these weights.
            fs::remove_file(out)
                .or_else(|it| if it.kind() == ErrorKind::NotFound { Ok(()) } else { Err(it) })
        });
        written.map_err(io::Error::other)
    })?;
    Ok(data)
}

fn describe(Signature { name, element, shape }: Signature) -> ExportedTensor {
    let axes = shape
        .iter()
        .map(|it| it.size_or_name().map_or_else(ExportedAxis::Free, ExportedAxis::Fixed));
    ExportedTensor { name, dtype: element.name(), shape: axes.collect() }
}

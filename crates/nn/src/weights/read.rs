use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use shardwise_graph::DType;

use super::shard::{Shard, shard_names};
use super::{CheckpointNames, WeightError};
use crate::parameter::is_in_layer;
use crate::{Layout, Parameter};

/// What `DataParallel` and `torch.compile` put before every name of the model that they wrap.
const WRAPPERS: [&str; 4] = ["module._orig_mod.", "_orig_mod.module.", "module.", "_orig_mod."];
/// Elements compared at a time.
const STRETCH: usize = 1 << 16;

/// Safetensors with PyTorch's names and layouts, in one file or in shards, mapped into memory.
#[derive(Debug)]
pub struct WeightFile {
    path: PathBuf,
    shards: Vec<Shard>,
    /// The one of [`WRAPPERS`] that all names start with, or nothing.
    wrapper: &'static str,
}

impl WeightFile {
    /// Opens `path` and checks that it is whole. An `.index.json` file is an index of shards, such as
    /// transformers' `model.safetensors.index.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, WeightError> {
        let path = path.as_ref();
        let files = Self::parts(path)?;
        let shards = files.iter().map(|file| Shard::open(file)).collect::<Result<_, _>>()?;
        Self::of_shards(path, shards)
    }

    /// A file's content, such as that of `include_bytes!`. Messages call it `name`.
    pub fn from_bytes(name: impl AsRef<Path>, bytes: &[u8]) -> Result<Self, WeightError> {
        Self::of_shards(name.as_ref(), vec![Shard::copy_of(name.as_ref(), bytes)?])
    }

    /// A single file that is open already. Messages call it `name`.
    #[doc(hidden)]
    pub fn from_file(name: impl AsRef<Path>, file: &std::fs::File) -> Result<Self, WeightError> {
        Self::of_shards(name.as_ref(), vec![Shard::of_file(name.as_ref(), file)?])
    }

    fn of_shards(path: &Path, shards: Vec<Shard>) -> Result<Self, WeightError> {
        let mut file = Self { path: path.into(), shards, wrapper: "" };
        let (names, mut seen) = (file.names(), HashSet::new());
        if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
            return Err(file.error(format!("`{}` is in two of its shards", name.escape_debug())));
        }
        let wraps = |wrapper: &&str| names.iter().all(|name| name.starts_with(wrapper));
        file.wrapper = WRAPPERS.into_iter().find(wraps).unwrap_or_default();
        Ok(file)
    }

    /// The files that hold the weights of `path`: its shards, or itself.
    pub fn parts(path: &Path) -> Result<Vec<PathBuf>, WeightError> {
        Ok(match path.to_string_lossy().ends_with(".index.json") {
            true => shard_names(path)?.iter().map(|name| path.with_file_name(name)).collect(),
            false => vec![path.into()],
        })
    }

    /// The shape that the file gives the tensor `name`, if it has it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.find_wrapped(name).map(|(_, info)| &info.shape[..])
    }

    /// Checks that the file holds exactly `parameters`, in their shapes. The layer `skipped`, such
    /// as a head that fine-tuning replaces, counts neither in the file nor in the model.
    pub fn check(
        &self,
        parameters: &[Parameter],
        skipped: Option<&str>,
    ) -> Result<(), WeightError> {
        let counts = |name: &str| skipped.is_none_or(|layer| !is_in_layer(name, layer));
        let (mut missing, mut misshapen) = (Vec::new(), Vec::new());
        let known: HashSet<_> = parameters.iter().map(|parameter| &parameter.name[..]).collect();
        let names = parameters.first().map_or(&CheckpointNames::EXACT, |it| it.checkpoint_names);
        let tied = names
            .tied
            .filter(|[embedding, head]| known.contains(embedding) && !known.contains(head));
        for parameter in parameters.iter().filter(|parameter| counts(&parameter.name)) {
            let name = &parameter.name;
            match if tied.is_some() { self.find_tied(name, names) } else { self.find(name, names) }
            {
                Some((_, info)) => misshapen.extend(shape_mismatch(parameter, info)),
                None if is_optional(parameter) => {}
                None => missing.push(format!("`{}`", parameter.name)),
            }
        }
        if let Some([embedding, head]) = tied
            && counts(head)
            && self.has_untied_head(names)
        {
            misshapen
                .push(format!("`{head}` differs from `{embedding}`, to which the model ties it"));
        }
        let held = |name| names.spellings(name).find(|it| self.find_wrapped(it).is_some());
        let used: HashSet<_> = parameters.iter().filter_map(|it| held(&it.name)).collect();
        let is_allowed = |name: &str| {
            used.contains(name) || tied.is_some_and(|[_, head]| name == head) || names.ignores(name)
        };
        let extra: Vec<_> = (self.names().iter())
            .map(|name| (name, &name[self.wrapper.len()..]))
            .filter(|(full, name)| {
                counts(name) && !known.contains(name) && !known.contains(&full[..])
            })
            .filter(|(_, name)| !is_allowed(name))
            .map(|(_, name)| format!("`{}`", name.escape_debug()))
            .collect();

        let faults = [("it lacks ", missing), ("the model has no ", extra), ("", misshapen)];
        let causes: Vec<_> = (faults.iter().filter(|(_, items)| !items.is_empty()))
            .map(|(opening, items)| format!("{opening}{}", first_few(items)))
            .collect();
        if causes.is_empty() {
            return Ok(());
        }
        Err(self.error(format!("it does not fit the model: {}", causes.join("; "))))
    }

    /// Whether `parameter` starts fresh with a new head, because the file has none of it.
    #[doc(hidden)]
    pub fn lacks_below_head(&self, parameter: &Parameter) -> bool {
        let names = parameter.checkpoint_names;
        names.below_head.iter().any(|layer| parameter.is_in(layer))
            && self.find(&parameter.name, names).is_none()
    }

    /// The type that holds its matrices exactly in the least memory: bf16 or f16 if all are, and else f32.
    pub fn matrix_type(&self) -> DType {
        let tensors = self.shards.iter().flat_map(|shard| shard.header.tensors().into_values());
        let matrices = tensors.filter(|it| it.shape.len() == 2 && it.dtype != Dtype::I64);
        let types: Vec<_> = matrices.map(|it| it.dtype).collect();
        match types.first().filter(|&first| types.iter().all(|it| it == first)) {
            Some(Dtype::BF16) => DType::BF16,
            Some(Dtype::F16) => DType::F16,
            _ => DType::F32,
        }
    }

    /// The values of `parameter` as f32, in the graph's layout.
    pub fn read(&self, parameter: &Parameter) -> Result<Vec<f32>, WeightError> {
        let all = 0..parameter.elements();
        Ok(parameter.to_graph_layout(self.read_stored(parameter, &[all])?))
    }

    /// As [`read`](Self::read), but only the elements in `runs`.
    #[doc(hidden)]
    pub fn read_runs(
        &self,
        parameter: &Parameter,
        runs: &[Range<usize>],
    ) -> Result<Vec<f32>, WeightError> {
        if parameter.layout != Layout::Convolution {
            return self.read_stored(parameter, runs);
        }
        let whole = self.read(parameter)?;
        Ok(runs.iter().flat_map(|run| &whole[run.clone()]).copied().collect())
    }

    /// Whether it holds both the embedding that `names` ties and a head with other values.
    #[doc(hidden)]
    pub fn has_untied_head(&self, names: &CheckpointNames) -> bool {
        let Some([Some(embedding), Some(head)]) =
            names.tied.map(|pair| pair.map(|name| self.find(name, names)))
        else {
            return false;
        };
        let elements = head.1.shape.iter().product();
        let differs_from = |start: usize| {
            let run = start..(start + STRETCH).min(elements);
            let runs = std::slice::from_ref(&run);
            floats(embedding, runs) != floats(head, runs)
        };
        embedding.1.shape != head.1.shape || (0..elements).step_by(STRETCH).any(differs_from)
    }

    /// The elements in `runs` of the file's own order.
    fn read_stored(
        &self,
        parameter: &Parameter,
        runs: &[Range<usize>],
    ) -> Result<Vec<f32>, WeightError> {
        let name = &parameter.name;
        let (shard, info) = match self.find_tied(name, parameter.checkpoint_names) {
            Some(found) => found,
            None if is_optional(parameter) => {
                return Ok(vec![0.0; runs.iter().map(Range::len).sum()]);
            }
            None => return Err(self.error(format!("it lacks `{name}`"))),
        };
        let error = |cause: String| WeightError { path: shard.path.clone(), cause };
        if let Some(cause) = shape_mismatch(parameter, info) {
            return Err(error(cause));
        }
        let values = match info.dtype {
            Dtype::I64 if parameter.layout == Layout::Counter => {
                decode((shard, info), runs, |b| i64::from_le_bytes(b) as f32)
            }
            other => floats((shard, info), runs).ok_or_else(|| {
                error(format!("`{name}` is {other:?}; save it as F32, F16, BF16 or F64"))
            })?,
        };
        if values.iter().any(|value| !value.is_finite()) {
            return Err(error(format!(
                "`{name}` holds NaN or an infinity; use an earlier checkpoint"
            )));
        }
        Ok(values)
    }

    fn names(&self) -> Vec<String> {
        self.shards.iter().flat_map(|shard| shard.header.offset_keys()).collect()
    }

    /// As [`find`](Self::find), where a tied head stands in for an embedding that is absent.
    fn find_tied(&self, name: &str, names: &CheckpointNames) -> Option<(&Shard, &TensorInfo)> {
        let tied = names.tied.filter(|[embedding, _]| name == *embedding);
        self.find(name, names).or_else(|| self.find(tied?[1], names))
    }

    fn find(&self, name: &str, names: &CheckpointNames) -> Option<(&Shard, &TensorInfo)> {
        names.spellings(name).find_map(|name| self.find_wrapped(&name))
    }

    fn find_wrapped(&self, name: &str) -> Option<(&Shard, &TensorInfo)> {
        let exactly =
            |name: &str| self.shards.iter().find_map(|it| Some((it, it.header.info(name)?)));
        exactly(name).or_else(|| exactly(&format!("{}{name}", self.wrapper)))
    }

    fn error(&self, cause: String) -> WeightError {
        WeightError { path: self.path.clone(), cause }
    }
}

/// Older checkpoints have no batch counters, and PyTorch loads them too.
fn is_optional(parameter: &Parameter) -> bool {
    parameter.layout == Layout::Counter
}

fn shape_mismatch(parameter: &Parameter, info: &TensorInfo) -> Option<String> {
    let (name, found, wanted) = (&parameter.name, &info.shape, parameter.file_shape());
    (*found != wanted).then(|| format!("`{name}` is {found:?} where the model needs {wanted:?}"))
}

fn first_few(items: &[String]) -> String {
    const SHOWN: usize = 3;
    match items.split_at_checked(SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

/// The elements in `runs`, if the tensor is of a type of float that is read.
fn floats(tensor: (&Shard, &TensorInfo), runs: &[Range<usize>]) -> Option<Vec<f32>> {
    Some(match tensor.1.dtype {
        Dtype::F32 => decode(tensor, runs, f32::from_le_bytes),
        Dtype::F16 => decode(tensor, runs, |b| f16::from_le_bytes(b).to_f32()),
        Dtype::BF16 => decode(tensor, runs, |b| bf16::from_le_bytes(b).to_f32()),
        Dtype::F64 => decode(tensor, runs, |b| f64::from_le_bytes(b) as f32),
        _ => return None,
    })
}

fn decode<const N: usize>(
    (shard, info): (&Shard, &TensorInfo),
    runs: &[Range<usize>],
    convert: impl Fn([u8; N]) -> f32,
) -> Vec<f32> {
    /// The elements between two releases of the file's pages.
    const STRETCH: usize = 1 << 20;
    let mut values = Vec::with_capacity(runs.iter().map(Range::len).sum());
    let (elements, mut released) = (shard.data(info).as_chunks().0, 0);
    for stretch in runs.iter().flat_map(|run| elements[run.clone()].chunks(STRETCH)) {
        values.extend(stretch.iter().map(|&element| convert(element)));
        if values.len() >= released + STRETCH {
            shard.release(info);
            released = values.len();
        }
    }
    shard.release(info);
    values
}

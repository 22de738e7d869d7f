use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::{VERSION, VERSION_KEY, WeightError};
use crate::parameter::is_in_layer;
use crate::{Layout, Parameter};

/// The bytes that hold the length of a file's header.
const LENGTH_BYTES: usize = 8;
/// What `DataParallel` and `torch.compile` put before every name of the model that they wrap.
const WRAPPERS: [&str; 4] = ["module._orig_mod.", "_orig_mod.module.", "module.", "_orig_mod."];
/// transformers saves GPT-2 with this before every name, or without.
const GPT2_BASE: &str = "transformer.";
/// What files of GPT-2 may hold besides its weights: masks, and a copy of the tied embedding.
const GPT2_LEFTOVERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", "lm_head.weight"];

/// A safetensors file with PyTorch's names and layouts, mapped into memory.
#[derive(Debug)]
pub struct WeightFile {
    path: PathBuf,
    bytes: Mmap,
    data_start: usize,
    header: Metadata,
    /// The one of [`WRAPPERS`] that all names start with, or nothing.
    wrapper: &'static str,
}

impl WeightFile {
    /// Opens `path` and checks that it is whole.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, WeightError> {
        let path = path.as_ref();
        let error = |cause: String| WeightError { path: path.into(), cause };
        let bytes = map(path).map_err(|cause| error(cause.to_string()))?;
        let (length, header) =
            SafeTensors::read_metadata(&bytes).map_err(|cause| error(diagnose(&bytes, &cause)))?;
        let version = header.metadata().as_ref().and_then(|entries| entries.get(VERSION_KEY));
        if let Some(version) = version.filter(|text| !text.parse().is_ok_and(|v: u32| v <= VERSION))
        {
            return Err(error(format!(
                "it has format version {version:?}, and this shardwise reads up to {VERSION}; \
                 update shardwise"
            )));
        }
        let names = header.offset_keys();
        let wraps = |wrapper: &&str| names.iter().all(|name| name.starts_with(wrapper));
        let wrapper = WRAPPERS.into_iter().find(wraps).unwrap_or_default();
        Ok(Self { path: path.into(), bytes, data_start: LENGTH_BYTES + length, header, wrapper })
    }

    /// The shape that the file gives the tensor `name`, if it has it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.info(name).map(|info| &info.shape[..])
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
        for parameter in parameters.iter().filter(|parameter| counts(&parameter.name)) {
            match self.info(&parameter.name) {
                Some(info) => misshapen.extend(shape_mismatch(parameter, info)),
                None if is_optional(parameter) => {}
                None => missing.push(format!("`{}`", parameter.name)),
            }
        }
        let known: HashSet<_> = parameters.iter().map(|parameter| &parameter.name[..]).collect();
        let is_gpt2 = known.contains("transformer.wte.weight");
        let suits_gpt2 = |name: &str| {
            known.contains(&format!("{GPT2_BASE}{name}")[..])
                || GPT2_LEFTOVERS.iter().any(|leftover| name.ends_with(leftover))
        };
        let extra: Vec<_> = (self.header.offset_keys().iter())
            .map(|name| (name, &name[self.wrapper.len()..]))
            .filter(|(full, name)| {
                counts(name) && !known.contains(name) && !known.contains(&full[..])
            })
            .filter(|(_, name)| !(is_gpt2 && suits_gpt2(name)))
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

    /// The values of `parameter` as f32, in the graph's layout.
    pub fn read(&self, parameter: &Parameter) -> Result<Vec<f32>, WeightError> {
        let name = &parameter.name;
        let info = match self.info(name) {
            Some(info) => info,
            None if is_optional(parameter) => return Ok(vec![0.0; parameter.elements()]),
            None => return Err(self.error(format!("it lacks `{name}`"))),
        };
        if let Some(cause) = shape_mismatch(parameter, info) {
            return Err(self.error(cause));
        }
        let bytes = &self.bytes[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        let values = match info.dtype {
            Dtype::F32 => decode(bytes, f32::from_le_bytes),
            Dtype::F16 => decode(bytes, |b| f16::from_le_bytes(b).to_f32()),
            Dtype::BF16 => decode(bytes, |b| bf16::from_le_bytes(b).to_f32()),
            Dtype::F64 => decode(bytes, |b| f64::from_le_bytes(b) as f32),
            Dtype::I64 if parameter.layout == Layout::Counter => {
                decode(bytes, |b| i64::from_le_bytes(b) as f32)
            }
            other => {
                let cause = format!("`{name}` is {other:?}; save it as F32, F16, BF16 or F64");
                return Err(self.error(cause));
            }
        };
        if values.iter().any(|value| !value.is_finite()) {
            return Err(
                self.error(format!("`{name}` holds NaN or an infinity; use an earlier checkpoint"))
            );
        }
        Ok(parameter.to_graph_layout(values))
    }

    fn info(&self, name: &str) -> Option<&TensorInfo> {
        let find = |name: &str| {
            self.header.info(name).or_else(|| self.header.info(&format!("{}{name}", self.wrapper)))
        };
        find(name).or_else(|| find(name.strip_prefix(GPT2_BASE)?))
    }

    fn error(&self, cause: String) -> WeightError {
        WeightError { path: self.path.clone(), cause }
    }
}

fn map(path: &Path) -> std::io::Result<Mmap> {
    // Asked first, because opening a pipe would wait for its writer.
    if !fs::metadata(path)?.is_file() {
        return Err(std::io::Error::other("it is not a file; name the .safetensors file itself"));
    }
    // SAFETY: the bytes must not change while they are mapped. shardwise and the Hugging Face
    // cache replace a weight file by renaming another over it, which leaves a mapping intact.
    unsafe { Mmap::map(&File::open(path)?) }
}

/// Says in a user's terms why `bytes` are no safetensors file.
fn diagnose(bytes: &[u8], error: &SafeTensorError) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    let size = bytes.len();
    match error {
        _ if size == 0 => "the file is empty".into(),
        _ if bytes.starts_with(b"PK\x03\x04") => {
            "it is a zip archive, as `torch.save` writes; convert it with \
             `safetensors.torch.save_file`"
                .into()
        }
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the weights with `git lfs pull`".into()
        }
        HeaderTooSmall | InvalidHeaderLength => {
            format!("it is truncated: it ends within its header, after {size} bytes")
        }
        MetadataIncompleteBuffer => match promised_size(bytes) {
            Some(whole) if whole > size => {
                format!("it is truncated: it has {size} of {whole} bytes")
            }
            _ => "it has stray bytes after its last tensor".into(),
        },
        _ => format!("it is not a safetensors file, or is damaged ({error})"),
    }
}

fn promised_size(bytes: &[u8]) -> Option<usize> {
    let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
    let text = rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
    let header: Metadata = serde_json::from_slice(text).ok()?;
    header.data_len().checked_add(LENGTH_BYTES + text.len())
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

fn decode<const N: usize>(bytes: &[u8], convert: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&element| convert(element)).collect()
}

//! What goes into a run and what comes out.

use std::fmt;

use shardwise_cuda::Replay;
use shardwise_graph::{DType, IndexCheck};

use crate::EngineError;
use crate::on_cpu::Kernels;

/// The values of one input, in row-major order.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Input<'a> {
    /// For [`Graph::input`](shardwise_graph::Graph::input).
    F32(&'a [f32]),
    /// For [`Graph::integer_input`](shardwise_graph::Graph::integer_input).
    I32(&'a [i32]),
    /// For [`Graph::boolean_input`](shardwise_graph::Graph::boolean_input).
    Bool(&'a [bool]),
    /// The real numbers that were last sent through an upload of the same engine.
    Uploaded(&'a Upload),
}

/// Sends a large input to a GPU ahead of its run, from [`Engine::upload`](crate::Engine::upload).
///
/// Start a run, send the next batch, and only then read the outputs: the batch travels while the
/// GPU works.
#[derive(Debug)]
pub struct Upload(pub(crate) shardwise_cuda::Upload);

impl Upload {
    /// Starts sending `values`, in place of the earlier ones. A run that has started keeps those.
    pub fn send(&mut self, values: &[f32]) -> Result<(), EngineError> {
        Ok(self.0.send(bytemuck::cast_slice(values))?)
    }
}

impl<'a> Input<'a> {
    /// The values, unless they are on a GPU.
    pub(crate) fn bytes(self) -> Option<&'a [u8]> {
        match self {
            Self::F32(values) => Some(bytemuck::cast_slice(values)),
            Self::I32(values) => Some(bytemuck::cast_slice(values)),
            Self::Bool(values) => Some(bytemuck::cast_slice(values)),
            Self::Uploaded(_) => None,
        }
    }

    fn check(self, wanted: &shardwise_plan::Input) -> Result<(), String> {
        let ty = &wanted.slot.ty;
        let given = match (self, ty.dtype) {
            (Self::F32(values), DType::F32) => values.len(),
            (Self::I32(values), DType::I32) => values.len(),
            (Self::Bool(values), DType::Bool) => values.len(),
            (Self::Uploaded(upload), DType::F32) => upload.0.bytes() / size_of::<f32>(),
            (Self::I32(_), _) => return Err(format!("it is {ty}, but i32 values were given")),
            (Self::Bool(_), _) => return Err(format!("it is {ty}, but booleans were given")),
            _ => return Err(format!("it is {ty}, but f32 values were given")),
        };
        if given != ty.elements() {
            return Err(format!("{ty} takes {} values, but {given} were given", ty.elements()));
        }
        if let (Self::I32(labels), Some(classes)) = (self, wanted.classes)
            && let Some(at) =
                labels.iter().position(|&label| label < 0 || label as usize >= classes)
        {
            return Err(format!("label {} at position {at} is outside 0..{classes}", labels[at]));
        }
        Ok(())
    }
}

/// Refuses `inputs` unless they name each of `wanted` once, with values that suit it.
pub(crate) fn check_inputs(
    wanted: &[shardwise_plan::Input],
    ignored: &[String],
    inputs: &[(&str, Input<'_>)],
) -> Result<(), EngineError> {
    let refuse = |name: &str, cause: String| EngineError::Input { name: name.into(), cause };
    let known = || wanted.iter().map(|input| &input.name).chain(ignored);
    if let Some((name, _)) = inputs.iter().find(|(name, _)| known().all(|it| it != name)) {
        let known: Vec<_> = known().collect();
        return Err(refuse(name, format!("the graph has no such input, only {known:?}")));
    }
    for input in wanted {
        let mut given = inputs.iter().filter(|(name, _)| *name == input.name);
        let checked = match (given.next(), given.next()) {
            (Some((_, values)), None) => values.check(input),
            (Some(_), Some(_)) => Err("it was given twice".into()),
            (None, _) => Err("it was not given".into()),
        };
        checked.map_err(|cause| refuse(&input.name, cause))?;
    }
    Ok(())
}

/// Refuses a run in which an index that the graph has computed was out of range. `report` is its output
/// [`IndexCheck::OUTPUT`].
pub(crate) fn check_indices(checks: &[IndexCheck], report: &[f32]) -> Result<(), EngineError> {
    let mut reports = checks.iter().zip(report.chunks(2));
    let Some((IndexCheck { user, layer, limit }, report)) = reports.find(|it| it.1[1] != 0.0)
    else {
        return Ok(());
    };
    let (op, layer, index) = (user.to_string(), layer.to_string(), report[0] as i32);
    Err(EngineError::Index { op, layer, index, limit: *limit })
}

/// The input `name` among those that [`check_inputs`] has passed.
pub(crate) fn given<'a>(inputs: &[(&str, Input<'a>)], name: &str) -> Input<'a> {
    inputs.iter().find(|(given, _)| *given == name).expect("the inputs were checked").1
}

/// The results of a run. They last until the engine or the plan is used again.
pub struct Outputs<'a> {
    pub(crate) layout: &'a shardwise_plan::Plan,
    pub(crate) results: Results<'a>,
}

pub(crate) enum Results<'a> {
    Cpu(&'a Kernels),
    Cuda(&'a Replay),
}

impl<'a> Outputs<'a> {
    /// The values of the output `name`, in row-major order. On a GPU this waits for the run.
    pub fn get(&self, name: &str) -> Result<&'a [f32], EngineError> {
        let outputs = &self.layout.outputs;
        let Some(index) = outputs.iter().position(|(known, _)| known == name) else {
            let known = outputs.iter().map(|(known, _)| known.clone());
            let known = known.filter(|known| known != IndexCheck::OUTPUT).collect();
            return Err(EngineError::Output { name: name.into(), known });
        };
        let slot = &outputs[index].1;
        Ok(match self.results {
            // SAFETY: an output is dense f32 in memory of the engine or the plan. Both are borrowed
            // for 'a, so it is neither freed nor written.
            Results::Cpu(kernels) => unsafe {
                let first = kernels.address(self.layout, slot).cast();
                std::slice::from_raw_parts(first, slot.ty.elements())
            },
            Results::Cuda(replay) => replay.output(index)?,
        })
    }
}

impl fmt::Debug for Outputs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.layout.outputs.iter().map(|(name, _)| name)).finish()
    }
}

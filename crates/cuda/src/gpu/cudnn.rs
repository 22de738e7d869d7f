//! Convolutions through cuDNN's graph interface.

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use cudarc::cudnn::sys::{cudnnConvolutionMode_t, cudnnDataType_t, cudnnHandle_t};
use shardwise_graph::DType;
use shardwise_graph::ops::{Pass, Window};

use super::choose::{Chooser, Proposals};
use super::descriptor::Descriptor;
use super::libraries::Part;
use super::libraries::cudnn::*;
use super::status::{call, get};
use super::stream::Stream;
use crate::launch::{Addresses, Convolution, Tensor};
use crate::{CudaError, Result};

/// The ids of `x`, the filter and `y`.
const IDS: [usize; 3] = [1, 2, 3];

pub(super) struct Cudnn {
    handle: cudnnHandle_t,
}

pub(super) struct ConvolutionCall {
    plan: Arc<Descriptor>,
    pointers: Arc<Descriptor>,
}

/// The execution plans that were chosen for one schedule, by the description of their call.
pub(super) type Chosen = HashMap<String, Arc<Descriptor>>;

struct Heuristics<'a> {
    cudnn: &'a Cudnn,
    convolution: &'a Convolution,
    pointers: &'a Descriptor,
    configurations: Vec<Arc<Descriptor>>,
    /// Whether methods that round more than direct sums do are left out.
    is_strict: bool,
}

impl Cudnn {
    pub fn new() -> Result<Self> {
        // SAFETY: the library is loaded, and a context is current.
        Ok(Self { handle: unsafe { get!(cudnnCreate()) }? })
    }

    /// # Safety
    /// The convolution's memory is alive at `addresses`, and its result may be overwritten.
    pub unsafe fn prepare(
        &self,
        convolution: &Convolution,
        addresses: &Addresses,
        chooser: &mut Chooser,
        chosen: &mut Chosen,
    ) -> Result<ConvolutionCall> {
        let (pointers, call) = (pointers(convolution, addresses)?, describe(convolution)?);
        let plan = match chosen.get(&call) {
            Some(plan) => plan.clone(),
            None => {
                let configurations = self.propose(convolution)?;
                let flops =
                    2.0 * convolution.y.rows() as f64 * convolution.filter.elements() as f64;
                let mut heuristics = Heuristics {
                    cudnn: self,
                    convolution,
                    pointers: &pointers,
                    configurations,
                    is_strict: true,
                };
                let plan = chooser.choose(&call, flops, &heuristics).or_else(|_| {
                    heuristics.is_strict = false;
                    chooser.choose(&format!("{call}, by any method"), flops, &heuristics)
                })?;
                chosen.entry(call).or_insert(plan).clone()
            }
        };
        Ok(ConvolutionCall { plan, pointers })
    }

    /// # Safety
    /// The memory that `call` was prepared for is alive until `stream` has been waited for.
    pub unsafe fn queue(&self, call: &ConvolutionCall, stream: &Stream) -> Result<()> {
        // SAFETY: the plan was built for the tensors that the pointers name, which outlive the
        // queued work.
        unsafe { self.execute(&call.plan, &call.pointers, stream) }
    }

    /// Points the handle at `stream`, which must not be capturing yet.
    pub fn follow(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the handle is never destroyed, and `stream` owns a live stream.
        unsafe { call!(cudnnSetStream(self.handle, stream.raw().cast())) }
    }

    unsafe fn execute(
        &self,
        plan: &Descriptor,
        pointers: &Descriptor,
        stream: &Stream,
    ) -> Result<()> {
        self.follow(stream)?;
        // SAFETY: both descriptors are finished, and the tensors and the workspace that `pointers`
        // names outlive the queued work.
        unsafe { call!(cudnnBackendExecute(self.handle, plan.raw(), pointers.raw())) }
    }

    /// The engines' configurations that the heuristics favour, and then those that always work.
    fn propose(&self, convolution: &Convolution) -> Result<Vec<Arc<Descriptor>>> {
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .part(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operation(convolution)?)?;
        // SAFETY: `CUDNN_TYPE_HANDLE` stands for a `cudnnHandle_t`.
        let graph = unsafe {
            graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &[self.handle])
        };
        let graph = graph?.finish()?;
        // SAFETY: `CUDNN_TYPE_HEUR_MODE` stands for the enum of `mode`, and an empty list only asks
        // for the count.
        let ask = |mode| unsafe {
            let answer = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
                .part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph)?
                .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &[mode])?
                .finish()?;
            let results = CUDNN_ATTR_ENGINEHEUR_RESULTS;
            match answer.get::<usize>(results, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut [])? {
                0 => Ok(Vec::new()),
                count => answer.get_parts(results, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count),
            }
        };
        match [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK].map(ask) {
            [Err(cause), Err(_)] => Err(cause),
            answers => Ok(answers.into_iter().flatten().flatten().collect()),
        }
    }
}

impl Proposals for Heuristics<'_> {
    type Algorithm = Arc<Descriptor>;

    fn count(&self) -> usize {
        self.configurations.len()
    }

    fn build(&self, rank: usize) -> Result<Self::Algorithm> {
        let configuration = &self.configurations[rank];
        let refuse = |cause: &str| Err(CudaError::Unsupported(cause.into()));
        if !is_exact_enough(configuration, self.convolution.x.dtype, self.is_strict)? {
            return refuse("an engine is not exact enough");
        }
        // SAFETY: `CUDNN_TYPE_HANDLE` stands for a `cudnnHandle_t`, and `CUDNN_TYPE_INT64` for an
        // i64.
        unsafe {
            let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &[self.cudnn.handle])?
                .part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration)?
                .finish()?;
            let mut needed = [0i64];
            plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, &mut needed)?;
            match needed[0] as usize <= self.convolution.workspace.bytes {
                true => Ok(plan),
                false => refuse("an engine needs too large a workspace"),
            }
        }
    }

    fn queue(&self, plan: &Self::Algorithm, stream: &Stream) -> Result<()> {
        // SAFETY: only `prepare` makes a `Heuristics`, so the convolution's memory is alive and its
        // result may be overwritten.
        unsafe { self.cudnn.execute(plan, self.pointers, stream) }
    }
}

/// Whether an engine gives the same bytes every time, and multiplies in the operands' own type.
fn is_exact_enough(configuration: &Arc<Descriptor>, dtype: DType, is_strict: bool) -> Result<bool> {
    let is_f32 = dtype == DType::F32;
    let refused = [
        (CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, true),
        (CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, true),
        // In f32, tensor cores mean TF32.
        (CUDNN_NUMERICAL_NOTE_TENSOR_CORE, is_f32),
        (CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, is_strict),
        (CUDNN_NUMERICAL_NOTE_FFT, is_strict),
        (CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13, is_strict),
        (CUDNN_NUMERICAL_NOTE_WINOGRAD, is_strict && !is_f32),
    ];
    let engines =
        configuration.get_parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?;
    // Read as numbers, as a newer library may have more notes.
    let mut notes = [u32::MAX; 32];
    for engine in engines {
        // SAFETY: a note is a C enum.
        unsafe {
            engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, &mut notes)
        }?;
    }
    Ok(refused.into_iter().all(|(note, applies)| !(applies && notes.contains(&(note as u32)))))
}

fn operation(convolution: &Convolution) -> Result<Arc<Descriptor>> {
    let Convolution {
        pass,
        window: Window { stride, dilation, padding: [padding, _], .. },
        x,
        filter,
        y,
        ..
    } = convolution;
    // The attributes that take `x`, the filter, `y`, the window, alpha and beta.
    let (kind, names) = match pass {
        Pass::Forward => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
            ],
        ),
        Pass::InputGradient { .. } => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA,
            ],
        ),
        Pass::WeightGradient => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
    };
    let (sums, mode) =
        (cudnnDataType_t::CUDNN_DATA_FLOAT, cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION);
    // SAFETY: `sums` and `mode` are the enums that their tags stand for, and the factors are f32.
    unsafe {
        let window = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
            .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[sums])?
            .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &[mode])?
            .integers(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[2])?
            .integers(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding)?
            .integers(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding)?
            .integers(CUDNN_ATTR_CONVOLUTION_DILATIONS, dilation)?
            .integers(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, stride)?
            .finish()?;
        Descriptor::new(kind)?
            .part(names[0], &tensor(x, IDS[0])?)?
            .part(names[1], &tensor(filter, IDS[1])?)?
            .part(names[2], &tensor(y, IDS[2])?)?
            .part(names[3], &window)?
            .set(names[4], CUDNN_TYPE_FLOAT, &[1f32])?
            .set(names[5], CUDNN_TYPE_FLOAT, &[0f32])?
            .finish()
    }
}

fn tensor(tensor: &Tensor, id: usize) -> Result<Arc<Descriptor>> {
    let dtype = match tensor.dtype {
        DType::BF16 => cudnnDataType_t::CUDNN_DATA_BFLOAT16,
        DType::F16 => cudnnDataType_t::CUDNN_DATA_HALF,
        _ => cudnnDataType_t::CUDNN_DATA_FLOAT,
    };
    // cuDNN names the channels second, wherever they lie.
    let reordered = |axes: &[usize]| [axes[0], axes[3], axes[1], axes[2]];
    let descriptor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?;
    // SAFETY: `CUDNN_TYPE_DATA_TYPE` stands for a `cudnnDataType_t`.
    unsafe { descriptor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[dtype]) }?
        .integers(CUDNN_ATTR_TENSOR_DIMENSIONS, &reordered(&tensor.shape))?
        .integers(CUDNN_ATTR_TENSOR_STRIDES, &reordered(&tensor.strides()))?
        .integers(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id])?
        .integers(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[16])?
        .finish()
}

fn pointers(convolution: &Convolution, addresses: &Addresses) -> Result<Arc<Descriptor>> {
    let Convolution { x, filter, y, workspace, .. } = convolution;
    let tensors = [x, filter, y].map(|tensor| addresses.of(&tensor.region()));
    // SAFETY: an address has the size of a pointer.
    unsafe {
        Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, &tensors)?
            .integers(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &IDS)?
            .set(
                CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                CUDNN_TYPE_VOID_PTR,
                &[addresses.of(workspace)],
            )?
            .finish()
    }
}

fn describe(convolution: &Convolution) -> Result<String> {
    let Convolution {
        pass,
        window: Window { stride, dilation, padding: [padding, _], .. },
        x,
        filter,
        workspace,
        ..
    } = convolution;
    let pass = match pass {
        Pass::Forward => "forward",
        Pass::InputGradient { .. } => "input gradient",
        Pass::WeightGradient => "weight gradient",
    };
    // Runs store their choices under this text, so a plain window's must not change.
    let dilated =
        if *dilation == [1; 2] { String::new() } else { format!(" dilated {dilation:?}") };
    Ok(format!(
        "cuDNN {}, {pass} of {}{:?} * {:?}{dilated} by {stride:?} with {padding:?} in {}",
        Part::Cudnn.load()?.release,
        x.element(),
        x.shape,
        filter.shape,
        workspace.bytes,
    ))
}

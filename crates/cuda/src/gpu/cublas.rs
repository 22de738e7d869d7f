//! Matrix products through cuBLASLt.
//!
//! Its matrices are column-major, so each of ours is its transpose there: it computes `bᵀ · aᵀ`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::zeroed;
use std::ptr::from_ref;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtEpilogue_t, cublasLtHandle_t, cublasLtMatmulAlgo_t,
    cublasLtMatmulDesc_t, cublasLtMatmulHeuristicResult_t, cublasLtMatrixLayout_t,
    cublasLtReductionScheme_t, cublasStatus_t, cudaDataType_t,
};
use shardwise_graph::DType;

use super::choose::{Chooser, Proposals};
use super::libraries::Part;
use super::libraries::cublaslt::*;
use super::status::{Owned, call, get};
use super::stream::Stream;
use crate::Result;
use crate::launch::{Addresses, Product, Tensor};

const MAX_PROPOSALS: usize = 8;

/// Sets an attribute to a value of the type that cuBLASLt documents for it.
macro_rules! set {
    ($function:ident($object:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        call!($function($object.raw, $attribute, from_ref(&value).cast(), size_of_val(&value)))
    }};
}

pub(super) struct Cublas {
    handle: cublasLtHandle_t,
}

/// A product's descriptors, with its addresses.
struct Descriptors {
    operation: Owned<cublasLtMatmulDesc_t, cublasStatus_t>,
    /// Those of `A`, `B`, `C` and `D` in `D = A · B + beta · C`.
    layouts: Vec<Owned<cublasLtMatrixLayout_t, cublasStatus_t>>,
    matrices: [u64; 4],
    beta: f32,
    workspace: (u64, usize),
}

pub(super) struct ProductCall {
    descriptors: Descriptors,
    algorithm: cublasLtMatmulAlgo_t,
}

/// The algorithms that were chosen for one schedule, by the description of their call.
pub(super) type Chosen = HashMap<String, cublasLtMatmulAlgo_t>;

struct Heuristics<'a> {
    cublas: &'a Cublas,
    descriptors: &'a Descriptors,
    algorithms: Vec<cublasLtMatmulAlgo_t>,
}

impl Cublas {
    pub fn new() -> Result<Self> {
        // SAFETY: the library is loaded, and the call only writes the new handle.
        Ok(Self { handle: unsafe { get!(cublasLtCreate()) }? })
    }

    /// # Safety
    /// The product's memory is alive at `addresses`, and its result may be overwritten.
    pub unsafe fn prepare(
        &self,
        product: &Product,
        addresses: &Addresses,
        chooser: &mut Chooser,
        chosen: &mut Chosen,
    ) -> Result<ProductCall> {
        let descriptors = Descriptors::new(product, addresses)?;
        let call = describe(product)?;
        let algorithm = match chosen.get(&call) {
            Some(algorithm) => *algorithm,
            None => {
                let algorithms = self.propose(product, &descriptors)?;
                let depth = product.operands[0].elements() / product.result.rows();
                let flops = 2.0 * product.result.elements() as f64 * depth as f64;
                let heuristics = Heuristics { cublas: self, descriptors: &descriptors, algorithms };
                let algorithm = chooser.choose(&call, flops, &heuristics)?;
                *chosen.entry(call).or_insert(algorithm)
            }
        };
        Ok(ProductCall { descriptors, algorithm })
    }

    /// # Safety
    /// The memory that `call` was prepared for is alive until `stream` has been waited for.
    pub unsafe fn queue(&self, call: &ProductCall, stream: &Stream) -> Result<()> {
        // SAFETY: the algorithm was chosen for these descriptors, whose memory outlives the queued
        // work.
        unsafe { self.multiply(&call.descriptors, &call.algorithm, stream) }
    }

    unsafe fn multiply(
        &self,
        descriptors: &Descriptors,
        algorithm: &cublasLtMatmulAlgo_t,
        stream: &Stream,
    ) -> Result<()> {
        let Descriptors { operation, layouts, matrices, beta, workspace } = descriptors;
        let [a, b, c, d] = matrices.map(|address| address as *mut c_void);
        // SAFETY: the layouts describe the matrices at these addresses, which like the workspace
        // outlive the queued work. The two factors are read before the call returns.
        unsafe {
            call!(cublasLtMatmul(
                self.handle,
                operation.raw,
                from_ref(&1f32).cast(),
                a,
                layouts[0].raw,
                b,
                layouts[1].raw,
                from_ref(beta).cast(),
                c,
                layouts[2].raw,
                d,
                layouts[3].raw,
                algorithm,
                workspace.0 as *mut c_void,
                workspace.1,
                stream.raw().cast(),
            ))
        }
    }

    fn propose(
        &self,
        product: &Product,
        descriptors: &Descriptors,
    ) -> Result<Vec<cublasLtMatmulAlgo_t>> {
        // SAFETY: each attribute has its documented type, and there is room for the results.
        unsafe {
            let wishes = Owned::new(
                get!(cublasLtMatmulPreferenceCreate())?,
                cublasLtMatmulPreferenceDestroy,
            );
            let room = product.workspace.bytes as u64;
            set!(cublasLtMatmulPreferenceSetAttribute(
                wishes,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                room
            ))?;
            // The other schemes round their partial sums to the result's type.
            let scheme = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            set!(cublasLtMatmulPreferenceSetAttribute(
                wishes,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                scheme
            ))?;
            let attributes = [
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ];
            for (attribute, matrix) in attributes.into_iter().zip(matrices(product)) {
                set!(cublasLtMatmulPreferenceSetAttribute(wishes, attribute, alignment(matrix)))?;
            }
            let mut results: [cublasLtMatmulHeuristicResult_t; MAX_PROPOSALS] = zeroed();
            let (layouts, mut count) = (&descriptors.layouts, 0);
            call!(cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                descriptors.operation.raw,
                layouts[0].raw,
                layouts[1].raw,
                layouts[2].raw,
                layouts[3].raw,
                wishes.raw,
                MAX_PROPOSALS as i32,
                results.as_mut_ptr(),
                &mut count,
            ))?;
            Ok(results[..count as usize].iter().map(|result| result.algo).collect())
        }
    }
}

impl Proposals for Heuristics<'_> {
    type Algorithm = cublasLtMatmulAlgo_t;

    fn count(&self) -> usize {
        self.algorithms.len()
    }

    fn build(&self, rank: usize) -> Result<Self::Algorithm> {
        Ok(self.algorithms[rank])
    }

    fn queue(&self, algorithm: &Self::Algorithm, stream: &Stream) -> Result<()> {
        // SAFETY: only `prepare` makes a `Heuristics`, so the product's memory is alive and its
        // result may be overwritten.
        unsafe { self.cublas.multiply(self.descriptors, algorithm, stream) }
    }
}

impl Descriptors {
    fn new(product: &Product, addresses: &Addresses) -> Result<Self> {
        // SAFETY: each attribute has its documented type.
        unsafe {
            // Unlike its `FAST` variants, this type never rounds f32 operands to TF32.
            let sums = cublasComputeType_t::CUBLAS_COMPUTE_32F;
            let operation = get!(cublasLtMatmulDescCreate(sums, cudaDataType_t::CUDA_R_32F))?;
            let operation = Owned::new(operation, cublasLtMatmulDescDestroy);
            // `CUBLAS_OP_N` is 0 and `CUBLAS_OP_T` is 1.
            let [a, b] = product.transposed.map(i32::from);
            set!(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, b))?;
            set!(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSB, a))?;
            if let Some(bias) = &product.bias {
                let (epilogue, bias) = (
                    cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32,
                    addresses.of(&bias.region()),
                );
                set!(cublasLtMatmulDescSetAttribute(
                    operation,
                    CUBLASLT_MATMUL_DESC_EPILOGUE,
                    epilogue
                ))?;
                set!(cublasLtMatmulDescSetAttribute(
                    operation,
                    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    bias
                ))?;
            }
            Ok(Self {
                operation,
                layouts: matrices(product).into_iter().map(layout).collect::<Result<_>>()?,
                matrices: matrices(product).map(|matrix| addresses.of(&matrix.region())),
                beta: if product.addend.is_some() { 1.0 } else { 0.0 },
                workspace: (addresses.of(&product.workspace), product.workspace.bytes),
            })
        }
    }
}

/// cuBLASLt's `A`, `B`, `C` and `D`.
fn matrices(product: &Product) -> [&Tensor; 4] {
    let Product { operands: [a, b], addend, result, .. } = product;
    [b, a, addend.as_ref().unwrap_or(result), result]
}

fn layout(matrix: &Tensor) -> Result<Owned<cublasLtMatrixLayout_t, cublasStatus_t>> {
    let dtype = match matrix.dtype {
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
        DType::F16 => cudaDataType_t::CUDA_R_16F,
        _ => cudaDataType_t::CUDA_R_32F,
    };
    let (count, rows, columns) = (matrix.shape[0], matrix.shape[1], matrix.shape[2]);
    // SAFETY: each attribute has its documented type.
    unsafe {
        let layout = get!(cublasLtMatrixLayoutCreate(
            dtype,
            columns as u64,
            rows as u64,
            matrix.pitch as i64
        ))?;
        let layout = Owned::new(layout, cublasLtMatrixLayoutDestroy);
        if count > 1 {
            // A count that does not fit is refused as a negative one.
            let (count, stride) =
                (i32::try_from(count).unwrap_or(-1), (rows * matrix.pitch) as i64);
            set!(cublasLtMatrixLayoutSetAttribute(
                layout,
                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                count
            ))?;
            set!(cublasLtMatrixLayoutSetAttribute(
                layout,
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                stride
            ))?;
        }
        Ok(layout)
    }
}

/// No kernel asks for more than 16 bytes, so a matrix's place in the arena changes no choice.
fn alignment(matrix: &Tensor) -> u32 {
    1 << (matrix.offset | (matrix.pitch * matrix.dtype.size()) | 16).trailing_zeros()
}

fn describe(product: &Product) -> Result<String> {
    let matrix =
        |it: &Tensor| format!("{}{:?}/{}@{}", it.element(), it.shape, it.pitch, alignment(it));
    let [b, a, addend, result] = matrices(product).map(matrix);
    let [turn_a, turn_b] = product.transposed.map(|transposed| if transposed { "'" } else { "" });
    let bias = if product.bias.is_some() { " + bias" } else { "" };
    let addend = if product.addend.is_some() { format!(" + {addend}") } else { String::new() };
    let (release, room) = (Part::CublasLt.load()?.release, product.workspace.bytes);
    Ok(format!("cuBLASLt {release}, {result} = {a}{turn_a} x {b}{turn_b}{bias}{addend} in {room}"))
}

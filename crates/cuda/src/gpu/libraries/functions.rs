//! Every foreign function that is called. Other modules take them only from here, so the lists of
//! names are complete.
//!
//! cudarc would call the first library of a name that the system has, however old. So only the
//! driver's functions are cudarc's, and the others go to the library that was chosen.

#![allow(non_snake_case, clippy::too_many_arguments)]

/// Declares functions of one [`Part`](super::Part), each of which needs that to have been loaded.
/// With `as in sys` the compiler holds their types to cudarc's.
macro_rules! functions {
    ($part:ident as in $sys:ident: $($name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)?;)*) => {
        $(const _: unsafe fn($($ty),*) $(-> $result)? = $sys::$name;)*
        functions! { $part: $($name($($argument: $ty),*) $(-> $result)?;)* }
    };
    ($part:ident: $($name:ident($($argument:ident: $ty:ty),*) $(-> $result:ty)?;)*) => {
        pub const NAMES: &[&str] = &[$(stringify!($name)),*];
        $(pub unsafe fn $name($($argument: $ty),*) $(-> $result)? {
            static FUNCTION: std::sync::OnceLock<unsafe extern "C" fn($($ty),*) $(-> $result)?> =
                std::sync::OnceLock::new();
            let part = crate::gpu::libraries::Part::$part;
            // SAFETY: the type is the header's, so the call is sound with any arguments that meet
            // the conditions which the library documents for it.
            unsafe { FUNCTION.get_or_init(|| part.function(stringify!($name)))($($argument),*) }
        })*
    };
}

macro_rules! of_cudarc {
    ($($function:ident),* $(,)?) => {
        pub use cudarc::driver::sys::{$($function),*};
        pub const NAMES: &[&str] = &[$(stringify!($function)),*];
    };
}

pub mod driver {
    of_cudarc! {
        cuCtxSetCurrent, cuDeviceGet, cuDeviceGetAttribute, cuDeviceGetCount, cuDeviceGetName,
        cuDeviceGetUuid_v2, cuDevicePrimaryCtxRetain, cuDeviceTotalMem_v2,
        cuEventCreate, cuEventDestroy_v2, cuEventElapsedTime_v2, cuEventRecord, cuFuncSetAttribute,
        cuGetErrorString, cuGraphDestroy, cuGraphExecDestroy, cuGraphInstantiateWithFlags,
        cuGraphLaunch, cuInit, cuLaunchHostFunc, cuLaunchKernel, cuMemAlloc_v2, cuMemFreeHost,
        cuMemFree_v2, cuMemGetInfo_v2, cuMemHostAlloc, cuMemcpyAsync, cuMemsetD8Async,
        cuModuleGetFunction, cuModuleLoadData, cuStreamBeginCapture_v2, cuStreamCreate,
        cuStreamDestroy_v2, cuStreamEndCapture, cuStreamGetCaptureInfo_v3, cuStreamQuery,
        cuStreamSynchronize, cuStreamUpdateCaptureDependencies_v2, cuStreamWaitEvent,
    }
}

pub mod nvrtc {
    use std::ffi::{c_char, c_int};

    use cudarc::nvrtc::sys::{self, *};

    functions! {
        Nvrtc as in sys:
        nvrtcCompileProgram(
            prog: nvrtcProgram, num_options: c_int, options: *const *const c_char
        ) -> nvrtcResult;
        nvrtcCreateProgram(
            prog: *mut nvrtcProgram, src: *const c_char, name: *const c_char, num_headers: c_int,
            headers: *const *const c_char, include_names: *const *const c_char
        ) -> nvrtcResult;
        nvrtcDestroyProgram(prog: *mut nvrtcProgram) -> nvrtcResult;
        nvrtcGetCUBIN(prog: nvrtcProgram, cubin: *mut c_char) -> nvrtcResult;
        nvrtcGetCUBINSize(prog: nvrtcProgram, cubin_size_ret: *mut usize) -> nvrtcResult;
        nvrtcGetErrorString(result: nvrtcResult) -> *const c_char;
        nvrtcGetProgramLog(prog: nvrtcProgram, log: *mut c_char) -> nvrtcResult;
        nvrtcGetProgramLogSize(prog: nvrtcProgram, log_size_ret: *mut usize) -> nvrtcResult;
    }
}

pub mod cublaslt {
    use std::ffi::{c_char, c_int, c_void};

    use cudarc::cublaslt::sys::{self, *};

    functions! {
        CublasLt as in sys:
        cublasLtCreate(light_handle: *mut cublasLtHandle_t) -> cublasStatus_t;
        cublasLtGetStatusString(status: cublasStatus_t) -> *const c_char;
        cublasLtMatmul(
            light_handle: cublasLtHandle_t, compute_desc: cublasLtMatmulDesc_t,
            alpha: *const c_void, a: *const c_void, adesc: cublasLtMatrixLayout_t,
            b: *const c_void, bdesc: cublasLtMatrixLayout_t, beta: *const c_void, c: *const c_void,
            cdesc: cublasLtMatrixLayout_t, d: *mut c_void, ddesc: cublasLtMatrixLayout_t,
            algo: *const cublasLtMatmulAlgo_t, workspace: *mut c_void,
            workspace_size_in_bytes: usize, stream: cudaStream_t
        ) -> cublasStatus_t;
        cublasLtMatmulAlgoGetHeuristic(
            light_handle: cublasLtHandle_t, operation_desc: cublasLtMatmulDesc_t,
            adesc: cublasLtMatrixLayout_t, bdesc: cublasLtMatrixLayout_t,
            cdesc: cublasLtMatrixLayout_t, ddesc: cublasLtMatrixLayout_t,
            preference: cublasLtMatmulPreference_t, requested_algo_count: c_int,
            heuristic_results_array: *mut cublasLtMatmulHeuristicResult_t,
            return_algo_count: *mut c_int
        ) -> cublasStatus_t;
        cublasLtMatmulDescCreate(
            matmul_desc: *mut cublasLtMatmulDesc_t, compute_type: cublasComputeType_t,
            scale_type: cudaDataType_t
        ) -> cublasStatus_t;
        cublasLtMatmulDescDestroy(matmul_desc: cublasLtMatmulDesc_t) -> cublasStatus_t;
        cublasLtMatmulDescSetAttribute(
            matmul_desc: cublasLtMatmulDesc_t, attr: cublasLtMatmulDescAttributes_t,
            buf: *const c_void, size_in_bytes: usize
        ) -> cublasStatus_t;
        cublasLtMatmulPreferenceCreate(pref: *mut cublasLtMatmulPreference_t) -> cublasStatus_t;
        cublasLtMatmulPreferenceDestroy(pref: cublasLtMatmulPreference_t) -> cublasStatus_t;
        cublasLtMatmulPreferenceSetAttribute(
            pref: cublasLtMatmulPreference_t, attr: cublasLtMatmulPreferenceAttributes_t,
            buf: *const c_void, size_in_bytes: usize
        ) -> cublasStatus_t;
        cublasLtMatrixLayoutCreate(
            mat_layout: *mut cublasLtMatrixLayout_t, ty: cudaDataType, rows: u64, cols: u64,
            ld: i64
        ) -> cublasStatus_t;
        cublasLtMatrixLayoutDestroy(mat_layout: cublasLtMatrixLayout_t) -> cublasStatus_t;
        cublasLtMatrixLayoutSetAttribute(
            mat_layout: cublasLtMatrixLayout_t, attr: cublasLtMatrixLayoutAttribute_t,
            buf: *const c_void, size_in_bytes: usize
        ) -> cublasStatus_t;
    }
}

pub mod cudnn {
    use std::ffi::{c_char, c_void};

    use cudarc::cudnn::sys::{self, *};

    functions! {
        Cudnn as in sys:
        cudnnBackendCreateDescriptor(
            descriptor_type: cudnnBackendDescriptorType_t,
            descriptor: *mut cudnnBackendDescriptor_t
        ) -> cudnnStatus_t;
        cudnnBackendDestroyDescriptor(descriptor: cudnnBackendDescriptor_t) -> cudnnStatus_t;
        cudnnBackendExecute(
            handle: cudnnHandle_t, execution_plan: cudnnBackendDescriptor_t,
            variant_pack: cudnnBackendDescriptor_t
        ) -> cudnnStatus_t;
        cudnnBackendFinalize(descriptor: cudnnBackendDescriptor_t) -> cudnnStatus_t;
        cudnnBackendGetAttribute(
            descriptor: cudnnBackendDescriptor_t, attribute_name: cudnnBackendAttributeName_t,
            attribute_type: cudnnBackendAttributeType_t, requested_element_count: i64,
            element_count: *mut i64, array_of_elements: *mut c_void
        ) -> cudnnStatus_t;
        cudnnBackendSetAttribute(
            descriptor: cudnnBackendDescriptor_t, attribute_name: cudnnBackendAttributeName_t,
            attribute_type: cudnnBackendAttributeType_t, element_count: i64,
            array_of_elements: *const c_void
        ) -> cudnnStatus_t;
        cudnnCreate(handle: *mut cudnnHandle_t) -> cudnnStatus_t;
        cudnnGetErrorString(status: cudnnStatus_t) -> *const c_char;
        cudnnGetLastErrorString(message: *mut c_char, max_size: usize);
        cudnnSetStream(handle: cudnnHandle_t, stream_id: cudaStream_t) -> cudnnStatus_t;
    }
}

/// As `nccl.h` declares them.
pub mod nccl {
    use std::ffi::{c_char, c_int, c_uint, c_void};

    use cudarc::driver::sys::CUstream;

    /// `ncclComm_t`
    pub type Comm = *mut c_void;

    /// `ncclUniqueId`
    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct UniqueId(pub [u8; 128]);

    /// `ncclResult_t`
    #[derive(Clone, Copy, PartialEq)]
    #[repr(transparent)]
    pub struct Outcome(pub c_int);

    pub const SUCCESS: Outcome = Outcome(0);
    pub const IN_PROGRESS: Outcome = Outcome(7);

    /// The start of `ncclConfig_t`. NCCL reads `size` bytes, and takes its defaults for the rest.
    #[repr(C)]
    pub struct Config {
        size: usize,
        magic: c_uint,
        version: c_uint,
        blocking: c_int,
        cga_cluster_size: c_int,
    }

    impl Config {
        pub fn new(is_blocking: bool) -> Self {
            Self {
                size: size_of::<Self>(),
                magic: 0xcafe_beef,
                // 2.14 brought `blocking`.
                version: 21_400,
                blocking: is_blocking.into(),
                // `NCCL_CONFIG_UNDEF_INT`
                cga_cluster_size: c_int::MIN,
            }
        }
    }

    /// Values of `ncclDataType_t` and of `ncclRedOp_t`.
    pub const UINT8: c_int = 1;
    pub const FLOAT32: c_int = 7;
    pub const SUM: c_int = 0;
    pub const MAX: c_int = 2;

    functions! {
        Nccl:
        ncclGetErrorString(result: Outcome) -> *const c_char;
        ncclGetLastError(comm: Comm) -> *const c_char;
        ncclGetUniqueId(id: *mut UniqueId) -> Outcome;
        ncclCommInitRankConfig(
            comm: *mut Comm, ranks: c_int, id: UniqueId, rank: c_int, config: *mut Config
        ) -> Outcome;
        ncclCommGetAsyncError(comm: Comm, error: *mut Outcome) -> Outcome;
        ncclCommAbort(comm: Comm) -> Outcome;
        ncclCommFinalize(comm: Comm) -> Outcome;
        ncclCommDestroy(comm: Comm) -> Outcome;
        ncclGroupStart() -> Outcome;
        ncclGroupEnd() -> Outcome;
        ncclAllReduce(
            from: *const c_void, to: *mut c_void, count: usize, ty: c_int, op: c_int, comm: Comm,
            stream: CUstream
        ) -> Outcome;
        ncclAllGather(
            from: *const c_void, to: *mut c_void, count: usize, ty: c_int, comm: Comm,
            stream: CUstream
        ) -> Outcome;
        ncclSend(
            from: *const c_void, count: usize, ty: c_int, peer: c_int, comm: Comm, stream: CUstream
        ) -> Outcome;
        ncclRecv(
            to: *mut c_void, count: usize, ty: c_int, peer: c_int, comm: Comm, stream: CUstream
        ) -> Outcome;
    }
}

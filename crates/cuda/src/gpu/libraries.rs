//! Finds and loads NVIDIA's libraries, and names every foreign function that is called.
//!
//! cudarc panics on a missing library or function, so all are looked for here first.

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;

use libloading::Library;

use super::nccl_library as nccl;
use crate::{CudaError, Result};

/// Other modules take foreign functions only from these, so the lists of names are complete.
macro_rules! functions {
    ($library:ident: $($function:ident),* $(,)?) => {
        pub mod $library {
            pub use cudarc::$library::sys::{$($function),*};
            pub const NAMES: &[&str] = &[$(stringify!($function)),*];
        }
    };
}

functions!(driver:
    cuCtxSetCurrent, cuDeviceGet, cuDeviceGetAttribute, cuDeviceGetCount, cuDeviceGetName,
    cuDeviceGetUuid_v2, cuDevicePrimaryCtxRetain, cuDeviceTotalMem_v2, cuDriverGetVersion,
    cuEventCreate, cuEventDestroy_v2, cuEventElapsedTime_v2, cuEventRecord, cuFuncSetAttribute,
    cuGetErrorString, cuGraphDestroy, cuGraphExecDestroy, cuGraphInstantiateWithFlags,
    cuGraphLaunch, cuInit, cuLaunchHostFunc, cuLaunchKernel, cuMemAlloc_v2, cuMemFreeHost,
    cuMemFree_v2, cuMemGetInfo_v2, cuMemHostAlloc, cuMemcpyAsync, cuMemsetD8Async,
    cuModuleGetFunction, cuModuleLoadData, cuStreamBeginCapture_v2, cuStreamCreate,
    cuStreamDestroy_v2, cuStreamEndCapture, cuStreamGetCaptureInfo_v3, cuStreamQuery,
    cuStreamSynchronize, cuStreamUpdateCaptureDependencies_v2, cuStreamWaitEvent,
);
functions!(nvrtc:
    nvrtcCompileProgram, nvrtcCreateProgram, nvrtcDestroyProgram, nvrtcGetCUBIN, nvrtcGetCUBINSize,
    nvrtcGetErrorString, nvrtcGetProgramLog, nvrtcGetProgramLogSize, nvrtcVersion,
);
functions!(cublaslt:
    cublasLtCreate, cublasLtGetCudartVersion, cublasLtGetStatusString, cublasLtGetVersion,
    cublasLtMatmul, cublasLtMatmulAlgoGetHeuristic, cublasLtMatmulDescCreate,
    cublasLtMatmulDescDestroy, cublasLtMatmulDescSetAttribute, cublasLtMatmulPreferenceCreate,
    cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceSetAttribute,
    cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutSetAttribute,
);
functions!(cudnn:
    cudnnBackendCreateDescriptor, cudnnBackendDestroyDescriptor, cudnnBackendExecute,
    cudnnBackendFinalize, cudnnBackendGetAttribute, cudnnBackendSetAttribute, cudnnCreate,
    cudnnGetCudartVersion, cudnnGetErrorString, cudnnGetLastErrorString, cudnnGetVersion,
    cudnnSetStream,
);

const INSTALL: &str = "`pip install nvidia-cuda-nvrtc nvidia-cublas nvidia-cudnn-cu13` (a CUDA \
    build of PyTorch brings them too) and activate that environment, or add the libraries' folder \
    to LD_LIBRARY_PATH";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Driver,
    Nvrtc,
    CublasLt,
    Cudnn,
    /// Only several workers need it.
    Nccl,
}

/// A library that is loaded and has every function.
#[derive(Clone, Debug)]
pub struct Found {
    /// Major and minor. The driver's is that of the newest CUDA that it runs.
    pub version: [usize; 2],
    /// The same with all its digits, which a cache's keys need.
    pub release: usize,
    /// The major version of CUDA that it was built for, or 0 if it does not tell.
    pub cuda: usize,
    /// Its file, unless the system's loader found it.
    pub wheel: Option<PathBuf>,
}

impl Part {
    /// cuDNN looks for the two before it by name, which works only once they are loaded.
    pub const ALL: [Self; 5] = [Self::Driver, Self::Nvrtc, Self::CublasLt, Self::Cudnn, Self::Nccl];

    pub fn name(self) -> &'static str {
        ["NVIDIA's driver", "NVRTC", "cuBLASLt", "cuDNN", "NCCL"][self as usize]
    }

    pub fn functions(self) -> &'static [&'static str] {
        [driver::NAMES, nvrtc::NAMES, cublaslt::NAMES, cudnn::NAMES, nccl::NAMES][self as usize]
    }

    /// Loads it, once for the process. Its functions may be called after that.
    pub fn load(self) -> Result<&'static Found> {
        static LOADED: [OnceLock<Result<Found, String>>; 5] = [const { OnceLock::new() }; 5];
        let loaded = LOADED[self as usize].get_or_init(|| self.find());
        loaded.as_ref().map_err(|cause| CudaError::Unavailable(cause.clone()))
    }

    fn find(self) -> Result<Found, String> {
        let (file, oldest) = match self {
            Self::Driver => ("libcuda.so", [12, 8]),
            Self::Nvrtc => ("libnvrtc.so", [12, 4]),
            Self::CublasLt => ("libcublasLt.so", [12, 4]),
            Self::Cudnn => ("libcudnn.so", [9, 5]),
            Self::Nccl => ("libnccl.so", [2, 20]),
        };
        let (name, needed) = (self.name(), format!("{}.{}", oldest[0], oldest[1]));
        let advice = match self {
            Self::Driver => format!(
                "on a machine with an NVIDIA GPU, install driver 570 or later (CUDA {needed}), and \
                 start a container with `--gpus all`; elsewhere use --device cpu"
            ),
            Self::Nccl => format!(
                "for {needed} or later, run `pip install nvidia-nccl-cu13` and activate that \
                 environment, or go through the host's memory with --transport shm or mpi"
            ),
            _ => format!("for {needed} or later, run {INSTALL}"),
        };
        // cudarc asks for a library by name, and so gets the one that is loaded from a wheel.
        let wheel = self.library().is_none().then(|| load_from_wheel(file)).flatten();
        let library =
            self.library().ok_or_else(|| format!("{name} ({file}) was not found; {advice}"))?;
        // SAFETY: the symbol is not used.
        let lacks = |function: &&&str| unsafe { library.get::<*const ()>(**function) }.is_err();
        if let Some(function) = self.functions().iter().find(lacks) {
            return Err(format!("{name} is too old, as it lacks {function}; {advice}"));
        }
        let found = Found { wheel, ..self.version() };
        match found.version {
            [major, minor] if found.version < oldest => {
                Err(format!("{name} is too old, at {major}.{minor}; {advice}"))
            }
            _ => Ok(found),
        }
    }

    fn library(self) -> Option<&'static Library> {
        macro_rules! if_present {
            ($library:ident) => {
                // SAFETY: NVIDIA's libraries are sound to load.
                unsafe {
                    cudarc::$library::sys::is_culib_present()
                        .then(|| cudarc::$library::sys::culib())
                }
            };
        }
        match self {
            Self::Driver => if_present!(driver),
            Self::Nvrtc => if_present!(nvrtc),
            Self::CublasLt => if_present!(cublaslt),
            Self::Cudnn => if_present!(cudnn),
            Self::Nccl => nccl::library(),
        }
    }

    fn version(self) -> Found {
        let (mut first, mut second) = (0, 0);
        // SAFETY: these need no GPU, and only write the integers.
        let (release, cuda) = unsafe {
            match self {
                Self::Driver => {
                    let _ = driver::cuDriverGetVersion(&mut first);
                    let first = first as usize;
                    (first / 1000 * 10_000 + first % 1000 * 10, first)
                }
                Self::Nvrtc => {
                    let _ = nvrtc::nvrtcVersion(&mut first, &mut second);
                    (first as usize * 10_000 + second as usize * 100, first as usize * 1000)
                }
                Self::CublasLt => {
                    (cublaslt::cublasLtGetVersion(), cublaslt::cublasLtGetCudartVersion())
                }
                Self::Cudnn => (cudnn::cudnnGetVersion(), cudnn::cudnnGetCudartVersion()),
                Self::Nccl => {
                    let _ = nccl::ncclGetVersion(&mut first);
                    (first as usize, 0)
                }
            }
        };
        let version = [release / 10_000, release / 100 % 100];
        Found { version, release, cuda: cuda / 1000, wheel: None }
    }
}

/// Loads all libraries but NCCL, and refuses one that the driver is too old for.
pub fn load_all() -> Result<()> {
    let driver = Part::Driver.load()?.cuda;
    for part in [Part::Nvrtc, Part::CublasLt, Part::Cudnn] {
        let cuda = part.load()?.cuda;
        if cuda > driver {
            return Err(CudaError::Unavailable(format!(
                "{} is for CUDA {cuda}, but the driver runs only CUDA {driver}; update the driver, \
                 or install the wheels whose names end in -cu{driver}",
                part.name()
            )));
        }
    }
    Ok(())
}

/// Loads `file` for good from the first Python environment that has it.
fn load_from_wheel(file: &str) -> Option<PathBuf> {
    // An activated environment leads the PATH, and `pip --user` puts its scripts there too.
    let programs = env::var_os("PATH").unwrap_or_default();
    let prefixes = (["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os))
        .map(PathBuf::from)
        .chain(env::split_paths(&programs).filter_map(|folder| Some(folder.parent()?.into())))
        .chain(env::home_dir().map(|home| home.join(".local")));
    let matches = |prefix: PathBuf| {
        let prefix = glob::Pattern::escape(prefix.to_str()?);
        glob::glob(&format!("{prefix}/lib/python3*/*-packages/nvidia/*/lib/{file}.*")).ok()
    };
    let mut candidates =
        prefixes.filter(|it| it.is_absolute()).filter_map(matches).flatten().flatten();
    // SAFETY: NVIDIA's libraries are sound to load.
    candidates.find(|path| unsafe { Library::new(path) }.map(std::mem::forget).is_ok())
}

//! What all engines of a process share: the GPU's context, and what is loaded into it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CString;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{CUcontext, CUdevice_attribute, CUfunction, CUfunction_attribute};
use serde::Serialize;

use super::cublas::Cublas;
use super::cudnn::Cudnn;
use super::libraries::driver::*;
use super::libraries::{self, Part};
use super::nvrtc;
use super::status::{call, get, owned};
use crate::launch::Kernel;
use crate::source::{Source, compile_all};
use crate::{CudaError, Result, Schedule, Target};

/// Older GPUs have no bf16 and no asynchronous copies to shared memory.
const OLDEST_CAPABILITY: u32 = 80;

/// One GPU, as its driver describes it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GpuReport {
    /// Its name.
    pub name: String,
    /// Its compute capability: 80 for an A100, 90 for an H100.
    pub capability: u32,
    /// Its multiprocessors.
    pub multiprocessors: usize,
    /// All its memory.
    pub memory_bytes: u64,
}

pub(super) struct Context {
    pub gpu: GpuReport,
    /// No other GPU has the same.
    pub uuid: [u8; 16],
    raw: CUcontext,
    loaded: Mutex<Loaded>,
}

// SAFETY: a context may be current on many threads, and the rest is behind the lock.
unsafe impl Send for Context {}
// SAFETY: `gpu`, `uuid` and `raw` never change, and `loaded` is behind its lock.
unsafe impl Sync for Context {}

/// These are kept until the process ends.
pub(super) struct Loaded {
    /// Each with the most dynamic shared memory that it is allowed.
    functions: HashMap<Source, (CUfunction, usize)>,
    pub cublas: Cublas,
    pub cudnn: Cudnn,
}

/// The visible GPUs, of which there is at least one.
pub(super) fn gpus() -> Result<Vec<GpuReport>> {
    use CUdevice_attribute::*;
    Part::Driver.load()?;
    // SAFETY: the driver is loaded, and the name's buffer ends in a zero that it is not given.
    unsafe {
        call!(cuInit(0)).map_err(|cause| {
            let advice = "see whether `nvidia-smi` lists one, and CUDA_VISIBLE_DEVICES hides it";
            CudaError::Unavailable(format!("the driver finds no GPU ({cause}); {advice}"))
        })?;
        let describe = |ordinal| {
            let (device, mut name) = (get!(cuDeviceGet(ordinal))?, [0; 257]);
            call!(cuDeviceGetName(name.as_mut_ptr(), 256, device))?;
            let attribute = |attribute| get!(cuDeviceGetAttribute(attribute, device));
            let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            Ok(GpuReport {
                name: owned(name.as_ptr()),
                capability: (10 * major + minor) as u32,
                multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                memory_bytes: get!(cuDeviceTotalMem_v2(device))? as u64,
            })
        };
        (0..get!(cuDeviceGetCount())?.max(1)).map(describe).collect()
    }
}

impl Context {
    /// That of the visible GPU whose `turn` it is.
    pub fn shared(turn: usize) -> Result<&'static Self> {
        static SHARED: Mutex<BTreeMap<usize, &Context>> = Mutex::new(BTreeMap::new());
        let (mut shared, mut gpus) =
            (SHARED.lock().unwrap_or_else(PoisonError::into_inner), gpus()?);
        let ordinal = turn % gpus.len();
        if let Some(context) = shared.get(&ordinal) {
            return Ok(context);
        }
        let context = Self::new(ordinal, gpus.swap_remove(ordinal))?;
        Ok(shared.entry(ordinal).or_insert(Box::leak(Box::new(context))))
    }

    fn new(ordinal: usize, gpu: GpuReport) -> Result<Self> {
        if gpu.capability < OLDEST_CAPABILITY {
            let (name, major, minor) = (gpu.name, gpu.capability / 10, gpu.capability % 10);
            return Err(CudaError::Unavailable(format!(
                "the {name} has compute capability {major}.{minor}, and 8.0 (A100, RTX 30) is the \
                 least; choose another GPU with CUDA_VISIBLE_DEVICES, or use the device `cpu`"
            )));
        }
        libraries::load_all()?;
        // SAFETY: the driver has started, and the context is never released.
        let (raw, uuid) = unsafe {
            let device = get!(cuDeviceGet(ordinal as i32))?;
            let raw = get!(cuDevicePrimaryCtxRetain(device))?;
            call!(cuCtxSetCurrent(raw))?;
            (raw, get!(cuDeviceGetUuid_v2(device))?)
        };
        let uuid = bytemuck::cast(uuid.bytes);
        let loaded =
            Loaded { functions: HashMap::new(), cublas: Cublas::new()?, cudnn: Cudnn::new()? };
        Ok(Self { gpu, uuid, raw, loaded: Mutex::new(loaded) })
    }

    pub fn target(&self) -> Target {
        Target::alone(self.gpu.capability, self.gpu.multiprocessors)
    }

    /// Makes the calling thread's calls go to this GPU.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxSetCurrent(self.raw)) }
    }

    /// Enters, for calls of the libraries and for whatever would break another thread's capture.
    pub fn lock(&self) -> Result<MutexGuard<'_, Loaded>> {
        self.enter()?;
        Ok(self.loaded.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Compiles and loads the kernels of `schedule` that are new.
    pub fn load_kernels(&self, schedule: &Schedule) -> Result<()> {
        let (mut sources, capability) = (Source::all_in(schedule), self.gpu.capability);
        let loaded = self.lock()?;
        sources.retain(|source| !loaded.functions.contains_key(source));
        drop(loaded);
        let compile = |source: Source| Ok((nvrtc::compile(&source.text, capability)?, source));
        let compiled = compile_all(sources.into_iter().collect(), compile)?;
        let mut loaded = self.lock()?;
        for (code, source) in compiled {
            let entry = CString::new(&source.entry[..]).expect("a name holds no zero");
            // SAFETY: the code is a whole image, and its module is never unloaded.
            let function = unsafe {
                let module = get!(cuModuleLoadData(code.as_ptr().cast()))?;
                get!(cuModuleGetFunction(module, entry.as_ptr()))?
            };
            loaded.functions.entry(source).or_insert((function, 0));
        }
        Ok(())
    }
}

impl Loaded {
    /// The function of a kernel that is loaded, with its shared memory allowed.
    pub fn function(&mut self, kernel: &Kernel) -> Result<CUfunction> {
        let (function, allowed) =
            self.functions.get_mut(&Source::of(kernel)).expect("kernels are loaded first");
        if kernel.shared_bytes > *allowed {
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function's module is never unloaded.
            unsafe { call!(cuFuncSetAttribute(*function, limit, kernel.shared_bytes as i32)) }?;
            *allowed = kernel.shared_bytes;
        }
        Ok(*function)
    }
}

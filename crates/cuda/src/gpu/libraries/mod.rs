//! Finds and loads NVIDIA's libraries. Each is checked for every function first, so no call panics.

mod functions;
mod probe;
mod search;

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use libloading::Library;

pub use self::functions::{cublaslt, cudnn, driver, nccl, nvrtc};
use self::probe::Facts;
use self::search::{Choice, SET, Search, Source};
use crate::{CudaError, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Driver,
    Nvrtc,
    CublasLt,
    Cudnn,
    /// Only several workers need it.
    Nccl,
}

/// A library that is loaded for good, and has every function.
pub struct Found {
    /// Major and minor. The driver's is that of the newest CUDA that it runs.
    pub version: [usize; 2],
    /// The same with all its digits, which a cache's keys need.
    pub release: usize,
    /// Its file, unless the system's loader found it.
    pub wheel: Option<PathBuf>,
    source: Source,
    library: &'static Library,
}

type Loaded = Result<Found, String>;

/// The parts of [`SET`], which are chosen together.
static LOADED_SET: OnceLock<[Loaded; 3]> = OnceLock::new();

impl Part {
    pub const ALL: [Self; 5] = [Self::Driver, Self::Nvrtc, Self::CublasLt, Self::Cudnn, Self::Nccl];

    pub fn name(self) -> &'static str {
        ["NVIDIA's driver", "NVRTC", "cuBLASLt", "cuDNN", "NCCL"][self as usize]
    }

    pub fn functions(self) -> &'static [&'static str] {
        [driver::NAMES, nvrtc::NAMES, cublaslt::NAMES, cudnn::NAMES, nccl::NAMES][self as usize]
    }

    /// Loads it, once for the process. Its functions may be called after that.
    pub fn load(self) -> Result<&'static Found> {
        static DRIVER: OnceLock<Loaded> = OnceLock::new();
        static NCCL: OnceLock<Loaded> = OnceLock::new();
        let loaded = match self {
            Self::Driver => DRIVER.get_or_init(load_driver),
            Self::Nvrtc => &LOADED_SET.get_or_init(load_set)[0],
            Self::CublasLt => &LOADED_SET.get_or_init(load_set)[1],
            Self::Cudnn => &LOADED_SET.get_or_init(load_set)[2],
            Self::Nccl => NCCL.get_or_init(load_nccl),
        };
        loaded.as_ref().map_err(|cause| CudaError::Unavailable(cause.clone()))
    }

    /// # Safety
    /// `F` is the type of the function `name`.
    pub unsafe fn function<F: Copy>(self, name: &str) -> F {
        let library = self.load().expect("a library is loaded before its use").library;
        // SAFETY: the caller gives the type, and the library is never unloaded.
        *unsafe { library.get(name) }.expect("loading has looked it up")
    }

    /// Its file's name in a build for this major version of CUDA.
    fn file(self, cuda: usize) -> String {
        match self {
            Self::Driver => "libcuda.so.1".into(),
            Self::Nvrtc => format!("libnvrtc.so.{cuda}"),
            Self::CublasLt => format!("libcublasLt.so.{cuda}"),
            Self::Cudnn => "libcudnn.so.9".into(),
            Self::Nccl => "libnccl.so.2".into(),
        }
    }

    fn oldest(self) -> [usize; 2] {
        [[12, 8], [12, 4], [12, 4], [9, 5], [2, 20]][self as usize]
    }

    /// Why a copy with these facts is of no use.
    fn fault(self, facts: Facts) -> Option<String> {
        match facts.version() {
            [major, minor] if [major, minor] < self.oldest() => {
                Some(format!("is too old, at {major}.{minor}"))
            }
            _ => facts.lacks.map(|function| format!("is too old, as it lacks {function}")),
        }
    }

    /// How to get it for this major version of CUDA.
    fn advice(self, cuda: usize) -> String {
        let needed = self.oldest().map(|it| it.to_string()).join(".");
        // From CUDA 13 on, only some wheels have a suffix.
        let suffix = if cuda == 12 { "-cu12" } else { "" };
        match self {
            Self::Driver => format!(
                "on a machine with an NVIDIA GPU, install driver 570 or later (CUDA {needed}), and \
                 start a container with `--gpus all`; elsewhere use the device `cpu`"
            ),
            Self::Nccl => format!(
                "for {needed} or later, run `pip install nvidia-nccl-cu{cuda}` and activate that \
                 environment, or go through the host's memory by the transport `shm` or `mpi`"
            ),
            _ => format!(
                "for {needed} or later, run `pip install nvidia-cuda-nvrtc{suffix} \
                 nvidia-cublas{suffix} nvidia-cudnn-cu{cuda}` (a CUDA build of PyTorch brings them \
                 too) and activate that environment, or add the libraries' folder to LD_LIBRARY_PATH"
            ),
        }
    }

    /// Loads the copy that `search` has chosen, or says why there is none.
    fn open(self, choice: Option<Choice>, search: &Search, cuda: usize) -> Loaded {
        let (name, advice) = (self.name(), self.advice(cuda));
        let Some(Choice { source, file, facts }) = choice else {
            let refusals = search.refusals(self).join(", and ");
            return Err(match &refusals[..] {
                "" => format!("{name} ({}) was not found; {advice}", self.file(cuda)),
                _ => format!("there is no usable {name} for CUDA {cuda}, as {refusals}; {advice}"),
            });
        };
        let wheel = (source != Source::System).then(|| file.clone());
        if let (Self::Cudnn, Some(folder)) = (self, wheel.as_deref().and_then(Path::parent)) {
            load_shadowed_files(folder);
        }
        let library = load_for_good(&file)
            .map_err(|cause| format!("{} cannot be loaded: {cause}", file.display()))?;
        Ok(Found { version: facts.version(), release: facts.release, wheel, source, library })
    }
}

/// Loads all libraries but NCCL.
pub fn load_all() -> Result<()> {
    [Part::Driver].into_iter().chain(SET).try_for_each(|part| part.load().map(drop))
}

fn load_driver() -> Loaded {
    use cudarc::driver::sys::{culib, is_culib_present};
    let part = Part::Driver;
    let refuse = |fault: String| format!("{} {fault}; {}", part.name(), part.advice(0));
    // SAFETY: NVIDIA's libraries are sound to load. cudarc panics on one that is not present.
    let library = unsafe { is_culib_present().then(|| culib()) };
    let found = library.and_then(|library| Some((library, probe::inspect(part, library)?)));
    let (library, facts) =
        found.ok_or_else(|| refuse(format!("({}) was not found", part.file(0))))?;
    let (version, release) = (facts.version(), facts.release);
    let found = Found { version, release, wheel: None, source: Source::System, library };
    part.fault(facts).map_or(Ok(found), |fault| Err(refuse(fault)))
}

/// The major version of the newest CUDA that the driver runs.
fn driver_cuda() -> Option<usize> {
    Part::Driver.load().ok().map(|driver| driver.version[0])
}

/// cuDNN comes last. It asks for the other two by name, and so gets those that are loaded.
fn load_set() -> [Loaded; 3] {
    let mut search = Search::default();
    let (cuda, mut choices) = search.set(&Source::all(), driver_cuda());
    std::array::from_fn(|index| SET[index].open(choices[index].take(), &search, cuda))
}

/// NCCL does not tell its CUDA, so the copy that was installed with the set counts first.
fn load_nccl() -> Loaded {
    let nvrtc = LOADED_SET.get().and_then(|set| set[0].as_ref().ok());
    let cuda = nvrtc.map(|it| it.version[0]).or_else(driver_cuda).unwrap_or(13);
    let (mut search, others) = (Search::default(), Source::all());
    let choice =
        search.find(Part::Nccl, nvrtc.map(|it| &it.source).into_iter().chain(&others), cuda);
    Part::Nccl.open(choice, &search, cuda)
}

/// cuDNN asks for its other files by name, and the loader looks in `LD_LIBRARY_PATH` before it looks
/// beside the file that asks. Those that are loaded already count before both.
fn load_shadowed_files(folder: &Path) {
    let others = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let is_shadowed = |file: &PathBuf| {
        let name = file.file_name().unwrap_or_default();
        env::split_paths(&others).any(|other| other.join(name).exists())
    };
    // Each needs at most the first two.
    for pattern in ["libcudnn_graph.so.9", "libcudnn_ops.so.9", "libcudnn_*.so.9"] {
        for file in search::matches(folder, pattern).filter(is_shadowed) {
            // cuDNN reports a file that it needs and cannot load.
            let _ = load_for_good(&file);
        }
    }
}

fn load_for_good(file: &Path) -> Result<&'static Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries are sound to load.
    Ok(Box::leak(Box::new(unsafe { Library::new(file) }?)))
}

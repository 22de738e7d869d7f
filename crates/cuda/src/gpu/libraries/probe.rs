//! Asks a library for its version, without letting it into this process.
//!
//! cuDNN cannot be unloaded, and its files find each other by name. An old one that had been looked
//! at would so end up mixed with the one that is chosen. A forked child does the looking.

use std::ffi::c_int;
use std::io::{self, Read, Write};
use std::path::Path;

use libloading::Library;

use super::Part;

/// After this many seconds a child that hangs is ended.
const TIME_LIMIT: u32 = 120;

/// What a library says of itself.
#[derive(Clone, Copy)]
pub struct Facts {
    /// Its version, as 10,000 × major + 100 × minor + patch.
    pub release: usize,
    /// The major version of CUDA that it was built for, or 0 if it does not tell.
    pub cuda: usize,
    /// The first of the functions that are needed which it does not have.
    pub lacks: Option<&'static str>,
}

impl Facts {
    pub fn version(self) -> [usize; 2] {
        [self.release / 10_000, self.release / 100 % 100]
    }
}

/// The facts of `file`, unless that is not there, cannot be loaded, or is not `part`.
pub fn probe(part: Part, file: &Path) -> io::Result<Option<Facts>> {
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: the child takes no lock but those of the allocator and the loader, which the C library
    // keeps usable across a fork. It ends without running any of this process's clean-up.
    let child = unsafe {
        match libc::fork() {
            -1 => return Err(io::Error::last_os_error()),
            0 => {
                libc::alarm(TIME_LIMIT);
                if let Ok(library) = Library::new(file).map(std::mem::ManuallyDrop::new)
                    && let Some(answer) = ask(part, &library)
                {
                    let _ = writer.write_all(bytemuck::bytes_of(&answer));
                }
                libc::_exit(0)
            }
            child => child,
        }
    };
    drop(writer);
    let mut answer = [0; 3];
    let answered = reader.read_exact(bytemuck::bytes_of_mut(&mut answer));
    // SAFETY: the child is this function's own, and its status is not asked for.
    unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) };
    Ok(answered.ok().map(|()| facts(part, answer)))
}

/// The facts of a library that is loaded anyway.
pub fn inspect(part: Part, library: &Library) -> Option<Facts> {
    ask(part, library).map(|answer| facts(part, answer))
}

fn facts(part: Part, [release, cuda, present]: [usize; 3]) -> Facts {
    Facts { release, cuda, lacks: part.functions().get(present).copied() }
}

/// Its release, its CUDA, and how many of the part's functions it has, from the first.
fn ask(part: Part, library: &Library) -> Option<[usize; 3]> {
    // SAFETY: the types are the headers'. The functions need no GPU, and only write the integers.
    unsafe {
        let returned =
            |name: &str| Some(library.get::<unsafe extern "C" fn() -> usize>(name).ok()?());
        let written = |name: &str| {
            let mut value = 0;
            library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name).ok()?(&mut value);
            Some(value as usize)
        };
        let (release, cuda) = match part {
            Part::Driver => {
                let cuda = written("cuDriverGetVersion")?;
                (cuda / 1000 * 10_000 + cuda % 1000 * 10, cuda)
            }
            Part::Nvrtc => {
                type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
                let (mut major, mut minor) = (0, 0);
                library.get::<Version>("nvrtcVersion").ok()?(&mut major, &mut minor);
                (major as usize * 10_000 + minor as usize * 100, major as usize * 1000)
            }
            Part::CublasLt => {
                (returned("cublasLtGetVersion")?, returned("cublasLtGetCudartVersion")?)
            }
            Part::Cudnn => (returned("cudnnGetVersion")?, returned("cudnnGetCudartVersion")?),
            Part::Nccl => (written("ncclGetVersion")?, 0),
        };
        let has = |name: &&&str| library.get::<*const ()>(**name).is_ok();
        Some([release, cuda / 1000, part.functions().iter().take_while(has).count()])
    }
}

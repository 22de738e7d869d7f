//! Compiles a kernel to machine code.

use std::ffi::{CString, c_char};

use super::libraries::Part;
use super::libraries::nvrtc::*;
use super::status::{Owned, call, get, owned};
use crate::source::{HEADERS, HEADERS_HASH};
use crate::{CudaError, Result, cache};

/// The machine code of `text` for GPUs of this compute capability, from the cache if it is there.
pub(crate) fn compile(text: &str, capability: u32) -> Result<Vec<u8>> {
    let release = Part::Nvrtc.load()?.release;
    // Hopper's own matrix instructions need the suffix.
    let suffix = if capability == 90 { "a" } else { "" };
    let architecture = format!("--gpu-architecture=sm_{capability}{suffix}");
    // Without textures and the like to declare, a kernel compiles a fifth sooner.
    let options = [&architecture, "--std=c++17", "--minimal"];
    let key = format!("NVRTC {release} {options:?} {} {text}", *HEADERS_HASH);
    cache::get(&key)
        .map_or_else(|| run_compiler(text, &options).inspect(|code| cache::put(&key, code)), Ok)
}

fn run_compiler(text: &str, options: &[&str]) -> Result<Vec<u8>> {
    let terminated = |text: &str| CString::new(text).expect("sources hold no zero");
    let pointers = |texts: &[CString]| texts.iter().map(|it| it.as_ptr()).collect::<Vec<_>>();
    let (names, headers): (Vec<_>, Vec<_>) =
        HEADERS.iter().map(|(name, text)| (terminated(name), terminated(text))).unzip();
    let options: Vec<_> = options.iter().map(|option| terminated(option)).collect();
    // SAFETY: every string outlives its call, and each buffer has the size that NVRTC asked for.
    unsafe {
        let program = get!(nvrtcCreateProgram(
            terminated(text).as_ptr(),
            c"kernel.cu".as_ptr(),
            names.len() as i32,
            pointers(&headers).as_ptr(),
            pointers(&names).as_ptr(),
        ))?;
        let _owner = Owned::new(program, |mut program| nvrtcDestroyProgram(&mut program));
        let mut size = 0;
        let compiled =
            call!(nvrtcCompileProgram(program, options.len() as i32, pointers(&options).as_ptr()));
        if let Err(failure) = compiled {
            call!(nvrtcGetProgramLogSize(program, &mut size))?;
            let mut log = vec![0 as c_char; size + 1];
            call!(nvrtcGetProgramLog(program, log.as_mut_ptr()))?;
            return Err(CudaError::Compile(format!("{failure}\n{text}{}", owned(log.as_ptr()))));
        }
        call!(nvrtcGetCUBINSize(program, &mut size))?;
        let mut code = vec![0u8; size];
        call!(nvrtcGetCUBIN(program, code.as_mut_ptr().cast()))?;
        Ok(code)
    }
}

//! Turns the foreign functions' statuses into errors.

use std::ffi::{CStr, c_char};

use cudarc::cublaslt::sys::cublasStatus_t;
use cudarc::cudnn::sys::cudnnStatus_t;
use cudarc::driver::sys::CUresult;
use cudarc::nvrtc::sys::nvrtcResult;

use super::libraries::nccl::{self, IN_PROGRESS, Outcome, SUCCESS};
use super::libraries::{cublaslt, cudnn, driver, nvrtc};

/// Calls a foreign function, and names it if it fails. It needs an `unsafe` block around it.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::gpu::status::Status::failure($function($($argument),*)) {
            None => Ok(()),
            Some(cause) => Err($crate::CudaError::Call { function: stringify!($function), cause }),
        }
    };
}

/// As [`call`], for a function that writes its result through its first argument.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::zeroed();
        $crate::gpu::status::call!($function(&mut result, $($argument),*)).map(|()| result)
    }};
}

pub(super) use {call, get};

pub(super) trait Status {
    /// The library's own words, unless the call succeeded.
    fn failure(self) -> Option<String>;
}

/// # Safety
/// `text` is null or ends in a zero.
pub(super) unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: a `text` that is not null ends in a zero, and is copied before this returns.
    let text = if text.is_null() { c"an unknown error" } else { unsafe { CStr::from_ptr(text) } };
    text.to_string_lossy().into_owned()
}

impl Status for CUresult {
    fn failure(self) -> Option<String> {
        // SAFETY: the driver points to a static string, or to none.
        (self as u32 != 0).then(|| unsafe {
            let mut text = std::ptr::null();
            let _ = driver::cuGetErrorString(self, &mut text);
            owned(text)
        })
    }
}

impl Status for nvrtcResult {
    fn failure(self) -> Option<String> {
        // SAFETY: the string is static.
        (self as u32 != 0).then(|| unsafe { owned(nvrtc::nvrtcGetErrorString(self)) })
    }
}

impl Status for cublasStatus_t {
    fn failure(self) -> Option<String> {
        // SAFETY: the string is static.
        (self as u32 != 0).then(|| unsafe { owned(cublaslt::cublasLtGetStatusString(self)) })
    }
}

impl Status for cudnnStatus_t {
    fn failure(self) -> Option<String> {
        // SAFETY: the first string is static, and the second ends before the last zero.
        (self as u32 != 0).then(|| unsafe {
            let mut detail = [0; 512];
            cudnn::cudnnGetLastErrorString(detail.as_mut_ptr(), detail.len() - 1);
            format!("{} {}", owned(cudnn::cudnnGetErrorString(self)), owned(detail.as_ptr()))
        })
    }
}

impl Status for Outcome {
    fn failure(self) -> Option<String> {
        // SAFETY: both strings are static, and the last error needs no communicator.
        (self != SUCCESS && self != IN_PROGRESS).then(|| unsafe {
            let detail = nccl::ncclGetLastError(std::ptr::null_mut());
            format!("{} {}", owned(nccl::ncclGetErrorString(self)), owned(detail))
        })
    }
}

/// A foreign object with the function that destroys it. Its owner is the only user, or holds the
/// lock that the libraries' calls need.
pub(super) struct Owned<T: Copy, S> {
    pub raw: T,
    destroy: unsafe fn(T) -> S,
}

impl<T: Copy, S> Owned<T, S> {
    /// # Safety
    /// `destroy` suits `raw`, and nothing else destroys it.
    pub unsafe fn new(raw: T, destroy: unsafe fn(T) -> S) -> Self {
        Self { raw, destroy }
    }
}

impl<T: Copy, S> Drop for Owned<T, S> {
    fn drop(&mut self) {
        // SAFETY: `new` requires that `destroy` suits `raw`, and that nothing else destroys it.
        unsafe { (self.destroy)(self.raw) };
    }
}

// SAFETY: CUDA's objects belong to a context, not to a thread.
unsafe impl<T: Copy, S> Send for Owned<T, S> {}
// SAFETY: the driver's functions are thread-safe, and the libraries' are called under a lock.
unsafe impl<T: Copy, S> Sync for Owned<T, S> {}

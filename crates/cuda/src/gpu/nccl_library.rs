//! NCCL's functions, as `nccl.h` declares them. cudarc does not look for this library's name.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use libloading::Library;

/// `ncclComm_t`
pub type Comm = *mut c_void;

/// `ncclUniqueId`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclResult_t`, of which 0 is success.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Outcome(pub c_int);

/// Values of `ncclDataType_t` and of `ncclRedOp_t`.
pub const UINT8: c_int = 1;
pub const FLOAT32: c_int = 7;
pub const SUM: c_int = 0;
pub const MAX: c_int = 2;

/// The library, if the system's loader has it or it is loaded already.
pub fn library() -> Option<&'static Library> {
    static LOADED: OnceLock<Library> = OnceLock::new();
    LOADED.get().or_else(|| {
        // SAFETY: NVIDIA's libraries are sound to load.
        let library = unsafe { Library::new("libnccl.so.2") }.ok()?;
        Some(LOADED.get_or_init(|| library))
    })
}

/// Each function needs `Part::Nccl` to have been loaded.
macro_rules! functions {
    ($($name:ident($($argument:ident: $ty:ty),*) -> $result:ty;)*) => {
        pub const NAMES: &[&str] = &[$(stringify!($name)),*];
        $(pub unsafe fn $name($($argument: $ty),*) -> $result {
            // SAFETY: the type is the header's, and the caller vouches for the arguments.
            unsafe {
                let library = library().expect("NCCL is loaded");
                let function = library.get::<unsafe extern "C" fn($($ty),*) -> $result>(stringify!($name));
                function.expect("loading has looked it up")($($argument),*)
            }
        })*
    };
}

functions! {
    ncclGetVersion(version: *mut c_int) -> Outcome;
    ncclGetErrorString(result: Outcome) -> *const c_char;
    ncclGetLastError(comm: Comm) -> *const c_char;
    ncclGetUniqueId(id: *mut UniqueId) -> Outcome;
    ncclCommInitRank(comm: *mut Comm, ranks: c_int, id: UniqueId, rank: c_int) -> Outcome;
    ncclCommGetAsyncError(comm: Comm, error: *mut Outcome) -> Outcome;
    ncclCommAbort(comm: Comm) -> Outcome;
    ncclCommDestroy(comm: Comm) -> Outcome;
    ncclGroupStart() -> Outcome;
    ncclGroupEnd() -> Outcome;
    ncclAllReduce(
        from: *const c_void, to: *mut c_void, count: usize, ty: c_int, op: c_int, comm: Comm,
        stream: CUstream
    ) -> Outcome;
    ncclAllGather(
        from: *const c_void, to: *mut c_void, count: usize, ty: c_int, comm: Comm, stream: CUstream
    ) -> Outcome;
    ncclSend(
        from: *const c_void, count: usize, ty: c_int, peer: c_int, comm: Comm, stream: CUstream
    ) -> Outcome;
    ncclRecv(
        to: *mut c_void, count: usize, ty: c_int, peer: c_int, comm: Comm, stream: CUstream
    ) -> Outcome;
}

//! Runs the engine on the threads of PyTorch's OpenMP.
//!
//! Those spin for milliseconds after each parallel op. A pool of the engine's own would fight them for the cores.

use std::ffi::{c_uint, c_void};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, ThreadId};

use shardwise_runtime::ForkJoin;

use crate::communicator::lock;

/// `GOMP_parallel` of libgomp's ABI, which LLVM's and Intel's runtimes have too: a function, its argument, the
/// number of threads with the caller, and flags.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

static PARALLEL: OnceLock<Parallel> = OnceLock::new();

struct Region<'a> {
    leader: ThreadId,
    help: &'a (dyn Fn() + Sync),
    /// Only the leader touches it.
    lead: Mutex<&'a mut dyn FnMut()>,
}

/// # Safety
/// `address` is that of `GOMP_parallel`, in a library that stays loaded.
pub unsafe fn lender(address: usize) -> ForkJoin {
    // SAFETY: the function at that address has this type.
    PARALLEL.get_or_init(|| unsafe { std::mem::transmute::<usize, Parallel>(address) });
    fork_join
}

fn fork_join(helpers: usize, help: &(dyn Fn() + Sync), lead: &mut dyn FnMut()) {
    let region = Region { leader: thread::current().id(), help, lead: Mutex::new(lead) };
    let parallel = PARALLEL.get().expect("`lender` has set it");
    // SAFETY: the call returns only when all threads have left `enter`, so the region outlives them.
    unsafe { parallel(enter, (&raw const region).cast_mut().cast(), helpers as c_uint + 1, 0) }
}

extern "C" fn enter(region: *mut c_void) {
    // SAFETY: this is the region of `fork_join`, of which other threads use only the parts that are `Sync`.
    let region = unsafe { &*region.cast::<Region>() };
    if thread::current().id() == region.leader { lock(&region.lead)() } else { (region.help)() }
}

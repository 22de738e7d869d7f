//! Tells a dead rank from a slow one.
//!
//! A thread of each rank holds a robust mutex in the shared memory, which the kernel gives up when
//! the process dies. Unlike a socket or a file lock, it is not kept open by a forked child.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use crate::error::{Result, cannot};
use crate::shm::segment::Segment;

/// What a rank shows in the shared memory.
#[repr(C)]
pub struct Mark {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    entered: AtomicU32,
}

/// The rank is present until this is dropped.
pub struct Presence {
    _stay: Sender<()>,
}

impl Presence {
    pub fn enter(segment: &Arc<Segment>, rank: usize) -> Result<Self> {
        let segment = Arc::clone(segment);
        let ((report, locked), (stay, dropped)) = (mpsc::channel(), mpsc::channel());
        let hold = move || {
            let mark = &segment.rank_state(rank).presence;
            let outcome = lock(mark);
            let held = outcome.is_ok();
            let _ = report.send(outcome);
            if held {
                let _ = dropped.recv();
                // SAFETY: this thread holds the mutex, and `segment` keeps it mapped.
                unsafe { libc::pthread_mutex_unlock(mark.mutex.get()) };
            }
        };
        let thread = thread::Builder::new().name("presence".into()).spawn(hold);
        thread.map_err(cannot("start a thread"))?;
        locked.recv().map_err(cannot("start a thread"))?.map_err(cannot("lock a robust mutex"))?;
        Ok(Self { _stay: stay })
    }
}

fn lock(mark: &Mark) -> io::Result<()> {
    let check = |code| if code == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(code)) };
    let mut attributes = MaybeUninit::uninit();
    let attributes = attributes.as_mut_ptr();
    // SAFETY: each object is initialised before its use, and no other rank touches the mutex until
    // `entered` is set.
    unsafe {
        check(libc::pthread_mutexattr_init(attributes))?;
        check(libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED))?;
        check(libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST))?;
        check(libc::pthread_mutex_init(mark.mutex.get(), attributes))?;
        check(libc::pthread_mutexattr_destroy(attributes))?;
        check(libc::pthread_mutex_lock(mark.mutex.get()))?;
    }
    mark.entered.store(1, Release);
    Ok(())
}

/// May miss a rank that has left while another looks too, but never accuses one that is there.
pub fn has_left(mark: &Mark) -> bool {
    if mark.entered.load(Acquire) == 0 {
        return false;
    }
    let mutex = mark.mutex.get();
    // SAFETY: `entered` says that the mutex is initialised. It is unlocked only if it was won.
    unsafe {
        match libc::pthread_mutex_trylock(mutex) {
            0 => {}
            libc::EOWNERDEAD => _ = libc::pthread_mutex_consistent(mutex),
            _ => return false,
        }
        libc::pthread_mutex_unlock(mutex);
    }
    true
}

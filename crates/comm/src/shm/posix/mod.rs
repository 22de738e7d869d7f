//! What shared memory takes from macOS, which has no abstract sockets and, before 14.4, no public futex.
//!
//! It is all POSIX, so the crate's feature `posix` can test it on Linux.

pub mod presence;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, SendFlags};
use rustix::shm::{self, Mode, OFlags};

use super::wait::POLL;
use crate::join::GroupId;

/// Rust and Python ignore SIGPIPE anyway.
pub const SEND_FLAGS: SendFlags = SendFlags::empty();
pub const RECEIVE_FLAGS: RecvFlags = RecvFlags::empty();

/// Memory of no size yet. It loses its name at once, and so goes with the last process.
pub fn create_memory() -> io::Result<File> {
    // macOS takes at most 31 characters.
    let name = format!("/shardwise-{}", GroupId::random());
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR;
    let memory = shm::open(&name, flags, Mode::RUSR | Mode::WUSR)?;
    shm::unlink(&name)?;
    Ok(memory.into())
}

/// Not in `TMPDIR`, which may differ between ranks, and be too long for a socket's address.
fn path_of(name: &str) -> PathBuf {
    format!("/tmp/{name}-{}", rustix::process::geteuid().as_raw()).into()
}

/// A socket that has its name until it is dropped.
pub struct Listener(pub UnixListener, PathBuf);

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.1);
    }
}

pub fn listen(name: &str) -> io::Result<Listener> {
    let path = path_of(name);
    // A rank 0 that was killed while it waited has left its socket's file.
    if UnixStream::connect(&path).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused) {
        fs::remove_file(&path)?;
    }
    Ok(Listener(UnixListener::bind(&path)?, path))
}

pub fn connect(name: &str) -> io::Result<UnixStream> {
    UnixStream::connect(path_of(name))
}

/// Sleeps while `word` holds `seen`, but not much longer than [`POLL`]. It looks the less often the
/// longer it has `waited`, which lengthens a wait by little, and keeps a rank that hangs from seeming busy.
pub fn sleep(word: &AtomicU32, seen: u32, waited: Duration) {
    let began = Instant::now();
    while word.load(SeqCst) == seen && began.elapsed() < POLL {
        thread::sleep(((waited + began.elapsed()) / 32).clamp(Duration::from_micros(20), POLL));
    }
}

/// Those that [`sleep`] see the change by themselves.
pub fn wake(_word: &AtomicU32) {}

pub fn current_core() -> Option<u32> {
    None
}

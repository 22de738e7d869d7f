//! What shared memory takes from Linux. Neither the memory nor the socket has a file, so nothing can be left behind.

pub mod presence;

use std::fs::File;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{RecvFlags, SendFlags};
use rustix::thread::{futex, sched_getcpu};

use super::wait::POLL;

pub const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;
pub const RECEIVE_FLAGS: RecvFlags = RecvFlags::CMSG_CLOEXEC;

/// Memory of no size yet, which does not count against `/dev/shm`.
pub fn create_memory() -> io::Result<File> {
    Ok(memfd_create("shardwise", MemfdFlags::CLOEXEC)?.into())
}

/// A socket that has its name until it is dropped.
pub struct Listener(pub UnixListener);

pub fn listen(name: &str) -> io::Result<Listener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?).map(Listener)
}

pub fn connect(name: &str) -> io::Result<UnixStream> {
    UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Sleeps while `word` holds `seen`, but no longer than [`POLL`].
pub fn sleep(word: &AtomicU32, seen: u32, _waited: Duration) {
    let limit = futex::Timespec { tv_sec: 0, tv_nsec: POLL.subsec_nanos().into() };
    // However it ends, the caller looks for itself what has happened.
    let _ = futex::wait(word, futex::Flags::empty(), seen, Some(&limit));
}

/// Wakes those that [`sleep`] on `word`, which has changed.
pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
}

pub fn current_core() -> Option<u32> {
    Some(sched_getcpu() as u32)
}

//! Waits that leave the interpreter to other threads, and that Ctrl-C ends.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;

use crate::errors::Error;

/// How long a signal may go unnoticed.
pub const POLL: Duration = Duration::from_millis(50);
/// That of a program's main thread, which the jobs are written for.
const STACK_BYTES: usize = 8 << 20;

pub fn spawn(work: impl FnOnce() + Send + 'static) -> PyResult<()> {
    thread::Builder::new().name("shardwise".into()).stack_size(STACK_BYTES).spawn(work)?;
    Ok(())
}

/// The next message, or what a signal's handler raises before it comes.
pub fn receive<T: Send>(py: Python<'_>, messages: &mut Receiver<T>) -> PyResult<T> {
    loop {
        py.check_signals()?;
        let messages = &mut *messages;
        match py.detach(move || messages.recv_timeout(POLL)) {
            Ok(message) => return Ok(message),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::new_err("shardwise has panicked"));
            }
        }
    }
}

/// Does `work` on another thread. After an interrupt it is left to end there by itself.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, mut result) = mpsc::channel();
    spawn(move || drop(sender.send(work())))?;
    receive(py, &mut result)
}

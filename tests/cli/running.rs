//! A command that is caught in mid-run.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use socket2::Socket;

use crate::support::Place;

/// A command whose standard error holds only a few lines. It waits there for the test to read on,
/// so however fast it is, it cannot finish before the test has acted.
pub struct Running {
    pub child: Child,
    said: BufReader<Socket>,
}

impl Running {
    /// Starts a command, and returns once it has said a line that starts with `cue`.
    pub fn until(place: &Place, line: &str, cue: &str) -> Self {
        let mut running = Self::start(place, line);
        running.hear(cue);
        running
    }

    pub fn start(place: &Place, line: &str) -> Self {
        // Unlike a pipe's, a socket's buffer can be made small on every Unix.
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (ours, theirs) =
            (Socket::from(OwnedFd::from(ours)), Socket::from(OwnedFd::from(theirs)));
        ours.set_recv_buffer_size(256).unwrap();
        theirs.set_send_buffer_size(256).unwrap();
        let child = place.command(line).stderr(OwnedFd::from(theirs)).spawn().unwrap();
        Self { child, said: BufReader::with_capacity(1, ours) }
    }

    /// Reads on to a line that starts with `cue`, and returns all that it read.
    pub fn hear(&mut self, cue: &str) -> String {
        let mut heard = String::new();
        while !heard.lines().any(|line| line.starts_with(cue)) {
            assert!(self.said.read_line(&mut heard).unwrap() > 0, "it never said {cue:?}: {heard}");
        }
        heard
    }

    /// Sends a signal, and returns the exit code and the rest of the messages.
    pub fn end(self, signal: &str) -> (Option<i32>, String) {
        send(signal, self.child.id());
        self.wait()
    }

    /// Lets the command run on, and returns the same.
    pub fn wait(mut self) -> (Option<i32>, String) {
        let mut rest = String::new();
        self.said.read_to_string(&mut rest).unwrap();
        (self.child.wait().unwrap().code(), rest)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn send(signal: &str, process: u32) {
    Command::new("sh").args(["-c", &format!("kill -s {signal} {process}")]).status().unwrap();
}

//! Another program that is spoken to in lines, and that may crash or hang at any time.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

/// Longer lines come in pieces.
const MAX_LINE: u64 = 1 << 16;
const POLL: Duration = Duration::from_millis(20);
/// How long it may take to end by itself, as some save an opening book first.
const GRACE: Duration = Duration::from_secs(2);

pub struct Process {
    child: Child,
    lines: Receiver<String>,
    /// The last line of its standard error, which may say why it crashed.
    complaint: Arc<Mutex<String>>,
    timeout: Duration,
    owes_an_answer: bool,
}

impl Process {
    /// `timeout` is how long it may take over an answer, beyond the time on its clock.
    pub fn start(
        command: &str,
        directory: Option<&Path>,
        timeout: Duration,
    ) -> Result<Self, String> {
        let words = shlex::split(command).unwrap_or_default();
        let (program, arguments) = words.split_first().ok_or("has no command")?;
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // In a group of its own it misses the terminal's Ctrl-C, and its children can be ended too.
        command.process_group(0).current_dir(directory.unwrap_or(Path::new(".")));
        let mut child = command.spawn().map_err(|cause| format!("cannot be started: {cause}"))?;

        let (output, errors) =
            child.stdout.take().zip(child.stderr.take()).expect("they were piped");
        let ((sender, lines), complaint) =
            (mpsc::sync_channel(1024), Arc::new(Mutex::new(String::new())));
        thread::spawn(move || lines_of(output).try_for_each(|line| sender.send(line)));
        let latest = complaint.clone();
        thread::spawn(move || {
            for line in lines_of(errors).filter(|line| !line.is_empty()) {
                *latest.lock().expect("nothing panics with it") = line;
            }
        });
        Ok(Self { child, lines, complaint, timeout, owes_an_answer: false })
    }

    /// A program that has ended is noticed when it is next asked.
    pub fn tell(&mut self, line: &str) {
        self.child.stdin.as_mut().map(|input| input.write_all(format!("{line}\n").as_bytes()));
    }

    /// Sends `question`, and skips lines until `recognise` takes one.
    pub fn ask<T>(
        &mut self,
        question: &str,
        (clock, stop): (Duration, &AtomicBool),
        recognise: impl Fn(&str) -> Option<T>,
    ) -> Result<T, String> {
        self.tell(question);
        self.owes_an_answer = true;
        let (began, patience) = (Instant::now(), self.timeout + clock);
        let mut has_ended = false;
        while began.elapsed() < patience && !stop.load(Ordering::Relaxed) {
            match self.lines.recv_timeout(POLL).map(|line| recognise(&line)) {
                Ok(Some(answer)) => {
                    self.owes_an_answer = false;
                    return Ok(answer);
                }
                Err(RecvTimeoutError::Disconnected) => return Err(self.obituary(question)),
                // A child of its own may be keeping the pipe open.
                Err(_) if has_ended => return Err(self.obituary(question)),
                Err(_) => has_ended = !matches!(self.child.try_wait(), Ok(None)),
                Ok(None) => {}
            }
        }
        Err(format!(
            "hangs: it has not answered `{question}` in {patience:.0?} (--timeout allows more)"
        ))
    }

    fn obituary(&mut self, question: &str) -> String {
        self.wait_briefly();
        thread::sleep(POLL);
        let status = self
            .child
            .try_wait()
            .ok()
            .flatten()
            .map_or("it closed its output".into(), |it| it.to_string());
        let complaint: String =
            self.complaint.lock().expect("nothing panics with it").chars().take(200).collect();
        let last_words =
            if complaint.is_empty() { complaint } else { format!(", saying {complaint:?}") };
        format!("crashed at `{question}` ({status}){last_words}")
    }

    fn wait_briefly(&mut self) {
        let began = Instant::now();
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < GRACE {
            thread::sleep(POLL / 4);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.owes_an_answer {
            self.tell("quit");
            drop(self.child.stdin.take());
            self.wait_briefly();
        }
        // It fails if the program and all its children have ended.
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

fn lines_of(source: impl Read) -> impl Iterator<Item = String> {
    let mut source = BufReader::new(source);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read = source.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).ok()?;
        (read > 0).then(|| String::from_utf8_lossy(&line).trim().into())
    })
}

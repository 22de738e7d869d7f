//! The commands. A job runs on a thread of its own, so that the caller's can answer signals.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};

use pyo3::prelude::*;
use serde_json::json;
use shardwise::jobs::{self, Event, Monitor};

use crate::errors::of_job;
use crate::waiting::{interruptibly, receive, spawn};

enum Message {
    /// An event's kind and its JSON. The job waits until the sender is dropped.
    Event(&'static str, String, Sender<()>),
    Ended(shardwise::Result<String>),
}

struct Relay {
    messages: Sender<Message>,
    /// The kinds of event that the caller wants.
    wanted: Vec<String>,
    stop: Arc<AtomicBool>,
}

impl Monitor for Relay {
    fn observe(&mut self, event: Event<'_>) {
        let (kind, content) = match event {
            Event::Step { step, epoch, loss, samples_per_second, .. } => (
                "step",
                json!({ "step": step, "epoch": epoch, "loss": loss, "samples_per_second": samples_per_second }),
            ),
            Event::Metrics(row) if row.val_loss.is_some() => ("epoch", json!(row)),
            Event::Text(text) => ("text", json!(text)),
            Event::Notice(text) => ("notice", json!(text)),
            Event::Skipped(skipped) => ("notice", json!(format!("left out {skipped}"))),
            _ => return,
        };
        if self.wanted.iter().any(|it| it == kind) {
            let (heard, wait) = mpsc::channel();
            drop(self.messages.send(Message::Event(kind, content.to_string(), heard)));
            let _ = wait.recv();
        }
    }

    fn should_stop(&mut self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}

/// Runs a command and gives its JSON. If `listener` or a signal's handler raises, a run saves before
/// that is raised here. A second interrupt does not wait for it.
#[pyfunction]
pub fn run(
    py: Python<'_>,
    program: Vec<OsString>,
    arguments: Vec<OsString>,
    verbose: bool,
    wanted: Vec<String>,
    listener: Bound<'_, PyAny>,
) -> PyResult<String> {
    let ((sender, mut messages), stop) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
    let mut relay = Relay { messages: sender, wanted, stop: stop.clone() };
    spawn(move || {
        let ended = shardwise::cli::run_hosted(&program, arguments, verbose, &mut relay);
        drop(relay.messages.send(Message::Ended(ended)));
    })?;
    let raised = loop {
        let heard = match receive(py, &mut messages) {
            Ok(Message::Ended(ended)) => return ended.map_err(of_job),
            Ok(Message::Event(kind, content, _heard)) => {
                listener.call1((kind, content)).inspect_err(|_| stop.store(true, Ordering::Relaxed))
            }
            Err(interrupt) => Err(interrupt),
        };
        if let Err(raised) = heard {
            break raised;
        }
    };
    stop.store(true, Ordering::Relaxed);
    loop {
        match receive(py, &mut messages)? {
            Message::Event(..) => {}
            Message::Ended(Err(shardwise::Error::Stopped { run, step, .. })) => {
                let note = format!(
                    "The run is kept as of step {step}. Go on with shardwise.train(resume={run:?}), \
                     and give the dataset again if it was arrays."
                );
                return raised.add_note(py, note).and(Err(raised));
            }
            Message::Ended(_) => return Err(raised),
        }
    }
}

/// The JSON of a trained model's description. It may have to be downloaded first.
#[pyfunction]
pub fn describe(py: Python<'_>, run: PathBuf) -> PyResult<String> {
    let description = interruptibly(py, || jobs::describe(run))?.map_err(of_job)?;
    serde_json::to_string(&description)
        .map_err(|cause| crate::errors::Error::new_err(cause.to_string()))
}

/// The whole command line. It gives the exit code.
#[pyfunction]
pub fn main(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| shardwise::cli::main(&program, arguments))
}

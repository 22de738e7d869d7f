//! Runs a job on a thread of its own, so that the caller's can answer signals and call back.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};

use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use serde::Serialize;
use serde_json::json;
use shardwise::jobs::{Event, Monitor, ProgressDisplay, Spelling};

use crate::errors::of_job;
use crate::keywords::Plain;
use crate::waiting::{receive, spawn};

/// What is called with each `step`, `epoch` or `text`.
pub type Callbacks<'py> = HashMap<String, Bound<'py, PyAny>>;

enum Message {
    /// A callback's name and its argument. The job waits until the sender is dropped.
    Event(&'static str, Plain, Sender<()>),
    Notice(String),
    /// With what to say of a run that has stopped and can be resumed.
    Ended(PyResult<Plain>, Option<String>),
}

/// The job's end of the line.
pub struct Relay {
    /// Without one, notices become warnings.
    pub display: Option<ProgressDisplay>,
    messages: Sender<Message>,
    callbacks: Vec<String>,
    stop: Arc<AtomicBool>,
}

impl Relay {
    fn call(&self, callback: &'static str, argument: impl Serialize) {
        if self.callbacks.iter().any(|it| it == callback) {
            let (heard, wait) = mpsc::channel();
            drop(self.messages.send(Message::Event(callback, Plain::of(argument), heard)));
            let _ = wait.recv();
        }
    }

    fn warn(&self, text: String) {
        if self.display.is_none() {
            drop(self.messages.send(Message::Notice(text)));
        }
    }
}

impl Monitor for Relay {
    fn observe(&mut self, event: Event<'_>) {
        self.display.iter_mut().for_each(|display| display.observe(event));
        match event {
            Event::Step { step, epoch, loss, samples_per_second, .. } => self.call(
                "step",
                json!({ "step": step, "epoch": epoch, "loss": loss, "samples_per_second": samples_per_second }),
            ),
            Event::Metrics(row) if row.val_loss.is_some() => self.call("epoch", row),
            Event::Text(text) => self.call("text", text),
            Event::Notice(text) => self.warn(text.into()),
            Event::Skipped(skipped) => self.warn(format!("left out {skipped}")),
            _ => {}
        }
    }

    fn should_stop(&mut self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }
}

/// Gives the result of `job`. If a callback or a signal's handler raises, a run saves before that is
/// raised here. A second interrupt does not wait for it.
pub fn run<T: Serialize>(
    py: Python<'_>,
    callbacks: &Callbacks<'_>,
    job: impl FnOnce(&mut Relay) -> shardwise::Result<T> + Send + 'static,
) -> PyResult<Plain> {
    let ((sender, mut messages), stop) = (mpsc::channel(), Arc::new(AtomicBool::new(false)));
    let names = callbacks.keys().cloned().collect();
    let mut relay = Relay { display: None, messages: sender, callbacks: names, stop: stop.clone() };
    spawn(move || {
        let ended = Spelling::Keywords.during(|| {
            let result = job(&mut relay);
            let stopped = result.as_ref().err();
            let stopped = stopped.filter(|it| matches!(it, shardwise::Error::Stopped { .. }));
            let note = stopped.map(ToString::to_string);
            Message::Ended(result.map(Plain::of).map_err(of_job), note)
        });
        relay.display = None;
        drop(relay.messages.send(ended));
    })?;
    let ask_to_stop = |_: &PyErr| stop.store(true, Ordering::Relaxed);
    let raised = loop {
        let heard = match receive(py, &mut messages) {
            Ok(Message::Ended(result, _)) => return result,
            // The job must see the request before it goes on, to stop at this very step.
            Ok(Message::Event(name, argument, _heard)) => {
                callbacks[name].call1((argument,)).map(drop).inspect_err(ask_to_stop)
            }
            Ok(Message::Notice(text)) => warn(py, &text),
            Err(interrupt) => Err(interrupt),
        };
        if let Err(raised) = heard.inspect_err(ask_to_stop) {
            break raised;
        }
    };
    loop {
        if let Message::Ended(_, note) = receive(py, &mut messages)? {
            note.into_iter().try_for_each(|note| raised.add_note(py, note))?;
            return Err(raised);
        }
    }
}

/// Warns at the line that called the package.
fn warn(py: Python<'_>, text: &str) -> PyResult<()> {
    let text = CString::new(text.replace('\0', "\\0"))?;
    PyErr::warn(py, &py.get_type::<PyUserWarning>(), &text, 2)
}

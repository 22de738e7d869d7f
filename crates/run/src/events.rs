//! TensorBoard's event files.
//!
//! A TensorBoard that is running reads each file once, and moves on only to one whose name sorts
//! later. So each process that writes a run starts a new file, with the run's whole history. The
//! older files are emptied, which leaves every step once on disk. They are not removed, as the Python
//! reader never gets past a file that vanishes under it.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;
use rustix::fs::OFlags;

use crate::{Error, Folder, Result};

const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".shardwise";
/// From this version on, the Python reader heeds the start of a session.
const VERSION: &str = "brain.Event:2";
const SESSION_START: i32 = 1;

/// A run's curves, for `tensorboard --logdir`.
#[derive(Debug)]
pub struct EventFile {
    path: PathBuf,
    file: File,
    last_steps: HashMap<String, u64>,
}

impl EventFile {
    /// Starts the curves of `run` anew. A resumed run adds its earlier values again.
    pub fn create(run: &Folder) -> Result<Self> {
        let open = |name: &str, flags| {
            let opened = run.open_with(name.as_ref(), OFlags::WRONLY | flags);
            opened.map_err(|cause| Error::write(&run.path().join(name), cause))
        };
        let mut last = 0;
        for name in run.list(".")? {
            let number = name.strip_prefix(PREFIX).and_then(|it| it.strip_suffix(SUFFIX));
            if let Some(number) = number.and_then(|it| it.parse::<u32>().ok()) {
                open(&name, OFlags::TRUNC)?;
                last = last.max(u64::from(number));
            }
        }
        // The usual time in the name could sort earlier on another machine.
        let name = format!("{PREFIX}{:06}{SUFFIX}", last + 1);
        let file = open(&name, OFlags::CREATE | OFlags::EXCL)?;
        let mut events = Self { path: run.path().join(name), file, last_steps: HashMap::new() };
        let now = || Event::at(0, SystemTime::now());
        // A session that starts at step 0 has the Python reader drop all that it holds. The default
        // reader drops a curve's later steps when an earlier one comes.
        events.write(&[
            Event { file_version: Some(VERSION.into()), ..now() },
            Event { session_log: Some(SessionLog { status: SESSION_START }), ..now() },
        ])?;
        Ok(events)
    }

    /// Adds a point to each named curve that has not reached `step`, without waiting for the disk.
    pub fn add<'a>(
        &mut self,
        step: u64,
        time: SystemTime,
        scalars: impl IntoIterator<Item = (&'a str, f64)>,
    ) -> Result<()> {
        let mut values = Vec::new();
        for (tag, value) in scalars {
            if self.last_steps.get(tag).is_none_or(|&last| last < step) {
                self.last_steps.insert(tag.into(), step);
                values.push(Value { tag: tag.into(), simple_value: Some(value as f32) });
            }
        }
        self.write(&[Event { summary: Some(Summary { values }), ..Event::at(step, time) }])
    }

    /// Each is a TFRecord: its length and its bytes, each followed by a checksum.
    fn write(&mut self, events: &[Event]) -> Result<()> {
        let mut records = Vec::new();
        for bytes in events.iter().map(Event::encode_to_vec) {
            for part in [&(bytes.len() as u64).to_le_bytes()[..], &bytes] {
                let masked = crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8);
                records.extend_from_slice(part);
                records.extend(masked.to_le_bytes());
            }
        }
        self.file.write_all(&records).map_err(|cause| Error::write(&self.path, cause))
    }
}

/// This and the three below are the parts in use of the messages of TensorFlow's `event.proto`.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a zero is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

impl Event {
    fn at(step: u64, time: SystemTime) -> Self {
        let wall_time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Self { wall_time, step: step as i64, ..Self::default() }
    }
}

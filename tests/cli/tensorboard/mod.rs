//! TensorBoard's event files, against `metrics.jsonl`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use prost::Message;
use serde_json::Value;

use crate::running::Running;
use crate::support::{Place, number};

type Curves = BTreeMap<String, Vec<(u64, f32)>>;

/// An epoch has 6 steps, so only some validations share their step with another row.
const RUN: &str = "train -d data -e 40 -p 4 --threads 1 -o runs/run --checkpoint-every 25";

#[derive(Message)]
struct Event {
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    scalars: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, required, tag = "2")]
    value: f32,
}

/// Every point in every file of `run`, with none dropped as a reader would.
pub fn stored(place: &Place, run: &str) -> Curves {
    let mut curves = Curves::new();
    for path in fs::read_dir(place.path(run)).unwrap().map(|it| it.unwrap().path()) {
        let is_one = path.file_name().unwrap().to_string_lossy().contains("tfevents");
        let bytes = if is_one { fs::read(path).unwrap() } else { Vec::new() };
        // The length of a version's event and its checksum, as TensorFlow's own files start.
        assert!(bytes.is_empty() || bytes.starts_with(b"\x18\0\0\0\0\0\0\0\xa3\x7f\x4b\x22"));
        let mut rest = &bytes[..];
        while let Some(&len) = rest.first_chunk() {
            let (record, later) = rest[12..].split_at(u64::from_le_bytes(len) as usize);
            let Event { step, summary } = Event::decode(record).unwrap();
            for Scalar { tag, value } in summary.unwrap_or_default().scalars {
                curves.entry(tag).or_default().push((step, value));
            }
            rest = &later[4..];
        }
    }
    curves
}

/// The curves that the manual promises for the `metrics.jsonl` of `run`.
pub fn expected(place: &Place, run: &str) -> Curves {
    let mut curves = Curves::new();
    for line in place.text(&format!("{run}/metrics.jsonl")).lines() {
        let mut row: BTreeMap<String, Value> = serde_json::from_str(line).unwrap();
        let step = row.remove("step").unwrap().as_u64().unwrap();
        for (key, value) in &row {
            let is_mean = key.starts_with("train_") && row.contains_key("val_loss");
            let tag = if is_mean { format!("epoch_{key}") } else { key.clone() };
            curves.entry(tag).or_default().push((step, number(value) as f32));
        }
    }
    curves.values_mut().for_each(Vec::dedup);
    curves
}

/// Kills a run that is some rows past its checkpoint.
fn kill(place: &Place, line: &str, step: u64) {
    drop(Running::until(place, line, &format!("step {step}/")));
}

#[test]
fn a_killed_and_resumed_run_has_each_value_once() {
    let place = Place::new();
    kill(&place, RUN, 32);
    assert!(stored(&place, "runs/run")["train_loss"].len() >= 8, "it does not write as it goes");
    kill(&place, "train --resume runs/run", 132);
    place.run("train --resume runs/run");
    let curves = stored(&place, "runs/run");
    assert_eq!((curves.len(), curves["val_loss"].len()), (8, 40));
    assert_eq!(curves, expected(&place, "runs/run"));
}

#[test]
#[ignore = "needs Python with tensorboard"]
fn tensorboard_reads_the_metrics_whether_it_starts_before_or_after_resuming() {
    let place = Place::new();
    kill(&place, &RUN.replace("every 25", "every 1000"), 32);
    let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
    python.args(["-c", include_str!("readers.py")]).current_dir(place.path(""));
    let mut python = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(python.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().parse::<u64>().unwrap() >= 32);

    // The first goes back to the start, and the second to a checkpoint.
    kill(&place, "train --resume runs/run --checkpoint-every 25", 132);
    let (summary, _) = place.run("train --resume runs/run");
    writeln!(python.stdin.take().unwrap(), "{}", summary["steps"]).unwrap();
    let readers: BTreeMap<String, Curves> = serde_json::from_str(&lines.next().unwrap()).unwrap();
    assert!(python.wait().unwrap().success() && readers.len() == 6);
    for (reader, curves) in readers {
        assert_eq!(curves, expected(&place, "runs/run"), "{reader}");
    }
}

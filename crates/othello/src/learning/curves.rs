//! The rounds as TensorBoard's curves, named as in `metrics.jsonl`.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::settings::Round;
use crate::Result;
use crate::library::{EventFile, Folder};

pub(super) struct Curves {
    events: EventFile,
    rounds: usize,
}

impl Curves {
    pub fn new(run: &Folder) -> Result<Self> {
        Ok(Self { events: EventFile::create(run)?, rounds: 0 })
    }

    /// Adds those of `rounds` that it lacks, the last of which has just ended.
    pub fn catch_up(&mut self, rounds: &[Round]) -> Result<()> {
        let (now, end) = (SystemTime::now(), rounds.last().map_or(0.0, |it| it.seconds));
        for round in rounds.iter().skip(self.rounds) {
            let age = Duration::try_from_secs_f64(end - round.seconds).unwrap_or_default();
            let scalars = scalars_of("", &json!(round));
            let scalars = scalars.iter().map(|(tag, value)| (&tag[1..], *value));
            let time = now.checked_sub(age).unwrap_or(now);
            self.events.add(round.round, time, scalars.filter(|it| it.0 != "round"))?;
        }
        self.rounds = rounds.len();
        Ok(())
    }
}

/// The numbers in `value`, each with its path, such as `/trial/wins`.
fn scalars_of(path: &str, value: &Value) -> Vec<(String, f64)> {
    match value {
        Value::Object(all) => {
            all.iter().flat_map(|(key, it)| scalars_of(&format!("{path}/{key}"), it)).collect()
        }
        _ => {
            let number = value.as_f64().or(value.as_bool().map(f64::from));
            Vec::from_iter(number.map(|it| (path.into(), it)))
        }
    }
}

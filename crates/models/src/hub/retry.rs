//! Trying again after a failure that may pass.

use std::thread;
use std::time::Duration;

const RETRIES: u32 = 5;
/// It doubles with each failure in a row.
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// Twice the period over which the hub counts requests.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub(super) enum Failure {
    /// Trying again would give the same.
    Permanent(String),
    /// With how long to wait, if the server said so.
    Transient(String, Option<Duration>),
    /// A transfer broke off, but got further than any before it.
    Progressed(String),
}

impl Failure {
    pub fn into_cause(self) -> String {
        let (Self::Permanent(cause) | Self::Transient(cause, _) | Self::Progressed(cause)) = self;
        cause
    }
}

/// Repeats `attempt` until it succeeds, or has failed too often in a row.
pub(super) fn retry<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, String> {
    let mut failures = 0;
    loop {
        let (cause, wait) = match attempt() {
            Ok(done) => return Ok(done),
            Err(Failure::Permanent(cause)) => return Err(cause),
            Err(Failure::Progressed(cause)) => {
                failures = 0;
                eprintln!("{cause}; going on from there");
                continue;
            }
            Err(Failure::Transient(cause, wait)) => {
                (cause, wait.unwrap_or(FIRST_WAIT * (1 << failures)))
            }
        };
        failures += 1;
        if failures > RETRIES {
            return Err(format!("{cause}, {failures} times in a row; try again later"));
        }
        let seconds = wait.as_secs_f32();
        if wait > LONGEST_WAIT {
            return Err(format!("{cause}; try again in {seconds} s"));
        }
        eprintln!("{cause}; trying again in {seconds} s");
        thread::sleep(wait);
    }
}

//! Watches the workers of one machine, and starts a run again when one of them dies or hangs.
//!
//! Worker 0's standard output comes here. Ahead of its result it has records that end in a zero
//! byte: the run's folder, and then an empty one for each checkpoint.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use crate::comm::{Error, Workers};
use rustix::process::{Pid, Signal, kill_process};
use shardwise_learner::units::shell_word;
use shardwise_run::locate;

use crate::cli::console::Console;
use crate::cli::{Invocation, signals};

/// Set for every worker of a supervisor. After a restart it holds the run's folder.
const VARIABLE: &str = "SHARDWISE_SUPERVISED";
/// The exit code of such a worker that has only lost another.
pub const LOST_OTHERS: u8 = 75;
const POLL: Duration = Duration::from_millis(10);

pub fn is_supervised() -> bool {
    env::var_os(VARIABLE).is_some()
}

/// The folder of the run that this worker was started again for.
pub fn restarted_run() -> Option<PathBuf> {
    env::var_os(VARIABLE).filter(|run| !run.is_empty()).map(PathBuf::from)
}

/// Tells the supervisor, if there is one, of the run's folder or else of a checkpoint.
pub fn report(run: Option<&Path>) {
    if is_supervised() {
        let record = [run.map_or(&[][..], |run| run.as_os_str().as_bytes()), &[0]].concat();
        // Without it a restart begins afresh, which loses time and nothing else.
        let _ = io::stdout().write_all(&record).and_then(|()| io::stdout().flush());
    }
}

/// Runs this same command as `count` workers. After a fault it tries up to `restarts` times more,
/// counted from the last checkpoint.
pub(super) fn supervise(
    invocation: &Invocation<'_>,
    count: usize,
    (restarts, trainer): (u32, &str),
    console: &Console,
) -> Result<u8, Box<dyn std::error::Error>> {
    signals::catch_interrupts()?;
    let (mut run, mut handle, mut tries) = (OsString::new(), None, 0);
    loop {
        let mut workers = invocation.start(count, |rank, command: &mut Command| {
            command.env(VARIABLE, &run);
            command.stdout(if rank == 0 { Stdio::piped() } else { Stdio::null() });
        })?;
        let pipe = workers.children()[0].stdout.take().expect("it was piped");
        let listener = thread::spawn(move || listen(pipe));
        let ended = watch(&mut workers);
        let (heard, opened) = listener.join().expect("reading does not panic")?;
        let mut records: Vec<_> = heard.split(|&byte| byte == 0).collect();
        let result = records.pop().unwrap_or_default();

        let codes = workers.children().iter_mut().map(|child| child.wait().ok()?.code());
        let codes: Vec<_> = codes.collect();
        // A worker that ends with a usual code has said all that there is to say, unless it only
        // stumbled over one that was killed.
        let was_killed =
            matches!(&ended, Err(Error::Worker { status, .. }) if status.code().is_none());
        let refusal = codes.iter().copied().flatten().find(|code| matches!(code, 1 | 2));
        let verdict = codes[0].filter(|&code| code == 0).or(refusal.filter(|_| !was_killed));
        if let Some(code) = verdict {
            crate::cli::check_printed(io::stdout().write_all(result))?;
            return Ok(code as u8);
        }
        let fault =
            match (ended.expect_err("worker 0 has failed"), codes.iter().position(Option::is_none))
            {
                (Error::Worker { status, .. }, Some(rank))
                    if status.code() == Some(LOST_OTHERS.into()) =>
                {
                    format!("worker {rank} hung, and was killed")
                }
                (fault, _) => fault.to_string(),
            };
        if let [folder, saved @ ..] = &records[..] {
            (run, handle) = (OsStr::from_bytes(folder).into(), opened);
            tries = if saved.is_empty() { tries } else { 0 };
        }
        // The folder may have been renamed, and another run may have its name.
        if let Some(handle) = &handle {
            let gone = || format!("{fault}, and the run's folder is gone");
            run = locate(handle, run.as_ref()).ok_or_else(gone)?.into();
        }
        if signals::interrupted() {
            return Err("interrupted".into());
        } else if tries == restarts {
            let after = if restarts > 0 {
                format!(", after {restarts} restarts with no new checkpoint")
            } else {
                String::new()
            };
            let advice = Some(&run).filter(|run| !run.is_empty()).map(|run| {
                let run = shell_word(run.as_ref());
                format!(
                    "\nOnce that is put right, go on with:\n  shardwise {trainer} --resume {run}"
                )
            });
            return Err(format!("{fault}{after}{}", advice.unwrap_or_default()).into());
        }
        tries += 1;
        console.say(format_args!("note: {fault}; starting again ({tries} of {restarts})"));
    }
}

/// All that worker 0 says, and the run's folder, opened as soon as it is named.
fn listen(pipe: impl Read) -> io::Result<(Vec<u8>, Option<File>)> {
    let (mut pipe, mut heard) = (BufReader::new(pipe), Vec::new());
    pipe.read_until(0, &mut heard)?;
    let folder = heard.strip_suffix(&[0]).and_then(|it| File::open(OsStr::from_bytes(it)).ok());
    pipe.read_to_end(&mut heard).map(|_| (heard, folder))
}

/// Waits for the workers, and passes on a request to stop.
fn watch(workers: &mut Workers) -> crate::comm::Result<()> {
    let mut has_passed_on = false;
    while !workers.poll()? {
        if signals::interrupted() && !std::mem::replace(&mut has_passed_on, true) {
            let first = &mut workers.children()[0];
            if let Ok(None) = first.try_wait() {
                // It can only fail if the worker has just ended.
                let _ = kill_process(Pid::from_child(first), Signal::TERM);
            }
        }
        thread::sleep(POLL);
    }
    Ok(())
}

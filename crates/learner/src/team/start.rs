//! Starting the workers of a team, or joining those of a launcher.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{env, panic, thread};

use shardwise_comm::{self as comm, Communicator, GroupId, Launch, Launcher, Options, Workers};
use shardwise_runtime::Team;

use crate::{Error, Result};

/// Larger gradients are reduced where they lie, which is faster than copying them together.
pub const FUSION_LIMIT: usize = 1 << 16;
/// `RANK` and its like are often set with no launcher behind them, so the other ranks get only this
/// long to come.
pub const SCRIPT_JOIN_TIMEOUT: Duration = Duration::from_secs(20);
/// What a main thread usually has, so that a model that builds there builds on a worker too.
const STACK_BYTES: usize = 8 << 20;
const POLL: Duration = Duration::from_millis(20);

/// Runs `work` on `workers` threads that form a team, and returns their results in the order of
/// ranks. They divide the cores among them.
///
/// If one fails or panics, the others' next call to the team fails, and this gives the first cause.
pub fn run_threads<T: Send>(
    workers: usize,
    work: impl Fn(Team) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    check_count(workers)?;
    let (group, work) = (&GroupId::random(), &work);
    let mut results: Vec<_> = thread::scope(|scope| {
        let start = |rank| {
            let thread = thread::Builder::new().name(format!("worker {rank}"));
            let run = move || work(join(rank, workers, group)?);
            thread.stack_size(STACK_BYTES).spawn_scoped(scope, run).expect("a thread can start")
        };
        let threads: Vec<_> = (0..workers).map(start).collect();
        let ended: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        ended.into_iter().map(|it| it.unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
    });
    // The sort is stable, so it moves nothing unless some worker has failed.
    results.sort_by_key(|result| match result {
        Ok(_) => 2,
        Err(Error::Comm(_) | Error::Worker { .. }) => 1,
        Err(_) => 0,
    });
    results.into_iter().collect()
}

/// Runs `work` as one process of a team, and returns this process's result. Call it once, early in
/// `main`.
///
/// Under `mpirun`, `srun` or `torchrun`, the team is the launcher's ranks, however many those are.
/// Otherwise this process is worker 0 of `workers`. It starts the others as copies of this program
/// with the same arguments, and returns once they have ended. They die with it.
pub fn run_processes<T>(workers: usize, work: impl FnOnce(Team) -> Result<T>) -> Result<T> {
    // The copies would wait at a second call, while worker 0 waits at the first for them to end.
    static WAS_CALLED: AtomicBool = AtomicBool::new(false);
    check_count(workers)?;
    if WAS_CALLED.swap(true, Ordering::Relaxed) {
        return Err(Error::Usage("a program can call `run_processes` only once".into()));
    }
    // A shell from `srun --pty` looks like a launch of one, and workers can be started in it.
    if let Some(launch) = Launch::detect()?.filter(|launch| launch.place.size > 1) {
        let mut options = options();
        options.join_timeout = (launch.launcher == Launcher::Script).then_some(SCRIPT_JOIN_TIMEOUT);
        return work(Team::new(Communicator::from_env(&options)?)?);
    } else if workers == 1 {
        return work(Team::default());
    }
    let group = GroupId::random();
    let mut copies = Workers::start_program(None, 1..workers, &group, |_, command| {
        command.args(env::args_os().skip(1));
    })?;
    let result = work(host(workers, group, &mut copies)?);
    // A copy that has left is about to say why. After any other error, dropping them ends them.
    if matches!(result, Ok(_) | Err(Error::Comm(comm::Error::Gone { .. }))) {
        copies.wait()?;
    }
    result
}

/// Joins as worker 0, unless one of the `copies` ends before it has come.
fn host(workers: usize, group: GroupId, copies: &mut Workers) -> Result<Team> {
    let (report, joined) = mpsc::channel();
    thread::spawn(move || report.send(join(0, workers, &group)));
    let mut have_ended = false;
    loop {
        // Copies with little to do may end before this thread hears that they have joined.
        match joined.recv_timeout(if have_ended { 100 * POLL } else { POLL }) {
            Ok(team) => return team,
            Err(RecvTimeoutError::Timeout) if !have_ended => have_ended = copies.poll()?,
            Err(_) => {
                let cause = "the other workers have ended without calling `run_processes`";
                return Err(Error::Failed(cause.into()));
            }
        }
    }
}

fn join(rank: usize, workers: usize, group: &GroupId) -> Result<Team> {
    if workers == 1 {
        return Ok(Team::default());
    }
    Ok(Team::new(Communicator::join(rank, workers, group, &options())?)?)
}

fn options() -> Options {
    let mut options = Options::default();
    options.fusion_limit = FUSION_LIMIT;
    options
}

fn check_count(workers: usize) -> Result<()> {
    if (1..=Workers::MOST).contains(&workers) {
        return Ok(());
    }
    Err(Error::Usage(format!("a machine takes 1 to {} workers, not {workers}", Workers::MOST)))
}

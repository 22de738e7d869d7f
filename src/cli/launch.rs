//! Decides whether this process works alone, starts workers, or is one of them.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use shardwise_learner::team::{FUSION_LIMIT, SCRIPT_JOIN_TIMEOUT};

use crate::comm::{self, Communicator, GroupId, Launch, Launcher, Options, TransportKind, Workers};
use crate::jobs::Team;
use crate::{Error, Result};

use crate::cli::args::WorkerFlags;
use crate::cli::console::Console;

/// The ranks of one machine have usually met by then, so a longer wait is explained.
const USUAL_JOIN: Duration = Duration::from_secs(3);
/// The same for MPI, which is slow to start on a large cluster.
const USUAL_MPI_START: Duration = Duration::from_secs(30);

pub enum Role {
    /// It does the job, alone or with others.
    Worker(Team),
    /// It starts this many workers with its own arguments, and watches them.
    Supervisor(usize),
}

pub fn options(flags: &WorkerFlags) -> Options {
    let mut options = Options::default();
    (options.transport, options.fusion_limit) = (flags.transport, FUSION_LIMIT);
    options.timeout = flags.timeout.map_or(options.timeout, Duration::from_secs);
    options
}

/// `usual` is the number of workers if neither a flag nor a launcher gives one.
pub fn role(flags: &WorkerFlags, usual: usize) -> Result<Role> {
    let wanted = flags.workers.map(usize::from);
    let wants_mpi = flags.transport == Some(TransportKind::Mpi);
    if wanted == Some(1) && !wants_mpi {
        if let Some(variables) = Launch::evidence() {
            note(&format!("with --workers 1 this process runs alone, in spite of {variables}"));
        }
        return alone(flags);
    }
    // A shell from `srun --pty` looks like a launch of one, and workers can be started in it.
    let is_shell = |launch: &Launch| launch.place.size == 1 && wanted > Some(1);
    let launch = explain_wait(USUAL_MPI_START, Launch::detect)?.filter(|it| !is_shell(it));
    let mistake = match (launch, wanted) {
        // Variables that no launcher vouches for, and that contradict the flag, are left over.
        (Some(Launch { launcher: Launcher::Script, place, .. }), Some(wanted))
            if place.size != wanted =>
        {
            return without_launcher(flags, wanted);
        }
        (Some(Launch { place, .. }), Some(wanted)) if place.size != wanted => format!(
            "--workers is {wanted}, but the launcher has started {}; leave the flag out",
            place.size
        ),
        (Some(launch), _) => return join(&launch, flags).map(Role::Worker),
        (None, _) => return without_launcher(flags, wanted.unwrap_or(usual)),
    };
    Err(Error::Usage(mistake))
}

fn without_launcher(flags: &WorkerFlags, count: usize) -> Result<Role> {
    let mistake = match count {
        _ if flags.transport == Some(TransportKind::Mpi) => {
            "--transport mpi needs a launcher: put `mpirun -np N` or `srun` first".into()
        }
        1 => return alone(flags),
        ..=Workers::MOST => return Ok(Role::Supervisor(count)),
        _ => format!("--workers is {count}, but a machine takes up to {}", Workers::MOST),
    };
    Err(Error::Usage(mistake))
}

/// One worker has a communicator only if a transport was asked for, as to try NCCL on one GPU.
fn alone(flags: &WorkerFlags) -> Result<Role> {
    Ok(Role::Worker(match flags.transport {
        None => Team::default(),
        Some(_) => Team::new(Communicator::join(0, 1, &GroupId::random(), &options(flags))?)?,
    }))
}

fn join(launch: &Launch, flags: &WorkerFlags) -> Result<Team> {
    let mut options = options(flags);
    let is_hurried = launch.launcher == Launcher::Script && flags.timeout.is_none();
    options.join_timeout = is_hurried.then_some(SCRIPT_JOIN_TIMEOUT);
    let join = || {
        Communicator::from_env(&options).map_err(|cause| match cause {
            comm::Error::TimedOut { .. } if is_hurried => comm::Error::System(format!(
                "{cause}; to wait longer for ranks that start late, give --timeout SECONDS"
            )),
            cause => cause,
        })
    };
    Ok(Team::new(match launch {
        Launch { launcher: Launcher::Workers, .. } => join()?,
        Launch { group: Some(_), .. } => explain_wait(USUAL_JOIN, join)?,
        Launch { group: None, .. } => explain_wait(USUAL_MPI_START, join)?,
    })?)
}

/// Runs `wait`, which trusts a launcher's variables, and names them if it fails or outlasts `usual`.
fn explain_wait<T>(usual: Duration, wait: impl FnOnce() -> comm::Result<T>) -> Result<T> {
    let Some(variables) = Launch::evidence() else { return Ok(wait()?) };
    let advice = &format!(
        "This process is taken for one of several because of {variables}. If no launcher has \
         started it, unset that or add --workers 1."
    );
    let (done, waiting) = mpsc::channel::<()>();
    let result = thread::scope(|scope| {
        scope.spawn(move || {
            if waiting.recv_timeout(usual) == Err(RecvTimeoutError::Timeout) {
                note(&format!("waiting for the other workers. {advice}"));
            }
        });
        let _done = done;
        wait()
    });
    result.map_err(|cause| comm::Error::System(format!("{cause}\n{advice}")).into())
}

fn note(text: &str) {
    Console::default().say(format_args!("note: {text}"));
}

//! Decides whether this process works alone, starts workers, or is one of them.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use shardwise_learner::team::{FUSION_LIMIT, SCRIPT_JOIN_TIMEOUT};

use crate::comm::{self, Communicator, GroupId, Launch, Launcher, Options, TransportKind, Workers};
use crate::data::spelling::{DEVICE, TIMEOUT, TRANSPORT, WORKERS};
use crate::jobs::{ProgressDisplay, Team};
use crate::{Device, Error, Result};

/// The ranks of one machine have usually met by then, so a longer wait is explained.
const USUAL_JOIN: Duration = Duration::from_secs(3);
/// The same for MPI, which is slow to start on a large cluster.
const USUAL_MPI_START: Duration = Duration::from_secs(30);
const MAX_TIMEOUT: u64 = 1_000_000;

/// The options that [decide a job's workers](crate::jobs::Crew). Each is the flag of that name.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct WorkerOptions {
    /// How many share the work. By default, those that a launcher has started.
    pub workers: Option<usize>,
    /// How they reach each other.
    #[serde(deserialize_with = "transport")]
    pub transport: Option<TransportKind>,
    /// The seconds to wait for one that hangs: 600 by default.
    pub timeout: Option<u64>,
}

pub const TRANSPORTS: &[(&str, TransportKind)] =
    &[("shm", TransportKind::Shm), ("mpi", TransportKind::Mpi), ("nccl", TransportKind::Nccl)];

fn transport<'de, D: Deserializer<'de>>(from: D) -> Result<Option<TransportKind>, D::Error> {
    let name = String::deserialize(from)?;
    let unknown = || de::Error::custom(format!("`{name}` is no transport; use shm, mpi or nccl"));
    TRANSPORTS.iter().find(|it| it.0 == name).map(|it| Some(it.1)).ok_or_else(unknown)
}

impl WorkerOptions {
    pub(crate) fn of_communicator(&self) -> Options {
        let mut options = Options::default();
        (options.transport, options.fusion_limit) = (self.transport, FUSION_LIMIT);
        options.timeout = self.timeout.map_or(options.timeout, Duration::from_secs);
        options
    }

    fn check(&self, device: Device) -> Result<()> {
        Err(Error::Usage(match (self.workers, self.timeout, self.transport) {
            (Some(0), ..) => format!("{WORKERS} must be at least 1"),
            (_, Some(seconds), _) if !(1..=MAX_TIMEOUT).contains(&seconds) => {
                format!("{TIMEOUT} must be from 1 to {MAX_TIMEOUT}, not {seconds}")
            }
            (.., Some(TransportKind::Nccl)) if device != Device::Cuda => {
                format!("{TRANSPORT:#}nccl is for train, bench and eval with {DEVICE:#}cuda")
            }
            _ => return Ok(()),
        }))
    }
}

pub enum Role {
    /// It does the job, alone or with others.
    Worker(Team),
    /// It starts this many workers.
    Starter(usize),
}

/// `usual` is the number of workers if neither an option nor a launcher gives one.
pub fn role(flags: &WorkerOptions, usual: usize, device: Device) -> Result<Role> {
    flags.check(device)?;
    let wanted = flags.workers;
    let wants_mpi = flags.transport == Some(TransportKind::Mpi);
    if wanted == Some(1) && !wants_mpi {
        if let Some(variables) = Launch::evidence() {
            note(&format!("with {WORKERS:#}1 this process runs alone, in spite of {variables}"));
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
            "{WORKERS} is {wanted}, but the launcher has started {}; leave it out",
            place.size
        ),
        (Some(launch), _) => return join(&launch, flags).map(Role::Worker),
        (None, _) => return without_launcher(flags, wanted.unwrap_or(usual)),
    };
    Err(Error::Usage(mistake))
}

fn without_launcher(flags: &WorkerOptions, count: usize) -> Result<Role> {
    let mistake = match count {
        _ if flags.transport == Some(TransportKind::Mpi) => {
            format!("{TRANSPORT:#}mpi needs a launcher: put `mpirun -np N` or `srun` first")
        }
        1 => return alone(flags),
        ..=Workers::MOST => return Ok(Role::Starter(count)),
        _ => format!("{WORKERS} is {count}, but a machine takes up to {}", Workers::MOST),
    };
    Err(Error::Usage(mistake))
}

/// One worker has a communicator only if a transport was asked for, as to try NCCL on one GPU.
fn alone(flags: &WorkerOptions) -> Result<Role> {
    Ok(Role::Worker(match flags.transport {
        None => Team::default(),
        Some(_) => {
            Team::new(Communicator::join(0, 1, &GroupId::random(), &flags.of_communicator())?)?
        }
    }))
}

fn join(launch: &Launch, flags: &WorkerOptions) -> Result<Team> {
    let mut options = flags.of_communicator();
    let is_hurried = launch.launcher == Launcher::Script && flags.timeout.is_none();
    options.join_timeout = is_hurried.then_some(SCRIPT_JOIN_TIMEOUT);
    let join = || {
        Communicator::from_env(&options).map_err(|cause| match cause {
            comm::Error::TimedOut { .. } if is_hurried => comm::Error::System(format!(
                "{cause}; to wait longer for ranks that start late, give {TIMEOUT:#}SECONDS"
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
         started it, unset that or add {WORKERS:#}1."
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

/// A launcher may end all workers when the first fails, so they wait until worker 0 has had its say.
pub fn part_with(team: &Team, error: Option<&Error>) {
    match team.world() {
        Some(world) if error.is_some_and(breaks_team) => world.canceller().cancel(),
        Some(mut world) => drop(world.barrier()),
        None => {}
    }
}

/// Whether the workers may no longer be in step.
pub fn breaks_team(error: &Error) -> bool {
    matches!(root_cause(error), Error::Engine(_) | Error::Comm(_))
}

pub fn root_cause(error: &Error) -> &Error {
    if let Error::Stopped { cause, .. } = error { cause } else { error }
}

fn note(text: &str) {
    ProgressDisplay::default().say(format_args!("note: {text}"));
}

//! Decides whether this process works alone, starts workers, or is one of them.

use std::time::Duration;

use crate::comm::{Communicator, Launch, Options, TransportKind, Workers};
use crate::jobs::Team;
use crate::{Error, Result};

use crate::cli::args::WorkerFlags;

/// Larger gradients are reduced where they lie, which is faster than copying them together.
const FUSION_LIMIT: usize = 1 << 16;

pub enum Role {
    /// It does the job, alone or with others.
    Worker(Team),
    /// It starts this many workers with its own arguments, and watches them.
    Supervisor(usize),
}

pub fn options(flags: &WorkerFlags) -> Options {
    let mut options = Options::default();
    (options.transport, options.fusion_limit) = (flags.transport, FUSION_LIMIT);
    options.timeout = Duration::from_secs(flags.timeout);
    options
}

/// `usual` is the number of workers if neither a flag nor a launcher gives one.
pub fn role(flags: &WorkerFlags, usual: usize) -> Result<Role> {
    let wanted = flags.workers.map(usize::from);
    // A shell from `srun --pty` looks like a launch of one, and workers can be started in it.
    let launched = Launch::detect()?.map(|launch| launch.place.size);
    let is_shell = launched == Some(1) && wanted.is_some_and(|wanted| wanted > 1);
    let mistake = match (launched.filter(|_| !is_shell), wanted) {
        (Some(size), Some(wanted)) if size != wanted => {
            format!(
                "--workers is {wanted}, but the launcher has started {size}; leave the flag out"
            )
        }
        (None, _) if flags.transport == Some(TransportKind::Mpi) => {
            "--transport mpi needs a launcher: put `mpirun -np N` or `srun` first".into()
        }
        (None, Some(wanted)) if wanted > Workers::MOST => {
            format!("--workers is {wanted}, but a machine takes up to {}", Workers::MOST)
        }
        (None, _) if wanted.unwrap_or(usual) > 1 => {
            return Ok(Role::Supervisor(wanted.unwrap_or(usual)));
        }
        (None, _) if flags.transport.is_none() => return Ok(Role::Worker(Team::default())),
        _ => return Ok(Role::Worker(Team::new(Communicator::from_env(&options(flags))?)?)),
    };
    Err(Error::Usage(mistake))
}

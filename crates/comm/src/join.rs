//! Finds the other ranks, and chooses the transport.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use crate::communicator::Communicator;
use crate::element::Op;
use crate::error::{Error, Result};
use crate::launcher::{Launch, Launcher, Place};
use crate::machines::Machines;
use crate::mpi::Mpi;
use crate::shm::Shm;
use crate::system::machine;
use crate::transport::Alone;
use crate::workers::{MOST_WORKERS, follow_parent};

/// A transport that comes with the crate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransportKind {
    /// Shared memory, on one machine.
    Shm,
    /// The installed MPI.
    Mpi,
    /// NVIDIA's NCCL, for what is on a GPU. The host's own calls go as they do by default.
    Nccl,
}

/// A communicator's settings, which should be the same on all ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// By default shared memory where all ranks are on one machine, and otherwise MPI.
    pub transport: Option<TransportKind>,
    /// The most values in the fusion buffer. By default 2²⁰.
    pub fusion_limit: usize,
    /// How long to wait for a rank that lives but does nothing. By default 10 minutes.
    pub timeout: Duration,
    /// How long the ranks of one machine wait for each other to join. By default `timeout`.
    pub join_timeout: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        let timeout = Duration::from_secs(600);
        Self { transport: None, fusion_limit: 1 << 20, timeout, join_timeout: None }
    }
}

/// The name by which the ranks of one machine find each other. It converts to and from text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GroupId(String);

impl GroupId {
    /// An id that no other group has.
    pub fn random() -> Self {
        // A forked process has its parent's hash keys.
        let salt = (std::process::id(), std::time::SystemTime::now());
        Self(format!("{:016x}", RandomState::new().hash_one(salt)))
    }
}

impl From<String> for GroupId {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Communicator {
    /// Joins the group that this process's launcher started. With no launcher, it is a world of one.
    pub fn from_env(options: &Options) -> Result<Self> {
        let Some(Launch { launcher, place, group }) = Launch::detect()? else {
            return Self::join(0, 1, &GroupId::random(), options);
        };
        follow_parent()?;
        let has_mpi =
            !matches!(launcher, Launcher::Workers | Launcher::Torchrun | Launcher::Script);
        let wants_mpi = options.transport == Some(TransportKind::Mpi);
        match group {
            Some(group) if !(has_mpi && wants_mpi) => Self::on_one_machine(place, &group, options),
            _ if has_mpi => Self::through_mpi(launcher, place, options),
            _ => Err(Error::Invalid(
                "torchrun has spread the ranks over several machines: use mpirun or srun".into(),
            )),
        }
    }

    /// Joins the `size` ranks on this machine that give the same id, and waits for them all.
    pub fn join(rank: usize, size: usize, group: &GroupId, options: &Options) -> Result<Self> {
        Self::on_one_machine(Place { rank, local_rank: rank, size }.check()?, group, options)
    }

    fn on_one_machine(place: Place, group: &GroupId, options: &Options) -> Result<Self> {
        if options.transport == Some(TransportKind::Mpi) {
            return Err(Error::Invalid("MPI needs its launcher: start with mpirun or srun".into()));
        }
        if place.size == 1 {
            return Self::over(Box::new(Alone), place, options);
        }
        if place.size > MOST_WORKERS {
            let limit =
                format!("at most {MOST_WORKERS} ranks can share memory, not {}", place.size);
            return Err(Error::Invalid(limit));
        }
        let ranks: Vec<_> = (0..place.size).collect();
        Self::over(Box::new(Shm::join(place.rank, &ranks, group, options)?), place, options)
    }

    fn through_mpi(launcher: Launcher, mut place: Place, options: &Options) -> Result<Self> {
        let mut world = Self::over(Box::new(Mpi::join(launcher, place)?), place, options)?;
        let machines = world.all_gather_uneven(machine().unwrap_or_default().as_bytes())?;
        if launcher == Launcher::OtherMpi {
            let is_here = |machine: &&Vec<u8>| **machine == machines[place.rank];
            place.local_rank = machines[..place.rank].iter().filter(is_here).count();
            world.set_local_rank(place.local_rank);
        }
        let is_one_machine = machines.iter().all(|name| !name.is_empty() && *name == machines[0]);
        match options.transport {
            Some(TransportKind::Mpi) => world.place_on(&machines, false),
            _ if is_one_machine => Self::on_one_machine(place, &world.new_group_id()?, options),
            None | Some(TransportKind::Nccl) => world.place_on(&machines, true),
            Some(_) => Err(Error::Invalid(
                "the ranks are not on one machine, so they cannot share memory: use MPI".into(),
            )),
        }
    }

    /// Names this rank's machine, so that large all-reduces go within each machine first: through
    /// shared memory with `shares_memory`, and otherwise through the transport. It is a collective,
    /// for a communicator [`over`](Self::over) a transport of the caller's own.
    pub fn on_machine(mut self, name: &str, shares_memory: bool) -> Result<Self> {
        let names = self.all_gather_uneven(name.as_bytes())?;
        let mut anyone_declines = [u32::from(!shares_memory)];
        self.all_reduce(&mut anyone_declines, Op::Max)?;
        self.place_on(&names, anyone_declines == [0])
    }

    fn place_on(mut self, names: &[Vec<u8>], shares_memory: bool) -> Result<Self> {
        let Some(mut machines) = Machines::new(names, self.rank()) else { return Ok(self) };
        if shares_memory {
            let neighbours = &machines.neighbours;
            let group = GroupId(format!("{} {}", self.new_group_id()?, neighbours[0]));
            if (2..=MOST_WORKERS).contains(&neighbours.len()) {
                machines.local =
                    Some(Box::new(Shm::join(self.rank(), neighbours, &group, self.options())?));
            }
        }
        self.set_machines(machines)?;
        Ok(self)
    }

    /// A random id, the same on all ranks.
    fn new_group_id(&mut self) -> Result<GroupId> {
        let mut group = GroupId::random().0.into_bytes();
        self.broadcast(&mut group, 0)?;
        Ok(GroupId(String::from_utf8_lossy(&group).into()))
    }
}

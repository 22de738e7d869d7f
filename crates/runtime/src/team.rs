//! The workers that compute one job together.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use shardwise_comm::{Communicator, Counters, Element, Op, Result};
use shardwise_cuda::Group;

use crate::Device;

/// This process's place among the workers of a job. The default is a team of one.
///
/// Every worker makes the same calls with the same options. Clones share the communicator.
/// Its calls wait for as long as a worker is busy with other work, and time out on one that is idle.
#[derive(Clone, Default)]
pub struct Team(Option<Arc<Member>>);

struct Member {
    world: Arc<Mutex<Communicator>>,
    rank: usize,
    size: usize,
    transport: &'static str,
    on_machine: usize,
    threads: usize,
}

impl Team {
    /// The ranks of `world`, all of which must call this.
    pub fn new(mut world: Communicator) -> Result<Self> {
        world.start_heartbeat()?;
        let machine = shardwise_comm::boot_id().unwrap_or_default();
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores =
            status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default();
        let mut count_alike = |text: &str| {
            let all = world.all_gather_uneven(text.as_bytes())?;
            Result::<_>::Ok(all.iter().filter(|other| *other == text.as_bytes()).count())
        };
        let (on_machine, on_cores) = (count_alike(&machine)?, count_alike(&(machine + cores))?);
        // The count of threads decides the order of sums, and copies of a weight must stay equal.
        let mut fewest = [-((shardwise_cpu::cores() / on_cores).max(1) as i64)];
        world.all_reduce(&mut fewest, Op::Max)?;
        let (rank, size, transport) = (world.rank(), world.size(), world.transport());
        let (world, threads) = (Arc::new(Mutex::new(world)), -fewest[0] as usize);
        Ok(Self(Some(Arc::new(Member { world, rank, size, transport, on_machine, threads }))))
    }

    /// This worker's number, from 0. Worker 0 writes the files.
    pub fn rank(&self) -> usize {
        self.0.as_ref().map_or(0, |member| member.rank)
    }

    /// The number of workers.
    pub fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |member| member.size)
    }

    /// Every worker's `part`, in the order of ranks.
    pub fn gather<T: Pod>(&self, part: &[T]) -> Result<Vec<Vec<T>>> {
        self.patiently(|world| world.all_gather_uneven(part))
            .unwrap_or_else(|| Ok(vec![part.into()]))
    }

    /// Replaces `values` by their sums over all workers.
    pub fn sum<T: Element>(&self, values: &mut [T]) -> Result<()> {
        self.patiently(|world| world.all_reduce(values, Op::Sum)).unwrap_or(Ok(()))
    }

    /// Replaces `values` by those of worker 0.
    pub fn broadcast<T: Pod>(&self, values: &mut [T]) -> Result<()> {
        self.broadcast_from(0, values)
    }

    /// Replaces `values` by those of the worker `root`.
    pub fn broadcast_from<T: Pod>(&self, root: usize, values: &mut [T]) -> Result<()> {
        self.patiently(|world| world.broadcast(values, root)).unwrap_or(Ok(()))
    }

    /// What this worker has sent so far, and how long it has waited for the others.
    pub fn counters(&self) -> Counters {
        self.world().map(|world| world.counters()).unwrap_or_default()
    }

    /// The name of the transport for `device`'s tensors, which is `none` for a team of one.
    pub fn transport(&self, device: Device) -> &'static str {
        if device == Device::Cuda && self.group().is_some_and(|group| group.uses_nccl()) {
            return "nccl";
        }
        self.0.as_ref().map_or("none", |member| member.transport)
    }

    /// The number of workers that share this machine.
    pub fn on_machine(&self) -> usize {
        self.0.as_ref().map_or(1, |member| member.on_machine)
    }

    /// The threads that every worker has cores for, unless it is alone.
    pub fn threads(&self) -> Option<usize> {
        self.0.as_ref().map(|member| member.threads)
    }

    /// The communicator, unless the team was made without one.
    #[doc(hidden)]
    pub fn world(&self) -> Option<MutexGuard<'_, Communicator>> {
        Some(self.0.as_ref()?.world.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(crate) fn patiently<T>(&self, call: impl FnOnce(&mut Communicator) -> T) -> Option<T> {
        self.world().map(|mut world| world.patiently(call))
    }

    /// The communicator, for a GPU to share.
    pub(crate) fn group(&self) -> Option<Group> {
        Some(Group::new(self.0.as_ref()?.world.clone()))
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {} of {}", self.rank(), self.size())
    }
}

//! Runs a job on workers that are threads of this process, and so share its data.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use crate::comm::{self, Communicator, GroupId};
use crate::data::Skipped;
use crate::jobs::{Event, Monitor, Spelling, Team};
use crate::launch::{self, Role, WorkerOptions, root_cause};
use crate::{Device, Error, Result};

/// That of a program's main thread, which the jobs are written for.
const STACK_BYTES: usize = 8 << 20;
/// Threads meet at once, unless one could not be started.
const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

/// The workers of a job that this process runs: the one that a launcher such as `mpirun` has made
/// it, or else all of them, as threads. None is started again after a fault.
pub struct Crew {
    role: Role,
    options: comm::Options,
}

impl Crew {
    /// Joins a launcher's other processes, if there are any. A long wait for them is explained on
    /// standard error. `usual` is the number of workers if nothing else gives one, and `device` is
    /// where they will compute.
    pub fn gather(options: &WorkerOptions, usual: usize, device: Device) -> Result<Self> {
        Ok(Self { role: launch::role(options, usual, device)?, options: options.of_communicator() })
    }

    /// Whether worker 0, which writes the run and reports on it, is in this process.
    pub fn has_worker_0(&self) -> bool {
        !matches!(&self.role, Role::Worker(team) if team.rank() > 0)
    }

    /// Has each worker do `job` with its team. The first works on this thread, is watched by
    /// `monitor`, and gives the result.
    pub fn run<T>(
        mut self,
        monitor: &mut dyn Monitor,
        job: impl Fn(&Team, &mut dyn Monitor) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let count = match self.role {
            Role::Worker(team) => return leave(&team, job(&team, monitor)),
            Role::Starter(count) => count,
        };
        self.options.join_timeout = Some(JOIN_TIMEOUT);
        let (job, group, spelling) = (Arc::new(job), GroupId::random(), Spelling::current());
        let join = move |rank| Team::new(Communicator::join(rank, count, &group, &self.options)?);
        let (sender, remarks) = mpsc::channel();
        let start = |rank| {
            let (job, join, mut outbox) = (Arc::clone(&job), join.clone(), Outbox(sender.clone()));
            let work = move || {
                // If this fails, so does worker 0.
                let Ok(team) = join(rank) else { return };
                let result = job(&team, &mut outbox);
                if let Err(cause @ Error::Engine(_)) = result.as_ref().map_err(root_cause) {
                    drop(outbox.0.send(Remark::Failure(format!("worker {rank}: {cause}"))));
                }
                drop(leave(&team, result));
            };
            let builder = thread::Builder::new().name(format!("worker {rank}"));
            builder.stack_size(STACK_BYTES).spawn(move || spelling.during(work))
        };
        let others: Result<Vec<_>, _> = (1..count).map(start).collect();
        let others =
            others.map_err(|it| comm::Error::System(format!("cannot start a worker: {it}")))?;

        let (team, mut inbox) = (join(0)?, Inbox { remarks, monitor });
        let result = leave(&team, job(&team, &mut inbox));
        inbox.pass_on();
        // After a fault one of them may hang, and it is left to itself.
        if !result.as_ref().is_err_and(launch::breaks_team) {
            others.into_iter().for_each(|other| drop(other.join()));
        }
        result
    }
}

fn leave<T>(team: &Team, result: Result<T>) -> Result<T> {
    launch::part_with(team, result.as_ref().err());
    result
}

/// What only another worker knows.
enum Remark {
    Skipped(Skipped),
    /// One that the workers cannot agree on, as it comes within a step.
    Failure(String),
}

/// The monitor of every worker but the first.
struct Outbox(Sender<Remark>);

impl Monitor for Outbox {
    fn observe(&mut self, event: Event<'_>) {
        if let Event::Skipped(skipped) = event {
            drop(self.0.send(Remark::Skipped(skipped.clone())));
        }
    }
}

/// Worker 0's monitor, which hears the others' remarks too.
struct Inbox<'a> {
    remarks: Receiver<Remark>,
    monitor: &'a mut dyn Monitor,
}

impl Inbox<'_> {
    fn pass_on(&mut self) {
        for remark in self.remarks.try_iter() {
            self.monitor.observe(match &remark {
                Remark::Skipped(skipped) => Event::Skipped(skipped),
                Remark::Failure(text) => Event::Notice(text),
            });
        }
    }
}

impl Monitor for Inbox<'_> {
    fn observe(&mut self, event: Event<'_>) {
        self.pass_on();
        self.monitor.observe(event);
    }

    fn should_stop(&mut self) -> bool {
        self.monitor.should_stop()
    }
}

//! Starts copies of this program as the ranks of a group on one machine.

use std::io;
use std::ops::Range;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, getpgid, getpid, getppid, kill_process};

use crate::error::{Error, Result, cannot};
use crate::join::GroupId;
use crate::launcher::{GROUP, RANK, SIZE};

pub(crate) const MOST_WORKERS: usize = 256;
/// After one worker fails, the time that the others have to notice and stop by themselves.
const GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);
/// Names the process that a worker must not outlive, where the kernel does not see to that.
const PARENT: &str = "SHARDWISE_PARENT";

/// Worker processes, each of which joins with [`from_env`](crate::Communicator::from_env).
///
/// They are killed when this is dropped, and when this process dies in any way: on macOS, once they have joined.
pub struct Workers {
    children: Vec<Child>,
    /// The rank of the first of them.
    first: usize,
    failure: Option<(usize, ExitStatus, Instant)>,
    /// Keeps alive the thread that started them: the kernel kills them when that *thread* ends.
    _parent: Sender<()>,
}

impl Workers {
    /// The most that one machine takes.
    pub const MOST: usize = MOST_WORKERS;

    /// Starts the current executable `count` times. `prepare` gives each rank's command its
    /// arguments, and whatever else it needs.
    pub fn start(count: usize, prepare: impl FnMut(usize, &mut Command)) -> Result<Self> {
        Self::start_program(None, 0..count, &GroupId::random(), prepare)
    }

    /// The same for another `program`, and only the last `ranks` of `group`. Earlier ranks
    /// [`join`](crate::Communicator::join) by themselves.
    pub fn start_program(
        program: Option<&Path>,
        ranks: Range<usize>,
        group: &GroupId,
        mut prepare: impl FnMut(usize, &mut Command),
    ) -> Result<Self> {
        let (first, count, group) = (ranks.start, ranks.end, group.to_string());
        if !(1..=MOST_WORKERS).contains(&count) {
            let limits = format!("a machine takes 1 to {MOST_WORKERS} workers, not {count}");
            return Err(Error::Invalid(limits));
        }
        let program = program.map_or_else(std::env::current_exe, |it| Ok(it.into()));
        let program = program.map_err(cannot("find this program's file"))?;
        let command = |rank: usize| {
            let mut command = Command::new(&program);
            command.env(RANK, rank.to_string()).env(SIZE, count.to_string()).env(GROUP, &group);
            prepare(rank, &mut command);
            die_with_parent(&mut command);
            command
        };
        let commands: Vec<_> = ranks.map(command).collect();

        let ((report, spawned), (parent, dropped)) = (mpsc::channel(), mpsc::channel());
        let spawn = move || {
            let _ = report.send(commands.into_iter().map(|mut command| command.spawn()).collect());
            let _ = dropped.recv();
        };
        let thread = thread::Builder::new().name("workers".into()).spawn(spawn);
        thread.map_err(cannot("start a thread"))?;
        let spawned: Vec<io::Result<Child>> = spawned.recv().map_err(cannot("start a worker"))?;

        let mut workers = Self { children: Vec::new(), first, failure: None, _parent: parent };
        let mut outcome = Ok(());
        for child in spawned {
            outcome = outcome.and(child.map(|child| workers.children.push(child)));
        }
        outcome.map(|()| workers).map_err(cannot("start a worker"))
    }

    /// The processes, in the order of their ranks: for their ids and pipes.
    pub fn children(&mut self) -> &mut [Child] {
        &mut self.children
    }

    /// Waits until all have ended. If one fails, the rest get two seconds before they are killed,
    /// and the error names the one that failed first.
    pub fn wait(&mut self) -> Result<()> {
        while !self.poll()? {
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// One look of [`wait`](Self::wait), for a parent with other things to watch: `false` while any
    /// worker runs.
    pub fn poll(&mut self) -> Result<bool> {
        let (mut running, mut failed) = (false, Vec::new());
        for (rank, child) in (self.first..).zip(&mut self.children) {
            match child.try_wait().map_err(cannot("wait for a worker"))? {
                None => running = true,
                Some(status) if status.success() => {}
                Some(status) => failed.push((rank, status, Instant::now())),
            }
        }
        // A worker that a signal killed is the cause, even if the others are seen to end first.
        let all = self.failure.into_iter().chain(failed);
        self.failure = all.min_by_key(|(_, status, _)| status.signal().is_none());
        match self.failure {
            None => Ok(!running),
            Some((_, _, since)) if running && since.elapsed() < GRACE => Ok(false),
            Some((rank, status, _)) => {
                self.kill();
                Err(Error::Worker { rank, status })
            }
        }
    }

    fn kill(&mut self) {
        self.children.iter_mut().for_each(|child| drop(child.kill()));
        self.children.iter_mut().for_each(|child| drop(child.wait()));
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.kill();
    }
}

fn die_with_parent(command: &mut Command) {
    let parent = getpid();
    if cfg!(any(not(target_os = "linux"), feature = "posix")) {
        command.env(PARENT, parent.as_raw_nonzero().to_string());
    }
    let arrange = move || {
        #[cfg(all(target_os = "linux", not(feature = "posix")))]
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // The parent may have died before that.
        match getppid() == Some(parent) {
            true => Ok(()),
            false => Err(Errno::SRCH.into()),
        }
    };
    // SAFETY: between fork and exec it makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(arrange) };
}

/// If [`PARENT`] is set, has a thread kill this process once that one has ended.
pub(crate) fn follow_parent() -> Result<()> {
    static IS_FOLLOWING: AtomicBool = AtomicBool::new(false);
    let parent = std::env::var(PARENT).ok().and_then(|it| it.parse().ok());
    let Some(parent) = parent.filter(|_| !IS_FOLLOWING.swap(true, Ordering::Relaxed)) else {
        return Ok(());
    };
    let follow = move || {
        while !has_ended(parent) {
            thread::sleep(10 * POLL);
        }
        kill_process(getpid(), Signal::KILL)
    };
    let thread = thread::Builder::new().name("parent".into()).spawn(follow);
    thread.map(drop).map_err(cannot("start a thread"))
}

/// On macOS, `getpgid` misses a process that has ended even before its parent collects it. `kill` does not.
pub(crate) fn has_ended(id: i32) -> bool {
    id > 0 && getpgid(Pid::from_raw(id)) == Err(Errno::SRCH)
}

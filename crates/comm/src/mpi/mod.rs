//! The transport across machines: the installed MPI's non-blocking send and receive.

mod library;
mod presence;

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use self::library::{ABANDONED, Handle, Library, lock};
use crate::error::{Error, Result};
use crate::launcher::{Launcher, Place};
use crate::transport::{Incoming, Lane, Outgoing, Patience, Transport};

/// The most bytes in one MPI message.
const MESSAGE: usize = 4 << 20;
/// How long a rank's last messages may trail its farewell.
const STRAGGLING: Duration = Duration::from_secs(1);
/// A wait this long also asks whether the other ranks have left, or are busy.
const QUIET: Duration = Duration::from_millis(50);
/// MPI moves data only while it is polled, so a blocked program polls this long between yields.
const EAGER: Duration = Duration::from_millis(2);

pub struct Mpi {
    library: &'static Mutex<Library>,
    world: Handle,
}

/// A send or a receive. MPI cannot be made to let go of a buffer, so it gets a copy, and not the
/// caller's own. If the transfer never finishes, the copy is leaked.
struct Transfer {
    peer: usize,
    request: Option<Handle>,
    bytes: ManuallyDrop<Vec<u8>>,
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if self.request.is_none() {
            drop(std::mem::take(&mut *self.bytes));
        }
    }
}

/// The number of ranks that MPI sees. This starts it.
pub fn world_size(launcher: Launcher) -> Result<usize> {
    Ok(lock(Library::get(launcher)?).rank_and_size()?.1)
}

impl Mpi {
    pub fn join(launcher: Launcher, place: Place) -> Result<Self> {
        let library = Library::get(launcher)?;
        let (rank, size) = lock(library).rank_and_size()?;
        if (rank, size) != (place.rank, place.size) {
            return Err(Error::System(format!(
                "{} does not match the launcher: it sees rank {rank} of {size}, but this process was \
                 started as rank {} of {}. Use that MPI's own mpirun or srun's --mpi option, or set \
                 SHARDWISE_MPI_LIBRARY to the launcher's library",
                lock(library).description,
                place.rank,
                place.size
            )));
        }
        let world = presence::enter(&lock(library), (0..size).filter(|&peer| peer != rank))?;
        Ok(Self { library, world })
    }

    fn post(&self, sending: bool, bytes: Vec<u8>, peer: usize, tag: c_int) -> Result<Transfer> {
        let mut bytes = ManuallyDrop::new(bytes);
        // SAFETY: `world` is the private one from `presence::enter`. The bytes are at most `MESSAGE`, and a
        // `Transfer` frees them only once its request has finished.
        let request =
            unsafe { lock(self.library).post(self.world, sending, &mut bytes, peer, tag)? };
        Ok(Transfer { peer, request: Some(request), bytes })
    }

    fn finished(&self, transfer: &mut Transfer) -> Result<bool> {
        if let Some(request) = &mut transfer.request
            // SAFETY: only `post` makes a `Transfer`, and only this call changes its request.
            && unsafe { lock(self.library).finished(request)? }
        {
            transfer.request = None;
        }
        Ok(transfer.request.is_none())
    }

    fn complete(&self, transfers: &mut [Transfer], patience: Patience) -> Result<()> {
        let (mut since, mut open, mut awaited) = (Instant::now(), transfers.len(), Vec::new());
        loop {
            awaited.clear();
            for transfer in &mut *transfers {
                if !self.finished(transfer)? {
                    awaited.push(transfer.peer);
                }
            }
            let Some(&first) = awaited.first() else { return Ok(()) };
            if awaited.len() < open {
                (since, open) = (Instant::now(), awaited.len());
            }
            let silence = since.elapsed();
            if silence < EAGER && patience.may_spin() {
                thread::yield_now();
                continue;
            }
            let mut silent_since = since;
            if silence > QUIET {
                for (rank, status) in presence::status(&lock(self.library), self.world, &awaited)? {
                    if status.left.is_some_and(|left| left.max(since).elapsed() > STRAGGLING) {
                        return Err(Error::Gone { rank });
                    } else if let Some(busy) =
                        status.busy.filter(|_| patience.waits_for_busy_ranks())
                    {
                        silent_since = silent_since.max(busy);
                    }
                }
            }
            patience.check(first, silent_since)?;
            thread::sleep(
                (silence / 32).clamp(Duration::from_micros(20), Duration::from_millis(1)),
            );
        }
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        presence::leave(&lock(self.library), self.world);
    }
}

impl Transport for Mpi {
    fn name(&self) -> &'static str {
        "mpi"
    }

    fn exchange(
        &self,
        lane: Lane,
        sends: &[Outgoing],
        receives: &mut [Incoming],
        patience: Patience,
    ) -> Result<()> {
        let mut sends: Vec<_> =
            sends.iter().map(|(to, bytes)| (*to, bytes.chunks(MESSAGE))).collect();
        let mut receives: Vec<_> =
            receives.iter_mut().map(|(from, buffer)| (*from, buffer.chunks_mut(MESSAGE))).collect();
        loop {
            let (mut transfers, mut buffers) = (Vec::new(), Vec::new());
            for (from, rest) in &mut receives {
                if let Some(buffer) = rest.next() {
                    transfers.push(self.post(
                        false,
                        vec![0; buffer.len()],
                        *from,
                        lane as c_int,
                    )?);
                    buffers.push(buffer);
                }
            }
            for (to, rest) in &mut sends {
                if let Some(bytes) = rest.next() {
                    transfers.push(self.post(true, bytes.to_vec(), *to, lane as c_int)?);
                }
            }
            if transfers.is_empty() {
                return Ok(());
            }
            self.complete(&mut transfers, patience)?;
            buffers
                .into_iter()
                .zip(&transfers)
                .for_each(|(buffer, got)| buffer.copy_from_slice(&got.bytes));
        }
    }

    fn beat(&self) {
        let library = lock(self.library);
        // A heartbeat comes at any moment, and so perhaps within a call of the program's.
        if !library.is_borrowed {
            presence::beat(&library, self.world);
        }
    }

    fn fail(&self, _: &Error) {
        ABANDONED.store(true, Relaxed);
        presence::leave(&lock(self.library), self.world);
    }
}

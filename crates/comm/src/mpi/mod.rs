//! The transport across machines: the installed MPI's non-blocking send and receive.

mod library;
mod presence;
mod staging;

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use self::library::{ABANDONED, Handle, Library, lock};
use self::staging::Staging;
use crate::copy::copy;
use crate::error::{Error, Result};
use crate::fault;
use crate::launcher::{Launcher, Place};
use crate::transport::{Incoming, Lane, Outgoing, Patience, Transport};

/// The most bytes in one MPI message.
const MESSAGE: usize = 4 << 20;
/// How long a rank's last messages may trail its farewell.
const STRAGGLING: Duration = Duration::from_secs(1);
/// A wait this long also asks whether the other ranks have left, or are busy.
const QUIET: Duration = Duration::from_millis(50);
/// How often a long wait listens to all ranks, which takes a call for each.
const LISTENING: Duration = Duration::from_millis(20);
/// MPI moves data only while it is polled, so a blocked program polls this long between yields.
const EAGER: Duration = Duration::from_millis(2);

pub struct Mpi {
    library: &'static Mutex<Library>,
    world: Handle,
    rank: usize,
    staging: Mutex<Staging>,
    /// When this rank last listened to all the others.
    listened: Mutex<Instant>,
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
        Ok(Self {
            library,
            world,
            rank,
            staging: Mutex::default(),
            listened: Instant::now().into(),
        })
    }

    /// Sends `sent`, or without it receives. Either way the message is `len` bytes.
    fn post(&self, sent: Option<&[u8]>, len: usize, peer: usize, lane: Lane) -> Result<Transfer> {
        let mut bytes = ManuallyDrop::new(lock(&self.staging).take(len));
        let (message, tag) = (&mut bytes[..len], lane as c_int);
        if let Some(sent) = sent {
            copy(sent, message);
        }
        // SAFETY: `world` is the private one from `presence::enter`. The bytes are at most `MESSAGE`, and a
        // `Transfer` frees them only once its request has finished.
        let request =
            unsafe { lock(self.library).post(self.world, sent.is_some(), message, peer, tag)? };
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
            let (mut silent_since, mut failure) = (since, None);
            if silence > QUIET {
                let is_final = |left: Instant| left.max(since).elapsed() > STRAGGLING;
                let heard = presence::status(&lock(self.library), self.world, &awaited)?;
                failure = presence::first_failure(&lock(self.library), self.world);
                if let Some((_, cause)) = failure.take_if(|(left, _)| is_final(*left)) {
                    return Err(cause);
                }
                for (rank, status) in heard {
                    if status.left.is_some_and(is_final) {
                        return Err(fault::decode(status.fault).unwrap_or(Error::Gone { rank }));
                    } else if let Some(busy) =
                        status.busy.filter(|_| patience.waits_for_busy_ranks())
                    {
                        silent_since = silent_since.max(busy);
                    }
                }
            }
            // A rank that has failed answers no roll call, but has said who is to blame.
            patience.check(first, silent_since).map_err(|own| failure.map_or(own, |it| it.1))?;
            thread::sleep(
                (silence / 32).clamp(Duration::from_micros(20), Duration::from_millis(1)),
            );
        }
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        presence::leave(&lock(self.library), self.world, 0);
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
                    transfers.push(self.post(None, buffer.len(), *from, lane)?);
                    buffers.push(buffer);
                }
            }
            for (to, rest) in &mut sends {
                if let Some(bytes) = rest.next() {
                    transfers.push(self.post(Some(bytes), bytes.len(), *to, lane)?);
                }
            }
            if transfers.is_empty() {
                return Ok(());
            }
            self.complete(&mut transfers, patience)?;
            for (buffer, received) in buffers.into_iter().zip(&transfers) {
                copy(&received.bytes[..buffer.len()], buffer);
            }
            let mut staging = lock(&self.staging);
            transfers
                .iter_mut()
                .for_each(|done| staging.give_back(std::mem::take(&mut *done.bytes)));
        }
    }

    fn beat(&self) {
        let library = lock(self.library);
        // A heartbeat comes at any moment, and so perhaps within a call of the program's.
        if !library.is_borrowed {
            presence::beat(&library, self.world);
        }
    }

    fn last_beat(&self) -> Option<Instant> {
        presence::last_beat(&lock(self.library), self.world)
    }

    fn call_roll(&self) {
        presence::call_roll(&lock(self.library), self.world);
    }

    fn answer_roll_calls(&self, awaited: usize) {
        let mut listened = lock(&self.listened);
        if listened.elapsed() > LISTENING {
            presence::answer_roll_calls(&lock(self.library), self.world, awaited);
            *listened = Instant::now();
        }
    }

    fn answer_of(&self, rank: usize) -> Option<usize> {
        presence::status(&lock(self.library), self.world, &[rank]).ok()?.first()?.1.awaits
    }

    fn fail(&self, cause: &Error) {
        ABANDONED.store(true, Relaxed);
        presence::leave(&lock(self.library), self.world, fault::encode(cause, self.rank));
    }
}

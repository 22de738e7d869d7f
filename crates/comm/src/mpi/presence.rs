//! Tells a rank that has left, and one that is busy, from one that hangs.
//!
//! MPI itself tells of no exit but a crash. So each rank sends each peer messages of one byte: any
//! heartbeats, and last a farewell. The requests belong to the process: they outlive their group,
//! and MPI wants them finished before it ends.

use std::ffi::c_int;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::library::{Handle, Library, lock};
use crate::error::Result;
use crate::transport::Lane;

/// The lanes have the tags below it.
const TAG: c_int = Lane::COUNT as c_int;
const HEARTBEAT: u8 = 0;
const FAREWELL: u8 = 1;

/// A send or a receive of one byte.
struct Message {
    request: Handle,
    /// Boxed, as MPI has its address.
    byte: Box<[u8; 1]>,
}

impl Message {
    /// Sends `byte`, or receives if there is none.
    fn post(library: &Library, world: Handle, peer: usize, byte: Option<u8>) -> Result<Self> {
        let mut buffer = Box::new([byte.unwrap_or_default()]);
        // SAFETY: the world is a private one, and a message is dropped only once it has finished.
        let request = unsafe { library.post(world, byte.is_some(), &mut buffer[..], peer, TAG)? };
        Ok(Self { request, byte: buffer })
    }

    /// Its byte, once it has finished.
    fn poll(&mut self, library: &Library) -> Result<Option<u8>> {
        // SAFETY: only `post` makes a `Message`, and only this call changes its request.
        Ok(unsafe { library.finished(&mut self.request)? }.then(|| self.byte[0]))
    }
}

struct Peer {
    world: Handle,
    rank: usize,
    incoming: Message,
    heartbeat: Option<Message>,
    farewell: Option<Message>,
    status: PeerStatus,
}

/// When a peer's last heartbeat and its farewell were first seen.
#[derive(Clone, Copy, Default)]
pub struct PeerStatus {
    pub busy: Option<Instant>,
    pub left: Option<Instant>,
}

/// Locked only by a thread that holds the library.
static PEERS: Mutex<Vec<Peer>> = Mutex::new(Vec::new());

impl Peer {
    fn has_sent_all(&mut self, library: &Library) -> Result<bool> {
        for message in self.heartbeat.iter_mut().chain(&mut self.farewell) {
            if message.poll(library)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn beat(&mut self, library: &Library) -> Result<()> {
        // Reading the peer's heartbeats here keeps them from piling up while nobody waits.
        self.listen(library)?;
        if self.farewell.is_none() && self.has_sent_all(library)? {
            self.heartbeat = Some(Message::post(library, self.world, self.rank, Some(HEARTBEAT))?);
        }
        self.has_sent_all(library).map(drop)
    }

    /// Says farewell, once, and tells whether that has gone out.
    fn leave(&mut self, library: &Library) -> Result<bool> {
        if self.farewell.is_none() {
            self.farewell = Some(Message::post(library, self.world, self.rank, Some(FAREWELL))?);
        }
        self.has_sent_all(library)
    }

    fn listen(&mut self, library: &Library) -> Result<PeerStatus> {
        while self.status.left.is_none() {
            match self.incoming.poll(library)? {
                None => break,
                Some(HEARTBEAT) => {
                    self.status.busy = Some(Instant::now());
                    self.incoming = Message::post(library, self.world, self.rank, None)?;
                }
                Some(_) => self.status.left = Some(Instant::now()),
            }
        }
        Ok(self.status)
    }
}

/// Makes a private world, and listens to its other ranks.
pub fn enter(library: &Library, ranks: impl Iterator<Item = usize>) -> Result<Handle> {
    let world = library.private_world()?;
    for rank in ranks {
        let (incoming, status) =
            (Message::post(library, world, rank, None)?, PeerStatus::default());
        lock(&PEERS).push(Peer { world, rank, incoming, heartbeat: None, farewell: None, status });
    }
    Ok(world)
}

/// Sends a heartbeat, and does not wait.
pub fn beat(library: &Library, world: Handle) {
    for peer in lock(&PEERS).iter_mut().filter(|peer| peer.world == world) {
        // If this fails, the peer is left to its time-out.
        let _ = peer.beat(library);
    }
}

/// Says farewell, and does not wait.
pub fn leave(library: &Library, world: Handle) {
    for peer in lock(&PEERS).iter_mut().filter(|peer| peer.world == world) {
        // If this fails, the peer is left to its time-out.
        let _ = peer.leave(library);
    }
}

/// What was last heard of each of `ranks`.
pub fn status(
    library: &Library,
    world: Handle,
    ranks: &[usize],
) -> Result<Vec<(usize, PeerStatus)>> {
    let mut peers = lock(&PEERS);
    let wanted = peers.iter_mut().filter(|peer| peer.world == world && ranks.contains(&peer.rank));
    wanted.map(|peer| Ok((peer.rank, peer.listen(library)?))).collect()
}

/// Leaves every group, and waits until all other ranks have, as `MPI_Finalize` would.
pub fn settle(library: &Library) {
    let mut peers = lock(&PEERS);
    let is_pending = |peer: &mut Peer| match (peer.leave(library), peer.listen(library)) {
        (Ok(has_sent), Ok(status)) => !has_sent || status.left.is_none(),
        _ => false,
    };
    while peers.iter_mut().map(is_pending).filter(|&it| it).count() > 0 {
        thread::sleep(Duration::from_millis(1));
    }
}

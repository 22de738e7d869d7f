//! Tells a rank that has left, is busy or waits for another from one that hangs.
//!
//! MPI itself tells of no exit but a crash. So each rank sends each peer short messages: any
//! heartbeats, roll calls and answers, and last a farewell. The requests belong to the process: they
//! outlive their group, and MPI wants them finished before it ends.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::bytes_of_mut;

use super::library::{Handle, Library, lock};
use crate::error::{Error, Result};
use crate::fault;
use crate::transport::Lane;

/// The lanes have the tags below it.
const TAG: c_int = Lane::COUNT as c_int;

// The kinds of message.
const HEARTBEAT: u64 = 0;
const ROLL_CALL: u64 = 1;
/// With the rank that its sender waits for.
const ANSWER: u64 = 2;
/// With the fault that its sender leaves for, or 0.
const FAREWELL: u64 = 3;

/// A kind of message, and its value.
type Words = [u64; 2];

/// A send or a receive.
struct Message {
    request: Handle,
    /// Boxed, as MPI has its address.
    words: Box<Words>,
}

impl Message {
    /// Sends `words`, or receives if there are none.
    fn post(library: &Library, world: Handle, peer: usize, words: Option<Words>) -> Result<Self> {
        let mut buffer = Box::new(words.unwrap_or_default());
        let bytes = bytes_of_mut(&mut *buffer);
        // SAFETY: the world is a private one, and a message is dropped only once it has finished.
        let request = unsafe { library.post(world, words.is_some(), bytes, peer, TAG)? };
        Ok(Self { request, words: buffer })
    }

    /// Its words, once it has finished.
    fn poll(&mut self, library: &Library) -> Result<Option<Words>> {
        // SAFETY: only `post` makes a `Message`, and only this call changes its request.
        let is_finished = unsafe { library.finished(&mut self.request)? };
        Ok(if is_finished { Some(*self.words) } else { None })
    }
}

struct Peer {
    world: Handle,
    rank: usize,
    incoming: Message,
    outgoing: VecDeque<Message>,
    /// Whether this rank has said farewell to it, after which it reads no more.
    is_parted: bool,
    status: PeerStatus,
}

/// What was heard from a peer.
#[derive(Clone, Copy, Default)]
pub struct PeerStatus {
    /// When its last heartbeat was first seen.
    pub busy: Option<Instant>,
    /// When its farewell was first seen.
    pub left: Option<Instant>,
    /// What it left for, or 0.
    pub fault: u64,
    /// Its answer to the last roll call.
    pub awaits: Option<usize>,
    wants_answer: bool,
}

/// Locked only by a thread that holds the library.
static PEERS: Mutex<Vec<Peer>> = Mutex::new(Vec::new());

impl Peer {
    fn has_sent_all(&mut self, library: &Library) -> Result<bool> {
        while let Some(message) = self.outgoing.front_mut() {
            if message.poll(library)?.is_none() {
                return Ok(false);
            }
            self.outgoing.pop_front();
        }
        Ok(true)
    }

    /// Sends without waiting, and tells whether all has gone out.
    fn send(&mut self, library: &Library, words: Words) -> Result<bool> {
        if !self.is_parted {
            self.outgoing.push_back(Message::post(library, self.world, self.rank, Some(words))?);
            self.is_parted = words[0] == FAREWELL;
        }
        self.has_sent_all(library)
    }

    fn listen(&mut self, library: &Library) -> Result<PeerStatus> {
        while self.status.left.is_none()
            && let Some([kind, value]) = self.incoming.poll(library)?
        {
            match kind {
                HEARTBEAT => self.status.busy = Some(Instant::now()),
                ROLL_CALL => self.status.wants_answer = true,
                ANSWER => self.status.awaits = Some(value as usize),
                _ => {
                    (self.status.left, self.status.fault) = (Some(Instant::now()), value);
                    break;
                }
            }
            self.incoming = Message::post(library, self.world, self.rank, None)?;
        }
        Ok(self.status)
    }
}

/// If `visit` fails for a peer, that peer is left to its time-out.
fn for_peers<T>(world: Handle, mut visit: impl FnMut(&mut Peer) -> Result<T>) {
    for peer in lock(&PEERS).iter_mut().filter(|peer| peer.world == world) {
        let _ = visit(peer);
    }
}

/// Makes a private world, and listens to its other ranks.
pub fn enter(library: &Library, ranks: impl Iterator<Item = usize>) -> Result<Handle> {
    let world = library.private_world()?;
    for rank in ranks {
        let (incoming, status) =
            (Message::post(library, world, rank, None)?, PeerStatus::default());
        lock(&PEERS).push(Peer {
            world,
            rank,
            incoming,
            outgoing: VecDeque::new(),
            is_parted: false,
            status,
        });
    }
    Ok(world)
}

/// Sends a heartbeat, and does not wait.
pub fn beat(library: &Library, world: Handle) {
    for_peers(world, |peer| {
        // Reading the peer's heartbeats here keeps them from piling up while nobody waits.
        peer.listen(library)?;
        Ok(peer.has_sent_all(library)? && peer.send(library, [HEARTBEAT, 0])?)
    });
}

/// Asks every peer whom it waits for, and does not wait.
pub fn call_roll(library: &Library, world: Handle) {
    for_peers(world, |peer| {
        peer.listen(library)?;
        peer.status.awaits = None;
        peer.send(library, [ROLL_CALL, 0])
    });
}

/// Listens to every peer, and tells those that have asked that this rank waits for `awaited`.
pub fn answer_roll_calls(library: &Library, world: Handle, awaited: usize) {
    for_peers(world, |peer| {
        peer.listen(library)?;
        let has_asked = std::mem::take(&mut peer.status.wants_answer);
        Ok(has_asked && peer.send(library, [ANSWER, awaited as u64])?)
    });
}

/// Says farewell, and does not wait.
pub fn leave(library: &Library, world: Handle, fault: u64) {
    for_peers(world, |peer| peer.send(library, [FAREWELL, fault]));
}

/// The latest heartbeat that has been heard from any peer.
pub fn last_beat(_: &Library, world: Handle) -> Option<Instant> {
    lock(&PEERS).iter().filter(|peer| peer.world == world).filter_map(|peer| peer.status.busy).max()
}

/// When a peer was first heard to leave for a fault, and the fault.
pub fn first_failure(_: &Library, world: Handle) -> Option<(Instant, Error)> {
    let peers = lock(&PEERS);
    let heard = peers.iter().filter(|peer| peer.world == world).map(|peer| peer.status);
    let failures = heard.filter_map(|status| status.left.zip(fault::decode(status.fault)));
    failures.min_by_key(|(left, _)| *left)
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
    let is_pending =
        |peer: &mut Peer| match (peer.send(library, [FAREWELL, 0]), peer.listen(library)) {
            (Ok(has_sent), Ok(status)) => !has_sent || status.left.is_none(),
            _ => false,
        };
    while peers.iter_mut().map(is_pending).filter(|&it| it).count() > 0 {
        thread::sleep(Duration::from_millis(1));
    }
}

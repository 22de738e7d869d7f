//! A rank that leaves a group sends each peer an empty message, since MPI itself tells of no exit
//! but a crash. The requests belong to the process: they outlive their group, and MPI wants them
//! finished before it ends.

use std::ffi::c_int;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use super::library::{Handle, Library, lock};
use crate::error::Result;
use crate::transport::Lane;

/// The lanes have the tags below it.
const TAG: c_int = Lane::COUNT as c_int;

struct Farewell {
    world: Handle,
    peer: usize,
    receive: Handle,
    send: Option<Handle>,
    heard: Option<Instant>,
}

/// Locked only by a thread that holds the library.
static FAREWELLS: Mutex<Vec<Farewell>> = Mutex::new(Vec::new());

impl Farewell {
    fn say(&mut self, library: &Library) -> Result<bool> {
        // SAFETY: the world is a private one, there are no bytes, and the request came from `post`.
        unsafe {
            let send = match &mut self.send {
                Some(send) => send,
                unsent => unsent.insert(library.post(self.world, true, &mut [], self.peer, TAG)?),
            };
            library.finished(send)
        }
    }

    fn listen(&mut self, library: &Library) -> Result<Option<Instant>> {
        // SAFETY: the request came from `post`.
        if self.heard.is_none() && unsafe { library.finished(&mut self.receive)? } {
            self.heard = Some(Instant::now());
        }
        Ok(self.heard)
    }
}

/// Makes a private world, and listens for its other ranks' farewells.
pub fn enter(library: &Library, peers: impl Iterator<Item = usize>) -> Result<Handle> {
    let world = library.private_world()?;
    for peer in peers {
        // SAFETY: the world is a private one, and there are no bytes.
        let receive = unsafe { library.post(world, false, &mut [], peer, TAG)? };
        lock(&FAREWELLS).push(Farewell { world, peer, receive, send: None, heard: None });
    }
    Ok(world)
}

/// Says farewell, once, and does not wait.
pub fn leave(library: &Library, world: Handle) {
    for farewell in lock(&FAREWELLS).iter_mut().filter(|farewell| farewell.world == world) {
        // If this fails, the peer is left to its time-out.
        let _ = farewell.say(library);
    }
}

/// One of `peers` whose farewell was first seen more than `grace` ago.
pub fn departed(
    library: &Library,
    world: Handle,
    peers: &[usize],
    grace: Duration,
) -> Result<Option<usize>> {
    for farewell in &mut *lock(&FAREWELLS) {
        if farewell.world == world
            && peers.contains(&farewell.peer)
            && farewell.listen(library)?.is_some_and(|heard| heard.elapsed() > grace)
        {
            return Ok(Some(farewell.peer));
        }
    }
    Ok(None)
}

/// Leaves every group, and waits until all other ranks have, as `MPI_Finalize` would.
pub fn settle(library: &Library) {
    let mut farewells = lock(&FAREWELLS);
    while !farewells.is_empty() {
        farewells.retain_mut(|farewell| match (farewell.say(library), farewell.listen(library)) {
            (Ok(said), Ok(heard)) => !said || heard.is_none(),
            _ => false,
        });
        thread::sleep(Duration::from_millis(1));
    }
}

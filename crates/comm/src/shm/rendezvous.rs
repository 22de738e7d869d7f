//! Rank 0 waits at a socket that is named after the group, and once all ranks have come it
//! hands each the shared memory. Both ends deal only with their own user.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use bytemuck::{bytes_of, bytes_of_mut};
use rustix::io::{Errno, FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, recv, recvmsg, send, sendmsg,
};

use super::os::{self, RECEIVE_FLAGS, SEND_FLAGS};
use super::segment::VERSION;
use crate::calls::fingerprint;
use crate::error::{Error, Result, cannot};
use crate::join::GroupId;
use crate::system::is_same_user;

const POLL: Duration = Duration::from_millis(2);
/// How long the rest of a greeting or an answer may take, where a time-out is not the caller's.
const PROMPT: Duration = Duration::from_secs(10);

fn socket_name(group: &GroupId) -> String {
    format!("shardwise-{:016x}", fingerprint(group.to_string().bytes()))
}

pub fn host(group: &GroupId, size: usize, timeout: Duration, memory: File) -> Result<File> {
    let listener = os::listen(&socket_name(group)).map_err(|cause| match cause.kind() {
        ErrorKind::AddrInUse => Error::Invalid(format!("group {group} has a rank 0 already")),
        _ => cannot("open the group's socket")(cause),
    })?;
    let mut clients = Vec::new();
    let accepted = accept_all(&listener.0, size, timeout, &mut clients);
    // A rank that goes on to join another group of this name must not find this socket.
    drop(listener);
    for (_, client) in &clients {
        // A client that has died since is missed at the first call.
        let _ = match &accepted {
            Ok(()) => send_file(client, &memory),
            Err(cause) => send(client, cause.to_string().as_bytes(), SEND_FLAGS),
        };
    }
    accepted.map(|()| memory)
}

fn accept_all(
    listener: &UnixListener,
    size: usize,
    timeout: Duration,
    clients: &mut Vec<(usize, UnixStream)>,
) -> Result<()> {
    listener.set_nonblocking(true).map_err(cannot("open the group's socket"))?;
    let start = Instant::now();
    while let Some(missing) = (1..size).find(|&rank| clients.iter().all(|client| client.0 != rank))
    {
        if start.elapsed() > timeout {
            return Err(Error::TimedOut { rank: missing, after: timeout });
        }
        let mut client = match listener.accept() {
            Ok((client, _)) if is_same_user(&client) => client,
            Ok(_) => continue,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                let hung_up =
                    |client| matches!(recv(client, &mut [0], RecvFlags::DONTWAIT), Ok((0, _)));
                if let Some(&(rank, _)) = clients.iter().find(|client| hung_up(&client.1)) {
                    return Err(Error::Gone { rank });
                }
                thread::sleep(POLL);
                continue;
            }
            Err(cause) => return Err(cannot("accept a rank")(cause)),
        };
        let mut greeting = [0u32; 3];
        // On macOS it has inherited the listener's mode.
        let heard = client.set_nonblocking(false).and(client.set_read_timeout(Some(PROMPT)));
        if heard.and_then(|()| client.read_exact(bytes_of_mut(&mut greeting))).is_err() {
            continue;
        }
        let [version, rank, their_size] = greeting.map(|number| number as usize);
        let taken = clients.iter().any(|client| client.0 == rank);
        clients.push((rank, client));
        return Err(Error::Mismatch(if version != VERSION as usize {
            format!("ranks 0 and {rank} are different versions of shardwise")
        } else if their_size != size {
            format!("rank 0 expects {size} ranks, but rank {rank} expects {their_size}")
        } else if taken {
            format!("two of them claim to be rank {rank}")
        } else {
            continue;
        }));
    }
    Ok(())
}

fn send_file(client: &UnixStream, file: &File) -> rustix::io::Result<usize> {
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    retry_on_intr(|| sendmsg(client, &[IoSlice::new(&[0])], &mut control, SEND_FLAGS))
}

pub fn connect(group: &GroupId, rank: usize, size: usize, timeout: Duration) -> Result<File> {
    let (name, start) = (socket_name(group), Instant::now());
    let timed_out = Error::TimedOut { rank: 0, after: timeout };
    let mut host = loop {
        match os::connect(&name) {
            Ok(host) => break host,
            Err(cause)
                if !matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound) =>
            {
                return Err(cannot("reach rank 0")(cause));
            }
            Err(_) if start.elapsed() > timeout => return Err(timed_out),
            Err(_) => thread::sleep(POLL),
        }
    };
    if !is_same_user(&host) {
        return Err(Error::System(format!("group {group} belongs to another user")));
    }
    let mut greet = || -> io::Result<()> {
        // Longer than rank 0 waits, since that knows who is missing.
        host.set_read_timeout(Some(timeout.saturating_add(PROMPT)))?;
        host.write_all(bytes_of(&[VERSION, rank as u32, size as u32]))
    };
    greet().map_err(|_| Error::Gone { rank: 0 })?;

    let mut text = [0; 256];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let answer = retry_on_intr(|| {
        recvmsg(&host, &mut [IoSliceMut::new(&mut text)], &mut control, RECEIVE_FLAGS)
    });
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    match (file, answer.map(|answer| answer.bytes)) {
        (Some(file), _) => {
            // macOS has no flag that would receive it so.
            fcntl_setfd(&file, FdFlags::CLOEXEC).map_err(cannot("keep the shared memory"))?;
            Ok(file.into())
        }
        (None, Err(Errno::AGAIN)) => Err(timed_out),
        (None, Ok(0) | Err(_)) => Err(Error::Gone { rank: 0 }),
        (None, Ok(len)) => Err(cannot("join the group")(String::from_utf8_lossy(&text[..len]))),
    }
}

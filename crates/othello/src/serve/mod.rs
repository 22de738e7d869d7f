//! A page to play on. The page speaks GTP to `POST /`, as any script may.

mod http;
mod visitors;

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

pub use self::http::{Request, Response};
use self::visitors::{Visitor, Visitors};
use crate::error::check_range;
use crate::protocols::{EngineOptions, Session};
use crate::thinker::Thinker;
use crate::{Error, Result};

const MAX_CONNECTIONS: usize = 256;
/// The most that one request's search may take for its table.
const TABLE_BYTES: usize = 4 << 20;
const COOKIE: &str = "othello";
const OK: &str = "200 OK";
const BUSY: &str = "503 Service Unavailable";

/// How to set up a [`Site`].
#[derive(Clone, Debug)]
pub struct ServeOptions {
    /// The net.
    pub engine: EngineOptions,
    /// A name or an address of this machine.
    pub host: String,
    /// 0 takes any free one.
    pub port: u16,
    /// The longest that one search may take.
    pub seconds: f64,
    /// The most games that are kept.
    pub games: usize,
}

/// A server that listens, and does not answer yet.
pub struct Site {
    listener: TcpListener,
    /// Where it listens.
    pub address: SocketAddr,
    options: ServeOptions,
    thinker: Thinker,
    visitors: Mutex<Visitors>,
}

impl Site {
    /// Loads the net and takes the port.
    pub fn open(options: ServeOptions) -> Result<Self> {
        check_range("--max-seconds", options.seconds, 0.001..=3600.0)?;
        check_range("--max-games", options.games, 1..=100_000)?;
        let (thinker, ServeOptions { host, port, .. }) = (options.engine.thinker()?, &options);
        let bound =
            TcpListener::bind((host.as_str(), *port)).and_then(|it| Ok((it.local_addr()?, it)));
        let (address, listener) = bound.map_err(|cause| {
            Error::Failed(format!(
                "cannot listen on port {port} of {host}: {cause}; choose another --port or --host"
            ))
        })?;
        Ok(Self {
            listener,
            address,
            thinker,
            visitors: Mutex::new(Visitors::new(options.games)),
            options,
        })
    }

    /// Answers for as long as the process lives.
    pub fn run(self) -> ! {
        let site = Arc::new(self);
        loop {
            match site.listener.accept() {
                Ok((mut stream, _)) if Arc::strong_count(&site) > MAX_CONNECTIONS => {
                    let _ = Response::text(BUSY, "there are too many connections\n")
                        .send(&mut stream, true);
                }
                Ok((stream, peer)) => {
                    let site = site.clone();
                    // Without a thread the connection closes, which is all that can be done.
                    let _ = thread::Builder::new().spawn(move || site.attend(stream, peer.ip()));
                }
                // Most likely the process has no file descriptor to spare for now.
                Err(_) => thread::sleep(Duration::from_millis(50)),
            }
        }
    }

    fn attend(&self, mut stream: TcpStream, peer: IpAddr) {
        let (response, has_body) = match Request::read(&mut stream) {
            Ok(request) => (self.respond(&request, peer), request.method != "HEAD"),
            Err(refusal) => (refusal, true),
        };
        if response.send(&mut stream, has_body).is_ok() {
            http::linger(&mut stream);
        }
    }

    fn respond(&self, request: &Request, peer: IpAddr) -> Response {
        let cookie = request.cookie(COOKIE);
        match (request.method.as_str(), request.path.split('?').next().unwrap_or_default()) {
            ("GET" | "HEAD", "/") => {
                let page = Response::new(OK, "text/html", include_str!("page.html"));
                let mut id = [0; 16];
                match cookie.is_none() && getrandom::fill(&mut id).is_ok() {
                    true => page.with(
                        "Set-Cookie",
                        &format!("{COOKIE}={:x}; HttpOnly; SameSite=Lax", u128::from_le_bytes(id)),
                    ),
                    false => page,
                }
            }
            ("GET" | "HEAD", "/page.js") => {
                Response::new(OK, "text/javascript", include_str!("page.js"))
            }
            ("GET" | "HEAD", "/page.css") => {
                Response::new(OK, "text/css", include_str!("page.css"))
            }
            ("POST", "/")
                if request.header("sec-fetch-site").is_some_and(|it| it.ends_with("-site")) =>
            {
                Response::text("403 Forbidden", "the pages of other sites may not play here\n")
            }
            ("POST", "/") => {
                self.obey(&request.body, cookie.map_or(Visitor::Address(peer), Visitor::Cookie))
            }
            (_, "/") => {
                Response::text("405 Method Not Allowed", "GET the page, or POST a GTP command\n")
                    .with("Allow", "GET, HEAD, POST")
            }
            _ => Response::text("404 Not Found", "there is only /\n"),
        }
    }

    fn obey(&self, command: &str, visitor: Visitor) -> Response {
        let fresh = || {
            Session::new(
                self.options.engine.strength,
                Some(Duration::from_secs_f64(self.options.seconds)),
            )
        };
        let game = self.visitors.lock().unwrap_or_else(PoisonError::into_inner).game(
            visitor,
            Instant::now(),
            fresh,
        );
        let Some(game) = game else {
            return Response::text(BUSY, "too many games are being played; try later\n");
        };
        let reply = || {
            game.lock()
                .unwrap_or_else(PoisonError::into_inner)
                .reply(command.trim(), &mut self.thinker.twin(1, Some(TABLE_BYTES)))
        };
        match (command.trim().lines().count() == 1).then(reply).flatten() {
            Some(reply) => Response::text(OK, reply),
            None => {
                Response::text("400 Bad Request", "send one GTP command, such as `showboard`\n")
            }
        }
    }
}

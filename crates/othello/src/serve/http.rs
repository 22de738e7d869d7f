//! One request and its response on a connection. The small server crates bound neither a request's
//! head nor its time, and that is most of what is needed here.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

const MAX_HEAD: usize = 32 << 10;
const MAX_BODY: usize = 4 << 10;
/// For a whole request to arrive, and for a response to leave.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: Vec<(String, String)>,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1.as_str())
    }

    /// The first cookie of this name that is a hexadecimal number.
    pub fn cookie(&self, name: &str) -> Option<u128> {
        self.header("cookie")?.split(';').find_map(|it| {
            u128::from_str_radix(it.trim().strip_prefix(name)?.strip_prefix('=')?, 16).ok()
        })
    }

    /// An error is the response that the client has earned.
    pub fn read(stream: &mut TcpStream) -> Result<Self, Response> {
        let deadline = Instant::now() + PATIENCE;
        Self::parse(|bytes| read_more(stream, bytes, deadline))
    }

    /// The same of what `fetch` appends, a piece at a time.
    pub fn parse(
        mut fetch: impl FnMut(&mut Vec<u8>) -> Result<(), Response>,
    ) -> Result<Self, Response> {
        let mut bytes = Vec::new();
        let (mut request, head) = loop {
            fetch(&mut bytes)?;
            let mut headers = [httparse::EMPTY_HEADER; 100];
            let mut parsed = httparse::Request::new(&mut headers);
            match parsed.parse(&bytes) {
                Ok(httparse::Status::Complete(head)) => {
                    let headers = parsed
                        .headers
                        .iter()
                        .map(|it| (it.name.into(), String::from_utf8_lossy(it.value).into()));
                    let [method, path] =
                        [parsed.method, parsed.path].map(|it| it.unwrap_or_default().into());
                    break (
                        Self { method, path, headers: headers.collect(), body: String::new() },
                        head,
                    );
                }
                Ok(_) if bytes.len() <= MAX_HEAD => {}
                Ok(_) => {
                    return Err(Response::text(
                        "431 Request Header Fields Too Large",
                        "the headers are longer than 32 KB\n",
                    ));
                }
                Err(cause) => return Err(Response::text("400 Bad Request", format!("{cause}\n"))),
            }
        };
        let length = match request.header("content-length").unwrap_or("0").parse::<usize>() {
            Ok(length) if length > MAX_BODY => {
                return Err(Response::text("413 Content Too Large", "a command is at most 4 KB\n"));
            }
            Ok(length) if request.header("transfer-encoding").is_none() => length,
            _ => return Err(Response::text("411 Length Required", "send a Content-Length\n")),
        };
        while bytes.len() < head + length {
            fetch(&mut bytes)?;
        }
        request.body = String::from_utf8_lossy(&bytes[head..head + length]).into();
        Ok(request)
    }
}

fn read_more(
    stream: &mut TcpStream,
    bytes: &mut Vec<u8>,
    deadline: Instant,
) -> Result<(), Response> {
    let mut piece = [0; 4096];
    // A timeout of zero is refused, which ends the wait too.
    let waiting = stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())));
    match waiting.and_then(|()| stream.read(&mut piece)) {
        Ok(read @ 1..) => bytes.extend(&piece[..read]),
        _ => {
            return Err(Response::text(
                "408 Request Timeout",
                "the request did not arrive whole\n",
            ));
        }
    }
    Ok(())
}

#[derive(Debug, PartialEq)]
pub struct Response {
    status: &'static str,
    headers: String,
    body: String,
}

impl Response {
    pub fn new(status: &'static str, kind: &str, body: impl Into<String>) -> Self {
        let response = Self { status, headers: String::new(), body: body.into() };
        response.with("Content-Type", &format!("{kind}; charset=utf-8"))
    }

    pub fn text(status: &'static str, body: impl Into<String>) -> Self {
        Self::new(status, "text/plain", body)
    }

    pub fn with(self, name: &str, value: &str) -> Self {
        Self { headers: format!("{}{name}: {value}\r\n", self.headers), ..self }
    }

    pub fn send(self, stream: &mut TcpStream, has_body: bool) -> io::Result<()> {
        let length = self.body.len().to_string();
        let Self { status, headers, body } = (self.with("Content-Length", &length))
            .with("Connection", "close")
            .with("Cache-Control", "no-store")
            .with("X-Content-Type-Options", "nosniff")
            .with("Content-Security-Policy", "default-src 'self'; img-src data:");
        let body = if has_body { &body } else { "" };
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.write_all(format!("HTTP/1.1 {status}\r\n{headers}\r\n{body}").as_bytes())?;
        stream.shutdown(Shutdown::Write)
    }
}

/// Reads for a moment what a refused client is still sending. Closing on it would reset the
/// connection, and the client would not see why.
pub fn linger(stream: &mut TcpStream) {
    let deadline = Instant::now() + Duration::from_secs(1);
    while read_more(stream, &mut Vec::new(), deadline).is_ok() {}
}

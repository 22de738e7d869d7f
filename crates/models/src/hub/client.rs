//! Requests to the hub, and what its answers mean.

use std::cell::Cell;
use std::error::Error as _;
use std::io;
use std::time::Duration;

use ureq::{AgentBuilder, ErrorKind, Proxy, Response, Transport};
use url::Url;

use super::retry::{Failure, retry};
use super::{CONFIG, is_hex};

const MAX_REDIRECTS: u32 = 5;
/// How long a connection may stay silent. A mirror may first have to fetch the file itself.
const PATIENCE: Duration = Duration::from_secs(120);
/// The same for a request that the cache can do without.
const SHORT_PATIENCE: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// The digits of the hash by which Git names a small file.
pub(super) const SHA1_DIGITS: usize = 40;
/// The digits of the hash by which Git LFS names a large one.
pub(super) const SHA256_DIGITS: usize = 64;

/// What the hub says of a file. A mirror may leave out its size or its hash.
pub(super) struct Metadata {
    pub commit: String,
    pub size: Option<u64>,
    pub hash: Option<String>,
}

pub(super) enum Entry {
    File(Metadata),
    /// The hub says that the commit has no such file.
    Absent,
    /// A mirror's plain 404, which may not hold tomorrow.
    NotServed,
}

pub(super) struct Client {
    /// The model's address.
    base: Url,
    token: Option<String>,
    /// Until it has, a host that cannot be reached means that there is no network.
    has_answered: Cell<bool>,
}

impl Client {
    pub fn new(endpoint: &str, id: &str, token: Option<String>) -> Result<Self, String> {
        let base = Url::parse(&format!("{}/{id}/", endpoint.trim_end_matches('/')));
        let base = base.ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let base = base.ok_or("HF_ENDPOINT is no http:// or https:// address")?;
        Ok(Self { base, token, has_answered: Cell::new(false) })
    }

    /// `commit`, unless the hub no longer has it. It is asked for once and briefly.
    pub fn commit_or_newest(&self, commit: &str) -> Result<String, String> {
        match self.head(&self.url(commit, CONFIG), SHORT_PATIENCE) {
            Ok(Entry::File(metadata)) if metadata.commit == commit => Ok(metadata.commit),
            Ok(_) => self.newest_commit(),
            Err(Failure::Permanent(_)) if self.has_answered.get() => self.newest_commit(),
            Err(failure) => Err(failure.into_cause()),
        }
    }

    /// The commit of the branch `main`.
    pub fn newest_commit(&self) -> Result<String, String> {
        let url = self.url("main", CONFIG);
        match retry(|| self.head(&url, PATIENCE))? {
            Entry::File(metadata) => Ok(metadata.commit),
            Entry::Absent => Err(format!("the Hugging Face model of that name has no {CONFIG}")),
            Entry::NotServed => {
                Err(format!("{} was not found (HTTP 404); check the name", shown(&url)))
            }
        }
    }

    pub fn metadata(&self, commit: &str, file: &str) -> Result<Entry, String> {
        let url = self.url(commit, file);
        match retry(|| self.head(&url, PATIENCE))? {
            Entry::File(Metadata { commit: other, .. }) if other != commit => Err(format!(
                "{} was answered from another commit, {other}; try again, and check HF_ENDPOINT",
                shown(&url)
            )),
            entry => Ok(entry),
        }
    }

    /// Asks for the content at `url` from the byte `start` on. The answer may be all of it.
    pub fn get(&self, url: &Url, start: u64) -> Result<Response, Failure> {
        // Redirects are followed here, because each host may have another proxy.
        let mut next = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request("GET", &next, start, PATIENCE)?;
            match response.status() {
                ..300 => return Ok(response),
                300..400 => next = redirect(&next, &response)?,
                // There is nothing from `start` on, so what came before it is wrong.
                416 if start > 0 => return self.get(url, 0),
                _ => return Err(refusal(url, &response)),
            }
        }
        Err(too_many_redirects(url))
    }

    pub fn url(&self, revision: &str, file: &str) -> Url {
        let url = self.base.join(&format!("resolve/{revision}/{file}"));
        url.expect("a revision and a file have plain names")
    }

    /// The hub describes a large file as it redirects to where that is kept. A small file, or a
    /// renamed model, redirects within the hub.
    fn head(&self, url: &Url, patience: Duration) -> Result<Entry, Failure> {
        let (mut next, mut commit, mut etag, mut size) = (url.clone(), None, None, None);
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request("HEAD", &next, 0, patience)?;
            let header = |name| response.header(name).map(String::from);
            commit = commit.or(header("x-repo-commit"));
            etag = etag.or(header("x-linked-etag"));
            size = size.or(header("x-linked-size"));
            match (response.status(), response.header("x-error-code")) {
                (..300, _) => {
                    (etag, size) = (etag.or(header("etag")), size.or(header("content-length")));
                }
                (300..400, _) => {
                    next = redirect(&next, &response)?;
                    if next.origin() == url.origin() || commit.is_none() {
                        continue;
                    }
                }
                (_, Some("EntryNotFound")) => return Ok(Entry::Absent),
                (404, None) => return Ok(Entry::NotServed),
                _ => return Err(refusal(url, &response)),
            }
            let commit = commit.filter(|commit| is_hex(commit)).ok_or_else(|| {
                Failure::Permanent(format!(
                    "{} names no commit, as Hugging Face would; check HF_ENDPOINT and any proxy",
                    shown(url)
                ))
            })?;
            let hash = etag.map(|it| it.trim_start_matches("W/").trim_matches('"').to_lowercase());
            let hash =
                hash.filter(|it| is_hex(it) && [SHA1_DIGITS, SHA256_DIGITS].contains(&it.len()));
            let size = size.and_then(|size| size.parse().ok());
            return Ok(Entry::File(Metadata { commit, size, hash }));
        }
        Err(too_many_redirects(url))
    }

    /// One request, and its answer of any status.
    fn request(
        &self,
        method: &str,
        url: &Url,
        start: u64,
        patience: Duration,
    ) -> Result<Response, Failure> {
        let mut agent = AgentBuilder::new()
            .user_agent(concat!("shardwise/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(patience.min(CONNECT_TIMEOUT))
            .timeout_read(patience)
            .redirects(0);
        if let Some(proxy) = env_proxy::for_url(url).raw_value().filter(|it| !it.is_empty()) {
            // The client's `socks5` already leaves names to the proxy. The text may hold a password.
            let proxy = Proxy::new(proxy.replacen("socks5h://", "socks5://", 1));
            agent = agent.proxy(proxy.map_err(|_| {
                Failure::Permanent(format!(
                    "the proxy for {} is no http:// or socks5:// address; check HTTPS_PROXY and \
                     ALL_PROXY",
                    shown(url)
                ))
            })?);
        }
        // The length and the hash are those of the file itself, and not of a compressed copy.
        let mut request = agent.build().request_url(method, url).set("accept-encoding", "identity");
        if start > 0 {
            request = request.set("range", &format!("bytes={start}-"));
        }
        if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.base.origin()) {
            // The client's own complaint about a bad header would print the token.
            if !token.chars().all(|c| c.is_ascii_graphic()) {
                let cause = "the Hugging Face token has stray characters; check HF_TOKEN";
                return Err(Failure::Permanent(cause.into()));
            }
            request = request.set("authorization", &format!("Bearer {token}"));
        }
        match request.call() {
            Ok(response) | Err(ureq::Error::Status(_, response)) => {
                self.has_answered.set(true);
                Ok(response)
            }
            Err(ureq::Error::Transport(error)) => Err(self.no_answer(url, &error)),
        }
    }

    fn no_answer(&self, url: &Url, error: &Transport) -> Failure {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, InvalidData, NetworkUnreachable};
        let source = error.source();
        let detail = source.map_or_else(String::new, |source| format!(": {source}"));
        let cause = format!("{} gave no answer ({}{detail})", shown(url), error.kind());
        let may_pass = match (error.kind(), source.and_then(|it| it.downcast_ref::<io::Error>())) {
            (ErrorKind::Dns, _) => self.has_answered.get(),
            (_, Some(source)) => match source.kind() {
                ConnectionRefused | HostUnreachable | NetworkUnreachable => self.has_answered.get(),
                // A certificate that is not trusted.
                InvalidData => false,
                _ => true,
            },
            (kind, None) => matches!(kind, ErrorKind::BadStatus | ErrorKind::BadHeader),
        };
        match may_pass {
            true => Failure::Transient(cause, None),
            false => Failure::Permanent(format!(
                "{cause}; check the connection, or name a folder that holds the model"
            )),
        }
    }
}

/// `url` without a password, and without the signature that a redirect's query holds.
pub(super) fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

fn redirect(url: &Url, response: &Response) -> Result<Url, Failure> {
    let target = response.header("location").and_then(|place| url.join(place).ok());
    target.ok_or_else(|| Failure::Permanent(format!("{} redirects to nowhere", shown(url))))
}

fn too_many_redirects(url: &Url) -> Failure {
    Failure::Permanent(format!("{} redirects more than {MAX_REDIRECTS} times", shown(url)))
}

/// What an error status means.
fn refusal(url: &Url, response: &Response) -> Failure {
    let (status, message) = (response.status(), response.header("x-error-message"));
    let answered = format!("{} answered HTTP {status}", shown(url));
    let meaning = match (response.header("x-error-code"), status) {
        (Some("GatedRepo"), _) => {
            "the model is gated; accept its terms on its page, and set HF_TOKEN".into()
        }
        (Some("RevisionNotFound"), _) => "the model has no such branch or commit".into(),
        (Some("EntryNotFound"), _) => "the model has no such file".into(),
        (Some("EgressLimitReached"), _) => "the limit on downloads has been reached".into(),
        (_, 408 | 429 | 500..) => return Failure::Transient(answered, asked_wait(response)),
        _ if message == Some("Invalid credentials in Authorization header") => {
            "the token is not valid; check HF_TOKEN, or log in again".into()
        }
        // To someone without a token, a model that does not exist looks like a private one.
        (Some("RepoNotFound"), _) | (_, 401) => {
            "there is no such model; check the name, or set HF_TOKEN for a private one".into()
        }
        _ => match message {
            Some(message) => format!("{message:?}"),
            None => "check the name, or set HF_TOKEN for a private model".to_owned(),
        },
    };
    Failure::Permanent(format!("{answered}: {meaning}"))
}

/// From the hub's `RateLimit: "resolvers";r=0;t=55`, or else from `Retry-After: 55`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let limit = response.header("ratelimit").unwrap_or_default();
    let field = |key: &str| limit.split(';').find_map(|field| field.trim().strip_prefix(key));
    let reset = field("t=").filter(|_| field("r=") == Some("0"));
    reset.or(response.header("retry-after"))?.parse().ok().map(Duration::from_secs)
}

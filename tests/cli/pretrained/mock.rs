//! A Hugging Face hub on the loopback interface, with one model. Its large files are on a second
//! port, as the real one's are on another host.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

pub const ID: &str = "acme/tiny";

pub type Files = BTreeMap<&'static str, Vec<u8>>;
type Rule = Box<dyn FnMut(&Request, &mut Reply) + Send>;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: BTreeMap<String, String>,
}

impl Request {
    /// Whether it asks for the content of a large file.
    pub fn is_download(&self) -> bool {
        self.method == "GET" && self.target.contains("/storage/")
    }
}

#[derive(Default)]
pub struct Reply {
    /// With 0, the connection is closed without an answer.
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16, headers: &[(&'static str, &str)]) -> Self {
        let headers = headers.iter().map(|&(name, value)| (name, value.into())).collect();
        Self { status, headers, body: Vec::new() }
    }

    pub fn with_body(mut self, body: &[u8]) -> Self {
        self.headers.insert("content-length", body.len().to_string());
        Self { body: body.into(), ..self }
    }
}

#[derive(Default)]
struct State {
    /// The last is `main`.
    commits: Vec<Files>,
    storage: String,
    requests: Vec<Request>,
    rule: Option<Rule>,
}

pub struct Hub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

/// The name of the commit with this index.
pub fn commit(index: usize) -> String {
    format!("{:040x}", 0xc0 + index)
}

impl Hub {
    pub fn new(commits: Vec<Files>) -> Self {
        let state = Arc::new(Mutex::new(State { commits, ..State::default() }));
        let [address, storage] = [(); 2].map(|()| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let address = format!("http://{}", listener.local_addr().unwrap());
            thread::spawn(move || listener.incoming().for_each(|it| serve(&it.unwrap(), &state)));
            address
        });
        state.lock().unwrap().storage = storage;
        Self { address, state }
    }

    pub fn push(&self, files: Files) {
        self.state.lock().unwrap().commits.push(files);
    }

    /// Has `rule` alter each reply from now on.
    pub fn alter(&self, rule: impl FnMut(&Request, &mut Reply) + Send + 'static) {
        self.state.lock().unwrap().rule = Some(Box::new(rule));
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let mut lines = lines.take_while(|line| !line.is_empty());
    let Some(first) = lines.next() else { return };
    let words: Vec<_> = first.split(' ').collect();
    let header = |line: String| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.into()));
    let headers = lines.filter_map(header).collect();
    let request = Request { method: words[0].into(), target: words[1].into(), headers };

    let mut state = state.lock().unwrap();
    let mut reply = state.reply(&request);
    if let Some(rule) = &mut state.rule {
        rule(&request, &mut reply);
    }
    if request.method == "HEAD" {
        reply.body.clear();
    }
    state.requests.push(request);
    if reply.status != 0 {
        let headers = reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n"));
        let headers = headers.collect::<Vec<_>>().concat();
        let head =
            format!("HTTP/1.1 {} Status\r\nconnection: close\r\n{headers}\r\n", reply.status);
        // The client may have seen enough, and left.
        let _ = stream.write_all(&[head.as_bytes(), &reply.body].concat());
    }
}

impl State {
    /// The last three parts of a target are a kind of place, a revision and a file.
    fn reply(&self, request: &Request) -> Reply {
        let parts: Vec<_> = request.target.rsplit('/').collect();
        let (file, revision, place) = (parts[0], parts[1], parts[2]);
        let index =
            (0..self.commits.len()).rfind(|&it| revision == "main" || revision == commit(it));
        let Some(index) = index else {
            return Reply::new(404, &[("x-error-code", "RevisionNotFound")]);
        };
        let commit = commit(index);
        let named = ("x-repo-commit", &commit[..]);
        let Some(content) = self.commits[index].get(file) else {
            return Reply::new(404, &[named, ("x-error-code", "EntryNotFound")]);
        };
        let git_object = [format!("blob {}\0", content.len()).as_bytes(), content].concat();
        let git_hash = quoted(digest(&SHA1_FOR_LEGACY_USE_ONLY, &git_object).as_ref());
        let start = request.headers.get("range").map(|range| {
            range
                .strip_prefix("bytes=")
                .unwrap()
                .strip_suffix('-')
                .unwrap()
                .parse::<usize>()
                .unwrap()
        });
        match (place, start) {
            ("resolve", _) if file.ends_with(".safetensors") => {
                let location = format!("{}/storage/{commit}/{file}", self.storage);
                let (hash, size) = (quoted(digest(&SHA256, content).as_ref()), content.len());
                let size = size.to_string();
                let described = [("x-linked-etag", &hash[..]), ("x-linked-size", &size)];
                Reply::new(302, &[&[named, ("location", &location)], &described[..]].concat())
            }
            ("resolve", _) => {
                let location = format!("/api/resolve-cache/{commit}/{file}");
                Reply::new(307, &[named, ("location", &location), ("x-linked-etag", &git_hash)])
                    .with_body(b"Temporary Redirect")
            }
            (_, None) => Reply::new(200, &[]).with_body(content),
            (_, Some(start)) => {
                let range = format!("bytes {start}-{}/{}", content.len() - 1, content.len());
                Reply::new(206, &[("content-range", &range)]).with_body(&content[start..])
            }
        }
    }
}

fn quoted(hash: &[u8]) -> String {
    format!("\"{}\"", hash.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().concat())
}

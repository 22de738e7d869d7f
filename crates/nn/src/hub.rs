//! Files of Hugging Face models, through the cache that Python's `huggingface_hub` shares.
//!
//! The `hf-hub` crate does not serve here. Before 1.0 it reads a file's commit from a ranged GET,
//! which a caching mirror may answer without it; since then it needs an async runtime.

use std::env;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ureq::{AgentBuilder, Proxy, Response};
use url::Url;

const MAX_REDIRECTS: u32 = 5;
/// How long a connection may stay silent. A mirror may first have to fetch the file itself.
const PATIENCE: Duration = Duration::from_secs(120);

/// Whether `text` has the form `owner/name`.
pub(crate) fn is_model_id(text: &str) -> bool {
    let is_name = |part: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(allowed)
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

/// Where models come from and where they are kept.
pub(crate) struct Hub {
    cache: PathBuf,
    /// `None` when offline.
    endpoint: Option<String>,
    token: Option<String>,
    /// The proxy that a URL is reached through, if any.
    proxy_for: fn(&Url) -> Option<String>,
}

impl Hub {
    /// Reads the variables that `huggingface_hub` reads.
    pub fn from_env() -> Result<Self, String> {
        let variable = |name: &str| env::var(name).ok().filter(|value| !value.is_empty());
        let folder = |name: &str| variable(name).map(PathBuf::from);
        let caches = folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = folder("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = folder("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub")));
        let offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&value.to_lowercase()[..]));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home?.join("token")).ok());
        Ok(Self {
            cache: cache.ok_or("there is no home folder for the cache; set HF_HOME")?,
            endpoint: (!offline).then_some(endpoint),
            token: token.map(|token| token.trim().into()),
            proxy_for: |url| env_proxy::for_url(url).raw_value().filter(|it| !it.is_empty()),
        })
    }

    /// The copy of `file` of the model `id` that the cache holds.
    pub fn cached(&self, id: &str, file: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.latest(id)).ok()?;
        Some(self.path_at(id, commit.trim(), file)).filter(|path| path.is_file())
    }

    /// The cached copy, downloaded first if there is none.
    pub fn fetch(&self, id: &str, file: &str) -> Result<PathBuf, String> {
        if let Some(path) = self.cached(id, file) {
            return Ok(path);
        }
        let Some(endpoint) = self.endpoint.as_ref().map(|url| url.trim_end_matches('/')) else {
            let cache = self.cache.display();
            return Err(format!(
                "{file} is not in the cache at {cache}, and HF_HUB_OFFLINE is set"
            ));
        };

        let url = format!("{endpoint}/{id}/resolve/main/{file}");
        let commit = self.commit_of(endpoint, &url)?;
        let response = self.download(&url)?;
        let size = response.header("content-length").and_then(|text| text.parse().ok());
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}");
        let bar =
            size.map_or_else(ProgressBar::hidden, ProgressBar::new).with_message(file.to_owned());
        bar.set_style(style.expect("the template is well formed"));
        let path = self.path_at(id, &commit, file);
        store(&path, bar.wrap_read(response.into_reader()))
            .and_then(|()| store(&self.latest(id), commit.as_bytes()))
            .map_err(|error| format!("downloading {url} to {} failed: {error}", path.display()))?;
        Ok(path)
    }

    fn repository(&self, id: &str) -> PathBuf {
        self.cache.join(format!("models--{}", id.replace('/', "--")))
    }

    /// The file that names the model's commit.
    fn latest(&self, id: &str) -> PathBuf {
        self.repository(id).join("refs/main")
    }

    fn path_at(&self, id: &str, commit: &str, file: &str) -> PathBuf {
        self.repository(id).join("snapshots").join(commit).join(file)
    }

    /// The hub names the commit before it redirects to where large files are kept. A renamed model
    /// redirects within the hub first.
    fn commit_of(&self, endpoint: &str, url: &str) -> Result<String, String> {
        let mut next = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = self.request("HEAD", &next)?;
            // It becomes the name of a folder.
            let is_hash =
                |text: &&str| !text.is_empty() && text.chars().all(|c| c.is_ascii_hexdigit());
            match (response.header("x-repo-commit").filter(is_hash), response.header("location")) {
                (Some(commit), _) => return Ok(commit.into()),
                (None, Some(path)) if path.starts_with('/') => next = format!("{endpoint}{path}"),
                _ => break,
            }
        }
        Err(format!(
            "{url} names no commit, as Hugging Face would; check HF_ENDPOINT and any proxy"
        ))
    }

    /// Follows redirects itself, because each host may have another proxy.
    fn download(&self, url: &str) -> Result<Response, String> {
        let mut next = parse(url)?;
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request("GET", next.as_str())?;
            if response.status() < 300 {
                return Ok(response);
            }
            let target = response.header("location").and_then(|place| next.join(place).ok());
            next = target.ok_or_else(|| format!("{url} redirects to nowhere"))?;
        }
        Err(format!("{url} redirects more than {MAX_REDIRECTS} times"))
    }

    fn request(&self, method: &str, url: &str) -> Result<Response, String> {
        let target = parse(url)?;
        let mut agent = AgentBuilder::new()
            .user_agent(concat!("shardwise/", env!("CARGO_PKG_VERSION")))
            .timeout_read(PATIENCE)
            .redirects(0);
        if let Some(proxy) = (self.proxy_for)(&target) {
            // The client's `socks5` already leaves names to the proxy. The text may hold a password.
            let proxy = Proxy::new(proxy.replacen("socks5h://", "socks5://", 1));
            agent = agent.proxy(proxy.map_err(|_| {
                format!("the proxy for {url} is no http:// or socks5:// address; check HTTPS_PROXY and ALL_PROXY")
            })?);
        }
        let mut request = agent.build().request_url(method, &target);
        let is_hub =
            |endpoint: &String| parse(endpoint).is_ok_and(|it| it.origin() == target.origin());
        if let Some(token) = self.token.as_ref().filter(|_| self.endpoint.iter().any(is_hub)) {
            // The client's own complaint about a bad header would print the token.
            if !token.chars().all(|c| c.is_ascii_graphic()) {
                return Err("the Hugging Face token has stray characters; check HF_TOKEN".into());
            }
            request = request.set("authorization", &format!("Bearer {token}"));
        }
        request.call().map_err(|error| match error {
            // The hub answers 401 for a model that does not exist, too.
            ureq::Error::Status(status @ (401 | 403 | 404), _) => format!(
                "{url} was refused (HTTP {status}); check the name, \
                 or set HF_TOKEN for a private model"
            ),
            _ => format!("the download failed: {error}; check the connection, or name a folder that holds the model"),
        })
    }
}

fn parse(url: &str) -> Result<Url, String> {
    Url::parse(url).map_err(|error| format!("{url} is no URL ({error}); check HF_ENDPOINT"))
}

/// The file appears whole or not at all, even if several processes fetch it at once.
fn store(path: &Path, mut content: impl Read) -> io::Result<()> {
    let folder = path.parent().expect("the path is within the cache");
    fs::create_dir_all(folder)?;
    // With a plain file's permissions, since a cache may be shared.
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    io::copy(&mut content, &mut file)?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::sync::OnceLock;
    use std::thread::{self, JoinHandle};

    use super::*;

    const COMMIT: &str = "200 OK\r\nx-repo-commit: abc123\r\n\r\n";

    /// A hub that gives `replies` in order. Its thread returns the requests.
    fn serve(cache: &Path, replies: &'static [&str]) -> (Hub, JoinHandle<Vec<String>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = Some(format!("http://{}/", listener.local_addr().unwrap()));
        let answer = move |reply: &&str| {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let reply = reply.replacen("\r\n", "\r\nconnection: close\r\n", 1);
            stream.write_all(format!("HTTP/1.1 {reply}").as_bytes()).unwrap();
            request.join("\n")
        };
        let hub = Hub {
            cache: cache.into(),
            endpoint,
            token: Some("secret".into()),
            proxy_for: |_| None,
        };
        (hub, thread::spawn(move || replies.iter().map(answer).collect()))
    }

    #[test]
    fn a_file_is_downloaded_into_the_standard_cache_and_then_found_offline() {
        let cache = tempfile::tempdir().unwrap();
        let replies = &[
            "307 Moved\r\nlocation: /new/name/resolve/main/f\r\n\r\n",
            "302 Found\r\nx-repo-commit: abc123\r\nlocation: /large\r\n\r\n",
            "302 Found\r\nlocation: /large\r\n\r\n",
            "200 OK\r\ncontent-length: 5\r\n\r\nhello",
        ];
        let (hub, server) = serve(cache.path(), replies);
        let path = hub.fetch("a/b", "f").unwrap();
        assert_eq!(path, cache.path().join("models--a--b/snapshots/abc123/f"));
        assert_eq!(fs::read(&path).unwrap(), b"hello");
        let requests = server.join().unwrap();
        assert!(requests[1].starts_with("HEAD /new/name/resolve/main/f "));
        assert!(requests.iter().all(|request| request.contains("Bearer secret")));

        let offline = Hub { endpoint: None, ..hub };
        assert_eq!(offline.fetch("a/b", "f"), Ok(path));
        assert!(offline.fetch("a/b", "other").unwrap_err().contains("HF_HUB_OFFLINE"));
    }

    #[test]
    fn a_failed_download_is_explained_and_leaves_nothing_to_be_found() {
        let cases: [(&[&str], &str); 4] = [
            (&["401 Unauthorized\r\n\r\n"], "HF_TOKEN"),
            (&["200 OK\r\nx-repo-commit: ../..\r\n\r\n"], "names no commit"),
            (&[COMMIT, "503 Unavailable\r\n\r\n"], "503"),
            (&[COMMIT, "200 OK\r\ncontent-length: 50\r\n\r\ncut short"], "failed"),
        ];
        for (replies, cause) in cases {
            let cache = tempfile::tempdir().unwrap();
            let (hub, _) = serve(cache.path(), replies);
            let message = hub.fetch("a/b", "f").unwrap_err();
            assert!(
                message.contains(cause) && message.contains("/a/b/resolve/main/f"),
                "{message}"
            );
            let snapshot = fs::read_dir(cache.path().join("models--a--b/snapshots/abc123"));
            assert_eq!(snapshot.into_iter().flatten().count(), 0);
        }
    }

    #[test]
    fn a_redirect_elsewhere_gets_its_own_proxy_and_no_token() {
        let cache = tempfile::tempdir().unwrap();
        let (proxy, proxied) = serve(cache.path(), &["200 OK\r\ncontent-length: 2\r\n\r\nhi"]);
        static PROXY: OnceLock<String> = OnceLock::new();
        let address = PROXY.get_or_init(|| proxy.endpoint.unwrap());
        let redirect = &*format!("302 Found\r\nlocation: {address}large\r\n\r\n").leak();
        let (mut hub, _) = serve(cache.path(), vec![COMMIT, redirect].leak());
        hub.proxy_for = |url| PROXY.get().filter(|_| url.path() == "/large").cloned();
        assert_eq!(fs::read(hub.fetch("a/b", "f").unwrap()).unwrap(), b"hi");
        let request = proxied.join().unwrap().remove(0);
        // Only a proxy is told the whole URL.
        assert!(request.starts_with("GET http://") && !request.contains("secret"), "{request}");
    }

    #[test]
    fn paths_are_not_taken_for_model_ids() {
        assert!(is_model_id("timm/resnet18.a1_in1k"));
        assert!(
            !["resnet", "../a", "a/..", "/a", "a/", "a/b/c", "a b/c"].into_iter().any(is_model_id)
        );
    }
}

//! Downloads, from a hub that misbehaves as the real one and the way to it can.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::json;
use shardwise::data::text::Tokenizer;
use shardwise::nn::{Generator, Gpt2, LanguageFamily, Mode, Net, write_weights};
use shardwise_graph::Graph;

use super::mock::{Files, Hub, ID, Reply, Request, commit};
use crate::support::{Place, assert_mentions, messages};

const WEIGHTS: &str = "model.safetensors";
const FOLDER: &str = "cache/models--acme--tiny";

/// A very small GPT-2, all of whose files depend on `seed`.
pub fn model(seed: u64) -> Files {
    let mut gpt2 = Gpt2::TINY;
    (gpt2.context, gpt2.width, gpt2.inner_width, gpt2.layers) = (16 + seed as usize, 8, 8, 1);
    let graph = Graph::new();
    let tokens = graph.integer_input("tokens", [1, 2]);
    let (_, parameters) = Net::build(&graph, Mode::Inference, |net| gpt2.forward(net, &tokens));
    let (values, mut weights) = (Generator::new(seed).uniform(2048, -1.0, 1.0), Vec::new());
    let size = |name: &str| parameters.iter().find(|it| it.name == name).unwrap().elements();
    write_weights(&mut weights, &parameters, |name| Some(&values[..size(name)])).unwrap();
    let mut texts = Tokenizer::bytes().files();
    texts.push(("config.json", gpt2.transformers_config().to_string()));
    let padded = |(name, text): (_, String)| (name, (text + &" ".repeat(seed as usize)).into());
    texts.into_iter().map(padded).chain([(WEIGHTS, weights)]).collect()
}

/// A user's machine, and a hub with `model(0)`.
struct Scene {
    place: Place,
    hub: Hub,
}

impl Scene {
    fn new() -> Self {
        Self { place: Place::new(), hub: Hub::new(vec![model(0)]) }
    }

    /// A command that needs all of the model, and has none of this machine's settings.
    fn command(&self) -> Command {
        let mut command = self.place.command(&format!("generate {ID} -n 1 --threads 1"));
        command.env_clear().env("HOME", self.place.path("home"));
        command.env("HF_ENDPOINT", &self.hub.address).env("HF_HUB_CACHE", self.place.path("cache"));
        command
    }

    #[track_caller]
    fn succeeds(&self, variables: &[(&str, &str)]) -> String {
        succeeded(&self.command().envs(variables.iter().copied()).output().unwrap())
    }

    #[track_caller]
    fn fails(&self, variables: &[(&str, &str)], parts: &[&str]) {
        let output = self.command().envs(variables.iter().copied()).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{}", messages(&output));
        assert_mentions(&messages(&output), parts);
    }

    /// Checks that the commit in use is this one, and that it holds `files`.
    #[track_caller]
    fn assert_holds(&self, index: usize, files: &Files) {
        assert_eq!(self.place.text(&format!("{FOLDER}/refs/main")), commit(index));
        for (name, content) in files {
            assert!(self.place.read(&in_snapshot(index, name)) == *content, "{name} differs");
        }
    }

    fn downloads(&self) -> Vec<Request> {
        self.hub.requests().into_iter().filter(Request::is_download).collect()
    }

    /// Where each download since the last call was asked to start.
    fn ranges(&self) -> Vec<String> {
        let range = |it: &Request| it.headers.get("range").cloned().unwrap_or_default();
        self.downloads().iter().map(range).collect()
    }

    /// Fills the cache as version 0.1.0 does: with plain files, and no record of absent ones.
    fn cache_plainly(&self, names: &[&str]) {
        fs::create_dir_all(self.place.path(&in_snapshot(0, ""))).unwrap();
        fs::create_dir_all(self.place.path(&format!("{FOLDER}/refs"))).unwrap();
        fs::write(self.place.path(&format!("{FOLDER}/refs/main")), commit(0)).unwrap();
        for name in names {
            fs::write(self.place.path(&in_snapshot(0, name)), &model(0)[name]).unwrap();
        }
    }
}

fn in_snapshot(index: usize, file: &str) -> String {
    format!("{FOLDER}/snapshots/{}/{file}", commit(index))
}

#[track_caller]
fn succeeded(output: &Output) -> String {
    assert!(output.status.success(), "{}", messages(output));
    messages(output)
}

fn busy(status: u16) -> Reply {
    Reply::new(status, &[("retry-after", "0")])
}

/// An address of this machine at which nothing listens.
fn closed_port() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

#[test]
fn a_model_is_downloaded_once_and_then_needs_no_request() {
    let scene = Scene::new();
    scene.fails(&[("HF_HUB_OFFLINE", "1")], &["config.json is not in the cache"]);
    scene.fails(&[("TRANSFORMERS_OFFLINE", "yes")], &["config.json is not in the cache"]);
    assert!(scene.hub.requests().is_empty());
    scene.succeeds(&[("HF_TOKEN", "secret")]);
    scene.assert_holds(0, &model(0));
    for request in scene.hub.requests() {
        let token = request.headers.get("authorization").map(String::as_str);
        assert_eq!(token, (!request.is_download()).then_some("Bearer secret"), "{request:?}");
    }
    scene.succeeds(&[]);
    assert!(scene.hub.requests().is_empty());
}

#[test]
fn all_files_come_from_one_commit_though_main_moves_on() {
    let scene = Scene::new();
    scene.hub.push(model(1));
    // Only the first answer is from before the push.
    let mut is_first = true;
    scene.hub.alter(move |_, reply| {
        if std::mem::take(&mut is_first) {
            *reply = Reply::new(200, &[("x-repo-commit", &commit(0))]);
        }
    });
    scene.succeeds(&[]);
    scene.assert_holds(0, &model(0));
    assert!(!scene.place.path(&in_snapshot(1, "")).exists());
}

#[test]
fn a_mirror_that_answers_from_another_commit_is_refused() {
    let scene = Scene::new();
    scene.hub.alter(|request, reply| {
        if request.target.ends_with(WEIGHTS) {
            reply.headers.insert("x-repo-commit", commit(1));
        }
    });
    scene.fails(&[], &[WEIGHTS, "another commit"]);
}

#[test]
fn a_partly_cached_commit_is_not_completed_from_a_newer_one() {
    let scene = Scene::new();
    scene.cache_plainly(&["config.json", "tokenizer.json"]);
    scene.hub.push(model(1));
    scene.succeeds(&[]);
    scene.assert_holds(1, &model(1));
}

#[test]
fn an_update_keeps_the_files_that_are_the_same_and_one_that_fails_keeps_the_old_commit() {
    let scene = Scene::new();
    scene.succeeds(&[]);
    fs::remove_file(scene.place.path(&in_snapshot(0, WEIGHTS))).unwrap();
    let mut newer = model(0);
    newer.insert("tokenizer.json", model(1)["tokenizer.json"].clone());
    scene.hub.push(newer.clone());
    scene.hub.alter(|request, reply| {
        if request.target.ends_with("tokenizer.json") {
            *reply = busy(500);
        }
    });
    scene.fails(&[], &["tokenizer.json", "500"]);
    scene.assert_holds(0, &Files::from([("tokenizer.json", model(0)["tokenizer.json"].clone())]));
    scene.hub.alter(|_, _| {});
    scene.succeeds(&[]);
    scene.assert_holds(1, &newer);
    assert_eq!(scene.downloads().len(), 1);
}

#[test]
fn the_first_releases_cache_serves_offline_with_no_network_and_online() {
    let scene = Scene::new();
    scene.cache_plainly(&["config.json", "tokenizer.json", WEIGHTS]);
    scene.succeeds(&[("HF_HUB_OFFLINE", "1")]);
    scene.succeeds(&[("HF_ENDPOINT", &closed_port())]);
    scene.hub.alter(|_, reply| *reply = Reply::new(503, &[]));
    assert_mentions(&scene.succeeds(&[]), &["only the cached files", "HTTP 503"]);
    assert_eq!(scene.hub.requests().len(), 1);
    // The files that it lacks come from its own commit, so the weights stay as they were.
    scene.hub.alter(|_, _| {});
    scene.hub.push(model(1));
    scene.succeeds(&[]);
    scene.assert_holds(0, &model(0));
    assert!(scene.downloads().is_empty());
}

#[test]
fn a_cached_commit_that_the_hub_has_dropped_gives_way_to_the_newest() {
    let scene = Scene::new();
    scene.cache_plainly(&["config.json", "tokenizer.json", WEIGHTS]);
    scene.hub.push(model(1));
    scene.hub.alter(|request, reply| {
        if request.target.contains(&commit(0)) {
            *reply = Reply::new(404, &[("x-error-code", "RevisionNotFound")]);
        }
    });
    scene.succeeds(&[]);
    scene.assert_holds(1, &model(1));
}

#[test]
fn a_file_of_another_length_or_hash_is_never_kept() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage, &str); 3] = [
        (WEIGHTS, |body| body[5000] ^= 1, "its hash is not"),
        ("tokenizer.json", |body| body[500] ^= 1, "its hash is not"),
        (WEIGHTS, |body| body.extend([0; 9]), "its length is not"),
    ];
    for (file, damage, cause) in cases {
        let scene = Scene::new();
        let mut times = 3;
        scene.hub.alter(move |request, reply| {
            let is_content = request.method == "GET" && reply.status == 200;
            if is_content && request.target.ends_with(file) && times > 0 {
                times -= 1;
                damage(&mut reply.body);
                *reply = Reply::new(200, &[]).with_body(&reply.body);
            }
        });
        scene.fails(&[], &[file, "damaged", cause]);
        assert!(!scene.place.path(&in_snapshot(0, file)).exists());
        // Now it arrives damaged once, and then whole.
        scene.succeeds(&[]);
        scene.assert_holds(0, &model(0));
    }
}

#[test]
fn a_file_that_stays_short_is_never_kept_though_a_mirror_gives_no_hash() {
    let scene = Scene::new();
    scene.hub.alter(|request, reply| {
        reply.headers.remove("x-linked-etag");
        if request.is_download() {
            *reply = if reply.status == 200 {
                Reply::new(200, &[]).with_body(b"short")
            } else {
                busy(502)
            };
        }
    });
    scene.fails(&[], &[WEIGHTS, "after 5 of"]);
    assert!(!scene.place.path(&in_snapshot(0, WEIGHTS)).exists());
}

#[test]
fn a_busy_or_failing_hub_is_asked_again() {
    let scene = Scene::new();
    let mut statuses = [429, 500, 502, 503, 504, 408].into_iter().cycle();
    let mut failed = std::collections::HashSet::new();
    scene.hub.alter(move |request, reply| {
        // The first time for each request, and also with no answer at all.
        if failed.insert([request.method.clone(), request.target.clone()]) {
            *reply = busy(if request.is_download() { 0 } else { statuses.next().unwrap() });
        }
    });
    assert_mentions(&scene.succeeds(&[]), &["HTTP 429", "HTTP 504", "gave no answer"]);
    scene.assert_holds(0, &model(0));
}

#[test]
fn retries_wait_as_long_as_the_hub_asks_and_have_an_end() {
    let scene = Scene::new();
    scene.hub.alter(|_, reply| *reply = busy(503));
    scene.fails(&[], &["HTTP 503, 6 times in a row"]);
    assert_eq!(scene.hub.requests().len(), 6);
    scene.hub.alter(|_, reply| *reply = Reply::new(429, &[("retry-after", "86400")]));
    scene.fails(&[], &["HTTP 429", "again in 86400 s"]);
    scene.fails(&[("HF_ENDPOINT", &closed_port())], &["check the connection"]);

    let (mut refused, wait) = (None, Duration::from_secs(1));
    scene.hub.alter(move |_, reply| {
        if refused.get_or_insert_with(Instant::now).elapsed() < wait {
            *reply = Reply::new(429, &[("ratelimit", "\"resolvers\";r=0;t=1")]);
        }
    });
    assert_eq!(scene.succeeds(&[]).matches("HTTP 429").count(), 1);
}

#[test]
fn a_download_goes_on_from_each_cut() {
    let scene = Scene::new();
    scene.hub.alter(|request, reply| {
        if request.is_download() {
            reply.body.truncate(1000);
        }
    });
    scene.succeeds(&[]);
    scene.assert_holds(0, &model(0));
    let starts = (1000..model(0)[WEIGHTS].len()).step_by(1000).map(|it| format!("bytes={it}-"));
    let ranges = scene.ranges();
    assert!(ranges.len() > 10, "there must be more cuts than retries");
    assert_eq!(ranges[1..], Vec::from_iter(starts));
}

#[test]
fn the_next_command_goes_on_with_a_download_or_starts_over_where_ranges_are_ignored() {
    for ignores_ranges in [false, true] {
        let scene = Scene::new();
        scene.hub.alter(|request, reply| match reply.status {
            200 if request.is_download() => reply.body.truncate(3000),
            206 => *reply = busy(503),
            _ => {}
        });
        scene.fails(&[], &[WEIGHTS, "503"]);
        scene.hub.requests();
        scene.hub.alter(move |request, reply| {
            if request.is_download() && ignores_ranges {
                *reply = Reply::new(200, &[]).with_body(&model(0)[WEIGHTS]);
            }
        });
        scene.succeeds(&[]);
        scene.assert_holds(0, &model(0));
        assert_eq!(scene.ranges(), ["bytes=3000-"]);
    }
}

#[test]
fn eight_processes_download_each_file_once() {
    let scene = Scene::new();
    // No file arrives before all eight have found the cache empty.
    let mut asking = 0;
    scene.hub.alter(move |request, reply| {
        asking += usize::from(request.target.contains("/resolve/main/"));
        if asking < 8 && request.method == "GET" {
            *reply = Reply::new(503, &[("retry-after", "1")]);
        }
    });
    let workers = [(); 8].map(|()| scene.command().spawn().unwrap());
    for worker in workers {
        succeeded(&worker.wait_with_output().unwrap());
    }
    scene.assert_holds(0, &model(0));
    let requests = scene.hub.requests();
    let served =
        requests.iter().filter(|it| it.method == "GET" && !it.target.contains("/resolve/"));
    assert_eq!(served.count(), model(0).len());
}

#[test]
fn a_tilde_and_variables_are_expanded_in_paths() {
    for (name, value, cache) in [
        ("HF_HUB_CACHE", "~/models", "home/models"),
        ("HUGGINGFACE_HUB_CACHE", "$HOME/old", "home/old"),
        ("HF_HOME", "~/hf", "home/hf/hub"),
        ("XDG_CACHE_HOME", "~/${KIND}", "home/caches/huggingface/hub"),
    ] {
        let scene = Scene::new();
        fs::create_dir(scene.place.path("home")).unwrap();
        fs::write(scene.place.path("home/key"), "secret\r\n").unwrap();
        let mut command = scene.command();
        command.env_remove("HF_HUB_CACHE").env(name, value);
        succeeded(&command.env("KIND", "caches").env("HF_TOKEN_PATH", "~/key").output().unwrap());
        assert!(scene.place.path(cache).join("models--acme--tiny/refs/main").exists(), "{name}");
        assert!(!scene.place.path("~").exists());
        assert_eq!(scene.hub.requests()[0].headers["authorization"], "Bearer secret");
    }
    Scene::new().fails(&[("HF_HOME", "~other/hf")], &["HF_HOME", "spell out"]);
}

#[test]
fn the_error_code_tells_a_missing_file_from_a_gated_or_missing_model() {
    let bad_token = ("x-error-message", "Invalid credentials in Authorization header");
    for (status, header, file, cause) in [
        (401, ("x-error-code", "GatedRepo"), "config.json", "the model is gated"),
        (403, ("x-error-code", "GatedRepo"), WEIGHTS, "the model is gated"),
        (403, ("x-error-code", "GatedRepo"), "added_tokens.json", "the model is gated"),
        (404, ("x-error-code", "RepoNotFound"), "config.json", "no such model"),
        (401, ("x-error-message", "Invalid username or password."), "config.json", "no such model"),
        (404, ("x-error-code", "RevisionNotFound"), "config.json", "no such branch"),
        (404, ("x-error-code", "EntryNotFound"), "config.json", "has no config.json"),
        (404, ("x-error-code", "EntryNotFound"), WEIGHTS, "has no model.safetensors"),
        (401, bad_token, "config.json", "the token is not valid"),
        (403, ("x-error-message", "Access is disabled."), "config.json", "Access is disabled."),
        (200, ("x-repo-commit", "../.."), "config.json", "names no commit"),
    ] {
        let scene = Scene::new();
        scene.hub.alter(move |request, reply| {
            if request.target.ends_with(file) {
                *reply = Reply::new(status, &[header]);
            }
        });
        scene.fails(&[], &[cause]);
        assert_eq!(scene.hub.requests().iter().filter(|it| it.target.ends_with(file)).count(), 1);
    }
}

#[test]
fn shards_are_found_when_the_one_file_is_missing_and_pickles_are_named() {
    let (scene, mut files) = (Scene::new(), model(0));
    let weights = files.remove(WEIGHTS).unwrap();
    files.insert("pytorch_model.bin", vec![0; 9]);
    scene.hub.push(files.clone());
    scene.fails(&[], &["it has pytorch_model.bin but no model.safetensors"]);
    files.remove("pytorch_model.bin");
    let index = json!({ "weight_map": { "transformer.wte.weight": "a.safetensors" } });
    files.insert("model.safetensors.index.json", index.to_string().into());
    files.insert("a.safetensors", weights);
    scene.hub.push(files.clone());
    scene.succeeds(&[]);
    scene.assert_holds(2, &files);
}

#[test]
fn a_model_that_is_refused_is_not_downloaded() {
    let (scene, mut files) = (Scene::new(), model(0));
    files.insert("adapter_config.json", b"{}".into());
    scene.hub.push(files);
    scene.fails(&[], &["adapter_config.json", "not a whole model"]);
    assert!(scene.downloads().is_empty());
}

#[test]
fn a_redirect_elsewhere_gets_its_own_proxy() {
    let (scene, proxy) = (Scene::new(), Hub::new(vec![model(0)]));
    scene.hub.alter(|_, reply| {
        if let Some(location) = reply.headers.get_mut("location") {
            *location = location.replace("127.0.0.1", "localhost");
        }
    });
    scene.succeeds(&[("http_proxy", &proxy.address), ("no_proxy", "127.0.0.1")]);
    scene.assert_holds(0, &model(0));
    let proxied = proxy.requests();
    // Only a proxy is told the whole URL.
    assert!(proxied.len() == 1 && proxied[0].target.starts_with("http://localhost"), "{proxied:?}");
}

#[test]
#[ignore = "needs Python with huggingface_hub"]
fn huggingface_hub_and_shardwise_use_each_others_cache() {
    const SCRIPT: &str = "
import sys, huggingface_hub as hub
for file in sys.argv[2:]:
    try:
        hub.hf_hub_download(sys.argv[1], file)
    except hub.errors.RemoteEntryNotFoundError:
        pass
assert not hub.scan_cache_dir().warnings
";
    let python = |scene: &Scene, files: &[&str]| {
        let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
        python.args(["-c", SCRIPT, ID]).args(files).env("HF_HOME", scene.place.path("home"));
        python
            .env("HF_ENDPOINT", &scene.hub.address)
            .env("HF_HUB_CACHE", scene.place.path("cache"));
        python.env("HF_HUB_DISABLE_TELEMETRY", "1").env("no_proxy", "127.0.0.1");
        succeeded(&python.env_remove("HF_TOKEN").output().unwrap());
    };
    let (ours, theirs, files) = (Scene::new(), Scene::new(), Vec::from_iter(model(0).into_keys()));
    ours.succeeds(&[]);
    python(&ours, &files);
    assert_eq!(ours.downloads().len(), 1);

    let absent = [
        "adapter_config.json",
        "added_tokens.json",
        "chat_template.jinja",
        "generation_config.json",
        "special_tokens_map.json",
    ];
    python(&theirs, &[&files[..], &absent].concat());
    assert_eq!(theirs.downloads().len(), 1);
    theirs.succeeds(&[]);
    assert!(theirs.hub.requests().is_empty());
}

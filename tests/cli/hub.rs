//! Downloads, from a hub that the test itself serves.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use burn::tensor::Device;
use manynode_testkit::{Test, tests};

use crate::inputs::{Inputs, assert_loss};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: the_token_goes_to_the_hub_and_to_no_other_host,
        a_stored_token_is_found_wherever_the_cache_is,
        whatever_the_cache_lacks_is_fetched,
        a_broken_download_goes_on_where_it_ended,
        runs_that_start_together_download_once,
        a_plan_or_a_refusal_needs_only_the_config,
        offline_no_request_is_made,
    ]
}

const COMMIT: &str = "1111111111111111111111111111111111111111";
const TRAIN: &str = "train lm.toml model.init=hf:me/tiny --json";
const SHARD: &str = "model-00002-of-00003.safetensors";

/// Serves the files of a folder as `me/tiny`.
#[derive(Clone, Default)]
struct Server {
    folder: PathBuf,
    wants_token: bool,
    /// Where requests for weights are sent on to.
    store: Option<String>,
    /// Whether it ends the connection halfway through [`SHARD`], unless only the rest is asked for.
    breaks_off: bool,
    /// Whether it names the commit only if it is asked for a head, as some mirrors do.
    is_mirror: bool,
    requests: Arc<Mutex<Vec<Request>>>,
}

#[derive(Clone, Debug)]
struct Request {
    file: String,
    token: Option<String>,
    start: usize,
}

impl Server {
    fn of(inputs: &Inputs) -> Self {
        Self { folder: inputs.path("models/sharded"), ..Self::default() }
    }

    /// Returns its address.
    fn start(&self) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let server = self.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|it| server.answer(it)));
        address
    }

    fn answer(&self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let header = |start: &str| {
            lines.iter().find_map(|it| Some(it.to_lowercase().strip_prefix(start)?.to_owned()))
        };
        let path = lines[0].split(' ').nth(1).unwrap();
        let request = Request {
            file: path.rsplit('/').next().unwrap().into(),
            token: header("authorization: bearer "),
            start: header("range: bytes=")
                .map_or(0, |it| it.trim_end_matches('-').parse().unwrap()),
        };
        self.requests.lock().unwrap().push(request.clone());

        let content = fs::read(self.folder.join(&request.file)).ok();
        let store = self.store.as_ref().filter(|_| request.file.ends_with(".safetensors"));
        let (status, body) =
            match (content.filter(|_| path.starts_with("/me/tiny/resolve/")), store) {
                _ if self.wants_token && request.token.as_deref() != Some("letmein") => {
                    ("401 No".into(), Vec::new())
                }
                (None, _) => ("404 No".into(), Vec::new()),
                (_, Some(store)) => (format!("302 Found\r\nLocation: {store}{path}"), Vec::new()),
                (Some(content), None) if request.start > 0 => {
                    ("206 Part".into(), content[request.start..].to_vec())
                }
                (Some(content), None) => ("200 OK".to_owned(), content),
            };
        let length = body.len();
        let is_named = !self.is_mirror || lines[0].starts_with("HEAD");
        let commit = if is_named { format!("X-Repo-Commit: {COMMIT}\r\n") } else { String::new() };
        let is_cut = self.breaks_off && request.file == SHARD && request.start == 0;
        let head = format!(
            "HTTP/1.1 {status}\r\n{commit}Content-Length: {length}\r\nConnection: close\r\n\r\n"
        );
        // A client that wants only the head does not wait for the rest.
        let _ = stream.write_all(
            &[head.as_bytes(), &body[..if is_cut { length / 2 } else { length }]].concat(),
        );
    }

    fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    fn take_weights(&self) -> Vec<String> {
        let files = self.take_requests().into_iter().map(|request| request.file);
        files.filter(|file| file.starts_with("model-")).collect()
    }
}

/// A command whose cache is in `home`, and which knows nothing of this machine's settings.
fn online(inputs: &Inputs, endpoint: &str, line: &str) -> Command {
    let mut command = inputs.command(line);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if ["HF_", "HUGGING", "TRANSFORMERS_", "_PROXY"].iter().any(|part| upper.contains(part)) {
            command.env_remove(name);
        }
    }
    command
        .env_remove("HF_HUB_OFFLINE")
        .env("HF_ENDPOINT", endpoint)
        .env("HF_HOME", inputs.path("home"));
    command
}

#[track_caller]
fn assert_trains(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_loss(&serde_json::from_slice(&output.stdout).unwrap(), 6.0807);
}

#[track_caller]
fn assert_refused(command: &mut Command, expected: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && message.contains(expected), "{message}");
}

fn the_token_goes_to_the_hub_and_to_no_other_host(_: &Device) {
    let inputs = Inputs::cases("lm");
    let store = Server::of(&inputs);
    let hub = Server { wants_token: true, store: Some(store.start()), ..Server::of(&inputs) };
    let with_slash = hub.start() + "/";
    assert_trains(online(&inputs, &with_slash, TRAIN).env("HF_TOKEN", "letmein"));
    let tokens = Vec::from_iter(store.take_requests().into_iter().map(|request| request.token));
    assert_eq!(tokens, [None, None, None]);
}

fn a_stored_token_is_found_wherever_the_cache_is(_: &Device) {
    let inputs = Inputs::cases("lm");
    let hub = Server { wants_token: true, ..Server::of(&inputs) }.start();
    assert_refused(&mut online(&inputs, &hub, TRAIN), "hf auth login");
    inputs.write("elsewhere/token", "letmein\n");
    assert_trains(
        online(&inputs, &hub, TRAIN).env("HF_TOKEN_PATH", inputs.path("elsewhere/token")),
    );
    inputs.write("home/token", "letmein");
    assert_trains(online(&inputs, &hub, TRAIN).env("HF_HUB_CACHE", inputs.path("new")));
}

fn whatever_the_cache_lacks_is_fetched(_: &Device) {
    let inputs = Inputs::cases("lm");
    let server = Server::of(&inputs);
    let hub = server.start();
    let repository = "home/hub/models--me--tiny";
    let older = "0".repeat(40);
    inputs.write(&format!("{repository}/refs/main"), &older);
    for file in ["config.json", "tokenizer.json"] {
        inputs.write(&format!("{repository}/snapshots/{older}/{file}"), "{}");
    }
    assert_trains(&mut online(&inputs, &hub, TRAIN));
    assert_eq!(server.take_weights().len(), 3);

    for (lost, weights) in [(SHARD, vec![SHARD]), ("tokenizer.json", vec![])] {
        fs::remove_file(inputs.path(&format!("{repository}/snapshots/{COMMIT}/{lost}"))).unwrap();
        assert_trains(&mut online(&inputs, &hub, TRAIN));
        assert_eq!(server.take_weights(), weights);
    }
    assert_trains(&mut online(&inputs, &hub, TRAIN));
    assert!(server.take_requests().is_empty());
}

fn a_broken_download_goes_on_where_it_ended(_: &Device) {
    let inputs = Inputs::cases("lm");
    let server = Server { breaks_off: true, is_mirror: true, ..Server::of(&inputs) };
    assert_trains(&mut online(&inputs, &server.start(), TRAIN));
    let requests = server.take_requests().into_iter().filter(|request| request.file == SHARD);
    let half = inputs.read(&format!("models/sharded/{SHARD}")).len() / 2;
    assert_eq!(Vec::from_iter(requests.map(|request| request.start)), [0, half]);
}

fn runs_that_start_together_download_once(_: &Device) {
    let inputs = Inputs::cases("lm");
    let server = Server::of(&inputs);
    let hub = server.start();
    let start = |out| {
        let mut command = online(&inputs, &hub, &format!("{TRAIN} --out {out}"));
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    for output in ["a", "b", "c"].map(start).map(|run| run.wait_with_output().unwrap()) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    assert_eq!(server.take_weights().len(), 3);
}

fn a_plan_or_a_refusal_needs_only_the_config(_: &Device) {
    let inputs = Inputs::cases("lm");
    let server = Server::of(&inputs);
    let hub = server.start();
    let plan = online(&inputs, &hub, "plan model.init=hf:me/tiny --strategy ddp").output().unwrap();
    assert!(plan.status.success(), "{}", String::from_utf8_lossy(&plan.stderr));

    inputs.write("models/sharded/config.json", r#"{"model_type": "bert"}"#);
    assert_refused(
        online(&inputs, &hub, TRAIN).env("HF_HUB_CACHE", inputs.path("new")),
        "`model_type`",
    );
    let requests = server.take_requests();
    assert!(requests.iter().all(|request| request.file == "config.json"), "{requests:?}");
}

fn offline_no_request_is_made(_: &Device) {
    let inputs = Inputs::cases("lm");
    let server = Server::of(&inputs);
    let hub = server.start();
    for switch in ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"] {
        assert_refused(online(&inputs, &hub, TRAIN).env(switch, "1"), &format!("{switch} is set"));
    }
    assert!(server.take_requests().is_empty());

    assert_trains(&mut online(&inputs, &hub, TRAIN));
    let offline = || {
        let mut command = online(&inputs, &hub, TRAIN);
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", inputs.path("nothing"));
        command
    };
    assert_trains(offline().env("HUGGINGFACE_HUB_CACHE", inputs.path("home/hub")));
    let home = inputs.path("");
    assert_trains(offline().env("HOME", &home).env("USERPROFILE", &home).env("HF_HOME", "~/home"));
}

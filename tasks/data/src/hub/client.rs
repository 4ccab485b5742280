//! Requests to the hub.
//!
//! The crate `hf-hub` would do this, but its version 0.5 sends the token wherever it is redirected and
//! ignores the system's certificates, and 1.0 gives up on another process's download after ten seconds.

use std::fs;
use std::time::Duration;

use ureq::http::{Method, Response, StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::environment::{home, path, switch, variable};

const MOST_REDIRECTS: usize = 10;
const CONNECTING: Duration = Duration::from_secs(15);
/// How long a server may send nothing.
const SILENCE: Duration = Duration::from_secs(120);

pub(super) struct Client {
    agent: Agent,
    /// Without a slash at its end.
    endpoint: String,
    token: Option<String>,
}

/// A file as it is being sent.
struct Answer {
    /// That of the repository, as the hub has named it.
    commit: Option<String>,
    response: Response<Body>,
}

pub(super) enum Failure {
    /// It may pass, as a broken connection does.
    Passing(String),
    Lasting(String),
}

impl Client {
    pub(super) fn new() -> Self {
        let tls = TlsConfig::builder().root_certs(trusted_certificates()).build();
        let config = Agent::config_builder()
            .tls_config(tls)
            .user_agent(concat!("manynode/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECTING))
            .timeout_per_read(Some(SILENCE))
            .build();
        let endpoint =
            variable(&["HF_ENDPOINT"]).unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim().trim_end_matches('/').into();
        Self { agent: config.new_agent(), endpoint, token: token() }
    }

    /// The commit of a repository's main branch, or `None` if that lacks this file.
    pub(super) fn main_commit(
        &self,
        repository: &str,
        file: &str,
    ) -> Result<Option<String>, Failure> {
        let address = self.address(repository, "main", file);
        // Some mirrors name it only in the answer to one of these.
        for method in [Method::GET, Method::HEAD] {
            let Some(Answer { commit, .. }) = self.ask(&method, &address, 0)? else {
                return Ok(None);
            };
            let is_hash =
                |it: &String| !it.is_empty() && it.bytes().all(|it| it.is_ascii_hexdigit());
            if let Some(commit) = commit.filter(is_hash) {
                return Ok(Some(commit));
            }
        }
        Err(Failure::Lasting("the hub names no commit".into()))
    }

    /// A file of a repository from the byte `start` on, or `None` if that has no such file.
    pub(super) fn get(
        &self,
        repository: &str,
        commit: &str,
        file: &str,
        start: u64,
    ) -> Result<Option<Response<Body>>, Failure> {
        let answer = self.ask(&Method::GET, &self.address(repository, commit, file), start)?;
        Ok(answer.map(|answer| answer.response))
    }

    fn address(&self, repository: &str, revision: &str, file: &str) -> String {
        format!("{}/{repository}/resolve/{revision}/{}", self.endpoint, escape(file))
    }

    fn ask(&self, method: &Method, first: &str, start: u64) -> Result<Option<Answer>, Failure> {
        let mut address = first.to_owned();
        let mut commit = None;
        // Redirects are followed here, since only the hub's own answers name the commit.
        for _ in 0..=MOST_REDIRECTS {
            let response = self.request(method, &address, start)?;
            let header = |name: &str| response.headers().get(name)?.to_str().ok();
            commit = commit.or(header("x-repo-commit").map(String::from));
            match (response.status(), header("location")) {
                (status, Some(location)) if status.is_redirection() => {
                    address = follow(&address, location);
                }
                (status, _) if status.is_success() => return Ok(Some(Answer { commit, response })),
                (StatusCode::NOT_FOUND, _) => return Ok(None),
                // The part that has been downloaded is the whole.
                (StatusCode::RANGE_NOT_SATISFIABLE, _) if start > 0 => {
                    return self.ask(method, first, 0);
                }
                (status, _) => return Err(self.refusal(status)),
            }
        }
        Err(Failure::Lasting("the hub redirects in a circle".into()))
    }

    fn request(
        &self,
        method: &Method,
        address: &str,
        start: u64,
    ) -> Result<Response<Body>, Failure> {
        let mut request =
            if method == Method::HEAD { self.agent.head(address) } else { self.agent.get(address) };
        let is_to_hub = origin(address).is_some() && origin(address) == origin(&self.endpoint);
        if let Some(token) = self.token.as_ref().filter(|_| is_to_hub) {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if start > 0 {
            request = request.header("Range", format!("bytes={start}-"));
        }
        let host = origin(address).unwrap_or_else(|| address.into());
        request.call().map_err(|error| Failure::Lasting(format!("{host}: {error}")))
    }

    fn refusal(&self, status: StatusCode) -> Failure {
        let advice = match (status, &self.token) {
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, None) => {
                "; check the name, and for a private or gated model run `hf auth login` or set HF_TOKEN"
            }
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, Some(_)) => {
                "; check the name, and that your token has been given access to the model"
            }
            _ => "",
        };
        let problem = format!("the hub answers {status}{advice}");
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            Failure::Passing(problem)
        } else {
            Failure::Lasting(problem)
        }
    }
}

fn token() -> Option<String> {
    if switch(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]).is_some() {
        return None;
    }
    let stored =
        || fs::read_to_string(path(&["HF_TOKEN_PATH"]).or(Some(home()?.join("token")))?).ok();
    let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).or_else(stored)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// The system's, those that Python's clients are pointed to, and the public ones that they bring along.
fn trusted_certificates() -> RootCerts {
    let mut all = rustls_native_certs::load_native_certs().certs;
    if let Some(bundle) = path(&["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"]) {
        all.extend(rustls_native_certs::load_certs_from_paths(Some(&bundle), None).certs);
    }
    all.extend_from_slice(webpki_root_certs::TLS_SERVER_ROOT_CERTS);
    let all = Vec::from_iter(all.iter().map(|it| Certificate::from_der(it).to_owned()));
    RootCerts::new_with_certs(&all)
}

/// The scheme, host and port.
fn origin(address: &str) -> Option<String> {
    let address: Uri = address.parse().ok()?;
    Some(format!("{}://{}", address.scheme()?, address.authority()?).to_lowercase())
}

/// Where a redirect from `address` leads.
fn follow(address: &str, location: &str) -> String {
    let start = if location.starts_with("//") {
        address.split_inclusive(':').next().unwrap_or_default().to_owned()
    } else if location.starts_with('/') {
        origin(address).unwrap_or_default()
    } else if origin(location).is_some() {
        String::new()
    } else {
        address[..address.rfind('/').map_or(0, |at| at + 1)].to_owned()
    };
    start + location
}

/// A file's name as a part of an address.
fn escape(name: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    };
    name.bytes().map(escape).collect()
}

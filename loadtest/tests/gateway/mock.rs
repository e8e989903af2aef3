//! A stand-in for the gateway, on loopback. A sandbox is a temporary folder, and the generated
//! commands really run in it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const KEY: &str = "test-key";
pub const MARKUP: &str = "<script>alert(1)</script>";

#[derive(Default, Clone, Copy, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Every fourth `/run` prints something else.
    WrongAnswer,
    /// Every second `/run` gets a 429.
    Full,
    /// Every `/run` after this many gets a 429.
    FullAfter(usize),
    /// The first `/run` holds up the whole server for 300 ms.
    Stall,
    /// Wakes and forks lose the files, and downloads their last byte.
    LosesData,
    /// A create takes effect, but its reply is an error.
    LosesReply,
    RefusesDelete,
    NotAdmin,
}

#[derive(Default)]
pub struct Mock {
    fault: Fault,
    /// Sandboxes by id and tenants by key.
    pub sandboxes: BTreeMap<String, Sandbox>,
    pub created: usize,
    pub runs: Vec<Value>,
}

pub struct Sandbox {
    folder: TempDir,
    metadata: Value,
    file: Bytes,
    paused: bool,
}

pub struct Server {
    pub url: String,
    mock: Arc<Mutex<Mock>>,
}

impl Server {
    /// Starts with one sandbox, `bystander`, that belongs to another run.
    pub async fn start(fault: Fault) -> Self {
        let mut mock = Mock { fault, ..Mock::default() };
        mock.create(Some("bystander"), json!({ "loadtest": "another run" }));
        let mock = Arc::new(Mutex::new(mock));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let app = axum::Router::new().fallback(handle).with_state(mock.clone());
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { url, mock }
    }

    pub fn state(&self) -> MutexGuard<'_, Mock> {
        self.mock.lock().unwrap()
    }
}

async fn handle(
    State(mock): State<Arc<Mutex<Mock>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let known = headers.get("x-api-key").is_some_and(|key| key == KEY);
    let respond = move || {
        let path: Vec<_> = uri.path().split('/').skip(1).collect();
        match path[..] {
            ["health" | "ready"] => StatusCode::OK.into_response(),
            _ if !known => error(401, "auth_failed"),
            _ => mock.lock().unwrap().respond(method.as_str(), &path, body),
        }
    };
    tokio::task::spawn_blocking(respond).await.unwrap()
}

impl Mock {
    fn respond(&mut self, method: &str, path: &[&str], raw: Bytes) -> Response {
        let body: Value = serde_json::from_slice(&raw).unwrap_or_default();
        let reply = match (method, path) {
            ("GET", ["pools"]) if self.fault == Fault::NotAdmin => return error(403, "forbidden"),
            ("GET", ["pools"]) => {
                json!([{ "template": MARKUP, "ready": 4, "target": 4, "min": 4, "max": 8 }])
            }
            ("POST", ["run"]) => return self.run(body),
            // The filter is ignored, to show that the clean-up does not depend on it.
            ("GET", ["sandboxes"]) => self
                .sandboxes
                .iter()
                .map(|(id, s)| json!({ "id": id, "metadata": s.metadata }))
                .collect(),
            ("POST", ["sandboxes"]) => match self.create(None, body["metadata"].clone()) {
                _ if self.fault == Fault::LosesReply => return error(502, "bad_gateway"),
                id => json!({ "id": id, "activation": activation("warm", None) }),
            },
            ("PUT", ["tenants", key]) => json!({ "key": self.create(Some(key), json!({})) }),
            (_, [_, id, ..]) if !self.sandboxes.contains_key(*id) => {
                return error(404, "not_found");
            }
            ("DELETE", _) if self.fault == Fault::RefusesDelete => return error(500, "internal"),
            ("DELETE", [_, id]) => json!(self.sandboxes.remove(*id).is_some()),
            ("POST", ["sandboxes", id, "fork"]) => {
                (0..body["count"].as_u64().unwrap()).map(|_| self.fork(id)).collect()
            }
            (_, [_, id, action]) => {
                let (loses, sandbox) =
                    (self.fault == Fault::LosesData, self.sandboxes.get_mut(*id).unwrap());
                match (method, *path.first().unwrap(), *action) {
                    ("POST", "tenants", "exec") => {
                        let result =
                            exec(&body, &sandbox.folder, activation("resume", Some("disk")));
                        sandbox.sleep(loses);
                        result
                    }
                    ("POST", _, "exec") => exec(&body, &sandbox.folder, activation("active", None)),
                    ("POST", _, "pause") if !sandbox.paused => {
                        sandbox.sleep(loses);
                        Value::Null
                    }
                    ("POST", _, "resume") if sandbox.paused => {
                        sandbox.paused = false;
                        json!({ "id": id, "activation": activation("resume", Some("memory")) })
                    }
                    ("POST", _, "files") => {
                        sandbox.file = raw.slice(..raw.len() - usize::from(loses));
                        Value::Null
                    }
                    ("GET", _, "files") => return sandbox.file.clone().into_response(),
                    _ => return error(409, "conflict"),
                }
            }
            _ => return error(404, "not_found"),
        };
        Json(reply).into_response()
    }

    fn run(&mut self, body: Value) -> Response {
        self.runs.push(body.clone());
        let count = self.runs.len();
        let source = if count.is_multiple_of(5) { "cold" } else { "warm" };
        let mut result = exec(&body, &TempDir::new().unwrap(), activation(source, None));
        match self.fault {
            Fault::Full if count.is_multiple_of(2) => return error(429, "rate_limited"),
            Fault::FullAfter(limit) if count > limit => return error(429, "rate_limited"),
            Fault::WrongAnswer if count.is_multiple_of(4) => result["stdout"] = MARKUP.into(),
            Fault::Stall if count == 1 => std::thread::sleep(Duration::from_millis(300)),
            _ => {}
        }
        Json(result).into_response()
    }

    fn create(&mut self, id: Option<&str>, metadata: Value) -> String {
        self.created += 1;
        let id = id.map_or(format!("sandbox-{}", self.created), str::to_owned);
        let folder = TempDir::new().unwrap();
        self.sandboxes
            .insert(id.clone(), Sandbox { folder, metadata, file: Bytes::new(), paused: false });
        id
    }

    fn fork(&mut self, parent: &str) -> Value {
        let child = self.create(None, json!({}));
        if self.fault != Fault::LosesData {
            for file in self.sandboxes[parent].folder.path().read_dir().unwrap().flatten() {
                let copy = self.sandboxes[&child].folder.path().join(file.file_name());
                std::fs::copy(file.path(), copy).unwrap();
            }
        }
        json!({ "id": child, "activation": activation("cold", None) })
    }
}

impl Sandbox {
    fn sleep(&mut self, loses_files: bool) {
        self.paused = true;
        if loses_files {
            self.folder = TempDir::new().unwrap();
        }
    }
}

fn exec(body: &Value, folder: &TempDir, activation: Value) -> Value {
    let (program, flag, code) = match body["language"].as_str() {
        None => ("sh", "-c", &body["command"]),
        Some("python") => ("python3", "-c", &body["code"]),
        Some("javascript") => ("node", "-e", &body["code"]),
        Some(_) => ("bash", "-c", &body["code"]),
    };
    let mut command = std::process::Command::new(program);
    let output = command.args([flag, code.as_str().unwrap()]).current_dir(folder).output().unwrap();
    json!({
        "stdout": String::from_utf8_lossy(&output.stdout),
        "stderr": String::from_utf8_lossy(&output.stderr),
        "exit_code": output.status.code(),
        "activation": activation,
    })
}

fn activation(source: &str, woken_from: Option<&str>) -> Value {
    json!({ "source": source, "ms": if source == "warm" { 0.25 } else { 8.0 }, "woken_from": woken_from })
}

fn error(status: u16, code: &str) -> Response {
    let body = json!({ "error": { "code": code, "message": MARKUP } });
    (StatusCode::from_u16(status).unwrap(), Json(body)).into_response()
}

//! An HTTP client whose failures show the call and its reply.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};

use super::{Events, Socket, eventually, patience};

/// One key's view of a gateway. Clones follow the gateway to its new port after a restart.
#[derive(Clone)]
pub struct Api {
    client: Client,
    url: Arc<Mutex<String>>,
    key: String,
}

impl Api {
    pub(super) fn new(client: Option<Client>, key: &str) -> Self {
        let client = client.unwrap_or_else(|| {
            // Loading the system's roots takes seconds under emulation.
            let builder = Client::builder().tls_certs_only([]).no_proxy();
            // An idle connection would count as a descriptor that the gateway leaked.
            builder.pool_max_idle_per_host(0).read_timeout(patience() * 2).build().unwrap()
        });
        Self { client, url: Arc::default(), key: key.into() }
    }

    pub(super) fn point_at(&self, url: &str) {
        *self.url.lock().unwrap() = url.into();
    }

    pub fn url(&self) -> String {
        self.url.lock().unwrap().clone()
    }

    /// `host:port`.
    pub fn address(&self) -> String {
        self.url().split_once("://").expect("a URL").1.into()
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }

    /// A request with no key. Finish it with [`Reply::of`].
    pub fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url()))
    }

    /// A request with the key. Finish it with [`Reply::of`].
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, path).header("X-API-Key", &self.key)
    }

    /// With `body` as JSON, or with no body if it is null.
    pub fn with_body(&self, method: Method, path: &str, body: &Value) -> RequestBuilder {
        let request = self.request(method, path);
        if body.is_null() { request } else { request.json(body) }
    }

    pub async fn call(&self, method: Method, path: &str, body: Value) -> Reply {
        Reply::of(self.with_body(method, path, &body)).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.call(Method::GET, path, Value::Null).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        self.call(Method::POST, path, body).await
    }

    pub async fn put(&self, path: &str, body: Value) -> Reply {
        self.call(Method::PUT, path, body).await
    }

    pub async fn delete(&self, path: &str) -> Reply {
        self.call(Method::DELETE, path, Value::Null).await
    }

    /// Posts an exec to any route that takes one, and requires a 200.
    pub async fn exec_at(&self, path: &str, exec: Value) -> Exec {
        Exec(self.post(path, patient(exec)).await.expect(200))
    }

    pub async fn run(&self, exec: Value) -> Exec {
        self.exec_at("/run", exec).await
    }

    /// Posts an exec to a `/stream` route.
    pub async fn stream_at(&self, path: &str, exec: Value) -> Events {
        Events::open(self.request(Method::POST, path).json(&patient(exec))).await
    }

    pub async fn create(&self, body: Value) -> Sandbox {
        let created = self.post("/sandboxes", body).await.expect(201);
        self.sandbox(created["id"].as_str().unwrap_or_else(|| panic!("no id in {created}")))
    }

    pub fn sandbox(&self, id: &str) -> Sandbox {
        Sandbox { api: self.clone(), id: id.into(), path: format!("/sandboxes/{id}") }
    }

    pub async fn pool(&self, template: &str) -> Value {
        let pools = self.get("/pools").await.expect(200);
        let pool = pools.as_array().into_iter().flatten().find(|pool| pool["template"] == template);
        pool.unwrap_or_else(|| panic!("no pool {template} in {pools}")).clone()
    }

    /// Waits until the pool of `test` has exactly `ready` members and starts no more.
    pub async fn pool_settles_at(&self, ready: u64) {
        eventually(&format!("a pool of {ready}"), async || {
            let pool = self.pool("test").await;
            let settled = pool["ready"] == ready && pool["starting"] == 0;
            if settled { Ok(()) } else { Err(pool.to_string()) }
        })
        .await
    }
}

/// The default timeout is too short under emulation.
fn patient(mut exec: Value) -> Value {
    if exec.get("timeout_s").is_none() {
        exec["timeout_s"] = patience().as_secs().into();
    }
    exec
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    call: String,
}

impl Reply {
    pub async fn of(request: RequestBuilder) -> Self {
        Self::attempt(request).await.unwrap_or_else(|error| panic!("no reply: {error:?}"))
    }

    /// For calls that may lose their connection.
    pub async fn attempt(request: RequestBuilder) -> reqwest::Result<Self> {
        let (client, request) = request.build_split();
        let request = request?;
        let sent = request.body().and_then(|body| body.as_bytes()).unwrap_or_default();
        let url = excerpt(request.url().as_str().as_bytes());
        let call = format!("{} {url} {}", request.method(), excerpt(sent));
        let response = client.execute(request).await?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Ok(Self { status, headers, body: response.bytes().await?.into(), call })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// The body, or null if it is not JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let Some(value) = self.headers.get(name) else { panic!("no header {name}: {self}") };
        value.to_str().unwrap()
    }

    /// Requires this status, and returns the JSON body.
    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{self}");
        self.json()
    }

    /// Requires this error, and returns its message.
    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> String {
        let error = &self.expect(status)["error"];
        assert_eq!(error["code"], code, "{self}");
        let message = error["message"].as_str().unwrap_or_default();
        assert!(!message.is_empty(), "no message: {self}");
        message.into()
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n=> {} {}", self.call, self.status, excerpt(&self.body))
    }
}

fn excerpt(bytes: &[u8]) -> String {
    const SHOWN: usize = 2000;
    match bytes.split_at_checked(SHOWN) {
        Some((head, _)) => format!("{}… ({} bytes)", String::from_utf8_lossy(head), bytes.len()),
        None => String::from_utf8_lossy(bytes).into(),
    }
}

/// The result of an exec. Derefs to its JSON.
pub struct Exec(pub Value);

impl Exec {
    pub fn stdout(&self) -> &str {
        self["stdout"].as_str().unwrap_or_else(|| panic!("no stdout in {self}"))
    }

    pub fn stderr(&self) -> &str {
        self["stderr"].as_str().unwrap_or_else(|| panic!("no stderr in {self}"))
    }

    /// Requires exit code 0, and returns standard output less its trailing white space.
    #[track_caller]
    pub fn success(&self) -> &str {
        assert_eq!(self["exit_code"], 0, "{self}");
        self.stdout().trim_end()
    }
}

impl Deref for Exec {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl fmt::Display for Exec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&excerpt(self.0.to_string().as_bytes()))
    }
}

/// A handle on a sandbox. Dropping it deletes nothing.
#[derive(Clone)]
pub struct Sandbox {
    pub api: Api,
    pub id: String,
    /// The prefix of its routes: `/sandboxes/{id}`, or `/tenants/{key}`.
    pub path: String,
}

impl Sandbox {
    pub fn route(&self, tail: &str) -> String {
        format!("{}/{tail}", self.path)
    }

    pub async fn exec(&self, exec: Value) -> Exec {
        self.api.exec_at(&self.route("exec"), exec).await
    }

    /// Runs a command that must succeed, and returns its output less trailing white space.
    pub async fn sh(&self, command: &str) -> String {
        let result = self.exec(json!({"command": command})).await;
        assert_eq!(result["exit_code"], 0, "{command}\n=> {result}");
        result.success().into()
    }

    /// Repeats a command until it succeeds.
    pub async fn until(&self, command: &str) {
        eventually(command, async || {
            let reply = self.api.post(&self.route("exec"), json!({"command": command})).await;
            if reply.json()["exit_code"] == 0 { Ok(()) } else { Err(reply.to_string()) }
        })
        .await
    }

    pub async fn stream(&self, exec: Value) -> Events {
        self.api.stream_at(&self.route("exec/stream"), exec).await
    }

    pub async fn connect(&self, exec: Value) -> Socket {
        Socket::open(&self.api, &self.route("exec/connect"), exec).await
    }

    pub fn file_request(&self, method: Method, path: &str) -> RequestBuilder {
        self.api.request(method, &self.route("files")).query(&[("path", path)])
    }

    pub async fn upload(&self, path: &str, bytes: impl Into<reqwest::Body>) -> Reply {
        Reply::of(self.file_request(Method::POST, path).body(bytes)).await
    }

    pub async fn download(&self, path: &str) -> Reply {
        Reply::of(self.file_request(Method::GET, path)).await
    }

    pub async fn info(&self) -> Value {
        self.api.get(&self.path).await.expect(200)
    }

    pub async fn delete(&self) {
        self.api.delete(&self.path).await.expect(204);
    }
}

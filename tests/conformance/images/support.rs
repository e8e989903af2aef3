//! Starting builds and following them.

use std::fs;
use std::ops::Deref;

use reqwest::Method;
use serde_json::{Value, json};

use super::oci::Tar;
use crate::harness::{Api, Gateway, Reply, Sandbox, emulated, eventually, has_linux, host, skip};
use crate::lifecycle::support::text;

/// A shell word that differs each time that it runs.
pub const RANDOM: &str = "$(head -c 16 /dev/urandom | md5sum | cut -c -32)";

/// Whether to leave out a test of what is the same on every backend. Announces the skip.
pub fn too_slow() -> bool {
    if emulated() {
        skip("it does not depend on the backend, and builds are slow under emulation");
    }
    emulated()
}

pub fn spec(from: &str, steps: Value) -> Value {
    json!({"build_spec": {"from": from, "steps": steps}})
}

/// Lays the fields of one object over those of another.
pub fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A request for the template that is cheapest to boot.
pub fn small(name: &str, fields: Value) -> Value {
    with(json!({"name": name, "memory_mib": 256, "disk_mib": 1024, "interpreters": []}), fields)
}

/// The keys of the layers in the data folder.
pub fn layers(gateway: &Gateway) -> Vec<String> {
    let names = host::names(&gateway.data().join("layers"));
    names.into_iter().filter(|name| name != "drafts").collect()
}

/// The text of each `/edition` that a layer holds, sorted.
pub fn editions(gateway: &Gateway) -> Vec<String> {
    let file = |key: &String| gateway.data().join("layers").join(key).join("tree/edition");
    let mut texts: Vec<_> = layers(gateway).iter().map(file).flat_map(fs::read_to_string).collect();
    texts.sort();
    texts
}

impl Api {
    pub(super) async fn start_build(&self, name: &str, fields: Value) -> Build {
        let created = self.post("/templates", small(name, fields)).await.expect(202);
        Build::of(self, name, &text(&created, "build_id"))
    }

    pub(super) async fn start_rebuild(&self, name: &str, fields: Value) -> Build {
        let started = self.post(&format!("/templates/{name}/builds"), fields).await.expect(201);
        Build::of(self, name, &text(&started, "id"))
    }

    /// Creates a template, and waits for its build to end.
    pub async fn build(&self, name: &str, fields: Value) -> Ended {
        self.start_build(name, fields).await.end().await
    }

    pub async fn rebuild(&self, name: &str, fields: Value) -> Ended {
        self.start_rebuild(name, fields).await.end().await
    }

    /// Uploads a context, and returns its id.
    pub(super) async fn context(&self, files: Tar) -> String {
        let upload = self.request(Method::POST, "/build-contexts").body(files.bytes());
        text(&Reply::of(upload).await.expect(201), "id")
    }

    /// What a command that must succeed prints in a fresh sandbox.
    pub(super) async fn sh_in(&self, template: &str, command: &str) -> String {
        self.run(json!({"template": template, "command": command})).await.success().into()
    }

    /// Gives a template a pool of this size, and waits until it is full.
    pub(super) async fn keep_warm(&self, template: &str, size: u32) {
        let bounds = json!({"min": size, "max": size});
        self.put(&format!("/pools/{template}"), bounds).await.expect(200);
        eventually(&format!("{size} of {template}"), async || {
            let pool = self.pool(template).await;
            if pool["ready"] == size { Ok(()) } else { Err(pool.to_string()) }
        })
        .await
    }

    /// Creates a sandbox, which must come from the pool.
    pub async fn claim(&self, body: Value) -> Sandbox {
        let created = self.post("/sandboxes", body).await.expect(201);
        assert_eq!(created["activation"]["source"], "warm", "{created}");
        self.sandbox(&text(&created, "id"))
    }
}

impl Sandbox {
    /// Runs the commands in one exec, and requires what each prints.
    pub(super) async fn shows(&self, checks: &[(&str, &str)]) {
        let needs_linux = |command: &str| {
            ["CapEff", "sudo -n", "old-twin |"].iter().any(|it| command.contains(it))
        };
        let applies = |(command, _): &&(&str, &str)| {
            !needs_linux(command) || has_linux("sudo, file capabilities or links to a lower layer")
        };
        let checks: Vec<_> = checks.iter().filter(applies).copied().collect();
        let line = |(command, _): &(&str, &str)| format!("({command}) 2>&1; printf '\\36'\n");
        let printed = self.sh(&checks.iter().map(line).collect::<String>()).await;
        let found = printed.split('\x1e').map(|text| text.split_whitespace().collect::<Vec<_>>());
        let found: Vec<_> = found.map(|words| words.join(" ")).collect();
        assert!(found.len() >= checks.len(), "not every command ran: {printed}");
        let wrong = checks.iter().zip(found).filter(|((_, expected), found)| expected != found);
        let wrong: Vec<_> = wrong.collect();
        assert!(wrong.is_empty(), "((command, expected), found): {wrong:#?}");
    }
}

pub struct Build {
    api: Api,
    pub path: String,
}

impl Build {
    fn of(api: &Api, template: &str, id: &str) -> Self {
        Self { api: api.clone(), path: format!("/templates/{template}/builds/{id}") }
    }

    /// Follows the log until a step has printed `text`.
    pub async fn prints(&self, text: &str) {
        let request = self.api.request(Method::GET, &format!("{}/logs", self.path));
        let (mut response, mut body) = (request.send().await.unwrap(), Vec::new());
        while !printed(&events(&body), "stdout").contains(text) {
            let chunk = response.chunk().await.unwrap();
            body.extend(chunk.unwrap_or_else(|| panic!("no {text:?} in {:?}", events(&body))));
        }
    }

    /// Reads the log, which closes when the build ends.
    pub async fn end(&self) -> Ended {
        let reply = self.api.get(&format!("{}/logs", self.path)).await;
        reply.expect(200);
        assert!(reply.header("content-type").starts_with("text/event-stream"), "{reply}");
        let (events, record) = (events(&reply.body), self.api.get(&self.path).await.expect(200));
        let last = events.last().unwrap_or_else(|| panic!("no events: {reply}"));
        assert!(last["finished"] == true && last["status"] == record["status"], "{last} {record}");
        Ended { record, events }
    }
}

/// The whole events so far.
fn events(body: &[u8]) -> Vec<Value> {
    let lines = body.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
    let data = lines.filter_map(|line| line.strip_prefix(b"data:"));
    data.map(|data| serde_json::from_slice(data).expect("an event is JSON")).collect()
}

fn printed(events: &[Value], stream: &str) -> String {
    let events = events.iter().filter(|event| event["stream"] == stream);
    events.filter_map(|event| event["text"].as_str()).collect()
}

/// A build that has ended. Derefs to its record.
pub struct Ended {
    record: Value,
    pub events: Vec<Value>,
}

impl Ended {
    pub fn printed(&self, stream: &str) -> String {
        printed(&self.events, stream)
    }

    #[track_caller]
    pub fn is(&self, status: &str) -> &Self {
        let log: Vec<_> = self.events.iter().filter_map(|event| event["text"].as_str()).collect();
        assert_eq!(self["status"], status, "{}\n{log:#?}", self.record);
        self
    }

    #[track_caller]
    pub fn ready(&self) -> &Self {
        self.is("ready")
    }

    /// Requires this code, and a detail that mentions every cause.
    #[track_caller]
    pub fn failed(&self, code: &str, causes: &[&str]) {
        let message = text(self.is("failed"), "error_message");
        let (found, detail) = message.split_once(": ").unwrap_or_default();
        assert_eq!(found, code, "{message}");
        assert!(causes.iter().all(|cause| detail.contains(cause)), "no {causes:?} in {message}");
    }
}

impl Deref for Ended {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.record
    }
}

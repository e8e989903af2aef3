//! Calls that the cluster's tests share.

use std::time::SystemTime;

use rand::RngCore;
use serde_json::{Value, json};

use crate::harness::{Api, Reply, Sandbox, eventually};
use crate::lifecycle::support::{tenant, text};

/// Long enough for a heartbeat on a busy machine, and short enough to wait out.
pub const SHORT_LEASE: &str = "cluster.lease = '4s'";

/// The sum of the series that start with this text.
pub async fn metric(api: &Api, series: &str) -> f64 {
    let reply = api.get("/metrics").await;
    reply.expect(200);
    let text = reply.text();
    let lines = text.lines().filter(|line| line.starts_with(series));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

/// A field that holds a time or null.
pub fn time(value: &Value) -> Option<SystemTime> {
    Some(humantime::parse_rfc3339(value.as_str()?).expect("an RFC 3339 time"))
}

/// Bytes that cannot be compressed.
pub fn noise(mib: usize) -> Vec<u8> {
    let mut seed = [0; 8];
    rand::rng().fill_bytes(&mut seed);
    // The generators of `rand` take seconds for this much in a debug build.
    let mut state = u64::from_le_bytes(seed) | 1;
    let mut bytes = Vec::with_capacity(mib << 20);
    while bytes.len() < mib << 20 {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        bytes.extend_from_slice(&state.to_le_bytes());
    }
    bytes
}

/// Waits until `api` gives a host this status, and returns its entry.
pub async fn host_becomes(api: &Api, name: &str, status: &str) -> Value {
    eventually(&format!("{name} to be {status}"), async || {
        let reply = api.get("/hosts").await;
        let mut hosts = reply.json().as_array().cloned().unwrap_or_default().into_iter();
        hosts.find(|it| it["name"] == name && it["status"] == status).ok_or(reply.to_string())
    })
    .await
}

/// Makes a tenant on the host behind `api`, with a note in it. Returns it and its sandbox's id.
pub async fn noted_tenant(api: &Api, key: &str) -> (Sandbox, String) {
    let tenant = tenant(api, key);
    tenant.leave_note(key).await;
    let id = tenant.by_id().await.id;
    (tenant, id)
}

impl Reply {
    #[track_caller]
    pub(super) fn served_by(&self, host: &str) -> &Self {
        assert_eq!(self.header("x-simmer-host"), host, "{self}");
        self
    }
}

impl Sandbox {
    /// The same sandbox, called through another host.
    pub(super) fn via(&self, api: &Api) -> Self {
        Self { api: api.with_key(self.api.key()), ..self.clone() }
    }

    /// An exec whose reply may be an error.
    pub(super) async fn try_sh(&self, command: &str) -> Reply {
        self.api.post(&self.route("exec"), json!({"command": command})).await
    }

    pub(super) async fn host(&self) -> String {
        text(&self.info().await, "host")
    }

    /// Leaves a file that is not flushed, and a process that answers when it is asked.
    pub(super) async fn leave_note(&self, note: &str) {
        // On gVisor a save interrupts the wait.
        let process = "while :; do read line <ask && echo running >answer; done >/dev/null 2>&1 &";
        self.sh(&format!("echo {note} >note; cd /dev/shm; mkfifo ask answer; {process}")).await;
    }

    /// Requires the note, and that the process has or has not survived. Returns the activation.
    pub(super) async fn has_note(&self, note: &str, process: bool) -> Value {
        let ask = "cat note; cd /dev/shm; test -p ask && echo >ask && cat answer || echo gone";
        let result = self.exec(json!({"command": ask})).await;
        let expected = format!("{note}\n{}", if process { "running" } else { "gone" });
        assert_eq!(result.success(), expected, "in {}: {result}", self.path);
        result["activation"].clone()
    }

    /// Waits until all that was written so far is in the bucket.
    pub(super) async fn is_uploaded(&self) {
        let now = SystemTime::now();
        // An upload that ended a moment ago would otherwise be the last.
        self.sh("true").await;
        eventually("an upload", async || {
            let info = self.info().await;
            if time(&info["uploaded_at"]) >= Some(now) { Ok(()) } else { Err(info.to_string()) }
        })
        .await
    }
}

//! Many probes in one exec, and the calls that tests of secrets share.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::harness::{Api, Exec, Reply, Sandbox};

/// What a probe that fails is taken to have printed.
pub const REFUSED: &str = "refused";

/// A command, which may use `probes.sh`, and what it must print.
pub type Probe<'a> = (&'a str, &'a str);

/// An exec of bash code that may use `probes.sh`.
pub fn script(code: &str) -> Value {
    let code = format!("{}\n{code}", include_str!("../programs/probes.sh"));
    json!({"language": "bash", "code": code})
}

fn exec_of(probes: &[Probe]) -> Value {
    let line =
        |(command, _): &Probe| format!("{{ {command}\n}} || echo {REFUSED}; printf '\\36'\n");
    script(&probes.iter().map(line).collect::<String>())
}

fn judge(probes: &[Probe], result: &Exec, context: &str) {
    let mut printed = result.stdout().split('\x1e').map(str::trim);
    let wrong = probes.iter().filter_map(|(command, expected)| {
        let found = printed.next()?;
        (found != *expected).then(|| format!("{command}\n  gave {found:?}, not {expected:?}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty() && result["exit_code"] == 0, "{context}:\n{wrong}{result}");
}

/// Runs probes through `/run`, with these further fields.
pub async fn check_run(api: &Api, fields: Value, probes: &[Probe<'_>]) {
    let mut exec = exec_of(probes);
    exec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    judge(probes, &api.run(exec).await, &format!("/run with {fields}"));
}

impl Sandbox {
    pub(super) async fn check(&self, probes: &[Probe<'_>]) {
        judge(probes, &self.exec(exec_of(probes)).await, &self.path);
    }

    pub(super) async fn set_rules(&self, network: Value) {
        self.patch(json!({"network": network})).await;
    }

    pub(super) async fn fork(&self) -> Sandbox {
        let forks = self.api.post(&self.route("fork"), json!({})).await.expect(201);
        self.api.sandbox(forks[0]["id"].as_str().unwrap())
    }
}

impl Reply {
    /// Requires any success, for routes whose clients accept any.
    #[track_caller]
    pub(super) fn accepted(&self) -> Value {
        assert!((200..300).contains(&self.status), "{self}");
        self.json()
    }
}

pub async fn add_secret(api: &Api, name: &str, value: &str, hosts: &[&str], auth: Value) -> Value {
    let secret = json!({"name": name, "value": value, "hosts": hosts, "auth": auth});
    api.post("/secrets", secret).await.expect(201)
}

pub fn bearer() -> Value {
    json!({"type": "bearer"})
}

pub fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

//! A small gateway, a template with versions, and ways to wait for what happens later.

use serde_json::{Value, json};

use crate::harness::{Api, Builder, Gateway, Reply, Sandbox, Seed, emulated, eventually};
use crate::lifecycle::support::{tenant, text};

pub fn small() -> Builder {
    Gateway::builder().seed(Seed::BusyBox).no_pool()
}

/// The same, which does not wait long for the `ready_cmd` of `app`.
pub fn impatient() -> Builder {
    let seconds = if emulated() { 30 } else { 4 };
    small().config(&format!("templates.app = {{ max = 0, ready_timeout_s = {seconds} }}"))
}

/// A template whose `/app/edition` and `/app/config` hold this word.
pub fn edition(word: &str, ready_cmd: &str) -> Value {
    let run = format!(
        "mkdir -p /app; cd /app; echo {word} >edition; echo {word} >config; echo same >steady"
    );
    let mut spec = json!({"from": "template:test", "steps": [{"run": run}]});
    (spec["start_cmd"], spec["ready_cmd"]) = (json!("exec sleep 999999"), json!(ready_cmd));
    json!({"build_spec": spec})
}

impl Api {
    pub async fn new_tenant(&self, key: &str, settings: Value) -> Sandbox {
        let mut tenant = tenant(self, key);
        tenant.id = text(&self.put(&tenant.path, settings).await.expect(200), "sandbox_id");
        tenant
    }

    /// Polls a route until its reply passes the check.
    pub async fn shows(&self, path: &str, check: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("a change in {path}"), async || {
            let reply = self.get(path).await;
            let found = reply.json();
            if check(&found) { Ok(found) } else { Err(reply.to_string()) }
        })
        .await
    }

    /// The events that match a query, oldest first.
    pub async fn events(&self, query: &str) -> Vec<Value> {
        let events = self.get(&format!("/events?{query}")).await.expect(200);
        events.as_array().unwrap().iter().rev().cloned().collect()
    }
}

impl Sandbox {
    pub async fn set(&self, route: &str, body: Value) -> Reply {
        self.api.put(&self.route(route), body).await
    }

    pub async fn upgrade(&self, body: Value) -> Reply {
        self.api.post(&self.route("upgrade"), body).await
    }
}

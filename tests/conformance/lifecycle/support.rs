//! Lifecycle calls, and a way to tell what a sandbox kept.

use std::env;
use std::time::{Duration, Instant};

use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::harness::{Api, Backend, Gateway, Reply, Sandbox, backend, eventually};

pub fn saves_memory() -> bool {
    backend() != Backend::Namespace
}

/// A gateway that starts only the sandboxes that a test asks for.
pub async fn gateway() -> Gateway {
    Gateway::builder().no_pool().start().await
}

/// `SIMMER_TEST_RANDOM_SEED`, or a fixed seed. Printed, so that a failure shows it.
pub fn seed() -> u64 {
    let seed = env::var("SIMMER_TEST_RANDOM_SEED").map_or(1, |seed| seed.parse().unwrap());
    note!("SIMMER_TEST_RANDOM_SEED={seed}");
    seed
}

#[track_caller]
pub fn text(value: &Value, field: &str) -> String {
    value[field].as_str().unwrap_or_else(|| panic!("no {field} in {value}")).into()
}

/// One field of every element of an array.
#[track_caller]
pub fn column(list: &Value, field: &str) -> Vec<String> {
    let rows = list.as_array().unwrap_or_else(|| panic!("not an array: {list}"));
    rows.iter().map(|row| text(row, field)).collect()
}

/// The same, of the array at `path`.
pub async fn listed(api: &Api, path: &str, field: &str) -> Vec<String> {
    column(&api.get(path).await.expect(200), field)
}

pub fn encoded(key: &str) -> String {
    key.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

/// A handle on a tenant's routes. It creates nothing, and has no id.
pub fn tenant(api: &Api, key: &str) -> Sandbox {
    Sandbox { api: api.clone(), id: String::new(), path: format!("/tenants/{}", encoded(key)) }
}

/// Makes a team, and returns its id and a client with an ordinary key.
pub async fn team(admin: &Api, settings: Value) -> (String, Api) {
    let id = text(&admin.post("/teams", settings).await.expect(201), "id");
    let key = admin.post("/keys", json!({"name": "member", "team_id": id})).await.expect(201);
    (id, admin.with_key(&text(&key, "key")))
}

/// Runs `echo in` with an access token and no key.
pub async fn exec_with_token(sandbox: &Sandbox, token: &str) -> Reply {
    let request = sandbox.api.anonymous(Method::POST, &sandbox.route("exec"));
    Reply::of(request.header("X-Access-Token", token).json(&json!({"command": "echo in"}))).await
}

/// Waits until the data folder holds exactly these sandboxes. For gateways with no pool.
pub async fn only_folders_of(gateway: &Gateway, ids: &[String]) {
    let mut ids = ids.to_vec();
    ids.sort();
    eventually(&format!("only the folders of {ids:?}"), async || {
        let folders = gateway.sandbox_folders();
        if folders == ids { Ok(()) } else { Err(format!("{folders:?}")) }
    })
    .await
}

pub const NOTE: &str = "/home/user/note";

/// A command that leaves `note` in a file, durably, and starts a process that never ends.
pub fn marking(note: &str) -> String {
    format!(
        "sleep 987654 >/dev/null 2>&1 & echo $! >{NOTE}.pid; echo {note} >{NOTE}; \
         sync {NOTE} {NOTE}.pid /home/user"
    )
}

impl Sandbox {
    /// Leaves a file and a process for [`Self::finds`] to look for.
    pub async fn mark(&self, note: &str) {
        self.sh(&marking(note)).await;
    }

    /// Requires the note, and that the marked process has or has not survived under its old PID.
    /// Returns the activation of this exec.
    pub async fn finds(&self, note: &str, process: bool) -> Value {
        // The brackets keep this shell from matching itself if it was given the old PID.
        let command = format!(
            "cat {NOTE}; read pid <{NOTE}.pid; \
             grep -qsa '[9]87654' /proc/$pid/cmdline && echo running || echo gone"
        );
        let result = self.exec(json!({"command": command})).await;
        let expected = format!("{note}\n{}", if process { "running" } else { "gone" });
        assert_eq!(result.success(), expected, "in {}: {result}", self.path);
        result["activation"].clone()
    }

    /// Posts to a route that takes no body.
    pub async fn act(&self, verb: &str) -> Reply {
        self.api.post(&self.route(verb), Value::Null).await
    }

    pub async fn pause(&self) {
        self.act("pause").await.expect(204);
    }

    pub async fn patch(&self, changes: Value) {
        self.api.call(Method::PATCH, &self.path, changes).await.expect(204);
    }

    pub async fn snapshot(&self) -> String {
        text(&self.api.post(&self.route("snapshot"), json!({})).await.expect(201), "id")
    }

    /// The sandbox behind a tenant.
    pub async fn by_id(&self) -> Sandbox {
        self.api.sandbox(&text(&self.info().await, "sandbox_id"))
    }

    pub async fn assert_status(&self, status: &str) {
        let info = self.info().await;
        assert_eq!(info["status"], status, "{info}");
    }

    /// Polls the sandbox's record until a field has this value.
    pub async fn reaches(&self, field: &str, value: &str) -> Value {
        eventually(&format!("{field} to be {value}"), async || {
            let info = self.info().await;
            if info[field] == value { Ok(info) } else { Err(info.to_string()) }
        })
        .await
    }

    pub async fn stays_active(&self, time: Duration, why: &str) {
        let start = Instant::now();
        while start.elapsed() < time {
            let info = self.info().await;
            assert_eq!(info["status"], "active", "after {:?} {why}: {info}", start.elapsed());
            sleep(Duration::from_millis(200)).await;
        }
    }

    pub(super) async fn disappears(&self) {
        eventually("the sandbox to be deleted", async || {
            let reply = self.api.get(&self.path).await;
            if reply.status == 404 { Ok(()) } else { Err(reply.to_string()) }
        })
        .await
    }
}

/// Of a team's deletion through `admin` and its create through `host`, exactly one must succeed.
pub async fn delete_teams_during_creates(admin: &Api, host: &Api) {
    for round in 0..8 {
        let (id, member) = team(admin, json!({"name": format!("brief-{round}")})).await;
        let member = host.with_key(member.key());
        let delete = async {
            sleep(Duration::from_millis(2 * round)).await;
            admin.delete(&format!("/teams/{id}")).await
        };
        let (made, deleted) = tokio::join!(member.post("/sandboxes", json!({})), delete);
        assert_ne!(made.status == 201, deleted.status == 204, "{made} {deleted}");
    }
}

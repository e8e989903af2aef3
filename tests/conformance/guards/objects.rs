//! One object of every kind, and a well-formed call on it for any route.

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::harness::{Api, Reply, Sandbox, eventually, run, simmer};
use crate::lifecycle::support::{tenant, text};

pub struct Route {
    pub method: Method,
    pub path: String,
}

impl Route {
    /// The gateway's own list, which has E2B's routes too.
    pub fn all() -> Vec<Self> {
        let list = run(simmer().arg("routes")).success();
        let route = |line: &str| {
            let (method, path) = line.split_once(' ').expect("a method and a path");
            Self { method: method.parse().unwrap(), path: path.into() }
        };
        list.lines().map(route).collect()
    }

    pub fn line(&self) -> String {
        format!("{} {}", self.method, self.path)
    }

    /// Whether it names its sandbox in a header.
    pub fn is_bare(&self) -> bool {
        let first = self.path.split('/').nth(1).unwrap_or_default();
        ["exec", "files", "folders", "code", "contexts", "superserve.boxd.v1.DesktopService"]
            .contains(&first)
    }

    pub fn is_read(&self) -> bool {
        self.method == Method::GET && self.last() != "connect"
    }

    pub fn is_envd(&self) -> bool {
        self.path.starts_with("/e2b/envd/")
    }

    fn last(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

pub struct Objects {
    pub sandbox: Sandbox,
    pub token: String,
    team: String,
    snapshot: String,
    template: String,
    build: String,
    job: String,
    submission: String,
    webhook: String,
}

impl Objects {
    /// The tenant is left paused, so that any call that reaches it shows.
    pub async fn make(api: &Api, team: &str) -> Self {
        api.post("/workspaces", json!({"name": "w", "size_mib": 32})).await.expect(201);
        api.post("/workspaces/w/versions", json!({})).await.expect(201);
        let secret = json!({"name": "s", "value": "value", "provider": "anthropic"});
        api.post("/secrets", secret).await.expect(201);
        let recipe = json!({"name": "t", "build_spec": {"from": "template:test"}});
        let template = api.post("/templates", recipe).await.expect(202);
        eventually("the build to end", async || {
            let found = api.get("/templates/t").await.expect(200);
            if found["status"] == "ready" { Ok(()) } else { Err(found.to_string()) }
        })
        .await;
        let settings = json!({"secrets": {"KEY": "s"}});
        let created = api.post("/sandboxes", settings.clone()).await.expect(201);
        let (sandbox, acme) = (api.sandbox(&text(&created, "id")), tenant(api, "acme"));
        api.put(&acme.path, settings).await.expect(200);
        for lasting in [&sandbox, &acme] {
            lasting.upload("/f", "ours").await.expect(200);
            api.post(&lasting.route("preview-ports"), json!({"port": 3000})).await.expect(200);
            lasting.set("services/one", json!({"command": "sleep 99999"})).await.expect(200);
            let yearly = json!({"cron": "0 0 29 2 *", "command": "true"});
            lasting.set("schedules/one", yearly).await.expect(200);
        }
        let webhook =
            json!({"url": "http://93.184.216.1/", "enabled": false, "signatureSecret": "a"});
        let webhook = text(&api.post("/e2b/events/webhooks", webhook).await.expect(201), "id");
        acme.by_id().await.pause().await;
        let job = api.post("/jobs", json!({"run": {"command": "true"}})).await.expect(202);
        let submission = api
            .post(
                "/judge0/submissions?wait=true",
                json!({"language_id": 43, "source_code": "ours"}),
            )
            .await
            .expect(201);
        api.job_becomes(&format!("/jobs/{}", text(&job, "id")), "done").await;
        // Which toolchains there are is found out in sandboxes, which the other team may not have.
        api.get("/languages").await.expect(200);
        Self {
            job: text(&job, "id"),
            submission: text(&submission, "token"),
            snapshot: sandbox.snapshot().await,
            token: text(&created, "access_token"),
            team: team.into(),
            template: text(&template, "id"),
            build: text(&template, "build_id"),
            webhook,
            sandbox,
        }
    }

    /// All that their owner can see of them.
    pub async fn state(&self) -> Vec<String> {
        let (api, mut state) = (&self.sandbox.api, Vec::new());
        let lists = ["/sandboxes", "/snapshots", "/workspaces/w/versions", "/templates/t/builds"];
        let parts = ["files?path=/f", "preview-ports", "contexts", "services", "schedules"]
            .map(|it| self.sandbox.route(it));
        for path in
            lists.into_iter().chain(["/secrets", "/webhooks"]).chain(parts.iter().map(|it| &**it))
        {
            let reply = api.get(path).await;
            reply.expect(200);
            state.push(reply.text());
        }
        state
    }

    pub fn show_in(&self, reply: &Reply) -> bool {
        let names = [
            &self.sandbox.id,
            &self.snapshot,
            &self.template,
            &self.team,
            &self.submission,
            &self.webhook,
        ];
        names
            .iter()
            .map(|it| &***it)
            .chain(["acme", "\"w\"", "\"s\""])
            .any(|it| reply.text().contains(it))
    }

    fn name(&self, before: &str, parameter: &str) -> &str {
        match (before, parameter) {
            ("sandboxes" | "envd", _) => &self.sandbox.id,
            ("tenants", _) => "acme",
            ("snapshots", _) => &self.snapshot,
            ("templates" | "aliases" | "superserve", _) => &self.template,
            ("builds", _) => &self.build,
            ("services" | "schedules" | "terminals", _) => "one",
            ("webhooks", _) => &self.webhook,
            ("jobs", _) => &self.job,
            ("submissions", _) => &self.submission,
            ("languages", _) => "43",
            ("workspaces" | "volumes" | "volumecontent", _) => "w",
            ("versions", _) => "1",
            ("secrets", "{env_key}") => "KEY",
            ("secrets", _) => "s",
            ("ports" | "preview-ports", _) => "3000",
            ("contexts", _) => "python",
            ("teams", _) => &self.team,
            ("pools", _) => "test",
            ("keys" | "hosts" | "assets" | "uploads" | "files", _) => "any",
            ("tags", _) => "v1",
            _ => panic!("say here what {parameter} is after /{before}"),
        }
    }

    /// A body that gets as far as the check of its owner.
    fn body(&self, route: &Route) -> Value {
        let is_e2b = route.path.starts_with("/e2b/");
        match route.last() {
            "exec" => json!({"command": "echo theirs >/f"}),
            "stream" if route.path.contains("/exec/") => json!({"command": "echo theirs >/f"}),
            "code" | "stream" | "execute" => json!({"code": "1"}),
            "rollback" => json!({"snapshot_id": self.snapshot}),
            "key" | "SendKey" => json!({"text": "a"}),
            "resize" | "Resize" => json!({"width": 800, "height": 600}),
            "actions" | "SendActions" => json!({"actions": []}),
            "restore" => json!({"version": 1}),
            "preview-ports" => json!({"port": 3001}),
            "secrets" => json!({"env_key": "OTHER", "secret_name": "s"}),
            "timeout" => json!({"timeout": 1}),
            "connect" | "resume" if is_e2b => json!({"timeout": 1}),
            "{name}" if route.path.contains("/secrets") => json!({"value": "theirs"}),
            "{name}" if route.path.contains("/services/") => json!({"command": "true"}),
            "{name}" if route.path.contains("/schedules/") => {
                json!({"cron": "@daily", "command": "true"})
            }
            "{id}" | "{key}" => json!({"name": "theirs"}),
            "{build}" => json!({"fromImage": "none"}),
            "Start" => json!({"process": {"cmd": "true"}}),
            "Connect" | "CloseStdin" => json!({"process": {"pid": 1}}),
            "Update" => json!({"process": {"pid": 1}, "pty": {"size": {"cols": 1, "rows": 1}}}),
            "SendInput" => json!({"process": {"pid": 1}, "input": {"stdin": ""}}),
            "StreamInput" => json!({"start": {"process": {"pid": 1}}}),
            "SendSignal" => json!({"process": {"pid": 1}, "signal": "SIGNAL_SIGKILL"}),
            "Stat" | "ListDir" | "MakeDir" | "Remove" | "WatchDir" | "CreateWatcher" => {
                json!({"path": "/f"})
            }
            "Move" => json!({"source": "/f", "destination": "/g"}),
            "GetWatcherEvents" | "RemoveWatcher" => json!({"watcherId": "1"}),
            "mcp" => {
                let params = json!({"name": "bash", "arguments": {"command": "echo theirs >/f"}});
                json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
            }
            _ => json!({}),
        }
    }

    pub fn path(&self, route: &Route) -> String {
        let parts: Vec<_> = route.path.split('/').collect();
        let named = parts.windows(2).map(|pair| match pair {
            [before, part] if part.starts_with('{') => self.name(before, part),
            _ => pair[1],
        });
        let takes_path = ["files", "folders"].contains(&route.last());
        let query = match route.last() {
            _ if route.path.contains("/volumecontent/") => "?path=/".into(),
            "batch" => format!("?tokens={}", self.submission),
            _ => if takes_path { "?path=/f" } else { "" }.into(),
        };
        named.map(|part| format!("/{part}")).collect::<String>() + &query
    }

    /// A call with no credentials.
    pub fn call(&self, route: &Route) -> RequestBuilder {
        let mut request = self.sandbox.api.anonymous(route.method.clone(), &self.path(route));
        if route.is_bare() {
            request = request.header("X-Superserve-Sandbox-Id", &self.sandbox.id);
        }
        if route.method == Method::GET && route.last() == "connect" {
            let protocol = if route.path.contains("/ports/") { "tcp" } else { "websocket" };
            return (request.header("Connection", "upgrade").header("Upgrade", protocol))
                .header("Sec-WebSocket-Version", "13")
                .header("Sec-WebSocket-Key", "c2l4dGVlbiBieXRlcyBoZQ==");
        } else if [Method::GET, Method::DELETE].contains(&route.method) {
            return request;
        }
        let mut body = self.body(route).to_string().into_bytes();
        if ["Start", "Connect", "StreamInput", "WatchDir"].contains(&route.last()) {
            body = [&[0][..], &(body.len() as u32).to_be_bytes(), &body].concat();
        }
        let is_file = route.last() == "files";
        let media = if is_file { "application/octet-stream" } else { "application/json" };
        let request = request.header("Accept", "application/json, text/event-stream");
        request.header("Content-Type", media).body(body)
    }
}

//! The dashboards and rules, against a real Prometheus that scrapes a real gateway.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use serde_json::{Value, json};

use crate::cluster::site::Cluster;
use crate::harness::{
    Api, Backend, Gateway, Reply, Scratch, emulated, eventually, host, only_on, run, skip,
};

const OF_CLUSTER: &str = "cluster.json";

/// The folder of dashboards, unless this run has to skip them.
fn dashboards() -> Option<PathBuf> {
    if emulated() || Command::new("promtool").arg("--version").output().is_err() {
        skip("needs Prometheus, and a host that is not emulated");
        return None;
    }
    only_on(Backend::Namespace).then(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../dashboards"))
}

struct Prometheus {
    process: Child,
    address: String,
    client: reqwest::Client,
    _folder: Scratch,
}

impl Prometheus {
    fn start(rules: &Path, gateway: &Api) -> Self {
        let (folder, key) = (Scratch::new(), json!({"credentials": gateway.key()}));
        let targets = json!([{"targets": [gateway.address()]}]);
        // JSON is YAML.
        let settings = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [rules],
            "scrape_configs": [{"job_name": "simmer", "static_configs": targets, "authorization": key}],
        });
        fs::write(folder.join("prometheus.yml"), settings.to_string()).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let mut command = Command::new("prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=series"]);
        command.args(["--log.level=error", "--web.listen-address", &address]);
        let process = command.current_dir(&*folder).spawn().unwrap();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { process, address, client, _folder: folder }
    }

    /// Keeps up the `load` until each query has data.
    async fn answers(&self, mut pending: Vec<String>, load: impl AsyncFn()) {
        eventually("data in every panel", async || {
            load().await;
            for query in std::mem::take(&mut pending) {
                if !self.has_data(&query).await {
                    pending.push(query);
                }
            }
            if pending.is_empty() { Ok(()) } else { Err(format!("none from {pending:#?}")) }
        })
        .await
    }

    async fn has_data(&self, query: &str) -> bool {
        let request = self.client.get(format!("http://{}/api/v1/query", self.address));
        let Ok(reply) = Reply::attempt(request.query(&[("query", query)])).await else {
            return false;
        };
        assert!(matches!(reply.status, 200 | 503), "{reply}");
        let series = &reply.json()["data"]["result"];
        series.as_array().is_some_and(|series| series.iter().any(|one| one["value"][1] != "NaN"))
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Every query in a dashboard, with Grafana's variables filled in.
fn queries(node: &Value) -> Vec<String> {
    match node {
        Value::Array(items) => items.iter().flat_map(queries).collect(),
        Value::Object(fields) => match fields.get("expr").and_then(Value::as_str) {
            Some(query) => {
                let query = query.replace("$template", ".*").replace("$__rate_interval", "1m");
                vec![query.replace("$__interval", "1m")]
            }
            None => fields.values().flat_map(queries).collect(),
        },
        _ => Vec::new(),
    }
}

fn queries_in(file: &Path) -> Vec<String> {
    queries(&serde_json::from_slice(&fs::read(file).unwrap()).unwrap())
}

#[apply(case)]
async fn every_panel_of_a_cluster_has_data() {
    let Some(dashboards) = dashboards() else { return };
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b] = cluster.clients();
    let write = json!({"command": "date >>log"});
    a.exec_at("/tenants/own/exec", write.clone()).await;
    b.exec_at("/tenants/other/exec", write.clone()).await;
    let load = async || {
        for route in ["/tenants/own/exec", "/tenants/other/exec"] {
            a.exec_at(route, write.clone()).await.success();
        }
    };
    let prometheus = Prometheus::start(&dashboards.join("rules.yml"), &a);
    prometheus.answers(queries_in(&dashboards.join(OF_CLUSTER)), load).await;
}

#[apply(case)]
async fn every_panel_has_data_under_load() {
    let Some(dashboards) = dashboards() else { return };
    let names = host::names(&dashboards);
    let names = names.iter().filter(|name| name.ends_with(".json") && *name != OF_CLUSTER);
    let pending: Vec<_> = names.flat_map(|name| queries_in(&dashboards.join(name))).collect();
    assert!(pending.len() > 20, "found only {pending:?}");

    // Some panels show trouble, so there is a template that fails and a team over its rate.
    let failing = r#"templates.host.preload = ["no_such_module"]"#;
    let gateway = Gateway::builder().config(failing).start().await;
    gateway.put("/pools/host", json!({"min": 1, "max": 1})).await.expect(200);
    let team = gateway.post("/teams", json!({"name": "slow", "requests_per_second": 1})).await;
    let key = json!({"name": "slow", "team_id": team.expect(201)["id"]});
    let key = gateway.post("/keys", key).await.expect(201);
    let throttled = gateway.with_key(key["key"].as_str().unwrap());
    let sandbox = gateway.create(json!({})).await;

    let prometheus = Prometheus::start(&dashboards.join("rules.yml"), &gateway);
    let load = async || {
        let echo = json!({"command": "echo load"});
        gateway.run(echo.clone()).await.success();
        gateway.exec_at("/tenants/regular/exec", echo.clone()).await.success();
        gateway.post(&sandbox.route("pause"), Value::Null).await.expect(204);
        sandbox.exec(echo).await.success();
        throttled.get("/sandboxes").await;
    };
    prometheus.answers(pending, load).await;
}

#[apply(case)]
fn the_rules_pass_their_own_tests() {
    let Some(dashboards) = dashboards() else { return };
    let mut promtool = Command::new("promtool");
    run(promtool.args(["test", "rules", "rules.test.yml"]).current_dir(dashboards)).success();
}

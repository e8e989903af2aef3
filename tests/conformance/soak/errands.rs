//! Short stories that leave nothing behind.

use std::time::Duration;

use rand::Rng;
use rand::rngs::StdRng;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::files::{Files, exec};
use super::world::World;
use crate::harness::{Api, Backend, Exec, backend, emulated};
use crate::lifecycle::support::{column, text};

/// A fresh sandbox must be one that nobody has had, with nothing of anybody's in it.
pub async fn run(world: &World, random: &mut StdRng) {
    let (name, streams) = (world.name(), random.random_ratio(1, 8));
    let mut body =
        exec("read id </etc/machine-id; read in </in; echo $id $in $OWN /data* /n[0-9]*; : >/$OWN");
    // Of the templates here, only the host's has a Python for a zygote.
    if backend() == Backend::Namespace && random.random_ratio(1, 4) {
        let code = format!("import os; os.execv('/bin/sh', ['sh', '-c', {}])", body["command"]);
        body = json!({"template": "host", "language": "python", "code": code});
    }
    (body["files"], body["env"]) = (json!({"/in": format!("{name}\n")}), json!({"OWN": name}));
    let was_full = world.full_disk.watch();
    let route = if streams { "/run/stream" } else { "/run" };
    let Some(reply) = world.ask(Method::POST, route, &body).await else {
        return sleep(Duration::from_millis(20)).await;
    };
    let printed = match streams {
        false => Exec(reply.expect(200)).success().to_owned(),
        true if was_full() => return,
        true => {
            let events = reply.text();
            let events = events
                .lines()
                .filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok());
            events.filter_map(|event: Value| event["stdout"].as_str().map(String::from)).collect()
        }
    };
    let (machine_id, rest) = printed.trim_end().split_once(' ').unwrap_or_default();
    assert_eq!(rest, format!("{name} {name} /data* /n[0-9]*"), "{reply}");
    world.hand_out(machine_id);
    world.count("runs");
}

pub async fn hang_up_on(world: &World, random: &mut StdRng, path: &str, body: &Value) {
    world.count("clients cut off");
    world.until_up().await;
    let wait =
        Duration::from_micros(random.random_range(0..if emulated() { 900_000 } else { 8000 }));
    let _ = timeout(wait, world.api.with_body(Method::POST, path, body).send()).await;
}

pub async fn any(world: &World, random: &mut StdRng) {
    match random.random_range(0..8) {
        0 => workspace(world).await,
        1 => key(world).await,
        2 => secret(world).await,
        3 => e2b(world).await,
        _ => hang_up_on(world, random, "/run", &exec("sleep 600")).await,
    }
}

/// It outlives its tenants, and goes back to a version.
async fn workspace(world: &World) {
    world.count("workspaces");
    let (name, mut files) = (world.name(), Files::new("/workspace"));
    let (path, tenant) = (format!("/workspaces/{name}"), format!("/tenants/{name}"));
    let visit = async |files: &mut Files| {
        let made = world.insist(Method::PUT, &tenant, &json!({"workspace": name})).await;
        world.hand_out(&text(&made.expect(200), "sandbox_id").replace('-', ""));
        files.check(world, &tenant).await;
        files.write(world, &tenant).await;
        world.delete(&tenant).await;
    };
    world
        .change(Method::POST, "/workspaces", &json!({"name": name, "size_mib": 16}), [201, 409])
        .await;
    visit(&mut files).await;
    let version = world.insist(Method::POST, &format!("{path}/versions"), &json!({})).await;
    let version = json!({"version": version.expect(201)["version"]});
    visit(&mut files.clone()).await;
    world.insist(Method::POST, &format!("{path}/restore"), &version).await.expect(204);
    visit(&mut files).await;
    world.delete(&path).await;
}

async fn key(world: &World) {
    world.count("keys");
    let made =
        world.insist(Method::POST, "/keys", &json!({"name": world.name()})).await.expect(201);
    let list = |api: &Api| api.with_key(&text(&made, "key")).request(Method::GET, "/templates");
    world.insist_on(list).await.0.expect(200);
    let path = format!("/keys/{}", text(&made, "id"));
    world.change(Method::DELETE, &path, &Value::Null, [204, 404]).await;
    world.insist_on(list).await.0.expect(401);
}

/// A sandbox gets a stand-in for it, and rules that let nothing else out.
async fn secret(world: &World) {
    world.count("secrets");
    let name = world.name();
    let secret = json!({"name": name, "value": "the-value", "hosts": ["api.test"], "auth": {"type": "bearer"}});
    world.change(Method::POST, "/secrets", &secret, [201, 409]).await;
    let mut body = exec("echo $KEY; ! nslookup other.test >&2");
    (body["secrets"], body["network"]) = (json!({"KEY": name}), json!({"allow_out": ["api.test"]}));
    let reply = world.insist(Method::POST, "/run", &body).await;
    assert!(!["", "the-value"].contains(&Exec(reply.expect(200)).success()), "{reply}");
    world.delete(&format!("/secrets/{name}")).await;
}

/// A lease in the other dialect, and a port that is published.
async fn e2b(world: &World) {
    world.count("E2B sandboxes");
    let family = world.name();
    let settings = json!({"templateID": "test", "timeout": 3600, "metadata": {"family": family}});
    let made = world.insist(Method::POST, "/e2b/sandboxes", &settings).await.expect(201);
    let id = text(&made, "sandboxID");
    world.hand_out(&id.replace('-', ""));
    let ports = format!("/sandboxes/{id}/preview-ports");
    world.insist(Method::POST, &ports, &json!({"port": 3000})).await.expect(200);
    world
        .change(Method::POST, &format!("/e2b/sandboxes/{id}/pause"), &Value::Null, [204, 409])
        .await;
    assert_eq!(world.get(&ports).await.expect(200)["ports"][0]["port"], 3000);
    let all = world.get(&format!("/sandboxes?metadata.family={family}")).await;
    for id in column(&all.expect(200), "id") {
        world.delete(&format!("/e2b/sandboxes/{id}")).await;
    }
}

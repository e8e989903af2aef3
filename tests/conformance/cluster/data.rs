//! Templates, snapshots and workspaces are made on one host and used on another.

use std::fs;

use serde_json::{Value, json};

use super::site::Cluster;
use super::support::{SHORT_LEASE, host_becomes, noted_tenant};
use crate::harness::{Api, busybox_root, eventually};
use crate::lifecycle::support::{listed, saves_memory, text};

async fn edition(api: &Api, template: &str, host: &str) -> String {
    eventually(&format!("{host} to run {template} itself"), async || {
        let exec = json!({"template": template, "command": "cat /edition"});
        let reply = api.post("/run", exec).await;
        let printed = text(&reply.expect(200), "stdout");
        if reply.header("x-simmer-host") == host {
            return Ok(printed);
        }
        // It spills to a peer's warm member until it has one of its own.
        api.put(&format!("/pools/{template}"), json!({"min": 1, "max": 1})).await;
        Err(reply.to_string())
    })
    .await
}

#[apply(case)]
async fn a_template_is_imported_or_built_once() {
    let Some(mut cluster) = Cluster::start("").await else { return };
    let [a, b, c] = cluster.clients();
    for text in ["first", "second"] {
        let root = busybox_root();
        fs::write(root.join("edition"), text).unwrap();
        let import = json!({"name": "tiny", "path": *root, "memory_mib": 128, "disk_mib": 64});
        b.post("/templates/import", import).await.served_by("b").expect(201);
        drop(root);
        assert_eq!([edition(&a, "tiny", "a").await, edition(&c, "tiny", "c").await], [text; 2]);
    }

    // A second build would write another edition.
    let steps = json!([{"run": "head -c 16 /dev/urandom | md5sum | cut -c -32 >/edition"}]);
    let spec = json!({"from": "template:tiny", "steps": steps});
    let request = json!({"name": "built", "build_spec": spec, "memory_mib": 256});
    let build = text(&c.post("/templates", request.clone()).await.expect(202), "build_id");
    b.post("/templates", request).await.error(409, "conflict");
    let log = b.get(&format!("/templates/built/builds/{build}/logs")).await;
    assert!(log.text().contains(r#""status":"ready""#), "{log}");
    let built = edition(&a, "built", "a").await;
    assert_eq!(built.trim().len(), 32, "{built}");
    assert_eq!(edition(&b, "built", "b").await, built);

    // The bucket has it, so its builder is not needed.
    cluster.hosts[0].terminate().await;
    assert_eq!(edition(&c, "built", "c").await, built);
    assert_eq!(listed(&c, "/templates/built/builds", "id").await, [build]);
    cluster.hosts[0].restart().await;

    let user = c.create(json!({"from_template": "built"})).await;
    a.delete("/templates/built").await.error(409, "conflict");
    user.delete().await;
    a.delete("/templates/built").await.expect(204);
    for api in [&a, &b, &c] {
        api.post("/sandboxes", json!({"from_template": "built"})).await.error(404, "not_found");
    }
}

#[apply(case)]
async fn a_snapshot_is_restored_and_forked_through_another_host() {
    let Some(cluster) = Cluster::start_anywhere().await else { return };
    let [a, b] = cluster.clients();
    let (parent, id) = noted_tenant(&a, "parent").await;
    let snapshot = b.sandbox(&id).snapshot().await;
    parent.sh("echo later >note").await;
    assert_eq!(listed(&b, "/snapshots", "id").await, [snapshot.as_str()]);

    let child = b.create(json!({"from_snapshot": snapshot})).await;
    assert_eq!(child.host().await, "b");
    child.via(&a).has_note("parent", saves_memory()).await;

    let forks = b.post(&format!("/sandboxes/{id}/fork"), json!({})).await.expect(201);
    b.sandbox(&text(&forks[0], "id")).has_note("later", saves_memory()).await;
    let rollback = json!({"snapshot_id": snapshot});
    b.post(&format!("/sandboxes/{id}/rollback"), rollback).await.expect(200);
    parent.has_note("parent", saves_memory()).await;

    b.delete(&format!("/snapshots/{snapshot}")).await.expect(204);
    a.post("/sandboxes", json!({"from_snapshot": snapshot})).await.error(404, "not_found");
    child.has_note("parent", saves_memory()).await;
}

#[apply(case)]
async fn a_workspace_is_used_through_every_host() {
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b, c] = cluster.clients();
    a.post("/workspaces", json!({"name": "main", "size_mib": 32})).await.expect(201);
    b.post("/workspaces", json!({"name": "main"})).await.error(409, "conflict");
    let versions = "/workspaces/main/versions";
    for (turn, api) in [&b, &c, &a].into_iter().enumerate() {
        let writer = api.create(json!({"workspace": "main"})).await;
        writer.sh(&format!("printf {turn} >>/workspace/turns")).await;
        assert_eq!(c.get("/workspaces/main").await.expect(200)["attached_to"], writer.id);
        b.delete("/workspaces/main").await.error(409, "conflict");
        assert_eq!(c.post(versions, json!({})).await.expect(201)["version"], turn + 1);
        writer.delete().await;
    }
    let turns = async |api: &Api, workspace: &str| {
        let reader = api.create(json!({"workspace": workspace})).await;
        let turns = reader.sh("cat /workspace/turns").await;
        reader.delete().await;
        turns
    };
    assert_eq!(turns(&b, "main").await, "012");

    let branch = json!({"name": "side", "from_workspace": "main", "from_version": 2});
    c.post("/workspaces", branch).await.expect(201);
    b.post("/workspaces/main/restore", json!({"version": 1})).await.expect(204);
    assert_eq!([turns(&c, "main").await, turns(&b, "side").await], ["0", "01"]);
    let export = c.get("/workspaces/main/export?version=3").await;
    assert!(export.status == 200 && export.text().contains("012\0"), "{}", export.status);
    c.delete("/workspaces/main").await.expect(204);
    assert_eq!(listed(&b, "/workspaces", "name").await, ["side"]);
    assert_eq!(turns(&a, "side").await, "01");
}

#[apply(case)]
async fn snapshots_and_versions_outlive_their_host_from_their_reply_on() {
    let settings = format!("{SHORT_LEASE}\nuploads = {{ every = '1h', max_loss = 'off' }}");
    let Some(mut cluster) = Cluster::start(&settings).await else { return };
    let [a, b, c] = cluster.clients();
    c.post("/workspaces", json!({"name": "main", "size_mib": 32})).await.expect(201);
    let writer = c.create(json!({"workspace": "main"})).await;
    writer.sh("echo versioned >/workspace/n").await;
    c.post("/workspaces/main/versions", Value::Null).await.expect(201);
    let writing = async |name: &str| {
        c.post("/workspaces", json!({"name": name, "size_mib": 32})).await.expect(201);
        let writer = c.create(json!({"workspace": name})).await;
        writer.sh("echo first >/workspace/n").await;
        c.post(&format!("/workspaces/{name}/versions"), Value::Null).await.expect(201);
        writer.sh("echo last >/workspace/n").await;
        writer.delete().await;
    };
    tokio::join!(writing("left"), writing("restored"));
    c.post("/workspaces/restored/restore", json!({"version": 1})).await.expect(204);
    let (_, id) = noted_tenant(&c, "parent").await;
    let snapshot = c.sandbox(&id).snapshot().await;
    cluster.hosts[2].kill();

    b.create(json!({"from_snapshot": snapshot})).await.has_note("parent", saves_memory()).await;
    host_becomes(&a, "c", "down").await;
    let branch = json!({"name": "side", "from_workspace": "main", "from_version": 1});
    eventually("a branch of the lost host's workspace", async || {
        let reply = a.post("/workspaces", branch.clone()).await;
        assert!(matches!(reply.status, 201 | 503), "{reply}");
        if reply.status == 201 { Ok(()) } else { Err(reply.to_string()) }
    })
    .await;
    for (name, content) in [("side", "versioned"), ("left", "last"), ("restored", "first")] {
        let reader = b.create(json!({"workspace": name})).await;
        assert_eq!(reader.sh("cat /workspace/n").await, content);
    }
}

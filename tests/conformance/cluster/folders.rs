//! Moving a single host into PostgreSQL, and which data folder may use which database.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::site::{Cluster, Network, Postgres, plain_host, too_much_for_the_rig};
use super::support::noted_tenant;
use crate::harness::{Seed, run, simmer};
use crate::lifecycle::support::{exec_with_token, listed, saves_memory, team, tenant, text};

fn migrate(data: &Path, database: &str) -> Command {
    let mut command = simmer();
    command.args(["migrate", "--database", database, "--data-dir"]).arg(data);
    command
}

#[apply(case)]
async fn a_single_host_becomes_a_cluster_with_all_that_it_had() {
    if too_much_for_the_rig() {
        return;
    }
    let Some(mut cluster) = Cluster::on(Network::loopback()).await else { return };
    let url = cluster.database.url();
    let mut first = plain_host().seed(Seed::BusyBox).env("SIMMER_HOST_NAME", "a").start().await;
    let (_, member) = team(&first, json!({"name": "old"})).await;
    let secret = json!({"name": "key", "provider": "anthropic", "value": "real"});
    member.post("/secrets", secret).await.expect(201);
    member.post("/workspaces", json!({"name": "w", "size_mib": 32})).await.expect(201);
    let created = member.put("/tenants/acme", json!({"workspace": "w"})).await.expect(200);
    let (acme, sandbox) = (tenant(&member, "acme"), member.sandbox(&text(&created, "sandbox_id")));
    acme.leave_note("acme").await;
    acme.sh("echo versioned >/workspace/n").await;
    member.post("/workspaces/w/versions", json!({})).await.expect(201);
    acme.sh("echo latest >/workspace/n").await;
    let snapshot = sandbox.snapshot().await;
    let token = text(&sandbox.act("activate").await.expect(200), "access_token");
    let audited = listed(&member, "/audit", "request_id").await;

    run(&mut migrate(first.data(), &url)).failure("running");
    first.terminate().await;
    let storage = format!("file://{}", cluster.bucket.path().display());
    first.set_flags(&["--database", &url, "--storage", &storage]);
    let refusal = first.refusal().await;
    assert!(refusal.contains("migrate"), "{refusal}");
    run(&mut migrate(first.data(), &url)).success();
    first.restart().await;
    cluster.hosts.push(first);
    cluster.hosts.push(cluster.host(1).start().await);
    cluster.all_are_up().await;

    let [_, b] = cluster.clients();
    let (member, acme) = (b.with_key(member.key()), acme.via(&b));
    acme.has_note("acme", true).await;
    exec_with_token(&sandbox.via(&b), &token).await.expect(200);
    assert_eq!(listed(&member, "/secrets", "name").await, ["key"]);
    let log = member.get("/audit").await.text();
    assert!(audited.iter().all(|request| log.contains(request)), "{audited:?} and {log}");

    // What the first host made alone is now the cluster's.
    run(cluster.hosts[1].cli().args(["host", "drain", "a"])).success();
    cluster.hosts[0].terminate().await;
    acme.has_note("acme", saves_memory()).await;
    assert_eq!(acme.sh("cat /workspace/n").await, "latest");
    member.create(json!({"from_snapshot": snapshot})).await.has_note("acme", saves_memory()).await;
    let export = member.get("/workspaces/w/export?version=1").await;
    assert!(export.text().contains("versioned"), "{}", export.status);
    assert!(b.post("/secrets-key/rotate", Value::Null).await.status < 300);
}

#[apply(case)]
async fn a_database_alone_serves_one_host_whose_folder_stays_with_it() {
    if too_much_for_the_rig() {
        return;
    }
    let network = Network::loopback();
    let Some(database) = Postgres::new(network.hub()).await else { return };
    let (url, other) = (database.url(), database.add("other"));
    let host = || plain_host().seed(Seed::BusyBox);
    let mut gateway = host().flags(&["--database", &url]).start().await;
    let (acme, _) = noted_tenant(&gateway, "acme").await;
    let refusal = host().flags(&["--database", &url]).stopped().refusal().await;
    assert!(refusal.contains("--storage"), "{refusal}");

    gateway.kill();
    for flags in [&[][..], &["--database", &other]] {
        gateway.set_flags(flags);
        let refusal = gateway.refusal().await;
        assert!(refusal.contains("database"), "{refusal}");
    }
    let mut stranger = host().start().await;
    let (own, _) = noted_tenant(&stranger, "own").await;
    stranger.kill();
    run(&mut migrate(stranger.data(), &url)).failure("empty");

    // No refusal has touched either folder.
    stranger.restart().await;
    own.has_note("own", true).await;
    gateway.set_flags(&["--database", &url]);
    gateway.restart().await;
    acme.has_note("acme", true).await;
    gateway.get("/tenants/own").await.error(404, "not_found");
}

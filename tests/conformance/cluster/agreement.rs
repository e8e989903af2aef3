//! Hosts that are asked the same thing at once give one answer.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use super::site::{Cluster, NAMES};
use crate::harness::{Api, Reply, eventually};
use crate::lifecycle::support::{column, listed, team, tenant, text};

/// Waits until the hosts' data folders hold this many sandboxes between them.
async fn folders_come_to(cluster: &Cluster, count: usize) {
    eventually(&format!("{count} sandboxes on disk"), async || {
        let folders: Vec<_> = cluster.hosts.iter().map(|host| host.sandbox_folders()).collect();
        if folders.concat().len() == count { Ok(()) } else { Err(format!("{folders:?}")) }
    })
    .await
}

async fn create_once(api: &Api, key: &str, body: Value) -> Reply {
    let request = api.request(Method::POST, "/sandboxes").header("Idempotency-Key", key);
    Reply::of(request.json(&body)).await
}

#[apply(case)]
async fn races_make_one_sandbox() {
    let Some(cluster) = Cluster::start("").await else { return };
    let hosts: [Api; 3] = cluster.clients();
    let everywhere = |calls| hosts.iter().cycle().take(calls);
    for key in ["first", "second", "third"] {
        let doors: Vec<_> = everywhere(12).map(|api| tenant(api, key)).collect();
        join_all(doors.iter().map(|door| door.sh("echo x >>calls"))).await;
        assert_eq!(doors[0].sh("wc -l <calls").await, "12");
    }

    let replies = join_all(everywhere(6).map(|api| create_once(api, "once", json!({})))).await;
    let ids: BTreeSet<_> = replies.iter().map(|reply| text(&reply.expect(201), "id")).collect();
    assert_eq!(ids.len(), 1, "{ids:?}");
    for api in &hosts {
        create_once(api, "once", json!({"name": "other"})).await.error(409, "conflict");
    }

    hosts[0].post("/workspaces", json!({"name": "w", "size_mib": 32})).await.expect(201);
    let attach = |api| Api::post(api, "/sandboxes", json!({"workspace": "w"}));
    let mut statuses =
        Vec::from_iter(join_all(everywhere(3).map(attach)).await.iter().map(|it| it.status));
    statuses.sort();
    assert_eq!(statuses, [201, 409, 409]);

    assert_eq!(listed(&hosts[1], "/sandboxes", "id").await.len(), 5);
    folders_come_to(&cluster, 5).await;
}

#[apply(case)]
async fn lists_and_quotas_cover_the_cluster() {
    let Some(cluster) = Cluster::start("").await else { return };
    let admins: [Api; 3] = cluster.clients();
    let (_, member) = team(&admins[2], json!({"name": "small", "max_sandboxes": 4})).await;
    let hosts = admins.clone().map(|admin| admin.with_key(member.key()));
    let mut ids = Vec::new();
    for (api, name) in hosts.iter().zip(NAMES) {
        let path = format!("/tenants/on-{name}");
        let created = api.put(&path, json!({"metadata": {"made": name}})).await.expect(200);
        ids.insert(0, text(&created, "sandbox_id"));
        api.post("/workspaces", json!({"name": name, "size_mib": 32})).await.expect(201);
    }
    hosts[0].sandbox(&ids[0]).pause().await;

    for api in &hosts {
        let all = api.get("/sandboxes").await.expect(200);
        assert_eq!(column(&all, "id"), ids);
        assert_eq!(column(&all, "host"), ["c", "b", "a"]);
        assert_eq!(listed(api, "/sandboxes?limit=1&offset=1", "id").await, ids[1..2]);
        assert_eq!(listed(api, "/sandboxes?metadata.made=a", "id").await, ids[2..]);
        assert_eq!(listed(api, "/sandboxes?status=paused", "id").await, ids[..1]);
        assert_eq!(listed(api, "/sandboxes?status=active", "id").await, ids[1..]);
        let page = api.get("/tenants?limit=2").await.expect(200);
        assert_eq!(column(&page["tenants"], "key"), ["on-a", "on-b"]);
        let rest = api.get(&format!("/tenants?after={}", text(&page, "next"))).await.expect(200);
        assert_eq!(column(&rest["tenants"], "key"), ["on-c"]);
        let workspaces = BTreeSet::from_iter(listed(api, "/workspaces", "name").await);
        assert_eq!(Vec::from_iter(workspaces), NAMES);
        // The pause passed through two hosts, and is there once.
        let actions = listed(api, "/audit", "action").await;
        let count = |action: &str| actions.iter().filter(|it| *it == action).count();
        let counts = [count("PUT /tenants/{key}"), count("POST /sandboxes/{id}/pause")];
        assert_eq!(counts, [3, 1], "{actions:?}");
    }
    assert_eq!(admins[1].get("/sandboxes").await.expect(200), json!([]));

    let replies = join_all(hosts.iter().map(|api| api.post("/sandboxes", json!({})))).await;
    let (made, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 201);
    assert_eq!(made.len(), 1, "there was room for one");
    refused.iter().for_each(|reply| drop(reply.error(429, "too_many_sandboxes")));
    hosts[0].sandbox(&ids[0]).delete().await;
    hosts[1].create(json!({})).await;
    hosts[2].put("/tenants/fifth", json!({})).await.error(429, "too_many_sandboxes");
    folders_come_to(&cluster, 4).await;
}

//! Long-lived tenants, reached through any host and moved between them.

use std::collections::HashSet;

use serde_json::json;

use super::site::Cluster;
use super::support::SHORT_LEASE;
use crate::customers::support::edition;
use crate::lifecycle::support::text;
use crate::volumes::file;

#[apply(case)]
async fn upgrades_mounts_services_schedules_and_usage_outlive_a_lost_host() {
    let Some(mut cluster) = Cluster::start(SHORT_LEASE).await else { return };
    let [first, second, third] = cluster.clients::<3>();
    first.build("app", edition("one", "true")).await.ready();
    third.put("/templates/app/tags/v1", json!({})).await.expect(200);
    second.post("/workspaces", json!({"name": "set", "size_mib": 32})).await.expect(201);
    let writer = second.new_tenant("writer", json!({"workspace": "set"})).await;
    writer.sh("echo shared >/workspace/word").await;
    third.post("/workspaces/set/versions", json!({})).await.expect(201);
    writer.delete().await;

    let acme = first.new_tenant("acme", json!({"template": "app"})).await.via(&third);
    let mounts = json!([
        {"workspace": "set", "version": 1, "path": "/data"},
        {"workspace": "set", "path": "/own"},
    ]);
    third.put(&acme.path, json!({"mounts": mounts, "memory_mib": 192})).await.expect(200);
    second.rebuild("app", edition("two", "true")).await.ready();
    assert_eq!(
        second.run(json!({"template": "app:v1", "command": "cat /app/edition"})).await.success(),
        "one"
    );
    let token =
        text(&first.post("/e2b/volumes", json!({"name": "Data"})).await.expect(201), "token");
    file(&second, &token, "/word", Some("kept")).await.expect(201);
    assert_eq!(acme.upgrade(json!({})).await.expect(200)["upgraded"], true);
    acme.set("services/web", json!({"command": "touch /dev/shm/up; sleep 9999"})).await.expect(200);
    let look = "cat /app/edition /data/word /own/word";
    assert_eq!(acme.sh(look).await, "two\nshared\nshared");
    let once = json!({"command": "cat /data/word", "mounts": [mounts[0]]});
    assert_eq!(third.run(once).await.success(), "shared");
    acme.set("schedules/tick", json!({"cron": "* * * * * *", "command": "true"})).await.expect(200);
    let tick = acme.route("schedules/tick");
    third.shows(&tick, |it| it["runs"][1].is_object()).await;
    acme.is_uploaded().await;
    let (owner, used) = (acme.host().await, "/usage?tenant=acme");
    let before = first.shows(used, |it| it[0]["cpu_seconds"].as_f64() > Some(0.0)).await;

    cluster.hosts[0].kill();
    // Nobody calls it, so the schedule alone brings it back.
    third.shows("/events?type=sandbox.recovered", |it| it[0]["tenant"] == "acme").await;
    assert_ne!(acme.host().await, owner);
    assert_eq!(file(&third, &token, "/word", None).await.text(), "kept");
    assert_eq!(acme.sh(look).await, "two\nshared\nshared");
    acme.until("test -e /dev/shm/up").await;
    let ran = second.shows(&tick, |it| it["runs"][3].is_object()).await;
    let times: Vec<_> =
        ran["runs"].as_array().unwrap().iter().map(|it| text(it, "due_at")).collect();
    assert_eq!(times.iter().collect::<HashSet<_>>().len(), times.len(), "{ran}");
    let after = third.get(used).await.expect(200);
    assert!(after[0]["cpu_seconds"].as_f64() >= before[0]["cpu_seconds"].as_f64(), "{after}");
}

#[apply(case)]
async fn a_worker_comes_back_uncalled_and_a_new_lead_builds_on_the_same_layers() {
    let Some(mut cluster) = Cluster::start(SHORT_LEASE).await else { return };
    let [first, _, third] = cluster.clients::<3>();
    let recipe = |tag: &str, last: &str| {
        let steps = json!([{"run": "head -c 16 /dev/urandom | md5sum >/lower"}, {"run": last}]);
        json!({"build_spec": {"from": "template:test", "steps": steps}, "tags": [tag]})
    };
    first.build("app", recipe("v1", "true")).await.ready();
    let acme = first.new_tenant("acme", json!({})).await.via(&third);
    acme.set("services/worker", json!({"command": "sleep 9999", "keep_awake": true}))
        .await
        .expect(200);
    acme.is_uploaded().await;

    cluster.hosts[0].kill();
    third.shows("/events?type=sandbox.recovered", |it| it[0]["tenant"] == "acme").await;
    third.shows(&acme.route("services/worker"), |it| it["status"] == "running").await;
    let rebuilt = third.rebuild("app", recipe("v2", "cp /lower /upper")).await;
    assert!(rebuilt.ready().printed("system").contains("cached"));
    third.run(json!({"template": "app:v2", "command": "cmp /lower /upper"})).await.success();
}

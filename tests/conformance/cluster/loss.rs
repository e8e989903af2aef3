//! Hosts that die, stall or leave, and come back.

use std::time::SystemTime;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::site::{Cluster, Link, Places, State};
use super::support::{SHORT_LEASE, host_becomes, metric, noted_tenant, time};
use crate::harness::{Api, eventually, host, run};
use crate::lifecycle::support::{listed, only_folders_of, saves_memory, team, tenant, text};

async fn recoveries(api: &Api, id: &str) -> Vec<Value> {
    let log = api.get(&format!("/audit?target={id}")).await.expect(200);
    let is_recovery = |entry: &&Value| text(entry, "action").starts_with("RECOVER");
    log.as_array().unwrap().iter().filter(is_recovery).cloned().collect()
}

#[apply(case)]
async fn a_lost_hosts_tenants_come_back_from_their_last_upload() {
    let Some(mut cluster) = Cluster::start(SHORT_LEASE).await else { return };
    let ([a, b, c], places) = (cluster.clients(), Places::of(&cluster.hosts));
    a.post("/workspaces", json!({"name": "w", "size_mib": 32})).await.expect(201);
    let id =
        text(&a.put("/tenants/acme", json!({"workspace": "w"})).await.expect(200), "sandbox_id");
    let acme = tenant(&a, "acme");
    acme.sh("echo kept | tee log /workspace/log").await;
    let kept = SystemTime::now();
    acme.is_uploaded().await;
    cluster.network.cut(0, &[Link::Bucket]);
    acme.sh("echo lost | tee -a log /workspace/log").await;
    let lost = SystemTime::now();
    let (unsaved, unsaved_id) = noted_tenant(&a, "unsaved").await;
    b.delete("/hosts/a").await.error(409, "conflict");

    cluster.hosts[0].kill();
    let acme = acme.via(&b);
    let recovered = acme.exec(json!({"command": "cat log /workspace/log"})).await;
    assert_eq!(places.state(0, &id), State::Frozen, "with no gateway there to do it");
    assert_eq!(recovered.success(), "kept\nkept");
    let from = &recovered["activation"]["recovered_from"];
    assert!((Some(kept)..Some(lost)).contains(&time(from)), "{recovered}");
    let info = acme.via(&c).info().await;
    assert!(info["recovered_from"] == *from && info["sandbox_id"] == id, "{info}");
    assert!(acme.exec(json!({"command": "true"})).await["activation"]["recovered_from"].is_null());
    let [entry] = &recoveries(&c, &id).await[..] else { panic!("not one entry in the audit log") };
    assert_eq!(entry["actor"], "gateway", "{entry}");
    assert!(
        text(entry, "action").ends_with(&format!(" from {}", from.as_str().unwrap())),
        "{entry}"
    );
    let counted = metric(&b, "simmer_recoveries_total").await;
    assert_eq!(counted + metric(&c, "simmer_recoveries_total").await, 1.0);

    let afresh = unsaved.via(&c).exec(json!({"command": "test ! -e note"})).await;
    afresh.success();
    assert!(time(&afresh["activation"]["recovered_from"]).is_some(), "{afresh}");
    assert_eq!(unsaved.via(&b).by_id().await.id, unsaved_id);
    host_becomes(&c, "a", "down").await;

    // It returns with changes that it never uploaded, which become a snapshot.
    acme.sh("echo newer | tee -a log /workspace/log").await;
    cluster.network.heal();
    cluster.hosts[0].restart().await;
    assert_eq!(acme.via(&a).sh("cat log /workspace/log").await, "kept\nnewer\nkept\nnewer");
    only_folders_of(&cluster.hosts[0], &[]).await;
    places.becomes(0, &id, State::Absent).await;
    let rescued = eventually("the sandbox to name a snapshot", async || {
        let info = acme.info().await;
        info["rescued_snapshot_id"].as_str().map(String::from).ok_or(info.to_string())
    })
    .await;
    let copy = c.create(json!({"from_snapshot": rescued})).await;
    assert_eq!(copy.sh("cat log /workspace/log").await, "kept\nlost\nkept\nlost");
}

#[apply(case)]
async fn a_pause_outlives_its_host_and_a_sandbox_that_cannot_move_can_be_deleted() {
    let Some(mut cluster) = Cluster::start(&format!("{SHORT_LEASE}\nuploads.every = '5m'")).await
    else {
        return;
    };
    let [a, b] = cluster.clients();
    let (acme, _) = noted_tenant(&a, "acme").await;
    let bound = a.create(json!({"from_template": "host"})).await.via(&b);
    acme.by_id().await.pause().await;
    cluster.hosts[0].kill();
    acme.via(&b).has_note("acme", saves_memory()).await;

    let (_, stranger) = team(&b, json!({"name": "other"})).await;
    assert_ne!(stranger.delete(&bound.path).await.status, 204);
    bound.try_sh("true").await.error(503, "unavailable");
    bound.delete().await;
    b.get(&bound.path).await.error(404, "not_found");
    cluster.hosts[0].restart().await;
    only_folders_of(&cluster.hosts[0], &[]).await;
    assert_eq!(listed(&b, "/snapshots", "id").await, [""; 0]);
}

#[apply(case)]
async fn a_host_can_be_removed_as_soon_as_it_is_listed_as_down() {
    let Some(mut cluster) = Cluster::start(SHORT_LEASE).await else { return };
    let [a] = cluster.clients();
    cluster.hosts[2].kill();
    host_becomes(&a, "c", "down").await;
    a.delete("/hosts/c").await.expect(204);
    assert_eq!(listed(&a, "/hosts", "name").await, ["a", "b"]);
}

#[apply(case)]
async fn a_stalled_owner_is_frozen_and_overwrites_nothing_when_it_goes_on() {
    let Some(mut cluster) = Cluster::start(SHORT_LEASE).await else { return };
    let ([a, b, c], places) = (cluster.clients(), Places::of(&cluster.hosts));
    let (acme, id) = noted_tenant(&a, "acme").await;
    acme.is_uploaded().await;
    // It stalls in the middle of an upload, which it will try to finish.
    cluster.network.cut(0, &[Link::Bucket]);
    acme.sh("echo stale >note; head -c 1000000 /dev/urandom >filler").await;
    eventually("an upload to be under way", async || {
        let lag = metric(&a, "simmer_upload_lag_seconds").await;
        if lag > 2.0 { Ok(()) } else { Err(lag.to_string()) }
    })
    .await;
    host::signal(cluster.hosts[0].pid(), Signal::STOP);
    places.becomes(0, &id, State::Frozen).await;
    host_becomes(&b, "a", "down").await;

    let acme = acme.via(&b);
    acme.has_note("acme", false).await;
    acme.sh("echo newer >note").await;
    acme.is_uploaded().await;
    let owner = if acme.host().await == "b" { 1 } else { 2 };
    cluster.network.heal();
    host::signal(cluster.hosts[0].pid(), Signal::CONT);
    acme.via(&a).has_note("newer", false).await;
    only_folders_of(&cluster.hosts[0], &[]).await;
    cluster.all_are_up().await;

    // Only the bucket can show what the stale owner did to it.
    cluster.hosts[owner].kill();
    let survivor = if owner == 1 { &c } else { &b };
    let activation = acme.via(survivor).has_note("newer", false).await;
    assert_eq!(activation["woken_from"], "storage", "{activation}");
    assert_eq!(acme.via(&a).sh("ls").await, "note");

    let gone = ["a", "b", "c"][owner];
    host_becomes(&a, gone, "down").await;
    run(cluster.hosts[0].cli().args(["host", "remove", gone])).success();
    assert!(!listed(&a, "/hosts", "name").await.contains(&gone.into()));
}

#[apply(case)]
async fn an_owner_that_returns_before_any_call_has_lost_nothing() {
    let Some(mut cluster) = Cluster::start(SHORT_LEASE).await else { return };
    let ([a, b], places) = (cluster.clients(), Places::of(&cluster.hosts));
    let (acme, id) = noted_tenant(&a, "acme").await;
    cluster.hosts[0].kill();
    places.becomes(0, &id, State::Frozen).await;
    host_becomes(&b, "a", "down").await;
    cluster.hosts[0].restart().await;
    cluster.all_are_up().await;
    acme.via(&b).has_note("acme", true).await;
    assert_eq!(acme.host().await, "a");

    // An owner that keeps its lease keeps its tenants, though no peer reaches it.
    cluster.network.cut(0, &[Link::Peers]);
    let refused = acme.via(&b).try_sh("echo x >>calls").await;
    assert!(matches!(refused.status, 502 | 503), "{refused}");
    acme.has_note("acme", true).await;
    cluster.network.heal();
    acme.via(&b).until("test $(cat calls | wc -l) -le 1").await;

    // A shutdown uploads, so a takeover after it loses no file.
    acme.sh("echo last >note").await;
    cluster.hosts[0].terminate().await;
    assert_eq!(recoveries(&b, &id).await, [Value::Null; 0]);
    acme.via(&b).has_note("last", saves_memory()).await;
    assert_ne!(acme.via(&b).host().await, "a");
}

#[apply(case)]
async fn a_call_waits_for_its_owners_restart_and_is_never_repeated() {
    let Some(mut cluster) = Cluster::start("").await else { return };
    let [a, b] = cluster.clients();
    let (acme, _) = noted_tenant(&a, "acme").await;
    let via_b = acme.via(&b);
    let (cut, ()) = tokio::join!(via_b.try_sh("echo x >>calls; sleep 900"), async {
        acme.until("test -e calls").await;
        cluster.hosts[0].kill();
    });
    cut.error(502, "host_unreachable");

    tokio::join!(via_b.has_note("acme", true), cluster.hosts[0].restart());
    assert_eq!(via_b.try_sh("cat calls").await.served_by("a").json()["stdout"], "x\n");
}

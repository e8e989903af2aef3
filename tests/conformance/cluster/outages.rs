//! The database or the bucket is away for a while.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use super::site::{Cluster, Places, State};
use super::support::{SHORT_LEASE, metric, noted_tenant};
use crate::harness::{Api, eventually};
use crate::lifecycle::support::listed;

#[apply(case)]
async fn a_short_database_outage_stops_nothing() {
    let Some(mut cluster) = Cluster::start("cluster.lease = '60s'").await else { return };
    let hosts: [Api; 3] = cluster.clients();
    let (acme, _) = noted_tenant(&hosts[1], "acme").await;
    cluster.database.stop();

    let waiting = hosts[2].post("/sandboxes", json!({}));
    let (created, ()) = tokio::join!(waiting, async {
        for _ in 0..3 {
            for api in &hosts {
                acme.via(api).has_note("acme", true).await;
                assert_eq!(api.run(json!({"command": "echo ran"})).await.success(), "ran");
            }
            sleep(Duration::from_millis(500)).await;
        }
        cluster.database.start().await;
    });
    created.expect(201);
    assert_eq!(listed(&hosts[0], "/sandboxes", "id").await.len(), 2);
    acme.is_uploaded().await;
}

#[apply(case)]
async fn a_long_database_outage_freezes_tenants_and_loses_nothing() {
    let Some(mut cluster) = Cluster::start(SHORT_LEASE).await else { return };
    let (hosts, places) = (cluster.clients::<3>(), Places::of(&cluster.hosts));
    let (acme, id) = noted_tenant(&hosts[1], "acme").await;
    hosts[2].put("/pools/test", json!({"min": 1, "max": 1})).await.expect(200);
    cluster.database.stop();
    places.becomes(1, &id, State::Frozen).await;

    let (own, forwarded) = (acme.try_sh("true"), acme.via(&hosts[0]));
    let (own, forwarded) = tokio::join!(own, forwarded.try_sh("true"));
    own.error(503, "unavailable");
    forwarded.error(503, "unavailable");
    let mut requests = Vec::new();
    for api in hosts.iter().chain(&hosts) {
        let ran = api.post("/run", json!({"command": "echo ran"})).await;
        assert_eq!(ran.expect(200)["stdout"], "ran\n");
        requests.push(ran.header("x-request-id").to_owned());
    }
    assert_eq!(places.state(1, &id), State::Frozen);

    // Every lease has run out, and a host that is back first must not take the others' tenants.
    cluster.database.start().await;
    acme.via(&hosts[0]).until("true").await;
    acme.via(&hosts[2]).has_note("acme", true).await;
    let info = acme.info().await;
    assert!(info["host"] == "b" && info["recovered_from"].is_null(), "{info}");
    eventually("the calls of the outage in the audit log", async || {
        let log = hosts[0].get("/audit?limit=1000").await.text();
        requests.retain(|request| !log.contains(request));
        if requests.is_empty() { Ok(()) } else { Err(format!("{requests:?} are missing")) }
    })
    .await;
}

#[apply(case)]
async fn a_tenant_that_cannot_be_uploaded_refuses_calls_after_max_loss() {
    let max_loss = Duration::from_secs(3);
    let settings = format!("uploads.max_loss = '{max_loss:?}'");
    let Some(mut cluster) = Cluster::start(&settings).await else { return };
    let [a, b] = cluster.clients();
    let (acme, _) = noted_tenant(&a, "acme").await;
    let acme = acme.via(&b);
    acme.is_uploaded().await;
    cluster.bucket.stop();

    acme.sh("echo x >>calls").await;
    let (first, mut calls) = (Instant::now(), 1);
    let refused = loop {
        let (age, reply) = (first.elapsed(), acme.try_sh("echo x >>calls").await);
        if reply.status != 200 {
            break reply;
        }
        assert!(age <= max_loss, "a write was taken {age:?} after one that is not uploaded");
        calls += 1;
        sleep(Duration::from_millis(100)).await;
    };
    refused.error(503, "unavailable");
    assert!(metric(&a, "simmer_upload_lag_seconds").await > 1.0);
    acme.info().await;
    a.run(json!({"command": "true"})).await.success();
    eventually("a failed upload to be counted", async || {
        let failures = metric(&a, "simmer_upload_failures_total").await;
        if failures > 0.0 { Ok(()) } else { Err("none".into()) }
    })
    .await;

    cluster.bucket.start().await;
    acme.until("true").await;
    assert_eq!(acme.sh("wc -l <calls").await, calls.to_string());
    acme.has_note("acme", true).await;
}

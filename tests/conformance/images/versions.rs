//! A rebuild replaces the pool, sandboxes keep their version, and what is unused goes.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;

use super::roots::Layout;
use super::support::{editions, layers, spec};
use crate::harness::{Gateway, emulated, eventually, host};
use crate::lifecycle::support::gateway;

#[apply(case)]
async fn a_rebuild_rolls_the_pool_over_with_no_failed_request() {
    let gateway = gateway().await;
    let (old, new) = (Layout::edition("old"), Layout::edition("new"));
    gateway.build("app", spec(&old.name, json!([]))).await.ready();
    gateway.keep_warm("app", 2).await;

    let (is_building, is_built) = (Cell::new(false), Cell::new(false));
    let client = async || loop {
        let was_built = is_built.get();
        let edition = gateway.sh_in("app", "cat /edition").await;
        assert!(edition == "new" || edition == "old" && !was_built, "{edition} after the build");
        assert!(edition == "old" || is_building.get(), "{edition} after a failed build");
        if was_built {
            break;
        }
        // Builds get only the CPU that requests leave.
        let rest = if emulated() { 10_000 } else { 20 };
        tokio::time::sleep(Duration::from_millis(rest)).await;
    };
    let builds = async {
        let failing = spec(&new.name, json!([{"run": "false"}]));
        gateway.rebuild("app", failing).await.failed("step_failed", &[]);
        assert_eq!(gateway.get("/templates/app").await.expect(200)["status"], "ready");
        assert_eq!(gateway.sh_in("app", "cat /edition").await, "old");
        is_building.set(true);
        gateway.rebuild("app", spec(&new.name, json!([]))).await.ready();
        is_built.set(true);
    };
    let clients = (0..if emulated() { 1 } else { 3 }).map(|_| client());
    tokio::join!(builds, join_all(clients));

    let pool = eventually("the new pool to fill", async || {
        let pool = gateway.pool("app").await;
        if pool["ready"] == 2 { Ok(pool) } else { Err(pool.to_string()) }
    })
    .await;
    assert_eq!(pool["min"], 2, "{pool}");
    let sandbox = gateway.claim(json!({"from_template": "app"})).await;
    assert_eq!(sandbox.sh("cat /edition").await, "new");
}

/// Waits until the stored layers hold exactly these editions, and `app` has as many versions.
async fn keeps(gateway: &Gateway, wanted: &[&str]) {
    eventually(&format!("only {wanted:?} to be kept"), async || {
        let found = editions(gateway);
        let mut versions = host::names(&gateway.data().join("templates/app"));
        versions.retain(|name| name != "current");
        let is_done = found == wanted && versions.len() == wanted.len();
        if is_done { Ok(()) } else { Err(format!("{found:?} in {versions:?}")) }
    })
    .await
}

#[apply(case)]
async fn sandboxes_and_snapshots_keep_their_version_and_the_rest_is_collected() {
    let mut gateway = gateway().await;
    let images = ["1", "2", "3"].map(Layout::edition);
    let edition = |number: usize| spec(&images[number - 1].name, json!([]));
    let request = json!({"from_template": "app"});
    gateway.build("app", edition(1)).await.ready();
    let paused = gateway.create(request.clone()).await;
    paused.pause().await;
    gateway.rebuild("app", edition(2)).await.ready();
    let running = gateway.create(request.clone()).await;
    gateway.rebuild("app", edition(3)).await.ready();
    assert_eq!(running.sh("cat /edition").await, "2");
    let snapshot = running.snapshot().await;
    running.delete().await;

    gateway.kill();
    gateway.restart().await;
    gateway.delete("/templates/app").await.error(409, "conflict");
    assert_eq!(paused.sh("cat /edition").await, "1");
    paused.delete().await;
    // The end of a build starts a collection, which spares the wait for the next.
    gateway.rebuild("app", json!({})).await.ready();
    keeps(&gateway, &["2", "3"]).await;
    gateway.delete("/templates/app").await.error(409, "conflict");

    let restored = gateway.create(json!({"from_snapshot": snapshot})).await;
    gateway.delete(&format!("/snapshots/{snapshot}")).await.expect(204);
    assert_eq!(restored.sh("cat /edition").await, "2");
    restored.delete().await;
    gateway.terminate().await;
    gateway.restart().await;
    keeps(&gateway, &["3"]).await;
    assert_eq!(gateway.sh_in("app", "cat /edition").await, "3");

    gateway.delete("/templates/app").await.expect(204);
    gateway.post("/sandboxes", request).await.error(404, "not_found");
    keeps(&gateway, &[]).await;
    eventually("the last layer to go", async || match layers(&gateway) {
        keys if keys.is_empty() => Ok(()),
        keys => Err(format!("{keys:?}")),
    })
    .await;
}

//! `timeout_seconds` and `auto_delete_seconds`. Only lower bounds on time are asserted.

use std::time::{Duration, Instant};

use serde_json::json;

use super::support::{gateway, only_folders_of};
use crate::harness::Gateway;

#[tokio::test]
async fn timeout_pauses_a_busy_sandbox_and_restarts_on_resume() {
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("busy").await;
    let mut work = sandbox.stream(json!({"command": "echo up; sleep 900", "timeout_s": 900})).await;
    work.wait_for("up").await;
    sandbox.patch(json!({"timeout_seconds": 3})).await;
    sandbox.reaches("status", "paused").await;
    drop(work);

    let resumed = Instant::now();
    sandbox.act("resume").await.expect(200);
    sandbox.reaches("status", "paused").await;
    let active = resumed.elapsed();
    assert!(active >= Duration::from_secs(2), "paused again after only {active:?}");

    sandbox.patch(json!({"timeout_seconds": null})).await;
    sandbox.finds("busy", true).await;
}

#[tokio::test]
async fn auto_delete_counts_only_unbroken_pauses() {
    let gateway = Gateway::builder().no_pool().config("idle_pause = '500ms'").start().await;
    let sandbox = gateway.create(json!({"auto_delete_seconds": 3600})).await;
    sandbox.stays_active(Duration::from_secs(2), "of quiet, with auto_delete_seconds").await;

    sandbox.pause().await;
    let paused = sandbox.info().await;
    assert!(paused["auto_delete_at"].is_string(), "{paused}");
    let resumed = sandbox.act("resume").await.expect(200);
    assert!(resumed["auto_delete_at"].is_null(), "{resumed}");

    sandbox.patch(json!({"auto_delete_seconds": 3})).await;
    let pausing = Instant::now();
    sandbox.pause().await;
    sandbox.disappears().await;
    let kept = pausing.elapsed();
    assert!(kept >= Duration::from_secs(2), "deleted after only {kept:?}");

    let at_once = gateway.create(json!({"auto_delete_seconds": 0})).await;
    at_once.pause().await;
    at_once.disappears().await;
    only_folders_of(&gateway, &[]).await;

    let audit = gateway.get(&format!("/audit?target={}", sandbox.id)).await.expect(200);
    let entries = audit.as_array().unwrap();
    assert!(entries.iter().any(|entry| entry["actor"] == "gateway"), "{audit}");
}

//! `timeout_seconds` and `auto_delete_seconds` on real sandboxes. Their timing has unit tests.

use serde_json::json;

use super::support::{gateway, only_folders_of};

#[apply(case)]
async fn a_timeout_pauses_a_busy_sandbox_and_auto_delete_removes_it() {
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({"auto_delete_seconds": 3600})).await;
    sandbox.mark("busy").await;
    let mut work = sandbox.stream(json!({"command": "echo up; sleep 900", "timeout_s": 900})).await;
    work.wait_for("up").await;
    sandbox.patch(json!({"timeout_seconds": 1})).await;
    sandbox.reaches("status", "paused").await;
    drop(work);
    assert!(sandbox.info().await["auto_delete_at"].is_string());

    sandbox.patch(json!({"timeout_seconds": null})).await;
    sandbox.finds("busy", true).await;
    sandbox.patch(json!({"auto_delete_seconds": 0})).await;
    sandbox.pause().await;
    sandbox.disappears().await;
    only_folders_of(&gateway, &[]).await;
}

//! What survives a loss of power. The rig runs `before`, kills the machine, and runs `after`.

use std::path::PathBuf;
use std::process::Command;
use std::{env, future};

use serde_json::json;

use super::support::{exec_with_token, listed, only_folders_of, saves_memory, tenant, text};
use crate::harness::{Gateway, run};

const STATES: [&str; 4] = ["on-disk", "moved-on", "in-memory", "active"];

/// A stopped gateway on a data folder that the harness leaves alone between runs.
fn gateway() -> Gateway {
    let scratch = PathBuf::from(env::var_os("SIMMER_TEST_DIR").expect("SIMMER_TEST_DIR is set"));
    Gateway::builder().data_dir(&scratch.join("power-cut")).stopped()
}

#[apply(case)]
#[ignore = "the rig runs it, and cuts the power"]
async fn before() {
    let mut gateway = gateway();
    // The harness's copy of the template is not the gateway's to make durable. No later sync helps.
    run(&mut Command::new("sync")).success();
    gateway.restart().await;
    gateway.post("/workspaces", json!({"name": "kept", "size_mib": 32})).await.expect(201);

    for state in STATES {
        let tenant = tenant(&gateway, state);
        let settings = if state == "active" { json!({"workspace": "kept"}) } else { json!({}) };
        gateway.put(&tenant.path, settings).await.expect(200);
        let sandbox = tenant.by_id().await;
        if state == "moved-on" {
            // Memory from this pause no longer matches the disk, and must never be restored.
            sandbox.mark("stale").await;
            sandbox.snapshot().await;
            sandbox.pause().await;
        }
        let token = text(&sandbox.act("activate").await.expect(200), "access_token");
        sandbox.upload("/home/user/token", token).await.expect(200);
        sandbox.mark(state).await;
        match state {
            "on-disk" => sandbox.pause().await,
            "in-memory" => {
                sandbox.patch(json!({"idle_pause_seconds": 0.5})).await;
                sandbox.reaches("paused_in", "memory").await;
            }
            "active" => drop(sandbox.upload("/workspace/last", "word").await.expect(200)),
            _ => {}
        }
    }
    note!("READY FOR THE POWER CUT");
    future::pending::<()>().await;
}

#[apply(case)]
#[ignore = "the rig runs it, after cutting the power"]
async fn after() {
    let mut gateway = gateway();
    gateway.configure("templates.test = { min = 0, max = 0 }");
    gateway.restart().await;
    let ids = listed(&gateway, "/sandboxes", "id").await;
    assert_eq!(ids.len(), STATES.len(), "{ids:?}");
    only_folders_of(&gateway, &ids).await;

    for state in STATES {
        let tenant = tenant(&gateway, state);
        let memory = saves_memory() && state == "on-disk";
        let activation = tenant.finds(state, memory).await;
        assert_eq!(activation["memory_preserved"], memory, "{state}: {activation}");
        let token = tenant.download("/home/user/token").await;
        token.expect(200);
        exec_with_token(&tenant.by_id().await, &token.text()).await.expect(200);
    }
    assert_eq!(tenant(&gateway, "active").sh("cat /workspace/last").await, "word");

    let snapshots = listed(&gateway, "/snapshots", "id").await;
    let [snapshot] = &snapshots[..] else { panic!("one snapshot became {snapshots:?}") };
    gateway.create(json!({"from_snapshot": snapshot})).await.finds("stale", saves_memory()).await;
}

//! Sandboxes outlive the gateway.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::support::{gateway, only_folders_of, saves_memory, tenant};
use crate::harness::{Gateway, host};

async fn resumes(gateway: &Gateway) -> f64 {
    let metrics = gateway.get("/metrics").await.text();
    let counts = metrics.lines().filter(|line| {
        line.starts_with("simmer_activation_seconds_count") && line.contains("source=\"resume\"")
    });
    counts.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[apply(case)]
async fn paused_sandboxes_survive_a_kill_and_delete_needs_no_resume() {
    let mut gateway = gateway().await;
    let a = gateway.create(json!({"env_vars": {"B": "sandbox"}})).await;
    let b = gateway.create(json!({})).await;
    let idle = gateway.create(json!({"idle_pause_seconds": 0.5})).await;
    a.mark("a").await;
    idle.mark("idle").await;
    a.pause().await;
    b.pause().await;
    idle.reaches("status", "paused").await;

    gateway.kill();
    gateway.restart().await;
    for sandbox in [&a, &b, &idle] {
        sandbox.assert_status("paused").await;
    }
    b.delete().await;
    only_folders_of(&gateway, &[a.id.clone(), idle.id.clone()]).await;
    assert_eq!(resumes(&gateway).await, 0.0, "the delete woke it");

    assert_eq!(a.finds("a", true).await["memory_preserved"], true);
    assert_eq!(resumes(&gateway).await, 1.0);
    assert_eq!(a.sh("echo $A $B").await, "image sandbox");
    assert_eq!(idle.finds("idle", true).await["memory_preserved"], true);
}

#[apply(case)]
async fn sigterm_destroys_the_pool_and_the_next_start_resumes_what_it_paused() {
    let mut gateway = Gateway::start().await;
    let (acme, held) = (tenant(&gateway, "acme"), gateway.create(json!({})).await);
    acme.mark("calm").await;
    held.pause().await;
    let ids = [acme.by_id().await.id, held.id.clone()];
    gateway.pool_settles_at(1).await;

    gateway.terminate().await;
    only_folders_of(&gateway, &ids).await;
    gateway.restart().await;
    acme.reaches("status", "active").await;
    held.assert_status("paused").await;
    let activation = acme.finds("calm", true).await;
    assert_eq!(activation["memory_preserved"], true);
    // A shutdown is often followed by a reboot.
    assert_eq!(activation["woken_from"], if saves_memory() { "disk" } else { "memory" });
    assert_eq!(acme.finds("calm", true).await["source"], "active");
}

/// Every path with its size and time of last write.
fn inventory(folder: &Path) -> Vec<(PathBuf, u64, i64, i64)> {
    let mut paths = host::walk(folder);
    paths.push(folder.into());
    paths.sort();
    let describe = |path: PathBuf| {
        let status = path.symlink_metadata().unwrap();
        (path, status.len(), status.mtime(), status.mtime_nsec())
    };
    paths.into_iter().map(describe).collect()
}

#[apply(case)]
async fn a_newer_data_folder_is_refused_untouched() {
    let mut gateway = Gateway::builder().no_pool().stopped();
    let format = gateway.data().join("format");
    let ours = fs::read(&format).unwrap();
    fs::write(&format, "999\n").unwrap();
    let before = inventory(gateway.data());

    let said = gateway.refusal().await;
    let after = inventory(gateway.data());
    // So that the harness can purge the folder.
    fs::write(&format, ours).unwrap();
    assert!(said.contains("999"), "the refusal does not name the format: {said}");
    let changed: Vec<_> = after.iter().filter(|file| before.binary_search(file).is_err()).collect();
    assert!(changed.is_empty() && after.len() == before.len(), "changed: {changed:?}");
}

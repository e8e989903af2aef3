//! A backup of a gateway that goes on serving.

use reqwest::Method;
use serde_json::json;

use super::support::small;
use crate::harness::{Scratch, backend, run, simmer};
use crate::lifecycle::support::tenant;

#[apply(case)]
async fn a_live_backup_disturbs_no_process_and_restores_whole() {
    let (gateway, home) = (small().start().await, Scratch::new());
    gateway.post("/workspaces", json!({"name": "w", "size_mib": 32})).await.expect(201);
    let busy = gateway.new_tenant("busy", json!({"workspace": "w"})).await;
    let resting = gateway.new_tenant("resting", json!({})).await;
    busy.sh("echo root >/note; echo volume >/workspace/note").await;
    let writing = "while :; do echo $RANDOM >/new; mv /new /latest; sleep 0.01; done";
    let service = busy.set("services/writer", json!({"command": writing})).await.expect(200);
    resting.sh("echo before >/note").await;
    let snapshot = resting.snapshot().await;
    resting.sh("echo after >/note").await;
    resting.pause().await;

    let (file, data) = (home.join("backup.tar.zst"), home.join("data"));
    run(gateway.cli().arg("backup").arg(&file).args(["--backend", backend().name()])).success();
    let now = gateway.get(&busy.route("services/writer")).await.expect(200);
    assert!(now["status"] == "running" && now["restarts"] == 0, "{service} {now}");
    resting.assert_status("paused").await;
    busy.sh("echo too late >/note").await;
    drop(gateway);

    run(simmer().arg("restore").arg(&file).arg("--data-dir").arg(&data)).success();
    let gateway = small().data_dir(&data).start().await;
    let [busy, resting] = ["busy", "resting"].map(|key| tenant(&gateway, key));
    assert_eq!(busy.sh("cat /note /workspace/note; rm -f /latest").await, "root\nvolume");
    busy.until("test -e /latest").await;
    assert_eq!(resting.sh("cat /note").await, "after");
    gateway.post(&resting.route("rollback"), json!({"snapshot_id": snapshot})).await.expect(200);
    assert_eq!(resting.sh("cat /note").await, "before");
}

#[apply(case)]
async fn a_version_that_is_made_during_a_backup_is_in_it() {
    let (gateway, home) = (small().start().await, Scratch::new());
    gateway.post("/workspaces", json!({"name": "w", "size_mib": 64})).await.expect(201);
    let writer = gateway.new_tenant("writer", json!({"workspace": "w"})).await;
    writer.sh("cd /workspace; echo shared >note; head -c 30000000 /dev/urandom >bulk").await;

    // The writer's copy is more than the connection holds, so the backup waits for this test.
    let mut archive = gateway.request(Method::POST, "/backup").send().await.unwrap();
    let mut tar = archive.chunk().await.unwrap().unwrap().to_vec();
    gateway.post("/workspaces/w/versions", json!({})).await.expect(201);
    let mounts = json!([{"workspace": "w", "version": 1, "path": "/data"}]);
    let snapshot = gateway.new_tenant("reader", json!({"mounts": mounts})).await.snapshot().await;
    tar.extend(archive.bytes().await.unwrap());
    drop(gateway);

    let (file, data) = (home.join("backup.tar.zst"), home.join("data"));
    std::fs::write(&file, zstd::encode_all(&*tar, 1).unwrap()).unwrap();
    run(simmer().arg("restore").arg(&file).arg("--data-dir").arg(&data)).success();
    let gateway = small().data_dir(&data).start().await;
    let copy = gateway.create(json!({"from_snapshot": snapshot})).await;
    assert_eq!(copy.sh("cat /data/note").await, "shared");
}

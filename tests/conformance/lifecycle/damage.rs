//! Saved state that is damaged, or no longer fits, is reported and never run.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::support::{gateway, listed, only_folders_of, text};
use crate::harness::{Backend, Gateway, Sandbox, Scratch, host, not_on, only_on, run};

/// Changes the first byte that is not zero, and returns a function that changes it back.
fn flip_a_byte(path: &Path) -> impl FnOnce() + use<> {
    let file = File::options().read(true).write(true).open(path);
    let file = file.unwrap_or_else(|error| panic!("{path:?}: {error}"));
    let (mut block, zeros, mut offset) = (vec![0; 1 << 16], vec![0; 1 << 16], 0);
    loop {
        let length = file.read_at(&mut block, offset).unwrap();
        assert!(length > 0, "{path:?} holds only zeros");
        if block[..length] != zeros[..length] {
            break;
        }
        offset += length as u64;
    }
    let index = block.iter().position(|&byte| byte != 0).unwrap();
    let (byte, offset) = (block[index], offset + index as u64);
    file.write_all_at(&[byte ^ 0x40], offset).unwrap();
    move || file.write_all_at(&[byte], offset).unwrap()
}

#[apply(case)]
async fn a_damaged_snapshot_is_refused_and_kept() {
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("then").await;
    let snapshot = sandbox.snapshot().await;
    sandbox.mark("now").await;
    let repair = flip_a_byte(&gateway.data().join("snapshots").join(&snapshot).join("disk"));

    let restore = json!({"from_snapshot": snapshot});
    gateway.post("/sandboxes", restore.clone()).await.error(409, "snapshot_damaged");
    let rollback = gateway.post(&sandbox.route("rollback"), json!({"snapshot_id": snapshot})).await;
    rollback.error(409, "snapshot_damaged");
    sandbox.finds("now", true).await;
    only_folders_of(&gateway, &[sandbox.id]).await;
    assert_eq!(listed(&gateway, "/snapshots", "id").await, [snapshot]);

    repair();
    assert_eq!(gateway.create(restore).await.sh("cat /home/user/note").await, "then");
}

async fn boots_its_disk(sandbox: &Sandbox, note: &str) {
    let activation = sandbox.finds(note, false).await;
    assert_eq!(activation["memory_preserved"], false, "{activation}");
    let info = sandbox.info().await;
    assert!(info["warning"].as_str().is_some_and(|warning| !warning.is_empty()), "{info}");
}

#[apply(case)]
async fn damaged_memory_is_set_aside_and_the_disk_boots() {
    if !not_on(Backend::Namespace, "no memory is saved") {
        return;
    }
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("safe").await;
    sandbox.pause().await;
    let folder = gateway.data().join("sandboxes").join(&sandbox.id);
    let _ = flip_a_byte(&folder.join("memory"));

    boots_its_disk(&sandbox, "safe").await;
    let names = host::names(&folder);
    let kept =
        |name: &String| name.starts_with("damaged") && folder.join(name).join("memory").exists();
    assert!(names.iter().any(kept), "the damaged image is not among {names:?}");

    // A booted sandbox has no earlier image to build on, and must still pause whole.
    sandbox.mark("again").await;
    sandbox.pause().await;
    sandbox.finds("again", true).await;
}

#[apply(case)]
async fn a_fault_of_the_host_does_not_cost_a_sandbox_its_memory() {
    if !only_on(Backend::Firecracker) {
        return;
    }
    let scratch = Scratch::new();
    let (data, jailer, fault) =
        (scratch.join("data"), scratch.join("jailer"), scratch.join("fault"));
    let real = run(Command::new("sh").args(["-c", "command -v jailer"])).success();
    let hide_state =
        format!("[ ! -e {fault:?} ] || /bin/rm -f {data:?}/sandboxes/*/jail/*/*/root/state");
    fs::write(&jailer, format!("#!/bin/sh\n{hide_state}\nexec {} \"$@\"\n", real.trim())).unwrap();
    fs::set_permissions(&jailer, fs::Permissions::from_mode(0o755)).unwrap();
    let builder = Gateway::builder().no_pool().data_dir(&data);
    let gateway = builder.config(&format!("firecracker.jailer = {jailer:?}")).start().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("whole").await;
    sandbox.pause().await;

    fs::write(&fault, "").unwrap();
    let refusal = sandbox.act("resume").await;
    assert!(refusal.error(502, "sandbox_failed").contains("restores no snapshot"), "{refusal}");
    fs::remove_file(&fault).unwrap();
    sandbox.finds("whole", true).await;
}

#[apply(case)]
async fn a_sandbox_that_outlives_an_upgrade_saves_under_its_own_version() {
    if !not_on(Backend::Namespace, "no memory is saved") {
        return;
    }
    let (mut gateway, sandbox) = Gateway::with_sandbox().await;
    sandbox.mark("older").await;
    gateway.kill();
    alter_fingerprint(&gateway, &sandbox, "machine.json");
    gateway.restart().await;
    sandbox.pause().await;
    boots_its_disk(&sandbox, "older").await;
}

fn alter_fingerprint(gateway: &Gateway, sandbox: &Sandbox, file: &str) {
    let path = gateway.data().join("sandboxes").join(&sandbox.id).join(file);
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["fingerprint"] = format!("{}0", text(&record, "fingerprint")).into();
    fs::write(&path, record.to_string()).unwrap();
}

#[apply(case)]
async fn memory_from_another_cpu_or_version_is_not_restored() {
    if !not_on(Backend::Namespace, "no memory is saved") {
        return;
    }
    let mut gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("moved").await;
    sandbox.pause().await;
    gateway.kill();
    alter_fingerprint(&gateway, &sandbox, "manifest.json");
    gateway.restart().await;
    boots_its_disk(&sandbox, "moved").await;
}

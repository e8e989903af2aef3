//! Saved state that is damaged, or no longer fits, is reported and never run.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::{Value, json};

use super::support::{gateway, listed, only_folders_of};
use crate::harness::{Backend, Sandbox, host, only_on};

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

#[tokio::test]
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

#[tokio::test]
async fn damaged_memory_is_set_aside_and_the_disk_boots() {
    if !only_on(Backend::Firecracker) {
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

/// Alters every string in a value and keeps its shape.
fn alter(value: &mut Value) {
    match value {
        Value::String(text) => text.push('0'),
        Value::Object(fields) => fields.values_mut().for_each(alter),
        _ => {}
    }
}

#[tokio::test]
async fn memory_from_another_cpu_or_firecracker_is_not_restored() {
    if !only_on(Backend::Firecracker) {
        return;
    }
    let mut gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("moved").await;
    sandbox.pause().await;
    gateway.kill();

    let path = gateway.data().join("sandboxes").join(&sandbox.id).join("manifest.json");
    let mut manifest: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert!(!manifest["fingerprint"].is_null(), "{manifest}");
    alter(&mut manifest["fingerprint"]);
    fs::write(&path, manifest.to_string()).unwrap();

    gateway.restart().await;
    boots_its_disk(&sandbox, "moved").await;
}

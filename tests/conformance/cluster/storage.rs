//! One host that uploads to a bucket, and evicts to it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::site::{Bucket, Network, plain_host, too_much_for_the_rig};
use super::support::{metric, noise, noted_tenant};
use crate::harness::{Gateway, Sandbox, Seed, emulated, eventually, host, run};
use crate::lifecycle::support::{only_folders_of, saves_memory, tenant, text};

async fn start(bucket: &Bucket) -> Gateway {
    let host = bucket.offer(plain_host()).seed(Seed::BusyBox).config("uploads.evict_after = '1s'");
    let slowly = "uploads = { every = '1m', max_loss = 'off' }";
    host.config(if emulated() { slowly } else { "" }).start().await
}

/// Leaves the bucket with the only copy of the gateway's one sandbox.
async fn evict(gateway: &mut Gateway, id: &str) {
    gateway.sandbox(id).pause().await;
    gateway.sandbox(id).reaches("paused_in", "storage").await;
    only_folders_of(gateway, &[]).await;
    gateway.terminate().await;
    let _ = fs::remove_dir_all(gateway.data().join("cache"));
    gateway.restart().await;
}

/// The size of each object of a sandbox, in a bucket that is a folder.
fn objects(bucket: &Bucket, id: &str) -> BTreeMap<PathBuf, u64> {
    let paths = host::walk(bucket.path()).into_iter();
    let paths = paths.filter(|path| path.to_string_lossy().contains(&format!("/sandboxes/{id}/")));
    let sized = |path: PathBuf| Some((path.metadata().ok().filter(|it| it.is_file())?.len(), path));
    paths.filter_map(sized).map(|(size, path)| (path, size)).collect()
}

/// Uploads a file, and returns a command that fails unless it is whole.
async fn plant(sandbox: &Sandbox, path: &str, bytes: Vec<u8>) -> String {
    let check = format!("sha256sum {path} | grep {}", hex::encode(Sha256::digest(&bytes)));
    sandbox.upload(path, bytes).await.expect(200);
    check
}

async fn evicts_and_wakes(bucket: &Bucket) {
    let mut gateway = start(bucket).await;
    gateway.post("/workspaces", json!({"name": "w", "size_mib": 32})).await.expect(201);
    let created = gateway.put("/tenants/acme", json!({"workspace": "w"})).await.expect(200);
    let (acme, id) = (tenant(&gateway, "acme"), text(&created, "sandbox_id"));
    acme.leave_note("acme").await;
    let checks = [
        plant(&acme, "/home/user/data", noise(1)).await,
        plant(&acme, "/workspace/data", noise(1)).await,
    ];
    evict(&mut gateway, &id).await;
    assert_eq!(acme.info().await["paused_in"], "storage", "a status read woke it");

    let woken = acme.has_note("acme", saves_memory()).await;
    assert!(woken["woken_from"] == "storage" && woken["recovered_from"].is_null(), "{woken}");
    assert_eq!(woken["memory_preserved"], saves_memory(), "{woken}");
    acme.sh(&checks.join(" && ")).await;
    let downloaded = metric(&gateway, r#"simmer_storage_bytes_total{direction="down"}"#).await;
    assert!(downloaded >= f64::from(2 << 20), "only {downloaded} bytes came from the bucket");

    // The workspace outlives a sandbox that is deleted where it lies.
    acme.sh("echo later >/workspace/later").await;
    evict(&mut gateway, &id).await;
    acme.delete().await;
    let heir = gateway.create(json!({"workspace": "w"})).await;
    assert_eq!(
        heir.sh(&format!("{} >/dev/null && cat /workspace/later", checks[1])).await,
        "later"
    );
}

#[apply(case)]
async fn an_evicted_tenant_wakes_from_a_folder() {
    evicts_and_wakes(&Bucket::folder()).await;
}

#[apply(case)]
async fn an_evicted_tenant_wakes_from_s3() {
    if too_much_for_the_rig() {
        return;
    }
    let network = Network::loopback();
    let Some(bucket) = Bucket::s3(network.hub()).await else { return };
    evicts_and_wakes(&bucket).await;
}

fn holds(folder: &Path, text: &str) -> bool {
    let mut grep = Command::new("grep");
    grep.env("LC_ALL", "C").args(["-rqsF", "--devices=skip", text]);
    run(grep.arg(folder)).code == Some(0)
}

#[apply(case)]
async fn the_bucket_shows_nothing_and_damage_there_loses_nothing() {
    if too_much_for_the_rig() {
        return;
    }
    let bucket = Bucket::folder();
    let mut gateway = start(&bucket).await;
    let (acme, id) = noted_tenant(&gateway, "a-private-name").await;
    // Amid noise, compression alone would leave it as it is.
    let (mut bytes, phrase) = (noise(2), "a-private-phrase");
    bytes[100_000..][..phrase.len()].copy_from_slice(phrase.as_bytes());
    assert!(String::from_utf8_lossy(&zstd::encode_all(&bytes[..], 3).unwrap()).contains(phrase));
    let check = plant(&acme, "/home/user/data", bytes).await;
    acme.sh("sync").await;
    assert!(holds(&gateway.data().join("sandboxes"), phrase), "the search is blind");
    evict(&mut gateway, &id).await;
    for private in [phrase, "a-private-name", "BusyBox", gateway.key()] {
        assert!(!holds(bucket.path(), private), "{private} is in the bucket");
    }

    let (largest, _) = objects(&bucket, &id).into_iter().max_by_key(|(_, size)| *size).unwrap();
    let whole = fs::read(&largest).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [Some(&flipped[..]), Some(&whole[..whole.len() / 2]), None] {
        damaged.map_or_else(|| fs::remove_file(&largest), |it| fs::write(&largest, it)).unwrap();
        let refused = acme.try_sh("true").await;
        assert!(matches!(refused.status, 409 | 502 | 503), "{refused}");
        assert_eq!(acme.info().await["paused_in"], "storage");
    }
    fs::write(&largest, whole).unwrap();
    acme.has_note("a-private-name", saves_memory()).await;
    acme.sh(&check).await;
}

#[apply(case)]
async fn only_changes_are_sent_and_old_chunks_are_collected() {
    if too_much_for_the_rig() {
        return;
    }
    let bucket = Bucket::folder();
    let mut gateway = start(&bucket).await;
    let (acme, id) = noted_tenant(&gateway, "acme").await;
    let stored = || objects(&bucket, &id).values().sum::<u64>();
    let sent = async || metric(&gateway, r#"simmer_storage_bytes_total{direction="up"}"#).await;
    let (size, start) = (24 << 20, sent().await);
    plant(&acme, "/home/user/data", noise(24)).await;
    acme.sh("yes a line of text | head -c 10000000 >text").await;
    acme.is_uploaded().await;
    let first = sent().await - start;
    assert!(first >= size as f64 && stored() >= size, "{first} were sent, {} stored", stored());

    acme.sh("echo changed >note").await;
    acme.is_uploaded().await;
    let second = sent().await - start - first;
    assert!(second > 0.0 && second < 0.05 * size as f64, "{second} bytes after {first}");

    // The 10 MB of text count for little, and the half that is written over is let go.
    acme.sh("dd if=/dev/urandom of=data bs=1M count=12 conv=notrunc; sha256sum data >sum").await;
    acme.is_uploaded().await;
    eventually("the old chunks to go", async || {
        if stored() < size * 5 / 4 { Ok(()) } else { Err(format!("{} bytes", stored())) }
    })
    .await;
    evict(&mut gateway, &id).await;
    acme.sh("sha256sum -c sum").await;

    acme.delete().await;
    eventually("a deleted tenant's chunks to go", async || {
        let left = objects(&bucket, &id);
        if left.is_empty() { Ok(()) } else { Err(format!("{} objects", left.len())) }
    })
    .await;
}

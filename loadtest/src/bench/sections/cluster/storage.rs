//! What a tenant sends to the bucket and keeps there, and how long it takes to come back.

use std::time::SystemTime;

use anyhow::ensure;
use serde_json::{Value, json};

use super::rig::{Cluster, Rig};
use super::show;
use crate::bench::findings::Bound::Below;
use crate::bench::findings::{Findings, cell};
use crate::bench::host::MIB;
use crate::bench::series::{Series, ratio};
use crate::bench::tenant::exec_from;
use crate::bench::workload::Workload;
use crate::client;
use crate::table::Table;

/// With no cache, a wake has to download.
const UPLOADS: &str = "every = '1s'\nevict_after = '1s'\ncache_mib = 0";
const FROM_STORAGE: &str = "resume (storage)";
const SENT: &str = r#"simmer_storage_bytes_total{direction="up"}"#;
const FETCHED: &str = r#"simmer_storage_bytes_total{direction="down"}"#;
const UPLOAD_TIME: &str = "simmer_upload_seconds_sum";
const FULL: &str = "full";

struct Upload {
    bytes: f64,
    seconds: f64,
}

pub async fn run(rig: &Rig<'_>, found: &mut Findings) -> anyhow::Result<()> {
    let (mib, empties, rounds) = rig.bench.args.size((64, 20, 3), (16, 5, 1));
    found.note(format!(
        "A tenant writes {mib} random files of 1 MiB, which do not compress, and then appends a \
         line to one. An empty tenant has run one `echo`. Wakes are timed to the output of \
         `echo`, with the cache of chunks off, and the download's speed is over that whole time."
    ));
    let cluster = rig.cluster("storage", 0, UPLOADS).await?;
    let (empty_wakes, [objects, bytes]) = empty_tenants(rig, &cluster, empties).await?;

    cluster.create(FULL).await?;
    upload_after(rig, &cluster, ":").await?;
    let fill =
        format!("n=0; while [ $((n += 1)) -le {mib} ]; do head -c 1048576 /dev/urandom >f$n; done");
    let first = upload_after(rig, &cluster, &fill).await?;
    let size = f64::from(mib) * MIB;
    ensure!(first.bytes >= size, "the first upload sent only {} bytes", first.bytes);
    let second = upload_after(rig, &cluster, "echo one more line >>f1").await?;
    ensure!(second.bytes > 0.0, "the second upload sent nothing");
    let (full_wakes, fetched) = wake_full(rig, &cluster, rounds).await?;

    let [_, full] = show(
        found,
        [
            ("Wake from storage, empty".into(), empty_wakes),
            (format!("Wake from storage, {mib} MiB"), full_wakes),
        ],
    );
    let wake_s = full.latency.map(|times| times.mean_ms / 1e3);
    ensure!(wake_s.is_none() || fetched >= size, "a wake fetched only {fetched} bytes");
    let mut table = Table::new(["Storage", "Measured"]);
    for (name, value) in [
        ("First upload, MiB", Some(first.bytes / MIB)),
        ("Second upload, MiB", Some(second.bytes / MIB)),
        ("Second upload, ms", Some(second.seconds * 1e3)),
        ("Upload, MB/s", ratio(Some(first.bytes / 1e6), Some(first.seconds))),
        ("Download, MB/s", ratio(Some(fetched / 1e6), wake_s)),
        ("An empty tenant in the bucket, objects", Some(objects)),
        ("An empty tenant in the bucket, KiB", Some(bytes / 1024.0)),
    ] {
        table.row([name.into(), value.map_or(cell(None), |value| found.figure(name, value))]);
    }
    found.table(&table);
    let share = Some(100.0 * second.bytes / size);
    found.target("A second upload, of the tenant's files", share, Below(5.0), "%");
    Ok(())
}

/// Their wakes, and the objects and bytes that each keeps in the bucket.
async fn empty_tenants(
    rig: &Rig<'_>,
    cluster: &Cluster,
    count: u32,
) -> anyhow::Result<(Series, [f64; 2])> {
    let keys: Vec<_> = (0..count).map(|number| format!("empty-{number}")).collect();
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    for key in &keys {
        let route = ["tenants", key, "exec"];
        cluster.owner.client.exec(&route, &Workload::Echo.program(0), None).await?;
    }
    rig.evict(cluster, &keys).await?;
    rig.flush().await?;
    let mut kept = rig.bucket.list(&format!("{}/", cluster.name)).await?;
    kept.retain(|object| object.key.contains("/sandboxes/"));
    ensure!(kept.len() >= keys.len(), "{count} tenants have {} objects", kept.len());
    let totals = [kept.len() as f64, kept.iter().map(|object| object.bytes as f64).sum()];

    let mut wakes = Series::default();
    for key in &keys {
        wake(cluster, key, &mut wakes).await;
        // Or its next upload would run beside the next wake.
        cluster.delete(key).await?;
        rig.flush().await?;
    }
    Ok((wakes, totals.map(|total| total / f64::from(count))))
}

/// Gives its wakes, and the bytes that each fetched.
async fn wake_full(rig: &Rig<'_>, cluster: &Cluster, rounds: u32) -> anyhow::Result<(Series, f64)> {
    let checksum = async || shell(cluster, "cat f* | md5sum").await;
    let (written, before) = (checksum().await?, cluster.metric(FETCHED).await?);
    let mut wakes = Series::default();
    for _ in 0..rounds {
        rig.evict(cluster, &[FULL]).await?;
        rig.flush().await?;
        wake(cluster, FULL, &mut wakes).await;
        ensure!(checksum().await? == written, "the tenant came back with other files");
    }
    Ok((wakes, (cluster.metric(FETCHED).await? - before) / f64::from(rounds)))
}

async fn wake(cluster: &Cluster, key: &str, wakes: &mut Series) {
    let (route, program) = (["tenants", key, "exec"], Workload::Echo.program(1));
    wakes.time(exec_from(&cluster.owner.client, &route, &program, FROM_STORAGE)).await;
}

/// Runs a command, and adds up the uploads from then until the bucket has what it wrote.
async fn upload_after(rig: &Rig<'_>, cluster: &Cluster, command: &str) -> anyhow::Result<Upload> {
    let (bytes, seconds) = (cluster.metric(SENT).await?, cluster.metric(UPLOAD_TIME).await?);
    shell(cluster, &format!("{command}; sync")).await?;
    let (written, mut wait) = (SystemTime::now(), rig.bench.pace.wait_for("an upload"));
    loop {
        let time = cluster.tenant(FULL).await?.uploaded_at;
        if time.as_deref().map(humantime::parse_rfc3339).transpose()? >= Some(written) {
            break;
        }
        wait.again().await?;
    }
    Ok(Upload {
        bytes: cluster.metric(SENT).await? - bytes,
        seconds: cluster.metric(UPLOAD_TIME).await? - seconds,
    })
}

async fn shell(cluster: &Cluster, command: &str) -> anyhow::Result<Value> {
    let exec = cluster.owner.client.post(&["tenants", FULL, "exec"]);
    let mut output: Value = client::json(exec.json(&json!({"command": command}))).await?;
    ensure!(output["exit_code"] == 0 && output["stderr"] == "", "{command}: {}", output["stderr"]);
    Ok(output["stdout"].take())
}

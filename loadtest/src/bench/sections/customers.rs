//! What it costs to upgrade a tenant, to mount a workspace's version, and to count usage.

use std::process::Command;

use anyhow::Context;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::bench::findings::Bound::Below;
use crate::bench::findings::Findings;
use crate::bench::folder::succeed;
use crate::bench::gateway::Gateway;
use crate::bench::series::{Series, ratio, show};
use crate::bench::settings::Settings;
use crate::bench::{Bench, builds};
use crate::client::{self, Client};
use crate::outcome::{Answer, Failure, Outcome};

pub async fn run(bench: &Bench, found: &mut Findings) -> anyhow::Result<()> {
    let gateway = bench.gateway(Settings::pool(2)).await?;
    upgrades(bench, &gateway, found).await?;
    mounts(bench, &gateway, found).await?;
    cpu(bench, &gateway.client, found).await?;
    month(bench, &gateway, found).await
}

async fn answered(request: RequestBuilder) -> Outcome {
    client::call(request).await.map(|()| Answer::default())
}

async fn sh(client: &Client, tenant: &str, command: &str) -> anyhow::Result<String> {
    let exec = json!({"command": command, "timeout_s": 100});
    let result: Value = client::json(client.post(&["tenants", tenant, "exec"]).json(&exec)).await?;
    anyhow::ensure!(result["exit_code"] == 0, "{command} failed: {result}");
    Ok(result["stdout"].as_str().unwrap_or_default().trim().into())
}

fn put(client: &Client, tenant: &str, settings: Value) -> RequestBuilder {
    client.request(Method::PUT, &["tenants", tenant]).json(&settings)
}

fn filling(folder: &str, mib: u64) -> String {
    format!("cd {folder} && head -c {mib}M /dev/urandom | split -b 1M && sync -f .")
}

async fn upgrades(bench: &Bench, gateway: &Gateway, found: &mut Findings) -> anyhow::Result<()> {
    let (client, (mib, rounds)) = (&gateway.client, bench.args.size((1024, 4), (64, 2)));
    let pools = client.pools().await?;
    let base = pools.iter().find(|it| it.target > 0).context("there is no pool")?;
    for name in ["odd", "even"] {
        let steps = json!([{"run": format!("echo {name} >/edition")}]);
        let spec = json!({"from": format!("template:{}", base.template), "steps": steps});
        builds::create(client, name, spec).await?;
    }
    let mut rows =
        [0, mib].map(|mib| (format!("An upgrade, with {mib} MiB of files"), Series::default()));
    for ((_, series), mib) in rows.iter_mut().zip([0, mib]) {
        client::call(put(client, "moving", json!({"template": "odd"}))).await?;
        sh(client, "moving", &filling("/root", mib)).await?;
        for template in ["even", "odd"].iter().cycle().take(rounds) {
            gateway.settle(&bench.pace).await?;
            let upgrade = client.post(&["tenants", "moving", "upgrade"]);
            series.time(answered(upgrade.json(&json!({"template": template})))).await;
            anyhow::ensure!(sh(client, "moving", "cat /edition").await? == *template);
        }
        client::call(client.request(Method::DELETE, &["tenants", "moving"])).await?;
    }
    found
        .note(format!("{rounds} upgrades of an active tenant, whose template has no `ready_cmd`."));
    let [_, full] = show(found, rows);
    found.target(format!("An upgrade with {mib} MiB"), full, Below(2000.0), " ms");
    Ok(())
}

async fn mounts(bench: &Bench, gateway: &Gateway, found: &mut Findings) -> anyhow::Result<()> {
    let (client, (mib, rounds)) = (&gateway.client, bench.args.size((1024, 100), (64, 10)));
    client::call(client.post(&["workspaces"]).json(&json!({"name": "set"}))).await?;
    client::call(put(client, "writer", json!({"workspace": "set"}))).await?;
    sh(client, "writer", &filling("/workspace", mib)).await?;
    client::call(client.post(&["workspaces", "set", "versions"]).json(&json!({}))).await?;
    let mounted = json!({"mounts": [{"workspace": "set", "version": 1, "path": "/data"}]});
    client::call(put(client, "reader", mounted.clone())).await?;
    sh(client, "reader", "test -s /data/xaa").await?;

    let mut rows = ["A create".into(), format!("A create that mounts {mib} MiB")]
        .map(|it| (it, Series::default()));
    for _ in 0..rounds {
        for ((_, series), settings) in rows.iter_mut().zip([json!({}), mounted.clone()]) {
            gateway.settle(&bench.pace).await?;
            series.time(answered(put(client, "brief", settings))).await;
            client::call(client.request(Method::DELETE, &["tenants", "brief"])).await?;
        }
    }
    found.note(format!(
        "{rounds} creates of each kind in turn, from the pool. The host has the version already."
    ));
    let [plain, mounting] = show(found, rows);
    let added = ratio(mounting, plain).map(|ratio| (ratio - 1.0) * 100.0);
    found.target("What a mount adds to a create", added, Below(20.0), "%");
    Ok(())
}

async fn cpu(bench: &Bench, client: &Client, found: &mut Findings) -> anyhow::Result<()> {
    let counted = async || {
        let usage: Value =
            client::json(client.get(&["usage"]).query(&[("tenant", "busy")])).await?;
        usage[0]["cpu_seconds"].as_f64().context("the tenant has no usage")
    };
    sh(client, "busy", "true").await?;
    let (before, seconds) = (counted().await?, bench.args.size(10, 3));
    let spin = format!(
        "import time\nwhile time.process_time() < {seconds}: pass\nprint(time.process_time())"
    );
    let kernels: f64 = sh(client, "busy", &format!("exec python3 -c '{spin}'")).await?.parse()?;
    let error = ((counted().await? - before) / kernels - 1.0).abs() * 100.0;
    found.note(format!("A tenant's process spins until the kernel has charged it {seconds} s."));
    found.target("Counted CPU, off the kernel's by", Some(error), Below(2.0), "%");
    Ok(())
}

async fn month(bench: &Bench, gateway: &Gateway, found: &mut Findings) -> anyhow::Result<()> {
    let (client, tenants) = (&gateway.client, bench.args.size(10_000, 500));
    let now = "CAST(strftime('%s') AS INTEGER) * 1000";
    let numbers = |name: &str, count: usize| {
        format!("{name} (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM {name} WHERE n + 1 < {count})")
    };
    let with = format!("WITH RECURSIVE {}, {}", numbers("keys", tenants), numbers("days", 32));
    let team = "(SELECT min(team_id) FROM usage)";
    let mut seed = format!(
        "{with} INSERT INTO disks SELECT 'id-' || n, {team}, 'key-' || n, 'base', 4096, 0, NULL FROM keys;"
    );
    for length in [3_600_000, 86_400_000] {
        seed += &format!(
            "{with} INSERT INTO usage SELECT {team}, {length}, ({now} / 86400000 - days.n) * 86400000, \
             'id-' || keys.n, 0, 'key-' || keys.n, 'base', 1e6, 1e4, 5e6, 1e5, 10 FROM days, keys;"
        );
    }
    let script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
    let database = gateway.folder.path().join("simmer.db");
    succeed(Command::new("python3").args(["-c", script]).arg(database).arg(seed))?;

    let mut series = Series::default();
    for _ in 0..5 {
        let request = async {
            let rows: Vec<Value> = client::json(client.get(&["usage"])).await?;
            let is_whole = rows.len() >= tenants;
            is_whole.then(Answer::default).ok_or(Failure::wrong_answer("tenants are missing"))
        };
        series.time(request).await;
    }
    found.note(format!(
        "Made-up rows in SQLite, for {tenants} tenants that were active on every day."
    ));
    let [time] = show(found, [("A month's usage by tenant".into(), series)]);
    found.target(format!("A month's usage of {tenants} tenants"), time, Below(1000.0), " ms");
    Ok(())
}

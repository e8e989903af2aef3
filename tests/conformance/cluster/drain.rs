//! Moving a host's sandboxes away while they are in use.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::site::{Cluster, NAMES, Places, State};
use super::support::{host_becomes, metric, noted_tenant};
use crate::harness::{Api, Backend, Gateway, Sandbox, eventually, only_on, run};
use crate::lifecycle::support::{only_folders_of, saves_memory, tenant};

/// Runs `simmer host VERB NAME` while the test's other calls go on.
async fn command(through: &Gateway, verb: &str, name: &str) {
    let mut command = through.cli();
    command.args(["host", verb, name]);
    spawn_blocking(move || run(&mut command)).await.unwrap().success();
}

#[apply(case)]
async fn a_paused_tenant_wakes_on_another_host() {
    let Some(mut cluster) = Cluster::start_anywhere().await else { return };
    let [a, b] = cluster.clients();
    let (acme, id) = noted_tenant(&a, "acme").await;
    a.sandbox(&id).pause().await;
    b.post("/hosts/a/drain", Value::Null).await.expect(202);
    host_becomes(&b, "a", "drained").await;
    only_folders_of(&cluster.hosts[0], &[]).await;
    cluster.hosts[0].kill();

    let acme = acme.via(&b);
    acme.assert_status("paused").await;
    let woken = acme.has_note("acme", saves_memory()).await;
    assert!(woken["woken_from"] == "storage" && woken["recovered_from"].is_null(), "{woken}");
    assert_eq!(woken["memory_preserved"], saves_memory(), "{woken}");
    let info = acme.info().await;
    assert!(info["sandbox_id"] == id && info["host"] != "a", "{info}");
    let running = Places::of(&cluster.hosts).hosts_where(&id, State::Running);
    assert_eq!(Vec::from_iter(running.iter().map(|host| NAMES[*host])), [&info["host"]]);
}

/// Appends through each host in turn, and requires every call to succeed and every line to stay.
async fn append(tenant: &Sandbox, hosts: &[Api], lines: &Cell<usize>, is_over: &Cell<bool>) {
    for (line, api) in hosts.iter().cycle().enumerate().take(5000) {
        let file = tenant.via(api).sh(&format!("echo {line} >>log; cat log")).await;
        assert!(file.lines().map(|it| it.parse().ok()).eq((0..=line).map(Some)), "{line}: {file}");
        lines.set(line + 1);
        if is_over.get() {
            return;
        }
        sleep(Duration::from_millis(20)).await;
    }
}

#[apply(case)]
async fn no_call_fails_as_each_host_is_drained_in_turn() {
    let Some(cluster) = Cluster::start("").await else { return };
    let hosts: [Api; 3] = cluster.clients();
    let [a, b, c] = &hosts;
    a.post("/workspaces", json!({"name": "w", "size_mib": 32})).await.expect(201);
    a.put("/tenants/one", json!({"workspace": "w"})).await.expect(200);
    let busy = [tenant(a, "one"), tenant(a, "two")];
    busy[0].sh("ln -s /workspace/log log").await;
    let (quiet, quiet_id) = noted_tenant(a, "quiet").await;
    let (places, is_over) = (Places::of(&cluster.hosts), Cell::new(false));
    let lines = [Cell::new(0), Cell::new(0)];

    let draining = async {
        let slow = "echo begun; sleep 2; echo ended | tee late";
        let mut slow = quiet.via(c).stream(json!({"command": slow})).await;
        slow.wait_for("begun").await;
        for (index, name) in NAMES.iter().enumerate() {
            let before = lines.clone();
            command(&cluster.hosts[1], "drain", name).await;
            host_becomes(&hosts[index], name, "drained").await;
            hosts[index].get("/ready").await.expect(503);
            only_folders_of(&cluster.hosts[index], &[]).await;
            // No call wakes this one.
            eventually("the quiet tenant to run elsewhere", async || {
                let running = places.hosts_where(&quiet_id, State::Running);
                if running.len() == 1 { Ok(()) } else { Err(format!("{running:?}")) }
            })
            .await;
            let newcomer = hosts[index].create(json!({})).await;
            assert_ne!(newcomer.host().await, *name);
            newcomer.delete().await;
            eventually("calls through every host", async || {
                let went_on =
                    lines.iter().zip(&before).all(|(now, then)| now.get() > then.get() + 3);
                if went_on { Ok(()) } else { Err(format!("{lines:?}")) }
            })
            .await;
            command(&cluster.hosts[2], "undrain", name).await;
            cluster.all_are_up().await;
        }
        is_over.set(true);
        assert_eq!(slow.finish().await.success(), "ended");
    };
    let appending = busy.iter().zip(&lines).map(|(it, lines)| append(it, &hosts, lines, &is_over));
    tokio::join!(join_all(appending), draining);

    assert_eq!(quiet.sh("cat late").await, "ended");
    quiet.via(b).has_note("quiet", saves_memory()).await;
    for api in &hosts {
        assert_eq!(metric(api, "simmer_recoveries_total").await, 0.0);
        api.get("/ready").await.expect(200);
    }
}

#[apply(case)]
async fn an_endless_call_is_cut_and_a_restart_ends_the_drain() {
    let Some(mut cluster) = Cluster::start("cluster.drain_wait = '1s'").await else { return };
    let [a, b] = cluster.clients();
    let (acme, _) = noted_tenant(&a, "acme").await;
    let endless = json!({"command": "echo up; sleep 900", "timeout_s": 900});
    let mut endless = acme.via(&b).stream(endless).await;
    endless.wait_for("up").await;
    a.post("/hosts/nobody/drain", Value::Null).await.error(404, "not_found");
    command(&cluster.hosts[0], "drain", "a").await;
    let cut = endless.finish().await;
    assert!(cut["exit_code"] == -1 && !cut["error"].is_null(), "{cut}");

    cluster.hosts[0].terminate().await;
    acme.via(&b).has_note("acme", saves_memory()).await;
    cluster.hosts[0].restart().await;
    cluster.all_are_up().await;
    assert_ne!(acme.host().await, "a");
    assert_eq!(a.create(json!({})).await.host().await, "a");
}

#[apply(case)]
async fn a_sandbox_of_the_hosts_own_files_stays() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let settings = "templates.host = { min = 0, max = 0 }";
    let Some(cluster) = Cluster::start(settings).await else { return };
    let [a, b] = cluster.clients();
    let bound = a.create(json!({"from_template": "host"})).await;
    bound.leave_note("bound").await;
    let (free, free_id) = noted_tenant(&a, "free").await;
    a.post("/hosts/a/drain", Value::Null).await.expect(202);
    Places::of(&cluster.hosts).becomes(0, &free_id, State::Absent).await;
    free.has_note("free", false).await;
    bound.via(&b).has_note("bound", true).await;
    assert_eq!(bound.host().await, "a");
}

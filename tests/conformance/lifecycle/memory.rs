//! A spent memory budget refuses only those who spent it.

use serde_json::json;

use super::support::{team, tenant, text};
use crate::harness::{Backend, Gateway, Sandbox, eventually, only_on, skip};

/// Shared memory outlives its writer, and counts against the sandbox like a process's own.
const HOLD: &str = "head -c 100M /dev/zero >/dev/shm/held";

/// `None` is a skip. A microVM's memory goes to disk, and so does any where there is swap.
async fn gateway(settings: &str) -> Option<Gateway> {
    if !only_on(Backend::Namespace) {
        return None;
    }
    if rustix::system::sysinfo().totalswap > 0 {
        skip("needs a host with no swap");
        return None;
    }
    let builder = Gateway::builder().no_pool().config("memory.budget_mib = 256");
    Some(builder.config(settings).start().await)
}

async fn paused_tenants<const N: usize>(gateway: &Gateway) -> [Sandbox; N] {
    let tenants: [_; N] = std::array::from_fn(|number| tenant(gateway, &number.to_string()));
    for tenant in &tenants {
        tenant.mark("kept").await;
        tenant.by_id().await.pause().await;
    }
    tenants
}

#[apply(case)]
async fn waking_keeps_to_the_budget_and_others_keep_their_share() {
    let Some(gateway) = gateway("").await else { return };
    let [holders @ .., late] = paused_tenants::<4>(&gateway).await;
    for holder in &holders {
        holder.sh(HOLD).await;
        holder.by_id().await.pause().await;
    }
    gateway.post(&late.route("exec"), json!({"command": HOLD})).await.error(429, "overloaded");
    eventually("their memory to be reported as stuck", async || {
        let metrics = gateway.get("/metrics").await.text();
        let series = r#"simmer_memory_bytes{kind="paused"} "#;
        let bytes = metrics.lines().find_map(|line| line.strip_prefix(series)?.parse::<f64>().ok());
        if bytes > Some(300e6) { Ok(()) } else { Err(format!("{bytes:?}")) }
    })
    .await;
    assert_eq!(holders[0].info().await["paused_in"], "memory");

    assert_eq!(gateway.run(json!({"command": "echo served"})).await.success(), "served");
    let (_, other) = team(&gateway, json!({"name": "other"})).await;
    let small = tenant(&other, "small");
    small.mark("served").await;
    // It is now never paused to make room, which would take a while.
    small.by_id().await.patch(json!({"auto_delete_seconds": 3600})).await;
    // What a tenant has only just taken is not held against calls either.
    for change in ["head -c 40M /dev/zero >/dev/shm/held", "rm /dev/shm/held"].repeat(4) {
        small.sh(change).await;
        assert_eq!(gateway.run(json!({"command": "echo served"})).await.success(), "served");
    }

    holders[0].act("restart").await.expect(200);
    holders[0].finds("kept", false).await;
    late.finds("kept", true).await;
    holders[1].finds("kept", true).await;
}

#[apply(case)]
async fn by_a_setting_the_longest_paused_loses_its_processes_instead() {
    let Some(gateway) = gateway("memory.end_paused = true").await else { return };
    let holders = paused_tenants::<4>(&gateway).await;
    for holder in &holders {
        holder.sh(HOLD).await;
        holder.by_id().await.pause().await;
    }
    holders[3].finds("kept", true).await;
    assert!(text(&holders[0].info().await, "warning").contains("free their memory"));
    holders[0].finds("kept", false).await;
}

#[apply(case)]
async fn a_restart_keeps_files_and_ends_processes_wherever_they_are() {
    let (_gateway, sandbox) = Gateway::with_sandbox().await;
    for is_paused in [false, true] {
        sandbox.mark("kept").await;
        sandbox.sh(&format!("echo {is_paused} >/home/user/unflushed")).await;
        if is_paused {
            sandbox.pause().await;
        }
        let restarted = sandbox.act("restart").await.expect(200);
        assert_eq!(restarted["activation"]["memory_preserved"], false, "{restarted}");
        sandbox.finds("kept", false).await;
        assert_eq!(sandbox.sh("cat /home/user/unflushed").await, is_paused.to_string());
    }
}

#[apply(case)]
async fn a_team_that_was_promised_everything_shuts_out_nobody_else() {
    let settings = "memory = { budget_mib = 1024, overcommit = 1 }";
    let gateway = crate::customers::support::small().config(settings).start().await;
    let awake = json!({"idle_pause_seconds": 0});
    gateway.create(json!({"idle_pause_seconds": 0, "memory_mib": 1024})).await;
    gateway.post("/sandboxes", awake.clone()).await.error(429, "overloaded");
    gateway.run(json!({"command": "true"})).await.success();
    team(&gateway, json!({"name": "other"})).await.1.create(awake).await;
}

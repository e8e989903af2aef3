//! The warm pool: its size, its repair and its refusals.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Gateway, Seed, eventually, host};
use crate::lifecycle::support::{team, text};

#[apply(case)]
async fn an_empty_pool_starts_cold_and_a_resized_one_warm() {
    let gateway = Gateway::builder().flags(&["--pool", "test=0"]).start().await;
    let source = async || {
        let result = gateway.run(json!({"command": "echo ok"})).await;
        assert_eq!(result.success(), "ok");
        result["activation"]["source"].clone()
    };
    assert_eq!(source().await, "cold");

    let pool = gateway.put("/pools/test", json!({"min": 2, "max": 2})).await.expect(200);
    assert!(pool["template"] == "test" && pool["min"] == 2 && pool["max"] == 2, "{pool}");
    gateway.pool_settles_at(2).await;
    assert_eq!(source().await, "warm");
    gateway.pool_settles_at(2).await;

    gateway.put("/pools/test", json!({"min": 3, "max": 1})).await.error(400, "bad_request");
    gateway.put("/pools/absent", json!({"min": 1, "max": 1})).await.error(404, "not_found");
    gateway.put("/pools/test", json!({"min": 0, "max": 0})).await.expect(200);
    eventually("the members to go", async || {
        let left = gateway.sandbox_folders();
        if left.is_empty() { Ok(()) } else { Err(format!("{left:?}")) }
    })
    .await;
}

#[apply(case)]
async fn a_pools_size_lasts_until_the_settings_give_it_another() {
    let mut gateway = Gateway::builder().seed(Seed::BusyBox).no_pool().start().await;
    gateway.put("/pools/test", json!({"max": 7})).await.expect(200);
    for (settings, max) in [("", 7), ("templates.test.max = 3", 3), ("templates.test.max = 0", 0)] {
        gateway.kill();
        gateway.configure(settings);
        gateway.restart().await;
        assert_eq!(gateway.pool("test").await["max"], max, "with {settings:?}");
    }
}

#[apply(case)]
async fn an_admin_whose_template_has_failed_does_not_resize_another_teams_of_that_name() {
    let gateway = Gateway::builder().seed(Seed::BusyBox).no_pool().start().await;
    let (team_id, _) = team(&gateway, json!({"name": "other"})).await;
    let key = gateway.post("/keys", json!({"team_id": team_id, "admin": true})).await.expect(201);
    let other = gateway.with_key(&text(&key, "key"));
    let failing = json!({"from": "template:test", "steps": [{"run": "false"}]});
    other.post("/templates", json!({"name": "test", "build_spec": failing})).await.expect(202);
    other.put("/pools/test", json!({"max": 5})).await.error(404, "not_found");
    assert_eq!(gateway.pool("test").await["max"], 0);
}

#[apply(case)]
async fn a_dead_member_is_replaced_unasked() {
    let gateway = Gateway::start().await;
    let members = gateway.sandbox_folders();
    assert_eq!(members.len(), 1, "{members:?}");
    host::signal(gateway.machine_pid(&members[0]), Signal::KILL);
    eventually("a new member", async || {
        let now = gateway.sandbox_folders();
        if now.len() == 1 && now != members { Ok(()) } else { Err(format!("{now:?}")) }
    })
    .await;
    gateway.pool_settles_at(1).await;
    let result = gateway.run(json!({"command": "echo ok"})).await;
    assert_eq!(result.success(), "ok");
    assert_eq!(result["activation"]["source"], "warm");
}

#[apply(case)]
async fn a_failing_template_shows_its_error_and_backs_off() {
    let settings = r#"templates.test.preload = ["no_such_module"]"#;
    let mut gateway = Gateway::builder().config(settings).stopped();
    gateway.listen().await;
    eventually("the error", async || {
        let pool = gateway.pool("test").await;
        let named = pool["error"].as_str().is_some_and(|error| error.contains("no_such_module"));
        if named && pool["ready"] == 0 { Ok(()) } else { Err(pool.to_string()) }
    })
    .await;
    gateway.get("/health").await.expect(200);
    gateway.get("/ready").await.error(503, "not_ready");

    // A namespace sandbox fails in tens of milliseconds, so a tight loop would show.
    tokio::time::sleep(Duration::from_secs(4)).await;
    let metrics = gateway.get("/metrics").await.text();
    let series = r#"simmer_pool_failures_total{template="test"} "#;
    let failures = metrics.lines().find_map(|line| line.strip_prefix(series)?.parse::<u32>().ok());
    assert!(matches!(failures, Some(1..=12)), "{failures:?} failures");
}

#[apply(case)]
async fn what_a_start_cmd_prints_does_not_choose_the_status() {
    let settings = r#"
        [templates.test]
        start_cmd = "echo No space left on device >&2; exit 1"
        ready_cmd = "false"
    "#;
    let mut gateway = Gateway::builder().no_pool().config(settings).stopped();
    gateway.listen().await;
    let message = gateway.post("/sandboxes", json!({})).await.error(502, "sandbox_failed");
    assert!(message.contains("No space left"), "the cause is hidden: {message}");
}

#[apply(case)]
async fn a_full_host_refuses_until_memory_is_freed() {
    // Room for one sandbox of 256 MiB, and not for two.
    let settings = "memory = { budget_mib = 450, overcommit = 1.0 }";
    let gateway = Gateway::builder().no_pool().config(settings).start().await;
    let occupant = gateway.create(json!({})).await;
    for (path, body) in [("/sandboxes", json!({})), ("/run", json!({"command": "true"}))] {
        let refusal = gateway.post(path, body).await;
        refusal.error(429, "overloaded");
        assert!(refusal.header("retry-after").parse::<u32>().is_ok(), "{:?}", refusal.headers);
    }
    assert_eq!(occupant.sh("echo unharmed").await, "unharmed");

    occupant.delete().await;
    eventually("room", async || {
        let reply = gateway.post("/run", json!({"command": "true"})).await;
        if reply.status == 200 { Ok(()) } else { Err(reply.to_string()) }
    })
    .await;
}

//! Moving tenants to a new version of their template.

use serde_json::json;

use super::support::{edition, impatient};
use crate::harness::{Sandbox, run};
use crate::lifecycle::support::{exec_with_token, text};

async fn words(tenant: &Sandbox) -> String {
    tenant.sh("cd /app; echo $(cat edition config steady own) $WHO").await
}

#[apply(case)]
async fn a_tenant_keeps_what_is_its_own_and_a_failure_changes_nothing() {
    let gateway = impatient().start().await;
    gateway.build("app", edition("one", "true")).await.ready();
    let settings = json!({"template": "app", "env_vars": {"WHO": "acme"}, "metadata": {"a": "b"}});
    let acme = gateway.new_tenant("acme", settings).await;
    acme.sh("cd /app; for name in config steady own; do echo mine >$name; done").await;
    acme.set("services/noting", json!({"command": "cat /app/edition >>/seen"})).await.expect(200);
    acme.until("test -s /seen").await;
    let token = text(&acme.by_id().await.act("activate").await.expect(200), "access_token");
    let first = acme.info().await["template_version"].clone();
    assert_eq!(acme.upgrade(json!({})).await.expect(200)["upgraded"], false);

    gateway.rebuild("app", edition("two", "true")).await.ready();
    assert_eq!(words(&acme).await, "one mine mine mine acme");
    let done = acme.upgrade(json!({})).await.expect(200);
    let second = gateway.get("/templates/app").await.expect(200)["version"].clone();
    assert_eq!([&done["previous_version"], &done["template_version"]], [&first, &second]);
    assert_eq!([&done["id"], &done["hiding"]], [&json!(acme.id), &json!(["/app/config"])]);
    assert_eq!(done["metadata"]["a"], "b");
    assert_eq!(words(&acme).await, "two mine mine mine acme");
    acme.until("grep two /seen").await;
    exec_with_token(&acme.by_id().await, &token).await.expect(200);

    let back = json!({"snapshot_id": done["snapshot_id"]});
    gateway.post(&acme.route("rollback"), back).await.expect(200);
    assert_eq!(words(&acme).await, "one mine mine mine acme");
    assert_eq!(acme.info().await["template_version"], first);
    acme.upgrade(json!({"drop": ["app"]})).await.error(400, "bad_request");
    acme.by_id().await.patch(json!({"auto_delete_seconds": 86_400})).await;
    acme.pause().await;
    let deleted_at = text(&acme.info().await, "auto_delete_at");
    assert_eq!(acme.upgrade(json!({"drop": ["/app"]})).await.expect(200)["dropped_count"], 1);
    assert_eq!(acme.info().await["auto_delete_at"], deleted_at);
    acme.assert_status("paused").await;
    assert_eq!(words(&acme).await, "two two mine mine acme");

    // It is ready for the build, and not for this tenant, whose file it spoils as it finds out.
    let picky = "test ! -e /app/own || { echo spoilt >/app/own; exit 1; }";
    gateway.rebuild("app", edition("three", picky)).await.ready();
    let refusal = acme.upgrade(json!({})).await.error(409, "conflict");
    assert!(refusal.contains("ready_cmd") && refusal.contains("as it was"), "{refusal}");
    assert_eq!(words(&acme).await, "two two mine mine acme");
    assert_eq!(acme.info().await["template_version"], second);
    let events = gateway.events("type=sandbox.upgraded,sandbox.upgrade_failed").await;
    let kinds: Vec<_> = events.iter().map(|it| text(it, "type")).collect();
    assert_eq!(kinds, ["sandbox.upgraded", "sandbox.upgraded", "sandbox.upgrade_failed"]);

    acme.delete().await;
    gateway.shows("/snapshots", |all| *all == json!([])).await;
}

#[apply(case)]
async fn a_rollout_stops_at_a_failure_and_can_wait_for_each_wake() {
    let mut gateway = impatient().start().await;
    gateway.build("app", edition("one", "true")).await.ready();
    let mut tenants = Vec::new();
    for key in ["a", "b", "c"] {
        tenants.push(gateway.new_tenant(key, json!({"template": "app"})).await);
    }
    tenants[0].sh("echo mine >/app/config").await;
    tenants[1].sh("touch /broken").await;
    gateway.rebuild("app", edition("two", "test ! -e /broken")).await.ready();
    let rollout =
        |more: &[&str]| run(gateway.cli().args(["template", "rollout", "app"]).args(more));
    rollout(&["--parallel", "1"]).failure("1 failed, and 1 were left alone");
    for (tenant, word) in tenants.iter().zip(["two", "one", "one"]) {
        assert_eq!(tenant.sh("rm -f /broken; cat /app/edition").await, word);
    }

    assert!(rollout(&["--at-next-wake"]).success().contains("[2/2]"));
    assert_eq!(tenants[1].sh("cat /app/edition").await, "one", "an active tenant was disturbed");
    assert_eq!(tenants[1].info().await["upgrade_pending"], true);
    tenants[1].sh("touch /broken").await;
    for tenant in &tenants {
        tenant.pause().await;
    }
    assert_eq!(tenants[1].sh("rm /broken; cat /app/edition").await, "one");
    gateway.terminate().await;
    gateway.restart().await;
    assert_eq!(tenants[2].sh("cat /app/edition").await, "one", "a restart forgot the failure");

    run(gateway.cli().args(["template", "rollout", "app", "--at-next-wake"])).success();
    for tenant in &tenants[1..] {
        tenant.pause().await;
    }
    gateway.terminate().await;
    gateway.restart().await;
    for tenant in &tenants {
        assert_eq!(tenant.sh("cat /app/edition").await, "two");
    }
    gateway.shows("/snapshots", |all| all.as_array().is_some_and(|all| all.len() == 3)).await;
    run(gateway.cli().args(["template", "rollout", "app", "--drop", "/app"])).success();
    assert_eq!(tenants[0].sh("cat /app/config").await, "two");
}

#[apply(case)]
async fn files_that_hide_others_can_be_dropped_later_however_many() {
    let gateway = impatient().start().await;
    let write =
        |word| format!("mkdir -p /many; for n in $(seq 1010); do echo {word} >/many/$n; done");
    let recipe =
        |word| json!({"build_spec": {"from": "template:test", "steps": [{"run": write(word)}]}});
    gateway.build("app", recipe("one")).await.ready();
    let acme = gateway.new_tenant("acme", json!({"template": "app"})).await;
    acme.sh(&write("mine")).await;
    gateway.rebuild("app", recipe("second")).await.ready();
    assert_eq!(acme.upgrade(json!({})).await.expect(200)["hiding_count"], 1010);
    assert_eq!(acme.upgrade(json!({"drop": ["/many"]})).await.expect(200)["dropped_count"], 1010);
}

//! Events, and their delivery to webhooks.

use std::collections::HashSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::support::small;
use crate::harness::{Seed, host, run};
use crate::lifecycle::support::text;
use crate::network::world::{C, World};

fn gist(event: &Value) -> String {
    let kind = text(event, "type").replace("sandbox.", "");
    event["data"]["reason"].as_str().map_or(kind.clone(), |reason| format!("{kind}:{reason}"))
}

#[apply(case)]
async fn a_life_is_told_in_order_with_its_reasons() {
    let gateway = small().start().await;
    let acme = gateway.new_tenant("acme", json!({})).await;
    let by_id = acme.by_id().await;
    acme.pause().await;
    acme.exec(json!({"command": "tail /dev/zero"})).await;
    gateway.shows("/events?type=sandbox.out_of_memory", |it| it[0]["tenant"] == "acme").await;
    acme.sh("true").await;
    by_id.patch(json!({"idle_pause_seconds": 0.2})).await;
    acme.reaches("status", "paused").await;
    by_id.patch(json!({"idle_pause_seconds": 3600})).await;
    acme.sh("true").await;
    host::signal(gateway.machine_pid(&acme.id), Signal::KILL);
    acme.reaches("status", "paused").await;
    acme.sh("true").await;
    acme.delete().await;
    let story: Vec<_> = gateway.events("tenant=acme").await.iter().map(gist).collect();
    let mut rest = story.iter();
    let plot = "created paused:requested resumed out_of_memory paused:idle resumed paused:died \
        resumed deleted";
    assert!(plot.split(' ').all(|word| rest.any(|it| it == word)), "{story:?}");
    assert!(run(gateway.cli().args(["events", "--limit", "1"])).success().contains("deleted"));
}

#[apply(case)]
async fn deliveries_outlive_a_kill_and_a_dead_receiver_delays_nobody() {
    let world = World::new().await;
    world.name("inside.test", &["10.0.0.7"]);
    let mut gateway = world.gateway().seed(Seed::BusyBox).start().await;
    let create = async |url: &str, events: Value| {
        gateway.post("/webhooks", json!({"url": url, "events": events})).await
    };
    for url in ["http://10.0.0.7/", "http://127.0.0.1/", "http://[::1]/", "ftp://a.test/", "a"] {
        create(url, json!([])).await.error(400, "bad_request");
    }
    create("http://a.test/", json!(["sandbox.born"])).await.error(400, "bad_request");
    create("http://inside.test/", json!([])).await.error(400, "bad_request");
    world.name("late.test", &[C]);
    let mut hooks = Vec::new();
    for url in ["http://a.test/status/500", "https://b.test/", "http://late.test/"] {
        let created = create(url, json!(["sandbox.deleted"])).await.expect(201);
        hooks.push(format!("/webhooks/{}", text(&created, "id")));
    }
    let acme = gateway.new_tenant("acme", json!({})).await;
    gateway.kill();
    world.name("late.test", &["10.0.0.7"]);
    gateway.restart().await;
    acme.delete().await;
    gateway.shows(&hooks[1], |it| it["pending"] == 0 && it["secret"].is_null()).await;
    for failing in [&hooks[0], &hooks[2]] {
        gateway.shows(failing, |it| it["pending"] == 1 && it["last_error"].is_string()).await;
    }

    gateway.kill();
    world.name("late.test", &[C]);
    gateway.restart().await;
    gateway.shows(&hooks[2], |it| it["pending"] == 0).await;
    let (id, seen) =
        (text(&gateway.events("type=sandbox.deleted").await[0], "id"), world.requests());
    assert!(seen.iter().all(|it| it.header("webhook-id") == id), "{seen:?}");
    let hosts: HashSet<_> = seen.iter().map(|it| it.header("host")).collect();
    assert_eq!(hosts, ["a.test", "b.test", "late.test"].map(String::from).into());
    assert!(!world.dialled().contains(&"10.0.0.7".into()));
    gateway.delete(&hooks[0]).await.expect(204);
    gateway.get(&hooks[0]).await.error(404, "not_found");
}

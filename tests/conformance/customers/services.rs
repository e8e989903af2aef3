//! Named processes that are kept running.

use std::time::Duration;

use reqwest::Method;
use serde_json::json;

use super::support::{edition, impatient, small};
use crate::harness::{Reply, Sandbox, eventually, run};
use crate::lifecycle::support::text;

async fn log(sandbox: &Sandbox, name: &str) -> String {
    let reply = sandbox.api.get(&sandbox.route(&format!("services/{name}/logs"))).await;
    reply.expect(200);
    reply.text()
}

#[apply(case)]
async fn a_crash_is_restarted_and_its_log_is_read_without_a_wake() {
    let mut gateway = small().start().await;
    let secret = json!({"name": "s", "value": "the-value", "provider": "anthropic"});
    gateway.post("/secrets", secret).await.expect(201);
    let settings = json!({"env_vars": {"WHO": "acme"}, "secrets": {"KEY": "s"}});
    let acme = gateway.new_tenant("acme", settings).await;
    let command =
        "echo $WHO $OWN ${KEY:+key}; echo >>/starts; [ -e /mended ] || exit 3; sleep 99999";
    let web = acme.route("services/web");
    acme.set("services/web", json!({"command": command, "env": {"OWN": "own"}})).await.expect(200);
    let crashed = gateway.shows(&web, |it| it["restarts"].as_u64() >= Some(2)).await;
    assert_eq!(crashed["last_exit"]["exit_code"], 3, "{crashed}");
    gateway.shows("/events?type=service.exited", |it| it[0]["data"]["service"] == "web").await;

    acme.set("services/loud", json!({"command": "seq 200000"})).await.expect(200);
    gateway.shows(&acme.route("services/loud"), |it| it["status"] == "exited").await;
    acme.pause().await;
    gateway.kill();
    gateway.restart().await;
    assert!(log(&acme, "web").await.contains("acme own key\n"));
    let loud = log(&acme, "loud").await;
    assert!(loud.contains("199999\n200000\n") && loud.len() <= 64 << 10, "{}", loud.len());
    assert_eq!(gateway.get(&web).await.expect(200)["status"], "paused");
    acme.assert_status("paused").await;

    acme.sh("touch /mended; rm /starts").await;
    acme.act("restart").await.expect(200);
    acme.until("test -s /starts").await;
    gateway.shows(&web, |it| it["status"] == "running" && it["restarts"] == 0).await;
    let listing = run(gateway.cli().args(["service", "list", "acme"])).success();
    assert!(listing.contains("web") && listing.contains("running"), "{listing}");

    let command = "until [ -e /go ]; do sleep 0.05; done; echo later; sleep 88888";
    run(gateway.cli().args(["service", "set", "acme", "web", command])).success();
    let follow = gateway.request(Method::GET, &format!("{web}/logs?follow=true"));
    let (mut following, mut heard) = (follow.send().await.unwrap(), Vec::new());
    acme.sh("touch /go").await;
    while !heard.ends_with(b"later\n") {
        heard.extend(following.chunk().await.unwrap().expect("the log ended"));
    }
    gateway.delete(&web).await.expect(204);
    acme.until("! ps | grep '[8]8888\\|[9]9999'").await;
    gateway.get(&web).await.error(404, "not_found");
    for (name, body) in [("a%20b", json!({"command": "true"})), ("empty", json!({}))] {
        acme.set(&format!("services/{name}"), body).await.error(400, "bad_request");
    }
}

#[apply(case)]
async fn start_cmd_is_a_service_and_can_have_the_tenants_variables() {
    let gateway = impatient().start().await;
    let mut template = edition("one", "test -e /app/pid");
    template["build_spec"]["start_cmd"] =
        json!("echo for $WHO.; echo $$ >/app/pid; exec sleep 999");
    gateway.build("app", template).await.ready();
    let settings = json!({"template": "app", "env_vars": {"WHO": "acme"}});
    let acme = gateway.new_tenant("acme", settings).await;
    let route = acme.route("services/start_cmd");
    acme.sh("kill -9 $(cat /app/pid)").await;
    let again = gateway.shows(&route, |it| it["restarts"] == 1 && it["status"] == "running").await;
    assert_eq!(again["last_exit"]["signal"], "SIGKILL", "{again}");
    acme.sh("rm -f /app/pid").await;
    acme.set("services/start_cmd", json!({})).await.expect(200);
    acme.until("grep -qa WHO=acme /proc/$(cat /app/pid)/environ").await;
    eventually("the new start in the log", async || {
        let log = log(&acme, "start_cmd").await;
        log.contains("for acme.").then_some(()).ok_or(log)
    })
    .await;

    let mut template = edition("two", "true");
    template["build_spec"]["ready_cmd"].take();
    template["build_spec"]["start_cmd"] = json!("test -z \"$WHO\" && exec sleep 999");
    gateway.rebuild("app", template).await.ready();
    let refusal = acme.upgrade(json!({})).await.error(409, "conflict");
    assert!(refusal.contains("start_cmd failed"), "{refusal}");

    gateway.delete(&route).await.expect(204);
    assert_eq!(gateway.get(&route).await.expect(200)["status"], "stopped");
    acme.act("restart").await.expect(200);
    gateway.shows(&route, |it| it["status"] == "running").await;
}

#[apply(case)]
async fn a_preview_waits_for_a_service_and_tells_a_browser_what_is_wrong() {
    let gateway = small().start().await;
    let acme = gateway.new_tenant("acme", json!({})).await;
    let port = json!({"port": 3000, "access": "public"});
    let url = text(&gateway.post(&acme.route("preview-ports"), port).await.expect(200), "url");
    let visit = async || {
        let host = url.trim_start_matches("http://").trim_end_matches('/');
        let request = gateway.anonymous(Method::GET, "/").header("host", host);
        Reply::of(request.header("accept", "text/html")).await
    };
    let slow = "sleep 0.5; echo hello >/tmp/index.html; exec httpd -f -p 3000 -h /tmp";
    acme.set("services/web", json!({"command": slow})).await.expect(200);
    assert_eq!(visit().await.text(), "hello\n");

    let broken = json!({"command": "echo private; exit 7", "restart": "never"});
    acme.set("services/web", broken).await.expect(200);
    let page = visit().await;
    assert!(page.status == 502 && page.header("content-type").starts_with("text/html"), "{page}");
    assert!(page.text().contains("exited with 7") && !page.text().contains("private"), "{page}");
}

#[apply(case)]
async fn keep_awake_holds_off_the_idle_pause_until_the_process_ends() {
    let gateway = small().start().await;
    let acme = gateway.new_tenant("acme", json!({})).await;
    let by_id = acme.by_id().await;
    acme.sh("mkfifo /tmp/end").await;
    let wait = "until read line </tmp/end; do :; done";
    for is_service in [true, false] {
        by_id.patch(json!({"idle_pause_seconds": 3600})).await;
        if is_service {
            acme.set("services/worker", json!({"command": wait, "keep_awake": true}))
                .await
                .expect(200);
        } else {
            let command = format!("({wait}) >/dev/null 2>&1 &");
            acme.exec(json!({"command": command, "keep_awake": true})).await.success();
        }
        by_id.patch(json!({"idle_pause_seconds": 0.3})).await;
        acme.stays_active(Duration::from_millis(1500), "with keep_awake").await;
        acme.sh("echo >/tmp/end").await;
        acme.reaches("status", "paused").await;
    }
}

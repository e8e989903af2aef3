//! Commands that run at the times of a cron line.

use std::time::Duration;

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::support::small;
use crate::harness::{Reply, run};
use crate::lifecycle::support::text;

fn runs(schedule: &Value) -> &[Value] {
    schedule["runs"].as_array().map_or(&[], Vec::as_slice)
}

#[apply(case)]
async fn a_schedule_wakes_its_tenant_and_missed_times_run_once() {
    let mut gateway = small().start().await;
    let acme = gateway.new_tenant("acme", json!({"env_vars": {"WHO": "acme"}})).await;
    for (cron, timezone) in [("61 * * * *", "UTC"), ("* * *", "UTC"), ("@daily", "Mars/Base")] {
        let wrong = json!({"cron": cron, "timezone": timezone, "command": "true"});
        acme.set("schedules/tick", wrong).await.error(400, "bad_request");
    }
    let nightly = ["schedule", "set", "acme", "nightly", "30 3 1 1 *", "true"];
    run(gateway.cli().args(nightly).args(["--timezone", "Asia/Kolkata"])).success();
    let nightly = gateway.get(&acme.route("schedules/nightly")).await.expect(200);
    assert!(text(&nightly, "next_at").contains("-12-31T22:00:00"), "{nightly}");

    acme.pause().await;
    let (tick, every_second) = (acme.route("schedules/tick"), "* * * * * *");
    let body = json!({"cron": every_second, "command": "echo $WHO; echo bad >&2; exit 4"});
    acme.set("schedules/tick", body).await.expect(200);
    let ran = gateway.shows(&tick, |it| !runs(it).is_empty()).await;
    let result = ["exit_code", "stdout", "stderr"].map(|field| &runs(&ran)[0][field]);
    assert_eq!(result, [&json!(4), &json!("acme\n"), &json!("bad\n")], "{ran}");

    gateway.terminate().await;
    let now = || humantime::format_rfc3339_millis(std::time::SystemTime::now()).to_string();
    let stopped = now();
    sleep(Duration::from_millis(3100)).await;
    let started = now();
    gateway.restart().await;
    let is_due_after = |run: &Value, time: &str| *text(run, "due_at") > *time;
    let later = gateway.shows(&tick, |it| runs(it).iter().any(|it| is_due_after(it, &started)));
    let later = later.await;
    let was_late = |run: &&Value| !is_due_after(run, &started) && text(run, "started_at") > stopped;
    assert_eq!(runs(&later).iter().filter(was_late).count(), 1, "{later}");
    gateway.delete(&tick).await.expect(204);
    gateway.get(&tick).await.error(404, "not_found");
}

#[apply(case)]
async fn of_calls_that_ask_for_a_new_schedule_at_once_only_one_sets_it() {
    let gateway = small().start().await;
    let route = gateway.new_tenant("acme", json!({})).await.route("schedules/nightly");
    let create = |number| {
        let body = json!({"cron": "@yearly", "command": format!("echo {number}")});
        Reply::of(gateway.with_body(Method::PUT, &route, &body).header("If-None-Match", "*"))
    };
    let replies = join_all((0..16).map(create)).await;
    let winners: Vec<_> = (0..16).filter(|number| replies[*number].status != 412).collect();
    assert_eq!(winners.len(), 1, "{winners:?}");
    assert_eq!(gateway.get(&route).await.expect(200)["command"], format!("echo {}", winners[0]));
}

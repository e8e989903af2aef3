//! The record of who did what.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::sleep;

use super::support::{column, exec_with_token, gateway, listed, team, text};
use crate::harness::eventually;

#[apply(case)]
async fn records_who_did_what_and_no_contents() {
    let mut gateway = gateway().await;
    let (team_id, member) = team(&gateway, json!({"name": "audited"})).await;
    let (_, outsider) = team(&gateway, json!({"name": "outside"})).await;
    let keys = gateway.get("/keys").await.expect(200);
    let key = keys.as_array().unwrap().iter().find(|key| key["team_id"] == team_id).unwrap();
    let key_id = text(key, "id");

    let created = member.post("/sandboxes", json!({})).await.expect(201);
    let sandbox = member.sandbox(&text(&created, "id"));
    sandbox.sh("echo secret-code").await;
    sandbox.upload("/home/user/secret-path", "secret-contents").await.expect(200);
    exec_with_token(&sandbox, &text(&created, "access_token")).await.expect(200);
    sandbox.info().await;
    let about = format!("/audit?target={}", sandbox.id);
    eventually("the execs and the upload to be recorded", async || {
        let actions = listed(&member, &about, "action").await;
        if actions.len() >= 4 { Ok(()) } else { Err(format!("{actions:?}")) }
    })
    .await;

    // A change is recorded before its reply, so even a kill at once cannot lose it.
    let deleted = member.delete(&sandbox.path).await;
    gateway.kill();
    deleted.expect(204);
    gateway.restart().await;

    let log = member.get(&about).await.expect(200);
    let entries = log.as_array().unwrap();
    let summary = |entry: &Value| json!([entry["actor"], entry["action"], entry["status"]]);
    assert_eq!(
        entries.iter().map(summary).collect::<Value>(),
        json!([
            [key_id, "DELETE /sandboxes/{id}", 204],
            ["token", "POST /sandboxes/{id}/exec", 200],
            [key_id, "POST /sandboxes/{id}/files", 200],
            [key_id, "POST /sandboxes/{id}/exec", 200],
            [key_id, "POST /sandboxes", 201],
        ])
    );
    assert_eq!(log[0]["request_id"], deleted.header("x-request-id"), "{log}");
    assert!(column(&log, "team_id").iter().all(|id| *id == team_id), "{log}");
    let everything = member.get("/audit").await;
    assert!(!everything.text().contains("secret"), "{everything}");

    let before = log[1]["id"].to_string().replace('"', "");
    let page = member.get(&format!("{about}&limit=2&before={before}")).await.expect(200);
    assert_eq!(page, json!(entries[2..4]));

    let of_team = format!("{about}&team_id={team_id}");
    assert_eq!(gateway.get(&of_team).await.expect(200), log);
    assert_eq!(outsider.get(&about).await.expect(200), json!([]));
    let prying = outsider.get(&of_team).await;
    assert!(!prying.text().contains(&key_id), "{prying}");
    member.delete("/audit").await.error(405, "method_not_allowed");
}

#[apply(case)]
async fn a_deleted_sandbox_is_found_by_each_of_its_names() {
    let gateway = gateway().await;
    let (_, member) = team(&gateway, json!({"name": "audited"})).await;
    let id = text(&member.put("/tenants/acme", json!({"name": "shop"})).await.expect(200), "id");
    member.delete(&format!("/sandboxes/{id}")).await.expect(204);
    let history = ["DELETE /sandboxes/{id}", "PUT /tenants/{key}"];
    for target in ["acme", "shop", &id, &id[..8], &id[..13]] {
        assert_eq!(listed(&member, &format!("/audit?target={target}"), "action").await, history);
    }
    let deleted = gateway.get("/audit?team_id=*&action=delete").await.expect(200);
    assert_eq!(column(&deleted, "sandbox_name"), ["acme"]);
    assert!(deleted[0]["actor_name"].is_string(), "{deleted}");
    let (actor, at) = (text(&deleted[0], "actor"), text(&deleted[0], "at"));
    for (filter, actions) in [
        (format!("actor={actor}&since={at}"), &history[..1]),
        (format!("until={at}"), &history[1..]),
        ("actor=gateway".into(), &[]),
        (format!("target={}x", &id[..8]), &[]),
    ] {
        assert_eq!(
            listed(&member, &format!("/audit?{filter}"), "action").await,
            actions,
            "{filter}"
        );
    }
    member.get("/audit?team_id=*").await.error(403, "forbidden");
}

#[apply(case)]
async fn old_entries_expire() {
    let mut gateway = gateway().await;
    gateway.post("/teams", json!({"name": "early"})).await.expect(201);
    assert!(listed(&gateway, "/audit", "action").await.contains(&"POST /teams".into()));

    gateway.kill();
    gateway.configure("audit_retention = '1s'");
    sleep(Duration::from_secs(2)).await;
    gateway.restart().await;
    eventually("the entry to expire", async || {
        let actions = listed(&gateway, "/audit", "action").await;
        if actions.contains(&"POST /teams".into()) { Err(format!("{actions:?}")) } else { Ok(()) }
    })
    .await;
}

//! Keys, quotas, and the walls between teams.

use std::cell::Cell;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};

use super::support::{column, delete_teams_during_creates, gateway, listed, team, tenant, text};
use crate::harness::{Backend, Gateway, Seed, Socket, eventually, only_on};

#[apply(case)]
async fn ordinary_keys_cannot_administer_and_revoked_keys_stay_dead() {
    let mut gateway = gateway().await;
    let first = listed(&gateway, "/keys", "id").await.remove(0);
    gateway.delete(&format!("/keys/{first}")).await.error(409, "conflict");

    let key = gateway.post("/keys", json!({"name": "app"})).await.expect(201);
    let (id, app) = (text(&key, "id"), gateway.with_key(&text(&key, "key")));
    assert_eq!(key["admin"], false, "{key}");
    let keys = gateway.get("/keys").await;
    assert!(keys.text().contains(&id) && !keys.text().contains(app.key()), "{keys}");
    for path in ["/sandboxes", "/templates", "/audit"] {
        app.get(path).await.expect(200);
    }
    for (method, path, body) in [
        (Method::GET, "/pools", Value::Null),
        (Method::PUT, "/pools/test", json!({"min": 1, "max": 1})),
        (Method::POST, "/templates/import", json!({"name": "x", "path": "/nonexistent"})),
        (Method::GET, "/teams", Value::Null),
        (Method::POST, "/teams", json!({"name": "mine"})),
        (Method::PATCH, &format!("/teams/{}", text(&key, "team_id")), json!({"max_sandboxes": 9})),
        (Method::GET, "/keys", Value::Null),
        (Method::POST, "/keys", json!({"name": "mine", "admin": true})),
        (Method::DELETE, &format!("/keys/{first}"), Value::Null),
    ] {
        app.call(method, path, body).await.error(403, "forbidden");
    }

    let deputy = gateway.post("/keys", json!({"name": "deputy", "admin": true})).await.expect(201);
    let deputy = gateway.with_key(&text(&deputy, "key"));
    let (acme, waiting) =
        (tenant(&app, "acme"), json!({"command": "echo up; sleep 6000", "timeout_s": 6000}));
    let (mut stream, mut socket) =
        (acme.stream(waiting.clone()).await, acme.connect(waiting).await);
    stream.wait_for("up").await;
    socket.wait_for("up").await;
    let (mut terminal, _) = Socket::terminal(&app, &acme.route("terminals/a/connect")).await;
    deputy.delete(&format!("/keys/{id}")).await.expect(204);
    assert_eq!(stream.next().await, None);
    for last in [socket.finish().await, terminal.finish().await] {
        assert!(last.to_string().contains("revoked"), "{last}");
    }
    app.get("/sandboxes").await.error(401, "auth_failed");
    gateway.kill();
    gateway.restart().await;
    app.get("/sandboxes").await.error(401, "auth_failed");
    deputy.get("/pools").await.expect(200);
}

#[apply(case)]
async fn another_teams_objects_do_not_exist() {
    let gateway = gateway().await;
    let (_, ours) = team(&gateway, json!({"name": "ours"})).await;
    let (_, theirs) = team(&gateway, json!({"name": "theirs"})).await;
    let workspace = json!({"name": "w", "size_mib": 32});
    ours.post("/workspaces", workspace.clone()).await.expect(201);
    tenant(&ours, "acme").mark("ours").await;
    let sandbox = tenant(&ours, "acme").by_id().await;
    let snapshot = sandbox.snapshot().await;

    let snapshot_path = format!("/snapshots/{snapshot}");
    for path in [&sandbox.path, &snapshot_path, "/tenants/acme", "/workspaces/w"] {
        theirs.get(path).await.error(404, "not_found");
        theirs.delete(path).await.error(404, "not_found");
    }
    for path in [&sandbox.path, &snapshot_path] {
        theirs.call(Method::PATCH, path, json!({"name": "x"})).await.error(404, "not_found");
    }
    for path in [
        &sandbox.route("files?path=/home/user/note"),
        &sandbox.route("snapshots"),
        "/workspaces/w/export",
        "/workspaces/w/versions",
    ] {
        theirs.get(path).await.error(404, "not_found");
    }
    for verb in ["pause", "resume", "activate", "token/rotate"] {
        theirs.sandbox(&sandbox.id).act(verb).await.error(404, "not_found");
    }
    for (path, body) in [
        (&*sandbox.route("exec"), json!({"command": "true"})),
        (&sandbox.route("snapshot"), json!({})),
        (&sandbox.route("fork"), json!({})),
        (&sandbox.route("rollback"), json!({"snapshot_id": snapshot})),
        ("/sandboxes", json!({"from_snapshot": snapshot})),
        ("/sandboxes", json!({"workspace": "w"})),
        ("/workspaces", json!({"name": "copy", "from_workspace": "w"})),
    ] {
        theirs.post(path, body).await.error(404, "not_found");
    }
    for path in ["/sandboxes", "/snapshots", "/workspaces"] {
        assert_eq!(theirs.get(path).await.expect(200), json!([]), "{path}");
    }
    assert_eq!(theirs.get("/tenants").await.expect(200)["tenants"], json!([]));

    // Names and keys are the team's own.
    theirs.post("/workspaces", workspace).await.expect(201);
    tenant(&theirs, "acme").mark("theirs").await;
    sandbox.finds("ours", true).await;
}

#[apply(case)]
async fn a_quota_counts_paused_sandboxes_and_runs() {
    let gateway = gateway().await;
    let (id, small) = team(&gateway, json!({"name": "small", "max_sandboxes": 2})).await;
    let parent = small.create(json!({})).await;
    small.post(&parent.route("fork"), json!({"count": 2})).await.error(429, "too_many_sandboxes");
    assert_eq!(listed(&small, "/sandboxes", "id").await, [parent.id.as_str()], "all or none");
    parent.pause().await;

    let mut run = small.stream_at("/run/stream", json!({"command": "echo up; sleep 900"})).await;
    run.wait_for("up").await;
    let exec = json!({"command": "true"});
    for (path, body) in
        [("/sandboxes", json!({})), ("/run", exec.clone()), ("/tenants/t/exec", exec)]
    {
        let refused = small.post(path, body).await;
        refused.error(429, "too_many_sandboxes");
        assert!(refused.header("retry-after").parse::<u32>().is_ok(), "{refused}");
    }

    parent.delete().await;
    small.create(json!({})).await;
    let lift = json!({"max_sandboxes": null});
    gateway.call(Method::PATCH, &format!("/teams/{id}"), lift).await.expect(200);
    small.create(json!({})).await;
}

#[apply(case)]
async fn a_rate_limit_binds_one_team_and_recovers() {
    let gateway = gateway().await;
    let (_, slow) = team(&gateway, json!({"name": "slow", "requests_per_second": 1})).await;
    assert!(column(&gateway.get("/teams").await.expect(200), "name").contains(&"slow".into()));
    let mut reply = slow.get("/sandboxes").await;
    reply.expect(200);
    for _ in 0..100 {
        reply = slow.get("/sandboxes").await;
        if reply.status != 200 {
            break;
        }
    }
    reply.error(429, "rate_limited");
    assert!(reply.header("retry-after").parse::<u32>().is_ok(), "{reply}");

    gateway.get("/sandboxes").await.expect(200);
    eventually("the limit to admit another call", async || {
        let reply = slow.get("/sandboxes").await;
        if reply.status == 200 { Ok(()) } else { Err(reply.to_string()) }
    })
    .await;
}

#[apply(case)]
async fn a_team_keeps_to_its_quotas_of_disk_and_memory() {
    let gateway = gateway().await;
    // The template has 256 MiB of each.
    let quotas = json!({"name": "small", "max_disk_mib": 400, "max_memory_mib": 300});
    let (id, api) = team(&gateway, quotas).await;
    let workspace = async |number: u32| {
        api.post("/workspaces", json!({"name": format!("w{number}"), "size_mib": 64})).await
    };
    let sandbox = api.create(json!({})).await;
    let made = futures_util::future::join_all((0..6).map(workspace)).await;
    assert_eq!(made.iter().filter(|reply| reply.status == 201).count(), 2);
    assert!(workspace(9).await.error(429, "over_quota").contains("448 MiB of disk"));
    sandbox.sh("yes | head -c 20M >/srv/large").await;
    api.post(&sandbox.route("snapshot"), json!({})).await.error(429, "over_quota");

    for path in ["/run".into(), "/tenants/acme/exec".into(), sandbox.route("fork")] {
        let body = if path.ends_with("fork") { json!({}) } else { json!({"command": "true"}) };
        assert!(api.post(&path, body).await.error(429, "over_quota").contains("memory"), "{path}");
    }
    let lifted = json!({"max_disk_mib": null});
    gateway.call(reqwest::Method::PATCH, &format!("/teams/{id}"), lifted).await.expect(200);
    workspace(9).await.expect(201);
    sandbox.delete().await;
    api.run(json!({"command": "true"})).await.success();
}

#[apply(case)]
async fn a_team_that_floods_the_queue_gets_every_refusal() {
    if !only_on(Backend::Namespace) {
        return;
    }
    let gateway = Gateway::builder().seed(Seed::BusyBox).no_pool().start().await;
    let (_, quiet) = team(&gateway, json!({"name": "quiet"})).await;
    let (refusals, is_done) = (Cell::new(0), Cell::new(false));
    let flood = async || {
        while !is_done.get() {
            if gateway.post("/run", json!({"command": "sleep 0.1"})).await.status == 429 {
                refusals.set(refusals.get() + 1);
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
    };
    let ask = async {
        eventually("a full queue", async || {
            (refusals.get() > 0).then_some(()).ok_or("room".into())
        })
        .await;
        for _ in 0..14 {
            quiet.run(json!({"command": "true"})).await.success();
        }
        is_done.set(true);
    };
    tokio::join!(futures_util::future::join_all((0..200).map(|_| flood())), ask);
}

#[apply(case)]
async fn a_team_is_renamed_and_is_deleted_only_once_it_has_no_data() {
    let mut gateway = gateway().await;
    let (id, member) = team(&gateway, json!({"name": "first"})).await;
    let path = format!("/teams/{id}");
    let rename = async |name| gateway.call(Method::PATCH, &path, json!({"name": name})).await;
    rename("default").await.error(409, "conflict");
    assert_eq!(rename("second").await.expect(200)["name"], "second");

    member.post("/workspaces", json!({"name": "kept", "size_mib": 16})).await.expect(201);
    let sandbox = member.create(json!({})).await;
    let refusal = gateway.delete(&path).await.error(409, "conflict");
    assert!(refusal.contains("sandboxes and workspaces"), "{refusal}");
    sandbox.delete().await;
    member.delete("/workspaces/kept").await.expect(204);
    gateway.delete(&path).await.expect(204);
    gateway.delete("/teams/default").await.error(409, "conflict");

    gateway.kill();
    gateway.restart().await;
    member.get("/sandboxes").await.error(401, "auth_failed");
    assert_eq!(listed(&gateway, "/teams", "name").await, ["default"]);
}

#[apply(case)]
async fn a_team_is_never_deleted_from_under_a_create() {
    let gateway = gateway().await;
    delete_teams_during_creates(&gateway, &gateway).await;
}

//! One sandbox for each key.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;

use super::support::{column, encoded, gateway, listed, only_folders_of, tenant, text};
use crate::harness::Reply;

#[apply(case)]
async fn fifty_first_requests_make_one_sandbox() {
    let gateway = gateway().await;
    let acme = tenant(&gateway, "acme");
    join_all((0..50).map(|_| acme.sh("echo x >>/home/user/calls"))).await;

    assert_eq!(acme.sh("wc -l </home/user/calls").await, "50");
    let id = acme.by_id().await.id;
    assert_eq!(listed(&gateway, "/sandboxes", "id").await, [id.as_str()]);
    only_folders_of(&gateway, &[id]).await;
}

#[apply(case)]
async fn keys_are_any_text_and_list_in_pages() {
    let gateway = gateway().await;
    let longest = "é".repeat(128);
    let keys = ["A/../b c?d#e%2F", "a/../b c?d#e%2F", &longest, "🦀"];
    for key in keys.iter().rev() {
        let created = gateway.put(&tenant(&gateway, key).path, json!({})).await.expect(200);
        assert_eq!(created["key"], *key, "{created}");
    }
    let crab = tenant(&gateway, "🦀");
    assert_eq!(crab.by_id().await.info().await["tenant"], "🦀");

    let too_long = tenant(&gateway, &format!("{longest}x"));
    let message = gateway.put(&too_long.path, json!({})).await.error(400, "bad_request");
    assert!(message.contains("256"), "the limit is not named: {message}");
    gateway.put("/tenants/%FF", json!({})).await.error(400, "bad_request");

    let first = gateway.get("/tenants?limit=3").await.expect(200);
    assert_eq!(column(&first["tenants"], "key"), keys[..3]);
    let next = format!("/tenants?limit=3&after={}", encoded(&text(&first, "next")));
    let last = gateway.get(&next).await.expect(200);
    assert_eq!(column(&last["tenants"], "key"), keys[3..]);
    assert!(last["next"].is_null(), "{last}");
    gateway.get("/tenants?limit=1001").await.error(400, "bad_request");
}

#[apply(case)]
async fn a_put_names_what_it_did_not_apply_and_a_conditional_write_replaces_nothing() {
    let gateway = gateway().await;
    let acme = tenant(&gateway, "acme");
    let create = |plan: &str| {
        let body = json!({"metadata": {"plan": plan}});
        Reply::of(gateway.with_body(Method::PUT, &acme.path, &body).header("If-None-Match", "*"))
    };
    create("gold").await.expect(200);
    create("free").await.error(412, "exists");
    assert_eq!(acme.info().await["metadata"], json!({"plan": "gold"}));

    let same = gateway.put(&acme.path, json!({"template": "test"})).await.expect(200);
    assert!(same.get("not_applied").is_none(), "{same}");
    let other = gateway.put(&acme.path, json!({"template": "other"})).await.expect(200);
    assert!(other["template"] == "test" && other["not_applied"] == json!(["template"]), "{other}");

    let upload = |path, body: reqwest::Body| {
        Reply::of(acme.file_request(Method::POST, path).header("If-None-Match", "*").body(body))
    };
    upload("/tmp/one", "first".into()).await.expect(200);
    upload("/tmp/one", "second".into()).await.error(412, "exists");
    let (overtaken, go_on) = tokio::sync::oneshot::channel();
    let late = reqwest::Body::wrap_stream(futures_util::stream::once(go_on));
    let overtake = async {
        acme.until("ls -a /tmp | grep simmer-upload && echo -n first >/tmp/two").await;
        overtaken.send("second").unwrap();
    };
    tokio::join!(upload("/tmp/two", late), overtake).0.error(412, "exists");
    assert_eq!(acme.sh("cat /tmp/one /tmp/two").await, "firstfirst");
}

#[apply(case)]
async fn settings_change_without_a_wake_and_delete_starts_afresh() {
    let gateway = gateway().await;
    let acme = tenant(&gateway, "acme");
    acme.download("/etc/passwd").await.error(404, "not_found");
    let unknown = json!({"command": "true", "template": "missing"});
    gateway.post(&acme.route("exec"), unknown).await.error(404, "not_found");
    gateway.get(&acme.path).await.error(404, "not_found");

    acme.upload("/home/user/first", "uploaded").await.expect(200);
    let sandbox = acme.by_id().await;
    sandbox.pause().await;
    let settings = json!({"metadata": {"plan": "gold"}, "env_vars": {"B": "tenant"}});
    let changed = gateway.put(&acme.path, settings).await.expect(200);
    assert_eq!(changed["sandbox_id"], sandbox.id, "{changed}");
    assert_eq!(changed["metadata"], json!({"plan": "gold"}), "{changed}");
    acme.assert_status("paused").await;
    assert_eq!(acme.sh("echo $A $B $(cat /home/user/first)").await, "image tenant uploaded");

    acme.delete().await;
    gateway.get(&sandbox.path).await.error(404, "not_found");
    gateway.delete(&acme.path).await.error(404, "not_found");
    assert_eq!(acme.sh("test ! -e /home/user/first && echo $B").await, "image");

    let second = acme.by_id().await;
    assert_ne!(second.id, sandbox.id);
    second.delete().await;
    gateway.get(&acme.path).await.error(404, "not_found");
}

//! Listing, changing and idempotent creation.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use super::support::{gateway, listed, only_folders_of, text};
use crate::harness::{Api, Reply};

#[apply(case)]
async fn lists_filter_and_patches_do_not_wake() {
    let gateway = gateway().await;
    let a = gateway.create(json!({"name": "a", "metadata": {"env": "prod", "app": "x"}})).await;
    gateway.create(json!({"name": "b", "metadata": {"env": "prod", "app": "y"}})).await;
    gateway.create(json!({"name": "c", "metadata": {"env": "dev"}})).await;
    a.pause().await;

    let names =
        async |query| listed(&gateway, &format!("/sandboxes{query}"), "name").await.concat();
    for (query, expected) in [
        ("", "cba"),
        ("?metadata.env=prod", "ba"),
        ("?metadata.env=prod&metadata.app=x", "a"),
        ("?metadata.env=pro", ""),
        ("?status=paused", "a"),
        ("?status=active,paused", "cba"),
        ("?status=active&metadata.env=prod", "b"),
        ("?limit=1&offset=1", "b"),
        ("?metadata.env=prod&offset=1", "a"),
    ] {
        assert_eq!(names(query).await, expected, "GET /sandboxes{query}");
    }

    a.patch(json!({"name": "z", "metadata": {"env": "dev"}, "timeout_seconds": 900})).await;
    let info = a.info().await;
    assert_eq!(info["metadata"], json!({"env": "dev"}), "{info}");
    assert_eq!(info["timeout_seconds"], 900, "{info}");
    assert_eq!(names("?metadata.env=dev").await, "cz");

    a.patch(json!({"timeout_seconds": null})).await;
    let info = a.info().await;
    assert!(info["timeout_seconds"].is_null() && info["name"] == "z", "{info}");

    for bad in [
        json!({"name": "n".repeat(65)}),
        json!({"metadata": {"k": "v".repeat(2049)}}),
        json!({"auto_delete_seconds": 30 * 86400 + 1}),
        json!({"idle_pause_seconds": -1}),
        json!({"status": "active"}),
    ] {
        gateway.call(Method::PATCH, &a.path, bad).await.error(400, "bad_request");
    }
    a.assert_status("paused").await;
}

async fn create_once(api: &Api, body: Value) -> Reply {
    let request = api.request(Method::POST, "/sandboxes").header("Idempotency-Key", "order-1");
    Reply::of(request.json(&body)).await
}

#[apply(case)]
async fn an_idempotency_key_makes_one_sandbox() {
    let mut gateway = gateway().await;
    let api = Api::clone(&gateway);
    let create = async || text(&create_once(&api, json!({"name": "once"})).await.expect(201), "id");

    let ids = join_all((0..8).map(|_| create())).await;
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    only_folders_of(&gateway, &ids[..1]).await;

    gateway.kill();
    gateway.restart().await;
    assert_eq!(create().await, ids[0], "after a restart");
    create_once(&api, json!({"name": "other"})).await.error(409, "conflict");

    api.sandbox(&ids[0]).delete().await;
    assert_ne!(create().await, ids[0], "the key outlived its sandbox");
}

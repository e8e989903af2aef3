//! Snapshots, forks and rollback. Processes come along where memory is saved.

use std::collections::HashSet;

use reqwest::Method;
use serde_json::json;

use super::support::{column, gateway, listed, only_folders_of, saves_memory, text};
use crate::harness::{eventually, host};

#[apply(case)]
async fn snapshots_are_named_listed_and_outlive_their_sandbox() {
    let gateway = gateway().await;
    let parent = gateway.create(json!({})).await;
    parent.mark("first").await;
    let request = json!({"name": "one", "kind": "mem+fs", "idempotency_key": "k"});
    let first = gateway.post(&parent.route("snapshot"), request.clone()).await.expect(201);
    assert!(first["status"] == "ready" && first["sandbox_id"] == parent.id, "{first}");
    assert!(first["size_bytes"].as_u64() > Some(0), "{first}");
    assert_eq!(first["memory_preserved"], saves_memory(), "{first}");
    let first = text(&first, "id");
    let repeated = gateway.post(&parent.route("snapshot"), request).await;
    assert_eq!(repeated.json()["id"], first, "{repeated}");

    parent.finds("first", true).await;
    parent.mark("second").await;
    parent.pause().await;
    let second = parent.snapshot().await;
    let newest_first = [second.as_str(), first.as_str()];
    assert_eq!(listed(&gateway, &parent.route("snapshots"), "id").await, newest_first);
    assert_eq!(listed(&gateway, "/snapshots?limit=1&offset=1", "id").await, [first.as_str()]);
    let path = format!("/snapshots/{first}");
    gateway.call(Method::PATCH, &path, json!({"name": "renamed"})).await.expect(200);

    parent.delete().await;
    assert_eq!(gateway.get(&path).await.expect(200)["name"], "renamed");
    let mut children = Vec::new();
    for (snapshot, note) in [(&first, "first"), (&second, "second")] {
        let restore = json!({"from_snapshot": snapshot});
        let child = gateway.post("/sandboxes", restore.clone()).await.expect(201);
        assert_eq!(child["source_snapshot_id"], *snapshot, "{child}");
        assert_eq!(child["activation"]["memory_preserved"], saves_memory(), "{child}");
        gateway.delete(&format!("/snapshots/{snapshot}")).await.expect(204);
        gateway.post("/sandboxes", restore).await.error(404, "not_found");
        children.push((gateway.sandbox(&text(&child, "id")), note));
    }
    // A pause and a wake make it read again whatever it shared with the deleted snapshot.
    children[0].0.pause().await;
    for (child, note) in children {
        child.finds(note, saves_memory()).await;
        child.delete().await;
    }
    eventually("the snapshots' files to go", async || {
        let names = host::names(&gateway.data().join("snapshots"));
        if names.is_empty() { Ok(()) } else { Err(format!("{names:?}")) }
    })
    .await;
}

#[apply(case)]
async fn forks_are_independent_and_outlive_their_parent() {
    let gateway = gateway().await;
    let parent = gateway.create(json!({"env_vars": {"B": "parent"}})).await;
    parent.mark("common").await;
    // Not synced: a fork must also get what is still in the page cache.
    parent.sh("echo parent >/home/user/line").await;
    for count in [0, 33] {
        gateway
            .post(&parent.route("fork"), json!({"count": count}))
            .await
            .error(400, "bad_request");
    }

    let forks = gateway.post(&parent.route("fork"), json!({"count": 3})).await.expect(201);
    assert_eq!(forks[0]["activation"]["memory_preserved"], saves_memory(), "{forks}");
    assert_eq!(HashSet::<_>::from_iter(column(&forks, "access_token")).len(), 3, "{forks}");
    parent.finds("common", true).await;
    parent.sh("echo too-late >>/home/user/line").await;
    parent.delete().await;

    let ids = column(&forks, "id");
    only_folders_of(&gateway, &ids).await;
    let mut random = HashSet::new();
    for id in &ids {
        let fork = gateway.sandbox(id);
        random.insert(fork.sh("head -c 16 /dev/urandom | md5sum | cut -c -32").await);
        fork.finds("common", saves_memory()).await;
        let append = format!("echo {id} >>/home/user/line; echo $B; cat /home/user/line");
        assert_eq!(fork.sh(&append).await, format!("parent\nparent\n{id}"));
    }
    assert_eq!(random.len(), 3, "forks share random numbers: {random:?}");
}

#[apply(case)]
async fn rollback_restores_in_place_and_can_be_repeated() {
    let gateway = gateway().await;
    let sandbox = gateway.create(json!({})).await;
    sandbox.mark("good").await;
    let request = json!({"snapshot_id": sandbox.snapshot().await});

    for paused in [false, true] {
        sandbox.mark("bad").await;
        sandbox.sh("touch /home/user/mistake").await;
        if paused {
            sandbox.pause().await;
        }
        let back = gateway.post(&sandbox.route("rollback"), request.clone()).await.expect(200);
        assert!(back["id"] == sandbox.id && back["status"] == "active", "{back}");
        assert_eq!(back["activation"]["memory_preserved"], saves_memory(), "{back}");
        sandbox.finds("good", saves_memory()).await;
        sandbox.download("/home/user/mistake").await.error(404, "not_found");
    }

    let stranger = gateway.create(json!({})).await;
    let refused = gateway.post(&stranger.route("rollback"), request).await;
    assert!(matches!(refused.status, 400 | 404 | 409), "{refused}");
    stranger.download("/home/user/note").await.error(404, "not_found");
}

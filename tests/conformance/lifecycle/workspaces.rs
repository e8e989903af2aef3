//! Named volumes that outlive sandboxes.

use std::collections::BTreeMap;
use std::io::Read;

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;

use super::support::{gateway, listed, tenant, text};
use crate::harness::{Api, Gateway, Reply};

async fn create(api: &Api, name: &str) {
    let created = api.post("/workspaces", json!({"name": name, "size_mib": 32})).await.expect(201);
    assert!(created["size_mib"] == 32 && created["attached_to"].is_null(), "{created}");
}

/// The regular files of an export, as `path=contents`.
async fn exported(api: &Api, route: &str) -> Vec<String> {
    let reply = api.get(route).await;
    reply.expect(200);
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(&reply.body[..]).entries().unwrap() {
        let mut entry = entry.unwrap();
        if entry.header().entry_type().is_file() {
            let path = entry.path().unwrap().to_string_lossy().trim_start_matches("./").to_owned();
            entry.read_to_string(files.entry(path).or_default()).unwrap();
        }
    }
    files.iter().map(|(path, contents)| format!("{path}={}", contents.trim_end())).collect()
}

fn archive(files: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(1_700_000_000);
        archive.append_data(&mut header, path, contents.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

async fn import(api: &Api, name: &str, archive: Vec<u8>) -> Reply {
    Reply::of(api.request(Method::POST, &format!("/workspaces/{name}/import")).body(archive)).await
}

#[apply(case)]
async fn attaches_warm_to_one_writer_and_outlives_it() {
    let gateway = Gateway::start().await;
    create(&gateway, "notes").await;
    gateway.post("/workspaces", json!({"name": "notes"})).await.error(409, "conflict");
    gateway.post("/workspaces", json!({"name": "../up"})).await.error(400, "bad_request");
    gateway.post("/sandboxes", json!({"workspace": "missing"})).await.error(404, "not_found");
    gateway.pool_settles_at(1).await;

    let attach = json!({"workspace": "notes"});
    let replies = join_all((0..3).map(|_| gateway.post("/sandboxes", attach.clone()))).await;
    let (won, lost): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 201);
    for reply in lost {
        reply.error(409, "conflict");
    }
    let [won] = won[..] else { panic!("{} writers", won.len()) };
    assert_eq!(won.json()["activation"]["source"], "warm", "{won}");
    let first = gateway.sandbox(&text(&won.json(), "id"));
    assert_eq!(gateway.get("/workspaces/notes").await.expect(200)["attached_to"], first.id);
    gateway.delete("/workspaces/notes").await.error(409, "conflict");
    import(&gateway, "notes", archive(&[("a", "b")])).await.error(409, "conflict");

    first.sh("echo one >/workspace/log; chown 1234 /workspace/log").await;
    first.pause().await;
    gateway.post("/sandboxes", attach.clone()).await.error(409, "conflict");
    // Not synced: a delete must flush the workspace.
    first.sh("echo two >>/workspace/log").await;
    first.delete().await;

    let second = tenant(&gateway, "heir");
    gateway.put(&second.path, attach).await.expect(200);
    assert_eq!(second.sh("cat /workspace/log; stat -c %u /workspace/log").await, "one\ntwo\n1234");
    second.delete().await;
    gateway.delete("/workspaces/notes").await.expect(204);
    assert_eq!(listed(&gateway, "/workspaces", "name").await, [""; 0]);
}

#[apply(case)]
async fn versions_branch_and_restore() {
    let gateway = gateway().await;
    create(&gateway, "main").await;
    let writer = gateway.create(json!({"workspace": "main"})).await;
    let versions = "/workspaces/main/versions";
    let restore =
        async |version| gateway.post("/workspaces/main/restore", json!({"version": version})).await;

    writer.sh("echo 1 >/workspace/n").await;
    let attached = gateway.post(versions, json!({"label": "attached"})).await.expect(201);
    assert_eq!(attached["version"], 1, "{attached}");
    writer.sh("echo 2 >/workspace/n").await;
    restore(1).await.error(409, "conflict");
    writer.delete().await;
    assert_eq!(
        gateway.post(versions, json!({"label": "detached"})).await.expect(201)["version"],
        2
    );
    assert_eq!(listed(&gateway, versions, "label").await, ["detached", "attached"]);

    let branch = json!({"name": "side", "from_workspace": "main", "from_version": 1});
    gateway.post("/workspaces", branch).await.expect(201);
    let side = gateway.create(json!({"workspace": "side"})).await;
    assert_eq!(side.sh("cat /workspace/n; echo side >/workspace/n; sync").await, "1");

    restore(9).await.error(404, "not_found");
    restore(1).await.expect(204);
    gateway.delete(&format!("{versions}/1")).await.expect(204);
    assert_eq!(listed(&gateway, versions, "label").await, ["detached"]);
    assert_eq!(exported(&gateway, "/workspaces/main/export").await, ["n=1"]);
    assert_eq!(exported(&gateway, "/workspaces/main/export?version=2").await, ["n=2"]);

    gateway.delete("/workspaces/main").await.expect(204);
    assert_eq!(side.sh("cat /workspace/n").await, "side");
}

#[apply(case)]
async fn a_snapshot_holds_a_private_copy() {
    let gateway = gateway().await;
    create(&gateway, "main").await;
    let writer = gateway.create(json!({"workspace": "main"})).await;
    writer.sh("echo then >/workspace/n").await;
    let snapshot = writer.snapshot().await;
    writer.sh("echo now >/workspace/n").await;

    let copy = gateway.create(json!({"from_snapshot": snapshot})).await;
    assert_eq!(copy.sh("cat /workspace/n; echo copy >/workspace/n; sync").await, "then");
    let refused = gateway.post(&writer.route("rollback"), json!({"snapshot_id": snapshot})).await;
    assert!(matches!(refused.status, 400 | 409), "{refused}");
    assert_eq!(writer.sh("cat /workspace/n").await, "now");
    assert_eq!(gateway.get("/workspaces/main").await.expect(200)["attached_to"], writer.id);
}

#[apply(case)]
async fn imports_are_laid_over_whole_or_not_at_all() {
    let gateway = gateway().await;
    create(&gateway, "data").await;
    import(&gateway, "data", archive(&[("a", "old"), ("deep/b", "old")])).await.expect(204);
    import(&gateway, "data", archive(&[("a", "new")])).await.expect(204);

    // Its first file is whole, and it ends in the middle of the second.
    let mut truncated = archive(&[("a", "spoilt"), ("c", &"x".repeat(9000))]);
    truncated.truncate(4000);
    import(&gateway, "data", truncated).await.error(400, "bad_request");
    import(&gateway, "data", vec![b'?'; 2048]).await.error(400, "bad_request");
    assert_eq!(exported(&gateway, "/workspaces/data/export").await, ["a=new", "deep/b=old"]);
}

//! Workspaces at any path, and versions of them that many sandboxes read.

use serde_json::json;

use super::support::small;
use crate::harness::{host, run};

#[apply(case)]
async fn one_writes_at_any_path_and_many_read_a_version() {
    let mut gateway = small().start().await;
    run(gateway.cli().args(["workspace", "create", "set", "--size-mib", "32"])).success();
    let writer = gateway.new_tenant("writer", json!({})).await;
    writer.sh("sleep 999 >/dev/null 2>&1 & echo $! >/tmp/pid").await;
    run(gateway.cli().args(["tenant", "set", "writer", "--mount", "set:/srv/my data"])).success();
    writer.sh("echo one >'/srv/my data/word'; kill -0 $(cat /tmp/pid)").await;
    run(gateway.cli().args(["workspace", "keep", "set", "--label", "first"])).success();
    assert!(run(gateway.cli().args(["workspace", "versions", "set"])).success().contains("first"));
    writer.sh("echo two >'/srv/my data/word'").await;

    let at = |path: &str| json!([{"workspace": "set", "version": 1, "path": path}]);
    let look = "cat /data/word; (echo spoilt >/data/word) 2>/dev/null || echo refused";
    let mut readers = Vec::new();
    for key in ["a", "b"] {
        readers.push(gateway.new_tenant(key, json!({"mounts": at("/data")})).await);
    }
    let insist = "mount -o remount,rw /data 2>/dev/null; echo spoilt >/data/word; sync; true";
    readers[0].sh(insist).await;
    assert_eq!(readers[1].sh(look).await, "one\nrefused");
    let once = gateway.run(json!({"command": look, "mounts": at("/data")})).await;
    assert_eq!(once.success(), "one\nrefused");
    assert_eq!(
        gateway.run(json!({"command": "ls /data/word || echo none"})).await.success(),
        "none"
    );
    let files = host::walk(&gateway.data().join("mounts"));
    assert!(files.iter().filter(|it| it.is_file()).count() <= 1, "{files:?}");
    gateway.delete("/workspaces/set/versions/1").await.error(409, "conflict");

    readers[1].pause().await;
    assert_eq!(readers[1].sh(look).await, "one\nrefused");
    gateway.terminate().await;
    gateway.restart().await;
    for sandbox in [&readers[1], &writer] {
        sandbox.act("restart").await.expect(200);
    }
    assert_eq!(readers[1].sh(look).await, "one\nrefused");
    assert_eq!(writer.sh("cat '/srv/my data/word'").await, "two");

    for path in ["/", "data", "/proc/x", "/a/../etc"] {
        gateway.post("/sandboxes", json!({"mounts": at(path)})).await.error(400, "bad_request");
    }
    for path in ["/bin/sh", "/bin/sh/x"] {
        let both = json!({"mounts": at(path), "memory_mib": 200});
        gateway.put(&writer.path, both).await.error(400, "bad_request");
    }
    let taken = json!({"mounts": [{"workspace": "set"}], "memory_mib": 200});
    gateway.put(&readers[0].path, taken).await.error(409, "conflict");
    assert!(gateway.events("type=sandbox.resized").await.is_empty());
    writer.act("restart").await.expect(200);
    let writable = json!({"command": "true", "mounts": [{"workspace": "set"}]});
    gateway.post("/run", writable).await.error(400, "bad_request");
    let missing = json!({"mounts": [{"workspace": "set", "version": 9}]});
    gateway.post("/sandboxes", missing).await.error(404, "not_found");

    readers[0].delete().await;
    let reply = gateway.put(&readers[1].path, json!({"mounts": []})).await.expect(200);
    assert_eq!(reply["after_restart"], json!(["mounts"]));
    readers[1].act("restart").await.expect(200);
    readers[1].sh("test ! -e /data/word").await;
    run(gateway.cli().args(["workspace", "forget", "set", "1"])).success();
}

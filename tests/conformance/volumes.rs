//! E2B's volumes, and its pauses and snapshots that keep only files.

use reqwest::Method;
use serde_json::json;

use crate::customers::support::small;
use crate::harness::{Api, Reply};
use crate::lifecycle::support::text;

/// Writes `content`, or without any reads, by a volume's token.
pub async fn file(api: &Api, token: &str, path: &str, content: Option<&'static str>) -> Reply {
    let method = if content.is_some() { Method::PUT } else { Method::GET };
    let call = api.anonymous(method, &format!("/e2b/volumecontent/Data/file?path={path}"));
    Reply::of(call.bearer_auth(token).body(content.unwrap_or_default())).await
}

#[apply(case)]
async fn a_volumes_token_opens_its_files_with_or_without_a_sandbox_and_no_others() {
    let gateway = small().start().await;
    let token =
        text(&gateway.post("/e2b/volumes", json!({"name": "Data"})).await.expect(201), "token");
    let other =
        text(&gateway.post("/e2b/volumes", json!({"name": "other"})).await.expect(201), "token");
    file(&gateway, &token, "/a/first", Some("one")).await.expect(201);
    assert_eq!(file(&gateway, &token, "/a/first", Some("two")).await.status, 409);
    assert_eq!(file(&gateway, &other, "/a/first", None).await.status, 401);

    let new =
        json!({"templateID": "test", "volumeMounts": [{"name": "Data", "path": "/mnt/data"}]});
    let id = text(&gateway.post("/e2b/sandboxes", new.clone()).await.expect(201), "sandboxID");
    assert_eq!(gateway.post("/e2b/sandboxes", new).await.status, 409);
    let sandbox = gateway.sandbox(&id);
    file(&gateway, &token, "/second", Some("two")).await.expect(201);
    let links =
        "echo own >/own; cd /mnt/data; ln -s /own out; ln -s ../../own up; cat a/first second";
    assert_eq!(sandbox.sh(links).await, "onetwo");
    for path in ["/out", "/up", "/../../own"] {
        assert_eq!(file(&gateway, &token, path, None).await.status, 404, "{path}");
    }

    sandbox.sh("echo -n three >/mnt/data/third").await;
    sandbox.pause().await;
    assert_eq!(file(&gateway, &token, "/third", None).await.text(), "three");
    assert_eq!(file(&gateway, &token, "/fourth", Some("four")).await.status, 409);
    sandbox.assert_status("paused").await;
    sandbox.delete().await;
    assert_eq!(file(&gateway, &token, "/second", None).await.text(), "two");
}

#[apply(case)]
async fn a_pause_a_snapshot_and_a_resume_can_keep_only_files() {
    let gateway = small().start().await;
    let create = async |from: &str| {
        let reply =
            gateway.post("/e2b/sandboxes", json!({"templateID": from, "timeout": 3600})).await;
        gateway.sandbox(&text(&reply.expect(201), "sandboxID"))
    };
    let (sandbox, files_only) = (create("test").await, || json!({"memory": false}));
    let route = |verb: &str| format!("/e2b/sandboxes/{}/{verb}", sandbox.id);
    let (mark, look) = ("echo -n a >>/kept; touch /dev/shm/lost", "cat /kept; ls /dev/shm");
    sandbox.sh(mark).await;
    let snapshot = gateway.post(&route("snapshots"), files_only()).await.expect(201);
    assert_eq!(create(&text(&snapshot, "snapshotID")).await.sh(look).await, "a");
    assert_eq!(sandbox.sh(look).await, "alost");
    for (pause, resume, kept) in [(files_only(), json!({}), "aa"), (json!({}), files_only(), "aaa")]
    {
        sandbox.sh(mark).await;
        gateway.post(&route("pause"), pause).await.expect(204);
        gateway.post(&route("connect"), resume).await.expect(201);
        assert_eq!(sandbox.sh(look).await, kept);
    }
}

//! A call on a sandbox reaches its owner through any host.

use reqwest::Method;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::site::Cluster;
use super::support::{metric, noise, noted_tenant};
use crate::harness::Reply;
use crate::lifecycle::support::{exec_with_token, team, tenant, text};

#[apply(case)]
async fn execs_streams_sockets_and_files() {
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b, c] = cluster.clients();
    let (acme, id) = noted_tenant(&a, "acme").await;
    let (by_key, by_id) = (acme.via(&b), c.sandbox(&id));
    for sandbox in [&acme, &by_key, &by_id] {
        assert_eq!(sandbox.try_sh("cat note").await.served_by("a").expect(200)["stdout"], "acme\n");
        assert_eq!(sandbox.host().await, "a");
    }
    let forwarded = r#"simmer_forwarded_total{reason="owner"}"#;
    assert!(metric(&b, forwarded).await >= 1.0 && metric(&a, forwarded).await == 0.0);
    by_key.download("/absent").await.served_by("a").error(404, "not_found");
    b.post("/run", json!({"command": "true"})).await.served_by("b").expect(200);

    // The second half waits for the first to arrive, so nothing on the way may gather them.
    let halves = "echo first; until test -e go; do sleep 0.1; done; echo second";
    let mut events = by_key.stream(json!({"command": halves})).await;
    events.wait_for("first").await;
    by_id.sh("touch go").await;
    assert_eq!(events.finish().await.success(), "second");

    let endless = json!({"command": "echo $$ >pid; echo up; sleep 900", "timeout_s": 900});
    let mut events = by_id.stream(endless).await;
    events.wait_for("up").await;
    acme.sh("kill -0 $(cat pid)").await;
    drop(events);
    acme.until("! kill -0 $(cat pid)").await;

    let shell = json!({"command": "sh", "pty": {"cols": 91, "rows": 17}});
    let mut terminal = by_key.connect(shell).await;
    terminal.input(b"stty size\n").await;
    terminal.wait_for("17 91").await;
    terminal.input(b"exit 7\n").await;
    assert_eq!(terminal.finish().await["exit_code"], 7);

    // Larger than any body that a gateway may hold in memory.
    let bytes = noise(24);
    by_key.upload("/home/user/large", bytes.clone()).await.served_by("a").expect(200);
    assert_eq!(acme.sh("sha256sum <large").await[..64], hex::encode(Sha256::digest(&bytes)));
    let downloaded = by_id.download("/home/user/large").await;
    assert!(downloaded.served_by("a").body == bytes, "{} bytes came", downloaded.body.len());
}

#[apply(case)]
async fn tokens_teams_and_the_lifecycle() {
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b, c] = cluster.clients();
    let (acme, id) = noted_tenant(&a, "acme").await;
    let (via_b, via_c) = (b.sandbox(&id), c.sandbox(&id));

    let token = text(&via_b.act("activate").await.expect(200), "access_token");
    exec_with_token(&via_c, &token).await.served_by("a").expect(200);
    let read = c.anonymous(Method::GET, "/files?path=/home/user/note");
    let read = read.header("X-Access-Token", &token).header("X-Superserve-Sandbox-Id", &id);
    assert_eq!(Reply::of(read).await.text(), "acme\n");
    let rotated = text(&via_b.act("token/rotate").await.expect(200), "access_token");
    exec_with_token(&via_c, &token).await.error(401, "auth_failed");
    exec_with_token(&via_c, &rotated).await.expect(200);
    Reply::of(c.anonymous(Method::GET, &via_c.path)).await.error(401, "auth_failed");

    // The link between hosts lends a caller no rights.
    let (_, stranger) = team(&b, json!({"name": "strangers"})).await;
    stranger.sandbox(&id).try_sh("true").await.error(404, "not_found");
    let (namesake, other_id) = noted_tenant(&stranger, "acme").await;
    assert!(other_id != id && namesake.via(&c).host().await == "b");

    via_b.patch(json!({"metadata": {"plan": "gold"}})).await;
    via_c.pause().await;
    via_b.act("pause").await.error(409, "conflict");
    let info = acme.via(&b).info().await;
    assert!(info["status"] == "paused" && info["metadata"]["plan"] == "gold", "{info}");
    assert_eq!(via_c.has_note("acme", true).await["source"], "resume");

    // Every host knows the route by now, and must forget it.
    acme.via(&b).delete().await;
    for api in [&a, &b, &c] {
        api.get(&acme.path).await.error(404, "not_found");
        api.get(&via_b.path).await.error(404, "not_found");
    }
    tenant(&c, "acme").try_sh("echo anew >note").await.served_by("c").expect(200);
    for api in [&a, &b] {
        assert_eq!(
            acme.via(api).try_sh("cat note").await.served_by("c").json()["stdout"],
            "anew\n"
        );
    }
}

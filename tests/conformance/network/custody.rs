//! Who can use a secret, for how long, and where its value never is.

use std::fs;
use std::path::Path;
use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};

use super::support::{REFUSED, add_secret, bearer};
use super::world::{A, B, World};
use crate::harness::{Sandbox, run};
use crate::lifecycle::support::{column, team};

/// Sends a stand-in to `a.test`, and returns the real value that arrived in its place, if any.
async fn worth(world: &World, sandbox: &Sandbox, stand_in: &str) -> Option<String> {
    world.requests();
    sandbox.sh(&format!(r#"curl -sS -H "Authorization: Bearer {stand_in}" https://a.test"#)).await;
    let seen = world.requests().pop().map(|seen| seen.header("authorization"))?;
    seen.strip_prefix("Bearer real-").map(String::from)
}

#[apply(case)]
async fn a_stand_in_works_only_in_its_own_sandbox_and_towards_its_own_hosts() {
    let world = World::new().await;
    world.name("misnamed.test", &[A]);
    let gateway = world.gateway().start().await;
    add_secret(&gateway, "key", "real-ours", &["a.test", "misnamed.test"], bearer()).await;
    add_secret(&gateway, "other", "real-other", &["b.test"], bearer()).await;
    let sandbox = gateway.create(json!({"secrets": {"KEY": "key", "OTHER": "other"}})).await;
    let stand_in = sandbox.sh("echo $KEY").await;
    assert_eq!(worth(&world, &sandbox, &stand_in).await.unwrap(), "ours");

    let with_key = |probe: &str| format!(r#"{probe} -H "Authorization: Bearer $KEY""#);
    sandbox
        .check(&[
            (&with_key("get http://a.test"), A),
            (&with_key("get https://sub.a.test"), A),
            (&with_key("get https://b.test"), B),
            (&with_key("status https://a.test -H 'Host: b.test'"), "421"),
            (&with_key("status https://b.test -H 'Host: a.test'"), "421"),
            (&with_key("get -f https://a.test --request-target https://b.test/"), REFUSED),
            (&with_key("status https://a.test:8443"), "502"),
            (&with_key("status https://misnamed.test"), "502"),
            (&with_key("status https://a.test:444"), "502"),
        ])
        .await;
    let seen = world.requests();
    assert!(seen.len() == 3 && !format!("{seen:?}").contains("real-"), "{seen:?}");
    // The value goes to the server that has the name, whatever address the sandbox dials.
    sandbox.check(&[(&with_key("get https://a.test --resolve a.test:443:93.184.216.2"), A)]).await;
    sandbox.set_rules(json!({"allow_out": ["b.test"]})).await;
    let denied = with_key("get -f https://a.test --resolve a.test:443:93.184.216.1");
    sandbox.check(&[(&denied, REFUSED)]).await;
    sandbox.set_rules(json!({})).await;

    // A neighbour that has the same secret has a stand-in of its own.
    let neighbour = gateway.create(json!({})).await;
    assert_eq!(worth(&world, &neighbour, &stand_in).await, None);
    let binding = json!({"env_key": "KEY", "secret_name": "key"});
    gateway.post(&neighbour.route("secrets"), binding.clone()).await.accepted();
    assert_eq!(worth(&world, &neighbour, &stand_in).await, None);
    let theirs = neighbour.sh("echo $KEY").await;
    assert_eq!(worth(&world, &neighbour, &theirs).await.unwrap(), "ours");
    let bound = gateway.get("/secrets/key/sandboxes").await.expect(200);
    assert_eq!(column(&bound, "env_key"), ["KEY", "KEY"]);
    gateway.delete(&neighbour.route("secrets/KEY")).await.accepted();
    assert_eq!(worth(&world, &neighbour, &theirs).await, None);
    assert_eq!(neighbour.sh("echo ${KEY-unset}").await, "unset");
    neighbour.delete().await;

    let (_, stranger) = team(&gateway, json!({"name": "strangers"})).await;
    assert_eq!(stranger.get("/secrets").await.expect(200), json!([]));
    for path in ["/secrets/key", "/secrets/key/audit", "/secrets/key/sandboxes"] {
        stranger.get(path).await.error(404, "not_found");
    }
    stranger.get(&sandbox.route("network")).await.error(404, "not_found");
    stranger.delete("/secrets/key").await.error(404, "not_found");
    stranger.call(Method::PATCH, "/secrets/key", json!({"value": "x"})).await.expect(404);
    stranger.post(&sandbox.route("secrets"), binding).await.error(404, "not_found");
    stranger.post("/secrets-key/rotate", Value::Null).await.error(403, "forbidden");
    let borrowed = stranger.post("/sandboxes", json!({"secrets": {"KEY": "key"}})).await;
    assert!(matches!(borrowed.status, 400 | 404), "{borrowed}");
    add_secret(&stranger, "key", "real-theirs", &["a.test"], bearer()).await;
    let foreign = stranger.create(json!({"secrets": {"KEY": "key"}})).await;
    assert_eq!(worth(&world, &foreign, "$KEY").await.unwrap(), "theirs");
    assert_eq!(worth(&world, &foreign, &stand_in).await, None);
    assert_eq!(worth(&world, &sandbox, "$KEY").await.unwrap(), "ours");
}

/// The files below a folder that hold this text. Templates were made before it existed.
fn holders(folder: &Path, text: &str) -> String {
    let mut grep = Command::new("grep");
    grep.env("LC_ALL", "C").args(["-rlsF", "--devices=skip", "--exclude-dir=templates", text]);
    run(grep.arg(folder)).stdout
}

#[apply(case)]
async fn a_value_is_kept_nowhere_and_follows_rotations_forks_and_restarts() {
    let world = World::new().await;
    let mut gateway = world.gateway().env("SIMMER_LOG", "debug").start().await;
    add_secret(&gateway, "key", "real-kept-1", &["a.test"], bearer()).await;
    let sandbox = gateway.create(json!({"secrets": {"KEY": "key"}})).await;
    let stand_in = sandbox.sh("echo $KEY").await;
    let echo = r#"curl -sSi -H "Authorization: Bearer $KEY" https://a.test/reflect >echoed"#;
    sandbox.sh(&format!("{echo}; echo $KEY >stand-in; sync")).await;
    // The brackets keep the value out of the sandbox, and the stand-in shows that the search works.
    let search = "grep -rlas -D skip -e 'real-[k]ept' -e \"$KEY\" /etc /home /root /run /tmp; \
        cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null | grep -ac 'real-[k]ept'; true";
    assert_eq!(sandbox.sh(search).await, "/home/user/stand-in\n0");

    // A connection that is already open gets the new value too.
    let twice = r#"curl -sSN -H "Authorization: Bearer $KEY" https://a.test/halves https://a.test"#;
    let mut open = sandbox.stream(json!({"command": twice})).await;
    open.wait_for("first").await;
    let rotated =
        gateway.call(Method::PATCH, "/secrets/key", json!({"value": "real-kept-2"})).await;
    assert!(rotated.status == 200 && !rotated.text().contains("real-"), "{rotated}");
    world.release();
    assert_eq!(open.finish().await["exit_code"], 0);
    assert_eq!(world.requests().pop().unwrap().header("authorization"), "Bearer real-kept-2");

    let key_file = gateway.data().join("secrets.key");
    let old_key = fs::read(&key_file).unwrap();
    gateway.post("/secrets-key/rotate", Value::Null).await.accepted();
    assert_ne!(fs::read(&key_file).unwrap(), old_key);
    let snapshot = sandbox.snapshot().await;
    let restored = gateway.create(json!({"from_snapshot": snapshot})).await;
    assert_eq!(worth(&world, &restored, &stand_in).await.unwrap(), "kept-2");
    restored.delete().await;
    let fork = sandbox.fork().await;
    assert_eq!(worth(&world, &fork, &stand_in).await.unwrap(), "kept-2");
    sandbox.delete().await;

    gateway.kill();
    assert_ne!(holders(&gateway.data().join("snapshots"), &stand_in), "", "the search is blind");
    assert_eq!(holders(gateway.data(), "real-kept"), "");
    let new_key = fs::read(&key_file).unwrap();
    fs::remove_file(&key_file).unwrap();
    assert!(gateway.refusal().await.contains("secrets.key"));
    fs::write(&key_file, old_key).unwrap();
    assert!(gateway.refusal().await.contains("key"));
    fs::write(&key_file, new_key).unwrap();
    gateway.restart().await;
    assert_eq!(worth(&world, &fork, "$KEY").await.unwrap(), "kept-2");

    gateway.delete("/secrets/key").await.expect(204);
    gateway.get("/secrets/key").await.error(404, "not_found");
    // A new secret of the same name is another secret.
    add_secret(&gateway, "key", "real-kept-3", &["a.test"], bearer()).await;
    assert_eq!(worth(&world, &fork, &stand_in).await, None);
    let binding = json!([{"env_key": "KEY", "secret_name": "key", "revoked": true}]);
    assert_eq!(fork.info().await["secrets"], binding);
    assert!(!gateway.log().contains("real-kept"), "the value is in the gateway's log");
}

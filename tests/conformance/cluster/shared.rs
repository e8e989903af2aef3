//! Keys, teams and secrets: every host knows of a change once its call has returned.

use reqwest::Method;
use serde_json::{Value, json};

use super::site::{Cluster, Network, too_much_for_the_rig};
use crate::harness::{Api, Backend, eventually, only_on};
use crate::lifecycle::support::{delete_teams_during_creates, listed, team, text};
use crate::network::world::{ROUTER, World};

#[apply(case)]
async fn keys_and_teams_change_everywhere_even_without_the_first_lead() {
    let Some(mut cluster) = Cluster::start("").await else { return };
    let hosts: [Api; 3] = cluster.clients();
    for (maker, revoker) in [(0, 1), (1, 2), (2, 0)] {
        let key = hosts[maker].post("/keys", json!({"name": "app"})).await.expect(201);
        let users = hosts.clone().map(|host| host.with_key(&text(&key, "key")));
        for user in &users {
            user.get("/sandboxes").await.expect(200);
            user.get("/hosts").await.error(403, "forbidden");
        }
        hosts[revoker].delete(&format!("/keys/{}", text(&key, "id"))).await.expect(204);
        for user in &users {
            user.post("/run", json!({"command": "true"})).await.error(401, "auth_failed");
        }
    }

    let [_, b, c] = &hosts;
    let (id, member) = team(b, json!({"name": "late", "max_sandboxes": 1})).await;
    member.create(json!({})).await;
    let member = c.with_key(member.key());
    member.post("/sandboxes", json!({})).await.error(429, "too_many_sandboxes");
    b.call(Method::PATCH, &format!("/teams/{id}"), json!({"max_sandboxes": 2})).await.expect(200);
    member.create(json!({})).await;

    delete_teams_during_creates(&hosts[0], c).await;

    // A host that was away learns what changed meanwhile.
    let key = b.post("/keys", json!({"name": "brief"})).await.expect(201);
    cluster.hosts[0].terminate().await;
    c.delete(&format!("/keys/{}", text(&key, "id"))).await.expect(204);
    let (_, newcomer) = team(c, json!({"name": "newer"})).await;
    cluster.hosts[0].restart().await;
    for host in &hosts {
        host.with_key(&text(&key, "key")).get("/sandboxes").await.error(401, "auth_failed");
        host.with_key(newcomer.key()).get("/sandboxes").await.expect(200);
        assert!(listed(host, "/teams", "name").await.contains(&"newer".into()));
    }
}

/// The hosts share the mock internet's one machine, and their sandboxes its `curl`.
#[apply(case)]
async fn a_secret_follows_its_changes_and_its_keys_rotation() {
    if too_much_for_the_rig() || !only_on(Backend::Namespace) {
        return;
    }
    let world = World::new().await;
    let Some(cluster) = Cluster::on(Network::here()).await else { return };
    let authority = world.files.join("authority.pem");
    let settings = format!(
        "templates.host = {{ min = 0, max = 0 }}
         egress = {{ resolvers = ['{ROUTER}'], ca_certificates = [{authority:?}] }}"
    );
    let mut cluster = cluster.with_hosts(3, |host| host.config(&settings)).await;
    let hosts: [Api; 3] = cluster.clients();
    let [a, b, c] = &hosts;
    let auth = json!({"type": "bearer"});
    let secret = json!({"name": "key", "value": "real-1", "hosts": ["a.test"], "auth": auth});
    b.post("/secrets", secret).await.expect(201);
    let mut sandboxes = Vec::new();
    for api in &hosts {
        let bound = json!({"from_template": "host", "secrets": {"KEY": "key"}});
        sandboxes.push(api.create(bound).await);
    }
    let everywhere_sends = async |value: Option<&str>| {
        for sandbox in &sandboxes {
            sandbox.sh(r#"curl -sS -H "Authorization: Bearer $KEY" https://a.test"#).await;
            let sent = world.requests().pop().map(|seen| seen.header("authorization"));
            assert_eq!(sent.as_deref().and_then(|sent| sent.strip_prefix("Bearer real-")), value);
        }
    };
    everywhere_sends(Some("1")).await;
    assert_eq!(listed(c, "/secrets/key/sandboxes", "env_key").await.len(), 3);
    eventually("every host's use in the secret's log", async || {
        let uses = b.get("/secrets/key/audit").await;
        let is_whole = sandboxes.iter().all(|sandbox| uses.text().contains(&sandbox.id));
        if is_whole { Ok(()) } else { Err(uses.to_string()) }
    })
    .await;
    let log = a.get(&sandboxes[2].route("network")).await;
    assert!(log.status == 200 && log.text().contains("a.test"), "{log}");

    assert!(c.post("/secrets-key/rotate", Value::Null).await.status < 300);
    everywhere_sends(Some("1")).await;
    b.call(Method::PATCH, "/secrets/key", json!({"value": "real-2"})).await.expect(200);
    everywhere_sends(Some("2")).await;

    cluster.hosts[2].kill();
    assert!(b.post("/secrets-key/rotate", Value::Null).await.status < 300);
    cluster.hosts[2].restart().await;
    everywhere_sends(Some("2")).await;

    c.delete("/secrets/key").await.expect(204);
    everywhere_sends(None).await;
}

//! Joining a cluster, and sharing its warm pools.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::site::{Cluster, NAMES, plain_host};
use super::support::{metric, noted_tenant};
use crate::harness::{Api, Gateway, Seed, backend, eventually, run};
use crate::lifecycle::support::{column, listed, text};

fn names_where(hosts: &Value, flag: &str) -> Vec<String> {
    let flagged = hosts.as_array().unwrap().iter().filter(|host| host[flag] == true);
    flagged.map(|host| text(host, "name")).collect()
}

#[apply(case)]
async fn hosts_that_start_together_on_an_empty_database_form_one_cluster() {
    let Some(mut cluster) = Cluster::without_hosts().await else { return };
    let starting = (0..3).map(|index| cluster.host(index).seed(Seed::BusyBox).start());
    cluster.hosts = join_all(starting).await;
    cluster.all_are_up().await;

    let lead = names_where(&cluster.hosts[0].get("/hosts").await.expect(200), "is_lead");
    assert_eq!(lead.len(), 1, "{lead:?}");
    let (acme, _) = noted_tenant(&cluster.hosts[1], "acme").await;
    for (host, name) in cluster.hosts.iter().zip(NAMES) {
        let hosts = host.get("/hosts").await.served_by(name).expect(200);
        assert_eq!(names_where(&hosts, "is_lead"), lead);
        assert_eq!(names_where(&hosts, "is_self"), [name]);
        assert_eq!(column(&hosts, "backend"), [backend().name(); 3]);
        assert_eq!(listed(host, "/keys", "id").await.len(), 1);
        assert_eq!(metric(host, r#"simmer_hosts{status="up"}"#).await, 3.0);
        assert!(metric(host, "simmer_lease_seconds").await > 0.0);
        acme.via(host).has_note("acme", true).await;
    }
    let list = run(cluster.hosts[2].cli().args(["host", "list", "--json"])).success();
    let mut names = column(&serde_json::from_str(&list).unwrap(), "name");
    names.sort();
    assert_eq!(names, NAMES);

    // A newcomer never stands in for a host whose name it shares.
    let twin = cluster.bucket.offer(plain_host()).flags(&["--database", &cluster.database.url()]);
    let twin = twin.env("SIMMER_HOST_NAME", "b").start().await;
    let name = names_where(&twin.get("/hosts").await.expect(200), "is_self").remove(0);
    assert!(name.starts_with('b') && name != "b", "{name}");
    acme.via(&twin).try_sh("true").await.served_by("b").expect(200);
}

#[apply(case)]
async fn a_new_host_takes_a_pools_bounds_while_it_fetches_the_template() {
    let Some(cluster) = Cluster::without_hosts().await else { return };
    let mut cluster = cluster.with_hosts(1, |host| host).await;
    cluster.hosts.push(cluster.host(1).start().await);
    let [_, new] = cluster.clients();
    new.put("/pools/test", json!({"min": 1, "max": 1})).await.expect(200);
    new.pool_settles_at(1).await;
    new.put("/pools/other", json!({"min": 1})).await.error(404, "not_found");
}

#[apply(case)]
async fn an_empty_pool_spills_to_a_peers_warm_member() {
    let Some(cluster) = Cluster::start("").await else { return };
    let [a, b, c] = cluster.clients();
    let exec = json!({"command": "true"});
    assert_eq!(
        a.post("/run", exec.clone()).await.served_by("a").json()["activation"]["source"],
        "cold"
    );

    b.put("/pools/test", json!({"min": 2, "max": 2})).await.expect(200);
    assert_eq!(c.pool("test").await["max"], 0, "a pool's bounds are its host's own");
    let sees_warmth = async |api: &Api| {
        b.pool_settles_at(2).await;
        eventually("news of the warm members", async || {
            let hosts = api.get("/hosts").await.expect(200);
            let is_full = |host: &Value| host["name"] == "b" && host["warm"] == 2;
            if hosts.as_array().unwrap().iter().any(is_full) {
                Ok(())
            } else {
                Err(hosts.to_string())
            }
        })
        .await
    };
    for (api, path, body) in
        [(&a, "/run", &exec), (&c, "/sandboxes", &json!({})), (&a, "/tenants/acme/exec", &exec)]
    {
        sees_warmth(api).await;
        let reply = api.post(path, body.clone()).await;
        assert_eq!(reply.served_by("b").json()["activation"]["source"], "warm", "{reply}");
    }
    assert_eq!(metric(&a, r#"simmer_forwarded_total{reason="spill"}"#).await, 2.0);
}

#[apply(case)]
async fn a_single_host_lists_itself_and_cannot_be_drained() {
    let gateway = Gateway::builder().no_pool().start().await;
    let hosts = gateway.get("/hosts").await.expect(200);
    assert_eq!(column(&hosts, "status"), ["up"]);
    let path = format!("/hosts/{}", text(&hosts[0], "name"));
    gateway.post(&format!("{path}/drain"), Value::Null).await.error(409, "conflict");
    gateway.delete(&format!("{path}/drain")).await.error(409, "conflict");
    gateway.delete(&path).await.error(409, "conflict");
}

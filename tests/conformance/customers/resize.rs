//! Changing a sandbox's CPU, memory and disk.

use reqwest::Method;
use serde_json::json;

use super::support::small;
use crate::harness::{Backend, Sandbox, backend};
use crate::lifecycle::support::text;

/// The memory and the disk, in MiB, as the sandbox sees them.
async fn seen(sandbox: &Sandbox) -> [u64; 2] {
    let memory = "awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo";
    let printed =
        sandbox.sh(&format!("{memory}; df -Pm /root | awk 'NR == 2 {{ print $2 }}'")).await;
    let numbers: Vec<_> = printed.lines().map(|line| line.parse().unwrap()).collect();
    numbers.try_into().unwrap()
}

#[apply(case)]
async fn a_size_takes_effect_when_the_reply_says_and_a_disk_only_grows() {
    let mut gateway = small().start().await;
    let acme = gateway.new_tenant("acme", json!({"disk_mib": 64})).await;
    acme.sh("mkdir -p /root; echo kept >/root/note").await;
    let fill =
        json!({"command": "head -c 100000000 /dev/zero >/root/big; s=$?; rm /root/big; exit $s"});
    assert_ne!(acme.exec(fill.clone()).await["exit_code"], 0);
    let [memory, _] = seen(&acme).await;
    assert!(memory <= 256, "{memory}");

    let bigger = json!({"vcpu": 2, "memory_mib": 512, "disk_mib": 256});
    let reply = gateway.put(&acme.path, bigger).await.expect(200);
    let is_live = backend() == Backend::Namespace;
    let later =
        if is_live { json!(["disk_mib"]) } else { json!(["vcpu", "memory_mib", "disk_mib"]) };
    assert_eq!(reply["after_restart"], later, "{reply}");
    assert_eq!(seen(&acme).await[0] > 400, is_live);

    gateway.kill();
    gateway.restart().await;
    assert_eq!(acme.act("restart").await.expect(200)["after_restart"], json!([]));
    let [memory, disk] = seen(&acme).await;
    assert!(memory > 400 && disk > 200, "{memory} {disk}");
    assert_eq!(acme.sh("cat /root/note; nproc").await, "kept\n2");
    acme.exec(fill).await.success();

    let by_id = acme.by_id().await;
    let refusal = gateway.call(Method::PATCH, &by_id.path, json!({"disk_mib": 128})).await;
    assert!(refusal.error(400, "bad_request").contains("grow"), "{refusal}");
    for wrong in [json!({"vcpu": 0}), json!({"memory_mib": 1}), json!({"disk_mib": -1})] {
        gateway.put(&acme.path, wrong).await.error(400, "bad_request");
    }
    assert_eq!(gateway.events("type=sandbox.resized").await.len(), 1);
    let forks = gateway.post(&acme.route("fork"), json!({})).await.expect(201);
    assert!(seen(&gateway.sandbox(&text(&forks[0], "id"))).await[0] > 400);
}

#[apply(case)]
async fn a_size_at_creation_comes_from_the_pool_where_it_can() {
    let gateway = small().start().await;
    gateway.put("/pools/test", json!({"min": 1, "max": 1})).await.expect(200);
    gateway.pool_settles_at(1).await;
    let created = gateway.post("/sandboxes", json!({"memory_mib": 512})).await.expect(201);
    let source = if backend() == Backend::Namespace { "warm" } else { "cold" };
    assert_eq!(created["activation"]["source"], source, "{created}");
    let sandbox = gateway.sandbox(&text(&created, "id"));
    assert!(seen(&sandbox).await[0] > 400);
    sandbox.sh("dd if=/dev/zero of=/dev/null bs=300M count=1").await;
}

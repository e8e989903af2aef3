//! What tenants have used.

use serde_json::{Value, json};

use super::support::small;
use crate::harness::{Api, emulated, run};
use crate::lifecycle::support::team;

/// It spins until it has had a second of CPU, by its own kernel's count.
const SPIN: &str = "while read -r _ _ _ _ _ _ _ _ _ _ _ _ _ user system _ </proc/$$/stat; \
    [ $((user + system)) -lt 100 ]; do :; done";

async fn sum(api: &Api, query: &str, field: &str) -> f64 {
    let rows = api.get(&format!("/usage?{query}")).await.expect(200);
    rows.as_array().unwrap().iter().map(|row| row[field].as_f64().unwrap()).sum()
}

#[apply(case)]
async fn it_is_counted_once_and_outlives_kills_and_deletes() {
    let mut gateway = small().start().await;
    let acme = gateway.new_tenant("=acme, \"inc\"", json!({})).await;
    let of_acme = format!("sandbox_id={}", acme.id);
    let before = sum(&gateway, &of_acme, "cpu_seconds").await;
    acme.sh(SPIN).await;
    for _ in 0..3 {
        gateway.run(json!({"command": "true"})).await.success();
    }
    acme.pause().await;
    let cpu = sum(&gateway, &of_acme, "cpu_seconds").await;
    let active = sum(&gateway, &of_acme, "active_seconds").await;
    // A guest's own clock also runs while the host gives its CPU to others.
    assert!(cpu - before > 0.1 && cpu < active * 2.0, "{before} {cpu} {active}");
    assert!(emulated() || cpu - before < 1.9, "{before} {cpu}");
    let memory = sum(&gateway, &of_acme, "memory_mib_seconds").await;
    assert!((memory / active - 128.0).abs() < 1.0, "{memory} {active}");

    assert!(run(gateway.cli().args(["top", "--tenants"])).success().contains("=acme"));

    gateway.kill();
    gateway.restart().await;
    acme.delete().await;
    let after = sum(&gateway, &of_acme, "cpu_seconds").await;
    assert!(after >= cpu && after < cpu * 1.5, "{cpu} {after}");
    assert_eq!(sum(&gateway, &of_acme, "active_seconds").await, active);
    for group in ["tenant", "sandbox", "template", "day"] {
        assert_eq!(sum(&gateway, &format!("group_by={group}"), "runs").await, 4.0, "{group}");
    }
    assert_eq!(sum(&gateway, "from=2020-01-01&to=2020-02-01", "cpu_seconds").await, 0.0);
    for wrong in ["group_by=x", "from=soon", "from=2021-01-01&to=2020-01-01", "format=xml"] {
        gateway.get(&format!("/usage?{wrong}")).await.error(400, "bad_request");
    }
    let table = run(gateway.cli().args(["usage", "--csv"])).success();
    assert!(table.starts_with("tenant,cpu_seconds,"), "{table}");
    assert!(table.contains("\n\"'=acme, \"\"inc\"\"\","), "{table}");
    let (_, others) = team(&gateway, json!({"name": "others"})).await;
    assert_eq!(others.get("/usage").await.expect(200), Value::Array(Vec::new()));
}

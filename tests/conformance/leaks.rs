//! Sandboxes leave nothing behind, however their clients behave.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::harness::{Api, Census, Gateway, Raw, eventually, rounds};

async fn whole_round(api: &Api, number: u64) {
    let sandbox = api.create(json!({})).await;
    assert_eq!(sandbox.sh(&format!("echo {number}")).await, number.to_string());
    sandbox.delete().await;
}

/// Hangs up on each kind of call in turn, a little later each time.
async fn cut_off_round(api: &Api, number: u64) {
    let endless = json!({"command": "sleep 600", "timeout_s": 3600});
    let call = match number % 4 {
        0 => Raw::post(api, "/sandboxes", &json!({})).await,
        1 => Raw::post(api, "/run", &endless).await,
        2 => Raw::post(api, &api.create(json!({})).await.route("exec"), &endless).await,
        _ => Raw::request(api, "DELETE", &api.create(json!({})).await.path, 0, b"").await,
    };
    tokio::time::sleep(Duration::from_millis(1 << (number / 4))).await;
    drop(call);
}

async fn resize_pool(api: &Api, size: u64) {
    api.put("/pools/test", json!({"min": size, "max": size})).await.expect(200);
    api.pool_settles_at(size).await;
}

#[apply(case)]
async fn three_hundred_rounds_return_every_count_to_its_start() {
    // Counts are taken with no pool, whose members come and go, and after a first sandbox has
    // made the gateway open whatever it opens only once.
    let (gateway, first) = Gateway::with_sandbox().await;
    first.sh("true").await;
    resize_pool(&gateway, 0).await;
    let occupied = Census::of(&gateway);
    first.delete().await;
    let mut previous = occupied.counts();
    let start = eventually("the first sandbox to go", async || {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let now = Census::of(&gateway);
        let steady = std::mem::replace(&mut previous, now.counts()) == now.counts();
        let empty = gateway.sandbox_folders().is_empty() && now.id_leases.is_empty();
        if steady && empty { Ok(now) } else { Err(format!("{now:#?}")) }
    })
    .await;
    for ((kind, with), (_, without)) in occupied.counts().into_iter().zip(start.counts()) {
        let always_used = ["cgroups", "namespaces", "processes", "id leases", "files"];
        assert!(with > without || !always_used.contains(&kind), "the census is blind to {kind}");
    }

    resize_pool(&gateway, 1).await;
    let round = async |number| match number % 10 {
        9 => cut_off_round(&gateway, number / 10).await,
        _ => whole_round(&gateway, number).await,
    };
    stream::iter(0..rounds(300, 40)).for_each_concurrent(3, round).await;
    resize_pool(&gateway, 0).await;

    eventually("every count to return", async || {
        // A call that was cut off may have left a sandbox, which is then its owner's to delete.
        for left in gateway.get("/sandboxes").await.expect(200).as_array().unwrap() {
            gateway.delete(&format!("/sandboxes/{}", left["id"].as_str().unwrap())).await;
        }
        // The connection that asked must close first.
        tokio::time::sleep(Duration::from_millis(500)).await;
        let end = Census::of(&gateway);
        let (before, after) = (start.counts(), end.counts());
        if before.iter().zip(after).all(|(before, after)| after.1 <= before.1) {
            return Ok(());
        }
        Err(format!("\nbefore: {before:?}\nafter:  {after:?}\n{end:#?}"))
    })
    .await;
}

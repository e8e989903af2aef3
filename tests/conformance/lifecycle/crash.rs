//! `kill -9` at random moments.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use reqwest::Method;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::support::{gateway, listed, marking, only_folders_of, seed, text};
use crate::harness::{Api, Gateway, Reply, emulated, eventually, host};

/// The most that the gateway has acknowledged about a sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Promise {
    Exists,
    Marked,
    /// A delete was sent and not answered, so it may or may not be there.
    Either,
    Deleted,
}

type Promises = RefCell<BTreeMap<String, Promise>>;

/// `None` once the gateway is dead. Any reply must be a success.
async fn attempt(api: &Api, method: Method, path: &str, body: Value) -> Option<Value> {
    let reply = Reply::attempt(api.with_body(method, path, &body)).await.ok()?;
    assert!(reply.status < 300, "{reply}");
    Some(reply.json())
}

/// Takes sandboxes through their lives until the gateway dies.
async fn work(api: &Api, promises: &Promises, mut random: StdRng) -> Option<()> {
    for _ in 0..20 {
        let id = text(&attempt(api, Method::POST, "/sandboxes", json!({})).await?, "id");
        let promise = |promise| promises.borrow_mut().insert(id.clone(), promise);
        let sandbox = api.sandbox(&id);
        promise(Promise::Exists);
        attempt(api, Method::POST, &sandbox.route("exec"), json!({"command": marking(&id)}))
            .await?;
        promise(Promise::Marked);
        for verb in ["pause", "resume", "pause"].iter().take(random.random_range(0..4)) {
            attempt(api, Method::POST, &sandbox.route(verb), Value::Null).await?;
        }
        if random.random() {
            promise(Promise::Either);
            attempt(api, Method::DELETE, &sandbox.path, Value::Null).await?;
            promise(Promise::Deleted);
        }
    }
    Some(())
}

/// The host processes that the data folder names.
fn machines(gateway: &Gateway) -> Vec<u32> {
    let pid = |id: &String| {
        let record = fs::read(gateway.data().join("sandboxes").join(id).join("machine.json"));
        serde_json::from_slice::<Value>(&record.ok()?).ok()?["pid"].as_u64()?.try_into().ok()
    };
    gateway.sandbox_folders().iter().filter_map(pid).collect()
}

#[apply(case)]
async fn acknowledged_sandboxes_are_adopted_and_the_rest_swept() {
    let mut random = StdRng::seed_from_u64(seed());
    let (rounds, longest_ms) = if emulated() { (3, 9000) } else { (12, 600) };
    let mut gateway = gateway().await;
    let api = Api::clone(&gateway);
    // Never paused, so that every kill also meets a running sandbox.
    let elder = api.create(json!({})).await;
    elder.mark("elder").await;

    for round in 0..rounds {
        let promises = Promises::default();
        let moment = Duration::from_millis(random.random_range(0..longest_ms));
        tokio::join!(
            work(&api, &promises, StdRng::from_rng(&mut random)),
            work(&api, &promises, StdRng::from_rng(&mut random)),
            attempt(&api, Method::POST, "/run", json!({"command": "sleep 900", "timeout_s": 900})),
            async {
                sleep(moment).await;
                gateway.kill();
            },
        );
        let promises = promises.into_inner();
        note!("round {round}: killed after {moment:?} with {promises:#?}");
        let mut orphans = machines(&gateway);
        gateway.restart().await;

        let adopted = listed(&api, "/sandboxes", "id").await;
        only_folders_of(&gateway, &adopted).await;
        for (id, promise) in &promises {
            let kept = adopted.contains(id);
            let right = *promise == Promise::Either || kept == (*promise != Promise::Deleted);
            assert!(right, "{id} was promised as {promise:?}, but the list is {adopted:?}");
        }
        elder.finds("elder", true).await;
        for id in adopted.iter().filter(|id| **id != elder.id) {
            let sandbox = api.sandbox(id);
            match promises.get(id) {
                Some(Promise::Marked) => drop(sandbox.finds(id, true).await),
                _ => assert_eq!(sandbox.sh("echo alive").await, "alive"),
            }
            sandbox.delete().await;
        }

        orphans.retain(|pid| *pid != gateway.machine_pid(&elder.id));
        eventually("every other sandbox's process to end", async || {
            orphans.retain(|pid| host::is_alive(*pid));
            if orphans.is_empty() { Ok(()) } else { Err(format!("{orphans:?} run")) }
        })
        .await;
    }
}

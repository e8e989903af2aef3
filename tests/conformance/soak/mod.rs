//! A long, seeded mix of operations, checked against a model while things are killed and cut off.
//!
//! Each worker has its own objects and does one thing at a time, so it knows what every answer must
//! be. Only a call that a fault met may go unanswered, and the model then allows either outcome.

mod errands;
mod faults;
mod files;
mod life;
mod neighbour;
mod world;

use std::collections::HashSet;
use std::env;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use tokio::time::sleep;

use self::life::Life;
use self::world::World;
use crate::harness::disk::{mount_small_disk, with_private_mounts};
use crate::harness::{
    Backend, Census, Gateway, Scratch, Seed, backend, emulated, eventually, host,
};
use crate::images::support::spec;
use crate::lifecycle::support::{listed, seed, team, text};

const SETTINGS: &str = r#"
idle_pause = "300ms"
idle_to_disk = "1s"
memory = { budget_mib = 384, overcommit = 64.0 }
"#;
/// Allocators and the database's cache keep some of what they have once needed.
const FLAT_MIB: u64 = 32;

/// How many sandboxes to make, and how often to kill the gateway.
fn size() -> (u64, u64) {
    let Ok(text) = env::var("SIMMER_TEST_SOAK") else {
        return match backend() {
            _ if emulated() => (40, 2),
            Backend::Gvisor => (100, 4),
            _ => (600, 8),
        };
    };
    let (sandboxes, kills) = text.split_once(',').expect("SIMMER_TEST_SOAK is SANDBOXES,KILLS");
    (sandboxes.parse().unwrap(), kills.parse().unwrap())
}

/// Works until `goal` sandboxes have been made, and leaves nothing that it knows of.
async fn work(world: &World, mut random: StdRng, goal: u64) {
    // The first lives long enough to meet many faults.
    let mut lives: [Option<Life>; 3] = Default::default();
    // A short run must still get to every other operation.
    let fresh_share = match goal {
        ..200 => 0.15,
        200..5000 => 0.5,
        _ => 0.8,
    };
    while world.made() < goal {
        if random.random_bool(fresh_share) {
            errands::run(world, &mut random).await;
            continue;
        } else if random.random_ratio(1, 25) {
            errands::any(world, &mut random).await;
            continue;
        }
        let index = random.random_range(0..if emulated() { 2 } else { lives.len() });
        match lives[index].take() {
            None => lives[index] = Some(Life::begin(world, &mut random).await),
            Some(life) if random.random_ratio(1, if index == 0 { 300 } else { 8 }) => {
                life.end(world).await
            }
            Some(mut life) => {
                life.step(world, &mut random).await;
                lives[index] = Some(life);
            }
        }
    }
    for life in lives.into_iter().flatten() {
        life.end(world).await;
    }
}

async fn all_work(world: &World, random: &mut StdRng, goal: u64) {
    let workers = if emulated() { 2 } else { 4 };
    join_all((0..workers).map(|_| work(world, StdRng::from_rng(random), goal))).await;
}

async fn size_pool(gateway: &Gateway, size: u64) {
    gateway.put("/pools/test", json!({"min": size, "max": size})).await.expect(200);
    gateway.pool_settles_at(size).await;
}

/// What the gateway holds once it has no sandbox, and its memory in MiB.
async fn at_rest(gateway: &Gateway) -> (Census, u64) {
    for (path, field) in [("/sandboxes", "id"), ("/snapshots", "id"), ("/workspaces", "name")] {
        assert_eq!(listed(gateway, path, field).await, [""; 0], "{path} should be empty");
    }
    size_pool(gateway, 0).await;
    let mut previous = None;
    let census = eventually("the gateway to come to rest", async || {
        // Longer than a closed connection lingers.
        sleep(Duration::from_millis(2100)).await;
        let now = Census::of(gateway);
        let is_steady = previous.replace(now.counts()) == Some(now.counts());
        if is_steady
            && gateway.sandbox_folders().is_empty()
            && gateway.resident_folders().is_empty()
        {
            Ok(now)
        } else {
            Err(format!("{now:#?}"))
        }
    })
    .await;
    (census, host::status(gateway.pid(), "RssAnon").unwrap().parse::<u64>().unwrap() >> 10)
}

#[apply(case)]
fn every_answer_fits_the_model_and_nothing_is_left() {
    let ((sandboxes, kills), began) = (size(), Instant::now());
    let (data, images, mut random) =
        (Scratch::new(), Scratch::new(), StdRng::seed_from_u64(seed()));
    with_private_mounts(async || {
        let pool = if emulated() { 1 } else { 4 };
        let sized = format!("templates.test = {{ min = {pool}, max = {pool}, interpreters = [] }}");
        let internet = crate::network::world::World::new().await;
        let builder =
            Gateway::builder().config(&internet.egress()).seed(Seed::BusyBox).data_dir(&data);
        mount_small_disk(&images.join("disk"), &data);
        let mut gateway = builder.config(SETTINGS).config(&sized).start().await;
        let next = spec("template:test", json!([{"run": "echo next >/edition"}]));
        gateway.build("next", next).await.ready();
        gateway.put("/pools/next", json!({"min": 0, "max": 0})).await.expect(200);
        let webhook = json!({"url": "http://a.test/", "events": ["sandbox.upgraded"]});
        let webhook = text(&gateway.post("/webhooks", webhook).await.expect(201), "id");
        let (world, (_, second)) =
            (World::new(&gateway), team(&gateway, json!({"name": "second"})).await);

        // So that the first counts have what is opened only once.
        all_work(&world, &mut random, sandboxes / 20).await;
        let (first, first_mib) = at_rest(&gateway).await;
        size_pool(&gateway, pool).await;

        // The last gateway gets a long stretch, since every kill wipes out what has leaked.
        let plan = faults::plan(&mut random, world.made()..sandboxes / 10 * 7, kills);
        let mut victims = StdRng::from_rng(&mut random);
        tokio::join!(
            all_work(&world, &mut random, sandboxes),
            neighbour::hog(&world, second.key(), sandboxes),
            faults::inflict(&world, &mut gateway, plan, &mut victims)
        );
        let (last, last_mib) = at_rest(&gateway).await;

        let upgrades = gateway.events("type=sandbox.upgraded&limit=1000").await;
        let upgrades: HashSet<_> = upgrades.iter().map(|event| text(event, "id")).collect();
        let tally = |what| world.tally().get(what).map_or(0, |count| *count as usize).min(1000);
        assert!(
            (tally("upgrades seen")..=tally("upgrades")).contains(&upgrades.len()),
            "{upgrades:?}"
        );
        gateway.shows(&format!("/webhooks/{webhook}"), |it| it["pending"] == 0).await;
        let delivered = internet.requests().iter().map(|it| it.header("webhook-id")).collect();
        assert!(upgrades.is_subset(&delivered), "{upgrades:?} {delivered:?}");

        note!("{} sandboxes in {:.0?}: {:#?}", world.made(), began.elapsed(), world.tally());
        note!("first: {:?}, {first_mib} MiB", first.counts());
        note!("last:  {:?}, {last_mib} MiB", last.counts());
        for ((kind, before), (_, after)) in first.counts().into_iter().zip(last.counts()) {
            assert!(after <= before, "{kind} grew from {before} to {after}: {last:#?}");
        }
        assert!(last_mib <= first_mib + FLAT_MIB, "memory grew from {first_mib} to {last_mib} MiB");
    });
}
